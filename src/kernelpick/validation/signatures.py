"""Reading a kernel's parameters from its file's syntax tree, without running it."""

# ruff: noqa: PTH112, PTH113, PTH208  # Path's tests raise for a name that is too long

import ast
import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from kernelpick.variants.descriptors.files import MAX_FILE_BYTES, Place
from kernelpick.variants.errors import InputError, suggest
from kernelpick.variants.template import Source

_MOST_HOPS = 20  # from a name to what it stands for
_DECORATOR = {"triton": "@triton.jit", "gluon": "@gluon.jit", "flydsl": "@flyc.jit"}


class KernelParameters(NamedTuple):
    """A kernel's parameters, and which of them a launch must bind."""

    params: Sequence[str]
    required: Sequence[str]  # with no default and no heuristic
    defaulted: Sequence[str]  # with a default and no heuristic
    opaque: bool  # it has a decorator that may fill more


class _Module(NamedTuple):
    path: Path
    statements: Sequence[ast.stmt]  # of its top level, with those inside `if`, `try` and `with`

    def binding(self, name: str, before: ast.expr | None = None) -> ast.stmt | None:
        earlier = [
            each for each in self.statements if before is None or (each.end_lineno or 0) < before.lineno
        ]
        return next((each for each in reversed(earlier) if name in _bound(each)), None)

    def origin(self, node: ast.expr) -> str:
        """A decorator's full dotted name, with import aliases resolved."""
        root, dot, rest = ast.unparse(node.func if isinstance(node, ast.Call) else node).partition(".")
        statement = self.binding(root)
        if isinstance(statement, ast.Import | ast.ImportFrom):
            alias = statement.names[_bound(statement).index(root)]
            if isinstance(statement, ast.ImportFrom):
                root = f"{'.' * statement.level}{statement.module}.{alias.name}"
            elif alias.asname:
                root = alias.name
        return root + dot + rest


class _Function(NamedTuple):
    node: ast.FunctionDef
    decorators: list[tuple[_Module, ast.expr]]


class SourceReader:
    """Finds kernels in an engine's Python files, following relative imports."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._modules: dict[Path, _Module] = {}

    def module(self, path: Path) -> _Module:
        if path not in self._modules:
            tree = _parse(path)
            for statement in tree.body:
                if isinstance(statement, ast.ImportFrom) and statement.level:
                    self._check_import(path, statement)
            self._modules[path] = _Module(path, list(_flatten(tree.body)))
        return self._modules[path]

    def kernel(self, source: Source, place: Place) -> KernelParameters | None:
        """Read a kernel's parameters. If that is impossible, report why and return None."""
        module = None
        with (place / "source").blamed():
            module = self.module(source.path)
        if module is None:
            return None
        with (place / "entry").blamed():
            function = self._find(module, source.entry, None, _MOST_HOPS)
            if function:
                return _kernel(function, source)
            message = (
                f"{source.entry} is made when {source.path.name} runs, so its parameters are not checked"
            )
            (place / "entry").report(message, "note")
        return None

    def _find(self, module: _Module, name: str, before: ast.expr | None, hops: int) -> _Function | None:
        if not hops:
            return None
        match statement := module.binding(name, before):
            case ast.FunctionDef():
                return _Function(statement, [(module, each) for each in statement.decorator_list])
            case ast.ImportFrom(level=level, module=str(dotted)) if level:
                file = self._file(module.path, level, dotted)
                original = statement.names[_bound(statement).index(name)].name
                return self._find(self.module(file), original, None, hops - 1) if file else None
            case ast.Assign(value=value) | ast.AnnAssign(value=ast.expr() as value):
                decorators = []
                while isinstance(value, ast.Call) and len(value.args) == 1 and _is_ours(module, value.func):
                    decorators.append((module, value.func))
                    value = value.args[0]
                inner = self._find(module, value.id, value, hops - 1) if isinstance(value, ast.Name) else None
                return inner and _Function(inner.node, decorators + inner.decorators)
            case None if not module.binding("*"):
                functions = [each.name for each in module.statements if isinstance(each, ast.FunctionDef)]
                raise InputError(f"{module.path.name} has no {name!r}; {suggest(name, functions)}")
        return None

    def _file(self, importer: Path, level: int, dotted: str) -> Path | None:
        base = importer.parents[min(level, len(importer.parents)) - 1].joinpath(
            *filter(None, dotted.split("."))
        )
        files = (
            (base / "__init__.py", base.with_name(f"{base.name}.py"))
            if base.is_relative_to(self._folder)
            else ()
        )
        return next(filter(os.path.isfile, files), None)

    def _check_import(self, importer: Path, statement: ast.ImportFrom) -> None:
        level, where = statement.level, f"{importer.name}, line {statement.lineno},"
        if level > len(importer.relative_to(self._folder).parts):
            raise InputError(f"{where} imports from outside {self._folder}; move that code into it")
        package = importer.parents[level - 1]
        if not statement.module and os.path.isfile(init := package / "__init__.py") and _parse(init).body[1:]:
            return  # it may define the names
        for dotted in [statement.module] if statement.module else [each.name for each in statement.names]:
            if not (
                self._file(importer, level, dotted) or os.path.isdir(package.joinpath(*dotted.split(".")))
            ):
                raise InputError(
                    f"{where} imports {dotted!r}, which is absent; {_neighbour(package, dotted)}"
                )


def _parse(path: Path) -> ast.Module:
    if not os.path.isfile(path):
        raise InputError(f"there is no file {path}; {_neighbour(path.parent, path.name)}")
    if path.suffix != ".py":
        raise InputError(f"{path.name} is not a Python file; its name must end in .py")
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"{path.name} is larger than {MAX_FILE_BYTES >> 20} MiB")
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(path.read_bytes())
    except SyntaxError as error:
        raise InputError(f"{path.name}, line {error.lineno}: {error.msg}") from None
    except (OSError, ValueError, RecursionError, MemoryError) as error:
        raise InputError(f"{path.name} cannot be read: {error}") from None


def _neighbour(folder: Path, name: str) -> str:
    files = os.listdir(folder) if os.path.isdir(folder) else []
    sources = [each for each in files if each.endswith(".py")]
    return suggest(name, sources) if sources else "add it, or correct the path"


def _flatten(nodes: Iterable[ast.AST]) -> Iterator[ast.stmt]:
    for node in nodes:
        if isinstance(node, ast.If | ast.Try | ast.ExceptHandler | ast.With | ast.For | ast.While):
            yield from _flatten(ast.iter_child_nodes(node))
        elif isinstance(node, ast.stmt):
            yield node


def _bound(statement: ast.stmt) -> list[str]:
    match statement:
        case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
            return [name]
        case ast.Import(names=aliases) | ast.ImportFrom(names=aliases):
            return [each.asname or each.name.partition(".")[0] for each in aliases]
    names = (each for each in ast.walk(statement) if isinstance(each, ast.Name))
    return [each.id for each in names if isinstance(each.ctx, ast.Store)]


def _is_ours(module: _Module, decorator: ast.expr) -> bool:
    return module.origin(decorator).partition(".")[0] in ("triton", "flydsl")


def _kernel(function: _Function, source: Source) -> KernelParameters:
    filled, opaque, jitted = set(), False, False
    for module, decorator in function.decorators:
        dotted = module.origin(decorator).split(".") if _is_ours(module, decorator) else [""]
        library, name = "gluon" if "gluon" in dotted else dotted[0], dotted[-1]
        if name == "heuristics" and (keys := _keys(module, decorator)) is not None:
            filled |= keys
        elif name == "jit" and library != source.language:
            raise InputError(f"{source.entry} is a {_DECORATOR[library]} function; its 'kind' is {library!r}")
        elif name == "jit":
            jitted = True
        elif name not in ("autotune", "kernel"):
            opaque = True
    if not (jitted or opaque):
        raise InputError(f"{source.entry} must be a {_DECORATOR[source.language]} function")
    args = function.node.args
    positional = [*args.posonlyargs, *args.args]
    defaults = [*[None] * (len(positional) - len(args.defaults)), *args.defaults, *args.kw_defaults]
    params = {
        param.arg: default
        for param, default in zip([*positional, *args.kwonlyargs], defaults, strict=True)
        if not (source.kind == "flydsl" and _is_stream(param))
    }
    required = [name for name, default in params.items() if default is None and name not in filled]
    defaulted = [name for name, default in params.items() if default and name not in filled]
    return KernelParameters(list(params), required, defaulted, opaque)


def _is_stream(param: ast.arg) -> bool:
    return param.annotation is not None and ast.unparse(param.annotation).strip("'").endswith("Stream")


def _keys(module: _Module, decorator: ast.expr) -> set[str] | None:
    """The parameters that a `triton.heuristics` fills, or None if its keys are not literals."""
    if not isinstance(decorator, ast.Call):
        return None
    table = next(iter([*decorator.args, *(each.value for each in decorator.keywords)]), None)
    if isinstance(table, ast.Name) and isinstance(assigned := module.binding(table.id, table), ast.Assign):
        table = assigned.value
    match table:
        case ast.Dict(keys=keys):
            names = [key.value if isinstance(key, ast.Constant) else None for key in keys]
        case ast.Call(ast.Name("dict"), [], keywords):
            names = [each.arg for each in keywords]
        case _:
            return None
    return None if None in names else set(map(str, names))
