"""The variants that gave a wrong result. They are kept apart from models, since there may be no model."""

import json
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from kernelpick.cache import file_lock
from kernelpick.cache.files import replace_file
from kernelpick.jit.backend import INTERPRETER
from kernelpick.runtime.models import installed_path
from kernelpick.runtime.timings import Measured
from kernelpick.runtime.winners import problem_text
from kernelpick.variants.descriptors.files import read_json
from kernelpick.variants.engine import EngineSpec
from kernelpick.variants.errors import InputError, check_format, warn, warn_once
from kernelpick.variants.problem import Problem
from kernelpick.variants.template import Metadata, Variant

FORMAT = 1
SUFFIX = ".rejected.json"


class Rejection(NamedTuple):
    """A faulty variant, and where it failed."""

    variant: Metadata
    reason: str
    kernels: str  # the digest of the source
    problem: Metadata | None = None
    device: str | None = None

    def is_due(self, problem: Problem, kernels: str) -> bool:
        """Whether this is the problem that it failed on, and the source has changed since."""
        same = self.problem is not None and problem_text(self.problem) == problem_text(problem.values)
        return same and kernels != self.kernels


class Check(NamedTuple):
    """What comparing some variants' results found."""

    kernels: str
    faulty: Iterable[tuple[Metadata, str]]  # with the reasons
    passed: Iterable[Metadata]
    problem: Metadata | None = None
    device: str | None = None

    def applied_to(self, engine: EngineSpec, earlier: Sequence[Rejection]) -> list[Rejection]:
        """A rejection ends when its variant passes with edited source, on the problem that it failed."""

        def key_of(row: Metadata) -> str:
            """The id, if there still is one, since a new field with a default changes only the row."""
            variant = engine.find(row, {})
            return variant.id if variant else problem_text(row)

        def is_cleared(each: Rejection) -> bool:
            if self.device == INTERPRETER and each.device not in (None, INTERPRETER):
                return False  # the interpreter cannot show what a GPU does
            same = each.problem is None or problem_text(each.problem) == problem_text(self.problem or {})
            return same and each.kernels != self.kernels and key_of(each.variant) in passed

        passed = set(map(key_of, self.passed))
        found = [
            Rejection(dict(row), why, self.kernels, self.problem, self.device) for row, why in self.faulty
        ]
        kept = [each for each in earlier if not is_cleared(each)]
        latest = {(key_of(each.variant), problem_text(each.problem or {})): each for each in (*kept, *found)}
        return [*latest.values()]


class Rejections:
    """Those that a process knows of, for one engine on one arch."""

    def __init__(
        self,
        engine: EngineSpec,
        arch: str,
        sources: Callable[[], Sequence[str]],
        on_change: Callable[[], None],
    ) -> None:
        self._engine, self._arch, self._sources, self._on_change = engine, arch, sources, on_change
        self.known = read_rejections(engine, arch, sources)

    def reload(self) -> None:
        """Adds what other processes have stored."""
        stored = read_rejections(self._engine, self._arch, self._sources)
        self.replace([*stored, *(each for each in self.known if each not in stored)])

    def replace(self, found: list[Rejection]) -> None:
        if found != self.known:
            self.known = found
            self._on_change()

    def learn(
        self, problem: Problem, device: str | None, variants: Sequence[Variant], measured: Measured
    ) -> None:
        """From a live call's comparison of results."""
        right = [variant for variant, time in zip(variants, measured.times, strict=True) if time]
        wrong = []
        for place, reason in measured.wrong.items():
            # The fault is the source's, unless the same constexprs passed with other compiler options.
            siblings = [*variants[place].siblings()]
            wrong += [
                (each.row, reason) for each in ([variants[place]] if {*siblings} & {*right} else siblings)
            ]
            fault = f"rejecting {variants[place]}, which gives a wrong result: {reason}"
            warn(f"{self._engine.name}: {fault}. The problem is {problem}", stacklevel=1)
        if wrong or (self.known and len(right) > 1):
            passed = [each.row for variant in right for each in variant.siblings()]
            check = Check(self._sources()[0], wrong, passed, problem.values, device)
            self.replace(check.applied_to(self._engine, self.known))
            store_or_warn(self._engine, self._arch, check)


def read_rejections(
    engine: EngineSpec, arch: str, sources: Callable[[], Sequence[str]] = tuple
) -> list[Rejection]:
    """This arch's, and the interpreter's: what that finds is a fault of the source, on any GPU.

    A rejection that other source ended still binds its own: an edit may be undone, and the kernels of one
    factory share a name.
    """
    own, found = _path(engine, arch), []
    with suppress(OSError):
        for path in sorted(own.parent.glob(f"*{SUFFIX}")):
            try:
                entries = read_file(path) + [it for it in read_file(path, "ended") if it.kernels in sources()]
                found += [each for each in entries if path == own or each.device == INTERPRETER]
            except InputError as error:
                warn_once(path, f"variants that were found faulty may be picked: {error}")
    return found


def rejected_variants(engine: EngineSpec, arch: str) -> list[Variant]:
    return [variant for each in read_rejections(engine, arch) if (variant := engine.find(each.variant, {}))]


def store_or_warn(engine: EngineSpec, arch: str, check: Check) -> None:
    """For a live call, which must go on."""
    try:
        store(engine, arch, check)
    except (InputError, OSError) as error:
        warn_once((engine.name, arch), f"other processes may pick a faulty variant of {engine.name}: {error}")


def store(engine: EngineSpec, arch: str, check: Check) -> None:
    path = _path(engine, arch)
    if check.faulty or path.exists():
        with file_lock(path.with_suffix(".lock"), timeout=60):
            earlier = read_file(path)
            if (now := check.applied_to(engine, earlier)) != earlier:
                ended = [each for each in earlier if each not in now and each.kernels != check.kernels]
                parts = {"rejected": now, "ended": read_file(path, "ended") + ended}
                entries = {name: [each._asdict() for each in part] for name, part in parts.items()}
                replace_file(path, json.dumps({"format": FORMAT, **entries}, indent=1))


def _path(engine: EngineSpec, arch: str) -> Path:
    return installed_path(engine, arch).with_suffix(SUFFIX)


def read_file(path: Path, part: str = "rejected") -> list[Rejection]:
    if not os.path.exists(path):  # noqa: PTH110 (Path.exists raises in a folder that cannot be searched)
        return []
    match read_json(path):
        case {"format": version} as document:
            check_format(path, version, FORMAT)
            with suppress(TypeError, KeyError, ValueError):
                return list(map(_rejection, ({"ended": []} | document)[part]))
    raise InputError(f"{path} is damaged; delete it, and sweep or tune again")


def _rejection(entry: Mapping[str, Any]) -> Rejection:
    variant, problem = dict(entry["variant"]), entry.get("problem")
    return Rejection(
        variant, entry.get("reason", ""), entry["kernels"], problem and dict(problem), entry.get("device")
    )
