"""The cache and the bundles that the settings name, and what a bundle holds for an engine."""

import math
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from kernelpick import settings
from kernelpick.cache import Bundle, Cache
from kernelpick.cache.store import SIZE_LIMIT
from kernelpick.jit.backend import compiler_versions
from kernelpick.variants.engine import EngineSpec
from kernelpick.variants.errors import InputError, warn
from kernelpick.variants.target import Target, stored_target
from kernelpick.variants.template import Metadata

_cache = cache(Cache)
SCORER = "scorer"  # a folder of the bundle


def binary_cache() -> Cache:
    limit = settings.cache_size()
    return _cache(settings.cache_dir(), SIZE_LIMIT if limit is None else limit)


def timings_cache() -> Cache:
    """The times of first calls. None is evicted, since measuring again may choose another winner."""
    return _cache(settings.data_dir(), math.inf, "timings")


def scorer_dir() -> Path:
    return settings.cache_dir() / "scorer"


def bundles() -> tuple[Bundle, ...]:
    """The bundles in use. One that cannot be opened is a warning, or an error if compiling is forbidden."""
    return _bundles(settings.bundle_dirs(), settings.may_compile())


@cache
def _bundles(folders: tuple[Path, ...], may_compile: bool) -> tuple[Bundle, ...]:
    opened = []
    for folder in folders:
        try:
            opened.append(Bundle(folder))
        except InputError as error:
            if not may_compile:
                raise type(error)(f"KERNELPICK_BUNDLE: {error}") from None
            warn(f"ignoring a part of KERNELPICK_BUNDLE: {error}")
    return tuple(opened)


class Bundled(NamedTuple):
    """One engine's part of a bundle."""

    target: Target  # to pick and lower for
    models: Sequence[Path]
    winners: Sequence[Path]
    rejected: Sequence[Metadata]
    general: Path | None  # the general model that chose the leaders to time


def bundled(engine: EngineSpec, target: Target, code: str | None) -> Bundled | None:
    """The engine's part of the first bundle that has it for this arch, preferring this compiler and GPU."""
    found = [
        (bundle, part, stored_target(part["target"]))
        for bundle in bundles()
        for part in bundle.about["engines"]
        if (part["id"], part["target"]["arch"], part.get("code")) == (str(engine.id), target.arch, code)
    ]
    if not found:
        return None

    def misfit(each: tuple[Bundle, Any, Target]) -> tuple[object, ...]:
        _, part, theirs = each
        stale = any(compiler_versions().get(kind) != version for kind, version in part["compilers"].items())
        return stale, theirs != target, not _can_pass_for(target, theirs), -theirs.cu_count

    bundle, part, theirs = min(found, key=misfit)
    return Bundled(
        theirs if _can_pass_for(target, theirs) else target,
        [bundle.path(name) for name in part["models"]],
        [bundle.path(name) for name in part.get("winners", ())],
        part["rejected"],
        bundle.path(part["general"]) if "general" in part else None,
    )


def scorer_to_load() -> Path:
    """A bundle's scorer folder if it has a library for this kind of machine, or else the cache's."""
    if not (folders := [bundle.path(SCORER) for bundle in bundles()]):
        return scorer_dir()
    from kernelpick.heuristics.scorer.library import built_in

    return next(filter(built_in, folders), scorer_dir())


def _can_pass_for(ours: Target, theirs: Target) -> bool:
    """A kernel may count on its programs all running at once, so a GPU with less of anything cannot."""
    limits = ("cu_count", "lds_size", "lds_per_cu", "max_threads")
    roomy = all(getattr(ours, name) >= getattr(theirs, name) for name in limits)
    return roomy and ours.warp_size == theirs.warp_size
