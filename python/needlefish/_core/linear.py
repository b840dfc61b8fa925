"""The product of x and a packed weight."""

import math

import torch
from torch import Tensor, is_grad_enabled
from torch.autograd import forward_ad
from torch.compiler import is_exporting
from torch.nn import functional

from needlefish._core import blas, operators
from needlefish._core.activations import QuantizedActivations
from needlefish._core.checks import require_type
from needlefish._core.packed_weight import TORCH_FUNCTIONS, PackedWeight
from needlefish._core.quantized_weight import UNQUANTIZED


def linear(
    x: Tensor | QuantizedActivations,
    weight: PackedWeight,
    bias: Tensor | None = None,
    activation: str | None = None,
    *,
    fast_accum: bool = False,
    norm_weight: Tensor | None = None,
    norm_eps: float = 1e-6,
    residual: Tensor | None = None,
) -> Tensor:
    """Returns `activation(norm(x) Wᵀ + bias) + residual` as [..., N], in x's type.

    "swiglu" is `silu(gate) * up`. "geglu" and "geglu_tanh" are `gelu(gate) * up`, in the erf and
    the tanh form. "swiglu_clamped" is gpt-oss's `gate * sigmoid(1.702 * gate) * (up + 1)`, with the
    gate at most 7 and up within ±7. "swiglu_limit10" is DeepSeek-V4's "swiglu", with the gate at
    most 10 and up within ±10. "relu2" is the square of "relu".

    The CPU uses PyTorch's threads. A GPU uses the current stream and PyTorch's allocator. Sparse
    and nested tensors raise `NotImplementedError`.

    Args:
        x: [..., K] with any strides: float16, bfloat16, or on the CPU float32. The weight's
            scheme says whether it is quantised first, unless it comes quantised.
        weight: On x's device.
        bias: [N], of x's type.
        activation: "relu", "relu2", "silu" or "gelu" (the erf form). Or a gated one that gives
            [..., N / 2], from the gate in even rows of the weight and up in odd ones: "swiglu",
            "geglu", "geglu_tanh", "swiglu_clamped" or "swiglu_limit10". "none" means None.
        fast_accum: With 8-bit activations on a GPU, gives up precision for speed. Long FP8 sums
            stay in the tensor cores, and the group scales of any int4 weight may be folded.
        norm_weight: [K], of x's type. If it is given, x is first replaced by
            `F.rms_norm(x, [K], norm_weight, norm_eps)`. x must be floats, and K at most 65,536.
        norm_eps: Is added to the mean of a row's squares.
        residual: Of y's shape and type. It is added before y is rounded. Where gradients are
            recorded, under autocast and in an exported program, the norm and the residual are
            PyTorch's own operators.
    """
    if norm_weight is not None or residual is not None:
        return _linear_fused(
            x, weight, bias, activation, fast_accum, norm_weight, norm_eps, residual
        )
    # At small M this function takes longer than the kernel, so the checks make no Python call.
    if not (
        isinstance(x, Tensor)
        and isinstance(weight, PackedWeight)
        and (bias is None or isinstance(bias, Tensor))
        and (activation is None or isinstance(activation, str))
        and (fast_accum is False or fast_accum is True)
    ):
        _check_types(x, weight, bias, activation, fast_accum)
        assert isinstance(x, QuantizedActivations)
        return _linear_codes(x, weight, bias, activation, fast_accum)
    if weight._layout in blas.TYPES:
        return blas.linear(x, weight._bytes, weight._layout, weight._n, bias, activation)
    # These lines repeat `may_need_grad`, to spare the call.
    if forward_ad._current_level >= 0:
        operators.refuse_tangents(x, bias)
    needs_grad = is_grad_enabled() and (
        x.requires_grad or (bias is not None and bias.requires_grad)
    )
    has_gradient = needs_grad or is_exporting()
    operator = operators.linear_with_gradient if has_gradient else operators.linear_forward
    return operator(x, weight._bytes, weight._layout, weight._n, bias, activation, fast_accum)


def quantize_activations(x: Tensor, weight: PackedWeight) -> QuantizedActivations:
    """Quantises x as `linear(x, weight)` would, so that several layers can share the work.

    Any layer with the same K, activation type and activation options takes the result in place of
    x. On a GPU, the scales of "-ag128" are column-major: call `.contiguous()` if you need rows.

    A code is `round(x * (1 / scale)) + zero_point`, clamped to the range of the codes. Each step is
    in float32, with ties to even, and every device makes the same bits. A dynamic scale is the
    largest magnitude over the highest code. With "-azp" it is the token's range, zero included,
    over the range of the codes. A scale is at least 2⁻¹²⁶, so a token of zeros gives the bias.

    With "-a2of4" the codes include their zeros. A tie goes to the first of a pair of columns, and
    then to one column from each pair. With "-relu2", relu(x)² is rounded to x's type, and the two
    survivors are chosen from relu(x). A layer refuses codes that differ from it on "-relu2".
    """
    require_type("quantize_activations", "x", x, Tensor)
    require_type("quantize_activations", "weight", weight, PackedWeight)
    _refuse_rows("quantize_activations", weight)
    if forward_ad._current_level >= 0:
        operators.refuse_tangents(x)
    device_type = "cuda" if x.is_cuda else "cpu"
    if torch.is_autocast_enabled(device_type):
        x = operators.autocast(x, torch.get_autocast_dtype(device_type))
    source = None
    if (is_grad_enabled() and x.requires_grad) or is_exporting():
        source, x = x, x.detach()
    tokens = operators.quantize_activations(x, weight._bytes, weight._layout)
    is_squared = weight._has_squared_relu
    return QuantizedActivations(*tokens, x.dtype, _source=source, _is_squared=is_squared)


def _check_types(
    x: object, weight: object, bias: object, activation: object, fast_accum: object
) -> None:
    if not isinstance(x, QuantizedActivations):
        require_type("linear", "x", x, Tensor)
    require_type("linear", "weight", weight, PackedWeight)
    if bias is not None:
        require_type("linear", "bias", bias, Tensor)
    if activation is not None:
        require_type("linear", "activation", activation, str)
    require_type("linear", "fast_accum", fast_accum, bool)


def _linear_fused(
    x: Tensor | QuantizedActivations,
    weight: PackedWeight,
    bias: Tensor | None,
    activation: str | None,
    fast_accum: bool,
    norm_weight: Tensor | None,
    norm_eps: float,
    residual: Tensor | None,
) -> Tensor:
    _check_types(x, weight, bias, activation, fast_accum)
    if norm_weight is not None:
        require_type("linear", "norm_weight", norm_weight, Tensor)
        require_type("linear", "an x with a norm", x, Tensor)
        if not (isinstance(norm_eps, int | float) and 0 <= norm_eps < math.inf):
            raise ValueError(f"linear: norm_eps must be finite and not negative, got {norm_eps!r}")
    if residual is not None:
        require_type("linear", "residual", residual, Tensor)
    sources: list[Tensor | None]
    tokens: tuple[object, ...]
    if isinstance(x, Tensor):
        values, sources, tokens = x, [x], ()
    else:
        _refuse_rows("linear", weight)
        values, sources = x.codes, [x.codes, x.scales, x._source]
        tokens = x._operands("linear", weight.scheme, weight._has_squared_relu)[:3]
    is_autocast = torch.is_autocast_enabled("cuda" if values.is_cuda else "cpu")
    if not (
        is_autocast
        or weight._layout in blas.TYPES
        or operators.may_need_grad(*sources, bias, norm_weight, residual)
    ):
        shared = (values, weight._bytes, weight._layout, weight._n, bias, activation, fast_accum)
        return operators.linear_fused(*shared, norm_weight, norm_eps, residual, *tokens)

    if norm_weight is not None:
        _require_like("norm_weight", norm_weight, values, values.shape[-1:], is_autocast)
        x = functional.rms_norm(values, values.shape[-1:], norm_weight, norm_eps)
    y = linear(x, weight, bias, activation, fast_accum=fast_accum)
    if residual is None:
        return y
    _require_like("residual", residual, y, y.shape, is_autocast)
    return y + residual


def _require_like(
    name: str, operand: Tensor, other: Tensor, shape: torch.Size, is_autocast: bool
) -> None:
    """Checks an operand as the kernels do, since PyTorch would broadcast or promote it."""
    operators.require_device("linear", other, **{name: operand})
    if operand.shape != shape:
        raise ValueError(f"linear: {name} must be {list(shape)}, got {list(operand.shape)}")
    if operand.dtype != other.dtype and not is_autocast:
        raise ValueError(f"linear: {name} must be {other.dtype}, got {operand.dtype}")


def _linear_codes(
    x: QuantizedActivations,
    weight: PackedWeight,
    bias: Tensor | None,
    activation: str | None,
    fast_accum: bool,
) -> Tensor:
    _refuse_rows("linear", weight)
    needs_grad = operators.may_need_grad(x._source, bias, x.scales, x.codes)
    operator = operators.linear_codes if needs_grad else operators.linear_codes_forward
    shared = (x.codes, weight._bytes, weight._layout, weight._n, bias, activation, fast_accum)
    return operator(*shared, *x._operands("linear", weight.scheme, weight._has_squared_relu))


def _functional_linear(input: Tensor, weight: PackedWeight, bias: Tensor | None = None) -> Tensor:
    return linear(input, weight, bias)


def _refuse_rows(operation: str, weight: PackedWeight) -> None:
    if weight._layout in blas.TYPES:  # The operators would fail sooner, at reading the layout.
        raise ValueError(
            f"{operation}: the weight's scheme must have quantised activations, got {UNQUANTIZED}"
        )


TORCH_FUNCTIONS[functional.linear] = _functional_linear
