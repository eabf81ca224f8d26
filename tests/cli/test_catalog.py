from pathlib import Path

import pytest

import kernelpick as kp
from kernelpick.cli import demo
from kernelpick.jit.code_object import amdgpu_metadata
from kernelpick.jit.device import current_device
from support import KERNELS, run_python, without_gpu, write_toy

PROBLEM = "m=64,n=4096,k=4096,dtype=bf16"


def test_expand(cli):
    variants = cli("expand", "gemm", "--json").json
    assert len({each["id"] for each in variants}) == cli("expand", "gemm", "--count", "--json").json >= 500
    assert variants[0].keys() == {"id", "metadata"}
    assert len(cli("expand", "gemm").out.splitlines()) == len(variants) + 1


def test_explain(cli):
    why = cli("explain", "gemm", "--target", "h100", "-p", PROBLEM, "--json").json
    assert why["source"] == "model"
    assert why["winner"] in cli("expand", "gemm", "--json").json
    scores = [leader["score"] for leader in why["leaders"]]
    assert scores == sorted(scores, reverse=True)
    text = cli("explain", "gemm", "--target", "mi300x", "-p", PROBLEM, "--knob", "split_k=1").out
    assert "by the rule: split_k must be 1" in text
    assert "ranked by the analytic prior" in text


def test_compile_with_no_gpu_and_then_from_the_cache(tmp_path):
    env = without_gpu(KERNELPICK_CACHE_DIR=str(tmp_path / "cache"))
    command = ["-m", "kernelpick", "compile", "gemm", "--target", "gfx942", "-p", PROBLEM, "--json", "--out"]
    first, second = (run_python(*command, tmp_path / name, env=env).json for name in "ab")
    assert (first["cached"], second["cached"]) == (False, True)
    assert first["files"]
    for ours, theirs in zip(first["files"], second["files"], strict=True):
        code = Path(ours).read_bytes()
        assert ours.endswith(".hsaco")
        assert code == Path(theirs).read_bytes()
        assert amdgpu_metadata(code)["amdhsa.target"].endswith("gfx942")


def test_a_winner_that_fails_gives_way_unless_it_is_pinned(cli, tmp_path):
    options = [tmp_path / "toy", "--target", "sm_90", "-p", "n=4096"]
    write_toy(tmp_path / "toy")
    best, second = cli("explain", *options, "--json").json["leaders"][:2]
    refusal = f"    tl.static_assert(BLOCK != {best['metadata']['block']}, 'planted')\n    offsets ="
    write_toy(tmp_path / "toy", kernels=KERNELS.replace("    offsets =", refusal))
    built = cli("compile", *options, "--out", tmp_path, "--json").json
    assert (built["winner"]["id"], [each["id"] for each in built["passed_over"]]) == (
        second["id"],
        [best["id"]],
    )
    assert "planted" in cli("compile", *options, "--out", tmp_path, "--variant", best["id"]).refused(code=1)


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (["gem", "--target", "h100", "-p", PROBLEM], "did you mean 'gemm'?"),
        (["gemm", "--target", "gfx999", "-p", PROBLEM], "unknown target 'gfx999'"),
        (
            ["gemm", "--target", "h100", "-p", "m=1,n=1,k=1,dtype=fp32"],
            "dtype is 'fp32'; it must be one of fp16, bf16",
        ),
        (["gemm", "--target", "h100", "-p", "m=1"], "needs a value for n, k, dtype"),
        (["gemm", "--target", "h100", "-p", "m=one"], "m is 'one'; it must be a 64-bit integer"),
        (["gemm", "--target", "h100", "-p", "m:1"], "'m:1' is not of the form name=value"),
        (["gemm", "--target", "h100", "-p", PROBLEM, "-p", "m=2"], "m is given twice"),
    ],
)
def test_bad_input_gets_one_line(cli, args, words):
    assert words in cli("explain", *args, "--json").refused()


def test_a_malformed_descriptor_gets_one_line(cli, tmp_path):
    line = cli("expand", write_toy(tmp_path, ukd={"enum": {"block": [48]}})).refused()
    assert line == f"error: {tmp_path}/toy.ukd.json: enum.block: block is 48; it must be one of 32, 64, 128"


def test_no_variant_is_failed_work(cli, tmp_path):
    assert "3 by the rule" in cli("explain", write_toy(tmp_path), "--target", "h100", "-p", "n=1").refused(
        code=1
    )


def test_with_no_gpu_a_target_is_needed():
    assert (
        "give --target"
        in run_python("-m", "kernelpick", "explain", "gemm", "-p", PROBLEM, env=without_gpu()).refused()
    )


def test_the_demo_with_no_gpu():
    one_layer = "from kernelpick.cli import demo, main; demo.LAYERS = {'down': demo.LAYERS['down']}; main()"
    ran = run_python("-c", one_layer, "demo", env=without_gpu())
    assert ran.code == 0, ran.err
    hits = [line.split()[2:5] for line in ran.out.splitlines() if line.startswith("Second request")]
    assert len(hits) == 2
    assert all(found == asked != "0" for found, _, asked in hits)
    assert "is correct" in ran.out
    assert ran.out.endswith("no kernel was timed.\n")


@pytest.mark.gpu
def test_the_demo_on_a_gpu(cli):
    ran = cli("demo")
    assert ran.code == 0, ran.err
    assert "Every result is correct" in ran.out


def test_the_demos_timed_half_on_small_problems(capsys):
    engine = kp.engine("gemm")
    problem = engine._spec.signature.problem({"m": 3, "n": 32, "k": 64, "dtype": "fp16"})
    demo._run_on(current_device(), engine, {"tiny": problem})
    (row,) = [line.split() for line in capsys.readouterr().out.splitlines() if "tiny" in line]
    assert float(row[4]) <= float(row[5])


def test_expanding_to_nothing_is_not_silent(cli, tmp_path):
    ran = cli("expand", write_toy(tmp_path, ukd={"constraints": ["block < 0"]}), "--count")
    assert (ran.code, ran.out) == (0, "0\n")
    assert "has no variant" in ran.err


def test_a_printed_problem_can_be_given_back(cli, tmp_path):
    symbols = [
        {"name": "n", "type": "int"},
        {"name": "dims", "type": "int_list"},
        {"name": "limit", "type": "int", "nullable": True, "default_value": None},
    ]
    command = ["explain", write_toy(tmp_path, ued={"problem": symbols}), "--target", "h100", "-p"]
    printed = cli(*command, "n=64,dims=[4,8]").out.splitlines()[0].partition("(h100): ")[2]
    assert cli(*command, printed, "--json").json["problem"] == {"n": 64, "dims": [4, 8], "limit": None}


def test_a_bundle_may_vary_a_symbol_from_null(cli, tmp_path):
    symbols = [
        {"name": "n", "type": "int"},
        {"name": "mode", "type": "string", "enum": ["a"], "nullable": True},
    ]
    toy, table = write_toy(tmp_path / "toy", ued={"problem": symbols}), tmp_path / "p.csv"
    table.write_text("n\n64\n")
    ran = cli("bundle", toy, "--problems", table, "--vary", "mode=null,a", "--target", "h100", "--count")
    assert ran.out.endswith(" and 2 calls\n"), ran.err
