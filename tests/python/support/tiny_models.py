"""A tiny model of any of Transformers' architectures, made by shrinking its default config."""

import re

import torch
import transformers
from transformers.models.auto import modeling_auto

# The first of these that has an architecture gives its class.
_CLASS_NAMES = [
    modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    modeling_auto.MODEL_MAPPING_NAMES,
]
ARCHITECTURES = sorted({kind for names in _CLASS_NAMES for kind in names})

_MOST_VALUES = 8_000_000
_VOCABULARY = 128
# By a pattern for its name, what a setting becomes. The first that matches counts.
_SIZES = {
    r"(\w+_)?vocab_size\w*": _VOCABULARY,
    r"qk_head_dim": 32,
    r"(linear_)?(qk_\w+|v|key|value)_head_dim|head_dim|d_kv|d_head|kv_channels": 16,
    r"(mamba_)?(d_state|state_size|chunk_size)|ssm_state_size|rotary_dim": 16,
    r"mamba_(n|num)_heads": 8,
    r"mamba_(d_head|head_dim)": 16,
    r"(mamba_)?n_groups?|topk_group": 1,
    r"(\w+_)?(num|n)_(\w+_)?heads?|(en|de)coder_attention_heads": 4,
    r"num_experts_per_tok(en)?|moe_topk|moe_k|top_k_experts": 2,
    r"(moe_)?(num|n)_(local_|routed_|zero_)?experts": 4,
    r"first_k_dense_replace|num_dense_layers": 1,
    r"(\w+_)?(intermediate_size\w*|ffn_dim|ffn_hidden_size)|d_ff|d_inner|mlp_dim|dff": 128,
    r"(\w+_)?(hidden_size|embed_dim|embedding_size)|d_model|n_embd|dim|emb_dim|lru_width": 64,
    r"word_embed_proj_dim|\w+_lora_rank|projection_size": 64,
    r"vision_output_dim|projector_(input|output)_dim": 64,
}
# Default configs leave these open, though their models need them.
_NEEDED = {"head_dim", "num_experts_per_tok", "n_routed_experts", "vocab_size"}
# A config computes these again from the rest.
_DERIVED = {
    "id2label",
    "label2id",
    "out_features",
    "out_indices",
    "stage_names",
    "per_layer_config",
}
_BY_ARCHITECTURE = {
    "bamba": {"attn_layer_indices": [1]},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "kv_n_heads": 4, "clip_qkv": 8.0}},
    "dots1": {"n_shared_experts": 1},
    "esm": {"pad_token_id": 1, "mask_token_id": 2},
    "falcon_h1": {"mamba_d_ssm": 128},
    "gemma3n_text": {"num_kv_shared_layers": 0},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"]},
    "layoutlmv3": {"coordinate_size": 12, "shape_size": 8},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "mistral4": {"head_dim": 32},
    "mobilebert": {"intra_bottleneck_size": 64, "embedding_size": 32},
    "mamba2": {"num_heads": 8},
    "nemotron": {"num_key_value_heads": 4},
    "swin": {"depths": [2, 2], "num_heads": [2, 4], "image_size": 56},
    "wavlm": {"conv_dim": [32] * 7},
}
_DEPTH = re.compile(r"num_(hidden_|(en|de)coder_)?layers|n_layers?|(en|de)coder_layers|depth")


def _shrunk(settings, depth):
    """Lists that have an entry for each layer are cut too, keeping each kind of layer."""
    if not all(isinstance(key, str) for key in settings):
        return settings
    depths = {v for k, v in settings.items() if _DEPTH.fullmatch(k) and type(v) is int}
    result = {}
    for key, value in settings.items():
        if key in _DERIVED:
            continue
        size = next((n for names, n in _SIZES.items() if re.fullmatch(names, key)), None)
        if isinstance(value, dict):
            value = _shrunk(value, depth)
        elif key == "mrope_section":
            value = [2, 3, 3]
        elif type(value) is int and _DEPTH.fullmatch(key):
            value = min(value, depth)
        elif size and (value > 0 if type(value) is int else value is None and key in _NEEDED):
            value = size
        elif type(value) is int and key.endswith("token_id") and value >= _VOCABULARY:
            value = 1
        elif isinstance(value, list) and len(value) in depths and len(value) > depth:
            other = next((each for each in value if each != value[0]), value[0])
            value = [*value[: depth - 1], other]
        result[key] = value
    return result


def _with_rope_sections(settings, sections):
    """Multimodal models have default ones in their code, which suit only their own heads."""
    text = settings.get("text_config") or settings
    if isinstance(rope := text.get("rope_parameters"), dict):
        text["rope_parameters"] = rope | {"mrope_section": sections}
    return settings


def _configs(kind):
    """Guesses, of which the first that runs is used."""
    default = transformers.AutoConfig.for_model(kind).to_dict()
    for depth in (2, 6):
        yield _shrunk(default, depth) | _BY_ARCHITECTURE.get(kind, {})
    for sections in ([2, 3, 3], [2, 1, 1]):
        yield _with_rope_sections(_shrunk(default, 2), sections)
    # Only the depth is cut.
    yield {k: 2 if _DEPTH.fullmatch(k) and type(v) is int else v for k, v in default.items()}


def run(model):
    """Its first output, in float32."""
    generator = torch.Generator().manual_seed(0)
    config, name = model.config, model.main_input_name
    tokens = torch.randint(3, 100, (2, 8), generator=generator)
    inputs = {"input_ids": tokens}
    compares_images = hasattr(model, "logit_scale") and hasattr(config, "vision_config")
    if name == "pixel_values" or compares_images:
        size = getattr(getattr(config, "vision_config", config), "image_size", 64)
        size = [size, size] if isinstance(size, int) else size
        images = {"pixel_values": torch.randn(1, 3, *size, generator=generator).to(model.dtype)}
        inputs = inputs | images if compares_images else images
    elif name == "input_values":
        inputs = {name: torch.randn(2, 2000, generator=generator).to(model.dtype)}
    elif name == "input_features":
        shape = (2, config.num_mel_bins, 2 * config.max_source_positions)
        inputs = {name: torch.randn(shape, generator=generator).to(model.dtype)}
    if config.is_encoder_decoder and name != "pixel_values":
        inputs["decoder_input_ids"] = tokens
    torch.manual_seed(0)  # Some models draw random numbers even in inference.
    with torch.no_grad():
        return model(**inputs)[0].float()


def make_lossless(model):
    """Gives each matrix values that "wfp8a16" holds exactly, so that no result may change."""
    for name, parameter in model.named_parameters():
        if parameter.dim() in (2, 3) and parameter.is_floating_point() and "A_log" not in name:
            parameter.data.copy_((torch.randint(2, parameter.shape) * 2 - 1) * 448 / 2**13)
    return model


def tiny_model(kind, folder, **changes):
    """Saves one in `folder`, and returns it as Transformers loads it from there.

    `changes` are settings of its text model.

    Raises `LookupError` if no guess at a small config gives a model that Transformers can run.
    """
    names = next(names[kind] for names in _CLASS_NAMES if kind in names)
    causes = []
    try:
        model_class = getattr(transformers, names if isinstance(names, str) else names[0])
        guesses = list(_configs(kind))
    except Exception as error:
        raise LookupError(f"it has no default config: {error!r:.100}") from error
    for settings in guesses:
        try:
            (settings.get("text_config") or settings).update(changes)
            config = transformers.CONFIG_MAPPING[kind].from_dict(settings)
            with torch.device("meta"):
                if model_class(config).num_parameters() > _MOST_VALUES:
                    raise ValueError("it is too large")
            make_lossless(model_class(config)).save_pretrained(folder)
            model, report = model_class.from_pretrained(folder, output_loading_info=True)
            if report["missing_keys"]:
                raise ValueError("it does not load what it saved")
            if not run(model).isfinite().all():
                raise ValueError("its output is not finite")
        except Exception as error:  # A wrong guess fails wherever the model's code meets it.
            causes.append(f"{error!r:.100}")
        else:
            return model
    raise LookupError(f"Transformers runs no tiny one: {causes[0]}")
