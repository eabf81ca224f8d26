"""A descriptor's `arch`, whose entries may be LLVM's generic targets."""

from collections.abc import Sequence

from kernelpick.variants.descriptors.files import Place
from kernelpick.variants.errors import suggest

_GENERIC = {
    "gfx9-generic": "gfx900 gfx902 gfx904 gfx906 gfx909 gfx90c",
    "gfx9-4-generic": "gfx942 gfx950",
    "gfx10-1-generic": "gfx1010 gfx1011 gfx1012 gfx1013",
    "gfx10-3-generic": "gfx1030 gfx1031 gfx1032 gfx1033 gfx1034 gfx1035 gfx1036",
    "gfx11-generic": "gfx1100 gfx1101 gfx1102 gfx1103 gfx1150 gfx1151 gfx1152 gfx1153",
    "gfx12-generic": "gfx1200 gfx1201",
}


def devices(arch: Sequence[str], place: Place) -> tuple[str, ...]:
    """The archs that the list at this place covers."""
    covered: dict[str, str] = {}
    for index, entry in enumerate(arch):
        if entry.endswith("-generic") and entry not in _GENERIC:
            (place / index).report(f"unknown generic target {entry!r}; {suggest(entry, _GENERIC)}")
        for device in _GENERIC.get(entry, entry).split():
            if covered.setdefault(device, entry) != entry:
                (place / index).report(f"{covered[device]} and {entry} both cover {device}; remove one")
    return tuple(covered)
