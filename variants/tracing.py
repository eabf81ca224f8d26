"""Running code once on traced sizes, to get straight-line code that does the same for other sizes.

A traced number records its arithmetic. Whatever else is learnt of it, by a comparison or by taking its value,
becomes a guard: the generated function gives its result only for sizes that pass every guard, and so would
have gone the same way. Sizes that fail one go on to the path that was traced for that exit, if there is one.

Traced code must depend on nothing but its inputs, and must put no traced number in a closure. It may test a
number's type by `isinstance` or `__class__`, but not by `type`.
"""

from __future__ import annotations

import hashlib
import math
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial, reduce
from numbers import Number
from typing import Any, NamedTuple, NoReturn, TypeAlias

from kernelpick.variants.steps import Operand, Run, Step, guard, in_c, in_python, new_list, new_tuple, updated

SIZE_BITS = 31  # larger sizes are not traced, which saves most guards against overflow
MOST_STEPS = 100_000  # of one trace; `size in range(...)` would compare with every member

_ARITHMETIC = {"+": operator.add, "-": operator.sub, "*": operator.mul, "//": operator.floordiv}

Exits: TypeAlias = "dict[Hashable, Path]"


class Path(NamedTuple):
    """A generated function, and the paths that go on from it."""

    run: Run  # gives its result in a list, or else the key of an exit
    guards: Sequence[tuple[str, Hashable]]  # each one's variable, and the value that passes
    exits: Exits  # by a guard's place and its other value; a caller may add keys for what follows the result


def follow(exits: Exits, key: Hashable, sizes: Sequence[int], given: Any = None) -> tuple[Any, Exits] | None:
    """The result for these sizes and the exits after it, or None if they go a way that was never traced."""
    try:
        while path := exits.get(key):
            run, _, exits = path
            key = run(given, sizes)
            if type(key) is list:
                return key[0], exits
    except Exception:  # the code itself will raise it, in its own words
        pass
    return None


def can_trace(sizes: Sequence[int]) -> bool:
    return all(type(size) is int and not size >> SIZE_BITS for size in sizes)


class Trace:
    """What one run did with `sizes`. Objects of the `records` classes are made anew for each result.

    With the launcher's `library`, its paths run in C.
    """

    def __init__(self, sizes: Sequence[int], records: tuple[type, ...] = (), library: Any = None) -> None:
        assert can_trace(sizes)
        self._names = [f"s{place}" for place in range(len(sizes))]
        self._records, self._steps, self._library = records, 0, library
        self._passed: set[str] = set()  # the guards of the paths that lead here
        self._formulas: dict[str, Step] = {}  # of the variables
        self._numbers: dict[str, Traced] = {}
        self._kept: list[Any] = []  # what is known by its id, which another object must not take
        self.sizes: list[Any] = [
            Traced(self, name, size, 0, 2**SIZE_BITS - 1)
            for name, size in zip(self._names, sizes, strict=True)
        ]
        least, most = (self._variable(each, (0,), (0,), *self._names) for each in (min, max))
        self._guards: dict[str, Any] = {
            self._variable(operator.lt, least, (0,)): False,
            self._variable(operator.lt, most, (2**SIZE_BITS,)): True,
        }

    def add(self, exits: Exits, key: Hashable, result: Any, given: Any = None) -> Exits:
        """Have `follow` give this result from now on, with its own `given` in place of this one."""
        while path := exits.get(key):
            for place, (test, passes) in enumerate(path.guards):
                self._passed.add(test)
                if self._guards[test] != passes:
                    exits, key = path.exits, (place, self._guards[test])
                    break
            else:
                return path.exits
        return exits.setdefault(key, self._generate(result, given)).exits

    def add_root(self, exits: Exits, key: Hashable, result: Any) -> None:
        """`add`, for a path that is followed from the start, and not after those that were added before."""
        self._passed = set()
        self.add(exits, key, result)

    def close(self) -> None:
        """A traced number that has escaped raises from now on, instead of standing for its old value."""
        self._steps = MOST_STEPS

    def _step(self) -> None:
        self._steps += 1
        if self._steps > MOST_STEPS:
            raise RuntimeError("a size is used after its trace has ended, or too often")

    def _variable(self, function: Callable[..., Any], *operands: Operand, label: str = "") -> str:
        """Its name depends only on the label or the formula, so a guard reads the same in every trace."""
        text = label or " ".join([str(id(function)), *map(_text, operands)])
        name = "v" + hashlib.blake2b(text.encode(), digest_size=10).hexdigest()
        if name not in self._formulas:
            self._formulas[name] = Step(name, function, operands)
        return name

    def _number(self, formula: Sequence[Any], value: float, low: float, high: float) -> Any:
        self._step()
        if low == high:
            return value
        name = self._variable(*formula)
        return self._numbers.setdefault(name, Traced(self, name, value, low, high))

    def _source(self, value: Any, known: dict[int, str | None]) -> str | None:
        """A variable that makes the value again, or None if it is the same for all sizes."""
        if type(value) is Traced:
            return value.name
        if id(value) not in known:
            self._kept.append(value)
            known[id(value)] = self._made(value, known)
        return known[id(value)]

    def _made(self, value: Any, known: dict[int, str | None]) -> str | None:
        kind = type(value)
        if kind is dict or kind in self._records:
            fields = value if kind is dict else vars(value)
            changing = {name: found for name, each in fields.items() if (found := self._source(each, known))}
            if kind is dict and not changing:
                return None
            fixed = {name: None if name in changing else each for name, each in fields.items()}
            made = self._variable(updated, (fixed,), ((*changing,),), *changing.values())
            return made if kind is dict else self._variable(_record, (kind,), made)
        if kind is partial and not value.keywords:
            items: Sequence[Any] = (value.func, *value.args)
        elif kind is list or isinstance(value, tuple):
            items = value
        else:
            return None
        if not any(sources := [self._source(each, known) for each in items]):
            return None
        operands = [each or (item,) for each, item in zip(sources, items, strict=True)]
        if kind is partial or kind is list:
            return self._variable(partial if kind is partial else new_list, *operands)
        made = self._variable(new_tuple, *operands)
        return made if kind is tuple else self._variable(_new_tuple, (kind,), made)

    def _generate(self, result: Any, given: Any) -> Path:
        guards = [(test, passes) for test, passes in self._guards.items() if test not in self._passed]
        self._passed.update(self._guards)
        steps: list[Step] = []
        made = self._source(result, {} if given is None else {id(given): "given"}) or (result,)
        left = dict(self._formulas)

        def emit(operand: Operand) -> None:
            if isinstance(operand, str) and (step := left.pop(operand, None)):
                for each in step.operands:
                    emit(each)
                steps.append(step)

        for place, (test, passes) in enumerate(guards):
            emit(test)
            steps.append(Step("", guard, (test, (passes,), (place,))))
        emit(made)
        steps.append(Step("result", new_list, (made,)))
        run = in_c(self._library, self._names, steps) if self._library else in_python(self._names, steps)
        return Path(run, guards, {})


def _text(operand: Operand) -> str:
    if isinstance(operand, str):
        return operand
    return f"({operand[0]})" if type(operand[0]) in (int, bool, float) else f"c{id(operand[0])}"


_new_tuple = tuple.__new__


def _record(kind: type, fields: dict[str, Any]) -> Any:
    made: Any = object.__new__(kind)
    made.__dict__ = fields
    return made


def _operators(symbol: str) -> tuple[Callable[[Any, Any], Any], Callable[[Any, Any], Any]]:
    """A binary operator's method, and its reflection."""
    return lambda self, other: _apply(symbol, self, other), lambda self, other: _apply(symbol, other, self)


class Traced:
    """A number that depends on the sizes. It is not a real int, so that C cannot read it unnoticed."""

    __slots__ = ("high", "low", "name", "trace", "value")

    def __init__(self, trace: Trace, name: str, value: float, low: float, high: float) -> None:
        self.trace, self.name, self.value = trace, name, value
        self.low, self.high = low, high  # its bounds, for all sizes that pass the guards so far

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.value)

    __add__, __radd__ = _operators("+")
    __sub__, __rsub__ = _operators("-")
    __mul__, __rmul__ = _operators("*")
    __floordiv__, __rfloordiv__ = _operators("//")
    __mod__, __rmod__ = _operators("%")

    def __neg__(self) -> Any:
        return self * -1

    def __lt__(self, other: Any) -> bool:
        return _less(self, other)

    def __gt__(self, other: Any) -> bool:
        return _less(other, self)

    def __le__(self, other: Any) -> bool:
        return not _less(other, self)

    def __ge__(self, other: Any) -> bool:
        return not _less(self, other)

    def __eq__(self, other: object) -> bool:
        # Another object may know how to compare itself with a number, as Triton's constexpr does.
        return _equal(self, other) if isinstance(other, Number) else NotImplemented

    def __bool__(self) -> bool:
        return not _equal(self, 0)

    def __index__(self) -> int:
        return operator.index(fixed(self))

    def __float__(self) -> float:
        return float(fixed(self))

    def __hash__(self) -> int:
        return hash(fixed(self))

    def __repr__(self) -> str:
        return repr(fixed(self))

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise TypeError("a traced number cannot be copied")


def fixed(number: Any) -> Any:
    """A number's plain value. If it is traced, the path then holds for that value alone."""
    if type(number) is not Traced:
        return number
    number.trace._step()
    if number.low != number.high:
        number.trace._guards[number.name] = number.low = number.high = number.value
    return number.value


def untraced(value: Any) -> Any:
    """The value with this run's plain numbers in it. This adds no guard, so it must not steer traced code."""
    return _copied(value, plain=True)


def _copied(value: Any, *, plain: bool) -> Any:
    kind = type(value)
    if kind is dict:
        return {name: _copied(each, plain=plain) for name, each in value.items()}
    if kind is list or isinstance(value, tuple):
        items = [_copied(each, plain=plain) for each in value]
        return items if kind is list else _new_tuple(kind, items)
    return value.value if plain and kind is Traced else value


def decide(function: Callable[..., Any], *args: Any) -> Any:
    """Call a function that cannot be traced. The path calls it too, and guards its result."""
    if not (trace := next(_traces(args), None)):
        return function(*args)
    result = function(*untraced(args))
    args = _copied(args, plain=False)  # the caller may go on to change a dict or a list
    made, label = trace._source(args, {}) or (args,), f"decision {len(trace._guards)}"
    trace._guards[trace._variable(_decision, (function,), made, label=label)] = repr(result)
    return result


def _decision(function: Callable[..., Any], args: Sequence[Any]) -> str:
    return repr(function(*args))


def compute(function: Callable[..., float | None], *args: Any) -> Any:
    """Call a function that cannot be traced, from scalars to a number or None. Only its type is guarded."""
    trace = next(_traces(args))
    result = function(*untraced(args))
    formula: tuple[Any, ...] = (function, *(each.name if type(each) is Traced else (each,) for each in args))
    trace._guards[trace._variable(type, trace._variable(*formula))] = type(result)
    return None if result is None else trace._number(formula, result, -math.inf, math.inf)


def extreme(function: Callable[..., Any], *numbers: Any) -> Any:
    """The `min` or `max` of integers, which does not guard which one it is."""

    def of_two(left: Any, right: Any) -> Any:
        (a, x, x_low, x_high), (b, y, y_low, y_high) = _parts(left), _parts(right)
        if x_high <= y_low or y_high <= x_low:
            return left if (x_high <= y_low) == (function is min) else right
        bounds = function(x_low, y_low), function(x_high, y_high)
        return _trace_of(left, right)._number((function, a, b), function(x, y), *bounds)

    return reduce(of_two, numbers)


def _traces(value: Any) -> Iterator[Trace]:
    if type(value) is Traced:
        yield value.trace
    elif isinstance(value, tuple | list | dict):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _traces(each)


def _trace_of(left: Any, right: Any) -> Trace:
    trace: Trace = (left if type(left) is Traced else right).trace
    trace._step()
    return trace


def _parts(number: Any) -> tuple[Any, Any, Any, Any]:
    """Its operand, its value, and its bounds."""
    if type(number) is Traced:
        return number.name, number.value, number.low, number.high
    if type(number) not in (int, bool, float):
        raise TypeError(f"a traced number meets a {type(number).__name__}")
    return (number,), number, number, number


def _are_integers(left: Any, right: Any) -> bool:
    return left.__class__ is int and right.__class__ is int


def _apply(symbol: str, left: Any, right: Any) -> Any:
    trace, function = _trace_of(left, right), _ARITHMETIC.get(symbol, operator.mod)
    left, right = (int(each) if type(each) is bool else each for each in (left, right))
    if not _are_integers(left, right) or (symbol in ("//", "%") and right <= 0):
        return function(fixed(left), fixed(right))
    (a, x, x_low, x_high), (b, y, y_low, y_high) = _parts(left), _parts(right)
    neutral = int(symbol in ("*", "//"))
    if y_low == y_high == neutral and symbol != "%":
        return left
    if x_low == x_high == neutral and symbol in ("+", "*"):
        return right
    if x_low == x_high and y_low == y_high:
        return function(x, y)
    if symbol == "%":
        corners = [0, y_high - 1]
    elif math.inf in (-x_low, x_high, -y_low, y_high):
        corners = [-math.inf, math.inf]
    else:
        corners = [function(p, q) for p in (x_low, x_high) for q in (y_low, y_high)]
    return trace._number((function, a, b), function(x, y), min(corners), max(corners))


def _less(left: Any, right: Any) -> bool:
    trace, (a, x, x_low, x_high), (b, y, y_low, y_high) = _trace_of(left, right), _parts(left), _parts(right)
    holds = bool(x < y)
    if x_high < y_low or y_high <= x_low or a == b:
        return holds
    trace._guards[trace._variable(operator.lt, a, b)] = holds
    if _are_integers(left, right):
        lesser, greater, gap = (left, right, 1) if holds else (right, left, 0)
        if type(lesser) is Traced:
            lesser.high = min(lesser.high, _parts(greater)[3] - gap)
        if type(greater) is Traced:
            greater.low = max(greater.low, _parts(lesser)[2] + gap)
    return holds


def _equal(left: Traced, right: Any) -> bool:
    trace, (a, x, x_low, x_high), (b, y, y_low, y_high) = _trace_of(left, right), _parts(left), _parts(right)
    holds = bool(x == y)
    if x_high < y_low or y_high < x_low or a == b or x_low == x_high == y_low == y_high:
        return holds
    trace._guards[trace._variable(operator.eq, a, b)] = holds
    if _are_integers(left, right) and holds:
        left.low, left.high = max(x_low, y_low), min(x_high, y_high)
        if type(right) is Traced:  # from here on, what is known of one serves for both
            left.name, right.low, right.high = b, left.low, left.high
    elif _are_integers(left, right) and x_low == y_low == y_high:
        left.low += 1
    return holds
