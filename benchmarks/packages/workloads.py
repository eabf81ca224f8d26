"""Calls of the packages' entry points. Each one's are timed in this order, while the budget lasts."""

import random
from collections.abc import Iterator
from importlib import import_module
from typing import Any

import torch
from torch.nn.functional import logsigmoid, normalize

from kernelpick.tuning.corpus.case import Size, Tensors

from .launches import Launch
from .workload import WORKLOADS, train, workloads_of

FP8, FP32 = torch.float8_e4m3fn, torch.float32

# Triton specialises on 1 and on multiples of 16, so a size is either always or never one of those.
FEW = (2, 3, 4, 6, 8, 12)
ROWS = Size(128, 32768, step=16)
WIDTH = Size(512, 8192, step=128)
LENGTH = Size(256, 8192, step=64)
SIDE = Size(32, 256, step=16)
MATRIX = {"m": ROWS, "n": WIDTH}
BLOCKS = {"m": Size(256, 16384, step=128), "n": WIDTH}
PRODUCT = {"m": Size(128, 8192, step=128), "n": WIDTH, "k": WIDTH}
SEQUENCES = {"b": FEW, "n": LENGTH}
IMAGES = {"b": FEW, "h": SIDE, "w": SIDE}


def captured(*prefixes: str, seed: int = 0) -> Iterator[Launch]:
    """Each kernel's first launch on a mock H100, in the workloads whose names have one of these prefixes."""
    seen = set()
    for name, workload in WORKLOADS.items():
        if name.startswith(prefixes or ""):
            for launch in workload.capture(workload.draw(random.Random(f"{seed} {name}"))):
                if launch.name not in seen:
                    seen.add(launch.name)
                    yield launch


def find(path: str) -> Any:
    """Imports `module:name`. No package is imported until one of its workloads runs."""
    module, _, name = path.partition(":")
    return getattr(import_module(module), name)


def heads(t: Tensors, count: int, *shape: int) -> list[torch.Tensor]:
    return [t.normal(*shape, scale=0.3) for _ in range(count)]


def decay(t: Tensors, *shape: int) -> torch.Tensor:
    return logsigmoid(t.normal(*shape)) / 16


def scales(t: Tensors, *shape: int, dtype: torch.dtype = FP32) -> torch.Tensor:
    return t.uniform(*shape, low=0.01, high=0.02, dtype=dtype)


def int8(t: Tensors, *shape: int) -> torch.Tensor:
    return t.integers(*shape, low=-100, high=100, dtype=torch.int8)


def indices(t: Tensors, *shape: int, high: int) -> torch.Tensor:
    return t.integers(*shape, high=high, dtype=torch.int64)


def group_ends(t: Tensors, groups: int, total: int) -> torch.Tensor:
    """Of uneven groups whose sizes are multiples of 16."""
    return t.offsets(groups, total // 16)[1:] * 16


fla = workloads_of("fla")


@fla(**SEQUENCES)
def gla(t, b, n):
    train(find("fla.ops.gla:chunk_gla"), *heads(t, 3, b, n, 4, 128), decay(t, b, n, 4, 128))


@fla(**SEQUENCES)
def causal_conv(t, b, n):
    inputs = t.normal(b, n, 1024), t.normal(1024, 4), t.normal(1024)
    train(find("fla.modules.causal_conv1d.ops:causal_conv1d"), *inputs, activation="silu")


@fla(m=Size(4096, 262144))
def l2_norm(t, m):
    train(find("fla.modules.norm.l2norm:l2norm"), t.normal(m, 128))


@fla(**SEQUENCES)
def cumsum(t, b, n):
    for shape in [(b, n, 8, 64), (b, n, 32)]:
        find("fla.ops.utils.cumsum:chunk_global_cumsum")(t.normal(*shape))


@fla(**SEQUENCES)
def delta_rule(t, b, n):
    q, k, v = heads(t, 3, b, n, 8, 64)
    train(
        find("fla.ops.delta_rule:chunk_delta_rule"), q, normalize(k, dim=-1), v, t.normal(b, n, 8).sigmoid()
    )


@fla(**SEQUENCES)
def hgrn(t, b, n):
    for name in ("fused_recurrent_hgrn", "chunk_hgrn"):
        train(find(f"fla.ops.hgrn:{name}"), t.normal(b, n, 1024), decay(t, b, n, 1024))


@fla(**MATRIX)
def gated_activation(t, m, n):
    train(find("fla.modules.activations:swiglu"), t.normal(m, n), t.normal(m, n))


@fla(n=LENGTH)
def rotary(t, n):
    find("fla.modules.rotary.ops:rotary_embedding")(t.normal(4, n, 8, 128), *heads(t, 2, 8192, 64))


@fla(b=FEW, n=Size(128, 2048, step=64))
def rwkv7(t, b, n):
    r, k, v, a = heads(t, 4, b, n, 16, 64)
    a = normalize(a, dim=-1)
    find("fla.ops.rwkv7:fused_recurrent_rwkv7")(r, decay(t, b, n, 16, 64), k, v, -a, a / 2)
    mix = find("fla.ops.rwkv7.fused_addcmul:fused_addcmul_rwkv7")
    mix(*heads(t, 2, b, n, 1024), *heads(t, 5, 1, 1, 1024))


@fla(b=FEW, n=Size(256, 4096, step=64))
def softmax_attention(t, b, n):
    train(find("fla.ops.attn:parallel_attn"), *heads(t, 3, b, n, 8, 64))


@fla(m=ROWS)
def gated_norm(t, m):
    norm = find("fla.modules.norm.fused_norm_gate:rms_norm_gated")
    train(norm, t.normal(8 * m, 256), t.normal(8 * m, 256), t.normal(256), None)


@fla(b=FEW, n=Size(32, 512))
def grpo(t, b, n):
    inputs = t.normal(b, n + 1, 32000), decay(t, b, n), indices(t, b, n, high=32000), t.normal(b)
    train(find("fla.modules.grpo.ops:fused_grpo_loss"), *inputs)


@fla(**SEQUENCES)
def dplr(t, b, n):
    q, k, v, a = heads(t, 4, b, n, 8, 64)
    a = normalize(a, dim=-1)
    find("fla.ops.generalized_delta_rule:chunk_dplr_delta_rule")(q, k, v, -a, a / 2, decay(t, b, n, 8, 64))


@fla(**SEQUENCES)
def pooling(t, b, n):
    train(find("fla.ops.utils.pooling:mean_pooling"), t.normal(b, n, 8, 128), 64)


@fla(**SEQUENCES)
def token_shift(t, b, n):
    train(find("fla.modules.token_shift:token_shift"), t.normal(b, n, 1024))


@fla(m=ROWS)
def row_norm(t, m):
    for width in (256, 2048):
        train(find("fla.modules.norm.layernorm:layer_norm"), t.normal(m, width), *heads(t, 2, width))


def add_sequence_op(path: str, inputs: str, head: int = 64, *, backward: bool = True) -> None:
    """Each letter is an input, as in `make`."""

    def host(t, b, n):
        rows = b, n, 512 // head
        make = {
            "x": lambda: t.normal(*rows, head, scale=0.3),
            "u": lambda: normalize(t.normal(*rows, head), dim=-1),
            "D": lambda: decay(t, *rows, head),
            "S": lambda: t.normal(*rows, head).sigmoid() / 2,
            "d": lambda: decay(t, *rows).float(),
            "s": lambda: t.normal(*rows).sigmoid() / 2,
            "w": lambda: t.uniform(rows[2], head, low=0.25, high=1.0, dtype=t.dtype),
            "e": lambda: t.normal(*rows, 1).sigmoid() / 100,
        }
        function, tensors = find(f"fla.ops.{path}"), [make[letter]() for letter in inputs]
        train(function, *tensors) if backward else function(*tensors)

    host.__name__ = path.partition(":")[2]
    fla(b=FEW, n=Size(256, 512 if "recurrent" in path else 4096, step=64))(host)


add_sequence_op("simple_gla:chunk_simple_gla", "xxxd", 128, backward=False)
add_sequence_op("rwkv6:chunk_rwkv6", "xxxDw")
add_sequence_op("kda:chunk_kda", "uuxDs", 128)
add_sequence_op("gated_delta_rule:chunk_gated_delta_rule", "uuxds", 128, backward=False)
add_sequence_op("simple_gla:parallel_simple_gla", "xxxd")
add_sequence_op("rwkv6:fused_recurrent_rwkv6", "xxxDw")
add_sequence_op("gsa:chunk_gsa", "xxxSD")
add_sequence_op("simple_gla:fused_chunk_simple_gla", "xxxd")
add_sequence_op("comba:chunk_comba", "uuxuds", backward=False)
add_sequence_op("gla:fused_recurrent_gla", "xxxD")
add_sequence_op("stickbreaking_attn:parallel_stickbreaking_attn", "xxx")
add_sequence_op("ttt:chunk_ttt_linear", "uuxwwe")
add_sequence_op("generalized_delta_rule:chunk_iplr_delta_rule", "uuxuS", backward=False)
add_sequence_op("mesa_net:chunk_mesa_net", "uuxdsw")
add_sequence_op("gated_oja_rule:chunk_gated_oja_rule", "uxuDs")
add_sequence_op("wall_attn:parallel_wall_attn", "xxxD")
add_sequence_op("rwkv7:chunk_rwkv7", "xDuxuS")
add_sequence_op("abc:chunk_abc", "xxxx")

liger = workloads_of("liger_kernel")


def liger_op(name: str) -> Any:
    return find(f"liger_kernel.ops.{name}").apply


@liger(m=ROWS)
def dyt(t, m):
    train(liger_op("dyt:LigerDyTFunction"), t.normal(m, 4096), t.normal(1), *heads(t, 2, 4096))


@liger(m=Size(256, 8192, step=128))
def experts(t, m):
    weights, routes = t.normal(m, 8, dtype=FP32).softmax(-1).topk(2)
    matrices = t.normal(8, 2048, 1024, scale=0.03), t.normal(8, 1024, 1024, scale=0.03)
    inputs = t.normal(m, 1024), *matrices, routes.int(), weights.to(t.dtype)
    train(liger_op("fused_moe:LigerFusedMoEFunction"), *inputs)


@liger(m=Size(128, 4096))
def cross_entropy(t, m):
    loss = liger_op("cross_entropy:LigerCrossEntropyFunction")
    loss(t.normal(m, 32000).requires_grad_(), indices(t, m, high=32000), None)  # it also writes the gradient


@liger(b=FEW, n=Size(128, 1024, step=128))
def mlp(t, b, n):
    weights = [t.normal(*shape, scale=0.03) for shape in [(2816, 1024), (2816, 1024), (1024, 2816)]]
    train(liger_op("mlp:LigerMLPFunction"), t.normal(b, n, 1024), *weights, 1.0, 1.0)


@liger(m=Size(128, 4096))
def divergences(t, m):
    p, q = (t.normal(m, 16384, dtype=FP32).softmax(-1) for _ in range(2))
    train(lambda x: liger_op("kl_div:LigerKLDivLossFunction")(x, q), p.log())
    liger_op("tvd:LigerTVDLossFunction")(p, q)


@liger(b=range(2, 16))
def group_norm(t, b):
    inputs = t.normal(b, 256, 4096), *heads(t, 2, 256), 256, 32, 1e-5
    train(liger_op("group_norm:LigerGroupNormFunction"), *inputs)


@liger(m=Size(128, 4096, step=128), n=WIDTH)
def two_bit_matmul(t, m, n):
    packed = t.integers(1024, n, high=255, dtype=torch.uint8)
    find("liger_kernel.ops.experimental.mm_int8int2:matmul")(int8(t, m, 4096), packed)


@liger(m=ROWS)
def embedding(t, m):
    train(
        liger_op("experimental.embedding:LigerEmbeddingFunction"),
        t.normal(16384, 1024),
        indices(t, m, high=16384),
    )


@liger()
def hyper_connections(t):
    x = t.normal(4096, 4, 1024)
    train(liger_op("mhc:LigerMHCPreFunction"), x, t.normal(4096, 4, dtype=FP32))


@liger(m=ROWS)
def norms(t, m):
    liger_op("rms_norm:LigerRMSNormFunction")(t.normal(m, 4096), t.normal(4096), 1e-6)
    liger_op("layer_norm:LigerLayerNormFunction")(t.normal(m, 2048), *heads(t, 2, 2048), 1e-6)


@liger(m=ROWS)
def activations(t, m):
    train(liger_op("geglu:LigerGELUMulFunction"), *heads(t, 2, m, 2816))
    train(liger_op("softmax:LigerSoftmaxFunction"), t.normal(m, 2048))


@liger(**SEQUENCES)
def rope(t, b, n):
    q, k = (t.normal(b, n, count, 128).transpose(1, 2) for count in (16, 4))
    liger_op("rope:LigerRopeFunction")(q, k, *heads(t, 2, 1, n, 128))


gems = workloads_of("flag_gems")


def gem(name: str) -> Any:
    return find(f"flag_gems:{name}")


@gems(**PRODUCT)
def addmm(t, m, n, k):
    gem("addmm")(t.normal(n), t.normal(m, k), t.normal(k, n))


@gems(**MATRIX)
def row_statistics(t, m, n):
    gem("var_mean")(t.normal(m, n), [1])
    gem("max_dim")(t.normal(m, n), 1)


@gems(b=FEW, h=Size(16, 64), w=Size(16, 64))
def conv2d(t, b, h, w):
    train(gem("conv2d"), t.normal(b, 64, h, w), t.normal(128, 64, 3, 3, scale=0.05), None, 1, 1)


@gems(**MATRIX)
def mv(t, m, n):
    gem("mv")(t.normal(m, n), t.normal(n))


@gems(b=FEW, n=Size(256, 4096, step=128))
def attention(t, b, n):
    train(gem("scaled_dot_product_attention"), *heads(t, 3, b, 8, n, 64), is_causal=True)


@gems(m=ROWS, n=Size(4224, 16384, step=128))
def layer_norm(t, m, n):
    x, (weight, bias) = t.normal(m, n), heads(t, 2, n)
    _, mean, rstd = gem("layer_norm")(x, [n], weight, bias)
    gem("layer_norm_backward")(t.normal(m, n), x, [n], mean, rstd, weight, bias, [True] * 3)


@gems(**IMAGES)
def pools(t, b, h, w):
    x = t.normal(b, 64, h, w)
    pooled, places = gem("max_pool2d_with_indices")(x, 3, 2, 1)
    gem("max_pool2d_backward")(pooled, x, places, 3, 2, 1, 1, False)
    gem("avg_pool2d")(x, 2, 2)


@gems(m=ROWS, n=WIDTH)
def gather_rows(t, m, n):
    gem("index_select")(t.normal(4096, n), 0, indices(t, m, high=4096))


@gems(**PRODUCT)
def mm(t, m, n, k):
    gem("mm")(t.normal(m, k), t.normal(k, n))


@gems(m=Size(128, 4096), n=Size(4096, 65536, step=128))
def class_loss(t, m, n):
    train(gem("cross_entropy_loss"), t.normal(m, n), indices(t, m, high=n))


@gems(m=Size(512, 8192), n=WIDTH)
def weight_norm(t, m, n):
    v, g = t.normal(m, n), t.normal(m, 1)
    _, norms = gem("weight_norm_interface")(v, g, 0)
    gem("weight_norm_interface_backward")(t.normal(m, n), v, g, norms, 0)


@gems(b=FEW, m=Size(128, 2048, step=128), n=Size(128, 2048, step=128), k=Size(64, 2048, step=64))
def bmm(t, b, m, n, k):
    gem("bmm")(t.normal(b, m, k), t.normal(b, k, n))


@gems(**MATRIX)
def reglu(t, m, n):
    gem("reglu")(t.normal(m, 2 * n))
    gem("triu")(t.normal(m, n))


@gems(b=FEW, m=Size(128, 2048), n=Size(128, 2048, step=64))
def scaled_softmax(t, b, m, n):
    scores = gem("scaled_softmax_forward")(t.normal(b, 8, m, n), 0.125)
    gem("scaled_softmax_backward")(t.normal(b, 8, m, n), scores, 0.125)


@gems(**IMAGES)
def batch_norm(t, b, h, w):
    x, (weight, bias) = t.normal(b, 128, h, w), heads(t, 2, 128)
    running = t.normal(128), scales(t, 128, dtype=t.dtype)
    _, mean, rstd = gem("batch_norm")(x, weight, bias, *running, True)
    gem("batch_norm_backward")(torch.randn_like(x), x, weight, *running, mean, rstd, True, 1e-5, [True] * 3)


@gems(**IMAGES)
def resample(t, b, h, w):
    gem("upsample_bicubic2d")(t.normal(b, 16, h, w), (2 * h, 2 * w))
    gem("replication_pad3d")(t.normal(b, 8, 16, h, w), (8,) * 6)


@gems(m=Size(1024, 16384, step=128), n=Size(512, 2048, step=128), k=Size(512, 2048, step=128))
def grouped_mm(t, m, n, k):
    gem("group_mm")(t.normal(m, k), t.normal(8, k, n), group_ends(t, 8, m))


@gems(b=FEW, m=Size(256, 4096), n=Size(256, 4096, step=64))
def inner_axis(t, b, m, n):
    x = t.normal(b, m, n)
    gem("sum_dim")(x, [1])
    gem("softmax_backward")(t.normal(b, m, n), gem("softmax")(x, 1), 1, t.dtype)


@gems(**MATRIX)
def vector_norm(t, m, n):
    gem("vector_norm")(t.normal(m, n), 2, [1])
    gem("log_softmax_backward")(t.normal(m, n), decay(t, m, n), 1, t.dtype)


@gems(**MATRIX)
def expert_sum(t, m, n):
    gem("moe_sum")(t.normal(m, 4, n), t.output(m, n))


@gems(m=Size(16, 128), n=Size(16, 128))
def kron(t, m, n):
    gem("kron")(t.normal(m, n), t.normal(64, 64))


@gems(b=(2, 3, 4), d=Size(16, 32), side=Size(16, 48))
def conv3d(t, b, d, side):
    gem("conv3d")(t.normal(b, 32, d, side, side), t.normal(32, 32, 3, 3, 3, scale=0.05), None, 1, 1)


@gems(**MATRIX)
def row_reductions(t, m, n):
    x = t.normal(m, n)
    gem("amax")(x, [1])
    gem("argmin")(x, 1)
    gem("std")(x, [1])
    gem("prod_dim")(x.sign(), 1)
    gem("any_dim")(x > 3, 1)
    gem("count_nonzero")(x, 1)


@gems(**MATRIX)
def addmv(t, m, n):
    gem("addmv")(t.normal(m), t.normal(m, n), t.normal(n))


@gems(b=FEW, m=Size(128, 2048, step=128), n=Size(128, 2048, step=128), k=Size(64, 2048, step=64))
def baddbmm(t, b, m, n, k):
    gem("baddbmm")(t.normal(b, m, n), t.normal(b, m, k), t.normal(b, k, n))


@gems(m=ROWS, n=Size(4224, 16384, step=128))
def long_rows(t, m, n):
    gem("rms_norm")(t.normal(m, n), [n], t.normal(n))
    gem("log_softmax")(t.normal(m, n), 1)


torchao = workloads_of("torchao")


def prototype(name: str) -> Any:
    return find(f"torchao.prototype.{name}")


@torchao(**PRODUCT)
def int8_matmul(t, m, n, k):
    both = scales(t, m, dtype=t.dtype), scales(t, n, dtype=t.dtype)
    prototype("quantized_training.int8_mm:scaled_int8_mm_cuda")(int8(t, m, k), int8(t, n, k).T, *both)


@torchao(m=Size(256, 16384, step=128))
def block_quantise(t, m):
    prototype("blockwise_fp8_training.kernels:triton_fp8_blockwise_act_quant_lhs")(t.normal(m, 4096))


@torchao(n=(4096,))
def block_transpose(t, n):
    prototype("blockwise_fp8_training.kernels:triton_fp8_blockwise_act_quant_transposed_lhs")(
        t.normal(4096, n)
    )


@torchao(m=Size(128, 8192, step=128))
def block_matmul(t, m):
    n = k = 4096
    a, b = t.normal(m, k, dtype=FP8), t.normal(n, k, dtype=FP8).T
    both = scales(t, k // 128, m).T, scales(t, n // 128, k // 128).T
    prototype("blockwise_fp8_training.kernels:triton_fp8_gemm_1x128_128x128")(a, b, *both)


@torchao(m=Size(256, 8192, step=128), n=Size(1024, 8192, step=128))
def group_scales(t, m, n):
    quantise = prototype("moe_training.kernels.jagged_float8_scales:triton_fp8_per_group_rowwise_scales")
    quantise(t.normal(m, n), group_ends(t, 8, n))


@torchao(m=Size(16, 2048), n=WIDTH, k=WIDTH)
def int4_matmul(t, m, n, k):
    packed = t.integers(k // 2, n, high=255, dtype=torch.uint8)
    steps, zeros = scales(t, k // 128, n, dtype=t.dtype), t.normal(k // 128, n)
    prototype("hqq:triton_mixed_mm")(t.normal(m, k), packed, steps, zeros, 128)


@torchao(**BLOCKS)
def tensor_quantise(t, m, n):
    for name in ("row_major", "col_major"):
        cast = prototype(f"float8nocompile.kernels.fp8_dynamic_tensorwise:hp_to_fp8_{name}")
        cast(t.normal(m, n), FP8, find("torchao.float8.float8_training_tensor:LinearMMConfig")())


@torchao(**SEQUENCES)
def attention_quantise(t, b, n):
    quantise = prototype("attention.quantization.triton_rope_qkv_quantization:triton_fp8_rope_sdpa_quantize")
    quantise(*heads(t, 3, b, n, 8, 128), *heads(t, 2, n, 128), num_chunks=16)


@torchao(e=FEW, k=Size(512, 4096, step=128), n=Size(512, 4096, step=128))
def expert_quantise(t, e, k, n):
    quantise = prototype("moe_training.kernels.float8_rowwise:triton_fp8_rowwise_3d_transpose_rhs")
    quantise(t.normal(e, n, k).transpose(1, 2))


@torchao(m=Size(16, 512), n=WIDTH, k=WIDTH)
def split_k_matmul(t, m, n, k):
    prototype("common.triton.matmul:matmul")(
        t.normal(m, k, dtype=torch.float16), t.normal(k, n, dtype=torch.float16)
    )


@torchao(**BLOCKS)
def row_quantise(t, m, n):
    prototype("moe_training.kernels.float8_rowwise:triton_fp8_rowwise_2d_scale_and_cast")(t.normal(m, n))


kmeans = workloads_of("flash_kmeans")
POINTS = {"b": (2,), "n": (32768,), "k": (1024,)}  # its kernels compile every size in


@kmeans(**POINTS)
def nearest(t, b, n, k):
    x = t.normal(b, n, 128)
    assign = find("flash_kmeans.assign_euclid_triton:euclid_assign_triton")
    assign(x, t.normal(b, k, 128), x.float().square().sum(-1), use_heuristic=False)


@kmeans(**POINTS)
def update(t, b, n, k):
    centroids = find("flash_kmeans.centroid_update_triton:triton_centroid_update_sorted_euclid")
    centroids(t.normal(b, n, 128), indices(t, b, n, high=k), t.normal(b, k, 128))


@kmeans(b=(2,), n=(8192,), k=(512,))
def wide_cosine(t, b, n, k):
    find("flash_kmeans.assign_euclid_triton:cosine_assign_triton")(t.normal(b, n, 1024), t.normal(b, k, 1024))


xformers = workloads_of("xformers")


@xformers(m=Size(128, 4096, step=128), n=Size(512, 4096, step=128), k=WIDTH)
def tiled_matmul(t, m, n, k):
    find("xformers.ops.tiled_matmul:tiled_matmul")([[t.normal(m, k)]], [heads(t, 3, k, n)])


@xformers(b=Size(32, 256), n=Size(64, 512))
def index_add(t, b, n):
    inputs = t.normal(2 * b, n, 512), t.permutation(2 * b)[:b].long(), t.normal(b, n, 512), t.normal(512)
    train(lambda x, *rest: find("xformers.ops.indexing:scaled_index_add")(x.clone(), *rest), *inputs)


@xformers(m=ROWS)
def rms_norm(t, m):
    find("xformers.ops.rmsnorm:rms_norm")(t.normal(m, 4096), t.normal(4096))


@xformers(m=ROWS)
def select_rows(t, m):
    select = find("xformers.ops.indexing:index_select_cat")
    train(lambda x: select([x], [t.permutation(2 * m)[:m].long()]), t.normal(2 * m, 1024))


gemlite = workloads_of("gemlite")
LAYER = {"n": (8192,), "k": (4096,)}  # its kernels compile both in


def four_bit_layer(t: Tensors, n: int, k: int) -> Any:
    find("gemlite:reset_config")()  # or its stored winners take the place of its spaces
    helper = find("gemlite.helper:A16W4_HQQ_INT")(device=t.device, dtype=torch.float16)
    steps, zeros = (scales(t, n * k // 128, 1, dtype=torch.float16) for _ in range(2))
    return helper.from_weights(t.integers(n, k, high=16, dtype=torch.uint8), steps, zeros)


@gemlite(m=range(512, 2560, 256), **LAYER)
def gemm(t, m, n, k):
    four_bit_layer(t, n, k).forward_manual(t.normal(m, k, dtype=torch.float16), "GEMM")


@gemlite(**LAYER)
def gemv(t, n, k):
    for kind in ("GEMV_REVSPLITK", "GEMV_SPLITK"):
        four_bit_layer(t, n, k).forward_manual(t.normal(1, k, dtype=torch.float16), kind)


@gemlite(m=(17, 20, 24, 28, 31), **LAYER)
def split_k(t, m, n, k):
    four_bit_layer(t, n, k).forward_manual(t.normal(m, k, dtype=torch.float16), "GEMM_SPLITK")


@gemlite(**MATRIX)
def token_scales(t, m, n):
    find("gemlite.quant_utils:scale_activations_per_token")(t.normal(m, n), w_dtype=torch.int8)


trifast = workloads_of("trifast")


@trifast(h=FEW, n=(144, 160, 176, 192, 208, 224, 240, 256))
def triangle_attention(t, h, n):
    mask = t.uniform(1, n, n, low=0, high=1) < 0.1
    train(find("trifast:triangle_attention"), *heads(t, 3, 1, h, n, n, 32), t.normal(1, h, n, n), mask)
