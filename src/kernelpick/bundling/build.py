"""Finding the binaries that calls need, compiling them, and writing the bundle."""

import re
import tempfile
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from kernelpick import __version__, settings
from kernelpick.cache.bundle import write_bundle
from kernelpick.cache.files import current
from kernelpick.heuristics.scorer import library
from kernelpick.jit.backend import CompileError, MissingBinaryError, Request, compiler_versions
from kernelpick.jit.compiler import Compiler, cache_key, provenance
from kernelpick.runtime import stores
from kernelpick.runtime.models import find_general
from kernelpick.runtime.resolver import Case, Resolver
from kernelpick.runtime.stores import SCORER
from kernelpick.variants.errors import NoVariantError, warn
from kernelpick.variants.target import Target
from kernelpick.variants.template import Variant


class RequiredBinaries:
    """What one engine or kernel needs on one target, found by resolving its calls as a server will."""

    def __init__(
        self, name: str, target: Target, calls: int, cases: Sequence[Case], fixed: Sequence[Request] = ()
    ) -> None:
        """`fixed` are the binaries of launches that involve no choice."""
        self.name, self.target, self.calls = name, target, calls
        self.variants: dict[Variant, None] = {}
        self.requests = dict.fromkeys(fixed)
        self.failed: dict[Request, str] = {}  # `build` fills it
        self.refused: list[str] = []  # the calls that no variant admits
        self._resolvers = list(dict.fromkeys(case.resolver for case in cases))
        self._inner: dict[Resolver, None] = {}
        self._needs = [(case, self._resolve(case)) for case in cases]

    def replace_failed(self) -> None:
        """Add the binaries of the variants that take the place of those which failed."""
        for place, (case, requests) in enumerate(self._needs):
            if not requests.isdisjoint(self.failed):
                self._needs[place] = case, self._resolve(case)

    def require(self, request: Request) -> None:
        """Raises if a server will not be able to load this binary."""
        if request in self.failed:
            raise CompileError(self.failed[request])

    def describe(self, engines: list[dict[str, Any]], contents: dict[str, bytes]) -> None:
        """Add the manifest's entry, which `stores.bundled` reads, and the model and winner files."""
        if self._resolvers:
            self._describe(self._resolvers, engines, contents)

    def describe_inner(self, engines: list[dict[str, Any]], contents: dict[str, bytes]) -> None:
        """The same for the kernels that a function calls, unless they have an entry."""
        for each in self._inner:
            known = ((part["id"], part["code"], part["target"]) for part in engines)
            if (str(each.spec.id), each.code, asdict(self.target)) not in known:
                self._describe([each], engines, contents)

    def _describe(
        self, resolvers: Sequence[Resolver], engines: list[dict[str, Any]], contents: dict[str, bytes]
    ) -> None:
        spec, code = resolvers[0].spec, resolvers[0].code
        home = "/".join(["models", re.sub(r"\W", "-", spec.name), self.target.arch])
        paths = dict.fromkeys(path for each in resolvers for path in each.models)
        models = {f"{home}.{number}": current(path) for number, path in enumerate(paths)}
        tables = dict.fromkeys(table.encode() for each in resolvers for table in each.winners.tables)
        winners = {f"{home}.winners.{number}.json": text.encode() for number, text in enumerate(tables)}
        kinds = sorted({source.kind for each in spec.templates for source in each.sources.values()})
        part: dict[str, Any] = {
            "name": spec.name,
            "id": str(spec.id),
            "code": code,
            "target": asdict(self.target),
            "compilers": {kind: compiler_versions()[kind] for kind in kinds},
            "models": [*models],
            "winners": [*winners],
            "rejected": [dict(row) for row in resolvers[0].rejected_rows],
        }
        files = {f"{name}/{file.name}": file for name, path in models.items() for file in path.iterdir()}
        if (code and "triton" in kinds) or (settings.mode() == "measure" and resolvers[0].counts_leaders):
            part["general"] = name = f"models/general/{self.target.arch}.json"
            files[name] = find_general(self.target.arch)[0]
        engines.append(part)
        contents |= winners | {name: file.read_bytes() for name, file in files.items() if file.is_file()}

    def _resolve(self, case: Case) -> set[Request]:
        """Add and return the binaries that a call needs: its pick's, and those of any leaders to time."""
        resolver, problem, options = case
        usable: set[Request] = set()

        def add(variant: Variant, _: object = None) -> None:
            needed = [step.request for step in resolver.lower(variant, problem).steps]
            self.requests.update(dict.fromkeys(needed))
            if resolver not in self._inner:
                self.variants[variant] = None
            for request in needed:
                self.require(request)
            usable.update(needed)
            for inner in resolver.inner_cases(variant, problem):
                self._inner[inner.resolver] = None
                with suppress(CompileError):  # the failure is stored, and a server gives way
                    usable.update(self._resolve(inner))

        try:
            decision = resolver.resolve(problem, options)
            excused = [CompileError, MissingBinaryError] if resolver.measures_a_miss else [CompileError]
            for variant in decision.to_time() if decision.to_time else decision.timed:
                with suppress(*excused):
                    add(variant)
            resolver.first_that_works(problem, decision, add)
        except NoVariantError as error:
            if not usable:  # imported configs may be timed where none may run untimed
                self.refused.append(str(error))
        return usable


def count(requests: Iterable[Iterable[Request]]) -> int:
    """The number of distinct binaries."""
    return len({cache_key(request) for each in requests for request in each})


def report_refusals(parts: Sequence[RequiredBinaries]) -> None:
    for part in (part for part in parts if part.refused):
        if not part.requests:
            raise NoVariantError(part.refused[0])
        warn(f"leaving out {len(part.refused):,} calls that no variant admits; the first: {part.refused[0]}")


def build(
    parts: Sequence[RequiredBinaries],
    folder: Path,
    jobs: int | None,
    say: Callable[[str], None],
    *,
    force: bool,
) -> int:
    """Returns how many binaries it had to compile. The cache keeps them, so a second run resumes."""
    compiler = Compiler(stores.binary_cache(), settings.compile_timeout())

    def make(job: tuple[RequiredBinaries, Request]) -> bool:
        part, request = job
        try:
            return not compiler.get(request, part.target).cached
        except CompileError as error:
            part.failed[request] = str(error)
            return False

    compiled, tried = 0, dict[tuple[RequiredBinaries, Request], None]()
    with compiler.pool(jobs) as pool:
        while new := [(part, each) for part in parts for each in part.requests if (part, each) not in tried]:
            if tried:
                more = count([(request for _, request in new)])
                say(f"{more:,} more, in place of variants that did not compile or fit")
            compiled += sum(pool.map(make, new))
            tried |= dict.fromkeys(new)
            for reason in {part.failed[request] for part, request in new if compiler.will_retry(request)}:
                warn(f"{reason}; the bundle passes over its variant; build again to give it another try")
            for part in parts:
                part.replace_failed()
    # A failure is stored too, so that a server passes over the same variants without compiling.
    _write(parts, {cache_key(request): compiler.entry(request) for _, request in tried}, folder, force)
    return compiled


def _write(parts: Sequence[RequiredBinaries], entries: dict[str, bytes], folder: Path, force: bool) -> None:
    engines, files = list[Any](), _scorer()
    for part in parts:
        part.describe(engines, files)
    for part in parts:
        part.describe_inner(engines, files)
    kernels = {repr(each): each for part in parts for each in map(provenance, part.requests)}
    about = {"kernelpick": __version__, "engines": engines, "kernels": [*kernels.values()]}
    write_bundle(folder, about, entries, files, force=force)


def _scorer() -> dict[str, bytes]:
    with tempfile.TemporaryDirectory() as scratch:
        for folder in (stores.scorer_dir(), Path(scratch)):  # the first may be read-only
            library.load(folder)
            if file := library.built_in(folder):
                return {f"{SCORER}/{file.name}": file.read_bytes()}
    return {}
