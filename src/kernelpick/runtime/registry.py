"""Finding engines: the shipped ones, those of other packages and of KERNELPICK_PACK_PATH, and folders."""

import ast
import os
from collections.abc import Iterator
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from kernelpick import packs
from kernelpick.jit.sources import import_file
from kernelpick.runtime.engine import Engine
from kernelpick.variants.descriptors.build import load_engine
from kernelpick.variants.descriptors.files import read_json
from kernelpick.variants.engine import EngineSpec
from kernelpick.variants.errors import InputError, suggest, warn

GROUP, PACK_PATH = "kernelpick.packs", "KERNELPICK_PACK_PATH"
_NAMESPACE = "kernelpick:"
_UED = "*.ued.json"
FUNCTION_FILE = "engine.py"  # stands for the descriptors in the folder of a function template's engine

_by_folder: dict[Path, Engine] = {}
_by_shipped_name: dict[object, Engine] = {}


class Registered(NamedTuple):
    """An engine of another package or of the pack path. Listing it runs none of its Python."""

    label: str  # its entry point's name, or its folder's
    origin: str  # what registered it, in words
    folder: Path | None = None
    name: str | None = None  # from its UED, or its template
    fault: str | None = None  # why it has no folder or no name

    @property
    def names(self) -> set[str]:
        return {self.label, *([self.name, self.name.partition(":")[2]] if self.name else [])}


def engine(name: str | os.PathLike[str]) -> Engine:
    """A shipped or registered engine (`gemm`, `kernelpick:gemm`), or the engine in a folder of descriptors.

    One that is found by name is loaded once. A folder is read on every call, so keep what this returns. Its
    kernels are code, which runs when one is compiled. A function template that declares its tensors is
    imported, from a folder's `engine.py` or as `file.py:name`.
    """
    return _by_shipped_name.get(name) or _open(name)


def load(address: str | Path) -> EngineSpec:
    """The engine at a folder, a UED file or `file.py:name`."""
    text, path = str(address), Path(address)
    if _is_reference(text):
        file, _, name = text.rpartition(":")
        return _load_function(Path(os.path.expanduser(file)).resolve(), name)  # noqa: PTH111
    if not (functions := function_engines(path)):
        return load_engine(path)
    if len(functions) > 1:
        names = " or ".join(f"{path / FUNCTION_FILE}:{each}" for each in functions)
        raise InputError(f"{path} holds {len(functions)} engines; name {names}")
    return _load_function(path.resolve() / FUNCTION_FILE, *functions)


def _load_function(file: Path, name: str) -> EngineSpec:
    found = getattr(import_file(file.parent, file), name, None)
    if not isinstance(found, Engine):
        raise InputError(
            f"{file}: {name} is not an engine; put kernelpick.template above its other decorators"
        )
    return found._spec


def function_engines(folder: Path) -> dict[str, str]:
    """Those of a folder that has no UED."""
    return {} if any(folder.glob(_UED)) else _declared(folder / FUNCTION_FILE)


def _declared(file: Path) -> dict[str, str]:
    """The engine's name for each function template of the file that declares its tensors. Nothing is run."""
    try:
        tree = ast.parse(file.read_bytes() if file.is_file() else b"")
    except (OSError, SyntaxError, ValueError, RecursionError):
        return {}
    found = {}
    for node in (each for each in tree.body if isinstance(each, ast.FunctionDef)):
        for call in (each for each in node.decorator_list if isinstance(each, ast.Call)):
            given = {each.arg: each.value for each in call.keywords}
            if "outputs" in given and ast.unparse(call.func).endswith("template"):
                found[node.name] = str(getattr(given.get("name"), "value", f"local:{node.name}"))
    return found


def address_of(loaded: Engine) -> str | Path:
    """What `engine` finds it by: its name if it was found by name, and otherwise its folder."""
    by_name = any(each._spec is loaded._spec for each in _by_folder.values())
    return loaded.name if by_name else loaded._spec.function or loaded._spec.folder


def reopen(address: str | Path, configured: dict[str, Any]) -> Engine:
    """Unpickle an engine. One that this process shares is never reconfigured."""
    found = engine(address)
    if found._configured != configured:
        found = Engine(found._spec)
        found.configure(**configured)
    return found


def names_a_kernel(name: str) -> bool:
    """Whether it is of the form `file.py:kernel`, and is not an engine."""
    file, _, kernel = name.rpartition(":")
    return _is_reference(name) and kernel not in _declared(Path(os.path.expanduser(file)))  # noqa: PTH111


def _is_reference(name: str) -> bool:
    return name.rpartition(":")[0].endswith(".py")


@cache
def shipped() -> dict[str, Path]:
    root = Path(packs.__file__).parent
    files = sorted([*root.glob(f"*/{_UED}"), *root.glob(f"*/{FUNCTION_FILE}")])
    return {file.parent.name: file.parent for file in files}


def registered() -> list[Registered]:
    """The engines of the pack path and of entry points, broken ones included. A folder counts once."""
    found: dict[object, Registered] = {}
    for each in [*_from_entry_points(), *_from_pack_path()]:
        found.setdefault(each.folder or each, each)
    return list(found.values())


def _open(name: str | os.PathLike[str]) -> Engine:
    if isinstance(name, str) and (short := name.removeprefix(_NAMESPACE)) in shipped():
        for each in _from_pack_path():
            if each.name == _NAMESPACE + short and each.folder != shipped()[short].resolve():
                warn(f"{each.origin} is not used, as {each.name} is shipped; rename it in its UED", 3)
        if any(Path(name).glob("*.kmd.json")) and Path(name).resolve() != shipped()[short].resolve():
            warn(f"{name!r} is the shipped engine; for the folder here, write ./{name}", 3)
        return _by_shipped_name.setdefault(name, _loaded_once(shipped()[short]))
    if names_a_kernel(str(name)):
        raise InputError(
            f"{name} takes its arguments from a program's calls; measure it with `kernelpick tune`, or "
            "declare a function template's problem, inputs and outputs"
        )
    if _is_reference(str(name)):
        return Engine(load(str(name)))
    if isinstance(name, str) and not name.startswith((".", "~")) and os.sep not in name:
        try:
            return _loaded_once(_registered_folder(name, os.environ.get(PACK_PATH)))
        except _UnregisteredError as unknown:
            if not (name and os.path.exists(name)):  # noqa: PTH110 (Path.exists raises for a long name)
                raise InputError(str(unknown)) from None
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (Path's raises for an unknown user)
    if not os.path.exists(path):  # noqa: PTH110
        raise InputError(f"{str(name)!r} is neither an engine nor a folder; check the path")
    if not (path.is_dir() or path.match(_UED)):
        kernel = f"its decorated kernel, as in {path}:NAME, or " * (path.suffix == ".py")
        raise InputError(f"{path} is a file; name {kernel}the folder that holds the engine's descriptors")
    return Engine(load(path))


class _UnregisteredError(Exception):
    """No registered engine has this name, which may still be a folder's."""


@cache
def _registered_folder(name: str, pack_path: str | None) -> Path:
    """`pack_path` only tells the cache's entries apart. A miss raises, and so is not remembered."""
    known = registered()
    claims = [each for each in known if name in each.names]
    if not claims:
        names = [*shipped(), *(each.name or each.label for each in known if not each.fault)]
        close = suggest(name.removeprefix(_NAMESPACE), {*names, *(each.label for each in known)})
        hint = close if close.endswith("?") else suggest("", names)
        broken = "".join(f". {each.origin} is broken: {each.fault}" for each in known if each.fault)
        raise _UnregisteredError(f"{name!r} is neither an engine nor a folder; {hint}{broken}")
    if len(claims) > 1:
        rivals = " and ".join(f"{each.name or each.label} of {each.origin}" for each in claims)
        raise InputError(f"{name!r} may mean {rivals}; give a name that only one has, or its folder")
    (claim,) = claims
    if claim.fault or claim.folder is None:
        raise InputError(f"{claim.origin} is broken: {claim.fault}")
    if any(Path(name).glob(_UED)) and Path(name).resolve() != claim.folder:
        raise InputError(
            f"{name!r} may mean the folder here or {claim.origin}; write ./{name} or {claim.name}"
        )
    return claim.folder


def _loaded_once(folder: Path) -> Engine:
    return _by_folder.get(folder) or _by_folder.setdefault(folder, Engine(load(folder)))


def _from_pack_path() -> Iterator[Registered]:
    for text in filter(None, os.environ.get(PACK_PATH, "").split(os.pathsep)):
        root = Path(os.path.realpath(os.path.expanduser(text)))  # noqa: PTH111
        try:
            folders = _engine_folders(root)
        except InputError as error:
            yield Registered(root.name, f"{PACK_PATH}'s {text}", fault=str(error))
        else:
            yield from (_named(each.name, f"{PACK_PATH}'s {each}", each) for each in folders)


def _from_entry_points() -> Iterator[Registered]:
    from importlib.metadata import distributions

    seen = set()
    for package in distributions():
        try:
            points = [(package.name, each) for each in package.entry_points.select(group=GROUP)]
        except Exception:  # any package's metadata may be damaged
            continue
        for owner, point in points:
            if (owner, point.name) in seen:  # an earlier entry of sys.path hides this copy
                continue
            seen.add((owner, point.name))
            origin = f"the entry point {point.name!r} of the package {owner}"
            try:
                folders = _engine_folders(_package_folder(point.value))
            except InputError as error:
                yield Registered(point.name, origin, fault=str(error))
            else:
                for each in folders:
                    yield _named(point.name if len(folders) == 1 else each.name, origin, each)


def _package_folder(dotted: str) -> Path:
    """Find a package's folder without importing it."""
    top, *below = parts = dotted.split(".")
    if not all(part.isidentifier() for part in parts):
        raise InputError(f"its value is {dotted!r}; write the package that holds the descriptors, as a.b")
    try:
        spec = find_spec(top)
    except (ImportError, ValueError):
        spec = None
    for location in (spec and spec.submodule_search_locations) or ():
        if (folder := Path(location, *below)).is_dir():
            return folder
    raise InputError(f"{dotted} is not the folder of an installed package; reinstall it")


def _engine_folders(root: Path) -> list[Path]:
    """The folder itself if it is an engine, or else those of its subfolders that are."""
    try:
        files = [root / FUNCTION_FILE] if function_engines(root) else list(root.glob(_UED))
        files = files or sorted(
            [*root.glob(f"*/{_UED}"), *filter(_declared, root.glob(f"*/{FUNCTION_FILE}"))]
        )
    except OSError as error:
        raise InputError(f"{root} cannot be read: {error.strerror}") from None
    if not files:
        raise InputError(f"there is no {_UED} in {root} or one folder below, and no engine's {FUNCTION_FILE}")
    return list(dict.fromkeys(file.parent.resolve() for file in files))


def _named(label: str, origin: str, folder: Path) -> Registered:
    for name in function_engines(folder).values():
        return Registered(label, origin, folder, name)
    ued = min(folder.glob(_UED))
    try:
        match read_json(ued):
            case {"name": str(name)}:
                return Registered(label, origin, folder, name)
        raise InputError(f"{ued}: name: this key is required")
    except InputError as error:
        return Registered(label, origin, folder, fault=str(error))
