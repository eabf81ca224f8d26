"""`attention`, with its gradients, and `paged_attention`, which is forward only."""

from collections.abc import Callable
from math import prod
from typing import Any

import torch
from torch._C import _is_any_autocast_enabled

from kernelpick.jit.launch_checks import is_traced, refuse_gradients, refuse_tangents
from kernelpick.jit.tensors import check_tensor
from kernelpick.ops._checks import (
    autocast,
    check_count,
    check_shape,
    coarse,
    expected_length,
    shape_of,
)
from kernelpick.ops._flops import count_flops
from kernelpick.ops._warm import Bound, launch, shown_as
from kernelpick.variants.errors import InputError

_NOT_PAGED = (None,) * 4  # block_table, seqlens_k, cu_seqlens_q and out


def attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    is_causal: bool = False,
    scale: float | None = None,
    *,
    window: int | None = None,
    sinks: torch.Tensor | None = None,
    attn_mask: torch.Tensor | None = None,
) -> torch.Tensor:
    """As `scaled_dot_product_attention(..., enable_gqa=True)`, in fp16 or bf16.

    `q` is [batch, heads, seqlen_q, head_size], and `k` and `v` are [batch, kv_heads, seqlen_k, head_size].
    With `is_causal`, query i sees keys 0 to i, and with a `window` only the last so many of those. `sinks`
    holds a logit for each head, which takes its share of the softmax and adds no value. The result's axes
    lie in memory in the same order as `q`'s.

    `attn_mask` broadcasts to [batch, heads, seqlen_q, seqlen_k]. It is true where a query sees a key, or else
    is added to the scaled logits. A query that sees no key gives zeros.
    """
    traced = is_traced("attention")
    try:
        tracked = torch.is_grad_enabled() and (
            q.requires_grad
            or k.requires_grad
            or v.requires_grad
            or (sinks is not None and sinks.requires_grad)
        )
    except AttributeError:
        tracked = False  # the checks will name what is no tensor
    if attn_mask is not None:
        refuse_gradients("attention's mask", [("attn_mask", attn_mask)])
    if _is_any_autocast_enabled():
        q, k, v, attn_mask = autocast(q, k, v, attn_mask)
    out: torch.Tensor
    if traced:
        _check_dense(q, k, v, attn_mask, is_causal, window)
        if not (sinks is None or isinstance(sinks, torch.Tensor)):
            check_tensor("sinks", sinks)
        refuse_tangents("attention", q, k, v, sinks)
        call = q, k, v, sinks, is_causal, scale, window or 0, attn_mask
        out = _opaque_with_lse(*call)[0] if tracked else _opaque_dense(*call)
    elif tracked:
        refuse_tangents("attention", q, k, v, sinks)
        out = _with_gradients(q, k, v, sinks, is_causal, scale, window, attn_mask)
    else:
        tensors = [q, k, v, sinks, *_NOT_PAGED, attn_mask, None]
        out = launch("attention", _bind_dense, tensors, is_causal, scale, window)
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
    that sees no key, or is in no sequence, gives zeros. A page outside the cache reads as zeros.

    Only the device reads the lengths, so a captured graph replays at any up to `max_seqlen_k`. The variant is
    picked for `typical_seqlen_k`, or else for that bound.
    """
    traced = is_traced("paged_attention")
    named = [("q", q), ("k_cache", k_cache), ("v_cache", v_cache), ("sinks", sinks), ("out", out)]
    refuse_gradients("paged_attention", named)
    page_size = shape_of("k_cache", k_cache, "pages", "page_size", "kv_heads", "head_size")[1]
    length = expected_length(page_size, block_table, max_seqlen_k, typical_seqlen_k)
    tensors = (q, k_cache, v_cache, sinks, block_table, seqlens_k, cu_seqlens_q)
    if not traced:
        return _paged(*tensors, out, length, is_causal, scale, window)
    _check_paged(*tensors, out, is_causal, window)
    if out is None:
        out = q.new_empty(q.shape)
    _opaque_paged(*tensors, out, length, is_causal, scale, window or 0)
    return out


def _check_dense(q: Any, k: Any, v: Any, mask: Any, causal: bool, window: int | None) -> None:
    batch, heads, seqlen_q, size = shape_of("q", q, "batch", "heads", "seqlen_q", "head_size")
    _, kv_heads, seqlen_k, _ = shape_of("k", k, "batch", "kv_heads", "seqlen_k", "head_size")
    check_shape("k", k, (batch, kv_heads, seqlen_k, size), "q")
    check_shape("v", v, k.shape, "k")
    _check_options(heads, kv_heads, causal, window)
    if mask is not None:
        _check_mask(mask, (batch, heads, seqlen_q, seqlen_k))


def _check_mask(mask: torch.Tensor, whole: tuple[int, ...]) -> None:
    if not isinstance(mask, torch.Tensor):
        check_tensor("attn_mask", mask)
    if mask.dtype not in (torch.bool, torch.float32, torch.float16, torch.bfloat16):
        raise InputError(f"attn_mask is {mask.dtype}; it must be bool, or to be added, fp32, fp16 or bf16")
    pairs = zip(reversed(mask.shape), reversed(whole), strict=False)
    if mask.dim() > 4 or any(size != wanted and size != 1 for size, wanted in pairs):
        raise InputError(
            f"attn_mask has shape {list(mask.shape)}; "
            f"it must broadcast to [batch, heads, seqlen_q, seqlen_k], which is {list(whole)}"
        )


def _as_rows(mask: torch.Tensor, seqlen_k: int) -> torch.Tensor:
    """A view with four axes and every key, in which no row is repeated."""
    sizes, strides = (1, 1, 1, 1, *mask.shape)[-4:], (0, 0, 0, 0, *mask.stride())[-4:]
    rows = [size if stride else min(size, 1) for size, stride in zip(sizes[:3], strides, strict=False)]
    steps = [stride if size > 1 else 0 for size, stride in zip(sizes[:3], strides, strict=False)]
    return mask.as_strided((*rows, seqlen_k), (*steps, strides[3] if sizes[3] == seqlen_k else 0))


def _check_paged(*arguments: Any) -> None:
    q, k_cache, v_cache, _, block_table, seqlens_k, cu_seqlens_q, out, causal, window = arguments
    tokens, heads, size = shape_of("q", q, "tokens", "heads", "head_size")
    (pages, page_size, kv_heads, _), batch = k_cache.shape, block_table.shape[0]
    check_shape("k_cache", k_cache, (pages, page_size, kv_heads, size), "q")
    check_shape("v_cache", v_cache, k_cache.shape, "k_cache")
    check_shape("seqlens_k", seqlens_k, (batch,), "block_table")
    _check_options(heads, kv_heads, causal, window)
    if cu_seqlens_q is None and tokens != batch:
        raise InputError(
            f"q has {tokens} tokens for {batch} sequences; pass cu_seqlens_q to say whose they are"
        )
    if out is not None:
        check_shape("out", out, q.shape, "q")


def _check_options(heads: int, kv_heads: int, is_causal: bool, window: int | None) -> None:
    if not (heads and kv_heads) or heads % kv_heads:
        raise InputError(
            f"there are {heads} query heads and {kv_heads} key heads; "
            "there must be at least one of each, and the same number of query heads for every key head"
        )
    if not isinstance(is_causal, (bool, torch.SymBool)):
        raise InputError(f"is_causal must be a bool, not {type(is_causal).__name__}; name a mask attn_mask=")
    if window is not None:
        check_count("window", window, 1)
        if not is_causal:
            raise InputError("a window counts back from each query's own key, so it needs is_causal=True")


def _bind_dense(*arguments: Any) -> Bound:
    *tensors, _, mask, lse, causal, scale, window = arguments
    q, k, v = tensors[:3]
    _check_dense(q, k, v, mask, causal, window)
    sizes = {"batch": len(q), "kv_heads": k.shape[1], "seqlen_q": q.shape[2], "seqlen_k": k.shape[2]}
    options = {"causal": causal, "scale": scale, "window": window or 0}
    out = None if q.is_contiguous() else torch.empty_like(q)
    return Bound([*tensors, out, None if mask is None else _as_rows(mask, k.shape[2]), lse], sizes | options)


def _bind_with_lse(*arguments: Any) -> Bound:
    (*tensors, _), values, _ = _bind_dense(*arguments)
    return Bound([*tensors, _empty_lse(tensors[0])], values)


def _empty_lse(q: torch.Tensor) -> torch.Tensor:
    return q.new_empty((*q.shape[:3], 2), dtype=torch.float32)


def _with_lse(*arguments: Any) -> Any:
    *tensors, causal, scale, window, mask = arguments
    return launch("attention", _bind_with_lse, [*tensors, *_NOT_PAGED, mask, None], causal, scale, window)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[torch.Tensor, ...]) -> None:
    q, k, v, sinks, causal, scale, window, mask = inputs
    ctx.options = causal, scale, window or 0
    ctx.save_for_backward(q, k, v, sinks, mask, *output)


def _gradients(ctx: Any, grad: torch.Tensor, _: object = None) -> tuple[torch.Tensor | None, ...]:
    run: Any = _LastDerivatives.apply if torch.is_grad_enabled() else _derivatives
    return *run(*ctx.saved_tensors, grad, ctx.needs_input_grad[3], ctx.options), None, None, None, None


def _derivatives(*arguments: Any) -> tuple[torch.Tensor | None, ...]:
    q, k, v, sinks, mask, out, lse, grad, trains_sinks, options = arguments
    for_sinks = None
    if sinks is not None:  # a sink is one more key, with no value
        peak, rest = lse.unbind(3)
        above = sinks.float()[:, None] - peak
        rest = torch.logaddexp(rest, above)
        lse = torch.stack([peak, rest], 3)
        if trains_sinks:
            weights = (above - rest).exp().nan_to_num(0.0)  # of a row with neither keys nor a sink
            for_sinks = -(weights * (out.float() * grad).sum(3)).sum((0, 2)).to(sinks.dtype)
    run = _opaque_backward if is_traced("attention") else _backward
    return *run(q, k, v, out, grad, lse, mask, *options), for_sinks


class _LastDerivatives(torch.autograd.Function):
    """Under `once_differentiable`, `torch.autograd.grad` would take their own derivatives for zero."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        return _derivatives(*arguments)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        raise InputError("attention has no second derivative; use torch's own operation there")


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        results = _with_lse(*arguments)
        _save(ctx, arguments, results)
        return results[0]

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        return _gradients(ctx, *grads)


# `_Attend.apply` first spends microseconds on torch.func, which `is_traced` has ruled out.
_with_gradients: Callable[..., torch.Tensor] = super(torch.autograd.Function, _Attend).apply


def _backward(*arguments: Any) -> Any:
    *tensors, lse, mask, causal, scale, window = arguments
    tensors = [each.resolve_neg() if _has_rows(each) else each.contiguous() for each in tensors]
    return launch(
        "attention_backward", _bind_backward, [*tensors, lse, mask, None, None, None], causal, scale, window
    )


def _has_rows(tensor: torch.Tensor) -> bool:
    """As the backward pass's engine needs. The gradient of a sum, for one, is a single element."""
    return tensor.stride(3) == 1 and tensor.stride(2) < 2**23


def _bind_backward(*arguments: Any) -> Bound:
    *tensors, mask, _, _, _, causal, scale, window = arguments
    q, k, v = tensors[:3]
    _check_dense(q, k, v, mask, causal, window or None)
    mask = None if mask is None else _as_rows(mask, k.shape[2])
    return Bound(
        [*tensors, mask, *_empty_gradients(q, k)], {"causal": causal, "scale": scale, "window": window}
    )


def _empty_gradients(q: torch.Tensor, k: torch.Tensor, *_: object) -> tuple[torch.Tensor, ...]:
    """Heads and queries keep their order in memory, so that the views before attention need no copies."""

    def like(tensor: torch.Tensor) -> torch.Tensor:
        if _has_rows(tensor) and tensor.stride(1) < tensor.stride(2):
            return tensor.new_empty(tensor.transpose(1, 2).shape).transpose(1, 2)
        return tensor.new_empty(tensor.shape)

    return like(q), like(k), like(k)


def _paged(*arguments: Any) -> torch.Tensor:
    *tensors, length, causal, scale, window = arguments
    tensors += None, None  # mask and lse
    out: torch.Tensor = launch("attention", _bind_paged, tensors, coarse(length), causal, scale, window)
    return out


@shown_as("paged_attention")
def _bind_paged(*arguments: Any) -> Bound:
    *tensors, _, _, length, causal, scale, window = arguments
    _check_paged(*tensors, causal, window)
    q, k_cache, _, _, block_table, _, cu_seqlens_q, out = tensors
    tokens, (pages, page_size, kv_heads, _), (batch, width) = len(q), k_cache.shape, block_table.shape
    values = {
        "kv_heads": kv_heads, "seqlen_q": -(-tokens // batch) if batch else 1, "seqlen_k": length,
        "packed": cu_seqlens_q is not None, "tokens": tokens,
        "pages": pages, "page_size": page_size, "table_width": width,
        "causal": causal, "scale": scale, "window": window or 0,
    }  # fmt: skip
    if out is None:
        return Bound([q.unsqueeze(2), *tensors[1:], None, None], values, tuple(q.shape))
    return Bound([q.unsqueeze(2), *tensors[1:-1], out.unsqueeze(2), None, None], values)


# torch.compile cannot see into these, so each call of a graph gets its own pick. Eager calls go round them.
# Exported graphs hold their schemas, in which a window of 0 is none.
@torch.library.custom_op(
    "kernelpick::attention",
    mutates_args=(),
    schema="(Tensor q, Tensor k, Tensor v, Tensor? sinks, "
    "bool causal, float? scale, SymInt window, Tensor? mask=None) -> Tensor",
)
def _opaque_dense(
    q: Any, k: Any, v: Any, sinks: Any, causal: bool, scale: float | None, window: int, mask: Any = None
) -> Any:
    tensors = [q, k, v, sinks, *_NOT_PAGED, mask, None]
    return launch("attention", _bind_dense, tensors, causal, scale, window or None)


@torch.library.custom_op(
    "kernelpick::attention_with_lse",
    mutates_args=(),
    schema="(Tensor q, Tensor k, Tensor v, Tensor? sinks, "
    "bool causal, float? scale, SymInt window, Tensor? mask) -> (Tensor, Tensor)",
)
def _opaque_with_lse(*arguments: Any) -> Any:
    *others, window, mask = arguments
    return _with_lse(*others, window or None, mask)


_opaque_backward = torch.library.custom_op(
    "kernelpick::attention_backward",
    _backward,
    mutates_args=(),
    schema="(Tensor q, Tensor k, Tensor v, Tensor out, Tensor grad, Tensor lse, Tensor? mask, "
    "bool causal, float? scale, SymInt window) -> (Tensor, Tensor, Tensor)",
)


@torch.library.custom_op(
    "kernelpick::paged_attention",
    mutates_args=("out",),
    schema="(Tensor q, Tensor k_cache, Tensor v_cache, Tensor? sinks, Tensor block_table, Tensor seqlens_k, "
    "Tensor? cu_seqlens_q, Tensor(a!) out, SymInt length, bool causal, float? scale, SymInt window) -> ()",
)
def _opaque_paged(*arguments: Any) -> None:
    *others, window = arguments
    _paged(*others, window or None)


@_opaque_dense.register_fake
def _empty_output(q: torch.Tensor, *_: object) -> torch.Tensor:
    return torch.empty_like(q)


_opaque_with_lse.register_fake(lambda q, *_: (torch.empty_like(q), _empty_lse(q)))
_opaque_with_lse.register_autograd(_gradients, setup_context=_save)
_opaque_backward.register_fake(_empty_gradients)
count_flops("attention", lambda q, k, *_: 4 * prod(q) * k[2])
count_flops("attention_with_lse", lambda q, k, *_: 4 * prod(q) * k[2])
count_flops("attention_backward", lambda q, k, *_: 10 * prod(q) * k[2])
count_flops("paged_attention", lambda q, *others: 4 * prod(q) * others[7])  # at the length to pick for
