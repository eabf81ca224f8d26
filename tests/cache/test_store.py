import os
import pickle
import sqlite3
import subprocess
import sys

import pytest

from kernelpick.cache import Cache, CacheWarning, file_lock

LARGE = os.urandom(100_000)  # diskcache keeps this in a file of its own


def edit_rows(cache, assignment, *values):
    with sqlite3.connect(cache.folder / "cache.db") as database:
        database.execute(f"UPDATE Cache SET {assignment}", values)


@pytest.mark.parametrize("value", [b"", b"\0small", LARGE], ids=["empty", "small", "large"])
def test_round_trip(tmp_path, value):
    Cache(tmp_path).put("key", value)
    assert Cache(tmp_path).get("key") == value
    assert Cache(tmp_path).get("other") is None


def test_reading_creates_nothing(tmp_path):
    assert Cache(tmp_path / "cache").get("key") is None
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-1], lambda data: b"", lambda data: data[:-1] + b"\0\0"]
)
def test_damage_is_a_miss_and_can_be_mended(tmp_path, damage):
    cache = Cache(tmp_path)
    cache.put("key", LARGE)
    (file,) = tmp_path.rglob("*.val")
    file.write_bytes(damage(file.read_bytes()))
    assert cache.get("key") is None
    cache.put("key", LARGE)
    assert cache.get("key") == LARGE


def test_another_keys_entry_is_a_miss(tmp_path):
    cache = Cache(tmp_path)
    cache.put("a", b"first")
    cache.put("b", b"second")
    edit_rows(cache, "value = (SELECT value FROM Cache WHERE rowid = 1)")
    assert (cache.get("a"), cache.get("b")) == (b"first", None)


def test_a_planted_pickle_is_never_loaded(tmp_path):
    marker = tmp_path / "marker"

    class Planted:
        def __reduce__(self):
            return os.mkdir, (str(marker),)

    cache = Cache(tmp_path)
    cache.put("key", b"value")
    edit_rows(cache, "mode = 4, value = ?", pickle.dumps(Planted()))
    assert cache.get("key") is None
    assert not marker.exists()


def test_a_row_cannot_delete_a_file_outside(tmp_path):
    outside = tmp_path / "precious"
    outside.write_text("kept")
    cache = Cache(tmp_path / "cache")
    cache.put("key", LARGE)
    edit_rows(cache, "filename = ?", str(outside))
    cache.put("key", b"new")
    assert outside.read_text() == "kept"


def test_an_unusable_folder_gives_one_warning(tmp_path):
    (tmp_path / "file").write_text("")
    cache = Cache(tmp_path / "file")
    with pytest.warns(CacheWarning, match="KERNELPICK_CACHE_DIR") as caught:
        for key in "ab":
            with cache.lock(key, 1):
                cache.put(key, b"value")
    assert len(caught) == 1
    assert cache.get("a") is None


def test_a_lock_dies_with_its_holder(tmp_path):
    script = (
        "import sys, pathlib; from kernelpick.cache import file_lock\n"
        "with file_lock(pathlib.Path(sys.argv[1])): print(flush=True); input()"
    )
    path = tmp_path / "lock"
    with subprocess.Popen(
        [sys.executable, "-c", script, path], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as holder:
        holder.stdout.readline()
        with file_lock(path, timeout=0.05) as held:
            assert not held
        holder.kill()
    with file_lock(path, timeout=0) as held:
        assert held
