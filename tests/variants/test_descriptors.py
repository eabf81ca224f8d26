import json

import pytest

from kernelpick.variants.descriptors.build import load_engine
from kernelpick.variants.errors import InputError
from support import id_of, launch, toy_descriptors, write_toy

SOURCE = {"kind": "triton", "source": "kernels.py", "entry": "scale"}


@pytest.mark.parametrize(
    ("kind", "change", "words"),
    [
        ("ukd", {"grid_variant": []}, "unknown key 'grid_variant'; did you mean 'grid_variants'?"),
        ("ukd", {"version": "2.0"}, "version: this kernelpick reads format 1.0 to 1.2, not 2.0"),
        ("ukd", {"id": "seven"}, "id: Input should be a valid UUID"),
        ("ukd", {"priority": "high"}, 'priority: Input should be a valid integer; found "high"'),
        ("ukd", {"metadata": {"blok": 32}}, "metadata.blok: 'blok' is not a field; did you mean 'block'?"),
        (
            "ukd",
            {"grid_variants": [{}, {"block": 48}]},
            "grid_variants[1].block: block is 48; it must be one of 32, 64",
        ),
        (
            "ukd",
            {"enum": {"num_warps": [True]}},
            "enum.num_warps: num_warps is True; it must be a 64-bit integer",
        ),
        ("ukd", {"enum": {"num_warps": []}}, "enum.num_warps: List should have at least 1 item"),
        ("ukd", {"fields": []}, "the field 'block' has no value"),
        ("ukd", {"constraints": ["block <"]}, "constraints[0]: cannot read the expression 'block <'"),
        ("ukd", {"constraints": ["n > 3"]}, "constraints[0]: 'n' cannot be read here"),
        (
            "ukd",
            {"kernel_source": SOURCE | {"source": "../x.py"}},
            "kernel_source.source: '../x.py' lies outside",
        ),
        (
            "ukd",
            {"kernel_source": None, "sources": {"other": SOURCE}},
            "sources: must name the dispatch's launches",
        ),
        ("kdp", {"matchers": [id_of("nothing")]}, "matchers[0]: no *.umd.json"),
        ("kdp", {"kernelDescriptors": [id_of("ukd")] * 2}, "already lists the kernel"),
        ("kdp", {"kernelDescriptors": [{"version": "1.0"}]}, "kernelDescriptors[0].id: this key is required"),
        ("umd", {"scope": "graph"}, "criteria: 'block' cannot be read here"),
        ("umd", {"criteria": "device.cu_cont > 1"}, "did you mean 'device.cu_count'?"),
        ("udd", {"launches": [launch(grid={"x": "m"})]}, "launches[0].grid.x: 'm' cannot be read here"),
        ("udd", {"launches": [launch(), launch()]}, "launches[1].name: the name 'main' is already in use"),
        (
            "kmd",
            {"fields": [{"name": "a", "type": "int", "enum": [1], "default_value": 2}]},
            "default_value: a is 2",
        ),
        ("udd", {"definitions": {"a": "b", "b": 1}}, "definitions.a: 'b' cannot be read here"),
        ("udd", {"definitions": {"block": 1}}, "definitions.block: the name 'block' is already in use"),
        ("ued", {"name": "scale"}, "name: String should match"),
    ],
)
def test_a_fault_names_the_file_the_place_and_the_cause(tmp_path, kind, change, words):
    with pytest.raises(InputError) as error:
        load_engine(write_toy(tmp_path, **{kind: change}))
    assert str(error.value).startswith(str(tmp_path / f"toy.{kind}.json"))
    assert words in str(error.value)


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b'{\n /* a\n b */ "id": 1,\n}', "line 4, column 1: .*remove the comma|line 3, column 14"),
        (b'{"id": 1, "id": 2}', "'id' appears twice"),
        (b"[]", "should be an object"),
        (b"", "the file is empty"),
        (b'{"name": "\xe9"}', "UTF-8"),
        (b"[" * 100_000, "nested too deeply"),
    ],
    ids=range(6),
)
def test_broken_json(tmp_path, data, words):
    (write_toy(tmp_path) / "toy.ukd.json").write_bytes(data)
    with pytest.raises(InputError, match=f"toy.ukd.json: .*({words})"):
        load_engine(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_comments_marks_and_windows_line_ends(tmp_path, encoding):
    file = write_toy(tmp_path, ukd={"name": "a // b", "x-note": 1, "provenance": {}}) / "toy.ukd.json"
    text = f"// one\n{file.read_text()} /* two */".replace("\n", "\r\n")
    file.write_bytes(text.encode(encoding))
    assert load_engine(tmp_path).templates[0].name == "a // b"


def test_a_name_in_two_scopes_must_be_qualified(tmp_path):
    problem = [{"name": "n", "type": "int"}, {"name": "block", "type": "int"}]
    with pytest.raises(InputError, match=r"write kernel\.block or problem\.block"):
        load_engine(write_toy(tmp_path, ued={"problem": problem}))


def test_a_folder_needs_one_engine(tmp_path):
    with pytest.raises(InputError, match="holds no engine"):
        load_engine(tmp_path)


def test_loading_runs_none_of_the_packs_python(tmp_path):
    poison = "raise SystemExit"
    assert len(load_engine(write_toy(tmp_path, kernels=poison, host=poison)).expand({})) == 3


def test_definitions_stand_in_later_expressions(tmp_path):
    udd = {"definitions": {"tiles": "ceil_div(n, block)", "twice": "2 * tiles"}}
    engine = load_engine(write_toy(tmp_path, udd=udd | {"launches": [launch(grid={"x": "twice + 1"})]}))
    (only,), _ = engine.schedule(engine.expand({})[0], engine.signature.problem({"n": 100}), {})
    assert only.grid == (9, 1, 1)


def test_a_bare_row_finds_a_pack_that_always_runs(tmp_path):
    toy = toy_descriptors()
    kernel = toy["ukd"] | {"id": id_of("other"), "name": "other"}
    pack = toy["kdp"] | {"id": id_of("first"), "runs": "when_named", "kernelDescriptors": [kernel]}
    (write_toy(tmp_path) / "a.kdp.json").write_text(json.dumps(pack))
    assert load_engine(tmp_path).find({"block": 32}, {}).template.name == "toy"
