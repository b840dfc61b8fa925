"""Joins the layers that a model calls on one input, so that a token takes fewer launches."""

import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import torch
from torch import nn

from needlefish._core.checks import require_type
from needlefish._core.module import Linear
from needlefish._fusion._layers import FusedLinear, FusedPart
from needlefish._fusion._parent import FusedParent, fused_class
from needlefish._fusion._plan import Survey, plan

Model = TypeVar("Model", bound=nn.Module)


def fuse(model: Model) -> Model:
    """Makes one call of the `Linear` layers that a module gives one input, in place.

    That joins q, k and v, and gate and up with their gating. It joins only what the source of each
    forward shows to be safe; `not_fused` says why it left the rest. The state dict keeps its names.
    If it can join nothing, it warns.

    Llama, Mistral, Qwen and Gemma get both joins. Phi-3 and ModernBERT get the gating, since their
    layers are joined already. BERT joins query, key and value. T5 joins k and v, and `wi_0` and
    `wi_1` with the gating. Whisper and GPT-2 join nothing.

    Layers are joined only if all of these hold:

    - The forward has not been replaced, and its source file still compiles to the code that runs.
      Its only decorators are Transformers' `deprecate_kwarg` and `use_kernelized_func`.
    - Each call is `self.layer(x)`, on the same variable in the same block. The call is the layer's
      only use, and is not conditional.
    - Only assignments lie between the calls, and none of them can write to x under any name. They
      may call PyTorch's functions, activations, norms and dropouts, linear layers, and
      Transformers' activations and RMSNorms. Those must have no hooks, and may be given only the
      layers' outputs and numbers.
    - Each layer is a `Linear` itself, with no hooks. Neither it nor its weight is shared, and no
      other method of its parent, nor a forward further out, names it.
    - The weights agree on device, scheme, type of scales, act-order, static scales of x,
      `fast_accum` and having a bias.

    The gating moves into the kernel if the forward computes `activation(gate) * up`, nothing else
    reads the two factors, and the activation is SiLU or GELU with no hooks.

    The parent gains a child, such as `fused_q_proj_k_proj_v_proj`, which holds the only copy of the
    weights and biases. The parent's class becomes a subclass of the same name. The original layers
    stay at their paths, with no `weight`. Their `bias` is a view, or a read-only copy in a layer
    that holds both gate and up. Calling one computes all the joined rows, and keeps its own.

    With more than one token, q, k and v are copied out of the joint output, since a forward may
    rely on their strides. `torch.compile` can merge those copies into later operators. Saving needs
    host memory for a packed copy of the fused weights. Loading a state dict refuses parts that no
    longer agree. A pickle whose joins the installed forward no longer allows loads with a warning,
    and runs that forward, which is slower than before fusing.
    """
    require_type("fuse", "model", model, nn.Module)
    if not join_layers(model):
        reasons = Counter(not_fused(model).values()).most_common(1)
        cause = "it has no quantised layers"
        if reasons:
            cause = f"the commonest reason that not_fused gives for a layer is: {reasons[0][0]}"
        warnings.warn(f"fuse: joined nothing in this {type(model).__name__}; {cause}", stacklevel=2)
    return model


def join_layers(model: nn.Module) -> bool:
    """`fuse` without its warning. Returns whether the model now has joined layers."""
    survey = Survey(model)
    for parent in _parents(model):
        _fuse_children(parent, survey)
    return any(isinstance(module, FusedLinear) for module in model.modules())


def not_fused(model: nn.Module) -> dict[str, str]:
    """Returns the reason for each `Linear` that is still called on its own, by its path."""
    require_type("not_fused", "model", model, nn.Module)
    return {
        path: vars(layer).get("_not_fused", "fuse has not been given a module that holds it")
        for path, layer in model.named_modules()
        if isinstance(layer, Linear) and not isinstance(layer, FusedLinear)
    }


@contextmanager
def unfused(model: nn.Module) -> Iterator[None]:
    """Within it the model shows its original layers, to be read: changes to them are lost.

    Their weights are copies in host memory, so that a GPU needs no room and keeps its addresses.
    """
    with ExitStack() as stack:
        for module in list(model.modules()):
            if isinstance(module, FusedPart):
                stack.enter_context(_acting_as(module, Linear, _parameters=module.own_parameters()))
            elif isinstance(module, FusedParent):
                hidden = {join.name for join in module._joins}
                children = {name: m for name, m in module._modules.items() if name not in hidden}
                stack.enter_context(_acting_as(module, module._unfused_class, _modules=children))
        yield


@contextmanager
def _acting_as(module: nn.Module, module_class: type[nn.Module], **state: Any) -> Iterator[None]:
    own_class, own_state = type(module), {name: vars(module)[name] for name in state}
    module.__class__ = module_class
    vars(module).update(state)
    try:
        yield
    finally:
        module.__class__ = own_class
        vars(module).update(own_state)


def _parents(model: nn.Module) -> list[nn.Module]:
    return [
        module
        for module in model.modules()
        if not isinstance(module, FusedParent)
        and any(isinstance(child, Linear) for child in module.children())
    ]


@torch.inference_mode(False)  # Otherwise the new parameters could never be loaded or trained.
def _fuse_children(parent: nn.Module, survey: Survey) -> None:
    """Changes nothing until all that can fail has been done."""
    wholes = {}
    bypassed: dict[str, Any] = {}
    reasons: dict[str, str] = {}
    for fusion, weights in plan(parent, survey, reasons):
        layers: dict[str, Any] = {name: parent.get_submodule(name) for name in fusion.layers}
        wholes[fusion.join] = FusedLinear(layers, weights, fusion.activation)
        bypassed |= layers | dict([fusion.gate] if fusion.gate else [])
    for name, reason in reasons.items():
        vars(parent.get_submodule(name))["_not_fused"] = reason
    if not wholes:
        return
    original: type = type(parent)
    parent.__class__ = fused_class(original, tuple(wholes))
    vars(parent)["_bypassed"] = bypassed
    for join, whole in wholes.items():
        parent.add_module(join.name, whole)
        for name in join.layers:
            FusedPart.replace(parent.get_submodule(name), whole, name)
