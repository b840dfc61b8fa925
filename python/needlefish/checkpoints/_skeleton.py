"""The model that a checkpoint's config describes, without its weights."""

import copy
import json
import re
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, PreTrainedModel

from needlefish._float_experts import STACKS, Form, holds_float_experts, read_form
from needlefish._float_layers import is_called_linear, is_plain
from needlefish._transformers import loading
from needlefish._transformers.modules import is_router
from needlefish.checkpoints import _config
from needlefish.checkpoints._errors import located, show
from needlefish.checkpoints._source import CONFIG, Folder

# Transformers makes a Python object for each of these, even on the meta device.
_MOST = {
    re.compile(
        r"(\w+_)?(n|num)_(\w+_)?(layers?|blocks)|(\w+_)?((en|de)coder_layers|depths?)"
    ): 1024,
    re.compile("num_labels"): 2**20,
}

# Transformers would choose another quantiser by the first, and refuse the folder by the last.
_OVERRIDDEN = (*_config.KEYS, "transformers_weights")
# By the others it may fetch and run code.
_UNHEEDED = re.compile(
    "|".join([*_OVERRIDDEN, r"_?(attn|experts)_implementation(_internal)?", "kernel_config"])
)


class Skeleton:
    def __init__(
        self,
        source: Folder,
        values: dict[str, Any],
        dtype: torch.dtype,
        trust_remote_code: bool,
    ) -> None:
        with located(source.place(CONFIG)):
            _check_counts(values)
        try:
            self.config = _make_config(source, values, trust_remote_code)
            with torch.device("meta"):
                self.model = _make_model(copy.deepcopy(self.config), dtype, trust_remote_code)
        except Exception as error:  # A wrong value fails wherever the model's code meets it.
            cause = str(error).partition("\nException raised from")[0]  # Then comes a C++ stack.
            raise ValueError(
                f"{source.place(CONFIG)}: Transformers cannot build this model: "
                f"{type(error).__name__}: {cause}"
            ) from error
        self.tensors: dict[str, torch.Tensor] = self.model.state_dict()
        self.ties = loading.current_ties(self.model)  # To their sources.
        modules = self.model.named_modules()
        # By path: the form of each module of experts, or why it must stay as it is.
        self.experts = {
            path: read_form(each) for path, each in modules if holds_float_experts(each)
        }
        self.conversions = loading.Conversions(self.model, self.tensors)

    def targets(self, name: str) -> tuple[list[str], bool]:
        """The tensors that a stored one fills, and whether it is first split, fused or reshaped."""
        conversion = self.conversions.of(name)
        return conversion.keys, bool(conversion.operations)

    def conversion(self, name: str) -> tuple[str | None, list[Any], int]:
        """A stored tensor's first target, what is done to it, and its place among the sources."""
        keys, operations, place = self.conversions.of(name)
        return keys[0] if keys else None, operations, place

    def linear_layer(self, key: str) -> nn.Module | None:
        """The layer whose weight this is, if a `Linear` can stand in for it."""
        path, _, name = key.rpartition(".")
        layer: nn.Module = self.model.get_submodule(path)
        return layer if name == "weight" and is_called_linear(layer) and is_plain(layer) else None

    def router(self, key: str) -> nn.Module | None:
        """The router whose [experts, K] weight this is, which multiplies by it in its own way."""
        path, _, name = key.rpartition(".")
        module: nn.Module = self.model.get_submodule(path)
        is_matrix = name == "weight" and self.tensors[key].dim() == 2
        return module if is_matrix and is_router(module) else None

    def form_of(self, key: str) -> Form | str | None:
        """None unless `key` is that of a stack of experts."""
        path, _, name = key.rpartition(".")
        return self.experts.get(path) if name in STACKS else None

    def is_unusual_linear(self, key: str) -> bool:
        """Whether it is a stack of experts, or the weight of a layer with a forward of its own."""
        module, tensor = self.model.get_submodule(key.rpartition(".")[0]), self.tensors[key]
        is_stack = tensor.dim() == 3 and "experts" in key
        return is_stack or (tensor.dim() == 2 and isinstance(module, nn.Linear))

    def is_optional(self, key: str) -> bool:
        return loading.may_be_missing(self.model, key)

    def is_unused(self, name: str) -> bool:
        """Whether the model expects to leave this stored tensor, as it does a draft head's."""
        return loading.may_be_unused(self.model, name)

    def stays_float32(self, key: str, dtype: torch.dtype) -> bool:
        return loading.stays_float32(self.model, key, dtype)


def _check_counts(values: dict[str, Any]) -> None:
    for key, value in values.items():
        if isinstance(value, dict):
            _check_counts(value)
        counts = value if isinstance(value, list) else [value]
        for names, most in _MOST.items():
            if names.fullmatch(key) and any(isinstance(n, int) and n > most for n in counts):
                raise ValueError(f"{key} must be at most {most}, got {show(value)}")


def _heeded(values: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _heeded(value) if isinstance(value, dict) else value
        for key, value in values.items()
        if not _UNHEEDED.fullmatch(key)
    }


def _make_config(source: Folder, values: dict[str, Any], trust_remote_code: bool) -> Any:
    if trust_remote_code:
        config = AutoConfig.from_pretrained(
            source.name, revision=source.revision, trust_remote_code=True
        )
        for section in (config, config.get_text_config(decoder=True)):
            for key in _OVERRIDDEN:
                vars(section).pop(key, None)
        return config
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


def _make_model(config: Any, dtype: torch.dtype, trust_remote_code: bool) -> Any:
    own_classes = getattr(config, "auto_map", {}) if trust_remote_code else {}
    if not own_classes:
        for name in config.architectures or ():
            named: Any = getattr(transformers, name, None)
            is_model = isinstance(named, type) and issubclass(named, PreTrainedModel)
            if is_model and named.config_class is type(config):
                return loading.build(named, config, dtype=dtype)
    is_causal = (
        "AutoModelForCausalLM" in own_classes
        or type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    )
    auto: Any = AutoModelForCausalLM if is_causal else AutoModel
    return auto.from_config(config, dtype=dtype, trust_remote_code=trust_remote_code)
