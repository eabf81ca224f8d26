"""The MLA engine's inputs, reference and problems to tune on."""

import math
import random
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch

from kernelpick.packs.draws import draw_normal

# The weights are rounded before they meet the values, which SDPA does only in its fused kernels.
ERROR_FLOOR = 2e-4

_MOST_TOKENS = 2**20  # of a problem's cache

# With a tensor past 2 GiB.
LARGE_PROBLEMS = [
    {"batch": batch, "heads": heads, "seqlen_k": 3072, "dtype": "bf16", "page_size": 64, "pages": 40000}
    for batch, heads in [(4, 16), (64, 128)]
]


def inputs(problem: Mapping[str, Any], seed: int, device: torch.device) -> dict[str, torch.Tensor]:
    """Ragged lengths, from 7/8 of `seqlen_k` up to it, in shuffled pages. Every unused slot holds NaN."""
    batch, page_size, size = problem["batch"], problem["page_size"], problem["latent"] + problem["rotary"]
    needed = -(-problem["seqlen_k"] // page_size)
    width = needed if problem["table_width"] is None else problem["table_width"]
    pages = batch * needed if problem["pages"] is None else problem["pages"]
    generator = torch.Generator(device).manual_seed(seed)
    normal = partial(draw_normal, generator, problem["dtype"])
    longest = min(problem["seqlen_k"], width * page_size)
    lengths = torch.randint(longest - longest // 8, longest + 1, (batch,), generator=generator, device=device)
    # Sequences share pages only if the cache is too small for them all.
    places = torch.arange(batch, device=device)[:, None] * needed + torch.arange(width, device=device)
    table = torch.randperm(max(pages, 1), generator=generator, device=device)[places % max(pages, 1)]
    unused = torch.ones(pages * page_size, dtype=torch.bool, device=device)
    slots, used = _slots(table, lengths, page_size, longest)
    unused[slots[used]] = False
    return {
        # Large enough that a few tokens matter even in a long sequence, so that losing one shows.
        "q": normal(batch, problem["heads"], size, deviation=2.0),
        "kv_cache": normal(pages, page_size, size).masked_fill_(unused.view(pages, page_size, 1), math.nan),
        "block_table": table.int(),
        "seqlens_k": lengths.int(),
    }


def reference(problem: Mapping[str, Any], tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    keys, used = _gathered(problem, tensors)
    keys, q = keys.float(), tensors["q"].float()
    scale = q.shape[-1] ** -0.5 if problem["scale"] is None else problem["scale"]
    weights = (q @ keys.mT).mul_(scale).masked_fill_(~used, -math.inf).softmax(-1).masked_fill_(~used, 0)
    return {"out": weights @ keys[..., : problem["latent"]]}


def baseline(problem: Mapping[str, Any], tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """SDPA with one head, whose queries are the heads. Its time includes gathering the pages."""
    keys, used = _gathered(problem, tensors)
    q, keys, values = tensors["q"][:, None], keys[:, None], keys[:, None, :, : problem["latent"]]
    attend = torch.nn.functional.scaled_dot_product_attention
    return {"out": attend(q, keys, values, used[:, None], scale=problem["scale"])[:, 0]}


def problems(seed: int) -> Iterator[dict[str, Any]]:
    """The heads that one GPU has of real models. Lengths that are powers of two are kept for benchmarks."""
    rng = random.Random(seed)
    while True:
        batch = 2 ** rng.randint(0, 9) if rng.random() < 0.5 else round(2 ** rng.uniform(0, 10))
        problem = {
            "batch": batch,
            "heads": rng.choices([4, 8, 16, 20, 32, 40, 64, 96, 128], weights=[1, 3, 6, 1, 5, 1, 5, 1, 6])[0],
            "seqlen_k": (length := rng.randint(9, 15) * 2 ** rng.randint(2, 14)),
            "dtype": "bf16",
        }
        # Each of these needs binaries of its own, so they come one at a time.
        oddities = [
            ("dtype", "fp16"),
            ("latent", 256),
            ("page_size", 16),
            ("page_size", 256),
            ("page_size", 1),
        ]
        if batch * length <= _MOST_TOKENS:
            yield problem | (dict([rng.choice(oddities)]) if rng.random() < 0.25 else {})


def _slots(
    table: torch.Tensor, lengths: torch.Tensor, page_size: int, count: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """The cache's row for each sequence's first `count` tokens, and which of those tokens exist."""
    token = torch.arange(count, device=table.device)
    return table[:, token // page_size].long() * page_size + token % page_size, token < lengths[:, None]


def _gathered(
    problem: Mapping[str, Any], tensors: Mapping[str, torch.Tensor]
) -> tuple[torch.Tensor, torch.Tensor]:
    """Dense keys, padded with zeros to `seqlen_k`, and a mask for their scores."""
    table, page_size = tensors["block_table"], problem["page_size"]
    count = min(problem["seqlen_k"], table.shape[1] * page_size)
    slots, used = _slots(table, tensors["seqlens_k"], page_size, count)
    keys = tensors["kv_cache"].flatten(0, 1)[slots * used]
    return keys.masked_fill_(~used[..., None], 0), used[:, None]
