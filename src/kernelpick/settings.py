"""Settings. Each is read from the environment when it is used, so none is fixed at import."""

import math
import os
import re
from collections.abc import Container, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path

from kernelpick.variants.errors import InputError

_SWITCH = {"": False, "0": False, "false": False, "1": True, "true": True}
_path = lru_cache(Path)  # parsing one and hashing it again would be a tenth of a ranking
# What is set, for a call at a new shape: `os.environ` takes a microsecond to say that a name is not.
_SET: Container[bytes] = vars(os.environb)["_data"]


@contextmanager
def replaced(**values: str) -> Iterator[None]:
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            os.environ.pop(name, None)
        os.environ.update(before)


def _folder(text: str) -> Path:
    return _path(os.path.expanduser(text)).absolute()  # noqa: PTH111 (Path's raises for an unknown user)


def cache_dir() -> Path:
    if chosen := os.environ.get("KERNELPICK_CACHE_DIR"):
        return _folder(chosen)
    return _path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "kernelpick")  # noqa: PTH111


def data_dir() -> Path:
    """Where measurements are kept. They cannot be made again without a GPU, and cleaners empty ~/.cache."""
    from kernelpick.cache.carry import carry_over

    if os.environ.get("KERNELPICK_CACHE_DIR"):
        return cache_dir()
    home = os.environ.get("XDG_DATA_HOME") or os.path.expanduser("~/.local/share")  # noqa: PTH111
    return carry_over(cache_dir(), _path(home, "kernelpick").absolute())


def model_dir() -> Path:
    """Where sweeps install models. These take precedence over the ones that an engine ships."""
    chosen = os.environ.get("KERNELPICK_MODEL_DIR")
    return _folder(chosen) if chosen else data_dir() / "models"


def record_dir() -> Path | None:
    chosen = b"KERNELPICK_RECORD" in _SET and os.environ.get("KERNELPICK_RECORD")
    return _folder(chosen) if chosen else None


def compile_timeout() -> float:
    text = os.environ.get("KERNELPICK_COMPILE_TIMEOUT") or "120"
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds <= 86400:
        raise InputError(
            f"KERNELPICK_COMPILE_TIMEOUT is {text!r}; set it to a number of seconds, up to 86400"
        )
    return seconds


def bundle_dirs() -> tuple[Path, ...]:
    named = os.environ.get("KERNELPICK_BUNDLE", "").split(os.pathsep)
    return tuple(_folder(each) for each in named if each)


def may_compile() -> bool:
    return not switch("KERNELPICK_NO_COMPILE")


def quiet() -> bool:
    return switch("KERNELPICK_QUIET")


def cache_size() -> int | None:
    return _size("KERNELPICK_CACHE_SIZE")


def max_workspace() -> int | None:
    return _size("KERNELPICK_MAX_WORKSPACE")


def _size(name: str) -> int | None:
    text = os.environ.get(name, "").strip()
    return read_size(name, text) if text else None


def read_size(name: str, text: str) -> int:
    from pydantic import ByteSize, TypeAdapter, ValidationError

    # pydantic ignores what follows a match, and so would read "1,5GiB" as one byte.
    if re.fullmatch(r"[0-9]{1,18}|[0-9]{1,18}(\.[0-9]+)? ?[A-Za-z]+", text):
        with suppress(ValidationError):
            return int(TypeAdapter(ByteSize).validate_python(text))
    raise InputError(f"{name} is {text!r}; set it to a number of bytes, such as 0, 65536 or 32MiB")


def switch(name: str) -> bool:
    text = os.environ.get(name, "").strip()
    if text.lower() not in _SWITCH:
        raise InputError(f"{name} is {text!r}; set it to 1 or 0")
    return _SWITCH[text.lower()]


def mode() -> str | None:
    if b"KERNELPICK_MODE" not in _SET:
        return None
    chosen = os.environ.get("KERNELPICK_MODE") or None
    if chosen not in (None, "predict", "measure"):
        raise InputError(f"KERNELPICK_MODE is {chosen!r}; set it to 'predict' or 'measure', or unset it")
    return chosen


def tuning() -> bool:
    """Whether this process runs under `kernelpick tune`, and so times every config at each new problem."""
    return os.environ.get("KERNELPICK_TUNE") == "1"


def most_tuned_problems() -> int:
    """How many problems of one kernel a process times."""
    text = os.environ.get("KERNELPICK_TUNE_PROBLEMS") or "500"
    if not text.isdecimal():
        raise InputError(f"KERNELPICK_TUNE_PROBLEMS is {text!r}; set it to a whole number, such as 500")
    return int(text)
