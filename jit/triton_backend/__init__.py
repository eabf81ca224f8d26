"""The Triton back end. Every use of a private Triton name is in this folder."""

from kernelpick.jit.backend import check_supported

check_supported("triton")
