"""Runs a model's blocks one at a time, apart from the rest of the model.

The rest runs with stand-ins for the blocks, which record what each was to be called with.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from needlefish._calibration.batches import Call
from needlefish._calibration.patching import replaced_forward, working_copies


class NotAChain(ValueError):
    def __init__(self) -> None:
        super().__init__("every batch must pass through the blocks as the first does, got another")


class _Recorded(Exception):
    """Ends a run that has reached the last block."""


def find_blocks(model: nn.Module) -> dict[str, nn.Module]:
    """The items of the model's largest list of composite modules, by the prefix of their names."""
    lists = {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, nn.ModuleList | nn.Sequential)
        and len(module) > 1
        and all(any(True for _ in item.children()) for item in module)
    }
    if not lists:
        return {}
    path = max(lists, key=lambda name: sum(each.numel() for each in lists[name].parameters()))
    return {f"{path}.{name}.".lstrip("."): item for name, item in lists[path].named_children()}


class Chain:
    """A model as its blocks and its shell, which is all else. With no blocks it is all shell."""

    def __init__(
        self, model: nn.Module, blocks: dict[str, nn.Module], device: torch.device | None
    ) -> None:
        self.model, self.device = model, device
        self.prefixes, self.blocks = list(blocks), list(blocks.values())
        inside = {module for block in self.blocks for module in block.modules()}
        self.shell = [module for module in model.modules() if module not in inside]
        self._output_lengths: dict[nn.Module, int] = {}  # Of the blocks that return tuples.

    def device_of(self, module: nn.Module) -> torch.device:
        return self.device or next(module.parameters(), next(self.model.parameters())).device

    def run_whole(self, call: Call) -> Any:
        """Runs the model's own code, with working copies of only one block at a time."""

        def run_block(block: nn.Module, forward: Callable[..., Any], *args: Any, **kw: Any) -> Any:
            with working_copies(block.modules(), self.device):
                output = forward(*args, **kw)
            if isinstance(output, tuple | list):
                self._output_lengths[block] = len(output)
            return output

        forwards = [partial(run_block, block, block.forward) for block in self.blocks]
        with working_copies(self.shell, self.device), self._replaced(forwards):
            return call.on(self.device_of(self.model))(self.model)

    def record(self, call: Call) -> tuple[Tensor, list[Call]]:
        """The first block's input, and each block's other arguments. `run_whole` comes first."""
        seen: list[tuple[Tensor, Call]] = []

        def stand_in(index: int, *args: Any, **kwargs: Any) -> Any:
            is_next = index == len(seen) and args and isinstance(args[0], Tensor)
            if not is_next or (seen and args[0] is not seen[0][0]):
                raise NotAChain
            seen.append((args[0], Call(args[1:], kwargs)))
            if len(seen) == len(self.blocks):
                raise _Recorded
            return self._as_output(index, args[0])

        stand_ins = [partial(stand_in, i) for i in range(len(self.blocks))]
        with self._replaced(stand_ins), suppress(_Recorded):
            call.on(self.device_of(self.model))(self.model)
        if len(seen) < len(self.blocks):
            raise NotAChain
        return seen[0][0], [others for _, others in seen]

    def run_block(self, index: int, hidden: Tensor, others: Call) -> Tensor:
        block = self.blocks[index]
        device = self.device_of(block)
        args, kwargs = others.on(device)
        output = block.forward(hidden.to(device, copy=True), *args, **kwargs)
        hidden = output[0] if isinstance(output, tuple | list) else output
        if not isinstance(hidden, Tensor):
            raise NotAChain
        return hidden

    def run_shell(self, call: Call, last_output: Tensor | None) -> Any:
        """Runs the model as if its last block returned `last_output`."""

        def stand_in(index: int, hidden: Tensor, *_: Any, **__: Any) -> Any:
            if last_output is not None and index == len(self.blocks) - 1:
                hidden = last_output.to(self.device_of(self.blocks[index]), copy=True)
            return self._as_output(index, hidden)

        with self._replaced([partial(stand_in, i) for i in range(len(self.blocks))]):
            return call.on(self.device_of(self.model))(self.model)

    def _as_output(self, index: int, hidden: Tensor) -> Any:
        length = self._output_lengths.get(self.blocks[index])
        return hidden if length is None else (hidden, *[None] * (length - 1))

    @contextmanager
    def _replaced(self, forwards: list[Any]) -> Iterator[None]:
        with ExitStack() as stack:
            for block, forward in zip(self.blocks, forwards, strict=True):
                stack.enter_context(replaced_forward(block, forward))
            yield


@torch.no_grad()
def predict(model: nn.Module, call: Call, device: torch.device | None) -> Any:
    """The model's output in float32, from a device that need not hold all of the model."""
    return Chain(model, find_blocks(model), device).run_whole(call)
