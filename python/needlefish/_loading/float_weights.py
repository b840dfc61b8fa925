"""Adds to a plan the float weights that a scheme is to quantise."""

from collections import defaultdict

import torch

from needlefish._files.errors import first_of, located
from needlefish._formats.common.stored import StoredLayer
from needlefish._loading.plan import PLAIN_TYPES, Plan
from needlefish._loading.schemes import (
    SchemeChoice,
    outline_of,
)
from needlefish._models.float_experts import Form
from needlefish._models.float_layers import weight_shape


def add_float_weights(plan: Plan, choice: SchemeChoice) -> None:
    skeleton = plan.skeleton
    shared = {*skeleton.ties, *skeleton.ties.values()}
    settled = {*plan.weights, *plan.refused, *plan.new_keys}
    left = []
    for key in skeleton.tensors:
        module_path, path = key.rpartition(".")[0], plan.stored_path(key)
        layer = skeleton.linear_layer(key)
        if key in settled or module_path in skeleton.experts:
            continue
        is_linear = skeleton.matrix_owner(key) or skeleton.is_unknown_stack(key)
        if not (scheme := is_linear and choice.for_linear(module_path, path)):
            continue
        if layer is None or skeleton.why_float(key):
            left.append(key)
            continue
        header = None if key in shared else plan.sources.get(key)
        is_half = header.dtype == "F16" if header else plan.dtype == torch.float16
        experts = []
        if header:
            stored = StoredLayer(path, weight_shape(layer), {"weight": header}, module_path)
            stored.arrays["codes"] = stored.take("weight", PLAIN_TYPES)
            experts = [[stored]]
        with located(module_path):
            plan.add_weight(key, path, outline_of(scheme, weight_shape(layer), is_half), experts)
    if left:
        plan.notes.append(
            f"{first_of(left)} stays float: the model keeps it in float32, or uses it "
            "otherwise than as a linear layer"
        )
    _add_late_experts(plan)
    if not plan.weights and not plan.problems:
        plan.other_problems.append(
            "a scheme needs linear layers to quantise, got a model with none"
        )


def _add_late_experts(plan: Plan) -> None:
    """Adds the stacks that cannot be read one at a time, and are quantised once loaded."""
    left: dict[str, list[str]] = defaultdict(list)
    for path, schemes in plan.late_experts.items():
        form = plan.skeleton.experts[path]
        if not (isinstance(form, Form) and plan.may_quantize_experts(path)):
            reason = form if isinstance(form, str) else "the model keeps it in float32"
            left[reason] += [path] if schemes else []
            continue
        if len(set(schemes.values())) > 1:
            plan.other_problems.append(f"{path}: these experts take one scheme, got two")
        for key, scheme in schemes.items():
            _, n, k = form.shape(plan.skeleton.tensors[key])
            outline = outline_of(scheme, (n, k), plan.dtype == torch.float16)
            with located(key):
                plan.add_weight(key, key, outline, [])
    plan.notes += [f"{first_of(each)} stays float: {why}" for why, each in left.items() if each]
