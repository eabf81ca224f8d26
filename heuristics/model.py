"""A fitted model: a shortlist, a ranker and the range of problems that it was trained on. It is data."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from kernelpick.variants.expr import Column, Env, Expr, Lit, Op, Ref, Value, evaluate, op
from kernelpick.variants.problem import is_layout_symbol
from kernelpick.variants.target import Target

Floats: TypeAlias = NDArray[np.float32]
Metadata: TypeAlias = Mapping[str, Value]  # a variant's columns, by their names without `kernel.`
Network: TypeAlias = tuple[tuple[Floats, Floats], ...]  # each layer's weights (inputs x outputs) and bias
UNSEEN = 4.0  # the distance of a value that is not a number, such as a new dtype


@dataclass(frozen=True, eq=False)
class Ranker:
    """Scores one candidate at a time; higher is faster.

    An input is `(float32(clip(feature, low, high)) - mean) * scale`, or 0 where the feature is null. Every
    layer but a network's last ends in a ReLU. The score is the mean of the networks' single outputs.
    """

    features: tuple[Expr, ...]
    low: Floats
    high: Floats
    mean: Floats
    scale: Floats
    networks: tuple[Network, ...]

    @cached_property
    def order(self) -> list[int]:
        """The order in which inputs are summed. Those that all candidates share lead, and are summed once."""
        own = [any(name.startswith(("kernel.", "compiled.")) for name in each.refs) for each in self.features]
        return sorted(range(len(own)), key=own.__getitem__)


@dataclass(frozen=True, eq=False)
class Model:
    """One kernel's model for one target."""

    target: Target
    ranker: Ranker
    shortlist: tuple[Metadata, ...]
    facts: Mapping[str, tuple[Value, ...]]  # each compile fact, for each variant of the shortlist
    rejected: tuple[Metadata, ...]  # variants that gave a wrong result, and must never be picked
    in_range: Expr  # over `problem.*`: true where the problem lies within the training data
    origin: Mapping[str, str] = field(default_factory=dict)  # engine, device, compiler and so on, if known

    def covers(self, problem: Env) -> bool:
        return evaluate(self.in_range, problem) is True

    def facts_at(self, places: NDArray[np.intp]) -> dict[str, Column]:
        """The compile facts of these places in the shortlist, as columns. A place of -1 gives nulls."""
        return {
            f"compiled.{name}": Column.of([*each, None]).take(places) for name, each in self.facts.items()
        }


class Edge(NamedTuple):
    """The nearest point of a model's range to a problem that lies outside it."""

    nearest: dict[str, Value]  # the closest value inside the range, for each number that is outside it
    distance: float  # in doublings, summed over the problem's columns


def range_of(columns: Mapping[str, Column]) -> Expr:
    """A test that each number lies within its column's range, and each other value is in its column.

    Layouts are no part of it. A model ranks one that it never saw better than the prior, which knows none.
    """
    tests = []
    for name, column in columns.items():
        if is_layout_symbol(name):
            continue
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


def unmet(in_range: Expr, problem: Env) -> Expr:
    """The part of a range that `range_of` made which the problem lies outside."""
    return op("and", True, *(test for test in _tests(in_range) if evaluate(test, problem) is not True))


def edge(in_range: Expr, problem: Env) -> Edge:
    """Measures how far a problem lies outside a range that `range_of` made."""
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


def shortfall(in_range: Expr, other: Expr) -> float:
    """The farthest that one column of `other` reaches outside `in_range`, in doublings."""

    def ends(test: Expr) -> list[dict[str, Value]]:
        match test:
            case Op("<=", (Lit(low), Ref(name), Lit(high))):
                return [{name: low}, {name: high}]
            case Op("==", (Ref(name), Lit(value))):
                return [{name: value}]
        return [end for part in test.args for end in ends(part)] if isinstance(test, Op) else []

    edges = (edge(without(in_range, in_range.refs - end.keys()), end) for end in ends(other))
    return max((each.distance for each in edges), default=0.0)


def _tests(in_range: Expr) -> Sequence[Expr]:
    return in_range.args if isinstance(in_range, Op) and in_range.name == "and" else [in_range]
