"""The FP8 quantiser that goes with Marlin."""

import torch
import torch.nn.functional as F
from torch import Tensor

from needlefish.compat._checks import FLOATS, Checks
from needlefish.compat._registration import Plan, operator
from needlefish.compat._rounding import E4M3, over, times_reciprocal, to_fp8

_LARGEST = torch.finfo(E4M3).max
_LEAST_TOKEN_SCALE = 1 / (_LARGEST * 512)


@operator
def scaled_fp8_quant(
    input: Tensor,
    scale: Tensor | None = None,
    num_token_padding: int | None = None,
    scale_ub: Tensor | None = None,
    use_per_token_if_dynamic: bool = False,
) -> Plan[tuple[Tensor, Tensor]]:
    """Returns E4M3 codes and their float32 scale: the given one, the tensor's, or each row's.

    Rows of zeros are added until there are `num_token_padding`. `scale_ub` bounds the largest
    magnitude from which a row's scale is made.
    """
    check = Checks("scaled_fp8_quant")
    check.tensor("input", input, FLOATS, ("M", "K"))
    check.multiple("the K of input", input.shape[1], 1)
    for name, value in (("scale", scale), ("scale_ub", scale_ub)):
        if value is not None:
            check.tensor(name, value, (torch.float32,))
            check.require(value.numel() == 1, name, "have one element", list(value.shape))
    per_token = scale is None and use_per_token_if_dynamic
    rule = "be None unless scales are dynamic and per token"
    check.require(per_token or scale_ub is None, "scale_ub", rule, "a tensor")
    rows = torch.sym_max(input.shape[0], num_token_padding or 0)

    def run() -> tuple[Tensor, Tensor]:
        x = F.pad(input.float(), (0, 0, 0, rows - len(input))).contiguous()
        if per_token:
            largest = x.abs().amax(dim=1, keepdim=True)
            if scale_ub is not None:
                largest = largest.minimum(scale_ub.reshape(()))
            scales = over(largest, _LARGEST).clamp(min=_LEAST_TOKEN_SCALE)
            return to_fp8(x / scales), scales
        if scale is not None:
            return to_fp8(times_reciprocal(x, scale.reshape(()))), scale.clone()
        scales = over(x.abs().amax().reshape(1), _LARGEST) if rows else x.new_zeros(1)
        return to_fp8(times_reciprocal(x, scales)), scales

    dynamic_shape = (rows, 1) if per_token else (1,)
    empty = (
        input.new_empty((rows, input.shape[1]), dtype=E4M3),
        input.new_empty(dynamic_shape if scale is None else scale.shape, dtype=torch.float32),
    )
    return Plan(empty, run)
