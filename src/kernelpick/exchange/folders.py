"""Writing a new output folder atomically: an export's, an import's, or a copy of the starter."""

import os
import re
import uuid
from collections import defaultdict
from collections.abc import Collection
from contextlib import AbstractContextManager
from keyword import iskeyword
from pathlib import Path

from kernelpick.cache.files import names_in, replace_folder, try_writing
from kernelpick.jit.imports import LIBRARIES
from kernelpick.variants.descriptors.files import format_json
from kernelpick.variants.errors import InputError, refusing_unwritable

_STARTER = Path(__file__).with_name("starter")
_NAME = "local:starter"
_TAKEN = {*LIBRARIES, "kernelpick"}  # a package of such a name would hide another
_PROJECT = """\
[build-system]
requires = ["setuptools>=77"]
build-backend = "setuptools.build_meta"

[project]
name = "{}"
version = "0.1.0"
dependencies = ["kernelpick"]
"""


def new_folder(path: Path) -> AbstractContextManager[Path]:
    """Yield a draft, whose contents move to `path` on success. Nothing is overwritten."""

    def check() -> None:
        with refusing_unwritable(path):
            if os.path.lexists(path) and (not path.is_dir() or names_in(path)):
                raise InputError(f"{path} exists already; name a new or empty folder")
            try_writing(path)

    return replace_folder(path, check)


def write_json(file: Path, document: object) -> None:
    file.parent.mkdir(exist_ok=True)
    file.write_text(format_json(document) + "\n", encoding="utf-8")


def slug(text: str) -> str:
    """Make text safe as a file name, and as either half of an engine's `vendor:name`."""
    return re.sub(r"[^A-Za-z0-9_]+", "-", text).strip("-")[:100] or "unnamed"


def write_starter(folder: Path, name: str | None, forms: Collection[str]) -> tuple[str, Path]:
    """Copy the starter: as a `function` in a package, as `descriptors` under fresh ids, or both.

    Returns the engine's name, and the function's file within the folder.
    """
    name = name or f"local:{slug(folder.resolve().name)}"
    if not re.fullmatch(r"[\w.-]+:[\w.-]+", name, re.ASCII) or name.startswith("kernelpick:"):
        raise InputError(f"--name is {name!r}; write your own vendor:name, in letters, digits and _ . -")
    package = re.sub(r"\W", "_", name.removeprefix("local:")).lower()
    if not package[0].isalpha() or not package[-1].isalnum() or iskeyword(package) or package in _TAKEN:
        package = f"my_{package}_kernels"
    ids, module = defaultdict[str, str](lambda: str(uuid.uuid4())), Path("src", package, "__init__.py")
    with new_folder(folder) as staged:
        if "function" in forms:
            (staged / module).parent.mkdir(parents=True)
            (staged / module).write_bytes((_STARTER / "function.py").read_bytes())
            (staged / "pyproject.toml").write_text(_PROJECT.format(package), encoding="utf-8")
        engine = [*_STARTER.glob("*.json"), _STARTER / "kernels.py", _STARTER / "host.py"]
        for file in engine if "descriptors" in forms else ():
            text = re.sub(r"[0-9a-f-]{36}", lambda old: ids[old[0]], file.read_text(encoding="utf-8"))
            (staged / file.name).write_text(text.replace(_NAME, name), encoding="utf-8")
    return name, module
