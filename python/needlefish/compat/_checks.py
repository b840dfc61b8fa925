"""The checks of one call. Each error names the operation, the argument and what it was."""

from collections.abc import Sequence

import torch
from torch import Tensor

from needlefish._core.checks import either, require_type

FLOATS = (torch.float16, torch.bfloat16, torch.float32)
INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
INT32 = (torch.int32,)
_MAX_QUANTIZED_INPUTS = 65536  # As in quantized_weight.h.


class Checks:
    """All tensors must be on the device of the first one."""

    def __init__(self, operation: str) -> None:
        self.operation = operation
        self._first: tuple[str, torch.device] | None = None

    def require(self, holds: bool, name: str, rule: str, got: object) -> None:
        if not holds:
            raise ValueError(f"{self.operation}: {name} must {rule}, got {got}")

    def instance(self, name: str, value: object, expected: type) -> None:
        require_type(self.operation, name, value, expected)

    def one_of(self, name: str, value: object, allowed: Sequence[object]) -> None:
        if value not in allowed:
            self.require(False, name, f"be {either(allowed)}", repr(value))

    def size(self, name: str, value: int, actual: int, source: str) -> None:
        if value != actual:
            self.require(False, name, f"be {actual}, as in {source}", value)

    def multiple(self, name: str, value: int, step: int) -> None:
        if value <= 0 or value % step != 0:
            self.require(False, name, f"be a positive multiple of {step}", value)

    def quantized_inputs(self, name: str, k: int) -> None:
        """`k` is the K of the tensor `name`, in a product with quantised activations."""
        if k > _MAX_QUANTIZED_INPUTS:
            self.require(False, f"the K of {name}", f"be at most {_MAX_QUANTIZED_INPUTS}", k)

    def vector(self, name: str, value: Tensor, dtypes: Sequence[torch.dtype], size: int) -> None:
        """For scales of which upstream only counts the elements."""
        self.tensor(name, value, dtypes)
        if value.numel() != size:
            self.require(False, name, f"have {size} elements", list(value.shape))

    def tensor(
        self,
        name: str,
        value: Tensor,
        dtypes: Sequence[torch.dtype] | None = None,
        shape: Sequence[int | str] | None = None,
    ) -> None:
        """A string in `shape` names a size that is free."""
        self.instance(name, value, Tensor)
        if dtypes is not None and value.dtype not in dtypes:
            raise TypeError(f"{self.operation}: {name} must be {either(dtypes)}, got {value.dtype}")
        if shape is not None and not _fits(value.shape, shape):
            self.require(False, name, f"be [{', '.join(map(str, shape))}]", list(value.shape))
        first, device = self._first = self._first or (name, value.device)
        if value.device != device:
            self.require(False, name, f"be on the device of {first}, {device}", value.device)

    # The rest read values, so they wait for the device, and a fake implementation cannot call them.

    def elements(self, holds: Tensor, name: str, rule: str, values: Tensor) -> None:
        if (index := first_index(~holds)) is not None:
            self.require(False, name, rule, f"{values[index].tolist()} at {list(index)}")

    def finite(self, name: str, values: Tensor) -> None:
        wide = values.float() if values.element_size() == 1 else values
        self.elements(wide.isfinite(), name, "be finite", wide)

    def below(self, name: str, values: Tensor, limit: int) -> None:
        wide = values.short() if values.element_size() == 1 else values  # 256 would wrap.
        self.elements((wide >= 0) & (wide < limit), name, f"be from 0 to {limit - 1}", wide)


def first_index(mask: Tensor) -> tuple[int, ...] | None:
    if not mask.any():
        return None
    first = mask.flatten().byte().argmax()
    return tuple(int(i) for i in torch.unravel_index(first, mask.shape))


def _fits(actual: Sequence[int], wanted: Sequence[int | str]) -> bool:
    return len(actual) == len(wanted) and all(
        isinstance(want, str) or size == want for size, want in zip(actual, wanted, strict=True)
    )
