import json
from pathlib import Path

import pytest
from hipdnn_toy import hipdnn_descriptors
from json_schemas import schemas

from kernelpick.variants.descriptors.files import read_json
from kernelpick.variants.descriptors.folder import descriptor_files, type_of
from support import toy_descriptors

ROOT = Path(__file__).parents[2]
FOLDER = ROOT / "docs/schemas"


def faults(kind, data):
    schema = json.loads((FOLDER / f"{kind}.schema.json").read_text())
    validator = pytest.importorskip("jsonschema").Draft202012Validator
    return [error.message for error in validator(schema).iter_errors(data)]


def test_the_committed_schemas_are_current():
    """To renew them: python tests/json_schemas.py docs/schemas"""
    assert {file.name: file.read_text() for file in FOLDER.iterdir()} == schemas()


def test_shipped_descriptors_satisfy_them():
    files = list(descriptor_files(ROOT / "packs"))
    assert {type_of(file) for file in files} == set(hipdnn_descriptors())
    assert {file: found for file in files if (found := faults(type_of(file), read_json(file)))} == {}
    for kind, body in hipdnn_descriptors().items():
        assert faults(kind, body | {"$schema": "a", "x-note": 1, "provenance": {}}) == []


def test_they_catch_mistakes():
    toy = toy_descriptors()
    assert "'grid_variant' does not match" in faults("ukd", toy["ukd"] | {"grid_variant": []})[0]
    assert faults("ukd", toy["ukd"] | {"kernel_source": {"kind": "triton", "source": "a.py"}})
    assert faults("kdp", toy["kdp"] | {"kernelDescriptors": [toy["ukd"] | {"priority": "high"}]})
    assert faults("ued", toy["ued"] | {"version": "2.0"})
