"""Layouts as part of any engine's problem: from a call, through a sweep, to a model and its winners."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import kernelpick as kp
from kernelpick.heuristics.fitting.evaluation import evaluate_model
from kernelpick.heuristics.fitting.features import derive_features
from kernelpick.heuristics.fitting.timings import Timings
from kernelpick.heuristics.model import Model, Ranker
from kernelpick.tuning.dataset import read_sweeps
from kernelpick.tuning.harness.host import Host, checksums
from kernelpick.variants.descriptors.build import load_engine
from kernelpick.variants.expr import Lit, Ref, op
from kernelpick.variants.problem import Layout
from kernelpick.variants.target import find_target
from support import KERNELS, id_of, toy_descriptors, write_toy

GEMM = kp.engine("gemm")
SIZES = {"m": 24, "n": 8, "k": 16, "dtype": "fp16"}


def layout_of(problem):
    return {name: value for name, value in problem.values.items() if "." in name}


@pytest.mark.parametrize(
    ("x", "symbols"),
    [
        (torch.empty(24, 16), {}),
        (torch.empty(24, 20), {}),  # its sizes say that its rows are unaligned
        (torch.empty(24, 32)[:, :16], {}),
        (torch.empty(16, 1).T, {}),
        (torch.empty(16, 24).T, {"x.order": (1, 0), "x.alignment": 16}),
        (torch.empty(16, 22).T, {"x.order": (1, 0), "x.alignment": 4}),
        (torch.empty(24, 20)[:, :16], {"x.alignment": 8}),
        (torch.empty(24, 24)[:, :20], {"x.alignment": 16}),
        (torch.empty(24, 32)[:, 4:20], {"x.alignment": 2}),
        (torch.empty(24, 32)[:, ::2], {"x.alignment": 2}),
    ],
)
def test_a_call_has_symbols_only_for_what_its_sizes_do_not_imply(x, symbols):
    x = torch.empty(2000, dtype=torch.half).as_strided(x.shape, x.stride(), x.storage_offset())
    problem, _ = GEMM._problem((x, x.new_empty(8, x.shape[1])), {})
    assert layout_of(problem) == symbols
    again = problem.signature.problem(json.loads(json.dumps(problem.values)))
    assert again.values == problem.values
    made = Host(GEMM._spec).tensors(again, 0, torch.device("cpu"))["x"]
    assert Layout.of(made) == again.layouts["x"]
    assert not made.isnan().any()
    before = checksums([made])
    made[-1, -1] += 1
    assert checksums([made]) != before


@given(st.lists(st.integers(2, 20), min_size=2, max_size=4), st.sampled_from([2, 4, 8, 16]), st.randoms())
def test_any_order_and_alignment_can_be_laid_out(dims, alignment, random):
    order = tuple(random.sample(range(len(dims)), len(dims)))
    layout = Layout.contiguous("bf16", tuple(dims)).arranged(order, alignment)
    assert (layout.order or tuple(range(len(dims))), layout.alignment) == (order, alignment)
    assert not layout.overlaps_itself


@pytest.mark.parametrize(
    ("symbol", "value", "words"),
    [
        ("x.order", (0, 0), r"must list the axes \[0, 1\]"),
        ("x.order", "T", "a list of integers"),
        ("x.alignment", 3, "one of 2, 4, 8, 16"),
        ("x.oder", (1, 0), "did you mean 'x.order'"),
        ("out.order", (1, 0), "has no 'out.order'"),
    ],
)
def test_bad_layouts(symbol, value, words):
    with pytest.raises(kp.InputError, match=words):
        GEMM.pick(**SIZES, **{symbol: value}, target="h100")


def test_batch_invariance_holds_the_same_values_in_every_layout():
    options = {"m": 512, "n": 4096, "k": 4099, "dtype": "bf16", "target": "h100", "batch_invariant": True}
    picks = [GEMM.pick(**options, **each) for each in ({}, {"x.order": (1, 0), "weight.order": (1, 0)})]
    assert (
        len({(each.template.id, each.metadata["block_k"], each.metadata["split_k"]) for each in picks}) == 1
    )


def test_layouts_are_features_but_not_sizes():
    problems = [
        {"n": n, "x.order": order, "x.alignment": at}
        for n in (64, 96)
        for order, at in [(None, None), ((1, 0), 16), ((1, 0), 4)]
    ]
    problem, variant = np.divmod(np.arange(12), 2)
    frames = pd.DataFrame(problems), pd.DataFrame({"block": [16, 32]}), pd.DataFrame(index=range(2))
    features = derive_features(
        Timings(*frames, problem, variant, 1.0 + np.arange(12) % 5), find_target("h100")
    )
    found = [each.refs for each in features if any("x." in name for name in each.refs)]
    assert found == [{"problem.x.order"}, {"problem.x.alignment"}]


def test_a_model_that_reads_layouts_is_evaluated_on_timings_that_name_none():
    problem, variant = np.divmod(np.arange(8), 2)
    frames = (
        pd.DataFrame({"n": [8, 16, 32, 64]}),
        pd.DataFrame({"block": [16, 32]}),
        pd.DataFrame(index=range(2)),
    )
    # The second variant is the faster, but for a transposed x.
    features = (op("!=", op("present", Ref("problem.x.order")), op("==", Ref("kernel.block"), 32)),)
    zero, one = np.zeros(1, np.float32), np.ones(1, np.float32)
    ranker = Ranker(features, zero, one, zero, one, (((one[None], zero),),))
    model = Model(
        target=find_target("h100"),
        ranker=ranker,
        shortlist=({"block": 16}, {"block": 32}),
        facts={},
        rejected=(),
        in_range=Lit(True),
    )
    found = evaluate_model(model, Timings(*frames, problem, variant, 2.0 - variant))
    assert found.pickers["model"].summary().worst == 1


def add_pack(folder):
    """Gives the toy engine another kernel, in a new pack's folder."""
    (folder / "more").mkdir()
    (folder / "more" / "kernels.py").write_text(KERNELS.replace("from . ", "from .. "))
    source, toy = {"kind": "triton", "source": "kernels.py", "entry": "scale"}, toy_descriptors()
    ukd = toy["ukd"] | {"id": id_of("more"), "kernel_source": source}
    pack = {"id": id_of("pack"), "name": "more", "runs": "when_named", "kernelDescriptors": [ukd]}
    (folder / "more" / "toy.kdp.json").write_text(json.dumps(toy["kdp"] | pack))
    return folder


def test_recorded_layouts_are_swept_and_earlier_sweeps_still_count(tmp_path, cli, device, monkeypatch):
    folder, x = write_toy(tmp_path / "toy"), torch.arange(129.0, device=device)
    plain, misaligned, first, second = x[:128], x[1:], tmp_path / "first", tmp_path / "second"
    (tmp_path / "plain.csv").write_text("n\n128\n")

    def sweep(problems, out):
        assert cli("sweep", folder, "--problems", problems, "--budget", "all", "--force", "-o", out).code == 0

    def sources():
        engine = kp.Engine(load_engine(folder))
        return [engine.explain(each).source for each in (plain, misaligned)]

    sweep(tmp_path / "plain.csv", first)
    folder = add_pack(shutil.copytree(folder, tmp_path / "later"))
    assert sources() == ["swept", "prior"]

    monkeypatch.setenv("KERNELPICK_RECORD", str(tmp_path))
    kp.engine(folder)(misaligned)
    kp.engine(folder)(x[:64])
    sweep(tmp_path / "test-scale.jsonl", second)
    assert sources() == ["swept", "swept"]
    merged = read_sweeps([first, second])
    assert "kernels in more" in merged.origin
    problems = [(each["n"], each["x.alignment"]) for each in merged.timings.records("problem")]
    assert problems == [(128, None), (128, 4), (64, None)]
