"""A plain Python function under `kernelpick.template`, with the interface of a kernel."""

import inspect
import sys
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from functools import cached_property, partial
from inspect import Parameter
from types import MethodType, ModuleType
from typing import Any

import torch

from kernelpick.decorated.call import MOST_DIMS, plain
from kernelpick.jit.backend import interpreting
from kernelpick.jit.device import current_device
from kernelpick.jit.fingerprint import Frontend, draws_random, fingerprint
from kernelpick.jit.host_state import Globals, is_object
from kernelpick.jit.imports import COMPILERS, LIBRARIES
from kernelpick.jit.triton_backend.counting.functions import LaunchCounter
from kernelpick.jit.triton_backend.dry_run import DryRun, dry_runs, this_thread
from kernelpick.jit.triton_backend.user_kernels import layers
from kernelpick.runtime.compiling import default_compiler
from kernelpick.variants.counts import Launched, UnreadableError
from kernelpick.variants.dtypes import DTYPES
from kernelpick.variants.errors import InputError, suggest
from kernelpick.variants.target import Target


class PlainFunction:
    """Its fields are passed by keyword, and so is every argument of a call that is being decided."""

    star = None
    owner: type | None = None  # the class, if it is a method

    def __init__(self, function: Any, fields: Collection[str], partial_fields: Collection[str]) -> None:
        """Some variants have no value for the `partial_fields`."""
        self.wrapped: Any = self
        self.interpreted = interpreting()
        self.body = function  # with any other decorators
        self.function = self.fn = inspect.unwrap(function)
        self._frontend = Frontend(read=partial(_definitions, str(function.__module__).partition(".")[0]))
        name, params = function.__name__, dict(inspect.signature(function).parameters)
        if self.fn.__code__.co_flags & (
            inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
        ):
            raise InputError(
                f"{name} is a generator or is async, so a call launches nothing that could be timed"
            )
        takes_any = any(each.kind is Parameter.VAR_KEYWORD for each in params.values())
        params = {name: each for name, each in params.items() if each.kind is not Parameter.VAR_KEYWORD}
        for field in (each for each in fields if each not in params and not takes_any):
            raise InputError(
                f"{name} has no parameter {field!r}, and a function's fields are its keyword parameters; "
                f"{suggest(field, params)}"
            )
        earlier = None  # a field
        for each in params.values():
            if each.kind in (Parameter.VAR_POSITIONAL, Parameter.POSITIONAL_ONLY):
                raise InputError(f"{name} must be able to take each argument by name, and not so {each.name}")
            if each.name in partial_fields and each.default is each.empty:
                raise InputError(f"some variants of {name} have no {each.name}; give the parameter a default")
            if earlier and each.name not in fields and each.kind is not Parameter.KEYWORD_ONLY:
                raise InputError(f"the field {earlier} of {name} comes before {each.name}; put fields last")
            earlier = each.name if each.name in fields else earlier
        self.signature = inspect.Signature([each for each in params.values() if each.name not in fields])
        self.names = self.arg_names = [*self.signature.parameters]
        self.required = [each for each in self.names if params[each].default is Parameter.empty]
        self.defaults = {each: params[each].default for each in self.names if each not in self.required}

    @cached_property
    def code(self) -> str:
        return fingerprint(self._source, self._frontend)

    @cached_property
    def draws_random(self) -> bool:
        return draws_random(self._source, self._frontend)

    @cached_property
    def globals(self) -> Globals:
        return Globals(self._source, self._frontend)

    @property
    def _source(self) -> Any:
        return (self.body, self._frontend.read(self.owner)) if self.owner else self.body

    def device_index(self) -> int | None:
        """Raises RuntimeError if there is no device, as Triton does."""
        if (device := current_device()) is None:
            raise RuntimeError("there is no GPU")
        index: int | None = device.handle.index
        return index

    def values(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """A call's arguments by name, with the defaults."""
        return {**self.defaults, **dict(zip(self.names, args, strict=False)), **kwargs}

    def dry_runs(
        self,
        arguments: Mapping[str, Any],
        configs: Sequence[Mapping[str, Any]],
        target: Target,
        grad: bool = False,
    ) -> list[DryRun]:
        """One for each config. Raises UnreadableError."""
        return dry_runs(self.body, arguments, configs, target, grad=grad, used=self.globals)

    def group_counter(
        self, configs: Sequence[Mapping[str, Any]], target: Target
    ) -> Callable[..., list[Launched]]:
        """Counts the launches of these configs, given a call's `args` and `kwargs`."""
        counter, latest = LaunchCounter(), dict[Hashable, list[Launched] | str]()

        def count(args: Sequence[Any], kwargs: Mapping[str, Any], grid: None) -> list[Launched]:
            nonlocal latest
            arguments = self._whole(self.values(args, kwargs))
            # One decision asks several times.
            if (found := latest.get(key := repr(_described([*arguments.values()], True)))) is None:
                try:
                    found = counter(self.dry_runs(arguments, configs, target))
                except UnreadableError as error:
                    found = str(error)
                latest = {key: found}
            if isinstance(found, str):
                raise UnreadableError(found)
            return found

        return count

    def _whole(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """The arguments. A tensor that is named only by `x_dtype`, `x_0` and so on is contiguous."""
        found = {name: given[name] for name in self.names if name in given}
        for name in self.names:
            if found.get(name) is None and (dtype := DTYPES.get(given.get(f"{name}_dtype", ""))):
                shape = [
                    given[axis] for axis in map(f"{name}_{{}}".format, range(MOST_DIMS)) if axis in given
                ]
                found[name] = torch.empty(shape, dtype=getattr(torch, dtype.torch), device="meta")
        if missing := [name for name in self.required if name not in found]:
            raise UnreadableError(
                f"the launches, for want of {', '.join(missing)}; a tensor x needs x_dtype, x_0 and so on"
            )
        return found

    def key_maker(self, exact: Collection[str], *, sizes: bool) -> Callable[..., Any]:
        """Gives a call's key. Equal keys mean equal tuning keys and, with `sizes`, shapes and integers.

        The function is generated, since a loop over the parameters would take several times as long. Its text
        holds only their names, which Python has already accepted as such.
        """
        scope = {
            "_kp_device": int if self.device_index() is None else torch._C._cuda_getDevice,
            "_kp_thread": this_thread,
            "_kp_grad": torch.is_grad_enabled,
            "_kp_plain": plain,
            "_kp_defaults": self.defaults,
            "_kp_other": _described,
            "_kp_type": type,
            "_kp_int": int,
            "_kp_float": float,
            "_kp_tensors": frozenset([torch.Tensor, torch.nn.Parameter]),
        }
        header, parts = list[str](), ["_kp_device()", "(_kp_records := _kp_grad())", "not _kp_thread.listed"]
        for name, param in self.signature.parameters.items():
            if param.kind is Parameter.KEYWORD_ONLY and "*" not in header:
                header.append("*")
            header.append(f"{name}=_kp_defaults[{name!r}]" if name in self.defaults else name)
            whole = sizes or any(name in (each, each.rpartition("_")[0]) for each in exact)
            shape, integer = (f"{name}.shape", name) if whole else ("0", "0")
            parts.append(
                f"({shape}, {name}.dtype, {name}.is_contiguous() or {name}.stride(),"
                f" _kp_records and {name}.requires_grad)"
                f" if (_kp_kind := _kp_type({name})) in _kp_tensors"
                f" else {integer} if _kp_kind is _kp_int"
                f" else () if _kp_kind is _kp_float"
                f" else None if {name} is None else _kp_other({name}, {whole})"
            )
            if name in exact:
                parts.append(f"_kp_kind is _kp_int or _kp_plain({name})")
        key_of: Callable[..., Any] = eval(f"lambda {', '.join(header)}: ({', '.join(parts)},)", scope)
        return key_of

    def bound(self, config: Mapping[str, Any]) -> Callable[..., Any]:
        """What a call with this config runs."""
        body = partial(self.body, **config)
        if "flydsl" not in sys.modules or not (device := current_device()) or device.target.vendor != "amd":
            return body
        from kernelpick.jit.flydsl_backend.within import taking_launches

        return taking_launches(body, default_compiler)


def _described(value: Any, sizes: bool) -> Any:
    """A key must not keep a tensor alive, or tell apart the values of a float."""
    if isinstance(value, torch.Tensor):
        return type(value), value.shape, value.dtype, value.stride(), value.requires_grad
    if isinstance(value, tuple | list):
        return tuple(_described(each, sizes) for each in value)
    if isinstance(value, dict):
        return tuple(value), _described([*value.values()], sizes)
    if isinstance(value, float) or (type(value) is int and not sizes):
        return type(value)
    if hasattr(value, "block_shape"):
        return _described([value.base, value.shape, value.strides, value.block_shape], sizes)
    if is_object(value) or isinstance(value, torch.Generator):  # its repr may be slow, or read a tensor
        return type(value)
    return type(value), value if isinstance(value, int | str | torch.dtype) else plain(value)


def _definitions(package: str, value: Any) -> Any:
    """What counts of a global that host code reads: code and constants, but not the state of a run.

    Other installed packages are known by name alone, but for their kernels.
    """
    if isinstance(value, dict | list | set):
        items = value.values() if isinstance(value, dict) else value
        return [_definitions(package, each) for each in items if callable(each)]
    if isinstance(value, ModuleType):
        return value.__name__
    if isinstance(value, MethodType):
        return [_definitions(package, each) for each in (value.__func__, value.__self__)]
    named = inspect.isfunction(value) or isinstance(value, type)
    home = str((value if named else type(value)).__module__)
    top, file = home.partition(".")[0], str(getattr(sys.modules.get(home), "__file__", ""))
    if top in COMPILERS or not hasattr(value, "__dict__"):
        return value
    if not named and len(wrappers := [*layers(value)]) > 1:  # it is decorated
        return wrappers[-1]
    kind = value if named else type(value)
    if top != package and (top == "kernelpick" or "-packages" in file):
        return f"{home}.{kind.__name__}"
    if callable(value) and not isinstance(value, type | torch.nn.Module):
        return value
    if top in LIBRARIES and not is_object(value):
        return f"{home}.{kind.__name__}"
    # Of a class or an object, its functions and kernels count, and a class's constants.
    owners = [each for each in kind.__mro__ if each.__module__.partition(".")[0] not in LIBRARIES]
    members = [item for owner in owners for item in vars(owner).items()]
    held = [each for _, each in members] + ([] if named else [*vars(value).values()])
    code = [getattr(each, "__func__", each) for each in held if not isinstance(each, type)]
    return [
        kind.__name__,
        [(name, each) for name, each in members if name.isupper() and type(each) in (int, float, bool, str)],
        [_definitions(package, each) for each in code if inspect.isfunction([*layers(each)][-1])],
    ]
