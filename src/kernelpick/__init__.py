"""Picks the fastest GPU kernel variant in microseconds, and compiles only that one."""
