"""Choosing and compiling the kernels to export, and writing them as hipDNN's packager reads them."""

import hashlib
import itertools
import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple
from uuid import UUID, uuid5

from kernelpick import __version__
from kernelpick.exchange.folders import write_json
from kernelpick.exchange.hipdnn import tree_data
from kernelpick.exchange.hipdnn.heuristic import Heuristic
from kernelpick.exchange.hipdnn.launches import Formulas, NotExportableError, conditions_of, dispatch_of
from kernelpick.heuristics.pick.rules import PickOptions
from kernelpick.heuristics.storage import features_hash
from kernelpick.jit.backend import Binary, CompileError, compiler_versions, lower
from kernelpick.runtime.compiling import compile_program, default_compiler
from kernelpick.runtime.engine import Engine
from kernelpick.variants.dispatch import ExprDispatch
from kernelpick.variants.engine import EngineSpec
from kernelpick.variants.errors import InputError, NoVariantError
from kernelpick.variants.expr import Expr, Ref, Value, evaluate, op
from kernelpick.variants.problem import Problem, Signature
from kernelpick.variants.target import Target
from kernelpick.variants.template import TEMPLATE, Variant

MOST_KERNELS = 20_000
_LAUNCH = r"[a-z][a-z0-9_]*"
SAMPLES = 64
TREES = "heuristic.bin"
_SIZES = (1024, 4096, 256, 64, 16)
_PLAIN: dict[str, Value] = {"bool": False, "float": 1.0, "dtype": "fp16"}


class Kernel(NamedTuple):
    """A variant, compiled for one kind of problem."""

    variant: Variant
    problem: Problem
    pack: str
    binaries: Mapping[str, Binary]  # by launch, in order
    conditions: Mapping[str, Expr]
    dispatch: Mapping[str, Any]


class Choice(NamedTuple):
    """Which variants to export."""

    options: PickOptions
    top: int | None = None  # for each problem
    shortlist: bool = False
    sampled: bool = False  # the problems are samples: one that nothing admits is passed over
    orders: Mapping[Problem, Sequence[Variant]] = {}  # a decorated kernel's own, for its recorded problems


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
    spec, queues = engine._spec, list(_candidates(engine, target, problems, choice))
    wanted = choice.top or MOST_KERNELS + 1  # of each problem
    found: list[list[Kernel]] = [[] for _ in queues]
    failures: dict[Variant, str] = {}
    done = 0
    with default_compiler().pool() as pool:
        # As at a launch, the next variant takes the place of one that fails.
        while batch := [
            (place, variant)
            for place, queue in enumerate(queues)
            for variant in itertools.islice(queue, wanted - len(found[place]))
        ]:
            if (total := done + len(batch)) > MOST_KERNELS:
                raise InputError(f"that is over {MOST_KERNELS:,} kernels; choose some with --top or --knob")
            on_progress(done, total)
            jobs = [pool.submit(_builder(spec, variant, problems[place], target)) for place, variant in batch]
            for (place, variant), job in zip(batch, jobs, strict=True):
                try:
                    found[place].append(job.result())
                except (CompileError, NotExportableError) as error:
                    failures.setdefault(variant, f"for {problems[place]}, {error}")
                done += 1
                on_progress(done, total)
    kernels: dict[object, Kernel] = {}
    for kernel in itertools.chain(*found):
        kernels.setdefault((kernel.variant, *kernel.conditions.values()), kernel)
    return list(kernels.values()), failures


def _candidates(
    engine: Engine, target: Target, problems: Sequence[Problem], choice: Choice
) -> Iterator[Iterator[Variant]]:
    """For each problem, the variants that a pick would try, best first."""
    listed, resolver = None, engine._resolver(target)
    if choice.shortlist:
        listed = {variant for model in resolver.models.values() for variant in model.variants}
        imported = (each for table in resolver.winners.tables for each in table.ranges)
        rows = (row for each in imported for _, _, row in each.winners)
        listed.update(filter(None, (engine._spec.find(row, {}) for row in rows)))
        if not listed:
            raise InputError(f"{engine.name} has no model for {target.arch}; sweep it, or use --top")
    taken, refusals = set[Variant](), []
    for problem in problems:
        try:
            ranked = iter(resolver.resolve(problem, choice.options).variants)
            ranked = itertools.chain([next(ranked)], ranked)
        except NoVariantError as error:
            refusals.append(error)
            if not choice.sampled:
                raise
            if len(refusals) == len(problems):
                raise NoVariantError(f"{refusals[0]}\nGive -p a problem to compile for.") from None
            ranked = iter(())
        if problem in choice.orders:
            ranked = iter(sorted(ranked, key=choice.orders[problem].index))
        ranked = (variant for variant in ranked if listed is None or variant in listed)
        if choice.sampled and not choice.top:  # each variant once, for the first sample that admits it
            fresh = list(itertools.islice(ranked, MOST_KERNELS + 1))
            ranked = iter([variant for variant in fresh if variant not in taken])
            taken.update(fresh)
        yield ranked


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
        binaries = {name: each.binary for name, each in zip(names, compile_program(program), strict=True)}
        launches = dispatch_of(program, binaries, dispatch, formulas, native_symbol(engine, "dispatch"))
        return Kernel(variant, problem, pack.name, binaries, conditions, launches)

    return build


def usual_first(problems: Sequence[Problem]) -> list[Problem]:
    """Sorts the commonest kind first, so that few binaries are compiled for an odd size or a rare flag."""

    def kind(problem: Problem) -> tuple[Value, ...]:
        return tuple(each % 16 == 0 if type(each) is int else each for each in problem.values.values())

    counts = Counter(map(kind, problems))
    return sorted(problems, key=lambda each: -counts[kind(each)])


def round_problems(signature: Signature) -> list[Problem]:
    """Makes up problems from each symbol's default, first choice or a round size."""
    needed = {name: each for name, each in signature.symbols.items() if not each.has_default}
    problems = []
    for size in _SIZES:
        plain = _PLAIN | {"int": size}
        values = {name: each.enum[0] if each.enum else plain.get(each.type) for name, each in needed.items()}
        with suppress(InputError):
            problems.append(signature.problem(values))
    if not problems:
        example = ",".join(f"{name}=..." for name in needed)
        raise InputError(f"a code object is compiled for a kind of problem; give -p {example} or --problems")
    return problems


class Export:
    """The descriptors and code objects of some kernels."""

    def __init__(self, engine: EngineSpec, target: Target, kernels: Sequence[Kernel], folder: Path) -> None:
        self.engine, self.target, self.kernels, self.folder = engine, target, kernels, folder
        self.id = uuid5(engine.id, "export")
        self.metadata, self.types, self.encoded = _catalog_keys(engine, kernels)
        fields = [{"name": name, "type": kind} for name, kind in self.types.items()]
        self.kmd = self.shared("kmd", "fields", {"fields": fields})

    def write(self, heuristic: Heuristic | None) -> list[Any]:
        """Returns the UKDs."""
        ukds, packs, seen = [], dict[tuple[str, ...], list[str]](), set()
        for kernel, metadata in zip(self.kernels, self.metadata, strict=True):
            matchers = [self.matcher(name, criteria) for name, criteria in kernel.conditions.items()]
            dispatch = self.shared("udd", ", ".join(kernel.binaries), kernel.dispatch)
            identity = kernel.variant.id
            if kernel.variant in seen:  # an id belongs to one UKD
                identity = str(uuid5(UUID(identity), " ".join(matchers)))
            seen.add(kernel.variant)
            ukds.append(self.ukd(kernel, identity, metadata))
            packs.setdefault((kernel.pack, dispatch, *matchers), []).append(identity)
        for (name, dispatch, *matchers), members in packs.items():
            wiring = {"engine": str(self.id), "dispatch": dispatch, "matchers": matchers}
            body = {"arch": [self.target.arch], **wiring, "kernelDescriptors": members}
            self.shared("kdp", f"{name}.{members[0][:8]}", body)
        matchers = sorted({each for _, _, *own in packs for each in own})
        ranking = self.ranking(heuristic, matchers) if heuristic else {}
        write_json(
            self.folder / "engine.ued.json", self.ued(heuristic.features if heuristic else ()) | ranking
        )
        return ukds

    def ranking(self, heuristic: Heuristic, matchers: Sequence[str]) -> dict[str, Any]:
        """Write the trees and their UHD, and return the UED's keys that bind them."""
        features = [each.substitute(self.decoded) for each in heuristic.features]
        signature = [each.to_json() for each in features]
        digest = features_hash(signature)
        trees = tree_data.encode(heuristic.trees, heuristic.base, len(features), digest, self.target.arch)
        (self.folder / TREES).write_bytes(trees)
        ued, kmd, *umds = ({"id": each, "revision": "1.0"} for each in (str(self.id), self.kmd, *matchers))
        body = {
            "adapter": "tree_data",
            "tree_data": {"artifact": TREES, "hash": hashlib.sha256(trees).hexdigest()},
            "objective": "max",
            # hipDNN undoes the transform, and then puts a score that is not positive last.
            "score": {"calibrated": False, "transform": "log"},
            "features_hash": digest,
            "features_signature": signature,
            "trained_against": {"ued": ued, "kmd": kmd, "umd": umds},
            "provenance": {"distilled_from": heuristic.source, "fidelity": heuristic.fidelity},
        }
        read = {name.partition("[")[0] for each in features for name in each.refs}
        return {
            # hipDNN drops a heuristic that reads a field which is no knob.
            "knobs": [name for name in self.types if f"kernel.{name}" in read],
            "sort_kernel_catalog": {self.target.arch: self.shared("uhd", f"{self.engine.name} ranker", body)},
        }

    def decoded(self, ref: Ref) -> Expr:
        """A reference to a variant's value, in terms of the exported metadata."""
        if not (field := self.encoded.get(ref.name.partition("[")[0])):
            return ref
        rows = zip(self.metadata, self.kernels, strict=True)
        values = {row[field]: evaluate(ref, kernel.variant.env) for row, kernel in rows}
        stored = Ref(f"kernel.{field}")
        if all(text == value for text, value in values.items()):
            return stored
        cases = ((op("==", stored, text), value) for text, value in values.items())
        return op("if", *itertools.chain(*cases), None)

    def ued(self, features: Sequence[Expr]) -> dict[str, Any]:
        """Its provenance lists what the graph match must publish, with the layouts that `features` read."""
        signature, read = self.engine.signature, {name for each in features for name in each.refs}
        layouts = {name: each for name, each in signature.layout_symbols.items() if f"problem.{name}" in read}
        tensors = {
            name: {"shape": [dim.to_json() for dim in spec.shape], "dtype": spec.dtype.to_json()}
            for name, spec in signature.tensors.items()
        }
        symbols = {
            name: {"type": each.type, "enum": each.enum, "minimum": each.minimum}
            for name, each in {**signature.symbols, **layouts}.items()
        }
        return {
            "version": "1.0",
            "id": str(self.id),
            "name": self.engine.name,
            "metadata": self.kmd,
            "graph_match": {"native": native_symbol(self.engine, "graph_match")},
            "provenance": {"engine": str(self.engine.id), "problem": symbols, "tensors": tensors},
        }

    def ukd(self, kernel: Kernel, identity: str, metadata: Mapping[str, Value]) -> dict[str, Any]:
        variant, template = kernel.variant, kernel.variant.template
        sources = {name: self.source(binary) for name, binary in kernel.binaries.items()}
        # The packager can check a field against a binary only where it compiles that binary itself.
        consumer = {
            "engine_id": str(self.id),
            "kmd_id": self.kmd,
            "metadata_fields": [],
            "matcher_only_fields": list(self.types),
            "bindings": {},
            "vocabulary": {},
        }
        kinds = {source.kind for source in template.sources.values()}
        document: dict[str, Any] = {
            "version": "1.1" if len(sources) > 1 else "1.0",
            "id": identity,
            "name": f"{template.name}.{identity[:8]}",
            "arch": [self.target.arch],
            **({"sources": sources} if len(sources) > 1 else {"kernel_source": sources.popitem()[1]}),
            "metadata": metadata,
            "priority": template.priority,
            "provenance": {
                "template": str(template.id),
                "template_name": template.name,
                "variant": variant.id,
                "problem": kernel.problem.values,
                "built_with": {"kernelpick": __version__}
                | {k: compiler_versions()[k] for k in sorted(kinds)},
                "specialization_contract": {"schema_version": 1, "consumers": [consumer]},
            },
        }
        write_json(self.folder / "kernels" / f"{identity}.ukd.json", document)
        return document

    def source(self, binary: Binary) -> dict[str, str]:
        file = self.folder / "kernels" / f"{hashlib.sha256(binary.code).hexdigest()[:32]}.{binary.suffix}"
        file.parent.mkdir(exist_ok=True)
        file.write_bytes(binary.code)
        return {"kind": "hsaco", "file": file.name, "symbol": binary.name}

    def matcher(self, name: str, criteria: Expr) -> str:
        scope = "kernel" if any(ref.startswith("kernel.") for ref in criteria.refs) else "graph"
        return self.shared("umd", name, {"scope": scope, "criteria": criteria.to_json()})

    def shared(self, kind: str, name: str, body: Mapping[str, Any]) -> str:
        """Write a descriptor under an id that follows from its content, so that equal ones are one."""
        identity = str(uuid5(self.id, json.dumps([kind, name, body])))
        document = {"version": "1.0", "id": identity, "name": name, **body}
        write_json(self.folder / f"{identity}.{kind}.json", document)
        return identity


def _catalog_keys(
    engine: EngineSpec, kernels: Sequence[Kernel]
) -> tuple[list[Any], dict[str, str], dict[str, str]]:
    """Each kernel's metadata, each field's type, and the field that holds each value which is stored as text.

    hipDNN has no null, and no two kernels may be equal.
    """
    rows, encoded = [dict(each.variant.metadata) for each in kernels], {}
    types: dict[str, str] = {
        name: "string" if each.type == "dtype" else each.type for name, each in engine.fields.items()
    }

    def add(name: str, kind: str, values: Sequence[Value]) -> str:
        while name in types:
            name += "_"
        types[name] = kind
        for row, value in zip(rows, values, strict=True):
            row[name] = value
        return name

    for name in engine.fields:
        if any(row[name] is None for row in rows):
            types[name], encoded[f"kernel.{name}"] = "string", name
            for row in rows:
                row[name] = json.dumps(row[name])
    if len(engine.templates) > 1:
        ids = [str(each.variant.template.id) for each in kernels]
        encoded[f"kernel.{TEMPLATE}"] = add("template_id", "string", ids)
    counters = defaultdict[object, Iterator[int]](itertools.count)
    places = [next(counters[each.variant]) for each in kernels]
    if any(places):
        add("specialisation", "int", places)
    return rows, types, encoded
