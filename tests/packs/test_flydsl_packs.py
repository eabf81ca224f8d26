"""The shipped FlyDSL kernels: compiled, launched from the cache into the stand-in, and then emulated."""

import importlib
import json
import runpy
from pathlib import Path
from typing import NamedTuple

import hip_stand_in
import pytest
import torch
from hip_stand_in import expected, launched

import kernelpick as kp
from kernelpick.heuristics.pick.rules import PickOptions
from kernelpick.jit.backend import lower
from kernelpick.jit.tensors import torch_dtype
from kernelpick.runtime.compiling import compile_program, default_compiler
from kernelpick.runtime.registry import shipped
from kernelpick.variants.descriptors.build import load_engine
from kernelpick.variants.target import find_target
from support import run_python, without_gpu

pytest.importorskip("flydsl")
from hip_stand_in.emulator import emulate

FLYDSL = {"backend": "flydsl"}


class Case(NamedTuple):
    engine: str
    problem: dict
    knobs: dict
    arch: str
    strides: dict


def gemm(arch, dtype, sizes, tile, bias=False, **strides):
    problem = dict(zip("mnk", sizes, strict=True), dtype=dtype, bias=bias)
    knobs = dict(zip(("block_m", "block_n", "block_k"), tile, strict=True))
    return Case("gemm", problem, FLYDSL | knobs, arch, strides)


def norm(arch, dtype, sizes, block, waves, residual=False, summed=False, **strides):
    problem = dict(
        zip(("rows", "width"), sizes, strict=True), dtype=dtype, eps=0.25, residual=residual, summed=summed
    )
    return Case("rms_norm", problem, FLYDSL | {"block_width": block, "num_warps": waves}, arch, strides)


CASES = {
    "gemm, two bands": gemm("gfx942", "bf16", (150, 36, 72), (16, 32, 64), True, x=(80, 1), out=(44, 1)),
    "gemm, whole tiles": gemm("gfx942", "fp16", (128, 128, 64), (128, 128, 32)),
    "gemm, one row": gemm("gfx950", "fp16", (1, 68, 8), (32, 64, 128), True, x=(3, 1), weight=(16, 1)),
    "gemm, eight waves": gemm("gfx950", "bf16", (130, 260, 136), (128, 256, 64)),
    "norm, fused": norm("gfx942", "bf16", (3, 2880), 4096, 4, True, True, x=(2896, 1), out=(2888, 1)),
    "norm, narrow": norm("gfx90a", "fp32", (2, 40), 64, 1),
    "norm, residual": norm("gfx950", "fp16", (2, 256), 256, 1, residual=True),
    "norm, loops": norm("gfx1100", "fp16", (2, 8200), 4096, 16, True, True),
    "norm, wave 32": norm("gfx1201", "fp32", (2, 1000), 1024, 2, summed=True),
}


class Seen(NamedTuple):
    binary: object
    mlir: str
    problem: object
    launch: dict
    addresses: dict


def observe(cases, folder):
    """The MLIR is dumped by the very compile whose binary is launched."""
    library, compiled = hip_stand_in.build(folder), []
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KERNELPICK_CACHE_DIR", str(folder / "cache"))
        patch.setenv("FLYDSL_DUMP_IR", "1")
        patch.setenv("FLYDSL_DUMP_DIR", str(folder))
        specs = {name: load_engine(shipped()[name]) for name in {case.engine for case in cases}}
        for engine, values, knobs, arch, strides in cases:
            layouts = specs[engine].signature.problem(values).layouts
            strided = {name: layouts[name]._replace(strides=each) for name, each in strides.items()}
            problem = specs[engine].signature.problem(values, strided)
            variant = kp.engine(engine).pick(**values, knobs=knobs, target=arch)
            (each,) = compile_program(lower(specs[engine], variant, problem, find_target(arch)))
            assert not each.cached
            compiled.append(
                (each.binary, (folder / each.binary.name / "10_canonicalize.mlir").read_text(), problem)
            )
        default_compiler().interrupt()
        calls = launched(library, *((shipped()[case.engine], *case[1:]) for case in cases))
    return [
        Seen(*each, *call["launches"], call["addresses"]) for each, call in zip(compiled, calls, strict=True)
    ]


@pytest.fixture(scope="module")
def observed(tmp_path_factory):
    return dict(zip(CASES, observe(CASES.values(), tmp_path_factory.mktemp("flydsl")), strict=True))


def check(case, seen):
    """Every byte that is no input starts as NaN, and those between an output's rows must stay so."""
    host = importlib.import_module(f"kernelpick.packs.{case.engine}.host")
    inputs = host.inputs(case.problem, 0, torch.device("cpu"))
    right, usual = host.reference(case.problem, inputs), host.baseline(case.problem, inputs)
    tensors, storages = {}, {}
    for name, layout in seen.problem.layouts.items():
        storages[name] = torch.full([layout.span], torch.nan, dtype=torch_dtype(layout.dtype))
        tensors[name] = storages[name].as_strided(layout.dims, layout.strides)
        if name in inputs:
            tensors[name].copy_(inputs[name])
    memory = {seen.addresses[name]: each.view(torch.uint8).numpy() for name, each in storages.items()}
    emulate(seen.mlir, seen.launch, memory, find_target(case.arch).warp_size)
    for name, wanted in right.items():
        allowed = 2 * (usual[name] - wanted).abs().max() + host.ERROR_FLOOR
        assert (tensors[name] - wanted).abs().max() <= allowed, "a wrong result"
        assert storages[name].isfinite().sum() == wanted.numel()
    assert all(torch.equal(tensors[name], inputs[name]) for name in inputs)


@pytest.mark.parametrize("name", CASES)
def test_the_emulated_launch_gives_the_reference(observed, name):
    check(CASES[name], observed[name])


@pytest.mark.parametrize(
    ("name", "old", "new", "words"),
    [
        ("gemm, two bands", "gpu.barrier", "rocdl.sched.barrier none", "a race in LDS"),
        ("norm, fused", "gpu.barrier", "rocdl.sched.barrier none", "a race in LDS"),
        ("gemm, one row", "arith.minsi", "arith.addi", "out of bounds|misaligned"),
        ("gemm, whole tiles", "[4, 5, 6, 7]", "[0, 1, 2, 3]", "a wrong result"),
    ],
)
def test_the_emulator_finds_a_planted_fault(observed, name, old, new, words):
    with pytest.raises(AssertionError, match=words):
        check(CASES[name], observed[name]._replace(mlir=observed[name].mlir.replace(old, new)))


def test_the_binaries_are_sound(observed):
    count = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/gfx_picks.py"))["matrix_instructions"]
    for name, case in CASES.items():
        binary, knobs = observed[name].binary, case.knobs
        assert binary.spills == 0
        if case.engine == "gemm":
            assert binary.shared_bytes == 2 * (knobs["block_m"] + knobs["block_n"]) * knobs["block_k"]
            # Those of one step of the loop, shared among its threads
            products = knobs["block_m"] * knobs["block_n"] * knobs["block_k"] * 64 // binary.threads
            assert count(binary.code, case.arch) >= products // (
                16 * 16 * (32 if case.arch == "gfx950" else 16)
            )


def test_what_the_gemm_hands_to_hip(observed):
    seen = observed["gemm, two bands"]
    x, weight, bias, out = (("Q", seen.addresses[name]) for name in ("x", "weight", "bias", "out"))
    args = x, ("iiq", 150, 72, 80), weight, ("iiq", 36, 72, 72), out, ("iiq", 150, 36, 44), bias, ("i", 36)
    assert seen.launch == expected(seen.binary, "mfma_gemm_0", [20, 1, 1], 128, 0, *args)


def test_what_the_norm_hands_to_hip(observed):
    seen = observed["norm, wave 32"]
    x, weight, out, summed = (("Q", seen.addresses[name]) for name in ("x", "weight", "out", "summed"))
    rows = ("iiq", 2, 1000, 1000)
    args = x, rows, weight, ("i", 1000), out, rows, summed, rows, ("f", 0.25)
    assert seen.launch == expected(seen.binary, "rms_norm_row_0", [2, 1, 1], 64, 0, *args)


PROBLEMS = {
    "gemm": {"m": 64, "n": 512, "k": 512, "dtype": "bf16", "bias": True},
    "rms_norm": {"rows": 64, "width": 512, "dtype": "bf16", "residual": True, "summed": True},
}


def refusals():
    """Each way to break a layout, for each tensor."""
    for name, values in PROBLEMS.items():
        for tensor in ("x", "weight", "out", *(each for each in values if values[each] is True)):
            vector = tensor == "bias" or (name, tensor) == ("rms_norm", "weight")
            for strides in [(2,), (0,)] if vector else [(514, 1), (1024, 2), (1, 512)]:
                yield name, {}, {tensor: {"strides": strides}}, "contiguous"
            yield name, {}, {tensor: {"aligned": False}}, "aligned|16 bytes"
    for sizes in ({"k": 0}, {"k": 516}, {"n": 510}, {"m": 2**31}, {"n": 2**31}, {"k": 2**31}):
        yield "gemm", sizes, {}, "k a positive multiple of 8"
    for width in (516, 2**31):
        yield "rms_norm", {"width": width}, {}, "a width that is a multiple of 8"
    yield "rms_norm", {"rows": 2**31}, {}, "the grid fits"


def test_what_the_kernels_cannot_do_is_refused_with_a_reason():
    for name, sizes, changes, words in refusals():
        engine, values = kp.engine(name), PROBLEMS[name] | sizes
        layouts = engine._spec.signature.problem(values).layouts
        changed = {tensor: layouts[tensor]._replace(**each) for tensor, each in changes.items()}
        problem = engine._spec.signature.problem(values, changed)
        with pytest.raises(kp.NoVariantError, match=words):
            engine._resolver(find_target("gfx942")).selector().pick(problem, PickOptions(knobs=FLYDSL))


@pytest.mark.parametrize("name", PROBLEMS)
def test_they_run_only_when_asked_for(name):
    engine, values = kp.engine(name), PROBLEMS[name] | {"target": "gfx942"}
    for knobs, kind in [(None, "triton"), (FLYDSL, "flydsl")]:
        assert {each.kind for each in engine.pick(**values, knobs=knobs).template.sources.values()} == {kind}


WITHOUT = """
import json, sys
sys.modules["flydsl"] = None
import torch
import kernelpick as kp

reasons = []
for name, values in json.loads(sys.argv[1]).items():
    reasons.append(kp.engine(name).explain(**values, target="gfx942").removed)
    try:
        kp.engine(name).pick(**values, target="gfx942", knobs={"backend": "flydsl"})
    except kp.NoVariantError as error:
        reasons.append(str(error))
x = torch.ones(2, 32, dtype=torch.float16)
print(json.dumps([reasons, kp.ops.linear(x, x).tolist(), kp.ops.rms_norm(x, 3 * x[0]).unique().tolist()]))
"""


def test_without_flydsl_they_drop_out_and_triton_runs():
    """Any import of FlyDSL would fail here."""
    ran = run_python("-c", WITHOUT, json.dumps(PROBLEMS), env=without_gpu(TRITON_INTERPRET="1"))
    reasons, product, normed = ran.json
    assert ["need a supported FlyDSL" in str(each) for each in reasons] == [True] * 4
    assert (product, normed) == ([[32, 32], [32, 32]], [3])
