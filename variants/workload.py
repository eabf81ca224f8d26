"""What a variant's launches do, as expressions. The prior and the derived features start from this."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, TypeAlias

from kernelpick.variants.expr import Expr, Lit, parse


@dataclass(frozen=True)
class Work:
    """One launch. The first four follow from its dispatch; the rest are its optional `work` hints."""

    when: Expr = Lit(True)  # whether this launch runs at all
    programs: Expr = Lit(1)  # the size of its grid
    warps: Expr = Lit(4)
    stages: Expr = Lit(1)
    steps: Expr = Lit(1)  # turns of one program's main loop
    load_bytes: Expr = Lit(0)  # that a program loads in one step
    flops: Expr = Lit(0)  # matrix-unit operations of a program in one step
    store_bytes: Expr = Lit(0)  # that a program stores at its end
    accumulators: Expr = Lit(0)  # 32-bit values that a program holds across the loop
    unique_bytes: Expr = Lit(0)  # that the whole launch reads and writes, each counted once

    def to_json(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name).to_json() for field in fields(self)}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Work":
        return cls(**{name: parse(value, infix=False) for name, value in data.items()})


# Every launch of every pack of an engine. For any one variant, `when` picks out its own.
Workload: TypeAlias = tuple[Work, ...]
