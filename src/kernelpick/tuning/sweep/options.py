"""A sweep's options, and reading its budget."""

import math
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

import pandas as pd

from kernelpick.variants.errors import InputError


@dataclass(frozen=True)
class SweepOptions:
    """How a sweep searches and measures, and what it does with the timings."""

    budget: float = math.inf  # seconds on a device, or rows of a table
    strategy: Literal["guided", "random"] = "guided"
    seed: int = 0
    samples: int = 5  # timings of each of a problem's fastest variants
    timeout: float = 20.0  # seconds after which a launch has hung
    dask: str | None = None  # a scheduler's address, or "local"
    time: str = "time_us"  # the name of the column of times
    adds_large: bool = False  # the host module's large problems, where they get binaries of their own
    fit: bool = True
    install: bool = True
    force: bool = False


def read_seconds(text: str) -> float:
    """`90s`, `5m`, `1.5h`, or `all` for no limit."""
    if (plain := text.strip().lower()) == "all":
        return math.inf
    with suppress(ValueError, OverflowError):
        seconds = pd.Timedelta(f"0{plain}").total_seconds()
        # pandas takes "5" as nanoseconds, and "1,5h" as 15 hours.
        if seconds and re.fullmatch(r"([0-9]*\.?[0-9]+ *[a-z]+ *)+", plain):
            return seconds
    raise InputError(f"the budget {text!r} is not a time; write 90s, 5m or 1.5h, or 'all' for every variant")


def read_rows(text: str, available: int) -> int:
    """`10%` of the rows of a table, `5000` of them, or `all`."""
    if (plain := text.strip().lower()) == "all":
        plain = "100%"
    match = re.fullmatch(r"([0-9]*\.?[0-9]+) *(%?)", plain)
    if not match or not 0 < float(match[1]) <= (100 if match[2] else math.inf):
        raise InputError(f"the budget {text!r} is not a share of the table; write 10%, or a number of rows")
    rows = float(match[1]) * available / 100 if match[2] else float(match[1])
    return min(max(round(rows), 1), available)
