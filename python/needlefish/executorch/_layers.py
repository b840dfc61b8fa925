"""The operators that the delegate runs, and what it needs of them."""

from torch.fx import Node

from needlefish._lowering._nodes import arguments, example, operator_name

EDGE_LINEAR = "needlefish.edge_linear"
LAYERS = (
    "needlefish.linear",
    "needlefish._linear_forward",
    "needlefish._linear_fused",
    EDGE_LINEAR,
)
_OPERANDS = ("x", "packed", "bias", "scales", "zero_points", "norm_weight", "residual")


def operands(layer: Node) -> list[Node | None]:
    given = arguments(layer)
    return [given.get(name) for name in _OPERANDS]


def require_runnable(node: Node) -> None:
    """ExecuTorch has no kernels for our operators, so one that is left would fail obscurely."""
    name = operator_name(node)
    if name not in LAYERS or (name != EDGE_LINEAR and arguments(node).get("scales")):
        raise ValueError(
            f"delegate: it runs only linear layers on a float x, got {name} at {node.name}; "
            "export that part of the model as floats"
        )
    if (device := example(node).device).type != "cpu":
        raise ValueError(f"delegate: {node.name} must be on the CPU, got {device}")
