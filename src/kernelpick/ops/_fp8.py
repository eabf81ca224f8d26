"""Which form of FP8 a GPU multiplies."""

import torch

from kernelpick.jit.device import device_of
from kernelpick.variants.errors import InputError

E4M3, E4M3_FNUZ = FP8 = torch.float8_e4m3fn, torch.float8_e4m3fnuz


def check_fp8(name: str, tensor: torch.Tensor) -> None:
    """The two forms of e4m3 give the same bits different values, so neither may stand for the other."""
    if tensor.is_meta:
        return
    arch, given = device_of(tensor.device).target.arch, f"{name} is {tensor.dtype}"
    if arch == "gfx942":
        own = E4M3_FNUZ
    elif arch.startswith(("gfx95", "gfx12")) or (arch.startswith("sm_") and int(arch[3:]) >= 89):
        own = E4M3
    else:
        raise InputError(f"{given}, but {arch} has no FP8 matrix instructions; use fp16 or bf16")
    if tensor.dtype != own:
        raise InputError(f"{given}, but {arch} multiplies only {own}; quantise to that")
