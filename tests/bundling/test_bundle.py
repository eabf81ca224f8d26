"""Bundles: built with no GPU, and served with compiling forbidden."""

import json
import runpy
import shutil
from dataclasses import replace
from pathlib import Path

import hip_stand_in
import pytest
import torch

import kernelpick as kp
from kernelpick.bundling.gather import Call, varied
from kernelpick.decorated.resolver import LEADERS
from kernelpick.heuristics.general.model import save_general
from kernelpick.heuristics.pick.selector import PickOptions
from kernelpick.jit.backend import Binary, MissingBinaryError, backend
from kernelpick.jit.compiler import Compiler
from kernelpick.runtime import registry
from kernelpick.runtime.models import general_model, general_path
from kernelpick.tuning.harness.host import Host
from kernelpick.variants.problem import Layout
from kernelpick.variants.target import find_target
from support import HELPERS, run_python, without_gpu, write_toy

SAMPLES = Path(__file__).parents[1] / "formats" / "1"
H100 = find_target("h100")
GEMM = {"n": 1024, "k": 8192, "dtype": "bf16"}
ANY_N = {"criteria": "block <= max(n, 32)"}

BUILD = """
import sys, triton, triton.language as tl, kernelpick as kp, kernelpick.cli

@kp.template(key=["n"], enum={"BLOCK": [32, 64]})
@triton.jit
def fill(x, n, BLOCK: tl.constexpr):
    tl.store(x + tl.arange(0, BLOCK), 1.0)

assert all(fill.pick(n=100, target=target).metadata["BLOCK"] for target in ("sm_90", "gfx942"))
kernelpick.cli.main(sys.argv[1:])
"""
SERVE = """
import functools, json, os, sys, tempfile, torch, warnings
from hip_stand_in import device
import kernelpick as kp
from kernelpick.bundling.inventory import warm_launchers

warnings.filterwarnings("error", message=".*(cache|bundle|scorer)")
device.amdgpu_metadata = functools.cache(device.amdgpu_metadata)
os.environ |= json.loads(sys.argv[2])
loaded, _ = warm_launchers(None)
tempfile.mkdtemp = tempfile.gettempdir = lambda *_, **__: os.mkdir("/proc/no room")
os.environ["CC"] = "false"
engine, x, codes = kp.engine(sys.argv[1]), torch.zeros(4097), set()
for n in range(1, 4097):
    engine(x[:n])
    codes.add(device.launches.pop()["code"])
try:
    engine(x[1:])
except kp.KernelpickError as error:
    print(json.dumps([loaded, len(codes), engine.pick(x[1:]).id, str(error)]))
"""


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """The toy engine, its bundle, and what the command printed."""
    folder = tmp_path_factory.mktemp("built")
    (folder / "build.py").write_text(BUILD)
    toy, targets = write_toy(folder / "toy", umd=ANY_N), ["--target", "sm_90", "--target", "gfx942"]
    command = ["bundle", toy, *targets, "-p", "n=1..4096", "--jobs", "1", "-o", folder / "bundle"]
    ran = run_python(
        folder / "build.py", *command, env=without_gpu(KERNELPICK_CACHE_DIR=str(folder / "cache"))
    )
    assert ran.code == 0, ran.err
    return toy, folder / "bundle", ran.out


@pytest.fixture
def serve(tmp_path, monkeypatch):
    def from_these(*bundles, may_compile=False):
        monkeypatch.setenv("KERNELPICK_BUNDLE", ":".join(map(str, bundles)))
        monkeypatch.setenv("KERNELPICK_NO_COMPILE", str(int(not may_compile)))
        monkeypatch.setenv("KERNELPICK_CACHE_DIR", str(tmp_path / "server"))

    return from_these


@pytest.fixture
def pretend(tmp_path, monkeypatch):
    """Compiles take no time. A request is refused if its spec holds one of the texts in the returned list."""
    refused = []

    def compile(self, request):
        if any(text in request.spec for text in refused):
            return "planted", True
        return Binary("kernel", "cubin", request.spec.encode(), 0, 0, 0, 32, ""), True

    monkeypatch.setattr(Compiler, "_compile", compile)
    monkeypatch.setenv("KERNELPICK_CACHE_DIR", str(tmp_path / "builder"))
    monkeypatch.setenv("KERNELPICK_SCORER", "numpy")
    return refused


def fetch(engine, target=H100, layouts=None, options=None, **problem):
    """What a plan would be made of."""
    return engine._case(
        engine._spec.signature.problem(problem, layouts), target, options or PickOptions()
    ).build()


def fresh_gemm():
    return kp.engine(kp.engine("gemm")._spec.folder)


def test_with_no_driver_kernels_are_registered_ranked_and_compiled_for_both_vendors(built, cli):
    _, bundle, printed = built
    (listed,) = cli("cache", "list", bundle, "--json").json
    assert [(row["kernel"], row["arch"]) for row in listed["contents"]] == [
        ("scale", "gfx942"),
        ("scale", "sm_90"),
    ]
    assert printed.startswith(f"{sum(row['count'] for row in listed['contents'])} binaries\n")
    assert {file.stat().st_mode & 0o777 for file in bundle.rglob("*") if file.is_file()} == {0o444}
    assert cli("cache", "verify", bundle).code == 0


def test_every_size_is_served_with_no_compiler_and_no_disk_and_a_miss_names_its_variant(built, tmp_path):
    toy, bundle, _ = built
    moved = [shutil.copytree(each, tmp_path / each.name) for each in (toy, bundle)]
    env = {"BUNDLE": str(moved[1]), "NO_COMPILE": "1", "CACHE_DIR": str(tmp_path / "cache")}
    settings = json.dumps({f"KERNELPICK_{name}": value for name, value in env.items()})
    library = hip_stand_in.build(tmp_path)
    loaded, used, variant, miss = hip_stand_in.run(library, "-c", SERVE, moved[0], settings)
    assert 1 < used <= loaded
    assert variant in miss
    assert "was built for other sizes, layouts, settings or GPUs" in miss
    assert not (tmp_path / "cache").exists()


def test_a_bundle_built_for_a_small_kv_cache_serves_one_past_two_gibibytes(pretend, serve, cli, tmp_path):
    problem = {"batch": 4, "heads": 16, "seqlen_k": 1024, "dtype": "bf16", "page_size": 64}
    text = ",".join(f"{name}={value}" for name, value in problem.items())
    ran = cli("bundle", "mla_decode", "--target", "gfx942", "-p", f"{text},pages=4096", "-o", tmp_path / "b")
    assert ran.code == 0, ran.err
    serve(tmp_path / "b")
    engine = kp.engine(kp.engine("mla_decode")._spec.folder)
    small, large = (fetch(engine, find_target("gfx942"), pages=each, **problem) for each in (4096, 100001))
    assert small.binaries[0].binary.code != large.binaries[0].binary.code


@pytest.mark.parametrize("name", registry.shipped())
def test_every_shipped_engine_is_served_from_a_bundle(name, pretend, serve, cli, tmp_path):
    (problem,) = Host(kp.engine(name)._spec).problems(1, 0)
    ran = cli("bundle", name, "--target", "h100", "-p", str(problem), "-o", tmp_path / "b")
    assert (ran.code, ran.err) == (0, "")
    serve(tmp_path / "b")
    assert fetch(kp.engine(registry.shipped()[name]), **problem.values).binaries


def test_a_mask_is_not_taken_for_a_pool(cli):
    problem = (
        "batch=2,heads=2,kv_heads=2,seqlen_q=4,seqlen_k=4,head_size=64,dtype=fp16,mask=true,mask_batch=2"
    )
    ran = cli("bundle", "attention", "--target", "h100", "-p", problem, "--count")
    assert (ran.code, ran.err) == (0, "")


def test_a_bundle_for_other_source_or_another_compiler_says_so(built, serve, tmp_path, monkeypatch, cli):
    toy, bundle, _ = built
    serve(bundle)
    edited = write_toy(tmp_path / "copy", umd=ANY_N, helpers=HELPERS.replace("(2)", "(3)"))
    with pytest.raises(MissingBinaryError, match=r"built for other source: copy/kernels\.py:scale"):
        fetch(kp.engine(edited), n=64)
    with pytest.raises(MissingBinaryError, match="has no binary of this kernel for sm_80"):
        fetch(kp.engine(toy), find_target("a100"), n=64)
    monkeypatch.setattr(backend("triton"), "build", lambda: "9.9")
    with pytest.raises(MissingBinaryError, match=r"built for another compiler: triton 3\..*this is 9\.9"):
        fetch(kp.engine(toy), n=64)
    ran = cli("cache", "verify")
    assert (ran.code, "another compiler" in ran.out) == (1, True)


def test_where_compiling_is_allowed_a_stale_bundle_is_one_warning(built, pretend, serve, monkeypatch):
    serve(built[1], may_compile=True)
    monkeypatch.setattr(backend("triton"), "build", lambda: "9.9")
    with pytest.warns(kp.KernelpickWarning, match="another compiler") as caught:
        assert not any(fetch(kp.engine(built[0]), n=n).binaries[0].cached for n in (64, 65))
    assert len(caught) == 1


def test_damage_is_never_served(built, serve, tmp_path):
    copy = shutil.copytree(built[1], tmp_path / "copy", copy_function=shutil.copyfile)
    for file in (copy / "entries").iterdir():
        file.write_bytes(file.read_bytes()[:-1])
    serve(copy)
    with (
        pytest.warns(kp.CacheWarning, match="is damaged"),
        pytest.raises(MissingBinaryError, match="is damaged"),
    ):
        fetch(kp.engine(built[0]), n=64)
    with pytest.raises(MissingBinaryError, match="is damaged"):  # though this call reads no damaged file
        fetch(kp.engine(built[0]), n=2**31)
    serve(copy, built[1])
    with pytest.warns(kp.CacheWarning, match="is damaged"):
        assert fetch(kp.engine(built[0]), n=64).binaries[0].cached
    (copy / "bundle.json").write_text((copy / "bundle.json").read_text().replace("132", "133"))
    serve(built[1], copy)
    with pytest.raises(kp.InputError, match=r"KERNELPICK_BUNDLE: .*bundle\.json is damaged"):
        fetch(kp.engine(built[0]), n=64)
    serve(tmp_path / "absent", built[1], may_compile=True)
    with pytest.warns(kp.KernelpickWarning, match="absent is not a bundle"):
        assert fetch(kp.engine(built[0]), n=64).binaries[0].cached


def test_a_failed_compile_brings_in_the_next_variant(pretend, serve, cli, tmp_path):
    toy = write_toy(tmp_path / "toy")
    best, second = (each for each, _ in kp.engine(toy).explain(n=4096, target="h100").leaders[:2])
    pretend.append(f'["constexpr",{best.metadata["block"]}]')
    ran = cli("bundle", toy, "--target", "h100", "-p", "n=4096", "-o", tmp_path / "bundle", "--json")
    assert (ran.json["binaries"], ran.json["failed"], "1 more" in ran.err) == (1, 1, True)
    serve(tmp_path / "bundle")
    program, _, passed_over = fetch(kp.engine(toy), n=4096)
    assert (program.variant.id, [each.id for each, _ in passed_over]) == (second.id, [best.id])
    pretend.append("constexpr")
    ran = cli("bundle", toy, "--target", "h100", "-p", "n=4096", "-o", tmp_path / "none")
    assert (ran.code, "best variants failed" in ran.err, (tmp_path / "none").exists()) == (
        1,
        True,
        False,
    )


def test_settings_are_served_if_they_were_asked_for(pretend, serve, cli, tmp_path):
    command = ["bundle", "gemm", "--target", "mi300x", "-p", "m=1,7,300,n=1024,k=8192,dtype=bf16", "-o"]
    assert cli(*command, tmp_path / "plain").code == 0
    assert cli(*command, tmp_path / "more", "--batch-invariant", "--max-workspace", "0").code == 0
    cases = [
        (m, PickOptions(max_workspace=limit, batch_invariant=held))
        for m in (1, 7, 300)
        for limit in (None, 0)
        for held in (False, True)
    ]

    def fetch_all():
        engine = fresh_gemm()
        return [fetch(engine, find_target("mi300x"), options=options, m=m, **GEMM) for m, options in cases]

    serve(tmp_path / "plain")
    with pytest.raises(MissingBinaryError):
        fetch_all()
    serve(tmp_path / "more")
    assert all(binary.cached for each in fetch_all() for binary in each.binaries)


def test_a_server_picks_with_the_bundles_models_and_target(pretend, serve, cli, tmp_path, monkeypatch):
    def explained(target):
        engine = kp.engine(SAMPLES / "engine")
        return engine._case(engine._spec.signature.problem({"n": 256}), target, PickOptions()).explain()

    monkeypatch.setenv("KERNELPICK_MODEL_DIR", str(SAMPLES / "models"))
    assert (
        cli("bundle", SAMPLES / "engine", "--target", "h100", "-p", "n=256", "-o", tmp_path / "b").code == 0
    )
    at_build = explained(H100)
    monkeypatch.delenv("KERNELPICK_MODEL_DIR")
    assert explained(H100).source == "prior"
    serve(tmp_path / "b")
    larger = explained(replace(H100, product="h200", l2_size=60 * 2**20))
    assert (larger.target, larger.source, larger.removed) == (H100, "model", at_build.removed)
    assert larger.winner.id == at_build.winner.id
    smaller = replace(H100, cu_count=114)
    assert (explained(smaller).target, explained(smaller).source) == (smaller, "borrowed")


WIDE = """
import triton, triton.language as tl, kernelpick as kp

@kp.template(key=["n"], enum={"BLOCK": [32, 64, 128, 256, 512, 1024, 2048], "num_warps": [1, 2, 4, 8]})
@triton.jit
def fill(x, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + at, 1.0, mask=at < n)
"""
HALVES = """
@kp.template(key=[], enum={"PARTS": [1, 2]})
def halves(x, *, PARTS):
    for part in x.chunk(PARTS):
        fill[lambda meta: (triton.cdiv(len(part), meta["BLOCK"]),)](part, len(part))
"""


def test_a_server_takes_its_leaders_from_the_bundles_general_model(
    pretend, serve, cli, tmp_path, monkeypatch, device
):
    def grid(meta):
        return (-(-4096 // meta["BLOCK"]),)

    def fresh():
        return runpy.run_path(str(file), run_name="wide")["fill"]

    def leaders():
        return [each.metadata for each in kp.rank(fresh(), grid, args, target="h100")[:LEADERS]]

    (file := tmp_path / "wide.py").write_text(WIDE)
    args = torch.zeros(4096, device=device), 4096
    usual, model = leaders(), general_model(H100)
    *layers, (weights, bias) = model.network
    save_general(replace(model, network=(*layers, (-weights, bias))), general_path("sm_90"))
    contrary = leaders()
    with monkeypatch.context() as recording:
        recording.setenv("KERNELPICK_RECORD", str(tmp_path / "calls"))
        recording.setenv("KERNELPICK_MODE", "predict")
        fresh()[grid](*args)
    words = [f"{file}:fill", "--calls", tmp_path / "calls", "--target", "h100", "-o", tmp_path / "bundle"]
    assert cli("bundle", *words, "--json").json["binaries"] == LEADERS
    assert "by the general model" in cli("cache", "list", tmp_path / "bundle").out
    general_path("sm_90").unlink()
    serve(tmp_path / "bundle")
    assert leaders() == contrary != usual


def test_recorded_calls_keep_their_layouts_and_wishes(pretend, serve, cli, tmp_path, monkeypatch, device):
    monkeypatch.setattr("kernelpick.runtime.engine.load_program", lambda *_: None)
    monkeypatch.setenv("KERNELPICK_RECORD", str(tmp_path / "calls"))
    x, weight = (torch.empty(64, size, dtype=torch.float16, device=device) for size in (65, 48))
    kp.engine("gemm").plan(x[:5, 1:], weight.T, knobs={"block_k": 32})
    with (tmp_path / "calls" / "kernelpick-gemm.calls").open("a") as file:
        file.write('{"format": 1, "eng')
    ran = cli(
        "bundle",
        "--calls",
        tmp_path / "calls",
        "--vary",
        "m=2..40:19",
        "--target",
        "h100",
        "-o",
        tmp_path / "b",
    )
    assert (ran.code, "and 4 calls" in ran.out, "line 2, which is damaged" in ran.err) == (0, True, True)
    serve(tmp_path / "b")
    engine, layouts = fresh_gemm(), {"x": Layout.of(x[:40, 1:]), "weight": Layout.of(weight.T)}
    assert fetch(engine, layouts=layouts, options=PickOptions(knobs={"block_k": 32})).binaries[0].cached
    with pytest.raises(MissingBinaryError):
        fetch(engine, options=PickOptions(knobs={"block_k": 32}), m=40, n=48, k=64, dtype="fp16")


@pytest.mark.parametrize("recorded", [1, 32])
@pytest.mark.parametrize(
    "tensors",
    [
        lambda s: [torch.empty(2, s, 4, 64).half().transpose(1, 2)] * 3,
        lambda s: [each.transpose(1, 2) for each in torch.empty(2, s, 12, 64).half().chunk(3, 2)],
        lambda s: [torch.empty(2, 4, 128, 64).half()[:, :, :s]] * 3,
        lambda s: [torch.empty(1, s, 4, 64).half().transpose(1, 2).expand(2, -1, -1, -1)] * 3,
    ],
    ids=["transposed", "fused", "sliced", "expanded"],
)
def test_a_varied_call_has_the_strides_that_the_program_will_give(tensors, recorded):
    def problem(s):
        layouts = dict(zip("qkv", map(Layout.of, tensors(s)), strict=True))
        sizes = {"batch": 2, "kv_heads": 4, "seqlen_q": s, "seqlen_k": s}
        return kp.engine("attention")._spec.signature.problem(sizes, layouts)

    *_, longest = varied([Call(problem(recorded))], {"seqlen_q": [1, 100], "seqlen_k": [1, 100]})
    assert longest.problem.layouts == problem(100).layouts


def test_the_builds_settings_reach_recorded_calls_and_a_measured_miss_is_recorded(
    pretend, serve, cli, tmp_path, monkeypatch, device
):
    def miss(*_):
        raise MissingBinaryError

    x, weight = (torch.empty(size, 8192, dtype=torch.float16, device=device) for size in (1, 256))
    with monkeypatch.context() as patch, pytest.raises(MissingBinaryError):
        patch.setattr("kernelpick.runtime.measuring.load_program", miss)
        for name, value in {
            "RECORD": tmp_path / "calls",
            "MODE": "measure",
            "PIN": "gemm:block_k=64",
        }.items():
            patch.setenv(f"KERNELPICK_{name}", str(value))
        fresh_gemm()(x, weight)
    monkeypatch.setenv("KERNELPICK_MAX_WORKSPACE", "0")
    folder, target = kp.engine("gemm")._spec.folder, find_target("mi300x")
    assert (
        cli("bundle", folder, "--calls", tmp_path / "calls", "--target", "mi300x", "-o", tmp_path / "b")[0]
        == 0
    )
    serve(tmp_path / "b")
    built = fetch(
        fresh_gemm(), target, options=PickOptions(knobs={"block_k": 64}), m=1, n=256, k=8192, dtype="fp16"
    )
    assert built.program.workspace_bytes == 0


def test_verify_lists_the_recorded_calls_that_a_server_would_miss(
    pretend, serve, cli, tmp_path, monkeypatch, device
):
    def record(folder, x):
        with monkeypatch.context() as patch:
            patch.setenv("KERNELPICK_RECORD", str(tmp_path / folder))
            patch.setattr("kernelpick.runtime.engine.load_program", lambda *_: None)
            kp.engine(toy).plan(x)
        return "--calls", tmp_path / folder

    toy, x, bundle = write_toy(tmp_path / "toy"), torch.ones(4097, device=device), tmp_path / "bundle"
    built, alike, unaligned = record("a", x[:4096]), record("b", x[:4080]), record("c", x[1:])
    assert cli("bundle", *built, "--target", "h100", "--target", "mi300x", "-o", bundle).code == 0
    assert "covers 2 calls on sm_90 (h100), gfx942" in cli("cache", "verify", bundle, *built, *alike).out
    assert (
        cli("bundle", *unaligned, "--target", "h100", "-o", tmp_path / "more").code == 0
    )  # now in the cache
    ran = cli("cache", "verify", bundle, *built, *unaligned, "--json")
    places = [each.partition(": ")[0] for each in json.loads(ran.out)["faults"]]
    assert (ran.code, places) == (1, [f"{tmp_path}/c/test-scale.calls, line 1"] * 2)
    both = ["cache", "verify", bundle, tmp_path / "more", *built, *unaligned, "--target"]
    assert [cli(*both, each).code for each in ("h200", "mi300x", "a100")] == [0, 1, 1]
    moved = toy.rename(tmp_path / "moved")
    assert "with --engine" in cli("cache", "verify", bundle, *built).refused()
    assert cli("cache", "verify", bundle, *built, "--engine", moved).code == 0
    assert "name the bundle" in cli("cache", "verify", *built).refused()
    assert "give --calls" in cli("cache", "verify", bundle, "--target", "h100").refused()


def test_verify_picks_as_the_bundle_does_and_a_build_ignores_it(pretend, serve, cli, tmp_path, monkeypatch):
    line = {"format": 1, "engine": "sample:double", "problem": {"n": 256}, "layouts": {}, "wishes": {}}
    (tmp_path / "a.calls").write_text(json.dumps(line | {"folder": str(SAMPLES / "engine")}))
    build = ["bundle", "--calls", tmp_path, "--target", "h100", "-o"]
    with monkeypatch.context() as patch:
        patch.setenv("KERNELPICK_MODEL_DIR", str(SAMPLES / "models"))
        assert cli(*build, tmp_path / "by model").code == 0
    serve(tmp_path / "by model")
    assert cli(*build, tmp_path / "by prior").code == 0
    model, prior = (next((tmp_path / each).glob("entries/*")).name for each in ("by model", "by prior"))
    assert (model != prior, cli("cache", "verify", "--calls", tmp_path).code) == (True, 0)


def test_verify_takes_decorated_kernels_and_functions(pretend, cli, tmp_path, monkeypatch, device):
    def record(folder, name, n, dtype):
        x, found = (
            torch.zeros(n, dtype=dtype, device=device),
            runpy.run_path(str(file), run_name="wide")[name],
        )
        with monkeypatch.context() as patch:
            patch.setenv("KERNELPICK_RECORD", str(tmp_path / folder))
            patch.setenv("KERNELPICK_MODE", "predict")
            found(x) if name == "halves" else found[lambda meta: (-(-n // meta["BLOCK"]),)](x, n)
        return "--calls", tmp_path / folder

    (file := tmp_path / "wide.py").write_text(WIDE + HALVES)
    for name in "fill", "halves":
        built, bundle = record(name, name, 64, torch.float32), tmp_path / f"{name} bundle"
        assert cli("bundle", *built, "--target", "mi300x", "-o", bundle).code == 0
        assert cli("cache", "verify", bundle, *built, *record(name, name, 4096, torch.float32)).code == 0
        ran = cli("cache", "verify", bundle, *record(f"{name} fp16", name, 64, torch.float16), "--json")
        assert ran.code == 1 and any(
            f"line 1: wide:{name} " in each for each in json.loads(ran.out)["faults"]
        )


def test_tables_and_several_engines(pretend, cli, tmp_path):
    (tmp_path / "layers.csv").write_text("n,k,dtype\n512,1024,bf16\n1024,512,fp16\n")
    problems = [
        "--problems",
        f"gemm:{tmp_path}/layers.csv",
        "--vary",
        "gemm:m=1..3",
        "-p",
        "test:scale:n=64,65",
    ]
    ran = cli("bundle", "gemm", write_toy(tmp_path / "toy"), *problems, "--target", "h100", "--count")
    assert [line.rpartition(" and ")[2] for line in ran.out.splitlines()[1:]] == ["6 calls", "2 calls"]
    assert not (tmp_path / "builder" / "v1").exists()


def test_only_force_replaces_a_bundle_and_nothing_else_is_replaced(pretend, cli, tmp_path):
    command = ["bundle", write_toy(tmp_path / "toy"), "--target", "h100", "-p", "n=64", "-o"]
    assert "is not a bundle" in cli(*command, tmp_path / "toy", "--force").refused()
    assert cli(*command, tmp_path / "b").code == 0
    assert "give --force" in cli(*command, tmp_path / "b").refused()
    assert cli(*command, tmp_path / "b", "--force", "--json").json["compiled"] == 0
    (tmp_path / "toy" / "bundle.json").write_text("{}")
    assert "is not a bundle" in cli(*command, tmp_path / "toy", "--force").refused()
    assert "cannot write" in cli(*command, tmp_path / "toy" / "bundle.json" / "b").refused()


@pytest.mark.parametrize(
    ("args", "words"),
    [
        ("", "name an engine"),
        ("gemm", "has no problems"),
        ("gemm -p m=1..8", "needs a value for n, k, dtype"),
        ("gemm -p m=8..1", "m=8..1 is empty"),
        ("gemm -p m=1..", "it must be a 64-bit integer"),
        ("gemm -p mm=1", "did you mean 'm'?"),
        ("gemm -p m=1..9999,n=1..9999", "narrow a range"),
        ("gemm --vary m=1..8", "use -p"),
        ("gemm rms_norm -p m=1", "start it with its engine, as in gemm:m=1"),
        ("gemm --calls absent", "has no recorded calls"),
        ("gemm --problems .", "is a folder; name the table in it"),
        ("gemm --max-workspace lots", "a number of bytes"),
    ],
)
def test_bad_input_gets_one_line(cli, args, words):
    assert words in cli("bundle", "--target", "h100", "--count", *args.split()).refused()


def test_recorded_calls_of_a_folders_engine_need_that_folder(cli, tmp_path):
    (tmp_path / "mine.calls").write_text('{"format": 1, "engine": "local:mine", "problem": {}}')
    assert "name its folder" in cli("bundle", "--target", "h100", "--count", "--calls", tmp_path).refused()
