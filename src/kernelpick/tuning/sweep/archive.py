"""The one file that `bringup` leaves for its owner to send, and fitting models to such a file.

It is a zip of the report, each sweep's folder and `calibrate`'s timings. Only their free text, such as a
compiler's message, could name a person or a machine, and that is scrubbed.
"""

import csv
import getpass
import io
import json
import re
import socket
import sys
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from kernelpick import settings
from kernelpick.cache.files import replace_file
from kernelpick.runtime import registry
from kernelpick.runtime.models import general_path, installed_path, shipped_path
from kernelpick.tuning.corpus import fitting, timings
from kernelpick.tuning.dataset import read_sweeps
from kernelpick.tuning.install import install, install_winners, refuse_interpreted
from kernelpick.tuning.sweep.folder import RESULT, SETTINGS, TIMINGS, RunFolder
from kernelpick.variants.descriptors.files import read_json
from kernelpick.variants.errors import InputError, KernelpickError, check_format
from kernelpick.variants.limits import check_size

FORMAT = 1
REPORT, CALIBRATION = "report.json", "calibration"

# Someone who zips it again may add a top folder, or zip the whole run folder.
_MEMBER = re.compile(
    rf"(\w[^/]*/)?({REPORT}|{CALIBRATION}/\d+\.jsonl|\w[\w.-]*/({SETTINGS}|{TIMINGS}|{RESULT})|kernelpick-[^/]*\.zip)"
)
_PATH = re.compile(r"(?<![\w/])(~|\.\.?)?(/[^\s/'\"`:;,()\[\]{}]+)+")
_CODE = (".py", ".c", ".cc", ".cpp", ".h", ".hpp", ".so")  # files whose names say where a fault is

Scrub = Callable[[str], str]


def scrubber(folder: Path, device_uuid: str) -> Scrub:
    """A function that removes paths, and the names of this user, host and GPU."""
    names = {socket.gethostname(): "<host>", socket.gethostname().partition(".")[0]: "<host>"}
    with suppress(KeyError, OSError):  # a container's user may have no name
        names[getpass.getuser()] = "<user>"
    names[device_uuid] = "<gpu>"
    # These may be relative, or hold spaces.
    known = [folder, folder.absolute(), Path.home(), Path.cwd(), Path(sys.prefix), settings.model_dir()]
    roots = sorted({str(each) for each in known if each.name}, key=len, reverse=True)

    @cache
    def scrub(text: str) -> str:
        for root in roots:
            text = re.sub(rf"(?<![\w/]){re.escape(root)}(?![\w-])", "/folder", text)
        text = _PATH.sub(lambda path: Path(path[0]).name if path[0].endswith(_CODE) else "<path>", text)
        for name in filter(None, names):
            text = re.sub(rf"(?<![a-z0-9]){re.escape(name)}(?![a-z0-9])", names[name], text, flags=re.I)
        return text

    return scrub


def write_archive(file: Path, report: Mapping[str, Any], sweeps: Iterable[Path], scrub: Scrub) -> None:
    """Leaves out a sweep's folder that is unreadable, or from another device."""
    members = {REPORT: json.dumps({"format": FORMAT, **_scrubbed(report, scrub)}, indent=2)}
    for folder in sweeps:
        with suppress(InputError, OSError):
            if RunFolder(folder).settings.origin.get("device") == report["device"]:
                members |= {f"{folder.name}/{name}": text for name, text in _of_sweep(folder, scrub)}
    calibrated = report.get(CALIBRATION, {}).get("timings")
    for number, each in enumerate(timings.files_in([Path(calibrated)] if calibrated else [])):
        with suppress(InputError):
            members[f"{CALIBRATION}/{number}.jsonl"] = "".join(_of_calibration(each, scrub))
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        for name, text in members.items():
            archive.writestr(zipfile.ZipInfo(name), text, zipfile.ZIP_DEFLATED)  # with no date
    replace_file(file, packed.getvalue())


def _scrubbed(value: Any, scrub: Scrub) -> Any:
    if isinstance(value, Mapping):
        return {key: _scrubbed(each, scrub) for key, each in value.items()}
    return scrub(value) if isinstance(value, str) else value


def _of_sweep(folder: Path, scrub: Scrub) -> Iterator[tuple[str, str]]:
    run = RunFolder(folder).read()
    yield SETTINGS, (folder / SETTINGS).read_text(encoding="utf-8")
    text = (folder / TIMINGS).read_text(encoding="utf-8-sig")
    header, *rows = filter(None, csv.reader(io.StringIO(text[: text.rfind("\n") + 1])))
    csv.writer(table := io.StringIO()).writerows([header, *([*row[:-1], scrub(row[-1])] for row in rows)])
    yield TIMINGS, table.getvalue()
    if result := run.result():
        yield RESULT, json.dumps(_scrubbed(result, scrub), indent=2)


def _of_calibration(file: Path, scrub: Scrub) -> Iterator[str]:
    machine, records = timings.read_records(file)
    yield json.dumps(machine) + "\n"
    for record in records:
        for row in (row for row in record["rows"] if "failure" in row):
            row["failure"] = scrub(row["failure"])
        yield json.dumps(record) + "\n"


def fit_archive(file: Path, out: Path | None, *, force: bool, seed: int) -> dict[str, dict[str, Any]]:
    """Fit a model to each part, into the models folder `out` or the user's. One failure stops no other."""
    with TemporaryDirectory() as scratch:
        folder = _unpack(file, Path(scratch))
        if not (out or force):
            refuse_interpreted(read_json(folder / REPORT))
        parts = {each.parent.name: partial(_fit_sweep, each.parent) for each in folder.glob(f"*/{SETTINGS}")}
        if files := sorted(folder.glob(f"{CALIBRATION}/*.jsonl")):
            parts["general"] = partial(_fit_general, files)
        if not parts:
            raise InputError(f"{file} holds no timings; its {REPORT} says what `bringup` did")
        results = {}
        for name in sorted(parts):
            try:
                results[name] = parts[name](out, force, seed)
            except KernelpickError as error:
                results[name] = {"replaced": False, "summary": str(error).replace(scratch, str(file))}
        return results


def _unpack(file: Path, folder: Path) -> Path:
    """Gives the folder of the report and the timings. `file` may be unpacked already, or hold the zip."""
    found = file if file.is_dir() else _extract(file, folder / "outer")
    if inner := [*found.glob("kernelpick-*.zip")]:
        if inner[1:]:
            raise InputError(
                f"{file} holds {' and '.join(sorted(each.name for each in inner))}; give one of those"
            )
        found = _extract(inner[0], folder / "inner")
    report = None
    with suppress(InputError, OSError, ValueError):
        report = read_json(found / REPORT)
    if not isinstance(report, dict):
        raise InputError(f"{file} has no readable {REPORT}, so it is not the file that `bringup` wrote")
    check_format(file, report.get("format"), FORMAT)
    return found


def _extract(file: Path, folder: Path) -> Path:
    """The file comes from someone else, so only the names that `bringup` gives are taken from it."""
    try:
        with zipfile.ZipFile(file) as archive:
            members = [each for each in archive.infolist() if _MEMBER.fullmatch(each.filename)]
            check_size(sum(each.file_size for each in members))
            archive.extractall(folder, members)
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror or error}") from None
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError):
        raise InputError(f"{file} is damaged, or is no zip file; get the one that `bringup` wrote") from None
    tops = [*folder.glob("*")]
    return tops[0] if len(tops) == 1 and tops[0].is_dir() else folder


def _fit_sweep(folder: Path, out: Path | None, force: bool, seed: int) -> dict[str, Any]:
    dataset, engine = read_sweeps([folder]), None
    name, arch = dataset.origin.get("engine", folder.name), dataset.target.arch
    with suppress(InputError):  # it may be its owner's own
        engine = None if out else registry.engine(name)._spec
    place = _under(out, installed_path(name, arch))
    rivals = [shipped_path(engine, arch)] if engine else []
    verdict = install(dataset, place, *rivals, force=force, seed=seed)
    winners = {"exact_winners": install_winners(dataset, engine)} if engine else {}
    return {"model": str(place), "replaced": verdict.replaced, "summary": verdict.summary, **winners}


def _fit_general(files: list[Path], out: Path | None, force: bool, seed: int) -> dict[str, Any]:
    place = _under(out, general_path(fitting.origin_of(files)["arch"]))
    fitted = fitting.fit_into(files, place if out else None, force=force, seed=seed)
    return {"model": str(place), "replaced": fitted.replaces, **fitted.report()}


def _under(out: Path | None, installed: Path) -> Path:
    return out / installed.relative_to(settings.model_dir()) if out else installed
