"""Choosing the variants to export, and compiling them."""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from kernelpick.building import compile_program, default_compiler
from kernelpick.exchange.conditions import conditions_of
from kernelpick.exchange.formulas import Formulas
from kernelpick.exchange.launches import dispatch_of
from kernelpick.exchange.parameters import NotExportableError
from kernelpick.heuristics.wishes import Wishes
from kernelpick.jit.backend import Binary, CompileError
from kernelpick.jit.program import lower
from kernelpick.models import load_models
from kernelpick.runtime import Engine
from kernelpick.variants.dispatch import ExprDispatch
from kernelpick.variants.engine import EngineSpec
from kernelpick.variants.errors import InputError
from kernelpick.variants.expr import Expr
from kernelpick.variants.problem import Problem
from kernelpick.variants.target import Target
from kernelpick.variants.template import Variant

_LAUNCH = r"[a-z][a-z0-9_]*"


class Kernel(NamedTuple):
    """A variant, compiled for one kind of problem."""

    variant: Variant
    problem: Problem
    pack: str
    binaries: Mapping[str, Binary]  # by launch, in order
    conditions: Mapping[str, Expr]
    dispatch: Mapping[str, Any]


class Choice(NamedTuple):
    wishes: Wishes
    top: int | None = None  # for each problem
    shortlist: bool = False


def native_symbol(engine: EngineSpec, role: str) -> str:
    return f"{engine.name.replace(':', '.')}.{role}"


def build_kernels(
    engine: Engine,
    target: Target,
    problems: Sequence[Problem],
    choice: Choice,
    on_progress: Callable[[int, int], None],
) -> tuple[list[Kernel], dict[Variant, str]]:
    """The distinct kernels, in the problems' order, and why each of the other chosen variants is left out."""
    if target.vendor != "amd":
        raise InputError(f"hipDNN takes only gfx code objects; for {target.arch}, use `kernelpick compile`")
    queues = [list(each) for each in _candidates(engine, target, problems, choice)]
    wanted = [min(len(queue), choice.top or len(queue)) for queue in queues]
    kernels: dict[object, Kernel] = {}
    failures: dict[Variant, str] = {}
    done, pool = 0, ThreadPoolExecutor(len(os.sched_getaffinity(0)))
    try:
        # As at a launch, the next variant takes the place of one that fails.
        while jobs := [(i, queue.pop(0)) for i, queue in enumerate(queues) for _ in queue[: wanted[i]]]:
            results = pool.map(lambda job: _build(engine._spec, job[1], problems[job[0]], target), jobs)
            total = done + len(jobs)
            for (index, variant), result in zip(jobs, results, strict=True):
                if isinstance(result, str):
                    failures.setdefault(variant, f"for {problems[index]}, {result}")
                else:
                    wanted[index] -= 1
                    kernels.setdefault((variant, *result.conditions.values()), result)
                on_progress(done := done + 1, total)
    except BaseException:
        pool.shutdown(wait=False, cancel_futures=True)
        default_compiler().interrupt()
        raise
    pool.shutdown()
    return sorted(kernels.values(), key=lambda each: problems.index(each.problem)), failures


def _candidates(
    engine: Engine, target: Target, problems: Sequence[Problem], choice: Choice
) -> Iterator[Iterator[Variant]]:
    """For each problem, the variants that a pick would try, best first."""
    listed = None
    if choice.shortlist:
        listed = {variant for model in load_models(engine._spec, target) for variant in model.variants}
        if not listed:
            raise InputError(f"{engine.name} has no model for {target.arch}; sweep it, or use --top")
    for problem in problems:
        ranked = engine._selector(target).candidates(problem, choice.wishes)
        yield (variant for variant in ranked if listed is None or variant in listed)


def _build(engine: EngineSpec, variant: Variant, problem: Problem, target: Target) -> Kernel | str:
    pack = next(pack for pack in engine.packs if variant.template in pack.templates)
    program = lower(engine, variant, problem, target)
    if not program.steps:
        raise InputError(f"the problem {problem} is empty, so there is nothing to compile; give another")
    assert isinstance(pack.dispatch, ExprDispatch)  # no other kind can be lowered
    formulas = Formulas(program, pack.dispatch)
    try:
        if len(program.steps) > 1 and not all(re.fullmatch(_LAUNCH, step.name) for step in program.steps):
            raise NotExportableError("hipDNN needs each launch's name to start with a letter, in lower case")
        conditions = conditions_of(program, pack, pack.dispatch, formulas)
        binaries = [each.binary for each in compile_program(program)]
        dispatch = dispatch_of(program, binaries, pack.dispatch, formulas, native_symbol(engine, "dispatch"))
    except (CompileError, NotExportableError) as error:
        return str(error)
    by_launch = {step.name: binary for step, binary in zip(program.steps, binaries, strict=True)}
    return Kernel(variant, problem, pack.name, by_launch, conditions, dispatch)
