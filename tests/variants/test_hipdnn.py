import json
import shutil
from pathlib import Path

import pytest
import torch
from hipdnn_toy import ARGUMENTS, HSACO, NODE, hipdnn_descriptors, scalar, write_hipdnn

import kernelpick as kp
from kernelpick.heuristics.storage import features_hash
from kernelpick.variants.descriptors.build import load_engine
from kernelpick.variants.errors import InputError, NoVariantError
from kernelpick.variants.expr import evaluate
from kernelpick.variants.problem import Layout
from kernelpick.variants.target import find_target
from support import id_of, write_toy

REAL = Path(__file__).parents[3] / "shared/data/hipdnn_descriptors"
real = pytest.mark.skipif(not REAL.is_dir(), reason="needs hipDNN's own descriptors")
NATIVE_UDD = {"dispatch_symbol": "test.dispatch", "grid": None, "block": None, "args_signature": None}


def sizes(n=256, dtype="fp32"):
    return {"x_dims": [n], "x_dtype": dtype, "out_dims": [n], "out_dtype": dtype}


@real
@pytest.mark.parametrize(
    ("name", "count", "need"),
    [
        ("conv_fwd_declarative", 3, "hipkernel.conv_fwd.kernel_match"),
        ("triton_rmsnorm", 8, "rmsnorm_f16_bn1024.hsaco"),
        ("two_stage_multi_launch", 1, "hipkernel.test.multi_launch.dispatch"),
    ],
)
def test_real_sets_validate_expand_and_say_what_they_need(cli, name, count, need):
    report = cli("validate", REAL / name, "--json").json
    assert (report["engines"][0]["variants"], report["engines"][0]["runnable"]) == (count, False)
    assert any(need in each["message"] for each in report["not_runnable"])
    ids = [each["id"] for each in cli("expand", REAL / name, "--target", "gfx942", "--json").json]
    text = "".join(file.read_text() for file in (REAL / name).rglob("*.json"))
    assert len(ids) == count and all(each in text for each in ids)
    assert need in cli("explain", REAL / name, "--target", "gfx942", "-p", "m=4").refused()


@real
def test_a_real_tree_and_its_trained_models_hashes(cli):
    report = cli("validate", REAL, "--json").json
    assert (report["files"], len(report["engines"])) == (28, 3)
    assert "no engine" in cli("validate", REAL / "trained_uhd_only").out


def test_features_hash():
    assert features_hash(["$kernel.block_n", {"log2": ["$q.dims[2]"]}]) == "sha256:fc81b7201ca7fba6"


def test_a_declarative_engine_with_a_triton_kernel_runs(tmp_path, device):
    x, out = torch.arange(200.0, device=device), torch.zeros(200, device=device)
    kp.engine(write_hipdnn(tmp_path))(x, out)
    assert torch.equal(out, 2 * x)


def test_criteria_see_hipdnns_dtypes_and_a_block_gives_the_warps(tmp_path, cli):
    problem = "x_dims=[300],x_dtype=fp16,out_dims=[300],out_dtype=fp16"
    found = cli("explain", write_hipdnn(tmp_path), "--target", "gfx942", "-p", problem, "--json").json
    assert found["winner"]["metadata"]["dtype"] == "HALF"
    arguments = [*ARGUMENTS, scalar("alpha", {"/": [4, 2]}, "f32"), {"name": "scratch", "kind": "workspace"}]
    udd = {"args_signature": arguments, "workspace_bytes": {"*": ["$x.dims[0]", 4]}}
    engine = load_engine(write_hipdnn(tmp_path, udd=udd))
    variant = engine.find({"block": 128, "dtype": "FLOAT"}, {})
    (launch,), workspace = engine.schedule(
        variant, engine.signature.problem(sizes(300)), find_target("gfx942").env
    )
    assert (launch.grid, launch.options, workspace) == ((3, 1, 1), {"num_warps": 2}, 1200)
    assert (repr(launch.args["alpha"]), launch.args["n"], launch.args["scratch"].offset) == ("2.0", 300, 0)


def test_a_value_out_of_its_range_removes_the_variant(tmp_path):
    with pytest.raises(NoVariantError, match="the argument n is a whole number from -2147483648"):
        kp.engine(write_hipdnn(tmp_path)).pick(target="gfx942", **sizes(2**31))


@pytest.mark.parametrize(
    ("criteria", "holds"),
    [
        ({"==": ["$x.stride_order", "nhwc"]}, True),
        ({"in": ["$x.stride_order", ["nchw", [0, 1, 2, 3]]]}, False),
        ({"==": ["$x.stride_order[1]", 0]}, True),
        ({"and": ["$x.packed", {"!": "$x.virtual"}, {"==": ["$graph.node_count", 1]}]}, True),
        ({"not_present": ["$bias", "$bias.dtype", "$x.dims[4]", "$device.memory_bus_width"]}, True),
        ({"==": ["$x", "$out.uid"]}, False),
        ({"==": ["$x.dtype", "BFLOAT16"]}, True),
        ({">": ["$scale.alpha", 1]}, True),
    ],
    ids=range(8),
)
def test_what_a_pattern_binds(tmp_path, criteria, holds):
    node = NODE | {"operands": {"in_0": "$x", "in_1": "$bias?"}}
    ued = {"graph_match": {"nodes": [node]}, "problem": [{"name": "alpha", "type": "float"}]}
    engine = load_engine(write_hipdnn(tmp_path, ued=ued, umd={"criteria": criteria}))
    layout = Layout.of(torch.empty(2, 3, 4, 5, dtype=torch.bfloat16, memory_format=torch.channels_last))
    problem = engine.signature.problem({"alpha": 2}, {"x": layout, "out": layout})
    assert evaluate(engine.packs[0].matchers[0].criteria, problem.env) is holds


@pytest.mark.parametrize(
    ("strides", "order"),
    [((1, 1, 1, 1), (3, 2, 1, 0)), ((8, 1, 4), (2, 0, 1)), ((12, 1, 3, 1), (3, 0, 2, 1)), ((1, 5), (0, 1))],
)
def test_stride_order(strides, order):
    assert Layout("fp16", (1,) * len(strides), strides, True, True).stride_order == order


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"ued": {"graph_match": {"native": "test.match"}}}, "the C++ graph matcher test.match"),
        ({"ued": {"graph_match": {"nodes": [NODE, NODE | {"id": "b"}]}}}, "the graph of 2 nodes (scale, b)"),
        ({"umd": {"criteria": {">": ["$scale.alpha", 1]}}}, "the node attribute scale.alpha"),
        ({"umd": {"criteria": None, "match_symbol": "test.fits"}}, "the C++ matcher test.fits"),
        ({"udd": NATIVE_UDD}, "the C++ dispatch test.dispatch"),
        ({"ukd": {"kernel_source": HSACO}}, "the prebuilt code object scale.hsaco"),
        (
            {"ukd": {"kernel_source": {"kind": "rocke", "source": "a.py", "builder": "b", "spec": {}}}},
            "rocKE",
        ),
        (
            {
                "ukd": {
                    "kernel_source": {"kind": "embedded_source", "source_file": "a.cpp", "entry_point": "f"}
                }
            },
            "the embedded HIP source a.cpp (f)",
        ),
    ],
    ids=range(8),
)
def test_what_needs_hipdnn_loads_and_is_refused_by_name(tmp_path, cli, changes, named):
    engine = kp.engine(write_hipdnn(tmp_path, **changes))
    assert len(engine.variants("gfx942")) == 4
    assert named in cli("validate", tmp_path).out
    x = torch.zeros(64)
    for ask in (
        lambda: engine.pick(target="gfx942", m=1),
        lambda: engine.plan(x, x),
        lambda: engine(x, out=x),
    ):
        with pytest.raises(InputError, match="not runnable here") as error:
            ask()
        assert named in str(error.value)


def test_the_rest_of_an_engine_runs_beside_a_prebuilt_kernel(tmp_path):
    prebuilt = {"version": "1.0", "id": id_of("prebuilt"), "name": "prebuilt", "priority": 9}
    prebuilt |= {"kernel_source": HSACO, "metadata": {"block": 64, "dtype": "FLOAT"}}
    engine = kp.engine(write_hipdnn(tmp_path, kdp={"kernelDescriptors": [prebuilt, id_of("ukd")]}))
    assert engine.pick(target="gfx942", knobs={"block": 64}, **sizes()).template.name == "toy"
    with pytest.raises(NoVariantError, match=r"only hipDNN can run the prebuilt code object scale\.hsaco"):
        engine.pick(target="gfx942", variant=id_of("prebuilt"), **sizes())


def test_older_spellings(tmp_path, cli):
    old = {"adapter": None, "native": None, "objective": None, "kind": "native", "payload": "old.score"}
    ued = {"heuristic": id_of("uhd"), "predict_engine_tflops": {"gfx942": id_of("uhd")}}
    write_hipdnn(tmp_path, ued=ued, uhd=old, kmd={"schema": "hipdnn.kmd/v1", "version": None})
    assert cli("validate", tmp_path, "--json").json["valid"]
    with pytest.warns(kp.KernelpickWarning, match=r"C\+\+ scorer old.score"):
        assert kp.engine(tmp_path).pick(target="gfx942", **sizes()).metadata["dtype"] == "FLOAT"


def test_a_packaged_kernel_keeps_one_id_across_archs(tmp_path):
    source = {"kind": "kpack", "library": "../a.kpack", "toc_key": "k", "symbol": "s", "sha256": "0" * 64}
    source["signature"] = [{"kind": "global_buffer", "size": 8, "offset": 0}]
    ukd = {"kernel_source": source, "enum": None, "metadata": {"block": 64, "dtype": "HALF"}}
    for arch in ("gfx942", "gfx11-generic"):
        write_hipdnn(tmp_path / arch, ukd=ukd | {"arch": [arch]}, kdp={"arch": [arch]})
    engine = kp.engine(tmp_path)
    assert [each.id for each in engine.variants()] == [id_of("ukd")]
    assert [len(engine.variants(arch)) for arch in ("gfx942", "gfx1100", "gfx90a")] == [1, 1, 0]


def test_slots_list_their_kernels_with_each_others_fields_null(tmp_path, cli):
    slots = [{"name": "first", "metadata": id_of("kmd")}, {"name": "second", "metadata": id_of("kmd2")}]
    ued = {"version": "1.1", "slots": slots, "metadata": None, "knobs": None, "graph_match": {"native": "m"}}
    write_hipdnn(tmp_path, ued=ued, kdp={"version": "1.1", "slot": "first"})
    toy = hipdnn_descriptors()
    kmd = toy["kmd"] | {"id": id_of("kmd2"), "fields": [{"name": "tile", "type": "int", "default_value": 8}]}
    kernel = {"version": "1.0", "id": id_of("ukd2"), "name": "b", "kernel_source": HSACO}
    kdp = toy["kdp"] | {"id": id_of("kdp2"), "slot": "second", "matchers": [], "kernelDescriptors": [kernel]}
    udd = {"version": "1.0", "id": id_of("udd2"), "name": "b", "dispatch_symbol": "d"}
    for kind, body in {"kmd": kmd, "kdp": kdp | {"dispatch": udd["id"]}, "udd": udd}.items():
        (tmp_path / f"z.{kind}.json").write_text(json.dumps(body))
    listed = cli("expand", tmp_path, "--json").json
    assert listed[0]["metadata"] == {"block": 64, "dtype": "FLOAT", "tile": None}
    assert listed[4] == {"id": id_of("ukd2"), "metadata": {"block": None, "dtype": None, "tile": 8}}
    report = cli("validate", tmp_path, "--json").json
    assert any("slots first, second" in each["message"] for each in report["not_runnable"])
    assert any('"version": "1.1"' in each["message"] for each in report["notes"])


def test_one_of_several_engines_is_named_by_its_file(tmp_path, cli):
    write_toy(tmp_path)
    other = {"id": id_of("other"), "name": "test:other"}
    kernel = json.loads((tmp_path / "toy.ukd.json").read_text()) | {
        "id": id_of("k"),
        "metadata": {"block": 32},
    }
    pack = {"id": id_of("p"), "engine": other["id"], "kernelDescriptors": [kernel]}
    for kind, change in {"ued": other, "kdp": pack}.items():
        body = json.loads((tmp_path / f"toy.{kind}.json").read_text())
        (tmp_path / f"other.{kind}.json").write_text(json.dumps(body | change))
    assert f"holds 2 engines; name one of {tmp_path}/other.ued.json" in cli("expand", tmp_path).refused()
    assert [cli("expand", tmp_path / f"{name}.ued.json", "--count").json for name in ("toy", "other")] == [
        3,
        1,
    ]
    assert len(cli("validate", tmp_path, "--json").json["engines"]) == 2


def test_hipdnn_engines_may_share_descriptors_across_folders(tmp_path, cli):
    write_hipdnn(tmp_path / "a", udd=NATIVE_UDD)
    write_hipdnn(
        tmp_path / "b", ued={"id": id_of("b"), "name": "test:b"}, kdp={"id": id_of("p"), "engine": id_of("b")}
    )
    (tmp_path / "b/toy.udd.json").unlink()
    assert len(cli("validate", tmp_path, "--json").json["engines"]) == 2
    shutil.rmtree(tmp_path / "a")
    assert "no *.udd.json" in cli("validate", tmp_path).err


@pytest.mark.parametrize(
    ("kind", "change", "words"),
    [
        ("ued", {"knobs": ["blok"]}, "knobs[0]: 'blok' is not a field; did you mean 'block'?"),
        ("ued", {"numerical_notes": ["tensorcore"]}, "did you mean 'tensor_core'?"),
        ("ued", {"graph_match": {}}, "graph_match: give exactly one of 'native' and 'nodes'"),
        (
            "ued",
            {"graph_match": {"nodes": [NODE | {"id": "x"}]}},
            "nodes[0].id: the name 'x' is already in use",
        ),
        ("kdp", {"arch": ["gfx942:xnack-"]}, "arch[0]: String should match"),
        ("kdp", {"arch": ["gfx942", "gfx9-4-generic"]}, "both cover gfx942"),
        ("kdp", {"slot": "a"}, "slot: must name one of the engine's slots"),
        ("umd", {"match_symbol": "a"}, "give exactly one of 'criteria' and 'match_symbol'"),
        ("umd", {"criteria": 1}, "only true passes"),
        ("umd", {"criteria": {"==": ["$x.stride_order", "nwhc"]}}, "unknown layout 'nwhc'"),
        ("umd", {"criteria": "x.rank == 2 and x.stride_order == 'nhwc'"}, "4 axes, but x.rank must be 2"),
        ("umd", {"criteria": "$y.packed"}, "'y.packed' cannot be read here"),
        ("udd", {"grid": {"x": 0}}, "grid.x: must be a whole number from 1 to 4294967295"),
        ("udd", {"args_signature": [scalar("a", -1, "u32")]}, "must be a whole number from 0"),
        ("udd", {"args_signature": [{"name": "a", "kind": "scalar"}]}, "a scalar takes a 'type'"),
        ("udd", {"args_signature": ARGUMENTS[:1] * 2}, "args_signature[1].name: the name 'x' is already"),
        (
            "ukd",
            {"kernel_source": HSACO | {"file": "../a.hsaco"}},
            "kernel_source.file: '../a.hsaco' lies outside",
        ),
        ("ukd", {"kernel_source": HSACO | {"kind": "hsaco_file"}}, "did you mean 'hsaco'?"),
    ],
    ids=range(18),
)
def test_faults(tmp_path, kind, change, words):
    with pytest.raises(InputError) as error:
        load_engine(write_hipdnn(tmp_path, **{kind: change}))
    assert str(error.value).startswith(str(tmp_path / f"toy.{kind}.json"))
    assert words in str(error.value)
