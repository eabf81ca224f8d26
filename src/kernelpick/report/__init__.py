"""What `evaluate` shows: its figures as data and as tables, and one HTML page with plots."""

from kernelpick.report.figures import coverage_of, figures_of, tables_of
from kernelpick.report.page import render

__all__ = ["coverage_of", "figures_of", "render", "tables_of"]
