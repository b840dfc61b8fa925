"""Stops a model's own `save_pretrained`, which would write packed layers as nothing loads them."""

import sys
from itertools import pairwise
from traceback import walk_stack
from typing import NoReturn

from torch import nn

from needlefish._core.packed_module import state_dict_checks
from needlefish._core.packed_weight import PackedWeight
from needlefish._transformers.modules import MODELING

# The modules and names of the classes whose `from_pretrained` would leave such layers random.
_SAVING_CLASSES = {
    (MODELING, "PreTrainedModel"),
    ("diffusers.models.modeling_utils", "ModelMixin"),
    ("huggingface_hub.hub_mixin", "PyTorchModelHubMixin"),
}
_SAVING_MODULES = {module for module, _ in _SAVING_CLASSES}


# Pickles name this function: keep it importable from here.
def refuse(*_: object, **__: object) -> NoReturn:
    raise ValueError(
        "save_pretrained: the model's own from_pretrained could not load needlefish's layers; use "
        "needlefish.save_pretrained(model, folder) for a model of Transformers, and state_dict() "
        "for any other"
    )


def guard(model: nn.Module) -> None:
    """Has each such model with packed weights refuse before it writes any file."""
    for module in model.modules():
        saves = any(
            (cls.__module__, cls.__name__) in _SAVING_CLASSES for cls in type(module).__mro__
        )
        if saves and any(isinstance(each, PackedWeight) for each in module.parameters()):
            vars(module)["save_pretrained"] = refuse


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
