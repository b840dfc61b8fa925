"""Quantises a model so that its output on some batches changes as little as it can.

`measure` finds how much each error of each matrix would cost, a block at a time, and `Fitting`
chooses the codes. Nothing here changes the model: the caller installs the results.
"""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from typing import Any

import torch
from torch import Tensor, nn

from needlefish._calibration.batches import read_batches
from needlefish._calibration.fitting import Fitting, Request
from needlefish._calibration.layers import Layer, Place
from needlefish._calibration.measuring import measure
from needlefish._calibration.patching import exact_products
from needlefish._calibration.progress import Progress
from needlefish._core.quantized_weight import UNQUANTIZED, QuantizedWeight
from needlefish._core.scheme import Scheme

__all__ = ["Layer", "Place", "Request", "calibrate", "require_supported"]


def require_supported(scheme: Scheme) -> None:
    if str(scheme) == UNQUANTIZED:
        raise ValueError(f"calibration needs a scheme that quantises, got {scheme}")
    if scheme.multiplier_bits:  # Each group chooses its scale alone, so none can share a factor.
        raise ValueError(
            f"calibration cannot choose the two levels of scales of -k{scheme.multiplier_bits}, "
            f"so leave that option out, got {scheme}"
        )


@exact_products()
def calibrate(
    model: nn.Module,
    layers: Mapping[str, Layer],
    requests: Mapping[str, Request],
    batches: Iterable[Any],
    device: torch.device | None,
    on_layer: Callable[[str, dict[Place, QuantizedWeight]], None],
) -> list[tuple[Tensor, Tensor]]:
    """Gives `on_layer` the matrices of each layer, as soon as they are all quantised.

    Returns float parameters of the model, each with the value that it must take beside them.
    """
    calls = read_batches(model, batches)
    counts = {name: sum(1 for _ in layer.matrices()) for name, layer in layers.items()}
    done: dict[str, dict[Place, QuantizedWeight]] = defaultdict(dict)
    parameters: list[tuple[Tensor, Tensor]] = []
    reached: set[str] = set()
    progress = Progress()
    advance = progress.task("Quantising", sum(counts.values()))
    with progress, closing(measure(model, layers, calls, device, progress)) as measurements:
        for measured in measurements:
            reached |= {place.layer for place, each in measured.moments.items() if each.tokens}
            fitting = Fitting(model, layers, requests, measured)
            parameters += fitting.parameters
            for place, weight in fitting.weights():
                done[place.layer][place] = weight
                if len(done[place.layer]) == counts[place.layer]:
                    on_layer(place.layer, done.pop(place.layer))
                advance()
            del measured, fitting  # The next block needs their memory.
    if unreached := [name for name in layers if name not in reached]:
        warnings.warn(
            "quantize_: no batch reached these layers, so they are not calibrated: "
            + ", ".join(map(repr, unreached)),
            stacklevel=5,
        )
    return parameters
