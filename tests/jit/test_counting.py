"""The work that is counted in a kernel's source, against what the interpreter and the compiler find."""

import json
import re
from collections import Counter

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime import interpreter
from triton.tools.tensor_descriptor import TensorDescriptor

from kernelpick.heuristics.general.demands import Demands
from kernelpick.jit.triton_backend.live import LiveKernel
from kernelpick.runtime.compiling import default_compiler
from kernelpick.tuning.corpus import CASES
from kernelpick.tuning.corpus.sampling import space
from kernelpick.variants.counts import UnreadableError
from kernelpick.variants.target import find_target

H100 = find_target("h100")
BLOCKS = [{"BLOCK": 64}, {"BLOCK": 256}]


def meta(*shape, dtype=torch.float16):
    return torch.empty(shape, dtype=dtype, device="meta")


def count(kernel, configs, *args, grid=(1,), hooks=(), **kwargs):
    return LiveKernel(kernel).counter(configs, hooks)(args, kwargs, grid)


def totals(counts, sizes):
    """The elements and flops of a whole launch, for each config."""
    runs, found = sizes.runs.mean(axis=1) * sizes.programs, Counter()
    for each in counts.accesses:
        found[each.kind] += runs[each.block] * each.elements
    for each in counts.dots:
        found["flops"] += runs[each.block] * 2 * each.batch * each.m * each.n * each.k
    return {name: values.tolist() for name, values in found.items()}


@pytest.mark.skipif(not triton.knobs.runtime.interpret, reason="the interpreter is the oracle")
@pytest.mark.parametrize(
    "name",
    [
        "matmul",
        "linear_gelu",
        "flash_forward",
        "softmax",
        "causal_conv1d",
        "selective_scan",
        "int4_gemv",
        "rope",
    ],
)
def test_the_interpreter_does_what_is_counted(name, monkeypatch):
    done, builder = Counter(), interpreter.InterpreterBuilder

    def watch(method, kind, amount):
        original = getattr(builder, method)

        def watched(self, *args, **kwargs):
            done[kind] += amount(*args)
            return original(self, *args, **kwargs)

        monkeypatch.setattr(builder, method, watched)

    watch("create_masked_load", "load", lambda pointers, *_: pointers.data.size)
    watch("create_masked_store", "store", lambda pointers, *_: pointers.data.size)
    watch("create_dot", "flops", lambda a, b, *_: 2 * a.data.size * b.data.shape[-1])
    case = CASES[name]
    launch, configs = case.build(case.tiny_problem, "cpu"), [space(name)[0], space(name)[-1]]
    counted = totals(*count(case.kernel.fn, configs, *launch.args, grid=launch.grid))
    for place, config in enumerate(configs):
        done.clear()
        case.kernel.fn.run(*launch.args, grid=launch.grid, warmup=False, **config)
        assert {kind: each[place] for kind, each in counted.items()} == done


@pytest.mark.parametrize(("k", "pipelined"), [(4096, True), (4095, False)])
def test_the_compiler_uses_the_shared_memory_that_is_counted(k, pipelined):
    case, config = CASES["matmul"], {"BLOCK_M": 64, "BLOCK_N": 32, "BLOCK_K": 32, "GROUP_M": 8}
    config |= {"num_warps": 4, "num_stages": 4}
    launch = case.build({"m": 512, "n": k, "k": k, "dtype": "float16"}, "meta")
    counts, _ = count(case.kernel.fn, [config], *launch.args, grid=launch.grid)
    binary = (
        default_compiler().get(LiveKernel(case.kernel.fn).request(launch.args, config, H100), H100).binary
    )
    shared = json.loads(binary.loader)["metadata"]["shared"]
    assert Demands(counts, H100).shared.tolist() == [shared] == [(64 + 32) * 32 * 2 * (4 if pipelined else 1)]


def test_every_kernel_of_the_corpus_is_read():
    guessed = set()
    for name, case in CASES.items():
        launch = case.build(case.tiny_problem, "meta")
        counts, sizes = count(case.kernel.fn, space(name)[:4], *launch.args, grid=launch.grid)
        assert np.isfinite(sizes.runs).all()
        assert {"store", "atomic"} & {each.kind for each in counts.accesses}
        guessed |= {name} if counts.unread else set()
    assert guessed == {"sparse_matvec", "paged_decode"}


@triton.jit
def strided(x, out, n, step, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + index, tl.load(x + index * step, index < n), index < n)


@pytest.mark.parametrize(
    ("n", "step", "vector", "run"), [(1024, 1, 8, 64), (1000, 1, 1, 64), (1024, 2, 1, 8), (1024, 512, 1, 1)]
)
def test_an_access_is_as_wide_as_its_stride_and_mask_allow(n, step, vector, run):
    counts, _ = count(strided, BLOCKS[:1], meta(n * step), meta(n), n, step)
    assert (counts.accesses[0].vector, counts.accesses[0].run) == (vector, run)


@triton.jit
def rounded(x, out, n, OF: tl.constexpr, BLOCK: tl.constexpr):
    strided(x, out, n // OF * OF, 1, BLOCK)


@pytest.mark.parametrize(("n", "multiple", "vector"), [(1024, 1, 8), (1004, 1, 1), (1004, 4, 4)])
def test_a_size_that_is_rounded_keeps_its_known_divisor(n, multiple, vector):
    counts, _ = count(rounded, BLOCKS[:1], meta(n), meta(n), n, multiple)
    assert counts.accesses[0].vector == vector


def test_steps_of_a_sector_or_more_share_a_reading():
    counter = LiveKernel(strided).counter(BLOCKS)
    found = [counter((meta(64 * step), meta(64), 64, step), {}, (1,))[0] for step in (16, 32, 512, 8, 4, 8)]
    assert [found.index(each) for each in found] == [0, 0, 0, 3, 4, 3]
    assert [each.accesses[0].run for each in found] == [1, 1, 1, 2, 4, 2]


@triton.jit
def every_other(x, out, stride, ROWS: tl.constexpr):
    rows, columns = tl.arange(0, ROWS)[:, None], tl.arange(0, 32)[None, :]
    tl.store(out + rows * stride + columns, tl.load(x + rows * stride + 2 * columns))


def test_threads_lie_across_the_rows_where_the_compiler_puts_them_so():
    args = meta(32, 64), meta(32, 64), 64
    counts, _ = count(every_other, [{"ROWS": 32}], *args)
    binary = default_compiler().get(LiveKernel(every_other).request(args, {"ROWS": 32}, H100), H100).binary
    across = 32 if json.loads(binary.loader)["metadata"]["shared"] else 1  # to turn the tile for its store
    assert [float(each.rows) for each in counts.accesses] == [across, 1]


@triton.jit
def decayed_product(a, decay, b, out):
    rows, depth = tl.arange(0, 16)[:, None], tl.arange(0, 64)[None, :]
    left = tl.load(a + rows * 64 + depth) * tl.exp2(tl.load(decay + rows * 64 + depth))
    tl.store(out + rows * 64 + depth, tl.dot(left.to(tl.float16), tl.load(b + depth.T * 64 + depth)))


def test_each_warp_computes_the_operand_that_it_needs():
    args = meta(16, 64), meta(16, 64, dtype=torch.float32), meta(64, 64), meta(16, 64)
    counts, _ = count(decayed_product, [{"num_warps": 1}, {"num_warps": 4}], *args)
    alone, shared = Demands(counts, H100).cycles["special"][0]
    assert shared == 4 * alone > 0  # the four lie side by side, and all need the same 16 rows


def test_a_mask_keeps_only_part_of_a_large_tile():
    _, sizes = count(strided, BLOCKS, meta(96), meta(96), 96, 1)
    assert sizes.fill.tolist() == [[0.75, 0.375]] * 2


def test_a_new_size_is_counted_as_a_first_reading_would_count_it():
    case = CASES["linear_gelu"]
    configs = space("linear_gelu")[::40]
    counter, readings = LiveKernel(case.kernel.fn).counter(configs), set()
    for m, n, k in [(64, 256, 128), (1000, 4096, 1024), (77, 512, 256), (77, 500, 256), (77, 512, 160)]:
        launch = case.build({"m": m, "n": n, "k": k, "dtype": "float16"}, "meta")
        counts, sizes = counter(launch.args, {}, launch.grid)
        fresh, expected = count(case.kernel.fn, configs, *launch.args, grid=launch.grid)
        np.testing.assert_equal([*sizes, *counts.accesses], [*expected, *fresh.accesses])
        readings.add(counts)
    assert len(readings) == 4  # a new m shares one, but not a new alignment or value of a heuristic


@triton.jit
def doubled(x):
    return x + x, tl.exp(x)


@triton.jit
def branching(x, out, n, BLOCK: tl.constexpr, MODE: tl.constexpr):
    tl.static_assert(BLOCK <= 64)
    index = tl.arange(0, BLOCK)
    value, _unused = doubled(tl.load(x + index))
    for _ in range(n):
        if MODE == "twice":
            value += tl.load(x + index)
        elif MODE == "twice":
            value += never_defined  # noqa: F821 (no config comes here)
        elif BLOCK > 64:
            value *= tl.sqrt(index.to(tl.float32))
    tl.store(out + index, value)


def test_each_config_takes_its_own_branch_and_dead_or_hoisted_code_costs_less():
    configs = [{"BLOCK": 64, "MODE": "twice"}, {"BLOCK": 64, "MODE": None}, {"BLOCK": 128, "MODE": None}]
    counts, sizes = count(branching, configs, meta(128), meta(128), 10)
    assert totals(counts, sizes)["load"] == [64 * 11, 64, 128]
    assert [each.block for each in counts.arithmetic if each.special] == [0]
    assert counts.compiles.tolist() == [1, 1, 0]


@triton.heuristics({"TRIPS": lambda args: max(args["n"] // args["BLOCK"], 1)})
@triton.jit
def counting_down(x, n, BLOCK: tl.constexpr, TRIPS: tl.constexpr):
    left = TRIPS * BLOCK
    while left > 0:
        left -= BLOCK
        tl.store(x + left + tl.arange(0, BLOCK), 0.0)


def test_a_grid_or_heuristic_that_takes_no_column_is_called_for_each_value():
    def grid(meta):
        return (min(meta["TRIPS"], 8),)

    counts, sizes = count(counting_down, BLOCKS, meta(1024), 1024, grid=grid)
    assert (sizes.programs.tolist(), totals(counts, sizes)["store"]) == ([8, 4], [8 * 1024, 4 * 1024])


@pytest.mark.parametrize(
    ("rule", "most_calls"),
    [
        (lambda block, n: (min(n // block, 16), 3), 2),
        (lambda block, n: (n // block,) if block < 100 else (2, max(n // block, 5), block), 3),
        (lambda block, n: (n // block if n < 5000 else min(n // block, 100),), 2),
        (lambda block, n: (triton.next_power_of_2(n // block),), 32),
        (lambda block, n: (next(each for each in range(1, n) if each * block >= n),), 32),
        (lambda block, n: (int(n / block),), 32),
        (lambda block, n: (n // block,) if isinstance(block, int) else None, 32),
    ],
)
def test_a_grid_that_branches_gives_each_config_its_own_size(rule, most_calls):
    blocks, calls = range(16, 16 * 33, 16), []
    counter = LiveKernel(rows_of).counter([{"BLOCK": each} for each in blocks])
    for n in (4096, 8192, 1024):
        calls.clear()
        _, sizes = counter((meta(n), n, 512), {}, lambda meta, n=n: calls.append(0) or rule(meta["BLOCK"], n))
        assert sizes.programs.tolist() == [np.prod(rule(each, n)) for each in blocks]
    assert len(calls) <= most_calls


@triton.jit
def copy_blocks(source, target, trips, BLOCK: tl.constexpr):
    for trip in range(trips):
        target.store([trip * BLOCK, 0], source.load([trip * BLOCK, 0]))


def test_a_hook_sets_the_blocks_of_descriptors_and_the_call_keeps_its_own():
    def hook(args):
        args["source"].block_shape = args["target"].block_shape = [args["BLOCK"], 32]

    given = [TensorDescriptor.from_tensor(torch.empty(1024, 32), [16, 32]) for _ in range(2)]
    counts, sizes = count(copy_blocks, BLOCKS, *given, 4, hooks=[hook] * 2)
    assert totals(counts, sizes) == {kind: [4 * 64 * 32, 4 * 256 * 32] for kind in ("load", "store")}
    assert [(each.bulk, each.vector) for each in counts.accesses] == [(True, 4)] * 2
    assert given[0].block_shape == [16, 32]


def test_hooks_run_again_for_a_new_value_of_a_constexpr_that_they_read():
    def hook(args):
        args["source"].block_shape = args["target"].block_shape = [args["BLOCK"], 32]

    given = [TensorDescriptor.from_tensor(torch.empty(1024, 32), [16, 32]) for _ in range(2)]
    counter = LiveKernel(copy_blocks).counter([{"num_warps": 4}], [hook])
    loaded = [totals(*counter((*given, 4), {"BLOCK": block}, (1,)))["load"] for block in (64, 256)]
    assert loaded == [[4 * 64 * 32], [4 * 256 * 32]]


@triton.jit
def column_sums(x, out, rows, columns, BLOCK: tl.constexpr):
    block = tl.make_block_ptr(x, (rows, columns), (columns, 1), (0, 0), (BLOCK, 32), (1, 0))
    total = tl.zeros([32], tl.float32)
    for _ in range(tl.cdiv(rows, BLOCK)):
        total += tl.sum(tl.load(block, boundary_check=(0, 1)), 0)
        block = tl.advance(block, (BLOCK, 0))
    tl.store(out + tl.arange(0, 32), total)


@pytest.mark.skipif("transposed_matmul" not in CASES, reason="this Triton has no block pointers")
def test_a_block_pointer_counts_as_the_pointers_and_mask_that_it_stands_for():
    counts, sizes = count(column_sums, BLOCKS, meta(128, 32), meta(32), 128, 32)
    assert totals(counts, sizes)["load"] == [128 * 32, 256 * 32]
    assert (counts.accesses[0].vector, sizes.fill[0].tolist()) == (8, [1, 0.5])


@triton.jit
def rows_of(x, n, window, BLOCK: tl.constexpr):
    first = tl.program_id(0) * BLOCK
    for row in range(first, min(first + BLOCK, n)):
        tl.store(x + row, 0.0)
    for row in range(min(first + BLOCK, window)):
        tl.store(x + row, 0.0)


def test_a_short_last_tile_does_not_stand_for_half_the_programs():
    _, sizes = count(rows_of, BLOCKS, meta(4097), 4097, 512, grid=lambda meta: (4096 // meta["BLOCK"] + 1,))
    assert sizes.runs[1:].tolist() == [[[64, 256], [64, 256]], [[64, 256], [512, 512]]]


def outside(tile):
    return tile


@triton.jit
def puzzling(x, bounds, BLOCK: tl.constexpr):
    for start in range(tl.load(bounds), tl.load(bounds + 1), BLOCK):
        tl.store(x + start + tl.arange(0, BLOCK), outside(start))


@triton.jit
def broken(x, BLOCK: tl.constexpr):
    tl.store(x, tl.arange(0, BLOCK).no_such_thing[3])


def test_what_cannot_be_read_is_named():
    counts, sizes = count(puzzling, BLOCKS, meta(4096), meta(4, dtype=torch.int32))
    assert [re.search("`(.*)`", each)[1][:13] for each in counts.unread] == ["range(tl.load", "outside"]
    assert sizes.runs[1, 0].tolist() == [1024 / 64 + 0.5, 1024 / 256 + 0.5]
    with pytest.raises(UnreadableError, match=r"no_such_thing.* in broken"):
        count(broken, BLOCKS, meta(1))
    with pytest.raises(UnreadableError, match=r"the grid.*KeyError"):
        count(strided, BLOCKS, meta(8), meta(8), 8, 1, grid=lambda meta: (meta["other"],))


def test_without_a_launch_the_programs_follow_from_the_masks():
    case, configs = CASES["matmul"], space("matmul")[::100]
    counts, sizes = count(case.kernel.fn, configs, grid=None, M=1000, N=512, K=256)
    launch = case.build({"m": 1000, "n": 512, "k": 256, "dtype": "float16"}, "meta")
    assert totals(counts, sizes) == totals(*count(case.kernel.fn, configs, *launch.args, grid=launch.grid))
    assert counts.unread == ["the launch's grid and tensors, which were not given"]


@triton.jit
def halving(x, BLOCK: tl.constexpr):
    for level in tl.static_range(3):
        index = tl.arange(0, BLOCK >> level)
        tl.store(x + index, index + 1, index < tl.where(tl.program_id(0) % 2 == 0, 48, 1))


def test_a_tile_that_follows_an_unrolled_loop_is_taken_at_its_first_trip():
    counts, sizes = count(halving, BLOCKS, meta(256), grid=lambda meta: (512 // meta["BLOCK"],))
    assert (counts.accesses[0].elements.tolist(), sizes.fill.tolist()) == ([64, 256], [[0.75, 0.1875]])
    assert Demands(counts, H100).occupancy.shape == (2,)


@triton.jit
def gathered(x, BLOCK: tl.constexpr):
    index, rows = tl.arange(0, BLOCK), ()
    for row in tl.static_range(3):
        rows = rows + (tl.load(x + row * BLOCK + index),)  # noqa: RUF005
    tl.store(x + index, rows[0] + rows[1] + rows[2])


@triton.jit
def folded(x, BLOCK: tl.constexpr):
    index = tl.arange(0, BLOCK)
    cube = tl.reshape(tl.load(x + index), [2] * (BLOCK.bit_length() - 1))
    for axis in tl.static_range(BLOCK.bit_length() - 1):
        cube += tl.reshape(tl.arange(0, 2), [2] + [1] * axis)
    tl.store(x + index, tl.reshape(cube, [BLOCK]))


@triton.jit
def by_kind(x, n, BLOCK: tl.constexpr):
    index = tl.arange(0, BLOCK)
    if isinstance(n, tl.tensor) and n.dtype.is_ptr():
        n = tl.load(n)
    bits = tl.load(x + index).to(tl.dtype(f"uint{x.dtype.element_ty.primitive_bitwidth}"), bitcast=True)
    hashed = tl.where(tl.program_id(0) > 0, 0xFFFFFFFFFFFFFFFF, 1) * bits
    tl.store(x + index, libdevice.mul_rn(hashed.to(tl.float32), 2.0), (index < n).logical_and(bits > 0))


@triton.jit
def by_keyword(x, BLOCK: tl.constexpr):
    rows = tl.make_tensor_descriptor(x, [64, 256], [256, 1], [1, BLOCK])
    rows.store(offsets=[0, 0], value=rows.load(offsets=[1, 0]))
    rows.atomic_add(offsets=[2, 0], value=rows.load([3, 0]))


@pytest.mark.parametrize(
    ("kernel", "args", "loads"),
    [
        (gathered, [], [192, 768]),
        (folded, [], [64, 256]),
        (by_kind, [50], [64, 256]),
        (by_kind, [meta(1, dtype=torch.int32)], [65, 257]),
        (by_keyword, [], [128, 512]),
    ],
)
def test_python_that_the_compiler_runs_is_followed(kernel, args, loads):
    found = np.zeros((2, len(BLOCKS)))
    for rows, counts, sizes in LiveKernel(kernel).group_counter(BLOCKS, [None] * 2)(
        [meta(64, 256), *args], {}, (1,)
    ):
        assert not counts.unread
        found[:, rows] = [totals(counts, sizes)[kind] for kind in ("load", "store")]
    assert found.tolist() == [loads, [64, 256]]
