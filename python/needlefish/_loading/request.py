"""Checks what a caller asks to load against the checkpoint's config, and makes the plan for it."""

from typing import Any

import torch

from needlefish._core.checks import either
from needlefish._files.config import find_settings
from needlefish._files.errors import located
from needlefish._files.header import FLOAT_TYPES, Header
from needlefish._files.source import ADAPTER_CONFIG, CONFIG, Folder
from needlefish._files.tensors import DIFFUSERS_STEM, read_headers
from needlefish._formats.registry import open_format
from needlefish._loading.diffusers_models import DiffusersSkeleton, is_of_diffusers
from needlefish._loading.float_weights import add_float_weights
from needlefish._loading.gguf import GGUF_SUFFIX, GgufSource
from needlefish._loading.matching import match_tensors
from needlefish._loading.plan import Plan
from needlefish._loading.schemes import SchemeChoice, SchemeRules
from needlefish._loading.size_limits import check_computed
from needlefish._loading.skeleton import ModelOptions, Skeleton

# By a file that marks it, what to say of a folder that is not itself a model.
_NO_MODEL = {
    ADAPTER_CONFIG: ". The folder holds an adapter; load its base model, and call load_adapter",
    "model_index.json": ". The folder holds a pipeline of diffusers; give one of its subfolders",
}


def make_plan(
    source: Folder,
    gpu: bool,
    dtype: torch.dtype | None,
    rules: SchemeRules,
    options: ModelOptions,
    download: bool,
) -> Plan:
    """Without `download` it fetches no weights. The device need not be present.

    A fault in a layer or a tensor is one of the plan's problems. An unreadable file, config or
    method raises `ValueError`.
    """
    types = [t for t in FLOAT_TYPES.values() if not (gpu and t == torch.float32)]
    if dtype is not None and dtype not in types:
        raise ValueError(f"dtype must be one of {types} on this device, got {dtype!r}")

    config = source.read_json(CONFIG)
    if config is None:
        advice = next((text for file, text in _NO_MODEL.items() if source.local(file)), "")
        if files := [name for name in source.names() if name.endswith(GGUF_SUFFIX)]:
            advice = f". The folder holds GGUF files; name one, such as {files[0]}"
        raise ValueError(f"{source.place(CONFIG)}: the file is missing{advice}")
    settings = find_settings(source, config)
    format = open_format(settings) if settings else None
    base_name = settings.values.get("model_file_base_name") if settings else None
    skeleton_class = Skeleton
    if is_of_diffusers(config):
        skeleton_class, base_name = DiffusersSkeleton, DIFFUSERS_STEM
    gguf = source if isinstance(source, GgufSource) else None
    headers = gguf.headers if gguf else read_headers(source, base_name, download)
    _refuse_state_dict(headers)
    if format:
        headers = format.join(headers)
    if (
        format
        and format.quantizes
        and rules.scheme
        and not any(map(_holds_fp8_codes, headers.values()))
    ):
        raise ValueError(f"a scheme needs a float checkpoint or FP8 weights, got {format.name}")
    if rules.activations and not (format and format.quantizes):
        raise ValueError("activations needs a quantised checkpoint, got a float one; give a scheme")
    if dtype is None:
        dtype = _stored_dtype(config, headers)
        dtype = dtype if dtype in types else torch.bfloat16
    skeleton = skeleton_class(source, config, headers, dtype, options)
    if format and not format.quantizes and rules.quantizes:
        format = None  # The checkpoint is float, though it may be stored sparse.
    plan = Plan(skeleton, format, "cuda" if gpu else "cpu", dtype)
    choice = SchemeChoice(rules, skeleton)
    match_tensors(plan, format, headers, choice, settings)
    if rules.quantizes:
        add_float_weights(plan, choice)
    plan.notes += choice.notes()
    plan.add_notes_of_weights()
    if gguf:
        plan.notes += gguf.notes
        for header in plan.unused.headers.values():  # Its model would differ from llama.cpp's.
            raise ValueError(f"{header}: is no tensor of a {type(skeleton.model).__name__}")
    if source.fetch(ADAPTER_CONFIG):
        plan.notes.append(
            f"{source.place(ADAPTER_CONFIG)}: the adapter is no part of the checkpoint. Only "
            "load_adapter and the Auto classes apply it"
        )
    if not plan.problems:  # The plan's problems name the tensor, so they come first.
        with located(source.place(CONFIG)):
            check_computed(skeleton.computed_tensors(headers), headers.values())
        with located(source.name):
            skeleton.check_converted(plan.plain)
    return plan


def checked_dtype(dtype: torch.dtype | str | None) -> torch.dtype | None:
    """Takes Transformers' spellings too. None stands for the checkpoint's own type."""
    if not isinstance(dtype, str):
        return dtype
    names = {str(each).removeprefix("torch."): each for each in FLOAT_TYPES.values()}
    if dtype != "auto" and dtype not in names:
        raise ValueError(f"dtype must be {either(['auto', *names])}, got {dtype!r}")
    return names.get(dtype)


def checked_device(device: Any) -> torch.device:
    rule = f"a device must be cpu or cuda, got {device!r}"
    try:
        parsed = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    except RuntimeError as error:
        raise ValueError(rule) from error
    if parsed.type not in ("cpu", "cuda"):
        raise ValueError(rule)
    return parsed


def _holds_fp8_codes(header: Header) -> bool:
    return header.dtype == "F8_E4M3" and "scale" not in header.name.rpartition(".")[2]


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
