"""torch's operations, on the shipped engines. None of them ever benchmarks."""

from kernelpick.ops._linear import linear

__all__ = ["linear"]
