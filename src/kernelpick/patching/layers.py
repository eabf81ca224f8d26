"""Linear layers and RMS norms. A patched one is of a subclass of its own class, with another `forward`."""

from functools import cache
from typing import Any

import torch
from torch._C import _is_any_autocast_enabled

from kernelpick.ops import linear, rms_norm
from kernelpick.ops._linear import linear_again
from kernelpick.ops._rms_norm import rms_norm_again
from kernelpick.patching.calls import is_autocast, is_plain_inference, leave, why_no_product, why_not
from kernelpick.patching.norms import Norm


class Patched:
    """The first base of a patched layer."""

    weight: Any
    _kernelpick_reported: str | None = None

    def __reduce_ex__(self, _: object) -> tuple[Any, ...]:
        """Pickle cannot find its class by name."""
        return _empty, type(self).__bases__, self.__getstate__()


class PatchedLinear(Patched):
    bias: Any

    def forward(self, input: torch.Tensor) -> Any:
        weight, bias = self.weight, self.bias
        if is_plain_inference() and (out := linear_again(input, weight, bias)) is not None:
            return out
        if (reason := why_no_product(input, weight, bias)) is None:
            if weight.dtype == torch.float32 and not torch.is_grad_enabled():
                # Autocast keeps what it casts for torch's operators, so later steps need not cast.
                weight = torch.einsum("nk->nk", weight)
            return linear(input, weight, bias)
        leave(self, "linear", reason)
        return torch.nn.functional.linear(input, weight, bias)


class PatchedNorm(Patched):
    _kernelpick_norm: Norm

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) != 1 or kwargs:
            leave(self, "rms_norm", "other arguments than one tensor")
        else:
            x, weight, norm = args[0], self.weight, self._kernelpick_norm
            eps = getattr(self, norm.eps)
            is_plain = is_plain_inference() and (x.dtype, weight.dtype) in norm.dtypes
            if is_plain and (out := rms_norm_again(x, weight, eps)) is not None:
                return out
            cast = _is_any_autocast_enabled() and is_autocast(x)
            if reason := why_no_norm(norm, x, weight, cast):
                leave(self, "rms_norm", reason)
            elif cast or x.dtype != weight.dtype:
                return _with_casts(norm, x, weight, eps)
            else:
                return rms_norm(x, weight, eps)
        return super().forward(*args, **kwargs)  # type: ignore[misc]


def why_no_norm(norm: Norm, x: torch.Tensor, weight: torch.Tensor, cast: bool) -> str | None:
    if (x.dtype, weight.dtype) not in norm.dtypes:
        return f"{x.dtype} and a weight of {weight.dtype}"
    if cast and not (norm.ignores_autocast or x.dtype == weight.dtype == torch.float32):
        return "autocast, which may change this norm's dtype"
    if reason := why_not(x.dtype, x, weight):
        return reason
    return None if x.shape[-1:] == weight.shape else "a weight that is broadcast"


def _with_casts(norm: Norm, x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    """The result has the dtype that the layer's own would, which `kp.ops` under autocast might not give."""
    dtype = norm.dtypes[x.dtype, weight.dtype]
    if x.dtype != weight.dtype:
        x, weight = x.float(), weight.float()
    with torch.autocast(x.device.type, enabled=False):
        return rms_norm(x, weight, eps).to(dtype)


@cache
def patched_class(patch: type, own: type) -> type:
    """It has the same name, since transformers knows layers by their names."""
    return type(own.__name__, (patch, own), {})


def _empty(patch: type, own: type) -> object:
    return object.__new__(patched_class(patch, own))
