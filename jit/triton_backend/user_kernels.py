"""Finding a user's kernel from outside the program that launches it, as a command or a worker must."""

import __future__

import ast
import importlib
import re
import symtable
import sys
from collections import UserDict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import redirect_stdout
from contextvars import ContextVar
from functools import cache
from itertools import takewhile
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any
from unittest.mock import patch

from triton.runtime.autotuner import Heuristics
from triton.runtime.jit import KernelInterface

from kernelpick.variants.errors import InputError
from kernelpick.variants.template import Source

MAIN = ("__main__", "__mp_main__", "<run_path>")  # the names of a module that is run
_FAILURE = "__kernelpick_failure__"  # in a script's globals: the first error that its statements raised

_reading_a_script = ContextVar("reading_a_script", default=False)


class _LaunchError(BaseException):
    """Ends a script's statement at its first launch."""


def name_of(function: Any) -> str:
    """`module:qualname`. A script's kernel goes by the script's name, as it would if that were imported."""
    module, scope = function.__module__, function.__globals__
    if module in MAIN:
        file = scope.get("__file__") or function.__code__.co_filename
        if (spec := scope.get("__spec__")) and spec.name != "__main__":  # `python -m`
            module = spec.name
        elif "__file__" in scope or ("get_ipython" not in scope and Path(file).is_file()):
            module = Path(file).stem
        else:  # a notebook, whose cells have file names that change with every edit
            module = "__main__"
    return f"{module}:{function.__qualname__}"


@cache
def source_of(function: Any) -> Source:
    """Where a worker finds this function. The entry is its name, and the folder is what to import it from."""
    file, name = Path(function.__code__.co_filename).absolute(), name_of(function)
    return Source("triton", root_of(file, name.partition(":")[0]), file, name)


def root_of(file: Path, module: str) -> Path:
    """The entry of `sys.path` under which `file` is `module`."""
    return file.parents[min(module.count(".") + (file.stem == "__init__"), len(file.parents) - 1)]


def module_name(file: Path) -> str:
    """The name that a program would import the file by, from which its kernels' ids follow."""
    root, parts = file.resolve().parent, [] if file.stem == "__init__" else [file.stem]
    while (root / "__init__.py").is_file():
        root, parts = root.parent, [root.name, *parts]
    return ".".join(parts)


def import_module(file: Path, name: str) -> ModuleType:
    """The file runs only as far as its first launch, unless it is loaded already or its package loads it."""
    if not file.is_file():
        raise InputError(f"{file} does not exist")
    file, package = file.resolve(), name if file.stem == "__init__" else name.rpartition(".")[0]
    try:
        path = [str(root_of(file, name)), *sys.path]
        with patch.multiple(sys, path=path, argv=[str(file)]), redirect_stdout(sys.stderr):
            if package:
                importlib.import_module(package)
            loaded = sys.modules.get(name)
            same = loaded and Path(getattr(loaded, "__file__", None) or "").resolve() == file
            return loaded if loaded and same else _read_script(file, name)
    except Exception as error:
        raise InputError(f"{file} cannot be imported: {type(error).__name__}: {error}") from error


def check_whole(module: ModuleType) -> None:
    """Raises the first error of a script, which may be why it lacks a kernel."""
    if error := vars(module).get(_FAILURE):
        raise InputError(f"{module.__file__} cannot be imported: {type(error).__name__}: {error}") from error


def layers(kernel: Any) -> Iterator[Any]:
    """The decorators' wrappers from the outermost, and then the Python function."""
    yield kernel
    ours = type(kernel).__module__.startswith("kernelpick.") and hasattr(kernel, "fn")  # a FlyDSL template's
    if ours or isinstance(kernel, KernelInterface):
        yield from layers(kernel.fn)


class Reads(UserDict[str, Any]):
    """The arguments of a grid function or a heuristic. It notes those that are read.

    It is no subclass of dict, whose `**` and `items` would read it unseen.
    """

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.data = dict(values)
        self.read: dict[str, Any] = {}

    def __getitem__(self, name: str) -> Any:
        return self.read.setdefault(name, self.data[name])


def heuristics_of(kernel: Any) -> list[tuple[str, Any]]:
    """The values that its outermost `triton.heuristics` add, in order, each with its function."""
    outer = takewhile(lambda each: isinstance(each, Heuristics), layers(kernel))
    return [item for layer in outer for item in layer.values.items()]


def kernels_named(module: ModuleType, name: str) -> list[Any]:
    """The module's globals that wrap the function with this `name_of`."""
    inner = [(value, [*layers(value)][-1]) for value in vars(module).values() if not isinstance(value, type)]
    return [
        value
        for value, last in inner
        if value is not last and isinstance(last, FunctionType) and name_of(last) == name
    ]


def stop_if_reading_a_script() -> None:
    """For a launch that does not start with Triton's own `kernel[grid]`."""
    if _reading_a_script.get():
        raise _LaunchError


def definitions(body: Sequence[ast.stmt], names: Iterable[str]) -> list[ast.stmt]:
    """The statements of a module that these globals need, without its program."""
    scopes = {
        each: symtable.symtable(ast.unparse(each), "", "exec") for each in body if not _is_program(each)
    }
    bound = {each: {it.get_name() for it in scopes[each].get_symbols() if it.is_local()} for each in scopes}
    needed = [*names, "annotations"]  # a future import changes the others' meaning
    for name in needed:
        for statement in (each for each in bound if name in bound[each]):
            needed += set(_globals_read(scopes[statement])).difference(needed)
    # An `import *` binds names that cannot be seen.
    return [each for each in bound if bound[each] & {*needed} or ast.unparse(each).endswith("import *")]


def _is_program(statement: ast.stmt) -> bool:
    """Whether it is a loop, a `with`, or anything else that holds a `kernel[grid](...)`."""
    nodes = () if isinstance(statement, ast.FunctionDef | ast.ClassDef) else ast.walk(statement)
    launches = any(isinstance(each, ast.Call) and isinstance(each.func, ast.Subscript) for each in nodes)
    return launches or isinstance(statement, ast.For | ast.While | ast.With)


def _globals_read(scope: symtable.SymbolTable) -> Iterator[str]:
    yield from (each.get_name() for each in scope.get_symbols() if each.is_global() and each.is_referenced())
    for child in scope.get_children():
        yield from _globals_read(child)


def _kernel_names(tree: ast.Module) -> Iterator[str]:
    """Of its decorated functions, and of what it assigns a decorator's result to."""
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef) and node.decorator_list:
            yield node.name
        elif isinstance(node, ast.Assign) and re.search(
            r"(autotune|template|jit)\(", ast.unparse(node.value)
        ):
            yield from map(ast.unparse, node.targets)


def _read_script(file: Path, name: str) -> ModuleType:
    """After its first launch or error, only what its kernels need runs. So it needs no GPU or arguments."""
    module, tree = ModuleType(name), ast.parse(file.read_bytes(), str(file))
    module.__file__, module.__package__ = str(file), name.rpartition(".")[0]
    needed = definitions(tree.body, _kernel_names(tree))
    sys.modules.setdefault(name, module)
    flags = compile(tree, str(file), "exec").co_flags & __future__.annotations.compiler_flag
    stopped, token = False, _reading_a_script.set(True)
    try:
        with patch.object(KernelInterface, "__getitem__", lambda *_: stop_if_reading_a_script()):
            for statement in tree.body:
                try:
                    if not stopped or statement in needed:
                        exec(compile(ast.Module([statement], []), str(file), "exec", flags), vars(module))
                except (Exception, SystemExit, _LaunchError) as error:
                    if not (stopped or isinstance(error, _LaunchError)):
                        vars(module)[_FAILURE] = error
                    stopped = True
    finally:
        _reading_a_script.reset(token)
    return module
