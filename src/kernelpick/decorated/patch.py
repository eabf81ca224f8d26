"""Taking over the autotuners of code that cannot be edited."""

from collections.abc import Callable
from functools import partial
from typing import Any

from kernelpick import settings
from kernelpick.decorated.recording import record_plain_kernels
from kernelpick.decorated.runner import Runner
from kernelpick.decorated.untouched import report_untouched
from kernelpick.forks import Lock
from kernelpick.jit.triton_backend.live import Autotuner
from kernelpick.jit.triton_backend.user_kernels import name_of
from kernelpick.runtime.compiling import serve_from_bundles

_RUNNER = "_kernelpick_runner"
_guard = Lock()
_triton_run, _triton_on_grid = Autotuner.run, Autotuner.__getitem__


def patch_triton() -> None:
    """Make every `triton.autotune` kernel choose as `kernelpick.autotune` does, whenever it was defined.

    Subclasses of Triton's `Autotuner` follow, as long as their `run` ends in its. Kernels with no
    autotuner are recorded, and served from bundles.
    """
    Autotuner.run, Autotuner.__getitem__ = _run, _on_grid
    Autotuner.best_config = property(_get_best_config, _set_best_config)
    serve_from_bundles()
    if settings.record_dir():
        record_plain_kernels()


def _on_grid(self: Any, grid: Any) -> Callable[..., Any]:
    """`kernel[grid]`, which goes round `run` where that would only pass the call on."""
    own = self.__dict__
    runner = own.get(_RUNNER)
    if runner and type(self).run is _run and "run" not in own and "best_config" not in own:
        return partial(runner.on_grid, grid)
    launch: Callable[..., Any] = _triton_on_grid(self, grid)
    return launch


def _run(self: Any, *args: Any, **kwargs: Any) -> Any:
    try:
        runner = self.__dict__[_RUNNER]
    except KeyError:
        runner = _attach(self)
    if runner is None:
        return _triton_run(self, *args, **kwargs)
    self.__dict__.pop("best_config", None)
    if kwargs.get("warmup") is False:  # as `runner.run`, without passing the arguments on once more
        del kwargs["warmup"]
        return runner.on_grid(kwargs.pop("grid"), *args, **kwargs)
    return runner.run(*args, **kwargs)


def _attach(autotuner: Any) -> Runner | None:
    with _guard:
        if _RUNNER not in vars(autotuner):
            try:
                if type(autotuner)._bench is not Autotuner._bench:
                    raise TypeError("it times its configs in a way of its own")
                runner: Runner | None = Runner(autotuner)
            except TypeError as error:
                runner = None
                report_untouched(name_of(autotuner.base_fn), str(error))
            setattr(autotuner, _RUNNER, runner)
        found: Runner | None = getattr(autotuner, _RUNNER)
        return found


def _get_best_config(self: Any) -> Any:
    runner = vars(self).get(_RUNNER)
    config = vars(self).get("best_config") or (runner and runner.best_config)
    if config is None:
        raise AttributeError("best_config is set by a launch")
    return config


def _set_best_config(self: Any, config: Any) -> None:
    vars(self)["best_config"] = config
