import triton
import triton.language as tl


@triton.jit
def scale(x, out, n, stride, FACTOR: tl.constexpr, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + offsets, FACTOR * tl.load(x + offsets * stride, offsets < n), offsets < n)
