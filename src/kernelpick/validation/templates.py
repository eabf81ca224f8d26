"""Checking templates: their kernels exist, their launches bind every parameter, and they have variants."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import product

import numpy as np

from kernelpick.validation.signatures import KernelParameters, SourceReader
from kernelpick.variants.catalog import Catalog, ExprMatcher
from kernelpick.variants.descriptors.files import Place
from kernelpick.variants.descriptors.folder import Folder
from kernelpick.variants.descriptors.hipdnn.parts import DeclarativeDispatch
from kernelpick.variants.descriptors.parts import COMPILED_KINDS, build_sources
from kernelpick.variants.descriptors.schema import Ukd
from kernelpick.variants.dispatch import ExprDispatch, LaunchFormula, TensorDescriptorFormula
from kernelpick.variants.engine import EngineSpec, Pack
from kernelpick.variants.errors import InputError, closest, listing, suggest
from kernelpick.variants.expr import Expr, op
from kernelpick.variants.target import TARGETS, Target
from kernelpick.variants.template import COMPILER_OPTIONS, Source, Template

# A compiler's options depend on its version and the arch, so only a near miss of a usual one is a fault.
_NEAR = 0.8
_MOST_POINTS = 1_000_000  # of a template whose options are checked on every target
# Triton's options that the other vendor's back end lacks.
_ONLY = {
    "amd": {"waves_per_eu", "matrix_instr_nonkdim", "kpack", "schedule_hint", "allow_flush_denorm"}
    | {"llvm_fn_attrs", "wgp_cu_mode"},
    "nvidia": {"maxnreg", "launch_pdl", "ptx_options", "ptx_version", "enable_reflect_ftz", "ir_override"}
    | {"clc", "min_shared_mem", "sched4reg", "warp_size"},
}
_SHARED = {"num_warps", "num_stages", "num_ctas", "enable_fp_fusion", "debug", "sanitize_overflow"} | {
    "launch_cooperative_grid",
    "default_dot_input_precision",
    "max_num_imprecise_acc_default",
    "instrumentation_mode",
}
_FLYDSL = {"num_warps", "num_stages", "waves_per_eu", "fast_fp_math", "unsafe_fp_math"}


def check_kernels(engine: EngineSpec, places: Mapping[object, Place], ued: Place) -> None:
    reader = SourceReader(engine.folder)
    if engine.host:
        with (ued / "host").blamed():
            reader.module(engine.host)
    absent = []
    for pack in engine.packs:
        checked = set()
        for name, source in (item for template in pack.templates for item in template.sources.items()):
            if source.kind not in COMPILED_KINDS:
                absent += [] if os.path.exists(source.path) else [source.path.name]  # noqa: PTH110
            elif (key := (name, source.kind, source.path, source.entry)) not in checked:
                checked.add(key)
                kernel = reader.kernel(source, places[source])
                if kernel and isinstance(pack.dispatch, ExprDispatch):
                    _check_dispatch(pack.dispatch, places[pack.dispatch], name, source, kernel)
        if isinstance(pack.dispatch, ExprDispatch) and not isinstance(pack.dispatch, DeclarativeDispatch):
            for index, launch in enumerate(pack.dispatch.launches):
                _check_options(pack, launch, places[pack.dispatch] / "launches" / index / "options")
    if absent:
        ued.report(
            f"hipDNN will need these files, which are absent: {listing(dict.fromkeys(absent))}", "note"
        )


def check_sources(folder: Folder) -> None:
    """Check only each kernel's file and entry, for when its engine or pack cannot be built."""
    reader = SourceReader(folder.real_root)
    for found in folder.all(Ukd):
        for source in build_sources(folder, found.descriptor, found.place).values():
            if source.kind in COMPILED_KINDS:
                reader.kernel(source, folder.places[source])


def _check_dispatch(
    dispatch: ExprDispatch, udd: Place, name: str | None, source: Source, kernel: KernelParameters
) -> None:
    for index, launch in enumerate(dispatch.launches):
        if name not in (None, launch.name):
            continue
        if isinstance(dispatch, DeclarativeDispatch):
            place, fix = udd / "args_signature", "add an argument of that name"
            given = {arg: place / position / "name" for position, arg in enumerate(launch.args)}
        else:
            place, fix = udd / "launches" / index, "add it to 'args' or 'constants'"
            given = _arguments(launch, place)
        where = f"{source.path.name}:{source.entry}"
        unfilled = [each for each in kernel.required if each not in given and each not in launch.names]
        with place.blamed():
            launch.by_name(() if kernel.opaque else kernel.required)
        for each in (each for each in kernel.defaulted if each in launch.names and each not in given):
            place.report(f"the parameter {each!r} of {where} keeps its default; to bind it, {fix}", "note")
        for extra in (each for each in given if each not in kernel.params):
            meant = closest(extra, [each for each in kernel.required if each not in given])
            given[extra].report(
                f"{where} has no parameter {extra!r}; {suggest(extra, [meant] if meant else kernel.params)}"
            )
            unfilled = [each for each in unfilled if each != meant]
        for each in unfilled:
            if kernel.opaque:
                place.report(f"only a decorator of {where} can fill its parameter {each!r}", "note")
            else:
                place.report(f"nothing fills the parameter {each!r} of {where}; {fix}")
        for option in launch.options:
            if option not in COMPILER_OPTIONS and (meant := closest(option, COMPILER_OPTIONS, _NEAR)):
                (place / "options" / option).report(f"unknown option {option!r}; did you mean {meant!r}?")


def _check_options(pack: Pack, launch: LaunchFormula, place: Place) -> None:
    """Note each option that some variant sets on a known target whose compiler lacks it."""
    rules = [launch.when, *(each.criteria for each in pack.matchers if isinstance(each, ExprMatcher))]
    for option, value in launch.options.items():
        if not _is_static(value) or (
            option not in COMPILER_OPTIONS and closest(option, COMPILER_OPTIONS, _NEAR)
        ):
            continue
        conditions = [op("present", value), *filter(_is_static, rules)]
        for template, target in product(pack.templates, TARGETS.values()):
            source = template.sources.get(launch.name) or template.sources.get(None)
            known = _FLYDSL if source and source.kind == "flydsl" else _SHARED | _ONLY[target.vendor]
            if option not in known and _has_variant(template, target, conditions):
                (place / option).report(
                    f"the compiler for {target.arch} has no option {option!r}, so the kernel fails there; "
                    "make the option null on such targets, or list the pack's 'arch'",
                    "note",
                )
                break


def _is_static(expr: Expr) -> bool:
    return all(ref.startswith(("kernel.", "device.")) for ref in expr.refs)


def _has_variant(template: Template, target: Target, conditions: Sequence[Expr]) -> bool:
    if not (template.blocks and template.runs_on(target.arch) and template.points <= _MOST_POINTS):
        return False
    judged = replace(template, constraints=tuple(filter(_is_static, template.constraints)))
    return bool(Catalog.expand([judged], target.env).where(conditions, target.env).any())


def _arguments(launch: LaunchFormula, place: Place) -> dict[str, Place]:
    return {
        name: place / ("tensor_descriptors" if isinstance(arg, TensorDescriptorFormula) else "args") / name
        for name, arg in launch.args.items()
    } | {name: place / "constants" / name for name in launch.constants}


def check_spaces(engine: EngineSpec, places: Mapping[object, Place], *, distinct: bool) -> int | None:
    """Report empty templates and count the variants. With `distinct`, hipDNN's kernels must differ."""
    templates = [each for each in engine.templates if each.blocks]  # the others' faults are known
    if not templates:
        return 0
    try:
        catalog = Catalog.expand(templates, {})
    except InputError as error:
        largest = max(templates, key=lambda each: each.points)
        places[largest].report(str(error), "note" if (engine.folder / "models").is_dir() else "fault")
        return None
    counts = np.bincount(catalog.template_rows, minlength=len(templates))
    for template, count in zip(templates, counts, strict=True):
        if not count or not _has_a_target(template):
            (places[template] / "constraints").report(
                f"no variant is left of {template.points:,}{', on any known target' if count else ''}; "
                "loosen the constraints, and see that each gives true or false"
            )
    if distinct:
        _check_distinct(templates, places)
    return len(catalog)


def _has_a_target(template: Template) -> bool:
    """Whether a known target has a variant. Compiler versions are ignored, so that all machines agree."""
    kept = [
        each for each in template.constraints if not any(ref.startswith("compiler.") for ref in each.refs)
    ]
    if not any(ref.startswith("device.") for each in kept for ref in each.refs):
        return True
    judged = [replace(template, constraints=tuple(kept))]
    targets = {target for target in TARGETS.values() if template.runs_on(target.arch)}
    return not targets or any(len(Catalog.expand(judged, target.env)) for target in targets)


def _check_distinct(templates: Sequence[Template], places: Mapping[object, Place]) -> None:
    """hipDNN drops an engine in which two kernels have the same metadata."""
    seen: dict[object, Template] = {}
    for template in templates:
        if not (template.expands or any(each.kind in COMPILED_KINDS for each in template.sources.values())):
            first = seen.setdefault((frozenset(template.arch), *template.blocks[0].values()), template)
            if first is not template:
                message = f"{places[first]} has the same values; add a field that tells the two apart"
                (places[template] / "metadata").report(message)
