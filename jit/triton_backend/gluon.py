"""Gluon, Triton's dialect with explicit layouts. It is imported only for a kernel that is written in it."""

from collections.abc import Sequence
from dataclasses import fields, is_dataclass
from importlib import import_module
from pkgutil import resolve_name
from typing import Any

import triton.language as tl
from triton.compiler import ASTSource

from kernelpick.variants.errors import InputError

NO_INTERPRETER = "is a Gluon kernel, which Triton's interpreter cannot run; it needs a GPU"
_PACKAGE = "triton.experimental.gluon"


def is_gluon(kernel: Any) -> bool:
    """The interpreter's stand-in for a `triton.jit` function cannot say, and is never Gluon."""
    return hasattr(kernel, "is_gluon") and bool(kernel.is_gluon())


def source_type(kernel: Any) -> Any:
    """What `triton.compile` takes this kernel in."""
    return import_module(f"{_PACKAGE}._runtime").GluonASTSource if is_gluon(kernel) else ASTSource


def descriptor_layout(block: Sequence[int], element: str) -> Any:
    """The layout of a TMA descriptor's block in shared memory: the widest swizzle that its rows allow."""
    layout = import_module(f"{_PACKAGE}.language").NVMMASharedLayout
    return layout.get_default_for([*map(int, block)], tl.str_to_ty(element, None))


def is_gluon_object(value: Any) -> bool:
    """Whether it is one of Gluon's layouts or tensor descriptors, which are dataclasses."""
    return type(value).__module__.startswith(_PACKAGE) and is_dataclass(value)


def taken_apart(value: Any) -> tuple[str, dict[str, Any]]:
    """The name of such an object's class, and its fields."""
    kind = type(value)
    name = f"{kind.__module__.removeprefix(_PACKAGE)}:{kind.__qualname__}"
    return name, {each.name: getattr(value, each.name) for each in fields(value)}


def put_together(name: str, values: dict[str, Any]) -> Any:
    """Its checks are skipped, since a descriptor's block may be one that a hook has yet to set."""
    qualname = name.partition(":")[2]
    try:
        made = object.__new__(resolve_name(_PACKAGE + name))
    except (ImportError, AttributeError, TypeError, ValueError):
        made = None
    if not (is_gluon_object(made) and values.keys() == {each.name for each in fields(made)}):
        raise InputError(f"this Triton has no Gluon {qualname} like the recorded one; record the call again")
    vars(made).update(values)
    return made
