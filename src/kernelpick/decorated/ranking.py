"""`kernelpick.rank`: the order in which a launch would try a kernel's configs."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, lru_cache
from typing import Any

from kernelpick import _without_collections
from kernelpick.decorated.resolver import KernelResolver
from kernelpick.decorated.runner import MOST_SPACES, Runner
from kernelpick.decorated.space import Space
from kernelpick.heuristics.pick.rules import PickOptions
from kernelpick.jit.device import target_of
from kernelpick.jit.triton_backend.live import Autotuner, LiveKernel, with_heuristics
from kernelpick.jit.triton_backend.user_kernels import layers
from kernelpick.variants.errors import InputError, warn
from kernelpick.variants.template import Variant

_RUNNER = "_kernelpick_ranker"


@_without_collections()
def rank(
    kernel: Any,
    grid: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    target: str | None = None,
) -> list[Variant]:
    """The variants of a decorated or `triton.autotune` kernel for one launch, best first.

    Nothing is compiled or run. With `target` it needs no GPU, and the tensors may be on the `meta` device.
    """
    if not (isinstance(args, tuple | list) and isinstance(kwargs, Mapping | None)):
        raise InputError(
            "rank takes the launch's positional arguments as a tuple, and then its keywords as a dict"
        )
    if not (callable(grid) or isinstance(grid, Sequence | None)):
        raise InputError(f"a grid is a tuple, or a function that gives one, not {grid!r}")
    runner = _runner_of(kernel)
    runner.follow_edits()
    name = runner.space.spec.name
    try:
        call = runner.call(args, with_heuristics(kernel, args, kwargs or {}), grid)
    except Exception as error:
        raise InputError(f"a heuristic of {name} fails on these arguments: {error!r}") from error
    given, live = {*call.named, *runner.space.spec.fields}, runner.live
    needed = live.unfilled if isinstance(live, LiveKernel) else live.required
    if missing := [each for each in needed if each not in given]:
        raise InputError(f"{name} needs a value for {', '.join(missing)}")
    resolver, problem, options = runner.case(call, target_of(target), PickOptions())
    assert isinstance(resolver, KernelResolver)
    order, was_counted = resolver.order(problem, options)
    try:
        if grid is None or not was_counted:  # with no grid, counting passes over a heuristic that fails
            call.grid_for(live.values(args, {**call.kwargs, **resolver.space.choice(order[0]).kwargs}))
    except Exception as error:
        warn(f"the order of {name} may be arbitrary, since its grid or a heuristic fails: {error!r}")
    defaults = {"num_warps": 4, "num_stages": 2 if resolver.target.vendor == "amd" else 3}  # Triton's
    unset = tuple(
        (each, call.kwargs.get(each, defaults[each])) for each in defaults if each not in order[0].metadata
    )
    return (
        [*map(_completer(resolver.space, unset), order)] if unset and isinstance(live, LiveKernel) else order
    )


@lru_cache(MOST_SPACES)
def _completer(space: Space, options: tuple[tuple[str, int], ...]) -> Callable[[Variant], Variant]:
    """Shows the options that a template leaves to the launch. The variants stay the same ones."""

    @cache
    def complete(variant: Variant) -> Variant:
        shown = Variant(variant.template, {**variant.metadata, **dict(options)})
        vars(shown).update(id=variant.id, row=variant.row)
        return shown

    return complete


def _runner_of(kernel: Any) -> Runner:
    autotuner = next((each for each in layers(kernel) if isinstance(each, Autotuner)), None)
    if autotuner is None:
        raise InputError(
            f"rank takes a kernel under kernelpick's decorators or triton.autotune, not {kernel!r}"
        )
    if isinstance(own := vars(autotuner).get("_runner"), Runner):  # it is under one of our decorators
        return own
    try:
        runner: Runner = vars(autotuner).get(_RUNNER) or vars(autotuner).setdefault(
            _RUNNER, Runner(autotuner)
        )
    except TypeError as error:
        raise InputError(f"{autotuner.base_fn.__name__} cannot be ranked: {error}") from None
    return runner
