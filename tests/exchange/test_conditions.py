"""An exported matcher admits only the problems that its binary is right for. Nothing here compiles."""

import itertools
import json
import random

import pytest

import kernelpick as kp
from kernelpick.exchange.hipdnn.launches import Formulas, conditions_of, lowered
from kernelpick.jit.backend import context_of, lower
from kernelpick.variants.expr import evaluate, parse
from kernelpick.variants.problem import Layout
from kernelpick.variants.target import find_target
from support import KERNELS, launch, write_toy

TARGET = find_target("gfx942")


def admits(engine, variant, built_for, problem):
    pack = next(pack for pack in engine.packs if variant.template in pack.templates)
    program = lower(engine, variant, built_for, TARGET)
    conditions = conditions_of(program, pack, pack.dispatch, Formulas(program, pack.dispatch))
    env = {**context_of(TARGET), **problem.env, **variant.env}
    return all(evaluate(each, env) is True for each in conditions.values())


def serves(built, needed):
    """Whether one step's binary assumes nothing that is false of the other's arguments."""
    ours, theirs = (json.loads(step.request.spec) for step in (built, needed))
    return (
        built.name == needed.name
        and ours["options"] == theirs["options"]
        and all(
            own == other
            or (own == ["i32", []] and other == ["constexpr", 1])
            or (own[0] == other[0] != "constexpr" and all(each in other[1] for each in own[1]))
            or (own[0] == "i64" and type(value) is int and all(value % step == 0 for _, step in own[1]))
            for own, other, value in zip(ours["params"], theirs["params"], needed.args, strict=True)
        )
    )


def gemm_problem(signature, rng):
    m, n, k = rng.choice([1, 24, 33, 2**19]), rng.choice([256, 256, 251]), rng.choice([4096, 4096, 4160])
    dtype = rng.choice(["fp16", "fp16", "fp16", "bf16"])
    x = Layout.contiguous(dtype, (m, k))
    odd = rng.choice([{}, {}, {}, {"aligned": False}, {"small": False}, {"strides": (1, m)}])
    values = {"m": m, "n": n, "k": k, "dtype": dtype, "bias": rng.random() < 0.2}
    return signature.problem(values, {"x": x._replace(**odd)})


@pytest.mark.parametrize("split_k", [1, 4])
def test_gemm_is_admitted_just_where_its_binaries_serve(split_k):
    engine, rng = kp.engine("gemm"), random.Random(0)
    spec = engine._spec
    variant = engine.pick(m=24, n=256, k=4096, dtype="fp16", target="gfx942", knobs={"split_k": split_k})
    problems = [gemm_problem(spec.signature, rng) for _ in range(30)]
    problems = [each for each in problems if split_k == 1 or each.values["m"] < 100]
    steps = {problem: lower(spec, variant, problem, TARGET).steps for problem in problems}
    verdicts = []
    for built_for, problem in itertools.product(problems[:12], problems):
        verdicts.append(all(map(serves, steps[built_for], steps[problem])))
        assert admits(spec, variant, built_for, problem) == verdicts[-1], (built_for.env, problem.env)
    assert 12 < sum(verdicts) < len(verdicts) / 2


@pytest.mark.parametrize(
    ("changes", "admitted"),
    [
        ({}, [64, 80, 128]),
        ({"udd": {"launches": [launch(args={"x": "x", "out": "out", "n": "n / 32"})]}}, [64, 128]),
        ({"udd": {"launches": [launch(options={"num_warps": "1 if n < 100 else 2"})]}}, [64, 80]),
        ({"udd": {"launches": [launch(), launch(name="more", when="n > 70")]}}, [64]),
        ({"udd": {"launches": [launch(), launch(name="rest", grid={"x": "n % 64"})]}}, [64, 128]),
        (
            {
                "kernels": KERNELS.replace(
                    "@triton.jit", "@triton.heuristics({'n': lambda a: a['n']})\n@triton.jit"
                )
            },
            [64],
        ),
    ],
)
def test_whatever_else_depends_on_the_problem_is_held(tmp_path, changes, admitted):
    spec = kp.engine(write_toy(tmp_path, **changes))._spec
    problems = {n: spec.signature.problem({"n": n}) for n in (16, 64, 65, 80, 128, 2**31)}
    variant = spec.expand({})[0]
    assert [n for n in problems if admits(spec, variant, problems[64], problems[n])] == admitted


@pytest.mark.parametrize("text", ["a // 4", "a // -3", "next_pow2(a)", "next_pow2(a / 3) // 2"])
def test_our_own_operators_are_rewritten_to_the_same_values(text):
    ours = parse(text)
    theirs = lowered(ours)
    assert "//" not in str(theirs.to_json()) and "next_pow2" not in str(theirs.to_json())
    for a in [None, *range(-9, 70), *(2**bits + step for bits in (20, 31, 40) for step in (-1, 0, 1))]:
        assert evaluate(theirs, {"a": a}) == evaluate(ours, {"a": a})
