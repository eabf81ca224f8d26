"""Deciding what to measure."""
