"""`scaled_linear`, which is forward only."""

from math import prod
from typing import Any

import torch

from kernelpick.jit.launch_checks import check_memory, is_traced, refuse_gradients
from kernelpick.jit.tensors import check_tensor
from kernelpick.ops._checks import as_rows, check_shape, shape_of
from kernelpick.ops._flops import count_flops
from kernelpick.ops._fp8 import E4M3, E4M3_FNUZ, FP8, check_fp8
from kernelpick.ops._warm import Bound, launch, shown_as
from kernelpick.variants.errors import InputError

_NAMES = ("x", "weight", "x_scale", "weight_scale", "bias")
_OUT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def scaled_linear(
    x: torch.Tensor,
    weight: torch.Tensor,
    x_scale: torch.Tensor,
    weight_scale: torch.Tensor,
    bias: torch.Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
) -> torch.Tensor:
    """`(x * x_scale) @ (weight * weight_scale).T + bias`, for an FP8 `x` of [..., k] and `weight` of [n, k].

    The fp32 scales' shapes say their kind: one element each; [m, 1] and [n, 1]; or [m, ceil(k / 128)] and
    [ceil(n / 128), ceil(k / 128)]. `m` counts the rows of `x`, and may also be given as its leading axes.
    `bias` is [n], in `out_dtype`.
    """
    tensors: list[Any] = [x, weight, x_scale, weight_scale, bias]
    traced = is_traced("scaled_linear")
    refuse_gradients("scaled_linear", zip(_NAMES, tensors))  # noqa: B905 (a keyword slows zip down)
    if not traced:
        return _launch(tensors, out_dtype)
    _check(x, weight, x_scale, weight_scale, bias, out_dtype)
    result: torch.Tensor = _opaque(*tensors, out_dtype)
    return result


def _launch(tensors: list[Any], out_dtype: torch.dtype) -> torch.Tensor:
    for place in (0, 2):
        tensor = tensors[place]
        # Its leading axes may not flatten into a view.
        if isinstance(tensor, torch.Tensor) and tensor.dim() > 2:
            check_tensor(_NAMES[place], tensor)
            if not (tensor.is_contiguous() or tensor.is_meta):
                check_memory([_NAMES[place]], [tensor])  # torch would copy it unchecked
            tensors[place] = tensor.contiguous()
    result: torch.Tensor = launch("scaled_gemm", _bind, [*tensors, None], out_dtype)
    return result


def _check(x: Any, weight: Any, x_scale: Any, weight_scale: Any, bias: Any, out_dtype: Any) -> str:
    """Returns the kind of the scales."""
    for name, tensor in zip(_NAMES, (x, weight, x_scale, weight_scale), strict=False):
        if not isinstance(tensor, torch.Tensor):
            check_tensor(name, tensor)
    n, k = shape_of("weight", weight, "n", "k")
    if x.dim() == 0 or x.shape[-1] != k:
        raise InputError(f"x has shape {list(x.shape)} and weight {[n, k]}; they must be [..., k] and [n, k]")
    if x.dtype not in FP8:
        raise InputError(f"x is {x.dtype}; it must be {E4M3}, or {E4M3_FNUZ} on gfx942")
    if out_dtype not in _OUT_DTYPES:
        raise InputError(f"out_dtype is {out_dtype!r}; it must be one of {', '.join(map(str, _OUT_DTYPES))}")
    if bias is not None:
        check_shape("bias", bias, (n,), "weight")
        if bias.dtype != out_dtype:
            raise InputError(f"bias is {bias.dtype}; it must be {out_dtype}, as out_dtype is")
    m, steps = prod(x.shape[:-1]), (k + 127) // 128
    if weight_scale.numel() == 1 and x_scale.numel() == 1:
        return "tensor"
    for kind, rows, columns in ("row", n, 1), ("block", (n + 127) // 128, steps):
        by_rows, by_axes = (m, columns), (*x.shape[:-1], columns)
        if weight_scale.shape == (rows, columns) and x_scale.shape in (by_rows, by_axes):
            return kind
    raise InputError(
        f"x_scale has shape {list(x_scale.shape)} and weight_scale {list(weight_scale.shape)}; they must "
        f"have one element each, or be {[m, 1]} and {[n, 1]} for rows, or {[m, steps]} and "
        f"{[(n + 127) // 128, steps]} for blocks"
    )


@shown_as("scaled_linear")
def _bind(x: Any, weight: Any, x_scale: Any, weight_scale: Any, bias: Any, out: Any, out_dtype: Any) -> Bound:
    kind = _check(x, weight, x_scale, weight_scale, bias, out_dtype)
    check_fp8("x", x)
    if kind == "tensor":
        x_scale, weight_scale = x_scale.view(1, 1), weight_scale.view(1, 1)
    tensors = [as_rows(x), weight, as_rows(x_scale), weight_scale, bias, out]
    shape = None if x.dim() == 2 else (*x.shape[:-1], len(weight))
    return Bound(tensors, {"scales": kind, "out_dtype": out_dtype}, shape)


# torch.compile cannot see into this, so each call of a graph gets its own pick. Eager calls go round it.
@torch.library.custom_op("kernelpick::scaled_linear", mutates_args=())
def _opaque(
    x: torch.Tensor,
    weight: torch.Tensor,
    x_scale: torch.Tensor,
    weight_scale: torch.Tensor,
    bias: torch.Tensor | None,
    out_dtype: torch.dtype,
) -> torch.Tensor:
    return _launch([x, weight, x_scale, weight_scale, bias], out_dtype)


@_opaque.register_fake
def _empty_output(x: torch.Tensor, weight: torch.Tensor, *others: Any) -> torch.Tensor:
    return x.new_empty(*x.shape[:-1], weight.shape[0], dtype=others[-1])


count_flops("scaled_linear", lambda x, weight, *_: 2 * prod(x) * weight[0])
