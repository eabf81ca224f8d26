"""Checking function templates. In a file or a folder they are only read, so none of their code runs."""

import ast
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from kernelpick.runtime.engine import Engine
from kernelpick.variants.descriptors.files import Finding
from kernelpick.variants.engine import EngineSpec
from kernelpick.variants.errors import InputError

_NOT_OURS = {"build", "dist", "site-packages", "node_modules", "__pycache__"}


class Checked(NamedTuple):
    """A template whose decorator has no fault."""

    name: str  # as file.py:function
    variants: int


def check_spec(name: str, spec: EngineSpec) -> Checked:
    if not (count := len(Engine(spec).variants(None))):
        raise InputError(f"the constraints of {name} leave no variant")
    return Checked(name, count)


def check_functions(path: Path) -> tuple[list[Checked], list[Finding]]:
    checked, findings = list[Checked](), list[Finding]()
    for file in _python_files(path):
        try:
            text = file.read_bytes()
            tree = ast.parse(text if b"kernelpick" in text and b"template(" in text else b"")
        except (OSError, SyntaxError, ValueError, RecursionError) as error:
            findings.append(Finding("fault", file, "", f"cannot be read: {error}"))
            continue
        for node, decorator in _templates(tree):
            name, line = f"{file}:{node.name}", f"line {decorator.lineno}"
            try:
                args = [_value(each, tree) for each in decorator.args]
                kwargs = {str(each.arg): _value(each.value, tree) for each in decorator.keywords}
            except (ValueError, TypeError):
                note = f"its decorator has computed values; to import and check it, name it as {name}"
                findings.append(Finding("note", file, line, note))
                continue
            from kernelpick.decorated.api import template  # it imports torch and Triton

            try:
                made = template(*args, **kwargs)(_stub(node, file))
                checked.append(
                    check_spec(name, made._spec if isinstance(made, Engine) else made._runner.space.spec)
                )
            except (ValueError, TypeError, AttributeError, SyntaxError) as error:
                findings.append(Finding("fault", file, line, str(error)))
    return checked, findings


def _python_files(path: Path) -> Iterator[Path]:
    if path.suffix == ".py" and path.is_file():
        yield path
    for folder, folders, names in os.walk(path):
        folders[:] = sorted(each for each in folders if each not in _NOT_OURS and not each.startswith("."))
        files = (Path(folder, name) for name in sorted(names) if name.endswith(".py"))
        yield from (each for each in files if each.is_file() and os.access(each, os.R_OK))


def _templates(tree: ast.Module) -> Iterator[tuple[ast.FunctionDef, ast.Call]]:
    """The module's plain functions under `template`."""
    for node in (each for each in tree.body if isinstance(each, ast.FunctionDef)):
        names = {
            ast.unparse(getattr(each, "func", each)).rpartition(".")[2]: each for each in node.decorator_list
        }
        if isinstance(decorator := names.get("template"), ast.Call) and "jit" not in names:
            yield node, decorator


def _value(node: ast.expr, tree: ast.Module) -> Any:
    """A literal, or a global that is set to one and used nowhere else. Raises ValueError."""
    if (
        isinstance(node, ast.Name)
        and sum(getattr(each, "id", None) == node.id for each in ast.walk(tree)) == 2
    ):
        for each in tree.body:
            if isinstance(each, ast.Assign) and ast.unparse(each.targets[0]) == node.id:
                return ast.literal_eval(each.value)
    return ast.literal_eval(node)


def _stub(node: ast.FunctionDef, file: Path) -> Any:
    """A function with the same parameters, and no body, annotation or default of the file's."""
    params = node.args
    for each in (each for each in ast.walk(params) if isinstance(each, ast.arg)):
        each.annotation = None
    params.defaults = [ast.Constant(None) for _ in params.defaults]
    params.kw_defaults = [each and ast.Constant(None) for each in params.kw_defaults]
    scope = {"__name__": file.parent.name if file.stem == "__init__" else file.stem}
    exec(compile(f"def {node.name}({ast.unparse(params)}): pass", str(file), "exec"), scope)
    return scope[node.name]
