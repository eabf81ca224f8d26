"""What a search may measure, how it asks, and what it gets back."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from kernelpick.heuristics.model import Metadata
from kernelpick.variants.expr import Value
from kernelpick.variants.target import Target
from kernelpick.variants.workload import Workload

# The statuses of an outcome
OK = "ok"
WRONG, ERROR = "wrong", "error"  # it gave a wrong result, or its launch raised
HANG, ABORT, CRASH = "hang", "abort", "crash"  # it took the measuring process with it
REJECTING = frozenset({WRONG, ERROR, HANG, ABORT, CRASH})  # these rule a variant out on every problem
COMPILE_ERROR = "compile_error"  # and this on every problem of the family
UNCHECKED = "unchecked"  # it could not be judged, through no known fault of its own


class ProblemSet(Protocol):
    """The part of a space that gives meaning to its outcomes."""

    @property
    def workload(self) -> Workload: ...

    @property
    def problems(self) -> Sequence[Metadata]: ...

    @property
    def families(self) -> Sequence[int]:
        """A number for each problem. Problems of one family share each variant's binaries."""


class Space(ProblemSet, Protocol):
    """An engine with problems to tune on, or a recorded table."""

    @property
    def target(self) -> Target: ...

    @property
    def domains(self) -> Mapping[str, Sequence[Value]]:
        """The values that each of a variant's columns takes. Most combinations may not be variants."""

    def listed(self) -> Sequence[Metadata] | None:
        """Every variant, or None if there are too many to list."""

    def holds(self, point: Metadata) -> bool:
        """Whether this combination is a variant."""

    def applies(self, variants: Sequence[Metadata]) -> NDArray[np.bool_]:
        """Problems x variants: which pairs can be measured. Asking costs no budget."""


class Visit(NamedTuple):
    """Variants to time side by side on one problem."""

    problem: int  # its place in `Space.problems`
    variants: Sequence[Metadata]


@dataclass(frozen=True)
class Outcome:
    problem: int
    variant: Metadata
    status: str
    time: float | None = None  # when the status is OK
    reason: str = ""  # when it is not
    facts: Mapping[str, Value] = field(default_factory=dict)  # of the variant's main binary
    cost: float = 1.0  # what this row took of the budget, its share of the visit included


class Budget(Protocol):
    """In rows for a replay, and in seconds of the clock on a device."""

    @property
    def total(self) -> float: ...

    @property
    def left(self) -> float: ...

    @property
    def binary_cost(self) -> float:
        """What a variant's first use in a family takes of the budget, as far as is known."""

    @property
    def visit_cost(self) -> int:
        """What a visit's inputs, reference and checks take, as a number of rows."""


# Takes visits in order of importance, and stops when the budget is spent, so it may answer only some.
Measure: TypeAlias = Callable[[Sequence[Visit]], Sequence[Outcome]]
