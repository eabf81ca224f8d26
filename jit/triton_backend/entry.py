"""The functions of a `Backend`. Counting a kernel's work imports none of them."""

from kernelpick.jit.triton_backend.compile import build, compile
from kernelpick.jit.triton_backend.launch import interpret, load
from kernelpick.jit.triton_backend.specialise import specialise

__all__ = ["build", "compile", "interpret", "load", "specialise"]
