"""Binaries in bundles, and why one is not there."""

import warnings
from collections.abc import Sequence

from kernelpick.cache import Bundle
from kernelpick.jit.backend import Request, backend
from kernelpick.variants.errors import KernelpickWarning


def provenance(request: Request) -> dict[str, str]:
    """What a manifest says of each kernel, under `kernels`."""
    source = request.source
    return {
        "kind": source.kind,
        "compiler": backend(source.kind).build(),
        "arch": request.arch,
        "name": f"{source.folder.name}/{source.path.name}:{source.entry}",
        "code": request.code,
    }


class Prebuilt:
    def __init__(self, bundles: Sequence[Bundle]) -> None:
        self._bundles = bundles
        self._warned: set[str] = set()

    def get(self, key: str) -> bytes | None:
        return next(filter(None, (bundle.get(key) for bundle in self._bundles)), None)

    def warn_if_stale(self, request: Request) -> None:
        """A call that the bundles were not meant for is no fault of theirs, and gives no warning."""
        faults = [
            _staleness(bundle, request, theirs)
            for bundle in self._bundles
            if (theirs := _namesakes(bundle, request))
        ]
        for fault in faults if all(faults) else ():
            if fault and fault not in self._warned:
                self._warned.add(fault)
                warnings.warn(f"{fault}; until then kernels are compiled", KernelpickWarning, stacklevel=2)

    def why_missing(self, request: Request) -> str:
        if not self._bundles:
            return "it is not in the cache, and KERNELPICK_BUNDLE names no bundle"
        return "; ".join(_why_not_in(bundle, request) for bundle in self._bundles)


def _namesakes(bundle: Bundle, request: Request, *, moved: bool = False) -> list[dict[str, str]]:
    """Its kernels for this arch that are this one, or another version of it, perhaps in a `moved` folder."""
    ours = provenance(request)
    ending = "/" + (ours["name"].partition("/")[2] if moved else ours["name"])
    return [
        each
        for each in bundle.about["kernels"]
        if each["arch"] == ours["arch"]
        and (f"/{each['name']}".endswith(ending) or each["code"] == ours["code"])
    ]


def _staleness(bundle: Bundle, request: Request, theirs: Sequence[dict[str, str]]) -> str | None:
    ours = provenance(request)
    if all(each["compiler"] != ours["compiler"] for each in theirs):
        what = f"another compiler: {ours['kind']} {theirs[0]['compiler']}, and this is {ours['compiler']}"
    elif all(each["code"] != ours["code"] for each in theirs):
        what = f"other source: {ours['name']} or one of its helpers has changed"
    else:
        return None
    return f"the bundle {bundle.folder} was built for {what}; build it again"


def _why_not_in(bundle: Bundle, request: Request) -> str:
    if not (theirs := _namesakes(bundle, request, moved=True)):
        return f"the bundle {bundle.folder} has no binary of this kernel for {request.arch}"
    if stale := _staleness(bundle, request, theirs):
        return stale
    if bundle.faults:  # a damaged model changes the picks
        return bundle.faults[0]
    return (
        f"the bundle {bundle.folder} was built for other sizes, layouts, settings or GPUs; "
        "record this call with KERNELPICK_RECORD, and add it with `kernelpick bundle --calls`"
    )
