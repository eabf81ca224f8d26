"""The range of problems that a model was trained on, and how far outside it a problem lies."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from kernelpick.variants.expr import Column, Env, Expr, Lit, Op, Ref, Value, evaluate, op

UNSEEN = 4.0  # the distance of a value that is not a number, such as a new dtype


class Edge(NamedTuple):
    nearest: dict[str, Value]  # the closest value inside the range, for each number that is outside it
    distance: float  # in doublings, summed over the problem's columns


def range_of(columns: Mapping[str, Column]) -> Expr:
    """True where each number lies between those of its column, and each other value is among them."""
    tests = []
    for name, column in columns.items():
        ref, values = Ref(name), dict.fromkeys(column.tolist())
        known = [value for value in values if value is not None]
        if column.kind == "number" and known:
            numbers = [value for value in known if isinstance(value, int | float)]
            test = op("<=", min(numbers), ref, max(numbers))
        else:
            test = op("or", False, *(op("==", ref, value) for value in known))
        tests.append(op("or", op("!", op("present", ref)), test) if None in values else test)
    return op("and", True, *tests)


def without(in_range: Expr, names: Collection[str]) -> Expr:
    """A range that `range_of` made, less its tests of these columns."""
    return op("and", True, *(test for test in _tests(in_range) if test.refs.isdisjoint(names)))


def edge(in_range: Expr, problem: Env) -> Edge:
    """Where the problem stands to a range that `range_of` made."""
    nearest: dict[str, Value] = {}
    distance = 0.0
    for test in _tests(in_range):
        if evaluate(test, problem) is True:
            continue
        match test.args[-1] if isinstance(test, Op) and test.name == "or" else test:
            case Op("<=", (Lit(int() | float() as low), Ref(name), Lit(int() | float() as high))) if (
                isinstance(value := problem.get(name), int | float)
            ):
                inside = nearest[name] = min(max(value, low), high)
                distance += abs(math.log2(max(value, 0.5) / max(inside, 0.5)))
            case _:
                distance += UNSEEN
    return Edge(nearest, distance)


def _tests(in_range: Expr) -> Sequence[Expr]:
    return in_range.args if isinstance(in_range, Op) and in_range.name == "and" else [in_range]
