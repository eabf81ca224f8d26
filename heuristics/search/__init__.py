"""Deciding what to measure."""

from kernelpick.heuristics.search.replay import Replay, RowBudget
from kernelpick.heuristics.search.results import as_timings
from kernelpick.heuristics.search.space import OK, WRONG, Budget, Measure, Outcome, Space, Visit
from kernelpick.heuristics.search.strategies import search

__all__ = [
    "OK",
    "WRONG",
    "Budget",
    "Measure",
    "Outcome",
    "Replay",
    "RowBudget",
    "Space",
    "Visit",
    "as_timings",
    "search",
]
