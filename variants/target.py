"""Targets: the facts about a GPU that choosing and compiling need. A target never touches a device."""

import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

from kernelpick.variants.errors import InputError, suggest
from kernelpick.variants.expr import Env

KIB, MIB = 2**10, 2**20


@dataclass(frozen=True)
class Target:
    """An architecture's limits and one product's rates. Expressions read each as `device.<name>`."""

    arch: str
    product: str
    cu_count: int  # compute units, or SMs
    warp_size: int
    lds_size: int  # shared memory that one workgroup may use, in bytes
    lds_per_cu: int
    registers_per_thread: int
    registers_per_cu: int  # 32-bit vector registers
    warps_per_cu: int
    l2_size: int  # of the whole device
    peak_memory_bandwidth: float  # bytes a second
    peak_flops: float  # dense fp16
    xcd_count: int = 1
    max_threads: int = 1024

    def __hash__(self) -> int:
        """Every pick looks a target up, and hashing all its fields takes a microsecond."""
        return hash(self.product)

    @property
    def vendor(self) -> str:
        return "amd" if self.arch.startswith("gfx") else "nvidia"

    def grid_bounds(self, x: Any, y: Any, z: Any, threads: Any) -> list[tuple[Any, int]]:
        """Pairs of a launch's size and its limit, one for each axis. Sizes may be arrays or expressions."""
        if self.vendor == "amd":  # along x, HIP counts the threads
            return [(x * threads, 2**32 - 1), (y, 65536), (z, 65536)]
        return [(x, 2**31 - 1), (y, 65535), (z, 65535)]

    @cached_property
    def env(self) -> Env:
        facts = {**asdict(self), "vendor": self.vendor, "multi_processor_count": self.cu_count}
        return {f"device.{name}": value for name, value in facts.items()}

    def to_json(self) -> dict[str, str]:
        """The target as the commands' `--json` output gives it."""
        return {"arch": self.arch, "product": self.product}

    def __str__(self) -> str:
        return f"{self.arch} ({self.product})"


# Nominal figures, not measured ones. An MI250 is one of the card's two dies; RDNA's figures are per CU,
# which is half a workgroup processor.
_MI250 = Target("gfx90a", "mi250", 104, 64, 64 * KIB, 64 * KIB, 512, 128 * KIB, 32, 8 * MIB, 1.6e12, 181e12)
_MI300X = Target(
    "gfx942", "mi300x", 304, 64, 64 * KIB, 64 * KIB, 512, 128 * KIB, 32, 32 * MIB, 5.3e12, 1307e12, 8
)
_MI355X = Target(
    "gfx950", "mi355x", 256, 64, 160 * KIB, 160 * KIB, 512, 128 * KIB, 32, 32 * MIB, 8e12, 2516e12, 8
)
_RX7900XTX = Target(
    "gfx1100", "rx7900xtx", 96, 32, 64 * KIB, 64 * KIB, 256, 96 * KIB, 32, 6 * MIB, 0.96e12, 123e12
)
_H100 = Target("sm_90", "h100", 132, 32, 227 * KIB, 228 * KIB, 255, 64 * KIB, 64, 50 * MIB, 3.35e12, 989e12)
_L40S = Target("sm_89", "l40s", 142, 32, 99 * KIB, 100 * KIB, 255, 64 * KIB, 48, 96 * MIB, 0.864e12, 362e12)


def _like(base: Target, arch: str, product: str, cus: int, l2_mib: int, gb_s: float, tflops: float) -> Target:
    """A product whose compute units have the limits of `base`'s."""
    rates = replace(base, peak_memory_bandwidth=gb_s * 1e9, peak_flops=tflops * 1e12)
    return replace(rates, arch=arch, product=product, cu_count=cus, l2_size=l2_mib * MIB)


# The first product of an arch stands for that arch.
_PRODUCTS = (
    _MI250,
    replace(_MI250, product="mi210"),
    replace(_MI250, product="mi250x", cu_count=110, peak_flops=191.5e12),
    _MI300X,
    replace(_MI300X, product="mi300a", cu_count=228, xcd_count=6, l2_size=24 * MIB, peak_flops=981e12),
    replace(_MI300X, product="mi325x", peak_memory_bandwidth=6e12),
    # This one has no data sheet, and its users report from 115 to 612 TFLOP/s.
    replace(_MI300X, product="mi308x", cu_count=80, xcd_count=4, l2_size=16 * MIB, peak_flops=232e12),
    _MI355X,
    replace(_MI355X, product="mi350x", peak_flops=2310e12),
    _RX7900XTX,
    _like(_RX7900XTX, "gfx1101", "rx7800xt", 60, 4, 624, 74.6),
    _like(_RX7900XTX, "gfx1151", "radeon8060s", 40, 2, 256, 59.4),
    _like(_RX7900XTX, "gfx1200", "rx9060xt", 32, 4, 320, 103),
    _like(_RX7900XTX, "gfx1201", "rx9070xt", 64, 8, 640, 195),
    # Here a compute unit is a whole workgroup processor.
    Target(
        "gfx1250", "mi455x", 256, 32, 320 * KIB, 320 * KIB, 1024, 128 * KIB, 64, 192 * MIB, 23.3e12, 5e15, 8
    ),
    Target("sm_80", "a100", 108, 32, 163 * KIB, 164 * KIB, 255, 64 * KIB, 64, 40 * MIB, 2.039e12, 312e12),
    _L40S,
    _H100,
    replace(_H100, product="h200", peak_memory_bandwidth=4.8e12),
    _like(_H100, "sm_100", "b200", 148, 126, 7700, 2250),
    _like(_L40S, "sm_120", "rtx5090", 170, 96, 1792, 209.5),
)
TARGETS = {known.arch: known for known in reversed(_PRODUCTS)} | {known.product: known for known in _PRODUCTS}

# The largest Infinity Cache, in MiB, by the start of an arch's name; the first match counts.
_INFINITY_CACHES = {
    "gfx90": 0,
    "gfx9": 256,
    "gfx1100": 96,
    "gfx115": 32,
    "gfx11": 64,
    "gfx1200": 32,
    "gfx1201": 64,
    "gfx125": 0,
    "gfx10": 128,
    "gfx": 256,
    "sm_": 0,
}


def last_level_cache(target: Target) -> int:
    """In bytes. A smaller product of the same arch may have less."""
    behind_l2 = next(size for start, size in _INFINITY_CACHES.items() if target.arch.startswith(start))
    return max(target.l2_size, behind_l2 * MIB)


def named_product(arch: str, name: str) -> Target | None:
    """The product in a device's name, from the start of a word: a GH200 is no H200."""
    words = re.findall(r"[a-z0-9]+", name.lower())
    tails = ["".join(words[start:]) for start in range(len(words))]
    named = [
        each for each in _PRODUCTS if each.arch == arch and any(t.startswith(each.product) for t in tails)
    ]
    return max(named, key=lambda known: len(known.product), default=None)


def stored_target(facts: Mapping[str, Any]) -> Target:
    """A target from a file. One that was stored under its device's name may have become a known product."""
    target = Target(**facts)
    known = named_product(target.arch, target.product)
    return replace(target, product=known.product) if known else target


@lru_cache
def find_target(name: str) -> Target:
    """The target for an arch (`gfx942`, `gfx942:sramecc+:xnack-`, `sm_90a`) or a product (`mi300x`)."""
    key = re.sub(r"^(sm_\d+)a$", r"\1", name.strip().lower().partition(":")[0])
    if key not in TARGETS:
        archs = ", ".join(sorted({known.arch for known in _PRODUCTS}))
        hint = suggest(key, TARGETS)
        raise InputError(f"unknown target {name!r}; {hint}" + (f" (archs: {archs})" if "?" in hint else ""))
    return TARGETS[key]
