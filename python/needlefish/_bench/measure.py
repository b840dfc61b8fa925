"""Times and checks linear layers beside dense PyTorch."""

import os
from collections.abc import Iterator, Sequence
from functools import partial

import torch

from needlefish._bench import machine, timing
from needlefish._bench.reference import Reference
from needlefish._bench.results import Result
from needlefish._bench.rivals import Entry, Rivals
from needlefish._bench.shapes import Models, Shape
from needlefish._bench.variant import Variant
from needlefish._core.activations import QuantizedActivations
from needlefish._core.linear import linear, quantize_activations
from needlefish._core.packed_weight import pack
from needlefish._core.quantized_weight import UNQUANTIZED
from needlefish._core.scheme import Scheme


def measure(
    models: Models,
    batches: Sequence[int],
    variant: Variant,
    device: torch.device,
    dtype: torch.dtype,
    *,
    back_to_back: bool,
    rivals: Rivals,
) -> Iterator[Result]:
    """Yields every layer at the smallest M first: large M draws so much power that clocks fall."""
    if variant.scheme == UNQUANTIZED and device.type == "cuda":
        raise ValueError(f"bench: {UNQUANTIZED} needs --device cpu; on a GPU it is dense PyTorch")
    _check_memory(models, max(batches), variant, device, dtype)
    generator = torch.Generator(device).manual_seed(0)
    layers = [
        _Layer(model, name, shape, variant, dtype, generator, rivals)
        for model, shapes in models.items()
        for name, shape in shapes.items()
    ]
    if device.type == "cuda":
        calls = ((layer.packed, m) for layer in layers for m in batches)
        machine.precompile(calls, dtype, variant.fast_accum)
    rivals.precompile(batches)
    for m in sorted(batches):
        for layer in layers:
            yield layer.measure(m, back_to_back)


class _Layer:
    def __init__(
        self,
        model: str,
        name: str,
        shape: Shape,
        variant: Variant,
        dtype: torch.dtype,
        generator: torch.Generator,
        rivals: Rivals,
    ) -> None:
        self._model, self._name, self._shape, self._variant = model, name, shape, variant
        self._random = partial(
            torch.randn, generator=generator, device=generator.device, dtype=dtype
        )
        quantized = variant.random_weight(*shape, generator)
        self.packed = pack(quantized, generator.device)
        self._reference = Reference(quantized, generator.device)
        self._packed_copies = timing.cold_copies(self.packed)
        self._dense_copies = timing.cold_copies(self._reference.dense(dtype))
        self._rivals = rivals
        self._entries = rivals.load(f"{model} {name}", quantized)

    def measure(self, m: int, back_to_back: bool) -> Result:
        n, k = self._shape
        x = self._random((m, k))
        fast_accum = self._variant.fast_accum
        tokens = None
        if Scheme.parse(self.packed.scheme).quantizes_activations:
            tokens = quantize_activations(x, self.packed)
        given = tokens if tokens and self._variant.quantized_input else x
        contenders = [
            [partial(linear, given, each, fast_accum=fast_accum) for each in self._packed_copies],
            [partial(torch.nn.functional.linear, x, weight) for weight in self._dense_copies],
        ]
        (ours, dense), theirs = self._time(contenders, x, tokens, back_to_back)
        slowest = max(ours.microseconds, dense.microseconds)
        peers = self._rivals.judge(theirs, x, tokens, self._reference, slowest)
        configuration = machine.configuration(self.packed, m, fast_accum)
        if tokens is None:
            accuracy, dense_accuracy = self._reference.check(x, ours.outputs, dense.outputs)
        else:
            (dense_accuracy,) = self._reference.check(x, dense.outputs)
            accuracy = self._reference.check_quantized(
                x, tokens, ours.outputs, configuration, fast_accum
            )
        x_bytes = x.nbytes if given is x else x.numel()
        return Result(
            model=self._model,
            layer=self._name,
            m=m,
            n=n,
            k=k,
            configuration=configuration,
            microseconds=ours.microseconds,
            dense_microseconds=dense.microseconds,
            bytes=self.packed.nbytes + x_bytes + m * n * x.element_size(),
            operations=2 * m * n * k,
            error=accuracy.error,
            correct=accuracy.correct,
            dense_correct=dense_accuracy.correct,
            cold=len(self._packed_copies) * self.packed.nbytes > timing.ROTATED_BYTES,
            peers=peers,
        )

    def _time(
        self,
        contenders: Sequence[Sequence[timing.Call]],
        x: torch.Tensor,
        tokens: QuantizedActivations | None,
        back_to_back: bool,
    ) -> tuple[list[timing.Timing], list[tuple[Entry, timing.Timing]]]:
        """Returns the timings of the contenders, and of the peers that took turns with them."""
        on_gpu = partial(timing.time_on_gpu, device=x.device, back_to_back=back_to_back)
        if ready := self._rivals.rehearse(self._entries, x, tokens):
            entries = [entry for entry, _ in ready]
            everyone = [*contenders, *(calls for _, calls in ready)]
            try:
                timings = on_gpu(everyone) if x.is_cuda else timing.time_in_bursts(everyone)
            except Exception as error:  # If it is ours, it comes again below.
                self._rivals.withdraw(entries, len(x), error)
            else:
                count = len(contenders)
                return timings[:count], list(zip(entries, timings[count:], strict=True))
        return on_gpu(contenders) if x.is_cuda else timing.time_on_cpu(contenders), []


def _check_memory(
    models: Models, m: int, variant: Variant, device: torch.device, dtype: torch.dtype
) -> None:
    shapes = [shape for layers in models.values() for shape in layers.values()]
    weights = sum(n * k for n, k in shapes) * (dtype.itemsize + 2)  # Dense, codes and packed.
    weights += sum(n * variant.groups(k) for n, k in shapes) * 16  # Scales and zero points, twice.
    weights += 2 * timing.ROTATED_BYTES * len(shapes)
    outputs = 2 * timing.KEPT_OUTPUTS * dtype.itemsize
    inputs = 29  # x, its codes, and three times in float64.
    needed = weights + max(m * (n * outputs + k * inputs) for n, k in shapes)
    if device.type == "cuda":
        available = torch.cuda.get_device_properties(device).total_memory
    else:
        available = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if needed > available:
        raise ValueError(
            f"bench: the layers must fit in the {available >> 30} GiB of {device}, "
            f"got shapes that need {needed >> 30} GiB at M = {m}"
        )
