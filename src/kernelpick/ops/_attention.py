"""`attention` and `paged_attention`, which are forward only."""

import torch

from kernelpick.ops._checks import refuse_gradients, shape_of
from kernelpick.registry import engine
from kernelpick.variants.errors import InputError

RANKED_BITS = 4  # of a paged length, so that a growing sequence does not need a new plan at every step


def attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    is_causal: bool = False,
    scale: float | None = None,
    *,
    window: int | None = None,
    sinks: torch.Tensor | None = None,
) -> torch.Tensor:
    """As `scaled_dot_product_attention(..., enable_gqa=True)`, in fp16 or bf16.

    `q` is [batch, heads, seqlen_q, head_size], and `k` and `v` are [batch, kv_heads, seqlen_k, head_size].
    With `is_causal`, query i sees keys 0 to i, and with a `window` only the last so many of those. `sinks`
    holds a logit for each head, which takes its share of the softmax and adds no value.
    """
    refuse_gradients("attention", q=q, k=k, v=v, sinks=sinks)
    heads = shape_of("q", q, "batch", "heads", "seqlen_q", "head_size")[1]
    kv_heads = shape_of("k", k, "batch", "kv_heads", "seqlen_k", "head_size")[1]
    _check_options(heads, kv_heads, is_causal, window)
    run = _opaque_dense if torch.compiler.is_compiling() else _dense
    out: torch.Tensor = run(q, k, v, sinks, is_causal, scale, window or 0)
    return out


def paged_attention(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    block_table: torch.Tensor,
    seqlens_k: torch.Tensor,
    *,
    max_seqlen_k: int,
    cu_seqlens_q: torch.Tensor | None = None,
    typical_seqlen_k: int | None = None,
    is_causal: bool = True,
    scale: float | None = None,
    window: int | None = None,
    sinks: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Attention of packed queries, [tokens, heads, head_size], over a paged cache.

    The caches are [pages, page_size, kv_heads, head_size]. Sequence s has `seqlens_k[s]` keys, in the pages
    that `block_table[s]` lists, and the queries from `cu_seqlens_q[s]` to `cu_seqlens_q[s + 1]`, or else
    query s alone. All three are int32. With `is_causal`, a sequence's last query sees its last key. A query
    that sees no key, or belongs to no sequence, gives zeros.

    Only the device reads the lengths, so a captured graph replays at any up to `max_seqlen_k`. The variant is
    picked for `typical_seqlen_k`, or else for that bound.
    """
    refuse_gradients("paged_attention", q=q, k_cache=k_cache, v_cache=v_cache, sinks=sinks, out=out)
    tokens, heads, _ = shape = shape_of("q", q, "tokens", "heads", "head_size")
    _, page_size, kv_heads, _ = shape_of("k_cache", k_cache, "pages", "page_size", "kv_heads", "head_size")
    batch, width = shape_of("block_table", block_table, "batch", "pages of a sequence")
    shape_of("seqlens_k", seqlens_k, "batch")
    _check_options(heads, kv_heads, is_causal, window)
    if page_size < 1 or page_size & (page_size - 1):
        raise InputError(f"k_cache has pages of {page_size} keys; their size must be a power of two")
    if cu_seqlens_q is None and tokens != batch:
        raise InputError(
            f"q has {tokens} tokens for {batch} sequences; pass cu_seqlens_q to say whose they are"
        )
    if out is not None and out.shape != shape:
        raise InputError(f"out has shape {list(out.shape)}; it must have q's, {list(shape)}")
    _check_count("max_seqlen_k", max_seqlen_k, 0)
    if max_seqlen_k > width * page_size:
        raise InputError(
            f"max_seqlen_k is {max_seqlen_k}, but block_table has room for {width} pages of {page_size} keys"
        )
    length = max_seqlen_k
    if typical_seqlen_k is not None:
        _check_count("typical_seqlen_k", typical_seqlen_k, 0)
        length = min(typical_seqlen_k, length)
    if out is None:
        out = q.new_empty(shape)
    run = _opaque_paged if torch.compiler.is_compiling() else _paged
    run(
        q,
        k_cache,
        v_cache,
        sinks,
        block_table,
        seqlens_k,
        cu_seqlens_q,
        out,
        length,
        is_causal,
        scale,
        window or 0,
    )
    return out


def _check_options(heads: int, kv_heads: int, is_causal: bool, window: int | None) -> None:
    if not (heads and kv_heads) or heads % kv_heads:
        raise InputError(
            f"there are {heads} query heads and {kv_heads} key heads; "
            "there must be at least one of each, and the same number of query heads for every key head"
        )
    if window is not None:
        _check_count("window", window, 1)
        if not is_causal:
            raise InputError("a window counts back from each query's own key, so it needs is_causal=True")


def _check_count(name: str, value: object, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int | torch.SymInt):
        raise InputError(f"{name} must be a Python int, not {type(value).__name__}")
    if value < least:
        raise InputError(f"{name} is {value}; it must be at least {least}")


def _dense(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    sinks: torch.Tensor | None,
    causal: bool,
    scale: float | None,
    window: int,
) -> torch.Tensor:
    batch, _, seqlen_q, _ = q.shape
    _, kv_heads, seqlen_k, _ = k.shape
    out: torch.Tensor = engine("attention")(
        q, k, v, sinks,
        batch=batch, kv_heads=kv_heads, seqlen_q=seqlen_q, seqlen_k=seqlen_k,
        causal=causal, scale=scale, window=window,
    )  # fmt: skip
    return out


def _paged(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    sinks: torch.Tensor | None,
    block_table: torch.Tensor,
    seqlens_k: torch.Tensor,
    cu_seqlens_q: torch.Tensor | None,
    out: torch.Tensor,
    length: int,
    causal: bool,
    scale: float | None,
    window: int,
) -> None:
    tokens, (pages, page_size, kv_heads, _), (batch, width) = q.shape[0], k_cache.shape, block_table.shape
    step = 1 << max(length.bit_length() - RANKED_BITS, 0)
    engine("attention")(
        q.unsqueeze(2), k_cache, v_cache, sinks, block_table, seqlens_k, cu_seqlens_q, out.unsqueeze(2),
        kv_heads=kv_heads, seqlen_q=-(-tokens // batch) if batch else 1, seqlen_k=-(-length // step) * step,
        tokens=None if cu_seqlens_q is None else tokens, pages=pages, page_size=page_size, table_width=width,
        causal=causal, scale=scale, window=window,
    )  # fmt: skip


# torch.compile cannot see into these, so each call of a graph gets its own pick. Eager calls go round them.
_opaque_dense = torch.library.custom_op("kernelpick::attention", _dense, mutates_args=())
_opaque_paged = torch.library.custom_op("kernelpick::paged_attention", _paged, mutates_args=("out",))


@_opaque_dense.register_fake
def _empty_output(q: torch.Tensor, *_: object) -> torch.Tensor:
    return q.new_empty(q.shape)
