import hashlib
import json

import pytest
import torch
from hip_stand_in import toy as flydsl_toy
from hipdnn_ranker import Ranker

import kernelpick as kp
from kernelpick.exchange.hipdnn.heuristic import neighbours
from kernelpick.heuristics.storage import features_hash
from kernelpick.jit.code_object import amdgpu_metadata
from kernelpick.runtime import registry
from kernelpick.variants.expr import evaluate, parse
from support import KERNELS, id_of, launch, toy_descriptors, write_toy

ONE = {"enum": {"block": [32]}}
DECORATED = """
import triton
import triton.language as tl

import kernelpick as kp


@kp.template(
    key=["n"],
    enum={"BLOCK": [32, 64, 128], "num_warps": [1]},
    grid_variants=[{"MODE": None}, {"MODE": "$b", "BLOCK": 16}, {"num_stages": 2}],
    constraints=["BLOCK < 128 or present(num_stages)", "BLOCK <= n"],
)
@triton.jit
def double(x, out, n, BLOCK: tl.constexpr, MODE: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + offsets, 2 * tl.load(x + offsets, offsets < n), offsets < n)
"""


@pytest.fixture
def export(cli, tmp_path):
    def export(*args, **changes):
        toy = write_toy(tmp_path / "toy", **changes)
        return cli("export", toy, "-o", tmp_path / "out", "--target", "gfx942", "--json", *args)

    return export


def read(folder, kind):
    return [json.loads(file.read_text()) for file in sorted(folder.rglob(f"*.{kind}.json"))]


def listed(cli, folder):
    return {each["id"]: each["metadata"] for each in cli("expand", folder, "--json").json}


def test_loading_the_export_keeps_every_id(cli, export, tmp_path):
    assert export("-p", "n=128").json["left_out"] == []
    out = tmp_path / "out"
    assert cli("validate", out).code == 0
    assert listed(cli, out) == listed(cli, tmp_path / "toy")
    (kmd,), (udd,) = read(out, "kmd"), read(out, "udd")
    assert kmd["fields"] == [{"name": "block", "type": "int"}, {"name": "num_warps", "type": "int"}]
    assert udd["block"] == {"x": 64, "y": 1, "z": 1}
    assert evaluate(parse(udd["grid"]["x"]), {"problem.n": 160, "kernel.block": 64}) == 3
    for ukd in read(out, "ukd"):
        assert list(ukd) == [
            "version",
            "id",
            "name",
            "arch",
            "kernel_source",
            "metadata",
            "priority",
            "provenance",
        ]
        assert (ukd["arch"], ukd["provenance"]["template"]) == (["gfx942"], id_of("ukd"))
        (consumer,) = ukd["provenance"]["specialization_contract"]["consumers"]
        assert (consumer["kmd_id"], consumer["matcher_only_fields"]) == (kmd["id"], ["block", "num_warps"])
        source = ukd["kernel_source"]
        (kernel,) = amdgpu_metadata((out / "kernels" / source["file"]).read_bytes())["amdhsa.kernels"]
        assert (source["kind"], source["symbol"]) == ("hsaco", kernel[".name"])
        sizes = [arg[".size"] for arg in kernel[".args"] if "hidden" not in arg[".value_kind"]]
        assert sizes == [4 if arg.get("type") == "i32" else 8 for arg in udd["args_signature"]]


@pytest.mark.parametrize("host", ["host.py", None])
def test_with_no_problem_and_no_target_every_variant_is_exported_once(cli, tmp_path, host):
    toy = write_toy(tmp_path / "toy", ued={"host": host})
    result = cli("export", toy, "-o", tmp_path / "out", "--json").json
    assert (result["target"]["arch"][:3], len(result["kernels"]), result["left_out"]) == ("gfx", 3, [])
    assert listed(cli, tmp_path / "out") == listed(cli, toy)


def test_the_summary_names_the_arch_that_was_assumed(cli, tmp_path):
    ran = cli("export", write_toy(tmp_path / "toy", ukd=ONE), "-o", tmp_path / "out")
    assert "1 kernel of 1 variant " in ran.out and "; --target chooses another" in ran.out


def test_a_variant_that_no_sample_admits_is_named(export):
    (left,) = export(host="def problems(seed): return [{'n': 16}, {'n': 64}]").json["left_out"]
    assert left["metadata"]["block"] == 128 and "no sample problem" in left["reason"]


def test_the_same_export_gives_the_same_files(export, tmp_path):
    def contents():
        export("-p", "n=128")
        out = (tmp_path / "out").rename(tmp_path / str(len(list(tmp_path.iterdir()))))
        return {file.name: file.read_bytes() for file in out.rglob("*.*")}

    assert contents() == contents() != {}


def test_fields_tell_apart_templates_and_specialisations_and_hold_no_null(cli, export, tmp_path):
    toy = toy_descriptors()
    (tmp_path / "p.csv").write_text("n\n64\n96\n33\n")
    twin = toy["ukd"] | ONE | {"id": id_of("twin")}
    nullable = {"name": "hint", "type": "int", "nullable": True, "default_value": None}
    changes = {
        "kdp": {"kernelDescriptors": [id_of("ukd"), twin]},
        "kmd": {"fields": [*toy["kmd"]["fields"], nullable]},
    }
    kernels = export("--problems", tmp_path / "p.csv", ukd=ONE, **changes).json["kernels"]
    originals, exported = listed(cli, tmp_path / "toy"), listed(cli, tmp_path / "out")
    assert cli("validate", tmp_path / "out").code == 0
    assert {each["id"] for each in kernels[:2]} == {each["variant"] for each in kernels[2:]} == set(originals)
    assert sorted(
        (each["template_id"], each["specialisation"], each["hint"]) for each in exported.values()
    ) == sorted((id_of(name), place, "null") for name in ("ukd", "twin") for place in (0, 1))


def test_the_heuristic_is_bound_as_hipdnn_asks_and_picks_as_the_model_does(cli, export, tmp_path, brief):
    toy = toy_descriptors()
    hint = {"name": "hint", "type": "int", "nullable": True, "enum": [None, 2], "default_value": None}
    changes = {"kmd": {"fields": [*toy["kmd"]["fields"], hint]}, "ukd": {"enum": {"block": [32, 128]}}}
    first = export("-p", "n=4096", **changes).json
    assert first["heuristic"]["distilled_from"] == "prior"
    (tmp_path / "out").rename(tmp_path / "first")
    rows = [
        f"{n},{block},{hint},{(1 + ((block == 32) == (n > 3000))) * (1 + (bool(hint) == (n > 3000)))}"
        for n in range(256, 8192, 256)
        for block in (32, 128)
        for hint in ("", 2)
    ]
    (tmp_path / "t.csv").write_text("\n".join(["n,block,hint,us", *rows]))
    columns = ["--problem", "n", "--variant", "block,hint", "--time", "us", "--target", "gfx942"]
    assert cli("fit", tmp_path / "t.csv", *columns, "--engine", tmp_path / "toy", "--install").code == 0
    registry.engine(tmp_path / "toy").configure()
    assert export("-p", "n=4096", **changes).json["heuristic"]["distilled_from"] == "model"

    out, ranker = tmp_path / "out", Ranker(tmp_path / "out")
    (ued,), (kmd,), uhd = read(out, "ued"), read(out, "kmd"), ranker.uhd
    assert cli("validate", out).code == 0
    assert (ued["sort_kernel_catalog"], ued["knobs"]) == ({"gfx942": uhd["id"]}, ["block", "hint"])
    assert uhd["tree_data"]["hash"] == hashlib.sha256(ranker.data).hexdigest()
    assert uhd["features_hash"] == ranker.features_hash == features_hash(uhd["features_signature"])
    assert ranker.features == len(uhd["features_signature"])
    against = uhd["trained_against"]
    assert (against["ued"]["id"], against["kmd"]["id"]) == (ued["id"], kmd["id"])
    assert [each["id"] for each in against["umd"]] == [each["id"] for each in read(out, "umd")]
    kernels = [each["metadata"] for each in read(out, "ukd")]
    for n, best in [(528, (32, "2")), (1552, (32, "2")), (5136, (128, "null")), (7184, (128, "null"))]:
        pick = kernels[ranker.scores({"problem.n": n, "device.cu_count": 304}, kernels).argmax()]
        assert (pick["block"], pick["hint"]) == best


def test_the_engine_lists_the_layout_symbols_that_its_heuristic_reads(
    cli, export, tmp_path, brief, monkeypatch
):
    monkeypatch.setattr("kernelpick.exchange.hipdnn.heuristic.TREES", 5)
    changes = {"ukd": {"enum": {"block": [32, 128]}}}
    rows = [
        f"{n},{alignment},{block},{1 + ((block == 32) == bool(alignment))}"
        for n in range(256, 4096, 256)
        for alignment in ("", 4)
        for block in (32, 128)
    ]
    (tmp_path / "t.csv").write_text("\n".join(["n,x.alignment,block,us", *rows]))
    columns = ["--problem", "n,x.alignment", "--variant", "block", "--time", "us", "--target", "gfx942"]
    toy = write_toy(tmp_path / "toy", **changes)
    assert cli("fit", tmp_path / "t.csv", *columns, "--engine", toy, "--install").code == 0
    (tmp_path / "p.csv").write_text("n,x.alignment\n1024,\n1024,4\n")
    assert export("--problems", tmp_path / "p.csv", **changes).code == 0
    ranker, kernels = Ranker(tmp_path / "out"), [each["metadata"] for each in read(tmp_path / "out", "ukd")]
    for alignment, best in (None, 32), (4, 128):
        names = {"problem.n": 1024, "problem.x.alignment": alignment, "device.cu_count": 304}
        assert kernels[ranker.scores(names, kernels).argmax()]["block"] == best
    assert list(read(tmp_path / "out", "ued")[0]["provenance"]["problem"]) == ["n", "x.alignment"]


def test_other_sizes_of_a_problem_keep_its_layout():
    layout = {"weight.order": (1, 0), "weight.alignment": 16}
    problem = kp.engine("gemm")._spec.signature.problem(
        {"m": 64, "n": 64, "k": 64, "dtype": "bf16", **layout}
    )
    others = [each.values for each in neighbours([problem])]
    assert len({each["m"] for each in others}) > 10
    assert all(layout.items() <= each.items() for each in others)


def test_with_a_problem_given_a_broken_host_module_does_not_matter(export):
    assert export("-p", "n=4096", host="import absent").json["heuristic"]["distilled_from"] == "prior"


def test_one_variant_needs_no_heuristic(export, tmp_path):
    assert export("-p", "n=128", ukd=ONE).json["heuristic"] is None
    assert "sort_kernel_catalog" not in read(tmp_path / "out", "ued")[0]


def test_several_launches_name_a_native_dispatch_and_say_what_it_must_do(cli, export, tmp_path):
    first = launch(name="first", args={"x": "x", "out": "middle", "n": "middle.dims[1]"})
    second = launch(name="second", args={"x": "middle", "out": "out", "n": "n"})
    middle = [{"name": name, "dtype": "fp32", "shape": [1, "n"]} for name in ("spare", "middle")]
    assert export("-p", "n=48", udd={"launches": [first, second], "intermediates": middle}).code == 0
    (ukd,), (udd,) = read(tmp_path / "out", "ukd"), read(tmp_path / "out", "udd")
    assert cli("validate", tmp_path / "out").code == 0
    assert (ukd["version"], list(ukd["sources"])) == ("1.1", ["first", "second"])
    assert udd["dispatch_symbol"] == "test.scale.dispatch"
    recipe = udd["provenance"]
    _, pointer, size, *_ = recipe["launches"][0]["args_signature"]
    assert pointer["source"] == {"from": "intermediate", "ref": "$middle"}
    formulas = size["source"]["expr"], recipe["intermediates"][1]["offset"], recipe["workspace_bytes"]
    assert [evaluate(parse(each), {"problem.n": 80}) for each in formulas] == [80, 512, 832]


def test_a_variant_that_fails_is_left_out_and_the_next_takes_its_place(cli, export, tmp_path):
    kernels = KERNELS.replace("    offsets =", "    tl.static_assert(BLOCK == 64)\n    offsets =")
    ran = export("-p", "n=128", "--top", "2", kernels=kernels)
    assert sorted(each["metadata"]["block"] for each in ran.json["left_out"]) == [32, 128]
    assert [each["block"] for each in listed(cli, tmp_path / "out").values()] == [64]
    (tmp_path / "out").rename(tmp_path / "first")
    assert "did not compile" in export("-p", "n=128", "--knob", "block=32", kernels=kernels).refused(1)
    assert sorted(each.name for each in tmp_path.iterdir()) == ["first", "toy"]


def test_a_subset_is_chosen_by_problem_rank_or_shortlist(cli, export, tmp_path):
    def blocks(*args):
        assert export(*args).code == 0
        out = (tmp_path / "out").rename(tmp_path / str(len(list(tmp_path.iterdir()))))
        return sorted(ukd["metadata"]["block"] for ukd in read(out, "ukd"))

    assert blocks("-p", "n=64") == [32, 64]
    best = kp.engine(tmp_path / "toy").pick(n=128, target="gfx942")
    assert blocks("-p", "n=128", "--top", "1") == [best.metadata["block"]]
    assert "no model for gfx942" in export("-p", "n=128", "--shortlist").refused()
    (tmp_path / "gfx942.json").write_text('{"any": {"block": 64, "num_warps": 1}}')
    cli("import", tmp_path / "gfx942.json", "--install", tmp_path / "toy", "--rename", "M=n,num_stages=")
    assert blocks("-p", "n=128", "--shortlist") == [64]


def test_what_cannot_be_exported_is_refused(export, tmp_path, monkeypatch):
    assert "--target gfx942`" in export("--target", "h100").refused()
    assert "name a folder outside it" in export("-o", tmp_path / "toy" / "out").refused()
    assert "Give -p a problem" in export(umd={"criteria": "block < 0"}).err
    words = {"host": None, "problem": [{"name": "n", "type": "int"}, {"name": "mode", "type": "string"}]}
    assert "give -p n=...,mode=..." in export(ued=words).refused()
    fields = [{"name": name, "type": "int", "enum": [1, 2, 4]} for name in ("block", "num_warps")]
    monkeypatch.setattr("kernelpick.exchange.hipdnn.kernels.MOST_KERNELS", 8)
    assert "over 8 kernels" in export(kmd={"fields": fields}).refused()
    assert "is empty" in export("-p", "n=0", umd={"criteria": "block > 0"}).refused()
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "mine").touch()
    assert "exists already" in export("-p", "n=64").refused()


def test_a_decorated_template_keeps_its_ids_and_runs_once_its_dispatch_is_written(cli, tmp_path, device):
    file, out = tmp_path / "exported_kernel.py", tmp_path / "out"
    file.write_text(DECORATED)
    assert cli("export", f"{file}:double", "-o", out).code == 0
    assert cli("validate", out).code == 0
    assert listed(cli, out) == listed(cli, f"{file}:double")
    assert len(listed(cli, out)) == 6
    with pytest.raises(kp.NoVariantError, match="dispatch"):
        kp.engine(out).pick(n=64, target="h100")

    (ued,), (udd,), (kdp,) = (read(out, kind) for kind in ("ued", "udd", "kdp"))
    ued["tensors"] = toy_descriptors()["ued"]["tensors"]
    udd["launches"][0]["grid"]["x"] = "ceil_div(n, BLOCK)"
    udd["launches"][0]["args"] |= {"x": "x", "out": "out"}
    del kdp["matchers"][0]
    (out / "draft.umd.json").unlink()
    for name, document in {"engine.ued": ued, "launch.udd": udd, "pack.kdp": kdp}.items():
        (out / f"{name}.json").write_text(json.dumps(document))
    x = torch.randn(20, device=device)
    assert torch.equal(kp.engine(out)(x), 2 * x)
    assert kp.engine(out).pick(x).metadata["BLOCK"] == 16


def test_a_decorated_flydsl_template_is_exported_as_one(cli, tmp_path):
    pytest.importorskip("flydsl")
    file, out = tmp_path / "exported_flydsl.py", tmp_path / "out"
    decorators = '@kp.template(key=["n"], enum={"BLOCK": [64, 128]})\n@flyc.jit'
    source = flydsl_toy.KERNELS.replace("from . import helpers", "import kernelpick as kp")
    file.write_text(source.replace("@flyc.jit", decorators))
    assert cli("export", f"{file}:scale", "-o", out).code == 0
    assert cli("validate", out, "--json").json["valid"]
    assert listed(cli, out) == listed(cli, f"{file}:scale")


def test_a_template_of_python_objects_is_refused(cli, tmp_path):
    (tmp_path / "object_kernel.py").write_text(DECORATED.replace('"$b"', "tl.float16"))
    assert (
        "MODE has Python objects"
        in cli("export", f"{tmp_path}/object_kernel.py:double", "-o", tmp_path / "o").refused()
    )


def test_an_export_for_a_small_kv_cache_also_serves_one_past_two_gibibytes(cli, tmp_path):
    problem = "batch=4,heads=16,seqlen_k=64,dtype=bf16,page_size=64,pages=4096"
    cli("export", "mla_decode", "--target", "gfx942", "-p", problem, "--top", "1", "-o", tmp_path / "out")
    matchers = {each["id"]: json.dumps(each["criteria"]) for each in read(tmp_path / "out", "umd")}
    packs = read(tmp_path / "out", "kdp")
    needs_small = [any("kv_cache.small" in matchers[each] for each in pack["matchers"]) for pack in packs]
    assert sorted(needs_small) == [False, True]
