"""Bundles: entries and other files in a folder that is only ever read, listed with their checksums."""

import json
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from kernelpick.cache.files import current, names_in, replace_folder, try_writing
from kernelpick.cache.store import CacheWarning, digest, seal, unseal
from kernelpick.variants.errors import InputError, NewerFormatError, refusing_unwritable
from kernelpick.variants.limits import load_json, read_bytes

FORMAT = 1
MANIFEST, ENTRIES = "bundle.json", "entries"


class Bundle:
    """A read-only folder of entries. Opening reads the manifest, and an entry is checked when it is read."""

    def __init__(self, folder: Path) -> None:
        self.folder, manifest = folder, _read_manifest(current(folder))
        self.about: Mapping[str, Any] = manifest["about"]  # the writer's own metadata
        self.files: Mapping[str, str] = manifest["files"]
        self._warned = False

    def path(self, name: str) -> Path:
        return current(self.folder) / name

    def items(self) -> Iterator[tuple[str, bytes]]:
        """Yields the intact entries."""
        names = [name.partition("/")[2] for name in self.files if name.startswith(f"{ENTRIES}/")]
        return filter(None, map(self._read, names))

    def get(self, key: str) -> bytes | None:
        found = self._read(digest(key))
        return found[1] if found else None

    def _read(self, entry: str) -> tuple[str, bytes] | None:
        """The key and value. Damage is a miss, and gives one warning."""
        name = f"{ENTRIES}/{entry}"
        if name not in self.files:
            return None
        data = self._intact(name)
        if data is None and not self._warned:
            self._warned = True
            warnings.warn(self._complaint(name), CacheWarning, stacklevel=2)
        return unseal(data, entry) if data else None

    @cached_property
    def faults(self) -> list[str]:
        """A message for each damaged file. This reads every file."""
        return [self._complaint(name) for name in self.files if self._intact(name) is None]

    def _intact(self, name: str) -> bytes | None:
        for _ in range(2):  # opening again cures a network file system's stale handle
            try:
                data = read_bytes(self.path(name))
            except OSError:
                continue
            return data if digest(data) == self.files[name] else None
        return None

    def _complaint(self, name: str) -> str:
        return f"{self.folder / name} is damaged or cannot be read; copy or build the bundle again"


def write_bundle(
    folder: Path,
    about: Mapping[str, Any],
    entries: Mapping[str, bytes],
    files: Mapping[str, bytes],
    *,
    force: bool = False,
) -> None:
    """With `force`, it replaces a bundle that is there. Files that its manifest does not list stay."""
    contents = {**files, **{f"{ENTRIES}/{digest(key)}": seal(key, value) for key, value in entries.items()}}
    manifest = {"about": about, "files": {name: digest(contents[name]) for name in sorted(contents)}}
    whole = {"format": FORMAT, "checksum": _checksum(manifest), **manifest}
    contents[MANIFEST] = (json.dumps(whole, indent=1) + "\n").encode()

    def old_files() -> Iterable[str]:
        check_destination(folder, force=force)
        with suppress(InputError):
            return list(_read_manifest(folder)["files"])
        return ()

    with replace_folder(folder, old_files) as draft:
        (draft / ENTRIES).mkdir()  # even for none
        for name, data in contents.items():
            (file := draft / name).parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(data)
            file.chmod(file.stat().st_mode & 0o444)


def check_destination(folder: Path, *, force: bool) -> None:
    """Raises unless a bundle can be written there. With `force`, it may replace one, even a damaged one."""
    with refusing_unwritable(folder):
        if os.path.lexists(folder) and (not folder.is_dir() or names_in(folder)):
            if not ((folder / ENTRIES).is_dir() and (folder / MANIFEST).is_file()):
                raise InputError(f"{folder} exists and is not a bundle; name a new or empty folder")
            if not force:
                raise InputError(f"{folder} is a bundle already; give --force to replace it")
        try_writing(folder)


def _read_manifest(folder: Path) -> dict[str, Any]:
    file = folder / MANIFEST
    try:
        manifest: dict[str, Any] = load_json(read_bytes(file))
        if (version := manifest.pop("format")) > FORMAT:
            raise NewerFormatError(
                f"{folder} has bundle format {version}, and this kernelpick reads up to {FORMAT}; "
                "upgrade kernelpick, or build the bundle with this one"
            )
        if manifest.pop("checksum") != _checksum(manifest):
            raise ValueError
    except OSError as error:
        raise InputError(
            f"{folder} is not a bundle ({MANIFEST}: {error.strerror}); `kernelpick bundle` makes one"
        ) from None
    except NewerFormatError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError):
        raise InputError(f"{file} is damaged; copy or build the bundle again") from None
    return manifest


def _checksum(manifest: Mapping[str, Any]) -> str:
    return digest(json.dumps(manifest, sort_keys=True))
