"""Plain FlyDSL launches within a function template, which use our compiler so that bundles serve them."""

import threading
from collections.abc import Callable, Hashable
from functools import cache, lru_cache
from typing import Any

from flydsl._mlir import ir
from flydsl.compiler.jit_function import JitFunction

from kernelpick.jit.compiler import Compiler
from kernelpick.jit.flydsl_backend.live import LiveFunction
from kernelpick.variants.errors import InputError

MOST_FUNCTIONS = 1024

live_function = lru_cache(MOST_FUNCTIONS)(LiveFunction)


class _Thread(threading.local):
    compiler: Callable[[], Compiler] | None = None  # while a template runs


_thread = _Thread()


def taking_launches(body: Callable[..., Any], compiler: Callable[[], Compiler]) -> Callable[..., Any]:
    _patch()

    def run(*args: Any, **kwargs: Any) -> Any:
        outer, _thread.compiler = _thread.compiler, compiler
        try:
            return body(*args, **kwargs)
        finally:
            _thread.compiler = outer

    return run


@cache
def _patch() -> None:
    usual = JitFunction.__call__

    def call(jit: Any, /, *args: Any, **kwargs: Any) -> Any:
        if _thread.compiler is None or ir.Context.current is not None:  # or a trace calls it
            return usual(jit, *args, **kwargs)
        try:
            return _launcher(jit, _thread.compiler)(*args, **kwargs)
        except (InputError, TypeError):  # nothing was launched, and FlyDSL takes more kinds of argument
            return usual(jit, *args, **kwargs)

    JitFunction.__call__ = call


@lru_cache(MOST_FUNCTIONS)
def _launcher(jit: Any, compiler: Callable[[], Compiler]) -> Callable[..., None]:
    live, known = live_function(jit, compiler), dict[Hashable, Callable[..., Any]]()
    bind = live.binder((), sizes=False, strides=False)

    def launch(*given: Any, **named: Any) -> None:
        args, kwargs = live.plain(given, named)
        key, values = bind(*args, **kwargs)
        if key not in known or known[key](values, None) is None:
            known[key] = live.direct(live.run(*args, grid=None, warmup=False, **kwargs), {})

    return launch
