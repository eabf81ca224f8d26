"""Deriving a ranker's features, as expressions, from a table's values and an engine's launches."""

from collections.abc import Callable, Iterable, Iterator
from functools import reduce
from itertools import chain, permutations
from operator import add, mul

import numpy as np
from threadpoolctl import threadpool_limits

from kernelpick.heuristics.fitting.discovery import discover
from kernelpick.heuristics.fitting.timings import Timings
from kernelpick.variants.dispatch import Work, Workload
from kernelpick.variants.expr import Column, Expr, Lit, Op, Ref, as_numbers, evaluate_columns, op
from kernelpick.variants.problem import POINTER_ALIGNMENT, is_layout_symbol
from kernelpick.variants.target import Target

MAX_FEATURES = 56
MAX_ENGINE_FEATURES = 72  # with launches to derive them from
FIRST_LEVELS = 6  # of a text column, that get a flag each; the others do if there is room
MAX_STEPS = 8  # values of a variant's column, up to which each gets a step
SAMPLE_ROWS = 6000
SAMPLE_PROBLEMS = 600
CU_COUNT = Ref("device.cu_count")


def derive_features(timings: Timings, target: Target, *, seed: int = 0) -> tuple[Expr, ...]:
    """Features for this table, the most basic first. None is constant on it, or a copy of another."""
    timings = timings.merged()
    rng = np.random.default_rng(seed)
    problems, variants, facts = map(timings.measured, ("problem", "kernel", "compiled"))
    layouts = {name: problems.pop(name) for name in list(problems) if is_layout_symbol(name)}
    # The fastest variants first, so that their values get the flags.
    merit = timings.merit()
    variants = {name: column.take(np.argsort(-merit, kind="stable")) for name, column in variants.items()}
    sizes, knobs = _sizes(problems), list(_counts(variants))

    # On a busy machine BLAS's threads wait for each other, which makes small products ten times slower.
    with threadpool_limits(1):
        grids, loops = discover(sizes, knobs, _sample(timings, rng), target)
    if timings.workload:
        main = _main_launch(timings.workload)
        grids, loops = [main.programs, *grids[:1]], [main.steps, *loops]

    candidates = chain(
        _plain(variants),
        _plain(problems),
        _layouts(layouts),
        _waves(grids[0]) if grids else (),
        _tiles([*grids[:1], *loops]),
        (op("divisible", size, 16) for size in sizes),  # compilers specialise on this, and vectorise loads
        _plain(facts),
        _launches(timings.workload),
        _footprints(grids),
        *map(_waves, grids[1:]),
        _alignments(sizes) if timings.workload else (op("divisible", size, 64) for size in sizes),
        (op("==", knob, 1) for knob in knobs),
        *(_flags(name, column) for name, column in (variants | problems).items()),
        *(_steps(name, column) for name, column in variants.items()),
    )
    with threadpool_limits(1):
        return _distinct(candidates, timings, target, rng)


def _sample(timings: Timings, rng: np.random.Generator) -> Timings:
    """Rows of a few hundred problems, weighted towards each one's fastest variants."""
    timings = timings.take(
        np.isin(timings.problem, rng.permutation(np.unique(timings.problem))[:SAMPLE_PROBLEMS])
    )
    weight = timings.efficiency / np.bincount(timings.problem, timings.efficiency)[timings.problem]
    count = min(SAMPLE_ROWS, len(weight))
    return timings.take(np.sort(rng.choice(len(weight), count, replace=False, p=weight / weight.sum())))


def _counts(columns: dict[str, Column]) -> dict[Expr, Column]:
    """The columns of whole numbers. Zero and null, which usually mean "off", count as 1."""
    counts: dict[Expr, Column] = {}
    for name, column in columns.items():
        if column.kind == "number":
            known = column.data[~np.isnan(column.data)]
            if known.size and known.min() >= 0 and known.max() > 1 and not (known % 1).any():
                plain = bool((column.data >= 1).all())
                counts[Ref(name) if plain else op("max", op("value_or_default", Ref(name), 1), 1)] = column
    return counts


def _sizes(problems: dict[str, Column]) -> list[Expr]:
    """The problem's sizes, and the quotient of two where one always divides the other, as groups do heads."""
    counts = _counts(problems)
    varying = [size for size, column in counts.items() if isinstance(size, Ref) and np.ptp(column.data)]
    quotients = [
        op("ceil_div", a, b)
        for a, b in permutations(varying, 2)
        if not (counts[a].data % counts[b].data).any() and 1 < (counts[a].data / counts[b].data).max() <= 128
    ]
    return [*counts, *quotients[:2]]


def _plain(columns: dict[str, Column]) -> Iterator[Expr]:
    """Each column by itself: numbers on a logarithmic scale, and anything else as flags."""
    for name, column in columns.items():
        ref, values = Ref(name), column.tolist()
        if column.kind == "coded":
            yield from _flags(name, column)[:FIRST_LEVELS]
        elif column.kind == "bool" or (column.data < 0).any():
            yield ref
        else:
            yield _log(ref + 1 if (column.data == 0).any() else ref)
        if None in values:
            yield op("present", ref)


def _layouts(columns: dict[str, Column]) -> Iterator[Expr]:
    """A flag for each order of a tensor's axes, and its rows' alignment where its sizes do not imply that."""
    for name, column in columns.items():
        if column.kind == "coded":
            yield from (op("value_or_default", flag, False) for flag in _flags(name, column)[:FIRST_LEVELS])
        else:
            yield _log(op("value_or_default", Ref(name), POINTER_ALIGNMENT))


def _flags(name: str, column: Column) -> list[Expr]:
    levels = dict.fromkeys(column.tolist()) if column.kind == "coded" else {}
    return [op("==", Ref(name), level) for level in levels if level is not None][:MAX_FEATURES]


def _steps(name: str, column: Column) -> list[Expr]:
    """A step after each value. Each compiles to other code, so times jump, and a logarithm blurs that."""
    levels = column.tolist() if column.kind == "number" else []
    values = sorted({level for level in levels if isinstance(level, int | float)})
    return [op("<=", Ref(name), value) for value in values[:-1]] if len(values) <= MAX_STEPS else []


def _waves(programs: Expr) -> Iterator[Expr]:
    yield _log(programs)
    yield _log(op("ceil_div", programs, CU_COUNT))
    yield _fill(programs, CU_COUNT)
    yield _fill(programs, CU_COUNT * 2)  # a compute unit often holds two programs


def _tiles(counts: Iterable[Expr]) -> Iterator[Expr]:
    for division in chain.from_iterable(map(_divisions, counts)):
        yield _log(division)
        yield _fill(*division.args)


def _alignments(sizes: list[Expr]) -> Iterator[Expr]:
    """A dispatch may specialise on less than 16, and sizes that miss that too run very differently."""
    yield from (op("divisible", size, 8) for size in sizes)
    yield from (op("+", *(op("divisible", size, step) for step in (2, 4, 32, 64, 128))) for size in sizes)


def _footprints(grids: list[Expr]) -> Iterator[Expr]:
    """A tile's area and its edge, which govern registers and traffic."""
    edges = dict.fromkeys(division.args[1] for grid in grids[:1] for division in _divisions(grid))
    if len(edges) > 1:
        yield _log(reduce(mul, edges))
        yield _log(reduce(add, edges))


def _launches(workload: Workload) -> Iterator[Expr]:
    if not workload:
        return
    main = _main_launch(workload)

    def total(amount: Callable[[Work], Expr]) -> Expr:
        return reduce(add, (op("if", work.when, amount(work), 0) for work in workload))

    threads = main.warps * Ref("device.warp_size")
    # A missing compile fact sets no limit.
    shared, registers = (
        op("value_or_default", Ref(f"compiled.{name}"), 0) for name in ("shared_bytes", "registers")
    )
    limits = (
        op("//", Ref("device.warps_per_cu"), main.warps),
        op("//", Ref("device.lds_per_cu"), op("max", shared, 1)),
        op("//", Ref("device.registers_per_cu"), op("max", registers * threads, 1)),
    )
    resident = op("max", op("min", *limits), 1)
    yield _log(resident)
    yield _log(op("ceil_div", main.programs, CU_COUNT * resident))
    yield _fill(main.programs, CU_COUNT * resident)
    yield _log(main.steps)
    yield _log(total(lambda work: work.programs) - main.programs + 1)
    yield _log(total(lambda work: work.programs * (work.steps * work.load_bytes + work.store_bytes)))
    yield _log(main.accumulators / threads)
    yield _log(main.load_bytes * main.stages)
    yield _log(total(lambda work: work.unique_bytes))


def _main_launch(workload: Workload) -> Work:
    """Each variant's first launch that multiplies, or else its first. The others mostly copy or add up."""
    workload = tuple(sorted(workload, key=lambda work: work.flops == Lit(0)))

    def first(name: str) -> Expr:
        result: Expr = getattr(workload[-1], name)
        for work in reversed(workload[:-1]):
            own = getattr(work, name)
            result = own if work.when == Lit(True) or own == result else op("if", work.when, own, result)
        return result

    names = ("programs", "warps", "stages", "steps", "load_bytes", "accumulators")
    return Work(**{name: first(name) for name in names})


def _divisions(expr: Expr) -> Iterator[Op]:
    """The rounded-up divisions in an expression that depend on the variant, outermost first."""
    if isinstance(expr, Op):
        if expr.name == "ceil_div" and any(name.startswith("kernel.") for name in expr.refs):
            yield expr
        for arg in expr.args:
            yield from _divisions(arg)


def _log(amount: Expr) -> Expr:
    return op("log2", amount)


def _fill(amount: Expr, unit: Expr) -> Expr:
    """The share of the rounded-up amount that is real."""
    return amount / (op("ceil_div", amount, unit) * unit)


def _distinct(
    candidates: Iterable[Expr], timings: Timings, target: Target, rng: np.random.Generator
) -> tuple[Expr, ...]:
    # Every problem and variant takes part, so that a rare value does not pass for a constant.
    firsts = [np.unique(rows, return_index=True)[1] for rows in (timings.problem, timings.variant)]
    rows = np.concatenate([*firsts, rng.integers(len(timings.time), size=SAMPLE_ROWS)])
    exprs = list(dict.fromkeys(candidates))
    results = evaluate_columns(exprs, timings.env(target, timings.problem[rows], timings.variant[rows]))
    kept: dict[Expr, np.ndarray] = {}
    for expr, result in zip(exprs, results, strict=True):
        values = as_numbers(result, len(rows))
        known = values[~np.isnan(values)]
        if known.size and np.ptp(known) > 1e-6:
            centred = np.nan_to_num(values - known.mean())
            unit = centred / np.linalg.norm(centred)
            if all(abs(unit @ other) < 1 - 1e-6 for other in kept.values()):
                kept[expr] = unit
    extra = sum(all(map(is_layout_symbol, expr.refs)) for expr in kept)
    return tuple(kept)[: extra + (MAX_ENGINE_FEATURES if timings.workload else MAX_FEATURES)]
