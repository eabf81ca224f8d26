"""`pick` and `using`: a mixture-of-experts GEMM, whose tokens are laid out by the tile before the launch."""

import torch
import triton
import triton.language as tl

import kernelpick as kp


@kp.template(
    key=["M", "N", "K"],
    enum={"BLOCK_M": [16, 64, 128], "BLOCK_N": [32, 128], "BLOCK_K": [32, 64], "num_stages": [2, 3]},
    constraints=["BLOCK_M <= 2 * BLOCK_N"],
)
@triton.jit
def experts_kernel(
    x, weights, out, slots, tile_experts, M, N, K,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """Each tile of `slots` lists tokens of one expert, padded with M."""
    tokens = tl.load(slots + tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M))[:, None]
    columns = (tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N))[None, :]
    weight = weights + tl.load(tile_experts + tl.program_id(0)) * N * K
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, K, BLOCK_K):
        depth = start + tl.arange(0, BLOCK_K)
        left = tl.load(x + tokens * K + depth[None, :], (tokens < M) & (depth < K)[None, :], other=0.0)
        right = tl.load(
            weight + columns * K + depth[:, None], (columns < N) & (depth < K)[:, None], other=0.0
        )
        total = tl.dot(left, right, total)
    tl.store(out + tokens * N + columns, total, (tokens < M) & (columns < N))


def align(routes, experts, tile):
    """The tokens sorted by expert, with each expert's padded to whole tiles; and each tile's expert."""
    counts = torch.bincount(routes, minlength=experts)
    tiles = (counts + tile - 1) // tile
    padding = tiles * tile - counts
    sorted_routes, tokens = routes.sort(stable=True)
    slots = routes.new_full((int(tiles.sum()) * tile,), len(routes))
    slots[torch.arange(len(routes), device=routes.device) + (padding.cumsum(0) - padding)[sorted_routes]] = (
        tokens
    )
    return slots, torch.repeat_interleave(tiles)


def run_experts(x, weights, routes):
    (m, k), (experts, n, _) = x.shape, weights.shape
    variant = experts_kernel.pick(M=m, N=n, K=k)
    slots, tile_experts = align(routes, experts, variant.metadata["BLOCK_M"])
    out = x.new_empty(m, n)
    grid = (len(tile_experts), triton.cdiv(n, variant.metadata["BLOCK_N"]))
    experts_kernel.using(variant)[grid](x, weights, out, slots, tile_experts, m, n, k)
    return out, variant


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"  # on the CPU, set TRITON_INTERPRET=1
    weights = torch.randn(4, 48, 80, device=device).half() / 9
    for m in (5, 300):
        x, routes = torch.randn(m, 80, device=device).half(), torch.randint(4, (m,), device=device)
        out, variant = run_experts(x, weights, routes)
        exact = torch.einsum("mk,mnk->mn", x.float(), weights[routes].float())
        torch.testing.assert_close(out.float(), exact, atol=1e-3, rtol=1e-3)
        print(f"m={m} is correct, with {variant}")
