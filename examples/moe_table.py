"""A function template in place of a `get_config()` look-up: a mixture-of-experts GEMM that sorts its tokens.

The variants are those of a table in vLLM's format, whose values are made up. As it stands, a first call times
them. To pick as vLLM would, by the nearest number of tokens, attach the table:

kernelpick import examples/moe_configs --rename M=x_0,E=weights_0,N=weights_1 \
    --install examples/moe_table.py:experts
"""

import json
from pathlib import Path

import torch
import triton
import triton.language as tl

import kernelpick as kp

TABLES = sorted(Path(__file__).with_name("moe_configs").glob("*.json"))
CONFIGS = [config for table in TABLES for config in json.loads(table.read_text()).values()]


@triton.jit
def multiply_tiles(
    x, weights, out, slots, owners, M, N, K, E,
    BLOCK_SIZE_M: tl.constexpr, BLOCK_SIZE_N: tl.constexpr, BLOCK_SIZE_K: tl.constexpr,
):  # fmt: skip
    expert = tl.load(owners + tl.program_id(0))
    if expert < E:
        rows = tl.load(slots + tl.program_id(0) * BLOCK_SIZE_M + tl.arange(0, BLOCK_SIZE_M))[:, None]
        columns = (tl.program_id(1) * BLOCK_SIZE_N + tl.arange(0, BLOCK_SIZE_N))[None, :]
        depth = tl.arange(0, BLOCK_SIZE_K)
        left, right = x + rows * K + depth[None, :], weights + (expert * N + columns) * K + depth[:, None]
        total = tl.zeros((BLOCK_SIZE_M, BLOCK_SIZE_N), tl.float32)
        for done in range(0, K, BLOCK_SIZE_K):
            tokens = tl.load(left + done, (rows < M) & (depth < K - done)[None, :], other=0.0)
            weight = tl.load(right + done, (columns < N) & (depth < K - done)[:, None], other=0.0)
            total = tl.dot(tokens, weight, total)
        tl.store(out + rows * N + columns, total, (rows < M) & (columns < N))


def sort_by_tile(routes, experts, tile):
    """Each expert's tokens, padded to whole tiles, and each tile's expert.

    There is room for any routing's tiles, so the host reads nothing, and a CUDA graph can hold the call.
    """
    tokens, device = len(routes), routes.device
    counts = routes.new_zeros(experts).scatter_add_(0, routes, torch.ones_like(routes))
    tiles = (counts + tile - 1) // tile
    padding = tiles * tile - counts
    ordered, order = routes.sort(stable=True)
    most = tokens // tile + min(experts, tokens)
    places = torch.arange(tokens, device=device) + (padding.cumsum(0) - padding)[ordered]
    slots = routes.new_full((most * tile,), tokens).scatter_(0, places, order)
    return slots, torch.searchsorted(tiles.cumsum(0), torch.arange(most, device=device), right=True)


@kp.template(key=["x_0", "weights_1", "weights_2"], grid_variants=CONFIGS)
def experts(x, weights, routes, **config):
    """`out[i] = weights[routes[i]] @ x[i]`"""
    (m, k), (e, n, _) = x.shape, weights.shape
    slots, owners = sort_by_tile(routes, e, config["BLOCK_SIZE_M"])
    out = x.new_empty(m, n)
    grid = (len(owners), triton.cdiv(n, config["BLOCK_SIZE_N"]))
    multiply_tiles[grid](x.contiguous(), weights.contiguous(), out, slots, owners, m, n, k, e, **config)
    return out


def check(tokens):
    device = "cuda" if torch.cuda.is_available() else "cpu"  # on the CPU, set TRITON_INTERPRET=1
    x, weights = (
        torch.randn(tokens, 80, device=device).half(),
        torch.randn(4, 48, 80, device=device).half() / 9,
    )
    routes = torch.randint(4, (tokens,), device=device)
    exact = (weights[routes].float() @ x.float()[:, :, None]).squeeze(2)
    torch.testing.assert_close(experts(x, weights, routes).float(), exact, atol=1e-3, rtol=1e-3)


if __name__ == "__main__":
    for tokens in (5, 200):
        check(tokens)
        print(f"{tokens} tokens is correct, with {experts.best_config}")
