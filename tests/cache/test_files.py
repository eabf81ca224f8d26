import errno
import fcntl
import itertools
import os
import resource
import signal
import sys
from contextlib import contextmanager

import pytest

from kernelpick.cache.bundle import Bundle, write_bundle
from kernelpick.cache.files import append_line, file_lock, replace_file, replace_folder
from kernelpick.exchange.folders import new_folder
from kernelpick.variants.errors import InputError


@contextmanager
def disk_full_at(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def killed_at(step, work):
    """Whether a child that does `work` was killed at that change to a folder, or else ended before it."""
    if not (child := os.fork()):
        changes = itertools.count(1)

        def hook(event, _):
            if event in ("os.rename", "os.remove", "os.rmdir") and next(changes) == step:
                os.kill(os.getpid(), signal.SIGKILL)

        try:
            sys.addaudithook(hook)
            work()
        finally:
            os._exit(0)
    return os.waitpid(child, 0)[1] != 0


def held(folder):
    return {str(each.relative_to(folder)) for each in folder.rglob("*")}


def test_a_full_disk_keeps_the_old_file_or_folder_and_is_named(tmp_path):
    file, folder = tmp_path / "picks.csv", tmp_path / "bundle"
    replace_file(file, "old")
    write_bundle(folder, {}, {"key": b"old"}, {})
    before = held(tmp_path)
    with disk_full_at(500), pytest.raises(OSError, match=f"cannot write {file}: File too large"):
        replace_file(file, bytes(1000))
    with disk_full_at(500), pytest.raises(OSError, match=f"cannot write {folder}: File too large"):
        write_bundle(folder, {}, {"key": bytes(1000)}, {}, force=True)
    assert (file.read_text(), Bundle(folder).get("key"), held(tmp_path)) == ("old", b"old", before)


def test_a_replaced_file_keeps_its_link_and_its_mode(tmp_path):
    (file := tmp_path / "private").touch(0o600)
    (tmp_path / "link").symlink_to(file)
    replace_file(tmp_path / "link", "new")
    assert (file.read_text(), file.stat().st_mode & 0o777) == ("new", 0o600)


def test_a_bundle_killed_at_any_step_is_whole_and_can_be_built_over(tmp_path):
    def write(name):
        write_bundle(
            folder, {"is": name}, {name: b"1"}, {f"models/{name}/a": b"1", "b": name.encode()}, force=True
        )

    seen = set()
    for step in itertools.count(1):
        (folder := tmp_path / str(step)).mkdir()
        inode = folder.stat().st_ino
        write("old")
        (folder / "models/notes").touch()
        if not killed_at(step, lambda: write("new")):
            break
        seen.add(Bundle(folder).about["is"])
        assert Bundle(folder).faults == []
        write("last")
        visible = {name for name in held(folder) if not name.startswith((".", "entries/"))}
        assert {name for name in visible if (folder / name).is_file()} == {
            "b",
            "bundle.json",
            "models/last/a",
            "models/notes",
        }
        assert (Bundle(folder).get("last"), Bundle(folder).faults, folder.stat().st_ino) == (b"1", [], inode)
    assert seen == {"old", "new"}


@pytest.mark.parametrize("step", [1, 2, 3, 4])
def test_an_empty_folder_serves_again_after_a_kill(tmp_path, step):
    def write(*names):
        with new_folder(tmp_path) as draft:
            for name in names:
                (draft / name).touch()

    assert killed_at(step, lambda: write("a", "b"))
    write("c")
    assert held(tmp_path) == {"c"}


def test_of_two_writers_of_a_new_folder_the_second_is_refused(tmp_path):
    with pytest.raises(InputError, match="exists already"), new_folder(tmp_path / "out") as draft:
        (draft / "slow").touch()
        with replace_folder(tmp_path / "out", lambda: None) as other:
            (other / "quick").touch()
    assert held(tmp_path) == {"out", "out/quick"}


def test_a_bundle_follows_the_umask_and_is_not_replaced_unasked(tmp_path):
    before = os.umask(0o077)
    try:
        write_bundle(tmp_path / "b", {}, {"key": b"1"}, {"models/a": b"1"})
    finally:
        os.umask(before)
    assert {each.stat().st_mode & 0o777 for each in tmp_path.rglob("*")} == {0o700, 0o400}
    with pytest.raises(InputError, match="give --force"):
        write_bundle(tmp_path / "b", {}, {}, {})


@pytest.mark.parametrize("text", ["[1]\n", "[1]", "[1]\n[2, "])
def test_a_line_that_is_cut_short_costs_only_itself(tmp_path, text):
    (file := tmp_path / "lines").write_text(text)
    with disk_full_at(10), pytest.raises(OSError, match="lines: File too large"):
        append_line(file, "[3, 3, 3, 3]")
    append_line(file, "[4]")
    assert file.read_text() == "[1]\n[4]\n"


def test_without_flock_a_lock_still_keeps_out_this_machine(tmp_path, monkeypatch):
    def flock(descriptor, operation, real=fcntl.flock):
        if os.path.samestat(os.fstat(descriptor), path.stat()):
            raise OSError(errno.ENOSYS, "Function not implemented")
        real(descriptor, operation)

    path = tmp_path / "lock"
    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr("kernelpick.cache.files.LOCAL_LOCKS", tmp_path)
    with file_lock(path, timeout=0) as first:
        monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "another job's"))
        with file_lock(path, timeout=0) as second:
            assert (first, second) == (True, False)
