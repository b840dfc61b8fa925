"""`needlefish doctor`."""

import os
import platform
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
import typer

import needlefish
from needlefish._bench import machine
from needlefish._bench.reference import Reference
from needlefish._core.library import ops
from needlefish._core.linear import linear, quantize_activations
from needlefish._core.packed_weight import pack
from needlefish._core.quantized_weight import quantize
from needlefish._core.scheme import Scheme
from needlefish.cli import _options

_SCHEMES = ("w4a16-g128", "w4a8-g128", "wfp8afp8", "w8a8-2of4")  # Each kind of instruction.
_SHAPE = (2048, 2048)
_BATCHES = {"cpu": (1, 16), "cuda": (1, 16, 128, 1024)}


def doctor() -> None:
    """Say what this machine has, which kernels will run on it, and what is missing.

    On each device it runs a w4a16-g128, w4a8-g128, wfp8afp8 and w8a8-2of4
    layer at several M, and checks the results. A Vulkan device runs the
    delegate's self-check. A machine without a GPU passes. The exit status is
    1 if a device cannot run, or is wrong.
    """
    _show("needlefish", needlefish.__version__)
    _show("Python", platform.python_version())
    build = f"for CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA"
    _show("PyTorch", f"{torch.__version__}, built {build}")

    _show("CPU", machine.device_name(torch.device("cpu")))
    _show("  can run", ops._instruction_sets())
    healthy = _probe("  kernels", partial(_run_kernels, "cpu"))

    _probe("NVRTC", _describe_compiler)
    _show("Kernel cache", _describe_cache())
    if architecture := os.environ.get("NEEDLEFISH_CUDA_ARCH"):
        _show("Architecture", f"GPUs act as {architecture}, which NEEDLEFISH_CUDA_ARCH names")
    if _probe("Driver", _describe_driver):
        for index in range(ops._describe_driver()[1]):
            usable = _probe(f"GPU {index}", partial(_describe_gpu, index))
            healthy &= usable and _probe("  kernels", partial(_run_kernels, f"cuda:{index}"))
    if _probe("Vulkan", _describe_vulkan):
        healthy &= _probe("  kernels", _check_vulkan)
    if not healthy:
        raise typer.Exit(1)


def _show(subject: str, text: str) -> None:
    print(f"{subject:<14}{text}", flush=True)


def _probe(subject: str, describe: Callable[[], Iterator[str]]) -> bool:
    """Shows what `describe` finds, or else what stopped it, and returns whether it finished."""
    try:
        for line in describe():
            _show(subject, line)
            subject = ""
    except (RuntimeError, ValueError) as error:
        _show(subject, f"unavailable: {error}")
        return False
    return True


def _describe_compiler() -> Iterator[str]:
    yield ", ".join(ops._describe_nvrtc())


def _describe_driver() -> Iterator[str]:
    yield f"supports CUDA {ops._describe_driver()[0]}"


def _describe_gpu(index: int) -> Iterator[str]:
    yield ops._describe_gpu(index)


def _describe_vulkan() -> Iterator[str]:
    yield from ops._describe_vulkan().splitlines()


def _check_vulkan() -> Iterator[str]:
    yield from (f"{layer}, checked" for layer in ops._check_vulkan().splitlines())


def _describe_cache() -> str:
    if not (name := ops._cache_directory()):
        return "none, so each process compiles again: set NEEDLEFISH_CACHE_DIR"
    folder = Path(name).absolute()
    nearest = next(path for path in (folder, *folder.parents) if os.access(path, os.F_OK))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        return f"{folder} cannot be written, so each process compiles what is not in it"
    return f"{folder}, {len(list(folder.glob('*.kernel')))} kernels"


def _run_kernels(device_name: str) -> Iterator[str]:
    device = _options.choose_device(device_name)
    for scheme in _SCHEMES:
        yield from _run_scheme(scheme, device)


def _run_scheme(scheme: str, device: torch.device) -> Iterator[str]:
    dtype = _options.choose_type(None, device)
    generator = torch.Generator().manual_seed(0)
    quantized = quantize(torch.randn(_SHAPE, generator=generator), scheme)
    weight, reference = pack(quantized, device), Reference(quantized, device)
    for m in _BATCHES[device.type]:
        x = torch.randn((m, _SHAPE[1]), generator=generator).to(device, dtype)
        outputs, configuration = [linear(x, weight)], machine.configuration(weight, m)
        if Scheme.parse(scheme).quantizes_activations:
            tokens = quantize_activations(x, weight)
            accuracy = reference.check_quantized(x, tokens, outputs, configuration)
        else:
            (accuracy,) = reference.check(x, outputs)
        call = f"{scheme}, M = {m}, N = K = {_SHAPE[0]}: {configuration}"
        if not accuracy.correct:
            raise RuntimeError(f"{call} gave a wrong result, with error {accuracy.error:.1e}")
        yield f"{call}, checked"
