"""An engine with variants that misbehave on purpose. They run only in Triton's interpreter."""

from support import HOST, launch, write_toy

FAULTS = {
    "half": "wrong",
    "nan": "wrong",
    "trespass": "wrong",
    "raise": "error",
    "hang": "hang",
    "abort": "abort",
}

KERNELS = """
import os
import time

import triton
import triton.language as tl


@triton.jit
def scale(x, out, n, BLOCK: tl.constexpr, FAULT: tl.constexpr):
    if FAULT == "raise":
        raise RuntimeError("planted")
    if FAULT == "hang":
        time.sleep(1000)
    if FAULT == "abort":
        os.abort()
    if FAULT == "none":
        time.sleep(0.002)  # the faulty variants are the fastest
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + offsets, offsets < n) * (float("nan") if FAULT == "nan" else 2.0)
    tl.store(out + offsets, values, offsets < (n // 2 if FAULT == "half" else n))
    if FAULT == "trespass":
        tl.store(x + offsets, values, offsets < n)
"""


def write_planted(
    folder, faults=tuple(FAULTS), kernels=KERNELS, host=HOST, blocks=(16, 32, 64), name="test:scale"
):
    fields = [
        {"name": "block", "type": "int", "enum": list(blocks)},
        {"name": "num_warps", "type": "int", "default_value": 1},
        {"name": "fault", "type": "string", "default_value": "none"},
    ]
    return write_toy(
        folder,
        kernels=kernels,
        host=host,
        ued={"name": name},
        kmd={"fields": fields},
        ukd={"grid_variants": [*({"block": 32, "fault": fault} for fault in faults), {}]},
        udd={"launches": [launch(constants={"BLOCK": "block", "FAULT": "fault"})]},
    )
