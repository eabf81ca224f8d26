"""A decorated kernel as descriptors, with the same ids: a draft, or a whole engine from recorded calls."""

import ast
import inspect
import math
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from importlib.util import resolve_name
from pathlib import Path
from typing import Any, NamedTuple
from uuid import uuid5

import torch

from kernelpick.decorated.function import PlainFunction
from kernelpick.decorated.lookup import FoundKernel
from kernelpick.decorated.recording import replay
from kernelpick.exchange.folders import slug, write_json
from kernelpick.heuristics.pick.rules import PickOptions
from kernelpick.jit.triton_backend.specialise import entry_of
from kernelpick.jit.triton_backend.user_kernels import definitions, layers
from kernelpick.runtime.calls import read_calls
from kernelpick.variants.descriptors.build import load_engine
from kernelpick.variants.errors import InputError
from kernelpick.variants.expr import Expr, Lit, Ref, Value, op
from kernelpick.variants.fields import FIELD_TYPES
from kernelpick.variants.problem import Layout, Problem
from kernelpick.variants.target import TARGETS, Target
from kernelpick.variants.template import Template, Variant

DRAFT = (
    "its dispatch is finished: declare the tensors in engine.ued.json, write the grid and args in "
    "launch.udd.json, and then remove this matcher"
)
RECORDED = "this call was recorded, and this variant may run it"


class _Call(NamedTuple):
    """A recorded call."""

    arguments: Mapping[str, Any]  # a Layout for each tensor
    grids: dict[Variant, tuple[int, ...]]  # of the variants that may run it, best first


def write_draft(kernel: FoundKernel, folder: Path) -> None:
    """Only a call has the grid and the arguments, so the dispatch is a draft, which a matcher holds back."""
    _refuse_a_function(kernel)
    spec = kernel.spec
    rules = {each.name: each.criteria for each in spec.packs[0].matchers}
    read = {ref.removeprefix("problem.") for rule in rules.values() for ref in rule.refs}
    symbols = {
        name: {"type": "dtype" if name.endswith("_dtype") else "int"}
        for name in spec.signature.symbols
        if name in (*read, *kernel.key)
    }
    params = [name for name in kernel.runner.live.names if name not in spec.fields]
    args = {name: f"problem.{name}" if name in symbols else None for name in params}
    matchers = {"draft": (DRAFT, op("<", Ref("device.cu_count"), 0))}
    matchers |= {f"rule{index}": rule for index, rule in enumerate(rules.items())}
    _write(kernel, folder, symbols, [], {"x": Lit(1)}, args, matchers)
    shutil.copyfile(spec.templates[0].sources[None].path, folder / "kernels.py")


def write_engine(
    kernel: FoundKernel, records: Sequence[Path], target: Target | None, folder: Path
) -> dict[Problem, list[Variant]]:
    """Write an engine that runs the recorded calls and no others. Gives each one's variants, best first.

    A record shows a grid's values and not its rule, so the grid is a table. The table also holds what the
    kernel's constraints, pruning and rejections leave.
    """
    _refuse_a_function(kernel)
    lines = [line for line in kernel.own_lines(read_calls(records)) if "launched" in line]
    try:
        calls = _read_calls(kernel, lines, target)
        symbols, tensors, args = _declare(calls)
        variants = list(kernel.spec.expand({}))
        tables = {_all(_facts(call.arguments, args)): _grid_table(variants, call.grids) for call in calls}
        grid = {name: _look_up(tables, axis) for axis, name in enumerate("xyz")}
        _write(
            kernel, folder, symbols, tensors, grid, args, {"recorded": (RECORDED, op("present", grid["x"]))}
        )
        (folder / "kernels.py").write_text(_definitions(kernel.runner.live.function), encoding="utf-8")
        engine, problems = load_engine(folder), {}
        entry = entry_of(engine.templates[0].sources[None])
        heuristics = {name for each in layers(kernel.autotuner) for name in getattr(each, "values", ())}
        if entry.code != kernel.runner.live.code or not heuristics <= entry.heuristics.keys():
            raise InputError("its definition depends on the program; move it to a file of its own")
        for arguments, grids in calls:
            layouts = {name: each for name, each in arguments.items() if isinstance(each, Layout)}
            values = {name: arguments.get(name) for name in symbols.keys() & args.keys()}
            problems[engine.signature.problem(values, layouts)] = [*grids]
    except InputError as error:
        raise InputError(f"cannot export {kernel.name}: {error}".replace(f"{folder}/", "")) from None
    return problems


def _refuse_a_function(kernel: FoundKernel) -> None:
    if isinstance(kernel.runner.live, PlainFunction):
        raise InputError(
            f"cannot export {kernel.name}: descriptors cannot hold a function's host code; "
            "`kernelpick compile` writes its code objects"
        )


def _read_calls(kernel: FoundKernel, lines: Sequence[Any], target: Target | None) -> list[_Call]:
    live, tuner, fields, calls = kernel.runner.live, kernel.autotuner, kernel.spec.fields, dict[str, _Call]()
    if kernel.spec.templates[0].sources[None].kind != "triton":
        raise InputError("only a Triton launch has a grid to record; leave out --calls")
    hooks = {
        "pre_hook": tuner.user_defined_pre_hook or any(each.pre_hook for each in tuner.configs),
        "post_hook": tuner.user_defined_post_hook,
        "reset_to_zero": tuner.reset_to_zero,
    }
    for name in filter(hooks.get, hooks):
        raise InputError(f"it relies on its {name}, which descriptors cannot run")
    defaults = {name: each for name, each in _defaults(kernel).items() if name not in fields}
    for line in lines:
        if line["kernel"].get("code") != live.code:
            raise InputError(f"{line['place']} was recorded from other code; record again")
        recorded_on = TARGETS.get(line["launched"]["arch"], TARGETS["gfx942"])
        resolver, problem, options = kernel.recorded_case(line, target or recorded_on, PickOptions())
        if resolver.spec is not kernel.spec:
            raise InputError("its prune_configs_by makes configs of its own, which have no ids")
        call = replay(line, live, kernel.key)
        named = {**defaults, **call.named, **call.kwargs}
        given = {
            name: _argument(name, named[name]) for name in [*live.names, *sorted(named)] if name in named
        }
        grids = calls.setdefault(repr(given), _Call(given, {})).grids
        for variant in resolver.resolve(problem, options).variants:
            try:
                values = live.values(call.args, {**call.kwargs, **kernel.space.choice(variant).kwargs})
            except Exception as error:
                raise InputError(f"a heuristic fails without real tensors: {error!r}") from None
            if (grid := call.grid_for(values)) and grids.setdefault(variant, grid) != grid:
                raise InputError(f"{line['place']} has the arguments of an earlier call, and another grid")
        if not grids:
            raise InputError(f"{line['place']} has the grid of no variant that applies; record again")
    return [*calls.values()]


def _defaults(kernel: FoundKernel) -> dict[str, Any]:
    params = inspect.signature(kernel.runner.live.function).parameters.values()
    return {each.name: each.default for each in params if each.default is not each.empty}


def _argument(name: str, value: Any) -> Any:
    value = value.value if type(value).__name__ == "constexpr" else value
    if isinstance(value, torch.Tensor):
        return Layout.of(value)._replace(aligned=True, small=True)  # the engine sees these for itself
    if value is None or type(value) in (bool, int, str) or (type(value) is float and math.isfinite(value)):
        return value
    kind = value if type(value) is float else f"a {type(value).__name__}"
    raise InputError(f"the argument {name} is {kind}; descriptors pass tensors, finite numbers and strings")


def _declare(calls: Sequence[_Call]) -> tuple[dict[str, Any], list[Any], dict[str, str | None]]:
    """The symbols, the tensors, and each argument's formula. Any tensor may be both read and written."""
    symbols, tensors, args = dict[str, Any](), [], dict[str, str | None]()
    for name in dict.fromkeys(name for call in calls for name in call.arguments):
        values: list[Any] = [call.arguments.get(name) for call in calls]
        given = [each for each in values if each is not None]
        null = {"nullable": True, "default_value": None} if None in values else {}
        if len({each.rank if isinstance(each, Layout) else type(each) for each in given}) > 1:
            raise InputError(f"the argument {name} changes its type or rank between calls; record them apart")
        if not given:
            args[name] = None
        elif isinstance(given[0], Layout):
            args[name], dtype, shape = name, f"{name}_dtype", [f"{name}_{i}" for i in range(given[0].rank)]
            symbols |= {dim: {"type": "int", **null} for dim in shape} | {dtype: {"type": "dtype", **null}}
            use = {"access": "read_write", "optional": bool(null)}
            tensors.append({"name": name, "shape": shape, "dtype": dtype, **use})
        else:
            args[name], symbols[name] = f"problem.{name}", {"type": FIELD_TYPES[type(given[0])], **null}
            symbols[name] |= {"default_value": given[0]} if len(set(values)) == 1 else {}
            symbols[name] |= {"minimum": min(given)} if type(given[0]) is int and min(given) < 0 else {}
    return symbols, tensors, args


def _facts(arguments: Mapping[str, Any], args: Mapping[str, str | None]) -> Iterator[tuple[str, Value]]:
    """All that tells a call from any other, under the names that expressions read."""
    for name, formula in args.items():
        if isinstance(value := arguments.get(name), Layout):
            yield f"{name}.dtype", value.dtype
            for axis in range(value.rank):
                yield f"{name}.dims[{axis}]", value.dims[axis]
                yield f"{name}.strides[{axis}]", value.strides[axis]
        elif formula:
            yield f"{name}.dtype" if formula == name else formula, value


def _all(facts: Iterable[tuple[str, Value]]) -> Expr:
    """A test of these values. It is never null, which would hide the later rows of a table."""
    tests = (op("not_present", Ref(name)) if x is None else op("==", Ref(name), x) for name, x in facts)
    return op("value_or_default", op("and", True, *tests), False)


def _look_up(tables: Mapping[Expr, Sequence[tuple[Expr, Any]]], axis: int) -> Expr:
    """One axis of the grid. The first is null where no table has a row."""
    if axis and all(grid[axis] == 1 for rows in tables.values() for _, grid in rows):
        return Lit(1)
    cases: list[Expr] = []
    for call, rows in tables.items():
        cases += [call, op("if", *(part for test, grid in rows for part in (test, grid[axis])), None)]
    return op("if", *cases, None)


def _grid_table(variants: Sequence[Variant], grids: Mapping[Variant, Any]) -> list[tuple[Expr, Any]]:
    """A test for each grid, on only the fields that decide it."""
    fields = list(variants[0].env)
    rows = [(variant.env, grids.get(variant)) for variant in variants]

    def table(names: Sequence[str]) -> dict[tuple[Any, ...], None]:
        return dict.fromkeys((tuple((name, row[name]) for name in names), grid) for row, grid in rows)

    for field in [*fields]:
        fewer = table(others := [name for name in fields if name != field])
        fields = others if len(dict(fewer.keys())) == len(fewer) else fields
    return [(_all(key), grid) for key, grid in table(fields) if grid]


def _write(
    kernel: FoundKernel,
    folder: Path,
    symbols: Mapping[str, Any],
    tensors: Sequence[Any],
    grid: Mapping[str, Expr],
    args: Mapping[str, str | None],
    matchers: Mapping[str, tuple[str, Expr]],
) -> None:
    spec, params, objects = kernel.spec, kernel.runner.live.names, kernel.space._objects
    (template,) = spec.templates
    for (name, stored), value in objects.items():
        if name == "pre_hook" or type(stored) is not type(value):
            raise InputError(f"the field {name} has Python objects or mixed types, which no field can hold")

    def write(file: str, name: str, body: dict[str, Any], identity: object = None) -> str:
        identity = identity or uuid5(spec.id, file)
        write_json(folder / file, {"version": "1.0", "id": str(identity), "name": name, **body})
        return str(identity)

    def matcher(file: str, name: str, rule: Expr) -> str:
        scope = "graph" if all(ref.startswith("device.") for ref in rule.refs) else "kernel"
        return write(f"{file}.umd.json", name, {"scope": scope, "criteria": rule.to_json()})

    fields = [
        {"name": name, "type": each.type, "nullable": True, "default_value": None}
        | ({"changes_sum_order": True} if each.changes_sum_order else {})
        for name, each in spec.fields.items()
    ]
    batch = {name: {"batch": True} for name, each in spec.signature.symbols.items() if each.batch}
    problem = [{"name": name, **each, **batch.get(name, {})} for name, each in symbols.items()]
    constants: dict[str, Any] = {name: f"kernel.{name}" for name in spec.fields if name in params}
    for name, default in _defaults(kernel).items():
        if name in constants and (name, None) not in objects:  # null then means that a config leaves it out
            constants[name] = op("value_or_default", Ref(constants[name]), _argument(name, default)).to_json()
    options = {name: f"kernel.{name}" for name in spec.fields} | {**args}
    launch = {
        "name": "main",
        "grid": {axis: size.to_json() for axis, size in grid.items()},
        "args": {name: each for name, each in args.items() if name in params},
        "constants": constants,
        "options": {name: each for name, each in options.items() if name not in params},
    }
    kind = "gluon" if getattr(kernel.runner.live, "gluon", False) else template.sources[None].kind
    source = {"kind": kind, "source": "kernels.py", "entry": template.name}
    ukd = {"kernel_source": source, **_space(template), "provenance": {"kernel": spec.name}}
    ued = {
        "metadata": write("fields.kmd.json", "fields", {"fields": fields}),
        "problem": problem,
        "tensors": tensors,
    }
    wiring = {
        "engine": write("engine.ued.json", ":".join(map(slug, spec.name.split(":", 1))), ued),
        "dispatch": write("launch.udd.json", "launch", {"launches": [launch]}),
        "matchers": [matcher(file, *rule) for file, rule in matchers.items()],
        "kernelDescriptors": [write("template.ukd.json", template.name, ukd, template.id)],
    }
    write("pack.kdp.json", template.name, wiring)


def _space(template: Template) -> dict[str, Any]:
    enum = {name: values for block in template.blocks for name, values in block.items() if len(values) > 1}
    entries = [
        {
            name: values[0]
            for name, values in block.items()
            if len(values) == 1 and (values[0] is not None or name in enum)
        }
        for block in template.blocks
    ]
    constraints = [each.to_json() for each in template.constraints]
    return {"enum": enum, "grid_variants": entries, "constraints": constraints}


def _definitions(function: Any) -> str:
    """The statements of a kernel's file that its definition needs, without its autotuner or the program."""
    body = ast.parse(Path(function.__code__.co_filename).read_bytes()).body
    for node in (node for statement in body for node in ast.walk(statement)):
        if isinstance(node, ast.FunctionDef):
            names = {each: ast.unparse(each).partition("(")[0] for each in node.decorator_list}
            node.decorator_list = [
                each for each in names if not names[each].endswith(("autotune", "template"))
            ]
        elif isinstance(node, ast.ImportFrom) and node.level:
            relative = "." * node.level + (node.module or "")
            node.module, node.level = resolve_name(relative, function.__globals__["__package__"]), 0
    return "\n\n".join(map(ast.unparse, definitions(body, [function.__name__]))) + "\n"
