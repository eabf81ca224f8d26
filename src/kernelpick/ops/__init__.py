"""torch's operations, on the shipped engines. They time kernels only in mode `measure`."""

from kernelpick.ops._attention import attention, paged_attention
from kernelpick.ops._linear import linear
from kernelpick.ops._mla_decode import mla_decode
from kernelpick.ops._moe import fused_moe
from kernelpick.ops._rms_norm import rms_norm
from kernelpick.ops._scaled_linear import scaled_linear

__all__ = ["attention", "fused_moe", "linear", "mla_decode", "paged_attention", "rms_norm", "scaled_linear"]
