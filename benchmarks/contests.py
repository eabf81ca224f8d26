"""The parts of `packs.py`: for each, an operation and its peers on the same inputs, and what to report."""

import os
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import torch
from precompile import compile_before_tuning, shorten_timing
from torch._functorch import config as functorch_config
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import kernelpick as kp
from kernelpick.jit.device import current_device
from kernelpick.packs.moe.host import inputs as moe_inputs
from kernelpick.packs.scaled_gemm.host import torchs_call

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
    table_size: str | None = None  # the symbol by which vLLM's tables look a config up
    package: str | None = None  # that a peer needs


def prefill(problem, tensors):
    q, k, v = (tensors[name] for name in "qkv")
    default = partial(sdpa, q, k, v, is_causal=problem["causal"], enable_gqa=q.shape[1] != k.shape[1])

    def flash():
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            return default()

    return Contest(partial(kp.ops.attention, q, k, v, problem["causal"]), {"sdpa": default, "flash": flash})


def masked(problem, tensors):
    """As in `transformers`, a query of padding sees itself. One peer has a copy of the keys for each head."""
    q, k, v, mask = (tensors[name] for name in ("q", "k", "v", "mask"))
    if mask.shape[2] > 1:
        mask.diagonal(0, 2, 3).fill_(mask.dtype == torch.bool)
    group = q.shape[1] // k.shape[1]
    peers = {
        "sdpa": partial(sdpa, q, k, v, mask, enable_gqa=group > 1),
        "repeated": partial(sdpa, q, *(each.repeat_interleave(group, 1) for each in (k, v)), mask),
    }
    return Contest(partial(kp.ops.attention, q, k, v, attn_mask=mask), peers)


def attention_backward(problem, tensors):
    """Each goes through autograd, from a forward pass that is not timed."""
    leaves = {name: tensors[name].detach().requires_grad_() for name in "qkv"}
    ours, peers = prefill(problem, leaves)

    def backward(forward):
        return partial(torch.autograd.grad, forward(), [*leaves.values()], tensors["grad"], retain_graph=True)

    return Contest(backward(ours), {name: backward(each) for name, each in peers.items()})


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


def scaled_linear(problem, tensors):
    """torch has its scales in the layout that it needs, and with block scales its rows padded to fours."""
    given = {name: each for name, each in tensors.items() if name != "out"}
    ours = partial(kp.ops.scaled_linear, **given, out_dtype=tensors["out"].dtype)
    return Contest(ours, {"torch": torchs_call(problem, tensors)})


def moe(problem, tensors):
    """The peers take FP8 weights in 16 bits."""
    ours = partial(kp.ops.fused_moe, **{name: each for name, each in tensors.items() if name != "out"})
    x, weights, ids = (tensors[name] for name in ("x", "topk_weights", "topk_ids"))
    gate_up, down = (_unscaled(tensors, name, x.dtype) for name in ("gate_up", "down"))
    experts = torch.arange(len(down), dtype=ids.dtype, device=x.device)
    layer = partial(_grouped_layer, x, gate_up, down, weights.to(x.dtype), ids, experts)
    peers = {"grouped_mm": layer}
    if x.is_cuda:
        peers["grouped_mm in a graph"] = _captured(layer)
    return Contest(ours, peers)


def moe_beside_liger(problem, tensors):
    """Liger's reads a count on the host, so no graph can hold it.

    It times 104 configs for each model, and keeps those that win at its first call, here of 4,096 tokens.
    """
    ours, x = moe(problem, tensors).ours, tensors["x"]

    def liger(tensors):
        weights = (_unscaled(tensors, name, x.dtype) for name in ("gate_up", "down"))
        return partial(_liger_moe(), tensors["x"], *weights, tensors["topk_ids"], tensors["topk_weights"])

    if not current_device().interpreted:
        liger(moe_inputs(problem | {"tokens": 4096}, 0, x.device))()
    return Contest(ours, {"liger": liger(tensors)})


@cache
def _liger_moe():
    if current_device().interpreted:  # where Triton cannot time
        os.environ["LIGER_FUSED_MOE_AUTOTUNE"] = "0"
    from liger_kernel.ops.fused_moe import LigerFusedMoEFunction

    compile_before_tuning()
    shorten_timing()
    return LigerFusedMoEFunction.apply


def _grouped_layer(x, gate_up, down, weights, ids, experts):
    keys, order = ids.flatten().sort()
    ends = torch.searchsorted(keys, experts, right=True, out_int32=True)
    gate, up = functional.grouped_mm(x[order // ids.shape[1]], gate_up.mT, offs=ends).chunk(2, -1)
    results = functional.grouped_mm(functional.silu(gate) * up, down.mT, offs=ends)
    unsorted = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=x.device))
    return weights[:, None] @ results[unsorted].view(*ids.shape, -1)


def _unscaled(tensors, name, dtype):
    weight = tensors[name].to(dtype)
    for own, scales in zip(weight, tensors.get(f"{name}_scale", ()), strict=False):
        own *= scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[: len(own), : own.shape[1]]
    return weight


def _captured(call):
    """Replays it, so that many short launches do not wait for the host."""

    @cache
    def capture():
        call()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            return graph, call()

    def replay():
        graph, result = capture()
        graph.replay()
        return result

    return replay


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


def _is_scaled_by(kind, least, most, problem):
    return problem["scales"] == kind and least <= problem["m"] <= most


def _is_of(fp8, least, most, problem):
    return problem["down_scale"] == fp8 and least <= problem["tokens"] <= most


_HEADS = {"batch": 2, "heads": 2, "kv_heads": 1, "head_size": 64}
_PAGED = {"page_size": 16, "block_table": True, "seqlens_k": True, "causal": True}
_FP8 = {"weight_dtype": "fp8e4nv", "gate_up_scale": True, "down_scale": True}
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
    "masked": Part(
        "attention",
        "attention_masked_unseen",
        masked,
        {"SDPA with the same mask": ["sdpa", "repeated"]},
        {
            "padded prompts": lambda problem: problem["mask_queries"] > 1,
            "padded keys": lambda problem: problem["mask_queries"] < problem["seqlen_q"],
            "one query": lambda problem: problem["seqlen_q"] == 1,
            "additive": lambda problem: problem["mask_dtype"] != "u1",
        },
        [_HEADS | {"seqlen_q": rows, "seqlen_k": 24, "mask": True, "mask_queries": rows} for rows in (1, 24)],
        streams=False,
    ),
    "attention_backward": Part(
        "attention_backward",
        "attention_backward_unseen",
        attention_backward,
        {"default SDPA": ["sdpa"], "SDPA's flash back end": ["flash"]},
        {"causal": lambda problem: problem["causal"], "not causal": lambda problem: not problem["causal"]},
        [_HEADS | {"seqlen_q": 24, "seqlen_k": 24, "causal": True}],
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
    "scaled_linear": Part(
        "scaled_gemm",
        "scaled_gemm_unseen",
        scaled_linear,
        {"torch's scaled GEMM": ["torch"]},
        {
            f"{kind} scales, {least} to {most} tokens": partial(_is_scaled_by, kind, least, most)
            for kind in ("row", "block")
            for least, most in [(1, 16384), (1, 16), (17, 128), (129, 1024), (1025, 16384)]
        },
        [
            {"m": size, "n": 32, "k": 128, "scales": "row", "dtype": "fp8e4nv", "out_dtype": "fp16"}
            for size in (4, 5)
        ],
        streams=False,
        table_size="m",
    ),
    "moe": Part(
        "moe",
        "moe_unseen",
        moe,
        {"a bf16 layer on F.grouped_mm": ["grouped_mm", "grouped_mm in a graph"]},
        {
            f"{kind}, {least} to {most} tokens": partial(_is_of, kind == "FP8", least, most)
            for kind in ("bf16", "FP8")
            for least, most in [(1, 16384), (1, 16), (17, 1024), (1025, 16384)]
        },
        [
            {"tokens": size, "top_k": 2, "experts": 4, "hidden": 64, "inner": 32} | weights
            for size, weights in [(4, {"weight_dtype": "fp16"}), (5, {"weight_dtype": "fp16"}), (4, _FP8)]
        ],
        streams=False,
        table_size="tokens",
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
PARTS["moe_liger"] = PARTS["moe"]._replace(
    contest=moe_beside_liger, rivals={"Liger's, in bf16": ["liger"]}, package="liger_kernel"
)
