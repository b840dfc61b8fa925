"""`needlefish check`."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import torch
import typer

from needlefish._core.scheme import parse_scheme
from needlefish.cli import _layer_table, _options, _quality
from needlefish.cli._models import Checkpoint

_DEFAULT_CONTEXT = 2048


def check(
    model: _options.ModelArgument,
    scheme: Annotated[
        list[str] | None,
        typer.Option(help="Quantise on the way, as `quantize` does. May be repeated."),
    ] = None,
    text: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Measure perplexity on this UTF-8 text.")
    ] = None,
    against: Annotated[
        str | None,
        typer.Option(metavar="FLOAT_MODEL", help="Measure KL divergence from this model too."),
    ] = None,
    context: Annotated[
        int | None,
        typer.Option(
            min=2, help=f"Tokens in a window. By default, {_DEFAULT_CONTEXT} or the model's limit."
        ),
    ] = None,
    max_tokens: Annotated[
        int | None, typer.Option(min=1, help="Stop after predicting this many of the text.")
    ] = None,
    device: _options.DeviceOption = None,
    dtype: _options.TypeOption = None,
    ignore: _options.IgnoreOption = None,
    layer_scheme: _options.LayerSchemeOption = None,
    quantize_towers: _options.TowersOption = False,
    activations: _options.ActivationsOption = None,
) -> None:
    """Say whether a model will run, in what memory, and how well it predicts a text.

    Without --text, it reads only configs and tensor headers, so it cannot see
    damaged values, and --device cuda needs no GPU. A GGUF file on the Hub, as in
    owner/repository/model.gguf, is downloaded whole. "Bits a weight" counts the
    scales, zero points and padding of the quantised layers. "Memory" leaves
    out activations and the attention cache.

    With --text, the text is cut into consecutive windows, and every token but
    the first is predicted once. Each window begins with the tokenizer's start
    token, if it adds one. No chat template is applied. Line ends are
    normalised and a byte-order mark is dropped. All the models must be causal
    language models with one vocabulary, and fit on the device at once.

    KL divergence is the mean of KL(float || quantised) over the whole
    vocabulary, in nats a token. The exit status is 1 if the model will not
    load, or if a perplexity is not finite.
    """
    for each in scheme or ():
        parse_scheme("check", each)
    if text is None and (against, context, max_tokens) != (None, None, None):
        raise ValueError("check: --against, --context and --max-tokens need --text, got none")
    content = None if text is None else _quality.read_text(text)
    # A machine without a GPU can still say what one would need.
    must_exist = text is not None or torch.cuda.is_available()
    target = _options.choose_device(device) if must_exist else _options.parse_device(device)
    float_type = _options.choose_type(dtype, target)

    schemes: Sequence[str | None] = scheme or [None]
    layers = _options.layer_options(ignore, layer_scheme, quantize_towers)
    candidates = [
        Checkpoint("check", model, target, float_type, each, activations=activations, **layers)
        for each in schemes
    ]
    for candidate in candidates:
        _layer_table.print_description(model, candidate.description, target)
        candidate.require_loadable()
    if content is None:
        return

    candidates[0].require_causal()
    tokenizer = candidates[0].tokenizer()
    if against is not None:
        reference = Checkpoint("check", against, target, float_type)
        reference.require_loadable()
        reference.require_causal()
        _require_vocabulary(reference, candidates[0].vocabulary_size, tokenizer.get_vocab())
        candidates.insert(0, reference)
    context = _choose_context(context, candidates)
    windows = _quality.make_windows(tokenizer, content, context, max_tokens)
    for window in windows:
        candidates[-1].require_known([*window.inputs.tolist(), *window.targets.tolist()])
    models = [candidate.load() for candidate in candidates]
    qualities = _quality.evaluate(models, _options.progress(windows, "Predicting", len(windows)))

    count = sum(len(window.targets) for window in windows)
    print(f"{count} tokens of {text}, in windows of {context}\n")
    _print_qualities(candidates, qualities, divergence=against is not None)
    if not all(math.isfinite(quality.perplexity) for quality in qualities):
        raise RuntimeError("check: a perplexity is not finite; another --dtype may cure that")


def _require_vocabulary(reference: Checkpoint, size: int, vocabulary: dict[str, int]) -> None:
    rule = "check: --against must have the model's vocabulary"
    if reference.vocabulary_size != size:
        raise ValueError(f"{rule} of {size} tokens, got {reference.vocabulary_size}")
    # Only one way round, because quantisers often add a token for padding.
    for token, number in reference.tokenizer().get_vocab().items():
        if vocabulary.get(token) != number:
            raise ValueError(f"{rule}, got {token!r} as token {number} only in {reference.name!r}")


def _choose_context(context: int | None, candidates: Sequence[Checkpoint]) -> int:
    limits = [each.positions for each in candidates if each.positions is not None]
    if context is None:
        return min([_DEFAULT_CONTEXT, *limits])
    if limits and context > min(limits):
        raise ValueError(
            f"check: --context must fit in the model's {min(limits)} positions, got {context}"
        )
    return context


def _print_qualities(
    candidates: Sequence[Checkpoint], qualities: Sequence[_quality.Quality], divergence: bool
) -> None:
    rows = [("model", "bits a weight", "memory", "perplexity", "KL divergence")]
    for candidate, quality in zip(candidates, qualities, strict=True):
        rows.append(
            (
                candidate.scheme or candidate.name,
                f"{_layer_table.bits_a_weight(candidate.description):.2f}",
                _layer_table.size(candidate.description.nbytes),
                f"{quality.perplexity:.3f}",
                f"{quality.divergence:.5f}",
            )
        )
    alignments = "<>>>>" if divergence else "<>>>"
    _layer_table.print_columns([row[: len(alignments)] for row in rows], alignments)
