"""RMSNorm for AMD GPUs, in FlyDSL."""
