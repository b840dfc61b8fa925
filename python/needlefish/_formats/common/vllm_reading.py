"""Keeps vLLM's own loaders from misreading a saved folder.

vLLM joins layers such as q, k and v, gives the result one scheme, and does not check that a
quantised model's parameters were all loaded. Where that would give another model, the config gets
a setting that vLLM refuses and that other readers, our plugin among them, accept.
"""

from collections.abc import Iterator, Sequence

from needlefish._formats.common.writer import ANY, SavedLayer, Writer

REASON_KEY = "needlefish_vllm_would_misread"

# vLLM's name for each joined layer, and the names of its parts.
_JOINED = (
    ("qkv_proj", ("q_proj", "k_proj", "v_proj")),
    ("qkv_proj", ("query", "key", "value")),
    ("merged_qkv", ("wq", "wk", "wv")),
    ("gate_up_proj", ("gate_proj", "up_proj")),
    ("gate_up_proj", ("w1", "w3")),
    ("fused_qkv_a_proj", ("q_a_proj", "kv_a_proj_with_mqa")),
    ("fused_wqa_wkv", ("wq_a", "wkv")),
    ("in_proj_qkvz", ("in_proj_qkv", "in_proj_z")),
    ("in_proj_ba", ("in_proj_b", "in_proj_a")),
)


def joined_layers(layers: Sequence[SavedLayer]) -> Iterator[tuple[str, list[SavedLayer]]]:
    """The path of each layer that vLLM makes of several, and its quantised parts."""
    by_path = {layer.path: layer for layer in layers}
    for parent in dict.fromkeys(path.rpartition(".")[0] for path in by_path):
        for name, parts in _JOINED:
            paths = [f"{parent}.{part}" for part in parts]
            if found := [by_path[path] for path in paths if path in by_path]:
                yield f"{parent}.{name}", found


def bar_misreading(
    writer: Writer, layers: Sequence[SavedLayer], model_type: str, known_reason: str | None
) -> None:
    """Amends the writer's config, so that vLLM will either read it as `layers` or refuse it."""
    if reason := known_reason or next(_misreadings(writer, layers, model_type), None):
        writer.config[REASON_KEY] = reason
        writer.bar_vllm(REASON_KEY)


def _misreadings(writer: Writer, layers: Sequence[SavedLayer], model_type: str) -> Iterator[str]:
    has_experts = any(ANY in layer.path for layer in layers)
    if has_experts and model_type == "gpt_oss" and not writer.fuses_experts:
        yield "it skips gpt-oss's experts unless they are stored fused, as they were published"
    if model_type == "gpt2" and any(map(_has_byte_codes, layers)):
        yield "it transposes GPT-2's weights, though these are stored as [N, K]"
    if any(layer.is_tied for layer in layers):
        yield "it may not tie a head to a quantised embedding"
    for path, parts in joined_layers(layers):
        if len({part.outline.scheme for part in parts}) > 1:
            yield f"it gives all parts of {path} one scheme"
        if len({part.global_scales for part in parts}) > 1:
            yield f"it gives all parts of {path} one global scale"
    if reason := writer.vllm_misreading(layers):
        yield reason


def _has_byte_codes(layer: SavedLayer) -> bool:
    """Whether its codes take a byte each, and so are stored under the name of a float weight."""
    scheme = layer.scheme
    return scheme.has_fp8_weights or (scheme.bits == 8 and scheme.quantizes_activations)
