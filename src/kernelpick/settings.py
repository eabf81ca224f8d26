"""Settings. Each is read from the environment when it is used, so none is fixed at import."""

import math
import os
from pathlib import Path

from kernelpick.variants.errors import InputError


def cache_dir() -> Path:
    if chosen := os.environ.get("KERNELPICK_CACHE_DIR"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "kernelpick")  # noqa: PTH111


def model_dir() -> Path:
    """Where sweeps install models. These take precedence over the ones that an engine ships."""
    chosen = os.environ.get("KERNELPICK_MODEL_DIR")
    return Path(chosen).expanduser().absolute() if chosen else cache_dir() / "models"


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
