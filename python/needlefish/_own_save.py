"""Stops Transformers' `save_pretrained`, which would write packed layers as nothing loads them."""

import sys
from itertools import pairwise
from traceback import walk_stack
from typing import NoReturn

from torch import nn

from needlefish._packed_weight import PackedWeight
from needlefish._transformers.modules import SAVE_METHOD, is_model


# Pickles name this function: keep it importable from here.
def refuse(*_: object, **__: object) -> NoReturn:
    raise ValueError(
        "save_pretrained: Transformers cannot save needlefish's layers; "
        "use needlefish.save_pretrained(model, folder)"
    )


def guard(model: nn.Module) -> None:
    """Has each Transformers model with packed weights refuse before it writes any file."""
    for module in filter(is_model, model.modules()):
        if any(isinstance(each, PackedWeight) for each in module.parameters()):
            vars(module)["save_pretrained"] = refuse


def refuse_if_saving() -> None:
    """For a layer that is asked for its state, and whose model `guard` may never have seen."""
    for (called, _), (caller, _) in pairwise(walk_stack(sys._getframe())):
        names = (caller.f_globals.get("__name__"), caller.f_code.co_name, called.f_code.co_name)
        if names == (*SAVE_METHOD, "state_dict"):
            refuse()
