"""Launching an operation's engine, so that a call like an earlier one skips its checks and views."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch.autograd import forward_ad

from kernelpick.jit.launch_checks import check_memory, refuse_tangents
from kernelpick.jit.plan import Plan
from kernelpick.jit.tensors import describe
from kernelpick.runtime.engine import Engine
from kernelpick.runtime.registry import engine


class Bound(NamedTuple):
    """An operation's call, as its engine takes it."""

    tensors: list[Any]  # views of the call's, each starting at the same address, and examples of new outputs
    values: Mapping[str, Any]
    shape: tuple[int, ...] | None = None  # of new outputs, where it is not the engine's


def launch(name: str, bind: Callable[..., Bound], tensors: list[Any], *options: Any) -> Any:
    """`tensors` are in the engine's order, with None for an output to allocate.

    `bind(*tensors, *options)` checks the call. It may depend only on what `describe` says of the tensors.
    """
    if forward_ad._current_level >= 0:  # a traced graph calls the operators, which would drop tangents
        refuse_tangents(name, *tensors)
    own = engine(name)
    plans = own._plans
    if (results := plans.run(tensors, bind, *options)) is not None:
        return results
    try:
        described = [None if tensor is None else describe(tensor) for tensor in tensors]
        key = (bind, *described, *options, *map(type, options))  # with their types, since True == 1
        plan = plans.get(key)
    except (AttributeError, RuntimeError, TypeError):  # a bad tensor or option, which these name
        check_memory(own._spec.signature.tensors, tensors)
        bound = bind(*tensors, *options)
        own._problem(bound.tensors, bound.values)
        raise
    if plan is None:
        try:
            plan = _plan(own, tensors, described, bind(*tensors, *options))
        except Exception:
            check_memory(
                own._spec.signature.tensors, tensors
            )  # a tensor without memory is the likelier cause
            raise
        own._remember(plans, key, plan)
    return plans.run_anew(plan, tensors, bind, *options)


def _plan(own: Engine, tensors: list[Any], described: list[Any], bound: Bound) -> Plan:
    for place, view in enumerate(bound.tensors):
        if view is not (given := tensors[place]):
            # The launch takes the caller's tensors, so a copy's plan would read them by the wrong strides.
            assert given is None or given.data_ptr() == view.data_ptr()
            described[place] = describe(view)
    plan = own._plan_for_call(bound.tensors, described, bound.values)
    if bound.shape is not None:
        plan._reshape_outputs(bound.shape)
    return plan
