"""The function under a decorator, whichever compiler it is written for."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from kernelpick.decorated.function import PlainFunction
from kernelpick.jit.backend import CompileError, Step
from kernelpick.jit.triton_backend import live as triton_live
from kernelpick.runtime.compiling import default_compiler
from kernelpick.variants.counts import UnreadableError
from kernelpick.variants.errors import InputError, warn_once
from kernelpick.variants.target import Target

if TYPE_CHECKING:
    from kernelpick.jit.flydsl_backend.live import LiveFunction

Compiled: TypeAlias = "triton_live.LiveKernel | LiveFunction"  # one binary for each config
Live: TypeAlias = "Compiled | PlainFunction"


def kind_of(wrapped: Any) -> str:
    """By its class's home, so that a Triton kernel never waits for FlyDSL to be imported."""
    homes = {each.__module__.removeprefix("kernelpick.jit.") for each in type(wrapped).__mro__}
    return "flydsl" if any(home.startswith("flydsl") for home in homes) else "triton"


def live_of(wrapped: Any) -> Live:
    """Raises TypeError unless this is a `triton.jit` or `flyc.jit` function, or what this made of one."""
    if isinstance(wrapped, PlainFunction):
        return wrapped
    if kind_of(wrapped) == "triton":
        return triton_live.LiveKernel(wrapped)
    from kernelpick.jit.flydsl_backend.live import LiveFunction

    return wrapped if isinstance(wrapped, LiveFunction) else LiveFunction(wrapped, default_compiler)


def steps_of(
    live: Live, args: Sequence[Any], kwargs: Mapping[str, Any], grid: Any, target: Target
) -> list[Step]:
    """The launches of a call that includes its config, on any target. The tensors may be stand-ins."""
    if not isinstance(live, PlainFunction):
        return [Step(live.function.__name__, live.request(args, kwargs, target), grid, ())]
    try:
        launches = live.dry_run(live.values(args, kwargs), target).launches
    except UnreadableError as error:
        raise InputError(f"cannot read {error}") from error
    return [
        Step(each.kernel.function.__name__, each.kernel.request(*each.arguments, target), each.grid, ())
        for each in launches
    ]


def is_refusal(error: BaseException, name: str, *, on_copies: bool) -> bool:
    """Whether a config failed before it could run, so that another may be tried. A likely bug is reported."""
    refused = triton_live.is_refusal(error, on_copies=on_copies)
    if refused and not triton_live.is_expected(error):
        cause = str(error.__cause__ or error).strip().rpartition("\n")[2]
        warn_once(
            (name, cause), f"{name}: passing over a config that does not compile, which may be a bug: {cause}"
        )
    return refused or isinstance(error, CompileError)
