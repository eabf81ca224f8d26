"""What large descriptors cost to load and count, and how soon hostile ones are refused.

Each case runs `kernelpick expand --count` in a new process, so the figures include Python's start and the
imports. The first row shows those alone. The time is the least of a few runs.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

SOURCE = {"kind": "triton", "source": "kernels.py", "entry": "kernel"}
CONSTRAINTS = ["f0 * f1 <= 90", "f2 + f3 != 7 or f4 > 1", "divisible(f0 * f4, 2) or f1 < 9"]


def header(name: str) -> dict[str, str]:
    return {"version": "1.0", "id": str(uuid.uuid5(uuid.NAMESPACE_OID, name)), "name": f"bench:{name}"}


def write(folder: Path, fields: list[dict[str, Any]], kernels: list[Any]) -> None:
    ids = {kind: header(kind)["id"] for kind in ("ued", "kmd", "udd")}
    bodies = {
        "ued": {"metadata": ids["kmd"]},
        "kmd": {"fields": fields},
        "udd": {"launches": [{"name": "main", "grid": {"x": 1}, "args": {}}]},
        "kdp": {"engine": ids["ued"], "dispatch": ids["udd"], "matchers": [], "kernelDescriptors": kernels},
    }
    for kind, body in bodies.items():
        (folder / f"bench.{kind}.json").write_text(json.dumps(header(kind) | body))


def template(folder: Path, digits: int = 5, constraints: list[Any] = CONSTRAINTS) -> None:
    fields = [{"name": f"f{i}", "type": "int", "enum": list(range(1, 11))} for i in range(digits)]
    write(folder, fields, [header("template") | {"kernel_source": SOURCE, "constraints": constraints}])


def plain(folder: Path, count: int, *, inline: bool) -> None:
    """Prebuilt kernels, as hipDNN's packs hold them."""
    kernels = [
        header(f"k{i}")
        | {
            "kernel_source": {"kind": "hsaco", "file": f"k{i}.hsaco", "symbol": "kernel"},
            "metadata": {"f0": i % 10, "f1": i // 10 % 10, "f2": i // 100, "dtype": "HALF"},
        }
        for i in range(count)
    ]
    for i, kernel in enumerate([] if inline else kernels):
        (folder / f"k{i}.ukd.json").write_text(json.dumps(kernel))
    fields = [*({"name": f"f{i}", "type": "int"} for i in range(3)), {"name": "dtype", "type": "string"}]
    write(folder, fields, kernels if inline else [kernel["id"] for kernel in kernels])


def raw(folder: Path, text: str) -> None:
    template(folder)
    (folder / "raw.ukd.json").write_text(text)


def oversized(folder: Path) -> None:
    raw(folder, "")
    os.truncate(folder / "raw.ukd.json", 2**30)


def constraint(source: Any) -> Callable[[Path], None]:
    return partial(template, constraints=[source])


LOADS: dict[str, Callable[[Path], None]] = {
    "10 points": partial(template, digits=1, constraints=[]),
    "100,000 points, 3 constraints": partial(template, digits=5),
    "1,000,000 points, 3 constraints": partial(template, digits=6),
    "10,000,000 points, 3 constraints": partial(template, digits=7),
    "1,000 UKDs, inline": partial(plain, count=1_000, inline=True),
    "10,000 UKDs, inline": partial(plain, count=10_000, inline=True),
    "100,000 UKDs, inline": partial(plain, count=100_000, inline=True),
    "1,000 UKDs, a file each": partial(plain, count=1_000, inline=False),
    "10,000 UKDs, a file each": partial(plain, count=10_000, inline=False),
}
REFUSALS: dict[str, Callable[[Path], None]] = {
    "10^12 points": partial(template, digits=12),
    "10,000 nested brackets, in JSON": partial(raw, text="[" * 10_000 + "]" * 10_000),
    "10,000 nested brackets, in infix": constraint("(" * 10_000 + "1" + ")" * 10_000),
    "9**9**9": constraint("f0 < 9**9**9"),
    "a million operands": constraint({"+": [1] * 1_000_000}),
    "comparisons that double 90 times": constraint("0<(" * 90 + "f0" + ")<9" * 90),
    "an integer of a million digits": partial(raw, text='{"priority": ' + "9" * 1_000_000 + "}"),
    "a file of 1 GiB": oversized,
}


def measure(folder: Path) -> tuple[float, float, float, int, str]:
    """Wall and CPU seconds, the peak in MB, the exit status, and the count of variants or a refusal."""
    # A child's peak starts from its parent's, so the child reports its own.
    program = (
        "import atexit, re, sys; from kernelpick.cli import main\n"
        "status = lambda: open('/proc/self/status').read()\n"
        "atexit.register(lambda: print(re.search(r'VmHWM:\\s*(\\d+)', status())[1]))\n"
        "main(['expand', sys.argv[1], '--count'])"
    )
    before, start = os.times(), time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-c", program, folder], capture_output=True, text=True, check=False
    )
    wall, after = time.perf_counter() - start, os.times()
    *count, peak = done.stdout.split()
    cpu = sum(after[2:4]) - sum(before[2:4])
    return wall, cpu, int(peak) * 1024 / 1e6, done.returncode, f"{int(count[0]):,}" if count else "refused"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    runs = parser.parse_args().runs
    print(f"{'case':36}{'variants':>10}{'wall s':>8}{'CPU s':>7}{'peak MB':>9}")
    for name, make in (LOADS | REFUSALS).items():
        with tempfile.TemporaryDirectory() as folder:
            make(Path(folder))
            walls, cpus, peaks, codes, results = zip(
                *(measure(Path(folder)) for _ in range(runs)), strict=True
            )
        if set(codes) != {2 if name in REFUSALS else 0}:
            sys.exit(f"{name}: the exit status was {codes[0]}")
        print(f"{name:36}{results[0]:>10}{min(walls):8.2f}{min(cpus):7.2f}{max(peaks):9.0f}", flush=True)


if __name__ == "__main__":
    main()
