"""`fused_moe`, which is forward only."""

from math import prod
from typing import Any

import torch

from kernelpick.jit.launch_checks import check_memory, is_traced, refuse_gradients
from kernelpick.ops._checks import check_shape, shape_of
from kernelpick.ops._flops import count_flops
from kernelpick.ops._fp8 import FP8, check_fp8
from kernelpick.ops._warm import Bound, launch, shown_as
from kernelpick.variants.errors import InputError

_NAMES = ("x", "gate_up", "down", "topk_weights", "topk_ids", "gate_up_scale", "down_scale")
_HALF = (torch.bfloat16, torch.float16)


def fused_moe(
    x: torch.Tensor,
    gate_up: torch.Tensor,
    down: torch.Tensor,
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
    *,
    gate_up_scale: torch.Tensor | None = None,
    down_scale: torch.Tensor | None = None,
) -> torch.Tensor:
    """For each token, the weighted sum of its experts' `down(silu(gate(x)) * up(x))`.

    `x` is [tokens, hidden], in fp16 or bf16. `gate_up` is [experts, 2 * inner, hidden] with the gate first,
    and `down` is [experts, hidden, inner]. The two `topk` tensors are [tokens, k], and an id that is no
    expert's, such as -1, adds nothing. FP8 weights come with an fp32 scale for each block of 128 by 128.

    Only the device reads the ids, so a captured graph replays with any routing.
    """
    tensors: list[Any] = [x, gate_up, down, topk_weights, topk_ids, gate_up_scale, down_scale]
    traced = is_traced("fused_moe")
    refuse_gradients("fused_moe", zip(_NAMES, tensors))  # noqa: B905 (a keyword slows zip down)
    if not traced:
        return _launch(tensors)
    _check(*tensors)
    result: torch.Tensor = _opaque(*tensors)
    return result


def _launch(tensors: list[Any]) -> torch.Tensor:
    for place in (0, 3, 4, 5, 6):
        if (tensor := tensors[place]) is not None and not (
            tensor.layout is torch.strided and tensor.is_contiguous()
        ):
            if not tensor.is_meta:
                check_memory([_NAMES[place]], [tensor])  # torch would copy it unchecked
            tensors[place] = tensor.contiguous()
    result: torch.Tensor = launch("moe", _bind, [*tensors, None])
    return result


def _check(x: Any, gate_up: Any, down: Any, topk_weights: Any, topk_ids: Any, *scales: Any) -> None:
    tokens, hidden = shape_of("x", x, "tokens", "hidden")
    experts, _, inner = shape_of("down", down, "experts", "hidden", "inner")
    top_k = shape_of("topk_ids", topk_ids, "tokens", "k")[1]
    check_shape("down", down, (experts, hidden, inner), "x")
    check_shape("gate_up", gate_up, (experts, 2 * inner, hidden), "down")
    check_shape("topk_ids", topk_ids, (tokens, top_k), "x")
    check_shape("topk_weights", topk_weights, (tokens, top_k), "topk_ids")
    for name, tensor, dtypes in [
        ("x", x, _HALF),
        ("topk_ids", topk_ids, (torch.int32, torch.int64)),
        ("topk_weights", topk_weights, (torch.float32, *_HALF)),
    ]:
        if tensor.dtype not in dtypes:
            raise InputError(f"{name} is {tensor.dtype}; it must be one of {', '.join(map(str, dtypes))}")
    if gate_up.dtype not in (x.dtype, *FP8):
        raise InputError(f"gate_up is {gate_up.dtype}; it must be {x.dtype}, as x is, or FP8 e4m3")
    for name, scale in zip(_NAMES[-2:], scales, strict=True):
        if (scale is None) == (gate_up.dtype in FP8):
            raise InputError(f"{name} must be given with FP8 weights, and only with those")


@shown_as("fused_moe")
def _bind(*tensors: Any) -> Bound:
    _check(*tensors[:-1])
    if tensors[1].dtype in FP8:
        check_fp8("gate_up", tensors[1])
    return Bound([*tensors], {})


# torch.compile cannot see into this, so each call of a graph gets its own pick. Eager calls go round it.
@torch.library.custom_op("kernelpick::fused_moe", mutates_args=())
def _opaque(
    x: torch.Tensor,
    gate_up: torch.Tensor,
    down: torch.Tensor,
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
    gate_up_scale: torch.Tensor | None,
    down_scale: torch.Tensor | None,
) -> torch.Tensor:
    return _launch([x, gate_up, down, topk_weights, topk_ids, gate_up_scale, down_scale])


@_opaque.register_fake
def _empty_output(x: torch.Tensor, *others: Any) -> torch.Tensor:
    return x.new_empty(x.shape)


count_flops("fused_moe", lambda x, gate_up, down, weights, *_: 6 * prod(weights) * prod(down[1:]))
