"""Prefill for head sizes that are not a power of two."""
