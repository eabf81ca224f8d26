"""Choosing the variants to export, and compiling them."""

import itertools
import os
import re
import sys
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
    spec, queues = engine._spec, list(_candidates(engine, target, problems, choice))
    wanted = [choice.top or sys.maxsize] * len(queues)
    found: list[list[Kernel]] = [[] for _ in queues]
    failures: dict[Variant, str] = {}
    done, pool = 0, ThreadPoolExecutor(len(os.sched_getaffinity(0)))
    try:
        # As at a launch, the next variant takes the place of one that fails.
        while jobs := [
            (place, variant, pool.submit(_builder(spec, variant, problems[place], target)))
            for place, queue in enumerate(queues)
            for variant in itertools.islice(queue, wanted[place] - len(found[place]))
        ]:
            total = done + len(jobs)
            for place, variant, job in jobs:
                on_progress(done, total)
                try:
                    found[place].append(job.result())
                except (CompileError, NotExportableError) as error:
                    failures.setdefault(variant, f"for {problems[place]}, {error}")
                done += 1
    except BaseException:
        pool.shutdown(wait=False, cancel_futures=True)
        default_compiler().interrupt()
        raise
    pool.shutdown()
    kernels: dict[object, Kernel] = {}
    for kernel in itertools.chain(*found):
        kernels.setdefault((kernel.variant, *kernel.conditions.values()), kernel)
    return list(kernels.values()), failures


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


def _builder(engine: EngineSpec, variant: Variant, problem: Problem, target: Target) -> Callable[[], Kernel]:
    """The kernel's source is imported here, and not by the threads that then compile it."""
    pack = next(pack for pack in engine.packs if variant.template in pack.templates)
    program, dispatch = lower(engine, variant, problem, target), pack.dispatch
    if not program.steps:
        raise InputError(f"the problem {problem} is empty, so there is nothing to compile; give another")
    assert isinstance(dispatch, ExprDispatch)  # no other kind can be lowered

    def build() -> Kernel:
        names, formulas = [step.name for step in program.steps], Formulas(program, dispatch)
        if len(names) > 1 and not all(re.fullmatch(_LAUNCH, name) for name in names):
            raise NotExportableError("hipDNN needs each launch's name to start with a letter, in lower case")
        conditions = conditions_of(program, pack, dispatch, formulas)
        binaries = [each.binary for each in compile_program(program)]
        launches = dispatch_of(program, binaries, dispatch, formulas, native_symbol(engine, "dispatch"))
        return Kernel(
            variant, problem, pack.name, dict(zip(names, binaries, strict=True)), conditions, launches
        )

    return build
