"""From a variant, a problem and a target to a binary and a plan."""
