"""The GEMM in Gluon, for sm_90."""
