"""A kernel written for `triton.autotune`, with that one line changed; and its use in torch.compile."""

import torch
import triton
import triton.language as tl

import kernelpick as kp


@kp.autotune(
    configs=[
        triton.Config({"BLOCK": block}, num_warps=warps) for block in (256, 1024, 4096) for warps in (2, 8)
    ],
    key=["n"],
)
@triton.jit
def swish_kernel(x, out, n, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + offsets, offsets < n).to(tl.float32)
    tl.store(out + offsets, values * tl.sigmoid(values), offsets < n)


# As a custom op, it keeps its pick for each call inside a compiled graph.
@torch.library.custom_op("example::swish", mutates_args=())
def swish(x: torch.Tensor) -> torch.Tensor:
    x = x.contiguous()
    out = torch.empty_like(x)
    swish_kernel[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](x, out, x.numel())
    return out


swish.register_fake(lambda x: x.new_empty(x.shape))

if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"  # on the CPU, set TRITON_INTERPRET=1
    compiled = torch.compile(lambda x: swish(x) + 1, fullgraph=True, dynamic=True, backend="aot_eager")
    for n in (1000, 6000):
        x = torch.randn(n, device=device)
        torch.testing.assert_close(compiled(x), torch.nn.functional.silu(x) + 1)
        print(f"n={n} is correct, with {swish_kernel.best_config}")
