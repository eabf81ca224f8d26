"""Measuring variants on devices, and turning the timings into installed models."""
