"""A launch that a shortcut makes at a new shape gives the reference's result."""

from unittest import mock

import pytest

import kernelpick as kp
from kernelpick.runtime import registry
from kernelpick.tuning.harness.host import Expected, Host

HEADS = {"batch": 2, "heads": 8, "kv_heads": 2, "head_size": 128}
DTYPES = {"scaled_gemm": {"out_dtype": "fp16"}, "moe": {"dtype": "fp16", "weight_dtype": "fp16"}}
SPLIT = {"split_k": 4}
ODD, EVEN = (1001, 1003, 1301, 1143, 899, 1025), (1024, 1040, 1296, 1152, 896, 1008)


def linear(x, weight, bias=None):
    """With a leading axis, so that the output's shape is not the engine's."""
    (out,) = kp.ops.linear(x[None], weight, bias)
    return out


def on_a_gpu(*case):
    return pytest.param(*case, marks=pytest.mark.gpu)


@pytest.mark.parametrize(
    ("name", "operation", "values", "knobs", "varied", "sizes"),
    [
        ("gemm", linear, {"n": 24, "k": 512}, SPLIT, ["m"], (3, 5, 21, 37, 2)),
        on_a_gpu("gemm", linear, {"n": 4096, "k": 1024, "bias": True}, {}, ["m"], ODD),
        on_a_gpu("gemm", linear, {"n": 128, "k": 4096}, SPLIT, ["m"], (35, 37, 131, 70, 3)),
        on_a_gpu("gemm", None, {"m": 512, "n": 1024, "x.order": (1, 0)}, {}, ["k"], EVEN),
        on_a_gpu("attention", kp.ops.attention, HEADS | {"seqlen_q": 1}, {}, ["seqlen_k"], ODD),
        on_a_gpu("attention", None, HEADS | {"causal": True}, {}, ["seqlen_q", "seqlen_k"], ODD),
        on_a_gpu("attention_backward", None, HEADS, {"splits": 1}, ["seqlen_q", "seqlen_k"], ODD),
        on_a_gpu("mla_decode", None, {"heads": 16, "seqlen_k": 512}, {}, ["batch"], (3, 5, 7, 9, 6)),
        on_a_gpu("rms_norm", kp.ops.rms_norm, {"width": 1024}, {}, ["rows"], ODD),
        on_a_gpu("rms_norm_backward", None, {"width": 1024, "grad_weight": True}, {}, ["rows"], ODD),
        on_a_gpu("scaled_gemm", None, {"n": 1024, "k": 1024, "scales": "block"}, {}, ["m"], ODD),
        on_a_gpu("moe", None, {"top_k": 2, "experts": 8, "hidden": 256, "inner": 128}, {}, ["tokens"], ODD),
    ],
)
def test_at_sizes_that_were_not_traced(device, monkeypatch, name, operation, values, knobs, varied, sizes):
    spec = kp.engine(name)._spec
    engine, host, declared = kp.Engine(spec), Host(spec), spec.signature.tensors
    monkeypatch.setitem(registry._by_shipped_name, name, engine)
    values = DTYPES.get(name, {"dtype": "fp16"}) | values
    problems = [spec.signature.problem(values | dict.fromkeys(varied, size)) for size in sizes]
    variant = engine.pick(**problems[0].values, knobs=knobs)
    for kept in (len(sizes), 0):  # a shortcut gives a whole plan, or else only what C code needs
        monkeypatch.setattr("kernelpick.runtime.engine.FIRST_PLANS", kept)
        engine.configure(variant=variant)
        with mock.patch.object(engine, "_plan_for_call", wraps=engine._plan_for_call) as resolved:
            for seed, problem in enumerate(problems, kept):
                tensors = host.tensors(problem, seed, device)
                given = {key: tensors[key] for key in tensors if declared[key].read or declared[key].optional}
                symbols = {key: each for key, each in problem.declared_values.items() if key not in declared}
                results = operation(**given) if operation else engine(**given, **symbols)
                written = [key for key in problem.layouts if declared[key].written]
                found = dict(zip(written, results if isinstance(results, tuple) else [results], strict=True))
                assert not Expected.from_reference(host, problem, tensors).fault(found), problem
        assert resolved.call_count <= len(sizes) - 2
