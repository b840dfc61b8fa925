"""The settings of rotary embeddings, which GGUF holds partly as metadata and partly as tensors."""

import math
from typing import Any

from needlefish._loading.gguf.metadata import Metadata

_YARN_NUMBERS = {
    "attention_factor": "rope.scaling.yarn_attn_factor",
    "beta_fast": "rope.scaling.yarn_beta_fast",
    "beta_slow": "rope.scaling.yarn_beta_slow",
}
# Every published Llama 3 has these, and they differ only in their factor.
_LLAMA_3 = {
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}


def rope_parameters(
    metadata: Metadata, head_size: int, may_be_partial: bool = False
) -> dict[str, Any]:
    """`may_be_partial` says whether Transformers' model can rotate only a part of each head."""
    if not may_be_partial:
        metadata.expect("rope.dimension_count", head_size)
    size = metadata.count("rope.dimension_count", head_size)
    theta = metadata.number("rope.freq_base", 10000.0)
    parameters = {"rope_theta": theta} | _scaling(metadata, theta, size // 2)
    return parameters | ({"partial_rotary_factor": size / head_size} if may_be_partial else {})


def _scaling(metadata: Metadata, theta: float, pairs: int) -> dict[str, Any]:
    context = metadata.count("context_length")
    original = metadata.count("rope.scaling.original_context_length", context)
    if "rope_factors_long.weight" in metadata.tensors:
        short, long = (
            metadata.take_factors(f"rope_factors_{each}.weight", pairs)
            for each in ("short", "long")
        )
        attention_factor = metadata.number("rope.scaling.attn_factor", 1.0)
        return _tables(short, long, attention_factor, original, context)
    if "rope_freqs.weight" in metadata.tensors:
        divisors = metadata.take_factors("rope_freqs.weight", pairs)
        usual = _llama_3_divisors(theta, pairs, max(divisors))
        if all(math.isclose(a, b, rel_tol=1e-4) for a, b in zip(divisors, usual, strict=True)):
            return {"rope_type": "llama3", "factor": max(divisors), **_LLAMA_3}
        return _tables(divisors, divisors, 1.0, context, context)

    kind = metadata.get("rope.scaling.type") or "linear"
    if kind not in ("none", "linear", "yarn"):
        metadata.all.refuse(metadata.key("rope.scaling.type"), "none, linear or yarn")
    factor = metadata.number("rope.scaling.factor", metadata.number("rope.scale_linear", 1.0))
    if kind == "none" or factor == 1:
        return {"rope_type": "default"}
    scaling = {"rope_type": kind, "factor": factor}
    if kind == "yarn":
        scaling["original_max_position_embeddings"] = original
        scaling |= {
            name: metadata.number(key) for name, key in _YARN_NUMBERS.items() if metadata.get(key)
        }
        if (truncate := metadata.get("rope.scaling.yarn_truncate")) is not None:
            scaling["truncate"] = bool(truncate)
    return scaling


def _tables(
    short: list[float], long: list[float], attention_factor: float, original: int, context: int
) -> dict[str, Any]:
    """LongRoPE divides each frequency by a number of its own, so it holds any table."""
    return {
        "rope_type": "longrope",
        "short_factor": short,
        "long_factor": long,
        "factor": context / original,
        "attention_factor": attention_factor,
        "original_max_position_embeddings": original,
    }


def _llama_3_divisors(theta: float, pairs: int, factor: float) -> list[float]:
    """Slow waves are stretched by `factor` and fast ones are kept, with a ramp between them."""
    low, high, context = _LLAMA_3.values()
    turns = (context / (2 * math.pi * theta ** (pair / pairs)) for pair in range(pairs))
    ramps = (min(max((each - low) / (high - low), 0), 1) for each in turns)
    return [1 / ((1 - ramp) / factor + ramp) for ramp in ramps]
