"""The GEMM on CDNA's matrix cores, in FlyDSL."""
