"""Models of diffusers, whose checkpoints hold each tensor under its key in the model."""

import importlib
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import nn

from needlefish._core.packed_weight import PackedWeight
from needlefish._files.config import SETTINGS_KEYS
from needlefish._files.errors import show
from needlefish._files.source import Folder
from needlefish._loading.skeleton import ModelOptions, Skeleton
from needlefish._models.float_layers import become_linear
from needlefish._transformers.modules import float32_module_names
from needlefish._transformers.quantizer import Deferred


def is_of_diffusers(config: Mapping[str, Any]) -> bool:
    return "_class_name" in config and "architectures" not in config


class DiffusersSkeleton(Skeleton):
    library = "diffusers"

    def fill(self, state: Mapping[str, Deferred], device: torch.device) -> Any:
        """Builds the model again, now with its buffers, and gives it the tensors of `state`."""
        with init_empty_weights(include_buffers=False):
            model = type(self.model).from_config(self.config)
        for key, deferred in state.items():
            path, _, name = key.rpartition(".")
            module = model.get_submodule(path)
            tensor = deferred.to(device, self.tensors[key].dtype)
            if isinstance(tensor, PackedWeight):
                become_linear(module, tensor, fast_accum=False)
            elif isinstance(held := getattr(module, name), nn.Parameter):
                setattr(module, name, nn.Parameter(tensor, held.requires_grad))
            else:
                setattr(module, name, tensor)
        return nn.Module.to(model, device).eval()

    def _make_config(
        self, source: Folder, values: dict[str, Any], options: ModelOptions
    ) -> tuple[Any, Iterable[str]]:
        config = {key: value for key, value in values.items() if key not in SETTINGS_KEYS}
        return config | dict(options.overrides), options.overrides.keys() - config.keys()

    def _make_model(
        self, stored_names: Iterable[str], dtype: torch.dtype, options: ModelOptions
    ) -> Any:
        diffusers, name = importlib.import_module("diffusers"), self.config["_class_name"]
        named: Any = getattr(diffusers, str(name), None)
        if diffusers.ModelMixin not in getattr(named, "__mro__", ()):
            raise ValueError(f"_class_name must be one of its models, got {show(name)}")
        model = named.from_config(self.config)
        wide = float32_module_names(model)
        for key, tensor in model.state_dict(keep_vars=True).items():
            if tensor.is_floating_point() and not wide.intersection(key.split(".")):
                tensor.data = tensor.data.to(dtype)
        return model

    def _find_ties(self) -> dict[str, str]:
        return {}

    def is_optional(self, key: str) -> bool:
        return False

    def stays_float32(self, key: str, dtype: torch.dtype) -> bool:
        return dtype != torch.float32 and self.tensors[key].dtype == torch.float32

    def draft_count(self) -> int:
        return 0
