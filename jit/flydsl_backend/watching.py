"""Noticing that a helper or a constant has been replaced while the process runs, as in a notebook."""

import dis
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

from kernelpick.jit.fingerprint import fingerprint
from kernelpick.jit.flydsl_backend.entry import contents

_FIXED = ("flydsl", "torch")


class Watched:
    """A function's fingerprint, and the globals and modules' attributes that it holds for."""

    def __init__(self, function: Any) -> None:
        found: dict[tuple[int, str], dict[str, Any]] = {}

        def noting(value: Any) -> Any:
            if isinstance(value, FunctionType) and not _is_fixed(value.__module__):
                found.update(((id(scope), name), scope) for scope, name in _reads(value, value.__code__))
            return contents(value)

        self.code = fingerprint(function, noting)
        self._seen = [(scope, name, scope[name]) for (_, name), scope in found.items()]

    def changed(self) -> bool:
        for scope, name, value in self._seen:  # noqa: SIM110 (a generator takes twice as long)
            if scope.get(name) is not value:
                return True
        return False


def _reads(function: FunctionType, code: CodeType) -> Iterator[tuple[dict[str, Any], str]]:
    value = None
    for instruction in dis.get_instructions(code):
        if instruction.opname == "LOAD_GLOBAL":
            scope = function.__globals__
        elif instruction.opname in ("LOAD_ATTR", "LOAD_METHOD") and isinstance(value, ModuleType):
            scope = vars(value)
        else:
            value = value if instruction.opname == "EXTENDED_ARG" else None
            continue
        value = scope.get(instruction.argval)
        if isinstance(value, ModuleType) and _is_fixed(value.__name__):
            value = None
        elif instruction.argval in scope:
            yield scope, instruction.argval
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _reads(function, constant)


def _is_fixed(module: str | None) -> bool:
    return str(module).partition(".")[0] in _FIXED
