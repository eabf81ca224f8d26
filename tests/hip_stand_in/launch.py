"""Makes plans out of the cache alone, calls each, and prints what reached the stand-in.

The argument is a JSON list of `[engine's folder, problem, knobs]`, which an arch and the strides of some of
the tensors may follow.
"""

import json
import sys
from functools import cache
from pathlib import Path

import torch

from hip_stand_in.device import become, launches
from kernelpick.jit.compiler import Compiler
from kernelpick.jit.tensors import torch_dtype
from kernelpick.runtime.engine import Engine
from kernelpick.variants.descriptors.build import load_engine


@cache
def open_engine(folder):
    spec = load_engine(Path(folder))
    return Engine(spec), spec.signature


def call(folder, problem, knobs, arch="gfx942", strides=None):
    become(arch)
    engine, signature = open_engine(folder)
    tensors = {
        name: torch.empty_strided(
            layout.dims, (strides or {}).get(name, layout.strides), dtype=torch_dtype(layout.dtype)
        )
        for name, layout in signature.problem(problem).layouts.items()
    }
    plan = engine.plan(**problem | tensors, knobs=knobs)
    tensors["workspace"] = torch.empty(plan.workspace_bytes, dtype=torch.uint8)
    launches.clear()
    plan(**tensors)
    return {
        "launches": launches.copy(),
        "addresses": {name: each.data_ptr() for name, each in tensors.items()},
    }


if __name__ == "__main__":
    del Compiler._compile
    print(json.dumps([call(*case) for case in json.loads(sys.argv[1])]))
