"""Listing, verifying, clearing and warming the cache and bundles."""

import re
import shutil
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from kernelpick import settings
from kernelpick.cache import Bundle
from kernelpick.cache.files import bytes_in
from kernelpick.cache.store import FORMAT
from kernelpick.heuristics.general.model import load_general
from kernelpick.heuristics.scorer.library import damaged_in
from kernelpick.jit.backend import Binary, CompileError, backend, compiler_versions, is_supported
from kernelpick.jit.compiler import decode, read_key
from kernelpick.jit.device import current_device
from kernelpick.runtime import stores
from kernelpick.runtime.compiling import guarding_triton
from kernelpick.runtime.models import describe_general, general_path
from kernelpick.runtime.timings import TIMINGS
from kernelpick.variants.errors import InputError


def chosen_bundles(folders: Sequence[Path] | None) -> list[Bundle]:
    return [Bundle(folder) for folder in folders or settings.bundle_dirs()]


def list_stores(folders: Sequence[Path] | None) -> list[dict[str, Any]]:
    """Summarise these bundles or, with none, the cache and the bundles in use."""
    found = []
    if not folders:
        binaries, timings = stores.binary_cache(), stores.timings_cache()
        measured = sum(key.startswith(f'["{TIMINGS}"') for key, _ in timings.items())
        other_formats = [
            f"{each} has cache format {each.name[1:]}, and this kernelpick uses {FORMAT}; it is left alone"
            for each in sorted(settings.cache_dir().glob("v*"))
            if each.name[1:].isdecimal() and int(each.name[1:]) != FORMAT
        ]
        found += [
            _summary("binaries", binaries.folder, binaries.items(), other_formats, binaries.limit),
            _summary("timings", timings.folder, (), [f"problems measured: {measured:,}"]),
        ]
        if installed := sorted(general_path("*").parent.glob("*.json")):
            found.append(
                _summary("general models", installed[0].parent, (), [*map(_general_note, installed)])
            )
    for bundle in chosen_bundles(folders):
        engines = [*map(_engine_note, bundle.about["engines"])]
        found.append(_summary("bundle", bundle.folder, bundle.items(), engines))
    return found


def _engine_note(part: dict[str, Any]) -> str:
    where = "{name} on {target[arch]} ({target[product]})".format(**part)
    if part["models"]:
        return f"{where}, with its model"
    return f"{where}, by the {'general model' if 'general' in part else 'prior'}"


def _general_note(file: Path) -> str:
    try:
        return f"{file.stem}: {describe_general(load_general(file))}"
    except InputError as error:
        return str(error)


def cache_faults(*, mend: bool) -> list[str]:
    faults = [*stores.binary_cache().verify(mend=mend), *stores.timings_cache().verify(mend=mend)]
    for file in damaged_in(stores.scorer_dir()):
        faults.append(f"{file} is damaged")
        if mend:
            file.unlink(missing_ok=True)
    return faults


def bundle_faults(bundle: Bundle) -> list[str]:
    faults = list(bundle.faults)
    for kind, theirs in sorted({(each["kind"], each["compiler"]) for each in bundle.about["kernels"]}):
        version = compiler_versions().get(kind)
        ours = (
            backend(kind).build() if version and is_supported(kind, version) else version or "not installed"
        )
        if ours != theirs:
            faults.append(
                f"{bundle.folder} was built for another compiler: {kind} {theirs}, and this is {ours}"
            )
    return faults


def clear_cache(*, timings: bool) -> int:
    """Returns the bytes freed."""
    caches = [stores.binary_cache(), *([stores.timings_cache()] if timings else [])]
    folders = [stores.scorer_dir(), *(cache.folder for cache in caches)]
    before = sum(map(bytes_in, folders))
    for cache in caches:
        cache.clear()
    for each in stores.scorer_dir().glob("*"):  # by name, in case the cache was given a folder in use
        if re.fullmatch(r"scorer-\w+\.so|tmp\w{8}", each.name):
            shutil.rmtree(each) if each.is_dir() else each.unlink()
    return before - sum(map(bytes_in, folders))


def _summary(
    kind: str,
    folder: Path,
    entries: Iterable[tuple[str, bytes]],
    notes: list[str],
    limit: float | None = None,
) -> dict[str, Any]:
    sizes = defaultdict(list)
    for key, entry in entries:
        sizes[_row(key, entry)].append(len(entry))
    contents = [
        {"kernel": kernel, "arch": arch, "compiler": compiler, "count": len(each), "bytes": sum(each)}
        for (kernel, arch, compiler), each in sorted(sizes.items())
    ]
    whole = {"kind": kind, "folder": str(folder), "bytes": bytes_in(folder), "limit": limit}
    return whole | {"contents": contents, "notes": notes}


def _row(key: str, entry: bytes) -> tuple[str, ...]:
    if (parts := read_key(key)) is None:
        return "(other)", "", ""
    result, (kind, build, arch) = decode(entry), parts
    return "(refused)" if isinstance(result, str) else result.name, arch, f"{kind} {build}"


def warm_launchers(folders: Sequence[Path] | None) -> tuple[int, str]:
    """Load each binary, so that Triton builds its C launcher. Returns their number, and Triton's cache."""
    bundles, device = chosen_bundles(folders), current_device()
    if device is None or device.interpreted:
        raise InputError(
            "Triton builds its launchers against the GPU's driver; run this where there is a GPU"
        )
    from kernelpick.jit.triton_backend.launch import build_launchers
    from kernelpick.jit.triton_backend.own_cache import folder

    ours, loaded = ("triton", backend("triton").build(), device.target.arch), 0
    for key, entry in (each for bundle in bundles for each in bundle.items()):
        if read_key(key) == ours and isinstance(binary := decode(entry), Binary):
            with guarding_triton(), suppress(CompileError):  # it does not fit, and will be passed over
                build_launchers(binary)
                loaded += 1
    if not loaded:
        raise InputError(
            f"no bundle has a binary for {device.target.arch} and this Triton; name one that has"
        )
    return loaded, str(folder())
