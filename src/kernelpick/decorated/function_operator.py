"""A function template under torch.compile: one opaque operator, which picks for each call's own sizes."""

import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, guard_scalar
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes

from kernelpick.decorated.function_runner import FunctionRunner
from kernelpick.heuristics.pick.counted import MOST_COUNTED
from kernelpick.heuristics.pick.rules import PickOptions
from kernelpick.jit.copies import tensors_in
from kernelpick.jit.triton_backend.dry_run import DryRun, dry_runs, skipping_launches
from kernelpick.runtime.engine import target_of
from kernelpick.variants.counts import UnreadableError
from kernelpick.variants.errors import InputError

_ANY_SIZE = 128  # for one that depends on a tensor's values
_numbers = itertools.count()


class _Effects(NamedTuple):
    """What a function does, by the places of its flattened arguments."""

    written: tuple[int, ...]
    returned: tuple[int | str | None, ...]  # for each part of the result: an argument, "new" or None
    structure: Any  # of the result


def call_as_operator(runner: FunctionRunner, call: Callable[..., Any], arguments: Mapping[str, Any]) -> Any:
    """`arguments` are a tracer's, and `call` takes real ones."""
    leaves, structure = pytree.tree_flatten(dict(arguments))
    leaves = [
        guard_scalar(each) if isinstance(each, torch.SymFloat | torch.SymBool) else each for each in leaves
    ]
    places = [place for place, each in enumerate(leaves) if isinstance(each, torch.Tensor | torch.SymInt)]
    fixed = [None if place in places else each for place, each in enumerate(leaves)]

    def named(given: Sequence[Any]) -> dict[str, Any]:
        inputs = dict(zip(places, given, strict=True))
        found: dict[str, Any] = pytree.tree_unflatten(
            itertools.starmap(inputs.get, enumerate(fixed)), structure
        )
        return found

    given = [leaves[place] for place in places]
    effects = _effects(runner, _dry_runs(runner, named, given, MOST_COUNTED))

    def new_tensors(result: Any) -> list[Any]:
        return [
            each
            for each, kind in zip(pytree.tree_leaves(result), effects.returned, strict=True)
            if kind == "new"
        ]

    def run(*given: Any) -> Any:
        """An operator's results must be laid out as its fake ones are, and share no memory."""
        results, taken = [], {each.untyped_storage().data_ptr() for each in tensors_in(given)}
        for each in new_tensors(call(**named(given))):
            plain = not each.storage_offset() and each.untyped_storage().data_ptr() not in taken
            results.append(each.contiguous() if plain else each.clone(memory_format=torch.contiguous_format))
            taken.add(results[-1].untyped_storage().data_ptr())
        return _packed(results)

    def fake(*given: Any) -> Any:
        results = new_tensors(_fake_result(runner, named, given))
        like = min(tensors_in(given), key=lambda each: each.is_cpu)
        return _packed([like.new_empty(each.shape, dtype=each.dtype) for each in results])

    kinds = [
        "SymInt"
        if isinstance(leaves[at], torch.SymInt)
        else f"Tensor(a{at}!)"
        if at in effects.written
        else "Tensor"
        for at in places
    ]
    params = ", ".join(f"{kind} x{place}" for kind, place in zip(kinds, places, strict=True))
    schema = f"({params}) -> ({', '.join(['Tensor'] * effects.returned.count('new'))})"
    if (key := repr([schema, fixed, structure, effects])) not in runner.operators:
        label = re.sub(r"\W", "_", runner.function.function.__name__, flags=re.ASCII)
        name = f"kernelpick::{label}_{runner.function.code[:8]}_{next(_numbers)}"
        written = [f"x{place}" for place in effects.written]
        operator = torch.library.custom_op(name, run, mutates_args=written, schema=schema)
        operator.register_fake(fake)
        runner.operators[key] = operator
    made = iter(tensors_in(runner.operators[key](*given)))
    parts = [
        next(made) if kind == "new" else None if kind is None else leaves[int(kind)]
        for kind in effects.returned
    ]
    return pytree.tree_unflatten(parts, effects.structure)


def _packed(results: Sequence[torch.Tensor]) -> Any:
    return results[0] if len(results) == 1 else tuple(results) or None


def _fake_result(runner: FunctionRunner, named: Callable[..., dict[str, Any]], given: Sequence[Any]) -> Any:
    """Sizes stay symbolic if the host code can take that. If not, the graph holds for these alone."""
    target, sizes = target_of(None), [each for value in given for each in getattr(value, "shape", [value])]
    shapes = next((each.node.shape_env for each in sizes if isinstance(each, torch.SymInt)), None)
    config = runner.space.choice(runner.space.variants(target)[0]).kwargs
    if shapes:
        with suppress(Exception), shapes.ignore_fresh_unbacked_symbols(), skipping_launches(target):
            result = runner.function.body(**named(given), **config)
            if not free_unbacked_symbols([size for each in tensors_in(result) for size in each.shape]):
                return result
    for each in sizes:
        guard_scalar(each)
    return _dry_runs(runner, named, given, 1)[0].result


def _dry_runs(
    runner: FunctionRunner, named: Callable[..., dict[str, Any]], given: Sequence[Any], most: int
) -> list[DryRun]:
    """Of the variants that apply, at the sizes of the call that is being traced."""

    def concrete(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            shape, strides = ([*map(concrete, each)] for each in (value.shape, value.stride()))
            return torch.empty_strided(shape, strides, dtype=value.dtype, device="meta")
        if isinstance(value, torch.SymInt):
            return _ANY_SIZE if value.node.hint is None else int(value.node.hint)
        return value

    with _disable_current_modes():
        arguments, target = named([*map(concrete, given)]), target_of(None)
        resolver, problem, options = runner.case(
            runner.call((), arguments, None), target, PickOptions(runner._pin)
        )
        variants = resolver.selector(problem).counted(problem, options)
        try:
            configs = [runner.space.choice(each).kwargs for each in variants[:most]]
            return dry_runs(runner.function.body, arguments, configs, target)
        except UnreadableError as error:
            raise InputError(
                f"torch.compile cannot take {runner.space.spec.name}: kernelpick could not read {error}. "
                "Call it from a torch.library.custom_op of your own, or under torch.compiler.disable"
            ) from error


def _effects(runner: FunctionRunner, runs: Sequence[DryRun]) -> _Effects:
    written: set[int] = set()
    for run in runs:
        changed = {*map(id, run.written)}
        written |= {at for at, each in enumerate(pytree.tree_leaves(run.arguments)) if id(each) in changed}
    places = {id(each): place for place, each in enumerate(pytree.tree_leaves(runs[0].arguments))}
    parts, structure = pytree.tree_flatten(runs[0].result)
    for each in (each for each in parts if not isinstance(each, torch.Tensor | None)):
        raise InputError(
            f"under torch.compile, {runner.space.spec.name} must return only tensors, and not {each!r}"
        )
    returned = tuple(None if each is None else places.get(id(each), "new") for each in parts)
    return _Effects(tuple(sorted(written)), returned, structure)
