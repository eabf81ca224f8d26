"""Ranking a catalog with the general model, by the work that is counted in its kernel."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from typing import NamedTuple, TypeAlias

import numpy as np

from kernelpick.heuristics.general.features import FACTS, TERMS, Described, Describer, estimate, limit_of
from kernelpick.heuristics.general.model import GeneralModel, Rows
from kernelpick.heuristics.model import Floats
from kernelpick.heuristics.prior import CYCLE_SECONDS, traits
from kernelpick.heuristics.ranking import Mask
from kernelpick.variants.catalog import Catalog
from kernelpick.variants.counts import Launched, UnreadableError
from kernelpick.variants.problem import Problem
from kernelpick.variants.target import Target
from kernelpick.variants.template import Variant

Count: TypeAlias = Callable[[Problem], Sequence[Launched]]  # raises UnreadableError

MOST_COUNTED = 4096  # of a larger catalog, a sample is ranked, and the rest follow
MOST_READINGS = 128
UNFIT = 10.0  # taken off the score of a config that is not expected to compile or fit
TIE_BREAK = 1e-3
_START = TERMS.index("start")


class Order(NamedTuple):
    """The admitted variants of one problem."""

    rows: Rows  # among the counted variants, best first
    scores: Floats  # in that order
    unread: Sequence[str]  # what had to be guessed
    described: Described | None  # of every counted variant; None if the kernel could not be read


class Counted:
    """One catalog on one target."""

    def __init__(
        self,
        model: GeneralModel,
        target: Target,
        catalog: Catalog,
        counter: Callable[[Sequence[Variant]], Count],
    ) -> None:
        self.model, self.catalog = model, catalog
        self._is_borrowed = model.origin.get("arch") != target.arch
        self._gap = traits(target).launch_seconds / CYCLE_SECONDS / model.factors[_START]
        self._rows, sample = np.arange(len(catalog)), catalog
        if len(catalog) > MOST_COUNTED:  # a large prime spreads them over every field's values
            self._rows = np.sort(np.argsort(self._rows * 2654435761 % 2**32)[:MOST_COUNTED])
            sample = catalog[self._rows]
        by_id = sorted(range(len(sample)), key=lambda place: sample.variants[place].id)
        self._rows, self._variants = self._rows[by_id], np.fromiter(sample.variants, dtype=object)[by_id]
        self._places, self.is_whole = np.arange(len(sample)), sample is catalog
        self._count = counter(self._variants.tolist())
        self._describer = lru_cache(MOST_READINGS)(partial(Describer, target=target))
        self._tie_breaks = TIE_BREAK * _moderation(catalog[self._rows])

    def admitted(self, allowed: Mask) -> list[Variant]:
        """Those that `rank` scores, by id."""
        return self._at(allowed[self._rows])

    def rank(self, problem: Problem, allowed: Mask | None = None, bias: Floats | None = None) -> Order:
        """`bias` has what else is known of each row of the catalog, as a score."""
        places = self._places if allowed is None else allowed[self._rows].nonzero()[0]
        known = self._tie_breaks if bias is None else self._tie_breaks + bias[self._rows]
        try:
            described, fits, unread = self._read(problem)
        except UnreadableError as error:
            places = places[np.argsort(-known[places], kind="stable")]
            return Order(places, np.zeros(len(places), dtype=np.float32), [str(error)], None)
        known = np.where(fits, known, known - UNFIT)
        if not len(places):
            return Order(places, known[places], unread, described)
        if len(places) == len(known):
            order, scores = self.model.rank(described, known)
            return Order(order, scores[order], unread, described)
        order, scores = self.model.rank(described.take(places), known[places])
        return Order(places[order], scores[order], unread, described)

    def ranked(self, problem: Problem) -> tuple[list[Variant], bool]:
        """The counted variants by the general model alone, with no rule applied, and whether it read them."""
        order = self.rank(problem)
        return self._at(order.rows), order.described is not None

    def doubts(self, problem: Problem) -> bool | None:
        """Whether the order rests on a guess, or on another arch's timings. None if there is no order."""
        try:
            return bool(self._read(problem)[2]) or self._is_borrowed
        except UnreadableError:
            return None

    def fitting(self, problem: Problem) -> set[Variant]:
        """Those that are expected to compile, fit and launch. Raises UnreadableError."""
        return set(self._at(self._describe(self._count(problem))[1]))

    def variants(self, order: Order, allowed: Mask) -> Iterator[Variant]:
        ranked = iter(self._at(order.rows))
        if self.is_whole:
            return ranked
        return itertools.chain(ranked, self.catalog[np.setdiff1d(np.flatnonzero(allowed), self._rows)])

    def limits(self, order: Order, count: int) -> list[str]:
        """What limits each of the first configs."""
        return (
            limit_of(order.described.take(order.rows[:count]), self.model.factors) if order.described else []
        )

    def _at(self, rows: Rows | Mask) -> list[Variant]:
        variants: list[Variant] = self._variants[rows].tolist()
        return variants

    def _read(self, problem: Problem) -> tuple[Described, Mask, list[str]]:
        """A kernel that Triton takes must launch, even if its counts make no sense."""
        launches = self._count(problem)
        try:
            with np.errstate(all="ignore"):
                described, fits = self._describe(launches)
        except Exception as error:
            raise UnreadableError(f"the work that was counted: {error!r}") from error
        return described, fits, [*dict.fromkeys(what for each in launches for what in each.counts.unread)]

    def _describe(self, launches: Sequence[Launched]) -> tuple[Described, Mask]:
        """And which variants should fit. A variant's launches add up, and the longest gives its facts."""
        if len(launches) == 1 and isinstance(launches[0].rows, slice):
            describer = self._describer(launches[0].counts)
            return describer(launches[0].sizes), describer.fits(launches[0].sizes)
        cycles, facts = (np.zeros((len(each), len(self._rows)), np.float32) for each in (TERMS, FACTS))
        longest, fits = np.zeros(len(self._rows)), np.ones(len(self._rows), dtype=bool)
        for rows, counts, sizes in launches:
            own = (describer := self._describer(counts))(sizes)
            total = estimate(own.cycles * self.model.factors[:, None])[1]
            cycles[:, rows] += own.cycles
            cycles[_START, rows] += self._gap * (longest[rows] > 0)
            facts[:, rows] = np.where(total > longest[rows], own.facts, facts[:, rows])
            longest[rows] = np.maximum(longest[rows], total)
            fits[rows] &= describer.fits(sizes)
        return Described(cycles, facts), fits


def _moderation(catalog: Catalog) -> Floats:
    """From 0 down, as a variant's values lie nearer the ends of their fields' ranges."""
    distance = np.zeros(len(catalog), dtype=np.float32)
    for levels, codes in zip(catalog.levels.values(), catalog.codes, strict=True):
        if len(levels) > 1 and all(isinstance(each, int | float) for each in levels):
            distance += np.abs(np.array(levels).argsort().argsort() / (len(levels) - 1) - 0.6)[codes]
    return -distance
