"""Finding out whether a layer is an RMS norm, by running it on the CPU with weights and inputs of ours."""

import copy
import itertools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from kernelpick.patching.calls import HALF

_DTYPES = (torch.float32, *HALF)
_NEVER_CAST = {"__get__", "to", "float", "type_as", "mul"}  # torch's functions that autocast leaves alone


class Norm(NamedTuple):
    """What a layer was seen to do."""

    eps: str  # the attribute that holds it
    dtypes: dict[tuple[torch.dtype, torch.dtype], torch.dtype]  # the result's, by the input's and weight's
    ignores_autocast: bool


def as_norm(module: Any) -> Norm | None:
    """None unless it gives `rms_norm`'s results and gradients, in training and outside it."""
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
        torch.device("cpu"),
        torch.random.fork_rng([]),
        warnings.catch_warnings(action="ignore"),
    ):
        torch.default_generator.manual_seed(0)
        numbers = [name for name, value in vars(module).items() if type(value) is float and value >= 0]
        found = [name for name in numbers if _is_exact(module, getattr(module, name))]
        if len(found) != 1:
            return None
        dtypes, watch = {}, _HalfPrecisionCalls()
        for pair in itertools.product(_DTYPES, _DTYPES):
            x, weight = _inputs(module, (2, 3), 1)
            x, weight = x.to(pair[0]), weight.to(pair[1])
            with watch:
                result = _run(module, x, weight)
            same_kind = result is not None and (pair[0] != pair[1] or result.dtype == pair[0])
            if same_kind and _agree(result, _reference(x, weight, getattr(module, found[0])), 0.03):
                dtypes[pair] = result.dtype
        return Norm(found[0], dtypes, watch.names <= _NEVER_CAST)


def _is_exact(module: Any, eps: float) -> bool:
    for shape, training in [((9,), True), ((3, 3), False), ((2, 2, 3), False)]:
        x, weight = leaves = [each.requires_grad_() for each in _inputs(module, shape, 6)]
        theirs, ours = _run(module, x, weight, training), _reference(x, weight, eps)
        if theirs is None or not theirs.requires_grad or not _agree(theirs, ours, 1e-5):
            return False
        grad = torch.randn_like(ours)
        both = (torch.autograd.grad(each, leaves, grad, materialize_grads=True) for each in (theirs, ours))
        if not all(_agree(one, other, 1e-3) for one, other in zip(*both, strict=True)):
            return False
    return True


def _inputs(module: Any, rows: tuple[int, ...], decades: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Rows of every size, which show eps and any clamp, and one far outlier."""
    weight = torch.randn(module.weight.shape, dtype=torch.float32)
    sizes = torch.logspace(-decades, decades, torch.Size(rows).numel(), dtype=torch.float32)
    x = (torch.randn(*rows, len(weight), dtype=torch.float32) + 0.5) * sizes.view(*rows, 1)
    x.view(-1, len(weight))[len(sizes) // 2, 0] *= 10 * decades
    return x, weight


def _run(module: Any, x: torch.Tensor, weight: torch.Tensor, training: bool = False) -> Any:
    """None if it does not take such a tensor, or gives anything but one like it."""
    twin = copy.copy(module)
    vars(twin).update(_parameters={**module._parameters, "weight": weight}, training=training)
    try:
        result = twin.forward(x)
    except Exception:
        return None
    return result if isinstance(result, torch.Tensor) and result.shape == x.shape else None


def _reference(x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    return torch.nn.functional.rms_norm(x.float(), weight.shape, weight.float(), eps)


def _agree(theirs: torch.Tensor, ours: torch.Tensor, tolerance: float) -> bool:
    """Row by row, since their sizes differ widely."""
    return bool(((theirs - ours).abs() <= tolerance * ours.abs().amax(-1, keepdim=True)).all())


class _HalfPrecisionCalls(TorchFunctionMode):
    """The names of the functions that are given a half-precision tensor."""

    def __init__(self) -> None:
        self.names: set[str] = set()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if any(getattr(each, "dtype", None) in HALF for each in args):
            self.names.add(func.__name__)
        return func(*args, **(kwargs or {}))
