"""`patch_model`, and its report."""

import inspect
import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.nn.parameter import is_lazy
from torch.nn.utils.parametrize import is_parametrized

from kernelpick.patching.calls import why_no_product
from kernelpick.patching.layers import Patched, PatchedLinear, PatchedNorm, patched_class, why_no_norm
from kernelpick.patching.norms import as_norm
from kernelpick.variants.errors import InputError

_Verdict = tuple[str | None, str | None]  # the operation that takes a layer, and why it leaves any calls


@dataclass(frozen=True)
class Report:
    """By each layer's name. A layer that is in both is left only in the calls that its reason names."""

    taken: dict[str, str]  # the operation
    left: dict[str, str]  # the reason

    def __str__(self) -> str:
        groups = defaultdict(list)
        for name, operation in self.taken.items():
            groups[f"kp.ops.{operation} takes"].append(name)
        for name, reason in self.left.items():
            groups[f"PyTorch keeps{' calls with' * (name in self.taken)} {reason}:"].append(name)
        return "\n".join(f"{what} {_summary(names)}" for what, names in groups.items()) or "Nothing to patch."


def patch_model(model: nn.Module) -> Report:
    """Send a model's linear layers, RMS norms and attention through `kp.ops`, in place.

    Attention is that of a `transformers` model which uses "sdpa". Whatever `kp.ops` cannot compute exactly is
    left to PyTorch: the report lists it, and any other such call gives a warning. Weights are not touched.
    """
    if not isinstance(model, nn.Module):
        raise InputError(f"patch_model takes a torch.nn.Module, not {type(model).__name__}")
    report = Report({}, {})
    for name, module in model.named_modules():
        operation, reason = _patch(module)
        if operation:
            report.taken[name] = operation
        if reason:
            report.left[name] = reason
    return report


def _patch(module: Any) -> _Verdict:
    operation: str | None
    if _uses_interface(module):
        from kernelpick.patching import attention  # it imports transformers

        is_taken, reason = attention.patch(module)
        operation = "attention" if is_taken else None
    elif not isinstance(module, Patched) and (refusal := _change_class(module)) is not None:
        return None, refusal or None
    elif isinstance(module, PatchedNorm):
        operation = "rms_norm"
        reason = why_no_norm(module._kernelpick_norm, module.weight, module.weight, cast=False)
    else:
        operation, reason = "linear", why_no_product(module.weight, module.bias)
    module._kernelpick_reported = reason
    return operation, reason


def _change_class(module: Any) -> str | None:
    """Returns why not, which is empty for a layer that no one would expect to be taken."""
    own: Any = type(module)
    kind = own.__name__
    if any(map(is_lazy, module.parameters(recurse=False))):
        return "a lazy layer that has not yet run"
    shapes = {name: each.shape for name, each in module.named_parameters(recurse=False)}
    is_linear, is_leaf = isinstance(module, nn.Linear), not [*module.children()]
    scales = is_leaf and shapes.keys() == {"weight"} and len(shapes["weight"]) == 1
    if (is_linear or scales) and ("forward" in vars(module) or is_parametrized(module)):
        return "a layer that another package has wrapped"
    if is_linear and own.forward is nn.Linear.forward:
        module.__class__ = patched_class(PatchedLinear, own)
        return None
    if scales and not [*module.buffers()] and (norm := as_norm(module)):  # loading may change a buffer
        module.__class__, module._kernelpick_norm = patched_class(PatchedNorm, own), norm
        return None
    # From here on, names serve only to word the report.
    if "Norm" in kind and is_leaf:
        return "a norm that is not x * rsqrt(mean(x * x) + eps) * weight"
    if kind.endswith("Attention") and not any(map(_uses_interface, module.modules())):
        return "attention that does not use transformers' AttentionInterface"
    if is_linear or (any(len(each) > 1 for each in shapes.values()) and not isinstance(module, nn.Embedding)):
        return f"weights that {kind} applies in its own way"
    return ""


def _uses_interface(module: nn.Module) -> bool:
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return code is not None and "ALL_ATTENTION_FUNCTIONS" in code.co_names


def _summary(names: list[str]) -> str:
    kinds = dict.fromkeys(re.sub(r"(\.\d+)+$", "", name).rpartition(".")[2] or "the model" for name in names)
    return f"{len(names)} layer{'s' * (len(names) > 1)} ({', '.join(kinds)})"
