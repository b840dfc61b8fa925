"""Has other tools calibrate a model, for `calibration_accuracy.py`.

Each takes a weight-only integer scheme in groups, and returns a model with dequantised weights. The
docs' figures are of llmcompressor 0.15.0 and auto-round 0.16.1. They need an older Transformers, so
install them in an environment of their own.
"""

from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.pytorch_utils import Conv1D

from needlefish._core.scheme import Scheme


def by_llm_compressor(name: str, scheme: str, tokens: torch.Tensor, device: torch.device) -> Any:
    """GPTQ with the imatrix_mse observer, which is its best recipe here."""
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import GPTQModifier

    parsed = _integers_in_groups(scheme)
    weights = QuantizationArgs(
        num_bits=parsed.bits,
        strategy="group",
        group_size=parsed.group_size,
        symmetric=not parsed.has_zero_points,
        observer="imatrix_mse",
    )
    groups = {"layers": QuantizationScheme(targets=["Linear"], weights=weights)}
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, device_map=device)
    for path, layer in list(model.named_modules()):
        if isinstance(layer, Conv1D):  # It quantises only nn.Linear.
            linear = torch.nn.Linear(*layer.weight.shape, device=device)
            linear.load_state_dict({"weight": layer.weight.T, "bias": layer.bias})
            model.set_submodule(path, linear)
    rows = [{"input_ids": row, "attention_mask": torch.ones_like(row)} for row in tokens]
    oneshot(
        model=model,
        processor=AutoTokenizer.from_pretrained(name),
        dataset=torch.utils.data.DataLoader(rows),
        recipe=GPTQModifier(config_groups=groups, ignore=["lm_head"]),
    )
    return model


def by_auto_round(name: str, scheme: str, tokens: torch.Tensor, device: torch.device) -> Any:
    """Its default recipe: 200 steps for each block, on batches of 8 sequences."""
    from auto_round import AutoRound

    parsed = _integers_in_groups(scheme)
    model, _ = AutoRound(
        AutoModelForCausalLM.from_pretrained(name),
        AutoTokenizer.from_pretrained(name),
        bits=parsed.bits,
        group_size=parsed.group_size,
        sym=not parsed.has_zero_points,
        dataset=list(tokens.split(1)),
        nsamples=len(tokens),
        seqlen=tokens.shape[1],
        device_map=str(device),
    ).quantize()
    return model.to(device, torch.float32)


def _integers_in_groups(text: str) -> Scheme:
    scheme = Scheme.parse(text)
    zero_points = "integer" if scheme.has_zero_points else "none"
    plain = Scheme(scheme.weight, group_size=scheme.group_size, zero_points=zero_points)
    if scheme != plain or not (scheme.is_integer and scheme.group_size):
        raise ValueError(f"a peer needs a scheme such as w4a16-g32 or w4a16-g32-zp, got {text}")
    return scheme
