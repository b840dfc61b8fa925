"""`needlefish quantize`."""

from enum import Enum
from pathlib import Path
from typing import Annotated

import torch
import typer

from needlefish._core import quantized_weight
from needlefish._core.scheme import parse_scheme
from needlefish._files.errors import located
from needlefish._formats.common.writer import SavedLayer
from needlefish._formats.registry import make_writer, writers
from needlefish._loading.description import Description
from needlefish._models.embeddings import quantize_embeddings_
from needlefish._models.float_experts import GATE_UP
from needlefish._saving import save_pretrained
from needlefish.cli import _layer_table, _options
from needlefish.cli._errors import failing_as
from needlefish.cli._models import Checkpoint, name_layers

# A format that holds only fused experts cannot hold what this command makes.
_NAMES = [name for name, writer in writers().items() if not writer.fuses_experts]
Format = Enum("Format", {name: name for name in _NAMES})  # type: ignore[misc]


def quantize(
    model: _options.ModelArgument,
    out: Annotated[Path, typer.Argument(help="A new or empty folder for the checkpoint.")],
    scheme: Annotated[str, typer.Option(help="Such as w4a16-g128, w8a8 or nvfp4.")],
    format: Annotated[
        Format | None,
        typer.Option(help="By default the first; gptq or fp8 if a group size does not divide K."),
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace the checkpoint that is in OUT.")
    ] = False,
    ignore: _options.IgnoreOption = None,
    layer_scheme: _options.LayerSchemeOption = None,
    quantize_towers: _options.TowersOption = False,
    embeddings: Annotated[
        str | None,
        typer.Option(metavar="SCHEME", help="Quantise the embedding and the head too, as w8a16."),
    ] = None,
) -> None:
    """Quantise a float or FP8 Hugging Face model, and save it as a checkpoint.

    The output head, the routers of experts, vision and audio towers and all
    other tensors keep the model's type. The tokenizer, the processor and the
    files of sentence-transformers are copied. The work runs on the CPU, and
    needs memory for the packed model and one file of up to 4 GiB. OUT may
    never be MODEL.

    A PATTERN is a glob for one or more consecutive names in a layer's path.
    `needlefish check MODEL` lists the paths.
    """
    parse_scheme("quantize", scheme)
    if embeddings is not None:
        parse_scheme("quantize", embeddings)
    _check_folder(model, out, overwrite)
    layers = _options.layer_options(ignore, layer_scheme, quantize_towers)
    checkpoint = Checkpoint("quantize", model, torch.device("cpu"), None, scheme, **layers)
    checkpoint.require_loadable()
    asked = format.value if format else None
    _check_format(asked, checkpoint.description)
    tokenizer = checkpoint.tokenizer() if checkpoint.has_tokenizer() else None

    network = checkpoint.load()
    if embeddings is not None:
        quantize_embeddings_(network, embeddings)
    with failing_as(f"quantize: {out} could not be written"):
        written = save_pretrained(
            network, out, format=asked, tokenizer=tokenizer, overwrite=overwrite
        )
    nbytes = _weight_bytes(out)
    print(
        f"Saved {name_layers(network)} to {out} as {written}, "
        f"{'without a' if tokenizer is None else 'with the'} tokenizer. "
        f"The weights take {_layer_table.size(nbytes)}."
    )


def _weight_bytes(out: Path) -> int:
    from needlefish._files.staging import weight_files

    return sum((out / name).stat().st_size for name in weight_files(out))


def _check_folder(model: str, out: Path, overwrite: bool) -> None:
    from needlefish._files.staging import check_target, is_empty, recover

    if out.exists() and not out.is_dir():
        raise ValueError(f"quantize: OUT must be a folder, got the file {out}")
    if out.is_dir() and Path(model).is_dir() and out.samefile(model):
        raise ValueError(f"quantize: OUT must not be the float model's own folder, got {out}")
    recover(out)  # What a killed run left would make the folder look used.
    if out.is_dir() and not is_empty(out) and not overwrite:
        raise ValueError(f"quantize: OUT must be new or empty without --overwrite, got {out}")
    check_target(out, overwrite)


def _check_format(format: str | None, description: Description) -> None:
    """Offers the writer a blank layer of each shape, so that it refuses before the download."""
    blanks: dict[object, SavedLayer] = {}
    for layer in description.layers:
        if not (layer.scheme and layer.shape):
            continue
        n, k = layer.shape
        if layer.experts and layer.path.endswith(GATE_UP):
            n //= 2  # Gate and up are saved apart.
        if (layer.scheme, n, k) not in blanks:
            weight = quantized_weight.quantize(torch.zeros(()).expand(n, k), layer.scheme)
            blanks[layer.scheme, n, k] = SavedLayer.of(layer.path, layer.path, weight, {})
    with located("quantize"):
        make_writer(format, list(blanks.values()), [])
