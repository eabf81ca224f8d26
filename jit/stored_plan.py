"""A plan as JSON: the choice and what it was made for. The binaries stay in the cache."""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, NonNegativeInt, ValidationError

from kernelpick.jit.backend import context_of
from kernelpick.variants.engine import EngineSpec
from kernelpick.variants.errors import InputError, check_format
from kernelpick.variants.limits import NestingError, check_nesting
from kernelpick.variants.problem import Layout, Problem
from kernelpick.variants.target import Target
from kernelpick.variants.template import TEMPLATE, Variant

FORMAT = 1


class _Engine(BaseModel, extra="forbid"):
    name: str
    id: str


class _Layout(BaseModel, extra="forbid"):
    dtype: str
    dims: tuple[NonNegativeInt, ...]
    strides: tuple[NonNegativeInt, ...]
    aligned: bool
    small: bool


class _Variant(BaseModel, extra="forbid"):
    id: str
    template: str
    metadata: dict[str, Any]


class _Plan(BaseModel, extra="forbid"):
    format: int
    engine: _Engine
    arch: str
    problem: dict[str, Any]
    layouts: dict[str, _Layout]
    variant: _Variant


def store(engine: EngineSpec, variant: Variant, problem: Problem, target: Target) -> dict[str, Any]:
    return _Plan(
        format=FORMAT,
        engine=_Engine(name=engine.name, id=str(engine.id)),
        arch=target.arch,
        problem=problem.declared_values,
        layouts={name: _Layout(**layout._asdict()) for name, layout in problem.layouts.items()},
        variant=_Variant(id=variant.id, template=str(variant.template.id), metadata=dict(variant.metadata)),
    ).model_dump(mode="json")


def restore(engine: EngineSpec, data: Mapping[str, Any], target: Target) -> tuple[Problem, Variant]:
    """The plan's problem and variant. Raises InputError if they do not hold for this engine and target."""
    stored = _validate(data)
    if stored.engine.id != str(engine.id):
        raise InputError(
            f"the plan is for the engine {stored.engine.name} ({stored.engine.id}), "
            f"not {engine.name} ({engine.id})"
        )
    if stored.arch != target.arch:
        raise InputError(f"the plan is for {stored.arch}, and this GPU is {target.arch}; make one for it")
    return _problem(engine, stored), _variant(engine, stored.variant, target)


def _validate(data: Mapping[str, Any]) -> _Plan:
    version = data.get("format") if isinstance(data, Mapping) else None
    if type(version) is not int or version < 1:
        raise InputError("this is not a stored plan; pass the dict that `plan.to_json()` gave")
    check_format("the plan", version, FORMAT)
    try:
        check_nesting(data)
        return _Plan.model_validate(data)
    except NestingError as error:
        raise InputError(f"the plan is damaged: {error}") from None
    except ValidationError as error:
        fault = error.errors()[0]
        raise _damaged(".".join(map(str, fault["loc"])), fault["msg"]) from None


def _problem(engine: EngineSpec, stored: _Plan) -> Problem:
    for name, layout in stored.layouts.items():
        if name not in engine.signature.tensors:
            raise InputError(f"{engine.name} no longer has the plan's tensor {name!r}; make the plan again")
        if len(layout.dims) != len(layout.strides):
            raise _damaged(f"layouts.{name}", "There must be a stride for each dimension")
    layouts = {name: Layout(**dict(layout)) for name, layout in stored.layouts.items()}
    try:
        return engine.signature.problem(stored.problem, layouts)
    except InputError as error:
        raise InputError(f"the plan's problem does not fit {engine.name}: {error}") from None


def _variant(engine: EngineSpec, stored: _Variant, target: Target) -> Variant:
    variant = engine.find({**stored.metadata, TEMPLATE: stored.template}, context_of(target))
    if variant is None:
        values = " ".join(f"{name}={value}" for name, value in stored.metadata.items())
        raise InputError(
            f"{engine.name} no longer has the plan's variant {stored.id} ({values}); make the plan again"
        )
    if variant.id != stored.id:
        raise InputError(
            f"the plan's variant {stored.id} ({variant}) now has the id {variant.id}, so a default of "
            f"{engine.name} has changed or the plan was edited; make the plan again"
        )
    return variant


def _damaged(place: str, fault: str) -> InputError:
    return InputError(f"the stored plan is damaged at {place}: {fault}; make it again")
