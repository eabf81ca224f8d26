import io
import json
import os

import pytest

import kernelpick as kp
from kernelpick.cache.bundle import Bundle
from kernelpick.cli import main
from kernelpick.heuristics.storage import load_model
from kernelpick.runtime.winners import Table, read_winners
from kernelpick.variants.descriptors.build import load_engine
from kernelpick.variants.errors import InputError
from kernelpick.variants.expr import evaluate
from kernelpick.variants.expr.parse import MAX_DEPTH
from kernelpick.variants.target import find_target
from support import id_of, launch, toy_descriptors, write_toy

FIELDS = toy_descriptors()["kmd"]["fields"]
SOURCE = toy_descriptors()["ukd"]["kernel_source"]


def nested(depth, operator="+", leaf="$n"):
    for _ in range(depth):
        leaf = {operator: [leaf]}
    return leaf


def doubling(times):
    return {"d0": "n"} | {f"d{step + 1}": f"d{step} + d{step}" for step in range(times)}


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"umd": {"criteria": "n < 9**9**9"}}, r"9 \*\* 387420489 is too large"),
        ({"umd": {"criteria": {"pow": [9, {"pow": [9, 9]}]}}}, "is too large"),
        ({"umd": {"criteria": "(" * 10_000 + "n" + ")" * 10_000}}, "limited to 10,000 characters"),
        ({"umd": {"criteria": nested(MAX_DEPTH + 1)}}, "at most 100 levels"),
        ({"umd": {"provenance": nested(151)}}, "limit is 300 brackets"),
        ({"umd": {"criteria": {"+": [1] * 20_000}}}, "at most 20,000 operations"),
        ({"umd": {"criteria": "0<(" * 60 + "n" + ")<9" * 60}}, "at most 20,000 operations"),
        ({"udd": {"definitions": doubling(60)}}, "definitions.d14: .*at most 20,000 operations"),
        ({"ukd": {"priority": 2**63}}, "priority: Input should be less than"),
        ({"ukd": {"metadata": {"num_warps": 2**63}}}, "64-bit integer"),
        ({"ukd": {"grid_variants": [{}] * 100_001}}, "at most 100000 items"),
        ({"kmd": {"fields": [{"name": f"f{i}", "type": "int"} for i in range(257)]}}, "at most 256 items"),
    ],
    ids=range(12),
)
def test_past_a_limit(tmp_path, changes, words):
    with pytest.raises(InputError, match=words):
        load_engine(write_toy(tmp_path, **changes))


def test_the_deepest_expressions_can_be_picked_with(tmp_path, cli):
    udd = {"launches": [launch(grid={"x": nested(MAX_DEPTH)})]}
    write_toy(tmp_path, umd={"criteria": nested(MAX_DEPTH, "!!")}, udd=udd)
    assert cli("explain", tmp_path, "--target", "gfx942", "-p", "n=64", "--json").json["admitted"] == 3
    assert kp.engine(tmp_path).pick(target="gfx942", n=64).metadata["block"] in (32, 64, 128)


def test_hundreds_of_packs_do_not_nest_their_workspaces(tmp_path):
    toy, own = toy_descriptors(), {"name": "t", "dtype": "fp32", "shape": ["n"]}
    write_toy(tmp_path, udd={"intermediates": [own]})
    (tmp_path / "none.udd.json").write_text(json.dumps(toy["udd"] | {"id": id_of("none")}))
    for number in range(300):
        kernel = toy["ukd"] | {"id": id_of(f"kernel {number}"), "name": "without"}
        pack = {"id": id_of(f"pack {number}"), "dispatch": id_of("none"), "kernelDescriptors": [kernel]}
        (tmp_path / f"{number}.kdp.json").write_text(json.dumps(toy["kdp"] | pack))
    engine = load_engine(tmp_path)
    envs = ({**each.env, "problem.n": 10} for each in engine.expand({})[[0, -1]])
    assert [evaluate(engine.workspace, env) for env in envs] == [0, 40]


def test_huge_files_numbers_and_pipes(tmp_path):
    file = write_toy(tmp_path) / "toy.ukd.json"
    file.write_text("9" * 5000)
    with pytest.raises(InputError, match="must fit in 64 bits"):
        load_engine(tmp_path)
    os.truncate(file, 2**26 + 1)
    with pytest.raises(InputError, match="at most 64 MiB"):
        load_engine(tmp_path)
    file.unlink()
    os.mkfifo(file)
    with pytest.raises(InputError, match="not a plain file"):
        load_engine(tmp_path)


def test_many_fields_lower_the_number_of_points(tmp_path):
    fields = [{"name": f"f{i}", "type": "int", "enum": [0, 1][: 2 if i < 22 else 1]} for i in range(198)]
    with pytest.raises(InputError, match=r"12,582,912 variants \(the limit is 2,000,000\)"):
        load_engine(write_toy(tmp_path, kmd={"fields": FIELDS + fields})).expand({})


@pytest.mark.parametrize(
    "path", ["../outside.py", "/etc/hostname", "link.py", "linked/outside.py", "a/../../b.py", ".."]
)
def test_a_path_cannot_leave_the_folder(tmp_path, path):
    folder = write_toy(tmp_path / "pack", ukd={"kernel_source": SOURCE | {"source": path}})
    (folder / "link.py").symlink_to(tmp_path / "outside.py")
    (folder / "linked").symlink_to(tmp_path)
    with pytest.raises(InputError, match="lies outside"):
        load_engine(folder)
    with pytest.raises(InputError, match=r"host: .* lies outside"):
        load_engine(write_toy(folder, ued={"host": path}))


@pytest.mark.parametrize(
    ("udd", "words"),
    [
        ({"launches": [launch(grid={"x": "n * n * n"})]}, "the grid of 'main'"),
        ({"intermediates": [{"name": "t", "dtype": "fp32", "shape": ["n", "n", "n"]}]}, "the bytes of t"),
    ],
)
def test_sizes_never_wrap(tmp_path, udd, words):
    engine = load_engine(write_toy(tmp_path, udd=udd))
    with pytest.raises(InputError, match=f"{words} .*2\\*\\*53"):
        engine.schedule(engine.expand({})[0], engine.signature.problem({"n": 2**22}), find_target("h100").env)


@pytest.mark.parametrize(
    "text", ["[" * 100_000, '{"format": 1, "x": ' + "[" * 900 + "]" * 900 + "}"], ids=["unparsed", "parsed"]
)
def test_stored_json_that_is_nested_too_deeply_is_damaged(tmp_path, text):
    for name in ("model.json", "bundle.json", "winners.json"):
        (tmp_path / name).write_text(text)
    for read in (load_model, Bundle):
        with pytest.raises(InputError, match="is damaged"):
            read(tmp_path)
    with pytest.warns(kp.KernelpickWarning, match="nested too deeply"):
        assert read_winners(tmp_path / "winners.json") == Table()


def test_an_enum_value_typed_as_a_float_is_the_only_fault(cli, tmp_path):
    fields = [*FIELDS, {"name": "split", "type": "int", "enum": [2, 4.0], "default_value": 4}]
    assert "split is 4.0" in cli("validate", write_toy(tmp_path / "toy", kmd={"fields": fields})).refused()


def test_a_name_that_the_locale_cannot_print_is_escaped(tmp_path, monkeypatch):
    fields = [*FIELDS, {"name": "style", "type": "string", "enum": ["caf\u00e9"]}]
    folder = write_toy(tmp_path / "toy", kmd={"fields": fields})
    monkeypatch.setattr("sys.stdout", out := io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    with pytest.raises(SystemExit, match="0"):
        main(["expand", str(folder)])
    assert rb"caf\xe9" in out.buffer.getvalue()
