"""The quick way to a pick: the common kinds of round, each as one call that filters and ranks."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from kernelpick.heuristics import prior
from kernelpick.heuristics.contiguous import in_symbols
from kernelpick.heuristics.model import Ranker
from kernelpick.heuristics.rounds import Rounds
from kernelpick.heuristics.routing import held_back, with_precedence, workload_of
from kernelpick.heuristics.scorer import Scorer
from kernelpick.heuristics.shortlisted import Shortlisted, in_tie_order
from kernelpick.heuristics.wishes import knob_matchers
from kernelpick.variants.catalog import Catalog
from kernelpick.variants.expr import ColumnEnv, Expr, Value, op
from kernelpick.variants.matcher import Matcher
from kernelpick.variants.template import Variant

MOST_PRESORTED = 20_000  # variants; a scorer over the catalog needs every id, to break ties


class Shortcut(NamedTuple):
    scorer: Scorer
    variants: Sequence[Variant]
    reads_tensors: bool


def shortcuts(
    rounds: Rounds,
    extra: Sequence[Matcher],
    knobs: Mapping[str, Value],
    contiguous: bool,
    build_dir: Path | None,
) -> list[Shortcut]:
    """The first to admit a variant gives what `Rounds.open` would. `contiguous`: problems give no layouts."""
    engine, found = rounds.engine, []
    wished = [op("==", matcher.criteria, True) for matcher in (*extra, *held_back(engine, knobs, None))]
    for model, candidates, columns in _candidates(rounds, knobs):
        # The rules and launches of other packs would only cost time.
        templates = {variant.template.id for variant in candidates}
        packs = [pack for pack in engine.packs if any(each.id in templates for each in pack.templates)]
        rules = rounds.rules.criteria(packs)
        if rules is None:
            return []
        admit = op("and", rules, *wished)
        score: Ranker | Expr
        if model:
            score, admit = model.model.ranker, op("and", model.model.in_range, admit)
        else:
            score = 0 - with_precedence(prior.estimate(workload_of(packs), rounds.target), engine)
        admit = in_symbols(admit, engine.signature) if contiguous else admit
        scorer = Scorer(score, admit, {**rounds.context, **columns}, len(candidates), build_dir=build_dir)
        reads_tensors = any(name.partition(".")[0] in engine.signature.tensors for name in scorer.names)
        found.append(Shortcut(scorer, candidates, reads_tensors))
    return found


def _candidates(
    rounds: Rounds, knobs: Mapping[str, Value]
) -> Iterator[tuple[Shortlisted | None, Sequence[Variant], ColumnEnv]]:
    """Each shortlist; then the catalog, where there is no model or knobs may have emptied the shortlists."""
    yield from ((each, each.variants, each.columns) for each in rounds.shortlists(knobs))
    if (rounds.models and not (knobs and rounds.listable)) or len(rounds.catalog) > MOST_PRESORTED:
        return
    left = rounds.native
    for matcher in (*knob_matchers(rounds.engine, knobs), *held_back(rounds.engine, knobs, rounds.checked)):
        left = left[matcher.admits(left, rounds.context)]
    if variants := in_tie_order(left):
        catalog = Catalog.of(rounds.engine.templates, variants)
        if not rounds.models:
            yield None, variants, catalog.columns()
        for each in rounds.models:
            yield each, variants, catalog.columns() | each.facts(catalog.places_in(each.variants))
