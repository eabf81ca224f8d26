"""GEMM kernels for sm_90 that load by TMA."""
