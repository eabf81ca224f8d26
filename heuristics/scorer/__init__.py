"""Scoring candidates: in C for latency, in NumPy for bulk and as the fallback, with the same results."""

from kernelpick.heuristics.scorer.bulk import score_columns
from kernelpick.heuristics.scorer.scorer import Scorer

__all__ = ["Scorer", "score_columns"]
