"""The devices that are present, and their targets. torch is imported only when one is asked for."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from importlib.util import find_spec
from typing import Any

from kernelpick.jit.backend import INTERPRETER, interpreting
from kernelpick.variants.errors import InputError, warn
from kernelpick.variants.target import TARGETS, Target, find_target, named_product

# An unknown arch takes its rates from a relative, by the start of its name; the first match counts.
_RELATIVES = {
    "gfx95": "gfx950",
    "gfx9": "gfx942",
    "gfx10": "gfx1100",
    "gfx115": "gfx1151",
    "gfx11": "gfx1100",
    "gfx125": "gfx1250",
    "gfx": "gfx1201",
    "sm_8": "sm_89",
    "sm_9": "sm_90",
    "sm_12": "sm_120",
    "sm_1": "sm_100",
    "sm_": "sm_80",
}
_RDNA = ("gfx10", "gfx11", "gfx120")  # where HIP counts workgroup processors, of two compute units each


@dataclass(frozen=True, eq=False)
class Device:
    """A GPU, or Triton's interpreter on the CPU, which takes the H100's picks."""

    handle: Any  # the torch.device
    name: str
    target: Target
    uuid: str
    stream: Callable[[], int]  # the current stream's handle

    @property
    def interpreted(self) -> bool:
        return self.name == INTERPRETER


def current_device() -> Device | None:
    return _finder()()


@cache
def _finder() -> Callable[[], Device | None]:
    """Whether there is a GPU is asked once, since that takes longer than a pick."""
    if find_spec("torch") is None:
        return lambda: None
    import torch

    if interpreting():
        return lambda: device_of(torch.device("cpu"))
    if torch.cuda.is_available():
        by_index = cache(lambda index: device_of(torch.device("cuda", index)))
        return lambda: by_index(torch.cuda.current_device())
    return lambda: None


@cache
def device_of(handle: Any) -> Device:
    import torch

    if interpreting():
        return Device(handle, INTERPRETER, TARGETS["h100"], f"{INTERPRETER}-{os.getpid()}", int)
    if handle.type != "cuda":
        raise InputError(
            f"the tensors are on {handle}; move them to a GPU, or set TRITON_INTERPRET=1 to run on the CPU"
        )
    properties = torch.cuda.get_device_properties(handle)
    raw_stream, index = torch._C._cuda_getCurrentRawStream, handle.index
    target = live_target(properties, amd=torch.version.hip is not None)
    return Device(handle, properties.name, target, str(properties.uuid), partial(raw_stream, index))


def target_of(name: str | None, handle: Any = None) -> Target:
    """The one that is named, or else that of the torch device `handle`, or else the current GPU's."""
    if name is not None:
        return find_target(name)
    if device := device_of(handle) if handle else current_device():
        return device.target
    raise InputError(
        "there is no GPU here, so name a target, such as gfx942 or h100; to a command, give --target"
    )


def gpus_left_out() -> list[tuple[int, str]]:
    """The visible GPUs that cannot share a sweep with the first, by index, each with the reason."""
    import torch

    gpus = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    kinds = [(each.name, each.multi_processor_count) for each in gpus]
    left_out, owners = [], dict[str, int]()
    for index, gpu in enumerate(gpus):
        if kinds[index] != kinds[0]:
            left_out.append((index, f"it ({gpu.name}) is of another kind than GPU 0"))
        elif (owner := owners.setdefault(str(gpu.uuid), index)) != index:
            # As partitions of one MI300 have before ROCm 7.0.1. They would wait for each other's lock.
            left_out.append((index, f"it has the same UUID as GPU {owner}"))
    return left_out


def live_target(properties: Any, *, amd: bool) -> Target:
    """The figures that this device reports, and for the rest those of its product or a relative."""
    arch = properties.gcnArchName.partition(":")[0] if amd else f"sm_{properties.major}{properties.minor}"
    base = named_product(arch, properties.name) or _unknown_product(arch, properties)
    reported = {
        "cu_count": "multi_processor_count",
        "warp_size": "warp_size",
        "lds_size": "shared_memory_per_block" if amd else "shared_memory_per_block_optin",
        "lds_per_cu": "" if amd else "shared_memory_per_multiprocessor",
        "l2_size": "" if amd else "L2_cache_size",  # AMD reports one die's
    }
    figures: dict[str, Any] = {fact: getattr(properties, name, 0) for fact, name in reported.items()}
    if arch.startswith(_RDNA):
        figures["cu_count"] *= 2
    # A cut-down part or a partition has fewer units and dies, each as fast as the known product's.
    share = (figures["cu_count"] or base.cu_count) / base.cu_count
    dies = max(round(base.xcd_count * min(share, 1)), 1)
    base = replace(
        base,
        peak_flops=base.peak_flops * share,
        xcd_count=dies,
        l2_size=base.l2_size // base.xcd_count * dies,
        lds_per_cu=max(base.lds_per_cu, figures["lds_size"]),
    )
    return replace(base, **{fact: figure for fact, figure in figures.items() if figure})


def _unknown_product(arch: str, properties: Any) -> Target:
    """It goes under the device's own name."""
    relative = arch
    if arch not in TARGETS:
        relative = next(known for start, known in _RELATIVES.items() if arch.startswith(start))
        warn(f"{arch} is not a known arch; using the rates of {relative} with this device's own limits")
    base = TARGETS[relative]
    own: dict[str, Any] = {
        "arch": arch,
        "product": "-".join(re.findall(r"[a-z0-9]+", properties.name.lower())),
    }
    if base.vendor == "nvidia":  # HIP's memory clock does not give a data rate
        kilohertz, bits = (getattr(properties, name, 0) for name in ("memory_clock_rate", "memory_bus_width"))
        own["peak_memory_bandwidth"] = 2e3 * kilohertz * bits / 8
        own["warps_per_cu"] = getattr(properties, "max_threads_per_multi_processor", 0) // base.warp_size
    elif base.xcd_count == 1:
        own["l2_size"] = getattr(properties, "L2_cache_size", 0)
    return replace(base, **{fact: figure for fact, figure in own.items() if figure})
