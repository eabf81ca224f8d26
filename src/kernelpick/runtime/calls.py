"""The log of picks, and the record of calls."""

import itertools
import json
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from kernelpick import settings
from kernelpick.cache.files import append_line
from kernelpick.heuristics.pick.rules import PickOptions
from kernelpick.variants.engine import EngineSpec
from kernelpick.variants.errors import InputError, NewerFormatError, check_format, warn_once
from kernelpick.variants.limits import load_json
from kernelpick.variants.problem import Layout, Problem, Signature
from kernelpick.variants.template import Variant

FORMAT = 1  # of a recorded call
CALLS = ".calls"
HOW_TO_RECORD = "run the program with KERNELPICK_RECORD=DIR, and give --calls DIR"

log = logging.getLogger("kernelpick")


def log_pick(engine: str, problem: object, variant: Variant, source: str) -> None:
    log.debug("%s: %s -> %s (%s), source: %s", engine, problem, variant, variant.id, source)


def record_call(engine: EngineSpec, problem: Problem, options: PickOptions) -> None:
    """If KERNELPICK_RECORD names a folder, add a line for `sweep --problems` and one for `--calls`."""
    if folder := settings.record_dir():
        layouts = {name: layout._asdict() for name, layout in problem.layouts.items()}
        _append(folder, engine.name, ".jsonl", json.dumps(problem.values, default=str))
        call = {
            "problem": problem.declared_values,
            "layouts": layouts,
            "wishes": options_to_record(engine, options),
        }
        shipped = engine.name.startswith("kernelpick:")
        record_line(engine.name, call if shipped else call | {"folder": str(engine.folder)})


def record_line(name: str, call: Mapping[str, object]) -> None:
    """Add an engine's or a kernel's call to the record."""
    if folder := settings.record_dir():
        _append(folder, name, CALLS, json.dumps({"format": FORMAT, "engine": name, **call}, default=str))


def options_to_record(engine: EngineSpec, options: PickOptions) -> dict[str, object]:
    return {
        "variant": options.variant.id if isinstance(options.variant, Variant) else options.variant,
        "knobs": options.knob_values(engine),
        "max_workspace": options.max_workspace,
        "batch_invariant": options.batch_invariant,
    }


def recorded_options(line: Mapping[str, Any]) -> PickOptions:
    """A False is the default, and leaves the choice to the environment."""
    return PickOptions(**{name: each for name, each in line["wishes"].items() if each is not False})


def recorded_problem(line: Mapping[str, Any], signature: Signature) -> tuple[Problem, PickOptions]:
    """Of an engine's call."""
    try:
        layouts = {
            name: Layout(**each | {"dims": tuple(each["dims"]), "strides": tuple(each["strides"])})
            for name, each in line["layouts"].items()
        }
        return signature.problem(line["problem"], layouts), recorded_options(line)
    except (InputError, LookupError, TypeError, AttributeError) as error:
        raise InputError(f"{line['place']} does not fit {line['engine']} ({error}); record again") from None


def read_calls(folders: Sequence[Path]) -> dict[str, list[Any]]:
    """The distinct lines of each engine or kernel, by its name. Each gains its `place`, for messages."""
    found: dict[str, list[Any]] = {}
    for folder in folders:
        if not (files := sorted(folder.glob(f"*{CALLS}"))):
            raise InputError(
                f"{folder} has no recorded calls; run the program with KERNELPICK_RECORD={folder}"
            )
        for line in itertools.chain.from_iterable(map(_lines, files)):
            found.setdefault(line["engine"], []).append(line)
    return found


def _lines(file: Path) -> Iterator[dict[str, Any]]:
    seen = set()
    for number, text in enumerate(file.read_bytes().splitlines(), 1):
        if text in seen or not text.strip():
            continue
        seen.add(text)
        place = f"{file}, line {number}"
        try:
            line = load_json(text)
            check_format(place, line["format"], FORMAT)
            if "problem" not in line and not _is_launch(line):
                raise ValueError("it is neither an engine's call nor a kernel's")
            yield line | {"engine": str(line["engine"]), "place": place}
        except NewerFormatError:
            raise
        except (ValueError, LookupError, TypeError):  # a process was killed as it wrote
            warn_once(place, f"ignoring {place}, which is damaged")


def _is_launch(line: Any) -> bool:
    match {"launched": {"arch": "", "device": "", "source": None}} | line:
        case {
            "kernel": {"file": str()},
            "args": list(),
            "kwargs": dict(),
            "launched": {"arch": _, "device": _, "source": _},
        }:
            return all(isinstance(read, dict) for read, _ in line["grids"])
    return False


def _append(folder: Path, name: str, suffix: str, line: str) -> None:
    """A line that the file has is not written again."""
    file = folder / (re.sub("[:/]", "-", name) + suffix)
    recorded, key = _recorded(file), hash(line.encode())
    try:
        if key not in recorded:
            append_line(file, line)
            recorded.add(key)
    except OSError as error:
        warn_once(folder, f"cannot record calls in {file}: {error.strerror}")


@cache
def _recorded(file: Path) -> set[int]:
    """The hashes of the file's lines: those of earlier runs, to which this process adds its own."""
    with suppress(OSError), file.open("rb") as lines:
        return {hash(line.rstrip()) for line in lines}
    return set()


def show_if_asked() -> None:
    """Send the log to stderr, if KERNELPICK_LOG says so."""
    if settings.switch("KERNELPICK_LOG"):
        _show()


@cache
def _show() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("kernelpick: %(message)s"))
    log.addHandler(handler)
    log.setLevel(logging.DEBUG)
    log.propagate = False  # or a program with handlers of its own would show each line twice
