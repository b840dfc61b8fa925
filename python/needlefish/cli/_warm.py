"""`needlefish warm`."""

import os
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

import typer

from needlefish._core.library import ops
from needlefish._core.scheme import parse_scheme
from needlefish._core.slicing import share_forms
from needlefish._formats.common.stored import Outline
from needlefish._fusion._plan import possible_fusions
from needlefish._loading.planned import PlannedWeight
from needlefish._models.float_experts import DOWN
from needlefish.cli import _options
from needlefish.cli._models import Checkpoint

if TYPE_CHECKING:
    from needlefish._loading.plan import Plan

_Kernel = tuple[str, str, str]  # Its entry, text and target.
_Call = tuple[Outline, str | None, bool]  # A weight, its activation, and whether it is an expert.
_NEIGHBOURS = [(False, False), (True, False), (False, True)]  # A norm before, a residual after.


def warm(
    model: _options.ModelArgument,
    scheme: _options.DefaultSchemeOption = None,
    device: Annotated[
        str | None, typer.Option(help="cuda or cuda:N. By default, the first GPU.")
    ] = None,
    arch: Annotated[
        str | None, typer.Option(help="Such as sm_90, in place of a device. Needs no GPU.")
    ] = None,
    dtype: Annotated[
        list[_options.FloatType] | None,
        typer.Option(help="May be repeated. By default, bfloat16 and the model's own."),
    ] = None,
    fast_accum: Annotated[
        bool, typer.Option("--fast-accum", help="For layers that will have fast_accum set.")
    ] = False,
    tensor_parallel: Annotated[
        int, typer.Option(min=1, help="The number of ranks that will share each layer.")
    ] = 1,
    optimize: Annotated[
        bool, typer.Option("--optimize", help="Add the layers' kernels that nf.optimize replays.")
    ] = False,
    jobs: Annotated[
        int | None, typer.Option(min=1, help="Kernels at a time. By default, one for each core.")
    ] = None,
) -> None:
    """Compile every GPU kernel that a model can need, so that no request waits for one.

    It covers each linear layer, fused and not, and each layer of experts: at
    every M, with or without a bias or batch invariance, and for any strides
    of x. Where only a checkpoint's values settle its kernels, as with zero
    points and act-order, it compiles every case.

    A shard needs kernels of its own if its outputs are not a multiple of 8,
    if it cuts a group, or if it has a single group. --tensor-parallel adds
    those. The exit status is 1 if the cache cannot be written.
    """
    if scheme is not None:
        parse_scheme("warm", scheme)
    if arch is not None and device is not None:
        raise ValueError(f"warm: give --device or --arch, got {device!r} and {arch!r}")
    gpu = _options.parse_device(device or "cuda")
    if gpu.type != "cuda":
        raise ValueError("warm: only a GPU's kernels are compiled on first use, got --device cpu")
    try:
        target = ops._describe_gpu(gpu.index) if arch is None else arch
    except (RuntimeError, ValueError) as error:
        raise RuntimeError(f"warm: {error}. With --arch, no GPU is needed") from error

    # By default, the type that `from_pretrained` chooses and the one that `generate` does.
    wanted = [each.dtype for each in dtype] if dtype else [None, _options.choose_type(None, gpu)]
    plans = {}
    for float_type in wanted:
        if float_type not in plans:
            plan = Checkpoint.quantized("warm", model, gpu, float_type, scheme).plan
            plans[plan.dtype] = plan

    kernels: set[_Kernel] = set()
    for float_type, plan in plans.items():
        calls = {*_layer_calls(plan), *_expert_calls(plan)}
        calls |= {shard for call in calls for shard in _shards(call, tensor_parallel)}
        for each, activation, is_experts in calls:
            weight = (str(each.scheme), each.n, each.k, each.scale_type, each.has_group_index)
            settings = (float_type, activation, fast_accum, gpu.index, arch, is_experts)
            for neighbours in _NEIGHBOURS if optimize and not is_experts else _NEIGHBOURS[:1]:
                sources = ops._possible_kernels(*weight, *settings, *neighbours)
                kernels.update(zip(*sources, strict=True))
    start = time.perf_counter()
    compiled = _compile(kernels, jobs or len(os.sched_getaffinity(0)))
    types = " and ".join(map(_options.type_name, plans))
    _options.plain_console().print(
        f"{len(kernels)} kernels for {types} on {target} are in {ops._cache_directory()}. "
        f"Compiling the {compiled} that were missing took {time.perf_counter() - start:.0f} s",
        soft_wrap=True,
    )


def _layer_calls(plan: "Plan") -> Iterator[_Call]:
    """Each weight that the model's linear layers may multiply by, fused or not."""
    from needlefish._vllm._checkpoint import latent_scheme

    families: dict[str, dict[str, set[Outline]]] = defaultdict(dict)
    for layer in (weight for weight in plan.weights.values() if not weight.form):
        parent, _, name = layer.module_path.rpartition(".")
        families[parent][name] = _outlines(layer)
        yield from ((outline, None, False) for outline in families[parent][name])
        if name == "kv_b_proj":
            for each in families[parent][name]:
                yield each._replace(scheme=latent_scheme(each.scheme)), None, False
    for parent, children in families.items():
        sizes = {name: each.n for name in children for each in children[name]}
        for fusion in possible_fusions(plan.skeleton.model.get_submodule(parent), sizes):
            n = sum(sizes[name] for name in fusion.layers)
            # They are joined only if they are alike, so the first speaks for all.
            for each in children[fusion.layers[0]]:
                yield each._replace(n=n), fusion.activation, False
                yield each._replace(n=n), None, False  # vLLM may gate for itself.


def _expert_calls(plan: "Plan") -> Iterator[_Call]:
    for stack in plan.weights.values():
        if stack.form:
            activation = stack.form.activation if stack.name != DOWN else None
            yield from ((each, activation, True) for each in _outlines(stack))


def _shards(call: _Call, ranks: int) -> Iterator[_Call]:
    """Cuts it both by rows and by columns, since the server chooses which."""
    whole, activation, is_experts = call
    if whole.n % (2 * ranks if activation else ranks) == 0:
        yield whole._replace(n=whole.n // ranks), activation, is_experts
    if activation or whole.k % ranks:
        return
    forms = set()
    with suppress(ValueError):  # Then no server can cut it this way.
        forms = share_forms(whole.scheme, whole.k, whole.has_group_index, ranks)
    for scheme, is_indexed in forms:
        # An outline counts its groups from K, and such a share has more than its own K gives.
        k = whole.k if is_indexed else whole.k // ranks
        yield whole._replace(scheme=scheme, k=k, has_group_index=is_indexed), None, is_experts


def _outlines(weight: PlannedWeight) -> set[Outline]:
    """What it, or one of its experts, may be once its data has settled zero points and sparsity."""
    others = {scheme for layer in weight.layers for scheme in layer.other_schemes}
    return {weight.outline, *(weight.outline._replace(scheme=scheme) for scheme in others)}


def _compile(kernels: set[_Kernel], jobs: int) -> int:
    """Returns how many were not in the cache."""
    pool = ThreadPoolExecutor(jobs)
    try:
        tasks = as_completed([pool.submit(ops._compile_into_cache, *each) for each in kernels])
        return sum(task.result() for task in _options.progress(tasks, "Compiling", len(kernels)))
    finally:
        pool.shutdown(cancel_futures=True)  # An error or Ctrl-C does not wait for the rest.
