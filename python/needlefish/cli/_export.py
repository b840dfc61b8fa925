"""`needlefish export`."""

import tempfile
from pathlib import Path
from typing import Annotated

import torch
import typer

from needlefish._core.scheme import parse_scheme
from needlefish._files.errors import located
from needlefish._fusion import join_layers
from needlefish._models.convert import quantize_
from needlefish.cli import _layer_table, _options
from needlefish.cli._errors import failing_as
from needlefish.cli._models import Checkpoint, name_layers

_DEFAULT_CONTEXT = 2048


def export(
    model: _options.ModelArgument,
    out: Annotated[Path, typer.Argument(help="The .pte file to write.")],
    scheme: _options.DefaultSchemeOption = None,
    head: Annotated[
        str, typer.Option(help="The scheme for a float output head. w16a16 loses nothing.")
    ] = "w8a8",
    context: Annotated[
        int | None,
        typer.Option(
            min=2, help=f"The most positions. By default {_DEFAULT_CONTEXT}, or the model's limit."
        ),
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace OUT.")] = False,
) -> None:
    """Write a causal language model as a file for ExecuTorch and our delegate.

    The file holds the weights, the cache of keys and values, the vocabulary
    and the chat template. examples/executorch generates text from it in C++.
    Activations are float32, and XNNPACK's delegate runs the small operators.
    The model needs plain causal attention and no experts, and the context
    must fit in any sliding window.
    """
    for each in filter(None, (scheme, head)):
        parse_scheme("export", each)
    if out.is_dir() or not out.parent.is_dir():
        raise ValueError(f"export: OUT must be a file in a folder that exists, got {out}")
    if out.exists() and not overwrite:
        raise ValueError(f"export: OUT must be new without --overwrite, got {out}")

    # These take seconds to import, which other commands are spared.
    from needlefish._transformers.stateful import longest_context
    from needlefish.executorch import NeedlefishPartitioner
    from needlefish.executorch._language_model import export_language_model

    checkpoint = Checkpoint.quantized("export", model, torch.device("cpu"), torch.float32, scheme)
    checkpoint.require_causal()
    tokenizer = checkpoint.tokenizer()
    limit = longest_context(checkpoint.plan.skeleton.model.config)
    context = context or min(_DEFAULT_CONTEXT, limit or _DEFAULT_CONTEXT)
    if limit is not None and context > limit:
        raise ValueError(
            f"export: --context must fit in the model's positions and any sliding window, {limit}, "
            f"got {context}"
        )

    network = checkpoint.load()
    float_head = network.get_output_embeddings()
    if type(float_head) is torch.nn.Linear:
        with located("export: --head"):
            quantize_(network, head, lambda _, layer: layer is float_head)
    layers = name_layers(network)
    join_layers(network)
    with failing_as(f"export: {model!r} could not be exported"):
        program = export_language_model(network, tokenizer, context, [NeedlefishPartitioner()])
    with (
        failing_as(f"export: {out} could not be written"),
        tempfile.TemporaryDirectory(dir=out.parent) as folder,
    ):
        partial = Path(folder, out.name)
        with partial.open("wb") as file:
            program.write_to_file(file)
        partial.replace(out)
    print(
        f"Exported {layers} to {out}, with a context of {context}. "
        f"It takes {_layer_table.size(out.stat().st_size)}."
    )
