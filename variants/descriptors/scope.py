"""The names that a descriptor's expressions may read, and their short forms."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from kernelpick.variants.descriptors.files import Place
from kernelpick.variants.errors import InputError, suggest
from kernelpick.variants.expr import Expr, Ref, parse
from kernelpick.variants.problem import TENSOR_FACTS
from kernelpick.variants.target import find_target

# Facts of the machine, which every expression but a tensor's shape may read.
CONTEXT = frozenset([*find_target("gfx942").env, "compiler.triton", "compiler.flydsl"])
_NO_PROBLEM = " (a rule that reads the problem belongs in a matcher)"


@dataclass(frozen=True)
class Scope:
    names: frozenset[str] = frozenset()

    def with_prefix(self, prefix: str, names: Iterable[str]) -> "Scope":
        return Scope(self.names | {f"{prefix}.{name}" for name in names})

    def with_tensors(self, tensors: Iterable[str]) -> "Scope":
        return Scope(self.names | {f"{tensor}.{fact}" for tensor in tensors for fact in TENSOR_FACTS})

    def read(self, source: Any, place: Place) -> Expr:
        """Parse an expression, and give every name in it its full form."""
        with place.blamed():
            return parse(source).substitute(self._resolve)

    def _resolve(self, ref: Ref) -> Expr:
        base = ref.indexed[0] if ref.indexed else ref.name
        matches = [full for full in (base, f"kernel.{base}", f"problem.{base}") if full in self.names]
        if len(matches) > 1:
            raise InputError(f"{base!r} is ambiguous; write {' or '.join(matches)}")
        if not matches:
            short = self.names if "." in base else {str(Ref(name)) for name in self.names - CONTEXT}
            hint = "" if any(name.startswith("problem.") for name in self.names) else _NO_PROBLEM
            raise InputError(f"{base!r} cannot be read here; {suggest(base, short)}{hint}")
        return Ref(matches[0] + ref.name.removeprefix(base))
