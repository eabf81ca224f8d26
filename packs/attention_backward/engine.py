"""The engine `attention_backward`: its variants, and the launches of one."""

from typing import Any

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2
from triton.tools.tensor_descriptor import TensorDescriptor

import kernelpick as kp
from kernelpick.packs.attention.masks import survey
from kernelpick.packs.rings import descriptor

from . import hopper
from .kernels import add_splits, for_keys, for_queries

Tile = tuple[int, int, int, int]  # the rows that a program holds, those of a step, warps and stages


def variants(
    family: str, heads: tuple[int, int], queries: list[Tile], keys: list[Tile]
) -> list[dict[str, Any]]:
    """Each tile of queries with each of keys, for the head sizes above one bound and up to the other."""
    names = [f"{side}_{field}" for side in "qk" for field in ("rows", "step", "warps", "stages")]
    shared = {"family": family, "above_head": heads[0], "max_head": heads[1]}
    return [dict(zip(names, (*own, *other), strict=True)) | shared for own in queries for other in keys]


VARIANTS = [
    *variants("gluon", (32, 64), [(128, 128, 8, 4)], [(128, 64, 8, 6), (128, 128, 8, 4)]),
    *variants("gluon", (64, 128), [(128, 64, 8, 3)], [(128, 64, 8, 3)]),
    *variants(
        "hopper", (0, 64),
        [(64, 64, 4, 3), (128, 64, 8, 3), (128, 128, 8, 3)],
        [(64, 64, 4, 3), (128, 64, 8, 3), (64, 32, 4, 3)],
    ),
    *variants(
        "hopper", (64, 128),
        [(64, 64, 4, 2), (128, 64, 8, 3), (128, 128, 8, 2)],
        [(64, 64, 4, 2), (128, 64, 8, 3), (64, 32, 4, 3), (128, 32, 8, 3)],
    ),
    *variants("hopper", (128, 256), [(128, 32, 8, 3), (64, 64, 4, 2)], [(128, 32, 8, 3), (64, 64, 4, 2)]),
    *variants("nvidia", (0, 128), [(64, 32, 4, 2), (128, 32, 8, 2)], [(64, 32, 4, 2), (128, 32, 8, 2)]),
    *variants("nvidia", (128, 256), [(32, 32, 4, 1)], [(32, 32, 4, 1)]),
    *variants("cdna", (0, 128), [(64, 32, 4, 1), (128, 32, 4, 1)], [(64, 32, 4, 1), (128, 32, 4, 1)]),
    *variants("cdna", (128, 256), [(64, 32, 4, 1)], [(64, 32, 4, 1)]),
    *variants("rdna", (0, 256), [(32, 16, 8, 1)], [(32, 16, 8, 1)]),
]  # fmt: skip

KEY_TILES = "batch * kv_heads * ceil_div(seqlen_k, k_rows)"
# Batch-invariant mode asks with null for the sizes that follow the batch.
BROADCASTS = " and ".join(
    f"(value_or_default(mask_{axis}, 1) == 1 or mask_{axis} == {whole})"
    for axis, whole in [("batch", "batch"), ("heads", "heads"), ("queries", "seqlen_q")]
)
SUIT_TMA = " and ".join(
    f"{it}.aligned and {it}.strides[3] == 1 and "
    + " and ".join(
        f"({it}.dims[{axis}] == 1 or {it}.strides[{axis}] > 0 and {it}.strides[{axis}] % 8 == 0)"
        for axis in range(3)
    )
    for it in ("q", "k", "v", "out", "grad", "grad_q", "grad_k", "grad_v")
)


def work(side: str, tiles: str, length: str, products: int, sums: int) -> dict[str, str]:
    # In a triangle the heaviest program has twice the average, which shows until there are two waves.
    uneven = f"min(max(16 / {side}_warps * device.cu_count / max({tiles}, 1), 1), 2)"
    seen = f"({length} + {side}_rows) / 2 * {uneven} if causal or mask_queries > 1 else {length}"
    seen = f"min({length}, window + {side}_rows if window > 0 else {seen})"
    share = "heads / kv_heads / splits" if side == "k" else "1"
    return {
        "programs": tiles,
        "warps": f"{side}_warps",
        "stages": f"{side}_stages",
        "steps": f"ceil_div({seen} * {share}, {side}_step)",
        "load_bytes": f"4 * {side}_step * head_size",
        "flops": f"{2 * products} * {side}_rows * {side}_step * head_size",
        "store_bytes": f"8 * {side}_rows * head_size",
        "accumulators": f"{side}_rows * min({sums} * head_size, 256)",
        "unique_bytes": "6 * batch * head_size * (heads * seqlen_q + kv_heads * seqlen_k)",
    }


UNRANKED = {"type": "int", "default_value": 1, "ranked": False}
QUERIES, KEYS = "dtype[batch, heads, seqlen_q, head_size]", "dtype[batch, kv_heads, seqlen_k, head_size]"


@kp.template(
    name="kernelpick:attention_backward",
    problem={
        **dict.fromkeys(["batch", "seqlen_q", "seqlen_k"], int),
        **{size: {"type": "int", "minimum": 1} for size in ("heads", "kv_heads", "head_size")},
        "dtype": ["fp16", "bf16"],
        "causal": {"type": "bool", "default_value": False},
        "window": {"type": "int", "default_value": 0},
        "scale": {"type": "float", "nullable": True, "default_value": None, "ranked": False},
        "mask_dtype": UNRANKED
        | {"type": "dtype", "enum": ["u1", "fp32", "fp16", "bf16"], "default_value": "u1"},
        **dict.fromkeys(["mask_batch", "mask_heads", "mask_queries"], UNRANKED),
    },
    inputs={
        "q": QUERIES,
        "k": KEYS,
        "v": KEYS,
        "out": QUERIES,
        "grad": QUERIES,
        "lse": "fp32[batch, heads, seqlen_q, 2]",
        "mask": "mask_dtype[mask_batch, mask_heads, mask_queries, seqlen_k]",
    },
    outputs={"grad_q": QUERIES, "grad_k": KEYS, "grad_v": KEYS},
    enum={"splits": [1, 2, 4, 8, 16]},
    grid_variants=VARIANTS,
    constraints={
        "each family of GPUs has its own tiles": (
            "family in ['hopper', 'gluon'] if device.arch == 'sm_90' else family =="
            " ('nvidia' if device.vendor == 'nvidia' else 'cdna' if device.warp_size == 64 else 'rdna')"
        ),
        "Gluon's manual barriers are checked only with Triton 3.6": (
            "family != 'gluon' or (compiler.triton[0] == 3 and compiler.triton[1] == 6)"
        ),
        "Gluon takes no mask, and tensors that suit TMA": (
            "family != 'gluon' or "
            f"(not mask and min(batch, seqlen_q, seqlen_k) > 0 and head_size % 8 == 0 and {SUIT_TMA})"
        ),
        "the tiles are for this head size": "above_head < head_size and head_size <= max_head",
        "every key head has as many query heads": "heads % kv_heads == 0",
        "a window needs causal": "causal or window == 0",
        "each of a mask's first three axes is one or whole": f"not mask or {BROADCASTS}",
        "shared memory also holds an additive mask's tiles": (
            "not mask or mask_dtype == 'u1'"
            " or q_step <= 64 and (max_head <= 128 or max(q_rows, k_rows) <= 64)"
        ),
        "every split has work, in at most eight waves": (
            f"splits == 1 or {KEY_TILES} * splits <= 8 * device.cu_count"
            " and splits * k_step <= heads // kv_heads * seqlen_q"
        ),
    },
    batch=["batch", "seqlen_q", "seqlen_k", "mask_batch", "mask_queries"],
    changes_sum_order=["family", "splits", "q_rows", "q_step", "k_rows", "k_step"],
    work=[
        work("q", "batch * heads * ceil_div(seqlen_q, q_rows)", "seqlen_k", 3, 1),
        work("k", f"{KEY_TILES} * splits", "seqlen_q", 4, 2),
        {"when": "splits > 1", "programs": KEY_TILES, "store_bytes": "8 * splits * k_rows * head_size"},
    ],
    workspace="12 * batch * heads * (seqlen_q + 128) + 1024"
    " + (8 * splits * batch * kv_heads * seqlen_k * head_size if splits > 1 else 0)"
    " + (mask_batch * mask_heads * mask_queries * (80 + seqlen_k * (1 if mask_dtype == 'u1' else 4))"
    " if mask else 0)",
)
def attention_backward(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, grad: Tensor, lse: Tensor,
    grad_q: Tensor, grad_k: Tensor, grad_v: Tensor, mask: Tensor | None = None,
    *, causal: bool, window: int, scale: float | None, target: Any, family: str, splits: int, **config: Any,
) -> None:  # fmt: skip
    (batch, heads, seqlen_q, size), (_, kv_heads, seqlen_k, _) = q.shape, k.shape
    tensors, group = (q, k, v, out, grad, grad_q, grad_k), heads // kv_heads
    size = int(size)  # it is compiled in, so a trace may hold for this one alone
    if not (all(map(_has_rows, tensors)) and lse.is_contiguous() and _strides(grad_k) == _strides(grad_v)):
        raise kp.InputError(
            "rows must be contiguous and under 2**23 elements apart, "
            "lse contiguous, and grad_v laid out as grad_k"
        )
    if max(batch * heads * (seqlen_q + 128), seqlen_k) >= 2**29:
        raise kp.InputError("there must be under 2**29 keys, and as few queries in all heads together")
    tma = family == "hopper" and all(map(_suits_tma, (q, k, v, grad)))
    unit = 1 if size % 8 or any(stride % 8 for each in tensors for stride in _strides(each)) else 8
    form = {"HEAD": size, "BLOCK_D": max(next_power_of_2(size), 16), "UNIT": unit}
    whole = max(config["q_rows"], config["k_step"])
    padded = cdiv(max(seqlen_q, 1), whole) * whole
    keys_read = min(seqlen_k, seqlen_q) if causal else seqlen_k  # a cache may hold NaN after them
    terms = lse.new_empty(batch * heads * 3 * padded)
    sizes = {
        "batch": batch, "heads": heads, "group": group, "seqlen_q": seqlen_q, "seqlen_k": seqlen_k,
        "causal": int(causal), "window": min(window or 2**30, 2**30),
        "scale": size**-0.5 if scale is None else scale,
    }  # fmt: skip
    tiles, sums = cdiv(seqlen_k, config["k_rows"]), [grad_k, grad_v]
    if splits > 1:
        parts = lse.new_empty(2, batch, splits * kv_heads, seqlen_k, size)
        sums = [*parts.unbind()]

    def held(*tensors: Tensor) -> list[Any]:
        return [each for own in tensors for each in (own, *(stride // unit for stride in _strides(own)))]

    def blocks(rows: int, length: int, *tensors: Tensor, make: Any = descriptor) -> list[Any]:
        """Descriptors of the tensors' first `length` rows."""
        block = [1, 1, rows, form["BLOCK_D"]]
        return [
            make(each, [*each.shape[:2], length, size], [*(step or 8 for step in _strides(each)), 1], block)
            for each in tensors
        ]

    def stepped(rows: int, length: int, *tensors: Tensor) -> list[Any]:
        if not tma:
            return held(*tensors)
        return [
            each for own in blocks(rows, length, *tensors, make=TensorDescriptor) for each in (own, 0, 0, 0)
        ]

    def tile(side: str) -> dict[str, int]:
        names = {"ROWS": "rows", "STEP": "step", "num_warps": "warps", "num_stages": "stages"}
        return {name: config[f"{side}_{field}"] for name, field in names.items()}

    def in_l2(rows: int) -> int:
        """How many heads' steps through two tensors of so many rows fill a third of L2."""
        return max(int(target.l2_size) // (12 * max(rows, 1) * size), 1)

    q_step, k_step = config["q_step"], config["k_step"]
    q_programs, k_programs = batch * heads * padded // config["q_rows"], batch * kv_heads * tiles * splits
    if family == "gluon":
        hopper.for_queries[(min(q_programs, target.cu_count),)](
            *blocks(64, seqlen_q, q, grad, grad_q), *blocks(q_step, keys_read, k, v),
            *blocks(q_step, seqlen_q, out), lse, terms, padded, **sizes,
            STAGES=config["q_stages"], num_warps=4,
        )  # fmt: skip
        planes = [batch, heads, 3, padded], [heads * 3 * padded, 3 * padded, padded, 1]
        outputs = sums if splits > 1 else blocks(64, seqlen_k, *sums)
        hopper.for_keys[(min(k_programs, target.cu_count),)](
            *blocks(64, keys_read, k, v), *outputs, *blocks(k_step, seqlen_q, q, grad),
            descriptor(terms, *planes, [1, 1, 1, k_step]), splits, **sizes,
            STAGES=config["k_stages"], WIDTH=size if splits > 1 else None, num_warps=4,
        )  # fmt: skip
    else:
        shared = sizes | form | {"padded": padded, "TMA": tma} | _surveyed(mask, causal)
        for_queries[(q_programs,)](
            *held(q), *stepped(q_step, keys_read, k, v), *held(grad, out, grad_q),
            lse, terms, band=min(group * in_l2(seqlen_k), batch * heads), **tile("q"), **shared,
        )  # fmt: skip
        # A band is at least two waves, or its heaviest programs would end long after the others.
        band = max(in_l2(group * seqlen_q), cdiv(2 * target.cu_count, max(tiles * splits, 1)))
        # The registers hold only one of a wide head's two sums at a time.
        for results in [sums] if size <= 128 else [(sums[0], None), (None, sums[1])]:
            for_keys[(k_programs,)](
                *stepped(k_step, seqlen_q, q), *held(k, v), *stepped(k_step, seqlen_q, grad),
                *results, *held(sums[0])[1:], terms, keys_read=keys_read, splits=splits,
                band=min(band, batch * kv_heads), **tile("k"), **shared,
            )  # fmt: skip
    if splits > 1:
        add_splits[(batch * kv_heads * cdiv(seqlen_k, 16), 2)](
            parts, grad_k, *held(grad_v), splits, kv_heads, seqlen_k, ROWS=16, **form
        )


def _has_rows(tensor: Tensor) -> bool:
    """Whether its rows are contiguous, and near enough for 32-bit offsets within a tile."""
    return not tensor.numel() or (
        (tensor.stride(3) == 1 or tensor.shape[3] == 1) and _strides(tensor)[2] < 2**23
    )


def _suits_tma(tensor: Tensor) -> bool:
    steps = [tensor.stride(axis) for axis in range(3) if tensor.shape[axis] > 1]
    return (
        tensor.numel() > 0 and tensor.data_ptr() % 16 == 0 and all(step and step % 8 == 0 for step in steps)
    )


def _strides(tensor: Tensor) -> list[int]:
    return [
        stride if size > 1 else 0 for size, stride in zip(tensor.shape[:3], tensor.stride(), strict=False)
    ]


def _surveyed(mask: Tensor | None, causal: bool) -> dict[str, Any]:
    """Launches the survey, and gives the kernels' arguments for the mask."""
    additive = mask is not None and mask.dtype.is_floating_point
    found: dict[str, Any] = {"ADDITIVE": additive, "ONE_MASK_ROW": False, "mask_copy": None, "spans": None}
    found |= {"mask_width": None, "mask_batch": 1, "mask_heads": 1, "mask_queries": 1}
    if mask is not None:
        batch, heads, queries, keys = mask.shape
        rows, width = batch * heads * queries, 16 * max(cdiv(keys, 16 if additive else 512), 1)
        copy = mask.new_empty(rows, width, dtype=mask.dtype if additive else torch.int32)
        spans = mask.new_empty(rows, 4, dtype=torch.int32)
        survey[(cdiv(rows, 4),)](
            mask,
            copy,
            spans,
            batch,
            heads,
            queries,
            width,
            keys,
            *mask.stride(),
            int(causal),
            ROWS=4,
            KEYS=512,
        )
        found |= {
            "mask_copy": copy,
            "spans": spans,
            "mask_width": width,
            "ONE_MASK_ROW": additive and queries == 1,
        }
        found |= {"mask_batch": batch, "mask_heads": heads, "mask_queries": queries}
    return found
