"""Building a dispatch from its descriptor."""

from collections.abc import Collection, Mapping
from typing import Any

from kernelpick.variants.descriptors.declarations import NAMESPACES, build_tensor, check_names
from kernelpick.variants.descriptors.files import Found, Place
from kernelpick.variants.descriptors.schema import LaunchEntry, Udd
from kernelpick.variants.descriptors.scope import Scope
from kernelpick.variants.dispatch import ExprDispatch, Intermediate, LaunchFormula
from kernelpick.variants.expr import Expr
from kernelpick.variants.workload import Work


def build_dispatch(found: Found[Udd], tensors: Collection[str], scope: Scope) -> ExprDispatch:
    udd, place = found.descriptor, found.place
    own = [entry.name for entry in udd.intermediates]
    check_names(own, place / "intermediates", [*tensors, *NAMESPACES])
    check_names((entry.name for entry in udd.launches), place / "launches")
    intermediates = []
    for index, entry in enumerate(udd.intermediates):
        here = place / "intermediates" / index
        when = scope.read(entry.when, here / "when")
        intermediates.append(Intermediate(build_tensor(entry, scope, here), when))
    launches = [
        _launch(entry, {*tensors, *own}, scope, place / "launches" / index)
        for index, entry in enumerate(udd.launches)
    ]
    return ExprDispatch(tuple(launches), tuple(intermediates))


def _launch(entry: LaunchEntry, buffers: Collection[str], scope: Scope, place: Place) -> LaunchFormula:
    # Intermediates exist only once a variant is chosen, so only arguments may read their layouts.
    late = scope.with_tensors(buffers)

    def formulas(key: str, sources: Mapping[str, Any], scope: Scope) -> dict[str, Expr]:
        return {name: scope.read(source, place / key / name) for name, source in sources.items()}

    for name in entry.args.keys() & entry.constants.keys():
        raise (place / "constants" / name).fault("is also in 'args'; remove one")
    pointers = {
        name: source.removeprefix("$")
        for name, source in entry.args.items()
        if isinstance(source, str) and source.removeprefix("$") in buffers
    }
    scalars = formulas("args", {name: arg for name, arg in entry.args.items() if name not in pointers}, late)
    x, y, z = formulas("grid", dict(entry.grid), scope).values()
    return LaunchFormula(
        name=entry.name,
        when=scope.read(entry.when, place / "when"),
        grid=(x, y, z),
        args={**pointers, **scalars},
        constants=formulas("constants", entry.constants, late),
        options=formulas("options", entry.options, scope),
        int_alignment=entry.int_alignment,
        hints=Work(**formulas("work", dict(entry.work), scope)),
    )
