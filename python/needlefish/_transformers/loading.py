"""How Transformers builds a model, and maps a checkpoint's tensors to the model's and back."""

import copy
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    Transpose,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)
from transformers.dynamic_module_utils import custom_object_save
from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION


class Conversion(NamedTuple):
    """What loading does with one stored tensor."""

    keys: list[str]  # The model's tensors that it fills, which are none if it is unused.
    operations: list[Any]  # What splits, fuses or reshapes it on the way.
    place: int = 0  # Among the stored tensors that are fused with it.

    def stacks_experts(self, concatenated: bool) -> bool:
        """Whether it only stacks a layer of each expert, and then perhaps joins gate and up."""
        found = [(type(each), getattr(each, "dim", None)) for each in self.operations]
        return found == [(MergeModulelist, 0), *([(Concatenate, 1)] if concatenated else [])]

    @property
    def joins_stacks(self) -> bool:
        """Whether it only joins all the experts' gates with all their ups."""
        return [(type(op), getattr(op, "dim", None)) for op in self.operations] == [
            (Concatenate, 1)
        ]

    @property
    def at_most_transposes(self) -> bool:
        """Whether all that it may do is transpose a tensor whose shape is not the model's."""
        return all(isinstance(each, Transpose) and each.check_dims for each in self.operations)


class Conversions:
    """A model's rules for the tensors of its checkpoints."""

    def __init__(self, model: Any, tensors: dict[str, Tensor]) -> None:
        """`tensors` is the float model's state dict."""
        is_theirs = isinstance(model, PreTrainedModel)  # Any other is stored as it is.
        transforms = get_model_conversion_mapping(model) if is_theirs else []
        self._renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
        self._converters = [each for each in transforms if isinstance(each, WeightConverter)]
        self._prefix = model.base_model_prefix if is_theirs else None
        self._model, self._tensors = model, tensors

    def of(self, name: str) -> Conversion:
        key, converter, pattern = self._follow(name)
        if key is None and name.endswith(".weight"):
            key, converter, pattern = self._follow(self.weight_name(name.removesuffix(".weight")))
        if key is None or converter is None:
            return Conversion([key] if key else [], [])
        parts = converter.target_patterns
        keys = [key.replace(parts[0], part) for part in parts]
        return Conversion(keys, converter.operations, converter.source_patterns.index(pattern))

    def weight_name(self, path: str) -> str:
        """The name by which loading knows the weight of the layer that is stored at `path`."""
        name = f"{path}.weight"
        # A few checkpoints store a layer's weight under the layer's own name.
        is_bare = not self._follow(name)[0] and (self._follow(path)[0] or "").endswith(".weight")
        return path if is_bare else name

    def converted_shapes(
        self, stored: Mapping[str, Sequence[int]]
    ) -> Iterator[tuple[str, list[int]]]:
        """Splits and fuses tensors of these shapes without any data. Gives the shapes by key."""
        empty = {name: torch.empty(shape, device="meta") for name, shape in stored.items()}
        return ((key, list(tensor.shape)) for key, tensor in self._convert(empty))

    def moved_rows(self, row_counts: Mapping[str, int]) -> dict[str, Tensor] | None:
        """Where each key's rows come from, among those of these stored matrices, one after another.

        Returns None if loading does anything but move whole rows.
        """
        numbers = torch.arange(sum(row_counts.values()), dtype=torch.float64, device="cpu")
        probes = torch.stack([numbers, -1 - numbers], dim=1).split(list(row_counts.values()))
        try:
            made = dict(self._convert(dict(zip(row_counts, probes, strict=True))))
        except ValueError:
            return None
        if not made or any(
            each.shape[1:] != (2,) or (each.sum(1) != -1).any() for each in made.values()
        ):
            return None
        rows = {key: each[:, 0].long() for key, each in made.items()}
        is_whole = torch.equal(torch.cat(list(rows.values())).sort().values, numbers.long())
        return rows if is_whole else None

    def _convert(self, stored: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
        converters: dict[str, Any] = {}
        for name in sorted(stored, key=dot_natural_key):
            key, converter, pattern = self._follow(name)
            if key is not None and converter is not None:
                if key not in converters:
                    converters[key] = copy.deepcopy(converter)
                converters[key].add_tensor(key, name, pattern, stored[name])
        for key, each in converters.items():
            try:
                made = each.convert(key, model=self._model, config=self._model.config)
            except Exception as error:  # Each operation fails in its own way.
                raise ValueError(f"{key}: its stored parts do not fit: {error}") from error
            for target, tensor in made.items():
                yield target, tensor[0] if isinstance(tensor, list) else tensor

    def _follow(self, name: str) -> tuple[str | None, WeightConverter | None, Any]:
        """The first key that it fills, its converter, and the pattern by which that takes it."""
        key, pattern = rename_source_key(
            name, self._renamings, self._converters, self._prefix, self._tensors
        )
        if key not in self._tensors:
            return name if name in self._tensors else None, None, None
        converters = (each for each in self._converters if pattern in each.source_patterns)
        return key, next(converters, None), pattern


def converts(model: PreTrainedModel, name: str) -> bool:
    """Whether loading would split, fuse or reshape a stored tensor of this name."""
    transforms = get_model_conversion_mapping(model)
    converters = (each for each in transforms if isinstance(each, WeightConverter))
    return any(each.rename_source_key(name)[1] for each in converters)


def takes_apart(model: PreTrainedModel, method: str) -> bool:
    """Whether its experts become linear layers when a checkpoint of `method` loads."""
    patches: Any = MODULES_TO_PATCH_FOR_QUANTIZATION
    classes = {name for name, patch in patches.items() if method in patch["quantization_methods"]}
    sources = {type(module).__module__ for module in model.modules()}  # Its experts may be ours.
    return any(hasattr(sys.modules.get(source), name) for source in sources for name in classes)


def rearranged_layers(model: PreTrainedModel, paths: Iterable[str]) -> list[list[str]]:
    """The sets of these layers whose weights `as_stored` would fuse, split or reorder."""
    transforms = getattr(model, "_weight_conversions", None)
    if transforms is None:
        transforms = get_model_conversion_mapping(model, add_legacy=False)
    undoing = [each.reverse_transform() for each in transforms if isinstance(each, WeightConverter)]
    by_stored_name = defaultdict(list)
    for path in paths:
        renamed = (each.rename_source_key(f"{path}.weight") for each in reversed(undoing))
        if name := next((name for name, pattern in renamed if pattern), None):
            by_stored_name[name].append(path)
    return list(by_stored_name.values())


def as_stored(model: PreTrainedModel, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Undoes what loading did to the names and the layouts of a model's tensors."""
    stored: dict[str, Tensor] = revert_weight_conversion(model, dict(state))
    return stored


def build(model_class: Any, config: Any, **options: Any) -> PreTrainedModel:
    """A new model of exactly this class, with `AutoModel.from_config`'s options."""
    model: PreTrainedModel = model_class._from_config(config, **options)
    return model


def override(config: Any, settings: Mapping[str, Any]) -> list[str]:
    """Changes a config as `from_pretrained`'s further arguments do. Returns the unknown ones."""
    unknown = []
    for key, value in settings.items():
        held = getattr(config, key, None)
        if key in ("attn_implementation", "experts_implementation"):
            setattr(config, f"_{key}", value)
        elif isinstance(held, PreTrainedConfig) and isinstance(value, Mapping):
            unknown += [f"{key}.{name}" for name in override(held, value)]
        elif hasattr(config, key):
            setattr(config, key, value)
        else:
            unknown.append(key)
    return unknown


def current_ties(model: PreTrainedModel) -> dict[str, str]:
    """For each key whose tensor is another's, the key of that other."""
    return dict(model.all_tied_weights_keys)


def configured_ties(model: PreTrainedModel) -> dict[str, str]:
    """The ties that loading a model with this config would make."""
    return dict(model.get_expanded_tied_weights_keys(all_submodels=True))


def transient_buffers(model: torch.nn.Module) -> dict[str, Tensor]:
    """The buffers that a model computes from its config, and that no checkpoint holds."""
    return {
        key: buffer
        for path, module in model.named_modules(remove_duplicate=False)
        for key, buffer in module.named_buffers(path, recurse=False, remove_duplicate=False)
        if key.rpartition(".")[2] in module._non_persistent_buffers_set
    }


def may_be_missing(model: PreTrainedModel, key: str) -> bool:
    return _matches(model._keys_to_ignore_on_load_missing, key)


def may_be_unused(model: PreTrainedModel, name: str) -> bool:
    """Whether the model expects to leave this stored tensor, as it does a draft head's."""
    return _matches(model._keys_to_ignore_on_load_unexpected, name)


def stays_float32(model: PreTrainedModel, key: str, dtype: torch.dtype) -> bool:
    """Whether this tensor is float32 in a model that is loaded as `dtype`."""
    return _matches([glob.replace("*", ".*") for glob in model._get_dtype_plan(dtype)], key)


def rank_count(model: PreTrainedModel) -> int:
    """The number of ranks that share the model."""
    return getattr(model, "_tp_size", None) or 1


def set_rank_count(model: Any, count: int) -> None:
    """Transformers sizes a static cache by it."""
    model._tp_size = count


def save_remote_code(model: PreTrainedModel, folder: Path, config: Any) -> None:
    """Copies the code that came with a checkpoint, if any did, and names it in `config`."""
    if model.is_remote_code():
        custom_object_save(model, folder, config=config)


def _matches(patterns: Iterable[str] | None, name: str) -> bool:
    return any(re.search(pattern, name) for pattern in patterns or ())
