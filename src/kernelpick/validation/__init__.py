"""Finding every fault in descriptors and their wiring. None of a pack's Python is run."""

from kernelpick.validation.report import Report
from kernelpick.validation.roots import validate

__all__ = ["Report", "validate"]
