"""Compares calibration with rounding to nearest, and with llm-compressor on the same tokens.

Run it as `python benchmarks/calibration_accuracy.py TEXT`. The model samples its own calibration
text, as in `needlefish quantize --calibrate`, and is then measured on TEXT, as in `needlefish
check`. Each model is saved and loaded again, unless no format holds its scheme.
"""

import tempfile
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.pytorch_utils import Conv1D

import needlefish as nf
from needlefish._core.scheme import Scheme
from needlefish.cli import _quality
from needlefish.cli._calibrate import DEFAULT_TOKENS, WINDOWS_IN_BATCH, Calibration
from needlefish.cli._models import Checkpoint

CPU = torch.device("cpu")
SCHEMES = ["w4a16-g32-zp", "nvfp4", "w4a16-g64", "w4a8-g128", "w3a16-g32-zp", "w8a16-2of4"]


def calibrated(name: str, scheme: str, tokens: torch.Tensor) -> Any:
    model = nf.quantize_(
        nf.from_pretrained(name), scheme, calibration=tokens.split(WINDOWS_IN_BATCH)
    )
    with tempfile.TemporaryDirectory() as folder:
        try:
            nf.save_pretrained(model, folder)
        except ValueError as refusal:
            print(f"{scheme} is measured before saving: {refusal}")
            return model.float()
        return nf.from_pretrained(folder, CPU, torch.float32)


def by_llm_compressor(name: str, scheme: str, tokens: torch.Tensor) -> Any:
    """GPTQ with the imatrix_mse observer. The model that it returns has dequantised weights."""
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import GPTQModifier

    parsed = Scheme.parse(scheme)
    weights = QuantizationArgs(
        num_bits=parsed.bits,
        strategy="group",
        group_size=parsed.group_size,
        symmetric=not parsed.has_zero_points,
        observer="imatrix_mse",
    )
    groups = {"layers": QuantizationScheme(targets=["Linear"], weights=weights)}
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    for path, layer in list(model.named_modules()):
        if isinstance(layer, Conv1D):  # It quantises only nn.Linear.
            linear = torch.nn.Linear(*layer.weight.shape)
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


def main(
    text: Path,
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    scheme: list[str] = SCHEMES,
    max_tokens: int = 8192,
    context: int = 1024,
    peer: Annotated[bool, typer.Option(help="For weight-only integer schemes in groups.")] = False,
) -> None:
    checkpoint = Checkpoint("benchmark", model, CPU, None)
    tokens = Calibration(checkpoint, None, DEFAULT_TOKENS, CPU).windows
    content = _quality.read_text(text)
    windows = _quality.make_windows(checkpoint.tokenizer(), content, context, max_tokens)
    exact = nf.from_pretrained(model, CPU, torch.float32)
    for each in scheme:
        models = {
            "float": exact,
            "rounded to nearest": nf.from_pretrained(model, CPU, torch.float32, scheme=each),
            "calibrated": calibrated(model, each, tokens),
        }
        if peer:
            models["llm-compressor"] = by_llm_compressor(model, each, tokens)
        qualities = _quality.evaluate(list(models.values()), windows)
        for method, quality in zip(models, qualities, strict=True):
            figures = f"perplexity {quality.perplexity:.2f}, KL divergence {quality.divergence:.4f}"
            print(f"{each}, {method}: {figures}", flush=True)


if __name__ == "__main__":
    typer.run(main)
