"""Choosing for Triton kernels that are launched as usual: the decorators, and `patch_triton`."""
