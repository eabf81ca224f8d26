"""Prefill for Hopper in Gluon."""
