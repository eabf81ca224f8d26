"""Tables of problems and timings, as people save them. Each is read as meant, or refused with a cause."""

from kernelpick.tables.problems import read_problems
from kernelpick.tables.timings import read_timings

__all__ = ["read_problems", "read_timings"]
