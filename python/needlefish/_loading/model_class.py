"""Builds the class of model that a checkpoint was saved from."""

import re
from collections.abc import Iterable
from typing import Any

import torch
import transformers

from needlefish._files.errors import show
from needlefish._transformers import loading

_TASK = re.compile(r"For[A-Z]\w+$|LMHeadModel$")
# The auto classes of models that write text, each with the configs that it takes.
_CAUSAL = {"AutoModelForCausalLM": transformers.MODEL_FOR_CAUSAL_LM_MAPPING}
_CONDITIONAL = {
    "AutoModelForMultimodalLM": transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING,
    "AutoModelForSeq2SeqLM": transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
    "AutoModelForSpeechSeq2Seq": transformers.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING,
}


def make_model(
    config: Any, stored_names: Iterable[str], dtype: torch.dtype, trust_remote_code: bool
) -> Any:
    own_classes = getattr(config, "auto_map", {}) if trust_remote_code else {}
    if own_classes:
        auto_name = _auto_name_for_own_code(config, own_classes)
    elif named := _named_class(config):
        return loading.build(named, config, dtype=dtype)
    else:
        auto_name = _auto_name(config, any("lm_head" in name.split(".") for name in stored_names))
    auto = getattr(transformers, auto_name)
    return auto.from_config(config, dtype=dtype, trust_remote_code=trust_remote_code)


def _named_class(config: Any) -> Any:
    for name in config.architectures or ():
        named: Any = getattr(transformers, name, None)
        is_model = isinstance(named, type) and issubclass(named, transformers.PreTrainedModel)
        if is_model and named.config_class is type(config):
            return named
    return None


def _auto_name(config: Any, has_head: bool) -> str:
    """Many checkpoints name a class as its makers spell it. Its ending still tells the task."""
    name = next(iter(config.architectures or ()), "")
    task = found[0] if (found := _TASK.search(name)) else None
    if task == "ForConditionalGeneration":
        candidates = _CONDITIONAL | _CAUSAL
    elif task in ("ForCausalLM", "LMHeadModel") or (task is None and has_head):
        candidates = _CAUSAL | _CONDITIONAL
    elif task is None:
        candidates = _CAUSAL
    elif hasattr(transformers, f"AutoModel{task}"):
        return f"AutoModel{task}"
    else:
        candidates = {}
    for auto_name, configs in candidates.items():
        if type(config) in configs:
            return auto_name
    if task is not None:  # The base model would load, and leave the head out.
        raise ValueError(
            f"architectures has {show(name)}, and no class for {config.model_type} does that "
            "task; a class of the checkpoint's own needs trust_remote_code=True"
        )
    return "AutoModel"


def _auto_name_for_own_code(config: Any, own_classes: dict[str, Any]) -> str:
    named = [
        auto_name
        for auto_name, path in own_classes.items()
        if auto_name.startswith("AutoModel")
        and hasattr(transformers, auto_name)
        and path.rpartition(".")[2] in (config.architectures or ())
    ]
    if named:
        return named[0]
    is_causal = "AutoModelForCausalLM" in own_classes
    if is_causal or type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return "AutoModelForCausalLM"
    return "AutoModel"
