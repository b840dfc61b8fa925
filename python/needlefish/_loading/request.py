"""Checks what a caller asks to load against the checkpoint's config, and makes the plan for it."""

from typing import Any

import torch

from needlefish._core.checks import require_type
from needlefish._core.quantized_weight import UNQUANTIZED
from needlefish._core.scheme import parse_scheme
from needlefish._files.config import find_settings
from needlefish._files.errors import located
from needlefish._files.header import FLOAT_TYPES, Header
from needlefish._files.source import CONFIG, Folder
from needlefish._files.tensors import read_headers
from needlefish._formats.registry import open_format
from needlefish._loading.plan import Plan
from needlefish._loading.size_limits import check_computed
from needlefish._loading.skeleton import Skeleton


def make_plan(
    source: Folder,
    gpu: bool,
    dtype: torch.dtype | None,
    scheme: str | None,
    trust_remote_code: bool,
    download: bool,
) -> Plan:
    """Without `download` it fetches no weights. The device need not be present.

    A fault in a layer or a tensor is one of the plan's problems. An unreadable file, config or
    method raises `ValueError`.
    """
    require_type("from_pretrained", "trust_remote_code", trust_remote_code, bool)
    parsed = None if scheme is None else parse_scheme("from_pretrained", scheme)
    if parsed and parsed.has_input_scale:
        raise ValueError(
            f"a scheme must not have a static scale, which comes from calibration, got {scheme}"
        )
    if scheme == UNQUANTIZED:
        raise ValueError(f"a scheme must quantise, got {scheme}; use quantize_ on the loaded model")
    types = [t for t in FLOAT_TYPES.values() if not (gpu and t == torch.float32)]
    if dtype is not None and dtype not in types:
        raise ValueError(f"dtype must be one of {types} on this device, got {dtype!r}")

    config = source.read_json(CONFIG)
    if config is None:
        raise ValueError(f"{source.place(CONFIG)}: the file is missing")
    settings = find_settings(source, config)
    format = open_format(settings) if settings else None
    if format and format.quantizes and parsed:
        raise ValueError(f"a scheme needs a float checkpoint, got a {format.name} one")
    base_name = settings.values.get("model_file_base_name") if settings else None
    headers = read_headers(source, base_name, download)
    _refuse_state_dict(headers)
    if format:
        headers = format.join(headers)
    if dtype is None:
        dtype = _stored_dtype(config, headers)
        dtype = dtype if dtype in types else torch.bfloat16
    skeleton = Skeleton(source, config, headers, dtype, trust_remote_code)
    format = None if parsed else format  # The checkpoint is float, though it may be stored sparse.
    plan = Plan(skeleton, format, headers, "cuda" if gpu else "cpu", dtype, parsed, settings)
    if not plan.problems:  # The plan's problems name the tensor, so they come first.
        with located(source.place(CONFIG)):
            check_computed(skeleton.computed_tensors(headers), headers.values())
        with located(source.name):
            skeleton.check_converted(plan.plain)
    return plan


def checked_device(device: Any) -> torch.device:
    rule = f"a device must be cpu or cuda, got {device!r}"
    try:
        parsed = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    except RuntimeError as error:
        raise ValueError(rule) from error
    if parsed.type not in ("cpu", "cuda"):
        raise ValueError(rule)
    return parsed


def _refuse_state_dict(headers: dict[str, Header]) -> None:
    for name, header in headers.items():
        if name.endswith(".format") and f"{name.removesuffix('.format')}.codes" in headers:
            raise ValueError(
                f"{header}: is from a state dict of needlefish's layers, which is no checkpoint. "
                "Build the model, call quantize_ and load_state_dict, and then write it with "
                "needlefish.save_pretrained"
            )


def _stored_dtype(config: dict[str, Any], headers: dict[str, Header]) -> torch.dtype:
    name = str(config.get("dtype") or config.get("torch_dtype")).removeprefix("torch.")
    named = [dtype for dtype in FLOAT_TYPES.values() if str(dtype) == f"torch.{name}"]
    weights = [header for name, header in headers.items() if name.endswith(".weight")]
    stored = [FLOAT_TYPES[header.dtype] for header in weights if header.dtype in FLOAT_TYPES]
    return next(iter(named or stored), torch.float32)
