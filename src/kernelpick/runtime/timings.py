"""The times of a first call's leaders. They are stored, so that processes measure once and agree."""

import itertools
import json
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

from kernelpick import settings
from kernelpick.cache.store import digest
from kernelpick.forks import Lock
from kernelpick.runtime.stores import timings_cache
from kernelpick.variants.limits import load_json
from kernelpick.variants.template import Variant

Times: TypeAlias = Sequence[float | None]  # microseconds, or None for a variant that cannot run or is wrong
TakeTimes: TypeAlias = Callable[[], Times | None]  # gives None if it cannot measure now
T = TypeVar("T")

FORMAT = 1
TIMINGS = "timings"  # starts the key of one measurement
WAIT_SECONDS = 600  # for another process that is measuring the same
LEAST_TIMED = 3  # variants, so that two can outvote one

# Timings on one GPU would disturb each other. A thread takes this before any lock between processes.
one_at_a_time = Lock()


class Measured(NamedTuple):
    """What timing some variants on one call found."""

    times: Times
    wrong: Mapping[int, str]  # by place, how each that disagrees with the others does
    refusal: Exception | None = None  # what a launch raised, if no variant ran


class Measure(Protocol):
    """A live call, on which candidates can be tried."""

    def __call__(self, variants: Sequence[Variant], /) -> Measured | None:
        """Time and check them on copies of its arguments. Gives None if it cannot now."""

    def help_compile(self, variants: Sequence[Variant], /) -> None:
        """Take a share of their compiles, while another process measures them."""


def time_batches(
    batches: Iterator[Sequence[Variant]],
    measure: Measure,
    on_batch: Callable[[Sequence[Variant], Measured], None],
) -> dict[Variant, float | None] | None:
    """Where too few of a batch run for their results to be compared, the next is timed beside those.

    If none runs, a launch's error is raised. With no such error, the fault may be the forks', so this
    gives None, and the launch compiles its own pick.
    """
    times: dict[Variant, float | None] = {}
    refusal, enough = None, LEAST_TIMED if settings.may_compile() else 1
    for batch in batches:
        measured = measure(variants := [*filter(times.get, times), *batch])
        # Leaders are alike, so most of them may share a fault, and outvote one that is right.
        if measured and measured.wrong and (others := [*itertools.chain(*batches)]):
            measured = measure(variants := [*variants, *others])
        if measured is None:
            return None
        on_batch(variants, measured)
        times |= zip(variants, measured.times, strict=True)
        refusal = refusal or measured.refusal
        if sum(map(bool, times.values())) >= enough:
            break
    if any(times.values()):
        return times
    if refusal:
        raise refusal
    return None


def shared_times(
    conditions: Sequence[object],
    measure: TakeTimes | None,
    meanwhile: Callable[[], None] | None = None,
    *,
    store: bool = True,
) -> Times | None:
    """The times stored for these conditions, or else `measure`'s. `meanwhile` runs if another is at it."""
    times: Times | None = load(TIMINGS, conditions)
    if times is None and measure:
        with one_at_a_time, timings_cache().lock(_key(TIMINGS, conditions), WAIT_SECONDS, meanwhile):
            times = load(TIMINGS, conditions)
            if times is None and (times := measure()) and store:
                save(TIMINGS, conditions, times)
    return times


class Marks:
    """What has been timed. A mark is an empty file, which is quicker to find than an entry."""

    def __init__(self) -> None:
        self._folder = str(timings_cache().folder)  # among its value files, so that they are cleared together

    def add(self, conditions: Sequence[object]) -> None:
        self._folder = str(timings_cache().folder)  # where the times went, if the setting has changed
        with suppress(OSError):
            (file := Path(self._file(conditions))).parent.mkdir(parents=True, exist_ok=True)
            file.touch()

    def __contains__(self, conditions: Sequence[object]) -> bool:
        return os.access(self._file(conditions), os.F_OK)

    def _file(self, conditions: Sequence[object]) -> str:
        name = digest(_key("mark", conditions))
        return f"{self._folder}/{name[:2]}/{name[2:32]}"


def load(kind: str, conditions: Sequence[object]) -> Any:
    stored = timings_cache().get(_key(kind, conditions))
    return stored and load_json(stored)


def save(kind: str, conditions: Sequence[object], value: object) -> None:
    timings_cache().put(_key(kind, conditions), json.dumps(value).encode())


def by_time(times: Mapping[T, float | None]) -> dict[T, float | None]:
    """The fastest first. One that did not compile is last, not out: it may suit another specialisation."""
    return dict(sorted(times.items(), key=lambda item: item[1] or math.inf))


def _key(kind: str, conditions: Sequence[object]) -> str:
    return json.dumps([kind, FORMAT, *conditions])
