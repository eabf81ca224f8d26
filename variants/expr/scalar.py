"""Evaluating an expression on single values."""

from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import TypeAlias

from kernelpick.variants.expr.operators import OPERATORS
from kernelpick.variants.expr.tree import Expr, Lit, Op, Ref, Value

Env: TypeAlias = Mapping[str, Value]


def evaluate(expr: Expr, env: Env) -> Value:
    """The expression's value. A name that `env` lacks reads as null."""
    return evaluator(expr)(env)


@lru_cache(maxsize=8192)
def evaluator(expr: Expr) -> Callable[[Env], Value]:
    """The expression as a function of its environment, for callers that evaluate it often."""
    if isinstance(expr, Lit):
        value = expr.value
        return lambda env: value
    if isinstance(expr, Ref):
        name = expr.name
        if expr.indexed is None:
            return lambda env: env.get(name)
        base, index = expr.indexed
        return lambda env: env[name] if name in env else element(env.get(base), index)
    assert isinstance(expr, Op)
    apply = OPERATORS[expr.name].apply
    args = [evaluator(arg) for arg in expr.args]
    if len(args) == 2:
        left, right = args
        return lambda env: apply(left(env), right(env))
    return lambda env: apply(*[arg(env) for arg in args])


def element(array: Value, index: int) -> Value:
    return array[index] if isinstance(array, tuple) and index < len(array) else None
