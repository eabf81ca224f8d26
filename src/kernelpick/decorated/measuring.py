"""Launching a decorated kernel's candidates on copies, with its autotuner's hooks and timer."""

import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import cache, partial
from statistics import median
from typing import Any, cast

import torch

from kernelpick import settings
from kernelpick.decorated.call import Call
from kernelpick.decorated.live import Compiled, Live, is_refusal, kind_of
from kernelpick.decorated.space import Space
from kernelpick.jit.device import Device
from kernelpick.jit.fingerprint import draws_random
from kernelpick.jit.parallel import Task
from kernelpick.jit.triton_backend.autotuner import replacing_benchmarker, waits_for_other_ranks
from kernelpick.runtime.compiling import default_compiler, naming_a_miss
from kernelpick.runtime.measuring import Trials
from kernelpick.runtime.timings import Measured
from kernelpick.variants.template import Variant

SAMPLES_IN_STEP = 25  # where ranks must call the user's timer equally often, so once for each config

_wrappers: set[int] = set()  # the ids of users' timers that were seen to call Triton's default


class KernelTrials(Trials):
    """The candidates of one call of a decorated kernel.

    A user's timer may only wrap Triton's default, as fla's does, which takes 125 ms for each config. Then
    ours takes the default's place.
    """

    is_empty = False  # its grid is, so its times would be noise
    is_nested = False  # within the timing of the same key, for which it would wait
    seconds: float | None = None  # that measuring took

    def __init__(self, autotuner: Any, live: Live, space: Space, call: Call, device: Device) -> None:
        self._autotuner, self._live, self._space, self._call = autotuner, live, space, call
        self._positional = [*call.names[: call.star], *map(str, range(len(call.args)))][: len(call.args)]
        self._hooked: Any = None  # the copies that the user's hooks act on
        arguments = {**dict(zip(self._positional, call.args, strict=True)), **call.kwargs}
        super().__init__(space.spec.name, arguments, device)
        self._in_step, self._is_wrapped = waits_for_other_ranks(autotuner), False
        self.patient = settings.tuning() or self._in_step
        # Any other timer measures at the first launch, which compiles would disturb.
        self.overlaps = not autotuner._do_bench or (
            id(autotuner._do_bench) in _wrappers and not self._in_step
        )

    def measure(self, variants: Sequence[Variant]) -> Measured | None:
        with suppress(Exception):  # the launch words the error
            self.is_empty = self._has_no_work(variants[0])
        if self.is_empty:
            return None
        start = time.monotonic()
        # Ranks must launch equally often, and random inputs must not reach memory that no copy redirects.
        self.votes = not (self._in_step or self._follows_addresses(variants[0]))
        self.draws_random = self._draws_random()
        # A kernel may reach these through a table of addresses, which no copy redirects.
        named = map(self._call.named.get, (*self._autotuner.restore_value, *self._autotuner.reset_to_zero))
        kept = [(tensor, tensor.detach().clone()) for tensor in named if isinstance(tensor, torch.Tensor)]
        try:
            return super().measure(variants)
        finally:
            self._hooked, self.seconds = None, time.monotonic() - start
            for tensor, before in kept:
                if not torch.equal(tensor, before):
                    tensor.detach().copy_(before)

    def _has_no_work(self, variant: Variant) -> bool:
        call = self._call
        return 0 in call.grid_for(
            self._live.values(call.args, {**call.kwargs, **self._space.choice(variant).kwargs})
        )

    def _draws_random(self) -> bool:
        return kind_of(self._autotuner.fn) == "triton" and draws_random(self._autotuner.fn)

    def _follows_addresses(self, variant: Variant) -> bool:
        tables = (
            getattr(each, "dtype", None) in (torch.int64, torch.uint64)
            for each in self._call.tensors.values()
        )
        return any(tables) and "pointer_type" in self._names_in_kernels(variant)

    def _names_in_kernels(self, variant: Variant) -> Collection[str]:
        names: Collection[str] = self._live.function.__code__.co_names
        return names

    def _tasks(self, variant: Variant, copies: Any) -> list[Task | None]:
        choice = self._space.choice(variant)
        if choice.config.pre_hook:  # it may set a descriptor's block
            if copies is None:
                return []
            choice.config.pre_hook({**copies, **choice.kwargs})
        live = cast(Compiled, self._live)
        return [live.task(*self._call_of(variant, copies or self._arguments), default_compiler())]

    def _first_launch(self, launch: Callable[[], object]) -> float | None:
        """The user's timer sees even the first launch, since it may guard what that one changes."""
        if not self._autotuner._do_bench:
            return super()._first_launch(launch)
        micros = self._by_own_timer(launch, SAMPLES_IN_STEP if self._in_step else 0)
        return None if self._is_wrapped and not self._in_step else micros

    def _sample(self, launches: Sequence[Callable[[], object]], counts: Sequence[int]) -> list[list[float]]:
        if not self._is_wrapped:
            return super()._sample(launches, counts)
        pairs = zip(launches, counts, strict=True)
        return [[self._by_own_timer(launch, count)] * count if count else [] for launch, count in pairs]

    def _vote(self, variants: Sequence[Variant], places: Sequence[int]) -> dict[int, str]:
        """Within a wrapper, which may undo what launches leave behind: fla's frees the stack of a spill."""
        vote = cache(partial(super()._vote, variants, places))
        if self._is_wrapped:
            self._by_own_timer(vote, 0)
        return vote()

    def _by_own_timer(self, launch: Callable[[], object], samples: int) -> float:
        """If it calls Triton's default, that launches once and then takes this many samples."""

        def default(launch: Callable[[], object]) -> float:
            self._is_wrapped = True
            _wrappers.add(id(timer))
            launch()
            return median(self._timer.sample([launch], [samples])[0]) if samples else 1.0

        timer = self._autotuner._do_bench
        has_driver = kind_of(self._autotuner.fn) == "triton" and not self._device.interpreted
        with replacing_benchmarker(default) if has_driver else nullcontext():
            millis = timer(launch, quantiles=(0.5, 0.2, 0.8))
        return 1000 * float(millis[0] if isinstance(millis, Sequence) else millis)

    def _launch_timed(self, variant: Variant, copies: Any) -> None:
        """Triton's default hooks are not used, since they fail on an optional tensor that is None."""
        autotuner, given = self._autotuner, {name: each for name, each in copies.items() if each is not None}
        if autotuner.user_defined_pre_hook or autotuner.user_defined_post_hook:
            self._hooked = copies
        with self._hooks(variant, copies):
            kept = [(given[name], given[name].clone()) for name in autotuner.restore_value if name in given]
            for name in () if autotuner.user_defined_pre_hook else given.keys() & autotuner.reset_to_zero:
                given[name].zero_()
            self._run(variant, copies)
        for tensor, before in kept:
            tensor.copy_(before)

    def _copies_to_vote_on(self) -> Any:
        copies = super()._copies_to_vote_on()
        for name in self._autotuner.reset_to_zero:
            if copies.get(name) is not None:
                copies[name].zero_()
        return copies

    def _launch(self, variant: Variant, copies: Any) -> None:
        """As the real launch. The autotuner's hooks would undo its result, so they get the other copies."""
        with self._hooks(variant, copies):
            self._run(variant, copies)

    @contextmanager
    def _hooks(self, variant: Variant, copies: Any) -> Iterator[None]:
        autotuner, choice, failure = self._autotuner, self._space.choice(variant), None
        if choice.config.pre_hook:
            choice.config.pre_hook({**copies, **choice.kwargs})
        arguments = {**(self._hooked or {}), **choice.kwargs}
        if autotuner.user_defined_pre_hook:
            autotuner.pre_hook(arguments)
        try:
            yield
        except Exception as error:
            failure = error
            raise
        finally:
            if autotuner.user_defined_post_hook:
                autotuner.post_hook(arguments, exception=failure)

    def _run(self, variant: Variant, copies: Any) -> None:
        args, kwargs = self._call_of(variant, copies)
        with naming_a_miss(variant, "measuring"):
            self._autotuner.fn.run(*args, grid=self._call.grid, warmup=False, **kwargs)

    def _call_of(self, variant: Variant, copies: Any) -> tuple[list[Any], dict[str, Any]]:
        kwargs = {name: copies[name] for name in self._call.kwargs} | dict(self._space.choice(variant).kwargs)
        return [copies[name] for name in self._positional], kwargs

    def _is_refusal(self, error: Exception) -> bool:
        return is_refusal(error, self._space.spec.name, on_copies=True)
