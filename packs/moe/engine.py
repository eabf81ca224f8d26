"""The engine `moe`: its variants, and the launches that each makes."""

import math
from typing import Any

import torch
import triton
from torch import Tensor
from triton import cdiv
from triton.tools.tensor_descriptor import TensorDescriptor

import kernelpick as kp

from .kernels import moe_count, moe_product, moe_quantise, moe_sort, moe_sum

# For each height, the tiles that either product may take: weight rows, depth, warps and stages.
NVIDIA = {
    16: [(32, 128, 2, 4), (32, 256, 2, 5), (64, 64, 4, 4), (64, 128, 4, 4), (128, 128, 4, 4)],
    32: [(64, 128, 4, 4), (128, 64, 4, 4)],
    64: [(128, 64, 4, 3), (128, 64, 4, 4), (256, 64, 8, 4), (128, 128, 4, 3), (128, 128, 4, 4)],
    128: [(128, 64, 4, 3), (128, 64, 8, 3), (256, 64, 8, 4), (128, 128, 8, 5), (256, 128, 8, 4)],
}
AMD = {
    16: [(32, 256, 2, 2), (64, 64, 4, 2), (64, 128, 4, 2), (128, 128, 4, 2)],
    32: [(64, 128, 4, 2), (128, 128, 8, 2)],
    64: [(128, 64, 4, 2), (128, 128, 8, 2)],
    128: [(128, 64, 4, 2), (128, 128, 8, 2), (256, 64, 8, 2)],
}
AMD_OPTIONS = [
    {"matrix_instr_nonkdim": 16, "kpack": kpack, "waves_per_eu": waves}
    for kpack, waves in [(1, None), (2, None), (1, 2)]
]
FIELDS = [f"{product}_{part}" for product in ("up", "down") for part in ("n", "k", "warps", "stages")]
VARIANTS = [
    {"block_m": height, **dict(zip(FIELDS, up + down, strict=True)), **options}
    for options in [{}, *AMD_OPTIONS]
    for height, tiles in (AMD if options else NVIDIA).items()
    for up in tiles
    for down in tiles
]

# Only the device knows the routing. These are the means if experts' loads are exponentially distributed.
ACTIVE = "(experts * tokens * top_k / max(experts + (tokens - 1) * top_k, 1))"
TILES = f"max({ACTIVE}, tokens * top_k / block_m + {ACTIVE} / 2)"
WIDTH = "(2 if weight_dtype == dtype else 1)"
LOAD = WIDTH + " * (block_m + {0}_n) * {0}_k"
SHARED = LOAD + " * ({0}_stages - present(kpack))"


def work(product: str, n: str, k: str) -> dict[str, str]:
    """A program that fills its compute unit idles for about three steps, as it starts and ends."""
    return {
        "programs": f"ceil_div({TILES}, 1) * ceil_div({n}, {product}_n)",
        "warps": f"{product}_warps",
        "stages": f"{product}_stages",
        "steps": f"ceil_div({k}, {product}_k) + 3 * (2 * {SHARED.format(product)} > device.lds_per_cu)",
        "load_bytes": LOAD.format(product),
        "flops": f"{WIDTH} * block_m * {product}_n * {product}_k",
        "store_bytes": f"2 * block_m * {product}_n",
        "accumulators": f"block_m * {product}_n",
        "unique_bytes": f"{WIDTH} * {ACTIVE} * {n} * {k} + 2 * tokens * top_k * (hidden + inner)",
    }


@kp.template(
    name="kernelpick:moe",
    problem={
        **dict.fromkeys(["tokens", "top_k"], int),
        **{size: {"type": "int", "minimum": 1} for size in ("experts", "hidden", "inner")},
        "dtype": ["bf16", "fp16"],
        "weight_dtype": ["bf16", "fp16", "fp8e4nv", "fp8e4b8"],
        "routing_dtype": {
            "type": "dtype",
            "enum": ["fp32", "bf16", "fp16"],
            "default_value": "fp32",
            "ranked": False,
        },
        "id_dtype": {"type": "dtype", "enum": ["i32", "i64"], "default_value": "i32", "ranked": False},
    },
    inputs={
        "x": "dtype[tokens, hidden]",
        "gate_up": "weight_dtype[experts, 2 * inner, hidden]",
        "down": "weight_dtype[experts, hidden, inner]",
        "topk_weights": "routing_dtype[tokens, top_k]",
        "topk_ids": "id_dtype[tokens, top_k]",
        "gate_up_scale": "fp32[experts, ceil_div(2 * inner, 128), ceil_div(hidden, 128)]",
        "down_scale": "fp32[experts, ceil_div(hidden, 128), ceil_div(inner, 128)]",
    },
    outputs={"out": "dtype[tokens, hidden]"},
    grid_variants=VARIANTS,
    constraints={
        "AMD has tiles of its own": "present(kpack) == (device.vendor == 'amd')",
        "gfx950 has no kpack": "value_or_default(kpack, 1) == 1 or device.arch != 'gfx950'",
        "FP8 weights are e4m3fnuz on gfx942, and e4m3fn elsewhere": (
            "weight_dtype in [dtype, 'fp8e4b8' if device.arch == 'gfx942' else 'fp8e4nv']"
        ),
        "the GPU has FP8": (
            "weight_dtype == dtype or device.arch not in ['sm_80', 'gfx90a', 'gfx1100', 'gfx1101', 'gfx1151']"
        ),
        "only FP8 has scales": "gate_up_scale == down_scale and down_scale == (weight_dtype != dtype)",
        "FP8 steps by blocks": "weight_dtype == dtype or (up_k == 128 and down_k == 128 and down_n <= 128)",
        "the tiles fit": f"max({SHARED.format('up')}, {SHARED.format('down')}) <= device.lds_size",
        "deep tiles spill on RDNA": (
            "not_present(kpack) or device.warp_size == 64 or weight_dtype != dtype or max(up_k, down_k) == 64"
        ),
    },
    batch=["tokens"],
    changes_sum_order=["block_m", "up_k", "down_k", "kpack"],
    work=[work("up", "2 * inner", "hidden"), work("down", "hidden", "inner")],
    workspace="2 * tokens * (top_k * (2 * inner + hidden + 4) + hidden) + 2048 * (experts + 256)",
)
def moe(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    out: Tensor,
    gate_up_scale: Tensor | None = None,
    down_scale: Tensor | None = None,
    *,
    target: Any,
    block_m: int,
    **config: Any,
) -> None:
    (tokens, top_k), (experts, hidden, inner), pairs = topk_ids.shape, down.shape, topk_ids.numel()
    for tensor in (x, topk_weights, topk_ids, gate_up_scale, down_scale, out):
        if tensor is not None and not tensor.is_contiguous():
            raise kp.InputError("only the weights may be strided; make the other tensors contiguous")
    if pairs >= 2**30:
        raise kp.InputError("there must be fewer than 2**30 ids; split the tokens")
    has_tma = target.vendor == "nvidia" and int(target.arch[3:]) >= 90
    # A launch may start before the last has ended.
    follows = {"EARLY": has_tma, "launch_pdl": has_tma or None}

    bins = max(triton.next_power_of_2(int(experts)), 256)
    span = 1024 * max(cdiv(pairs, 128 * 1024), 1)
    programs = cdiv(pairs, span)
    counts, cursors = (x.new_empty(programs, bins, dtype=torch.int32) for _ in range(2))
    totals, order = (x.new_empty(size, dtype=torch.int32) for size in (bins, pairs))
    if programs > 1:
        moe_count[(programs,)](topk_ids, counts, pairs, span, experts, bins, num_warps=8)
    moe_sort[(programs,)](
        topk_ids, counts if programs > 1 else None, cursors, totals, order, pairs, span, experts, bins,
        num_warps=8, **follows
    )  # fmt: skip

    def product(name: str, a: Tensor, weight: Tensor, weight_scale: Tensor | None, n: int) -> Tensor:
        (rows, k), gated, a_scale, result = a.shape, name == "up", None, x.new_empty(pairs, n)
        if weight_scale is not None:
            wide, a = a, a.new_empty(rows, k, dtype=weight.dtype)
            a_scale, largest = a.new_empty(rows, cdiv(k, 128), dtype=torch.float32), torch.finfo(a.dtype).max
            moe_quantise[(cdiv(rows, 32) * cdiv(k, 128),)](wide, a, a_scale, rows, k, largest, 32, **follows)
        block_n, block_k, strides = config[f"{name}_n"] // (1 + gated), config[f"{name}_k"], weight.stride()
        aligned = weight.is_contiguous() and not (k * weight.itemsize % 16 or weight.data_ptr() % 16)
        tma = has_tma and aligned and block_m >= 64
        moe_product[(min(pairs, (pairs + experts * (block_m - 1)) // block_m) * cdiv(n, block_n),)](
            TensorDescriptor.from_tensor(a, [block_m, block_k]) if tma and not gated else a,
            TensorDescriptor.from_tensor(weight.view(-1, k), [block_n, block_k]) if tma else weight,
            a_scale, weight_scale, result, order, totals, top_k, n, k, *strides,
            GATED=gated, BLOCK_M=block_m, BLOCK_N=block_n, BLOCK_K=block_k, BINS=bins, TMA=tma,
            ALIGN=math.gcd(8, n, k, *strides[:2]), ONE_SCALE=a_scale is None or not gated or not n % block_n,
            num_warps=config[f"{name}_warps"], num_stages=config[f"{name}_stages"],
            **{option: config[option] for option in AMD_OPTIONS[0]}, **follows,
        )  # fmt: skip
        return result

    results = out
    if pairs:
        results = product("down", product("up", x, gate_up, gate_up_scale, inner), down, down_scale, hidden)
    choices = triton.next_power_of_2(max(int(top_k), 1))
    block = cdiv(16384, max(choices, 16))
    moe_sum[(tokens * cdiv(hidden, block),)](
        results, topk_ids, topk_weights, out, hidden, experts, top_k, choices, block, **follows
    )
