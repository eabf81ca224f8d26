"""The attention engine's inputs, reference and problems to tune on."""

import math
import random
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, TypeAlias

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import pad, scaled_dot_product_attention

from kernelpick.packs.draws import DTYPES, draw_normal, log_uniform

Problem: TypeAlias = Mapping[str, Any]
Tensors: TypeAlias = Mapping[str, torch.Tensor]

# The kernels round each weight to the inputs' dtype, which torch's fallback does not.
ERROR_FLOOR = 1e-4

_PACKED = {"packed": True, "cu_seqlens_q": True}
_MOST_MASKED = 2**27  # elements of a mask at a time
# Not cuDNN's, which builds a plan for each new shape, and so would take longer than timing the variants.
_BACK_ENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
# Of the logits. A few keys then decide each result even in a long sequence, so that losing one shows.
_DEVIATION = 3.0
_SINK = 8.0  # about a row's greatest logit

# Query heads, key heads and head size of some public language models.
_MODELS = (
    (12, 12, 64), (14, 2, 64), (32, 8, 64), (32, 4, 64), (64, 8, 64),
    (16, 8, 128), (24, 8, 128), (28, 4, 128), (32, 32, 128), (32, 8, 128), (32, 4, 128), (40, 8, 128),
    (48, 8, 128), (64, 8, 128), (64, 4, 128), (96, 8, 128), (128, 8, 128), (32, 2, 128),
    (8, 1, 256), (16, 8, 256), (16, 2, 256),
)  # fmt: skip
# Head sizes that are not a power of two. Each needs binaries of its own, so only prefill draws them.
_OTHER_MODELS = (
    (32, 32, 80), (32, 8, 80), (32, 32, 96), (64, 64, 96), (64, 64, 112), (32, 8, 160), (96, 8, 192),
)  # fmt: skip
# Heads and head size of some models of images and sound.
_ENCODERS = (
    (12, 64),
    (20, 64),
    (16, 72),
    (24, 72),
    (8, 80),
    (16, 80),
    (24, 96),
    (16, 112),
    (24, 128),
    (8, 160),
)

# With a tensor past 2 GiB.
LARGE_PROBLEMS = [
    {"batch": 8, "heads": 32, "kv_heads": 8, "head_size": 128, "dtype": "bf16", "causal": True}
    | {"seqlen_k": 3072, "page_size": 16, "pages": 100000, "block_table": True, "seqlens_k": True}
    | queries
    for queries in [{"seqlen_q": 1}, {"seqlen_q": 384, **_PACKED}]
]


def inputs(problem: Problem, seed: int, device: torch.device) -> dict[str, torch.Tensor]:
    """Paged sequences lie in shuffled pages, have from 7/8 of `seqlen_k` keys, and are followed by NaN."""
    batch, heads, kv_heads = problem["batch"], problem["heads"], problem["kv_heads"]
    seqlen_q, seqlen_k, page_size = problem["seqlen_q"], problem["seqlen_k"], problem["page_size"]
    generator = torch.Generator(device).manual_seed(seed)
    normal = partial(draw_normal, generator, problem["dtype"])

    def integers(values: list[int]) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.int32, device=device)

    rng, size = random.Random(0), problem["head_size"]  # every seed takes the same time
    tensors = {}
    if problem["sinks"]:  # drawn in q's dtype, or else the baseline's rounding of them would excuse errors
        tensors["sinks"] = (_SINK + normal(heads)).to(DTYPES[problem["sinks_dtype"]])
    if problem["packed"]:
        tokens = _given(problem, "tokens", batch * seqlen_q)
        cuts = sorted(int((place + rng.uniform(-0.3, 0.3)) * tokens / batch) for place in range(1, batch))
        tensors |= {
            "q": normal(tokens, heads, 1, size, deviation=_DEVIATION),
            "cu_seqlens_q": integers([0, *cuts, tokens][: batch + 1]),
        }
    else:
        tensors["q"] = normal(batch, heads, seqlen_q, size, deviation=_DEVIATION)
    if problem["mask"]:
        tensors["mask"] = _mask(problem, generator)
    if not page_size:
        return tensors | {name: normal(batch, kv_heads, seqlen_k, size) for name in "kv"}

    needed = -(-seqlen_k // page_size)
    pages, width = _given(problem, "pages", batch * needed), _given(problem, "table_width", needed)
    most = min(seqlen_k, min(width, pages // max(batch, 1)) * page_size)
    lengths = integers([most - rng.randint(0, most // 8) * (place > 0) for place in range(batch)])
    used = -(-most // page_size)
    table = torch.randperm(pages, generator=generator, device=device)[: batch * used].view(batch, used)
    unused = torch.ones(pages, page_size, dtype=torch.bool, device=device)
    keys = torch.arange(used * page_size, device=device).view(used, page_size)
    unused[table] = keys >= lengths.view(-1, 1, 1)
    for name in "kv":
        cache = normal(pages, page_size, kv_heads, size)
        tensors[name] = cache.masked_fill_(unused[..., None, None], math.nan)
    return tensors | {"block_table": pad(table.int(), (0, width - used), value=-1), "seqlens_k": lengths}


def _mask(problem: Problem, generator: torch.Generator) -> torch.Tensor:
    """Up to half of a sequence is padding, at one end or the other, and the first also has a short gap.

    With a row for each query, it is causal too. An additive mask for each head is a bias as well.
    """
    batch, heads, queries = (problem[f"mask_{axis}"] for axis in ("batch", "heads", "queries"))
    length, device, rng = problem["seqlen_k"], generator.device, random.Random(0)
    pads = [rng.randint(0, length // 2) for _ in range(batch)]
    padding = torch.tensor(pads, device=device).view(-1, 1, 1, 1)
    keys, places = torch.arange(length, device=device), torch.arange(length - queries, length, device=device)
    seen = (keys >= padding) & (keys <= places[:, None]) if queries != 1 else keys < length - padding
    seen = seen.repeat(1, heads, 1, 1)
    seen[:1, ..., length // 2 - 3 : length // 2] = False
    if problem["mask_dtype"] == "u1":
        return seen
    biases = torch.empty_like(seen, dtype=DTYPES[problem["mask_dtype"]])
    return biases.normal_(0.0, float(heads > 1), generator=generator).masked_fill_(~seen, -math.inf)


def _given(problem: Problem, name: str, otherwise: int) -> int:
    return otherwise if problem[name] is None else int(problem[name])


def reference(problem: Problem, tensors: Tensors) -> dict[str, torch.Tensor]:
    return {"out": _by_masks(problem, tensors, torch.float32)} | _lse(problem, tensors, torch.float32)


def baseline(problem: Problem, tensors: Tensors) -> dict[str, torch.Tensor]:
    q, k, v = (tensors[name] for name in "qkv")
    if any(problem[name] for name in ("page_size", "window", "sinks", "mask", "lse")) or not k.numel():
        return {"out": _by_masks(problem, tensors, q.dtype)} | _lse(problem, tensors, q.dtype)
    options = {"is_causal": problem["causal"], "scale": problem["scale"]}
    return {"out": _attend(q, k, v, enable_gqa=q.shape[1] != k.shape[1], **options)}


def _attend(*tensors: Any, **options: Any) -> torch.Tensor:
    with sdpa_kernel(_BACK_ENDS):
        return scaled_dot_product_attention(*tensors, **options)


def _by_masks(problem: Problem, tensors: Tensors, dtype: torch.dtype) -> torch.Tensor:
    """Any problem, as dense attention under a mask."""
    q, k, v = (tensors[name] for name in "qkv")
    batch, device = problem["batch"], q.device
    lengths = tensors.get("seqlens_k", torch.full((batch,), k.shape[2], device=device))
    if problem["page_size"]:
        k, v = (_gathered(cache, tensors["block_table"], lengths) for cache in (k, v))
    if not problem["packed"]:
        cached = lengths - q.shape[2] if problem["page_size"] else torch.zeros_like(lengths)
        return _masked(problem, q.to(dtype), k.to(dtype), v.to(dtype), tensors, lengths, cached)
    offsets = tensors["cu_seqlens_q"]
    counts = offsets.diff()
    places = torch.arange(int(counts.max()) if batch else 0, device=device)
    real, tokens = places < counts[:, None], (offsets[:-1, None] + places).clamp_max(len(q) - 1)
    padded = q[tokens, :, 0].transpose(1, 2).to(dtype)
    results = _masked(problem, padded, k.to(dtype), v.to(dtype), tensors, lengths, lengths - counts)
    out = torch.zeros_like(q, dtype=dtype)
    out[tokens[real], :, 0] = results.transpose(1, 2)[real]
    return out


def _gathered(cache: torch.Tensor, table: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
    """A paged cache as dense keys, with zeros after each sequence's own."""
    dense = cache[table.clamp(0, len(cache) - 1)].flatten(1, 2)
    unused = torch.arange(dense.shape[1], device=cache.device) >= lengths[:, None]
    return dense.masked_fill_(unused[..., None, None], 0).transpose(1, 2)


def _masked(
    problem: Problem,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    tensors: Tensors,
    lengths: torch.Tensor,
    cached: torch.Tensor,
) -> torch.Tensor:
    """Query i is at key `cached + i`. A group's heads become rows, so that no key is copied for each."""
    (batch, heads, seqlen_q, size), kv_heads, sinks = q.shape, k.shape[1], tensors.get("sinks")
    if not (q.numel() and k.numel()):
        return torch.zeros_like(q)
    keys, group, parts = torch.arange(k.shape[2], device=q.device), heads // kv_heads, []
    if sinks is not None:  # a sink is a last key, with no value
        k, v = pad(k, (0, 0, 0, 1)), pad(v, (0, 0, 0, 1))
    by_head = sinks is not None or problem["mask_heads"] > 1
    step = max(_MOST_MASKED // (batch * (heads if by_head else group) * len(keys)), 1)
    for first in range(0, seqlen_q, step):
        part = q[:, :, first : first + step]
        rows = torch.arange(first, first + part.shape[2], device=q.device)
        mask = _biases(problem, tensors, rows, keys, lengths, cached).to(q.dtype)
        if sinks is not None:
            last = sinks.to(q.dtype).view(1, -1, 1, 1).expand(batch, -1, len(rows), 1)
            mask = torch.cat([mask.expand(-1, heads, -1, -1), last], -1)
        mask = mask.expand(-1, heads if by_head else group, -1, -1).reshape(
            batch, -1, group * len(rows), k.shape[2]
        )
        result = _attend(part.reshape(batch, kv_heads, -1, size), k, v, mask, scale=problem["scale"])
        parts.append(result.masked_fill(mask.amax(-1, keepdim=True) == -math.inf, 0).reshape(part.shape))
    return torch.cat(parts, 2)


def _biases(
    problem: Problem,
    tensors: Tensors,
    rows: torch.Tensor,
    keys: torch.Tensor,
    lengths: torch.Tensor,
    cached: torch.Tensor,
) -> torch.Tensor:
    """What is added to these queries' logits, as [batch, 1 or heads, rows, keys]."""
    places = cached.view(-1, 1, 1, 1) + rows[:, None]
    seen = (keys < lengths.view(-1, 1, 1, 1)).expand(-1, 1, len(rows), -1)
    if problem["causal"]:
        seen = seen & (keys <= places)
    if problem["window"]:
        seen = seen & (keys > places - problem["window"])
    if (mask := tensors.get("mask")) is None:
        return torch.where(seen, 0.0, -math.inf)
    mask = mask[:, :, rows.clamp_max(mask.shape[2] - 1)]
    if mask.is_floating_point():
        return torch.where(seen, mask, -math.inf)
    return torch.where(seen & mask, 0.0, -math.inf)


def _lse(problem: Problem, tensors: Tensors, dtype: torch.dtype) -> dict[str, torch.Tensor]:
    if not problem["lse"]:
        return {}
    q, k = tensors["q"].to(dtype), tensors["k"].to(dtype)
    k, keys = k.repeat_interleave(q.shape[1] // k.shape[1], 1), torch.arange(k.shape[2], device=q.device)
    lengths, scale = keys.new_full((len(q),), len(keys)), problem["scale"]
    scale, parts = q.shape[3] ** -0.5 if scale is None else scale, []
    step = max(_MOST_MASKED // max(k[..., 0].numel(), 1), 1)
    for rows in torch.split(torch.arange(q.shape[2], device=q.device), step):
        logits = (q[:, :, rows] @ k.mT).float() * scale
        logits = logits + _biases(problem, tensors, rows, keys, lengths, 0 * lengths)
        peak = pad(logits, (0, 1), value=-math.inf).amax(-1, keepdim=True).nan_to_num(neginf=0)
        parts.append(torch.cat([peak, (logits - peak).logsumexp(-1, keepdim=True)], -1))
    return {"lse": torch.cat(parts, 2)}


def problems(seed: int) -> Iterator[dict[str, Any]]:
    """Prefill, decode and the steps between, with and without masks, on the heads of real models."""
    rng = random.Random(seed)
    encoders = [(heads, heads, size) for heads, size in _ENCODERS]
    shares = [
        (_prefill, _MODELS, 7), (_prefill, _OTHER_MODELS, 6), (_encode, encoders, 6),
        (_decode, _MODELS, 9), (_extend, _MODELS, 4), (_padded, _MODELS, 6), (_train, _MODELS, 2),
    ]  # fmt: skip
    while True:
        kind, models, _ = rng.choices(shares, [share for *_, share in shares])[0]
        while True:
            heads, kv_heads, size = rng.choice(models)
            ranks = rng.choice([1, 1, 1, 2, 4, 8])  # tensor parallelism
            problem = kind(rng) | {"heads": heads // ranks, "kv_heads": max(kv_heads // ranks, 1)}
            problem |= {"head_size": size, "dtype": "bf16"}
            if (
                heads % ranks == 0
                and problem["heads"] % problem["kv_heads"] == 0
                and _is_wanted(problem, rng)
            ):
                break
        # Another dtype and sinks need binaries of their own, so they are rare, and each has one head size.
        oddity = rng.random() if models is _MODELS and kind is not _padded else 1
        if oddity < 0.04 and size == 128:
            problem["dtype"] = "fp16"
        elif oddity < 0.12 and problem["causal"]:
            problem |= {"window": rng.choice([128, 512, 1024, 4096]), "sinks": size == 64}
        yield problem


def is_held_out(problem: Problem) -> bool:
    """Whether benchmarks may use this problem as an unseen one: a third of all are never tuned on."""
    sizes = [problem[name] for name in ("batch", "heads", "kv_heads", "seqlen_q", "seqlen_k", "head_size")]
    return random.Random(repr(sizes)).random() < 1 / 3


def _is_wanted(problem: Problem, rng: random.Random) -> bool:
    keys = problem["batch"] * problem["seqlen_k"] * problem["head_size"]
    flops, kv_bytes = 4 * keys * problem["heads"] * problem["seqlen_q"], 4 * keys * problem["kv_heads"]
    # Large problems are slow to check and all alike, so few are kept.
    most_flops, most_bytes = (5e12, 2.2e9) if rng.random() < 0.15 else (6e11, 6e8)
    if problem.get("packed") or problem.get("lse"):  # its reference cannot skip what is masked
        most_flops /= 4
    return flops <= most_flops and kv_bytes <= most_bytes and not is_held_out(problem)


def _size(rng: random.Random, low: int, high: int) -> int:
    size = log_uniform(rng, low, high)
    return int(2 ** round(math.log2(size))) if rng.random() < 0.5 else round(size)


def _paging(rng: random.Random) -> dict[str, Any]:
    return {"page_size": rng.choice([16, 16, 32, 64]), "block_table": True, "seqlens_k": True, "causal": True}


def _prefill(rng: random.Random) -> dict[str, Any]:
    length, causal = _size(rng, 64, 32768), rng.random() < 0.55
    keys = length if causal or rng.random() < 0.85 else _size(rng, 64, 8192)
    return {"batch": _size(rng, 1, 64), "seqlen_q": length, "seqlen_k": keys, "causal": causal}


def _train(rng: random.Random) -> dict[str, Any]:
    length = _size(rng, 128, 8192)
    return _prefill(rng) | {"seqlen_q": length, "seqlen_k": length, "lse": True}


def _padded(rng: random.Random) -> dict[str, Any]:
    """A decoder's prompts, its next tokens, or an encoder's texts."""
    kind, batch = rng.choice(["prompts", "tokens", "texts"]), _size(rng, 1, 128)
    keys = 16 * _size(rng, 4, 2048 if kind == "tokens" else 512)  # other lengths need other binaries
    queries = 1 if kind == "tokens" else keys
    mask = {"mask": True, "mask_batch": batch, "mask_queries": queries if kind == "prompts" else 1}
    return {"batch": batch, "seqlen_q": queries, "seqlen_k": keys, "causal": False} | mask


def _encode(rng: random.Random) -> dict[str, Any]:
    """A square of patches, perhaps with a class token, that sees itself or a short prompt."""
    length = _size(rng, 7, 80) ** 2 + rng.choice([0, 0, 1])
    keys = length if rng.random() < 0.65 else rng.choice([77, _size(rng, 32, 512)])
    return {"batch": _size(rng, 1, 128), "seqlen_q": length, "seqlen_k": keys, "causal": False}


def _decode(rng: random.Random) -> dict[str, Any]:
    problem = {"batch": _size(rng, 1, 512), "seqlen_q": 1, "seqlen_k": _size(rng, 32, 131072)}
    if rng.random() < 0.6:
        return problem | _paging(rng) | (_PACKED if rng.random() < 0.15 else {})
    return problem | {"causal": False, "seqlen_q": 1 if rng.random() < 0.85 else _size(rng, 2, 32)}


def _extend(rng: random.Random) -> dict[str, Any]:
    """Packed prompts, chunks of long ones, and drafts to verify."""
    queries = _size(rng, 2, 8192)
    keys = queries + (_size(rng, 64, 32768) if queries < 64 or rng.random() < 0.5 else 0)
    problem = {"batch": _size(rng, 1, 64), "seqlen_q": queries, "seqlen_k": keys}
    return problem | _paging(rng) | _PACKED
