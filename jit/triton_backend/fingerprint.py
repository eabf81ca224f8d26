"""A digest of a kernel's source with every helper and global that it reaches.

Triton's own `cache_key` misses constants read as `module.NAME`, changes when a line is added above the
kernel, and does not exist in the interpreter.
"""

import ast
import hashlib
import inspect
import re
import textwrap
from collections.abc import Iterator
from functools import reduce
from types import FunctionType, ModuleType
from typing import Any

_ABSENT = object()
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")


def fingerprint(kernel: Any) -> str:
    return hashlib.sha256("\n".join(_describe(kernel, {})).encode()).hexdigest()


def _describe(value: Any, seen: dict[int, int]) -> Iterator[str]:
    """Lines that change whenever the value's effect on a binary may."""
    if type(value).__name__ == "constexpr":
        value = value.value
    if isinstance(value, tuple | list | dict):
        yield f"{type(value).__name__} of {len(value)}"
        for item in value.items() if isinstance(value, dict) else value:
            yield from _describe(item, seen)
        return
    code = value
    while not isinstance(code, FunctionType | type | ModuleType) and callable(getattr(code, "fn", None)):
        code = code.fn
    if isinstance(code, ModuleType):
        yield "module"  # what is read from it is described where it is read
    elif not isinstance(code, FunctionType | type):
        yield _ADDRESS.sub("", repr(value))
    elif code.__module__.partition(".")[0] in ("triton", "builtins") and not hasattr(code, "hash_attrs"):
        yield f"{code.__module__}.{code.__qualname__}"  # covered by the compiler's build
    elif id(code) in seen:
        yield f"again {seen[id(code)]}"
    else:
        seen[id(code)] = len(seen)
        flags = getattr(value, "kwargs", None) or vars(value)  # the interpreter keeps them apart
        yield f"noinline={flags.get('noinline')} debug={flags.get('debug')}"
        yield from (
            _describe_function(code, seen) if isinstance(code, FunctionType) else _describe_class(code, seen)
        )


def _describe_class(cls: type, seen: dict[int, int]) -> Iterator[str]:
    yield cls.__name__
    members = {name: member for name, member in vars(cls).items() if not name.startswith("_")}
    members["__init__"] = getattr(cls, "hash_attrs", None)  # a Triton aggregate lists its code here
    yield from _describe(members, seen)


def _describe_function(function: FunctionType, seen: dict[int, int]) -> Iterator[str]:
    tree = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    if isinstance(tree, ast.FunctionDef):
        tree.decorator_list = []
    yield ast.unparse(tree)
    yield from _describe(function.__defaults__, seen)
    scope = function.__globals__ | dict(inspect.getclosurevars(function).nonlocals)
    arguments = inspect.signature(function).parameters.keys()
    for path in sorted(set(filter(None, map(_dotted, ast.walk(tree))))):
        value = _ABSENT if path[0] in arguments else scope.get(path[0], _ABSENT)
        if isinstance(value, ModuleType) and value.__name__.partition(".")[0] == "triton":
            value = value.__name__  # covered by the compiler's build; the interpreter patches its contents
        else:
            value = reduce(lambda found, name: getattr(found, name, _ABSENT), path[1:], value)
        if value is not _ABSENT:
            yield ".".join(path)
            yield from _describe(value, seen)


def _dotted(node: ast.AST) -> tuple[str, ...]:
    """The parts of `a.b.c`, or nothing for any other node."""
    if isinstance(node, ast.Name):
        return (node.id,)
    if isinstance(node, ast.Attribute) and (base := _dotted(node.value)):
        return (*base, node.attr)
    return ()
