"""Making a function of a trace's steps: a table that steps.c runs, or else straight-line Python.

The function takes `given` and the sizes. It gives the list that its last step makes. If a guard fails,
it gives the guard's place and the value that it found.
"""

import operator
from array import array
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

Operand: TypeAlias = str | tuple[Any]  # a variable's name, or a constant in a tuple
Run: TypeAlias = Callable[[Any, Sequence[int]], Any]


class Step(NamedTuple):
    """`name = function(*operands)`. A `guard` has a value, the value that passes, and its own place."""

    name: str
    function: Callable[..., Any]
    operands: Sequence[Operand]


def guard(found: Any, passes: Any, place: int) -> tuple[int, Any] | None:
    return (place, found) if found != passes else None


def new_tuple(*items: Any) -> tuple[Any, ...]:
    return items


def new_list(*items: Any) -> list[Any]:
    return [*items]


def updated(fixed: dict[Any, Any], names: tuple[Any, ...], *values: Any) -> dict[Any, Any]:
    return fixed | dict(zip(names, values, strict=True))


_INFIX: dict[object, str] = {
    operator.add: "+", operator.sub: "-", operator.mul: "*", operator.floordiv: "//", operator.mod: "%",
    operator.lt: "<", operator.eq: "==",
}  # fmt: skip
# In the order of the enum in steps.c. Any other function is called.
_OPCODES = {
    each: code for code, each in enumerate([*_INFIX, min, max, guard, new_tuple, new_list, updated], 1)
}
_NOT_AN_INTEGER = -(2**63)


def in_c(library: Any, sizes: Sequence[str], steps: Sequence[Step]) -> Run:
    """`sizes` are the sizes' names."""
    registers = {name: place for place, name in enumerate(["given", *sizes])}
    constants: dict[int, tuple[int, Any]] = {}

    def place_of(operand: Operand) -> int:
        if isinstance(operand, str):
            return registers[operand]
        return constants.setdefault(id(operand[0]), (~len(constants), operand[0]))[0]

    code = array("i")
    for place, (name, function, operands) in enumerate(steps, len(registers)):
        code.extend(
            [_OPCODES.get(function, 0), place_of((function,)), len(operands), *map(place_of, operands)]
        )
        registers[name] = place
    table, kept = array("q"), [value for _, value in constants.values()]
    for value in kept:
        table.extend([value if type(value) is int and abs(value) < 2**63 else _NOT_AN_INTEGER, id(value)])
    return partial(library.run_steps, (code.tobytes(), table.tobytes(), len(sizes), len(steps), kept))


def in_python(sizes: Sequence[str], steps: Sequence[Step]) -> Run:
    scope: dict[str, Any] = {}

    def text_of(operand: Operand) -> str:
        """Only names and integers are in the text. Every other value is a global."""
        if isinstance(operand, str):
            return operand
        if type(value := operand[0]) is int:
            return f"({value})"
        scope[f"c{id(value)}"] = value
        return f"c{id(value)}"

    lines = ["def run(given, sizes):", f"[{', '.join(sizes)}] = sizes"]
    for name, function, operands in steps:
        texts = [*map(text_of, operands)]
        listed = "".join(f"{each}, " for each in texts)
        if function is guard:
            lines.append("if {0} != {1}: return {2}, {0}".format(*texts))
        elif function in _INFIX:
            lines.append(f"{name} = {texts[0]} {_INFIX[function]} {texts[1]}")
        elif function is new_tuple or function is new_list:
            lines.append(f"{name} = ({listed})" if function is new_tuple else f"{name} = [{listed}]")
        else:
            lines.append(f"{name} = {text_of((function,))}({listed})")
    exec(compile("\n ".join([*lines, f"return {steps[-1].name}"]), "<kernelpick trace>", "exec"), scope)
    run: Run = scope["run"]
    return run
