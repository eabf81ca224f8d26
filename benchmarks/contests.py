"""The parts of `packs.py`: for each, an operation and its peers on the same inputs, and what to report."""

from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import torch
from torch._functorch import config as functorch_config
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import kernelpick as kp
from kernelpick.jit.device import current_device

sdpa = functional.scaled_dot_product_attention


class Contest(NamedTuple):
    """Each call returns the engine's outputs, in their order but perhaps not in their rank."""

    ours: Callable[[], object]
    peers: dict[str, Callable[[], object]]


class Part(NamedTuple):
    engine: str
    problems: str  # the stem of its list in data/
    contest: Callable[..., Contest]  # of a problem's values and its tensors, which it may change
    rivals: dict[str, list[str]]  # for each figure, the peers of which the fastest counts
    groups: dict[str, Callable[[dict], bool]]  # that are also reported apart
    tiny: list[dict]  # problems for a rehearsal
    streams: bool = True  # whether memory can be its limit


def prefill(problem, tensors):
    q, k, v = (tensors[name] for name in "qkv")
    default = partial(sdpa, q, k, v, is_causal=problem["causal"], enable_gqa=q.shape[1] != k.shape[1])

    def flash():
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            return default()

    return Contest(partial(kp.ops.attention, q, k, v, problem["causal"]), {"sdpa": default, "flash": flash})


def decode(problem, tensors):
    q, k, v = (tensors[name] for name in "qkv")
    ours = partial(kp.ops.attention, q, k, v)
    if problem["page_size"]:
        paging = tensors["block_table"], tensors["seqlens_k"]
        ours = partial(kp.ops.paged_attention, q[:, :, 0], k, v, *paging, max_seqlen_k=problem["seqlen_k"])
        k, v = (_filled(problem, tensors, name).transpose(1, 2).contiguous() for name in "kv")
    return Contest(ours, {"sdpa": partial(sdpa, q, k, v, enable_gqa=q.shape[1] != k.shape[1])})


def mla_decode(problem, tensors):
    """The peers have a dense cache, and take the heads for one head's queries, so as to share its keys."""
    q, keys, latent = tensors["q"], _filled(problem, tensors, "kv_cache"), problem["latent"]
    paged = [tensors[name] for name in ("kv_cache", "block_table", "seqlens_k")]
    peers = {
        "sdpa": partial(sdpa, q[:, None], keys[:, None], keys[:, None, :, :latent]),
        "eager": partial(_latent_attention, q, keys, latent),
        "compiled": partial(_compiled_latent_attention(), q, keys, latent),
    }
    return Contest(partial(kp.ops.mla_decode, q, *paged, max_seqlen_k=problem["seqlen_k"]), peers)


def rms_norm(problem, tensors):
    call = tensors["x"], tensors["weight"], problem["eps"]
    calls = {name: partial(each, *call, residual=tensors.get("residual")) for name, each in _norms().items()}
    return Contest(calls.pop("ours"), calls)


def rms_norm_backward(problem, tensors):
    """Each goes through autograd, from a forward pass that is not timed."""
    leaves = [tensors[name].detach().requires_grad_() for name in ("x", "weight")]
    grads = [tensors[name] for name in ("grad", "grad_summed") if name in tensors]
    residual = torch.zeros_like(tensors["x"]) if problem["grad_summed"] else None
    functorch_config.donated_buffer = False  # which would forbid a second backward
    results = {name: each(*leaves, problem["eps"], residual=residual) for name, each in _norms().items()}
    calls = {
        name: partial(torch.autograd.grad, each, leaves, grads, retain_graph=True)
        for name, each in results.items()
    }
    return Contest(calls.pop("ours"), calls)


def _norms():
    """The compiled one is made anew for each problem, since it is fastest with its sizes fixed."""

    def plain(x, weight, eps, residual):
        summed = x if residual is None else x + residual
        out = functional.rms_norm(summed, weight.shape, weight, eps)
        return out if residual is None else (out, summed)

    torch.compiler.reset()
    return {"ours": kp.ops.rms_norm, "torch": plain, "compiled": _compile(plain)}


def _compile(function):
    backend = "aot_eager" if current_device().interpreted else "inductor"
    return torch.compile(function, fullgraph=True, dynamic=False, backend=backend)


def _filled(problem, tensors, name):
    """Give every sequence of this paged cache the full length, and return a dense copy."""
    tensors["seqlens_k"].fill_(problem["seqlen_k"])
    dense = tensors[name].normal_()[tensors["block_table"].long()].flatten(1, 2)
    return dense[:, : problem["seqlen_k"]].contiguous()


def _latent_attention(q, keys, latent):
    return (q @ keys.mT * (latent + 64) ** -0.5).softmax(-1) @ keys[..., :latent]


@cache
def _compiled_latent_attention():
    """Dynamic in the batch, the heads and the length, since a graph for each shape would take minutes."""
    compiled = _compile(_latent_attention)
    torch._dynamo.config.recompile_limit = 64

    def call(q, keys, latent):
        for tensor in (q, keys):
            torch._dynamo.maybe_mark_dynamic(tensor, [0, 1])
        return compiled(q, keys, latent)

    return call


_HEADS = {"batch": 2, "heads": 2, "kv_heads": 1, "head_size": 64}
_PAGED = {"page_size": 16, "block_table": True, "seqlens_k": True, "causal": True}
_NORM_RIVALS = {"F.rms_norm": ["torch"], "F.rms_norm under torch.compile": ["compiled"]}

PARTS = {
    "prefill": Part(
        "attention",
        "attention_prefill_unseen",
        prefill,
        {"default SDPA": ["sdpa"], "SDPA's flash back end": ["flash"]},
        {"causal": lambda problem: problem["causal"], "not causal": lambda problem: not problem["causal"]},
        [_HEADS | {"seqlen_q": 24, "seqlen_k": 24, "causal": causal} for causal in (False, True)],
        streams=False,
    ),
    "head_sizes": Part(
        "attention",
        "attention_head_sizes_unseen",
        prefill,
        {"default SDPA": ["sdpa"]},
        {
            "a power of two": lambda problem: problem["head_size"].bit_count() == 1,
            "other head sizes": lambda problem: problem["head_size"].bit_count() > 1,
            "up to 512 keys": lambda problem: problem["seqlen_k"] <= 512,
        },
        [_HEADS | {"seqlen_q": 24, "seqlen_k": 7, "head_size": 72}],
        streams=False,
    ),
    "decode": Part(
        "attention",
        "attention_decode_unseen",
        decode,
        {"SDPA on dense KV": ["sdpa"]},
        {"dense": lambda problem: not problem["page_size"], "paged": lambda problem: problem["page_size"]},
        [_HEADS | {"seqlen_q": 1, "seqlen_k": 48} | paging for paging in ({}, _PAGED)],
    ),
    "mla_decode": Part(
        "mla_decode",
        "mla_decode_unseen",
        mla_decode,
        {"the best of SDPA, eager and compiled": ["sdpa", "eager", "compiled"]},
        {
            "up to 32 heads": lambda problem: problem["heads"] <= 32,
            "more heads": lambda problem: problem["heads"] > 32,
        },
        [{"batch": batch, "heads": 4, "seqlen_k": 64 * batch} for batch in (1, 2)],
    ),
    "rms_norm": Part(
        "rms_norm",
        "rms_norm_unseen",
        rms_norm,
        _NORM_RIVALS,
        {
            "alone": lambda problem: not problem["residual"],
            "with a residual, which torch adds first": lambda problem: problem["residual"],
        },
        [{"rows": 3, "width": 128, "residual": fused, "summed": fused} for fused in (False, True)],
    ),
    "rms_norm_backward": Part(
        "rms_norm_backward",
        "rms_norm_backward_unseen",
        rms_norm_backward,
        _NORM_RIVALS,
        {
            "alone": lambda problem: not problem["grad_summed"],
            "with a residual": lambda problem: problem["grad_summed"],
        },
        [{"rows": 20, "width": 128, "grad_summed": fused, "grad_weight": True} for fused in (False, True)],
    ),
}
