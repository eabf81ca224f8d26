"""`kernelpick.template` on a FlyDSL function. Launches go to the stand-in HIP library."""

import runpy
import struct
import uuid

import hip_stand_in
import pytest
import torch
from hip_stand_in.toy import HELPERS, KERNELS

import kernelpick as kp

pytest.importorskip("flydsl")

# The timer is planted: it says that a block of 128 is the fastest. Those of 32 and 2048 cannot run.
DECORATOR = """
def timer(launch, quantiles):
    launch()
    return abs(launches[-1]["block"][0] - 128) + 1


@kp.template(
    key=["n"],
    enum={"BLOCK": [32, 64, 128, 256, 2048]},
    grid_variants=[{"waves_per_eu": 2}],
    constraints=["BLOCK <= 4 * n"],
    do_bench=timer,
)
@flyc.jit
"""
SOURCE = "import kernelpick as kp\n" + (
    KERNELS.replace("from . import", "import")
    .replace("@flyc.jit\n", DECORATOR)
    .replace("    grid = ", "    assert BLOCK > 32\n    grid = ")
)
# Its top level is not guarded, so a worker that imported it would run it again.
SCRIPT = f"""
import hashlib, json, os, sys, time, types
import torch
from hip_stand_in import STREAM
from hip_stand_in.device import launches
from kernelpick.heuristics.pick.rules import PickOptions
from kernelpick.jit.compiler import Compiler

helpers = sys.modules["helpers"] = types.ModuleType("helpers")
exec({HELPERS!r}, vars(helpers))
{SOURCE}

seen, x, out = {{}}, torch.ones(1000), torch.ones(1000)
seen["addresses"] = x.data_ptr(), out.data_ptr()


def note(name, call):
    launches.clear()
    try:
        call()
    except kp.KernelpickError as error:
        seen[name] = f"{{type(error).__name__}}: {{error}}"
        assert not launches
    else:
        seen[name] = launches.copy()


@kp.template(key=[], enum={{"BLOCK": [64]}})
def both(x, out, *, BLOCK):
    scale.fn.fn._jit(x, out, 1000, 2.0, BLOCK, fx.Stream(STREAM))
    scale(out, out, 1000, 2.0)


variants = {{each.metadata["BLOCK"]: each for each in scale.fn._runner.space.spec.expand({{}})}}
"""
FIRST = """
note("measured", lambda: scale(x, out, 1000, 2.0))
note("warm", lambda: scale(x[:900], out, 1000, 3.0))
seen["best"] = scale.best_config.kwargs
note("stream", lambda: scale(x, out, fx.Int32(1000), factor=2.0, stream=fx.Stream(STREAM)))
note("function", lambda: both(x, out))
note("warm function", lambda: both(x, out))
case = both._runner.case(both._runner.call((x, out), {}, None), both._runner._device().target, PickOptions())
seen["built"] = [hashlib.sha256(each.binary.code).hexdigest() for each in case.build().binaries]
note("pinned", lambda: scale.using(variants[64].id)(x, out, 1000, 2.0))
note("bad pin", lambda: scale.using(variants[32])(x, out, 1000, 2.0))
note("large pin", lambda: scale.using(variants[2048])(x, out, 1000, 2.0))
note("other stream", lambda: scale(x, out, 1000, 2.0, stream=7))
note("other device", lambda: scale(x.to("meta"), out, 1000, 2.0))
note("strided", lambda: scale(x[::2], out, 1000, 2.0))
note("too large", lambda: scale(x, out, 1000, 1e300))
note("missing", lambda: scale(x, out, 1000))
note("misspelt", lambda: scale(x, out, 1000, 2.0, facto=1))
note("chosen", lambda: scale(x, out, 1000, 2.0, BLOCK=64))
pinned = scale.using(variants[128])
note("before", lambda: pinned(x, out, 1000, 2.0))
helpers.SHIFT, compile = 1.0, Compiler._compile
Compiler._compile = lambda *_: ("no answer", False)
note("time-out", lambda: pinned(x, out, 1000, 2.0))
Compiler._compile = compile
note("too soon", lambda: pinned(x, out, 1000, 2.0))
time.monotonic = lambda clock=time.monotonic: clock() + 601
note("constant", lambda: pinned(x, out, 1000, 2.0))
helpers.times = lambda value, factor: value - factor
note("helper", lambda: pinned(x, out, 1000, 2.0))
"""
SECOND = """
del Compiler._compile
note("known", lambda: scale(x, out, 1000, 2.0))
os.environ["KERNELPICK_MODE"] = "predict"
scale.fn._runner._reset()
note("predicted", lambda: scale(x, out, 999, 2.0))
seen["prediction"] = scale.best_config.kwargs["BLOCK"]
"""


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    """From two processes, one after the other, that share a cache."""
    folder, seen = tmp_path_factory.mktemp("template"), {}
    library, script = hip_stand_in.build(folder), folder / "script.py"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KERNELPICK_CACHE_DIR", str(folder / "cache"))  # empty, though this be set up twice
        for steps in (FIRST, SECOND):
            script.write_text(f"{SCRIPT}{steps}\nprint(json.dumps(seen))")
            seen = hip_stand_in.run(library, script) | seen
    return seen


@pytest.fixture
def file(tmp_path):
    (tmp_path / "fly_scale.py").write_text(SOURCE.replace("import helpers", ""))
    return tmp_path / "fly_scale.py"


def test_it_measures_on_copies_and_launches_the_winner_once(seen):
    *trials, launch = seen["measured"]
    x, out = (struct.pack("<Q", each).hex() for each in seen["addresses"])
    assert {each["block"][0] for each in trials} == {64, 128, 256}
    assert not {x, out} & {arg for each in trials for arg in each["args"]}
    n = struct.pack("<i", 1000).hex()
    assert launch == {
        "code": next(each["code"] for each in trials if each["block"][0] == 128),
        "name": "scale_kernel_0",
        "grid": [8, 1, 1],
        "block": [128, 1, 1],
        "lds": 512,
        "stream": hip_stand_in.STREAM,
        "args": [x, n, out, n, n, struct.pack("<f", 2).hex()],
    }
    assert seen["best"] == {"BLOCK": 128, "waves_per_eu": 2}
    assert seen["stream"] == [launch]
    shorter = [x, struct.pack("<i", 900).hex(), out, n, n, struct.pack("<f", 3).hex()]
    assert seen["warm"] == [launch | {"args": shorter}]


def test_a_function_launches_the_binaries_that_are_built_for_it(seen):
    assert [each["block"][0] for each in seen["function"]] == [64, 128]
    assert seen["function"] == seen["warm function"]
    assert [each["code"] for each in seen["function"]] == seen["built"]


def test_another_process_neither_measures_nor_compiles(seen):
    assert [each["code"] for each in seen["known"]] == [seen["measured"][-1]["code"]]


def test_mode_predict_launches_once_for_a_new_key(seen):
    assert [each["block"][0] for each in seen["predicted"]] == [seen["prediction"]]


def test_a_pin_launches_exactly_that_variant(seen):
    assert [(each["grid"][0], each["block"][0]) for each in seen["pinned"]] == [(16, 64)]


def test_an_edit_in_the_running_process_gives_a_new_binary(seen):
    assert len({seen[name][0]["code"] for name in ("before", "constant", "helper")}) == 3


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("bad pin", "scale did not compile for gfx942: AssertionError"),
        ("large pin", "scale needs 2,048 threads"),
        ("time-out", "no answer"),
        ("too soon", "no answer"),
        ("other stream", "runs on torch's current stream"),
        ("other device", "x is on meta"),
        ("strided", "FlyDSL needs one of 1"),
        ("too large", "factor is 1e+300, which does not fit fx.Float32"),
        ("missing", "needs 'factor'"),
        ("misspelt", "did you mean 'factor'"),
        ("chosen", "is given BLOCK, which its configs choose"),
    ],
)
def test_a_bad_call_launches_nothing(seen, name, words):
    assert words in seen[name]


def test_expand_and_explain(cli, file):
    listed = cli("expand", f"{file}:scale", "--json").json
    template = uuid.uuid5(uuid.NAMESPACE_URL, "fly_scale:scale")
    assert [each["id"] for each in listed] == [
        str(uuid.uuid5(template, f'{{"BLOCK":{block},"waves_per_eu":2}}'))
        for block in (32, 64, 128, 256, 2048)
    ]
    explained = cli("explain", f"{file}:scale", "--target", "gfx950", "-p", "n=8", "--json").json
    assert explained["winner"] == listed[0]


@pytest.mark.skipif(torch.version.hip is not None, reason="FlyDSL runs here")
def test_a_pick_needs_an_amd_target_and_a_launch_an_amd_gpu(file):
    scale = runpy.run_path(str(file))["scale"]
    assert scale.pick(n=8, target="gfx1201").metadata["BLOCK"] == 32
    with pytest.raises(kp.NoVariantError, match="need an AMD GPU"):
        scale.pick(n=8, target="h100")
    with pytest.raises(kp.InputError, match="no AMD GPU"):
        scale(torch.ones(8), torch.ones(8), 8, 2.0)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("waves_per_eu", "kpack", "no parameter or option 'kpack'"),
        ("@flyc.jit", "@flyc.kernel", "not the @flyc.jit function that launches it"),
        ("@flyc.jit", "@kp.autotune([], [])\n@flyc.jit", "use kernelpick.template"),
    ],
)
def test_a_bad_decoration(file, old, new, words):
    file.write_text(file.read_text().replace(old, new))
    with pytest.raises(kp.InputError, match=words):
        runpy.run_path(str(file))
