"""The parameters that a Triton kernel may write through. Any that is in doubt counts."""

import ast
import inspect
import textwrap
from collections.abc import Iterator
from functools import cache, reduce
from typing import Any

from kernelpick.jit.fingerprint import Frontend, loaded_source
from kernelpick.jit.imports import dotted_names
from kernelpick.jit.triton_backend.user_kernels import layers

_READING = {"load", "load_tensor_descriptor", "gather", "static_assert", "static_print", "device_print"}
# These write nothing, and may give a pointer back.
_PASSING = {"make_block_ptr", "make_tensor_descriptor", "advance", "multiple_of", "max_contiguous", "where"}
_PASSING |= {"to", "cast", "reshape", "expand_dims", "broadcast_to", "trans"}
_FACTS = {"dtype", "type", "shape", "block_shape"}


@cache
def written_by(function: Any) -> frozenset[str]:
    """`function` is the Python function under `triton.jit`. The order of its statements is ignored."""
    names = [*inspect.signature(function).parameters]
    if (source := loaded_source(function, Frontend())) is None:
        return frozenset(names)
    tree = ast.parse(textwrap.dedent(source))
    holds = {name: {name} for name in names}  # for each local, the parameters that it may point into

    def sources(node: ast.AST) -> set[str]:
        if isinstance(node, ast.Name):
            return holds.get(node.id, set())
        if isinstance(node, ast.Compare) or _last_name(node) in (
            _READING if isinstance(node, ast.Call) else _FACTS
        ):
            return set()
        return set().union(*map(sources, ast.iter_child_nodes(node)))

    size = None
    while size != (size := sum(map(len, holds.values()))):
        for node in ast.walk(tree):
            for target, value in _bindings(node):
                for name in (each.id for each in ast.walk(target) if isinstance(each, ast.Name)):
                    holds[name] = holds.get(name, set()) | sources(value)
    calls = [each for each in ast.walk(tree) if isinstance(each, ast.Call)]
    return frozenset().union(*(sources(each) for call in calls for each in _exposed(call, function)))


def _last_name(node: ast.AST) -> str | None:
    node = node.func if isinstance(node, ast.Call) else node
    return node.attr if isinstance(node, ast.Attribute) else None


def _bindings(node: ast.AST) -> Iterator[tuple[ast.AST, ast.AST]]:
    if isinstance(node, ast.Assign):
        for target in node.targets:
            pairs = isinstance(target, ast.Tuple) and isinstance(node.value, ast.Tuple)
            if pairs and len(target.elts) == len(node.value.elts):  # type: ignore[attr-defined]
                yield from zip(target.elts, node.value.elts, strict=True)  # type: ignore[attr-defined]
            else:
                yield target, node.value
    elif isinstance(node, ast.AugAssign | ast.AnnAssign | ast.NamedExpr) and node.value:
        yield node.target, node.value
    elif isinstance(node, ast.For | ast.comprehension):
        yield node.target, node.iter


def _exposed(call: ast.Call, caller: Any) -> list[ast.AST]:
    """The parts of a call that it may write through."""
    root, *attributes = next(dotted_names(call.func), ("",))
    callee = reduce(lambda owner, name: getattr(owner, name, None), attributes, caller.__globals__.get(root))
    *wrappers, helper = layers(callee)
    if wrappers and helper is not caller and not any(isinstance(each, ast.Starred) for each in call.args):
        names = [*inspect.signature(helper).parameters]
        given = [*zip(names, call.args, strict=False), *((each.arg, each.value) for each in call.keywords)]
        if len(given) == len(call.args) + len(call.keywords):
            return [value for name, value in given if name is None or name in written_by(helper)]
    return [] if _last_name(call) in _READING | _PASSING else [call.func, *call.args, *call.keywords]
