"""Makes a config of Transformers from a GGUF file's metadata.

A file omits what llama.cpp knows of each architecture, so only those that are listed here load.
"""

from collections.abc import Callable
from typing import Any

from needlefish._loading.gguf.metadata import Metadata
from needlefish._loading.gguf.rope import rope_parameters
from needlefish._loading.gguf.vocabulary import Vocabulary

Config = dict[str, Any]


def make_config(metadata: Metadata) -> Config:
    if metadata.architecture not in _ARCHITECTURES:
        metadata.all.refuse("general.architecture", f"one of {', '.join(_ARCHITECTURES)}")
    metadata.expect("attention.causal", True)
    width, heads = metadata.count("embedding_length"), metadata.count("attention.head_count")
    config: Config = {
        "vocab_size": metadata.tensor("token_embd.weight").shape[0],
        "hidden_size": width,
        "num_hidden_layers": metadata.count("block_count"),
        "num_attention_heads": heads,
        "num_key_value_heads": metadata.count("attention.head_count_kv", heads),
        "head_dim": metadata.count("attention.key_length", width // heads),
        "max_position_embeddings": metadata.count("context_length"),
        "rms_norm_eps": metadata.number("attention.layer_norm_rms_epsilon"),
        "tie_word_embeddings": "output.weight" not in metadata.tensors,
    }
    if metadata.get("feed_forward_length"):  # A model with experts in every layer may have none.
        config["intermediate_size"] = metadata.count("feed_forward_length")
    config |= _special_tokens(metadata)
    config |= _ARCHITECTURES[metadata.architecture](metadata, config)
    metadata.refuse_unapplied()
    return config


def _special_tokens(metadata: Metadata) -> Config:
    vocabulary = Vocabulary(metadata)
    return {
        "bos_token_id": vocabulary.token("bos"),
        "eos_token_id": vocabulary.ends() or None,
        "pad_token_id": vocabulary.token("padding"),
    }


def _model(model_type: str, metadata: Metadata, config: Config, **settings: Any) -> Config:
    """Adds the plain rotary embedding, unless `settings` have their own."""
    if "rope_parameters" not in settings:
        settings["rope_parameters"] = rope_parameters(metadata, config["head_dim"])
    return {"model_type": model_type, **settings}


def _experts(metadata: Metadata, count_key: str, size_key: str) -> Config:
    """The keys are the config's names for the number of experts and for their size."""
    downs = metadata.tensor("blk.0.ffn_down_exps.weight")  # Older files do not state the size.
    return {
        count_key: metadata.count("expert_count"),
        "num_experts_per_tok": metadata.count("expert_used_count"),
        size_key: metadata.count("expert_feed_forward_length", downs.shape[-1]),
    }


def _has_bias(metadata: Metadata, layer: str) -> bool:
    return f"blk.0.{layer}.bias" in metadata.tensors


def _llama(metadata: Metadata, config: Config) -> Config:
    """Mistral and Mixtral are stored as Llama is."""
    if metadata.count("expert_count", 0, least=0):
        experts = _experts(metadata, "num_local_experts", "intermediate_size")
        return _model("mixtral", metadata, config, **experts)
    metadata.expect("expert_used_count", 0)
    biases = {
        "attention_bias": _has_bias(metadata, "attn_q"),
        "mlp_bias": _has_bias(metadata, "ffn_up"),
    }
    return _model("llama", metadata, config, **biases)


def _qwen2(metadata: Metadata, config: Config) -> Config:
    return _model("qwen2", metadata, config)


def _qwen3(metadata: Metadata, config: Config) -> Config:
    return _model("qwen3", metadata, config, attention_bias=_has_bias(metadata, "attn_q"))


def _qwen2_moe(metadata: Metadata, config: Config) -> Config:
    experts = _experts(metadata, "num_experts", "moe_intermediate_size")
    return _model(
        "qwen2_moe", metadata, config, norm_topk_prob=False, **experts, **_shared_expert(metadata)
    )


def _qwen3_moe(metadata: Metadata, config: Config) -> Config:
    experts = _experts(metadata, "num_experts", "moe_intermediate_size")
    return _model("qwen3_moe", metadata, config, norm_topk_prob=True, **experts)


def _shared_expert(metadata: Metadata) -> Config:
    stored = metadata.tensor("blk.0.ffn_gate_shexp.weight").shape[0]
    size = metadata.count("expert_shared_feed_forward_length", stored)
    return {"shared_expert_intermediate_size": size}


def _qwen3_5(metadata: Metadata, config: Config) -> Config:
    """The file counts its draft layers among its blocks."""
    layers = config["num_hidden_layers"] - metadata.count("nextn_predict_layers", 0, least=0)
    interval = metadata.count("full_attention_interval", 4)
    is_linear = [(layer + 1) % interval != 0 for layer in range(min(layers, len(metadata.tensors)))]
    is_linear = _list(metadata, "attention.recurrent_layers", is_linear)[:layers]
    sections = [each for each in _list(metadata, "rope.dimension_sections", [11, 11, 10]) if each]
    rope = rope_parameters(metadata, config["head_dim"], may_be_partial=True)
    value_heads = metadata.count("ssm.time_step_rank")
    return {
        "model_type": "qwen3_5_text",
        "num_hidden_layers": layers,
        "layer_types": ["linear_attention" if each else "full_attention" for each in is_linear],
        "rope_parameters": rope | {"mrope_section": sections, "mrope_interleaved": True},
        "linear_conv_kernel_dim": metadata.count("ssm.conv_kernel"),
        "linear_key_head_dim": metadata.count("ssm.state_size"),
        "linear_num_key_heads": metadata.count("ssm.group_count"),
        "linear_num_value_heads": value_heads,
        "linear_value_head_dim": metadata.count("ssm.inner_size") // value_heads,
    }


def _qwen3_5_moe(metadata: Metadata, config: Config) -> Config:
    experts = _experts(metadata, "num_experts", "moe_intermediate_size") | _shared_expert(metadata)
    return _qwen3_5(metadata, config) | experts | {"model_type": "qwen3_5_moe_text"}


def _list(metadata: Metadata, key: str, default: list[Any]) -> list[Any]:
    values = default if metadata.get(key) is None else metadata.get(key)
    if not isinstance(values, list):
        metadata.all.refuse(metadata.key(key), "an array")
    return values


def _sliding_layers(metadata: Metadata, config: Config, period: int) -> Config:
    """A file may give a flag for each layer, or the period with which a layer sees everything."""
    key, layers = "attention.sliding_window_pattern", config["num_hidden_layers"]
    slides = metadata.get(key)
    if not isinstance(slides, list):
        period = metadata.count(key, period)
        slides = [(layer + 1) % period for layer in range(min(layers, len(metadata.tensors)))]
    elif len(slides) != layers:
        metadata.all.refuse(metadata.key(key), f"a period, or {layers} flags")
    return {"layer_types": ["sliding_attention" if each else "full_attention" for each in slides]}


def _gemma(config: Config, layers_of_27b: int) -> Config:
    """The 27B models scale their queries otherwise, and only their depth tells them apart."""
    is_27b = config["num_hidden_layers"] == layers_of_27b
    share = config["hidden_size"] // config["num_attention_heads"]
    return {"query_pre_attn_scalar": share if is_27b else config["head_dim"]}


def _gemma2(metadata: Metadata, config: Config) -> Config:
    metadata.expect("rope.freq_base_swa", metadata.number("rope.freq_base", 10000.0))
    return _model(
        "gemma2",
        metadata,
        config,
        sliding_window=metadata.count("attention.sliding_window", 4096),
        attn_logit_softcapping=metadata.number("attn_logit_softcapping", 50.0),
        final_logit_softcapping=metadata.number("final_logit_softcapping", 30.0),
        **_sliding_layers(metadata, config, period=2),
        **_gemma(config, layers_of_27b=46),
    )


def _gemma3(metadata: Metadata, config: Config) -> Config:
    local = {"rope_type": "default", "rope_theta": metadata.number("rope.freq_base_swa", 10000.0)}
    full = rope_parameters(metadata, config["head_dim"])
    has_cap = metadata.get("final_logit_softcapping")
    return {
        "model_type": "gemma3_text",
        "rope_parameters": {"full_attention": full, "sliding_attention": local},
        "sliding_window": metadata.count("attention.sliding_window"),
        "final_logit_softcapping": metadata.number("final_logit_softcapping") if has_cap else None,
        **_sliding_layers(metadata, config, period=6),
        **_gemma(config, layers_of_27b=62),
    }


def _phi3(metadata: Metadata, config: Config) -> Config:
    rope = rope_parameters(metadata, config["head_dim"], may_be_partial=True)
    context = config["max_position_embeddings"]
    return {
        "model_type": "phi3",
        "rope_parameters": rope,
        "original_max_position_embeddings": rope.get("original_max_position_embeddings", context),
        "sliding_window": metadata.count("attention.sliding_window", 0, least=0) or None,
    }


def _gpt_oss(metadata: Metadata, config: Config) -> Config:
    rope = rope_parameters(metadata, config["head_dim"])
    metadata.expect("rope.freq_base_swa", rope["rope_theta"])
    return {
        "model_type": "gpt_oss",
        "rope_parameters": ({"truncate": False} if rope["rope_type"] == "yarn" else {}) | rope,
        "sliding_window": metadata.count("attention.sliding_window"),
        **_sliding_layers(metadata, config, period=2),
        **_experts(metadata, "num_local_experts", "intermediate_size"),
    }


# Each function gives the settings that not all architectures have.
_ARCHITECTURES: dict[str, Callable[[Metadata, Config], Config]] = {
    "llama": _llama,
    "qwen2": _qwen2,
    "qwen2moe": _qwen2_moe,
    "qwen3": _qwen3,
    "qwen3moe": _qwen3_moe,
    "qwen35": _qwen3_5,
    "qwen35moe": _qwen3_5_moe,
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "phi3": _phi3,
    "gpt-oss": _gpt_oss,
}
