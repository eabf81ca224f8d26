"""Lowering folded expressions to the instructions that scorer.c runs, and laying them out in memory."""

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from functools import reduce
from itertools import count, pairwise, takewhile
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from kernelpick.heuristics.model import Floats, Ranker
from kernelpick.heuristics.scorer.folding import Held, result_of
from kernelpick.variants.expr import Expr, Lit, Op, Ref, as_mask, as_numbers
from kernelpick.variants.expr.operators import EXACT_INTEGERS, has_null

BLOCK = 64  # rows that scorer.c takes at once

# In the order of the enum in scorer.c.
Opcode = IntEnum(
    "Opcode",
    "INPUT SPREAD ADD SUBTRACT MULTIPLY DIVIDE FLOOR_DIV CEIL_DIV REMAINDER MIN MAX ABS RSQRT NEXT_POW2 "
    "OWN_LOG2 LOG2 POW LESS LESS_EQUAL EQUAL AND OR SELECT DEFAULT PRESENT",
)
_CHAINS = {"+": Opcode.ADD, "*": Opcode.MULTIPLY, "min": Opcode.MIN, "max": Opcode.MAX}
_ARITHMETIC = {
    "-": Opcode.SUBTRACT,
    "/": Opcode.DIVIDE,
    "//": Opcode.FLOOR_DIV,
    "%": Opcode.REMAINDER,
    "ceil_div": Opcode.CEIL_DIV,
    "abs": Opcode.ABS,
    "rsqrt": Opcode.RSQRT,
    "next_pow2": Opcode.NEXT_POW2,
    "pow": Opcode.POW,
}

# The language tells true from 1, and doubles do not, so each value's type is tracked while lowering.
Kind: TypeAlias = Literal["number", "bool", "null", "mixed"]
TILE = 64  # outputs of a layer that scorer.c computes at once
ALIGNMENT = 64  # bytes of the widest vector


class NotLowerableError(Exception):
    """A value that depends on the problem's numbers meets a string, an array or an inexact integer."""


@dataclass(eq=False)
class Node:
    """An operation, a problem's number (INPUT), or stored data (no opcode)."""

    kind: Kind
    per_row: bool
    opcode: Opcode | None = None
    args: tuple["Node", ...] = ()
    data: NDArray[np.float64] = field(default_factory=lambda: np.empty(0))
    input: int = 0


class _Builder:
    def __init__(self, inputs: Sequence[str], rows: int) -> None:
        self._rows = rows
        self._inputs = {name: Node("number", False, Opcode.INPUT, input=at) for at, name in enumerate(inputs)}
        self._nodes: dict[object, Node] = {}

    def admission(self, expr: Expr) -> Node:
        if isinstance(expr, Held):
            return Node("bool", True, data=as_mask(expr.column, self._rows).astype(float))
        if isinstance(expr, Lit):
            return self._constant(expr.value is True)
        node = self._visit(expr, exact=True)
        if node.kind == "mixed":
            raise NotLowerableError
        return self._spread(node) if node.kind == "bool" else self._constant(False)

    def feature(self, expr: Expr) -> Node:
        if isinstance(expr, Held | Lit):
            per_row = isinstance(expr, Held)
            return Node("number", per_row, data=as_numbers(result_of(expr), self._rows if per_row else BLOCK))
        return self._spread(self._visit(expr, exact=False))

    def _visit(self, expr: Expr, exact: bool) -> Node:
        if isinstance(expr, Ref):
            return self._inputs[expr.name]
        if isinstance(expr, Lit):
            return self._constant(expr.value)
        node = self._nodes.get((expr, exact))
        if node is None:
            if isinstance(expr, Op):
                node = self._operation(expr, exact)
            elif isinstance(expr, Held) and expr.column.kind != "coded":
                node = self._column(expr.column.kind, expr.column.data)
            else:
                raise NotLowerableError
            self._nodes[expr, exact] = node
        return node

    def _column(self, kind: Kind, data: NDArray[np.float64]) -> Node:
        """What is the same in every row is computed once."""
        if len(data) and (data == data[0]).all():
            return self._constant(bool(data[0]) if kind == "bool" else float(data[0]))
        return Node(kind, True, data=data)

    def _constant(self, value: object) -> Node:
        key = (type(value), value)
        if key not in self._nodes:
            if not (value is None or isinstance(value, bool) or is_number(value)):
                raise NotLowerableError
            kind: Kind = "null" if value is None else "bool" if isinstance(value, bool) else "number"
            self._nodes[key] = Node(kind, False, data=np.full(BLOCK, value, dtype=float))
        return self._nodes[key]

    def _operation(self, expr: Op, exact: bool) -> Node:
        if expr.name == "in":
            return self._membership(self._visit(expr.args[0], exact), expr.args[1])
        name, args = expr.name, [self._visit(arg, exact) for arg in expr.args]
        zero = self._constant(0)
        if name in _CHAINS:
            # A lone argument still has to turn from a boolean into a number.
            is_lone = len(args) == 1 and args[0].kind != "number"
            first = self._emit(Opcode.ADD, "number", args[0], zero) if is_lone else args[0]
            return reduce(lambda a, b: self._emit(_CHAINS[name], "number", a, b), args[1:], first)
        if name in _ARITHMETIC:
            negation = name == "-" and len(args) == 1
            return self._emit(_ARITHMETIC[name], "number", *([zero, *args] if negation else args))
        match name:
            case "log2":
                return self._emit(Opcode.LOG2 if exact else Opcode.OWN_LOG2, "number", *args)
            case "<" | "<=" | ">" | ">=":
                opcode = Opcode.LESS_EQUAL if "=" in name else Opcode.LESS
                pairs = pairwise(args if "<" in name else args[::-1])
                return self._all([self._emit(opcode, "bool", *pair) for pair in pairs])
            case "==":
                return self._equal(*args)
            case "!=":
                return self._not(self._equal(*args))
            case "!":
                return self._not(*args)
            case "!!":
                return self._not(self._not(*args))
            case "divisible":
                return self._not(self._emit(Opcode.REMAINDER, "number", *args))
            case "and" | "or":
                opcode = Opcode.AND if name == "and" else Opcode.OR
                if all(arg.kind == "bool" for arg in args):  # then their order does not matter
                    args.sort(key=lambda arg: arg.per_row)
                return reduce(lambda a, b: self._emit(opcode, _either(a, b), a, b), args)
            case "if":
                result = args.pop() if len(args) % 2 else self._constant(None)
                for condition, chosen in zip(args[-2::-2], args[::-2], strict=True):
                    result = self._emit(Opcode.SELECT, _either(chosen, result), condition, chosen, result)
                return result
            case "value_or_default":
                return self._emit(Opcode.DEFAULT, _either(*args), *args)
            case "present":
                return self._all([self._emit(Opcode.PRESENT, "bool", arg) for arg in args])
            case "not_present":
                return self._all([self._not(self._emit(Opcode.PRESENT, "bool", arg)) for arg in args])
        raise NotLowerableError

    def _membership(self, item: Node, collection: Expr) -> Node:
        members = collection.value if isinstance(collection, Lit) else None
        if not (isinstance(members, tuple) and members) or has_null(members):
            raise NotLowerableError
        tests = [self._equal(item, self._constant(member)) for member in members]
        return reduce(lambda a, b: self._emit(Opcode.OR, "bool", a, b), tests)

    def _equal(self, left: Node, right: Node) -> Node:
        if "mixed" in (left.kind, right.kind):
            raise NotLowerableError
        equal = self._emit(Opcode.EQUAL, "bool", left, right)
        return equal if left.kind == right.kind else self._all([equal, self._constant(False)])

    def _not(self, node: Node) -> Node:
        return self._emit(Opcode.EQUAL, "bool", node, self._constant(0))

    def _all(self, tests: list[Node]) -> Node:
        """Unlike `and`, this is null when any test is, even beside a false one."""
        return reduce(lambda a, b: self._emit(Opcode.MULTIPLY, "bool", a, b), tests)

    def _emit(self, opcode: Opcode, kind: Kind, *args: Node) -> Node:
        if simpler := self._simpler(opcode, args):
            return simpler
        key = (opcode, kind, args)
        if key not in self._nodes:
            per_row = any(arg.per_row for arg in args)
            self._nodes[key] = Node(
                kind, per_row, opcode, tuple(map(self._spread, args)) if per_row else args
            )
        return self._nodes[key]

    def _simpler(self, opcode: Opcode, args: Sequence[Node]) -> Node | None:
        """Rules are long conjunctions, and folding leaves many a `true` in them."""
        if opcode in (Opcode.AND, Opcode.EQUAL) and args[0].kind == args[1].kind == "bool":
            true = self._constant(True)
            return args[1] if args[0] is true else args[0] if args[1] is true else None
        return None

    def _spread(self, node: Node) -> Node:
        """The node with a value in every row. Constants are stored that way."""
        if node.per_row or node.opcode is None:
            return node
        return self._nodes.setdefault(node, Node(node.kind, True, Opcode.SPREAD, (node,)))


def is_number(value: Any) -> bool:
    """Whether a double holds the value exactly."""
    if value.__class__ is int:
        return -EXACT_INTEGERS <= value <= EXACT_INTEGERS
    return isinstance(value, float) and math.isfinite(value)


def _either(left: Node, right: Node) -> Kind:
    kinds = {left.kind, right.kind} - {"null"}
    return "mixed" if len(kinds) > 1 else kinds.pop() if kinds else "null"


def _schedule(admit: Node, features: list[Node]) -> tuple[list[tuple[int, ...]], int, dict[Node, int]]:
    """Order the operations, and reuse each slot after its last reader so that scratch stays in cache.

    Gives the instructions (opcode, per_row, result and three operands), how many of the first decide
    admission, and each node's place: a scratch slot from 0 up, or else `~index` of stored data.
    """
    order: dict[Node, None] = {}
    places: dict[Node, int] = {}

    def visit(node: Node) -> None:
        if node.opcode is None:
            places.setdefault(node, ~len(places))
        elif node not in order:
            for arg in node.args:
                visit(arg)
            order[node] = None

    visit(admit)
    admit_length = len(order)
    for feature in features:
        visit(feature)

    last_reader: dict[Node, Node | None] = {arg: node for node in order for arg in node.args}
    last_reader.update(dict.fromkeys([admit, *features]))
    free: list[int] = []
    instructions, unused = [], count()
    for node in order:
        places[node] = free.pop() if free else next(unused)
        operands = [places[arg] for arg in node.args] or [node.input]
        instructions.append((node.opcode or 0, node.per_row, places[node], *[*operands, 0, 0][:3]))
        free += [places[arg] for arg in dict.fromkeys(node.args) if arg.opcode and last_reader[arg] is node]
    return instructions, admit_length, places


class PackedRanker:
    """A ranker's numbers, shared by the programs of one scorer. With no ranker it has no layers."""

    def __init__(self, ranker: Ranker | None) -> None:
        networks = ranker.networks if ranker else ()
        self.order = ranker.order if ranker else [0]  # of the features
        scalings = [ranker.low, ranker.high, ranker.mean, ranker.scale] if ranker else []
        self.scalings = np.array(
            [np.asarray(each)[self.order] for each in scalings], dtype=np.float32
        ).T.copy()
        self.network_count, self.widest_layer = len(networks), 0
        self._parameters = []
        layers = []
        for network in networks:
            for depth, (weights, bias) in enumerate(network, 1):
                last = depth == len(network)
                tiles = _tiles(weights[self.order] if depth == 1 else weights, bias, 1 if last else TILE)
                self._parameters.append(tiles)
                self.widest_layer = max(self.widest_layer, len(tiles) * TILE)
                layers.append((tiles.ctypes.data, len(weights), len(tiles) * TILE, last))
        self.layers = np.array(layers, dtype=np.uint64)


class Program:
    """A program for scorer.c. It owns the memory behind `address`, which C only reads."""

    def __init__(
        self, features: Sequence[Expr], admit: Expr, inputs: dict[str, int], ranker: PackedRanker, rows: int
    ) -> None:
        """The expressions read only `inputs`: numbers, each with its place among the scorer's names."""
        self.inputs, self.pack = list(inputs.values()), struct.Struct(f"{len(inputs)}d").pack
        builder = _Builder(list(inputs), rows)
        verdict, outputs = builder.admission(admit), [builder.feature(features[at]) for at in ranker.order]
        shared = len([*takewhile(lambda node: node.opcode is Opcode.SPREAD or not node.per_row, outputs)])
        outputs[:shared] = [
            node.args[0] if node.opcode and len(ranker.layers) else node for node in outputs[:shared]
        ]
        instructions, admit_length, places = _schedule(verdict, outputs)
        stored = {node: _padded(node.data, np.float64, BLOCK) for node in places if not node.opcode}
        tables: list[NDArray[Any]] = [
            np.array(instructions, dtype=np.int32),
            np.array([(data.ctypes.data, node.per_row) for node, data in stored.items()], dtype=np.uint64),
            np.array([places[node] for node in outputs], dtype=np.int32),
            ranker.scalings,
            ranker.layers,
        ]
        slots = max(-1, *places.values()) + 1
        sizes = [rows, slots, len(instructions), admit_length, places[verdict], len(outputs)]
        sizes += [len(ranker.layers), ranker.network_count, ranker.widest_layer, shared]
        header = np.array([table.ctypes.data for table in tables] + sizes, dtype=np.int64)
        self._memory = (header, tables, list(stored.values()), ranker)
        self.address: int = header.ctypes.data


def _padded(data: NDArray[Any], dtype: type, multiple: int) -> NDArray[Any]:
    """A flat copy that starts at a whole vector, with zeros up to a multiple of so many elements."""
    size = data.size + -data.size % multiple
    memory: NDArray[Any] = np.zeros(size + ALIGNMENT, dtype)
    copy = memory[-memory.ctypes.data % ALIGNMENT // memory.itemsize :][:size]
    copy[: data.size] = data.ravel()
    return copy


def _tiles(weights: Floats, bias: Floats, tile: int) -> Floats:
    inputs, outputs = weights.shape
    wide = np.zeros((1 + inputs, outputs + -outputs % tile))
    wide[0, :outputs], wide[1:, :outputs] = bias, weights
    tiles = wide.reshape(1 + inputs, -1, tile).transpose(1, 0, 2)
    return _padded(tiles, np.float32, 1).reshape(tiles.shape)
