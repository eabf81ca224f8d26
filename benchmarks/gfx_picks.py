"""Whether the first picks for real model shapes make sound AMD code objects. No GPU is needed.

    python benchmarks/gfx_picks.py [--count 80] [--engine gemm] [--arch gfx942]

A pick passes a check when all of its launches do; one launch with a matrix instruction is enough. The engine
is given no second choice. Each engine's shapes are in `data/<engine>*_unseen.csv`. FlyDSL's picks are those
of `--backend flydsl`, for the shapes that its packs admit.
"""

import argparse
import io
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from elftools.elf.elffile import ELFFile

from kernelpick.cli.common import print_table
from kernelpick.heuristics.pick.rules import backends_of, workload_of
from kernelpick.heuristics.pick.selector import PickOptions
from kernelpick.jit.backend import CompileError, compiler_versions, lower
from kernelpick.runtime import registry
from kernelpick.runtime.compiling import default_compiler
from kernelpick.tables.problems import read_problems
from kernelpick.variants.errors import NoVariantError
from kernelpick.variants.expr import Lit
from kernelpick.variants.problem import Problem
from kernelpick.variants.target import find_target
from kernelpick.variants.template import Variant

DATA = Path(__file__).parent / "data"
ARCHS = ("gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201")
CHECKS = ("compiles", "fits the LDS", "no spills", "MFMA or WMMA")

# The upper half of an instruction's first word: the VOP3P prefix, then a 7-bit opcode. On CDNA, 0x58 and 0x59
# only move accumulators, and gfx950 adds two FP8 and two 16-bit forms below 0x40.
MFMA = [0xD380 | opcode for opcode in {0x2D, 0x2E, 0x35, 0x37, *range(0x40, 0x80)} - {0x58, 0x59}]
WMMA = [0xCC00 | opcode for opcode in range(0x40, 0x50)]


class Outcome(NamedTuple):
    problem: Problem
    variant: Variant
    faults: dict[str, str]  # by the check that failed


def matrix_instructions(code: bytes, arch: str) -> int:
    """Counted by encoding: Triton has no AMD disassembler, and a system's is often too old for the arch."""
    words = np.frombuffer(ELFFile(io.BytesIO(code)).get_section_by_name(".text").data(), "<u4")
    return int(np.isin(words >> 16, MFMA if arch.startswith("gfx9") else WMMA).sum())


def claims() -> Iterator[tuple[str, str, str]]:
    """Each shipped engine, with each back end and arch that one of its packs runs on."""
    for name in registry.shipped():
        packs = registry.engine(name)._spec.packs
        for backend, arch in itertools.product(("triton", "flydsl"), ARCHS):
            own = [template for pack in packs if backend in backends_of(pack) for template in pack.templates]
            if any(template.runs_on(arch) for template in own) and registry.engine(name).variants(arch):
                yield name, backend, arch


def multiplies(name: str) -> bool:
    return any(work.flops != Lit(0) for work in workload_of(registry.engine(name)._spec.packs))


def check(name: str, backend: str, arch: str, problem: Problem) -> Outcome | None:
    """None for a problem that FlyDSL's packs leave to Triton's, or whose FP8 the arch lacks."""
    engine, target = registry.engine(name), find_target(arch)
    in_fp8 = "fp8e4nv" in problem.values.values()
    if in_fp8 and arch in ("gfx90a", "gfx1100"):
        return None
    if in_fp8 and arch == "gfx942":  # it has the other form of e4m3
        values = {key: "fp8e4b8" if each == "fp8e4nv" else each for key, each in problem.values.items()}
        problem = problem.signature.problem(values)
    knobs = None if backend == "triton" else {"backend": backend}
    try:
        variant = engine._resolver(target).selector().pick(problem, PickOptions(knobs=knobs))
    except NoVariantError:
        if backend == "triton":
            raise
        return None
    steps = lower(engine._spec, variant, problem, target).steps
    # The compiler withholds a binary that does not fit, and here that is to be told from not compiling.
    roomy = replace(target, lds_size=2**30)
    try:
        binaries = [default_compiler().get(step.request, roomy).binary for step in steps]
    except CompileError as error:
        return Outcome(problem, variant, dict.fromkeys(CHECKS, "no binary") | {"compiles": str(error)})
    faults = {}
    if (lds := max(binary.shared_bytes for binary in binaries)) > target.lds_size:
        faults["fits the LDS"] = f"needs {lds:,} bytes of {target.lds_size:,}"
    if spills := max(binary.spills for binary in binaries):
        faults["no spills"] = f"spills {spills} words a thread"
    if multiplies(name) and not any(matrix_instructions(binary.code, arch) for binary in binaries):
        faults["MFMA or WMMA"] = "has no matrix instruction"
    return Outcome(problem, variant, faults)


def survey(name: str, backend: str, arch: str, count: int) -> list[Outcome]:
    """The first `count` admitted problems of each of the engine's lists."""
    outcomes: list[Outcome] = []
    longer = tuple(each for each in registry.shipped() if each.startswith(f"{name}_"))
    for file in sorted(each for each in DATA.glob(f"{name}*_unseen.csv") if not each.name.startswith(longer)):
        problems = read_problems(file, registry.engine(name)._spec.signature)
        checked = (check(name, backend, arch, problem) for problem in problems)
        outcomes += itertools.islice(filter(None, checked), count)
    return outcomes


def tally(name: str, outcomes: Sequence[Outcome]) -> list[object]:
    """Picks, distinct variants, and the picks that pass each check."""
    *sound, matrix = (sum(label not in each.faults for each in outcomes) for label in CHECKS)
    variants = {each.variant.id for each in outcomes}
    return [len(outcomes), len(variants), *sound, matrix if multiplies(name) else "-"]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--count", type=int, default=80, help="how many shapes to take from each list")
    parser.add_argument("--engine", action="append", choices=registry.shipped(), help="default: all")
    parser.add_argument("--arch", action="append", choices=ARCHS, help="default: all five")
    args = parser.parse_args()
    rows, sound = [], True
    for name, backend, arch in claims():
        if name in (args.engine or [name]) and arch in (args.arch or ARCHS):
            outcomes = survey(name, backend, arch, args.count)
            rows.append([name, backend, arch, *tally(name, outcomes)])
            for problem, variant, faults in (each for each in outcomes if each.faults):
                print(f"{name} on {arch}, {problem}: {variant} {'; '.join(faults.values())}", flush=True)
                sound = False
    print("\n" + ", ".join(f"{kind} {version}" for kind, version in compiler_versions().items()))
    print_table(["engine", "back end", "arch", "picks", "variants", *CHECKS], rows)
    raise SystemExit(not sound)


if __name__ == "__main__":
    main()
