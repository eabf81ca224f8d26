"""`out = (x * x_scale) @ (weight * weight_scale).T + bias`, with `x` and `weight` in FP8."""
