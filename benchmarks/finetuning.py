"""Times a backward pass against the dense one, and a QLoRA step against bitsandbytes' NF4.

Run it as `python benchmarks/finetuning.py` on a GPU, with peft and perhaps bitsandbytes installed.
Weights are random, so nothing is downloaded.
"""

import copy
import gc
import statistics
import time
from collections.abc import Callable
from enum import Enum
from functools import cache, partial
from importlib.util import find_spec
from typing import Annotated, Any

import peft
import torch
import typer
from loading import SHAPES
from torch import Tensor, nn
from transformers import AutoModelForCausalLM

import needlefish as nf
from needlefish._bench.machine import device_name
from needlefish.cli._options import choose_device

DTYPE = torch.bfloat16
PROFILED_BLOCKS = 4
Shape = Enum("Shape", {name: name for name in ("llama-3-8b", "tiny")}, type=str)
MakeLayer = Callable[[int, int], nn.Module]  # From N and K.


def seconds(call: Callable[[], object], device: torch.device, repeats: int = 1) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    synchronize()
    return (time.perf_counter() - start) / repeats


def random_weight(n: int, k: int, device: torch.device) -> Tensor:
    return torch.randn(n, k, device=device, dtype=DTYPE) / k**0.5


def time_backward(n: int, k: int, tokens: int, scheme: str, device: torch.device) -> None:
    """The gradient for x alone. The two layers take turns."""
    dense = random_weight(n, k, device)
    x = torch.randn(tokens, k, device=device, dtype=DTYPE, requires_grad=True)
    grad = torch.randn(tokens, n, device=device, dtype=DTYPE)
    outputs = [x @ dense.T, nf.linear(x, nf.pack(nf.quantize(dense, scheme), device))]
    calls = [partial(torch.autograd.grad, y, x, grad, retain_graph=True) for y in outputs]
    turns = [[seconds(call, device, repeats=20) for call in calls] for _ in range(8)][1:]
    theirs, ours = (1e6 * statistics.median(times) for times in zip(*turns, strict=True))
    print(f"Backward through {n}x{k} at M = {tokens}: {ours:.0f} µs, against {theirs:.0f} dense")
    print(f"That is {ours / theirs:.2f} times as long", flush=True)


def our_layers(scheme: str, device: torch.device) -> MakeLayer:
    @cache
    def packed(n: int, k: int) -> nf.PackedWeight:
        return nf.pack(nf.quantize(random_weight(n, k, device), scheme), device)

    return lambda n, k: nf.Linear(copy.deepcopy(packed(n, k)))


def nf4_layers(device: torch.device, nested: bool) -> MakeLayer:
    import bitsandbytes as bnb

    def make(n: int, k: int) -> nn.Module:
        options = {"compress_statistics": nested, "quant_type": "nf4"}
        layer: Any = bnb.nn.Linear4bit(k, n, False, DTYPE, device="meta", **options)
        weight = bnb.nn.Params4bit(random_weight(n, k, device), False, module=layer, **options)
        layer.weight = weight.to(device)
        return layer  # type: ignore[no-any-return]

    return make


def make_model(config: Any, make_layer: MakeLayer, rank: int, device: torch.device) -> Any:
    with torch.device("meta"):
        model: Any = AutoModelForCausalLM.from_config(config, dtype=DTYPE)
    for path, module in list(model.named_modules()):
        if isinstance(module, nn.Linear) and path != "lm_head":
            model.set_submodule(path, make_layer(module.out_features, module.in_features))
        elif "weight" in module._parameters:
            module.to_empty(device=device)
            nn.init.normal_(module.weight, mean=float(module.weight.dim() == 1), std=0.02)
    with device:
        model.model.rotary_emb = type(model.model.rotary_emb)(model.config)
    model.is_loaded_in_4bit = type(model.model.layers[0].mlp.up_proj).__name__ == "Linear4bit"
    model.gradient_checkpointing_enable()
    return peft.get_peft_model(model, peft.LoraConfig(r=rank, target_modules="all-linear")).train()


def warm_step(model: Any, tokens: int, device: torch.device) -> Callable[[], None]:
    """Forward, backward and AdamW, with gradient checkpointing and under autocast."""
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], fused=True)
    ids = torch.randint(model.config.vocab_size, (1, tokens), device=device)

    def step() -> None:
        with torch.autocast(device.type, DTYPE):
            loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    step()
    gc.collect()
    return step


def time_step(name: str, step: Callable[[], None], device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    times = [1e3 * seconds(step, device) for _ in range(5)]
    peak = torch.cuda.max_memory_allocated(device) if device.type == "cuda" else float("nan")
    print(
        f"A step with {name}: {statistics.median(times):.0f} ms "
        f"({min(times):.0f} to {max(times):.0f}), and {peak / 2**20:.0f} MiB",
        flush=True,
    )


def profile_step(step: Callable[[], None]) -> None:
    with torch.profiler.profile() as profiler:
        step()
    for key in ("self_cpu_time_total", "self_device_time_total"):
        print(profiler.key_averages().table(key, row_limit=14, max_name_column_width=45))


def main(
    shape: Shape = Shape["llama-3-8b"],
    scheme: str = "w4a16-g128",
    tokens: Annotated[int, typer.Option(min=2)] = 2048,
    rank: Annotated[int, typer.Option(min=1)] = 16,
    device: str | None = None,
    profile: Annotated[bool, typer.Option(help="Also profile our step, on a few blocks.")] = False,
) -> None:
    chosen, config = choose_device(device), SHAPES[shape.value]()
    print(f"{shape.value} on {device_name(chosen)}")
    time_backward(config.intermediate_size, config.hidden_size, tokens, scheme, chosen)
    rivals = {scheme: partial(our_layers, scheme, chosen)}
    if find_spec("bitsandbytes"):
        rivals["NF4"] = partial(nf4_layers, chosen, nested=False)
        rivals["NF4 and quantised scales"] = partial(nf4_layers, chosen, nested=True)
    for name, layers in rivals.items():
        model = make_model(config, layers(), rank, chosen)
        time_step(name, warm_step(model, tokens, chosen), chosen)
        del model
    if profile:
        few_blocks = SHAPES[shape.value](num_hidden_layers=PROFILED_BLOCKS)
        model = make_model(few_blocks, our_layers(scheme, chosen), rank, chosen)
        profile_step(warm_step(model, tokens, chosen))


if __name__ == "__main__":
    typer.run(main)
