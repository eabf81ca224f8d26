"""The toy engine, `out = 2 * x`, with two Gluon templates beside its Triton one."""

import json

from support import id_of, launch, write_toy

KERNELS = """
import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma

# Gluon is experimental, and renamed these.
load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global


def spread(args):
    return gl.BlockedLayout([args["BLOCK"] // 32], [args["LANES"]], [args["num_warps"]], [0])


@triton.heuristics({"LAYOUT": spread})
@gluon.jit
def scale(x, out, n, BLOCK: gl.constexpr, LANES: gl.constexpr, LAYOUT: gl.constexpr):
    offsets = gl.program_id(0) * BLOCK + gl.arange(0, BLOCK, LAYOUT)
    gl.store(out + offsets, 2 * gl.load(x + offsets, offsets < n), offsets < n)


@gluon.jit
def by_tma(source, result, ROWS: gl.constexpr):
    layout: gl.constexpr = gl.BlockedLayout([1, 4], [4, 8], [gl.num_warps(), 1], [1, 0])
    tile = gl.allocate_shared_memory(source.dtype, [ROWS, 32], source.layout)
    arrived = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
    mbarrier.init(arrived, count=1)
    mbarrier.expect(arrived, source.block_type.nbytes)
    load(source, [gl.program_id(0) * ROWS, 0], arrived, tile)
    mbarrier.wait(arrived, 0)
    mbarrier.invalidate(arrived)
    tile.store(2 * tile.load(layout))
    fence_async_shared()
    store(result, [gl.program_id(0) * ROWS, 0], tile)
    tma.store_wait(0)
"""


def _rows(tensor):
    return {"tensor": tensor, "block": ["block // 4", 32], "shape": ["n // 32", 32], "strides": [32, 1]}


LAUNCHES = {
    "scale": launch(constants={"BLOCK": "block", "LANES": "device.warp_size"}),
    "by_tma": launch(
        grid={"x": "ceil_div(n, 8 * block)"},
        args={},
        constants={"ROWS": "block // 4"},
        tensor_descriptors={"source": _rows("x"), "result": _rows("out")},
    ),
}


def write_gluon_toy(folder, kind="gluon"):
    """Each kernel has a pack of its name, which has precedence over Triton's."""
    write_toy(folder)
    (folder / "dialect.py").write_text(KERNELS)
    for name, step in LAUNCHES.items():
        source = {"kind": kind, "source": "dialect.py", "entry": name}
        template = {"version": "1.0", "id": id_of(name), "name": name, "kernel_source": source}
        pack = {"engine": id_of("ued"), "dispatch": id_of(f"{name}.udd"), "matchers": [], "precedence": 1}
        for suffix, body in {
            "udd": {"launches": [step]},
            "kdp": pack | {"kernelDescriptors": [template]},
        }.items():
            head = {"version": "1.0", "id": id_of(f"{name}.{suffix}"), "name": name}
            (folder / f"{name}.{suffix}.json").write_text(json.dumps(head | body))
    return folder
