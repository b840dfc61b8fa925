"""Makes `torch.ops.needlefish.<name>` from one function, which checks a call and plans it."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, ParamSpec, TypeVar, get_args

import torch

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Plan(Generic[Result]):
    """A call whose types, shapes and devices are right. Only `run` may read a tensor's values."""

    empty: Result  # What a fake implementation returns.
    run: Callable[[], Result]


def operator(plan: Callable[Arguments, Plan[Result]]) -> Callable[Arguments, Result]:
    signature = inspect.signature(plan)
    (result,) = get_args(signature.return_annotation)

    def like_plan(function: Any) -> Any:
        function = functools.wraps(plan)(function)
        function.__signature__ = signature.replace(return_annotation=result)
        return function

    def run(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        # Autocast would change the types of the native operators inside, and so of the result.
        with torch.autocast("cpu", enabled=False):
            return plan(*args, **kwargs).run()

    definition = torch.library.custom_op(
        f"needlefish::{plan.__name__}", like_plan(run), mutates_args=()
    )
    definition.register_fake(lambda *args, **kwargs: plan(*args, **kwargs).empty)
    overload = getattr(torch.ops.needlefish, plan.__name__).default
    call: Callable[Arguments, Result] = like_plan(lambda *args, **kwargs: overload(*args, **kwargs))
    return call
