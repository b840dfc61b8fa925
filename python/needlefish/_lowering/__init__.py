"""Rewrites the linear layers of an exported program as needlefish's operators."""

from torch.export import ExportedProgram

from needlefish._core.checks import require_type
from needlefish._lowering._rewrite import rewrite


def lower(program: ExportedProgram) -> ExportedProgram:
    """Returns a program for the CPU, in which each linear layer is one operator on a packed weight.

    A layer takes in the quantisers of `torch.ops.quantized_decomposed` or torchao round it, and a
    ReLU after it. One that does not match is left alone; `not_lowered` says why. `program` is not
    changed, and may be in ExecuTorch's Edge dialect.

    A layer is an `aten.linear`, `addmm`, `mm` or `matmul` with a constant weight, before or after
    `run_decompositions()`. Dynamic shapes stay dynamic, and unused constants are dropped.

    - A float weight becomes "w16a16", in 16 bits if that loses nothing. An int8 or uint8 weight
      behind a cast, `dequantize_affine`, `dequantize_per_tensor`, `_per_channel` or
      `_per_channel_group` becomes "w4" if its values fit 4 bits and otherwise "w8", with "-zp" if
      it needs zero points.
    - x is dynamic int8 behind torchao's asymmetric `choose_qparams_affine`, `quantize_affine` and
      `dequantize_affine` of each token, as in 8da4w. Its codes follow the rule of "-azp", which is
      torchao's for float32 with the default `eps`. A 16-bit x is also quantised in float32.
      `run_decompositions()` takes torchao's operators apart, so lower such a program first.
    - x is also dynamic behind `choose_qparams_per_token_asymmetric`, `quantize_per_token` and
      `dequantize_per_token`. It is static int8 behind `quantize_per_tensor` and
      `dequantize_per_tensor`, and a `choose_qparams` before those stays in the graph. The layer
      reads any other int8 codes that reach it through `dequantize_per_tensor` or `_per_token`.
    - After such an x, a `quantize_per_tensor` of y to int8 with constant parameters joins the
      layer, and the next layer reads those codes. If a `dequantize_per_tensor` ends the chain, y is
      floats that are rounded to that grid.

    A layer with PT2E's int8 x becomes `torch.ops.needlefish.edge_linear`, which has no backward
    pass. It makes the same codes of x as PyTorch, but sums their products exactly, so an int8
    output may differ by one step. A NaN in x gives a row of NaN, or raises `ValueError` if the
    output is int8.

    A layer stays if its weight is computed, is not finite or is changed by the program. It also
    stays on a GPU, in float64, in a branch or a loop, and as an `addmm` with `alpha`, `beta` or a
    bias of several rows. uint8 activations, weight scales along K and fractional zero points are
    not matched: quantise to int8, per output channel.
    """
    require_type("lower", "program", program, ExportedProgram)
    return rewrite(program)[0]


def not_lowered(program: ExportedProgram) -> dict[str, str]:
    """Returns the reason for each matrix product that `lower` leaves, by the name of its node.

    `program` may be the one given to `lower` or, more cheaply, the one that it returned.
    """
    require_type("not_lowered", "program", program, ExportedProgram)
    return rewrite(program)[1]
