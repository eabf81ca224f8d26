"""Engines as callers see them: pick a variant, compile it, and launch it."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import cache, partial
from importlib import import_module
from typing import TYPE_CHECKING, Any, Self

from kernelpick import settings
from kernelpick.forks import Lock
from kernelpick.heuristics.pick.rules import for_interpreter
from kernelpick.heuristics.pick.selector import Explanation, PickOptions, Reorder
from kernelpick.jit.device import Device, current_device, device_of, target_of
from kernelpick.jit.tensors import Described, arrange, describe_call, layouts_of
from kernelpick.runtime.calls import record_call, show_if_asked
from kernelpick.runtime.compiling import load_program
from kernelpick.runtime.pins import environment_options
from kernelpick.runtime.resolver import Case, Resolver
from kernelpick.runtime.shapes import NewShape, Shape, Traces
from kernelpick.variants.engine import EngineSpec
from kernelpick.variants.errors import InputError
from kernelpick.variants.problem import Problem
from kernelpick.variants.target import Target, find_target
from kernelpick.variants.template import Variant

if TYPE_CHECKING:
    from kernelpick.jit.plan import Plan

MOST_PLANS = 4096  # kept for calls that come without one
FIRST_PLANS = 32  # kept whole even if C code launches them, to show what was picked
_NO_PLAN = "a plan needs a GPU, and there is none; `kernelpick compile` works without one"


class _Plans(OrderedDict[Hashable, "Plan"]):
    """An engine's plans by call. What C code needs to launch them is in `warm`, under that code's keys."""

    def __init__(self) -> None:
        super().__init__()
        self.warm: dict[Hashable, Any] = {}
        self.describe: Callable[[Sequence[Any], Mapping[str, Any]], Described] = describe_call
        # Takes a list of tensors and the rest of the key. Gives the results, or None if it launched nothing.
        self.run: Callable[..., Any] = lambda *_: None
        self._add = self.run
        self._declined = False  # whether Python has had to launch

    def are_kept(self) -> bool:
        """While C code takes every call, keeping plans would only cost new shapes time and memory."""
        return self._declined or len(self) < FIRST_PLANS

    def run_anew(self, plan: Plan, tensors: list[Any], others: Iterable[Any]) -> Any:
        """Launch a call that `run` declined, and have it take the next one like it."""
        if library := plan._library:
            if not self.warm:
                self.run = partial(library.run_plan, self.warm)
                self.describe = partial(library.describe_call, describe_call)
                self._add = partial(library.add_plan, self.warm)
            if (results := self.add(plan._for_library(), tensors, others)) is not None:
                return results
        self._declined = True
        return plan._run(tensors, None)

    def add(self, launch: tuple[Any, ...], tensors: list[Any], others: Iterable[Any]) -> Any:
        """`run`, after making `launch`, which is a plan's `_for_library`, that of such calls."""
        if len(self.warm) >= MOST_PLANS:
            # A few at a time: as objects are freed as fast as made, Python never collects garbage.
            for key in [*self.warm][:32]:
                self.warm.pop(key, None)
        return self._add(launch, tensors, *others)

    def clear(self) -> None:
        super().clear()
        self.warm.clear()


class Engine:
    """One operation. Get one from `kernelpick.engine`.

    Calling it takes tensors, by position or by name. `pick` and `plan` take those or the problem's symbols
    (`m=8, n=4096, k=4096, dtype="bf16"`), which stand for contiguous, aligned tensors. They also take:

    - `variant`: a Variant or its id. Exactly that one is used, or it is an error.
    - `knobs`: field values that the pick must have.
    - `ranker`: `ranker(problem, variants)` returns the admitted variants in the order to try them.
    - `max_workspace`: the most bytes of workspace that the pick may need.
    - `batch_invariant`: whether to hold the fields that would make a row's result depend on its batch.
    """

    def __init__(self, spec: EngineSpec) -> None:
        self.name = spec.name
        self._spec = spec
        self._only_fields = spec.fields.keys() - spec.signature.symbols.keys() - spec.signature.tensors.keys()
        self._scalars = spec.signature.symbols.keys() - spec.signature.tensors.keys()
        self._needs_no_tensor = all(
            each.optional or not each.read for each in spec.signature.tensors.values()
        )
        self._resolvers: dict[Target, Resolver] = {}
        self._guard = Lock()
        self.configure()
        show_if_asked()

    def configure(
        self,
        *,
        variant: Variant | str | None = None,
        knobs: Mapping[str, object] | None = None,
        max_workspace: int | None = None,
        batch_invariant: bool | None = None,
    ) -> None:
        """Set these for every later call that does not give its own, those of `kernelpick.ops` included.

        What is left out is read from the environment, so `configure()` undoes an earlier call.
        """
        environment = environment_options(self._spec)
        options = PickOptions(variant, knobs, None, (), max_workspace, batch_invariant).over(environment)
        self._defaults = options._replace(knobs=options.knob_values(self._spec))
        self._configured = {
            "variant": variant.id if isinstance(variant, Variant) else variant,
            "knobs": knobs and dict(knobs),
            "max_workspace": max_workspace,
            "batch_invariant": batch_invariant,
        }
        self._forget_plans()

    def variants(self, target: str | None = None) -> Sequence[Variant]:
        """Every variant, or those for one target."""
        if target is None:
            return self._spec.expand({})
        return self._resolver(find_target(target)).selector().native()

    def pick(
        self,
        *tensors: Any,
        target: str | None = None,
        variant: Variant | str | None = None,
        knobs: Mapping[str, object] | None = None,
        ranker: Reorder | None = None,
        max_workspace: int | None = None,
        batch_invariant: bool | None = None,
        **named: Any,
    ) -> Variant:
        """The variant expected to be fastest. Nothing is compiled or run, and no GPU is needed."""
        problem, device = self._problem(tensors, named)
        options = self._defaults
        if (variant, knobs, ranker, max_workspace, batch_invariant) != (None,) * 5:
            options = PickOptions(variant, knobs, ranker, (), max_workspace, batch_invariant).over(options)
        return self._resolver(target_of(target, device)).pick(problem, options)

    def explain(
        self,
        *tensors: Any,
        target: str | None = None,
        variant: Variant | str | None = None,
        knobs: Mapping[str, object] | None = None,
        max_workspace: int | None = None,
        batch_invariant: bool | None = None,
        **named: Any,
    ) -> Explanation:
        """Why `pick` gives what it gives."""
        problem, device = self._problem(tensors, named)
        options = PickOptions(variant, knobs, None, (), max_workspace, batch_invariant)
        return self._case(problem, target_of(target, device), options).explain()

    def plan(
        self,
        *tensors: Any,
        variant: Variant | str | None = None,
        knobs: Mapping[str, object] | None = None,
        ranker: Reorder | None = None,
        max_workspace: int | None = None,
        batch_invariant: bool | None = None,
        **named: Any,
    ) -> Plan:
        """Pick, compile and load once, for the tensors' GPU or else the current one."""
        problem, handle = self._problem(tensors, named)
        options = PickOptions(variant, knobs, ranker, (), max_workspace, batch_invariant)
        return self._plan(problem, _device(handle), options)

    def load_plan(self, stored: Mapping[str, Any]) -> Plan:
        """The plan whose `to_json` gave this, on the current GPU. It has the same variant, or this raises."""
        from kernelpick.jit.stored_plan import restore

        device = _device(None)
        problem, variant = restore(self._spec, stored, device.target)
        return self._plan(problem, device, PickOptions(variant))

    def __call__(self, *tensors: Any, **named: Any) -> Any:
        """Launch the best variant on these tensors, and return what it wrote. Other symbols go by name."""
        import torch

        if torch.compiler.is_dynamo_compiling():  # break the graph, and run as without it
            disable: Any = torch.compiler.disable
            return disable(self.__call__)(*tensors, **named)
        signature, scalars = self._spec.signature, self._scalars
        values = {name: named.pop(name) for name in [*named] if name in scalars} if named else {}
        arranged, plans = arrange(signature, tensors, named), self._plans
        self._check_call(arranged)
        others = *values, *values.values()
        if (results := plans.run(arranged, *others)) is not None:
            return results
        try:
            key = plans.describe(arranged, values)  # the values as given, since checking them takes time
        except (AttributeError, RuntimeError, NotImplementedError):
            self._check_memory(arranged)  # this words the error
            raise
        if self._needs_no_tensor:  # a call without any runs on the current GPU
            key = (current_device(), key[0]), key[1]
        try:
            plan = plans.get(key)
        except TypeError:  # a list, or else a value that `normalise` refuses
            values = {name: signature.symbols[name].normalise(each) for name, each in values.items()}
            return self(*arranged, **values)
        if plan is not None:
            return plans.run_anew(plan, arranged, others)
        kept_as = key if plans.are_kept() else None
        return self._launch_new_shape(plans, kept_as, arranged, others, key, (arranged, values, None))

    def __repr__(self) -> str:
        return f"<Engine {self.name}>"

    def __deepcopy__(self, memo: object) -> Self:
        """Copies of a module share its engine, as they share its functions."""
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds the engine's name or folder, and what `configure` was given."""
        from kernelpick.runtime.registry import address_of, reopen

        return reopen, (address_of(self), self._configured)

    def _check_call(self, tensors: Sequence[Any]) -> None:
        _checks().check_call(self.name, self._spec.signature.tensors, tensors)

    def _check_memory(self, tensors: Sequence[Any]) -> None:
        _checks().check_memory(self._spec.signature.tensors, tensors)

    def _launch_new_shape(
        self,
        plans: _Plans,
        key: Hashable,
        tensors: list[Any],
        others: Sequence[Any],
        described: Described,
        bound: tuple[Sequence[Any], Mapping[str, Any], Shape],
    ) -> Any:
        """Launch a call that `plans` lacks. Its plan is kept under `key`, if there is one.

        `tensors` and `others` are what `plans.run` was given. `bound` has the tensors and values as the
        engine takes them, which are what is `described`, and the shape of new outputs.
        """
        views, values, shape = bound
        found = self._traces.shortcut(described, shape, not key)
        if found and not key and (results := plans.add(found, tensors, others)) is not None:
            return results
        plan = found if found and key else self._plan_for_call(views, described, values, shape)
        if key:
            with self._guard:
                if len(plans) >= MOST_PLANS:
                    plans.popitem(last=False)
                plans[key] = plan
        return plans.run_anew(plan, tensors, others)

    def _forget_plans(self) -> None:
        # A new dict, so that a plan which another thread is still making goes into the old one.
        # It comes last, so that a thread which has the new one follows none of the old traces.
        self._traces = Traces()
        self._plans = _Plans()

    def _plan_for_call(
        self, tensors: Sequence[Any], described: Described, values: Mapping[str, Any], outputs: Shape
    ) -> Plan:
        """A launch checks the tensors' storages."""
        shape, options = NewShape(self._traces, described, values), self._defaults
        if not shape.traced:
            self._check_memory(tensors)
            problem, handle = self._problem(tensors, values)
            device = _device(handle)
            shape.case = problem, self._resolver(device.target), device
        problem, resolver, _ = shape.case
        record_call(self._spec, problem, options)  # first, since a miss in a bundle asks for this record
        problem.__dict__["derive"] = shape.derive
        try:
            variant = resolver.plain_pick(problem, options) if shape.traced else None
            plan = (variant and shape.plan(variant)) or self._resolve(shape, options, tensors)
        finally:
            del problem.__dict__["derive"]
        if shape.untraced:
            shape.learn(plan, options, outputs)
        if outputs is not None:
            plan._reshape_outputs(outputs)
        return plan

    def _resolve(self, shape: NewShape, options: PickOptions, tensors: Sequence[Any]) -> Plan:
        problem, resolver, device = shape.case
        options = for_interpreter(self._spec, options) if device.interpreted else options

        def load(variant: Variant, _: object) -> Plan:
            if (plan := shape.plan(variant)) is None:
                self._check_memory(tensors)
                program = resolver.lower(variant, problem)
                plan = shape.load(program)
            return plan

        measure = None
        if settings.mode() == "measure":
            from kernelpick.runtime.measuring import PlanTrials

            self._check_memory(tensors)
            measure = PlanTrials(resolver, problem, tensors, device)
        return resolver.first_that_works(problem, resolver.resolve(problem, options, measure), load)

    def _plan(self, problem: Problem, device: Device, options: PickOptions) -> Plan:
        resolver, _, options = self._case(problem, device.target, options)
        record_call(self._spec, problem, options)
        options = for_interpreter(self._spec, options) if device.interpreted else options

        def load(variant: Variant, _: object) -> Plan:
            return load_program(self._spec, resolver.lower(variant, problem), device)

        return resolver.first_that_works(problem, resolver.resolve(problem, options), load)

    def _case(self, problem: Problem, target: Target, options: PickOptions) -> Case:
        return Case(self._resolver(target), problem, options.over(self._defaults))

    def _resolver(self, target: Target) -> Resolver:
        resolver = self._resolvers.get(target)
        if resolver is None:
            with self._guard:
                if target not in self._resolvers:
                    self._resolvers[target] = Resolver(self._spec, target, forget=self._forget_plans)
                resolver = self._resolvers[target]
        return resolver

    def _problem(self, tensors: Sequence[Any], named: Mapping[str, Any]) -> tuple[Problem, Any]:
        """The problem, and its tensors' torch device if it has any."""
        signature = self._spec.signature
        if not named.keys().isdisjoint(self._only_fields):
            name = min(named.keys() & self._only_fields)
            raise InputError(f"{name} is a field, not a part of the problem; pass knobs={{{name!r}: ...}}")
        if not tensors and named.keys().isdisjoint(signature.tensors):
            return signature.problem(named), None
        # An optional tensor shares its name with the boolean that says whether it is there.
        given = {
            name: each for name, each in named.items() if name in signature.tensors and type(each) is not bool
        }
        values = {name: each for name, each in named.items() if name not in given}
        layouts, device = layouts_of(signature, arrange(signature, tensors, given))
        return signature.problem(values, layouts), device


@cache
def _checks() -> Any:
    """They import torch, which a pick does not need. An import statement would slow every call."""
    return import_module("kernelpick.jit.launch_checks")


def _device(handle: Any) -> Device:
    device = device_of(handle) if handle else current_device()
    if device is None:
        raise InputError(_NO_PLAN)
    return device
