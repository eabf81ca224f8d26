import json
import shutil

import pytest

from kernelpick.runtime.registry import shipped
from support import KERNELS, id_of, launch, toy_descriptors, write_toy

TOY = toy_descriptors()
SOURCE = TOY["ukd"]["kernel_source"]
FLYDSL = """
import flydsl.compiler as flyc
import flydsl.expr as fx

@flyc.kernel
def inner(x): ...

@flyc.jit
def scale(x: fx.Tensor, out: fx.Tensor, n: fx.Int32, BLOCK: fx.Constexpr[int], stream: fx.Stream): ...
"""


@pytest.fixture
def found(cli):
    """Each finding of one kind, as the file's name, the path and the message."""

    def run(path, kind="faults"):
        ran = cli("validate", path, "--json")
        report = json.loads(ran.out)
        assert (ran.code, report["valid"], ran.err) == ((2, False, "") if report["faults"] else (0, True, ""))
        return [
            f"{each['file'].rpartition('/')[2]}: {each['path']}: {each['message']}" for each in report[kind]
        ]

    return run


def assert_begin(lines, beginnings):
    assert [line[: len(start)] for line, start in zip(lines, beginnings, strict=True)] == beginnings


def kernel(decorators="@triton.jit", extra="", after=""):
    return f"import triton\n{decorators}\ndef scale(x, out, n, BLOCK{extra}): ...\n{after}"


def test_the_shipped_engines_pass_by_name_and_by_folder(cli):
    report = cli("validate", *shipped(), "--json").json
    engines, functions = report["engines"], [each["name"] for each in report["functions"]]
    described = [f"kernelpick:{name}" for name in shipped() if name not in functions]
    assert [each["name"] for each in engines] == described
    assert all(each["runnable"] and each["variants"] for each in engines)
    assert cli("validate", shipped()["gemm"].parent, "--json").json["engines"] == engines


def test_a_sound_folder_without_running_its_python(cli, tmp_path):
    poison = "raise SystemExit(9)\n"
    write_toy(
        tmp_path, kernels=poison + KERNELS, host=poison, helpers=poison, ukd={"$schema": "ukd.schema.json"}
    )
    assert cli("validate", tmp_path) == (
        0,
        "test:scale: 1 pack, 1 template, 3 variants\nNo faults in 6 descriptors.\n",
        "",
    )


def test_all_faults_at_once(cli, found, tmp_path):
    write_toy(
        tmp_path,
        ued={"host": "hosts.py", "knobs": ["blok"]},
        kdp={"matchers": [id_of("umd"), id_of("udd")], "arhc": []},
        umd={"criteria": "blok <= m"},
        udd={
            "launches": [
                launch(args={"x": "x", "out": "outt"}, constants={"BLOK": 1}, options={"num_warp": 1})
            ]
        },
        ukd={
            "priority": "high",
            "enum": {"num_warps": ["a"]},
            "grid_variant": [{"block": 48}, {"blocks": 1}],
        },
    )
    wanted = [
        "toy.kdp.json: arhc: unknown key 'arhc'; did you mean 'arch'?",
        f"toy.kdp.json: matchers[1]: no *.umd.json under {tmp_path} has the id {id_of('udd')}; that is",
        "toy.udd.json: launches[0].args.out: 'outt' cannot be read here; did you mean 'out'?",
        "toy.udd.json: launches[0].constants.BLOK: kernels.py:scale has no parameter 'BLOK'; did you",
        "toy.udd.json: launches[0].options.num_warp: unknown option 'num_warp'; did you mean 'num_warps'?",
        "toy.ued.json: knobs[0]: 'blok' is not a field; did you mean 'block'?",
        f"toy.ued.json: host: there is no file {tmp_path}/hosts.py; did you mean 'host.py'?",
        "toy.ukd.json: grid_variant: unknown key 'grid_variant'; did you mean 'grid_variants'?",
        "toy.ukd.json: priority: Input should be a valid integer",
        "toy.ukd.json: enum.num_warps: num_warps is 'a'; it must be a 64-bit integer",
        "toy.ukd.json: grid_variants[0].block: block is 48; it must be one of 32, 64, 128",
        "toy.ukd.json: grid_variants[1].blocks: 'blocks' is not a field; did you mean 'block'?",
        "toy.umd.json: criteria: 'blok' cannot be read here; did you mean 'block'?",
        "toy.umd.json: criteria: 'm' cannot be read here",
    ]
    assert_begin(found(tmp_path), wanted)
    ran = cli("validate", tmp_path)
    assert (ran.code, ran.out, len(ran.err.splitlines())) == (2, "", len(wanted))


@pytest.mark.parametrize(
    ("changes", "fault"),
    [
        ({"kdp": {"matchers": []}}, "toy.umd.json: id: no pack uses this matcher"),
        (
            {"ukd": {"kernel_source": SOURCE | {"source": "kernel.py"}}},
            "kernel.py; did you mean 'kernels.py'?",
        ),
        (
            {"ukd": {"kernel_source": SOURCE | {"entry": "scal"}}},
            "entry: kernels.py has no 'scal'; did you mean 'scale'?",
        ),
        ({"ukd": {"kernel_source": SOURCE | {"kind": "flydsl"}}}, "its 'kind' is 'triton'"),
        ({"ukd": {"kernel_source": SOURCE | {"kind": "trition"}}}, "did you mean 'triton'?"),
        ({"ukd": {"constraints": ["block > 128"]}}, "constraints: no variant is left of 3;"),
        ({"ukd": {"constraints": ["block"]}}, "gives true or false"),
        (
            {"ukd": {"constraints": ["block > 2 * device.cu_count"], "arch": ["gfx942"]}},
            "on any known target",
        ),
        (
            {"ukd": {"version": "1.3", "novelty": 1}},
            "version: this kernelpick reads format 1.0 to 1.2, not 1.3",
        ),
        ({"ukd": {"provenance": {"time": [float("inf")]}}}, "provenance.time[0]: a number must be finite"),
        ({"ukd": {"metadata": {"num_warps": float("nan")}}}, "metadata.num_warps: a number must be finite"),
        ({"kmd": {"fields": 3}}, "toy.kmd.json: fields: Input should be a valid list"),
        ({"kdp": {"engine": 3}}, "toy.kdp.json: engine: UUID input should be"),
        (
            {"ued": {"sort_kernel_catalog": {"default": id_of("uhd")}}},
            "sort_kernel_catalog.default: no *.uhd.json",
        ),
        ({"kernels": "def scale(:"}, "kernel_source.source: kernels.py, line 1"),
        ({"kernels": kernel("")}, "scale must be a @triton.jit function"),
        ({"kernels": kernel(after="from . import helper")}, "imports 'helper', which is absent"),
        (
            {"kernels": kernel("@triton.autotune(configs=C, key=[])\n@triton.jit", ", EVEN")},
            "parameter 'EVEN'",
        ),
        ({"kernels": kernel("@triton.heuristics({'ODD': f})\n@triton.jit", ", EVEN")}, "parameter 'EVEN'"),
        (
            {
                "kernels": "from .helpers import times as scale",
                "udd": {"launches": [launch(args={}, constants={})]},
            },
            "'values'",
        ),
        (
            {"kernels": FLYDSL, "ukd": {"kernel_source": SOURCE | {"kind": "flydsl", "entry": "inner"}}},
            "@flyc.jit",
        ),
    ],
    ids=range(21),
)
def test_one_mistake_gives_one_fault(found, tmp_path, changes, fault):
    (line,) = found(write_toy(tmp_path, **changes))
    assert fault in line


@pytest.mark.parametrize(
    "changes",
    [
        {"kernels": kernel(extra=", EVEN=True, *, ODD=1")},
        {"kernels": kernel("@triton.heuristics({'EVEN': lambda args: 1})\n@triton.jit", ", EVEN")},
        {"kernels": kernel("H = dict(EVEN=f)\n@triton.heuristics(values=H)\n@triton.jit()", ", EVEN")},
        {
            "kernels": kernel(
                "from triton import jit as j\n@j", ", EVEN", "scale = triton.heuristics({'EVEN': f})(\nscale)"
            )
        },
        {"kernels": "import triton\nif True:\n    @triton.jit\n    def scale(x, out, n, BLOCK): ..."},
        {"kernels": FLYDSL, "ukd": {"kernel_source": SOURCE | {"kind": "flydsl"}}},
        {"ukd": {"constraints": ["device.vendor == 'nvidia'", "compiler.triton[0] > 90"]}},
    ],
    ids=range(7),
)
def test_what_is_no_fault(found, tmp_path, changes):
    assert found(write_toy(tmp_path, **changes)) + found(tmp_path, "notes") == []


@pytest.mark.parametrize(
    ("kernels", "note"),
    [
        ("scale = make()", "scale is made when kernels.py runs"),
        (kernel("@triton.heuristics(table())\n@triton.jit", ", EVEN"), "can fill its parameter 'EVEN'"),
    ],
)
def test_what_syntax_cannot_tell_is_a_note(found, tmp_path, kernels, note):
    assert found(write_toy(tmp_path, kernels=kernels)) == []
    assert note in found(tmp_path, "notes")[0]


def test_strays_repeats_and_broken_files(found, tmp_path):
    write_toy(tmp_path)
    for kind in ("ukd", "udd", "kmd"):
        (tmp_path / f"stray.{kind}.json").write_text(json.dumps(TOY[kind] | {"id": id_of("stray")}))
    (tmp_path / "twin.umd.json").write_text(json.dumps(TOY["umd"] | {"name": "twin"}))
    (tmp_path / "toy.udd.json").write_text(json.dumps(TOY["udd"]).replace('"n": "n"', '"n": 1, "n": "n"'))
    (tmp_path / "toy.ukd.json").write_text(json.dumps(TOY["ukd"])[:-1] + ",}")
    (tmp_path / "loud.UKD.json").write_text("")
    assert_begin(
        found(tmp_path),
        [
            "stray.kmd.json: id: no engine uses these fields",
            "stray.udd.json: id: no pack uses this dispatch",
            "stray.ukd.json: id: no pack lists this kernel",
            "toy.udd.json: launches[0].args: the key 'n' appears twice",
            "toy.ukd.json: : line 1",
            f"twin.umd.json: id: {tmp_path}/toy.umd.json has the same id",
        ],
    )
    assert_begin(found(tmp_path, "notes")[1:], ["loud.UKD.json: : is not read"])


def test_hipdnn_kernels_must_differ(found, tmp_path):
    plain = {"kernel_source": {"kind": "hsaco", "file": "a.hsaco", "symbol": "a"}, "metadata": {"block": 32}}
    twin = TOY["ukd"] | plain | {"id": id_of("twin")}
    (line,) = found(write_toy(tmp_path, ukd=plain, kdp={"kernelDescriptors": [id_of("ukd"), twin]}))
    assert "kernelDescriptors[1].metadata" in line and "has the same values" in line


def test_heuristics(found, tmp_path):
    uhd = {"version": "1.0", "id": id_of("uhd"), "name": "h", "adapter": "tree_data", "objective": "max"}
    uhd |= {"tree_data": {"artifact": "../model.bin"}, "features_signature": ["$kernel.block", {"log": 1}]}
    uhd |= {
        "features_hash": "sha256:" + "0" * 16,
        "trained_against": {"kmd": {"id": id_of("kmd"), "revision": "2.0"}},
    }
    (write_toy(tmp_path) / "a.uhd.json").write_text(json.dumps(uhd))
    wanted = [
        "features_signature[1]: unknown operator",
        "features_hash: the features hash to",
        "tree_data.artifact",
    ]
    assert_begin(found(tmp_path), [f"a.uhd.json: {each}" for each in wanted])
    assert "stale" in found(tmp_path, "notes")[0]


def test_a_damaged_model(found, tmp_path):
    shutil.copytree(shipped()["gemm"] / "models", write_toy(tmp_path) / "models")
    (tmp_path / "models/sm_90/ranker.npz").write_bytes(b"")
    (line,) = found(tmp_path)
    assert "ranker.npz is damaged" in line


def test_paths_of_each_kind(cli, found, tmp_path):
    write_toy(tmp_path / "all/a")
    write_toy(tmp_path / "all/b", ukd={"kernel_source": SOURCE | {"source": "../a/kernels.py"}})
    for path in ("all", "all/b", "all/b/toy.kdp.json"):
        (line,) = found(tmp_path / path)
        assert "lies outside" in line
    lone = tmp_path / "lone.ukd.json"
    lone.write_text(json.dumps(TOY["ukd"]))
    assert cli("validate", lone, tmp_path / "all/a", "--json").json["files"] == 7
    (tmp_path / "empty").mkdir()
    assert "holds no descriptors" in cli("validate", tmp_path / "empty").refused()
    assert "not a descriptor" in cli("validate", tmp_path / "all/a/host.py").refused()
    assert "did you mean 'gemm'?" in cli("validate", "gem").refused()


def test_a_misspelt_word_hides_no_other_fault(found, tmp_path):
    x, out = TOY["ued"]["tensors"]
    write_toy(
        tmp_path,
        ued={"tensors": [x, out | {"access": "writ"}]},
        kmd={"fields": [TOY["kmd"]["fields"][0] | {"type": "integer"}, TOY["kmd"]["fields"][1]]},
        umd={"scope": "Kernel", "criteria": "blok <= n"},
        udd={"launches": [launch(constants={})]},
    )
    assert_begin(
        found(tmp_path),
        [
            "toy.kmd.json: fields[0].type: 'integer' is not allowed here; did you mean 'int'?",
            "toy.udd.json: launches[0]: nothing fills the parameter 'BLOCK'",
            "toy.ued.json: tensors[1].access: 'writ' is not allowed here; did you mean 'write'?",
            "toy.umd.json: scope: 'Kernel' is not allowed here",
            "toy.umd.json: criteria: 'blok' cannot be read here; did you mean 'block'?",
        ],
    )


@pytest.mark.parametrize("kind", ["ued", "kmd", "kdp", "udd"])
def test_an_unreadable_file_hides_no_missing_entry_and_gives_a_note(found, tmp_path, kind):
    file = write_toy(tmp_path, ukd={"kernel_source": SOURCE | {"entry": "scal"}}) / f"toy.{kind}.json"
    file.write_text(file.read_text()[:-1])
    assert_begin(found(tmp_path), [f"{file.name}: : line", "toy.ukd.json: kernel_source.entry: kernels.py"])
    assert "may hide other faults" in found(tmp_path, "notes")[0]


def test_a_misspelt_word_under_an_older_key_is_reported(found, tmp_path):
    uhd = {"version": "1.0", "id": id_of("uhd"), "name": "old", "kind": "nativ", "payload": "score"}
    (tmp_path / "old.uhd.json").write_text(json.dumps(uhd))
    assert any("did you mean" in each for each in found(tmp_path))


@pytest.mark.parametrize("name", ["model.json", "shortlist.json", "ranker.npz"])
def test_a_model_that_lacks_a_file_is_a_fault_and_not_one_of_hipdnns(found, tmp_path, name):
    model = shutil.copytree(shipped()["gemm"] / "models" / "sm_90", tmp_path / "model")
    (model / name).unlink()
    (fault,) = found(model)
    assert name in fault and found(model, "not_runnable") == []


@pytest.mark.parametrize(
    ("options", "kdp", "named"),
    [
        ({"waves_per_eu": 2}, {}, True),
        ({"maxnreg": "64 if block > 64 else None"}, {}, True),
        ({"banana": 1}, {"arch": ["sm_90"]}, True),
        ({"waves_per_eu": 2}, {"arch": ["gfx942"]}, False),
        ({"waves_per_eu": "2 if device.vendor == 'amd' else None"}, {}, False),
    ],
)
def test_an_option_that_a_target_lacks_is_named(found, tmp_path, options, kdp, named):
    write_toy(tmp_path, udd={"launches": [launch(options=options)]}, kdp=kdp)
    assert found(tmp_path) == []
    (option,) = options
    assert [f"no option {option!r}" in each for each in found(tmp_path, "notes")] == [True] * named
