"""The model that a checkpoint's config describes, without its weights."""

import copy
import json
import re
import tempfile
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers import AutoConfig

from needlefish._files.config import SETTINGS_KEYS
from needlefish._files.errors import located
from needlefish._files.header import Header
from needlefish._files.source import CONFIG, Folder
from needlefish._formats.common.stored import Outline
from needlefish._loading import size_limits
from needlefish._loading.description import LayerDescription
from needlefish._loading.model_class import make_model
from needlefish._models.embeddings import can_look_up, is_plain_embedding
from needlefish._models.float_experts import (
    STACKS,
    Form,
    holds_float_experts,
    read_form,
    stack_names,
)
from needlefish._models.float_layers import (
    KEPT_IN_FLOAT32,
    READ_BY_PARENT,
    is_called_linear,
    is_float_linear,
    is_plain,
    weight_shape,
)
from needlefish._models.weight_uses import find_read_layers
from needlefish._transformers import loading
from needlefish._transformers.modules import is_router

# Transformers would choose another quantiser by the first, and refuse the folder by the last.
_OVERRIDDEN = (*SETTINGS_KEYS, "transformers_weights")
# By the others it may fetch and run code.
_UNHEEDED = re.compile(
    "|".join([*_OVERRIDDEN, r"_?(attn|experts)_implementation(_internal)?", "kernel_config"])
)
_DRAFT_COUNTS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers")


@dataclass(frozen=True)
class ModelOptions:
    """What the caller says of the model, beyond what its checkpoint does."""

    trust_remote_code: bool = False
    model_class: type | None = None
    config: Any = None  # It stands in for the checkpoint's.
    overrides: Mapping[str, Any] = field(default_factory=dict)  # Of the config's settings.
    generation_config: Any = None  # It stands in for the checkpoint's.


class Skeleton:
    library = "Transformers"

    def __init__(
        self,
        source: Folder,
        values: dict[str, Any],
        headers: dict[str, Header],
        dtype: torch.dtype,
        options: ModelOptions,
    ) -> None:
        with located(source.place(CONFIG)):
            size_limits.check_counts(values)
        try:
            self.config, unknown = self._make_config(source, values, options)
            with torch.device("meta"), size_limits.bounded_building(headers.values()):
                self.model = self._make_model(headers, dtype, options)
        except size_limits.TooLarge as error:
            raise ValueError(f"{source.place(CONFIG)}: {error}") from None
        except Exception as error:  # A wrong value fails wherever the model's code meets it.
            cause = str(error).partition("\nException raised from")[0]  # Then comes a C++ stack.
            raise ValueError(
                f"{source.place(CONFIG)}: {self.library} cannot build this model: "
                f"{type(error).__name__}: {cause}"
            ) from error
        for name in unknown:
            raise TypeError(
                f"from_pretrained: {name!r} is neither an argument nor a setting of the config"
            )
        stored_classes = values.get("architectures") or ()
        self._has_other_task = (
            bool(options.model_class) and type(self.model).__name__ not in stored_classes
        )
        self.tensors: dict[str, torch.Tensor] = self.model.state_dict()
        self.ties = self._find_ties()  # To their sources.
        modules = self.model.named_modules()
        # By path: the form of each module of experts, or why it must stay as it is.
        self.experts = {
            path: read_form(each) for path, each in modules if holds_float_experts(each)
        }
        self._read_layers = find_read_layers(self.model)
        self._dtype = dtype
        self.conversions = loading.Conversions(self.model, self.tensors)

    def _make_config(
        self, source: Folder, values: dict[str, Any], options: ModelOptions
    ) -> tuple[Any, Iterable[str]]:
        """Also returns the overrides that are no settings of the config."""
        config = copy.deepcopy(options.config) or _read_config(source, values, options)
        for section in (config, config.get_text_config(decoder=True)):
            for key in _OVERRIDDEN:
                vars(section).pop(key, None)
        return config, loading.override(config, options.overrides)

    def _make_model(
        self, stored_names: Iterable[str], dtype: torch.dtype, options: ModelOptions
    ) -> Any:
        config = copy.deepcopy(self.config)
        if options.model_class:
            return loading.build(options.model_class, config, dtype=dtype)
        return make_model(config, stored_names, dtype, options.trust_remote_code)

    def _find_ties(self) -> dict[str, str]:
        return loading.current_ties(self.model)

    def computed_tensors(self, stored_names: Iterable[str]) -> dict[str, torch.Tensor]:
        """The tensors that loading computes from the config. No stored shape bounds their size."""
        optional = {key: each for key, each in self.tensors.items() if self.is_optional(key)}
        for name in stored_names if optional else ():
            for key in self.targets(name)[0]:
                optional.pop(key, None)
        return loading.transient_buffers(self.model) | optional

    def describe_tensors(
        self, known: Mapping[str, LayerDescription], stored_path: Callable[[str], str]
    ) -> tuple[list[LayerDescription], int]:
        """Every layer in the model's order, float unless `known`, and the bytes of all else."""
        layers, other_bytes, unplaced = [], 0, dict(known)
        for key, tensor in self.tensors.items():
            element_bytes = 4 if self.stays_float32(key, self._dtype) else tensor.element_size()
            nbytes = 0 if key in self.ties else tensor.numel() * element_bytes
            as_float = partial(LayerDescription, stored_path(key), "float", nbytes=nbytes)
            if key in unplaced:
                layers.append(unplaced.pop(key))
            elif isinstance(form := self.form_of(key), Form):
                count, n, k = form.shape(tensor)
                layers.append(as_float(shape=(n, k), experts=count))
            elif layer := self.linear_layer(key):
                layers.append(as_float(shape=weight_shape(layer)))
            else:
                other_bytes += nbytes
        return [*layers, *unplaced.values()], other_bytes

    def check_converted(self, headers: dict[str, Header]) -> None:
        """Refuses stored tensors that Transformers would fuse or split into a wrong shape."""
        stored = {name: header.shape for name, header in headers.items()}
        for key, shape in self.conversions.converted_shapes(stored):
            if key in self.tensors and shape != (expected := list(self.tensors[key].shape)):
                raise ValueError(
                    f"{key}: the config makes its shape {expected}, but its stored parts make "
                    f"{shape}"
                )

    def targets(self, name: str) -> tuple[list[str], bool]:
        """The tensors that a stored one fills, and whether it is first split, fused or reshaped."""
        conversion = self.conversions.of(name)
        return conversion.keys, bool(conversion.operations)

    def key_of(self, name: str) -> str | None:
        """The first tensor of the model that a stored one fills."""
        return next(iter(self.conversions.of(name).keys), None)

    def linear_layer(self, key: str) -> nn.Module | None:
        """The layer whose weight this is, if a `Linear` can stand in for it."""
        path, _, name = key.rpartition(".")
        layer: nn.Module = self.model.get_submodule(path)
        return layer if name == "weight" and is_called_linear(layer) and is_plain(layer) else None

    def embedding(self, key: str) -> nn.Module | None:
        """The embedding whose weight this is."""
        path, _, name = key.rpartition(".")
        module: nn.Module = self.model.get_submodule(path)
        return module if name == "weight" and is_plain_embedding(module) else None

    def matrix_owner(self, key: str) -> nn.Module | None:
        """The layer or the router whose weight this is, however it multiplies by it."""
        path, _, name = key.rpartition(".")
        module: nn.Module = self.model.get_submodule(path)
        is_matrix = name == "weight" and self.tensors[key].dim() == 2
        return module if is_matrix and (is_router(module) or is_float_linear(module)) else None

    def why_float(self, key: str) -> str | None:
        """Why the weight of a layer or a router cannot be packed, or None if it can."""
        layer = self.linear_layer(key) or self.embedding(key)
        if layer is None:
            owner = self.model.get_submodule(key.rpartition(".")[0])
            return "a router runs as floats" if is_router(owner) else "it is no plain linear layer"
        if self.stays_float32(key, self._dtype):
            return KEPT_IN_FLOAT32
        return READ_BY_PARENT if layer in self._read_layers else None

    def why_dequantized(self, key: str, outline: Outline) -> str | None:
        """Why a weight that is stored quantised cannot run so, or None if it can."""
        if not self.embedding(key):
            return self.why_float(key)
        is_irregular = outline.has_group_index or outline.has_channel_scales
        if is_irregular or not can_look_up(str(outline.scheme), outline.k):
            return f"an embedding cannot look up rows of this weight in {outline.scheme}"
        tied = [other for other, source in self.ties.items() if source == key]
        return next(filter(None, map(self.why_float, [key, *tied])), None)

    def form_of(self, key: str) -> Form | str | None:
        """The entry of `experts` for the stack at `key`, or None for any other tensor."""
        path, _, name = key.rpartition(".")
        return self.experts.get(path) if name in STACKS else None

    def stack_keys(self, path: str) -> list[str]:
        """The keys of the two stacks of the experts at `path`."""
        return [f"{path}.{name}" for name in stack_names(self.model.get_submodule(path))]

    def is_unknown_stack(self, key: str) -> bool:
        """Whether it holds experts' weights, in a module that is not recognised as experts."""
        return self.tensors[key].dim() == 3 and "experts" in key

    def is_optional(self, key: str) -> bool:
        return loading.may_be_missing(self.model, key)

    def is_in_new_head(self, key: str) -> bool:
        """Whether the caller chose a class for another task, and this tensor is that task's."""
        if not self._has_other_task:
            return False
        is_bare = self.model.base_model is self.model
        is_in_base = is_bare or key.startswith(f"{self.model.base_model_prefix}.")
        return not is_in_base or "pooler" in key.split(".")[:2]

    def is_unused(self, name: str) -> bool:
        """Whether the model expects to leave this stored tensor, as it does a draft head's."""
        return loading.may_be_unused(self.model, name)

    def draft_count(self) -> int:
        """The number of draft layers that follow the model's last."""
        config = self.config.get_text_config(decoder=True)
        counts = [getattr(config, key, None) for key in _DRAFT_COUNTS]
        return max((count for count in counts if isinstance(count, int)), default=0)

    def stays_float32(self, key: str, dtype: torch.dtype) -> bool:
        is_built_so = dtype != torch.float32 and self.tensors[key].dtype == torch.float32
        return is_built_so or loading.stays_float32(self.model, key, dtype)


def _heeded(values: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _heeded(value) if isinstance(value, dict) else value
        for key, value in values.items()
        if not _UNHEEDED.fullmatch(key)
    }


def _read_config(source: Folder, values: dict[str, Any], options: ModelOptions) -> Any:
    if options.trust_remote_code and source.fetch(CONFIG):
        return AutoConfig.from_pretrained(source.name, trust_remote_code=True, **source.location)
    if "auto_map" in values and values.get("model_type") not in transformers.CONFIG_MAPPING:
        raise ValueError("it needs code of its own, which runs only with trust_remote_code=True")
    if "model_type" not in values:
        raise ValueError("model_type is missing")
    # AutoConfig amends older configs, but only as it reads a file.
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, CONFIG).write_text(json.dumps(_heeded(values)))
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    config.name_or_path = source.name
    return config
