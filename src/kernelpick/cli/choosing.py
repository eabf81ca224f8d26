"""The arguments that say which kernel, variant, problem and target a command is about."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kernelpick.heuristics.pick.rules import PickOptions, read_knobs
from kernelpick.jit.device import target_of
from kernelpick.runtime import registry
from kernelpick.runtime.calls import HOW_TO_RECORD, read_calls, recorded_problem
from kernelpick.runtime.resolver import Case
from kernelpick.variants.engine import EngineSpec
from kernelpick.variants.errors import InputError
from kernelpick.variants.fields import parse_pairs

if TYPE_CHECKING:
    from kernelpick.decorated.lookup import FoundKernel

VariantOption = Annotated[str | None, typer.Option(help="Use the variant with this id.")]
KnobOption = Annotated[
    list[str] | None, typer.Option(help="Field values to keep, such as split_k=1, or pack=NAME.")
]
BackendOption = Annotated[
    str | None, typer.Option(help="Use only this back end's variants: triton, gluon or flydsl.")
]
CallsOption = Annotated[
    list[Path] | None, typer.Option(metavar="DIR", help="A folder that KERNELPICK_RECORD filled.")
]


def read_pairs(option: str, texts: Iterable[str]) -> dict[str, str]:
    """Parse `m=64,n=4096`, given once or in parts."""
    try:
        return parse_pairs(texts)
    except InputError as error:
        raise InputError(f"{option}: {error}") from None


def find_decorated(name: str, calls: list[Path] | None = None) -> "FoundKernel | None":
    """Import the kernel that `file.py:kernel` names. Any other name gives None."""
    if not registry.names_a_kernel(name):
        return None
    from kernelpick.decorated.lookup import find_kernel  # it imports torch and Triton

    return find_kernel(name, read_calls(calls or []))


def read_cases(
    name: str,
    problem: list[str] | None,
    calls: list[Path] | None,
    target: str | None,
    choosing: tuple[str | None, list[str] | None, str | None],
) -> list[Case]:
    """The problem of `-p`, or the distinct recorded calls that have its values."""
    texts, recorded = read_pairs("-p", problem or []), read_calls(calls or [])
    if kernel := find_decorated(name, calls):
        chosen, options = target_of(target), read_options(kernel.spec, *choosing)
        if not calls:
            return [kernel.case(texts, chosen, options)]
        lines = [line for line in kernel.own_lines(recorded) if "launched" in line]
        cases = [kernel.recorded_case(line, chosen, options) for line in lines]
    else:
        engine = registry.engine(name)
        signature, options = engine._spec.signature, read_options(engine._spec, *choosing)
        if not calls:
            return [engine._case(signature.read(texts), target_of(target), options)]
        made = [recorded_problem(line, signature) for line in recorded.get(engine.name, [])]
        cases = [engine._case(each, target_of(target), options.over(own)) for each, own in made]
        texts = {symbol: str(signature.symbol(symbol).read(text)) for symbol, text in texts.items()}
    cases = [
        each
        for each in cases
        if all(str(each.problem.values.get(symbol)).lower() == text.lower() for symbol, text in texts.items())
    ]
    if not cases:
        raise InputError(
            f"{name} has no recorded call{' with the values of -p' if texts else ''}; {HOW_TO_RECORD}"
        )
    return cases


def read_options(
    engine: EngineSpec, variant: str | None, knobs: list[str] | None, backend: str | None
) -> PickOptions:
    texts = read_pairs("--knob", [*(knobs or []), *([f"backend={backend}"] if backend else [])])
    try:
        return PickOptions(variant, read_knobs(engine, texts))
    except InputError as error:
        raise InputError(f"{'--knob' if knobs else '--backend'}: {error}") from None
