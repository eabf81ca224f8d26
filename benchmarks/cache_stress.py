"""Processes share one cache while they are killed at random, and its files are truncated and garbled.

python benchmarks/cache_stress.py [--processes 16] [--kills 200]

Requests take the product's own path, through its locks, eviction and the guard on Triton's folder. Only the
compile is replaced, by a pause and bytes that follow from the request, so every answer can be checked.
"""

import argparse
import json
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
import traceback
import warnings
from collections import Counter
from contextlib import suppress
from pathlib import Path

from triton.runtime.cache import get_cache_manager

from kernelpick.cache import Cache, CacheWarning
from kernelpick.jit.backend import Binary, Request
from kernelpick.jit.compiler import Compiler, cache_key
from kernelpick.jit.triton_backend.own_cache import Guard
from kernelpick.variants.target import find_target
from kernelpick.variants.template import Source

KEYS, CALM_KEYS, LAUNCHERS = 400, 40, 20
LIMIT = 2 * 2**20  # a tenth of what the keys would take
HANG = 30  # seconds for one request
TARGET, SOURCE = find_target("h100"), Source("triton", Path(), Path("kernels.py"), "kernel")
FIGURES = ("requests", "compiles", "wrong", "failed", "slowest", "since")
FORK = multiprocessing.get_context("fork")


def request_of(number):
    return Request(SOURCE, TARGET.arch, TARGET.warp_size, "code", str(number))


def bytes_of(number):
    """Small values lie in the database, and large ones in files."""
    rng = random.Random(number)
    return rng.randbytes(rng.choice([2_000, 20_000, 50_000, 120_000]))


class Tally:
    """One process's figures, in memory that outlives it. It takes no lock, which a kill could leave held."""

    def __init__(self):
        self._values = FORK.RawArray("d", len(FIGURES))

    def __getitem__(self, name):
        return self._values[FIGURES.index(name)]

    def __setitem__(self, name, value):
        self._values[FIGURES.index(name)] = value


class PausingCompiler(Compiler):
    def __init__(self, cache, tally):
        super().__init__(cache, timeout=120)
        self._tally = tally

    def _compile(self, request):
        self._tally["compiles"] += 1
        time.sleep(0.03)
        return Binary("kernel", "cubin", bytes_of(int(request.spec)), 0, 0, 0, 32, ""), True


def launcher(cache, number):
    """As Triton finds or stores a C launcher."""
    with Guard(lambda: cache, lambda: True):
        files = get_cache_manager(f"{number:064x}")
        return Path(files.get_file("launcher.so") or files.put(bytes_of(number), "launcher.so")).read_bytes()


def serve(folder, tally, stop, numbers):
    warnings.simplefilter("ignore", CacheWarning)
    cache = Cache(folder, LIMIT)
    for number in numbers():
        if stop.value:
            return
        tally["since"] = start = time.monotonic()
        try:
            # A new compiler each time, so that its memory does not answer for the disk.
            code = PausingCompiler(cache, tally).get(request_of(number), TARGET).binary.code
            tally["wrong"] += code != bytes_of(number)
            tally["wrong"] += launcher(cache, number % LAUNCHERS) != bytes_of(number % LAUNCHERS)
        except Exception:
            traceback.print_exc()
            tally["failed"] += 1
        tally["requests"] += 1
        tally["slowest"], tally["since"] = max(tally["slowest"], time.monotonic() - start), 0


def at_random():
    rng = random.Random()
    while True:
        time.sleep(rng.uniform(0, 0.06))
        yield int(KEYS * rng.random() ** 6)  # a few keys are hot, so that damage meets readers


def damage(folder, rng):
    """Returns what was done. The database gets a third of it."""
    files = [
        Path(where, name) for where, _, names in os.walk(folder) if "locks" not in where for name in names
    ]
    databases = [file for file in files if file.name.startswith("cache.db")]
    how = rng.choice(["emptied", "truncated", "garbled", "garbled"])
    with suppress(OSError, IndexError, ValueError):  # it has just gone, or is empty already
        file = rng.choice(databases if rng.random() < 1 / 3 else files)
        with file.open("r+b") as opened:
            place = rng.randrange(file.stat().st_size)
            if how == "garbled":
                opened.seek(place)
                opened.write(rng.randbytes(64))
            else:
                opened.truncate(place if how == "truncated" else 0)
        return f"{how} {'database' if file in databases else 'other'}"
    return None


def run(folder, processes, numbers, kills):
    stop, rng, done = FORK.RawValue("b"), random.Random(0), Counter()
    tallies = []

    def start():
        tallies.append(Tally())
        child = FORK.Process(target=serve, args=(folder, tallies[-1], stop, numbers))
        child.start()
        return child, tallies[-1]

    children = [start() for _ in range(processes)]
    for _ in range(kills):
        time.sleep(rng.uniform(0.1, 0.3))
        done[damage(folder, rng)] += 1
        child, tally = children.pop(rng.randrange(processes))
        child.kill()
        child.join()
        done["killed in a request"] += bool(tally["since"])
        done["hung"] += bool(tally["since"]) and time.monotonic() - tally["since"] > HANG
        done["died"] += child.exitcode != -signal.SIGKILL
        children.append(start())
    stop.value = bool(kills)
    for child, _ in children:
        child.join(HANG)
        done["hung"] += child.is_alive()
        done["died"] += child.exitcode not in (0, None)
        child.kill()
    del done[None]
    totals = {name: int(sum(each[name] for each in tallies)) for name in FIGURES[:4]}
    return totals | {
        "slowest_s": round(max(each["slowest"] for each in tallies), 2),
        **dict(sorted(done.items())),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--processes", type=int, default=16)
    parser.add_argument("--kills", type=int, default=200)
    options = parser.parse_args()
    cache_key(request_of(0))  # imports the back end once, for every child
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "cache")
        os.environ["TRITON_CACHE_DIR"] = str(folder / "triton")
        tempfile.tempdir = scratch  # killed processes leave their private files behind
        calm = run(folder, options.processes, lambda: range(CALM_KEYS), 0)
        storm = run(folder, options.processes, at_random, options.kills)
        after = run(folder, options.processes, lambda: range(KEYS, KEYS + CALM_KEYS), 0)
    print(json.dumps({"calm": calm, "storm": storm, "afterwards": after}, indent=2))
    faults = sum(each[name] for each in (calm, storm, after) for name in ("wrong", "failed", "hung", "died"))
    repeated = calm["compiles"] - CALM_KEYS
    print(f"{faults} faults; {repeated} compiles repeated before anything was damaged")
    sys.exit(bool(faults or repeated))


if __name__ == "__main__":
    main()
