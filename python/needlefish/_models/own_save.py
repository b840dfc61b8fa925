"""Replaces a model's own methods for saving and for adapters, which would lose weights."""

import sys
import weakref
from collections.abc import Callable
from itertools import pairwise
from traceback import walk_stack
from typing import Any, ClassVar, NoReturn

from torch import nn

from needlefish._core.experts import Experts
from needlefish._core.packed_module import state_dict_checks
from needlefish._core.packed_weight import PackedWeight
from needlefish._transformers.modules import (
    DIFFUSERS_MODELING,
    MODELING,
    is_diffusers_model,
    is_model,
)

_HUB_MIXIN = ("huggingface_hub.hub_mixin", "PyTorchModelHubMixin")
# The modules of the classes whose `from_pretrained` would leave such layers random.
_SAVING_MODULES = (MODELING, DIFFUSERS_MODELING, _HUB_MIXIN[0])


class _OwnMethod:
    """Acts as a bound method, but lets the model's memory be freed as soon as it is deleted."""

    def __init__(self, model: nn.Module) -> None:
        self._model: Callable[[], Any] = weakref.ref(model)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._model(),)


# Pickles name these two classes and the next function: keep them importable from here.
class OwnSave(_OwnMethod):
    save: ClassVar[Callable[..., None]]  # `_saving` supplies it.

    def __call__(self, *arguments: Any, **options: Any) -> None:
        OwnSave.save(self._model(), *arguments, **options)


class OwnLoadAdapter(_OwnMethod):
    """Transformers would go on with an adapter whose weights for experts it could not place."""

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        model = self._model()
        before = set(getattr(model, "peft_config", ()))
        report = type(model).load_adapter(model, *arguments, **options)
        if lost := [key for key in report.unexpected_keys if ".experts." in key]:
            model.delete_adapter(list(model.peft_config.keys() - before))
            raise ValueError(f"{min(lost)}: quantised experts take no adapters")
        return report


def refuse(*_: object, **__: object) -> NoReturn:
    raise ValueError(
        "save_pretrained: the model's own from_pretrained could not load needlefish's layers; use "
        "needlefish.save_pretrained(model, folder) for a model of Transformers or diffusers, and "
        "state_dict() for any other"
    )


def guard(model: nn.Module) -> None:
    """Has each such model with packed weights write a checkpoint, or refuse if it has no format."""
    for module in model.modules():
        has_format = is_model(module) or is_diffusers_model(module)
        saves = has_format or any(
            (c.__module__, c.__name__) == _HUB_MIXIN for c in type(module).__mro__
        )
        if saves and any(isinstance(each, PackedWeight) for each in module.parameters()):
            vars(module)["save_pretrained"] = OwnSave(module) if has_format else refuse
        if is_model(module) and any(isinstance(each, Experts) for each in module.modules()):
            vars(module)["load_adapter"] = OwnLoadAdapter(module)


def refuse_if_saving() -> None:
    """Raises if such a `save_pretrained` is asking for the state of a model with no guard."""
    for (called, _), (caller, _) in pairwise(walk_stack(sys._getframe())):
        is_saving = (caller.f_code.co_name, called.f_code.co_name) == (
            "save_pretrained",
            "state_dict",
        )
        if is_saving and caller.f_globals.get("__name__") in _SAVING_MODULES:
            refuse()


state_dict_checks.append(refuse_if_saving)
