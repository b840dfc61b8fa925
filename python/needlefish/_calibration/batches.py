"""A model's inputs, and the loss whose gradients say how much each error matters."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils import _pytree

from needlefish._calibration.patching import working_tensor

_ELEMENTS_AT_ONCE_ON_CPU = 2**19  # Of logits. The temporaries of so few stay in the cache.


class Call(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def on(self, device: torch.device) -> "Call":
        """With copies of its tensors, which the callee may overwrite."""
        return Call(
            *_pytree.tree_map_only(Tensor, lambda t: working_tensor(t, device), tuple(self))
        )

    def __call__(self, function: Callable[..., Any]) -> Any:
        return function(*self.args, **self.kwargs)


class Loss(NamedTuple):
    """All that a backward pass needs of a loss: its gradient at some output."""

    output: Tensor
    gradient: Tensor


def read_batches(model: nn.Module, batches: Iterable[Any]) -> list[Call]:
    if isinstance(batches, Tensor | Mapping | str) or not isinstance(batches, Iterable):
        raise TypeError(
            "calibration must be batches of the model's inputs, such as tokens.split(1) or "
            f"[inputs], got a {type(batches).__name__}"
        )
    calls = list(map(_read_batch, batches))
    if not calls:
        raise ValueError("calibration must have a batch, got none")
    if "use_cache" in inspect.signature(model.forward).parameters:  # Blocks are run repeatedly.
        return [Call(call.args, call.kwargs | {"use_cache": False}) for call in calls]
    return calls


def _read_batch(batch: Any) -> Call:
    if isinstance(batch, Mapping):
        call = Call((), dict(batch))
    else:
        call = Call(tuple(batch) if isinstance(batch, tuple | list) else (batch,), {})
    if not tensors_in(call):
        raise TypeError(
            "a batch of calibration must be a tensor, or a tuple or dictionary of arguments with "
            f"one, got a {type(batch).__name__} with none"
        )
    return call


def tensors_in(nested: Any) -> list[Tensor]:
    return [leaf for leaf in _pytree.tree_leaves(nested) if isinstance(leaf, Tensor)]


def outputs_agree(ours: Any, theirs: Any) -> bool:
    """Whether two runs of one function differ by no more than the rounding of float32."""
    first, second = tensors_in(ours), tensors_in(theirs)
    return len(first) == len(second) and all(
        a.shape == b.shape and _are_close(a.float(), b.float().to(a.device))
        for a, b in zip(first, second, strict=True)
    )


def _are_close(a: Tensor, b: Tensor) -> bool:
    if torch.equal(a, b):  # This is usual, and needs no temporaries.
        return True
    a, b = (each.nan_to_num(torch.nan, 0, 0) for each in (a, b))
    return bool((a - b).norm() <= 1e-4 * b.norm())


def probing_loss(output: Any, call: Call, seed: int) -> Loss:
    """A random loss. The mean outer product of its gradients is the curvature of what we minimise.

    That is the KL divergence of a model's `logits`, or else the squared error of its first output.
    """
    generator = torch.Generator().manual_seed(seed)
    logits = getattr(output, "logits", None)
    if isinstance(logits, Tensor) and logits.shape[-1] > 1:
        result, gradient = logits, _gradient_of_sampled_labels(logits.detach(), generator)
    else:
        floats = [each for each in tensors_in(output) if each.is_floating_point()]
        if not floats:
            raise ValueError(
                f"to be calibrated, a model must return float tensors, got {type(output).__name__}"
            )
        result = floats[0]
        gradient = torch.randn(result.shape, generator=generator, device="cpu").to(result)
    mask = call.kwargs.get("attention_mask")
    if isinstance(mask, Tensor) and mask.shape == result.shape[:-1]:  # Padding counts for nothing.
        gradient *= mask.to(gradient.device)[..., None] != 0
    return Loss(result, gradient)


def _gradient_of_sampled_labels(logits: Tensor, generator: torch.Generator) -> Tensor:
    gradient = logits.reshape(-1, logits.shape[-1]).softmax(1)
    draws = torch.rand(len(gradient), 1, generator=generator, device="cpu").to(logits.device)
    rows = -(-_ELEMENTS_AT_ONCE_ON_CPU // logits.shape[-1]) if logits.is_cpu else len(gradient)
    for probabilities, points in zip(gradient.split(rows), draws.split(rows), strict=True):
        # Whole numbers add up exactly, so a GPU's cumsum gives the same labels every time.
        sums = (probabilities * 2**30).int().cumsum_(1)
        labels = torch.searchsorted(sums, (points.double() * sums[:, -1:]).int(), right=True)
        labels.clamp_(max=logits.shape[-1] - 1)
        probabilities.scatter_(1, labels, probabilities.gather(1, labels) - 1)
    return gradient.view(logits.shape)
