"""The toy engine in hipDNN's own dialect: a graph pattern, JSON expressions and a declarative launch."""

import json

from support import HELPERS, KERNELS, id_of, toy_descriptors

NODE = {
    "kind": "op",
    "id": "scale",
    "op": "pointwise",
    "operands": {"in_0": "$x"},
    "results": {"out_0": "$out"},
}
HSACO = {"kind": "hsaco", "file": "scale.hsaco", "symbol": "scale"}


def pointer(name):
    return {"name": name, "kind": "pointer", "source": {"from": "tensor", "ref": f"${name}"}}


def scalar(name, expr, type="i32"):
    return {"name": name, "kind": "scalar", "type": type, "source": {"from": "expr", "expr": expr}}


ARGUMENTS = [
    pointer("x"),
    pointer("out"),
    {"name": "n", "kind": "scalar", "type": "i32", "source": {"from": "dim", "ref": "$x", "axis": 0}},
    scalar("BLOCK", "$kernel.block"),
]


def hipdnn_descriptors():
    own = toy_descriptors()
    bodies = {
        "ued": {
            "name": "test:scale",
            "metadata": id_of("kmd"),
            "graph_match": {"nodes": [NODE]},
            "knobs": ["block"],
        },
        "kmd": {
            "fields": [
                {"name": "block", "type": "int", "enum": [64, 128]},
                {"name": "dtype", "type": "string"},
            ]
        },
        "umd": {
            "name": "the dtype is the graph's",
            "scope": "kernel",
            "criteria": {"and": [{"==": ["$x.dtype", "$kernel.dtype"]}, "$x.packed"]},
        },
        "udd": {
            "grid": {"x": {"ceil_div": ["$x.dims[0]", "$kernel.block"]}, "y": 1, "z": 1},
            "block": {"x": "$kernel.block", "y": 1, "z": 1},
            "args_signature": ARGUMENTS,
        },
        "ukd": own["ukd"] | {"enum": {"dtype": ["FLOAT", "HALF"]}},
        "kdp": own["kdp"],
        "uhd": {"adapter": "native", "native": {"symbol": "test.score"}, "objective": "max"},
    }
    whole = {
        kind: {"version": "1.0", "id": id_of(kind), "name": "toy"} | body for kind, body in bodies.items()
    }
    return json.loads(json.dumps(whole))


def write_hipdnn(folder, kernels=KERNELS, **changes):
    """`ukd={...}` and the like are merged into that descriptor, and a null removes its key."""
    folder.mkdir(parents=True, exist_ok=True)
    for kind, body in hipdnn_descriptors().items():
        merged = {key: value for key, value in (body | changes.get(kind, {})).items() if value is not None}
        (folder / f"toy.{kind}.json").write_text(json.dumps(merged))
    (folder / "kernels.py").write_text(kernels)
    (folder / "helpers.py").write_text(HELPERS)
    return folder
