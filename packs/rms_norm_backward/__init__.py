"""The gradients of `rms_norm`. With a residual, `x` is the sum, and `grad_summed` is its own gradient."""
