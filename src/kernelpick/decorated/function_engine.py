"""A function template that declares its problem and tensors: an engine whose dispatch is the function."""

import inspect
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, cast

import torch

from kernelpick.decorated.function_memory import Alignment, Memory, TracedMemory
from kernelpick.decorated.space import Space
from kernelpick.jit.copies import tensors_in
from kernelpick.jit.triton_backend import dry_run
from kernelpick.variants.descriptors.files import Place
from kernelpick.variants.descriptors.parts import build_signature
from kernelpick.variants.descriptors.schema import Ued
from kernelpick.variants.descriptors.schema_base import check
from kernelpick.variants.descriptors.scope import Scope
from kernelpick.variants.dispatch import (
    Argument,
    Buffer,
    Launch,
    OpaqueDispatch,
    Schedule,
    TensorDescriptorArg,
    Work,
    Workload,
)
from kernelpick.variants.dtypes import DTYPES, dtype_name
from kernelpick.variants.engine import EngineSpec
from kernelpick.variants.errors import InputError, suggest
from kernelpick.variants.expr import Env, Expr, Lit
from kernelpick.variants.fields import FIELD_TYPES, split_values
from kernelpick.variants.problem import POINTER_ALIGNMENT, Problem, Signature
from kernelpick.variants.target import Target
from kernelpick.variants.template import Source, Variant
from kernelpick.variants.tracing import Traced

HOST = "host.py"
_TENSOR = re.compile(r"([^\[]+)\[(.*)\]", re.DOTALL)
_ANY_ID = "00000000-0000-4000-8000-000000000000"


def declared_signature(
    function: Any,
    name: str,
    problem: Mapping[str, Any],
    inputs: Mapping[str, Any],
    outputs: Mapping[str, Any],
    batch: Collection[str],
) -> Signature:
    """The short forms become an engine descriptor's entries, and are checked as those are."""
    params = inspect.signature(function).parameters
    place = Place(Path(function.__code__.co_filename), function.__name__)
    for each in set(batch) - problem.keys():
        raise (place / "batch").fault(f"{each!r} is not a symbol; {suggest(each, problem)}")

    def symbol(name: str, given: Any) -> dict[str, Any]:
        if isinstance(given, type):
            given = {"type": FIELD_TYPES.get(given, given.__name__)}
        elif isinstance(given, list | tuple) and given:
            are_dtypes = all(dtype_name(each) in DTYPES for each in given)
            given = {"type": "dtype" if are_dtypes else FIELD_TYPES.get(type(given[0])), "enum": [*given]}
        elif not isinstance(given, Mapping):
            raise (place / "problem" / name).fault("must be a type such as int, a list of values, or a dict")
        return {"name": name, "batch": name in batch, **given}

    def tensor(name: str, given: Any, access: str) -> dict[str, Any]:
        if name not in params:
            raise place.fault(f"it has no parameter for the tensor {name!r}; {suggest(name, params)}")
        if isinstance(given, str) and (match := _TENSOR.fullmatch(given.strip())):
            given = {"dtype": match[1], "shape": _dims(match[2])}
        elif not isinstance(given, Mapping):
            raise (place / name).fault(f"{given!r} is not a dtype and a shape, such as 'fp32[m, 2 * n]'")
        return {"name": name, "access": access, "optional": params[name].default is None, **given}

    ued = {
        "version": "1.0",
        "id": _ANY_ID,
        "metadata": _ANY_ID,
        "name": name,
        "problem": [symbol(*each) for each in problem.items()],
        "tensors": [
            *(tensor(*each, "read") for each in inputs.items()),
            *(tensor(*each, "write") for each in outputs.items()),
        ],
    }
    return build_signature(cast(Ued, check(Ued, ued, place)), place)


def _dims(text: str) -> list[str]:
    """Splits at the commas that are outside parentheses."""
    dims = [""]
    for part in split_values(text):
        is_open = dims[-1].count("(") > dims[-1].count(")")
        dims[-1:] = [f"{dims[-1]}, {part}"] if is_open else [dims[-1], part]
    return dims[1:]


def engine_spec(
    function: Any, space: Space, work: Sequence[Mapping[str, Any]], workspace: str | int | None
) -> EngineSpec:
    spec, file = space.spec, Path(function.__code__.co_filename).resolve()
    place, signature = Place(file, function.__name__), spec.signature
    known = [*signature.tensors, *signature.symbols, *spec.fields, "target"]
    for name, param in inspect.signature(function).parameters.items():
        if name not in known and param.kind is not param.VAR_KEYWORD:
            raise place.fault(f"its parameter {name!r} is no tensor, symbol or field; {suggest(name, known)}")
    sizes = [name for name, each in signature.symbols.items() if each.type == "int"]
    workload = tuple(_work(each, space.scope, place / "work" / at) for at, each in enumerate(work))
    dispatch = FunctionDispatch(
        workload or space.guessed_work(sizes),
        # No limit admits a variant whose need is unknown.
        Lit(None) if workspace is None else space.scope.read(workspace, place / "workspace"),
        function,
        space,
        file,
    )
    host = file.with_name(HOST)
    return replace(
        spec,
        packs=(replace(spec.packs[0], dispatch=dispatch),),
        host=host if host.is_file() else None,
        function=f"{file}:{function.__name__}",
    )


def _work(hints: Mapping[str, Any], scope: Scope, place: Place) -> Work:
    known = [each.name for each in fields(Work)]
    for name in hints.keys() - known:
        raise place.fault(f"{name!r} is not a hint; {suggest(name, known)}")
    return Work(**scope.read_named(hints, place))


class FunctionDispatch(OpaqueDispatch):
    """Its launches are those that the function makes on meta tensors."""

    def __init__(self, workload: Workload, workspace: Expr, function: Any, space: Space, file: Path) -> None:
        super().__init__(workload, workspace)
        self._function, self._space, self._file = function, space, file
        self._params = inspect.signature(function).parameters
        self._sources: dict[Any, Source] = {}  # requests are equal only if their sources are one object

    def schedule(self, variant: Variant, problem: Problem, context: Env) -> Schedule:
        sizes = [size for each in problem.layouts.values() for size in (*each.dims, *each.strides)]
        traced = any(isinstance(each, Traced) for each in (*sizes, *problem.symbols.values()))
        target = Target(**{each.name: cast(Any, context[f"device.{each.name}"]) for each in fields(Target)})
        params, values = self._params, {"target": target, **problem.declared_values}
        unset = (name for name in variant.metadata if name not in params or _is_required(params[name]))
        arguments = {name: values[name] for name in params if name in values}
        arguments |= dict.fromkeys([*unset, *problem.signature.tensors])
        arguments |= self._space.choice(variant).kwargs
        try:
            with torch.inference_mode(False), dry_run.skipping_launches(target):
                with (memory := (TracedMemory if traced else Memory)(problem.layouts)):
                    self._function(**arguments | memory.tensors)
                listed = cast(dry_run.Listed, dry_run.this_thread.listed)
            if listed.unread:
                raise InputError(f"a plan cannot hold {listed.unread[0]}")
            memory.check()
            launches = tuple(self._launch(each, memory) for each in listed.launches if all(each.grid))
            _check_outputs(launches, problem)
        except Exception as error:
            cause = error if isinstance(error, InputError) else f"it raises {error!r}"
            raise InputError(
                f"{self._file}: {self._function.__name__}: {cause} (for {problem}, with {variant})"
            ) from error
        return Schedule(launches, memory.workspace_bytes)

    def _launch(self, launch: dry_run.Launch, memory: Memory) -> Launch:
        kernel = launch.kernel
        x, y, z = (cast(int, each) if type(each) is Traced else int(each) for each in launch.grid)
        given = {**dict(zip(kernel.names, launch.args, strict=False)), **launch.kwargs}
        args = {name: _argument(each, memory) for name, each in given.items() if name in kernel.names}
        options = {name: each for name, each in given.items() if name not in args and each is not None}
        if kernel.function not in self._sources:
            self._sources[kernel.function] = self._source(kernel)
        source = self._sources[kernel.function]
        return Launch(source.entry, source, (x, y, z), args, {}, options, POINTER_ALIGNMENT)

    def _source(self, kernel: Any) -> Source:
        """A compile worker imports the kernel's file, or else the function's, which has imported it."""
        name, folder = kernel.function.__name__, self._file.parent
        file = Path(kernel.function.__code__.co_filename).resolve()
        file = file if file.is_relative_to(folder) else self._file
        if file == self._file and self._function.__module__ == "__main__":
            raise InputError(f"finding the kernel {name} would run this script again; move both to a module")
        return Source("triton", folder, file, name, gluon=kernel.gluon)


def _is_required(param: inspect.Parameter) -> bool:
    return param.default is param.empty


def _argument(value: Any, memory: Memory) -> Argument:
    if isinstance(value, torch.Tensor):
        return memory.buffer(value)
    if hasattr(value, "block_shape"):
        if getattr(value, "padding", "zero") != "zero":
            raise InputError("a plan's tensor descriptors pad only with zeros")
        shape, strides, block = (tuple(each) for each in (value.shape, value.strides, value.block_shape))
        return TensorDescriptorArg(memory.buffer(value.base), shape, strides, block)
    if isinstance(value, Alignment):
        raise InputError("a plan cannot pass a kernel an address; pass the tensor")
    if tensors_in(value):
        raise InputError("a plan cannot pass a kernel a tuple of tensors")
    return cast(Argument, value.value if type(value).__name__ == "constexpr" else value)


def _check_outputs(launches: Sequence[Launch], problem: Problem) -> None:
    """The caller would get whatever the memory held before."""
    buffers = (getattr(each, "buffer", each) for launch in launches for each in launch.args.values())
    given = {each.name for each in buffers if isinstance(each, Buffer) and each.offset is None}
    for name, layout in problem.layouts.items():
        if not problem.signature.tensors[name].read and name not in given and 0 not in layout.dims:
            raise InputError(f"no kernel is given the output {name}; write to it, and return nothing")
