"""A digest of a kernel's code as this process has loaded it, with every helper and global that it reaches.

Triton's own `cache_key` misses constants read as `module.NAME`, changes when a line is added above the
kernel, and does not exist in the interpreter.
"""

import __future__

import ast
import hashlib
import inspect
import re
import textwrap
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from enum import Enum
from functools import lru_cache, partial, partialmethod, reduce
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from kernelpick.jit.imports import COMPILERS, LIBRARIES, Dotted, dotted_names, imports_in

_ABSENT = object()
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")
_NUMBERED = re.compile(r"(\b__[a-z_]+)\d+")  # FlyDSL numbers the locals that it adds, across the process
_RANDOM = re.compile(r"attr='(rand(n|int)?(4x)?|philox)'|^triton\.language\.random\.")


class Frontend(NamedTuple):
    """What a compiler does to the functions that it decorates. The defaults suit Triton."""

    contents: Callable[[Any], Any] = lambda value: value  # unwraps its own objects, and returns any other
    rewritten: Callable[[FunctionType, CodeType], CodeType] = lambda _, code: code  # the bytecode it runs
    read: Callable[[Any], Any] = lambda value: value  # what counts of a global that a function reads


class _Walk(NamedTuple):
    seen: dict[tuple[int, str | None], int]
    frontend: Frontend


def fingerprint(kernel: Any, frontend: Frontend | None = None) -> str:
    return hashlib.sha256("\n".join(describe(kernel, frontend)).encode()).hexdigest()


def draws_random(kernel: Any, frontend: Frontend | None = None) -> bool:
    """Whether a Triton kernel or one of its helpers uses `tl.rand` or its relatives."""
    return any(map(_RANDOM.search, describe(kernel, frontend)))


def describe(kernel: Any, frontend: Frontend | None = None) -> Iterator[str]:
    return _describe(kernel, _Walk({}, frontend or Frontend()))


def _describe(value: Any, walk: _Walk) -> Iterator[str]:
    """Lines that change whenever the value's effect on a binary may."""
    value, seen = walk.frontend.contents(value), walk.seen
    if type(value).__name__ == "constexpr":
        value = value.value
    if isinstance(value, partial | partialmethod):
        value = (value.func, value.args, value.keywords)
    if isinstance(value, MethodType) and not _in_library(value.__self__):
        value = (value.__func__, value.__self__)
    if isinstance(value, set | frozenset):
        value = sorted(value, key=repr)
    if isinstance(value, tuple | list | dict):
        yield f"{type(value).__name__} of {len(value)}"
        for item in value.items() if isinstance(value, dict) else value:
            yield from _describe(item, walk)
        if _in_library(value):
            return
    *wrappers, code = _layers(value)
    # A `triton.jit` function is compiled from the text that it keeps, whatever its file says now.
    text = next((each.src for each in wrappers if hasattr(each, "src") and hasattr(each, "params")), None)
    if _in_library(code) and not hasattr(code, "hash_attrs"):
        yield from _describe_library(code, walk)
    elif (key := (id(code), text)) in seen:
        yield f"again {seen[key]}"
    else:
        seen[key] = len(seen)
        if isinstance(code, FunctionType):
            # The interpreter keeps `triton.jit`'s arguments in `kwargs`.
            flags = getattr(value, "kwargs", None) or getattr(value, "__dict__", {})
            yield f"noinline={flags.get('noinline')} debug={flags.get('debug')}"
            yield from ("gluon" for each in wrappers if type(each).__name__ == "GluonJITFunction")
            yield from _describe_function(code, text or loaded_source(code, walk.frontend), walk)
        else:
            yield from _describe(_members(code), walk)


def _home(value: Any) -> str:
    if isinstance(value, FunctionType) and hasattr(value, "__wrapped__"):  # its `__module__` is a copy
        return str(value.__globals__.get("__name__"))
    if isinstance(value, ModuleType):
        return value.__name__
    return str((value if isinstance(value, FunctionType | type) else type(value)).__module__)


def _in_library(value: Any, libraries: set[str] = LIBRARIES) -> bool:
    return _home(value).partition(".")[0] in libraries


def _layers(value: Any) -> Iterator[Any]:
    """The value, and what is inside each library wrapper, such as `triton.jit` or `functools.cache`."""
    yield value
    is_kernel = hasattr(type(value), "run") and any(_in_library(it, COMPILERS) for it in type(value).__mro__)
    if (is_kernel or _in_library(value)) and not isinstance(value, type | ModuleType):
        names = ["__wrapped__", *(() if isinstance(value, FunctionType) else ("__func__", "fget", "func"))]
        inner = (getattr(value, name, None) for name in ("fn", *names))
        if (found := next(filter(callable, inner), None)) is not None:
            yield from _layers(found)


def _describe_library(value: Any, walk: _Walk) -> Iterator[str]:
    """A library's definition is known by its name, and its object by its repr, where that is complete."""
    if isinstance(value, FunctionType | type | ModuleType):
        yield f"{getattr(value, '__module__', value.__name__)}.{value.__name__}"
        return
    yield _ADDRESS.sub("", repr(value))
    if hasattr(value, "tolist") and hasattr(value, "__len__") and not getattr(value, "is_meta", False):
        yield repr(value.tolist())  # an array's repr is rounded and cut short
    held = vars(value) if isinstance(value, SimpleNamespace) else value
    if isinstance(held, Mapping | deque):
        known = len(walk.seen)
        lines = list(_describe(dict(held) if isinstance(held, Mapping) else list(held), walk))
        yield from lines if len(walk.seen) > known else ()


def _members(value: Any) -> dict[str, Any]:
    """Which parts of a module, class or object a kernel uses cannot be told, so all of them count."""
    kinds = [each for each in type(value).__mro__ if not _in_library(each)]
    slots = [
        name for each in kinds for name, it in vars(each).items() if isinstance(it, MemberDescriptorType)
    ]
    slots = list(dict.fromkeys([*getattr(type(value), "__slots__", ()), *slots]))
    held = {name: getattr(value, name, None) for name in slots} | dict(getattr(value, "__dict__", {}))
    members = {name: each for name, each in held.items() if not name.startswith("__") or _counts(name, each)}
    if isinstance(value, int | float | str) and not isinstance(value, Enum):
        members["value"] = value.__getnewargs__()
    return members | {"": value.__bases__ if isinstance(value, type) else type(value)}


def _counts(name: str, member: Any) -> bool:
    """Whether a special member can affect a kernel: an operator can, unless a library generated it."""
    *_, code = _layers(member)
    written = isinstance(code, FunctionType) and code.__code__.co_filename != "<string>"
    operator = written and not _in_library(code) and name not in ("__repr__", "__str__", "__annotate_func__")
    return operator or name in ("__init__", "__call__")


def _describe_function(function: FunctionType, source: str | None, walk: _Walk) -> Iterator[str]:
    code, tree = function.__code__, None
    with suppress(SyntaxError):  # a lambda within a statement
        tree = ast.parse(textwrap.dedent(source)).body[0] if source else None
    if isinstance(tree, ast.FunctionDef):
        tree.decorator_list = []
    paths: set[Dotted] = set()
    if tree:
        yield _canonical(tree)
        paths = set(dotted_names(tree))
    # The source of a lambda is its whole line, which may hold others.
    if not tree or (code.co_name == "<lambda>" and str(source).count("lambda") > 1):
        for each in _nested(code):
            yield each.co_code.hex()
            yield from _describe([each.co_names, _constants(each)], walk)
            paths |= {(name,) for name in (*each.co_names, *each.co_freevars)}
    yield from _describe([function.__defaults__, function.__kwdefaults__], walk)
    imported = _imported(function, tree) if tree else {}
    scope = function.__globals__ | _closure(function) | imported
    arguments = inspect.signature(function, follow_wrapped=False).parameters
    for root, *attributes in sorted(paths):
        value = _ABSENT if root in arguments else scope.get(root, _ABSENT)
        if root in code.co_varnames and root not in imported and not _is_definition(value):
            continue  # a local, whose namesake among a script's globals is data of this run
        if isinstance(value, ModuleType) and _in_library(value, COMPILERS):
            attributes = []  # covered by the compiler's build; the interpreter patches its contents
        value = reduce(_attribute, attributes, value)
        if value is not _ABSENT:
            yield root
            yield from _describe(walk.frontend.read(value), walk)


def _closure(function: FunctionType) -> dict[str, Any]:
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # it is not assigned yet
            found[name] = cell.cell_contents
    return found


def _imported(function: FunctionType, tree: ast.AST) -> dict[str, Any]:
    """What the function's own import statements bind. One that fails is the compiler's to report."""
    found = {}
    for name, level, module, target in imports_in(tree):
        names = target[len(module) :]
        with suppress(Exception):
            top = __import__(".".join(module), function.__globals__, None, names, level)
            found[name] = reduce(getattr, names or target[1:], top)
    return found


def loaded_source(function: FunctionType, frontend: Frontend) -> str | None:
    """The function's source, unless it has none, or its file no longer compiles to the bytecode that runs."""
    code, loaded = function.__code__, _bytecode(function.__code__)
    with suppress(Exception):  # a front end may refuse an edited file in any way
        text = "".join(inspect.findsource(code)[0])
        flags = code.co_flags & __future__.annotations.compiler_flag
        namesakes = [
            each for each in _compiled(text, code.co_filename, flags) if each.co_name == code.co_name
        ]
        for each in sorted(namesakes, key=lambda each: abs(each.co_firstlineno - code.co_firstlineno)):
            if loaded == _bytecode(each) or loaded == _bytecode(frontend.rewritten(function, each)):
                return inspect.getsource(each)
    return None


@lru_cache(64)
def _compiled(text: str, file: str, flags: int) -> list[CodeType]:
    """A file's code, compiled whole and also by statement, as in a notebook, since method calls differ."""
    tree, flags = ast.parse(text), flags | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    parts = [tree, *(ast.Module([statement], []) for statement in tree.body)]
    return [code for part in parts for code in _nested(compile(part, file, "exec", flags, dont_inherit=True))]


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _constants(code: CodeType) -> tuple[Any, ...]:
    """Without nested code, and with sets in order."""
    kept = (... if isinstance(each, CodeType) else each for each in code.co_consts)
    return tuple(sorted(each, key=repr) if isinstance(each, frozenset) else each for each in kept)


def _bytecode(code: CodeType) -> list[Any]:
    """What the code does, without its place in the file. Python holds that 1 == 1.0, hence the repr."""
    return [
        (
            it.co_code,
            it.co_names,
            it.co_freevars,
            _NUMBERED.sub(r"\1", repr((it.co_varnames, _constants(it)))),
        )
        for it in _nested(code)
    ]


def _is_definition(value: Any) -> bool:
    """A kernel can read such a global, and then assign a local of the same name."""
    is_function = callable(value) and getattr(value, "__name__", None) != "<lambda>"
    return is_function or isinstance(value, ModuleType) or type(value).__name__ == "constexpr"


def _canonical(node: Any) -> str:
    """Text that is the same on every Python, unlike `ast.unparse` and `ast.dump`, so bundles are portable."""
    if isinstance(node, ast.Constant):
        return repr(node.value)
    if isinstance(node, ast.JoinedStr):  # early releases of 3.12 add empty parts
        node = ast.JoinedStr([each for each in node.values if getattr(each, "value", None) != ""])
    if isinstance(node, ast.AST):
        parts = [f"{name}={_canonical(part)}" for name, part in ast.iter_fields(node) if part]
        return f"{type(node).__name__}({','.join(parts)})"
    return f"[{','.join(map(_canonical, node))}]" if isinstance(node, list) else repr(node)


def _attribute(owner: Any, name: str) -> Any:
    """Only modules are narrowed to the part that is named: a method may read any part of its object."""
    if isinstance(owner, FunctionType) and name in vars(owner):
        return owner, vars(owner)[name]
    return getattr(owner, name, _ABSENT) if isinstance(owner, ModuleType) else owner
