"""Dispatch: how a variant runs a problem, as launches with their grids, arguments, workspace and work."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeAlias

from kernelpick.variants.catalog import ExprMatcher
from kernelpick.variants.dtypes import DTYPES
from kernelpick.variants.errors import InputError
from kernelpick.variants.expr import Env, Expr, Lit, Value, evaluate, op, parse
from kernelpick.variants.problem import SMALL_STORAGE, Layout, Problem, TensorSpec, whole
from kernelpick.variants.target import Target
from kernelpick.variants.template import Source, Variant

WORKSPACE_ALIGNMENT = 256
_DEFAULT_WARPS = 4


@dataclass(frozen=True)
class Work:
    """What one launch does. The first four follow from its dispatch; the rest are its `work` hints."""

    when: Expr = Lit(True)  # whether this launch runs at all
    programs: Expr = Lit(1)  # the size of its grid
    warps: Expr = Lit(4)
    stages: Expr = Lit(1)
    steps: Expr = Lit(1)  # turns of one program's main loop
    load_bytes: Expr = Lit(0)  # that a program loads in one step
    flops: Expr = Lit(0)  # matrix-unit operations of a program in one step
    store_bytes: Expr = Lit(0)  # that a program stores at its end
    accumulators: Expr = Lit(0)  # 32-bit values that a program holds across the loop
    unique_bytes: Expr = Lit(0)  # that the whole launch reads and writes, each counted once

    def to_json(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name).to_json() for field in fields(self)}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Work":
        return cls(**{name: parse(value, infix=False) for name, value in data.items()})


# Every launch of every pack of an engine. For any one variant, `when` picks out its own.
Workload: TypeAlias = tuple[Work, ...]


class Buffer(NamedTuple):
    """A pointer argument: one of the caller's tensors, or an intermediate at `offset` in the workspace."""

    name: str
    layout: Layout
    offset: int | None = None


class TensorDescriptorArg(NamedTuple):
    """A tensor descriptor argument: a view of a buffer, which the kernel reads or writes in whole blocks."""

    buffer: Buffer
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    block: tuple[int, ...]


Argument: TypeAlias = "Buffer | TensorDescriptorArg | Value"


class Launch(NamedTuple):
    """One kernel launch, with its formulas evaluated for a variant and a problem."""

    name: str
    source: Source
    grid: tuple[int, int, int]
    args: Mapping[str, Argument]
    constants: Mapping[str, Value]  # arguments that are compiled into the binary
    options: Mapping[str, Value]  # for the compiler
    int_alignment: int  # the compiler is told which integer arguments are multiples of this
    # Given the parameters that need a value, the arguments of those that are bound by name.
    by_name: Callable[[Iterable[str]], Mapping[str, Argument]] = lambda required: {}


class Schedule(NamedTuple):
    """The launches that run one problem, and the workspace that they need."""

    launches: tuple[Launch, ...]
    workspace_bytes: int


@dataclass(frozen=True)
class OpaqueDispatch:
    """A dispatch that is not described here: hipDNN's C++, or the caller of a decorated kernel."""

    workload: Workload = (Work(),)
    workspace: Expr = Lit(0)

    def limits(self, target: Target) -> Sequence[ExprMatcher]:
        return []

    def schedule(self, variant: Variant, problem: Problem, context: Env) -> Schedule:
        raise InputError(
            f"only hipDNN, or a call of its decorated kernel, can launch {variant.template.name}"
        )


@dataclass(frozen=True)
class TensorDescriptorFormula:
    """The expressions that give a tensor descriptor argument."""

    tensor: str
    block: tuple[Expr, ...]
    shape: tuple[Expr, ...] | None = None  # None, here and below, for the tensor's own
    strides: tuple[Expr, ...] | None = None

    def of(self, buffer: Buffer, env: Env) -> TensorDescriptorArg | None:
        """Evaluate the descriptor for a buffer. An empty block gives None."""

        def sizes(axes: Sequence[Expr]) -> tuple[int, ...]:
            return tuple(
                whole(evaluate(axis, env), f"`{axis}`, in {self.tensor}'s descriptor,") for axis in axes
            )

        layout, block = buffer.layout, sizes(self.block)
        if 0 in block:
            return None
        shape = layout.dims if self.shape is None else sizes(self.shape)
        strides = layout.strides if self.strides is None else sizes(self.strides)
        if len(shape) != len(block):
            raise InputError(f"{self.tensor} has {len(shape)} axes, and its descriptor's block {len(block)}")
        width = DTYPES[layout.dtype].size

        def usable(stride: int) -> bool:
            return 0 < stride * width < 2**40 and stride * width % 16 == 0

        # A stride along a dimension of one element is never taken, but the hardware checks it all the same.
        outer = zip(shape[:-1], strides[:-1], strict=True)
        last = strides[-1] if shape[-1] > 1 else 1
        strides = (*(stride if dim > 1 or usable(stride) else 16 for dim, stride in outer), last)
        needs = {
            "an address that is a multiple of 16": layout.aligned,
            "a last stride of 1": strides[-1] == 1,
            "strides that are positive multiples of 16 bytes": all(map(usable, strides[:-1])),
            "sizes from 1 to 2**31 - 1": all(0 < dim < 2**31 for dim in shape),
            "to stay within the tensor": layout._replace(dims=shape, strides=strides).span <= layout.span,
        }
        for need in (need for need, met in needs.items() if not met):
            raise InputError(
                f"the descriptor of {self.tensor} (shape {list(shape)}, strides {list(strides)}) "
                f"needs {need}; give its pack a matcher that says so"
            )
        return TensorDescriptorArg(buffer, shape, strides, block)


@dataclass(frozen=True)
class LaunchFormula:
    """One launch of a dispatch, as expressions."""

    name: str
    grid: tuple[Expr, Expr, Expr]
    args: Mapping[str, Expr | TensorDescriptorFormula | str]  # a string names a tensor or an intermediate
    options: Mapping[str, Expr]
    constants: Mapping[str, Expr] = field(default_factory=dict)
    when: Expr = Lit(True)
    int_alignment: int = 16
    hints: Work = field(default_factory=Work)
    # What a parameter may be bound to by its name: each name's meanings, by their description.
    names: Mapping[str, Mapping[str, Expr | str]] = field(default_factory=dict)

    def by_name(self, required: Iterable[str]) -> dict[str, Expr | str]:
        """Bind the required parameters that the launch leaves unbound, to whatever has the same name.

        A parameter is required if it has no default and no heuristic. One that matches nothing is left out.
        """
        bound = {}
        for name in required:
            if name in self.names and name not in self.args and name not in self.constants:
                bound[name], *others = self.names[name].values()
                if others:
                    raise InputError(
                        f"the parameter {name!r} of the launch {self.name!r} could be "
                        f"{' or '.join(self.names[name])}; bind it in 'args'"
                    )
        return bound

    def option(self, name: str, default: int) -> Expr:
        return op("value_or_default", self.options[name], default) if name in self.options else Lit(default)

    @property
    def work(self) -> Work:
        return replace(
            self.hints,
            when=self.when,
            programs=op("*", *(axis for axis in self.grid if axis != Lit(1))),
            warps=self.option("num_warps", _DEFAULT_WARPS),
            stages=self.option("num_stages", 1),
        )


@dataclass(frozen=True, eq=False)
class ExprDispatch:
    """A dispatch whose every part is an expression."""

    launches: tuple[LaunchFormula, ...]
    intermediates: tuple[TensorSpec, ...] = ()  # the buffers in the workspace

    @cached_property
    def workload(self) -> Workload:
        return tuple(launch.work for launch in self.launches)

    @cached_property
    def workspace(self) -> Expr:
        """The `workspace_bytes` of a variant's schedule."""
        size: Expr = Lit(0)
        for each in self.intermediates:
            offset = op("ceil_div", size, WORKSPACE_ALIGNMENT) * WORKSPACE_ALIGNMENT
            size = op("if", each.when, offset + each.nbytes, size)
        return size

    def limits(self, target: Target) -> Sequence[ExprMatcher]:
        """The hardware's limits that can be checked without compiling."""
        threads, grids = [], []
        for launch in self.launches:
            size = launch.option("num_warps", _DEFAULT_WARPS) * target.warp_size
            bounds = target.grid_bounds(*launch.grid, size)
            fits = op("and", *(op("<=", axis, most) for axis, most in bounds))
            grids.append(op("if", launch.when, fits, True))
            threads.append(op("if", launch.when, op("<=", size, target.max_threads), True))
        return [
            ExprMatcher(f"at most {target.max_threads} threads in a workgroup", op("and", *threads)),
            ExprMatcher("the grid fits the device", op("and", *grids)),
        ]

    def schedule(self, variant: Variant, problem: Problem, context: Env) -> Schedule:
        env = {**context, **problem.env, **variant.env}
        buffers = {name: Buffer(name, layout) for name, layout in problem.layouts.items()}
        size = 0
        for each in self.intermediates:
            if _holds(each.when, env):
                layout = each.layout(env)
                offset = -(-size // WORKSPACE_ALIGNMENT) * WORKSPACE_ALIGNMENT
                size = offset + layout.span * DTYPES[layout.dtype].size
                layout = layout._replace(small=size < SMALL_STORAGE)
                buffers[each.name] = Buffer(each.name, layout, offset)
                env.update(layout.env(each.name))
        launches = []
        for formula in self.launches:
            if not _holds(formula.when, env):
                continue
            x, y, z = (whole(evaluate(axis, env), f"the grid of {formula.name!r}") for axis in formula.grid)
            if x and y and z:
                sources = variant.template.sources
                args = {name: _argument(arg, buffers, env) for name, arg in formula.args.items()}
                options = {name: evaluate(expr, env) for name, expr in formula.options.items()}
                launches.append(
                    Launch(
                        formula.name,
                        sources.get(formula.name) or sources[None],
                        (x, y, z),
                        args,
                        {name: evaluate(expr, env) for name, expr in formula.constants.items()},
                        {name: value for name, value in options.items() if value is not None},
                        formula.int_alignment,
                        partial(_arguments_by_name, formula, buffers, env),
                    )
                )
        return Schedule(tuple(launches), size)


def _arguments_by_name(
    formula: LaunchFormula, buffers: Mapping[str, Buffer], env: Env, required: Iterable[str]
) -> dict[str, Argument]:
    return {name: _argument(arg, buffers, env) for name, arg in formula.by_name(required).items()}


def _argument(
    formula: Expr | TensorDescriptorFormula | str, buffers: Mapping[str, Buffer], env: Env
) -> Argument:
    if isinstance(formula, str):
        return buffers.get(formula)
    if isinstance(formula, TensorDescriptorFormula):
        return formula.of(buffers[formula.tensor], env) if formula.tensor in buffers else None
    return evaluate(formula, env)


def _holds(when: Expr, env: Env) -> bool:
    # Reading an unknown as false would skip a launch, and leave the output unwritten.
    value = evaluate(when, env)
    if not isinstance(value, bool):
        raise InputError(f"the dispatch's condition `{when}` is {value!r}; it must be true or false")
    return value
