"""The function under a decorator, whichever compiler it is written for."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, TypeGuard

from kernelpick.jit.backend import CompileError, Step
from kernelpick.jit.triton_backend import live as triton_live
from kernelpick.runtime.compiling import default_compiler
from kernelpick.variants.counts import UnreadableError
from kernelpick.variants.errors import InputError, warn_once
from kernelpick.variants.target import Target

if TYPE_CHECKING:
    from kernelpick.decorated.function import PlainFunction
    from kernelpick.jit.flydsl_backend.live import LiveFunction
    from kernelpick.jit.triton_backend.dry_run import Launch

Compiled: TypeAlias = "triton_live.LiveKernel | LiveFunction"  # one binary for each config
Live: TypeAlias = "Compiled | PlainFunction"


def kind_of(wrapped: Any) -> str:
    """By its class's home, so that a Triton kernel never waits for FlyDSL to be imported."""
    homes = {each.__module__.removeprefix("kernelpick.jit.") for each in type(wrapped).__mro__}
    return "flydsl" if any(home.startswith("flydsl") for home in homes) else "triton"


def is_function(wrapped: Any) -> TypeGuard[PlainFunction]:
    """By its class's home too, so that a kernel never waits for what reads a function."""
    return type(wrapped).__module__ == "kernelpick.decorated.function"


def live_of(wrapped: Any) -> Live:
    """Raises TypeError unless this is a `triton.jit` or `flyc.jit` function, or what this made of one."""
    if is_function(wrapped):
        return wrapped
    if kind_of(wrapped) == "triton":
        return triton_live.LiveKernel(wrapped)
    from kernelpick.jit.flydsl_backend.live import LiveFunction

    return wrapped if isinstance(wrapped, LiveFunction) else LiveFunction(wrapped, default_compiler)


def calls_of(
    live: Live, args: Sequence[Any], kwargs: Mapping[str, Any], grid: Any, target: Target
) -> list[Launch]:
    """What a call that includes its config launches, with arguments that a compiler takes.

    A kernel that has a choice of its own to make is left as it is, and any other is `Compiled`.
    """
    from kernelpick.jit.triton_backend.dry_run import Launch

    if not is_function(live):
        return [Launch(live, args, kwargs, grid)]
    try:
        (run,) = live.dry_runs(live.values(args, kwargs), [{}], target)
    except UnreadableError as error:
        raise InputError(f"cannot read {error}") from error
    return [*map(compilable, run.calls)]


def compilable(call: Launch) -> Launch:
    """One of a dry run's."""
    kernel, (args, kwargs) = call.kernel, call.arguments
    if kind_of(kernel) == "flydsl":
        from kernelpick.jit.flydsl_backend.within import live_function

        kernel = live_function(kernel, default_compiler)
        args, kwargs = kernel.plain(args, dict(kwargs), any_stream=True)
    return call._replace(kernel=kernel, args=args, kwargs=kwargs)


def chooses(call: Launch) -> bool:
    return not (isinstance(call.kernel, triton_live.LiveKernel) or kind_of(call.kernel) == "flydsl")


def step_of(call: Launch, target: Target) -> Step:
    return Step(
        call.kernel.function.__name__, call.kernel.request(call.args, call.kwargs, target), call.grid, ()
    )


def is_refusal(error: BaseException, name: str, *, on_copies: bool) -> bool:
    """Whether a config failed before it could run, so that another may be tried. A likely bug is reported."""
    refused = triton_live.is_refusal(error, on_copies=on_copies)
    if refused and not triton_live.is_expected(error):
        cause = str(error.__cause__ or error).strip().rpartition("\n")[2]
        warn_once(
            (name, cause), f"{name}: passing over a config that does not compile, which may be a bug: {cause}"
        )
    return refused or isinstance(error, CompileError)
