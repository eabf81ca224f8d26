"""`mla_decode`, which is forward only."""

from math import prod
from typing import Any

import torch

from kernelpick.jit.launch_checks import is_traced, refuse_gradients
from kernelpick.ops._checks import check_shape, coarse, expected_length, shape_of
from kernelpick.ops._flops import count_flops
from kernelpick.ops._warm import Bound, launch
from kernelpick.variants.errors import InputError

ROTARY = 64
SIZES = (512 + ROTARY, 256 + ROTARY)


def mla_decode(
    q: torch.Tensor,
    kv_cache: torch.Tensor,
    block_table: torch.Tensor,
    seqlens_k: torch.Tensor,
    *,
    max_seqlen_k: int,
    typical_seqlen_k: int | None = None,
    scale: float | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Multi-head latent attention of one query a sequence over a paged cache, in fp16 or bf16.

    `q` is [batch, heads, latent + 64] and `kv_cache` is [pages, page_size, latent + 64], where latent is 512
    or 256. A row of the cache is every head's key, and its first `latent` elements are also their value, so
    the result is [batch, heads, latent]. Sequence s has `seqlens_k[s]` keys, in the pages that
    `block_table[s]` lists; both are int32. A sequence with no keys gives zeros, and a page outside the cache
    reads as zeros. `scale` is `(latent + 64) ** -0.5` by default, which is not what most models use.

    Only the device reads the lengths, so a captured graph replays at any up to `max_seqlen_k`. The variant is
    picked for `typical_seqlen_k`, or else for that bound.
    """
    traced = is_traced("mla_decode")
    refuse_gradients("mla_decode", [("q", q), ("kv_cache", kv_cache), ("out", out)])
    page_size = shape_of("kv_cache", kv_cache, "pages", "page_size", "latent + 64")[1]
    length = expected_length(page_size, block_table, max_seqlen_k, typical_seqlen_k)
    tensors = (q, kv_cache, block_table, seqlens_k)
    if not traced:
        result: torch.Tensor = launch("mla_decode", _bind, [*tensors, out], coarse(length), scale)
        return result
    _check(*tensors)
    if out is None:
        out = q.new_empty(*q.shape[:2], q.shape[2] - ROTARY)
    _opaque(*tensors, out, length, scale)
    return out


def _check(
    q: torch.Tensor, kv_cache: torch.Tensor, block_table: torch.Tensor, seqlens_k: torch.Tensor
) -> None:
    batch, _, size = shape_of("q", q, "batch", "heads", "latent + 64")
    if size not in SIZES:
        raise InputError(f"q's heads have {size} elements; they must have 512 + 64 or 256 + 64")
    check_shape("kv_cache", kv_cache, (*kv_cache.shape[:2], size), "q")
    check_shape("block_table", block_table, (batch, block_table.shape[1]), "q")
    check_shape("seqlens_k", seqlens_k, (batch,), "q")


def _bind(
    q: Any, kv_cache: Any, block_table: Any, seqlens_k: Any, out: Any, length: int, scale: Any
) -> Bound:
    _check(q, kv_cache, block_table, seqlens_k)
    sizes = {"latent": q.shape[2] - ROTARY, "pages": len(kv_cache), "table_width": block_table.shape[1]}
    return Bound([q, kv_cache, block_table, seqlens_k, out], sizes | {"seqlen_k": length, "scale": scale})


# torch.compile cannot see into this, so each call of a graph gets its own pick. Eager calls go round it.
@torch.library.custom_op("kernelpick::mla_decode", mutates_args=("out",))
def _opaque(
    q: torch.Tensor,
    kv_cache: torch.Tensor,
    block_table: torch.Tensor,
    seqlens_k: torch.Tensor,
    out: torch.Tensor,
    length: int,
    scale: float | None,
) -> None:
    launch("mla_decode", _bind, [q, kv_cache, block_table, seqlens_k, out], coarse(length), scale)


count_flops("mla_decode", lambda q, *others: 2 * (prod(q) + prod(others[3])) * others[4])
