"""Writing files and folders, and file locks, on disks that other processes share and that may be full.

After a full disk or a kill at any moment, the old or the new is whole, and the same write works again.
"""

import fcntl
import hashlib
import json
import math
import os
import shutil
import tempfile
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

ROOM = 32 * 2**20  # for one compile
LOCAL_LOCKS = Path("/tmp")  # `gettempdir` may differ between processes, and may be the working folder
_IN_MEMORY = "/dev/shm"
_DRAFT = ".kernelpick-"  # starts the name of everything temporary
_PENDING = f"{_DRAFT}pending"  # a whole copy of a folder's new contents, while they replace the old

_lock_descriptors: set[int] = set()


class WriteError(OSError):
    """A file or folder could not be written."""

    def __str__(self) -> str:
        return f"cannot write {self.filename}: {self.strerror}"


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Name `path` in an error that names no file, as a full disk's does, or only a draft."""
    try:
        yield
    except OSError as error:
        if error.errno and (error.filename is None or _DRAFT in str(error.filename)):
            raise WriteError(error.errno, error.strerror, str(path)) from None
        raise


def replace_file(file: Path, data: str | bytes) -> None:
    """Write the file atomically. It keeps its permissions, and a link to it stays a link."""
    data, real = data.encode() if isinstance(data, str) else data, Path(os.path.realpath(file))
    with writing(file):
        if file.exists() and not file.is_file():  # a pipe or a device
            file.write_bytes(data)
            return
        real.parent.mkdir(parents=True, exist_ok=True)
        draft = real.with_name(_DRAFT + uuid.uuid4().hex)  # process ids repeat across machines
        try:
            with draft.open("xb") as out:
                with suppress(OSError):  # it is new, or the file system has no modes
                    shutil.copymode(real, draft)
                out.write(data)
            draft.replace(real)
        finally:
            draft.unlink(missing_ok=True)


def append_line(file: Path, line: str) -> None:
    """Add a line to a file of JSON lines, which processes may share. A line that is cut short is removed."""
    with writing(file), file_lock(file, timeout=5), file.open("a+b", buffering=0) as out:
        size, data = out.seek(0, os.SEEK_END), line.removesuffix("\n").encode() + b"\n"
        if size and os.pread(out.fileno(), 1, size - 1) != b"\n":
            last = file.read_bytes().rpartition(b"\n")[2]
            try:
                json.loads(last)
                data = b"\n" + data  # an editor saved it so
            except (ValueError, RecursionError):  # its writer was killed
                size = out.truncate(size - len(last))
        try:
            while data:
                data = data[out.write(data) :]
        except OSError:
            out.truncate(size)
            raise


@contextmanager
def replace_folder(folder: Path, check: Callable[[], Iterable[str] | None]) -> Iterator[Path]:
    """Yield an empty draft, whose files become the folder's when the block ends.

    A new folder appears by one rename. One that exists stays, since it may be a mount point or a shell's
    own, so its readers go through `current`. `check` raises if the folder is not to be written, and may
    return old files to remove. It is asked again at the end, when no other writer can come between.
    """
    check()
    real = Path(os.path.realpath(folder))
    with writing(folder), _scratch_for(real) as scratch:
        (draft := scratch / "new").mkdir()
        yield draft
        try:
            if not real.exists():
                real.parent.mkdir(parents=True, exist_ok=True)
                draft.rename(real)
                return
        except OSError:
            if not real.is_dir():  # or else another writer was first
                raise
        with file_lock(real):
            pending = real / _PENDING
            old = {*(check() or ()), *_files_in(pending)}
            if pending.exists():  # finish what a killed writer began
                _move_in(_copy(pending, scratch / "earlier"), real, ())
            _copy(draft, scratch / "copy").rename(pending)
            _move_in(draft, real, old)


def current(folder: Path) -> Path:
    """Where to read a folder that `replace_folder` writes."""
    return folder / _PENDING if os.path.lexists(folder / _PENDING) else folder


def names_in(folder: Path) -> set[str]:
    """What a folder holds, apart from what an unfinished write has put there."""
    unfinished = {each.name for each in folder.glob(f"{_PENDING}/*")}
    return {each.name for each in folder.iterdir() if not each.name.startswith(_DRAFT)} - unfinished


@contextmanager
def _scratch_for(folder: Path) -> Iterator[Path]:
    """A temporary folder on the same file system. Those that killed writers left for `folder` are removed."""
    parent, prefix = _nearest(folder), f"{_DRAFT}{_digest(folder)}-"
    for draft in parent.glob(f"{prefix}*/new"):  # which a writer makes once it has the lock
        with file_lock(draft.with_name("lock"), timeout=0) as abandoned:
            if abandoned:
                shutil.rmtree(draft.parent, ignore_errors=True)
    with (
        tempfile.TemporaryDirectory(prefix=prefix, dir=parent, ignore_cleanup_errors=True) as scratch,
        file_lock(Path(scratch, "lock")),
    ):
        yield Path(scratch)


def _move_in(draft: Path, folder: Path, old: Iterable[str]) -> None:
    new = _files_in(draft)
    for name in _files_in(folder).intersection(old) - new:
        (folder / name).unlink()
        with suppress(OSError):
            os.removedirs((folder / name).parent)  # those left empty, which `folder` is not
    for each in sorted(draft.rglob("*")):
        place = folder / each.relative_to(draft)
        place.mkdir(exist_ok=True) if each.is_dir() else each.replace(place)
    (folder / _PENDING).rename(draft.with_suffix(".done"))


def _copy(folder: Path, to: Path) -> Path:
    to.mkdir()
    for each in folder.iterdir():  # `copytree` would hide the cause of an error
        (_copy if each.is_dir() else shutil.copy)(each, to / each.name)
    return to


def _files_in(folder: Path) -> set[str]:
    return {os.path.relpath(Path(top, name), folder) for top, _, names in os.walk(folder) for name in names}


def _nearest(path: Path) -> Path:
    return next(each for each in (path, *path.parents) if os.path.lexists(each))


def _digest(path: Path) -> str:
    return hashlib.sha256(os.fsencode(os.path.realpath(path))).hexdigest()[:16]


def try_writing(folder: Path) -> None:
    """Raises OSError if the folder, which need not exist yet, cannot be written. It leaves nothing behind."""
    with tempfile.TemporaryFile(prefix=_DRAFT, dir=_nearest(folder), buffering=0) as scratch:
        scratch.write(b"\0")


def bytes_in(folder: Path) -> int:
    total = 0
    for file in folder.rglob("*"):
        with suppress(OSError):  # removed meanwhile
            total += file.stat().st_size if file.is_file() else 0
    return total


def scratch_folder() -> Path:
    """Makes a private folder, in memory if the disk is full. The caller removes it. May raise OSError."""
    for parent in (tempfile.gettempdir, lambda: _IN_MEMORY):
        with suppress(OSError):
            if shutil.disk_usage(parent()).free >= ROOM:
                return Path(tempfile.mkdtemp(prefix="kernelpick-", dir=parent()))
    return Path(tempfile.mkdtemp(prefix="kernelpick-"))


@contextmanager
def file_lock(
    path: Path, timeout: float = math.inf, on_wait: Callable[[], None] | None = None
) -> Iterator[bool]:
    """Hold a lock that the OS releases if its holder dies. Yields False if it was not acquired in time.

    Where the file system has no `flock`, as Lustre often has not, it keeps out only this machine's processes.
    """
    with ExitStack() as stack:
        try:
            descriptor = stack.enter_context(_opened(path))
            held = _acquire(descriptor, 0)
        except OSError:  # it cannot be opened
            held, timeout = False, 0
        if held is None:
            with suppress(OSError):
                local = LOCAL_LOCKS / f"kernelpick-{_digest(path)}.lock"
                held = _acquire(descriptor := stack.enter_context(_opened(local)), 0)
        if held is False and timeout:
            if on_wait:
                on_wait()
            held = _acquire(descriptor, timeout)
        yield held is not False


@contextmanager
def _opened(path: Path) -> Iterator[int]:
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)  # NFS locks only what is open for writing
    except OSError:
        descriptor = os.open(path, os.O_RDONLY)  # a folder, or another user's file
    _lock_descriptors.add(descriptor)
    try:
        yield descriptor
    finally:
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # closing is not enough if C code has forked
        _lock_descriptors.discard(descriptor)
        with suppress(OSError):
            os.close(descriptor)


def _acquire(descriptor: int, timeout: float) -> bool | None:
    """None if the file system cannot lock."""
    deadline = time.monotonic() + timeout
    while True:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() >= deadline:
                return False
            time.sleep(0.01)
        except OSError:
            return None
        else:
            return True


def _drop_inherited_locks() -> None:
    """A forked child would keep its parent's locks held after the parent had died."""
    for descriptor in _lock_descriptors:
        with open(os.devnull) as nothing:  # noqa: PTH123
            os.dup2(nothing.fileno(), descriptor, inheritable=False)


os.register_at_fork(after_in_child=_drop_inherited_locks)
