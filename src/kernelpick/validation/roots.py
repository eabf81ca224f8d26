"""Which descriptors belong together, for a path that the user gives."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from kernelpick.validation.report import Report
from kernelpick.validation.wiring import check_file, check_folder
from kernelpick.variants.descriptors.folder import descriptor_files, is_bare, type_of
from kernelpick.variants.errors import InputError

_MOST_LEVELS = 3  # between a pack's folder and its engine's


def validate(path: Path) -> Report:
    """Check a folder of any number of engines. A file or a pack's subfolder is checked with its engine."""
    if not path.is_dir():
        if type_of(path) is None:
            raise InputError(f"{path} is not a descriptor; the name of one is like NAME.ukd.json")
        engine = _engine_above(path) or _bare_folder(path)
        return check_folder(engine) if engine else check_file(path)
    files = list(descriptor_files(path))
    if not files:
        raise InputError(f"{path} holds no descriptors; the name of one is like NAME.ukd.json")
    if not any(type_of(file) == "ued" for file in files):
        return check_folder(_engine_above(path) or path)
    roots = list(_separate(path, files))
    apart = sum(map(check_folder, roots), Report())
    if len(roots) > 1 and apart.of_kind("fault"):
        # hipDNN reads a tree as one, so its engines may share descriptors across folders.
        whole = check_folder(path)
        if not (whole.of_kind("fault") or any(engine.runnable for engine in whole.engines)):
            return whole
    return apart


def _engine_above(path: Path) -> Path | None:
    parents = (path if len(path.parents) > _MOST_LEVELS else path.resolve()).parents[:_MOST_LEVELS]
    return next((each for each in parents if any(each.glob("*.ued.json"))), None)


def _bare_folder(file: Path) -> Path | None:
    if not any(file.parent.glob("*.kmd.json")):  # spares walking a folder that may be a whole home
        return None
    types = Counter(filter(None, map(type_of, descriptor_files(file.parent))))
    return file.parent if is_bare(types) else None


def _separate(root: Path, files: Sequence[Path]) -> Iterator[Path]:
    """Subfolders that each hold whole engines are checked apart, as they would be loaded."""
    below: dict[Path, list[Path]] = {}
    for file in files:
        below.setdefault(root / file.parts[len(root.parts)], []).append(file)
    types = [{type_of(file) for file in group} for group in below.values()]
    if all(each.is_dir() for each in below) and all("ued" in each or each == {"uhd"} for each in types):
        for folder, group in below.items():
            yield from _separate(folder, group)
    else:
        yield root
