"""From the graph of a walk to its counts: what the compiler would keep of it, and what is live when."""

import math
from collections.abc import Iterator, Sequence
from functools import partial, reduce
from typing import Any, Literal

import numpy as np

from kernelpick.jit.triton_backend.counting.symbols import Number, Symbol, ceil_div, is_exactly, least, most
from kernelpick.jit.triton_backend.counting.tiles import Graph, Scope, Tile
from kernelpick.variants.counts import RESULT, Access, Arithmetic, Block, Dot, Live, Part, Reduction, Shuffle

_ACCESSES = ("load", "store", "atomic")
_ALONG = ("reduce", "scan", "sort")
_VIEWS = ("view", "reshape", "merge")
_ELEMENTWISE = (*_VIEWS, "math", "special")
LIKELY_ELEMENTS, LIKELY_ROWS, LIKELY_BATCH = 2**24, 2**14, 32  # of a launch that is not given whole
_MATRIX, _SLICE = "matrix", "slice"  # the layouts of a product's result, and of a larger tile's row or column


class Tally:
    """The lists of `Counts`, and the numbers that `Sizes` needs from each call."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._users: dict[Tile, list[Tile]] = {}
        self._tiles = self._needed()
        used = {each.scope for each in self._tiles} | {graph.scopes[0]}
        self._scopes = [each for each in graph.scopes if any(map(each.holds, used))]
        self._places = {scope: place for place, scope in enumerate(self._scopes)}
        self._shares = self._address_shares()
        # `_MATRIX`, `_SLICE`, or the fastest axis and the elements that a thread has on it
        self._layouts: dict[Tile, Any] = {}
        self._parts = self._parts_of_products()
        self._loads: dict[Tile, int] = {}
        self.tensors: dict[str | None, bool] = {}  # whether each feeds a product
        self.fills: list[Number] = []
        self.runs = [self._runs(scope) for scope in self._scopes]
        self.blocks = [*map(self._block, self._scopes)]
        self.arithmetic: list[Arithmetic] = []
        self.accesses: list[Access] = []
        self.dots: list[Dot] = []
        self.reductions: list[Reduction] = []
        self.shuffles: list[Shuffle] = []
        self._in_flight: dict[Scope, list[Tile]] = {}  # the latest loads that are issued together
        for tile in self._tiles:
            self._count(tile)
        self.live = [*self._lifetimes()]

    def likely_programs(self, grid_axes: int) -> Number:
        """For a launch whose grid is not known: enough programs to cover what the masks admit."""
        graph, covering, tiled, stored = self._graph, [], 0, 1
        for tile in (each for each in self._tiles if each.operation in _ACCESSES):
            runs, limits = graph.at_first(self.runs[self._places[tile.scope]]), tile.details["limits"]
            tiles = reduce(
                graph.multiply,
                (graph.apply(ceil_div, graph.at_first(limit), size) for limit, size in limits),
                1,
            )
            if axes := sum(type(limit) is Symbol and limit.of_program for limit, _ in limits):
                covering.append(graph.apply(_over, tiles, runs))
            if tile.operation != "load":
                stored = graph.apply(most, stored, graph.multiply(self._elements(tile), runs))
            tiled = max(tiled, axes)
        if not covering:
            return graph.apply(least, graph.apply(_over, LIKELY_ELEMENTS, stored), LIKELY_ROWS)
        programs = reduce(partial(graph.apply, most), covering)
        return graph.multiply(programs, LIKELY_BATCH if grid_axes > tiled else 1)

    def _needed(self) -> list[Tile]:
        needed = [each for each in self._graph.tiles if each.operation in ("store", "atomic")]
        self._users = {each: [] for each in needed}
        for tile in needed:
            for each in tile.inputs:
                if each not in self._users:
                    needed.append(each)
                self._users.setdefault(each, []).append(tile)
        return sorted(needed, key=lambda each: each.place)

    def _address_shares(self) -> dict[Tile, Any]:
        """A vector is moved from its first address and under its first mask, so no others are computed."""
        shares: dict[Tile, Any] = {}

        def share(tile: Tile, user: Tile) -> Any:
            if user.operation in _ACCESSES and tile in user.inputs[: user.details["addresses"]]:
                return self._graph.apply(np.divide, 1, user.details["vector"])
            return shares.get(user, None if user.place < tile.place else 1.0)

        for tile in reversed(self._tiles):
            if tile.is_index and tile.shape and tile.operation in (*_VIEWS, "math", "carried"):
                found = [each for user in self._users[tile] if (each := share(tile, user)) is not None]
                shares[tile] = reduce(np.maximum, found) if found else None
        for tile in self._tiles:  # the next trip's address has the share of this one's
            if tile in shares and shares[tile] is None:
                shares[tile] = next((shares[each] for each in tile.inputs if each in shares), 1.0)
        return shares

    def _parts_of_products(self) -> dict[Tile, Part]:
        """The tiles that the compiler lays out as a product's operand or result."""
        dots = {tile: place for place, tile in enumerate(x for x in self._tiles if x.operation == "dot")}
        parts = {tile: (place, RESULT) for tile, place in dots.items()}
        for tile in self._tiles:
            if tile.operation in (*_ELEMENTWISE, "carried") and _rank(tile) > 1:
                inputs = (parts.get(each) or parts.get(self._origin(each)) for each in tile.inputs)
                if part := next((each for each in inputs if each and each[1] == RESULT), None):
                    parts[tile] = part
        for dot, place in dots.items():
            for side in (0, 1):
                parts = dict.fromkeys(_made_from_loads(dot.inputs[side]), (place, side)) | parts
        return parts

    def _runs(self, scope: Scope) -> Number:
        return self._graph.multiply(self._runs(scope.parent), scope.runs) if scope.parent else 1

    def _block(self, scope: Scope) -> Block:
        inner = any(each.loop is not scope for each in self._scopes if scope.holds(each))
        copies = math.prod(each.copies for each in self._scopes if each.holds(scope))
        repeats = scope.kind == "for" and not inner
        if repeats and not getattr(scope.runs, "runtime", False):
            repeats = self._graph.fixed(self._graph.apply(_exceeds_one, scope.runs))
        return Block(self._places[scope.loop], scope.configs, copies, scope.stages, repeats)

    def _elements(self, tile: Tile) -> Any:
        return reduce(self._graph.multiply, tile.shape, 1)

    def _count(self, tile: Tile) -> None:
        block, operation = self._places[tile.scope], tile.operation
        if operation in _ACCESSES:
            self._access(tile)
        elif operation == "dot":
            self._dot(tile)
        elif operation in _ALONG:
            self._reduction(tile)
        elif operation == "shuffle":
            self._shuffle(tile.inputs[0], tile.scope)
        else:
            self._inherit_layout(tile)
        if operation in ("math", "special"):
            special, cost = operation == "special", tile.cost * self._shares.get(tile, 1.0)
            instructions = special + cost * (2 if tile.itemsize == 8 else 1)
            self.arithmetic.append(
                Arithmetic(block, special, self._elements(tile), instructions, self._parts.get(tile))
            )
        if operation in ("store", "atomic", "dot", *_ALONG):
            self._in_flight.pop(tile.scope.loop, None)

    def _inherit_layout(self, tile: Tile) -> None:
        for each in tile.inputs if tile.operation in ("math", "special") else ():
            if 0 < _rank(each) < _rank(tile) and isinstance(self._layouts.get(each), tuple):
                # A loaded row or column meets a whole tile.
                self._shuffle(each, each.scope, self._layouts[each][1])
                self._layouts[each] = _SLICE
        whole = [each for each in tile.inputs if each in self._layouts and _rank(each) == _rank(tile)]
        if tile.operation == "carried" and any(
            self._origin(each).operation == "dot" for each in tile.inputs[1:]
        ):
            self._layouts[tile] = _MATRIX
        elif whole:
            layouts = [self._layouts[each] for each in whole]
            layout = _MATRIX if _MATRIX in layouts else _SLICE if _SLICE in layouts else layouts[0]
            if isinstance(layout, str):
                pass
            elif "order" in tile.details:
                layout = (tile.details["order"].index(layout[0]), layout[1])
            elif tile.operation in _VIEWS:
                moving = [axis for axis, size in enumerate(tile.shape) if not is_exactly(size, 1)]
                layout = (layout[0] if layout[0] in moving else max(moving, default=0), layout[1])
            self._layouts[tile] = layout
            for each in whole if tile.operation in ("math", "special") else ():
                if _differ(self._layouts[each], layout) and _rank(each) > 1:
                    self._shuffle(each, tile.scope)

    def _shuffle(self, tile: Tile, block: Scope, vector: Any = None) -> None:
        narrowest = min(each.itemsize for each in (tile, *tile.inputs[:1]) if each.shape or each is tile)
        self.shuffles.append(Shuffle(self._places[block], self._elements(tile), max(narrowest, 1), vector))

    def _origin(self, tile: Tile) -> Tile:
        """What made these elements, past views and the addition that the compiler folds into a product."""
        if tile.details.get("by") == "add":
            return next((each for each in tile.inputs if each.operation == "dot"), tile)
        return self._origin(tile.inputs[0]) if tile.operation in _VIEWS else tile

    def _reached(self, tile: Tile, through: Sequence[str]) -> Iterator[tuple[Tile, Tile]]:
        """The uses of a tile in the same trip of its loop, followed on through these operations."""
        found, seen = [tile], {tile}
        for each in found:
            for user in self._users[each]:
                if user.place > each.place and user.scope.loop is tile.scope.loop:
                    yield each, user
                    if user.operation in through and user not in seen:
                        seen.add(user)
                        found.append(user)

    def _feeds_dot(self, tile: Tile, through: Sequence[str]) -> bool:
        return any(
            user.operation == "dot" and each in user.inputs[:2] for each, user in self._reached(tile, through)
        )

    def _loads_behind(self, tile: Tile) -> list[Tile]:
        found, seen = [tile], set()
        for each in found:
            fresh = [one for one in each.inputs if one not in seen and one.place < each.place]
            seen.update(fresh)
            found += [one for one in fresh if one.scope.loop is tile.scope.loop]
        return [each for each in found[1:] if each.operation == "load"]

    def _access(self, tile: Tile) -> None:
        details, loop = tile.details, tile.scope.loop
        layout = self._layouts[tile] = (details["fastest"], details["vector"])
        feeds: Literal["nothing", "dot", "dot unchanged"] = "nothing"
        behind, waits = [], bool(self._users[tile])
        if tile.operation == "load":
            if self._feeds_dot(tile, (*_ELEMENTWISE, "load")):
                feeds = "dot unchanged" if self._feeds_dot(tile, _VIEWS) else "dot"
            behind, together = self._loads_behind(tile), self._in_flight.setdefault(loop, [])
            if waits := not together or any(each in together for each in behind):
                together.clear()
            together.append(tile)
            self._loads[tile] = len(self.accesses)
        else:
            value = tile.inputs[0 if details["bulk"] else -1]
            if _rank(tile) and (details["bulk"] or _differ(self._layouts.get(value, layout), layout)):
                self._shuffle(value, tile.scope)
        self.tensors[tile.tensor] = self.tensors.get(tile.tensor) or feeds != "nothing"
        self.fills.append(details["fill"])
        self.accesses.append(
            Access(
                self._places[tile.scope],
                tile.operation,  # type: ignore[arg-type]
                [*self.tensors].index(tile.tensor),
                self._elements(tile),
                tile.itemsize,
                **{
                    name: details[name] for name in ("vector", "run", "rows", "distinct", "scattered", "bulk")
                },
                indirect=bool(behind),
                waits=waits,
                feeds=feeds,
                part=self._parts.get(tile),
            )
        )

    def _dot(self, tile: Tile) -> None:
        self._layouts[tile] = _MATRIX
        a, b = tile.inputs[:2]
        sources, loop = [*map(self._origin, (a, b))], tile.scope.loop
        fixed = [each.scope.loop is not loop for each in sources]
        loaded = [each.operation == "load" and each.scope.loop is loop for each in sources]
        fed = any(self._layouts.get(each) == _MATRIX for each in (a, b))
        uses = [user for _, user in self._reached(tile, ("merge", "math", "dot"))]
        awaited = any(each.operation != "merge" and self._origin(each).operation != "dot" for each in uses)
        self.dots.append(
            Dot(
                self._places[tile.scope],
                reduce(self._graph.multiply, a.shape[:-2], 1),
                *(a.shape[-2], b.shape[-1], a.shape[-1]),
                itemsize=a.itemsize,
                passes=tile.details["passes"],
                loaded=(loaded[0], loaded[1]),
                fixed=(fixed[0], fixed[1]),
                along_k=(
                    self._layouts.get(a, "")[:1] != (len(a.shape) - 2,),
                    self._layouts.get(b, "")[:1] != (len(b.shape) - 1,),
                ),
                chained=fed or self._feeds_dot(tile, _ELEMENTWISE),
                awaited=awaited,
            )
        )

    def _reduction(self, tile: Tile) -> None:
        source, axis = tile.inputs[0], tile.details["axis"]
        layout = self._layouts.get(source, (len(source.shape) - 1, 1.0))
        fastest, vector = (len(source.shape) - 1, 2.0) if isinstance(layout, str) else layout
        fastest = min(fastest, len(source.shape) - 1)
        if tile.operation != "reduce" or _rank(tile) == 1:
            self._layouts[tile] = _SLICE if tile.operation == "reduce" else layout
        along = fastest == axis
        self.reductions.append(
            Reduction(
                self._places[tile.scope],
                tile.operation,  # type: ignore[arg-type]
                self._elements(source),
                source.shape[axis],
                tile.cost,
                vector if along else 1.0,
                1.0 if along else np.maximum(source.shape[fastest] / vector, 1),
                layout == _MATRIX,
            )
        )

    def _last_uses(self) -> dict[Tile, int]:
        ends: dict[Tile, int] = {}
        for tile in reversed(self._tiles):
            places = [tile.scope.end if tile.operation == "carried" and len(tile.inputs) > 1 else tile.place]
            for user in self._users[tile]:
                if user.operation == "carried" and user.place > tile.place:
                    places.append(user.scope.start)
                    continue
                places += [user.place, ends.get(user, 0) if user.operation in _VIEWS else 0]
                # A value from outside a loop is held through all of it.
                loops = (each for each in self._scopes if each.kind != "branch" and each.holds(user.scope))
                places += [each.end for each in loops if not each.holds(tile.scope)]
            ends[tile] = max(places)
        return ends

    def _lifetimes(self) -> Iterator[Live]:
        for tile, end in self._last_uses().items():
            operation, users, start = tile.operation, self._users[tile], tile.place
            if operation == "store":  # no load may pass one, so what it stores is whole by then
                held, end = bool(self._loads_behind(tile)), start + 1
            elif operation == "dot":  # a product that adds to a tile takes that one's registers
                held = not any(self._origin(user) is tile for user in users if user.details)
            else:
                held = operation in _ALONG or (bool(tile.shape) and operation not in _VIEWS)
            if any(user.operation == "carried" and user.place < start for user in users):
                start = tile.scope.end  # and so does the next value of a carried tile
            if held:
                yield Live(
                    start=start,
                    end=end,
                    block=self._places[tile.scope],
                    elements=self._elements(tile) * self._shares.get(tile, 1.0),
                    itemsize=tile.itemsize,
                    load=self._loads.get(tile),
                    part=self._parts.get(tile),
                    is_address=tile in self._shares and any(each.step is not None for each in tile.axes),
                    joins=operation in ("dot", "store", "carried", "shuffle", *_ALONG),
                )


def _made_from_loads(operand: Tile) -> list[Tile]:
    """The tiles of an operand that only loads and constants make. They take the product's layout."""
    found = [operand]
    for tile in found:
        if tile.operation in _ELEMENTWISE:
            found += [each for each in tile.inputs if each not in found]
        elif tile.operation != "constant" and not (tile.operation == "load" and tile.shape):
            return []
    changed = any(each.operation in ("math", "special") for each in found)
    return [each for each in found if changed and _rank(each) > 1]


def _exceeds_one(trips: Any) -> Any:
    return np.atleast_2d(trips).max(axis=0) > 1


def _over(total: Any, each: Any) -> Any:
    return np.ceil(np.maximum(total, 1) / np.maximum(each, 1))


def _rank(tile: Tile) -> int:
    return sum(not is_exactly(size, 1) for size in tile.shape)


def _differ(a: Any, b: Any) -> bool:
    return bool(a[0] != b[0])
