"""Where an engine's models are, and whether they still hold."""

import glob
import hashlib
import json
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from itertools import chain, combinations
from pathlib import Path
from typing import TypeAlias

from kernelpick import settings
from kernelpick.heuristics.general.model import SHIPPED, GeneralModel, load_general
from kernelpick.heuristics.model import Model
from kernelpick.heuristics.pick.full import BoundModel
from kernelpick.heuristics.storage import INDEX, load_model
from kernelpick.jit.backend import INTERPRETER, compiler_versions, context_of, interpreting
from kernelpick.variants.descriptors.files import read_json
from kernelpick.variants.engine import EngineSpec
from kernelpick.variants.errors import InputError, warn, warn_once
from kernelpick.variants.limits import load_json, read_bytes
from kernelpick.variants.target import Target

_TOP = "kernels in ."
_Texts: TypeAlias = Sequence[tuple[Path, bytes]]  # of files, in a fixed order, each after its pack's folder


def installed_path(engine: EngineSpec | str, arch: str) -> Path:
    """Where a sweep installs a model. The names are sanitised, so they cannot lead out of the folder."""
    name = engine if isinstance(engine, str) else engine.name
    safe = (re.sub(r"[^\w.+-]|^\.", "-", part) for part in (name, arch))
    return settings.model_dir().joinpath(*safe)


def shipped_path(engine: EngineSpec, arch: str) -> Path:
    return engine.folder / "models" / arch


def model_paths(engine: EngineSpec, arch: str) -> list[Path]:
    """The installed model, then the one that the engine ships. A folder that cannot be searched has none."""
    return list(filter(os.path.exists, (installed_path(engine, arch), shipped_path(engine, arch))))


def paths_for_picks(engine: EngineSpec, arch: str) -> list[Path]:
    """`model_paths`, with a warning if an installed model may have been meant."""
    for fault in () if os.path.lexists(installed_path(engine, arch)) else misplaced_models([engine]):
        warn_once(fault, fault)
    return model_paths(engine, arch)


def load_models(engine: EngineSpec, target: Target, paths: Sequence[Path]) -> dict[Path, BoundModel]:
    """Load the models. A bad one is left out with a warning."""
    for what in () if engine.signature.refusal else engine.hipdnn_heuristics:
        warn(f"{engine.name}: only hipDNN can run {what}, so it does not rank here")
    models = {}
    for path in paths:
        try:
            models[path] = open_model(engine, path, target.arch, target)
        except (InputError, OSError) as error:
            warn(f"ignoring the model {path} for {engine.name}: {error}")
    return models


def open_model(engine: EngineSpec, path: Path, arch: str, target: Target | None = None) -> BoundModel:
    """Load a model for picks on `target`, or else on the GPU that it was measured on."""
    model = load_model(path)
    if model.target.arch != arch:
        raise InputError(f"it was measured on {model.target.arch}")
    return BoundModel(model, engine, context_of(target or model.target))


def general_path(arch: str) -> Path:
    """Where `calibrate` installs a general model."""
    return installed_path("general", f"{arch}.json")


def general_model(target: Target, bundled: Path | None = None) -> GeneralModel:
    return find_general(target.arch, bundled)[1]


def find_general(arch: str, bundled: Path | None = None) -> tuple[Path, GeneralModel]:
    """A bundle's or the installed one, or else the one that is shipped for the arch, or else the H100's."""
    own = bundled or general_path(arch)
    if bundled or os.path.lexists(own):
        try:
            return own, _load_general(own, own.stat().st_mtime_ns)
        except (InputError, OSError) as error:
            warn_once(own, f"ignoring the general model: {error}")
    shipped = SHIPPED / f"{arch}.json"
    shipped = shipped if shipped.exists() else SHIPPED / "sm_90.json"
    return shipped, _load_general(shipped, 0)


def describe_general(model: GeneralModel) -> str:
    return f"from {model.origin.get('device')}, with Triton {model.origin.get('triton')}"


@cache
def _load_general(file: Path, changed: int) -> GeneralModel:
    return load_general(file)


def misplaced_models(engines: Sequence[EngineSpec]) -> Iterator[str]:
    """A message for a models folder that is missing, and for each model that lies where no pick looks."""
    root = settings.model_dir()
    if root != settings.data_dir() / "models" and not os.path.isdir(root):  # noqa: PTH112 (Path's may raise)
        yield f"KERNELPICK_MODEL_DIR is {root}, which is not a folder; correct it, or create the folder"
    names = {alias: each.name for each in engines for alias in (each.name, each.name.rpartition(":")[2])}
    places: dict[Path, Path] = {}
    for each in engines:
        places |= {path: shipped_path(each, arch) for path, _, arch in _models_in(each.folder / "models", 1)}
    for path, engine, arch in _models_in(root, 3):
        # A model that was fitted to a plain table does not name its engine.
        owner = engine or names.get(path.parent.name) or names.get(path.name)
        folder = path.parent if path.parent.parent == root else root / "ENGINE"
        places[path] = installed_path(owner, arch) if owner else folder / arch
    for path, place in places.items():
        if not os.path.lexists(place):
            yield f"no pick looks for a model in {path}; move it to {place}"


@cache
def _models_in(root: Path, depth: int) -> list[tuple[Path, str | None, str]]:
    """The folder, engine and arch of each model down to this depth. A process looks once."""
    found = []
    for level in range(depth + 1) if os.path.lexists(root) else ():
        for file in sorted(glob.glob("*/" * level + INDEX, root_dir=root)):  # noqa: PTH207 (it skips hidden folders)
            with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
                index = load_json(read_bytes(root / file))
                found.append(((root / file).parent, index["origin"].get("engine"), index["target"]["arch"]))
    return [each for each in found if each[0].suffix != ".refused"]


def origin_of(
    engine: EngineSpec, arch: str, device: str, versions: Mapping[str, str | None]
) -> dict[str, str]:
    """What a sweep's timings, and so its model, depend on."""
    native = [template for template in engine.templates if template.runs_on(arch)]
    used = {"torch", *(source.kind for template in native for source in template.sources.values())}
    digests = next(_kernel_digests(engine))
    origin = {"engine": engine.name, "engine_id": str(engine.id), **digests, "device": device}
    return origin | {name: each for name, each in versions.items() if each and name in used}


def staleness(engine: EngineSpec, model: Model) -> str | None:
    """Why the model's timings may no longer hold, if they may not."""
    reasons = [compiler_staleness(model)]
    if model.origin.get("device") == INTERPRETER and not interpreting():
        reasons.append("it was timed in Triton's interpreter, and not on a GPU")
    if _sources_changed(engine, model.origin):
        reasons.append("the kernels' source has changed since it was measured")
    return "; ".join(filter(None, reasons)) or None


def compiler_staleness(model: Model) -> str | None:
    reasons = [
        f"it was measured with {kind} {model.origin[kind]}, and this is {version}"
        for kind, version in compiler_versions().items()
        if version and model.origin.get(kind, version) != version
    ]
    return "; ".join(reasons) or None


def source_digests(engine: EngineSpec) -> list[str]:
    """The digests that the engine's measurements may be stored under. New ones go under the first.

    Those that it had before it gained a pack's folder or two are among them.
    """
    root, found = engine.folder, []
    for texts in _kernel_texts(engine):
        folders = sorted({folder for folder, _ in texts} - {root})
        for added in chain.from_iterable(combinations(folders, count) for count in range(3)):
            found.append(_digests(root, [each for each in texts if each[0] not in added])["kernels"])
    return list(dict.fromkeys(found))


def _sources_changed(engine: EngineSpec, origin: Mapping[str, str]) -> bool:
    """A pack that was added in a folder of its own leaves a model as it was."""
    return "kernels" in origin and sources_differ(origin, _kernel_digests(engine))


def sources_differ(origin: Mapping[str, str], digests: Iterable[Mapping[str, str]]) -> bool:
    """Whether each of `digests` has changed a folder that `origin` was measured with."""
    measured = {_TOP: origin["kernels"], **origin}
    return all(
        any(
            measured.get(key, digest) != digest
            for key, digest in now.items()
            if key.startswith("kernels in ")
        )
        for now in digests
    )


def _kernel_digests(engine: EngineSpec) -> Iterator[dict[str, str]]:
    return (_digests(engine.folder, texts) for texts in _kernel_texts(engine))


def _kernel_texts(engine: EngineSpec) -> Iterator[_Texts]:
    """The dispatches, and the files that the kernels reach.

    Release 0.1 took every Python file in the folder, as this Python unparses it. Those follow, if they cover
    the kernels.
    """
    root = engine.folder
    sources = (each for template in engine.templates for each in template.sources.values())
    from kernelpick.jit.imports import reached_files

    reached = reached_files(root, {(each.path, each.entry) for each in sources if each.path.suffix == ".py"})
    dispatches = {file: file for file in root.rglob("*.udd.json")}
    yield _texts(root, reached | dispatches)
    every = {file: file for file in root.rglob("*.py") if file != engine.host}
    if reached.keys() <= every.keys():
        yield _texts(root, every | dispatches, portable=False)


def _texts(root: Path, owners: Mapping[Path, Path], *, portable: bool = True) -> _Texts:
    """Each file counts for the pack folder of its owner."""
    packs = {root, *(file.parent for file in root.rglob("*.kdp.json"))}
    texts = {file: _normalised(file, portable) for file in owners}
    return [
        (next((each for each in owners[file].parents if each in packs), root), texts[file])
        for file in sorted(owners, key=lambda file: (owners[file], owners[file] != file, texts[file]))
    ]


def _digests(root: Path, texts: _Texts) -> dict[str, str]:
    """One digest overall, and one for each pack folder."""
    digests = defaultdict(hashlib.sha256, {"kernels": hashlib.sha256(), _TOP: hashlib.sha256()})
    for folder, text in texts:
        digests["kernels"].update(text)
        digests[f"kernels in {folder.relative_to(root)}"].update(text)
    return {key: digest.hexdigest()[:16] for key, digest in digests.items()}


def _normalised(file: Path, portable: bool) -> bytes:
    from kernelpick.jit.imports import normalised

    if file.suffix != ".json":
        return normalised(file, portable=portable)
    try:
        return json.dumps(read_json(file), sort_keys=True).encode()
    except (ValueError, OSError):
        return b"unreadable"
