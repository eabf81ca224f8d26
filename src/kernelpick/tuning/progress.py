"""Showing the progress of long work on stderr."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress

LOG_SECONDS = 30  # between lines of progress, where there is no terminal to draw a bar on


def progress_bar() -> Progress:
    """It is shown only in a terminal, and removed when the work is done."""
    console = Console(stderr=True, highlight=False)
    return Progress(console=console, transient=True, disable=not console.is_terminal)


@contextmanager
def showing_progress(total: float) -> Iterator[Callable[[float, str], None]]:
    """Gives a function of how much is done and a description."""
    logged, known = time.monotonic(), math.isfinite(total)

    def show(done: float, line: str) -> None:
        nonlocal logged
        bar.update(task, completed=done, description=line)
        if bar.disable and time.monotonic() - logged > LOG_SECONDS:
            logged = time.monotonic()
            bar.console.print(f"{line}, {bar.tasks[0].percentage:.0f}% done" if known else line)

    with progress_bar() as bar:
        task = bar.add_task("compiling", total=total if known else None)
        yield show
