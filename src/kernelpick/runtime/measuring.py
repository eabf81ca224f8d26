"""Compiling, timing and checking a live call's candidates, on copies of its arguments."""

import math
import traceback
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from functools import cache, cached_property, partial
from statistics import median
from typing import Any

import torch

from kernelpick import settings
from kernelpick.jit.backend import CompileError, MissingBinaryError
from kernelpick.jit.copies import NotCopyableError, bytes_to_copy, copy_arguments
from kernelpick.jit.device import Device
from kernelpick.jit.parallel import StragglerError, Task, compile_all
from kernelpick.jit.tensors import torch_dtype
from kernelpick.jit.timing import Timer, ballast_bytes, is_capturing
from kernelpick.jit.vote import bytes_to_vote, find_wrong
from kernelpick.runtime.calls import log
from kernelpick.runtime.compiling import default_compiler, load_program
from kernelpick.runtime.resolver import Resolver
from kernelpick.runtime.timings import Measured, one_at_a_time
from kernelpick.variants.errors import warn_once
from kernelpick.variants.problem import Problem
from kernelpick.variants.template import Variant

SAMPLES = 3  # of every variant
ROUNDS = ((1.15, 12), (1.04, 48))  # then those within this factor of the best get up to this many more
ROUND_MICROS = 30_000  # of the kernels' own time. Long kernels vary less, so they need fewer samples.
WARM_UP_SECONDS = 0.025
SPARE_MEMORY = 0.1  # of what is free, left for the program's other threads


class Trials:
    """One live call's candidates. A front end says how one is launched."""

    votes = True
    draws_random = False
    patient = False  # whether to wait for a compile that takes far longer than the others
    overlaps = True  # whether first launches may come in any order, while other candidates compile

    def __init__(self, name: str, arguments: Any, device: Device) -> None:
        self._name, self._arguments, self._device = name, arguments, device

    def __call__(self, variants: Sequence[Variant]) -> Measured | None:
        return self.measure(variants)

    def measure(self, variants: Sequence[Variant]) -> Measured | None:
        """None if there can be no copies."""
        device, arguments = self._device, self._arguments
        with one_at_a_time, torch.no_grad(), self._on_device():
            try:
                if not (device.interpreted or self._copies_fit()):
                    return None
                try:
                    times, refusal = self._time(variants, copy_arguments(arguments, device.handle))
                finally:
                    vars(self).pop("_timer", None)  # with its ballast
                wrong = self._vote(variants, [*times]) if self.votes and len(times) > 1 else {}
            except (torch.OutOfMemoryError, NotCopyableError):
                return None
        valid = {place: time for place, time in times.items() if math.isfinite(time) and place not in wrong}
        return Measured([valid.get(place) for place in range(len(variants))], wrong, refusal)

    def help_compile(self, variants: Sequence[Variant]) -> None:
        with self._on_device():
            for _ in self._compile(dict(enumerate(variants)), None, self.patient):
                pass

    def _on_device(self) -> AbstractContextManager[object]:
        return nullcontext() if self._device.interpreted else torch.cuda.device(self._device.handle)

    def _copies_fit(self) -> bool:
        arguments, handle = self._arguments, self._device.handle
        extra = max(ballast_bytes(self._device), bytes_to_vote(arguments))
        idle = torch.cuda.memory_reserved(handle) - torch.cuda.memory_allocated(handle)
        free = torch.cuda.mem_get_info(handle)[0] + idle
        return bool(bytes_to_copy(arguments, handle) + extra <= (1 - SPARE_MEMORY) * free)

    def _time(self, variants: Sequence[Variant], copies: Any) -> tuple[dict[int, float], Exception | None]:
        """By place, the time of each variant that compiles. If none does, the first launch's error."""
        launches = [partial(self._launch_timed, variant, copies) for variant in variants]
        times: dict[int, float | None] = {}
        refusals: dict[int, Exception] = {}
        stragglers: dict[int, Variant] = {}  # they are needed after all if nothing else runs
        for wanted, patient in ((dict(enumerate(variants)), self.patient), (stragglers, True)):
            with closing(self._compile(wanted, copies, patient)) as ready:
                for place, lost in ready if self.overlaps else sorted(ready):
                    if isinstance(lost, StragglerError):
                        stragglers[place] = variants[place]
                    if lost:
                        self._report(variants[place], lost)
                    elif isinstance(result := self._try(launches[place]), Exception):
                        refusals[place] = result
                    else:
                        times[place] = result
            if times:
                break
        if not times:
            order = sorted(refusals, key=lambda at: (not isinstance(refusals[at], MissingBinaryError), at))
            return {}, refusals[order[0]] if order else None
        untimed = sorted(place for place, time in times.items() if time is None)
        raced = dict(zip(untimed, self._race([launches[place] for place in untimed]), strict=True))
        return {place: raced[place] if time is None else time for place, time in sorted(times.items())}, None

    def _compile(
        self, variants: Mapping[int, Variant], copies: Any, patient: bool
    ) -> Generator[tuple[int, CompileError | None], None, None]:
        """Each place as soon as it can be launched, or with the reason why it must not be."""
        needs: dict[int, list[Task | None]] = {place: [None] for place in variants}
        for place in variants if settings.may_compile() and not self._device.interpreted else ():
            try:
                needs[place] = self._tasks(variants[place], copies) or [None]
            except Exception as error:  # the launch words it, if the fault is the call's
                log.info("%s: %s is left for its launch to compile: %r", self._name, variants[place], error)
        # Variants of several launches share binaries, and a large kernel is no straggler beside a small one.
        several = any(len(each) > 1 for each in needs.values())
        numbers: dict[object, int] = {}
        tasks: dict[int, Task | None] = {}
        waiting: dict[int, set[int]] = {place: set() for place in needs}
        for place, own in needs.items():
            for task in own:
                number = numbers.setdefault(task.key if task and several else place, len(numbers))
                tasks[number] = task
                waiting[place].add(number)
        timeout, quiet = settings.compile_timeout(), settings.quiet()
        with closing(
            compile_all(self._name, tasks, timeout, patient=patient or several, quiet=quiet)
        ) as done:
            for number, lost in done:
                for place in [place for place, left in waiting.items() if number in left]:
                    waiting[place].remove(number)
                    if lost or not waiting[place]:
                        del waiting[place]
                        yield place, lost
        default_compiler().close_spare_workers()

    def _report(self, variant: Variant, lost: CompileError) -> None:
        message = f"{self._name}: passing over {variant}: {lost}"
        if isinstance(lost, StragglerError):
            log.info(message)
        else:
            warn_once(message, message)

    def _try(self, launch: Callable[[], object]) -> float | Exception | None:
        """What the first launch gives, or why the variant cannot run."""
        try:
            return self._first_launch(launch)
        except Exception as error:
            # With compiling forbidden, the choice is among the binaries that there are.
            if not (isinstance(error, MissingBinaryError) or self._is_refusal(error)):
                raise
            traceback.clear_frames(error.__traceback__)  # which would keep the copies alive
            return error.with_traceback(None)

    def _race(self, launches: Sequence[Callable[[], object]]) -> list[float]:
        """Median times, with more samples the closer a variant is to the best."""
        if not launches:
            return []
        brief = self._device.interpreted
        samples = self._sample(launches, [1 if brief else SAMPLES] * len(launches))
        for factor, most in () if brief else ROUNDS:
            best = min(map(median, samples))
            close = [min(each) <= factor * best for each in samples]
            if sum(close) < 2:
                break
            count = min(max(int(ROUND_MICROS / sum(close) / max(best, 1)), SAMPLES), most)
            more = self._sample(launches, [count * each for each in close])
            samples = [first + second for first, second in zip(samples, more, strict=True)]
        return [*map(median, samples)]

    def _sample(self, launches: Sequence[Callable[[], object]], counts: Sequence[int]) -> list[list[float]]:
        return self._timer.sample(launches, counts)

    @cached_property
    def _timer(self) -> Timer:
        return Timer(self._device, warm_up_seconds=WARM_UP_SECONDS)

    def _vote(self, variants: Sequence[Variant], places: Sequence[int]) -> dict[int, str]:
        copies = self._copies_to_vote_on()
        launches = [partial(self._launch, variants[place], copies) for place in places]
        settings = [variants[place].constants for place in places]
        wrong = find_wrong(launches, copies, settings, self.draws_random)
        return {places[index]: reason for index, reason in wrong.items()}

    def _copies_to_vote_on(self) -> Any:
        return copy_arguments(self._arguments, self._device.handle)

    def _tasks(self, variant: Variant, copies: Any) -> list[Task | None]:
        """What its launches need compiled. A process that only helps to compile has no copies."""
        raise NotImplementedError

    def _launch(self, variant: Variant, copies: Any) -> None:
        raise NotImplementedError

    def _launch_timed(self, variant: Variant, copies: Any) -> None:
        self._launch(variant, copies)

    def _first_launch(self, launch: Callable[[], object]) -> float | None:
        """This loads the binary. It gives a time only if the front end has a timer of its own."""
        launch()
        return None

    def _is_refusal(self, error: Exception) -> bool:
        return isinstance(error, CompileError)


class PlanTrials(Trials):
    """The candidates of one call of an engine."""

    def __init__(self, resolver: Resolver, problem: Problem, tensors: Sequence[Any], device: Device) -> None:
        spec = resolver.spec
        super().__init__(spec.name, dict(zip(problem.signature.tensors, tensors, strict=True)), device)
        self._problem = problem
        self._program_of = program_of = cache(lambda variant: resolver.lower(variant, problem))
        self._plan_of = cache(lambda variant: load_program(spec, program_of(variant), device))

    def measure(self, variants: Sequence[Variant]) -> Measured | None:
        """The outputs that the call leaves out are made here, so that they can be compared."""
        if is_capturing(self._device.interpreted):
            return None
        for name, layout in self._problem.layouts.items():
            if self._arguments[name] is None and not self._problem.signature.tensors[name].read:
                self._arguments[name] = torch.zeros(
                    layout.dims, dtype=torch_dtype(layout.dtype), device=self._device.handle
                )
        return super().measure(variants)

    def _tasks(self, variant: Variant, copies: Any) -> list[Task | None]:
        program = self._program_of(variant)
        return [default_compiler().task([step.request for step in program.steps], program.target)]

    def _launch(self, variant: Variant, copies: Any) -> None:
        self._plan_of(variant)(*copies.values())
