"""Models on disk: a folder of JSON and arrays, with each stage described as a hipDNN heuristic (UHD)."""

import hashlib
import io
import json
import os
import zipfile
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any
from uuid import UUID, uuid5

import numpy as np

from kernelpick.cache.files import current, file_lock, names_in, replace_folder, try_writing
from kernelpick.heuristics.model import Metadata, Model, Ranker
from kernelpick.variants.descriptors.files import format_json
from kernelpick.variants.errors import InputError, check_format, refusing_unwritable
from kernelpick.variants.expr import parse
from kernelpick.variants.limits import check_size, load_json, read_bytes
from kernelpick.variants.target import stored_target

FORMAT = 1
INDEX, SHORTLIST, WEIGHTS = "model.json", "shortlist.json", "ranker.npz"
FILTER_ROLE, RANKER_ROLE = "predict_applicable_kernels", "sort_kernel_catalog"

_FILTER, _RANKER = f"{FILTER_ROLE}.uhd.json", f"{RANKER_ROLE}.uhd.json"
_PARTS = (_FILTER, SHORTLIST, _RANKER, WEIGHTS)
_INPUT_ARRAYS = ("low", "high", "mean", "scale")


def save_model(model: Model, folder: Path) -> None:
    """Writes the folder atomically. It may replace a model, and nothing else."""
    with replace_folder(folder, lambda: check_destination(folder)) as draft:
        for name, data in _encode(model).items():
            (draft / name).write_bytes(data)


def check_destination(folder: Path) -> None:
    """Raise now if `save_model` could not write here."""
    with refusing_unwritable(folder):
        if folder.is_dir():
            for name in sorted(names_in(folder) - {INDEX, *_PARTS}):
                raise InputError(f"{folder} is not a model's folder, since it holds {name}; choose another")
        elif os.path.lexists(folder):
            raise InputError(f"{folder} is a file, and a model is a folder; choose another name")
        try_writing(folder)


def load_model(folder: Path) -> Model:
    """Raises InputError for anything but a whole model of a known format."""
    try:
        return _read_model(current(folder))
    except InputError:
        if not folder.is_dir():
            raise
    with file_lock(folder, timeout=5):  # another process may have been replacing it
        return _read_model(current(folder))


def _read_model(folder: Path) -> Model:
    if not (folder / INDEX).is_file():
        raise InputError(f"{folder} is not a model: it has no {INDEX}; `kernelpick fit` makes one")
    name = INDEX
    try:
        index = load_json(read_bytes(folder / INDEX))
        check_format(folder, index["format"], FORMAT)
        if index.pop("checksum") != _digest(INDEX, _compact(index)):
            raise ValueError("its checksum does not match")
        files = {}
        for name in _PARTS:
            files[name] = read_bytes(folder / name)
            if _digest(name, files[name]) != index["files"][name]:
                raise ValueError("its checksum does not match")
        return _decode(index, files)
    except InputError:
        raise
    except (OSError, ValueError, LookupError, TypeError, AttributeError, zipfile.BadZipFile) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise InputError(f"{folder / name} is damaged ({cause}); fit the model again") from None


def role_id(engine_id: str | None, role: str, arch: str) -> str:
    """A refit keeps its heuristics' ids, so the engine's descriptor can name them for good."""
    return str(uuid5(UUID(engine_id) if engine_id else UUID(int=0), f"{role}/{arch}"))


def features_hash(signature: object, encoding: Mapping[str, object] | None = None) -> str:
    """hipDNN's digest of a model's features, in their JSON form, and of its categories' numbers."""
    text = _compact(signature) + (b"|" + _compact(encoding) if encoding else b"")
    return "sha256:" + hashlib.sha256(text).hexdigest()[:16]


def _encode(model: Model) -> dict[str, bytes]:
    ranker, arch = model.ranker, model.target.arch
    arrays: dict[str, Any] = {name: getattr(ranker, name) for name in _INPUT_ARRAYS}
    for number, network in enumerate(ranker.networks):
        for depth, (weights, bias) in enumerate(network):
            arrays |= {f"weights_{number}_{depth}": weights, f"bias_{number}_{depth}": bias}
    archive = io.BytesIO()
    np.savez(archive, **arrays)
    shortlist = {"variants": model.shortlist, "facts": model.facts, "rejected": model.rejected}
    files = {WEIGHTS: archive.getvalue(), SHORTLIST: _readable(shortlist)}

    def heuristic(role: str, adapter: str, artifact: str, **more: object) -> bytes:
        identity = {"id": role_id(model.origin.get("engine_id"), role, arch), "name": f"{role} for {arch}"}
        body = {"artifact": artifact, "hash": _digest(artifact, files[artifact])}
        return _readable(
            {"version": "1.0", **identity, "adapter": adapter, adapter: body, "objective": "max", **more}
        )

    signature = [feature.to_json() for feature in ranker.features]
    files[_FILTER] = heuristic(FILTER_ROLE, "table", SHORTLIST)
    files[_RANKER] = heuristic(
        RANKER_ROLE, "mlp_data", WEIGHTS, features_hash=features_hash(signature), features_signature=signature
    )
    index = {
        "format": FORMAT,
        "origin": dict(model.origin),
        "target": asdict(model.target),
        "in_range": model.in_range.to_json(),
        "layers": [len(network) for network in ranker.networks],
        "files": {name: _digest(name, files[name]) for name in _PARTS},
    }
    return files | {INDEX: _readable(index | {"checksum": _digest(INDEX, _compact(index))})}


def _decode(index: Mapping[str, Any], files: Mapping[str, bytes]) -> Model:
    shortlist = load_json(files[SHORTLIST])
    features = tuple(parse(each, infix=False) for each in load_json(files[_RANKER])["features_signature"])
    with np.load(io.BytesIO(files[WEIGHTS]), allow_pickle=False) as arrays:
        check_size(sum(each.file_size for each in arrays.zip.infolist()))
        networks = tuple(
            tuple((arrays[f"weights_{number}_{at}"], arrays[f"bias_{number}_{at}"]) for at in range(layers))
            for number, layers in enumerate(index["layers"])
        )
        ranker = Ranker(features, networks=networks, **{name: arrays[name] for name in _INPUT_ARRAYS})
    return Model(
        target=stored_target(index["target"]),
        ranker=ranker,
        shortlist=tuple(map(read_row, shortlist["variants"])),
        facts={name: tuple(values) for name, values in shortlist["facts"].items()},
        rejected=tuple(map(read_row, shortlist["rejected"])),
        in_range=parse(index["in_range"], infix=False),
        origin=index["origin"],
    )


def read_row(row: Mapping[str, Any]) -> Metadata:
    return {name: tuple(value) if isinstance(value, list) else value for name, value in row.items()}


def _digest(name: str, data: bytes) -> str:
    """A checkout on Windows may change a text file's line ends, which is no damage."""
    data = data.replace(b"\r\n", b"\n") if name.endswith(".json") else data
    return "sha256:" + hashlib.sha256(data).hexdigest()


def _compact(value: object) -> bytes:
    return json.dumps(value, sort_keys=True, separators=(",", ":"), ensure_ascii=False).encode()


def _readable(document: Mapping[str, Any]) -> bytes:
    return (format_json(document, depth=2) + "\n").encode()
