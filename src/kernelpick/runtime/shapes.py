"""A call at a new shape: its problem, the scorer's inputs and its plan, from traces of calls of its kind.

Calls are of one kind if they differ only in sizes: dimensions, strides and integer symbols. No choice is
remembered. Where one search of a scorer picks, a shortcut leads from the sizes through it to the plan.
Otherwise the resolver is asked, and each variant that it gives has traces of its own.
"""

import logging
from collections.abc import Callable, Hashable, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from kernelpick import settings
from kernelpick.forks import Lock
from kernelpick.heuristics.pick.selector import PickOptions
from kernelpick.jit.backend import Program
from kernelpick.jit.device import Device
from kernelpick.jit.tensors import Described
from kernelpick.runtime.calls import log
from kernelpick.runtime.compiling import load_program
from kernelpick.runtime.resolver import Resolver
from kernelpick.variants.problem import Problem
from kernelpick.variants.template import Variant
from kernelpick.variants.tracing import Exits, Trace, can_trace, follow, untraced

if TYPE_CHECKING:
    from kernelpick.jit.plan import Plan

T = TypeVar("T")
Shape: TypeAlias = tuple[int, ...] | None  # of new outputs, where it is not the engine's

MOST_KINDS = 1024  # that are remembered
MOST_TRACES = 2048  # of one engine; beyond them, a shape that goes a new way is planned slowly


@dataclass
class _Kind:
    untraceable: set[Hashable] = field(default_factory=set)
    count: int = 0  # of its traces
    shortcuts: Exits = field(default_factory=dict)


class Traces:
    """All of one engine's."""

    def __init__(self) -> None:
        self.paths: Exits = {}  # by kind
        self.kinds: dict[Hashable, _Kind] = {}
        self.count, self.guard = 0, Lock()
        self.library: Any = None  # runs them in C, once a plan has it

    def meet(self, key: Hashable) -> _Kind:
        if key not in self.kinds and len(self.kinds) >= MOST_KINDS:
            self.paths.pop(oldest := next(iter(self.kinds)), None)
            self.count -= self.kinds.pop(oldest).count
        return self.kinds.setdefault(key, _Kind())

    def shortcut(self, described: Described, shape: Shape, for_library: bool) -> Any:
        """The call's plan, or only what C code needs of it. None if the resolver has to be asked."""
        key, sizes = described
        try:
            kind = self.kinds.get(key)
        except TypeError:  # a value that the problem will refuse
            return None
        if kind is None or _is_watched():
            return None
        found = follow(kind.shortcuts, (for_library, shape and len(shape)), sizes + (shape or ()))
        return found and found[0]


def _is_watched() -> bool:
    """Whether a call is recorded, measured or logged."""
    return bool(settings.record_dir()) or settings.mode() == "measure" or log.isEnabledFor(logging.DEBUG)


class NewShape:
    """One call. `values` are its symbols, but for those that its tensors imply."""

    case: tuple[Problem, Resolver, Device]  # which the caller must set, unless it is `traced`
    _loaded = False  # whether it had to load a binary

    def __init__(self, traces: Traces, described: Described, values: Mapping[str, Any]) -> None:
        self._traces, (self._kind, self._sizes), self._values = traces, described, values
        self.untraced: dict[Hashable, Callable[[Problem], Any]] = {}  # what it worked out the slow way
        self.traced = follow(traces.paths, self._kind, self._sizes)
        self._exits: Exits = {}
        if self.traced:
            self.case, self._exits = self.traced

    def derive(self, function: Callable[[Problem], T]) -> T:
        """Stands in for the problem's own."""
        if found := follow(self._exits, function, self._sizes):
            result: T = found[0]
            return result
        own = self.case[0]

        def again(problem: Problem) -> T:
            plain = function(own)  # anew, since another thread may have replaced a scorer's program
            return _same(function(problem), plain)

        self.untraced[function] = again
        return function(own)

    def plan(self, variant: Variant) -> "Plan | None":
        """The variant's plan, if a trace gives it."""
        found = follow(self._exits, variant.id, self._sizes, self.case[0])
        return found[0] if found else None

    def load(self, program: Program) -> "Plan":
        """The plan that no trace gave."""
        from kernelpick.jit.plan import Plan, is_loaded

        def plan(problem: Problem) -> Plan:
            traced = resolver.lower(program.variant, problem)
            _same((traced.steps, traced.workspace_bytes), (program.steps, program.workspace_bytes))
            return Plan(resolver.spec, traced, {}, device)

        _, resolver, device = self.case
        self._loaded = not is_loaded(program, device)
        made = load_program(resolver.spec, program, device)
        self.untraced[program.variant.id] = plan
        return made

    def learn(self, plan: "Plan", options: PickOptions, shape: Shape) -> None:
        """Trace what was worked out the slow way, which takes some milliseconds.

        Unless it loaded a binary, and so was slow anyway, a kind's first call is let off: it may be the last.
        """
        traces, (problem, resolver, _), variant = self._traces, self.case, plan.variant
        with traces.guard:
            traces.library = traces.library or plan._library
            wanted, kind = self._loaded or self._kind in traces.kinds, traces.meet(self._kind)
            if not wanted or traces.count >= MOST_TRACES:
                return
            left = [key for key in self.untraced if key not in kind.untraceable]
            work = {key: (partial(self._trace, key), self._sizes) for key in left}
            if variant.id in work and not _is_watched() and resolver.traced_pick(problem, options) == variant:
                shortcut = partial(self._trace_shortcut, kind, variant, options, shape)
                work = {variant.id: (shortcut, self._sizes + (shape or ()))}
            for key, (run, sizes) in work.items():
                if traces.count >= MOST_TRACES or not can_trace(sizes):
                    return
                traces.count += 1
                kind.count += 1
                try:
                    with closing(Trace(sizes, (Problem, type(plan)), traces.library)) as trace:
                        run(trace)
                except Exception as error:
                    kind.untraceable.add(key)
                    log.info("%s: new shapes of %s stay slow: %r", resolver.spec.name, key, error)

    def _trace(self, key: Hashable, trace: Trace) -> None:
        problem = self._traced_problem(trace)
        exits = trace.add(self._traces.paths, self._kind, (problem, *self.case[1:]))
        trace.add(exits, key, self.untraced[key](problem), problem)

    def _trace_shortcut(
        self, kind: _Kind, variant: Variant, options: PickOptions, shape: Shape, trace: Trace
    ) -> None:
        problem, rank = self._traced_problem(trace), shape and len(shape)
        _same(self.case[1].traced_pick(problem, options), variant)
        plan = self.untraced[variant.id](problem)
        plan.problem = Problem(problem.signature, problem.symbols, problem.given)  # less what it has cached
        if shape is not None:
            plan._reshape_outputs(trace.sizes[len(self._sizes) :])
        trace.add_root(kind.shortcuts, (False, rank), plan)
        if plan._library:
            trace.add_root(kind.shortcuts, (True, rank), plan._for_library())

    def _traced_problem(self, trace: Trace) -> Problem:
        plain, left = self.case[0], iter(trace.sizes)
        layouts = {
            name: each._replace(dims=(*islice(left, each.rank),), strides=(*islice(left, each.rank),))
            for name, each in plain.given.items()
        }
        values = {name: next(left) if type(each) is int else each for name, each in self._values.items()}
        problem = plain.signature.problem(values, layouts)
        _same((problem.symbols, problem.given), (plain.symbols, plain.given))
        return problem


def _same(traced: T, plain: object) -> T:
    """Code that tells a traced number from an int must not leave a path behind."""
    if repr(untraced(traced)) != repr(plain):
        raise RuntimeError("its trace gave another result")
    return traced
