import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from kernelpick import settings
from kernelpick.cache import Cache
from kernelpick.cache.carry import carry_over
from kernelpick.cache.store import CacheWarning
from kernelpick.runtime.stores import timings_cache

FILE = "models/app-scale/sm_90.rejected.json"


@pytest.fixture
def folders(tmp_path, monkeypatch):
    for name in ("KERNELPICK_CACHE_DIR", "KERNELPICK_MODEL_DIR", "XDG_CACHE_HOME", "XDG_DATA_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    return tmp_path / ".cache/kernelpick", tmp_path / ".local/share/kernelpick"


def write(file, text):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text)


def test_asking_creates_nothing_and_a_chosen_cache_holds_everything(folders, tmp_path, monkeypatch):
    assert settings.model_dir() == folders[1] / "models"
    assert not any(tmp_path.iterdir())
    monkeypatch.setenv("KERNELPICK_CACHE_DIR", str(tmp_path / "own"))
    assert (settings.model_dir(), timings_cache().root) == (tmp_path / "own/models", tmp_path / "own")


def test_measurements_outlive_the_cache(folders):
    old, new = folders
    write(old / FILE, "old")
    write(old / "models/both", "old")
    write(new / "models/both", "new")
    Cache(old, part="timings").put("times", b"[1]")
    with ThreadPoolExecutor(4) as pool:
        assert {*pool.map(lambda _: (settings.data_dir() / FILE).read_text(), range(4))} == {"old"}
    shutil.rmtree(old)
    assert ((new / FILE).read_text(), (new / "models/both").read_text()) == ("old", "new")
    assert timings_cache().get("times") == b"[1]"


def test_what_was_deleted_is_not_carried_again(folders):
    write(folders[0] / FILE, "old")
    shutil.rmtree(settings.model_dir())
    carry_over.cache_clear()
    assert not settings.model_dir().exists()


def test_the_old_place_serves_if_the_new_cannot_be_made(folders, tmp_path):
    write(tmp_path / ".local", "in the way")
    assert settings.data_dir() == folders[0]
    write(folders[0] / FILE, "old")
    carry_over.cache_clear()
    with pytest.warns(CacheWarning, match="cannot copy the measurements"):
        assert settings.data_dir() == folders[0]


@pytest.mark.parametrize(
    ("variable", "folder"),
    [
        ("KERNELPICK_CACHE_DIR", settings.cache_dir),
        ("KERNELPICK_MODEL_DIR", settings.model_dir),
        ("KERNELPICK_RECORD", settings.record_dir),
        ("KERNELPICK_BUNDLE", lambda: settings.bundle_dirs()[0]),
    ],
)
def test_a_tilde_is_read_as_a_shell_reads_it(folders, tmp_path, monkeypatch, variable, folder):
    monkeypatch.chdir(tmp_path)
    for text, name in {"~/mine": "mine", "~no-such-user/mine": "~no-such-user/mine"}.items():
        monkeypatch.setenv(variable, text)
        assert folder() == tmp_path / name
