"""The calls that a bundle must serve, from ranges, tables and records, for each engine and target."""

import itertools
import math
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from kernelpick.bundling.build import RequiredBinaries
from kernelpick.heuristics.pick.rules import PickOptions
from kernelpick.runtime import registry
from kernelpick.runtime.calls import read_calls, recorded_problem
from kernelpick.runtime.engine import Engine
from kernelpick.runtime.resolver import Case, Resolver
from kernelpick.tables.problems import read_problems
from kernelpick.variants.dtypes import DTYPES
from kernelpick.variants.errors import InputError, suggest, warn
from kernelpick.variants.expr import Value
from kernelpick.variants.fields import Field, split_values
from kernelpick.variants.problem import SMALL_STORAGE, Layout, Problem, Signature
from kernelpick.variants.target import Target

MOST_CALLS = 1_000_000  # some minutes of picking
_RANGE = re.compile(r"(-?\d{1,18})\.\.(-?\d{1,18})(?::(\d{1,18}))?")

Ranges = Mapping[str, Sequence[Value]]


class Call(NamedTuple):
    """A problem of an engine, with the options that its caller gave."""

    problem: Problem
    options: PickOptions = PickOptions()


class Sources(NamedTuple):
    """Where the calls come from: `-p`, `--problems`, `--vary` and `--calls`."""

    ranges: Sequence[str]
    tables: Sequence[str]
    vary: Sequence[str]
    records: Sequence[Path]


def gather(
    names: Sequence[str], sources: Sources, targets: Sequence[Target], modes: Sequence[PickOptions]
) -> list[RequiredBinaries]:
    """Returns the bundle's parts, which serve each call in each mode. No name means all that was recorded."""
    recorded = read_calls(sources.records)
    kernels = {name: lines for name, lines in recorded.items() if "kernel" in lines[0]}
    references = list(filter(registry.names_a_kernel, names))
    if names:
        opened = [registry.engine(name) for name in names if name not in references]
    else:
        opened = [
            recorded_engine(each, "as ENGINE") for name, each in recorded.items() if name not in kernels
        ]
    has_kernels = references if names else kernels
    parts = list(_kernel_parts(references, kernels, targets, modes)) if has_kernels else []
    engines = {each.name: each for each in opened}
    if not engines and (any(sources[:3]) or not parts):
        if kernels and not parts:
            raise InputError("none of the recorded kernels can be bundled; name one as FILE.py:KERNEL")
        raise InputError("name an engine and its problems, as in `gemm -p m=1..64,n=4096,k=4096,dtype=bf16`")
    for name, engine in engines.items():
        calls = _calls_of(engine, engines, sources, recorded.get(name, []))
        larger = [*with_large_pools(calls, engine._spec.signature)]
        for target in targets:
            resolver = Resolver(engine._spec, target, for_bundle=True)
            cases = [
                Case(resolver, problem, mode.over(own.over(engine._defaults)))
                for problem, own in [*calls, *larger]
                for mode in modes
            ]
            parts.append(RequiredBinaries(name, target, len(calls), cases))
    return parts


def _calls_of(
    engine: Engine, engines: dict[str, Engine], sources: Sources, lines: Sequence[Any]
) -> list[Call]:
    def own(option: str, texts: Sequence[str]) -> list[str]:
        addressed = (_addressed(option, text, engines) for text in texts)
        return [text for owner, text in addressed if owner == engine.name]

    signature = engine._spec.signature
    spans = read_ranges(",".join(own("--vary", sources.vary)), signature)
    recorded = [Call(*recorded_problem(line, signature)) for line in lines]
    calls = list(recorded)
    for file in own("--problems", sources.tables):
        calls += calls_of_table(file, signature, spans)
    if spans and not calls:
        raise InputError(
            f"--vary changes the calls of --problems and --calls, and {engine.name} has none; use -p"
        )
    if spans:  # the program still makes the calls that it was seen to make
        outside = [
            each
            for each in recorded
            if any(each.problem.values.get(k) not in own for k, own in spans.items())
        ]
        calls = [*varied(calls, spans), *outside]
    for text in own("-p", sources.ranges):
        try:
            calls += [Call(signature.problem(point)) for point in _points(read_ranges(text, signature))]
        except InputError as error:
            raise InputError(f"-p {text}: {error}") from None
    if not calls:
        raise InputError(f"{engine.name} has no problems; give -p, --problems or --calls")
    return calls


def with_large_pools(calls: Sequence[Call], signature: Signature) -> Iterator[Call]:
    """The calls again, with each pool past 2 GiB, where a kernel may need another binary.

    A pool, such as a KV cache, is a required input whose first dimension is a symbol with no bearing on speed
    or on the result's shape. A server makes it as large as its free memory allows.
    """
    tensors = [each for each in signature.tensors.values() if each.written or not each.optional]
    in_results = {name for each in tensors if each.written for dim in each.shape for name in dim.refs}
    for name, symbol in signature.symbols.items():
        ref = f"problem.{name}"
        pools = [each.name for each in tensors if each.shape and ref in each.shape[0].refs]
        for call in calls if pools and not symbol.ranked and ref not in in_results else ():
            layouts = [call.problem.layouts[each] for each in pools if each in call.problem.layouts]
            if small := [each for each in layouts if each.small and each.span and each.strides[0]]:
                rows = SMALL_STORAGE // min(each.strides[0] * DTYPES[each.dtype].size for each in small)
                with suppress(InputError):  # compilers specialise on a multiple of 16, so that stays as it is
                    yield _moved(call, {name: rows - rows % 16 + 32 + small[0].dims[0] % 16})


def _kernel_parts(
    names: Sequence[str],
    recorded: Mapping[str, Sequence[Any]],
    targets: Sequence[Target],
    modes: Sequence[PickOptions],
) -> Iterator[RequiredBinaries]:
    """The parts of the named decorated kernels or, with no name, of each importable recorded one."""
    from kernelpick.decorated import lookup  # it imports torch and Triton

    def parts_of(kernel: Any, lines: Sequence[Any]) -> Iterator[RequiredBinaries]:
        chosen = [line for line in lines if "launched" in line]
        found = lookup.FoundKernel(lookup.autotuner_in(kernel), for_bundle=True) if chosen else None
        for target in targets:
            cases = [found.recorded_case(line, target, mode) for line in chosen for mode in modes if found]
            fixed = lookup.launched_requests(kernel, lines, target)
            yield RequiredBinaries(lines[0]["engine"], target, len(lines), cases, fixed)

    for named in (lookup.find_kernel(name, recorded) for name in names):
        yield from parts_of(named.autotuner, named.own_lines(recorded))
    for name, lines in () if names else recorded.items():
        try:
            yield from list(parts_of(lookup.recorded_kernel(lines), lines))  # for every target, or for none
        except InputError as error:
            warn(f"leaving out {name}: {error}")


def recorded_engine(lines: Sequence[Any], how: str) -> Engine:
    """By its name, or else from the folder where it was. `how` is how the command takes another."""
    name = lines[-1]["engine"]
    try:
        return registry.engine(name)
    except InputError as error:
        with suppress(InputError, KeyError):
            if (found := registry.engine(Path(str(lines[-1]["folder"])))).name == name:
                return found
        raise InputError(f"--calls has calls of {name}, so name its folder {how} ({error})") from None


def _addressed(option: str, text: str, engines: dict[str, Engine]) -> tuple[str, str]:
    """The engine that `gemm:m=1` is for, and the rest. A lone engine need not be named."""
    shorts = [name.rpartition(":")[2] for name in engines]
    for prefix, name in zip([*engines, *shorts], [*engines, *engines], strict=True):
        if text.startswith(f"{prefix}:"):
            return name, text.removeprefix(f"{prefix}:")
    if len(engines) > 1:
        raise InputError(
            f"{option} {text}: start it with its engine, as in {shorts[0]}:{text}; {suggest('', shorts)}"
        )
    return next(iter(engines)), text


def read_ranges(text: str, signature: Signature) -> Ranges:
    """Parse `m=1..64,128..4096:128,n=4096,11008`. A part without a name adds to the one before."""
    ranges: dict[str, list[Value]] = {}
    name = None
    for part in split_values(text):
        if "=" in part:
            name, part = (piece.strip() for piece in part.split("=", 1))
            if name in ranges:
                raise InputError(f"{name} is given twice; list its values, as in {name}=1,2")
        if name is None:
            raise InputError(f"{part!r} is not of the form name=value")
        ranges.setdefault(name, []).extend(_values(signature.symbol(name), part))
    return ranges


def calls_of_table(file: str, signature: Signature, varying: Ranges) -> list[Call]:
    """The table needs no column for what is to be varied."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* its column .* overrides ")  # `varied` overrides it in turn
        fixed = {name: "null" if first is None else str(first) for name, (first, *_) in varying.items()}
        return [Call(problem) for problem in read_problems(file, signature, fixed)]


def varied(calls: Sequence[Call], ranges: Ranges) -> list[Call]:
    """Each call at every point of `ranges`. Calls that differ only there count once."""
    points = _points(ranges)

    def at_the_ends(call: Call) -> str:
        problems = [_moved(call, point).problem for point in (points[0], points[-1])]
        return repr([call.options, *((each.values, each.layouts) for each in problems)])

    distinct = {at_the_ends(call): call for call in calls}
    return [_moved(call, point) for point in _points(ranges, len(distinct)) for call in distinct.values()]


def _values(symbol: Field, text: str) -> Iterable[Value]:
    if not (symbol.type == "int" and (match := _RANGE.fullmatch(text))):
        return [symbol.read(text)]
    first, last, step = (int(each or 1) for each in match.groups())
    if last < first or not step:
        raise InputError(f"{symbol.name}={text} is empty; write FIRST..LAST or FIRST..LAST:STEP")
    _check_count((last - first) // step + 1)
    return map(symbol.normalise, range(first, last + 1, step))


def _points(ranges: Ranges, times: int = 1) -> list[dict[str, Value]]:
    _check_count(times * math.prod(map(len, ranges.values())))
    return [dict(zip(ranges, values, strict=True)) for values in itertools.product(*ranges.values())]


def _check_count(count: int) -> None:
    if count > MOST_CALLS:
        raise InputError(f"that is {count:,} problems, and the limit is {MOST_CALLS:,}; narrow a range")


def _moved(call: Call, point: Mapping[str, Value]) -> Call:
    before, signature = call.problem, call.problem.signature
    after = signature.problem({**before.declared_values, **point})
    layouts = {
        name: _resized(name, before.layouts[name], plain) if name in before.layouts else plain
        for name, plain in after.layouts.items()
    }
    return call._replace(problem=signature.problem(after.values, layouts | dict(after.given)))


def _resized(name: str, layout: Layout, plain: Layout) -> Layout:
    """`layout`, with the sizes and dtype of `plain`."""
    contiguous = Layout.contiguous(layout.dtype, layout.dims)
    is_plain = layout.strides == contiguous.strides or layout.rank != plain.rank
    strides = plain.strides if is_plain else _strides(layout, plain.dims)
    # A small view of a large tensor stays one.
    small = plain.small and (layout.small or not contiguous.small)
    resized = plain._replace(strides=strides, aligned=layout.aligned, small=small)
    if resized.overlaps_itself and not layout.overlaps_itself:
        raise InputError(
            f"--vary: {name} was recorded with shape {list(layout.dims)} and strides {layout.strides}, "
            f"which do not say what its strides are at {list(plain.dims)}; record those calls too"
        )
    return resized


def _strides(layout: Layout, dims: Sequence[int]) -> tuple[int, ...]:
    """An axis that steps exactly over the one inside it still does so. Other strides stay."""
    strides, before, after = list(layout.strides), 1, 1
    for axis in sorted(range(layout.rank), key=lambda axis: (strides[axis], layout.dims[axis], -axis)):
        if stride := layout.strides[axis]:
            strides[axis] = after if stride == before else stride
            before, after = stride * max(layout.dims[axis], 1), strides[axis] * max(dims[axis], 1)
    return tuple(strides)
