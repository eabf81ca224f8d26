"""What only a plain function does under `kp.template`. The conformance suite has the rest."""

import copy
import importlib
import inspect
import json
import logging
import pickle
import re
import sys
from dataclasses import make_dataclass
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

import kernelpick as kp
from kernelpick.heuristics.pick.rules import PickOptions
from kernelpick.jit.device import current_device
from kernelpick.jit.triton_backend.counting.functions import LaunchCounter
from kernelpick.jit.triton_backend.dry_run import GUESSED, dry_runs
from kernelpick.jit.triton_backend.writes import written_by
from kernelpick.jit.worker import Worker
from kernelpick.runtime.measuring import Trials
from kernelpick.variants.counts import UnreadableError
from kernelpick.variants.target import find_target

ROOT = Path(__file__).parents[2]
EXPERTS = f"{ROOT}/examples/moe_table.py:experts"
blocks = kp.template(key=[], enum={"BLOCK": [16, 32, 64]})


@triton.jit
def add(x, y, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, at < n) + tl.load(y + at, at < n), at < n)


def launch(x, y, out, block):
    add[lambda meta: (-(-x.shape[0] // meta["BLOCK"]),)](x, y, out, x.shape[0], block)
    return out


@pytest.fixture(autouse=True)
def _own_timings(tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELPICK_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("KERNELPICK_SCORER", "numpy")


@pytest.fixture
def load(monkeypatch):
    """Imports a module afresh, as a new process would."""

    def load(folder, name):
        monkeypatch.syspath_prepend(folder)
        importlib.invalidate_caches()
        sys.modules.pop(name, None)
        monkeypatch.setitem(sys.modules, name, importlib.import_module(name))
        return sys.modules[name]

    return load


def sources(caplog, call, *args):
    caplog.clear()
    with caplog.at_level(logging.DEBUG, "kernelpick"):
        call(*args)
    return re.findall(r"source: (.*)", caplog.text)


def meta(*shape, dtype=torch.half):
    return torch.empty(shape, dtype=dtype, device="meta")


@pytest.mark.parametrize("scale", [1, pytest.param(100, marks=pytest.mark.gpu)])
def test_a_function_that_sorts_tokens_is_tuned_and_its_model_serves_unseen_sizes(
    load, cli, caplog, monkeypatch, brief, scale
):
    with monkeypatch.context() as patch:
        patch.setenv("KERNELPICK_TUNE", "1")
        if scale == 1:  # comparing results and sampling would take most of the interpreter's time
            patch.setattr(Trials, "_race", lambda _, launches: [*range(1, len(launches) + 1)])
            patch.setattr("kernelpick.jit.vote._Vote.run", lambda *args: {})
        example = load(ROOT / "examples", "moe_table")
        for tokens in (1, 2, 4, 7, 12, 20, 33, 48):
            example.check(scale * tokens)
    assert "installed a model" in cli("tune", "--", "true").out
    monkeypatch.setattr(Trials, "measure", None)
    example = load(ROOT / "examples", "moe_table")
    found = [sources(caplog, example.check, scale * tokens) for tokens in (7, 9, 40, 9)]
    assert found == [["tuned"], ["model"], ["model"], []]


def test_a_vllm_table_picks_by_the_nearest_number_of_tokens(load, cli, caplog):
    example, target = load(ROOT / "examples", "moe_table"), current_device().target
    (table,) = example.TABLES
    if target.arch != "sm_90":
        pytest.skip("the table is an H100's")
    assert cli("import", table, "--rename", "M=x_0,E=weights_0,N=weights_1", "--install", EXPERTS).code == 0
    for tokens, nearest in [(3, "1"), (40, "64"), (170, "256")]:
        assert sources(caplog, example.check, tokens) == ["imported"]
        assert (
            json.loads(table.read_text())[nearest].items() <= example.experts.best_config.all_kwargs().items()
        )


@pytest.mark.parametrize(
    ("file", "keys", "renames"),
    [
        ("N=8,K=4,device_name=NVIDIA_H100_80GB_HBM3,dtype=fp8_w8a8,block_shape=[128, 128]", ("1", "99"), ""),
        ("gfx942-GEMM-A16W16-N=8-K=4", ("M_LEQ_16", "any"), ",kpack="),
    ],
    ids=["sglang", "aiter"],
)
def test_other_tables_attach_too(load, cli, tmp_path, file, keys, renames):
    rows = [{"BLOCK": 16, "cache_modifier": None, "kpack": 2}, {"BLOCK": 64, "cache_modifier": ".cg"}]
    rows = rows if renames else [{name: row[name] for name in ("BLOCK", "cache_modifier")} for row in rows]
    (table := tmp_path / f"{file}.json").write_text(json.dumps(dict(zip(keys, rows, strict=True))))
    options = ["import", table, "--rename", f"M=x_0,N=w_0,K=w_1{renames}"]
    (family,) = cli(*options, "--json").json["families"]
    (tmp_path / "tabled.py").write_text(
        f"import kernelpick as kp\n@kp.template(key=[], grid_variants={family['grid_variants']})\n"
        "def linear(x, w, **config): return x @ w.T"
    )
    assert cli(*options, "--install", f"{tmp_path}/tabled.py:linear").code == 0
    linear, target = load(tmp_path, "tabled").linear, family["target"]["arch"]
    picks = [linear.pick(meta(m, 4), meta(8, 4), target=target).metadata["BLOCK"] for m in (9, 70)]
    assert picks == [16, 64]


@pytest.mark.gpu
def test_a_graph_replays_it_with_other_routes(load, device):
    experts = load(ROOT / "examples", "moe_table").experts
    weights = torch.randn(4, 48, 80, device=device).half() / 9
    for tokens, warm in [(100, True), (150, False)]:  # the second is first met in the capture
        x, routes = torch.randn(tokens, 80, device=device).half(), torch.randint(4, (tokens,), device=device)
        if warm:
            experts(x, weights, routes)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            out = experts(x, weights, routes)
        routes.random_(4)
        graph.replay()
        exact = torch.einsum("mk,mnk->mn", x.float(), weights[routes].float())
        torch.testing.assert_close(out.float(), exact, atol=2e-3, rtol=2e-3)


@pytest.mark.gpu
def test_on_a_gpu_it_reads_lengths_from_the_cpu_and_no_stale_memory_hides_a_fault(device):
    @blocks
    def twice(total, x, length, *, BLOCK):
        workspace, n = torch.empty_like(x), int(length.add_(1))
        launch(x[: n // BLOCK * BLOCK if BLOCK == 64 else n], x, workspace, BLOCK)
        launch(total, x, total, BLOCK)
        return workspace

    total, x, length = torch.ones(96, device=device), torch.ones(96, device=device), torch.tensor(95)
    with pytest.warns(kp.KernelpickWarning, match="rejecting BLOCK=64.*32 of 96 elements of the result"):
        assert twice(total, x, length).eq(2).all()
    assert (total.unique().tolist(), int(length)) == ([2], 96)


def test_one_in_place_changes_its_arguments_once(device):
    @blocks
    def accumulate(total, x, *, BLOCK):
        x.mul_(2)
        return launch(total, x, total, BLOCK)

    total, x = torch.ones(100, device=device), torch.ones(100, device=device)
    assert accumulate(total, x) is total
    assert (total.unique().tolist(), x.unique().tolist(), len(accumulate.fn.configs_timings)) == ([3], [2], 3)
    accumulate(total, x=x)
    assert total.unique().tolist() == [7]


def test_each_returned_tensor_is_compared_unless_its_shape_follows_the_variant(device):
    @blocks
    def sums(x, *, BLOCK):
        wrong = launch(x, x * (3 if BLOCK == 32 else 1), torch.empty_like(x), BLOCK)
        return {"padded": x.new_ones(BLOCK), "parts": [x + 1, None, wrong]}

    x = torch.randn(100, device=device)
    with pytest.warns(kp.KernelpickWarning, match=r"rejecting BLOCK=32.*differs.*the result\[2\]") as caught:
        assert torch.equal(sums(x)["parts"][2], 2 * x)
    assert len(caught) == 1


@pytest.mark.parametrize("holder", [SimpleNamespace, make_dataclass("Holder", ["y"])])
def test_a_tensor_in_a_returned_object_is_compared(device, holder):
    @blocks
    def held(x, *, BLOCK):
        return holder(y=launch(x, x * (3 if BLOCK == 32 else 1), torch.empty_like(x), BLOCK))

    with pytest.warns(kp.KernelpickWarning, match="rejecting BLOCK=32.*differs"):
        held(torch.randn(40, device=device))


@pytest.mark.parametrize("form", [torch.Tensor.to_sparse, lambda x: (x * 1j).conj()])
def test_a_sparse_or_conjugated_result_is_compared(device, form):
    with pytest.warns(kp.KernelpickWarning, match="rejecting BLOCK=32.*differs"):
        blocks(lambda x, *, BLOCK: form(x + (BLOCK == 32)))(torch.ones(40, device=device))


@pytest.mark.parametrize("dtype", [torch.int64, torch.bool])
def test_zeros_that_it_returns_are_not_taken_for_unwritten(device, dtype):
    @blocks
    def negatives(x, *, BLOCK):
        return (launch(x, x, torch.empty_like(x), BLOCK) < (0 if BLOCK != 32 else 9)).to(dtype)

    with pytest.warns(kp.KernelpickWarning, match="rejecting BLOCK=32") as caught:
        assert not negatives(torch.ones(40, device=device)).any()
    assert len(caught) == 1


@pytest.mark.parametrize(("change", "words"), [(torch.Tensor.half, "torch.float16"), (id, "no tensor")])
def test_a_variant_that_returns_another_kind_of_result_is_refused(device, change, words):
    @blocks
    def split(x, *, BLOCK):
        return change(x) if BLOCK == 32 else x + 0

    with pytest.raises(kp.InputError, match=f"BLOCK=32 returns {words}"):
        split(torch.ones(40, device=device))


def test_a_workspace_that_one_variant_leaves_partly_unwritten_is_found(device):
    @blocks
    def twice(x, *, BLOCK):
        workspace = torch.empty_like(x)
        launch(x[: len(x) // BLOCK * BLOCK if BLOCK == 64 else None], x, workspace, BLOCK)
        return workspace + 0

    with pytest.warns(
        kp.KernelpickWarning, match="rejecting BLOCK=64.*36 of 100 elements of the result unwritten"
    ):
        twice(torch.randn(100, device=device))


def test_one_that_refuses_random_values_is_still_timed(device):
    @blocks
    def whole(x, *, BLOCK):
        assert x.is_meta or torch.equal(x, x.round())
        return launch(x, x, torch.empty_like(x), BLOCK)

    with pytest.warns(kp.KernelpickWarning, match="results are not compared"):
        assert whole(torch.ones(40, device=device)).eq(2).all()


def test_a_warm_call_is_told_from_one_that_needs_a_decision(device, caplog):
    @kp.template(key=["x_1", "scale"], enum={"BLOCK": [16]})
    def first(x, others=(), seed=0, *, scale=1.0, flag=False, BLOCK):
        return x

    x = torch.ones(4, 6, device=device)
    calls = [(x,), (x[:, :3],), (x.half(),), (x.T.contiguous().T,), (x, [x]), (x, [x.half()])]
    calls = [lambda args=args: first(*args) for args in calls]
    calls += [lambda: first(x, scale=2.0), lambda: first(x, flag=True)]
    assert [len(sources(caplog, each)) for each in calls * 2] == [1] * 8 + [0] * 8
    assert not sources(caplog, lambda: first(x=x + 1, seed=5, scale=1.0))


def test_it_stands_in_for_the_function(load, device):
    experts = load(ROOT / "examples", "moe_table").experts
    assert (experts.__name__, [*inspect.signature(experts).parameters]) == (
        "experts",
        ["x", "weights", "routes"],
    )
    assert copy.deepcopy(experts) is experts is pickle.loads(pickle.dumps(experts))
    x, weights = torch.ones(3, 16, device=device).half(), torch.ones(2, 16, 16, device=device).half()
    args = x, weights, torch.tensor([1, 0, 1], device=device)
    best, *_, last = kp.rank(experts, None, args)
    assert experts.pick(*args) == best != last
    assert experts.using(last)(*args).eq(16).all()
    assert experts(x[:0], weights, args[2][:0]).shape == (0, 16)


def test_the_general_model_adds_up_a_variants_launches(load):
    linear = load(ROOT / "benchmarks", "split_k").linear

    def split(m, n, k):
        return kp.rank(linear, None, (meta(m, k), meta(n, k)), target="h100")[0].metadata["SPLIT_K"]

    assert split(16, 256, 16384) >= 8 and split(2048, 8192, 1024) == 1

    @kp.template(key=[], enum={"PASSES": [3, 1, 2]})
    def repeat(x, *, PASSES):
        for _ in range(PASSES):
            launch(x, x, x, 1024)

    assert [each.metadata["PASSES"] for each in kp.rank(repeat, None, (meta(2**20),), target="h100")] == [
        1,
        2,
        3,
    ]


@triton.jit
def copy_span(x, span, BLOCK: tl.constexpr):
    at = x + tl.program_id(0) * span + tl.arange(0, BLOCK)
    tl.store(at, tl.load(at))


@pytest.mark.parametrize(("gap", "vector"), [(0, 8), (1, 1)])
def test_an_integer_that_host_code_derives_from_the_variant_keeps_its_alignment(gap, vector):
    def host(x, BLOCK):
        copy_span[(8,)](x, BLOCK + gap, BLOCK)

    runs = dry_runs(host, {"x": meta(2**16)}, [{"BLOCK": 1024}, {"BLOCK": 2048}], find_target("h100"))
    (launched,) = LaunchCounter()(runs)
    assert all(np.all(each.vector == vector) for each in launched.counts.accesses)


def test_a_dry_run_stands_in_for_the_device_and_skips_other_autotuners():
    tuned = [
        each([triton.Config({"BLOCK": n}) for n in (16, 32)], [])(add)
        for each in (triton.autotune, kp.autotune)
    ]

    def host(x, BLOCK):
        assert x.is_cuda and x.data_ptr() % 16 == 2 and x[7:].data_ptr() % 16 == 0
        with torch.cuda.device(x.device):
            out = torch.empty(64, 64, device="cuda").to(x.device, torch.half).cuda()
        programs = torch.cuda.get_device_properties(x.device).multi_processor_count
        add.run(
            x, TensorDescriptor.from_tensor(out, [BLOCK, 8]), x[7:], 1, BLOCK, grid=(programs,), warmup=False
        )
        for each in tuned:
            each[(1,)](x, x, x, 1)
        with pytest.raises(TypeError):
            int(x.data_ptr())

    usual = triton.runtime.JITFunction.run
    (run,) = dry_runs(host, {"x": torch.ones(99).half()[1:]}, [{"BLOCK": 16}], find_target("mi300x"))
    ((args, _),) = (each.arguments for each in run.launches)
    assert (run.launches[0].grid, args[0].data_ptr() % 16, args[2].data_ptr() % 16) == ((304, 1, 1), 2, 0)
    assert (run.unread, tuned[0].cache) == (["the launch of add, which is not a plain Triton kernel"], {})
    assert triton.runtime.JITFunction.run is usual


inner_kernel = kp.autotune([triton.Config({"BLOCK": n}) for n in (16, 32)], [])(add)
tritons_kernel = triton.autotune([triton.Config({"BLOCK": n}) for n in (64, 128)], [])(add)


@kp.template(key=[], enum={"BLOCK": [8, 256, 512]}, constraints=["BLOCK >= x_0"])
def inner_function(x, *, BLOCK):
    assert x.shape[0] <= BLOCK
    return launch(x, x, torch.empty_like(x), BLOCK)


@kp.template(key=[], enum={"COPIES": [1, 2]})
def nesting(x, *, COPIES):
    out = inner_function(x.repeat(COPIES))
    inner_kernel[(1,)](out, out, out, 9)
    tritons_kernel[(1,)](x, x, torch.empty_like(x), 9)
    return out[:9]


def test_a_bundle_has_what_the_kernels_that_it_calls_may_choose(device, tmp_path, monkeypatch):
    from kernelpick.bundling.gather import Sources, gather  # it imports pandas

    monkeypatch.setenv("KERNELPICK_RECORD", str(tmp_path))
    monkeypatch.setitem(vars(tritons_kernel), "do_bench", lambda launch, quantiles: [1, 1, 1])
    assert nesting(torch.ones(9, device=device)).tolist() == [4] * 9
    sources = Sources([], [], [], [tmp_path])
    (part,) = gather([f"{__file__}:nesting"], sources, [find_target("gfx942")], [PickOptions()])
    assert {json.loads(each.spec)["constants"][0][1] for each in part.requests} == {16, 32, 64, 128, 256, 512}
    part.describe(engines := [], {}), part.describe_inner(engines, {})
    assert {each["name"].rpartition(":")[2] for each in engines} == {"nesting", "inner_function", "add"}


def test_host_code_that_reads_integers_is_read_with_zeros(load):
    align = load(ROOT / "examples", "grouped_experts").align

    def host(x, BLOCK):
        slots, owners = align(x.float().argmax(1), 4, BLOCK)
        add[(len(owners),)](x[slots.clamp(max=99)], slots, x, int(slots.max()), BLOCK)

    runs = dry_runs(host, {"x": meta(100, 4)}, [{"BLOCK": 16}, {"BLOCK": 64}], find_target("h100"))
    assert [(run.launches[0].grid[0], run.launches[0].args[3], run.unread) for run in runs] == [
        (7, 100, [GUESSED]),
        (2, 100, [GUESSED]),
    ]
    with pytest.raises(UnreadableError, match="on meta tensors, BLOCK=1"):
        dry_runs(lambda x, BLOCK: x.tolist(), {"x": meta(9)}, [{"BLOCK": 1}], find_target("h100"))


SOURCE = """
import torch, triton, triton.language as tl, kernelpick as kp
WORKSPACES, SHIFT = {}, 0

@triton.jit
def helper(values): return 2 * values

@triton.jit
def kernel(x, BLOCK: tl.constexpr): tl.store(x + tl.arange(0, BLOCK) % 16, helper(1.0))

KERNELS = {"only": kernel}

class Ops:
    calls = 0
    def __init__(self): self.again = self.launch
    def launch(self, x, block): KERNELS["only"][(1,)](x, block); Ops.calls += 1

OPS = Ops()

@kp.template(key=[], enum={"BLOCK": [16, 32]})
def inner(x, *, BLOCK): OPS.launch(x, BLOCK)

@kp.template(key=[], enum={"STEP": [1, 2]})
def outer(x, *, STEP):
    WORKSPACES.setdefault(x.device, torch.zeros(4, device=x.device))
    inner(x)
    return x + SHIFT + 0
"""


def test_its_source_is_the_function_and_all_that_it_launches(load, tmp_path, device):
    def code(number, old="", new=""):
        (tmp_path / f"source_{number}.py").write_text(SOURCE.replace(old, new))
        return load(tmp_path, f"source_{number}").outer._runner.live

    edits = [
        ("2 * values", "3 * values"),
        ("(1.0)", "(2.0)"),
        ("(1,)", "(2,)"),
        ("+ 0", "+ 1"),
        ("{}, 0", "{}, 1"),
    ]
    codes = [code(number, *edit).code for number, edit in enumerate([("", ""), *edits])]
    assert len(set(codes)) == 6
    used = code(9, "\n\n", "\n\n\n")
    assert sys.modules["source_9"].outer(torch.zeros(32, device=device))[0] == 2
    vars(used).pop("code")
    assert used.code == codes[0]


def test_a_first_call_compiles_each_binary_once_in_forks_and_a_bundle_serves_it(tmp_path, cli):
    def scene(name, **settings):
        env = {
            "TRITON_INTERPRET": "0",
            "KERNELPICK_CACHE_DIR": f"{tmp_path}/{name}",
            "KERNELPICK_SCORER": "numpy",
        }
        worker = Worker(env | {"TRITON_CACHE_DIR": f"{tmp_path}/{name}-triton", **settings})
        try:
            found = worker.call("first_calls:function_call", str(tmp_path), timeout=200)
            if name == "first":  # only a variant that changes no argument may start, and then give way
                assert worker.call("first_calls:function_gives_way", timeout=200) == ((128, 2), (128, 3))
            return found
        finally:
            worker.close()

    first = scene("first", KERNELPICK_RECORD=str(tmp_path / "calls"))
    assert first == {"pick": 128, "compiles": ("fill False",) * 3 + ("zero False",), "on_own_tensor": 2}
    named = [
        f"{ROOT}/tests/first_calls.py:two_steps",
        "--calls",
        tmp_path / "calls",
        "--target",
        "gfx942",
        "--json",
    ]
    launches = cli("compile", *named, "-o", tmp_path / "out").json["launches"]
    assert [(each["symbol"], each["grid"]) for each in launches] == [("zero", [1, 1, 1]), ("fill", [2, 1, 1])]
    assert cli("bundle", *named, "-o", tmp_path / "bundle").code == 0
    served = scene("served", KERNELPICK_BUNDLE=str(tmp_path / "bundle"), KERNELPICK_NO_COMPILE="1")
    assert served == first | {"compiles": ()}
    assert (
        "cannot hold a function's host code" in cli("export", *named[:3], "-o", tmp_path / "engine").refused()
    )


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.gpu)])
def test_torch_compile_keeps_its_picks_and_its_writes(backend, device, caplog):
    @kp.template(key=["x_0"], enum={"BLOCK": [16, 32]})
    def step(total, x, count, scale=1.0, *, BLOCK):
        launch(total, x, total, BLOCK)
        return total, None, launch(x * scale, x, torch.empty_like(x), BLOCK)[:count]

    def model(total, x):
        same, _, out = step(total, x, len(x) - 2, scale=3.0)
        return same + 1, out + 1

    torch.compiler.reset()
    compiled, results = torch.compile(model, backend=backend, fullgraph=True, dynamic=True), []
    for n, stance in [(40, "default"), (70, "fail_on_recompile")]:
        total, x = torch.ones(n, device=device), torch.ones(n, device=device)
        with torch.compiler.set_stance(stance):
            assert sources(caplog, lambda: results.append(compiled(total, x))) == ["measured"]  # noqa: B023
        assert [each.tolist() for each in (total, *results[-1])] == [[2] * n, [3] * n, [5] * (n - 2)]
    assert {str(each._opoverload._schema).count("!") for each in step._runner.operators.values()} == {1}


@triton.jit
def put(values, place):
    tl.store(place, values)


@triton.jit
def writes(read, indices, direct, by_helper, atomic, block, either, other, described, flag):
    at = tl.load(indices + tl.arange(0, 8))
    source, target = read + at, direct + at
    values = tl.load(source).to(read.dtype.element_ty)
    tl.store(target, values, source != 0)
    put(place=by_helper + at, values=values)
    tl.atomic_add(atomic, 1)
    tl.store(tl.advance(tl.make_block_ptr(block, (8,), (1,), (0,), (8,), (0,)), (8,)), values)
    place = either
    for _ in range(2):
        tl.store(place, 0)
        place = tl.where(flag > 0, other, place)
    described.store([0], values)


def test_a_parameter_counts_as_written_unless_it_is_only_loaded():
    assert set(writes.arg_names) - written_by(writes.fn) == {"read", "indices", "flag"}


@pytest.mark.parametrize(
    ("function", "options", "words"),
    [
        (lambda x, *, BLOCK: x, {"enum": {"BLOK": [1]}}, "no parameter 'BLOK'.*did you mean 'BLOCK'"),
        (lambda x, *, BLOCK: x, {"enum": {"BLOCK": [1], "num_warps": [4]}}, "no parameter 'num_warps'"),
        (lambda x, BLOCK, y: x, {}, "BLOCK .* comes before y"),
        (lambda *x, BLOCK: x, {}, "each argument by name"),
        (
            lambda x, *, BLOCK, A: x,
            {"grid_variants": [{"A": 1}, {}]},
            "have no A; give the parameter a default",
        ),
        (lambda x, *, BLOCK: x, {"grid_variants": [{"BLOCK": 1}, ...]}, "dicts, and Ellipsis is not"),
        (lambda x, *, BLOCK: x, {"key": len}, "needs its variants"),
        (lambda x, *, BLOCK: (yield x), {}, "is a generator"),
        (staticmethod(lambda x, *, BLOCK: x), {}, "right on a plain function"),
        (lambda x, *, BLOCK: x, {"key": ["M"]}, "the key names 'M'"),
        (lambda x, *, BLOCK: x, {"constraints": ["BLOCK < y_0"]}, "y_0"),
    ],
)
def test_a_bad_template_is_refused(function, options, words):
    with pytest.raises(kp.InputError, match=words):
        kp.template(**{"key": [], "enum": {"BLOCK": [1]}} | options)(function)


def test_a_bad_call_is_refused(device):
    function, x = blocks(lambda x, *, BLOCK: None), torch.ones(4, device=device)
    with pytest.raises(kp.InputError, match="is given BLOCK, which its variants choose"):
        function(x, BLOCK=16)
    with pytest.raises(TypeError, match="too many positional arguments"):
        function(x, 16)
    with pytest.raises(kp.InputError, match="would use up the iterator parts"):
        blocks(lambda parts, *, BLOCK: sum(parts))(each for each in [x, x])


def test_a_constraint_reads_numpys_integers_and_only_the_floats_in_the_key(device):
    def chosen(x, n, p, *, BLOCK):
        return x * BLOCK

    space = {"enum": {"BLOCK": [16, 32]}, "constraints": ["(BLOCK == 16) == (n * p < 1)"]}
    function, x = kp.template(key=["p"], **space)(chosen), torch.ones((), device=device)
    assert [function(x, np.int64(n), p) for n, p in [(1, 0.5), (4, 0.5), (4, 0.1)]] == [16, 32, 16]
    with pytest.raises(kp.InputError, match=r"reads p, .* add it to the key"):
        kp.template(key=[], **space)(chosen)(x, 1, 0.5)


def test_a_variant_that_raises_is_named_and_the_callers_own_fault_is_left_as_it_is(device):
    @blocks
    def picky(x, *, BLOCK):
        if x.dim() != 1:
            raise IndexError("x must be flat")
        x += 1 // (BLOCK - 32)

    x = torch.zeros(8, device=device)
    with pytest.raises(kp.InputError, match=r"the variant BLOCK=32 raises ZeroDivisionError.*a constraint"):
        picky(x)
    with pytest.raises(IndexError, match=r"x must be flat\nkernelpick called .*picky with BLOCK="):
        picky(x.view(2, 4).half())
    assert not x.any()
