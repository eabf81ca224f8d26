"""Where calling a plain function differs from launching a kernel: its warm call, and its trials."""

import io
import itertools
import math
import threading
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import fields, is_dataclass
from functools import cached_property, partial
from types import SimpleNamespace
from typing import Any, cast

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from kernelpick import settings
from kernelpick.decorated.call import Call
from kernelpick.decorated.function import PlainFunction
from kernelpick.decorated.live import chooses, compilable, is_refusal
from kernelpick.decorated.measuring import KernelTrials
from kernelpick.decorated.runner import Runner, sees_every_problem
from kernelpick.decorated.space import Choice, Space
from kernelpick.heuristics.pick.rules import PickOptions
from kernelpick.jit.agreement import bits
from kernelpick.jit.backend import MissingBinaryError, interpreting
from kernelpick.jit.copies import map_tensors, tensors_in
from kernelpick.jit.device import Device
from kernelpick.jit.host_state import Keeping, PrivateCopy, is_index, is_object, leaving_no_trace
from kernelpick.jit.meta_tensors import EMPTY
from kernelpick.jit.parallel import Task
from kernelpick.jit.triton_backend.dry_run import DryRun, Launch, Listed, skip, this_thread
from kernelpick.runtime.compiling import default_compiler, guarding_triton, naming_a_miss
from kernelpick.runtime.resolver import Case
from kernelpick.runtime.timings import Measured
from kernelpick.variants.counts import UnreadableError
from kernelpick.variants.errors import InputError, KernelpickError, warn_once
from kernelpick.variants.target import Target
from kernelpick.variants.template import Variant

_RESULT = "the result"  # its name among the copies, and in a warning
_NO_MEMORY = "Cannot access data pointer"  # starts torch's error for a dry run's tensor

_being_timed: set[Hashable] = set()  # by thread, source and tuning key


class FunctionTrials(KernelTrials):
    """What a variant returns is compared too, as if it had been written to an argument.

    Its tensor arguments are copied. Any other tensor that it changes is put back: a global, an object's,
    or one on the CPU.
    """

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._function = cast(PlainFunction, self._live)
        self._returned: dict[Variant, list[tuple[torch.Size, torch.dtype]]] = {}
        self._raised: dict[Variant, Exception] = {}
        self._dry_runs: dict[Variant, DryRun | None] = {}
        self._given: tuple[Any, PrivateCopy] | None = None  # the latest copies, and the arguments on them
        self._changes_objects = False
        self._identity = threading.get_ident(), self._function.code, self._call.tuning_keys[0]
        self.is_nested = self._identity in _being_timed
        self._arguments = {name: self._to_copy(each) for name, each in self._arguments.items()}

    def _to_copy(self, value: Any) -> Any:
        """Without what would be taken for memory that cannot be copied. A run takes only tensors from it."""
        if isinstance(value, dict):
            return {name: self._to_copy(each) for name, each in value.items()}
        if isinstance(value, list | tuple):
            items = [*map(self._to_copy, value)]
            return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
        if not tensors_in(value):
            return None if is_object(value) or isinstance(value, np.ndarray | np.generic) else value
        on_gpu = self._device.handle.type != "cpu"
        return map_tensors(lambda each: None if on_gpu and each.is_cpu else each, value)

    def measure(self, variants: Sequence[Variant]) -> Measured | None:
        """If every variant raises, the fault is the caller's, who gets the function's own error."""
        untraced = leaving_no_trace(self._call.kwargs, self._function.globals)
        _being_timed.add(self._identity)
        try:
            with untraced as self._originals:
                measured = super().measure(variants)
            for variant, error in self._raised.items() if self._returned else ():
                raise InputError(
                    f"{self._name}: the variant {variant} raises {error!r}, where others run; "
                    "mend the function, or leave the variant out with a constraint"
                ) from error
            self._check_returned()
            return measured
        finally:
            _being_timed.remove(self._identity)
            self._raised, self._given = {}, None
            vars(self).pop("_originals", None)

    def _check_returned(self) -> None:
        """These could not be compared, and the caller would get one or the other as the timings fell."""
        for (variant, own), (other, theirs) in itertools.permutations(self._returned.items(), 2):
            same_shapes = [shape for shape, _ in own] == [shape for shape, _ in theirs]
            if own != theirs and (same_shapes or not own):
                mine, others = (", ".join(str(dtype) for _, dtype in each) for each in (own, theirs))
                raise InputError(
                    f"{self._name}: the variant {variant} returns {mine or 'no tensor'}, and {other} returns "
                    f"{others}; a result must not depend on the variant"
                )

    def _dry_run(self, variant: Variant) -> DryRun | None:
        if variant not in self._dry_runs:
            config = self._space.choice(variant).kwargs
            self._dry_runs[variant] = _dry_run(self._function, self._call.kwargs, config, self._device.target)
        return self._dry_runs[variant]

    def _has_no_work(self, variant: Variant) -> bool:
        sizes = [each.numel() for each in tensors_in(self._call.kwargs)]
        if all(sizes):
            return False
        run = self._dry_run(variant)
        return not any(all(each.grid) for each in run.launches) if run and run.launches else not sizes[0]

    def _draws_random(self) -> bool:
        return self._function.draws_random

    def _names_in_kernels(self, variant: Variant) -> Collection[str]:
        launches = run.launches if (run := self._dry_run(variant)) else ()
        return {name for each in launches for name in each.kernel.function.__code__.co_names}

    def _tasks(self, variant: Variant, copies: Any) -> list[Task | None]:
        """A kernel that has a choice compiles its own leaders, at its first launch."""
        calls = map(compilable, run.calls if (run := self._dry_run(variant)) else ())
        return [it.kernel.task(it.args, it.kwargs, default_compiler()) for it in calls if not chooses(it)]

    def _run(self, variant: Variant, copies: Any) -> Any:
        if self._given is None or self._given[0] is not copies or self._changes_objects:
            on_copy = dict(zip(map(id, tensors_in(self._arguments)), tensors_in(copies), strict=False))
            given = PrivateCopy(self._call.kwargs, lambda each: on_copy.get(id(each), each).detach())
            self._given = copies, given
        body = partial(self._function.bound(self._space.choice(variant).kwargs), **self._given[1].value)
        try:
            with naming_a_miss(variant, "measuring"):
                if variant not in self._returned:
                    return self._first_run(variant, body, tensors_in(copies))
                self._originals.reset_counters()
                return body()
        except Exception as error:
            ours = isinstance(error, MissingBinaryError | torch.OutOfMemoryError)
            if not (ours or super()._is_refusal(error)):
                self._raised[variant] = error
                _note(error, self._name, variant)
            raise

    def _first_run(self, variant: Variant, body: Callable[[], Any], copies: Sequence[torch.Tensor]) -> Any:
        """Learns what else the variant changes: any tensor that it uses, unless a dry run only reads it."""
        run, given = self._dry_run(variant), cast(Any, self._given)[1]
        written = run.written_outside if run else []
        read = [real for real, _ in run.mode.outside.values()] if run else []
        for each in [*written, *filter(is_index, copies)]:
            self._originals.keep(each)
        try:
            with Keeping(self._originals, [*copies, *read]):
                result = body()
            self._returned[variant] = [(each.shape, each.dtype) for each in _results_in(result)]
            return result
        finally:
            self._originals.restore()
            self._changes_objects |= given.changed
            self.draws_random |= self._originals.drew

    def _is_refusal(self, error: Exception) -> bool:
        return error in self._raised.values() or super()._is_refusal(error)

    def _copies_to_vote_on(self) -> Any:
        """A result whose shape follows the variant, as a padded one does, cannot be compared."""
        kinds = [{*each} for each in itertools.zip_longest(*self._returned.values())]
        results = [
            _place_for(kind[0], kind[1], self._device.handle)
            if kind and not others and kind[1] is not torch.complex128
            else None
            for kind, *others in kinds
        ]
        return super()._copies_to_vote_on() | {_RESULT: results[0] if len(results) == 1 else results}

    def _launch(self, variant: Variant, copies: Any) -> None:
        self._originals.restore()
        with self._hooks(variant, copies), _MarkingEmpty():
            results = _results_in(self._run(variant, copies))
        kept = copies[_RESULT] if isinstance(copies[_RESULT], list) else [copies[_RESULT]]
        for result, place in zip(results, kept, strict=False):
            if place is not None and result.shape == place.shape:
                result = result.to_dense().resolve_conj().resolve_neg().to(place.device)
                bits(place).copy_(torch.where(result.isnan(), bits(place), bits(result)))

    def _vote(self, variants: Sequence[Variant], places: Sequence[int]) -> dict[int, str]:
        raised, self._given = dict(self._raised), None  # which frees the copies that were timed
        try:
            return super()._vote(variants, places)
        except Exception as error:
            if error not in self._raised.values():
                raise
            self._raised = raised
            warn_once(
                self._name,
                f"{self._name}: results are not compared, since on other values it raises {error!r}",
            )
            return {}


def _results_in(result: Any) -> list[torch.Tensor]:
    """Its tensors, and those of any dataclass or namespace in it."""
    if isinstance(result, SimpleNamespace):
        result = vars(result)
    elif is_dataclass(result) and not isinstance(result, type):
        result = [getattr(result, each.name, None) for each in fields(result)]
    if isinstance(result, dict | list | tuple):
        parts = result.values() if isinstance(result, dict) else result
        return [each for part in parts for each in _results_in(part)]
    return tensors_in(result)


def _place_for(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """An element that keeps its first value counts as unwritten, so integers start at an unlikely one."""
    place = torch.zeros(shape, dtype=dtype, device=device)
    if not place.is_floating_point():
        bits(place).fill_(torch.iinfo(bits(place).dtype).min + 37)
    return place


class _MarkingEmpty(TorchFunctionMode):
    """New memory often holds the last variant's result. Floats get NaN, to show what is unwritten."""

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        if func in EMPTY:
            with suppress(RuntimeError):  # a packed type has no such value
                result.fill_(math.nan if result.is_floating_point() else 0)
        return result


class _Call(Call):
    """An object, such as a method's `self`, is part of the problem only if the key names it."""

    @cached_property
    def named(self) -> dict[str, Any]:
        given = {name: it.item() if isinstance(it, np.generic) else it for name, it in super().named.items()}
        return {name: None if name not in self.key and is_object(it) else it for name, it in given.items()}


class FunctionRunner(Runner):
    """Decides as for a kernel. A later call needs only `key_of`, and the function and config in `_known`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.key_of: Callable[..., Hashable] = lambda *args, **kwargs: None
        self.operators: dict[str, Any] = {}  # that torch.compile calls, by their schemas and constants
        self._has_sizes: bool | None = None  # in `key_of`
        self._in_place = True  # until a dry run shows that it changes nothing but what it makes
        self._keeps_gradients: set[Hashable] = set()  # by the arguments that need one, where that was checked
        self._inner: dict[Any, Runner] = {}
        super().__init__(*args, **kwargs)
        self.function = cast(PlainFunction, self.live)

    def decide(self, arguments: Mapping[str, Any]) -> Any:
        return self._first((), arguments, None, warmup=False)

    def call(self, args: Sequence[Any], kwargs: Mapping[str, Any], grid: Any) -> Call:
        arguments = self.function.values(args, kwargs)
        for name, each in arguments.items():
            if isinstance(each, Iterator) and not (isinstance(each, io.IOBase) or is_object(each)):
                raise InputError(
                    f"{self.space.spec.name} is run many times, which would use up the iterator {name}; "
                    "pass a list"
                )
        return _Call(self.live.names, self._autotuner.keys, (), arguments, None)

    def _trials(self, space: Space, call: Call, device: Device) -> KernelTrials:
        return FunctionTrials(self._autotuner, self.live, space, call, device)

    def admitted(self, arguments: Mapping[str, Any], target: Target) -> list[Mapping[str, Any]]:
        """The configs that may run for this call, in no useful order."""
        resolver, problem, options = self.case(self.call((), arguments, None), target, PickOptions(self._pin))
        if options.variant is not None or not (found := resolver.selector(problem).counted(problem, options)):
            found = [resolver.pick(problem, options)]
        return [self.space.choice(each).kwargs for each in found]

    def within_dry_run(self, arguments: Mapping[str, Any]) -> Any:
        """Another function's. Any variant will do for the result and for counting, but is not compiled."""
        listed = cast(Listed, this_thread.listed)
        skip(self, self.function.function, (), arguments, None)
        own = len(listed.calls)
        result = self.function.body(**arguments, **self.admitted(arguments, listed.target)[0])
        del listed.calls[own:]
        return result

    def launch(self, call: Call, choice: Choice, warmup: bool = False) -> Any:
        """A variant may give way to the next only if it has changed nothing.

        So the kernels of a function that works in place are all loaded before it starts.
        """
        name, variant, is_running = self.space.spec.name, choice.variant, False
        dry_run = partial(_dry_run, self.function, call.kwargs, choice.kwargs, self._device().target)
        try:
            with guarding_triton(), naming_a_miss(variant, name):
                if self._in_place and not self.live.interpreted:
                    self._in_place = _works_in_place(run := dry_run())
                    for each in run.calls if run and self._in_place else ():
                        each.load()
                is_running = True
                result = self.function.bound(choice.kwargs)(**call.kwargs)
        except Exception as error:
            if not (isinstance(error, MissingBinaryError) or is_refusal(error, name, on_copies=False)):
                _note(error, name, variant)
            elif is_running and _works_in_place(dry_run()):
                raise KernelpickError(
                    f"{name}: the variant {variant} has a kernel that cannot run here: {error}. No other "
                    "was tried, since it may already have changed an argument"
                ) from error
            raise
        self._chosen.config = self._latest = choice.config
        needs = tuple(each.requires_grad for each in tensors_in(call.kwargs))
        if torch.is_grad_enabled() and needs not in self._keeps_gradients:
            self._keeps_gradients.add(needs)
            lost = any(needs) and not any(each.requires_grad for each in tensors_in(result))
            if run.drops_gradient if (run := dry_run(grad=True)) else lost:
                warn_once(
                    (name, "gradient"),
                    f"{name} gives a kernel a tensor that needs a gradient, and the launch has none; call "
                    "it under torch.no_grad() or from a torch.autograd.Function, or detach the tensor",
                )
        return result

    def _inner_cases(self, launch: Launch, target: Target) -> list[Case]:
        """Triton's own autotuner times every config, so each is a case too."""
        own = launch.kernel if isinstance(launch.kernel, Runner) else vars(launch.kernel).get("_runner")
        if launch.kernel not in self._inner:
            parts = (own._autotuner, own._template, own._pin) if own else (launch.kernel, None, None)
            try:
                self._inner[launch.kernel] = runner_for(*parts, for_bundle=self._for_bundle)
            except TypeError as error:
                raise InputError(
                    f"{self.space.spec.name} launches a kernel that cannot be read: {error}"
                ) from None
        runner = self._inner[launch.kernel]
        case = runner.case(
            runner.call(launch.args, launch.kwargs, launch.grid), target, PickOptions(runner._pin)
        )
        every = () if own else case.resolver.selector(case.problem).counted(case.problem, case.options)
        return [case, *(case._replace(options=case.options._replace(variant=each)) for each in every)]

    def _key(self, call: Call, reads_sizes: bool) -> Hashable | None:
        """A warm call is not watched, so with compiling forbidden each new size must be decided."""
        sizes = reads_sizes or sees_every_problem() or not settings.may_compile()
        with self._guard:
            if self._has_sizes is None or sizes > self._has_sizes:
                self._known.clear()
                self._has_sizes = sizes
                self.key_of = self.function.key_maker(self._autotuner.keys, sizes=sizes)
            return self.key_of(**call.kwargs)

    def _remember(self, key: Hashable, choice: Choice, result: Any, entry: Hashable, expires: bool) -> None:
        if key is not None:
            bound = self.function.bound(choice.kwargs)
            self._keep(key, (self._expiring(key, bound) if expires else bound, choice.config))


def runner_for(
    autotuner: Any, space: Space | None, pin: Variant | str | None = None, **options: bool
) -> Runner:
    kind = FunctionRunner if isinstance(vars(autotuner).get("fn"), PlainFunction) else Runner
    return kind(autotuner, space, pin, **options)


def _dry_run(
    function: PlainFunction,
    arguments: Mapping[str, Any],
    config: Mapping[str, Any],
    target: Target,
    grad: bool = False,
) -> DryRun | None:
    with suppress(UnreadableError):
        return function.dry_runs(arguments, [config], target, grad)[0]
    return None


def _works_in_place(run: DryRun | None) -> bool:
    return run is None or bool(run.changes_objects or run.written or run.written_outside)


def _note(error: Exception, name: str, variant: Variant) -> None:
    error.add_note(f"kernelpick called {name} with {variant}")
    if _NO_MEMORY in str(error):
        error.add_note("It also calls it on meta tensors, so a tensor that it keeps must be kept by device")
    if interpreting() and "active drivers" in str(error):
        error.add_note("Triton's interpreter has no driver, and cannot run a Gluon kernel")
