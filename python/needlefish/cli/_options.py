"""Options and output that the commands share."""

import re
from enum import Enum
from typing import Annotated

import torch
import typer
from rich.console import Console

from needlefish._library import ops


class FloatType(str, Enum):
    BFLOAT16 = "bfloat16"
    FLOAT16 = "float16"
    FLOAT32 = "float32"


SchemeOption = Annotated[str, typer.Option(help="Such as w4a16, w4a16-g128 or w4a16-g32-zp.")]
DeviceOption = Annotated[
    str | None, typer.Option(help="cpu, cuda or cuda:N. By default, a GPU if there is one.")
]
TypeOption = Annotated[
    FloatType | None,
    typer.Option(help="Of the activations. By default, bfloat16 on a GPU and float32 on the CPU."),
]


def choose_device(name: str | None) -> torch.device:
    if name is None:
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cpu":
        return torch.device("cpu")
    match = re.fullmatch(r"cuda(?::([0-9]{1,3}))?", name)
    if match is None:
        raise ValueError(f"--device must be cpu, cuda or cuda:N, got {name!r}")
    index = int(match[1] or 0)
    ops._describe_gpu(index)  # Raises an error that says what is missing.
    if not torch.cuda.is_available():
        raise RuntimeError(f"PyTorch {torch.__version__} cannot use this machine's GPU")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def choose_type(name: FloatType | None, device: torch.device) -> torch.dtype:
    if name is None:
        return torch.bfloat16 if device.type == "cuda" else torch.float32
    dtype: torch.dtype = getattr(torch, name.value)
    return dtype


def plain_console(*, stderr: bool = False) -> Console:
    """Prints text as it is: paths, prompts and messages are never read as markup."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)
