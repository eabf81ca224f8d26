"""A function template under torch.compile: one opaque operator, which picks for each call's own sizes."""

import hashlib
import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, nullcontext, suppress
from typing import Any, NamedTuple

import torch
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, guard_scalar
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes

from kernelpick.decorated.function_runner import FunctionRunner
from kernelpick.heuristics.pick.counted import MOST_COUNTED
from kernelpick.jit.copies import tensors_in
from kernelpick.jit.device import target_of
from kernelpick.jit.host_state import is_object, storage_id
from kernelpick.jit.triton_backend.dry_run import GUESSED, DryRun, skipping_launches
from kernelpick.variants.counts import UnreadableError

_ANY_SIZE = 128  # for one that depends on a tensor's values
_TAGS = [torch.Tag.nondeterministic_seeded]  # so that two calls are not merged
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
    if torch.is_grad_enabled() and any(each.requires_grad for each in tensors_in(leaves)):
        raise _declined(runner, "an argument needs a gradient")
    if any(map(is_object, leaves)):
        raise _declined(runner, "it takes an object")
    effects = _effects(runner, _dry_runs(runner, named, given, MOST_COUNTED))
    casts = [(it, torch.get_autocast_dtype(it)) for it in ("cpu", "cuda") if torch.is_autocast_enabled(it)]

    def as_traced() -> ExitStack:
        """A compiled graph runs with autocast off."""
        stack = ExitStack()
        for kind, dtype in casts:
            stack.enter_context(torch.autocast(kind, dtype))
        return stack

    def new_tensors(result: Any) -> list[Any]:
        return [
            each
            for each, kind in zip(pytree.tree_leaves(result), effects.returned, strict=True)
            if kind == "new"
        ]

    def run(*given: Any) -> Any:
        """An operator's results must be laid out as its fake ones are, and share no memory."""
        results, taken = [], {each.untyped_storage().data_ptr() for each in tensors_in(given)}
        with as_traced():
            result = call(**named(given))
        for each in new_tensors(result):
            plain = not each.storage_offset() and each.untyped_storage().data_ptr() not in taken
            results.append(each.contiguous() if plain else each.clone(memory_format=torch.contiguous_format))
            taken.add(results[-1].untyped_storage().data_ptr())
        return _packed(results)

    def fake(*given: Any) -> Any:
        with as_traced():
            results = new_tensors(_fake_result(runner, named, given, bool(casts)))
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
    if (key := repr([schema, fixed, structure, effects, casts])) not in runner.operators:
        label = re.sub(r"\W", "_", runner.function.function.__name__, flags=re.ASCII)
        # Inductor's cache knows an operator only by its name.
        digest = hashlib.sha256(f"{runner.function.code}{key}".encode()).hexdigest()[:12]
        name = f"kernelpick::{label}_{digest}_{next(_numbers)}"
        written = [f"x{place}" for place in effects.written]
        operator = torch.library.custom_op(name, run, mutates_args=written, schema=schema, tags=_TAGS)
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


def _declined(runner: FunctionRunner, reason: str) -> NotImplementedError:
    """At this error Dynamo breaks the graph, and the call runs eagerly."""
    return NotImplementedError(f"{runner.space.spec.name} cannot be an operator in a graph, since {reason}")


def _fake_result(
    runner: FunctionRunner, named: Callable[..., dict[str, Any]], given: Sequence[Any], casts: bool
) -> Any:
    """Sizes stay symbolic if the host code can take that. If not, the graph holds for these alone."""
    target, sizes = target_of(None), [each for value in given for each in getattr(value, "shape", [value])]
    shapes = next((each.node.shape_env for each in sizes if isinstance(each, torch.SymInt)), None)
    if shapes or casts:
        config = runner.admitted(_concrete(named, given), target)[0]
        fresh = shapes.ignore_fresh_unbacked_symbols() if shapes else nullcontext()
        with suppress(Exception), fresh, skipping_launches(target):
            result = runner.function.body(**named(given), **config)
            if not free_unbacked_symbols([size for each in tensors_in(result) for size in each.shape]):
                return result
    if casts:
        raise _declined(runner, "it fails on fake tensors, and so its dtypes under autocast are unknown")
    for each in sizes:
        guard_scalar(each)
    return _dry_runs(runner, named, given, 1)[0].result


def _concrete(named: Callable[..., dict[str, Any]], given: Sequence[Any]) -> dict[str, Any]:
    """The arguments on `meta`, at the sizes of the call that is being traced."""

    def concrete(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            shape, strides = ([*map(concrete, each)] for each in (value.shape, value.stride()))
            return torch.empty_strided(shape, strides, dtype=value.dtype, device="meta")
        if isinstance(value, torch.SymInt):
            return _ANY_SIZE if value.node.hint is None else int(value.node.hint)
        return value

    with _disable_current_modes():
        return named([*map(concrete, given)])


def _dry_runs(
    runner: FunctionRunner, named: Callable[..., dict[str, Any]], given: Sequence[Any], most: int
) -> list[DryRun]:
    """Of the variants that apply."""
    arguments, target = _concrete(named, given), target_of(None)
    with _disable_current_modes():
        try:
            return runner.function.dry_runs(arguments, runner.admitted(arguments, target)[:most], target)
        except UnreadableError as error:
            raise _declined(runner, f"kernelpick could not read {error}") from error


def _effects(runner: FunctionRunner, runs: Sequence[DryRun]) -> _Effects:
    """Declines a function that an operator could not stand for exactly."""
    written, results = set[int](), set[Any]()
    for run in runs:
        leaves, (parts, structure) = pytree.tree_leaves(run.arguments), pytree.tree_flatten(run.result)
        changed, places = {*map(id, run.written)}, {id(each): at for at, each in enumerate(leaves)}
        written |= {at for at, each in enumerate(leaves) if id(each) in changed}
        new = [each for each in tensors_in(parts) if id(each) not in places]
        storages = [*map(storage_id, new)]
        faults = {
            "it returns more than tensors": not all(isinstance(each, torch.Tensor | None) for each in parts),
            "it changes a list, a dict or a shape among its arguments": run.changes_objects,
            "it uses a tensor that is not an argument": run.mode.outside,
            "it returns a view of an argument": {*storages} & {*map(storage_id, tensors_in(leaves))},
            "its results' shapes may follow from values": new and GUESSED in run.unread,
        }
        for reason in filter(faults.get, faults):
            raise _declined(runner, reason)
        returned = tuple(None if each is None else places.get(id(each), "new") for each in parts)
        results.add((returned, repr(structure), *((each.shape, each.dtype) for each in new)))
    if len(results) > 1:
        raise _declined(runner, "its variants return different shapes")
    return _Effects(tuple(sorted(written)), returned, structure)
