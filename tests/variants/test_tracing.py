"""A path gives what the traced code would, or nothing."""

import operator
import random
import sys
from contextlib import closing

import numpy as np
import pytest
import triton.language as tl

from kernelpick.variants.expr import Lit, Ref, evaluate, op
from kernelpick.variants.expr.operators import OPERATORS
from kernelpick.variants.tracing import Trace, decide, follow

SIZES = (0, 1, 2, 3, 15, 16, 17, 4096, 94_906_267, 2**30, 2**31 - 1)
LITERALS = (0, 1, -1, 2, 16, -7, 0.5, 2.0, 2**53, 2**53 + 1, True, None, "text")
COMMON = ("+", "-", "*", "*", "//", "%", "ceil_div", "min", "max", "<", "==", "if")


@pytest.fixture(params=["c", "python"])
def library(request):
    if request.param == "c":
        from kernelpick.jit.triton_backend import native

        return native.library() or pytest.skip("needs a C compiler")
    return None


def learn(library, paths, function, sizes):
    with closing(Trace(sizes, library=library)) as trace:
        trace.add(paths, "root", [function(*trace.sizes)])


def followed(library, function, calls):
    """How many of the calls a path served. Each that none serves is traced."""
    paths, served = {}, 0
    for sizes in calls:
        if found := follow(paths, "root", sizes):
            served += 1
        else:
            learn(library, paths, function, sizes)
        assert repr((found or follow(paths, "root", sizes))[0]) == repr([function(*sizes)]), sizes
    return served


def expression(rng, depth):
    if not depth or rng.random() < 0.15:
        return Ref(rng.choice("abc")) if rng.random() < 0.7 else Lit(rng.choice(LITERALS))
    name = rng.choice(COMMON if rng.random() < 0.7 else sorted(OPERATORS))
    count = max(OPERATORS[name].least, min(OPERATORS[name].most, rng.randint(1, 3)))
    return op(name, *(expression(rng, depth - 1) for _ in range(count)))


def test_random_expressions_give_the_same_values_and_types(library, count=300):
    rng, served = random.Random(0), 0
    for _ in range(count):
        expr, calls = expression(rng, 3), [rng.choices(SIZES, k=3) for _ in range(30)]
        served += followed(
            library, lambda a, b, c, expr=expr: evaluate(expr, {"a": a, "b": b, "c": c}), calls
        )
    assert served > 20 * count


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: (-(-a // 16) * 16, (a - b) % 7, (a - b) // 3, a % (b or 5), 9 // (b - 100)),
        lambda a, b: (sorted([a, b, 16]), max(a, 1), a == b and a * b < 9, 0 in (a, b), a != 1 and a > 1),
        lambda a, b: ({16: "wide"}.get(a), f"{b}", a * 0.5),
        lambda a, b: {"bits": decide(int.bit_length, a), "sum": a + b},
        lambda a, b: (bool(a == tl.constexpr(16)), bool(b != tl.constexpr(2)), a == "text"),
    ],
)
def test_pythons_own_operations(library, function):
    assert followed(library, function, [(a, b) for a in range(19) for b in (0, 1, 2, 16, 17)] * 2) >= 95


def test_a_truth_value_counts_as_an_integer(library):
    def function(a, b):
        return a * (b > 1), a + (b == 1), (b == 1) * b

    assert followed(library, function, [(a, b) for a in range(20) for b in (1, 2)]) == 38


def test_a_decision_keeps_the_arguments_that_it_had(library):
    """As a kernel's heuristic may replace the option that it has read."""

    def function(size):
        options = {"warps": 4}
        options["warps"] = decide(lambda given, size: max(given["warps"], size // 256), options, size)
        return options

    assert followed(library, function, [(2048,), (100,), (2049,), (101,)]) == 2


def test_a_number_of_another_type_is_not_taken_for_unequal():
    with pytest.raises(TypeError, match="meets a int64"):
        learn(None, {}, lambda size: size == np.int64(3), [4])


def test_integers_beyond_64_bits(library):
    def function(a, b):
        big, least = a * b * a * -b, a * b * -(2**3)
        return (
            big,
            big // (a + 1),
            big % (b + 1),
            big < least,
            least,
            least - 1 + 1,
            least // 3,
            -least,
            big + big,
        )

    sizes = (1, 7, 2**15, 55_109, 2**30, 2**31 - 1)
    assert followed(library, function, [(a, b) for a in sizes for b in sizes]) > 30


def test_sizes_that_cannot_be_traced_have_no_path(library):
    paths = {}
    learn(library, paths, operator.mul, [4, 5])
    assert follow(paths, "root", [7, 6])[0] == [42]
    assert [follow(paths, "root", sizes) for sizes in ([7], [-1, 5], [2**31, 5], [5, 2**70])] == [None] * 4


def test_following_a_path_leaks_nothing(library):
    paths, held = {}, object()
    learn(library, paths, lambda a, b: {"held": held, "parts": [(a * 1000, held), a < 9, int(b)]}, [4, 5])
    counts = []
    for _ in range(3):
        for sizes in [(4, 5), (10, 5), (4, 600), (4,)] * 500:
            follow(paths, "root", sizes)
        counts.append((sys.getrefcount(held), sys.getallocatedblocks()))
    assert counts[2][0] == counts[1][0]
    assert counts[2][1] < counts[1][1] + 100


def test_a_number_that_escapes_in_a_closure_raises(library):
    paths = {}
    learn(library, paths, lambda size: lambda: int(size), [4])
    (escaped,), _ = follow(paths, "root", [5])
    with pytest.raises(RuntimeError, match="after its trace has ended"):
        escaped()
