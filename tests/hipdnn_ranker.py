"""Ranks an export's kernels from its files alone, as hipDNN does. It shares no code with kernelpick."""

import json
import math
import operator
import struct
from itertools import pairwise

import numpy as np

_STRICT = {
    "+": lambda *x: sum(x),
    "*": lambda *x: math.prod(x),
    "-": lambda a, b=None: -a if b is None else a - b,
    "/": operator.truediv,
    "%": math.fmod,
    "ceil_div": lambda a, b: math.ceil(a / b),
    "divisible": lambda a, b: a % b == 0,
    "min": lambda *x: min(x),
    "max": lambda *x: max(x),
    "abs": abs,
    "log2": math.log2,
    "pow": math.pow,
    "==": operator.eq,
    "!=": operator.ne,
    "<": lambda *x: all(a < b for a, b in pairwise(x)),
    "<=": lambda *x: all(a <= b for a, b in pairwise(x)),
    ">": operator.gt,
    ">=": operator.ge,
    "!": operator.not_,
    "!!": bool,
    "in": lambda item, items: item in items,
}


def value_of(expr, names):
    if isinstance(expr, list):
        return [value_of(each, names) for each in expr]
    if not isinstance(expr, dict):
        return names.get(expr[1:]) if isinstance(expr, str) and expr.startswith("$") else expr
    ((name, args),) = expr.items()
    if name == "if":
        while len(args) > 1 and (test := value_of(args[0], names)) is not None and not test:
            args = args[2:]
        return None if not args or (len(args) > 1 and test is None) else value_of(args[:2][-1], names)
    values = value_of(args, names)
    if name in ("and", "or"):
        deciding = [each for each in values if each is not None and bool(each) == (name == "or")]
        return deciding[0] if deciding else None if None in values else values[-1]
    if name == "value_or_default":
        return values[values[0] is None]
    if name in ("present", "not_present"):
        return all((each is None) == (name == "not_present") for each in values)
    try:
        return None if None in values else _STRICT[name](*values)
    except (ArithmeticError, ValueError):
        return None


def read_trees(data):
    """The number of features, their hash, the base score, and each tree's arrays."""

    def read(kind, at):
        assert at % struct.calcsize(kind) == 0
        return struct.unpack_from("<" + kind, data, at)[0]

    def field(table, slot):
        return table + read("H", table - read("i", table) + 4 + 2 * slot)

    def follow(at):
        return at + read("I", at)

    def vector(table, slot, kind):
        start = follow(field(table, slot))
        return [read(kind, start + 4 + place * struct.calcsize(kind)) for place in range(read("I", start))]

    assert data[4:8] == b"HGBM"
    model = follow(0)
    first = follow(field(model, 0)) + 4
    tables = [follow(first + 4 * place) for place in range(read("I", first - 4))]
    trees = [[np.array(vector(each, slot, kind)) for slot, kind in enumerate("idiid??")] for each in tables]
    return (
        read("i", field(model, 1)),
        bytes(vector(model, 2, "B")).decode(),
        read("d", field(model, 3)),
        trees,
    )


class Ranker:
    def __init__(self, folder):
        (file,) = folder.glob("*.uhd.json")
        self.uhd = json.loads(file.read_text())
        self.data = (folder / self.uhd["tree_data"]["artifact"]).read_bytes()
        self.features, self.features_hash, self.base, self.trees = read_trees(self.data)

    def scores(self, names, kernels):
        """`names` are the problem's and the device's, and `kernels` holds each candidate's metadata."""
        envs = [names | {f"kernel.{name}": value for name, value in each.items()} for each in kernels]
        rows = np.array([value_of(self.uhd["features_signature"], env) for env in envs], dtype=float)
        assert np.isfinite(rows).all()
        total, each_row = np.full(len(rows), self.base), np.arange(len(rows))
        for feature, threshold, left, right, leaf, _, at_most in self.trees:
            node = np.zeros(len(rows), dtype=int)
            while (inner := left[node] >= 0).any():
                value = rows[each_row, feature[node]]
                goes_left = np.where(at_most[node], value <= threshold[node], value < threshold[node])
                node = np.where(inner, np.where(goes_left, left[node], right[node]), node)
            total += leaf[node]
        return total
