"""A parameter that a launch does not bind takes whatever has its name."""

import json

import pytest

from kernelpick.jit.backend import lower
from kernelpick.variants.descriptors.build import load_engine
from kernelpick.variants.errors import InputError
from kernelpick.variants.target import find_target
from support import launch, toy_descriptors, write_toy

TOY = toy_descriptors()
UDD = {
    "definitions": {"half": "problem.n // 2"},
    "intermediates": [{"name": "scratch", "dtype": "fp32", "shape": [100]}],
}
BIAS = {"name": "bias", "shape": ["n"], "dtype": "fp32", "optional": True}


def write(folder, params, args=None, decorator="", **changes):
    kernels = (
        f"import triton\nimport triton.language as tl\n{decorator}\n@triton.jit\ndef scale({params}): ...\n"
    )
    entry = {
        key: value
        for key, value in launch(grid={"x": 1}, args=args, constants=None).items()
        if value is not None
    }
    ued = {"tensors": [*TOY["ued"]["tensors"], BIAS]}
    return write_toy(folder, kernels=kernels, ued=ued, udd=UDD | {"launches": [entry]}, **changes)


def step(folder, **problem):
    engine = load_engine(folder)
    variant, problem = engine.expand({})[0], engine.signature.problem({"n": 100} | problem)
    (only,) = lower(engine, variant, problem, find_target("h100")).steps
    return only


def values(folder, **problem):
    return [getattr(arg, "name", arg) for arg in step(folder, **problem).args]


def findings(cli, folder, kind):
    return [each["message"] for each in json.loads(cli("validate", folder, "--json").out)[kind]]


def test_every_kind_of_name_gives_the_launch_that_writing_it_out_gives(cli, tmp_path):
    names = ["x", "bias", "scratch", "n", "half", "block"]
    params = f"{', '.join(names)}: tl.constexpr"
    short = write(tmp_path / "short", params)
    full = write(tmp_path / "full", params, {name: name for name in names})
    assert values(short) == ["x", None, "scratch", 100, 50, 32]
    assert values(short, bias=True)[1] == "bias"
    assert (step(short).request[1:], step(short).args) == (step(full).request[1:], step(full).args)
    assert findings(cli, short, "faults") == findings(cli, short, "notes") == []


def test_an_explicit_binding_wins(tmp_path):
    assert values(write(tmp_path, "x, out, n", {"x": "out", "out": None, "n": 7})) == ["out", None, 7]


def test_a_default_wins_and_validate_says_so(cli, tmp_path):
    assert values(write(tmp_path, "x, n=5, bias=None"), bias=True) == ["x", 5, None]
    assert [note.split(";")[0] for note in findings(cli, tmp_path, "notes")] == [
        f"the parameter {name!r} of kernels.py:scale keeps its default" for name in ("n", "bias")
    ]


def test_a_heuristic_wins_and_sees_what_is_bound_by_name(tmp_path):
    decorator = "@triton.heuristics({'block': lambda args: args['n'] + args['x'].numel()})"
    assert values(write(tmp_path, "x, n, block", decorator=decorator)) == ["x", 100, 200]


@pytest.mark.parametrize(
    ("name", "meanings"), [("n", "kernel.n or problem.n"), ("x", "the tensor or kernel.x")]
)
def test_an_ambiguous_name_is_refused(cli, tmp_path, name, meanings):
    fields = [*TOY["kmd"]["fields"], {"name": name, "type": "int", "default_value": 1}]
    write(tmp_path, name, kmd={"fields": fields}, umd={"criteria": True})
    message = f"the parameter {name!r} of the launch 'main' could be {meanings}; bind it in 'args'"
    assert findings(cli, tmp_path, "faults") == [message]
    with pytest.raises(InputError, match=message):
        step(tmp_path)


def test_a_name_that_matches_nothing_is_refused(cli, tmp_path):
    (fault,) = findings(cli, write(tmp_path, "x, size"), "faults")
    assert fault.startswith("nothing fills the parameter 'size' of kernels.py:scale")
    with pytest.raises(InputError, match="needs 'size'"):
        step(tmp_path)
