"""A folder of only a KMD and templates, which can be expanded before it has an engine."""

from kernelpick.variants.descriptors.declarations import build_fields
from kernelpick.variants.descriptors.files import Place
from kernelpick.variants.descriptors.folder import Folder, is_bare
from kernelpick.variants.descriptors.hipdnn.dispatch import NativeDispatch
from kernelpick.variants.descriptors.kernels import Templates
from kernelpick.variants.descriptors.schema import Kmd, Ukd
from kernelpick.variants.engine import EngineSpec, Pack
from kernelpick.variants.problem import Signature

UNWIRED = (
    "only fields and templates, which can be expanded but not compiled or run; add a *.ued.json, a "
    "*.kdp.json and a *.udd.json, like those that `kernelpick new DIR` writes"
)


def bare_engine(folder: Folder, places: dict[object, Place]) -> EngineSpec | None:
    """None if the folder has other descriptors, or a KMD that cannot be read. `places` is filled in."""
    if not (is_bare(folder.types) and (kmds := folder.all(Kmd))):
        return None
    kmd, place = kmds[0].descriptor, kmds[0].place
    builder = Templates(folder, build_fields(kmd.fields, place / "fields"), places)
    templates = []
    for found in folder.all(Ukd):
        first = folder.get(Ukd, found.descriptor.id, found.place)
        if first and first is not found:
            (found.place / "id").report(f"{first.place.file} has the same id; give one a new UUID")
        else:
            templates.append(builder.build(found, ())[0])
    signature = Signature({}, {}, refusal=f"{folder.root} holds {UNWIRED}")
    pack = Pack(kmd.name, tuple(templates), (), NativeDispatch())
    return EngineSpec(kmd.id, "local:unwired", builder.fields, signature, (pack,), folder.root.resolve())
