"""Says how much of a model a GPU may fold into int8, with no GPU and without fast_accum.

Run it as `python benchmarks/folding.py MODEL [SCHEME...]`. It quantises each layer to nearest.
"""

from typing import Annotated

import torch
import typer
from transformers import AutoModelForCausalLM

import needlefish as nf

SCHEMES = ("w4a8-g128", "w4a8-g64", "w4a8-g32", "w4a8-g128-zp")


def folding_share(weight: nf.PackedWeight) -> float:
    packed, layout = torch.ops.needlefish._pack(*weight.unpack()._operands(), "cuda")
    return float(torch.ops.needlefish._folding_share(packed, layout))


def main(model: str, schemes: Annotated[list[str] | None, typer.Argument()] = None) -> None:
    for scheme in schemes or SCHEMES:
        quantized = nf.quantize_(AutoModelForCausalLM.from_pretrained(model), scheme)
        weights = [each.weight for each in quantized.modules() if isinstance(each, nf.Linear)]
        folding = sum(folding_share(weight) * weight.numel() for weight in weights)
        typer.echo(f"{scheme}: {folding / sum(weight.numel() for weight in weights):.0%} folds")


if __name__ == "__main__":
    typer.run(main)
