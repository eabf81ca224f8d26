"""The engine `scaled_gemm`: its variants, and the launches that each makes."""

from typing import Any

import torch
from torch import Tensor
from triton import cdiv
from triton.tools.tensor_descriptor import TensorDescriptor

import kernelpick as kp
from kernelpick.packs.rings import descriptor

from . import hopper
from .kernels import scaled_product, scaled_sum

# A tile's rows and columns, its warps, and its stages
NVIDIA = [
    (16, 64, 4, 8), (16, 128, 4, 5), (32, 64, 4, 8), (32, 128, 4, 5), (64, 32, 4, 8), (64, 64, 4, 6),
    (64, 128, 4, 4), (64, 128, 4, 8), (128, 128, 8, 3), (128, 128, 8, 6),
]  # fmt: skip
PERSISTENT = [(128, 64, 8, 8), (128, 128, 8, 6), (256, 128, 8, 4)]
AMD = [
    (16, 16, 1, 2), (16, 32, 2, 2), (16, 64, 4, 2), (32, 64, 4, 2), (64, 64, 4, 2), (64, 128, 4, 2),
    (128, 64, 4, 2), (128, 128, 4, 2), (128, 128, 8, 2), (256, 128, 8, 2),
]  # fmt: skip
AMD_OPTIONS = [
    {"matrix_instr_nonkdim": size, "kpack": kpack, "waves_per_eu": waves}
    for size, kpack in [(16, 1), (16, 2), (32, 1)]
    for waves in (None, 2)
]
KINDS: list[tuple[list[tuple[int, int, int, int]], dict[str, Any]]] = [
    (NVIDIA, {"persistent": False}),
    (PERSISTENT, {"persistent": True}),
    *((AMD, {"persistent": False, **options}) for options in AMD_OPTIONS),
]
VARIANTS = [
    {"block_m": rows, "block_n": columns, "num_warps": warps, "num_stages": stages, **others}
    for tiles, others in KINDS
    for rows, columns, warps, stages in tiles
]

TILES, STEPS = "ceil_div(m, block_m) * ceil_div(n, block_n)", "ceil_div(k, 128 * split_k)"
SUITS_TMA = " and ".join(
    f"{it}.aligned and {it}.strides[1] == 1 and {it}.strides[0] % {step} == 0 and {it}.strides[0] >= {width}"
    for it, step, width in [("x", 16, "k"), ("weight", 16, "k"), ("out", 8, "n")]
)
SPANS = "x_scale.span, weight_scale.span, value_or_default(bias.span, 0)"


@kp.template(
    name="kernelpick:scaled_gemm",
    problem={
        **dict.fromkeys("mnk", int),
        "scales": ["tensor", "row", "block"],
        "dtype": {"type": "dtype", "enum": ["fp8e4nv", "fp8e4b8"], "default_value": "fp8e4nv"},
        "out_dtype": {"type": "dtype", "enum": ["bf16", "fp16", "fp32"], "default_value": "bf16"},
    },
    inputs={
        "x": "dtype[m, k]",
        "weight": "dtype[n, k]",
        "x_scale": "fp32[1 if scales == 'tensor' else m, ceil_div(k, 128) if scales == 'block' else 1]",
        "weight_scale": "fp32[1 if scales == 'tensor' else n if scales == 'row' else ceil_div(n, 128), "
        "ceil_div(k, 128) if scales == 'block' else 1]",
        "bias": "out_dtype[n]",
    },
    outputs={"out": "out_dtype[m, n]"},
    grid_variants=VARIANTS,
    enum={"split_k": [1, 2, 3, 4, 6, 8, 16]},
    constraints={
        "the GPU has FP8": "device.arch not in ['sm_80', 'gfx90a', 'gfx1100', 'gfx1101', 'gfx1151']",
        "AMD has tiles of its own": "present(kpack) == (device.vendor == 'amd')",
        "the GPU has the matrix instruction": (
            "not_present(kpack) or "
            "(matrix_instr_nonkdim <= block_m and (kpack == 1 or device.arch == 'gfx942'))"
        ),
        "RDNA's matrix instruction is 16 wide": (
            "not_present(kpack) or device.warp_size == 64 or matrix_instr_nonkdim == 16"
        ),
        "large tiles spill on RDNA": (
            "not_present(kpack) or device.warp_size == 64 or block_m * block_n <= 512 * num_warps"
        ),
        "the persistent kernel is for sm_90, unsplit": (
            "not persistent or (device.arch == 'sm_90' and split_k == 1)"
        ),
        "the persistent kernel's manual barriers are checked only with Triton 3.6": (
            "not persistent or (compiler.triton[0] == 3 and compiler.triton[1] == 6)"
        ),
        "large tiles take few splits": "split_k * block_m * block_n <= 65536",
        "the dtype is e4m3fnuz on gfx942, and e4m3fn elsewhere": (
            "dtype == ('fp8e4b8' if device.arch == 'gfx942' else 'fp8e4nv')"
        ),
        "out's rows are dense, and no size is above 2**30": (
            "out.strides[1] == 1 and max(value_or_default(m, 0), n, k) <= 2**30"
        ),
        "every split has work, in at most four waves": (
            "split_k == 1 or "
            f"((split_k - 1) * {STEPS} * 128 < k and {TILES} * split_k <= 4 * device.cu_count)"
        ),
        "the persistent kernel needs tensors that suit TMA": (
            f"not persistent or ({SUITS_TMA} and min(m, n, k) > 0 and n % 8 == 0)"
        ),
        "the persistent kernel writes 16 bits, and has 32-bit offsets": (
            f"not persistent or (out_dtype != 'fp32' and max({SPANS}) < 2**31)"
        ),
    },
    batch=["m"],
    changes_sum_order=["split_k", "block_m", "persistent", "matrix_instr_nonkdim", "kpack"],
    work=[
        {
            "programs": f"{TILES} * split_k",
            "warps": "num_warps",
            "stages": "num_stages",
            "steps": STEPS,
            "load_bytes": "128 * (block_m + block_n)",
            # As 16-bit ones, which take twice as long. In Triton, Hopper's matrix unit waits between steps.
            "flops": "(192 if device.arch == 'sm_90' and not persistent else 128) * block_m * block_n",
            "store_bytes": "(2 if split_k == 1 else 4) * block_m * block_n",
            "accumulators": "block_m * block_n",
            "unique_bytes": "(m + n) * k + 2 * m * n",
        },
        {
            "when": "split_k > 1",
            "programs": "m * ceil_div(n, 256)",
            "warps": 2,
            "load_bytes": "1024 * split_k",
            "store_bytes": 512,
        },
    ],
    workspace="4 * split_k * m * n if split_k > 1 else 0",
)
def scaled_gemm(
    x: Tensor, weight: Tensor, x_scale: Tensor, weight_scale: Tensor, out: Tensor, bias: Tensor | None = None,
    *, m: int, n: int, k: int, scales: str, target: Any,
    block_m: int, block_n: int, split_k: int, persistent: bool, **options: Any,
) -> None:  # fmt: skip
    tiles, blocks, steps = cdiv(m, block_m) * cdiv(n, block_n), scales == "block", cdiv(k, 128)
    bias_stride = None if bias is None else bias.stride(0)
    # With a stride of 0, a tensor's one scale serves every row.
    scale_strides = [
        stride * (scales != "tensor") for each in (x_scale, weight_scale) for stride in each.stride()
    ]
    if persistent:
        blocks_of = [(x, [64, 128]), (weight, [block_n, 128]), (out, [64, block_n])]
        left, right, result = (
            descriptor(each, each.shape, each.stride(), block) for each, block in blocks_of
        )
        hopper.scaled_persistent[(min(tiles, target.cu_count),)](
            left, right, x_scale, weight_scale, bias, result, m, n, steps, tiles, *scale_strides, bias_stride,
            block_m, block_n, blocks, options["num_stages"], num_warps=4,
        )  # fmt: skip
        return
    on_hopper, operands = target.arch == "sm_90", [(x, block_m), (weight, block_n)]
    tma = on_hopper and all(_suits_tma(each) for each, _ in operands)
    split, early = split_k > 1, on_hopper and split_k > 1
    sums = out.new_empty(split_k * m, n, dtype=torch.float32) if split else out
    tensors = [each for each in (x, weight, x_scale, weight_scale, bias, sums) if each is not None]
    wide = any(each.size(axis) * each.stride(axis) >= 2**30 for each in tensors for axis in range(each.ndim))
    scaled_product[(tiles, split_k)](
        *(TensorDescriptor.from_tensor(each, [rows, 128]) if tma else each for each, rows in operands),
        x_scale, weight_scale, None if split else bias, sums, m, n, k, cdiv(steps, split_k),
        *x.stride(), *weight.stride(), *scale_strides, None if split else bias_stride, sums.stride(0),
        block_m, block_n, blocks, SWAP=on_hopper and block_m < 64, TMA=tma, EARLY=early,
        WIDE=wide, ADA=target.arch == "sm_89", **options,
    )  # fmt: skip
    if split:
        scaled_sum[(m, cdiv(n, 256))](
            sums, bias, out, m, n, bias_stride, out.stride(0), split_k, 256, early,
            num_warps=2, launch_pdl=early or None,
        )  # fmt: skip


def _suits_tma(tensor: Tensor) -> bool:
    (pitch, stride), (rows, width) = tensor.stride(), tensor.shape
    return stride == 1 and pitch >= width > 0 and pitch % 16 == tensor.data_ptr() % 16 == 0 and rows > 0
