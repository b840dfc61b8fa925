"""Tensor parallelism: what each rank keeps of a model, and the collectives that join the ranks.

The model's own plan says which linear layers are cut, and how. Shards are ordinary tensors, so a
call costs no more than on one device, but for a hook where a collective is needed.
"""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from needlefish._core.packed_weight import PackedWeight, as_parameter, pack
from needlefish._core.quantized_weight import QuantizedWeight
from needlefish._core.slicing import share_of_columns, share_of_rows
from needlefish._files.errors import first_of, located
from needlefish._loading.plan import Plan
from needlefish._models.float_experts import DOWN, GATE_UP, STACKS, Rows
from needlefish._models.float_layers import weight_shape
from needlefish._transformers.loading import set_rank_count

_GATHERED = ("colwise_gather_output", "colwise_rep")
_SPLIT_INPUT = ("rowwise_split_input", "rowwise_rep")
_BY_OUTPUTS = ("colwise", "packed_colwise", *_GATHERED)
_BY_INPUTS = ("rowwise", *_SPLIT_INPUT)
# These matter only to gradients, or to ways of cutting embeddings and experts that are not used.
_REPLICATED = (
    "replicated_with_grad_allreduce",
    "mla_kv_a_proj",
    "embedding_rowwise",
    "ep_router",
)
_LAUNCHER_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


@dataclass(frozen=True)
class Cut:
    """This rank's share of the rows or the columns of a weight or a bias."""

    dim: int | None = 0  # None leaves it whole.
    pieces: int = 1  # Each of which is shared out: 2 for a gate above an up.

    def shape(self, whole: Sequence[int]) -> tuple[int, ...]:
        ranks = dist.get_world_size()
        return tuple(size // ranks if dim == self.dim else size for dim, size in enumerate(whole))

    def __call__(self, whole: Rows) -> Rows:
        if self.dim is None:
            return whole
        if not isinstance(whole, Tensor):
            return self.of_each(whole, 1)
        size = whole.shape[self.dim] // self.pieces
        shares = [_share(size, piece * size) for piece in range(self.pieces)]
        return torch.cat([whole[:, each] if self.dim else whole[each] for each in shares], self.dim)

    def of_each(self, tall: QuantizedWeight, experts: int) -> QuantizedWeight:
        """Cuts each of the experts whose rows lie one above another in `tall`."""
        if self.dim is None:
            return tall
        if self.dim:
            return share_of_columns(tall, dist.get_rank(), dist.get_world_size())
        return share_of_rows(tall, dist.get_rank(), dist.get_world_size(), experts * self.pieces)


WHOLE = Cut(dim=None)


class Sharding:
    """How the ranks of the default process group share a planned model."""

    def __init__(self, plan: Plan) -> None:
        self.cuts: dict[str, Cut] = {}  # By key in the model.
        self.notes: list[str] = []
        self._plan = plan
        self._styles: dict[str, str] = {}  # The style of each linear layer that is cut, by path.
        self._experts = {weight.module_path for weight in plan.weights.values() if weight.form}

        skeleton = plan.skeleton
        for path in self._experts:
            self._cut_experts(path)
        if floats := sorted(skeleton.experts.keys() - self._experts):
            self.notes.append(f"{first_of(floats)}: float experts stay whole on every rank")
        styles = skeleton.model.tp_plan or {}
        of_experts = tuple(f"{path}." for path in skeleton.experts)
        modules = dict(skeleton.model.named_modules())
        for name in (*modules, *skeleton.tensors):
            style = styles.get(re.sub(r"\.\d+(?=\.|$)", ".*", name))
            if style is None or style in _REPLICATED or f"{name}.".startswith(of_experts):
                continue
            with located(name):
                self._add(name, style, modules)
        if not self._experts and set(self._styles.values()) <= set(_GATHERED):
            raise ValueError(
                f"tp_plan needs a model that has a plan, got {type(skeleton.model).__name__}"
            )

    def apply(self, model: nn.Module, already_cut: set[str]) -> None:
        """Makes the cuts that loading could not, and joins the ranks."""
        for key in self.cuts.keys() - already_cut:
            path, _, name = key.rpartition(".")
            _cut_loaded(model.get_submodule(path), STACKS.get(name, name), self.cuts[key])
        for path, style in self._styles.items():
            layer: Any = model.get_submodule(path)
            layer.out_features, layer.in_features = layer.weight.shape
            if style in _GATHERED:
                layer.register_forward_hook(_gather_outputs)
            if style in _SPLIT_INPUT:
                layer.register_forward_pre_hook(_take_inputs)
            if style in _BY_INPUTS:
                _sum_over_ranks(layer, layer.bias)
        for path in self._experts:
            experts: Any = model.get_submodule(path)
            _sum_over_ranks(experts, experts.down_bias)
        set_rank_count(model, dist.get_world_size())

    def _cut_experts(self, path: str) -> None:
        """Every rank has a part of every expert. Gate and up alternate, so they are cut as one."""
        down = self._plan.weights[f"{path}.{DOWN}"]
        with located(path):
            _require_divisible("the experts' intermediate size", down.outline.k)
        assert down.form is not None
        first = down.form.stacks[0]
        self.cuts |= {f"{path}.{first}": Cut(), f"{path}.{DOWN}": Cut(dim=1)}
        if (bias := f"{path}.{first}_bias") in self._plan.skeleton.tensors:
            if not down.experts:  # The bias is cut later, once the module is an `Experts`.
                self.cuts[f"{path}.gate_up_bias"] = Cut(dim=1)
            else:
                has_halves = first == GATE_UP and not down.form.is_interleaved
                self.cuts[bias] = Cut(dim=1, pieces=2 if has_halves else 1)

    def _add(self, name: str, style: str, modules: dict[str, nn.Module]) -> None:
        skeleton = self._plan.skeleton
        if style == "colwise" and name in skeleton.tensors and skeleton.tensors[name].dim() == 1:
            self.cuts[name] = Cut()  # A value for each head.
            return
        key, layer = f"{name}.weight", modules.get(name)
        is_linear = isinstance(layer, nn.Linear) and skeleton.linear_layer(key) is not None
        if layer is None or not is_linear or style not in (*_BY_OUTPUTS, *_BY_INPUTS):
            raise ValueError(
                f"tp_plan cuts plain linear layers by rows or columns, but the model's plan "
                f"has {style!r} for a {type(layer or skeleton.tensors[name]).__name__}"
            )
        dim = int(style in _BY_INPUTS)
        cut = Cut(dim, 2 if style == "packed_colwise" else 1)
        n, k = weight_shape(layer)
        size = (n, k)[dim] // cut.pieces
        is_tied = key in (*skeleton.ties, *skeleton.ties.values())
        if style in (*_GATHERED, *_SPLIT_INPUT) and (is_tied or size % dist.get_world_size()):
            return  # It takes and gives whole vectors, so it may as well be whole.
        if is_tied:
            raise ValueError("tp_plan cuts no weight that is tied to another")
        _require_divisible("NK"[dim], size)
        parent = modules[name.rpartition(".")[0]]
        if style == "colwise" and "Attention" in type(parent).__name__:
            config = getattr(parent, "config", skeleton.model.config.get_text_config())
            for setting in ("num_attention_heads", "num_key_value_heads"):
                _require_divisible(setting, getattr(config, setting, None) or 0)
        self._styles[name] = style
        self.cuts[key] = cut
        if cut.dim == 0 and f"{name}.bias" in skeleton.tensors:
            self.cuts[f"{name}.bias"] = cut


def join_group(device: torch.device) -> torch.device:
    """Starts the default process group if need be. Returns this rank's device."""
    if device.type == "cuda" and device.index is None and "LOCAL_RANK" in os.environ:
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    if not dist.is_initialized():
        if unset := [name for name in _LAUNCHER_VARIABLES if name not in os.environ]:
            raise ValueError(
                "tp_plan needs torchrun, or a call of torch.distributed.init_process_group, "
                f"got neither: {unset[0]} is not set"
            )
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    return device


def _share(size: int, start: int = 0) -> slice:
    each = size // dist.get_world_size()
    return slice(start + each * dist.get_rank(), start + each * (dist.get_rank() + 1))


def _require_divisible(what: str, size: int) -> None:
    if size % (ranks := dist.get_world_size()):
        raise ValueError(f"{what} must be a multiple of the {ranks} ranks, got {size}")


def _cut_loaded(module: nn.Module, name: str, cut: Cut) -> None:
    whole = getattr(module, name)
    if not isinstance(whole, PackedWeight):
        setattr(module, name, nn.Parameter(cut(whole.detach())))
        return
    weights: Any = whole.unpack()
    shard = [cut(each) for each in weights] if isinstance(weights, list) else cut(weights)
    setattr(module, name, as_parameter(pack(shard, whole.device, whole.dtype)))


def _sum_over_ranks(module: nn.Module, bias: Tensor | None) -> None:
    if bias is not None and dist.get_rank() > 0:  # The sum must have it once.
        bias.detach().zero_()
    module.register_forward_hook(_add_outputs)


class _NoGradient(torch.autograd.Function):
    """Without it, backward would succeed, and miss the other ranks' share of every gradient."""

    @staticmethod
    def forward(context: Any, partial: Tensor, joined: Tensor) -> Tensor:
        return joined.view_as(joined)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Any:
        raise RuntimeError("a model that was loaded with tp_plan has no gradients")


def _joined(partial: Tensor, joined: Tensor) -> Tensor:
    if partial.requires_grad:
        joined = _NoGradient.apply(partial, joined)  # type: ignore[no-untyped-call]
    return joined


# Pickles name these three hooks: keep them importable from here.
def _add_outputs(module: nn.Module, arguments: object, y: Tensor) -> Tensor:
    total = y.detach().clone() if y.requires_grad else y
    dist.all_reduce(total)
    return _joined(y, total)


def _gather_outputs(module: nn.Module, arguments: object, y: Tensor) -> Tensor:
    shards = [torch.empty_like(y) for _ in range(dist.get_world_size())]
    dist.all_gather(shards, y.detach())
    return _joined(y, torch.cat(shards, dim=-1))


def _take_inputs(module: nn.Module, arguments: tuple[Tensor]) -> Tensor:
    (x,) = arguments
    return x[..., _share(x.shape[-1])]
