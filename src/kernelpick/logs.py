"""The log of picks."""

import logging
from functools import cache

from kernelpick import settings
from kernelpick.variants.template import Variant

log = logging.getLogger("kernelpick")


def log_pick(engine: str, problem: object, variant: Variant, source: str) -> None:
    log.debug("%s: %s -> %s (%s), source: %s", engine, problem, variant, variant.id, source)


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
