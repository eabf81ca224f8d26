"""Numbers that follow a call's sizes. Their formulas are kept, so that a new shape needs no second walk."""

import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np

ALIGNMENT = 16  # the largest divisor that Triton learns of an argument
_ENDS = np.array([[0.0], [1.0]])


class Symbol:
    """An input, or a function of other numbers, with its value at the call that is being read."""

    __slots__ = ("args", "function", "guessed", "of_program", "runtime", "sampled", "value")

    def __init__(self, function: Callable[..., Any] | None, args: Sequence[Any], value: Any) -> None:
        """An input has no function, and its name for an argument."""
        self.function, self.args, self.value = function, args, value
        self.sampled: bool = getattr(value, "ndim", 0) == 2  # a row each for the first and last program
        self.guessed: bool = False  # it follows from a loaded integer
        self.of_program: bool = False
        self.runtime: bool = False  # the compiler does not know it
        for each in args:
            if type(each) is Symbol:
                self.guessed |= each.guessed
                self.of_program |= each.of_program
                self.runtime |= each.runtime


Number: TypeAlias = Any  # a Python number, an array with a value for each config, or a Symbol


def floor_div(a: Any, b: Any) -> Any:
    """NumPy's own is ten times slower."""
    return a // (b or 1) if type(a) is int and type(b) is int else np.floor(np.divide(a, b))


def ceil_div(a: Any, b: Any) -> Any:
    return -(-a // (b or 1)) if type(a) is int and type(b) is int else np.ceil(np.divide(a, b))


def remainder(a: Any, b: Any) -> Any:
    return a - floor_div(a, b) * b


def least(a: Any, b: Any) -> Any:
    return min(a, b) if type(a) is int and type(b) is int else np.minimum(a, b)


def least_but_at_the_edge(a: Any, b: Any) -> Any:
    """The minimum, as if the last tile were whole. It stands for half the programs, and few are cut short."""
    if getattr(a, "ndim", 0) < 2 and getattr(b, "ndim", 0) < 2:
        return least(a, b)
    first_a, first_b = (each[0] if getattr(each, "ndim", 0) == 2 else each for each in (a, b))
    usual, smaller = np.where(first_a <= first_b, a, b), np.minimum(a, b)
    return np.where(usual - smaller < usual[0], usual, smaller)


def most(a: Any, b: Any) -> Any:
    return max(a, b) if type(a) is int and type(b) is int else np.maximum(a, b)


def choose(condition: Any, a: Any, b: Any) -> Any:
    return np.where(condition, a, b) if isinstance(condition, np.ndarray) else a if condition else b


def on_integers(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """A bitwise operator for columns, which are floats."""

    def apply(a: Any, b: Any) -> Any:
        if isinstance(a, int) and isinstance(b, int):
            return function(a, b)
        return function(*(np.asarray(each, dtype=float).astype(np.int64) for each in (a, b))).astype(float)

    return apply


def first_and_last(count: Any) -> Any:
    """Of the programs, or of a loop's trips: its first in the first program, and its last in the last."""
    return _ENDS * np.maximum(count - 1, 0)


def divisor(value: Any) -> Any:
    """The largest power of two, up to 16, that divides it."""
    if isinstance(value, np.ndarray):
        bits = value.astype(np.int64) | ALIGNMENT
        return (bits & -bits).astype(float)
    whole = int(value) | ALIGNMENT
    return whole & -whole


def known_divisor(value: Any) -> int:
    """Of an argument that is no constexpr, the compiler learns only whether 16 divides it."""
    rest = value % ALIGNMENT  # a column, if host code works it out from the config
    return 1 if (rest if type(rest) is int else rest.any()) else ALIGNMENT


def now(number: Number) -> Any:
    return number.value if type(number) is Symbol else number


def is_exactly(number: Number, value: int) -> bool:
    return type(number) is int and number == value


class Formulas:
    """Makes the numbers of one walk, each once, and notes what the walk took for granted."""

    def __init__(self) -> None:
        self._made: dict[Hashable, tuple[Number, Sequence[Number]]] = {}
        self.assumed: dict[Symbol, Any] = {}

    def input(self, name: Hashable, value: Any) -> Symbol:
        symbol: Symbol = self._made.setdefault(name, (Symbol(None, [name], value), ()))[0]
        return symbol

    def apply(self, function: Callable[..., Any], *args: Number) -> Number:
        key = (function, *(each if type(each) is int else (id(each),) for each in args))
        if key not in self._made:
            values = [each.value if type(each) is Symbol else each for each in args]
            result = function(*values)
            if isinstance(result, np.ndarray) and result.dtype == bool:
                function, result = _as_floats(function), result.astype(float)
            if any(type(each) is Symbol for each in args):
                result = Symbol(function, args, result)
            self._made[key] = result, args  # which keeps their ids their own
        return self._made[key][0]

    def add(self, a: Number, b: Number) -> Number:
        return b if is_exactly(a, 0) else a if is_exactly(b, 0) else self.apply(operator.add, a, b)

    def subtract(self, a: Number, b: Number) -> Number:
        if type(a) is Symbol and a.function is operator.add and any(each is b for each in a.args):
            return a.args[a.args[0] is b]
        return 0 if a is b else a if is_exactly(b, 0) else self.apply(operator.sub, a, b)

    def multiply(self, a: Number, b: Number) -> Number:
        if is_exactly(a, 0) or is_exactly(b, 0):
            return 0
        return b if is_exactly(a, 1) else a if is_exactly(b, 1) else self.apply(operator.mul, a, b)

    def least(self, a: Number | None, b: Number | None) -> Number | None:
        """None is no limit."""
        return b if a is None or a is b else a if b is None else self.apply(least, a, b)

    def at_first(self, number: Number) -> Number:
        """In the first program and trip, where most of a formula falls away."""
        if isinstance(number, np.ndarray) and number.ndim == 2:  # from a loop whose bounds are constexprs
            return number[0]
        if type(number) is not Symbol or not number.sampled or number.function is None:
            return number
        if number.function is first_and_last:
            return 0
        key = ("first", id(number))
        if key not in self._made:
            args = [*map(self.at_first, number.args)]
            folding: Any = {operator.add: self.add, operator.sub: self.subtract, operator.mul: self.multiply}
            if number.function in (floor_div, remainder) and is_exactly(args[0], 0):
                self._made[key] = 0, [number]
            else:
                self._made[key] = (
                    folding.get(number.function, partial(self.apply, number.function))(*args),
                    [number],
                )
        return self._made[key][0]

    def fixed(self, number: Any) -> Any:
        """Its value now. The walk then holds only for calls that give it the same."""
        if type(number) is not Symbol:
            return number
        self.assumed[number] = number.value
        return number.value

    def fixed_by_parts(self, number: Number) -> Any:
        """As `fixed`, but assumes the single numbers that a column is made of, which are quicker to check."""
        parts = [number]
        for part in parts:
            if type(part) is Symbol and part.function and np.ndim(part.value):
                parts += [each for each in part.args if not any(each is other for other in parts)]
            else:
                self.fixed(part)
        return now(number)


class Tape:
    """Computes these numbers again from other inputs."""

    def __init__(self, results: Sequence[Number]) -> None:
        self._start: list[Any] = []
        self._inputs: list[tuple[int, Hashable]] = []
        self._steps: list[tuple[int, Callable[..., Any], Callable[[list[Any]], Any]]] = []
        self._places: dict[int, int] = {}
        self._results = [*map(self._place, results)]
        self._known = {place: now(each) for place, each in zip(self._results, results, strict=True)}

    def __call__(self, inputs: Mapping[Any, Any]) -> list[Any]:
        values = self._given(inputs)
        for place, function, args in self._steps:
            values[place] = function(*args(values))
        return [values[place] for place in self._results]

    def holds(self, inputs: Mapping[Any, Any]) -> bool:
        """Whether the numbers are as they were at the walk. It stops at the first that is not."""
        values, known = self._given(inputs), self._known
        for place, _ in self._inputs:
            if place in known and not _same(values[place], known[place]):
                return False
        for place, function, args in self._steps:
            value = values[place] = function(*args(values))
            if place in known and value is not known[place] and not _same(value, known[place]):
                return False
        return True

    def _given(self, inputs: Mapping[Any, Any]) -> list[Any]:
        values = self._start.copy()
        for place, name in self._inputs:
            values[place] = inputs[name]
        return values

    def _place(self, number: Number) -> int:
        if id(number) not in self._places:
            function = number.function if type(number) is Symbol else None
            args = [*map(self._place, number.args)] if function else []
            place = self._places[id(number)] = len(self._start)
            self._start.append(number)
            if function:
                wanted = args if len(args) > 1 else [slice(args[0], args[0] + 1)]
                self._steps.append((place, function, operator.itemgetter(*wanted)))
            elif type(number) is Symbol:
                self._inputs.append((place, number.args[0]))
        return self._places[id(number)]


def _same(a: Any, b: Any) -> bool:
    return a is b or bool(np.array_equal(a, b) if isinstance(b, np.ndarray) else a == b)


def _as_floats(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args: np.multiply(function(*args), 1.0)
