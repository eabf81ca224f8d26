"""Launching an autotuner's kernel: a look-up when the call is like an earlier one, or else a decision."""

import copy
import itertools
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import torch

from kernelpick import settings
from kernelpick.decorated.call import Call, CallProblem
from kernelpick.decorated.live import Compiled, live_of
from kernelpick.decorated.resolver import KernelResolver
from kernelpick.decorated.space import Choice, Space
from kernelpick.forks import Lock
from kernelpick.heuristics.pick.selector import PickOptions
from kernelpick.jit.device import Device, current_device, device_of
from kernelpick.jit.timing import is_capturing
from kernelpick.jit.triton_backend.autotuner import (
    cache_key,
    copy_of,
    identity_of,
    prune,
    prunes,
    report,
    state_of,
)
from kernelpick.jit.triton_backend.gluon import NO_INTERPRETER
from kernelpick.jit.triton_backend.live import Bind, Direct, Test, in_one_call
from kernelpick.jit.triton_backend.user_kernels import stop_if_reading_a_script
from kernelpick.runtime.calls import options_to_record, show_if_asked
from kernelpick.runtime.compiling import guarding_triton, naming_a_miss, serve_from_bundles
from kernelpick.runtime.rejections import rejected_variants
from kernelpick.runtime.resolver import Case
from kernelpick.variants.catalog import PythonMatcher
from kernelpick.variants.errors import InputError, NoVariantError
from kernelpick.variants.expr import Value
from kernelpick.variants.target import Target
from kernelpick.variants.template import Variant

if TYPE_CHECKING:  # what only a launch needs is imported by the first, so that `rank` does not wait for it
    from kernelpick.decorated.measuring import KernelTrials
    from kernelpick.jit.triton_backend.dry_run import Launch

MOST_REMEMBERED = 4096  # kinds of call, for each kernel
PATIENCE = 1000  # launches, after which a call that could not be measured is decided again
_PRUNING = "the kernel's own pruning keeps it"
MOST_SPACES = 256  # that a kernel's pruner has made


class _Warm(NamedTuple):
    """A decision, and what it holds for."""

    direct: Direct | None  # C code reads the first three; see `in_one_call`
    guards: Sequence[tuple[int, Any, Any, Any]]  # what `_on_grid` checks
    notes: tuple[tuple[Any, str, Any], ...]  # and what it sets
    choice: Choice
    state: dict[str, Any]  # of the config
    entry: Hashable  # the call's key in the autotuner's `cache`
    cached: Any  # what is there


class _Offer:
    """Copies of the configs, for a pruner. One call has them at a time, and none once they are edited."""

    def __init__(self, space: Space, target: Target, configs: Sequence[Any] | None) -> None:
        own = {variant.id: space.choice(variant).config for variant in space.variants(target)}
        self.configs = [*map(copy_of, configs or own.values())]
        self.by_value = {identity_of(config): each for each, config in own.items()}
        self.by_address = {id(each): self.by_value.get(identity_of(each)) for each in self.configs}
        self.present, self.states = ([*map(read, self.configs)] for read in (vars, state_of))


class Runner:
    """Launches one autotuner's kernel. Calls keep only their decisions on it, so threads may share it."""

    def __init__(
        self,
        autotuner: Any,
        space: Space | None = None,
        pin: Variant | str | None = None,
        *,
        for_bundle: bool = False,
    ) -> None:
        """Without `space`, the choices are the configs. Raises TypeError if it cannot take over."""
        if not vars(autotuner).keys() >= {"fn", "cache", *(() if space else ["configs"])}:
            raise TypeError("it keeps its function, configs or winners in a way of its own")
        self._autotuner, self._template, self._pin, self._for_bundle = autotuner, space, pin, for_bundle
        self._chosen = threading.local()
        self._latest: Any = None
        self._guard = Lock()
        self._space: Space | None
        self._written: dict[Hashable, Any] = {}  # the entries of the autotuner's `cache` that are ours
        self._known: dict[Hashable, Any] = {}  # a `_Warm` for each key
        self._reset()
        show_if_asked()

    @property
    def best_config(self) -> Any:
        """Of this thread's latest launch, or else of any thread's."""
        return getattr(self._chosen, "config", self._latest)

    @property
    def space(self) -> Space:
        if self._space is None:
            self._space = Space.of_configs(self.live.function, self._configs)
        return self._space

    def run(self, *args: Any, grid: Any, warmup: bool = False, **kwargs: Any) -> Any:
        """As Triton's `run`."""
        if warmup:
            return self._first(args, kwargs, grid, warmup=True)
        return self.on_grid(grid, *args, **kwargs)

    def __getitem__(self, grid: Any) -> Callable[..., Any]:
        return partial(self.on_grid, grid)

    def _on_grid(self, grid: Any, /, *args: Any, **kwargs: Any) -> Any:
        """For the calls that C code leaves, or all where there is none."""
        try:
            key, values = self._bind(*args, **kwargs)
            warm = self._known.get(key)
        except TypeError:  # Triton words the error, if the arguments are at fault
            warm = None
        if warm is None:
            return self._first(args, kwargs, grid, warmup=False)
        direct, _, _, choice, state, entry, cached = warm
        own, config = self._autotuner.__dict__, choice.config
        if (
            own["fn"] is not self._fn
            or own.get("configs") != self._configs
            or own["cache"].get(entry) is not cached
            or config.__dict__ != state
        ):
            return self._first(args, kwargs, grid, warmup=False)
        self._chosen.config = self._latest = config
        if direct is None or (compiled := direct(values, grid)) is None:
            return self.launch(self.call(args, kwargs, grid), choice)
        return compiled

    def launch(self, call: Call, choice: Choice, warmup: bool = False) -> Any:
        """By the compiler's slower way, with the config's own hook."""
        if choice.config.pre_hook:
            choice.config.pre_hook({**call.named, **call.kwargs, "grid": call.grid, **choice.kwargs})
        with guarding_triton(), naming_a_miss(choice.variant, self.live.function.__name__):
            compiled = self.live.wrapped.run(
                *call.args, grid=call.grid, warmup=warmup, **call.kwargs, **choice.kwargs
            )
        self._chosen.config = self._latest = choice.config
        return compiled

    def call(self, args: Sequence[Any], kwargs: Mapping[str, Any], grid: Any) -> Call:
        return Call(self.live.names, self._autotuner.keys, args, kwargs, grid, self.live.star)

    def case(
        self,
        call: Call,
        target: Target,
        options: PickOptions,
        *,
        partial: Mapping[str, Value] | None = None,
        prune: bool = True,
    ) -> Case:
        """The call as the resolver takes it. With `partial`, the problem has only those values."""
        if clashes := sorted(self.space.spec.fields.keys() & {*call.named, *call.kwargs}):
            raise InputError(
                f"{self.space.spec.name} is given {', '.join(clashes)}, which its configs choose"
            )
        for name in self.space.constrained:
            if name in call.named and name not in call.tensors and name not in call.values:
                raise InputError(
                    f"a constraint of {self.space.spec.name} reads {name}, but a float, a stride or a tuple "
                    "is part of the problem only if the key names it; add it to the key"
                )
        space, kept = self._pruned(call, target) if prune else (self.space, None)
        with self._guard:
            if (space, target) not in self._resolvers:
                how = {"for_bundle": self._for_bundle, "forget": self._forget}
                self._resolvers[space, target] = KernelResolver(
                    self._autotuner, self.live, space, target, self._inner_cases, **how
                )
            resolver = self._resolvers[space, target]
        if kept is not None:
            options = options._replace(rules=[PythonMatcher(_PRUNING, lambda each: each.id in kept)])
        problem = CallProblem(space.spec.signature, call if partial is None else partial)
        return Case(resolver, problem, options.over(resolver.defaults))

    def _inner_cases(self, launch: "Launch", target: Target) -> list[Case]:
        """Only a function calls other kernels."""
        return []

    def rejects(self, config: Any) -> bool:
        """Whether this config has given a wrong result on the current device."""
        rejected = rejected_variants(self.space.spec, self._device().target.arch)
        return any(self.space.choice(each).kwargs.items() <= config.all_kwargs().items() for each in rejected)

    def follow_edits(self) -> None:
        """Start afresh if the kernel's function or configs have been replaced or edited."""
        own = vars(self._autotuner)
        edited = self._present != self._states
        if edited or own["fn"] is not self._fn or own.get("configs") != self._configs:
            self._reset()

    def _reset(self) -> None:
        self.live = live_of(self._autotuner.fn)
        self._fn, self._configs = self._autotuner.fn, copy.copy(vars(self._autotuner).get("configs"))
        self._present, self._states = ([*map(read, self._configs or ())] for read in (vars, state_of))
        self._space = self._template
        self._bind: Bind = _unbound
        self.on_grid: Callable[..., Any] = self._on_grid
        self._reads_sizes = False
        self._resolvers: dict[tuple[Space, Target], KernelResolver] = {}
        self._rewritten: dict[tuple[Any, ...], Space] = {}
        self._offers: dict[Target, _Offer] = {}
        self._forget()

    def _forget(self) -> None:
        self._known.clear()  # in place, since a program may keep `kernel[grid]`
        while self._written:
            self._unwrite()

    def _unwrite(self) -> None:
        key = next(iter(self._written))
        if self._written.pop(key) is self._autotuner.cache.get(key):
            del self._autotuner.cache[key]

    def _first(self, args: Sequence[Any], kwargs: Mapping[str, Any], grid: Any, warmup: bool) -> Any:
        from kernelpick.jit.triton_backend.dry_run import skip, this_thread

        stop_if_reading_a_script()
        if this_thread.listed:
            return skip(self, self.live.function, args, kwargs, grid)
        self.follow_edits()
        serve_from_bundles()
        with guarding_triton():  # even asking for the device may make Triton build its driver's module
            call, entry = self.call(args, kwargs, grid), cache_key(self._autotuner, args, kwargs)
            chooses = self._pin is None and (self._configs is None or len(self._configs) > 1)
            given = self._autotuner.cache.get(entry) if chooses else None
            if given is None or given is self._written.get(entry) or self.rejects(given):
                return self._decide(call, entry if chooses else None, warmup)
            # Whoever filled Triton's table of winners, as a program with stored configs does, has chosen.
            space, key = Space.of_configs(self.live.function, [given]), self._key(call, reads_sizes=False)
            choice = space.choice(space.variants(self._device().target)[0])
            compiled = self.launch(call, choice, warmup)
            self._record(call, space, PickOptions(), None, choice)
            self._remember(None if warmup else key, choice, compiled, entry, expires=False)
            return compiled

    def _decide(self, call: Call, entry: Hashable, warmup: bool) -> Any:
        from kernelpick.decorated.records import keep_first_call

        device = self._device()
        resolver, problem, options = self.case(call, device.target, PickOptions(self._pin))
        assert isinstance(resolver, KernelResolver)
        # The key is taken first, since a config's hook may edit a descriptor among the arguments.
        key, space = self._key(call, resolver.reads_sizes), resolver.space
        capturing, source, choice = is_capturing(self.live.interpreted), None, None
        trials = self._trials(space, call, device)

        def launch(variant: Variant, _: object) -> tuple[Choice, Any]:
            return space.choice(variant), self.launch(call, space.choice(variant), warmup)

        try:
            if device.interpreted and getattr(self.live, "gluon", False):
                raise InputError(f"{space.spec.name} {NO_INTERPRETER}")
            decision = resolver.resolve(problem, options, None if capturing or trials.is_nested else trials)
            source = decision.source
            choice, compiled = resolver.first_that_works(problem, decision, launch)
        finally:  # also after a miss in a bundle, which asks for this record
            self._record(call, space, options, source, choice)
        if decision.timed:  # a bundle has winners without their times
            times = {space.choice(variant).config: time for variant, time in decision.timed.items()}
            report(self._autotuner, entry, times, trials.seconds)
            if trials.seconds is not None and settings.may_compile() and not settings.tuning():
                keep_first_call(resolver.record(problem, decision.timed))
        provisional = decision.to_time is not None
        with self._guard:
            if not (provisional or entry is None or entry in self._autotuner.cache):
                self._autotuner.cache[entry] = self._written[entry] = choice.config
                if len(self._written) > MOST_REMEMBERED:
                    self._unwrite()
        # After a capture, or with a grid that is not empty, a call with the same key may be able to measure.
        self._remember(
            None if warmup or capturing or trials.is_empty else key, choice, compiled, entry, provisional
        )
        return compiled

    def _trials(self, space: Space, call: Call, device: Device) -> "KernelTrials":
        from kernelpick.decorated.measuring import KernelTrials

        return KernelTrials(self._autotuner, self.live, space, call, device)

    def _device(self) -> Device:
        try:
            index = self.live.device_index()
        except RuntimeError:
            if current_device():
                raise
            raise InputError(
                f"{self.space.spec.name} needs a GPU; with none, TRITON_INTERPRET=1 runs it on the CPU"
            ) from None
        return device_of(torch.device("cpu") if index is None else torch.device("cuda", index))

    def _record(
        self, call: Call, space: Space, options: PickOptions, source: str | None, choice: Choice | None
    ) -> None:
        if not settings.record_dir():
            return
        from kernelpick.decorated.recording import record
        from kernelpick.jit.triton_backend.arguments import encode_all

        device = self._device()
        launched: dict[str, object] = {"device": device.name, "arch": device.target.arch, "source": None}
        if choice:
            launched |= {"source": source, "variant": choice.variant.row, "config": encode_all(choice.kwargs)}
        configs = (space.choice(variant).kwargs for variant in space.variants(device.target))
        record(self.live, call, configs, wishes=options_to_record(space.spec, options), launched=launched)

    def _key(self, call: Call, reads_sizes: bool) -> Hashable | None:
        reads_sizes |= (every := sees_every_problem())
        with self._guard:
            if self._bind is _unbound or reads_sizes > self._reads_sizes:
                self._known.clear()
                self._reads_sizes = reads_sizes
                self._bind = cast("Compiled", self.live).binder(
                    self._autotuner.keys, sizes=reads_sizes, strides=every
                )
                self.on_grid = in_one_call(self._bind, self._known, self._on_grid)
            try:
                key = self._bind(*call.args, **call.kwargs)[0]
                hash(key)
            except TypeError:
                return None
            return key

    def _remember(self, key: Hashable, choice: Choice, compiled: Any, entry: Hashable, expires: bool) -> None:
        if key is None:
            return
        direct = (
            None if choice.config.pre_hook else cast("Compiled", self.live).direct(compiled, choice.kwargs)
        )
        direct = self._expiring(key, direct or (lambda *_: None)) if expires else direct
        own, config = vars(self._autotuner), choice.config
        state, cached = state_of(config), own["cache"].get(entry)
        guards = [
            (Test.ITEM_IS, own, "fn", self._fn),
            (Test.ITEM_EQUALS, own, "configs", self._configs),
            (Test.ITEM_IS, own, "cache", own["cache"]),
            (Test.ITEM_IS, own["cache"], entry, cached),
            (Test.ATTRIBUTE_EQUALS, config, "__dict__", state),
        ]
        notes = (self._chosen, "config", config), (self, "_latest", config)
        self._keep(key, _Warm(direct, guards, notes, choice, state, entry, cached))

    def _keep(self, key: Hashable, decision: Any) -> None:
        with self._guard:
            if len(self._known) >= MOST_REMEMBERED:
                self._known.pop(next(iter(self._known), None), None)
            self._known[key] = decision

    def _expiring(self, key: Hashable, direct: Callable[..., Any]) -> Callable[..., Any]:
        launches = itertools.count(1)

        def launch(*args: Any, **kwargs: Any) -> Any:
            if next(launches) == PATIENCE:
                with self._guard:
                    self._known.pop(key, None)
            return direct(*args, **kwargs)

        return launch

    def _pruned(self, call: Call, target: Target) -> tuple[Space, set[Any] | None]:
        """The ids that the user's pruning leaves, and the space that holds it."""
        space = self.space
        if not prunes(self._autotuner) or len(self._configs or space.catalog(target)) == 1:  # as in Triton
            return space, None
        offer = self._offers.pop(target, None) or _Offer(space, target, self._configs)
        configs = prune(self._autotuner, offer.configs, call.args, {**call.kwargs, "grid": call.grid})
        if not configs:
            raise NoVariantError(f"the pruning of {space.spec.name} leaves no config for this call")
        if offer.present == offer.states:
            if None in (kept := {*map(offer.by_address.get, map(id, configs))}):
                configs = [copy_of(each) if id(each) in offer.by_address else each for each in configs]
            self._offers[target] = offer
            if None not in kept:
                return space, kept
        identity = tuple(map(identity_of, configs))
        if None not in (kept := {*map(offer.by_value.get, identity)}):
            return space, kept
        # The pruner made configs of its own, or edited these.
        with self._guard:
            if identity not in self._rewritten:
                if len(self._rewritten) >= MOST_SPACES:
                    self._rewritten, self._resolvers = {}, {}
                self._rewritten[identity] = Space.of_configs(self.live.function, configs, space)
            return self._rewritten[identity], None


def sees_every_problem() -> bool:
    return settings.tuning() or settings.record_dir() is not None


def _unbound(*args: Any, **kwargs: Any) -> tuple[Hashable, list[Any]]:
    """The key of every call until the first has been decided. Nothing is remembered under it."""
    return None, []
