"""The log of picks, and the record of problems."""

import json
import logging
import warnings
from functools import cache

from kernelpick import settings
from kernelpick.variants.errors import KernelpickWarning
from kernelpick.variants.problem import Problem
from kernelpick.variants.template import Variant

log = logging.getLogger("kernelpick")


def log_pick(engine: str, problem: object, variant: Variant, source: str) -> None:
    log.debug("%s: %s -> %s (%s), source: %s", engine, problem, variant, variant.id, source)


def record_problem(engine: str, problem: Problem) -> None:
    """Add a line that `sweep --problems` reads, if KERNELPICK_RECORD names a folder."""
    if folder := settings.record_dir():
        try:
            folder.mkdir(parents=True, exist_ok=True)
            # One short write, so that processes may share the file.
            with (folder / f"{engine.replace(':', '-')}.jsonl").open("a", encoding="utf-8") as file:
                file.write(json.dumps(problem.values) + "\n")
        except OSError as error:
            warnings.warn(
                f"cannot record calls in {folder}: {error.strerror}", KernelpickWarning, stacklevel=1
            )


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
