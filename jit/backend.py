"""What a back end does, and the requests, programs and binaries that pass through it."""

import importlib
import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple, Protocol, cast

from kernelpick.variants.dispatch import Argument, Launch
from kernelpick.variants.engine import EngineSpec
from kernelpick.variants.errors import InputError, KernelpickError
from kernelpick.variants.expr import Env
from kernelpick.variants.problem import Problem
from kernelpick.variants.target import Target
from kernelpick.variants.template import Source, Variant
from kernelpick.variants.tracing import fixed

_MODULES = {"triton": "kernelpick.jit.triton_backend.entry", "flydsl": "kernelpick.jit.flydsl_backend"}
OLDEST_TRITON, NEWEST_TRITON = (3, 6), (3, 9)  # a newer one is untested, but allowed
FLYDSL = (0, 5)  # the private names that its back end uses change with every release
INTERPRETER = "interpreter"  # its name as a device


class CompileError(KernelpickError):
    """A variant did not compile, or its binary does not fit the target."""


class MissingBinaryError(KernelpickError):
    """Compiling is forbidden and no binary is stored. Unlike a CompileError, it lets no other variant run."""


class Request(NamedTuple):
    """Identifies the binary that a launch needs. Launches that can share a binary make equal requests."""

    source: Source
    arch: str
    warp_size: int
    code: str  # a digest of the source, its helpers and their globals
    spec: str  # the back end's JSON: types, compile-time values, specialisation, options

    def check_code(self, found: str) -> None:
        """A worker reads the source anew, and must not store other code's binary under this request."""
        if found != self.code:
            raise InputError(f"{self.source.path} or one of its helpers changed after it was loaded; restart")


@dataclass(frozen=True)
class Binary:
    """A compiled kernel, as the cache stores it."""

    name: str  # of the kernel in the code object
    suffix: str  # of its file: hsaco or cubin
    code: bytes
    shared_bytes: int
    registers: int
    spills: int  # 32-bit words a thread
    threads: int
    loader: str  # whatever else its back end needs in order to launch it

    @property
    def facts(self) -> dict[str, int]:
        return {"shared_bytes": self.shared_bytes, "registers": self.registers, "spills": self.spills}


class Kernel(Protocol):
    """A binary on a device."""

    def bind(self, grid: tuple[int, int, int]) -> tuple[Callable[..., object], list[Any], int]:
        """A function that launches, the arguments that go before the kernel's own, and the stream's place."""


class Backend(Protocol):
    """The functions of a back end."""

    def build(self) -> str:
        """Identifies the compiler and the settings that change its output."""

    def specialise(self, launch: Launch, target: Target) -> tuple[Request, Sequence[Argument]]:
        """The binary that a launch needs, and the launch's arguments in the kernel's order."""

    def compile(self, request: Request) -> Binary:
        """Compile in this process, which is a worker. It may raise anything, hang or abort."""

    def load(self, binary: Binary) -> Kernel:
        """Put a binary on the current device."""

    def interpret(self, request: Request) -> Kernel:
        """A stand-in that runs on CPU tensors."""


def spec_text(params: Sequence[Any], options: Mapping[str, Any]) -> str:
    """A request's `spec`. A size that is in it is compiled in, so a trace holds for that size alone."""
    spec = {"params": params, "options": options}
    return json.dumps(spec, sort_keys=True, separators=(",", ":"), default=_traced_number)


def _traced_number(value: Any) -> Any:
    if not isinstance(value, int | float):
        raise TypeError(f"a {type(value).__name__} cannot be compiled into a kernel")
    return fixed(value)


def as_tuples(value: Any) -> Any:
    """A constant as it was before a request's JSON turned its tuples into lists."""
    return tuple(map(as_tuples, value)) if isinstance(value, list) else value


@cache
def backend(kind: str) -> Backend:
    if kind not in _MODULES:
        raise InputError(f"there is no back end for {kind!r} kernels; there is one for {', '.join(_MODULES)}")
    if compiler_versions()[kind] is None:
        raise KernelpickError(f"{kind} is not installed; `kernelpick doctor` says which build to install")
    return cast(Backend, importlib.import_module(_MODULES[kind]))


@cache
def compiler_versions() -> Mapping[str, str | None]:
    """Read without importing the compilers, which picking must not wait for."""
    versions: dict[str, str | None] = {}
    for kind in _MODULES:
        spec = find_spec(kind)
        text = Path(spec.origin).read_text(encoding="utf-8") if spec and spec.origin else ""
        found = re.search(r"""^__version__ *= *["']([^"']+)""", text, re.MULTILINE)
        versions[kind] = found[1] if found else "0" if text else None
    return versions


def numbers_of(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:3]))


def is_supported(kind: str, version: str) -> bool:
    release = numbers_of(version)[:2]
    return release == FLYDSL if kind == "flydsl" else release >= OLDEST_TRITON


def check_supported(kind: str) -> None:
    """A back end calls this before it imports names that another release of its compiler lacks."""
    if (version := compiler_versions()[kind]) and not is_supported(kind, version):
        needed = "{}.{}".format(*FLYDSL) if kind == "flydsl" else "{}.{} or later".format(*OLDEST_TRITON)
        raise KernelpickError(
            f"kernelpick needs {kind} {needed}, and this is {version}; `kernelpick doctor` says what to do"
        )


@cache
def context_of(target: Target) -> Env:
    """The facts of the machine that expressions may read. A compiler's version is a list of numbers.

    An unsupported FlyDSL counts as none, which sets its variants aside.
    """
    versions = {f"compiler.{kind}": numbers_of(v) if v else None for kind, v in compiler_versions().items()}
    if not is_supported("flydsl", compiler_versions()["flydsl"] or ""):
        versions["compiler.flydsl"] = None
    return {**target.env, **versions}


def interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


class Step(NamedTuple):
    """One launch of a program."""

    name: str
    request: Request
    grid: tuple[int, int, int]
    args: Sequence[Argument]  # in the kernel's order


class Program(NamedTuple):
    """The launches of one variant for one problem."""

    variant: Variant
    problem: Problem
    target: Target
    steps: tuple[Step, ...]
    workspace_bytes: int


def lower(engine: EngineSpec, variant: Variant, problem: Problem, target: Target) -> Program:
    """Work out the launches. This imports the kernels' source, and compiles nothing."""
    schedule = engine.schedule(variant, problem, context_of(target))
    steps = []
    for launch in schedule.launches:
        request, args = backend(launch.source.kind).specialise(launch, target)
        steps.append(Step(launch.name, request, launch.grid, args))
    return Program(variant, problem, target, tuple(steps), schedule.workspace_bytes)
