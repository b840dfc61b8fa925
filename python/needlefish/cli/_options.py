"""Options and output that the commands share."""

import re
from collections.abc import Iterable, Sequence
from enum import Enum
from typing import Annotated, Any, TypeVar

import torch
import typer
from rich.console import Console
from rich.progress import track

from needlefish._core.library import ops

Item = TypeVar("Item")

DEFAULT_SCHEME = "w4a16-g32-zp"


class FloatType(str, Enum):
    BFLOAT16 = "bfloat16"
    FLOAT16 = "float16"
    FLOAT32 = "float32"

    @property
    def dtype(self) -> torch.dtype:
        dtype: torch.dtype = getattr(torch, self.value)
        return dtype


ModelArgument = Annotated[
    str, typer.Argument(help="A Hugging Face name, a folder, or a GGUF file.")
]
DefaultSchemeOption = Annotated[
    str | None, typer.Option(help=f"For a float model. By default, {DEFAULT_SCHEME}.")
]
IgnoreOption = Annotated[
    list[str] | None,
    typer.Option(
        metavar="PATTERN",
        help="Leave these layers alone, as in down_proj, layers.0 or '*_attn'. May be repeated.",
    ),
]
LayerSchemeOption = Annotated[
    list[str] | None,
    typer.Option(
        metavar="PATTERN=SCHEME",
        help="Give these layers another scheme. May be repeated, and the first match counts.",
    ),
]
ActivationsOption = Annotated[
    str | None,
    typer.Option(
        metavar="a8|a8-azp|afp8", help="Have a quantised model's layers quantise their inputs too."
    ),
]
TowersOption = Annotated[
    bool, typer.Option("--quantize-towers", help="Quantise vision and audio towers too.")
]
DeviceOption = Annotated[
    str | None, typer.Option(help="cpu, cuda or cuda:N. By default, a GPU if there is one.")
]
TypeOption = Annotated[
    FloatType | None,
    typer.Option(help="Of the activations. By default, bfloat16 on a GPU and float32 on the CPU."),
]


def layer_options(
    ignore: Sequence[str] | None, layer_schemes: Sequence[str] | None, quantize_towers: bool
) -> dict[str, Any]:
    """The three options that choose layers, as `from_pretrained` takes them."""
    schemes: dict[str, str] = {}
    for text in layer_schemes or ():
        pattern, _, scheme = text.rpartition("=")
        if not pattern:
            raise ValueError(f"--layer-scheme must be PATTERN=SCHEME, got {text!r}")
        schemes.setdefault(pattern, scheme)
    return {"ignore": ignore, "layer_schemes": schemes, "quantize_towers": quantize_towers}


def parse_device(name: str | None) -> torch.device:
    if name is None:
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cpu":
        return torch.device("cpu")
    match = re.fullmatch(r"cuda(?::([0-9]{1,2}))?", name)
    if match is None:
        raise ValueError(f"--device must be cpu, cuda or cuda:N, got {name!r}")
    return torch.device("cuda", int(match[1] or 0))


def choose_device(name: str | None) -> torch.device:
    """Makes the device current, or says why it cannot be used."""
    device = parse_device(name)
    if device.type == "cuda":
        ops._describe_gpu(device.index)  # Raises an error that says what is missing.
        if not torch.cuda.is_available():
            raise RuntimeError(f"PyTorch {torch.__version__} cannot use this machine's GPU")
        torch.cuda.set_device(device)
    return device


def choose_type(name: FloatType | None, device: torch.device) -> torch.dtype:
    if name is None:
        return torch.bfloat16 if device.type == "cuda" else torch.float32
    return name.dtype


def type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def plain_console(*, stderr: bool = False) -> Console:
    """Prints text as it is: paths, prompts and messages are never read as markup."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def progress(items: Iterable[Item], description: str, total: int) -> Iterable[Item]:
    console = plain_console(stderr=True)
    return track(
        items,
        description=description,
        total=total,
        console=console,
        auto_refresh=False,  # Its thread would compete with calls that are being timed.
        transient=True,
        disable=not console.is_terminal,
    )
