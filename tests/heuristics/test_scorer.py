import math
import platform
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import pairwise, product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.neural_network import MLPRegressor

from kernelpick.heuristics.model import Ranker
from kernelpick.heuristics.scorer import bulk, folding
from kernelpick.heuristics.scorer.bulk import score_columns
from kernelpick.heuristics.scorer.scorer import MAX_PROGRAMS, Scorer
from kernelpick.variants.errors import InputError
from kernelpick.variants.expr import Column, Lit, Op, Ref, evaluate, op, parse
from kernelpick.variants.expr.operators import OPERATORS

needs_compiler = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
ALL = Lit(True)
FEATURES = [
    "log2(ceil_div(problem.m, kernel.tile) * kernel.warps / device.cu_count)",
    "problem.m / (ceil_div(problem.m, kernel.tile) * kernel.tile)",
    "divisible(x.strides[0], kernel.tile)",
    "log2(compiled.registers)",
    "log2(problem.m)",
    "problem.dtype == kernel.dtype",
    "kernel.warps ** 1.5 if problem.bias else rsqrt(problem.m)",
    "problem.absent",
    "3",
]


@pytest.fixture(autouse=True)
def default_path(monkeypatch):
    monkeypatch.delenv("KERNELPICK_SCORER", raising=False)


@pytest.fixture(scope="module")
def build_dir(tmp_path_factory):
    return tmp_path_factory.mktemp("scorer")


@pytest.fixture(params=["c", "numpy"])
def make(request, monkeypatch, build_dir):
    monkeypatch.setenv("KERNELPICK_SCORER", request.param)
    return lambda *args: Scorer(*args, build_dir=build_dir)


def both(build_dir, *args):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KERNELPICK_SCORER", "numpy")
        slow = Scorer(*args, build_dir=build_dir)
    return Scorer(*args, build_dir=build_dir), slow


def top_score(scorer, problem):
    """The winner's score as C computed it; this fails where the problem was not lowered."""
    scorer._programs.clear()
    score = scorer.scores(problem)[scorer.best(problem)]
    assert all(scorer._programs.values())
    return score


def random_ranker(shapes=((13, 8), (70, 66), ())):
    rng = np.random.default_rng(0)

    def normal(*shape):
        return rng.normal(size=shape).astype(np.float32)

    count = len(FEATURES)
    networks = tuple(
        tuple((normal(a, b), normal(b)) for a, b in pairwise([count, *hidden, 1])) for hidden in shapes
    )
    bounds = normal(count) - 3, normal(count) + 7
    return Ranker(tuple(map(parse, FEATURES)), *bounds, normal(count), normal(count), networks)


def candidates(rows):
    rng = np.random.default_rng(rows)
    return {
        "kernel.row": np.arange(rows),
        "kernel.tile": rng.choice([16, 48, 64, 256], rows),
        "kernel.warps": rng.choice([2, 4, 8], rows),
        "kernel.dtype": rng.choice(["bf16", "fp16"], rows).astype(object),
        "compiled.registers": np.where(rng.random(rows) < 0.2, np.nan, rng.integers(30, 255, rows)),
        "device.cu_count": 132,
    }


def problem(m):
    dtype = "bf16" if m % 2 else "fp16"
    return {"problem.m": m, "problem.dtype": dtype, "problem.bias": m % 3 == 0, "x.strides": (m * 8, 1)}


NUMBERS = [0, 1, -1, 2, 3, -7, 48, 0.5, -2.5, 0.1, 2**31 + 1, 2**53, 1e308, 5e-324, None]
COLUMNS = {
    "kernel.a": NUMBERS,
    "kernel.b": NUMBERS[4:] + NUMBERS[:4],
    "kernel.flag": [True, False, None] * 5,
    "kernel.word": ["x", "8", None, 1, (1, 2)] * 3,
}
ODD = [True, False, "x", "", "8", 2**53 + 1, (1, 2), (True, 2), (None,), ()]
NAMES = [*COLUMNS, "problem.p", "problem.q", "problem.p", "problem.q", "problem.r", "problem.r[0]"]


def operations(children):
    def with_arguments(name):
        least, most, *_ = OPERATORS[name]
        arguments = st.lists(children, min_size=least, max_size=min(most, 5))
        return arguments.map(lambda args: Op(name, tuple(args)))

    return st.sampled_from(sorted(OPERATORS)).flatmap(with_arguments)


leaves = st.sampled_from([*map(Ref, NAMES * 4), *map(Lit, NUMBERS + ODD)])
expressions = operations(st.recursive(leaves, operations, max_leaves=5))
problems = st.fixed_dictionaries(
    {
        "problem.p": st.sampled_from(NUMBERS),
        "problem.q": st.integers(-100, 100) | st.floats(-10, 10),
        "problem.r": st.sampled_from([*NUMBERS, *ODD, math.inf]),
    }
)


def by_row(expr, env, columns=COLUMNS):
    return [
        evaluate(expr, env | dict(zip(columns, row, strict=True)))
        for row in zip(*columns.values(), strict=True)
    ]


def known(columns=COLUMNS):
    rows = len(next(iter(columns.values())))
    return {name: Column.of(values) for name, values in columns.items()} | {"kernel.row": np.arange(rows)}


@needs_compiler
@settings(max_examples=400, deadline=None, derandomize=True)
@given(expressions, problems)
def test_admission_agrees_with_evaluate(build_dir, admit, env):
    admitted = [row for row, value in enumerate(by_row(admit, env)) if value is True] or [-1]
    for scorer in both(build_dir, parse("kernel.row * problem.sign"), admit, known(), len(NUMBERS)):
        assert scorer.best(env | {"problem.sign": -1}) == admitted[0]
        assert scorer.best(env | {"problem.sign": 1}) == admitted[-1]
        scores = scorer.scores(env | {"problem.sign": 1})
        assert set(np.flatnonzero(scores > -np.inf)) == set(admitted) - {-1}


@needs_compiler
@settings(max_examples=400, deadline=None, derandomize=True)
@given(expressions, problems)
def test_expression_scores_agree_with_evaluate(build_dir, score, env):
    fast, slow = both(build_dir, score, ALL, known(), len(NUMBERS))
    assert fast.best(env) == slow.best(env)
    np.testing.assert_equal(fast.scores(env), slow.scores(env))
    if "log2" not in str(score):
        scores = [float(value) if isinstance(value, int | float) else None for value in by_row(score, env)]
        numbers = [value for value in scores if value is not None]
        assert fast.best(env) == (scores.index(max(numbers)) if numbers else 0)


@needs_compiler
@pytest.mark.parametrize("name", sorted(OPERATORS.keys() - {"list", "in"}))
def test_each_operator_runs_in_c_with_the_value_of_evaluate(build_dir, name):
    least, most, *_ = OPERATORS[name]
    pairs = list(product(NUMBERS, NUMBERS))
    columns = {"kernel.a": [a for a, _ in pairs], "kernel.b": [b for _, b in pairs]}
    args = [parse(f"kernel.{column} * problem.one") for column in "abbab"]
    for count in range(max(least, 1), min(most, 5) + 1):
        expr = op(name, *args[:count])
        wanted = by_row(expr, {"problem.one": 1}, columns)
        # A row is admitted only where C's result differs from the wanted one.
        differs = op("!=", op("present", expr), parse("present(kernel.wanted)"))
        differs = op("or", differs, op("!=", expr, Ref("kernel.wanted")))
        scorer = Scorer(
            Lit(0), differs, known(columns | {"kernel.wanted": wanted}), len(pairs), build_dir=build_dir
        )
        assert scorer.best({"problem.one": 1}) == -1
        assert all(scorer._programs.values())


@needs_compiler
@pytest.mark.parametrize("same", [True, False, None, 1, 0, -0.0])
def test_a_column_of_one_value_keeps_its_type(build_dir, same):
    columns = {"kernel.same": [same] * 3, "kernel.flag": [True, False, None]}
    own, flag, p = Ref("kernel.same"), Ref("kernel.flag"), Ref("problem.p")
    test = op("<", op("/", 1, p), 1)  # null, false and true for these problems
    chains = [op(name, flag, own, test) for name in ("and", "or")]
    for expr in [*chains, op("==", own, test), op("==", own, p), op("==", op("+", op("if", test, own)), 1)]:
        scorer = Scorer(expr, ALL, known(columns), 3, build_dir=build_dir)
        for env in ({"problem.p": each} for each in (0, 1, 2)):
            np.testing.assert_equal(scorer.scores(env), np.array(by_row(expr, env, columns), dtype=float))
        assert all(scorer._programs.values())


def test_log2_is_exact_on_powers_of_two_and_close_elsewhere():
    exponents = np.arange(-1074, 1024)
    assert np.array_equal(folding.log2(np.ldexp(1.0, exponents)), exponents)
    numbers = np.random.default_rng(0).lognormal(0, 10, 10_000)
    np.testing.assert_allclose(folding.log2(numbers), np.log2(numbers), rtol=0, atol=1e-12)
    assert np.isnan(folding.log2(np.array([0, -1, np.nan]))).all()


@needs_compiler
@settings(deadline=None, derandomize=True)
@given(st.floats(allow_nan=False, allow_infinity=False) | st.floats(0.5, 2))
def test_log2_has_the_same_bits_in_c(build_dir, number):
    scorer = Scorer(parse("log2(problem.x)"), ALL, {}, 1, build_dir=build_dir)
    np.testing.assert_equal(top_score(scorer, {"problem.x": number}), folding.log2(np.array([number]))[0])


@needs_compiler
@pytest.mark.parametrize("compiler", [None, "cc -DWIDEST_VECTOR=32", "cc -DWIDEST_VECTOR=16", "clang"])
def test_every_instruction_set_gives_the_bits_of_numpy(tmp_path, monkeypatch, compiler):
    if compiler and not shutil.which(compiler.split()[0]):
        pytest.skip(f"needs {compiler}")
    if compiler and "WIDEST" in compiler and platform.machine() != "x86_64":
        pytest.skip("only x86 has a choice of instruction sets")
    if compiler:
        monkeypatch.setenv("CC", compiler)
    ranker, columns = random_ranker(), candidates(83)
    # A folder of its own, since a library that is already built is loaded whatever the compiler.
    scorer = Scorer(ranker, parse("kernel.row == problem.row"), columns, 83, build_dir=tmp_path)
    assert scorer._search
    for m in (6, 4097):
        scores = [top_score(scorer, problem(m) | {"problem.row": row}) for row in range(83)]
        assert scores == score_columns(ranker, columns | problem(m), 83).tolist()


@pytest.mark.parametrize("rows", [1, 17, 64, 200])
def test_best_is_the_top_admitted_row_of_score_columns(make, rows):
    ranker, columns = random_ranker(), candidates(rows)
    scorer = make(ranker, parse("kernel.tile <= problem.m"), columns, rows)
    for m in (0, 16, 50, 99, 300, 2**33):
        admitted = np.flatnonzero(columns["kernel.tile"] <= m)
        scores = score_columns(ranker, columns | problem(m), rows)[admitted]
        assert scorer.best(problem(m)) == (admitted[scores.argmax()] if len(admitted) else -1)


def test_chunks_do_not_change_results(make, monkeypatch):
    ranker, columns = random_ranker(), candidates(200)
    whole = score_columns(ranker, columns | problem(77), 200)
    monkeypatch.setattr(bulk, "CHUNK", 23)
    monkeypatch.setattr(bulk, "NETWORK_CHUNK", 11)
    assert np.array_equal(score_columns(ranker, columns | problem(77), 200), whole)
    assert make(ranker, ALL, columns, 200).best(problem(77)) == whole.argmax()


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_scores_equal_scikit_learns(make):
    rng = np.random.default_rng(1)
    tile, m = rng.integers(1, 256, 500), 1000
    raw = np.stack([np.log2(tile), np.ceil(m / tile), np.where(tile > 40, m % tile, np.nan)], axis=1)
    low, high = np.nanpercentile(raw, [5, 95], axis=0).astype(np.float32)
    mean, scale = np.nanmean(raw, axis=0).astype(np.float32), (1 / np.nanstd(raw, axis=0)).astype(np.float32)
    inputs = np.nan_to_num((np.clip(raw, low, high).astype(np.float32) - mean) * scale)
    fits = [
        MLPRegressor(hidden_layer_sizes=(20, 9), max_iter=30, random_state=s).fit(inputs, np.sin(raw[:, 0]))
        for s in (0, 1)
    ]
    features = [
        "log2(kernel.tile)",
        "ceil_div(problem.m, kernel.tile)",
        "problem.m % kernel.tile if kernel.tile > 40 else null",
    ]
    networks = tuple(tuple(zip(fit.coefs_, fit.intercepts_, strict=True)) for fit in fits)
    ranker = Ranker(tuple(map(parse, features)), low, high, mean, scale, networks)

    wanted = np.mean([fit.predict(inputs) for fit in fits], axis=0)
    scores = score_columns(ranker, {"kernel.tile": tile, "problem.m": m}, 500)
    assert scores.dtype == np.float32
    np.testing.assert_allclose(scores, wanted, rtol=0, atol=2e-6)
    assert tile[make(ranker, ALL, {"kernel.tile": tile}, 500).best({"problem.m": m})] == tile[wanted.argmax()]


def test_ties_go_first_and_nulls_last(make):
    columns = {"kernel.score": np.array([np.nan, np.nan, -5, 2, 2]), "kernel.row": np.arange(5)}
    scorer = make(parse("kernel.score * problem.one"), parse("kernel.row < problem.rows"), columns, 5)
    assert [scorer.best({"problem.one": 1, "problem.rows": rows}) for rows in range(6)] == [-1, 0, 0, 2, 3, 3]


def test_infinity_in_a_column_is_null(make):
    columns = {"kernel.size": np.array([np.inf, 2, 4])}
    assert make(parse("log2(max(kernel.size, problem.m))"), ALL, columns, 3).best({"problem.m": 1}) == 2


def test_no_candidates(make):
    assert make(random_ranker(), ALL, candidates(0), 0).best(problem(5)) == -1
    assert score_columns(random_ranker(), candidates(0), 0).shape == (0,)


@pytest.mark.parametrize(
    ("admit", "wanted"),
    [
        ("kernel.tile", -1),
        ("problem.m", -1),
        ("problem.flag == 1", -1),
        ("(problem.m > 0) == 1", -1),
        ("problem.m in [3, 5] and kernel.tile > 16", 1),
        ("x.strides[1] == 1 and not present(x.strides[2]) and kernel.tile == x.strides[0]", 2),
        ("kernel.name == ('small' if problem.m < 8 else 'large')", 1),
        ("problem.big - kernel.tile > 0 and problem.big != 9007199254740992", 0),
        ("1 / kernel.tile / problem.infinite == 0", -1),
    ],
)
def test_admission_rules(make, admit, wanted):
    columns = {"kernel.tile": np.array([1, 32, 64]), "kernel.name": Column.of(["large", "small", "small"])}
    env = {"problem.m": 5, "problem.flag": True, "problem.big": 2**53 + 1, "problem.infinite": math.inf}
    assert make(Lit(0), parse(admit), columns, 3).best(env | {"x.strides": (64, 1)}) == wanted


@needs_compiler
def test_threads_share_a_scorer_whose_memory_is_bounded(build_dir):
    score = parse("-abs(kernel.row - problem.m) * (problem.name != '')")
    scorer = Scorer(score, ALL, {"kernel.row": np.arange(500)}, 500, build_dir=build_dir)
    asked = [m % 500 for m in range(1500)]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda m: scorer.best({"problem.m": m, "problem.name": str(m)}), asked)) == asked
    assert len(scorer._programs) == MAX_PROGRAMS


def test_arrays_that_do_not_fit_are_refused(make):
    ranker = random_ranker()
    first = ranker.networks[0]
    for change in (
        {"low": ranker.low[1:]},
        {"networks": ()},
        {"networks": (first[1:],)},
        {"networks": (first[:-1],)},
    ):
        with pytest.raises(InputError, match="9 features"):
            make(replace(ranker, **change), ALL, candidates(4), 4)
    with pytest.raises(InputError, match="give it 5 rows"):
        make(ranker, ALL, candidates(4), 5)
