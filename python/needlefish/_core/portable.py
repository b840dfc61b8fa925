"""A QuantizedWeight as a few plain tensors, for state dicts and pickles.

Files in this form outlive the release that wrote them: a change needs a new version, and the old
versions stay readable. docs/formats.md specifies it.
"""

import json
import zlib
from array import array
from collections.abc import Mapping
from typing import Any

import torch

from needlefish._core.checks import errors_of, host_tensor
from needlefish._core.library import ops
from needlefish._core.quantized_weight import TENSOR_NAMES, UNQUANTIZED, QuantizedWeight
from needlefish._core.scheme import parse_scheme

VERSION = 1
_REQUIRED_NAMES = ("format", "codes", "scales")

_OPERATION = "loading a quantised weight"
_LONGEST_HEADER = 1024


def encode(weight: QuantizedWeight) -> dict[str, torch.Tensor]:
    tensors = {name: t for name in TENSOR_NAMES if (t := getattr(weight, name)) is not None}
    for name in ("codes", "zero_points"):
        if name in tensors and tensors[name].dtype == torch.uint8:
            tensors[name] = ops._pack_bits(weight.scheme, tensors[name])
    if weight.scales.element_size() == 1:  # Not every container of tensors knows the 8-bit floats.
        tensors["scales"] = weight.scales.view(torch.uint8)
    header = {
        "version": VERSION,
        "scheme": weight.scheme,
        "shape": list(weight.shape),
        "tensors": list(tensors),
    }
    if weight.channel_scales_divide:
        header["channel_scales_divide"] = True
    text = json.dumps(header).encode()
    return {"format": torch.tensor(list(text), dtype=torch.uint8, device="cpu"), **tensors}


def decode(tensors: Mapping[str, torch.Tensor]) -> QuantizedWeight:
    host = {name: host_tensor(_OPERATION, name, tensor) for name, tensor in tensors.items()}
    if missing := [name for name in _REQUIRED_NAMES if name not in host]:
        raise ValueError(f"{_OPERATION}: {missing} must be present, got only {sorted(host)}")
    scheme, (n, k), names, divide = _read_header(host.pop("format"))
    parsed = parse_scheme(_OPERATION, scheme)
    # The optional tensors have defaults, so one that was lost would otherwise go unnoticed.
    if sorted(host) != names:
        raise ValueError(f"{_OPERATION}: format lists the tensors {names}, got {sorted(host)}")
    scales = host["scales"]
    if scales.dim() != 2:
        raise ValueError(f"{_OPERATION}: scales must be [N, G], got {list(scales.shape)}")
    if parsed.scale_type and parsed.scale_type.itemsize == 1 and scales.dtype == torch.uint8:
        scales = scales.view(parsed.scale_type)
    zero_points = host.get("zero_points")
    if zero_points is not None and parsed.zero_points == "integer":
        zero_points = _unpack_bits(scheme, "zero_points", zero_points, scales.shape[1])
    codes = host["codes"]
    if scheme != UNQUANTIZED:
        codes = _unpack_bits(scheme, "codes", codes, k)
    elif codes.shape[1:] != (k,):
        raise ValueError(f"{_OPERATION}: codes must be [N, K = {k}], got {list(codes.shape)}")
    if len(codes) != n:
        raise ValueError(f"{_OPERATION}: codes must have N = {n} rows, got {len(codes)}")
    arrays: dict[str, Any] = {**host, "codes": codes, "scales": scales, "zero_points": zero_points}
    return QuantizedWeight(scheme, **arrays, channel_scales_divide=divide)


def to_state(stem: str, weight: QuantizedWeight, device: torch.device) -> dict[str, torch.Tensor]:
    """The entries of a state dict, for a weight that is packed on `device`."""
    tensors = encode(weight)
    # Only this small one goes to the device, to tell `assign=True` where that was.
    tensors["format"] = tensors["format"].to(device)
    return {f"{stem}.{name}": tensor for name, tensor in tensors.items()}


def take_from_state(state: dict[str, Any], stem: str) -> dict[str, torch.Tensor]:
    """Removes those that it has, and returns them for `decode`."""
    keys = {name: f"{stem}.{name}" for name in ("format", *TENSOR_NAMES)}
    return {name: state.pop(key) for name, key in keys.items() if key in state}


def required_keys(stem: str) -> list[str]:
    return [f"{stem}.{name}" for name in _REQUIRED_NAMES]


def checksum(tensors: Mapping[str, torch.Tensor]) -> int:
    total = 0
    for name, tensor in tensors.items():
        data = host_tensor(_OPERATION, name, tensor).flatten().view(torch.uint8).numpy().data
        total = zlib.crc32(data, total)
    return total


def _read_header(tensor: torch.Tensor) -> tuple[str, tuple[int, int], list[str], bool]:
    if tensor.dtype != torch.uint8 or tensor.dim() != 1 or len(tensor) > _LONGEST_HEADER:
        raise ValueError(
            f"{_OPERATION}: format must be a uint8 vector of at most {_LONGEST_HEADER} bytes, "
            f"got {tensor.dtype} {list(tensor.shape)}"
        )
    text = bytes(tensor.tolist())
    try:
        header = json.loads(text)
        version = header["version"]
        if version == VERSION:
            n, k = array("i", header["shape"])  # Refuses all but 32-bit integers.
            divide = header.get("channel_scales_divide", False)
            return str(header["scheme"]), (n, k), sorted(header["tensors"]), divide
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError) as error:
        raise ValueError(
            f"{_OPERATION}: format must be JSON with a version, scheme, shape and tensors, "
            f"got {text!r}"
        ) from error
    raise ValueError(
        f"{_OPERATION}: this release reads version {VERSION} of the portable form, got {version!r}"
    )


def _unpack_bits(scheme: str, name: str, bits: torch.Tensor, columns: int) -> torch.Tensor:
    with errors_of(f"{_OPERATION}: {name}"):
        codes: torch.Tensor = ops._unpack_bits(scheme, bits.contiguous(), columns)
    return codes
