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
    own = list(signature.parameters.values())
    positional = sum(each.kind != each.KEYWORD_ONLY for each in own)
    # A custom operator can have no keyword-only tensors, so only the function has any.
    flat = [each.replace(kind=each.POSITIONAL_OR_KEYWORD) for each in own]

    def like_plan(function: Any, parameters: list[inspect.Parameter]) -> Any:
        function = functools.wraps(plan)(function)
        function.__signature__ = inspect.Signature(parameters, return_annotation=result)
        return function

    def planned(*args: Any, **kwargs: Any) -> Plan[Result]:
        by_name: Callable[..., Plan[Result]] = plan
        return by_name(**dict(zip(signature.parameters, args, strict=False)), **kwargs)

    def run(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        # Autocast would change the types of the native operators inside, and so of the result.
        with torch.autocast("cpu", enabled=False):
            return planned(*args, **kwargs).run()

    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Any:
        if len(args) > positional:
            raise TypeError(
                f"{plan.__name__}: takes at most {positional} positional arguments, got {len(args)}"
            )
        return overload(*args, **kwargs)

    definition = torch.library.custom_op(
        f"needlefish::{plan.__name__}", like_plan(run, flat), mutates_args=()
    )
    definition.register_fake(lambda *args, **kwargs: planned(*args, **kwargs).empty)
    overload = getattr(torch.ops.needlefish, plan.__name__).default
    wrapper: Callable[Arguments, Result] = like_plan(call, own)
    return wrapper
