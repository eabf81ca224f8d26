"""A launch works whatever the cache's disk does."""

import ctypes
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import hip_stand_in
import pytest

from kernelpick.cache import Cache
from kernelpick.jit import compiler as compiling
from kernelpick.jit.backend import Binary, CompileError, Request
from kernelpick.jit.compiler import Compiler, cache_key, compile_here, pack_request
from kernelpick.jit.worker import Worker
from kernelpick.variants.target import find_target
from kernelpick.variants.template import Source
from support import run_python, without_gpu, write_toy

HERE, H100 = Path(__file__).parent, find_target("h100")
REQUEST = Request(Source("triton", Path(), Path("kernels.py"), "kernel"), "sm_90", 32, "code", "{}")
BINARY = Binary("kernel", "cubin", b"code", 0, 0, 0, 32, "")


def unprivileged(*args, env=None):
    """What Python prints as JSON, in a process that obeys files' permissions even if it is root's."""
    prctl, drop_from_bounding_set, override_permissions = ctypes.CDLL(None).prctl, 24, 1
    done = subprocess.run(
        [sys.executable, *map(str, args)],
        env=env,
        preexec_fn=lambda: prctl(drop_from_bounding_set, override_permissions, 0, 0, 0),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def make_read_only(folder):
    for path in [folder, *folder.rglob("*")]:
        path.chmod(0o555)
    if unprivileged("-S", "-c", f"import os; print(int(os.access({str(folder)!r}, os.W_OK)))"):
        pytest.skip("this user can write everywhere")


@pytest.fixture(scope="module")
def stand_in(tmp_path_factory):
    library = hip_stand_in.build(tmp_path_factory.mktemp("hip"))
    return without_gpu(
        TRITON_LIBHIP_PATH=str(library),
        TRITON_CACHE_DIR=str(library.parent / "triton"),
        PYTHONPATH=os.pathsep.join(filter(None, sys.path)),
        KERNELPICK_SCORER="numpy",  # the scorer's library has tests of its own
    )


def test_sixteen_processes_get_the_same_bytes_through_busy_and_stale_handles(tmp_path):
    results = run_python(HERE / "crowd.py", "unreliable_disk", tmp_path).json
    assert [right for fetched, _ in results for right, _ in fetched] == [True] * 16 * 8
    assert sum(injected for _, injected in results) > 50


def test_thirty_cold_starts_of_sixteen_processes_compile_once_each_and_survive_a_held_lock(tmp_path):
    rounds = list(zip(*run_python(HERE / "crowd.py", "cold_starts", tmp_path).json, strict=True))
    assert all(right for each in rounds for right, _ in each)
    assert [sum(compiled for _, compiled in each) for each in rounds] == [1] * 29 + [16]


def test_each_damaged_file_is_rebuilt_tritons_included(stand_in, tmp_path):
    scene = HERE / "scenes.py", "damage_each_file", write_toy(tmp_path / "toy"), tmp_path / "caches"
    results = run_python(*scene, env=stand_in).json
    hit, miss = results.pop("without compiling")
    assert {"cache.db", "fill.hsaco", "fill.json", "__grp__fill.json", "fill.json.sha256"} <= results.keys()
    assert any(name.startswith("kernelpick_launcher.") for name in results)
    assert [name for name, rebuilt in results.items() if not all(rebuilt)] == []
    assert hit
    assert "KERNELPICK_NO_COMPILE is set" in miss
    assert "the variant BLOCK=32" in miss


def test_a_read_only_home_gives_one_warning(stand_in, tmp_path):
    (home := tmp_path / "home").mkdir()
    make_read_only(home)
    (warning,) = unprivileged(
        HERE / "scenes.py", "read_only_home", write_toy(tmp_path / "toy"), home, env=stand_in
    )
    assert f"the cache in {home}/.cache/kernelpick" in warning
    assert list(home.iterdir()) == []


def test_a_read_only_cache_gives_hits(tmp_path):
    for size in (10, 100_000):
        Cache(tmp_path).put(str(size), bytes(size))
    make_read_only(tmp_path)
    script = (
        "import sys; from kernelpick.cache import Cache\n"
        "print([len(Cache(sys.argv[1]).get(key)) for key in ('10', '100000')])"
    )
    assert unprivileged("-W", "error", "-c", script, tmp_path) == [10, 100_000]


def test_a_full_disk_gives_one_warning_and_leaves_no_part_of_a_file(tmp_path):
    Cache(tmp_path).put("earlier", b"kept")
    script = (
        "import resource, sys; from kernelpick.cache import Cache\n"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (40_000, 40_000))\n"
        "for size in (30_000, 100_000, 100_001): Cache(sys.argv[1]).put(str(size), bytes(size))"
    )
    ran = run_python("-c", script, tmp_path)
    assert (ran.code, ran.err.count("CacheWarning")) == (0, 1)
    assert list(tmp_path.rglob("*.val")) == []
    assert dict(Cache(tmp_path).items()) == {"earlier": b"kept"}


def test_a_stopped_holder_of_the_lock_is_not_waited_for_for_ever(tmp_path, monkeypatch):
    script = (
        "import sys; from kernelpick.cache import Cache\n"
        "with Cache(sys.argv[1]).lock(sys.argv[2], 1): print(flush=True); input()"
    )
    command = [sys.executable, "-c", script, tmp_path, cache_key(REQUEST)]
    monkeypatch.setattr(Compiler, "_compile", lambda *_: (BINARY, True))
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        holder.send_signal(signal.SIGSTOP)
        try:
            assert Compiler(Cache(tmp_path), timeout=0.1).get(REQUEST, H100).binary == BINARY
        finally:
            holder.kill()


def test_a_passing_failure_is_tried_again_after_a_while(tmp_path, monkeypatch):
    outcomes = iter([("no answer within 120 s", False), (BINARY, True)])
    monkeypatch.setattr(Compiler, "_compile", lambda *_: next(outcomes))
    compiler = Compiler(Cache(tmp_path), timeout=1)
    for _ in range(2):
        with pytest.raises(CompileError, match="no answer"):
            compiler.get(REQUEST, H100)
    later = time.monotonic() + compiling.RETRY_SECONDS
    monkeypatch.setattr(time, "monotonic", lambda: later)
    assert compiler.get(REQUEST, H100).binary == BINARY


@pytest.mark.parametrize(
    "cause",
    [
        OSError(28, "No space left on device"),
        RuntimeError("`ptxas` failed with error code -9"),
        RuntimeError("ptxas fatal : Output file 'a.o' could not be opened"),
        RuntimeError("std::bad_alloc"),
        RuntimeError("Cannot find ptxas"),
        ImportError("libz.so.1"),
    ],
)
def test_the_machines_fault_is_not_taken_for_a_refusal(monkeypatch, cause):
    def compile(request):
        raise RuntimeError("at 3:4") from cause

    monkeypatch.setattr("kernelpick.jit.triton_backend.entry.compile", compile)
    with pytest.raises(OSError, match=type(cause).__name__):
        compile_here(pack_request(REQUEST))


@pytest.mark.skipif(not os.access("/dev/shm", os.W_OK), reason="needs /dev/shm")
def test_a_worker_runs_in_memory_when_the_temporary_folder_is_unusable(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "gone"))
    worker = Worker()
    assert worker.call("tempfile:gettempdir", timeout=60).startswith("/dev/shm/kernelpick-")
    worker.close()
