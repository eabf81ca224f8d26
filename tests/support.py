"""A small engine for tests to bend, and ways to run the product."""

import json
import os
import subprocess
import sys
import uuid
from collections import Counter
from contextlib import contextmanager
from typing import NamedTuple

KERNELS = """
import triton
import triton.language as tl

from . import helpers


@triton.jit
def scale(x, out, n, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + offsets, offsets < n)
    tl.store(out + offsets, helpers.times(values) + helpers.SHIFT, offsets < n)
"""
HELPERS = """
import triton
import triton.language as tl

FACTOR = tl.constexpr(2)
SHIFT = tl.constexpr(0)


@triton.jit
def times(values):
    return values * FACTOR
"""
HOST = """
import torch


def inputs(problem, seed, device):
    return {"x": torch.randn(problem["n"], generator=torch.Generator().manual_seed(seed)).to(device)}


def problems(seed):
    return [{"n": n} for n in (48, 80, 112, 160, 208, 256)]


def reference(problem, tensors):
    return {"out": 2 * tensors["x"]}
"""


def id_of(name):
    return str(uuid.uuid5(uuid.NAMESPACE_OID, name))


def launch(**changes):
    return {
        "name": "main",
        "grid": {"x": "ceil_div(n, block)"},
        "args": {"x": "x", "out": "out", "n": "n"},
        "constants": {"BLOCK": "block"},
        "options": {"num_warps": "num_warps"},
    } | changes


def toy_descriptors():
    """`out = 2 * x`."""
    bodies = {
        "ued": {
            "name": "test:scale",
            "metadata": id_of("kmd"),
            "problem": [{"name": "n", "type": "int"}],
            "tensors": [
                {"name": "x", "shape": ["n"], "dtype": "fp32"},
                {"name": "out", "shape": ["n"], "dtype": "fp32", "access": "write"},
            ],
            "host": "host.py",
        },
        "kmd": {
            "fields": [
                {"name": "block", "type": "int", "enum": [32, 64, 128]},
                {"name": "num_warps", "type": "int", "default_value": 1},
            ]
        },
        "umd": {"name": "the block is no larger than n", "scope": "kernel", "criteria": "block <= n"},
        "udd": {"launches": [launch()]},
        "ukd": {"kernel_source": {"kind": "triton", "source": "kernels.py", "entry": "scale"}},
        "kdp": {
            "engine": id_of("ued"),
            "dispatch": id_of("udd"),
            "matchers": [id_of("umd")],
            "kernelDescriptors": [id_of("ukd")],
        },
    }
    return {
        kind: {"version": "1.0", "id": id_of(kind), "name": "toy"} | body for kind, body in bodies.items()
    }


def write_toy(folder, *, kernels=KERNELS, helpers=HELPERS, host=HOST, **changes):
    """Write the toy engine. `ukd={...}` and the like are merged into that descriptor."""
    folder.mkdir(parents=True, exist_ok=True)
    for kind, body in toy_descriptors().items():
        (folder / f"toy.{kind}.json").write_text(json.dumps(body | changes.get(kind, {}), indent=1))
    for name, text in {"kernels": kernels, "helpers": helpers, "host": host}.items():
        (folder / f"{name}.py").write_text(text)
    return folder


class Ran(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out)

    def refused(self, code=2):
        """The one line of the error."""
        assert (self.code, self.out) == (code, ""), self.err
        (line,) = self.err.splitlines()
        return line


def without_gpu(**env):
    """The environment of a machine with neither a GPU nor the interpreter."""
    return os.environ | {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "0"} | env


def run_python(*args, env=None):
    done = subprocess.run(
        [sys.executable, *map(str, args)], env=env, capture_output=True, text=True, timeout=500, check=False
    )
    return Ran(done.returncode, done.stdout, done.stderr)


@contextmanager
def operations_in():
    """Counts the calls of each of `kp.ops`, once the block has ended."""
    from torch.autograd.profiler import profile

    counts = Counter()
    with profile() as seen:
        yield counts
    names = (each.name.partition("kernelpick::") for each in seen.function_events)
    counts.update(name for before, _, name in names if name and not before)
