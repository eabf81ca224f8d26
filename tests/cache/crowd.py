"""Sixteen processes that ask for the same binaries at once. Only the compile itself is replaced."""

import builtins
import errno
import fcntl
import io
import json
import multiprocessing
import os
import random
import sqlite3
import sys
import warnings
from functools import partial
from pathlib import Path

from kernelpick.cache import Cache, database, files
from kernelpick.jit.backend import Binary, Request
from kernelpick.jit.compiler import Compiler, cache_key
from kernelpick.variants.target import find_target
from kernelpick.variants.template import Source

PROCESSES = 16
TARGET, FORK = find_target("h100"), multiprocessing.get_context("fork")


def request_of(size):
    return Request(Source("triton", Path(), Path("kernels.py"), "kernel"), "sm_90", 32, "code", str(size))


def fake_compile(self, request):
    return Binary("kernel", "cubin", random.Random(0).randbytes(int(request.spec)), 0, 0, 0, 32, ""), True


def fetch(folder, size):
    """Whether the bytes are right, and whether they were compiled."""
    got = Compiler(Cache(folder), timeout=60).get(request_of(size), TARGET)
    return got.binary == fake_compile(None, request_of(size))[0], not got.cached


def unreliable_disk(folder):
    rng, injected = random.Random(os.getpid()), []

    def failing(function, *args, **kwargs):
        if rng.random() < 0.2:
            injected.append(code := rng.choice([errno.EBUSY, errno.ESTALE]))
            if function is connect:
                function(folder / "absent" / database.NAME)  # SQLite words every such fault alike
            raise OSError(code, os.strerror(code))
        return function(*args, **kwargs)

    connect = sqlite3.connect
    for owner, names in {os: "open stat mkdir", builtins: "open", io: "open", fcntl: "flock"}.items():
        for name in names.split():
            setattr(owner, name, partial(failing, getattr(owner, name)))
    sqlite3.connect = partial(failing, connect)
    return [fetch(folder, size) for size in (100, 5_000, 50_000, 100_000) * 2], len(injected)


def cold_starts(folder):
    """The last folder's database is locked, by the parent."""
    rounds = []
    for number in range(30):
        together.wait()
        database.PATIENCE = 0.05 if number == 29 else 60
        rounds.append(fetch(folder / str(number), 100))
    return rounds


def main(scene, folder):
    global together
    warnings.simplefilter("ignore")
    files.LOCAL_LOCKS = folder
    Compiler._compile, together = fake_compile, FORK.Barrier(PROCESSES)
    cache_key(request_of(0))  # imports the back end once
    with FORK.Pool(PROCESSES) as pool:
        (held := Cache(folder / "29").folder).mkdir(parents=True)
        holder = sqlite3.connect(held / database.NAME)
        holder.execute("BEGIN EXCLUSIVE")
        print(json.dumps(pool.map(globals()[scene], [folder] * PROCESSES, chunksize=1)))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
