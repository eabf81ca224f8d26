"""Why a pick is what it is."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from kernelpick.variants.problem import Problem
from kernelpick.variants.target import Target
from kernelpick.variants.template import Variant

# A "borrowed" model was measured on another product of the same arch.
Source: TypeAlias = Literal["pin", "model", "borrowed", "prior"]


@dataclass(frozen=True)
class Explanation:
    engine: str
    target: Target
    problem: Problem
    source: Source
    catalog: int | None  # its size, or None if it is too large to count
    shortlist: int | None  # its size, or None if the rules ran over the whole catalog
    removed: Mapping[str, int]  # by each rule, in order
    admitted: int
    leaders: Sequence[tuple[Variant, float]]  # with their scores; higher is better
    model: Mapping[str, str] | None  # where and how the model that was consulted was measured
    stale: str | None  # why that model may no longer hold
    out_of_range: bool  # the problem lies outside that model's training

    @property
    def winner(self) -> Variant:
        return self.leaders[0][0]

    def to_json(self) -> dict[str, Any]:
        return {
            "engine": self.engine,
            "target": {"arch": self.target.arch, "product": self.target.product},
            "problem": self.problem.values,
            "winner": self.winner.to_json(),
            "source": self.source,
            "catalog": self.catalog,
            "shortlist": self.shortlist,
            "removed": dict(self.removed),
            "admitted": self.admitted,
            "leaders": [
                {**variant.to_json(), "score": score if math.isfinite(score) else None}
                for variant, score in self.leaders
            ],
            "model": None if self.model is None else dict(self.model),
            "stale": self.stale,
            "out_of_range": self.out_of_range,
        }
