"""Turns a model into a checkpoint's config and tensors, one layer at a time."""

import copy
import json
import os
import re
import shutil
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import PreTrainedModel

from needlefish._core.checks import host_tensor, require_type
from needlefish._core.module import Linear
from needlefish._core.packed_weight import PackedWeight
from needlefish._core.quantized_weight import UNQUANTIZED, QuantizedWeight, with_scheme
from needlefish._files import staging
from needlefish._files.companions import PROCESSOR_FILES, SENTENCE_STEPS
from needlefish._files.config import SETTINGS_KEYS
from needlefish._files.errors import located
from needlefish._files.source import CONFIG, GENERATION_CONFIG
from needlefish._files.tensors import DIFFUSERS_STEM
from needlefish._formats.common import vllm_reading
from needlefish._formats.common.writer import ANY, SavedLayer, Writer
from needlefish._formats.kept_settings import saved_settings
from needlefish._formats.registry import format_for_model, make_writer, writer_named
from needlefish._fusion import unfused
from needlefish._loading.divisors import DividedActivation
from needlefish._loading.kept import kept_by
from needlefish._models.float_experts import holds_float_experts
from needlefish._models.float_layers import is_float_linear
from needlefish._saving import transformers_reading
from needlefish._saving.kept_tensors import KeptTensors
from needlefish._saving.weights import SavedWeight, linear_weight, take_experts
from needlefish._transformers import loading
from needlefish._transformers.modules import (
    is_diffusers_model,
    is_router,
    task_head_modules,
    was_conv1d,
)

_FIRST_EXPERT = re.compile(r"(.*\.experts)\.0\.")


class Extras(NamedTuple):
    """Asks for the files that the model has kept, and for those of a tokenizer if there is one."""

    tokenizer: Any


def save(
    model: Any,
    folder: str | os.PathLike[str],
    check: Callable[[Path], None],
    format: str | None,
    max_shard_bytes: int,
    extras: Extras | None,
) -> str:
    """Returns the format. `check` refuses a folder that may not be written to."""
    if not is_diffusers_model(model):
        require_type("save_pretrained", "model", model, PreTrainedModel)
    require_type("save_pretrained", "max_shard_bytes", max_shard_bytes, int)
    if format is not None:
        writer_named(format)
    if max_shard_bytes < 1:
        raise ValueError(f"max_shard_bytes must be positive, got {max_shard_bytes}")
    if (ranks := loading.rank_count(model)) > 1:
        raise ValueError(
            f"the model must be whole, got one rank's share of {ranks}; load it without "
            "tp_plan to save it"
        )
    if adapted := [path for path, each in model.named_modules() if "base_layer" in each._modules]:
        raise ValueError(
            f"the model must have no adapters, got one on {adapted[0]}; save them with the "
            "model's own save_pretrained, or call merge_and_unload first"
        )
    target = Path(folder).resolve()
    staging.recover(target)
    check(target)
    with unfused(model):
        return _write(model, target, check, format, max_shard_bytes, extras)


def _write(
    model: Any,
    target: Path,
    check: Callable[[Path], None],
    format: str | None,
    max_shard_bytes: int,
    extras: Extras | None,
) -> str:
    is_diffusers = is_diffusers_model(model)
    config = None if is_diffusers else copy.deepcopy(model.config)
    model_type = config.model_type if config else ""
    tensors, keys, weights = _stored_tensors(model, config) if config else _own_tensors(model)
    by_name = {name: weight.layers(name) for name, weight in weights.items()}
    layers = [layer for each in by_name.values() for layer in each]
    if not layers:
        raise ValueError("the model must have quantised layers, got none; see quantize_")
    kept = kept_by(model)
    unused = KeptTensors(kept, tensors.keys(), by_name.keys())
    float_paths = _float_paths(model, keys)
    float_paths += _float_expert_paths(model, [name for name in tensors if name not in by_name])
    float_paths = list(dict.fromkeys(float_paths + unused.float_paths()))

    divisors = [path for path, each in model.named_modules() if isinstance(each, DividedActivation)]
    format = _required_format(format, model_type, layers, unused, divisors)
    format, writer = make_writer(format, layers + unused.layers, float_paths)
    if writer.has_several_forms:
        by_name = {
            name: [transformers_reading.suitable_form(model, layer) for layer in each]
            for name, each in by_name.items()
        }
        layers = [layer for each in by_name.values() for layer in each]
        format, writer = make_writer(format, layers + unused.layers, float_paths)
    if not is_diffusers:
        _suit_other_readers(writer, model, layers, has_divisors=bool(divisors))
    settings = saved_settings(writer, kept["settings"], layers + unused.layers, unused.unapplied)

    with staging.staged(target, check) as new:
        if is_diffusers:  # It refuses a quantization_config that it does not know.
            values = json.loads(model.to_json_string()) | {"quantization_config": settings}
        else:
            values = _config_values(model, config, new) | {"quantization_config": settings}
            transformers_reading.bar_misreading(values, model, writer, layers, unused.plain.keys())
        (new / CONFIG).write_text(json.dumps(values, indent=2) + "\n")
        if extras:
            _write_companions(extras.tokenizer, kept["files"], new)
            if _was_loaded_from(extras.tokenizer, target):
                _keep_vocabulary(target, new)
        encoded = chain(
            _encoded(tensors | unused.plain, by_name, weights, writer),
            (_encode(*each, writer) for each in unused.weights()),
        )
        staging.write_shards(
            new, encoded, max_shard_bytes, DIFFUSERS_STEM if is_diffusers else "model"
        )
    return format


def _suit_other_readers(
    writer: Writer, model: PreTrainedModel, layers: list[SavedLayer], has_divisors: bool
) -> None:
    """Amends the writer's config for sentence-transformers and for vLLM."""
    has_steps = SENTENCE_STEPS in kept_by(model)["files"]
    is_encoder = has_steps or model.base_model is model or task_head_modules(model)
    if is_encoder and not any(ANY in layer.path for layer in layers):
        writer.suit_sentence_transformers()
    reason = "it does not divide by act.scales" if has_divisors else None
    if apart := _layers_kept_apart(model):
        reason = f"it looks for {min(apart)} in the layout of the float checkpoint"
    vllm_reading.bar_misreading(writer, layers, model.config.model_type, reason)


def _required_format(
    asked: str | None,
    model_type: str,
    layers: list[SavedLayer],
    unused: KeptTensors,
    divisors: list[str],
) -> str | None:
    """Returns None if the layers' schemes are left to decide."""
    reasons = [f"{name}: the model does not use it" for name in unused.undecoded]
    reasons += [f"{path}: it has scales of its own" for path in divisors]
    if reasons:
        method = unused.format.name
        if asked not in (None, method):
            raise ValueError(f"{reasons[0]}, and only {method} can hold it, got {asked}")
        return method
    return asked or format_for_model(model_type, layers)


def _packed_state(model: nn.Module) -> dict[str, torch.Tensor]:
    """The model's state dict would unpack every weight at once."""
    state: dict[str, torch.Tensor] = dict(model.named_parameters(remove_duplicate=False))
    transient = loading.transient_buffers(model)
    return state | {
        k: v for k, v in model.named_buffers(remove_duplicate=False) if k not in transient
    }


def _own_tensors(
    model: nn.Module,
) -> tuple[dict[str, torch.Tensor], dict[str, str], dict[str, SavedWeight]]:
    """Works as `_stored_tensors`, for a model whose checkpoints use its own keys."""
    state = _packed_state(model)
    _restore_floats(model, state, ties={})
    packed = {key: each for key, each in state.items() if isinstance(each, PackedWeight)}
    weights = {key: linear_weight(model, key, weight) for key, weight in packed.items()}
    return state, {key: key for key in state}, weights


def _stored_tensors(
    model: PreTrainedModel, config: Any
) -> tuple[dict[str, torch.Tensor], dict[str, str], dict[str, SavedWeight]]:
    """The tensors, the model's keys and the packed weights, each by its name in a checkpoint."""
    state = _packed_state(model)
    stacks = take_experts(model, state)
    ties = loading.configured_ties(model)
    packed = [key for key in ties if isinstance(state.get(key), PackedWeight)]
    _restore_floats(model, state, ties)
    if any(
        state[key] is not state.get(ties[key]) or _has_own_scheme(model, ties[key])
        for key in packed
    ):
        config.tie_word_embeddings = False
        ties = {}
    for key in [key for key, source in ties.items() if state.get(key) is state.get(source)]:
        state.pop(key, None)

    # Each becomes an object of its own, so that a renamed one can be recognised.
    state = {key: tensor.detach() for key, tensor in state.items()}
    keys = {id(tensor): key for key, tensor in state.items()}
    apart = _layers_kept_apart(model)
    stack_paths = [key.removesuffix(".weight") for key in stacks]
    if loading.rearranged_layers(model, stack_paths):  # Another layer's rule matches their names.
        apart.update(stack_paths)
    as_they_are = {key: state[key] for key in state if key.rpartition(".")[0] in apart}
    for key in filter(partial(loading.converts, model), as_they_are):
        raise ValueError(f"{key}: must stay float, since Transformers reshapes it as it loads")
    others = {key: tensor for key, tensor in state.items() if key not in as_they_are}
    try:
        tensors = loading.as_stored(model, others) | as_they_are
    except (NotImplementedError, RuntimeError, TypeError) as error:
        raise ValueError(
            f"checkpoints of {type(model).__name__} fuse or split layers that are quantised here"
        ) from error
    order = {key: number for number, key in enumerate(state)}
    named = {name: keys.get(id(tensor), name) for name, tensor in tensors.items()}
    tensors = dict(sorted(tensors.items(), key=lambda item: order.get(named[item[0]], -1)))
    weights = {
        name: stacks.get(named[name]) or linear_weight(model, named[name], tensor)
        for name, tensor in tensors.items()
        if isinstance(tensor, PackedWeight)
    }
    return tensors, named, weights


def _has_own_scheme(model: nn.Module, key: str) -> bool:
    """Whether it is a quantised linear layer's weight. Files tie only to a quantised embedding."""
    layer = model.get_submodule(key.rpartition(".")[0])
    return isinstance(layer, Linear) and not _is_prepacked(layer.weight)


def _layers_kept_apart(model: PreTrainedModel) -> set[str]:
    """The layers that are saved as the model holds them, though its checkpoints rearrange them.

    Fused again they would need one scheme, and Transformers could not split their codes.
    """
    layers = [
        path for path, m in model.named_modules() if isinstance(m, Linear) or is_float_linear(m)
    ]
    quantized = {path for path in layers if _has_own_scheme(model, f"{path}.weight")}
    sets = loading.rearranged_layers(model, layers)
    return {path for paths in sets if quantized.intersection(paths) for path in paths}


def _is_prepacked(weight: object) -> bool:
    return isinstance(weight, PackedWeight) and weight.scheme == UNQUANTIZED


def _restore_floats(model: nn.Module, state: dict[str, torch.Tensor], ties: dict[str, str]) -> None:
    """Files hold w16a16 as the float weight that it was, tied again if it still can be."""
    for key, packed in state.items():
        if not (isinstance(packed, PackedWeight) and _is_prepacked(packed)):
            continue
        weight = packed.unpack().dequantize(packed.dtype)
        source = state.get(ties.get(key, key))
        if type(source) is nn.Parameter and torch.equal(source.cpu(), weight):
            state[key] = source
        else:
            layer = model.get_submodule(key.removesuffix(".weight"))
            state[key] = weight.T if was_conv1d(layer) else weight  # Conv1D's is [K, N].


def _float_paths(model: PreTrainedModel, keys: dict[str, str]) -> list[str]:
    """The paths of float linear layers, in the checkpoint and the model: loaders match either."""
    names = {key: name for name, key in keys.items()}
    paths: dict[str, None] = {}
    for path, module in model.named_modules():
        is_float = is_float_linear(module) or _is_prepacked(getattr(module, "weight", None))
        # To other loaders, a router of experts is a linear layer too.
        if is_float or is_router(module):
            stored = names.get(f"{path}.weight", path).removesuffix(".weight")
            paths |= {stored: None, path: None}
    return list(paths)


def _float_expert_paths(model: PreTrainedModel, float_names: list[str]) -> list[str]:
    """The paths of float experts, and of the linear layers that other loaders see in them."""
    paths = [path for path, module in model.named_modules() if holds_float_experts(module)]
    if paths:
        paths += [found[1] for name in float_names if (found := _FIRST_EXPERT.match(name))]
    return [each for path in dict.fromkeys(paths) for each in (path, f"{path}.{ANY}.{ANY}")]


def _config_values(model: PreTrainedModel, config: Any, folder: Path) -> dict[str, Any]:
    """Also writes the generation config to `folder`, and the model's own code if it has any."""
    if model.can_generate():
        # Its own save_pretrained refuses settings that many published models load with.
        model.generation_config.to_json_file(folder / GENERATION_CONFIG)
    config.architectures = [type(model).__name__]
    config.dtype = model.dtype
    for key in (*SETTINGS_KEYS, transformers_reading.TRANSFORMERS_WEIGHTS_KEY):
        vars(config).pop(key, None)
    loading.save_remote_code(model, folder, config)
    values: dict[str, Any] = json.loads(config.to_json_string())
    return values


def _write_companions(tokenizer: Any, files: dict[str, bytes], folder: Path) -> None:
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)
    is_processor = any((folder / name).exists() for name in PROCESSOR_FILES)
    for name, content in files.items():
        if not (is_processor and name in PROCESSOR_FILES):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)


def _was_loaded_from(tokenizer: Any, folder: Path) -> bool:
    words = getattr(tokenizer, "tokenizer", tokenizer)  # A processor holds one.
    name = getattr(words, "name_or_path", None)
    return bool(name) and Path(str(name)).resolve() == folder


def _keep_vocabulary(old: Path, new: Path) -> None:
    """Keeps the other files of a tokenizer that is saved where it was loaded, as none is stale."""
    for name in staging.VOCABULARY_FILES:
        if (old / name).is_file() and not (new / name).exists():
            shutil.copyfile(old / name, new / name)


def _encode(layer: SavedLayer, weight: QuantizedWeight, writer: Writer) -> dict[str, torch.Tensor]:
    with located(layer.path):
        if not layer.outline.has_group_index and weight.group_index is not None:
            weight = replace(weight, group_index=None)
        weight = with_scheme(weight, layer.outline.scheme)
        if layer.has_wide_scales:
            weight = replace(weight, scales=weight.scales.float())
        encoded = writer.tensors(layer, weight)
    for side in layer.unapplied.values():
        encoded |= {suffix: tensor.clone() for suffix, tensor in side["tensors"].items()}
    return {f"{layer.path}.{suffix}": array for suffix, array in encoded.items()}


def _encoded(
    tensors: dict[str, torch.Tensor],
    layers: dict[str, list[SavedLayer]],
    weights: dict[str, SavedWeight],
    writer: Writer,
) -> Iterator[dict[str, torch.Tensor]]:
    addresses = set()
    for name, tensor in tensors.items():
        if name in weights and writer.fuses_experts:
            yield weights[name].fused(layers[name][0], writer)
        elif name in weights:
            yield from (_encode(*each, writer) for each in weights[name].per_expert(layers[name]))
        else:
            host = host_tensor(name, "the tensor", tensor).contiguous()
            address = host.untyped_storage().data_ptr()
            yield {name: host.clone() if address in addresses else host}  # Files share nothing.
            addresses.add(address)
