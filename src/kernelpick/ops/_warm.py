"""Launching an operation's engine, so that a call like an earlier one skips its checks and views."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch._C._profiler import _RecordFunctionFast
from torch.autograd import forward_ad, profiler

from kernelpick.jit.launch_checks import refuse_tangents
from kernelpick.jit.tensors import torch_dtype
from kernelpick.ops._checks import is_meta
from kernelpick.runtime.engine import Engine
from kernelpick.runtime.registry import engine


class Bound(NamedTuple):
    """An operation's call, as its engine takes it."""

    tensors: list[Any]  # views of the call's, each starting at the same address, and examples of new outputs
    values: Mapping[str, Any]
    shape: tuple[int, ...] | None = None  # of new outputs, where it is not the engine's


def shown_as(operation: str) -> Callable[[Callable[..., Bound]], Callable[..., Bound]]:
    """Name a `bind`'s launches in torch's profiler, where they have their engine's name by default."""

    def label(bind: Callable[..., Bound]) -> Callable[..., Bound]:
        vars(bind)["operation"] = operation
        return bind

    return label


def launch(name: str, bind: Callable[..., Bound], tensors: list[Any], *options: Any) -> Any:
    """`tensors` are in the engine's order, with None for an output to allocate.

    `bind(*tensors, *options)` checks the call. It may read only what `describe_call` does of the tensors.
    """
    if forward_ad._current_level >= 0:  # a traced graph calls the operators, which would drop tangents
        refuse_tangents(name, *tensors)
    own = engine(name)
    plans = own._plans
    if profiler._is_profiler_enabled:
        with _RecordFunctionFast(f"kernelpick::{getattr(bind, 'operation', name)}", tensors):
            results = plans.run(tensors, bind, *options)
            return _launch_anew(own, bind, tensors, options) if results is None else results
    results = plans.run(tensors, bind, *options)
    return _launch_anew(own, bind, tensors, options) if results is None else results


def _launch_anew(
    own: Engine, bind: Callable[..., Bound], tensors: list[Any], options: tuple[Any, ...]
) -> Any:
    plans, key, plan = own._plans, None, None
    try:
        if plans.are_kept():  # the options go with their types, since True == 1
            plan = plans.get(key := (bind, plans.describe(tensors, {}), *options, *map(type, options)))
    except (AttributeError, RuntimeError, TypeError):  # a bad tensor or option, which these name
        own._check_memory(tensors)
        bound = bind(*tensors, *options)
        own._problem(bound.tensors, bound.values)
        raise
    if plan is not None:
        return plans.run_anew(plan, tensors, (bind, *options))
    try:
        views, values, _ = bound = bind(*tensors, *options)
        for given, view in zip(tensors, views):  # noqa: B905 (a keyword slows zip down)
            # The launch takes the caller's tensors, which a copy's plan would read by the wrong strides.
            assert view is given or given is None or given.data_ptr() == view.data_ptr() or not view.numel()
        described = plans.describe(views, values)
        return own._launch_new_shape(plans, key, tensors, (bind, *options), described, bound)
    except Exception:
        if all(each is None or is_meta(each) for each in tensors):
            return _meta_results(own, tensors, bind(*tensors, *options))
        own._check_memory(tensors)  # a tensor without memory is the likelier cause
        raise


def _meta_results(own: Engine, tensors: list[Any], bound: Bound) -> Any:
    """The outputs that a launch would give, after the same checks."""
    layouts, results = own._problem(bound.tensors, bound.values)[0].layouts, []
    for given, (name, spec) in zip(tensors, own._spec.signature.tensors.items(), strict=True):
        if spec.written and (layout := layouts.get(name)):
            new = torch.empty_strided(
                layout.dims, layout.strides, dtype=torch_dtype(layout.dtype), device="meta"
            )
            results.append(
                given if given is not None else new if bound.shape is None else new.view(bound.shape)
            )
    return results[0] if len(results) == 1 else tuple(results)
