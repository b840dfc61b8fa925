"""`needlefish quantize`."""

import warnings
from dataclasses import replace
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import torch
import typer

from needlefish._calibration.input_ranges import placeholder_static_values
from needlefish._core import quantized_weight
from needlefish._core.scheme import Scheme, parse_scheme
from needlefish._files.errors import located
from needlefish._formats.common.writer import SavedLayer
from needlefish._formats.registry import make_writer, writers
from needlefish._models.embeddings import blank_embedding, quantize_embeddings_
from needlefish._models.float_experts import GATE_UP
from needlefish._saving import save_pretrained
from needlefish.cli import _layer_table, _options
from needlefish.cli._calibrate import DEFAULT_TOKENS, Calibration
from needlefish.cli._errors import failing_as
from needlefish.cli._models import Checkpoint, name_layers

if TYPE_CHECKING:
    from needlefish._loading.planned import PlannedWeight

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
    calibrate: Annotated[
        bool, typer.Option("--calibrate", help="Lose much less accuracy, in minutes more.")
    ] = False,
    text: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="UTF-8 text to calibrate on. By default, the model's own."
        ),
    ] = None,
    tokens: Annotated[
        int | None,
        typer.Option(min=4, help=f"How many to calibrate on. By default, {DEFAULT_TOKENS}."),
    ] = None,
    device: Annotated[
        str | None, typer.Option(help="Where to calibrate. By default, a GPU if there is one.")
    ] = None,
) -> None:
    """Quantise a float or FP8 Hugging Face model, and save it as a checkpoint.

    The output head, the routers of experts, vision and audio towers and all
    other tensors keep the model's type. The tokenizer, the processor and the
    files of sentence-transformers are copied. The work runs on the CPU, and
    needs memory for the packed model and one file of up to 4 GiB. OUT may
    never be MODEL.

    With --calibrate, the host must hold the float model, and the device one
    of its blocks. The text is cut into windows of 512 tokens. Two more windows
    are held out, to measure what the saved checkpoint has lost.

    A PATTERN is a glob for one or more consecutive names in a layer's path.
    `needlefish check MODEL` lists the paths.
    """
    parse_scheme("quantize", scheme)
    if embeddings is not None:
        parse_scheme("quantize", embeddings)
    if not calibrate and (text, tokens, device) != (None, None, None):
        raise ValueError("quantize: --text, --tokens and --device need --calibrate")
    _check_folder(model, out, overwrite)
    layers = _options.layer_options(ignore, layer_scheme, quantize_towers)
    checkpoint = Checkpoint(
        "quantize", model, torch.device("cpu"), None, scheme, calibrate, **layers
    )
    checkpoint.require_loadable()
    asked = format.value if format else None
    _check_format(asked, checkpoint, embeddings)
    tokenizer = checkpoint.tokenizer() if checkpoint.has_tokenizer() else None

    calibration = None
    if calibrate:
        target = _options.choose_device(device)
        calibration = Calibration(checkpoint, text, tokens or DEFAULT_TOKENS, target)
    elif ruinous := _ruinous_schemes(checkpoint):
        warnings.warn(
            f"{' and '.join(ruinous)} will ruin most models without --calibrate", stacklevel=1
        )
    network = calibration.quantize() if calibration else checkpoint.load()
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
    if calibration:
        del network
        print(calibration.describe_loss(out))


def _ruinous_schemes(checkpoint: Checkpoint) -> list[str]:
    """Those of its schemes that rounding to nearest is too crude for."""
    firsts: dict[Scheme, PlannedWeight] = {}
    for weight in checkpoint.plan.weights.values():
        if weight.experts:
            firsts.setdefault(weight.outline.scheme, weight)
    return [
        str(scheme)
        for scheme, weight in firsts.items()
        if scheme.bits == 2
        or scheme.activation_bits == 4
        or (scheme.prunes_weights and not _is_stored_sparse(checkpoint, weight))
    ]


def _is_stored_sparse(checkpoint: Checkpoint, weight: "PlannedWeight") -> bool:
    from needlefish._files.tensors import tensor_reader

    with tensor_reader(checkpoint.source) as read:
        values = next(weight.layers).arrays["codes"].load(read).float()
    rows = values.T if weight.is_transposed else values
    return bool((rows.reshape(-1, 4) != 0).sum(1).max() <= 2)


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


def _check_format(format: str | None, checkpoint: Checkpoint, embeddings: str | None) -> None:
    """Offers the writer a blank layer of each shape, so that it refuses before the download."""
    blanks: dict[object, SavedLayer] = {}
    for layer in checkpoint.description.layers:
        if not (layer.scheme and layer.shape):
            continue
        n, k = layer.shape
        if layer.experts and layer.path.endswith(GATE_UP):
            n //= 2  # Gate and up are saved apart.
        if (layer.scheme, n, k) not in blanks:
            static = placeholder_static_values(Scheme.parse(layer.scheme))
            weight = quantized_weight.quantize(torch.zeros(()).expand(n, k), layer.scheme, **static)
            blanks[layer.scheme, n, k] = SavedLayer.of(layer.path, layer.path, weight, {})
    if embeddings is not None:
        weight, name = blank_embedding(checkpoint.plan.skeleton.model, embeddings), "--embeddings"
        blanks[name] = replace(SavedLayer.of(name, name, weight, {}), is_embedding=True)
    with located("quantize"):
        make_writer(format, list(blanks.values()), [])
