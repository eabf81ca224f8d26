"""`out = s / sqrt(mean(s**2) + eps) * weight` for each row, where `s` is `x` or `x + residual`."""
