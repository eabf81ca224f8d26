"""The gradients of attention on dense keys."""
