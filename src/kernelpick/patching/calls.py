"""Which calls of a patched layer `kp.ops` can take. The others are PyTorch's, with a warning."""

from typing import Any

import torch
from torch._C import (
    _are_functorch_transforms_active,
    _is_any_autocast_enabled,
    _is_torch_function_mode_enabled,
    _is_tracing,
)
from torch._subclasses import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad, profiler
from torch.compiler import assume_constant_result, is_dynamo_compiling
from torch.overrides import _get_current_function_mode_stack

from kernelpick.jit.backend import interpreting
from kernelpick.jit.launch_checks import is_traced
from kernelpick.variants.errors import warn_once

HALF = (torch.float16, torch.bfloat16)
_PLAIN = (torch.Tensor, torch.nn.Parameter, FakeTensor, FunctionalTensor)  # the last two are torch.export's


def is_plain_inference() -> bool:
    """Whether nothing of torch's must see a call, so that one like an earlier launch needs no more checks."""
    return not (
        is_dynamo_compiling()
        or torch.is_grad_enabled()
        or _is_any_autocast_enabled()
        or _is_torch_function_mode_enabled()
        or profiler._is_profiler_enabled
        or _is_transformed()
        or is_traced("a patched layer")
    )


def _is_transformed() -> bool:
    """`kp.ops` would raise."""
    return _is_tracing() or _are_functorch_transforms_active() or forward_ad._current_level >= 0


def why_not(dtype: torch.dtype, first: torch.Tensor, *others: torch.Tensor | None) -> str | None:
    """Why no operation can take these tensors, to compute in `dtype`."""
    for each in first, *others:
        if each is None:
            continue
        if type(each) not in _PLAIN:
            return f"a tensor of the subclass {type(each).__name__}"
        if each.is_nested or each.layout != torch.strided:
            return "a nested or sparse tensor"
    if not first.is_cuda:
        if not (first.is_cpu and _interpreting()):
            return "tensors that are not on a GPU"
        if dtype == torch.bfloat16:
            return "bf16 in Triton's interpreter"
    if not is_dynamo_compiling() and _is_transformed():
        return "torch.func, torch.jit.trace or forward-mode derivatives"
    if _is_torch_function_mode_enabled():
        for mode in _get_current_function_mode_stack():  # type: ignore[no-untyped-call]
            if not type(mode).__module__.startswith("torch."):  # it may replace the function that we go round
                return f"the torch function mode {type(mode).__name__}"
    return None


def why_no_product(first: torch.Tensor, *others: torch.Tensor | None) -> str | None:
    """The same for a matrix product, whose operands autocast may cast."""
    dtype = first.dtype
    if _is_any_autocast_enabled() and dtype != torch.float64 and is_autocast(first):
        dtype = torch.get_autocast_dtype(first.device.type)
    return why_not(dtype, first, *others) if dtype in HALF else f"{dtype}, outside autocast"


def is_autocast(tensor: torch.Tensor) -> bool:
    return (tensor.is_cuda or tensor.is_cpu) and torch.is_autocast_enabled(tensor.device.type)


def leave(module: Any, operation: str, reason: str) -> None:
    """Warn that a call goes to PyTorch, unless `patch_model` reported that it would."""
    if reason != module._kernelpick_reported:
        _warn(operation, reason)


# torch.compile calls these two as it traces, and leaves them out of the graph.
@assume_constant_result  # type: ignore[untyped-decorator]
def _warn(operation: str, reason: str) -> bool:
    warn_once((operation, reason), f"a patched model leaves {operation} to PyTorch in calls with {reason}")
    return True


@assume_constant_result  # type: ignore[untyped-decorator]
def _interpreting() -> bool:
    return interpreting()
