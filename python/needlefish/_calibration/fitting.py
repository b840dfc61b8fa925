"""Turns measured matrices into quantised weights: it folds scales, prunes, and rounds."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from needlefish._calibration.balancing import Consumer, balanced_scales, gains_from_scales
from needlefish._calibration.folds import Fold
from needlefish._calibration.layers import Layer, Place
from needlefish._calibration.measuring import Measured
from needlefish._calibration.moments import Moments, damped_columns, damped_rows
from needlefish._calibration.pruning import Pruning, round_pruned
from needlefish._calibration.rounding import Problem, round_weights
from needlefish._core.checks import errors_of
from needlefish._core.quantized_weight import QuantizedWeight, quantize
from needlefish._core.scheme import Scheme

# Of the moments of the weights that are rounded together. A CPU's should stay in its cache.
_MOST_BYTES_ON_CPU, _MOST_BYTES_ON_GPU = 32 << 20, 2 << 30
_BORROWED_TOKENS_A_COLUMN = 0.5


class Request(NamedTuple):
    """How one layer is to be quantised."""

    scheme: Scheme
    keep: Tensor | None = None  # A bool [N, K] mask.


class Fitting:
    """It changes neither the model nor what was measured."""

    def __init__(
        self,
        model: nn.Module,
        layers: Mapping[str, Layer],
        requests: Mapping[str, Request],
        measured: Measured,
    ) -> None:
        self._model, self._layers, self._requests = model, layers, requests
        self._measured = measured
        self._column_scales: dict[Place, Tensor] = {}
        self._row_divisors: dict[Place, Tensor] = {}
        self._pools: dict[tuple[str, str], Tensor] = {}
        # The new values of norms' weights and of biases, which hold the other half of each fold.
        self.parameters: list[tuple[Tensor, Tensor]] = []
        for fold in measured.folds:
            if any(gains_from_scales(requests[name].scheme) for name in fold.consumers):
                self._fold(fold)

    def weights(self) -> Iterator[tuple[Place, QuantizedWeight]]:
        alike = defaultdict(list)
        for place, weight in self._measured.weights.items():
            alike[
                self._requests[place.layer].scheme, self._dtype(place), weight.shape, weight.device
            ].append(place)
        for places in alike.values():
            first = self._measured.weights[places[0]]
            most_bytes = _MOST_BYTES_ON_CPU if first.is_cpu else _MOST_BYTES_ON_GPU
            step = max(1, most_bytes // Moments.nbytes(first))
            for start in range(0, len(places), step):
                batch = places[start : start + step]
                yield from zip(batch, self._rounded(batch), strict=True)

    def _rounded(self, batch: list[Place]) -> list[QuantizedWeight]:
        problems = list(map(self._problem, batch))
        if not self._requests[batch[0].layer].scheme.prunes_weights:
            return round_weights(problems, list(map(self._nearest, batch, problems)))
        prunings = list(map(Pruning, problems))
        sparse = (each.sparse_problem() for each in prunings)
        return round_pruned(prunings, list(map(self._nearest, batch, sparse)))

    def _fold(self, fold: Fold) -> None:
        producer: Any = self._model.get_submodule(fold.producer)
        is_linear = fold.producer in self._layers
        count = len(self._measured.weights[Place(fold.producer)] if is_linear else producer.weight)
        consumers = [self._consumer(Place(name)) for name in fold.consumers]
        scales = balanced_scales(consumers, fold.channels, count)
        if is_linear:
            self._row_divisors[Place(fold.producer)] = scales
        else:
            # The scales are those that the norm's own type holds, so that nothing is rounded.
            factors = producer.weight.detach().cpu().float() + fold.offset
            stored = (factors / scales - fold.offset).to(producer.weight.dtype)
            exact = factors / (stored.float() + fold.offset)
            is_usable = exact.isfinite() & (exact > 0)
            scales = exact.where(is_usable, 1)
            self.parameters.append(
                (producer.weight, stored.where(is_usable, producer.weight.detach().cpu()))
            )
        if isinstance(bias := getattr(producer, "bias", None), Tensor):
            self.parameters.append((bias, bias.detach().cpu().float() / scales))
        for name, consumer in zip(fold.consumers, consumers, strict=True):
            self._column_scales[Place(name)] = scales[fold.channels].to(consumer.weight.device)

    def _consumer(self, place: Place) -> Consumer:
        scheme, moments = self._requests[place.layer].scheme, self._measured.moments[place]
        peaks = moments.peaks()
        if scheme.has_input_scale:  # One range serves all tokens, so the extremes set it.
            peaks = moments.in_units_of_columns(self._measured.ranges[place].magnitudes.square())
        curvature = damped_columns(moments.columns(), moments.tokens)
        return Consumer(
            scheme, self._measured.weights[place], curvature, peaks, moments.sensitivity
        )

    def _problem(self, place: Place) -> Problem:
        weight, moments = self._measured.weights[place], self._measured.moments[place]
        (columns, tokens), rows = self._columns(place), moments.rows()
        if (scales := self._column_scales.get(place)) is not None:
            weight, columns = weight * scales, columns / scales / scales[:, None]
        if (divisors := self._row_divisors.get(place)) is not None:
            divisors = divisors.to(weight.device)
            weight = weight / divisors[:, None]
            rows = None if rows is None else rows * divisors * divisors[:, None]
        rows = None if rows is None else damped_rows(rows, moments.tokens)
        keep = self._requests[place.layer].keep
        keep = None if keep is None else keep.to(weight.device)
        return Problem(weight, damped_columns(columns, tokens), rows, keep)

    def _columns(self, place: Place) -> tuple[Tensor, int]:
        """H, and its tokens. All experts read the same kind of x, so a rare one borrows theirs."""
        moments, form = self._measured.moments[place], self._layers[place.layer].experts
        if form is None or place.parameter != form.stacks[0]:
            return moments.columns(), moments.tokens
        own = moments.columns()
        if place[:2] not in self._pools:
            peers = [
                each for other, each in self._measured.moments.items() if other[:2] == place[:2]
            ]
            total = max(1, sum(each.tokens for each in peers))
            self._pools[place[:2]] = sum((p.columns() * (p.tokens / total) for p in peers), 0 * own)
        borrowed = round(_BORROWED_TOKENS_A_COLUMN * len(own)) + 1
        tokens = moments.tokens + borrowed
        return own.lerp_(self._pools[place[:2]], borrowed / tokens), tokens

    def _nearest(self, place: Place, problem: Problem) -> QuantizedWeight:
        scheme = self._requests[place.layer].scheme
        with errors_of(f"layer {place.layer!r}"):
            scales = self._column_scales.get(place, 1.0)
            static = self._measured.ranges[place].static_values(scheme, scales)
            return quantize(problem.weight.to(self._dtype(place)), str(scheme), **static)

    def _dtype(self, place: Place) -> torch.dtype:
        return self._layers[place.layer].module.get_parameter(place.parameter).dtype
