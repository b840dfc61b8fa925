"""Times generation on the CPU, with a model as `needlefish generate` runs it and as floats.

Run it as `python benchmarks/cpu_generate.py MODEL`. The models take turns.
"""

import statistics
import time
from typing import Annotated, Any

import torch
import typer
from transformers import AutoModelForCausalLM, AutoTokenizer

import needlefish as nf
from needlefish._models.convert import pack_output_head

PROMPT = "Why is the sky blue? Explain it to a child of ten, and then to a physicist."


@torch.inference_mode()
def tokens_a_second(model: Any, inputs: Any, tokens: int) -> float:
    """The prompt's time counts, as it does in the command."""
    start = time.perf_counter()
    model.generate(
        **inputs, min_new_tokens=tokens, max_new_tokens=tokens, do_sample=False, pad_token_id=0
    )
    return tokens / (time.perf_counter() - start)


def main(
    model: str,
    scheme: Annotated[list[str] | None, typer.Option()] = None,
    tokens: Annotated[int, typer.Option(min=1)] = 64,
    rounds: Annotated[int, typer.Option(min=2)] = 5,
) -> None:
    inputs = AutoTokenizer.from_pretrained(model)(PROMPT, return_tensors="pt")
    models = {"bfloat16": AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16)}
    for name in scheme or ["w4a16-g32-zp", "w4a8-g32"]:
        models[name] = nf.from_pretrained(model, dtype=torch.float32, scheme=name)
        nf.fuse(models[name])
        pack_output_head(models[name])
    print(
        f"{model}, {torch.get_num_threads()} threads, "
        f"{torch.ops.needlefish._instruction_set_in_use()}, PyTorch {torch.__version__}"
    )
    turns = [[tokens_a_second(m, inputs, tokens) for m in models.values()] for _ in range(rounds)]
    for index, name in enumerate(models):
        rate = statistics.median(turn[index] for turn in turns)
        low, middle, high = statistics.quantiles([turn[index] / turn[0] for turn in turns])
        print(
            f"{name:<14} {rate:6.1f} tokens a second   "
            f"speed-up {middle:.2f} (quartiles {low:.2f}, {high:.2f})"
        )


if __name__ == "__main__":
    typer.run(main)
