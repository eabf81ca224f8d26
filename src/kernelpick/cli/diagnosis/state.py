"""Checks of what is kernelpick's own: its settings, its cache and its models."""

import os
import sqlite3
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

from kernelpick import registry, settings
from kernelpick.cache import Cache
from kernelpick.cli.diagnosis.finding import Finding
from kernelpick.heuristics.shortlisted import Shortlisted
from kernelpick.heuristics.storage import load_model
from kernelpick.jit.backend import context_of
from kernelpick.models import installed_path, shipped_path, staleness
from kernelpick.runtime import Engine
from kernelpick.variants.descriptors import load_engine
from kernelpick.variants.engine import EngineSpec
from kernelpick.variants.errors import InputError
from kernelpick.variants.target import TARGETS


def check_settings() -> Iterator[Finding]:
    try:
        settings.compile_timeout()
        settings.mode()
        for folder in registry.shipped().values():
            Engine(load_engine(folder))  # reads the pins and the limits
    except InputError as error:
        yield Finding("settings", "problem", str(error), "correct that variable, or unset it")


def check_cache() -> Iterator[Finding]:
    """A fault here is only a note, since kernels are then compiled again in every process."""
    root = settings.cache_dir()
    database = Cache(root).folder / "cache.db"
    try:
        _try_writing(database)
    except OSError as error:
        found = f"{root} cannot be written ({error.strerror}), so every process compiles again"
        yield Finding("cache", "note", found, "set KERNELPICK_CACHE_DIR to a folder that you can write")
        return
    if not database.exists():
        yield Finding("cache", "ok", f"{root} is empty, and can be written")
    elif damage := _damage(database):
        found = f"{root} cannot be read ({damage}), so every process compiles again"
        yield Finding("cache", "note", found, f"delete {database.parent}")
    else:
        yield Finding("cache", "ok", f"{root} can be read and written")


def _try_writing(file: Path) -> None:
    folder = next(each for each in file.parents if os.path.lexists(each))
    with tempfile.TemporaryFile(dir=folder, buffering=0) as scratch:
        scratch.write(b"\0")
    # Opening the database would do, but closing it again drops this process's SQLite locks.
    if file.exists() and not os.access(file, os.W_OK):
        raise PermissionError(0, f"{file.name} is read-only")


def _damage(database: Path) -> str | None:
    try:
        # As immutable, so that SQLite makes no journal beside it.
        with closing(sqlite3.connect(f"{database.absolute().as_uri()}?immutable=1", uri=True)) as link:
            (verdict,) = link.execute("PRAGMA quick_check(1)").fetchone()
    except sqlite3.Error as error:
        return str(error)
    return None if verdict == "ok" else "its database is damaged"


def check_models(gpu: Mapping[str, Any] | None) -> Iterator[Finding]:
    """For the GPU's arch, or for every known one if there is no GPU."""
    archs = [gpu["arch"]] if gpu else sorted({target.arch for target in TARGETS.values()})
    for name, folder in registry.shipped().items():
        engine, bare = load_engine(folder), []
        for arch in archs:
            places = {"installed": installed_path(engine, arch), "shipped": shipped_path(engine, arch)}
            present = {kind: path for kind, path in places.items() if os.path.lexists(path)}
            for kind, path in present.items():
                state, sound = _state_of(engine, path, arch, gpu)
                found = f"the {kind} model for {arch} is {state}"
                yield Finding(name, "ok", found) if sound else Finding(name, "note", found, _sweep(name))
            if not present:
                bare.append(arch)
        if bare:
            yield Finding(name, "note", f"no model for {', '.join(bare)}, so the prior picks", _sweep(name))


def _state_of(engine: EngineSpec, path: Path, arch: str, gpu: Mapping[str, Any] | None) -> tuple[str, bool]:
    """In words, and whether all is well."""
    try:
        model = load_model(path)
        if model.target.arch != arch:
            raise InputError(f"{path} was measured on {model.target.arch}")
        Shortlisted(model, engine, context_of(model.target))
    except (InputError, OSError) as error:
        return f"damaged, and ignored: {error}", False
    doubts, theirs = [], model.target
    if gpu and (theirs.product, theirs.cu_count) != (gpu["product"], gpu["cu_count"]):
        doubts.append(f"borrowed from {theirs.product} with {theirs.cu_count} compute units")
    if reason := staleness(engine, model):
        doubts.append(f"stale, but still used: {reason}")
    return " and ".join(doubts) or f"present, from {theirs.product}", not doubts


def _sweep(engine: str) -> str:
    return f"run `kernelpick sweep {engine}` on that GPU"
