"""Boosted trees in hipDNN's `tree_data` format, which is a FlatBuffer."""

import struct
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

IDENTIFIER = b"HGBM"
LEAF = -1
_SLOT = 8  # bytes for each field of a table, so that every scalar is aligned


class Tree(NamedTuple):
    """An entry for each node, the root first. A row goes left where its feature is at most the threshold."""

    feature: NDArray[np.int32]
    threshold: NDArray[np.float64]
    left: NDArray[np.int32]  # LEAF for a leaf
    right: NDArray[np.int32]
    value: NDArray[np.float64]


def encode(trees: Sequence[Tree], base: float, features: int, features_hash: str, arch: str) -> bytes:
    """A row's score is `base` plus its leaf's value in each tree."""
    # By the slots of `GbdtTree` and `GbdtModel` in hipDNN's gbdt_model.fbs. Slots 5 and 6 of a tree say, for
    # each node, that a missing value goes left and that the test is `<=`.
    tables = [dict(enumerate([*tree, *np.ones((2, len(tree.left)), dtype=bool)])) for tree in trees]
    model = {
        0: tables,
        1: np.int32(features),
        2: features_hash,
        3: np.float64(base),
        5: "kernelpick",
        9: [arch],
    }
    out = bytearray(4) + IDENTIFIER
    _link(out, 0, model)
    return bytes(out)


def _link(out: bytearray, at: int, value: Any) -> None:
    """Append a table, vector or string, and store its offset at `at`."""
    start = _table(out, value) if isinstance(value, Mapping) else _vector(out, value)
    struct.pack_into("<I", out, at, start - at)


def _table(out: bytearray, fields: Mapping[int, Any]) -> int:
    places = {slot: _SLOT * (1 + order) for order, slot in enumerate(fields)}
    size, slots = _SLOT * (1 + len(fields)), max(fields) + 1
    vtable = _align(out, 0)
    out += struct.pack(f"<{2 + slots}H", 4 + 2 * slots, size, *(places.get(each, 0) for each in range(slots)))
    start = _align(out, 0)
    out += struct.pack("<i", start - vtable).ljust(size, b"\0")
    for slot, value in fields.items():
        if isinstance(value, np.generic):
            out[start + places[slot] : start + places[slot] + value.itemsize] = value.tobytes()
        else:
            _link(out, start + places[slot], value)
    return start


def _vector(out: bytearray, items: Any) -> int:
    start = _align(out, 4)  # the items follow a length of four bytes
    if isinstance(items, str):
        out += struct.pack("<I", len(items.encode())) + items.encode() + b"\0"
    elif isinstance(items, np.ndarray):
        out += struct.pack("<I", len(items)) + items.tobytes()
    else:
        out += struct.pack("<I", len(items)) + bytes(4 * len(items))
        for place, item in enumerate(items):
            _link(out, start + 4 + 4 * place, item)
    return start


def _align(out: bytearray, ahead: int) -> int:
    """Pad so that `ahead` more bytes end on a multiple of eight."""
    out += bytes(-(len(out) + ahead) % 8)
    return len(out)
