"""Triton kernels that choose through kernelpick."""
