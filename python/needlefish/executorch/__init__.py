"""A delegate for ExecuTorch, which runs a program's linear layers from a .pte file.

    edge = to_edge_transform_and_lower(program, partitioner=[NeedlefishPartitioner()])
    Path("model.pte").write_bytes(edge.to_executorch().buffer)

A C++ application links `needlefish::executorch` to run that file, and Python calls `load()`.
"""

from importlib.util import find_spec

if find_spec("executorch") is None:
    raise ModuleNotFoundError(
        "needlefish.executorch needs ExecuTorch 1.6 or later; see docs/executorch.md",
        name="executorch",
    )

from needlefish.executorch._backend import NeedlefishBackend
from needlefish.executorch._partitioner import NeedlefishPartitioner
from needlefish.executorch._runtime import load

__all__ = ["NeedlefishBackend", "NeedlefishPartitioner", "load"]
