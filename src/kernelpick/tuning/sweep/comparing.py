"""`sweep --compare`: guided against random search, on problems that neither saw."""

import random
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from kernelpick.heuristics.fitting.evaluation import MODEL, evaluate_model
from kernelpick.heuristics.search.protocol import Batch
from kernelpick.heuristics.storage import load_model
from kernelpick.tuning.dataset import Dataset
from kernelpick.tuning.install import selector_of
from kernelpick.tuning.sweep.folder import Report
from kernelpick.tuning.sweep.options import SweepOptions
from kernelpick.tuning.sweep.workflow import mean_ratio, open_session, sweep_engine, sweep_table
from kernelpick.variants.engine import EngineSpec
from kernelpick.variants.errors import InputError, NoVariantError
from kernelpick.variants.problem import Problem

HELD_OUT_SHARE, MOST_HELD_OUT = 0.2, 200  # of the problems


def compare_on_gpu(engine: EngineSpec, problems: list[Problem], out: Path, options: SweepOptions) -> Report:
    """Time the picks of the two strategies' models side by side, on problems that neither saw."""
    unseen = [problems[place] for place in _held_out(len(problems), options.seed)]
    offered = [problem for problem in problems if problem not in unseen]
    report = _sweep_twice(partial(sweep_engine, engine, offered), out, options)
    with open_session(engine, options) as session:
        selectors = [selector_of(engine, session.target, [Path(each["model"])]) for each in report.values()]
        picks = {}
        for place, problem in enumerate(unseen):
            with suppress(NoVariantError):
                picks[place] = [selector.pick(problem) for selector in selectors]
        batches = [Batch(place, [each.row for each in dict.fromkeys(pair)]) for place, pair in picks.items()]
        outcomes = session.start(unseen, batches)()
    times = {(each.problem, *each.variant.values()): each.time for each in outcomes}
    pairs = [[times.get((place, *each.row.values())) for each in pair[::-1]] for place, pair in picks.items()]
    speed = mean_ratio(pairs)
    return report | {"held_out_problems": sum(map(all, pairs)), "speed_of_guided_over_random": speed}


def compare_on_table(table: Dataset, budget: str, out: Path, options: SweepOptions) -> Report:
    """Score the two strategies' models on the table's times for problems that neither saw."""
    held_out = np.isin(table.timings.problem, _held_out(len(table.timings.problems), options.seed))
    offered = replace(table, timings=table.timings.take(~held_out))
    report = _sweep_twice(partial(sweep_table, offered, budget), out, options)
    for result in report.values():
        model = load_model(Path(result["model"]))
        scored = evaluate_model(model, table.timings.take(held_out)).pickers[MODEL].summary()
        result["held_out_problems"] = scored.problems
        result |= {name: round(getattr(scored, name), 4) for name in ("geometric_mean", "tenth_percentile")}
    return report


def _sweep_twice(sweep: Callable[[Path, SweepOptions], Report], out: Path, options: SweepOptions) -> Report:
    both = [replace(options, strategy=name, fit=True, install=False) for name in ("guided", "random")]
    return {each.strategy: sweep(out / each.strategy, each) for each in both}


def _held_out(problems: int, seed: int) -> list[int]:
    if problems < 5:
        raise InputError(f"--compare holds out a fifth of the problems, so it needs 5, not {problems}")
    count = min(int(HELD_OUT_SHARE * problems), MOST_HELD_OUT)
    return sorted(random.Random(seed).sample(range(problems), count))
