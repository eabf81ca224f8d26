"""The Triton back end. Every use of a private Triton name is in this folder."""

from kernelpick.jit.triton_backend.compile import build, compile
from kernelpick.jit.triton_backend.launch import interpret, load
from kernelpick.jit.triton_backend.specialise import specialise

__all__ = ["build", "compile", "interpret", "load", "specialise"]
