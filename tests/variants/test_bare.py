"""A folder of only a KMD and templates."""

import json

import pytest

import kernelpick as kp
from support import toy_descriptors, write_toy

FIELDS = [{"name": "block_n", "type": "int", "enum": [32, 64]}, {"name": "dtype", "type": "string"}]
TEMPLATE = {"id": "0b9d5c14-7e62-4a3f-b8c0-51f4a6d2e987", "metadata": {"dtype": "bf16"}}


@pytest.fixture
def bare(tmp_path):
    def write(**changes):
        write_toy(tmp_path, kmd={"fields": FIELDS}, ukd=TEMPLATE | changes)
        for kind in ("ued", "kdp", "udd", "umd"):
            (tmp_path / f"toy.{kind}.json").unlink()
        return tmp_path

    return write


def test_it_expands_with_the_ids_that_an_engine_would_give(cli, bare):
    assert cli("expand", bare(constraints=["block_n < 64"]), "--json").json == [
        {"id": "40a88150-9882-5483-91ce-5ff6b8def357", "metadata": {"block_n": 32, "dtype": "bf16"}}
    ]
    assert len(kp.engine(bare()).variants("gfx942")) == 2


def test_it_is_validated_whole_from_any_of_its_files(cli, bare):
    ran = cli("validate", bare())
    assert ran.code == 0 and "not compiled or run" in ran.out
    folder = bare(enum={"block_m": [16]})
    for path in (folder, folder / "toy.ukd.json", folder / "toy.kmd.json"):
        assert "did you mean 'block_n'?" in cli("validate", path).err


def test_picking_says_what_is_missing(cli, bare):
    assert "add a *.ued.json" in cli("explain", bare(), "--target", "h100").refused()


def test_two_templates_may_not_share_an_id(cli, bare):
    twin = toy_descriptors()["ukd"] | TEMPLATE | {"arch": ["gfx942"]}
    (bare() / "twin.ukd.json").write_text(json.dumps(twin))
    assert "has the same id" in cli("expand", bare()).refused()
