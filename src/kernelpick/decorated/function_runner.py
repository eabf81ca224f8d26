"""Where calling a plain function differs from launching a kernel: its warm call, and its trials."""

import itertools
import math
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from contextlib import suppress
from typing import Any, cast

import torch
from torch.overrides import TorchFunctionMode

from kernelpick import settings
from kernelpick.decorated.call import Call
from kernelpick.decorated.function import PlainFunction
from kernelpick.decorated.live import is_refusal
from kernelpick.decorated.measuring import KernelTrials
from kernelpick.decorated.runner import MOST_REMEMBERED, PATIENCE, Runner
from kernelpick.decorated.space import Choice, Space
from kernelpick.jit.agreement import bits
from kernelpick.jit.backend import MissingBinaryError, interpreting
from kernelpick.jit.copies import tensors_in
from kernelpick.jit.meta_tensors import EMPTY
from kernelpick.jit.parallel import Task
from kernelpick.jit.triton_backend.dry_run import Launch
from kernelpick.runtime.compiling import default_compiler, guarding_triton, naming_a_miss
from kernelpick.runtime.timings import Measured
from kernelpick.variants.counts import UnreadableError
from kernelpick.variants.errors import InputError, KernelpickError, warn_once
from kernelpick.variants.template import Variant

_RESULT = "the result"  # its name among the copies, and in a warning
_NO_MEMORY = "Cannot access data pointer"  # starts torch's error for a dry run's tensor


class FunctionTrials(KernelTrials):
    """What a variant returns is compared too, as if it had been written to an argument."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._function = cast(PlainFunction, self._live)
        self._returned: dict[Variant, list[tuple[torch.Size, torch.dtype] | None]] = {}
        self._raised: dict[Variant, Exception] = {}
        # Host code may read lengths from the CPU. Such a tensor is copied for each run, and not compared.
        others = () if self._device.handle.type == "cpu" else self._call.tensors.items()
        self._on_host = {name: each for name, each in others if getattr(each, "is_cpu", False)}
        self._arguments |= dict.fromkeys(self._on_host)

    def measure(self, variants: Sequence[Variant]) -> Measured | None:
        """If every variant raises, the fault is the caller's, who gets the function's own error."""
        for name, value in self._call.named.items():
            if not tensors_in(value) and tensors_in(getattr(value, "__dict__", None)):
                raise InputError(
                    f"{self._name}: {name} is a {type(value).__name__} that holds tensors, which cannot be "
                    "copied for timing; pass the tensors themselves, or a named tuple of them"
                )
        try:
            measured = super().measure(variants)
            for variant, error in self._raised.items() if self._returned else ():
                raise InputError(
                    f"{self._name}: the variant {variant} raises {error!r}, where others run; "
                    "mend the function, or leave the variant out with a constraint"
                ) from error
            return measured
        finally:
            self._raised = {}

    def _launches(self, variant: Variant) -> Sequence[Launch]:
        arguments = {**self._call.kwargs, **self._space.choice(variant).kwargs}
        return self._function.dry_run(arguments, self._device.target).launches

    def _has_no_work(self, variant: Variant) -> bool:
        is_empty = any(not each.numel() for each in self._call.tensors.values())
        return is_empty and not any(all(each.grid) for each in self._launches(variant))

    def _draws_random(self) -> bool:
        return self._function.draws_random

    def _names_in_kernels(self, variant: Variant) -> Collection[str]:
        with suppress(UnreadableError):
            codes = [each.kernel.function.__code__ for each in self._launches(variant)]
            return {name for code in codes for name in code.co_names}
        return ()

    def _tasks(self, variant: Variant, copies: Any) -> list[Task | None]:
        return [each.kernel.task(*each.arguments, default_compiler()) for each in self._launches(variant)]

    def _run(self, variant: Variant, copies: Any) -> Any:
        given = copies | {name: each.clone() for name, each in self._on_host.items()}
        try:
            with naming_a_miss(variant, "measuring"):
                result = self._function.body(**self._call_of(variant, given)[1])
        except Exception as error:
            ours = isinstance(error, MissingBinaryError | torch.OutOfMemoryError)
            if not (ours or super()._is_refusal(error)):
                self._raised[variant] = error
                _note(error, self._name, variant)
            raise
        if variant not in self._returned:
            self._returned[variant] = [(each.shape, each.dtype) for each in tensors_in(result)]
        return result

    def _is_refusal(self, error: Exception) -> bool:
        return error in self._raised.values() or super()._is_refusal(error)

    def _copies_to_vote_on(self) -> Any:
        """A result whose shape follows the variant, as a padded one does, cannot be compared."""
        kinds = [{*each} for each in itertools.zip_longest(*self._returned.values())]
        results = [
            torch.zeros(kind[0], dtype=kind[1], device=self._device.handle)
            if kind and not others and kind[1] is not torch.complex128
            else None
            for kind, *others in kinds
        ]
        return super()._copies_to_vote_on() | {_RESULT: results[0] if len(results) == 1 else results}

    def _launch(self, variant: Variant, copies: Any) -> None:
        with self._hooks(variant, copies), _MarkingEmpty():
            results = tensors_in(self._run(variant, copies))
        kept = copies[_RESULT] if isinstance(copies[_RESULT], list) else [copies[_RESULT]]
        for result, place in zip(results, kept, strict=False):
            if place is not None and result.shape == place.shape:
                result = result.to(place.device)
                bits(place).copy_(torch.where(result.isnan(), bits(place), bits(result)))

    def _vote(self, variants: Sequence[Variant], places: Sequence[int]) -> dict[int, str]:
        raised = dict(self._raised)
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


class FunctionRunner(Runner):
    """Decides as for a kernel. `key_of` and `warm` are all that a later call needs."""

    trials = FunctionTrials

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.key_of: Callable[..., Hashable] = lambda *args, **kwargs: None
        self.warm: dict[Hashable, tuple[Callable[..., Any], Any]] = {}  # the bound function, and its config
        self.operators: dict[str, Any] = {}  # that torch.compile calls, by their schemas and constants
        self._has_sizes: bool | None = None  # in `key_of`
        self._in_place = True  # until a dry run shows that it changes no argument
        super().__init__(*args, **kwargs)
        self.function = cast(PlainFunction, self.live)

    def decide(self, arguments: Mapping[str, Any]) -> Any:
        return self._first((), arguments, None, warmup=False)

    def call(self, args: Sequence[Any], kwargs: Mapping[str, Any], grid: Any) -> Call:
        return super().call((), self.function.values(args, kwargs), None)

    def launch(self, call: Call, choice: Choice, warmup: bool = False) -> Any:
        """A variant may give way to the next only if it has changed no argument.

        So the kernels of a function that works in place are all loaded before it starts.
        """
        name, variant, arguments = self.space.spec.name, choice.variant, {**call.kwargs, **choice.kwargs}
        is_running = False
        try:
            with guarding_triton(), naming_a_miss(variant, name):
                if self._in_place and not self.live.interpreted:
                    self._in_place, launches = self._effects(arguments)
                    for each in launches if self._in_place else ():
                        each.load()
                is_running = True
                result = self.function.body(**arguments)
        except Exception as error:
            if not (isinstance(error, MissingBinaryError) or is_refusal(error, name, on_copies=False)):
                _note(error, name, variant)
            elif is_running and self._effects(arguments)[0]:
                raise KernelpickError(
                    f"{name}: the variant {variant} has a kernel that cannot run here: {error}. No other "
                    "was tried, since it may already have changed an argument"
                ) from error
            raise
        self._chosen.config = self._latest = choice.config
        return result

    def _effects(self, arguments: Mapping[str, Any]) -> tuple[bool, Sequence[Launch]]:
        """Whether the call may change an argument, and its launches, if they can be read."""
        try:
            run = self.function.dry_run(arguments, self._device().target)
        except UnreadableError:
            return True, ()
        return bool(run.written), run.launches

    def _forget(self) -> None:
        self.warm = {}
        super()._forget()

    def _key(self, call: Call, reads_sizes: bool) -> Hashable | None:
        """A warm call is not watched, so with compiling forbidden each new size must be decided."""
        sizes = (
            reads_sizes
            or settings.tuning()
            or settings.record_dir() is not None
            or not settings.may_compile()
        )
        with self._guard:
            if self._has_sizes is None or sizes > self._has_sizes:
                self.warm, self._has_sizes = {}, sizes
                self.key_of = self.function.binder(self._autotuner.keys, sizes=sizes)
            return self.key_of(**call.kwargs)

    def _remember(self, key: Hashable, choice: Choice, result: Any, entry: Hashable, expires: bool) -> None:
        if key is None:
            return
        bound, calls = self.function.direct(result, choice.kwargs), itertools.count(1)

        def expiring(*args: Any, **kwargs: Any) -> Any:
            if next(calls) == PATIENCE:
                with self._guard:
                    self.warm.pop(key, None)
            return bound(*args, **kwargs)

        with self._guard:
            if len(self.warm) >= MOST_REMEMBERED:
                del self.warm[next(iter(self.warm))]
            self.warm[key] = expiring if expires else bound, choice.config


def runner_for(
    autotuner: Any, space: Space | None, pin: Variant | str | None = None, **options: bool
) -> Runner:
    kind = FunctionRunner if isinstance(vars(autotuner).get("fn"), PlainFunction) else Runner
    return kind(autotuner, space, pin, **options)


def _note(error: Exception, name: str, variant: Variant) -> None:
    error.add_note(f"kernelpick called {name} with {variant}")
    if _NO_MEMORY in str(error):
        error.add_note("It also calls it on meta tensors, so a tensor that it keeps must be kept by device")
    if interpreting() and "active drivers" in str(error):
        error.add_note("Triton's interpreter has no driver, and cannot run a Gluon kernel")
