"""The Python files that a kernel reaches through imports, found by reading them. Nothing is run."""

import ast
import os
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from copy import deepcopy
from functools import lru_cache
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from typing import NamedTuple, TypeAlias

Dotted: TypeAlias = tuple[str, ...]  # `a.b.c`, as its parts

COMPILERS = {"triton", "flydsl"}
LIBRARIES = {*COMPILERS, "torch", "numpy", *sys.stdlib_module_names}  # known by name, and not looked into
_DYNAMIC = re.compile(rb"\b(importlib|__import__|runpy)\b|\bexec\(")


class Import(NamedTuple):
    """One name that an import statement binds."""

    name: str  # "*" for all
    level: int  # the number of leading dots
    module: Dotted  # that is imported
    target: Dotted  # what the name stands for


class _Statement(NamedTuple):
    uses: set[Dotted]
    imports: list[Import]


class _Module(NamedTuple):
    tree: ast.Module | None
    statements: dict[str, list[_Statement]]  # the top-level ones, by each name that they set
    imports: list[Import]
    search: list[str]  # the strings in its statements on `sys.path`
    is_dynamic: bool  # it may load files that no import statement names


def dotted_names(node: ast.AST) -> Iterator[Dotted]:
    """Each whole dotted name under the node."""
    base, parts = node, list[str]()
    while isinstance(base, ast.Attribute):
        parts.insert(0, base.attr)
        base = base.value
    if isinstance(base, ast.Name):
        yield (base.id, *parts)
    else:
        for child in ast.iter_child_nodes(base):
            yield from dotted_names(child)


def imports_in(tree: ast.AST) -> Iterator[Import]:
    """The imports at any depth, except those of the libraries."""
    for node in ast.walk(tree):
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            parts = tuple(alias.name.split("."))
            if isinstance(node, ast.ImportFrom):
                module = tuple(node.module.split(".")) if node.module else ()
                found = Import(alias.asname or alias.name, node.level, module, module + parts)
            else:
                found = Import(alias.asname or parts[0], 0, parts, parts if alias.asname else parts[:1])
            if found.level or found.module[0] not in LIBRARIES:
                yield found


def normalised(file: Path, *, portable: bool = True) -> bytes:
    """The file's text without comments or formatting. If `portable`, it is the same on every Python."""
    tree = _read(file).tree
    return _unparsed(tree)[portable] if tree else b"unreadable"


@lru_cache(256)
def _unparsed(tree: ast.AST) -> tuple[bytes, bytes]:
    """As this Python writes it, and portably."""
    text = ast.unparse(tree).encode()
    if re.search(rb"\bf['\"]", text) and any(map(_nests_quotes, ast.walk(tree))):
        return text, ast.unparse(_NestedQuotes().visit(deepcopy(tree))).encode()
    return text, text


def _nests_quotes(node: ast.AST) -> bool:
    return isinstance(node, ast.FormattedValue) and any(
        isinstance(each, ast.JoinedStr) or isinstance(getattr(each, "value", None), str | bytes)
        for each in ast.walk(node.value)
    )


class _NestedQuotes(ast.NodeTransformer):
    """Python 3.12 unparses a string within an f-string differently, so such an f-string becomes a call."""

    def visit_JoinedStr(self, node: ast.JoinedStr) -> ast.expr:
        if not any(map(_nests_quotes, ast.walk(node))):
            return node
        parts: list[ast.expr] = []
        for each in node.values:
            if isinstance(each, ast.FormattedValue):
                spec = each.format_spec or ast.Constant(None)
                parts.append(
                    ast.Tuple(
                        [self.visit(each.value), ast.Constant(each.conversion), self.visit(spec)], ast.Load()
                    )
                )
            elif getattr(each, "value", None):  # early releases of 3.12 add empty parts
                parts.append(each)
        return ast.Call(ast.Name("<f-string>", ast.Load()), parts, [])


def reached_files(folder: Path, entries: Iterable[tuple[Path, str]]) -> dict[Path, Path]:
    """Map each file that these kernels of `folder` reach to the file of `folder` that leads to it.

    Only the names in use are followed out of the folder, since a package may import thousands of files.
    """
    found: dict[Path, Path] = {}
    seen: set[tuple[Path, Dotted]] = set()
    queue: list[tuple[Path, Dotted, Path]] = [(file, (name,), file) for file, name in sorted(entries)]
    for file, wanted, owner in queue:
        if (file, wanted) in seen:
            continue
        seen.add((file, wanted))
        if file.is_relative_to(folder):
            found[file] = owner = file
        statements = _read(file).statements
        names = [wanted[0], "*"] if wanted else list(statements)
        for statement in (each for name in names for each in statements.get(name, ())):
            found.setdefault(file, owner)
            queue += [(file, used, owner) for used in sorted(statement.uses)]
            for each, used in product(statement.imports, sorted({*statement.uses, wanted})):
                if not used or each.name in (used[0], "*"):
                    name = each.module + used if each.name == "*" else each.target + used[1:]
                    queue += [(path, rest, owner) for path, rest in _locate(file, each.level, name)]
    return found | {
        file: file for file in _loaded_with(folder, [file for file in found if found[file] == file])
    }


def _loaded_with(folder: Path, files: list[Path]) -> list[Path]:
    """Add the files of `folder` that importing these may run. Any of them can change another's globals."""
    for file in files:
        module = _read(file)
        more = [parent / "__init__.py" for parent in file.parents]
        more += [path for each in module.imports for path, _ in _locate(file, each.level, each.target)]
        more += folder.rglob("*.py") if module.is_dynamic else ()
        files += {each for each in more if each.is_relative_to(folder) and each.is_file()}.difference(files)
    return files


def _locate(importer: Path, level: int, name: Dotted) -> Iterator[tuple[Path, Dotted]]:
    """Each module on the way to a dotted name, with the rest of the name."""
    if level:
        places = [(package, name) for package in importer.parents[level - 1 : level]]
    elif name[0] == "kernelpick" and name[1:2] != ("packs",):  # its decorators are no part of a binary
        return
    else:
        places = [(each, name[1:]) for each in _top_level(importer, name[0])]
    for place, rest in places:
        files = [place / "__init__.py", *([] if level and rest == name else [Path(f"{place}.py")])]
        yield from ((file, rest) for file in filter(os.path.isfile, files))
        if rest and os.path.isdir(place):  # noqa: PTH112 (Path's tests may raise)
            places.append((place / rest[0], rest[1:]))


def _top_level(importer: Path, name: str) -> Sequence[Path]:
    """Where a top-level module may be, without its suffix. The importer may add to `sys.path` as it runs."""
    added = [parent / each / name for parent in importer.parents for each in _read(importer).search]
    if found := [each for each in added if os.path.exists(each) or os.path.exists(f"{each}.py")]:  # noqa: PTH110
        return [found[0].resolve()]
    with suppress(ImportError, ValueError):
        if spec := find_spec(name):
            places = spec.submodule_search_locations or [str(spec.origin).removesuffix(".py")]
            return [Path(each).resolve() for each in places]
    return []


def _read(file: Path) -> _Module:
    try:
        return _parse(file.read_bytes())
    except (SyntaxError, ValueError, OSError):
        return _Module(None, {}, [], [], is_dynamic=False)


@lru_cache(64)
def _parse(text: bytes) -> _Module:
    tree, statements, imports, search = ast.parse(text), defaultdict(list), [], []
    for node in tree.body:
        statement = _Statement(set(dotted_names(node)), list(imports_in(node)))
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            names = {node.name}
        elif isinstance(node, ast.Assign):
            names = {name for target in node.targets for name, *_ in dotted_names(target)}
        elif isinstance(node, ast.If) and ("__name__",) in dotted_names(node.test):
            continue
        else:  # it may set or change anything that it names
            defined = [each for each in ast.walk(node) if isinstance(each, ast.FunctionDef | ast.ClassDef)]
            names = {each.name for each in (*defined, *statement.imports)} | {it[0] for it in statement.uses}
        for name in sorted(names):
            statements[name].append(statement)
        if any(each[:2] == ("sys", "path") for each in statement.uses):
            constants = [each.value for each in ast.walk(node) if isinstance(each, ast.Constant)]
            search += [*(each for each in constants if isinstance(each, str)), "."]
        imports += statement.imports
    return _Module(tree, statements, imports, search, bool(_DYNAMIC.search(text)))
