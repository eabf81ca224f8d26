"""Every front end resolves alike: `explain`, `pick` and the launch agree, and no wrong config wins."""

import json
import logging
import re
from contextlib import contextmanager

import pytest
import torch
import triton
from fronts import BLOCKS, DECORATORS, Front

import kernelpick as kp
from kernelpick import settings
from kernelpick.decorated.resolver import KernelResolver
from kernelpick.jit.device import current_device
from kernelpick.runtime.rejections import rejected_variants
from kernelpick.tuning.dataset import Columns, read_dataset


@pytest.fixture
def agreed(front, cli, caplog, tmp_path, monkeypatch):
    """The block and the source that a launch, `pick` and both forms of `explain` all give."""
    calls = tmp_path / "calls"

    def agreed(n):
        front.restart()
        caplog.clear()
        with caplog.at_level(logging.DEBUG, "kernelpick"), monkeypatch.context() as patch:
            patch.setenv("KERNELPICK_RECORD", str(calls))
            assert front.launch(n)
        block, source = re.findall(r"-> BLOCK=(\d+).*source: (.*)", caplog.text)[-1]
        assert front.pick(n) in (int(block), None)
        for form in ([], ["--calls", calls]):
            said = cli("explain", front.reference, "-p", front.problem(n), *form, "--json").json
            assert (said["winner"]["metadata"]["BLOCK"], said["source"]) == (int(block), source)
        return int(block), source

    return agreed


@pytest.fixture
def tune(front, cli, monkeypatch, tmp_path, brief):
    """Times the kernel at these sizes, as `tune` does. An engine has the same times fitted from a table."""

    def tune(sizes, fastest):
        if front.is_engine:
            rows = [f"{n},{block},{1 + abs(block - fastest.block)}" for n in sizes for block in BLOCKS]
            (table := tmp_path / "times.csv").write_text("\n".join(["n,BLOCK,time", *rows]))
            columns = ["--problem", "n", "--variant", "BLOCK", "--time", "time"]
            done = cli("fit", table, *columns, "--engine", front.reference, "--install")
        else:
            with monkeypatch.context() as patch:
                patch.setenv("KERNELPICK_TUNE", "1")
                front.restart()
                assert all(map(front.launch, sizes))
            done = cli("tune", "--", "true")
        assert done.code == 0, done.err
        front.restart()

    return tune


@contextmanager
def rejecting(how):
    with pytest.warns(kp.KernelpickWarning, match=rf"rejecting BLOCK=64.*{how}") as caught:
        yield
    assert len([each for each in caught if "rejecting" in str(each.message)]) == 1


def test_a_kernel_that_was_never_timed(front, agreed, fastest, monkeypatch):
    monkeypatch.setenv("KERNELPICK_MODE", "predict")
    assert (agreed(100)[1], fastest.races) == ("prior" if front.is_engine else "general", 0)


def test_a_pin_goes_before_all_else(front, agreed, fastest, cli, monkeypatch):
    monkeypatch.setenv("KERNELPICK_MODE", "measure")
    assert agreed(100) == (64, "measured")
    (variant,) = (
        each for each in cli("expand", front.reference, "--json").json if each["metadata"]["BLOCK"] == 32
    )
    monkeypatch.setenv("KERNELPICK_PIN", f"scale:{variant['id']}")
    assert cli("explain", front.reference, "-p", "n=100", "--json").json["source"] == "pin"
    front.restart()
    assert front.pick(100) in (32, None)


@pytest.mark.parametrize("block", [16, 64])
def test_what_a_first_call_measured(front, agreed, fastest, cli, monkeypatch, block):
    monkeypatch.setenv("KERNELPICK_MODE", "measure" if front.is_engine else "")
    fastest.block = block
    assert cli("explain", front.reference, "-p", "n=100", "--json").json["to_measure"] == 3
    assert [agreed(100), agreed(100), fastest.races] == [(block, "measured"), (block, "measured"), 1]


def test_imported_winners_sit_beside_a_model(front, agreed, fastest, tune, cli, tmp_path):
    fastest.block = 32
    tune(range(16, 400, 40), fastest)
    (file := tmp_path / "tuned.json").write_text(
        json.dumps({"M_LEQ_100": {"BLOCK": 16, "num_warps": 1, "num_stages": 3}})
    )
    dropped = ",num_stages=" if front.kind in ("template", "function") else ""
    dropped = ",num_warps=,num_stages=" if front.is_engine else dropped
    options = ["--target", current_device().target.product, "--rename", f"M=n{dropped}"]
    assert cli("import", file, *options, "--install", front.reference).code == 0
    races = fastest.races
    assert [agreed(50), agreed(200)] == [(16, "imported"), (32, "model")]
    assert front.is_engine or agreed(56) == (32, "tuned")
    assert fastest.races == races


def test_exact_winners(front, agreed, fastest, tune, cli, tmp_path):
    if front.is_engine:
        assert cli("sweep", front.reference, "--budget", "all", "--force", "-o", tmp_path / "sweep").code == 0
        assert agreed(48)[1] == "swept"
        return
    for fastest.block, n in [(16, 100), (64, 200)]:
        tune([n], fastest)
    assert [agreed(100), agreed(200), fastest.races] == [(16, "tuned"), (64, "tuned"), 2]


@pytest.mark.parametrize(
    ("fault", "how"), [("writes nothing", "noth|unwritten"), ("skips a tail", "36 of 100")]
)
def test_a_wrong_config_never_wins_a_first_call(front, agreed, fastest, monkeypatch, fault, how):
    front.write(fault)
    monkeypatch.setenv("KERNELPICK_MODE", "measure" if front.is_engine else "")
    with rejecting(f"({how})"):
        assert [agreed(100), agreed(100), fastest.races] == [(32, "measured"), (32, "measured"), 1]
    monkeypatch.setenv("KERNELPICK_MODE", "predict")
    large = 100_001 if front.is_engine else 10_001  # where 64 would be predicted, but for the rejection
    assert all(agreed(n)[0] != 64 for n in (70, large))


def test_a_rejection_binds_the_model_and_earlier_winners(front, agreed, fastest, tune, monkeypatch):
    front.write("skips a tail")
    tune(range(64, 704, 64), fastest)  # none of these has a tail
    assert front.pick(128) in (64, None)
    monkeypatch.setenv("KERNELPICK_MODE", "measure")
    front.restart()
    assert front.launch(128)
    with rejecting("unwritten"):
        assert front.launch(100)
    assert front.launch(128) and front.pick(128) != 64
    monkeypatch.delenv("KERNELPICK_MODE")
    assert all(agreed(n)[0] != 64 for n in (128, 130))


def test_tune_keeps_no_wrong_winner(front, agreed, fastest, tune):
    if front.is_engine:
        pytest.skip("an engine is swept, and sweeps have their own planted faults")
    front.write("writes nothing")
    with rejecting(""):
        tune([100, 200], fastest)
    assert [agreed(100), agreed(200)] == [(32, "tuned")] * 2


def test_a_mended_config_returns_once_it_passes_where_it_failed(front, agreed, fastest, monkeypatch):
    monkeypatch.setenv("KERNELPICK_MODE", "measure")
    front.write("skips a tail")
    with rejecting(""):
        assert agreed(100)[0] == 32
    front.write("none")
    assert front.launch(128) and front.pick(128) != 64
    assert front.launch(100) and front.pick(100) in (64, None)
    assert agreed(200) == (64, "measured")


@pytest.mark.gpu
@pytest.mark.parametrize("front", ["template", "autotune"], indirect=True)
def test_a_rejection_binds_torch_compile(front, fastest, device):
    front.write("writes nothing")
    with rejecting(""):
        assert front.launch(2**24)
    kernel = front.kernel

    @torch.compile(fullgraph=True)
    def double(x):
        out = torch.zeros_like(x)
        kernel[lambda meta: (triton.cdiv(2**24, meta["BLOCK"]),)](x, out, 2**24)
        return out

    assert double(torch.ones(2**24, device=device)).eq(2).all()


def test_a_rejection_binds_the_same_constexprs_among_variants_that_were_not_timed(
    fastest, device, monkeypatch, tmp_path
):
    monkeypatch.setenv("KERNELPICK_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(KernelResolver, "most_measured", 4)
    monkeypatch.setattr("kernelpick.decorated.resolver.LEADERS", 4)
    monkeypatch.setitem(DECORATORS, "template", DECORATORS["template"].replace("[1]", "[1, 2, 4]"))
    monkeypatch.setattr(KernelResolver, "_leaders", leaders_with_one_large_block)
    front = Front("template", tmp_path / "kernel", device)
    front.write("skips a tail")
    with rejecting(""):
        assert front.launch(100)
    front.restart()
    assert (front.pick(100), front.launch(100), fastest.races) == (32, True, 1)
    rejected = rejected_variants(front.kernel._runner.space.spec, current_device().target.arch)
    assert sorted(tuple(each.metadata.values()) for each in rejected) == [(64, 1), (64, 2), (64, 4)]


def leaders_with_one_large_block(resolver, problem, options, most):
    ranked = resolver._ranked(problem, options)
    return sorted(ranked, key=lambda each: (each.metadata["num_warps"], each.metadata["BLOCK"]))[:most]


def test_a_first_calls_times_are_kept_for_fit_and_install_nothing(front, fastest, tmp_path):
    for n in (64, 128, 64):
        front.restart()
        assert front.launch(n)
    assert not any(settings.model_dir().iterdir())
    if not front.is_engine:  # which measures only when asked to
        kept = read_dataset([tmp_path / "cache" / "first-calls"], Columns(), None).timings
        assert (kept.problems["n"].tolist(), sorted(kept.time)) == ([128, 64], [1, 1, 33, 33, 49, 49])
