"""GEMM kernels for operands that are transposed, or whose rows do not start at multiples of 16 bytes."""
