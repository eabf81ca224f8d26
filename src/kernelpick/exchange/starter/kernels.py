"""out = silu(gate) * up"""

import triton
import triton.language as tl


@triton.jit
def swiglu(gate: tl.tensor, up: tl.tensor, out: tl.tensor, n: tl.tensor, BLOCK: tl.constexpr) -> None:
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = offsets < n
    gates = tl.load(gate + offsets, inside).to(tl.float32)
    ups = tl.load(up + offsets, inside).to(tl.float32)
    tl.store(out + offsets, gates * tl.sigmoid(gates) * ups, inside)
