"""Streams a planned checkpoint into its model."""

import ctypes
import os
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from transformers import GenerationConfig, PreTrainedModel

from needlefish._convert import quantize_
from needlefish._packed_weight import PackedWeight, as_parameter, pack
from needlefish._quantized_weight import quantize
from needlefish._squared_relu import SquaredRelus
from needlefish.checkpoints._bitmask import read_expanded
from needlefish.checkpoints._errors import first_of, located
from needlefish.checkpoints._plan import Plan, PlannedLayer, checked_device, make_plan
from needlefish.checkpoints._quantizer import LoadingConfig
from needlefish.checkpoints._source import Folder, open_source
from needlefish.checkpoints._stored import StoredLayer, Unapplied, decode
from needlefish.checkpoints._tensors import Header, Read, tensor_reader

GENERATION_CONFIG = "generation_config.json"

_C_LIBRARY = ctypes.CDLL(None)
_INFERRED_MAPS = ("auto", "balanced", "balanced_low_0", "sequential")


class _Deferred:
    """A tensor that is made when Transformers reaches it, and calls `entry[...].to(...)`."""

    def __init__(self, make: Callable[[Any, torch.dtype], torch.Tensor]) -> None:
        self._make = make

    def __getitem__(self, index: object) -> "_Deferred":
        return self

    def to(self, device: Any, dtype: torch.dtype) -> torch.Tensor:
        tensor = self._make(device, dtype)
        # Each layer's temporaries leave holes between the weights, which malloc would keep.
        _C_LIBRARY.malloc_trim(0)
        return tensor


def load(
    path_or_hub_id: str | os.PathLike[str],
    *,
    device: Any,
    dtype: torch.dtype | None,
    scheme: str | None,
    device_map: Any,
    max_memory: Mapping[int | str, int | str] | None,
    revision: str | None,
    trust_remote_code: bool,
) -> tuple[PreTrainedModel, list[str]]:
    """Returns the model, and what to warn of."""
    device_map, gpu = _placement(device, device_map, max_memory)
    source = open_source(path_or_hub_id, revision)
    plan = make_plan(source, gpu, dtype, scheme, trust_remote_code, download=True)
    if problems := plan.problems:
        raise ValueError(first_of(problems))
    if isinstance(device_map, dict):
        _check_covered(plan, device_map)
    streamed = {key: layer for key, layer in plan.layers.items() if layer.weight is not None}
    packed_bytes = {key: layer.description.nbytes for key, layer in streamed.items()}
    disagreements: dict[str, list[str]] = defaultdict(list)

    with tensor_reader(source) as read_stored:
        read = partial(read_expanded, read_stored)
        state = {name: _Deferred(partial(_read_plain, h, read)) for name, h in plan.plain.items()}
        for layer in streamed.values():
            make = partial(_read_packed, layer, read, plan.dtype, disagreements)
            state[f"{layer.description.path}.weight"] = _Deferred(make)
        model, report = type(plan.skeleton.model).from_pretrained(
            None,
            config=plan.skeleton.config,
            state_dict=state,
            dtype=plan.dtype,
            device_map=device_map,
            max_memory=None if max_memory is None else dict(max_memory),
            # Even with no such layer, since it also makes Transformers read one tensor at a time.
            quantization_config=LoadingConfig(packed_bytes),
            generation_config=_generation_config(source),
            output_loading_info=True,
        )
        _keep_unapplied(model, plan, read)
    _check_loaded(model, plan, source, report["missing_keys"])

    model.name_or_path = model.config.name_or_path = source.name
    _finish_layers(model, plan)
    if not plan.layers:
        model.hf_quantizer.remove_quantization_config(model)
    found = [f"{first_of(places)}: {note}" for note, places in disagreements.items()]
    return model, plan.notes + found


def _finish_layers(model: PreTrainedModel, plan: Plan) -> None:
    """Quantises the layers that exist only once loaded, and gives others their squared ReLUs."""
    late: dict[str, set[str]] = defaultdict(set)
    squaring = []
    for layer in plan.layers.values():
        if layer.weight is None:
            late[layer.scheme].add(layer.module_path)
        elif layer.scheme.endswith("-relu2"):
            squaring.append(layer.module_path)
    for scheme, paths in late.items():
        quantize_(model, scheme, lambda path, _, paths=paths: path in paths)  # type: ignore[misc]
    if squaring:
        squared_relus = SquaredRelus(model)
        for path in squaring:
            squared_relus.remove(path)


def _placement(device: Any, device_map: Any, max_memory: Any) -> tuple[Any, bool]:
    """Returns the map for Transformers, and whether it may use a GPU."""
    if device is not None and device_map is not None:
        raise ValueError(f"give a device or a device_map, got {device!r} and {device_map!r}")
    if isinstance(device_map, str) and device_map in _INFERRED_MAPS:
        allows_gpu = max_memory is None or any(isinstance(key, int) for key in max_memory)
        return device_map, allows_gpu and torch.cuda.is_available()
    if max_memory is not None:
        raise ValueError(f"max_memory needs a device_map in {_INFERRED_MAPS}, got {device_map!r}")
    if not isinstance(device_map, Mapping):
        device_map = {"": next(each for each in (device, device_map, "cpu") if each is not None)}
    devices = {path: checked_device(each) for path, each in device_map.items()}
    for path, each in devices.items():
        if each.type == "cuda":
            torch.cuda.get_device_properties(each)  # Says what is missing, before any download.
            if each.index is None:
                devices[path] = torch.device("cuda", torch.cuda.current_device())
    return devices, any(each.type == "cuda" for each in devices.values())


def _check_covered(plan: Plan, device_map: dict[str, Any]) -> None:
    for key in plan.skeleton.tensors:
        if not any(path in ("", key) or key.startswith(f"{path}.") for path in device_map):
            raise ValueError(f"device_map must place every tensor, got no device for {key}")


def _read_plain(header: Header, read: Read, device: Any, dtype: torch.dtype) -> torch.Tensor:
    # What is read has any alignment, and the bits of a BLAS product depend on that.
    return read(header).to(device=device, dtype=dtype, copy=True)


def _read_packed(
    layer: PlannedLayer,
    read: Read,
    dtype: torch.dtype,
    disagreements: dict[str, list[str]],
    device: Any,
    _: torch.dtype,  # May be float32, which would have the model feed that to a GPU kernel.
) -> PackedWeight:
    stored = layer.weight
    assert stored is not None
    if isinstance(stored, StoredLayer):
        weight, note = decode(stored, read)
        if note:
            disagreements[note].append(
                str(stored.arrays.get("zero_points", stored.arrays["codes"]))
            )
        place = stored.arrays["scales"]
    else:
        values, place = read(stored), stored
        with located(place):
            weight = quantize(values.t() if layer.transposed else values, layer.scheme)
        del values
    with located(place):
        return as_parameter(pack(weight, device, dtype))


def _generation_config(source: Folder) -> GenerationConfig | None:
    values = source.read_json(GENERATION_CONFIG)
    if values is None:
        return None
    try:
        config: GenerationConfig = GenerationConfig.from_dict(values)
    except (ValueError, TypeError) as error:
        raise ValueError(f"{source.place(GENERATION_CONFIG)}: {error}") from error
    return config


def _keep_unapplied(model: PreTrainedModel, plan: Plan, read: Read) -> None:
    for layer in plan.layers.values():
        if isinstance(layer.weight, StoredLayer) and layer.weight.unapplied:
            vars(model.get_submodule(layer.module_path))["_unapplied"] = {
                side: Unapplied(kept.settings, {name: read(h) for name, h in kept.tensors.items()})
                for side, kept in layer.weight.unapplied.items()
            }


def _check_loaded(model: PreTrainedModel, plan: Plan, source: Folder, missing: set[str]) -> None:
    """Catches what the plan cannot foresee of the tensors that Transformers fuses or splits."""
    if missing:
        raise ValueError(f"{source.name}: {first_of(sorted(missing))}: is missing")
    for key, tensor in model.named_parameters():
        expected = plan.skeleton.tensors[key].shape
        if not isinstance(tensor, PackedWeight) and tensor.shape != expected:
            raise ValueError(
                f"{source.name}: {key}: the config makes its shape {list(expected)}, but its "
                f"stored parts make {list(tensor.shape)}"
            )
