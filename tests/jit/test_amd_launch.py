"""The real Triton and FlyDSL launchers, driven from the cache into a stand-in HIP library."""

import hip_stand_in
import pytest
from hip_stand_in import expected, launched
from hip_stand_in.toy import ARGS, KERNELS, write_flydsl_toy

from kernelpick.jit.backend import lower
from kernelpick.runtime.compiling import compile_program
from kernelpick.runtime.engine import Engine
from kernelpick.runtime.registry import shipped
from kernelpick.variants.descriptors.build import load_engine
from kernelpick.variants.target import find_target
from support import toy_descriptors


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return hip_stand_in.build(tmp_path_factory.mktemp("hip"))


def compiled(folder, problem, knobs):
    engine = load_engine(folder)
    variant = Engine(engine).pick(**problem, knobs=knobs, target="gfx942")
    program = lower(engine, variant, engine.signature.problem(problem), find_target("gfx942"))
    return [each.binary for each in compile_program(program)]


def test_triton_launches_a_split_gemm(library):
    knobs = {"block_m": 64, "block_n": 64, "block_k": 64, "num_warps": 4, "num_stages": 2, "split_k": 2}
    case = shipped()["gemm"], {"m": 48, "n": 512, "k": 2048, "dtype": "bf16"}, knobs
    split, reduce = compiled(*case)
    (seen,) = launched(library, case)
    x, weight, out, partial = (("Q", seen["addresses"][name]) for name in ("x", "weight", "out", "workspace"))
    m, n, k, steps = (("i", value) for value in (48, 512, 2048, 16))
    scratch = [("Q", 0)] * 2  # Triton adds two pointers of its own
    assert split.shared_bytes >= 8192
    assert seen["launches"] == [
        expected(
            split,
            "gemm_split",
            [8, 2, 1],
            256,
            split.shared_bytes,
            x,
            weight,
            partial,
            m,
            n,
            k,
            k,
            k,
            steps,
            *scratch,
        ),
        expected(
            reduce, "gemm_reduce", [96, 1, 1], 128, reduce.shared_bytes, partial, out, m, n, n, *scratch
        ),
    ]


def test_flydsl_launches(library, tmp_path):
    pytest.importorskip("flydsl")
    vector = write_flydsl_toy(tmp_path / "vector"), {"n": 1000}, {"block": 128}
    # This one has strides to pass, declares no stream, and has a dispatch whose grid is not the host code's.
    kernels = KERNELS.replace(", stream: fx.Stream", "").replace(", stream=stream", "")
    tensors = [each | {"shape": ["n", 3]} for each in toy_descriptors()["ued"]["tensors"]]
    folder = write_flydsl_toy(
        tmp_path / "matrix",
        kernels=kernels.replace("[place]", "[place, 0]"),
        ued={"tensors": tensors},
        args=ARGS | {"factor": 0.5},
        grid={"x": 1},
    )
    matrix = folder, {"n": 200}, {"block": 64}
    binaries = [compiled(*case)[0] for case in (vector, matrix)]
    wanted = [(8, 128, ("i", 1000), 1000, 2.0), (4, 64, ("iiq", 200, 3, 3), 200, 0.5)]
    for binary, seen, (groups, threads, layout, n, factor) in zip(
        binaries, launched(library, vector, matrix), wanted, strict=True
    ):
        x, out = (("Q", seen["addresses"][name]) for name in ("x", "out"))
        args = x, layout, out, layout, ("i", n), ("f", factor)
        assert seen["launches"] == [expected(binary, "scale_kernel_0", [groups, 1, 1], threads, 512, *args)]


def test_flydsl_passes_every_scalar_type_and_an_intermediate(library, tmp_path):
    pytest.importorskip("flydsl")
    scalars = {
        "Int64": ("q", -(2**40)),
        "Uint32": ("I", 2**32 - 1),
        "Uint64": ("Q", 2**50),
        "Float64": ("d", 0.1),
        "Boolean": ("?", True),
    }
    declared = "".join(f"{kind}: fx.{kind}, " for kind in scalars)
    kernels = KERNELS.replace("BLOCK: fx", f"{declared}BLOCK: fx")
    kernels = kernels.replace("factor, BLOCK)", f"factor, {', '.join(scalars)}, BLOCK)")
    folder = write_flydsl_toy(
        tmp_path,
        kernels=kernels,
        intermediates=[{"name": "staged", "dtype": "fp32", "shape": ["n"]}],
        args=ARGS | {"x": "staged"} | {kind: value for kind, (_, value) in scalars.items()},
    )
    case = folder, {"n": 64}, {"block": 64}
    (binary,), (seen,) = compiled(*case), launched(library, case)
    staged, out = (("Q", seen["addresses"][name]) for name in ("workspace", "out"))
    args = staged, ("i", 64), out, ("i", 64), ("i", 64), ("f", 2.0), *scalars.values()
    assert seen["launches"] == [expected(binary, "scale_kernel_0", [1, 1, 1], 64, 512, *args)]
