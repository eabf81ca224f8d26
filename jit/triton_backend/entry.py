"""A source's kernel, unwrapped."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from triton.runtime.autotuner import Heuristics
from triton.runtime.jit import JITFunction, KernelInterface

from kernelpick.jit.fingerprint import fingerprint
from kernelpick.jit.sources import import_file
from kernelpick.variants.errors import InputError, suggest
from kernelpick.variants.template import Source


@dataclass(frozen=True)
class Entry:
    kernel: Any  # a JITFunction, or the interpreter's stand-in for one
    params: Sequence[Any]  # Triton's KernelParam
    heuristics: Mapping[str, Callable[[dict[str, Any]], Any]]  # from `triton.heuristics`, outermost first
    code: str


_entries: WeakKeyDictionary[Source, Entry] = WeakKeyDictionary()


def entry_of(source: Source) -> Entry:
    if source not in _entries:
        _entries[source] = _load(source)
    return _entries[source]


def _load(source: Source) -> Entry:
    module = import_file(source.folder, source.path)
    kernels = {name: value for name, value in vars(module).items() if isinstance(value, KernelInterface)}
    if source.entry not in kernels:
        raise InputError(
            f"{source.path} has no Triton kernel {source.entry!r}; {suggest(source.entry, kernels)}"
        )
    kernel, heuristics = kernels[source.entry], {}
    while isinstance(kernel.fn, KernelInterface):
        if isinstance(kernel, Heuristics):
            heuristics.update(kernel.values)
        elif getattr(kernel, "reset_to_zero", None) or any(
            each.pre_hook for each in getattr(kernel, "configs", ())
        ):
            raise InputError(
                f"{source.path}: {source.entry} relies on its autotuner's hooks, which a dispatch "
                "does not run; do their work in a launch of its own"
            )
        kernel = kernel.fn
    declared = kernel if isinstance(kernel, JITFunction) else JITFunction(kernel.fn, **kernel.kwargs)
    return Entry(kernel, declared.params, heuristics, fingerprint(declared))
