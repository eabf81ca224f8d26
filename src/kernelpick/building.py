"""Compiling and loading programs with the process's compiler, which is imported only when it is needed."""

from __future__ import annotations

from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from kernelpick import settings
from kernelpick.jit.device import Device
from kernelpick.jit.program import Program
from kernelpick.variants.engine import EngineSpec

if TYPE_CHECKING:
    from kernelpick.jit.compiler import Compiled, Compiler
    from kernelpick.jit.plan import Plan


def default_compiler() -> Compiler:
    return _compiler(settings.cache_dir(), settings.compile_timeout())


@cache
def _compiler(folder: Path, timeout: float) -> Compiler:
    from kernelpick.cache import Cache
    from kernelpick.jit.compiler import Compiler

    return Compiler(Cache(folder), timeout)


def compile_program(program: Program) -> list[Compiled]:
    compiler = default_compiler()
    return [compiler.get(step.request, program.target) for step in program.steps]


def load_program(spec: EngineSpec, program: Program, device: Device) -> Plan:
    from kernelpick.jit.plan import Plan

    compiled = [] if device.interpreted else compile_program(program)
    binaries = {step.request: each.binary for step, each in zip(program.steps, compiled, strict=False)}
    return Plan(spec, program, binaries, device)
