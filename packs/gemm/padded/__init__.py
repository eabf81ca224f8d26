"""GEMM for sm_90, with rows that do not start at multiples of 16 bytes."""
