"""Prints the standard list of points for `sweep`: `python points.py hopper|portable`.

Each scheme has a section to fit the cost model to, and one of other models to judge it by. Points
are in order of importance, because a sweep with a time limit drops the last of each section.
"""

import argparse
import math
import random
from collections.abc import Iterator, Sequence
from typing import NamedTuple

Shape = tuple[int, int]  # N and K.


def block(hidden: int, queries: int, keys: int, inner: int, ranks: int = 1) -> list[Shape]:
    """The four layers of a transformer block, as one rank has them under tensor parallelism."""
    return [
        ((queries + 2 * keys) // ranks, hidden),
        (hidden, queries // ranks),
        (2 * inner // ranks, hidden),
        (hidden, inner // ranks),
    ]


LLAMA_3 = [*block(4096, 4096, 1024, 14336), *block(8192, 8192, 1024, 28672)]
LLAMA_3_BATCHES = (1, 16, 32, 64, 128, 256, 1024, 4096)  # Those of `needlefish bench`.
FITTED = [
    *LLAMA_3,
    *block(8192, 8192, 1024, 28672, ranks=8),  # Llama-3-70B
    *block(2048, 2048, 512, 8192),  # Llama-3.2-1B
    *block(5120, 5120, 5120, 13824),  # Llama-2-13B
    *block(3584, 3584, 512, 18944),  # Qwen2.5-7B
    *block(2304, 2048, 1024, 9216),  # Gemma-2-2B
    *block(6144, 6144, 1024, 16384, ranks=2),  # An expert and the attention of Mixtral-8x22B
]
HELD_OUT = [
    *block(5120, 8192, 1024, 25600),  # Qwen3-32B
    *block(2560, 4096, 1024, 9728),  # Qwen3-4B
    *block(3072, 3072, 3072, 8192),  # Phi-3-mini
    *block(3584, 4096, 2048, 14336),  # Gemma-2-9B
    *block(5120, 4096, 1024, 32768, ranks=4),  # Mistral-Small-24B
]


class Experts(NamedTuple):
    experts: int
    hidden: int
    inner: int
    is_held_out: bool = False


MIXTURES = [
    Experts(128, 2048, 768),  # Qwen3-30B-A3B
    Experts(32, 7168, 2048),  # DeepSeek-V3, on one of eight GPUs
    Experts(64, 2048, 1408, is_held_out=True),  # DeepSeek-V2-Lite
    Experts(32, 4096, 1536, is_held_out=True),  # Qwen3-235B-A22B, on one of four GPUs
]
ROWS_AN_EXPERT = (1, 4, 12, 24, 32, 48, 64, 96, 128, 192, 256, 512)
DECODING_ROWS = (8, 16, 32)  # A few tokens have this many in all, and leave most experts idle.

BLOCK_FP8 = "wfp8afp8-b128x128-ag128"


class Plan(NamedTuple):
    schemes: Sequence[str]
    expert_schemes: Sequence[str]
    llama_3: Sequence[Shape]
    fitted: int  # Calls drawn at random, for each scheme.
    held_out: int


PLANS = {
    "hopper": Plan(
        schemes=(
            "w4a16-g128",
            BLOCK_FP8,
            "wfp8afp8",
            "w4afp8-g128",
            "w4a8-g128",
            "wfp8afp8-2of4",
            "w8a8",
            "w4a8",
            "w8a16-g128",
            "w4a16-g128-2of4",
        ),
        expert_schemes=(BLOCK_FP8, "w4a16-g128"),
        llama_3=LLAMA_3,
        fitted=110,
        held_out=50,
    ),
    "portable": Plan(
        schemes=("w4a16-g128", "w4a8-g128", "w8a8"),
        expert_schemes=(),
        llama_3=LLAMA_3[:4],
        fitted=70,
        held_out=30,
    ),
}

# The bounds of M, and how often each range is drawn. Most tilings compete in the middle.
BATCH_RANGES = {(1, 16): 15, (16, 512): 70, (512, 4096): 15}
MOST_PRODUCTS = 3e11  # In a call that is drawn. Longer ones teach no more.


def draw_batch(generator: random.Random) -> int:
    ((low, high),) = generator.choices(list(BATCH_RANGES), list(BATCH_RANGES.values()))
    m = round(math.exp(generator.uniform(math.log(low), math.log(high))))
    is_padded = m > 16 and generator.random() < 0.5  # As servers do, for their graphs.
    return m + -m % 16 if is_padded else m


def draw_calls(shapes: Sequence[Shape], count: int, generator: random.Random) -> Iterator[str]:
    """Takes every shape in turn."""
    order = generator.sample(shapes, len(shapes))
    for index in range(count):
        n, k = order[index % len(order)]
        while (m := draw_batch(generator)) * n * k > MOST_PRODUCTS:
            pass
        yield f"{n} {k} {m} all"


def dense_lines(scheme: str, plan: Plan, generator: random.Random) -> Iterator[str]:
    yield f"scheme {scheme}"
    yield from (f"{n} {k} {m} all" for n, k in plan.llama_3 for m in LLAMA_3_BATCHES)
    yield from draw_calls(FITTED, plan.fitted, generator)
    yield f"scheme {scheme} held-out"
    yield from draw_calls(HELD_OUT, plan.held_out, generator)


def expert_lines(scheme: str, generator: random.Random) -> Iterator[str]:
    for experts, hidden, inner, is_held_out in MIXTURES:
        yield f"scheme {scheme} experts={experts}" + (" held-out" if is_held_out else "")
        drawn = generator.sample(ROWS_AN_EXPERT, len(ROWS_AN_EXPERT) // (1 + is_held_out))
        for rows in dict.fromkeys([*DECODING_ROWS, *(each * experts for each in drawn)]):
            yield f"{2 * inner} {hidden} {rows} all"
            yield f"{hidden} {inner} {rows} all"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("loops", choices=PLANS)
    parser.add_argument("--seed", type=int, default=0, help="another draws other values of M")
    arguments = parser.parse_args()
    plan, generator = PLANS[arguments.loops], random.Random(arguments.seed)
    for scheme in plan.schemes:
        print(*dense_lines(scheme, plan, generator), sep="\n")
        if scheme in plan.expert_schemes:
            print(*expert_lines(scheme, generator), sep="\n")


if __name__ == "__main__":
    main()
