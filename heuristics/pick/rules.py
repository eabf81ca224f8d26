"""The rules that remove variants: the engine's, the routing between its packs, and a caller's options."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias, cast

import numpy as np
from numpy.typing import NDArray

from kernelpick.heuristics import prior
from kernelpick.variants.catalog import Catalog, ExprMatcher, Matcher, PythonMatcher
from kernelpick.variants.dispatch import ExprDispatch, Workload
from kernelpick.variants.engine import EngineSpec, Pack
from kernelpick.variants.errors import InputError, suggest
from kernelpick.variants.expr import Env, Expr, Lit, Ref, Value, op
from kernelpick.variants.fields import Field
from kernelpick.variants.target import Target
from kernelpick.variants.template import TEMPLATE, Template, Variant

# Knobs of every engine that has no field of the same name.
ROUTES = {
    "pack": Field("pack", "string"),
    "backend": Field("backend", "string", enum=("triton", "gluon", "flydsl")),
}
Reorder: TypeAlias = Callable[[Mapping[str, Value], Sequence[Variant]], Sequence[Variant]]

MAX_WORKSPACE = Field("max_workspace", "int", minimum=0)
BATCH_INVARIANT = Field("batch_invariant", "bool")


class Rules:
    """An engine's rules on one target: the arch, the back end, matchers and the hardware's limits."""

    def __init__(self, engine: EngineSpec, target: Target, rejected: Sequence[Variant] = ()) -> None:
        # Each matcher comes with the pack that it judges, or None if it judges every variant.
        self._rules: list[tuple[Pack | None, ExprMatcher]] = []
        if foreign := [each for each in engine.templates if not each.runs_on(target.arch)]:
            rule = ExprMatcher(f"the template must be for {target.arch}", _none_of(foreign))
            self._rules.append((None, rule))
        self._rules += [(None, matcher) for matcher in _flydsl_rules(engine, target)]
        if rejected:
            same = [op("and", *itertools.starmap(has_value, variant.row.items())) for variant in rejected]
            self._rules.append((None, ExprMatcher("no sweep found it faulty", op("!", op("or", *same)))))
        self.packs = packs_for(engine, target.arch)
        for pack in self.packs:
            for matcher in (*pack.matchers, *pack.dispatch.limits(target)):
                self._rules.append((pack if len(self.packs) > 1 else None, matcher))

    def __len__(self) -> int:
        return len(self._rules)

    def criteria(self, packs: Sequence[Pack]) -> Expr:
        """All the rules for these packs' variants as one expression."""

        def passes(pack: Pack | None) -> Expr:
            return op("and", True, *(op("==", rule.criteria, True) for of, rule in self._rules if of is pack))

        return op("and", passes(None), *(op("if", pack.holds, passes(pack), True) for pack in packs))

    def apply(
        self, candidates: Catalog, env: Env, extra: Sequence[Matcher] = ()
    ) -> tuple[NDArray[np.bool_], Counter[str]]:
        """Gives a mask of the candidates that pass, and how many each rule was the first to refuse."""
        left = np.ones(len(candidates), dtype=bool)
        removed: Counter[str] = Counter()
        for pack, matcher in itertools.chain(self._rules, ((None, matcher) for matcher in extra)):
            judged = (left & candidates.where([pack.holds], env) if pack else left).nonzero()[0]
            if len(judged):
                whole = len(judged) == len(left) or isinstance(matcher, PythonMatcher)
                passes = matcher.admits(candidates if whole else candidates[judged], env)
                refused = judged[~(passes[judged] if whole else passes)]
                left[refused] = False
                removed[matcher.name] += len(refused)
        return left, removed


def _flydsl_rules(engine: EngineSpec, target: Target) -> list[ExprMatcher]:
    """The interpreter takes an NVIDIA target's picks, so it gets no FlyDSL variant either."""
    templates = [each for each in engine.templates if any(s.kind == "flydsl" for s in each.sources.values())]
    if not templates:
        return []
    if target.vendor != "amd":
        return [ExprMatcher("FlyDSL kernels need an AMD GPU", _none_of(templates))]
    installed = op("present", Ref("compiler.flydsl"))
    rule = "FlyDSL kernels need a supported FlyDSL (see `kernelpick doctor`)"
    return [ExprMatcher(rule, op("or", installed, _none_of(templates)))]


def _none_of(templates: Sequence[Template]) -> Expr:
    return op("!", op("in", Ref(f"kernel.{TEMPLATE}"), tuple(str(each.id) for each in templates)))


def has_value(field: str, value: Value) -> Expr:
    """A test that is never null, even where the field or the value is."""
    ref = Ref(f"kernel.{field}")
    return op("not_present", ref) if value is None else op("value_or_default", op("==", ref, value), False)


def routes(engine: EngineSpec, knobs: Mapping[str, Value]) -> dict[str, list[Pack]]:
    """Maps the knobs `pack` and `backend`, where given, to the packs that they name."""
    found = {}
    for name in sorted(knobs.keys() & (ROUTES.keys() - engine.fields.keys())):
        choices = {pack: _names_of(pack) if name == "pack" else backends_of(pack) for pack in engine.packs}
        found[name] = [pack for pack, own in choices.items() if knobs[name] in own]
        if not found[name]:
            known = {each.rpartition(":")[2] for own in choices.values() for each in own}
            raise InputError(
                f"{engine.name} has no {name} {knobs[name]!r}; {suggest(str(knobs[name]), known)}"
            )
    return found


def held_back(
    engine: EngineSpec, knobs: Mapping[str, Value], checked: Sequence[Variant] | None
) -> list[ExprMatcher]:
    """Rules against the opt-in packs that the knobs do not ask for.

    `checked` are the variants that a sweep has checked; None stands for all the candidates.
    """
    if all(pack.runs == "always" for pack in engine.packs):
        return []
    named = routes(engine, knobs)
    asked = named.get("pack", [])
    # Naming a back end that runs anyway must not let in its unproven packs.
    if all(pack.runs != "always" for pack in named.get("backend", [])):
        asked = [*asked, *(pack for pack in named.get("backend", []) if pack.runs == "once_checked")]
    rules: list[ExprMatcher] = []
    for pack in (pack for pack in engine.packs if pack not in asked):
        rule, others = f"{pack.name} runs only when named", op("!", pack.holds)
        if pack.runs == "when_named":
            rules.append(ExprMatcher(rule, others))
        elif pack.runs == "once_checked" and checked is not None:
            rules.append(ExprMatcher(f"{rule}, until a sweep checks it", others, exempt=checked))
    return rules


def unchecked_with(engine: EngineSpec, measured: str | None, context: Env) -> list[Template]:
    """The opt-in Gluon templates, unless they were `measured` with this release of Triton.

    Their barriers are placed by hand, so another compiler may make them hang.
    """
    present = context.get("compiler.triton")
    if not isinstance(present, tuple) or (measured or "").split(".")[:2] == [*map(str, present[:2])]:
        return []
    return opt_in_gluon(engine)


def opt_in_gluon(engine: EngineSpec) -> list[Template]:
    return _in_gluon(each for pack in engine.packs if pack.runs == "once_checked" for each in pack.templates)


def _in_gluon(templates: Iterable[Template]) -> list[Template]:
    return [each for each in templates if any(source.gluon for source in each.sources.values())]


def packs_for(engine: EngineSpec, arch: str) -> list[Pack]:
    return [pack for pack in engine.packs if any(template.runs_on(arch) for template in pack.templates)]


def workload_of(packs: Sequence[Pack]) -> Workload:
    """The launches of any variant of these packs. Packs that share a dispatch share its launches."""
    owners: dict[Workload, list[Expr]] = {}
    for pack in packs:
        owners.setdefault(pack.dispatch.workload, []).append(pack.holds)
    return tuple(
        work if len(owners) == 1 else replace(work, when=op("and", op("or", False, *holds), work.when))
        for workload, holds in owners.items()
        for work in workload
    )


def is_dispatched(packs: Sequence[Pack]) -> bool:
    """Whether descriptors give these packs' launches, and all that run unasked are Triton's."""
    return all(
        isinstance(pack.dispatch, ExprDispatch) and (pack.runs != "always" or backends_of(pack) == {"triton"})
        for pack in packs
    )


def has_hints(packs: Sequence[Pack]) -> bool:
    """Whether any launch says what it loads, computes or stores."""
    works = (work for pack in packs for work in pack.dispatch.workload)
    return any({work.load_bytes, work.flops, work.store_bytes} != {Lit(0)} for work in works)


def prior_of(packs: Sequence[Pack], target: Target) -> Expr:
    """The prior's estimate of seconds, for any variant of these packs."""
    return prior.estimate(workload_of(packs), target)


def outranking(engine: EngineSpec) -> Expr:
    """Counts the packs that have precedence over a variant's own."""
    levels = [op("value_or_default", pack.precedence, 0) for pack in engine.packs]
    count: Expr = Lit(0)
    if any(pack.precedence != engine.packs[0].precedence for pack in engine.packs):
        for pack, own in zip(engine.packs, levels, strict=True):
            above = [op("if", op(">", other, own), 1, 0) for other in dict.fromkeys(levels) if other != own]
            count = op("if", pack.holds, op("value_or_default", op("+", 0, *above), 0), count)
    return count


def with_precedence(seconds: Expr, engine: EngineSpec) -> Expr:
    """The prior's estimate, scaled so that no variant passes one whose pack has precedence.

    A power of two leaves the order within a pack exactly as it was.
    """
    above = outranking(engine)
    if above == Lit(0):
        return seconds
    return op("value_or_default", seconds, 1000) * op("pow", 2.0, 48 * op("min", above, 20))


def _names_of(pack: Pack) -> set[str]:
    return {pack.name, pack.name.rpartition(":")[2]}


def backends_of(pack: Pack) -> set[str]:
    return {source.language for template in pack.templates for source in template.sources.values()}


class PickOptions(NamedTuple):
    """A caller's options for a pick. None means not set."""

    variant: Variant | str | None = None
    knobs: Mapping[str, object] | None = None
    ranker: Reorder | None = None
    rules: Sequence[Matcher] = ()  # beside the engine's own
    max_workspace: int | None = None  # bytes
    batch_invariant: bool | None = None

    def __bool__(self) -> bool:
        variant, knobs, ranker, rules, max_workspace, batch_invariant = self
        return (
            variant is not None
            or max_workspace is not None
            or bool(knobs or ranker or rules or batch_invariant)
        )

    @property
    def singles_out(self) -> bool:
        """Whether it has a pin, a ranker or rules of its own, which the fast path cannot apply."""
        return self.variant is not None or bool(self.ranker or self.rules)

    def over(self, defaults: "PickOptions") -> "PickOptions":
        """Fills what is not set from `defaults`. Setting either the variant or knobs overrides both."""
        if not (self.knobs is None or isinstance(self.knobs, Mapping)):
            raise InputError(f"knobs is {self.knobs!r}; it must be a dict of fields and their values")
        if not (self.ranker is None or callable(self.ranker)):
            raise InputError(
                f"ranker is {self.ranker!r}; it must be a function of a problem and its variants"
            )
        pin = defaults if self.variant is None and not self.knobs else self
        limit, invariant = self.max_workspace, self.batch_invariant
        return PickOptions(
            pin.variant,
            pin.knobs,
            self.ranker or defaults.ranker,
            (*defaults.rules, *self.rules),
            defaults.max_workspace if limit is None else cast(int, MAX_WORKSPACE.normalise(limit)),
            defaults.batch_invariant if invariant is None else bool(BATCH_INVARIANT.normalise(invariant)),
        )

    def knob_values(self, engine: EngineSpec) -> dict[str, Value]:
        if not self.knobs:
            return {}
        values = {name: _knob(engine, name).normalise(given) for name, given in self.knobs.items()}
        routes(engine, values)  # refuses a pack that the engine lacks
        return values

    def matchers(self, engine: EngineSpec) -> list[ExprMatcher]:
        """The knobs and the workspace limit."""
        matchers = knob_matchers(engine, self.knob_values(engine)) if self.knobs else []
        if (limit := self.max_workspace) is not None:
            fits = op("<=", engine.workspace, limit)
            matchers.append(ExprMatcher(f"the workspace is at most {limit:,} bytes", fits))
        return matchers


def interpreter_rules(engine: EngineSpec) -> list[ExprMatcher]:
    """Sets aside the Gluon variants, which the H100's picks may include."""
    templates = _in_gluon(engine.templates)
    rule = ExprMatcher("Gluon kernels need a GPU, since the interpreter cannot run them", _none_of(templates))
    return [rule] if templates else []


def for_interpreter(engine: EngineSpec, options: PickOptions) -> PickOptions:
    rules = interpreter_rules(engine)
    return options._replace(rules=(*options.rules, *rules)) if rules else options


def read_knobs(engine: EngineSpec, texts: Mapping[str, str]) -> dict[str, Value]:
    knobs = {name: _knob(engine, name).read(text) for name, text in texts.items()}
    return PickOptions(knobs=knobs).knob_values(engine)


def knob_matchers(engine: EngineSpec, values: Mapping[str, Value], why: str = "") -> list[ExprMatcher]:
    routed = {
        name: op("or", False, *(pack.holds for pack in packs))
        for name, packs in routes(engine, values).items()
    }
    return [
        ExprMatcher(
            f"{name} must be {value}{why}", routed[name] if name in routed else has_value(name, value)
        )
        for name, value in values.items()
    ]


def _knob(engine: EngineSpec, name: str) -> Field:
    known = {**ROUTES, **engine.fields}
    if name not in known:
        raise InputError(f"{engine.name} has no field {name!r}; {suggest(name, known)}")
    return known[name]
