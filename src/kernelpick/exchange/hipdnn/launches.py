"""A compiled program in hipDNN's terms: its launches, and the conditions under which they are right."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from importlib import import_module
from typing import Any, NamedTuple

from kernelpick.jit.backend import Binary, Program, Step, context_of
from kernelpick.jit.code_object import amdgpu_metadata
from kernelpick.variants.dispatch import (
    WORKSPACE_ALIGNMENT,
    Buffer,
    ExprDispatch,
    LaunchFormula,
    TensorDescriptorArg,
    TensorDescriptorFormula,
)
from kernelpick.variants.dtypes import DTYPES
from kernelpick.variants.engine import Pack
from kernelpick.variants.errors import KernelpickError
from kernelpick.variants.expr import Expr, Lit, Op, Ref, Value, evaluate, op
from kernelpick.variants.expr.tree import LIST
from kernelpick.variants.problem import POINTER_ALIGNMENT, SMALL_STORAGE, TENSOR_FACTS, TensorSpec

# Products of one arch differ in these, and hipDNN knows them. The target's other facts become numbers.
LEFT_TO_THE_DEVICE = ("device.cu_count", "device.multi_processor_count")
_FLYDSL_TYPES = {"Boolean": "u1", "Int": "i", "Uint": "u", "Float": "fp"}
_DECLARABLE = {None, "i32", "u32", "i64", "f32"}  # a pointer has no type
_SCRATCH = ("global_scratch", "profile_scratch")  # pointers that Triton appends to a kernel's own
BUILT_FOR = "the arguments are of the kind that the code object was compiled for"


class Formulas:
    """Rewrites one program's expressions. They hold wherever the same tensors and intermediates exist."""

    def __init__(self, program: Program, dispatch: ExprDispatch) -> None:
        variant, problem, context = program.variant, program.problem, context_of(program.target)
        self.env = {**context, **problem.env, **variant.env}
        plain = {f"kernel.{name}" for name, each in variant.template.fields.items() if not each.nullable}
        self._known: dict[str, Expr] = {
            name: Lit(value)
            for name, value in {**context, **variant.env}.items()
            if name not in plain and name not in LEFT_TO_THE_DEVICE
        }
        for name in problem.signature.tensors.keys() - problem.layouts.keys():
            self._declare(name, {})
        self.workspace: Expr = Lit(0)
        self.intermediates: dict[str, tuple[Expr, str, list[Expr]]] = {}  # offset, dtype and shape
        for each in dispatch.intermediates:
            if evaluate(each.when, self.env):
                self._add_intermediate(each)
            else:
                self._declare(each.name, {})

    def __call__(self, expr: Expr) -> Expr:
        return lowered(expr.substitute(self._resolve))

    def value(self, expr: Expr) -> Value:
        return evaluate(self(expr), self.env)

    def _resolve(self, ref: Ref) -> Expr:
        if ref.name not in self._known and ref.indexed and (base := ref.indexed[0]) in self._known:
            return Lit(evaluate(ref, {base: evaluate(self._known[base], {})}))
        return self._known.get(ref.name, ref)

    def _add_intermediate(self, spec: TensorSpec) -> None:
        dtype, dims = spec.layout(self.env).dtype, [self(dim) for dim in spec.shape]
        offset = self(op("ceil_div", self.workspace, WORKSPACE_ALIGNMENT) * WORKSPACE_ALIGNMENT)
        self.workspace = self(offset + op("*", DTYPES[dtype].size, *dims))
        self.intermediates[spec.name] = offset, dtype, dims
        facts = replace(spec, shape=tuple(dims)).contiguous
        facts |= {"dtype": Lit(dtype), "small": op("<", self.workspace, SMALL_STORAGE)}
        for name in ("dims", "strides"):
            facts[name] = op(LIST, *(facts[f"{name}[{axis}]"] for axis in range(len(dims))))
        self._declare(spec.name, facts)

    def _declare(self, tensor: str, facts: Mapping[str, Expr]) -> None:
        self._known |= {f"{tensor}.{fact}": facts.get(fact, Lit(None)) for fact in (*TENSOR_FACTS, *facts)}


def lowered(expr: Expr) -> Expr:
    """With constants folded, and without the operators that hipDNN lacks."""
    if not isinstance(expr, Op):
        return expr
    if not expr.refs:
        return Lit(evaluate(expr, {}))
    args = tuple(map(lowered, expr.args))
    if expr.name == "//":
        return op("-", op("ceil_div", op("-", args[0]), args[1]))
    if expr.name == "next_pow2":
        return op("pow", 2, op("ceil_div", op("log2", op("max", args[0], 1)), 1))
    return Op(expr.name, args)


class NotExportableError(KernelpickError):
    """The variant runs here, but hipDNN's descriptors cannot say how."""


class Parameter(NamedTuple):
    """One of a kernel's parameters: how it is passed, or else the formula whose value is compiled in."""

    argument: dict[str, Any] | None = None
    promises: Sequence[Expr] = ()  # what the binary assumes about the argument
    constant: Expr | None = None


def _pointer(
    name: str, tensor: str, formulas: Formulas, *, aligned: bool, small: bool = False, unit: int | None = None
) -> Parameter:
    dtype, facts = Ref(f"{tensor}.dtype"), {"aligned": aligned, "small": small}
    promises = [op("==", dtype, formulas.value(dtype))]
    promises += [op("==", Ref(f"{tensor}.{fact}"), True) for fact in facts if facts[fact]]
    if unit is not None:  # FlyDSL compiles in this axis's stride of 1, and takes 32-bit sizes
        promises.append(op("==", Ref(f"{tensor}.strides[{unit}]"), 1))
        promises += [op("<", dim, 2**31) for dim in _axes(tensor, "dims", formulas)]
    source = {"from": "intermediate" if tensor in formulas.intermediates else "tensor", "ref": f"${tensor}"}
    return Parameter({"name": name, "kind": "pointer", "source": source}, promises)


def _scalar(name: str, formula: Expr, formulas: Formulas, kind: str, multiple_of: int = 1) -> Parameter:
    """A number that is passed at launch. `kind` is its type, as Triton spells it."""
    promises = [op("present", formula)]
    if kind[0] in "iu" and kind != "u1":
        signed, bits = kind[0] == "i", min(int(kind[1:]), 54)
        promises = [op("<=", -signed * 2 ** (bits - 1), formula, 2 ** (bits - signed) - 1)]
        if multiple_of > 1 or not isinstance(formula, Ref):  # a quotient may not be whole
            promises.append(op("divisible", formula, multiple_of))
    source, kind = {"from": "expr", "expr": formulas(formula).to_json()}, kind.replace("fp", "f")
    return Parameter({"name": name, "kind": "scalar", "type": kind, "source": source}, promises)


def _parameters(
    step: Step, launch: LaunchFormula, formulas: Formulas
) -> tuple[list[Parameter], LaunchFormula | None]:
    """Gives the parameters in order, less absent tensors; and the launch, if `triton.heuristics` read it."""
    source = step.request.source
    entry = import_module(f"kernelpick.jit.{source.kind}_backend.specialise").entry_of(source)
    launch = replace(launch, args={**launch.by_name(entry.required), **launch.args})
    if any(isinstance(arg, TensorDescriptorArg) for arg in step.args):
        raise NotExportableError("it takes a tensor descriptor, which hipDNN cannot pass")
    specs = json.loads(step.request.spec)["params"]
    if source.kind == "flydsl":
        return list(_of_flydsl(entry.params, specs, launch, formulas)), None
    found: list[Parameter] = []
    for param, value, (kind, detail) in zip(entry.params, step.args, specs, strict=True):
        if isinstance(value, Buffer):
            aligned, small = (name in dict(detail) for name in ("tt.divisibility", "tt.pointer_range"))
            found.append(_pointer(param.name, value.name, formulas, aligned=aligned, small=small))
            continue
        assert not isinstance(value, TensorDescriptorArg)
        formula = Lit(value) if param.name in entry.heuristics else _formula(launch, param.name, Lit(value))
        if kind == "constexpr":
            found.append(Parameter(constant=formula))
        else:
            found.append(_scalar(param.name, formula, formulas, kind, dict(detail).get("tt.divisibility", 1)))
    return found, launch if entry.heuristics else None


def _of_flydsl(
    params: Any, specs: list[Any], launch: LaunchFormula, formulas: Formulas
) -> Iterator[Parameter]:
    from kernelpick.jit.flydsl_backend.specialise import SCALAR, STREAM, TENSOR

    for (name, param), (kind, *details) in zip(params.items(), specs, strict=True):
        if kind == TENSOR:
            unit, aligned = details[2], details[3] == POINTER_ALIGNMENT
            yield _pointer(name, str(launch.args[name]), formulas, aligned=aligned, unit=unit)
        elif kind == SCALAR:
            family = details[0].rstrip("0123456789")
            type_name = details[0].replace(family, _FLYDSL_TYPES[family])
            yield _scalar(name, _formula(launch, name, Lit(param.default)), formulas, type_name)
        elif kind != STREAM:
            yield Parameter(constant=_formula(launch, name, Lit(None)))


def _formula(launch: LaunchFormula, name: str, default: Expr) -> Expr:
    given = {**launch.args, **launch.constants}.get(name, default)
    if isinstance(given, TensorDescriptorFormula):
        # It is passed as None, which its block or its tensor's absence decides.
        return op("if", op("==", op("*", *given.block), 0), None, True)
    return Lit(None) if isinstance(given, str) else given


def dispatch_of(
    program: Program, binaries: dict[str, Binary], dispatch: ExprDispatch, formulas: Formulas, symbol: str
) -> dict[str, Any]:
    """Gives hipDNN's declarative launch where that suffices, or else a native `symbol` and its recipe."""
    by_name, steps = {launch.name: launch for launch in dispatch.launches}, program.steps
    launches = {step.name: _launch(step, binaries[step.name], by_name[step.name], formulas) for step in steps}
    first = launches[steps[0].name]
    simple = len(launches) == 1 and not formulas.intermediates and "args_signature" in first
    if simple and all(arg.get("type") in _DECLARABLE for arg in first["args_signature"]):
        return first
    recipe = {
        "workspace_bytes": formulas.workspace.to_json(),
        "intermediates": [
            {"name": f"${name}", "offset": at.to_json(), "dtype": dtype, "shape": [d.to_json() for d in dims]}
            for name, (at, dtype, dims) in formulas.intermediates.items()
        ],
        "launches": [{"name": name, **launch} for name, launch in launches.items()],
    }
    return {"dispatch_symbol": symbol, "provenance": recipe}


def _launch(step: Step, binary: Binary, launch: LaunchFormula, formulas: Formulas) -> dict[str, Any]:
    args = [each.argument for each in _parameters(step, launch, formulas)[0] if each.argument]
    if step.request.source.kind == "flydsl":
        # Its launcher, which is no part of the code object, decides the grid and the kernel's arguments.
        return {"launcher": step.request.source.entry, "launcher_args": args}
    metadata = json.loads(binary.loader)["metadata"]
    if metadata.get("launch_cooperative_grid") or metadata.get("num_ctas", 1) != 1:
        raise NotExportableError("it needs a cooperative or clustered launch, which hipDNN cannot describe")
    if any(metadata.get(f"{name}_size") for name in _SCRATCH):
        raise NotExportableError("it needs scratch memory from Triton's allocator")
    (kernel,) = amdgpu_metadata(binary.code)["amdhsa.kernels"]
    kinds = [arg[".value_kind"] for arg in kernel[".args"] if not arg[".value_kind"].startswith("hidden_")]
    args += [{"name": f"triton.{name}", "kind": "workspace"} for name in _SCRATCH]
    if kinds != ["by_value" if arg["kind"] == "scalar" else "global_buffer" for arg in args]:
        raise NotExportableError("the code object takes other arguments than the kernel declares")
    return {
        "grid": {axis: formulas(size).to_json() for axis, size in zip("xyz", launch.grid, strict=True)},
        "block": {"x": binary.threads, "y": 1, "z": 1},
        "shared_mem_bytes": binary.shared_bytes,
        "args_signature": args,
    }


def conditions_of(
    program: Program, pack: Pack, dispatch: ExprDispatch, formulas: Formulas
) -> dict[str, Expr]:
    """By name: the pack's matchers, the device's limits, and all that the compiler was promised."""
    groups: dict[str, list[Expr]] = {}
    for matcher in (*pack.matchers, *dispatch.limits(program.target)):
        groups.setdefault(matcher.name, []).append(op("==", matcher.criteria, True))
    groups.setdefault(BUILT_FOR, []).extend(
        [*program.variant.template.constraints, *_assumptions(program, dispatch, formulas)]
    )
    conditions = {}
    for name, tests in groups.items():
        rewritten = list(dict.fromkeys(map(formulas, tests)))
        for test in rewritten:
            if formulas.value(test) is not True:
                raise NotExportableError(f"hipDNN cannot be told that `{test}`")
        # What reads only the variant's own fields holds for good.
        if left := [test for test in rewritten if any(not ref.startswith("kernel.") for ref in test.refs)]:
            conditions[name] = op("and", *left) if len(left) > 1 else left[0]
    return conditions


def _assumptions(program: Program, dispatch: ExprDispatch, formulas: Formulas) -> Iterator[Expr]:
    steps = {step.name: step for step in program.steps}
    same: list[Expr] = [
        Ref(f"problem.{name}") for name, spec in program.problem.signature.tensors.items() if spec.optional
    ]
    for each in dispatch.intermediates:
        same += [each.when, *([each.dtype] if each.name in formulas.intermediates else [])]
    for launch in dispatch.launches:
        same.append(op("if", launch.when, op(">", op("*", *launch.grid), 0), False))
        if launch.name in steps:
            found, inspected = _parameters(steps[launch.name], launch, formulas)
            same += launch.options.values()
            same += [each.constant for each in found if each.constant is not None]
            same += _all_that_is_passed(inspected, formulas) if inspected else []
            yield from (promise for each in found for promise in each.promises)
    for expr in same:
        value = formulas.value(expr)
        yield op("not_present", expr) if value is None else op("==", expr, value)


def _all_that_is_passed(launch: LaunchFormula, formulas: Formulas) -> Iterator[Expr]:
    """`triton.heuristics` are Python, and may have drawn anything from the arguments."""
    yield from launch.constants.values()
    for arg in launch.args.values():
        if isinstance(arg, Expr):
            yield arg
        elif isinstance(arg, str):
            yield Ref(f"{arg}.aligned")
            yield from _axes(arg, "dims", formulas) + _axes(arg, "strides", formulas)


def _axes(tensor: str, fact: str, formulas: Formulas) -> list[Expr]:
    rank = formulas.value(Ref(f"{tensor}.rank"))
    return [Ref(f"{tensor}.{fact}[{axis}]") for axis in range(rank if isinstance(rank, int) else 0)]
