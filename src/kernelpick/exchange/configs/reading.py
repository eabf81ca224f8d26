"""Reading vLLM's and AITER's files of tuned Triton configs, with each project's own look-up rule."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from kernelpick.exchange.folders import slug
from kernelpick.variants.descriptors.files import Place, read_json
from kernelpick.variants.errors import InputError, suggest
from kernelpick.variants.expr import Value
from kernelpick.variants.fields import FIELD_TYPES, Field
from kernelpick.variants.target import TARGETS, Target
from kernelpick.variants.template import COMPILER_OPTIONS

BATCH = "M"  # the size that both projects look a config up by
MAX_KEYS = 256  # among a family's configs

# What a launch that omits an option gets. `triton.Config` has other ideas: it gives 3 stages everywhere.
_AMD_ONLY = {"waves_per_eu": 0, "matrix_instr_nonkdim": 0, "kpack": 1}
DEFAULTS: Mapping[str, Mapping[str, int]] = {
    "amd": {"num_warps": 4, "num_stages": 2, "num_ctas": 1, **_AMD_ONLY},
    "nvidia": {"num_warps": 4, "num_stages": 3, "num_ctas": 1},
}
_ALWAYS = ("num_warps", "num_stages")
_NAMED_BOUNDS = {"small_M": 255, "medium_M": 1023}
_PAIR = re.compile(r"([A-Za-z_]\w*)=(\[[^\]]*\]|[^,=]*?(?=,|-\w+=|$))", re.ASCII)
_RANGE = re.compile(r"\W*\d|(?i:M_[LG]EQ)|(small|medium|large)_M$")  # a key that is meant as a range of M
_SIZE = r"[0-9]{1,15}"

T = TypeVar("T")
Config = dict[str, Value]


class Winner(NamedTuple):
    """A config, and where it was found best: from `least` to `most` of M, or else in a named case."""

    config: Config
    sizes: Mapping[str, int]  # from the file's name; none in a file of defaults
    least: int = 0
    most: int | None = None
    sample: int = 1  # an M in that range: the one that was tuned, where the file says
    case: str | None = None


@dataclass
class Family:
    """The configs of one kernel on one device. Files that differ only in their sizes share a family."""

    name: str
    vendor: str
    target: Target | None
    batch: str = BATCH
    files: list[Path] = field(default_factory=list)
    winners: list[Winner] = field(default_factory=list)

    @property
    def configs(self) -> list[Config]:
        return list({tuple(each.config.values()): each.config for each in self.winners}.values())

    @property
    def sizes(self) -> list[str]:
        return list(dict.fromkeys(name for each in self.winners for name in each.sizes))

    @property
    def fields(self) -> list[dict[str, object]]:
        """The configs' keys, as a KMD's field entries."""
        entries: list[dict[str, object]] = []
        for name in self.winners[0].config:
            kinds = {type(each.config[name]) for each in self.winners}
            known = kinds - {type(None)}
            if len(known) > 1 and known != {int, float}:
                found = " and ".join(sorted(FIELD_TYPES[kind] for kind in known))
                raise InputError(f"{self.files[0]} and its like: {name} is both {found}; give it one type")
            kind = float if len(known) > 1 else next(iter(known), int if name in COMPILER_OPTIONS else str)
            nullable = {"nullable": True} if type(None) in kinds else {}
            entries.append({"name": name, "type": FIELD_TYPES[kind], **nullable})
        return entries


def read_families(paths: Sequence[Path], target: Target | None, renames: Mapping[str, str]) -> list[Family]:
    """Group config files by kernel and device.

    `target` serves files whose names give no known device. Renaming to "" drops a key or a size.
    """
    families: dict[object, Family] = {}
    seen: dict[object, tuple[Path, list[Winner]]] = {}
    names = {BATCH}
    for file in _files(paths):
        kernel, device, sizes = _parse_name(file)
        names.update(sizes)
        sizes = _renamed(sizes, renames)
        for part, winners in list(_tables(read_json(file), Place(file), sizes)):
            blank = Family(slug(f"{device} {kernel} {part}"), *_machine(file, device, target))
            family = families.setdefault((device, kernel, part), blank)
            first, earlier = seen.setdefault((device, kernel, part, *sorted(sizes.items())), (file, winners))
            if earlier != winners:
                raise InputError(f"{first} and {file} give other configs for the same sizes; import one")
            if first == file:
                family.files.append(file)
                family.winners += winners
    for family in families.values():
        # A config's missing keys are filled: options with Triton's defaults, and the rest with null.
        defaults = DEFAULTS[family.vendor]
        keys = dict.fromkeys([*(name for each in family.winners for name in each.config), *_ALWAYS])
        if len(keys) > MAX_KEYS:
            raise InputError(
                f"{family.files[0]}: the configs have {len(keys):,} keys; the limit is {MAX_KEYS}"
            )
        names.update(keys)
        for place, winner in enumerate(family.winners):
            config = {name: winner.config.get(name, defaults.get(name)) for name in keys}
            family.winners[place] = winner._replace(config=_renamed(config, renames))
        family.batch = renames.get(BATCH, BATCH)
    for old, new in renames.items():
        if old not in names:
            raise InputError(f"--rename: the files have no {old!r}; {suggest(old, names)}")
        if (new or old == BATCH) and not (new.isidentifier() and new.isascii()):
            raise InputError(f"--rename: {old} needs a name of letters, digits and underscores, not {new!r}")
    return list(families.values())


def _renamed(values: Mapping[str, T], renames: Mapping[str, str]) -> dict[str, T]:
    pairs = [(new, value) for name, value in values.items() if (new := renames.get(name, name))]
    for name, count in Counter(name for name, _ in pairs).items():
        if count > 1:
            raise InputError(f"--rename: two things would be called {name!r}; rename or drop one")
    return dict(pairs)


def _files(paths: Sequence[Path]) -> list[Path]:
    files: dict[Path, Path] = {}
    for path in paths:
        found = sorted(path.rglob("*.json")) if path.is_dir() else [path]
        if not found:
            raise InputError(f"{path} holds no *.json; name vLLM's or AITER's Triton configs")
        for file in found:
            if file.name.lower().removesuffix(".gz").endswith((".csv", ".tsv", ".parquet")):
                raise InputError(
                    f"{file} is a table, not Triton configs; to time your own kernel on its shapes, run "
                    "`kernelpick sweep ENGINE --problems FILE`"
                )
            files.setdefault(file.resolve(), file)
    return list(files.values())


def _parse_name(file: Path) -> tuple[str, str, dict[str, int]]:
    """Split a file's name into the kernel (with its dtypes), the device and the sizes."""
    pairs = dict(_PAIR.findall(file.stem))
    sizes = {name: int(text) for name, text in pairs.items() if re.fullmatch(_SIZE, text)}
    if BATCH in sizes:
        raise InputError(f"{file}: the name fixes {BATCH}, which only the file's keys may give; rename it")
    words = _PAIR.sub("", file.stem).strip(",-")
    device = pairs.pop("device_name", "")
    if device:  # vLLM's files tell their kernels apart only by which sizes they have
        words = " ".join([words, *sizes])
    elif named := re.match(r"(gfx[0-9a-f]+)-?(.*)", words):
        device, words = named.groups()
    else:  # AITER's newer layout: <arch>/triton/<kind>/<kernel>/DEFAULT.json
        folders = file.absolute().parent.parts
        device = next((each for each in reversed(folders[-4:]) if re.fullmatch(r"gfx[0-9a-f]+", each)), "")
        words = folders[-1].upper() if words == "DEFAULT" else words
    tags = [text.replace(" ", "") for name, text in pairs.items() if name not in sizes]
    return " ".join([words.replace("_", "-"), *tags]), device, sizes


def _machine(file: Path, device: str, given: Target | None) -> tuple[str, Target | None]:
    words = re.findall(r"[a-z0-9]+", device.lower())
    named = next((TARGETS[word] for word in words if word in TARGETS), None)
    vendor = "amd" if "amd" in words or device.startswith("gfx") else "nvidia" if "nvidia" in words else None
    target = named or (given if given and vendor in (None, given.vendor) else None)
    vendor = target.vendor if target else vendor
    if vendor is None:
        raise InputError(
            f"{file}: the name gives no device, and Triton's defaults depend on it; add --target"
        )
    return vendor, target


def _tables(body: Any, place: Place, sizes: Mapping[str, int]) -> Iterator[tuple[str, list[Winner]]]:
    """Yield each kernel's winners in a file, with their JSON path."""
    if isinstance(body, dict):
        body = {key: value for key, value in body.items() if key != "triton_version"}
    if not (isinstance(body, dict) and body):
        raise place.fault('expected an object of configs, such as {"64": {"BLOCK_M": 16, "num_warps": 4}}')
    if place.path.count(".") > 3:
        raise place.fault("the configs are nested too deeply")
    configs = {}
    for key, value in body.items():
        if not (isinstance(value, dict) and value):
            raise (place / key).fault("expected a config; this is not one of vLLM's or AITER's files")
        if all(isinstance(item, dict) for item in value.values()):
            if _RANGE.match(key):
                raise (place / key).fault(
                    "a size holds more tables, as in vLLM's LoRA files, so no level is known to be M; "
                    "write a file for each shape, keyed by M alone"
                )
            yield from _tables(value, place / key, sizes)
        else:
            configs[key] = _config(value, place / key)
    if any(map(_RANGE.match, configs)) or [*configs] == ["any"]:
        rule = _nearest if any(map(str.isdigit, configs)) else _bounded
        yield place.path, list(rule(configs, sizes, place))
        return
    # Named cases that take other constants belong to other kernels.
    kernels: dict[frozenset[str], list[Winner]] = {}
    for key, config in configs.items():
        kernels.setdefault(frozenset(config.keys() - COMPILER_OPTIONS), []).append(
            Winner(config, sizes, case=key)
        )
    for cases in kernels.values():
        yield place.path if len(kernels) == 1 else f"{place.path}.{cases[0].case}", cases


def _config(entry: Mapping[str, Any], place: Place) -> Config:
    for name, value in entry.items():
        with (place / name).blamed():
            if not (name.isidentifier() and name.isascii()):
                raise InputError("a config's key must be made of letters, digits and underscores")
            if value is not None and type(value) not in FIELD_TYPES:
                raise InputError("a config's value must be a number, a string, a flag or null")
            kind = "int" if name in COMPILER_OPTIONS else FIELD_TYPES.get(type(value), "int")
            Field(name, kind, nullable=True).normalise(value)
    return dict(entry)


def _nearest(configs: Mapping[str, Config], sizes: Mapping[str, int], place: Place) -> Iterator[Winner]:
    """vLLM takes the key nearest to M, and of two as near, the one that comes first in the file."""
    keys: dict[int, str] = {}
    for key in configs:
        if not re.fullmatch(_SIZE, key) or keys.setdefault(int(key), key) != key:
            raise (place / key).fault("among batch sizes, each key must be another whole number")
    order, least = {size: index for index, size in enumerate(keys)}, 0
    for size, above in itertools.pairwise([*sorted(keys), None]):
        assert size is not None
        most = None if above is None else (size + above - (order[above] < order[size])) // 2
        yield Winner(configs[keys[size]], sizes, least, most, size)
        least = (most or 0) + 1


def _bounded(configs: Mapping[str, Config], sizes: Mapping[str, int], place: Place) -> Iterator[Winner]:
    """AITER takes the least M_LEQ that holds, then the greatest M_GEQ, and then `any`."""
    uppers: dict[int, str] = {}
    lowers: dict[int, str] = {}
    for key in configs:
        if bound := re.fullmatch(rf"M_(LEQ|GEQ)_({_SIZE})", key):
            table, size = (uppers if bound[1] == "LEQ" else lowers), int(bound[2])
        elif key in _NAMED_BOUNDS:
            table, size = uppers, _NAMED_BOUNDS[key]
        elif key in ("large_M", "any"):
            table, size = lowers, 1024 if key == "large_M" else -1
        else:
            raise (place / key).fault("among bounds on M, a key must be M_LEQ_<n>, M_GEQ_<n> or any")
        if table.setdefault(size, key) != key:
            raise (place / key).fault(f"gives the same bound as {table[size]}; remove one")
    least = 0
    for most in sorted(uppers):
        yield Winner(configs[uppers[most]], sizes, least, most, most)
        least = most + 1
    for start, end in itertools.pairwise([*sorted(lowers), math.inf]):
        first, last = max(int(start), least), None if end == math.inf else int(end) - 1
        if first < end:
            yield Winner(configs[lowers[int(start)]], sizes, first, last, max(first, 1))
