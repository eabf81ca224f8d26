"""A source's `@flyc.jit` function: the host code that launches its kernels."""

from collections.abc import Mapping
from dataclasses import dataclass
from inspect import Parameter
from typing import Any
from weakref import WeakKeyDictionary

from flydsl.compiler.jit_argument import resolve_signature
from flydsl.compiler.jit_function import JitFunction
from flydsl.compiler.kernel_function import KernelFunction

from kernelpick.jit.fingerprint import fingerprint
from kernelpick.jit.sources import import_file
from kernelpick.variants.errors import InputError, suggest
from kernelpick.variants.template import Source


@dataclass(frozen=True)
class Entry:
    function: Any  # a JitFunction
    params: Mapping[str, Parameter]
    code: str


_entries: WeakKeyDictionary[Source, Entry] = WeakKeyDictionary()


def entry_of(source: Source) -> Entry:
    if source not in _entries:
        _entries[source] = _load(source)
    return _entries[source]


def _load(source: Source) -> Entry:
    module = import_file(source.folder, source.path)
    functions = {name: value for name, value in vars(module).items() if isinstance(value, JitFunction)}
    if source.entry not in functions:
        raise InputError(
            f"{source.path} has no @flyc.jit function {source.entry!r}; {suggest(source.entry, functions)}"
        )
    function = functions[source.entry]
    return Entry(function, resolve_signature(function.func).parameters, fingerprint(function, _contents))


def _contents(value: Any) -> Any:
    if isinstance(value, JitFunction):
        return value.func, value.compile_hints
    if isinstance(value, KernelFunction):
        return value._func, value._name, value._known_block_size
    return value
