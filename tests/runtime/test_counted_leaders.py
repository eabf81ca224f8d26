"""The general model chooses which of an engine's variants are timed, from the launches of its dispatch."""

import numpy as np
import pytest

import kernelpick as kp
from kernelpick.heuristics.pick.selector import PickOptions
from kernelpick.jit.backend import Binary, context_of
from kernelpick.jit.compiler import Compiler
from kernelpick.jit.triton_backend.counting.dispatches import DispatchCounter
from kernelpick.runtime.resolver import Resolver
from kernelpick.variants.target import find_target
from support import KERNELS, launch, write_toy

H100, MI300X = find_target("h100"), find_target("mi300x")
FIELDS = [
    {"name": "block", "type": "int", "enum": [256, 1024]},
    {"name": "num_warps", "type": "int", "default_value": 4},
    {"name": "rounds", "type": "int", "enum": [*range(1, 13)]},
]
# Only the source shows that every round after the first is wasted.
REPEATING = """
import triton
import triton.language as tl


@triton.heuristics({"EVEN": lambda args: args["n"] % args["BLOCK"] == 0})
@triton.jit
def scale(x, out, n, rounds, BLOCK: tl.constexpr, EVEN: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    for _ in range(rounds):
        tl.store(out + offsets, 2 * tl.load(x + offsets, EVEN | (offsets < n)), offsets < n)
"""


@pytest.fixture(autouse=True)
def _measuring(monkeypatch):
    monkeypatch.setenv("KERNELPICK_MODE", "measure")
    monkeypatch.setenv("KERNELPICK_SCORER", "numpy")


def toy(folder, kernels=REPEATING, **changes):
    return write_toy(folder, kernels=kernels, kmd={"fields": FIELDS}, **changes)


def leaders(engine, target=H100, *, for_bundle=True, options=None, **problem):
    spec = kp.engine(engine)._spec
    resolver = Resolver(spec, target, for_bundle=for_bundle)
    return resolver.resolve(spec.signature.problem(problem), options or PickOptions()).to_time()


def rounds(variants):
    return [each.metadata["rounds"] for each in variants]


def test_the_leaders_follow_from_the_source(tmp_path):
    folder = toy(tmp_path)
    counted, by_prior = (rounds(leaders(folder, MI300X, for_bundle=each, n=2**22)) for each in (True, False))
    assert counted[0] == 1
    assert len(counted) == 8
    assert np.mean(counted) < 4 < np.mean(by_prior)


def test_a_variant_pays_for_each_of_its_launches(tmp_path):
    again = launch(name="again", when="rounds > 4")
    folder = toy(tmp_path, KERNELS, udd={"launches": [launch(), again]})
    assert max(rounds(leaders(folder, n=2**22, options=PickOptions(knobs={"block": 1024}))[:4])) == 4


@pytest.mark.parametrize("fault", ["    try: pass\n    finally: pass\n", "raise OSError\n"])
def test_kernels_that_cannot_be_read_still_have_leaders(tmp_path, fault):
    assert len(leaders(toy(tmp_path, REPEATING + fault), n=2**22)) == 8


def test_picking_for_another_gpu_still_runs_none_of_the_engines_code(tmp_path):
    engine = kp.engine(toy(tmp_path, f"open({str(tmp_path / 'ran')!r}, 'w').close()\n{REPEATING}"))
    assert engine.explain(n=4096, target="gfx942").winner == engine.pick(n=4096, target="gfx942")
    assert not (tmp_path / "ran").exists()
    leaders(tmp_path, n=4096)
    assert (tmp_path / "ran").exists()


def test_a_pack_with_precedence_leads():
    problem = {"m": 512, "n": 4096, "k": 4096, "dtype": "bf16"}
    picked = kp.engine("gemm").pick(**problem, target="mi300x")
    assert {each.template.id for each in leaders("gemm", MI300X, **problem)} == {picked.template.id}


def test_every_launch_of_a_schedule_is_counted_with_its_grid():
    """With intermediates, and descriptors that only some variants have."""
    spec, context = kp.engine("gemm")._spec, context_of(H100)
    problem = spec.signature.problem({"m": 64, "n": 1024, "k": 8192, "dtype": "bf16"})
    selector = Resolver(spec, H100).selector()
    in_triton = PickOptions(knobs={"backend": "triton"})
    variants = [each for each in selector.native()[::41] if selector.admits(each, problem, in_triton)]
    programs = [[] for _ in variants]
    for rows, counts, sizes in DispatchCounter(spec, context, variants)(problem):
        assert not counts.unread
        for row, each in zip(rows, sizes.programs, strict=True):
            programs[row].append(each)
    schedules = [spec.schedule(each, problem, context).launches for each in variants]
    assert programs == [[np.prod(each.grid) for each in launches] for launches in schedules]
    assert {*map(len, programs)} == {1, 2}


@pytest.mark.parametrize("queries", [1, 500])
def test_the_attention_kernels_are_read(queries):
    spec, context = kp.engine("attention")._spec, context_of(H100)
    sizes = {"batch": 2, "heads": 8, "kv_heads": 2, "seqlen_q": queries, "seqlen_k": 500, "head_size": 64}
    problem, selector = (
        spec.signature.problem({**sizes, "dtype": "bf16", "causal": True}),
        Resolver(spec, H100).selector(),
    )
    no_gluon = PickOptions(knobs={"backend": "triton"})
    variants = [each for each in selector.native()[::7] if selector.admits(each, problem, no_gluon)]
    launches = DispatchCounter(spec, context, variants)(problem)
    assert {row for each in launches if each.counts.dots for row in each.rows} == set(range(len(variants)))


def test_a_server_times_the_leaders_that_its_bundle_holds(tmp_path, cli, monkeypatch):
    binary = Binary("kernel", "cubin", b"", 0, 0, 0, 32, "")
    monkeypatch.setattr(Compiler, "_compile", lambda *_: (binary, True))
    monkeypatch.setenv("KERNELPICK_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(Resolver, "device", property(lambda self: None if self._for_bundle else "MI300X"))
    folder, found = toy(tmp_path / "toy"), {}
    for mode in ("measure", "predict"):
        with monkeypatch.context() as patch:
            patch.setenv("KERNELPICK_MODE", mode)
            assert (
                cli("bundle", folder, "--target", "mi300x", "-p", "n=4096", "-o", tmp_path / mode).code == 0
            )
        monkeypatch.setenv("KERNELPICK_BUNDLE", str(tmp_path / mode))
        found[mode] = leaders(folder, MI300X, for_bundle=False, n=4096)
    assert found["predict"][0] == kp.engine(folder).pick(n=4096, target="mi300x")
    monkeypatch.delenv("KERNELPICK_BUNDLE")  # as `bundle` does
    assert found["measure"] == leaders(folder, MI300X, n=4096) != found["predict"]
