"""Runs a kernel's syntax tree on tiles. A loop's body is walked once, and both sides of an open branch."""

import ast
import inspect
import operator
import textwrap
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache, partial, reduce
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import triton.language as tl
from triton.runtime.jit import KernelInterface

from kernelpick.jit.triton_backend.counting import symbols
from kernelpick.jit.triton_backend.counting.language import (
    OF_DESCRIPTOR,
    Language,
    Range,
    Window,
    element_type,
)
from kernelpick.jit.triton_backend.counting.symbols import Number, Symbol
from kernelpick.jit.triton_backend.counting.tiles import Graph, Scope, Tile, is_number
from kernelpick.jit.triton_backend.user_kernels import layers
from kernelpick.variants.counts import UnreadableError

_OPERATORS: dict[type, str] = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "truediv"}
_OPERATORS |= {ast.FloorDiv: "floordiv", ast.Mod: "mod", ast.Pow: "pow", ast.LShift: "lshift"}
_OPERATORS |= {ast.RShift: "rshift", ast.BitAnd: "and_", ast.BitOr: "or_", ast.BitXor: "xor"}
_OPERATORS |= {ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge", ast.Eq: "eq", ast.NotEq: "ne"}
_OPERATORS |= {ast.And: "and_", ast.Or: "or_"}

LIKELY_TRIPS = 8  # of a loop whose bounds are not known at all
LEAVING = 0.1  # the share of programs that take a branch which returns early
MOST_CALLS, MOST_DEPTH = 2000, 24  # of helper functions
MOST_UNROLLED = 64  # trips of a `static_range` that are walked one by one


class Returned(NamedTuple):
    value: Any


class Builtin(NamedTuple):
    """A function of the language, with the tile whose method it is."""

    name: str
    receiver: tuple[Any, ...] = ()
    original: Any = None


class Walk:
    """One function's frame."""

    def __init__(
        self, graph: Graph, language: Language, function: Any, calls: list[int], depth: int = 0
    ) -> None:
        self._graph, self._language, self._calls, self._depth = graph, language, calls, depth
        self._function, self._names = [*layers(function)][-1], dict[str, Any]()
        self._tree = _parse(getattr(function, "src", None) or _source(self._function))
        cells = zip(self._function.__code__.co_freevars, self._function.__closure__ or (), strict=True)
        closure = {name: cell.cell_contents for name, cell in cells}
        self._outer = ChainMap(closure, self._function.__globals__, self._function.__builtins__)

    def run(self, named: Mapping[str, Any]) -> Any:
        self._names = dict(named)
        result = self._statements(self._tree.body)
        return result and result.value

    def _statements(self, body: Sequence[ast.stmt]) -> Returned | None:
        for place, node in enumerate(body):
            try:
                if isinstance(node, ast.If) and (_returns(node.body) != _returns(node.orelse)):
                    return self._if(node, body[place + 1 :])
                if result := self._statement(node):
                    return result
            except UnreadableError:
                raise
            except Exception as error:
                line = ast.unparse(node).partition("\n")[0]
                raise UnreadableError(f"`{line}` in {self._tree.name}: {error!r}") from error
        return None

    def _statement(self, node: ast.stmt) -> Returned | None:
        match node:
            case ast.Assign(targets, value):
                result = self._value(value)
                for target in targets:
                    self._assign(target, result)
            case ast.AnnAssign(target, _, value):
                self._assign(target, value and self._value(value))
            case ast.AugAssign(target, op, value):
                self._assign(target, self._binary(op, self._value(target), self._value(value)))
            case ast.Expr(value):
                self._value(value)
            case ast.Return(value):
                return Returned(value and self._value(value))
            case ast.If():
                return self._if(node, [])
            case ast.For():
                self._for(node)
            case ast.While():
                self._while(node)
            case ast.With():
                return self._statements(node.body)
            case ast.Pass() | ast.Assert():
                pass
            case _:
                raise TypeError(f"{type(node).__name__} is not known")
        return None

    def _assign(self, target: ast.expr, value: Any) -> None:
        if isinstance(target, ast.Tuple | ast.List):
            for part, each in zip(target.elts, value, strict=True):
                self._assign(part, each)
        else:
            assert isinstance(target, ast.Name)
            self._names[target.id] = value

    @contextmanager
    def _inside(self, kind: str) -> Iterator[Scope]:
        graph = self._graph
        graph.scope = scope = Scope(outer := graph.scope, kind, len(graph.tiles))
        graph.scopes.append(scope)
        yield scope
        graph.scope, scope.end = outer, len(graph.tiles)

    def _test(self, value: Any) -> Any:
        """True or False if the compiler keeps one side for every config. Otherwise a column or a tile."""
        if isinstance(value, Tile):
            return value
        if type(value) is Symbol and value.sampled:  # it reads the counter of an unrolled loop
            return self._graph.lift(value)
        value = (
            self._graph.fixed(self._graph.apply(operator.ne, value, 0)) if type(value) is Symbol else value
        )
        if not isinstance(value, np.ndarray):
            return bool(value)
        holds = value.astype(bool)
        reached = holds[np.broadcast_to(self._graph.scope.configs, holds.shape) > 0]
        return bool(reached.any()) if reached.all() or not reached.any() else holds.astype(float)

    def _if(self, node: ast.If, rest: Sequence[ast.stmt]) -> Returned | None:
        """`rest` follows the side that does not return."""
        test = self._test(self._value(node.test))
        sides = [side if _returns(side) else [*side, *rest] for side in (node.body, node.orelse)]
        if isinstance(test, bool):
            return self._statements(sides[not test])
        chance: Number = test
        if isinstance(test, Tile):
            if rest and isinstance(node.body[0], ast.Return):  # a test of bounds, which most programs pass
                return self._statements(sides[1])
            varies = test.base is None or (
                type(test.base) is Symbol and (test.base.sampled or test.base.guessed)
            )
            leaving = LEAVING if _returns(node.body) else 1 - LEAVING
            chance = (leaving if rest else 0.5) if varies else self._graph.apply(operator.ne, test.base, 0)
        before, after, results = self._names, [], []
        for side, runs in zip(sides, (chance, self._graph.subtract(1, chance)), strict=True):
            with self._inside("branch") as scope:
                scope.runs, scope.compiled = runs, 1.0 if isinstance(test, Tile) else runs
                self._names = dict(before)
                results.append(self._statements(side))
                after.append(self._names)
        self._names = after[1] | after[0]
        for name in after[0].keys() & after[1].keys():
            self._names[name] = self._merged(test, after[0][name], after[1][name])
        first, second = results
        return Returned(self._merged(test, first.value, second.value)) if first and second else None

    def _merged(self, test: Any, a: Any, b: Any) -> Any:
        graph = self._graph
        if a is b or b is None or a is None:
            return b if a is None else a
        if isinstance(a, tuple) and isinstance(b, tuple) and len(a) == len(b):
            return tuple(map(partial(self._merged, test), a, b))
        if is_number(a) and is_number(b) and not isinstance(test, Tile):
            return graph.apply(symbols.choose, test, a, b)
        if not all(isinstance(each, Tile) or is_number(each) for each in (a, b)):
            return a
        a, b = graph.lift(a), graph.lift(b)
        if len(a.shape) != len(b.shape):
            return max(a, b, key=lambda each: len(each.shape))
        result = graph.select(test, a, b)
        result.operation, result.cost, result.inputs = "merge", 0.0, [a, b]
        if not isinstance(test, Tile):
            result.shape = tuple(
                x if x is y else np.where(test, x, y) for x, y in zip(a.shape, b.shape, strict=True)
            )
        return result

    def _for(self, node: ast.For) -> None:
        graph, over = self._graph, self._value(node.iter)
        if isinstance(over, Range) and over.unrolled and graph.unrolls:
            bounds = [*map(graph.fixed, over[:3])]
            if all(type(each) is int for each in bounds) and len(range(*bounds)) <= MOST_UNROLLED:
                over = range(*bounds)
        if not isinstance(over, Range):
            for each in over:
                self._assign(node.target, each)
                self._statements(node.body)
            return
        start, stop, step = (graph.lift(each) for each in over[:3])
        trips = self._trips(graph.binary("sub", stop, start).base, step.base, node.iter)
        with self._inside("unrolled" if over.unrolled else "for") as scope, self._carrying(node.body):
            scope.runs, scope.stages = trips, over.stages
            known = start.base is not None and step.base is not None
            base = (
                graph.add(start.base, graph.multiply(graph.apply(symbols.first_and_last, trips), step.base))
                if known
                else None
            )
            align = graph.least(start.align, step.align)
            self._assign(node.target, graph.tile("carried", (), tl.int32, [start], base=base, align=align))
            if over.unrolled:
                scope.copies = np.max(np.atleast_2d(graph.fixed(trips)), axis=0)
            self._statements(node.body)

    def _while(self, node: ast.While) -> None:
        """Its trips follow from how far one trip moves the two sides of its test."""

        def gap() -> Number | None:
            test = node.test.values[0] if isinstance(node.test, ast.BoolOp) else node.test
            if not isinstance(test, ast.Compare):
                self._value(test)
                return None
            sides = (self._graph.lift(self._value(each)) for each in (test.comparators[0], test.left))
            return self._graph.binary("sub", *sides).base

        with self._inside("while") as scope, self._carrying(node.body):
            before = gap()
            self._statements(node.body)
            after = gap()
            known = before is not None and after is not None and before is not after
            scope.runs = self._trips(
                before, self._graph.subtract(before, after) if known else None, node.test
            )

    def _trips(self, extent: Number | None, step: Number | None, node: ast.expr) -> Number:
        unknown = extent is None or step is None
        if unknown or (type(extent) is Symbol and extent.guessed):
            self._graph.unread[f"how often `{ast.unparse(node)}` repeats, which depends on the data"] = None
            step = 1 if step is None else step
            return LIKELY_TRIPS if extent is None else self._graph.apply(_guessed_trips, extent, step)
        return self._graph.apply(_trips, extent, step)

    @contextmanager
    def _carrying(self, body: Sequence[ast.stmt]) -> Iterator[None]:
        """Each variable that a loop changes gets a tile of the loop's own, fed by its last value."""
        graph = self._graph

        def enter(value: Any) -> Any:
            if isinstance(value, Window) and value.offsets is not None:
                return replace(value, offsets=[*map(enter, value.offsets)])
            if type(value) is tuple:
                return tuple(map(enter, value))
            changes = isinstance(value, Tile) or (is_number(value) and graph.scope.kind != "unrolled")
            return graph.view(graph.lift(value), "carried") if changes else value

        def leave(first: Any, last: Any) -> None:
            if isinstance(first, Window) and isinstance(last, Window):
                first, last = tuple(first.offsets or ()), tuple(last.offsets or ())
            if isinstance(first, tuple) and isinstance(last, tuple):
                for pair in zip(first, last, strict=False):
                    leave(*pair)
            elif isinstance(first, Tile) and isinstance(last, Tile) and first is not last:
                first.inputs.append(last)

        carried = {name: enter(self._names[name]) for name in _assigned(tuple(body)) if name in self._names}
        self._names |= carried
        yield
        for name, first in carried.items():
            leave(first, self._names[name])

    def _value(self, node: ast.expr) -> Any:
        graph = self._graph
        match node:
            case ast.Name(name):
                if name in self._names:
                    return self._names[name]
                return _imported(self._outer[name])
            case ast.Constant(value):
                return value
            case ast.BinOp(left, op, right):
                return self._binary(op, self._value(left), self._value(right))
            case ast.Call(function, args, keywords):
                named = {each.arg: self._value(each.value) for each in keywords if each.arg}
                return self._call(self._value(function), self._values(args), named)
            case ast.Attribute(value, name):
                return self._attribute(self._value(value), name)
            case ast.Subscript(value, index):
                return self._subscript(self._value(value), self._value(index))
            case ast.Tuple(items) | ast.List(items):
                return tuple(self._values(items))
            case ast.Slice():
                return slice(
                    *(each and graph.fixed(self._value(each)) for each in (node.lower, node.upper, node.step))
                )
            case ast.Compare(left, ops, others):
                values = self._values([left, *others])
                return reduce(partial(graph.binary, "and_"), map(self._binary, ops, values, values[1:]))
            case ast.BoolOp(op, parts):
                return self._logical(op, parts)
            case ast.UnaryOp(op, operand):
                return self._unary(op, self._value(operand))
            case ast.IfExp(test, a, b):
                if isinstance(holds := self._test(self._value(test)), bool):
                    return self._value(a if holds else b)
                return self._merged(holds, self._value(a), self._value(b))
            case ast.ListComp(item, [loop]):
                over, results = self._value(loop.iter), []
                for each in range(*map(graph.fixed, over[:3])) if isinstance(over, Range) else over:
                    self._assign(loop.target, each)
                    results.append(self._value(item))
                return tuple(results)
            case ast.JoinedStr(parts):  # it may name a dtype; with a size in it, it is only a message
                return "".join(str(each) for each in self._values(parts) if isinstance(each, str | int))
            case ast.FormattedValue(value):
                return self._value(value)
        raise TypeError(f"{type(node).__name__} is not known")

    def _values(self, nodes: Sequence[ast.expr]) -> list[Any]:
        parts = (
            self._value(each.value) if isinstance(each, ast.Starred) else [self._value(each)]
            for each in nodes
        )
        return [value for part in parts for value in part]

    def _binary(self, op: ast.AST, a: Any, b: Any) -> Any:
        if isinstance(op, ast.In | ast.NotIn):
            found = reduce(
                partial(self._graph.binary, "or_"), (self._binary(ast.Eq(), a, each) for each in b), False
            )
            return found if isinstance(op, ast.In) else self._unary(ast.Not(), found)
        if isinstance(op, ast.Is | ast.IsNot) or a is None or b is None:
            same = isinstance(op, ast.Is | ast.Eq)
            if isinstance(a, np.ndarray) and a.dtype == object:
                return self._graph.binary("eq" if same else "ne", a, b)
            return (a is b) == same
        return self._graph.binary(_OPERATORS[type(op)], a, b)

    def _logical(self, op: ast.boolop, parts: Sequence[ast.expr]) -> Any:
        decides, open_parts, value = isinstance(op, ast.Or), [], None
        for part in parts:
            test = self._test(value := self._value(part))
            if test is decides:
                return value
            open_parts += [] if isinstance(test, bool) else [test]
        return reduce(partial(self._binary, op), open_parts) if open_parts else value

    def _unary(self, op: ast.unaryop, value: Any) -> Any:
        if isinstance(op, ast.UAdd):
            return value
        if isinstance(op, ast.USub):
            negated = self._graph.binary("sub", 0, value)
            if isinstance(negated, Tile) and not negated.is_index:
                negated.cost = 0.0
            return negated
        if isinstance(op, ast.Invert) and not (isinstance(value, Tile) and value.dtype == tl.int1):
            return self._graph.binary("sub", -1, value)
        return not test if isinstance(test := self._test(value), bool) else self._graph.binary("eq", test, 0)

    def _attribute(self, value: Any, name: str) -> Any:
        if isinstance(value, Builtin):
            value = value.original
        if isinstance(value, np.ndarray) and value.dtype == object:
            value = value[0]
        if name == "value" and (is_number(value) or isinstance(value, str | tuple | tl.dtype)):
            return value
        if name == "element_ty" and isinstance(value, tl.dtype):
            return element_type(value)
        if name in ("bit_length", "bit_count") and is_number(value):
            return partial(self._constexpr_function, getattr(int, name), [value], {})
        if isinstance(value, Tile) or is_number(value):
            tile = self._graph.lift(value)
            match name:
                case "shape" | "dtype":
                    return getattr(tile, name)
                case "type":
                    return tl.block_type(tile.dtype, [1] * len(tile.shape)) if tile.shape else tile.dtype
                case "numel":
                    return reduce(self._graph.multiply, tile.shape, 1)
                case "T":
                    return self._language.permute(tile)
            return Builtin(name, (tile,), getattr(tl, name, None))
        if isinstance(value, Window) and not hasattr(value, name):
            return Builtin(name + OF_DESCRIPTOR * (value.offsets is None), (value,))
        found = _imported(getattr(value, name))
        is_triton = isinstance(value, ModuleType) and value.__name__.startswith("triton.language")
        return Builtin(name, (), found) if is_triton and callable(found) else found

    def _subscript(self, value: Any, index: Any) -> Any:
        if isinstance(value, Tile) or is_number(value):
            parts = index if isinstance(index, tuple) else (index,)
            return self._language.expand_dims(
                value, [place for place, each in enumerate(parts) if each is None]
            )
        number = index.base if isinstance(index, Tile) else index
        number = number if getattr(number, "sampled", False) else self._graph.fixed(number)
        return _imported(value[int(np.ravel(symbols.now(number))[0]) if is_number(number) else number])

    def _call(self, function: Any, args: Sequence[Any], named: Mapping[str, Any]) -> Any:
        graph = self._graph
        if function is range:
            function = Builtin("range")
        elif function is min or function is max:
            return reduce(partial(graph.binary, f"{function.__name__}imum"), args)
        elif function is print:
            return None
        elif function is isinstance:
            return _is_instance(*args)
        elif function in (int, float) and (isinstance(args[0], Tile) or type(args[0]) is Symbol):
            return args[0]
        elif not isinstance(function, Builtin):
            inner = [*layers(function)][-1]
            if (getattr(inner, "__module__", None) or "").startswith("triton.language") and isinstance(
                inner, FunctionType | type
            ):
                function = Builtin(inner.__name__, (), function)
        if isinstance(function, Builtin):
            name, args, function = function.name, [*function.receiver, *args], function.original
            if known := self._language.find(name):
                return known(*args, **named)
        if isinstance(function, KernelInterface):
            return self._helper(function, args, named)
        tiles = [each for each in (*args, *named.values()) if isinstance(each, Tile)]
        if tiles and function not in (getattr, hasattr) and not isinstance(function, type):
            graph.unread[f"what `{getattr(function, '__name__', function)}` does"] = None
            return graph.elementwise(tiles, cost=10.0)
        return self._constexpr_function(function, args, named)

    def _helper(self, function: Any, args: Sequence[Any], named: Mapping[str, Any]) -> Any:
        self._calls[0] += 1
        if self._calls[0] > MOST_CALLS or self._depth > MOST_DEPTH:
            raise RecursionError("it calls helper functions too often")
        walk = Walk(self._graph, self._language, function, self._calls, self._depth + 1)
        bound = _signature(walk._function).bind(*args, **named)
        bound.apply_defaults()
        return walk.run({name: _imported(each) for name, each in bound.arguments.items()})

    def _constexpr_function(
        self, function: Callable[..., Any], args: Sequence[Any], named: Mapping[str, Any]
    ) -> Any:
        """Python that the compiler would run too."""
        values = [*map(self._graph.fixed, args)]
        named = {name: self._graph.fixed(each) for name, each in named.items()}
        if not any(isinstance(each, np.ndarray) for each in values) or isinstance(function, type):
            return _imported(function(*values, **named))

        @lru_cache(None)
        def once(*row: Any) -> Any:
            return _imported(
                function(*(int(x) if isinstance(x, float) and x % 1 == 0 else x for x in row), **named)
            )

        rows = max(len(each) for each in values if isinstance(each, np.ndarray))
        return column(
            [*map(once, *(each if isinstance(each, np.ndarray) else [each] * rows for each in values))]
        )


def column(values: Sequence[Any]) -> Any:
    """One value if the configs agree, or else an array: of floats, if they are all numbers."""
    first = values[0]
    if values.count(first) == len(values):
        return _imported(first)
    if all(issubclass(each, int | float) for each in set(map(type, values))):
        return np.array(values, dtype=float)
    if any(isinstance(each, tl.constexpr | np.number) for each in values):
        return column([each.item() if isinstance(each, np.number) else _imported(each) for each in values])
    if all(isinstance(each, tuple | list) and len(each) == len(first) for each in values):
        return tuple(map(column, zip(*values, strict=True)))
    return np.fromiter(map(_imported, values), dtype=object)


def _imported(value: Any) -> Any:
    """A Python value, as the walk holds it."""
    value = value.value if isinstance(value, tl.constexpr) else value
    return tuple(map(_imported, value)) if isinstance(value, list | tl.tuple) else value


def _is_instance(value: Any, kinds: Any) -> bool:
    """As the compiler would answer, to which a tile is a `tl.tensor` and any plain value a `tl.constexpr`."""
    if type(kinds) is tuple:
        return any(_is_instance(value, each) for each in kinds)
    kind = kinds.original if isinstance(kinds, Builtin) else kinds
    if isinstance(value, Window) and value.offsets is None:
        return issubclass(tl.tensor_descriptor, kind)
    if isinstance(value, Tile | Window | tuple):
        return issubclass(tl.tuple if isinstance(value, tuple) else tl.tensor, kind)
    return kind is tl.constexpr or isinstance(0 if type(value) in (Symbol, np.ndarray) else value, kind)


def _trips(extent: Any, step: Any) -> Any:
    return symbols.most(symbols.ceil_div(extent, step), 0)


def _guessed_trips(extent: Any, step: Any) -> Any:
    """The mean, where the extents scatter round the guess."""
    return np.maximum(np.abs(np.divide(extent, step)) + 0.5, 1)


def _returns(body: Sequence[ast.stmt]) -> bool:
    return bool(body) and isinstance(body[-1], ast.Return)


@lru_cache(1024)
def _assigned(body: tuple[ast.stmt, ...]) -> list[str]:
    nodes = (node for each in body for node in ast.walk(each) if isinstance(node, ast.Name))
    return sorted({node.id for node in nodes if isinstance(node.ctx, ast.Store)})


@lru_cache(1024)
def _parse(source: str) -> ast.FunctionDef:
    (function,) = ast.parse(textwrap.dedent(source)).body
    assert isinstance(function, ast.FunctionDef)
    return function


_source, _signature = lru_cache(1024)(inspect.getsource), lru_cache(1024)(inspect.signature)
