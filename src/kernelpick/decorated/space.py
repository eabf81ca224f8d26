"""A decorated kernel's choices as an engine, so that they are filtered and ranked like any other's."""

import inspect
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple
from uuid import NAMESPACE_URL, UUID, uuid5

import triton

from kernelpick import settings
from kernelpick.decorated.call import plain, symbols_of
from kernelpick.jit.backend import context_of
from kernelpick.jit.triton_backend.user_kernels import MAIN, module_name, name_of
from kernelpick.runtime.models import installed_path
from kernelpick.runtime.stores import bundles
from kernelpick.variants.catalog import Catalog, ExprMatcher
from kernelpick.variants.descriptors.files import Place
from kernelpick.variants.descriptors.scope import CONTEXT, Scope
from kernelpick.variants.dispatch import OpaqueDispatch, Workload
from kernelpick.variants.engine import EngineSpec, Pack
from kernelpick.variants.errors import InputError, suggest
from kernelpick.variants.expr import Value
from kernelpick.variants.fields import Field, FieldType
from kernelpick.variants.problem import Signature
from kernelpick.variants.target import Target
from kernelpick.variants.template import COMPILER_OPTIONS, Source, Template, Variant, resolve_space

CONFIG_OPTIONS = ("num_warps", "num_stages", "num_ctas", "maxnreg")
OPTIONS = (*COMPILER_OPTIONS, "enable_fp_fusion")

_TYPES: dict[type, FieldType] = {bool: "bool", int: "int", float: "float"}
_TYPICAL_SIZE = 1024
_NO_PROBLEM = ("kernel.", "device.", "compiler.")


class Choice(NamedTuple):
    """A variant, as Triton takes it."""

    variant: Variant
    config: Any  # the triton.Config
    kwargs: Mapping[str, Any]  # that it adds to a launch


class Space:
    """A template's variants, or a list of configs, as an engine."""

    listed = False  # it was made from a list of configs
    parent: "Space | None" = None  # the kernel's own, if its pruner made this one

    def __init__(
        self,
        function: Any,
        enum: Mapping[str, Sequence[Any]],
        grid_variants: Sequence[Mapping[str, Any]] | None,
        constraints: Sequence[str] | Mapping[str, str] = (),
        template_id: UUID | None = None,
        batch: Collection[str] = (),
        changes_sum_order: Collection[str] = (),
        kind: str = "triton",
        declared: tuple[str, Signature] | None = None,
    ) -> None:
        """Fields take their types from their values. One that some entries lack is null there.

        Unless its name and signature are `declared`, they follow from the function's.
        """
        params, file = list(inspect.signature(function).parameters), Path(function.__code__.co_filename)
        symbols = {symbol: Field(symbol, "int", batch=symbol in batch) for symbol in symbols_of(params)}
        name, signature = declared or (_stored_name(function), Signature(symbols, {}))
        entries = grid_variants or [{}]
        names = list(dict.fromkeys([*enum, *(field for entry in entries for field in entry)]))
        self._values = {
            field: [*enum.get(field, ()), *(entry[field] for entry in entries if field in entry)]
            for field in names
        }
        fields = {field: _field(field, values) for field, values in self._values.items()}
        for field in changes_sum_order:
            if field not in fields:
                raise InputError(f"changes_sum_order: {field!r} is not a field; {suggest(field, fields)}")
            fields[field] = replace(fields[field], changes_sum_order=True)
        # What a stored value stands for, where it is the name of an object such as a dtype
        self._objects = {
            (field, _stored(fields[field], value)): value for field in names for value in self._values[field]
        }
        blocks, _ = resolve_space(
            fields,
            {},
            {field: [_stored(fields[field], value) for value in values] for field, values in enum.items()},
            [{field: _stored(fields[field], value) for field, value in entry.items()} for entry in entries],
        )
        # In a constraint, `out_dtype` means the field of that name, and not the dtype of `out`.
        readable = {*signature.symbols, *signature.layout_symbols} - fields.keys()
        scope = Scope(CONTEXT).with_prefix("kernel", fields).with_prefix("problem", readable)
        self.scope = scope = scope.with_tensors(signature.tensors)
        place = Place(file.resolve() if declared else file, f"{function.__name__}.constraints")
        texts = constraints.items() if isinstance(constraints, Mapping) else enumerate(constraints)
        labels = {scope.read(text, place / label): label for label, text in texts}
        rules = [*labels]
        for field, values in enum.items():
            # A field of mixed types is text, which no constraint could compare with a number.
            compared = fields[field].type == "string" and any(
                f"kernel.{field}" in rule.refs for rule in rules
            )
            for value in values if compared or field in CONFIG_OPTIONS else ():
                if isinstance(value, float) and value.is_integer():
                    raise InputError(f"{name}: enum.{field} has {value}; write {int(value)}")
        matchers = [rule for rule in rules if not all(ref.startswith(_NO_PROBLEM) for ref in rule.refs)]
        self.constrained = [it for it in params if any(f"problem.{it}" in rule.refs for rule in matchers)]
        identity = template_id or uuid5(NAMESPACE_URL, name)
        fixed = tuple(rule for rule in rules if rule not in matchers)
        source = Source(kind, place.file.parent, place.file, function.__name__)
        shown = {rule: label if isinstance(label, str) else str(rule) for rule, label in labels.items()}
        template = Template(
            identity,
            function.__name__,
            fields,
            blocks,
            {None: source},
            constraints=fixed,
            constraint_names=shown,
        )
        named = [ExprMatcher(shown[rule], rule) for rule in matchers]
        pack = Pack(name, (template,), tuple(named), OpaqueDispatch(()))
        self.spec = EngineSpec(identity, name, fields, signature, (pack,), place.file.parent)
        self._choices: dict[Variant, Choice] = {}
        self._configs: dict[
            tuple[Value, ...], tuple[Any, Mapping[str, Any]]
        ] = {}  # of a list, by their values
        self.catalog = cache(self._expand)

    @classmethod
    def of_configs(cls, function: Any, configs: Sequence[Any], parent: "Space | None" = None) -> "Space":
        entries = given = [config.all_kwargs() for config in configs]
        if all(entry.get("num_ctas") == 1 for entry in entries):
            entries = [
                {name: value for name, value in entry.items() if name != "num_ctas"} for entry in entries
            ]
        hooks = list(dict.fromkeys(config.pre_hook for config in configs))
        if len(hooks) > 1:
            entries = [
                entry | {"pre_hook": hooks.index(c.pre_hook)}
                for entry, c in zip(entries, configs, strict=True)
            ]
        space = cls(function, {}, entries)
        (template,), space.listed, space.parent = space.spec.templates, True, parent
        for block, config, kwargs in zip(template.blocks, configs, given, strict=True):
            space._configs.setdefault(tuple(value for (value,) in block.values()), (config, kwargs))
        return space

    @property
    def has_batch(self) -> bool:
        return any(symbol.batch for symbol in self.spec.signature.symbols.values())

    def _expand(self, target: Target) -> Catalog:
        return self.spec.expand(context_of(target))

    def variants(self, target: Target) -> list[Variant]:
        return self.catalog(target).variants

    def choice(self, variant: Variant) -> Choice:
        if listed := self._configs.get(tuple(map(variant.metadata.get, self.spec.fields))):
            return Choice(variant, *listed)
        if variant not in self._choices:
            values = {
                name: self._objects[name, value]
                for name, value in variant.metadata.items()
                if (name, value) in self._objects and not (value is None and name in OPTIONS)
            }
            options = {name: values[name] for name in CONFIG_OPTIONS if name in values}
            config = triton.Config({name: values[name] for name in values if name not in options}, **options)
            self._choices.setdefault(variant, Choice(variant, config, values))
        return self._choices[variant]

    def for_sizes(self, sizes: Iterable[str]) -> EngineSpec:
        """The engine for problems with these integers. Only their names are read, so all processes agree."""
        dispatch = OpaqueDispatch(self.guessed_work(sizes))
        return replace(self.spec, packs=(replace(self.spec.packs[0], dispatch=dispatch),))

    def guessed_work(self, sizes: Iterable[str]) -> Workload:
        from kernelpick.heuristics.workload_guess import guess_workload

        blocks = self.spec.templates[0].blocks
        values = {name: [value for block in blocks for value in block[name]] for name in self.spec.fields}
        return guess_workload({name: [_TYPICAL_SIZE] for name in sizes}, values)


def _stored_name(function: Any) -> str:
    """The name that the kernel's tuning is stored under, since a module's name depends on how it is started.

    `tune` gives a script inside a package the name that it has when imported. Release 0.1 named any kernel
    of the main module by its file alone.
    """
    name, file = name_of(function), Path(function.__code__.co_filename)
    imported, short = (f"{module}:{function.__qualname__}" for module in (module_name(file), file.stem))
    full = imported if imported.endswith(f".{name}") else name
    names = dict.fromkeys([name, full, *([short] if function.__module__ in MAIN else [])])
    for each in names if len(names) > 1 else ():
        in_bundle = any(part["name"] == each for bundle in bundles() for part in bundle.about["engines"])
        if in_bundle or os.path.isdir(installed_path(each, "any").parent):  # noqa: PTH112
            return each
    return full if settings.tuning() else name


def check_fields(function: Any, names: Iterable[str], options: Sequence[str]) -> None:
    known = [*inspect.signature(function).parameters, *options]
    for name in names:
        if name not in known:
            raise InputError(
                f"{function.__name__} has no parameter or option {name!r}; {suggest(name, known)}"
            )


def _field(name: str, values: Sequence[Any]) -> Field:
    kinds = {type(plain(value)) for value in values if value is not None}
    kind = _TYPES.get(kinds.pop(), "string") if len(kinds) == 1 else "string"
    return Field(name, kind, has_default=True, nullable=True)


def _stored(field: Field, value: Any) -> Value:
    stored = plain(value)
    return stored if stored is None or field.type != "string" else str(stored)
