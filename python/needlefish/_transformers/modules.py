"""What the modules of Transformers' models are and do, found without importing Transformers."""

import re
import sys
from collections.abc import Callable
from functools import partial
from types import FunctionType
from typing import Any, NamedTuple

from torch import Tensor, nn

_ACTIVATIONS = "transformers.activations"
MODELING = "transformers.modeling_utils"  # Where `PreTrainedModel` is defined.
DIFFUSERS_MODELING = "diffusers.models.modeling_utils"
_GATED_FORMS = {
    "SiLUActivation": "swiglu",
    "GELUActivation": "geglu",
    "GELUTanh": "geglu_tanh",
    "NewGELUActivation": "geglu_tanh",
    "FastGELUActivation": "geglu_tanh",
    "AccurateGELUActivation": "geglu_tanh",
}
_TOWER_CONFIG = re.compile(r"vision|visual|image|video|audio|speech|codec|vq")
_TASK_HEADS = ("classifier", "classification_head", "score", "qa_outputs")


class ExpertsTraits(NamedTuple):
    """What a module that follows Transformers' interface for experts declares of itself."""

    has_gate: bool
    has_bias: bool
    has_output_norm: bool
    is_transposed: bool
    activate: Callable[[Tensor], Tensor]  # It includes any gating.
    is_masked: bool = False  # Whether each expert is given every token, or zeros in its place.


def is_model(module: nn.Module) -> bool:
    """Whether it is a `PreTrainedModel`."""
    return isinstance(module, getattr(sys.modules.get(MODELING), "PreTrainedModel", ()))


def generating_models(model: nn.Module) -> list[nn.Module]:
    """Those of its modules, itself included, that run Transformers' loop of generation."""
    mixin = getattr(sys.modules.get("transformers.generation.utils"), "GenerationMixin", ())
    return [module for module in model.modules() if isinstance(module, mixin)]


def has_adapters(model: nn.Module) -> bool:
    """Whether it is a `PreTrainedModel` with adapters from its `add_adapter` or `load_adapter`."""
    return is_model(model) and bool(model._hf_peft_config_loaded)


def is_diffusers_model(module: nn.Module) -> bool:
    return isinstance(module, getattr(sys.modules.get(DIFFUSERS_MODELING), "ModelMixin", ()))


def float32_module_names(model: Any) -> set[str]:
    """The names of the modules that a model of diffusers keeps in float32."""
    return set(model._keep_in_fp32_modules or ())


def tower_modules(model: nn.Module) -> set[nn.Module]:
    """The modules of a multimodal model's vision and audio towers, and of their projectors."""
    towers: set[nn.Module] = set()

    def visit(module: nn.Module, tower_configs: set[type], is_glue: bool) -> None:
        config = getattr(module, "config", None)
        if type(config) in tower_configs:
            return towers.update(module.modules())
        if (names := getattr(config, "sub_configs", None)) is not None:
            own = {
                type(getattr(config, name, None)) for name in filter(_TOWER_CONFIG.search, names)
            }
            own.discard(type(None))
            tower_configs = tower_configs | own
            # A model that holds both towers and a text model has only projectors of its own.
            is_glue = bool(own) and "text_config" in names
        if is_glue:
            towers.add(module)
        for child in module.children():
            visit(child, tower_configs, is_glue)

    visit(model, set(), False)
    return towers


def task_head_modules(model: nn.Module) -> set[nn.Module]:
    """The modules of the heads that classify or answer, which PEFT trains whole."""
    return {
        module
        for whole in filter(is_model, model.modules())
        for name, child in whole.named_children()
        if name.endswith(_TASK_HEADS)
        for module in child.modules()
    }


def is_conv1d_class(cls: type) -> bool:
    """Whether it is GPT-2's linear layer, whose weight is [K, N]."""
    return _is_theirs(cls) and cls.__name__ == "Conv1D"


def was_conv1d(layer: nn.Module) -> bool:
    """Whether a layer that was converted in place still has the attributes of a `Conv1D`."""
    return hasattr(layer, "nf")


def is_plain_linear_class(cls: type) -> bool:
    """Whether it has a forward of its own that computes only x Wᵀ + b."""
    return is_conv1d_class(cls) or (_is_theirs(cls) and cls.__name__ == "FalconLinear")


def is_router(module: nn.Module) -> bool:
    """Whether it chooses experts. It multiplies by its weight in its own way."""
    return type(module).__name__.endswith("Router")


def is_squared_relu(module: nn.Module) -> bool:
    cls = type(module)
    return (cls.__module__, cls.__name__) == (_ACTIVATIONS, "ReLUSquaredActivation")


def gated_form(activation: object) -> str | None:
    """`linear`'s name for gating by one of Transformers' activations, if it has one."""
    cls = type(activation)
    return _GATED_FORMS.get(cls.__name__) if cls.__module__ == _ACTIVATIONS else None


def is_activation_or_norm(callee: object) -> bool:
    """These write to nothing but their arguments."""
    is_norm = _is_theirs(type(callee)) and type(callee).__name__.endswith("RMSNorm")
    return is_norm or getattr(callee, "__module__", None) == _ACTIVATIONS


def passes_call_on(wrapper: FunctionType) -> bool:
    """Whether a decorator's wrapper calls the forward in its closure, and touches no layer."""
    home = wrapper.__globals__.get("__name__", "")
    renames_keywords = home == "transformers.utils.deprecation"
    # `use_kernelized_func` chooses a kernel for functions such as the rotary embedding.
    chooses_kernels = home.startswith("kernels.") and wrapper.__code__.co_name == "new_forward"
    return renames_keywords or chooses_kernels


def experts_traits(module: Any) -> ExpertsTraits | None:
    """Returns None unless its forward is Llama 4's or the interface's, which fix all but gating."""
    scope = getattr(type(module).forward, "__globals__", {})
    is_replaced = "forward" in vars(module) and "_old_forward" not in vars(module)
    if is_replaced:
        return None
    if _is_theirs(type(module)) and type(module).__name__ == "Llama4TextExperts":
        activate = partial(_gate_first_half, module.act_fn)
        return ExpertsTraits(
            True, False, False, is_transposed=True, activate=activate, is_masked=True
        )
    if scope.get("__name__") != "transformers.integrations.moe":
        return None
    return ExpertsTraits(
        has_gate=module.has_gate,
        has_bias=module.has_bias,
        has_output_norm=getattr(module, "has_post_expert_norm", False),  # 5.17 has none.
        is_transposed=module.is_transposed,
        activate=module._apply_gate if module.has_gate else module.act_fn,
    )


def follow_class_change(module: Any) -> None:
    """A device map's hook goes on calling the forward that it found, unless it is told."""
    if "_old_forward" in vars(module):
        module._old_forward = partial(type(module).forward, module)


def _gate_first_half(function: Callable[[Tensor], Tensor], y: Tensor) -> Tensor:
    gate, up = y.chunk(2, dim=-1)
    return function(gate) * up


def _is_theirs(cls: type) -> bool:
    return cls.__module__.startswith("transformers.")
