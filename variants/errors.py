"""The errors and warnings that kernelpick raises on purpose."""

import difflib
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class KernelpickError(Exception):
    """The work failed. The message is written for the user."""


class InputError(KernelpickError, ValueError):
    """A file, argument or tensor is not acceptable."""


class NewerFormatError(InputError):
    """A later release wrote this file. It is not damaged, and must not be cleared away."""


class NoVariantError(KernelpickError):
    """No variant of the engine can run this problem on this target."""


class KernelpickWarning(UserWarning):
    """Something is wrong, and kernelpick carries on with a slower or less informed choice."""


_warned: set[object] = set()


def warn(message: str, stacklevel: int = 2) -> None:
    """Issue a KernelpickWarning. `stacklevel` counts from the caller, as in `warnings.warn`."""
    warnings.warn(message, KernelpickWarning, stacklevel=stacklevel + 1)


def warn_once(about: object, message: str) -> None:
    """Warn, unless this process has already warned about the same thing."""
    if about not in _warned:
        _warned.add(about)
        warn(message, stacklevel=3)


@contextmanager
def refusing_unwritable(path: object, fix: str = "name another folder") -> Iterator[None]:
    """For checks before the work starts, when an output that cannot be written is bad input."""
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}; {fix}") from None


def check_format(what: object, found: object, ours: int) -> None:
    """Raise unless this release can read the format version that a stored file gives."""
    if type(found) is not int or found < 1:
        raise InputError(f"{what} is damaged: its format is {found!r}")
    if found > ours:
        raise NewerFormatError(
            f"{what} has format {found}; this kernelpick reads format {ours}, so upgrade it"
        )


def suggest(name: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name: the likely intention, or else the choices."""
    choices = sorted(known)
    if close := closest(name, choices):
        return f"did you mean {close!r}?"
    return f"choose from {', '.join(choices)}" if choices else "there is nothing to choose from"


def closest(name: str, known: Iterable[str], likeness: float = 0.6) -> str | None:
    """The known name that this is likely a misspelling of."""
    spellings = {each.lower(): each for each in sorted(known)}
    close = difflib.get_close_matches(name[:200].lower(), spellings, 1, likeness)
    return spellings[close[0]] if close else None


def listing(names: Iterable[object], most: int = 8) -> str:
    """Join names for a message, and cut the list short if it is long."""
    shown = list(map(str, names))
    return ", ".join(shown[:most]) + (f" and {len(shown) - most:,} more" if len(shown) > most else "")
