"""From a module to the bytes of a .pte file, and back to something that can be called."""

import torch
from executorch.exir import to_edge_transform_and_lower
from executorch.runtime import Runtime

from needlefish.executorch import NeedlefishPartitioner

MOST_ROWS = 70
ROWS = {0: torch.export.Dim("rows", max=MOST_ROWS)}


def export(model, *inputs):
    """The first dimension of the first input is dynamic."""
    dynamic = (ROWS, *[None] * (len(inputs) - 1))
    return torch.export.export(model.eval(), inputs, dynamic_shapes=dynamic)


def delegate(program, *others, **options):
    partitioners = [NeedlefishPartitioner(**options), *others]
    return to_edge_transform_and_lower(program, partitioner=partitioners).to_executorch()


def contents(file):
    """The back end of each delegate, and the operators that are left outside them."""
    plan = file.executorch_program.execution_plan[0]
    return [each.id for each in plan.delegates], {each.name for each in plan.operators}


class Runner:
    def __init__(self, data):
        self._program = Runtime.get().load_program(data)
        self._method = self._program.load_method("forward")

    def __call__(self, *inputs):
        outputs = self._method.execute(inputs)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)
