"""Prints what a checkpoint holds."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby

import torch

from needlefish._loading.description import Description, LayerDescription
from needlefish.cli import _options
from needlefish.cli._terminal import escape, one_line

_NUMBERED = re.compile(r"(.*?\.)(0|[1-9][0-9]{0,8})(\..*)")


def print_description(name: str, description: Description, device: torch.device) -> None:
    print(one_line(f"{name}: {description.architecture}, {description.method or 'float'}") + "\n")
    rows = [("layers", "count", "format", "scheme", "N x K", "memory", "runs")]
    for path, count, layer in _alike(description.layers):
        scheme = (layer.scheme or "") + (", act-order" if layer.act_order else "")
        shape = " x ".join(map(str, layer.shape or ()))
        shape = f"{layer.experts} of {shape}" if layer.experts else shape
        memory = "" if layer.problem else size(count * layer.nbytes) if layer.nbytes else "tied"
        rows.append((path, str(count), layer.format, scheme, shape, memory, _verdict(layer)))
    rows.append(("other tensors", "", "", "", "", size(description.other_bytes), ""))
    print_columns(rows, "<><<>><")
    for note in description.notes:
        print(one_line(f"Note: {note}."))
    if not description.problems:
        print(
            f"It will run on {device} in {_options.type_name(description.dtype)}. Its weights "
            f"take {size(description.nbytes)}; activations and the attention cache are extra.\n",
            flush=True,
        )


def print_columns(rows: Sequence[Sequence[str]], alignments: str) -> None:
    """Never wraps or cuts a cell, so that a layer's path can be searched for."""
    rows = [[escape(one_line(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = zip(row, alignments, widths, strict=True)
        print("  ".join(f"{cell:{align}{width}}" for cell, align, width in cells).rstrip())
    print()


def size(nbytes: int) -> str:
    power = min(max((nbytes.bit_length() - 1) // 10, 1), 3)
    return f"{nbytes / 1024**power:.1f} {'KMG'[power - 1]}iB"


def bits_a_weight(description: Description) -> float:
    """The mean bits of a quantised weight in memory, or the float type's if there is none."""
    layers = [layer for layer in description.layers if layer.scheme]
    weights = sum(math.prod(each.shape) * (each.experts or 1) for each in layers if each.shape)
    if not weights:
        return 8 * description.dtype.itemsize
    return 8 * sum(layer.nbytes for layer in layers) / weights


def _verdict(layer: LayerDescription) -> str:
    if layer.problem:
        return "NO"
    return "yes" if layer.as_calibrated else "not as calibrated"


def _alike(layers: Sequence[LayerDescription]) -> Iterator[tuple[str, int, LayerDescription]]:
    """Joins layers that differ only in their block's number. Yields (paths, count, one of them)."""
    blocks: dict[tuple[LayerDescription, str], list[int]] = defaultdict(list)
    for layer in layers:
        if match := _NUMBERED.fullmatch(layer.path):
            anonymous = replace(layer, path=match[1], problem=layer.problem and "any")
            blocks[anonymous, match[3]].append(int(match[2]))
        else:
            blocks[layer, ""] = []
    for (layer, suffix), numbers in blocks.items():
        yield f"{layer.path}{_ranges(numbers)}{suffix}", len(numbers) or 1, layer


def _ranges(numbers: Sequence[int]) -> str:
    """Returns text such as "{0-2,5}"."""
    parts = []
    for _, pairs in groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0]):
        run = [number for _, number in pairs]
        parts.append(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]))
    text = ",".join(parts)
    return f"{{{text}}}" if len(numbers) > 1 else text
