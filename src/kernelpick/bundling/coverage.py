"""Whether bundles cover recorded calls: each is resolved as a server that may not compile would."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from kernelpick import settings
from kernelpick.bundling.build import RequiredBinaries
from kernelpick.bundling.gather import recorded_engine
from kernelpick.cache import Bundle
from kernelpick.heuristics.pick.rules import PickOptions
from kernelpick.jit.backend import CompileError, MissingBinaryError, Request
from kernelpick.runtime import registry
from kernelpick.runtime.calls import read_calls, recorded_problem
from kernelpick.runtime.compiling import default_compiler
from kernelpick.runtime.engine import Engine
from kernelpick.runtime.resolver import Case, Resolver
from kernelpick.variants.errors import InputError, warn
from kernelpick.variants.target import Target, find_target, stored_target

Needs = Callable[[Any, Target], tuple[list[Case], list[Request]]]  # of a line: its choices, and the rest


class Coverage(NamedTuple):
    calls: int
    targets: Sequence[Target]
    missing: list[str]  # a message for each call, on each target, that would fail


class _Served(RequiredBinaries):
    def require(self, request: Request) -> None:
        compiler = default_compiler()
        if compiler.bundled(request) is None:  # what this machine has cached does not count
            reason = compiler.why_missing(request).partition("; record this call")[0]
            raise MissingBinaryError(f"no binary of {request.source.entry}: {reason}")
        compiler.get(request, self.target)


def check(
    bundles: Sequence[Bundle], records: Sequence[Path], names: Sequence[str], targets: Sequence[Target]
) -> Coverage:
    """`names` are the engines and kernels that the record cannot find. By default, every bundled target."""
    if not bundles:
        raise InputError("name the bundle that is to cover --calls, or set KERNELPICK_BUNDLE")
    recorded, missing = read_calls(records), list[str]()
    targets = targets or _targets_of(bundles)
    folders = os.pathsep.join(str(each.folder) for each in bundles)
    with settings.replaced(KERNELPICK_BUNDLE=folders, KERNELPICK_NO_COMPILE="1"):
        named = dict(_named(each, recorded) for each in names)
        for name, lines in recorded.items():
            if "kernel" not in lines[0]:
                needs = _engine_needs(named.get(name) or recorded_engine(lines, "with --engine"))
                missing += _missing(name, lines, targets, needs)
                continue
            try:
                missing += _missing(name, lines, targets, _kernel_needs(named.get(name), lines))
            except InputError as error:  # as `bundle` leaves it out
                missing.append(f"{name} cannot be checked: {error}")
    return Coverage(sum(map(len, recorded.values())), targets, missing)


def _missing(name: str, lines: Sequence[Any], targets: Sequence[Target], needs: Needs) -> Iterator[str]:
    for target in targets:
        for line in lines:
            cases, fixed = needs(line, target)
            try:
                part = _Served(name, target, 1, cases)
                for request in fixed:
                    part.require(request)
            except (MissingBinaryError, CompileError) as error:
                problem = "".join(f" {case.problem}" for case in cases)
                yield f"{line['place']}: {name}{problem} on {target}: {error}"
                continue
            for reason in part.refused:
                warn(f"{line['place']}: no variant admits this call, so no bundle can serve it: {reason}")


def _targets_of(bundles: Sequence[Bundle]) -> list[Target]:
    """A plain kernel has no choice to make, so only its arch is stored."""
    targets = {stored_target(part["target"]): None for each in bundles for part in each.about["engines"]}
    archs = {kernel["arch"] for each in bundles for kernel in each.about["kernels"]}
    return [*targets, *map(find_target, sorted(archs - {each.arch for each in targets}))]


def _named(name: str, recorded: Mapping[str, Sequence[Any]]) -> tuple[str, Any]:
    if not registry.names_a_kernel(name):
        engine = registry.engine(name)
        return engine.name, engine
    from kernelpick.decorated.lookup import find_kernel

    found = find_kernel(name, recorded)
    return found.own_lines(recorded)[0]["engine"], found.autotuner


def _engine_needs(engine: Engine) -> Needs:
    resolver = cache(partial(Resolver, engine._spec, for_bundle=True))

    def needs(line: Any, target: Target) -> tuple[list[Case], list[Request]]:
        problem, options = recorded_problem(line, engine._spec.signature)
        return [Case(resolver(target), problem, options.over(engine._defaults))], []

    return needs


def _kernel_needs(kernel: Any, lines: Sequence[Any]) -> Needs:
    from kernelpick.decorated import lookup  # it imports torch and Triton

    kernel = kernel or lookup.recorded_kernel(lines)
    found = cache(lambda: lookup.FoundKernel(lookup.autotuner_in(kernel), for_bundle=True))

    def needs(line: Any, target: Target) -> tuple[list[Case], list[Request]]:
        if "launched" in line:  # a server knows the bundle's winners, and not the recorder's
            return [found().replayed_case(line, target, PickOptions())], []
        return [], lookup.launched_requests(kernel, [line], target)

    return needs
