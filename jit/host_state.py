"""What keeps extra runs of host code from changing the program's objects, tensors and random numbers."""

import copy
import dis
import random
import re
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from enum import Enum
from functools import partial
from types import FunctionType, MemberDescriptorType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch._C._autograd import _saved_tensors_hooks_get_disabled_error_message as why_hooks_are_off
from torch.autograd.graph import saved_tensors_hooks
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes

from kernelpick.jit.copies import tensors_in, wraps_tensor
from kernelpick.jit.fingerprint import Frontend, describe
from kernelpick.jit.imports import LIBRARIES

_ADDRESS = ("data_ptr", "ptr_range")  # a recorded tensor's
_HOST_RANDOM = re.compile(r"id='(rand\w*|choices?|shuffle|uniform)'|attr='random'")
_SCALARS = {int, float, bool, str, type(None)}
_COPIED_WHOLE = (set, bytearray, np.ndarray, random.Random)


def is_object(value: Any) -> bool:
    """Whether it is an instance of the program's own, whose attributes host code may set."""
    if isinstance(value, torch.nn.Module | SimpleNamespace):
        return True
    home = type(value).__module__.partition(".")[0]
    fixed = isinstance(value, type | Enum | torch.Tensor | tuple | int | float | str)
    return not (fixed or home in LIBRARIES or home == "kernelpick")


class PrivateCopy:
    """Arguments whose lists, dicts and objects are copies. `change` gives what stands for each tensor."""

    def __init__(self, arguments: Mapping[str, Any], change: Callable[[torch.Tensor], Any]) -> None:
        self._change, self._made = change, dict[int, Any]()
        self._parts: list[tuple[Any, list[Any]]] = []  # each copy, and what it first held
        self.value = {name: self._copy(each) for name, each in arguments.items()}
        self._tensors = [
            (each, each.shape, each.stride()) for each in tensors_in(self.value) if storage_id(each)
        ]
        del self._change, self._made

    @property
    def changed(self) -> bool:
        """Whether any of those copies has, or a tensor's shape."""
        reshaped = any((each.shape, each.stride()) != tuple(first) for each, *first in self._tensors)
        return reshaped or any(
            [*map(id, _contents(each))] != [*map(id, first)] for each, first in self._parts
        )

    def _copy(self, value: Any) -> Any:
        if type(value) in _SCALARS or id(value) in self._made:
            return self._made.get(id(value), value)
        if isinstance(value, torch.Tensor):
            made: Any
            made = self._made[id(value)] = self._change(value)
            if made is not value:  # a weight may carry its scale
                own = {name: each for name, each in vars(value).items() if name not in _ADDRESS}
                vars(made).update({name: self._copy(each) for name, each in own.items()})
            return made
        if isinstance(value, tuple):
            items = [*map(self._copy, value)]
            return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
        if isinstance(value, (*_COPIED_WHOLE, np.random.Generator, np.random.RandomState)):  # imported late
            made = self._made[id(value)] = (copy.copy if isinstance(value, set) else copy.deepcopy)(value)
            self._parts.append((made, _contents(made)))
            return made
        holds = isinstance(value, dict | list | deque) or is_object(value) or wraps_tensor(value)
        if not holds or hasattr(value, "__del__"):  # a copy would free what the original owns
            return value
        try:
            made = copy.copy(value)
        except Exception:  # it is a handle of some kind
            return value
        if getattr(made, "__dict__", made) is getattr(value, "__dict__", value):
            return value
        self._made[id(value)] = made
        listed = enumerate(made) if isinstance(made, list | deque) else ()
        for key, item in [*(made.items() if isinstance(made, dict) else listed)]:
            if (new := self._copy(item)) is not item:
                (dict if isinstance(made, dict) else type(made)).__setitem__(made, key, new)
        for name, item in _attributes(made).items():
            object.__setattr__(made, name, self._copy(item))
        self._parts.append((made, _contents(made)))
        return made


def _attributes(value: Any) -> dict[str, Any]:
    found = dict(getattr(value, "__dict__", {}))
    for kind in type(value).__mro__ if hasattr(type(value), "__slots__") else ():
        for name, slot in vars(kind).items():
            if isinstance(slot, MemberDescriptorType) and hasattr(value, name):
                found[name] = getattr(value, name)
    return found


def _contents(value: Any) -> list[Any]:
    items = [*value, *value.values()] if isinstance(value, dict) else []
    return [*items, *(value if isinstance(value, list | deque | set) else ()), *_attributes(value).values()]


def storage_id(tensor: torch.Tensor) -> int | None:
    """None for a tensor with no memory of its own, such as a sparse one."""
    try:
        return int(tensor.untyped_storage()._cdata)
    except RuntimeError:
        return None


def is_index(tensor: torch.Tensor) -> bool:
    return tensor.dtype in (torch.int32, torch.int64)


class Globals:
    """The Python state that a function and its helpers are seen to use, beside their arguments."""

    def __init__(self, source: Any = None, frontend: Frontend = Frontend()) -> None:  # noqa: B008
        self.variables: list[tuple[Callable[[], Any], Callable[[Any], Any]]] = []  # each one's get and set
        self.tables: list[dict[Any, Any]] = []

        def contents(value: Any) -> Any:
            for step in dis.get_instructions(value) if isinstance(value, FunctionType) else ():
                name, code = step.argval, value.__code__
                if step.opname == "STORE_GLOBAL" and name in (scope := value.__globals__):
                    self.variables.append((partial(scope.get, name), partial(scope.__setitem__, name)))
                elif step.opname == "STORE_DEREF" and name in code.co_freevars:
                    cell = value.__closure__[code.co_freevars.index(name)], "cell_contents"
                    self.variables.append((partial(getattr, *cell), partial(setattr, *cell)))
            return value

        def read(value: Any) -> Any:
            if isinstance(value, dict):
                self.tables.append(value)
            return frontend.read(value)

        lines = [*describe(source, Frontend(contents, read=read))]
        self.draws = any(map(_HOST_RANDOM.search, lines))  # from Python's or NumPy's generator


class Originals:
    """The first values of tensors, random generators and global variables, to be put back."""

    def __init__(self, used: Globals) -> None:
        self._tensors: dict[int, tuple[torch.Tensor, torch.Tensor, bool]] = {}
        self._counters: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._variables = [(get, put, get()) for get, put in used.variables]
        self._generators: dict[int, tuple[Callable[[], Any], Callable[[Any], Any], Any]] = {}
        self.drew = False
        self.guessed = False  # a dry run made up values, so nothing that it cached is right
        self.keep(torch.default_generator)
        if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            self.keep(torch.cuda.default_generators[torch.cuda.current_device()])
        if used.draws:  # only then, since other threads often draw from these
            self._generators[id(random)] = random.getstate, random.setstate, random.getstate()
            self._generators[id(np)] = np.random.get_state, np.random.set_state, np.random.get_state()

    def keep(self, value: Any) -> None:
        if isinstance(value, torch.Generator) and id(value) not in self._generators:
            if value.device.type == "cpu" or not torch.cuda.is_current_stream_capturing():
                self._generators[id(value)] = value.get_state, value.set_state, value.get_state()
            return
        key = isinstance(value, torch.Tensor) and not value.is_meta and storage_id(value)
        if key and key not in self._tensors:
            storage = value.untyped_storage()
            with torch.inference_mode(False):
                whole = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
            self._tensors[key] = whole, whole.clone(), is_index(value)

    def restore(self) -> None:
        for key, (now, first, counts) in self._tensors.items():
            if not torch.equal(now, first):
                now.copy_(first)
                if counts:
                    self._counters[key] = now, first
        for get, put, first in self._generators.values():
            if not _is_same(get(), first):
                self.drew = True
                put(first)
        for _, put, first in self._variables:
            put(first)

    def reset_counters(self) -> None:
        """Those that `restore` has seen change. Left to grow, a position would soon be out of bounds."""
        for now, first in self._counters.values():
            now.copy_(first)


def _is_same(now: Any, first: Any) -> bool:
    if isinstance(now, tuple):
        return all(map(np.array_equal, now, first))
    return torch.equal(now, first)


class Keeping(TorchFunctionMode):
    """Keeps each generator and tensor that code uses, but for those that it makes, and `others`."""

    def __init__(self, originals: Originals, others: Collection[torch.Tensor]) -> None:
        super().__init__()
        self._originals, self._own = originals, {*map(storage_id, others)}

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        self._originals.keep((kwargs or {}).get("generator"))
        for each in tensors_in([args, kwargs]):
            if storage_id(each) not in self._own:
                self._originals.keep(each)
        result = func(*args, **kwargs or {})
        self._own.update(map(storage_id, tensors_in(result)))
        return result


@contextmanager
def leaving_no_trace(arguments: Mapping[str, Any], used: Globals) -> Iterator[Originals]:
    """Autocast keeps no casts meanwhile, or a real call would find ones that have no gradient.

    The caller's dispatch modes and saved-tensor hooks see nothing, or a checkpoint would replay these runs.
    """
    originals, caches = Originals(used), torch.is_autocast_cache_enabled()
    tables = [(each, each.copy()) for each in used.tables]
    for each in arguments.values():
        if isinstance(each, torch.Generator):
            originals.keep(each)
    torch.set_autocast_cache_enabled(False)
    hooks = saved_tensors_hooks(torch.Tensor.detach, lambda each: each)
    try:
        with _disable_current_modes(), nullcontext() if why_hooks_are_off() else hooks:
            yield originals
    finally:
        torch.set_autocast_cache_enabled(caches)
        originals.restore()
        for table, before in tables:
            _drop_dry_entries(table, before, every=originals.guessed)


def _drop_dry_entries(table: dict[Any, Any], before: Mapping[Any, Any], *, every: bool) -> None:
    """What a dry run has cached where a real call would find it: its tensors, or `every` new entry."""
    for key, value in table.copy().items():
        is_new = value is not before.get(key) and "meta" not in repr(key)
        if is_new and (every or any(each.is_meta for each in tensors_in(value))):
            if key in before:
                table[key] = before[key]
            else:
                del table[key]
