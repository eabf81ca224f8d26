"""Tensor descriptors as a launch's arguments."""

import pytest
import torch

import kernelpick as kp
from support import write_toy

KERNELS = """
import triton
import triton.language as tl


@triton.heuristics({"BLOCK": lambda args: args["source"].block_shape[1]})
@triton.jit
def scale(source, target, BLOCK: tl.constexpr):
    at = [tl.program_id(1) * 8, tl.program_id(0) * BLOCK]
    target.store(at, 2 * source.load(at))
"""
HOST = """
import torch

inputs = lambda problem, seed, device: {"x": torch.randn(problem["m"], problem["n"], device=device)}
problems = lambda seed: [{"m": 13, "n": 100}]
reference = lambda problem, tensors: {"out": 4 * tensors["x"]}
"""


def stage(name, source, target, **view):
    tiles = {"source": source, "target": target}
    return {
        "name": name,
        "grid": {"x": "ceil_div(n, block)", "y": "ceil_div(m, 8)"},
        "args": {},
        "tensor_descriptors": {
            key: {"tensor": each, "block": [8, "block"]} | view for key, each in tiles.items()
        },
    }


def write(folder, **view):
    """`out = 4 * x`, by way of an intermediate."""
    shape = {"shape": ["m", "n"], "dtype": "fp32"}
    return write_toy(
        folder,
        kernels=KERNELS,
        host=HOST,
        ued={
            "problem": [{"name": name, "type": "int"} for name in "mn"],
            "tensors": [{"name": "x", **shape}, {"name": "out", "access": "write", **shape}],
        },
        udd={
            "intermediates": [{"name": "gap", "shape": [3], "dtype": "fp32"}, {"name": "half", **shape}],
            "launches": [stage("first", "x", "half", **view), stage("second", "half", "out")],
        },
    )


def test_descriptors_follow_each_calls_tensors(tmp_path, device):
    engine = kp.engine(write(tmp_path))
    for _ in range(2):
        x = torch.randn(13, 120, device=device)[:, 20:]
        assert torch.equal(engine(x), 4 * x)


@pytest.mark.parametrize(("target", "suffix"), [("h100", "cubin"), ("gfx942", "hsaco")])
def test_they_compile_without_a_gpu(tmp_path, cli, target, suffix):
    flags = "--target", target, "-p", "m=13,n=100", "--out", tmp_path / "out", "--json"
    files = cli("compile", write(tmp_path / "toy"), *flags).json["files"]
    assert [file.rpartition(".")[2] for file in files] == [suffix] * 2


@pytest.mark.parametrize(
    ("make", "need"),
    [
        (lambda x: x[:, 1:37], "an address that is a multiple of 16"),
        (lambda x: x.T, "a last stride of 1"),
        (lambda x: x.view(-1)[: 8 * 33].view(8, 33), "multiples of 16 bytes"),
        (lambda x: x[:1].expand(8, 64), "positive multiples"),
    ],
)
def test_what_the_hardware_cannot_address_is_refused(tmp_path, device, make, need):
    with pytest.raises(kp.InputError, match=f"the descriptor of x .*{need}"):
        kp.engine(write(tmp_path))(make(torch.randn(64, 64, device=device)))


def test_a_view_may_not_leave_its_tensor(tmp_path, device):
    engine = kp.engine(write(tmp_path, shape=["m + 1", "n"], strides=["n", 1]))
    with pytest.raises(kp.InputError, match="to stay within the tensor"):
        engine(torch.randn(8, 64, device=device))


def test_they_reach_a_sweeps_measuring_process(tmp_path, cli):
    flags = "--budget", "all", "--no-fit", "-o", tmp_path / "run", "--json"
    assert cli("sweep", write(tmp_path / "toy"), *flags).json["statuses"] == {"ok": 2}
