"""Rewrites the linear layers of an exported program as needlefish's operators."""

from torch.export import ExportedProgram

from needlefish._checks import require_type
from needlefish._lowering._rewrite import rewrite


def lower(program: ExportedProgram) -> ExportedProgram:
    """Returns a program for the CPU, in which each linear layer is one operator on a packed weight.

    A layer takes in the quantisers of `torch.ops.quantized_decomposed` round it, and a ReLU after
    it. One that does not match is left alone; `not_lowered` says why. `program` is not changed.
    """
    require_type("lower", "program", program, ExportedProgram)
    return rewrite(program)[0]


def not_lowered(program: ExportedProgram) -> dict[str, str]:
    """Returns the reason for each matrix product that `lower` leaves, by the name of its node.

    `program` may be the one given to `lower` or, more cheaply, the one that it returned.
    """
    require_type("not_lowered", "program", program, ExportedProgram)
    return rewrite(program)[1]
