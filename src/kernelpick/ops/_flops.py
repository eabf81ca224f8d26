"""What `FlopCounterMode` counts. As for torch's own, only matrix products count, and masked ones in full."""

from collections.abc import Callable

import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack
from torch.utils.flop_counter import FlopCounterMode, flop_registry, register_flop_formula


def count_flops(operator: str, formula: Callable[..., int]) -> None:
    """`formula` takes the arguments of `kernelpick::operator`, with a shape in place of each tensor."""
    packet = getattr(torch.ops.kernelpick, operator)
    register_flop_formula(packet)(lambda *arguments, out_shape: formula(*arguments))
    # `kp.ops` is imported on first use, perhaps under a counter that has already copied the registry.
    for mode in _get_current_dispatch_mode_stack():
        if isinstance(counter := getattr(mode, "counter", None), FlopCounterMode):
            counter.flop_registry.setdefault(packet, flop_registry[packet])
