"""Lets pickles open that name a class or function by a path that it no longer has.

Pickles are users' stored data. So whatever they name gets a line here if it moves, and no other
name has an alias.
"""

import sys
from functools import partial
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

import torch

# Each old path, and the module that now defines that name. Both are below `needlefish`.
MOVED = {
    "_activations.QuantizedActivations": "_core.activations",
    "_experts.Experts": "_core.experts",
    "_module.Linear": "_core.module",
    "_own_save.refuse": "_models.own_save",
    "_packed_weight._unpickle": "_core.packed_weight",
    "_packed_weight._unpickle_experts": "_core.packed_weight",
    "_quantized_weight.QuantizedWeight": "_core.quantized_weight",
    "checkpoints._parallel._add_outputs": "_loading.parallel",
    "checkpoints._parallel._gather_outputs": "_loading.parallel",
    "checkpoints._parallel._take_inputs": "_loading.parallel",
    "checkpoints._quantizer.LoadingConfig": "_loading.quantizer",
    "checkpoints._quantizer._Quantizer": "_loading.quantizer",
}


def register() -> None:
    """Adds the old modules. Each imports a name only when asked, as some need Transformers."""
    for path, home in MOVED.items():
        module, _, name = path.rpartition(".")
        for old in {module, module.partition(".")[0]}:
            stand_in = sys.modules.setdefault(f"needlefish.{old}", ModuleType(f"needlefish.{old}"))
            vars(stand_in)["__getattr__"] = partial(_find, old)
        if home.startswith("_core."):  # `torch.load(weights_only=True)` accepts only these.
            torch.serialization.add_safe_globals([(_find(module, name), f"needlefish.{path}")])


def _find(module: str, name: str) -> Any:
    home = MOVED.get(f"{module}.{name}")
    if home is None:
        raise AttributeError(f"module 'needlefish.{module}' has no attribute {name!r}")
    return resolve_name(f"needlefish.{home}:{name}")
