"""Bundles: entries and other files in a folder that is only ever read, listed with their checksums."""

import json
import os
import shutil
import tempfile
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kernelpick.cache.entry import digest, seal, unseal
from kernelpick.cache.store import CacheWarning

FORMAT = 1
MANIFEST, ENTRIES = "bundle.json", "entries"


class BundleError(Exception):
    """A folder is not a bundle that this release can open."""


class NewerBundleError(BundleError):
    """A later release wrote it."""


class Bundle:
    """Opening reads only the manifest. Each entry is checked when it is read."""

    def __init__(self, folder: Path) -> None:
        self.folder, manifest = folder, _read_manifest(folder)
        self.about: Mapping[str, Any] = manifest["about"]  # whatever its maker had to say
        self.files: Mapping[str, str] = manifest["files"]
        self.damaged = False  # an entry has been found so

    @property
    def entries(self) -> list[str]:
        """Their keys' digests."""
        return [name.partition("/")[2] for name in self.files if name.startswith(f"{ENTRIES}/")]

    def get(self, key: str) -> bytes | None:
        found = self.read(digest(key))
        return found[1] if found else None

    def read(self, entry: str) -> tuple[str, bytes] | None:
        """The key and value. Damage is a miss, and gives one warning."""
        name = f"{ENTRIES}/{entry}"
        if name not in self.files:
            return None
        data = self._intact(name)
        if data is None and not self.damaged:
            self.damaged = True
            warnings.warn(self._complaint(name), CacheWarning, stacklevel=2)
        return unseal(data, entry) if data else None

    def verify(self) -> list[str]:
        return [self._complaint(name) for name in self.files if self._intact(name) is None]

    def _intact(self, name: str) -> bytes | None:
        for _ in range(2):  # opening again cures a network file system's stale handle
            try:
                data = (self.folder / name).read_bytes()
            except OSError:
                continue
            return data if digest(data) == self.files[name] else None
        return None

    def _complaint(self, name: str) -> str:
        return f"{self.folder / name} is damaged or cannot be read; copy or build the bundle again"


def write_bundle(
    folder: Path, about: Mapping[str, Any], entries: Mapping[str, bytes], files: Mapping[str, bytes]
) -> None:
    """The folder appears whole or not at all, in place of any that was there."""
    contents = {**files, **{f"{ENTRIES}/{digest(key)}": seal(key, value) for key, value in entries.items()}}
    manifest = {"about": about, "files": {name: digest(contents[name]) for name in sorted(contents)}}
    whole = {"format": FORMAT, "checksum": _checksum(manifest), **manifest}
    contents[MANIFEST] = (json.dumps(whole, indent=1) + "\n").encode()
    folder = folder.resolve()
    folder.parent.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(prefix=f".{folder.name}.", dir=folder.parent))
    try:
        for name, data in contents.items():
            file = scratch / "new" / name
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(data)
        for path in [scratch / "new", *(scratch / "new").rglob("*")]:
            path.chmod(0o755 if path.is_dir() else 0o444)  # a server runs as another user
        if os.path.lexists(folder):
            folder.rename(scratch / "old")
        (scratch / "new").rename(folder)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _read_manifest(folder: Path) -> dict[str, Any]:
    file = folder / MANIFEST
    try:
        manifest: dict[str, Any] = json.loads(file.read_bytes())
        if (version := manifest.pop("format")) > FORMAT:
            raise NewerBundleError(
                f"{folder} has bundle format {version}, and this kernelpick reads up to {FORMAT}; "
                "upgrade kernelpick, or build the bundle with this one"
            )
        if manifest.pop("checksum") != _checksum(manifest):
            raise ValueError
    except OSError as error:
        raise BundleError(
            f"{folder} is not a bundle ({MANIFEST}: {error.strerror}); `kernelpick bundle` makes one"
        ) from None
    except (ValueError, LookupError, TypeError, AttributeError):
        raise BundleError(f"{file} is damaged; copy or build the bundle again") from None
    return manifest


def _checksum(manifest: Mapping[str, Any]) -> str:
    return digest(json.dumps(manifest, sort_keys=True))
