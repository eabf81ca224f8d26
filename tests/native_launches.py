"""Scenes for a process whose GPU is the stand-in driver that STAND_IN names.

Each launches through our C code and through Triton's own launcher, and compares all that the driver is given.
"""

import ctypes
import functools
import gc
import itertools
import os
import sys
import tempfile
import traceback
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from torch.fx.experimental.proxy_tensor import make_fx
from triton import knobs
from triton.runtime import driver
from triton.tools.tensor_descriptor import TensorDescriptor

VENDOR = os.environ["STAND_IN"]
gpu = import_module(f"{VENDOR}_stand_in.device")

# ruff: noqa: E402
import kernelpick as kp
from kernelpick.jit import plan as plans
from kernelpick.jit.meta_tensors import OnMeta, layout_of
from kernelpick.jit.tensors import describe_call, torch_dtype
from kernelpick.jit.triton_backend import live, native
from kernelpick.jit.triton_backend.arguments import stand_in
from kernelpick.jit.triton_backend.launch import _encoded
from kernelpick.runtime import engine as engines
from kernelpick.runtime import shapes
from support import operations_in

HIP = VENDOR == "hip"
CONFIG = triton.Config({"BLOCK": 32}, num_warps=2)
STEP, STEPS = tl.constexpr(1), tl.constexpr([1])
X = torch.zeros(64)


class Subclass(torch.Tensor):
    pass


class Count(int):
    pass


def failure_of(scene):
    try:
        return globals()[scene]()
    except BaseException:
        return traceback.format_exc()


def seen(call, *args, **kwargs):
    """What the call hands to the driver."""
    gpu.launches.clear()
    call(*args, **kwargs)
    return gpu.launches.copy()


def refused(kind, message, call, *args, **kwargs):
    gpu.launches.clear()
    with pytest.raises(kind, match=message) as raised:
        call(*args, **kwargs)
    assert not gpu.launches
    return raised


@contextmanager
def planted(name, value):
    variable = ctypes.c_uint64 if name == "unreachable" else ctypes.c_int
    variable.in_dll(gpu.library, name).value = value
    try:
        yield
    finally:
        variable.in_dll(gpu.library, name).value = 0


class Pair:
    """One function under our decorator, and as Triton's plain kernel. They share no launcher."""

    def __init__(self, function, config=CONFIG, key=()):
        self.ours = kp.autotune([config], key=key)(triton.jit(function))
        self.theirs, self.config = triton.jit(function), config

    def compare(self, grid, *args, native_too=True, **kwargs):
        """The first launch and a warm one must be Triton's, which is returned."""
        wanted = seen(self.theirs[grid], *args, **kwargs, **self.config.all_kwargs())
        for _ in range(2):
            assert seen(self.ours[grid], *args, **kwargs) == wanted
        launcher = self.ours.run(*args, grid=grid, **kwargs).run
        assert isinstance(launcher, native.Launcher) == native_too
        return wanted


def fill(x, n, BLOCK: tl.constexpr):
    tl.store(x + tl.arange(0, BLOCK) * STEP, n)


def scalars(
    x, absent, flag, small, large, huge, real, pair, a: tl.int8, b: tl.uint8, c: tl.int16, d: tl.uint16,
    e: tl.uint32, f: tl.int64, g: tl.float16, h: tl.bfloat16, i: tl.float64, BLOCK: tl.constexpr, last=7,
):  # fmt: skip
    tl.store(x + tl.arange(0, BLOCK), small + last)


def described(source, n, other, BLOCK: tl.constexpr):
    other.store([0, 0, 0], source.load([n, 0]).reshape(1, 8, 32))


def with_scratch(x, n, BLOCK: tl.constexpr):
    tl.make_tensor_descriptor(x, [n], [1], [BLOCK]).store([0], tl.zeros([BLOCK], tl.float32))


FILL = Pair(fill)


def equal_keys_mean_equal_binaries():
    def kinds(plain, unaligned, never, constant: tl.constexpr):
        pass

    ranged, large = torch.zeros(4), torch.empty(2**31, dtype=torch.uint8)
    ranged.ptr_range = lambda: 2**32
    edges = [sign * 2**bits + step for sign in (1, -1) for bits in (31, 32, 63) for step in (-16, -1, 0, 1)]
    tensors = [X, X[1:], X[4:], X.half(), X.int(), X[:0], ranged, large, large[16:17], X.byte()]
    tensors += [torch.nn.Parameter(X), X.as_subclass(Subclass), triton.reinterpret(X, tl.int32)]
    tensors += [stand_in(layout_of(each)) for each in (X, X[1:])]
    simple = [
        None,
        True,
        False,
        0,
        1,
        -1,
        2,
        16,
        17,
        0.0,
        1.0,
        *map(Count, (1, 16, 17)),
        *(n for n in edges if n >= -(2**63)),
    ]
    tuples = [(), (1,), (16,), (True,), (2, 16), (16, 2), ((2,), 16), (X, 1), (X[1:], 1), torch.Size([1])]
    jit = triton.jit(kinds, do_not_specialize=["never"], do_not_specialize_on_alignment=["unaligned"])
    kernel, theirs = live.LiveKernel(jit), jit.create_binder()[-1]
    for exact, sizes in [((), False), (jit.arg_names, False), ((), True)]:
        in_c = kernel.binder(exact, sizes=sizes, strides=sizes)
        for bind in (in_c, lambda *args: live._bind(*in_c.args, *args)):  # noqa: B023
            binaries = {}
            for place in range(4):
                for value in simple if place == 3 else [*simple, *tuples, *tensors]:
                    args = [value if at == place else 2 for at in range(4)]
                    key, values = bind(*args)
                    assert all(a is b for a, b in zip(values, args, strict=True))
                    wanted = repr(theirs(*args)[1])
                    if (exact or sizes) and (isinstance(value, int) or hasattr(value, "shape")):
                        wanted += repr([getattr(each, "shape", each) for each in args])
                    assert binaries.setdefault(key, wanted) == wanted, (binaries[key], wanted)
            assert (bind(X, 2, 2, 2)[0] == bind(X[4:], 3, 16, 2)[0]) == (not (exact or sizes))
    bind = kernel.binder((), sizes=False, strides=False)
    assert bind(X, 2, 2, 0) == bind(X, constant=0, never=2, unaligned=2)
    options = [{}, {"num_warps": 1}, {"num_warps": 2}, {"num_stages": 2}, {"extern_libs": {"a": "b"}}]
    assert len({bind(X, 2, 2, 0, **each)[0] for each in options}) == len(options)
    for args, kwargs in [((X, 2, 2, 0, 0), {}), ((X, 2, 2, 0), {"never": 2})]:
        refused(TypeError, "do not suit", bind, *args, **kwargs)


def every_type_of_argument():
    pair = Pair(scalars)
    numbers = [
        [
            True,
            -5,
            2**40 + 1,
            2**63 + 1,
            0.1,
            127,
            255,
            -(2**15) + 1,
            2**16 - 1,
            2**32 - 1,
            -3,
            0.3,
            1.007,
            0.1,
        ],
        [False, 2**31 - 1, -(2**62) - 1, 2**64 - 1, -1e300, 3, 3, 3, 3, 3, 2**63 - 1, -65504.0, 3, -0.0],
    ]
    for row, x in itertools.product(numbers, [X, X[4:], torch.nn.Parameter(X), X.as_subclass(Subclass)]):
        (launch,) = pair.compare((3,), x, None, *row[:5], (x, (5, 1), None, 2.5), *row[5:], last=row[1])
        assert len(launch["args"]) == 21
        assert launch["args"][0] == x.data_ptr().to_bytes(8, "little").hex()
    (compiled,) = pair.ours.fn.device_caches[0][0].values()
    assert "tritons" not in vars(compiled.run)  # which Triton 3.6 takes a second to build


def grids():
    given = []
    for grid in [
        (1,),
        [2, 3],
        (4, 5, 6),
        torch.Size([7, 8]),
        (np.int64(9),),
        lambda meta: given.append(meta) or (2,),
    ]:
        assert len(FILL.compare(grid, X, n=5)) == 1
    assert given[0] == given[-1] == {"x": X, "n": 5, "BLOCK": 32}
    assert FILL.compare((0,), X, 5) == FILL.compare((3, 0), X, 5) == []
    with mock.patch.object(driver.active, "get_current_stream", lambda index: next(streams)):
        streams, pair = itertools.repeat(0), Pair(fill)
        for stream in (0, 2**47 + 16):
            streams = itertools.repeat(stream)
            assert pair.compare((1,), X, 5)[0]["stream"] == (stream or None)
    for sides in (FILL, pair):  # Triton has loaded the binary before we meet it
        sides.ours = kp.autotune([CONFIG], key=[])(sides.theirs)
        sides.compare((1,), X, 5, native_too=False)
    FILL.__init__(fill)


def errors_are_tritons():
    def errors(grid, *args, **kwargs):
        theirs = refused(Exception, None, FILL.theirs[grid], *args, **kwargs, **CONFIG.all_kwargs())
        ours = refused(theirs.type, None, FILL.ours[grid], *args, **kwargs)
        return str(ours.value), str(theirs.value)

    FILL.compare((1,), X, 5)
    for grid in [(), (1.5,), (2**31,), lambda meta: meta["absent"]]:
        ours, theirs = errors(grid, X, 5)
        assert ours == theirs
    for args in [(X,), (X, 2**64), (X.to_sparse(), 5), (X, "5", 1)]:
        refused(Exception, None, FILL.ours[1,], *args)
    with planted("launch_status", 1):
        for kernel in (FILL.ours, Pair(fill).ours):
            assert refused(RuntimeError, "Triton Error.*planted", kernel[1,], X, 5).value.__context__ is None
    # With tensors taken for the GPU's, only another type's address is shown to the driver.
    with planted("unreachable", X.data_ptr()):
        assert all("cpu tensor?" in each for each in errors((1,), X.as_subclass(Subclass), 5))
        with mock.patch.object(driver.active, "get_active_torch_device", lambda: torch.device("cuda", 0)):
            kernel, reachable = Pair(fill).ours, X.clone()
            kernel[1,](reachable, 5)
            refused(ValueError, "cpu tensor", kernel[1,], X, 5)


@contextmanager
def silence():
    """Nothing may reach stderr, where torch's C interface logs its errors, or be warned of."""
    usual = os.dup(2)
    with tempfile.TemporaryFile() as file, warnings.catch_warnings(action="error", category=UserWarning):
        os.dup2(file.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(usual, 2)
            os.close(usual)
        file.seek(0)
        assert not (said := file.read()), said


def tensors_without_memory():
    whole = torch.zeros(128)
    view, weight = whole[64:], torch.zeros(64)
    FILL.compare((1,), view, 5)
    whole.untyped_storage().resize_(0)
    with planted("unreachable", view.data_ptr()):
        refused(ValueError, "cannot be accessed", FILL.ours[1,], view, 5)
    FILL.compare((1,), X[:0], 5)

    # A dry run's tensors have no address to launch with. Those that have values are on the host.
    engine, x, mode = kp.engine("rms_norm"), torch.zeros(4, 64), OnMeta(guesses=False)
    plan, stand_in = engine.plan(x, weight, None, x.clone()), mode.like(x)
    with (
        mock.patch.object(driver.active, "get_active_torch_device", lambda: torch.device("cuda", 0)),
        mock.patch.object(plans, "_kernels", {}),
    ):
        elsewhere = engine.plan(x, weight, None, x.clone())
    kp.ops.rms_norm(x, weight)
    with silence(), mode:
        for call, args in [
            (FILL.ours[1,], (stand_in, 5)),
            (kp.ops.rms_norm, (stand_in, weight)),
            (plan.launch, (stand_in, weight, None, x, None)),
            (elsewhere.launch, (x, weight, None, x, None)),
        ]:
            refused(Exception, None, call, *args)


def defaults_and_edited_arguments():
    def preset(x, n, BLOCK: tl.constexpr = 64):
        tl.store(x + tl.arange(0, BLOCK), n)

    pair = Pair(preset)
    pair.compare((1,), X, 5)
    refused(kp.KernelpickError, "BLOCK, which its configs choose", pair.ours[1,], X, 5, BLOCK=64)
    bind = live.LiveKernel(pair.theirs).binder((), sizes=False, strides=False)
    assert live._bind(*bind.args, X, 5)[0] != live._bind(*bind.args, X, 5, 64)[0]

    def grid(meta):
        FILL.ours[3,](X, 7)
        pair.ours._runner._forget()
        meta["n"] = 1000 + meta["n"]
        return (2,)

    pair.compare((1,), X, 5)
    launches = seen(pair.ours[grid], X, 5)
    assert launches == seen(pair.theirs[grid], X, 5, **CONFIG.all_kwargs())
    assert launches[1]["args"][1] == (1005).to_bytes(4, "little").hex()


def what_only_tritons_run_sees():
    def listed(x, BLOCK: tl.constexpr):
        tl.store(x + tl.arange(0, BLOCK), STEP + STEPS[0])

    pair = Pair(listed)
    pair.compare((1,), X)
    for name, edit in [
        ("STEP", mock.patch.object(STEP, "value", 2)),
        ("STEPS", mock.patch.object(STEPS, "value", STEPS.value)),
    ]:
        with edit:
            STEPS.value[0] += name == "STEPS"
            refused(RuntimeError, f"{name} has changed", pair.ours[1,], X)
    STEPS.value[0] -= 1

    # A binary from a custom pipeline must go with its hook.
    pair = Pair(fill)
    with mock.patch.object(knobs.runtime, "add_stages_inspection_hook", lambda *_: ("own", "0")):
        pair.ours[1,](X, 5)
    assert pair.ours[1,](X, 5) is pair.ours.fn[1,](X, 5, **CONFIG.all_kwargs())

    pair = Pair(fill)
    pair.ours.fn.run = mock.Mock(wraps=pair.ours.fn.run)
    for _ in range(3):
        pair.ours[1,](X, 5)
    assert pair.ours.fn.run.call_count == 3


def a_newer_triton_makes_the_keys():
    """It may specialise on more than the C code knows of."""
    with (
        mock.patch.object(triton, "__version__", "3.10.0"),
        mock.patch.object(native, "_build", functools.cache(native._build.__wrapped__)),
        silence(),
    ):
        pair = Pair(fill)
        pair.compare((2,), X, 5, native_too=False)
        assert "_describe" in python_calls(lambda: pair.ours[2,](X, 5))


def python_calls(call):
    """The project's functions that the call runs."""
    found = []
    sys.setprofile(lambda frame, event, _: event == "call" and found.append(frame))
    call()
    sys.setprofile(None)
    ours = [each for each in found if each.f_globals.get("__name__", "").startswith("kernelpick")]
    return [each.f_code.co_name for each in ours]


def a_warm_call_runs_no_python_and_leaks_nothing():
    x, weight, number = torch.zeros(4, 64), torch.zeros(64), 10**6 + 1
    grid, scale = (lambda meta: (number,)), 1e-5
    FILL.ours[grid](x, number)
    launch = FILL.ours[grid]
    recorder = ctypes.c_void_p.in_dll(gpu.library, "on_launch")
    record, recorder.value = recorder.value, None
    assert python_calls(lambda: launch(x, number)) == []
    calls = [
        lambda: launch(x, n=number),
        lambda: launch(x.as_subclass(Subclass), number),
        lambda: kp.ops.rms_norm(x, weight, scale),
        lambda: kp.ops.rms_norm(x.as_subclass(Subclass), weight, scale),
    ]
    assert weakref.ref(calls[2]())() is None
    assert not {"describe_call", "run_anew"} & {*python_calls(calls[2])}
    counts = []
    for _ in range(2):
        for call in calls * 300:
            call()
        gc.collect()
        sys._clear_type_cache()  # it keeps the names that torch looks up on a subclass
        counts.append(
            [*map(sys.getrefcount, (x, weight, number, grid, scale, CONFIG)), sys.getallocatedblocks()]
        )
    recorder.value = record
    assert counts[0][:-1] == counts[1][:-1]
    assert counts[1][-1] - counts[0][-1] < 200


def hooks_and_edits_are_noticed():
    global STEP
    configs = [triton.Config({"BLOCK": 32}, num_warps=warps) for warps in (2, 1)]
    kernel, events = kp.autotune(configs, key=["n"])(triton.jit(fill)), []
    kernel[1,](X, 5)
    launch = kernel[1,]  # a program may keep this

    def warps():
        (first,), (second,) = seen(launch, X, 5), seen(launch, X, 5)
        assert first == second
        return first["block"][0] // (64 if HIP else 32)

    assert warps() == kernel.best_config.num_warps
    for chain in (knobs.runtime.launch_enter_hook, knobs.runtime.launch_exit_hook):
        chain.add(hook := lambda description: events.append(description.get()["name"]))
        warps()
        chain.remove(hook)
    with mock.patch.object(knobs.runtime, "launch_enter_hook", hook):
        warps()
    with mock.patch.object(kernel.fn, "pre_run_hooks", [lambda *args, **kwargs: events.append("fill")]):
        warps()
    warps()
    assert events == ["fill"] * 8
    before, STEP = STEP, tl.constexpr(2)
    refused(RuntimeError, "STEP has changed", launch, X, 5)
    STEP = before
    (entry,) = kernel.cache
    for config in configs:
        kernel.cache[entry] = config
        assert (warps(), kernel.best_config) == (config.num_warps, config)
    kernel.cache = {entry: configs[0]}
    assert warps() == 2
    configs[0].num_warps = 1
    assert warps() == 1
    kernel.cache, kernel.configs = {}, [CONFIG]
    assert warps() == 2


def patched_kernels():
    plain, autotuner = triton.jit(fill), triton.runtime.Autotuner
    kernel, passed_on = triton.autotune([CONFIG], key=[])(triton.jit(fill)), []
    wanted = seen(plain[2,], X, 5, **CONFIG.all_kwargs())
    with mock.patch.multiple(autotuner, run=autotuner.run, __getitem__=autotuner.__getitem__):
        kp.patch_triton()
        assert [seen(kernel[2,], X, 5) for _ in range(2)] == [wanted] * 2
        assert "_run" not in python_calls(lambda: kernel[2,](X, 5))
        assert seen(kernel.run, X, 5, grid=(2,), warmup=False) == wanted
        kernel.best_config = "a program's own"
        assert (seen(kernel[2,], X, 5), kernel.best_config) == (wanted, CONFIG)
        kernel.run = lambda *args, **kwargs: passed_on.append(kwargs)
        kernel[2,](X, 5)
    assert passed_on == [{"grid": (2,), "warmup": False}]


def attributes_descriptors_and_scratch():
    clustered = Pair(fill, triton.Config({"BLOCK": 32}, num_ctas=2))
    (launch,) = clustered.compare((3, 2), X, 5, launch_pdl=True, launch_cooperative_grid=True)
    assert (launch["grid"], launch["attributes"][::4]) == ([6, 2, 1], [6, 2, 4, 5])
    pair = Pair(described)
    for rows, padding in [(64, "zero"), (48, "nan")]:
        source = TensorDescriptor.from_tensor(torch.zeros(rows, 32), [8, 32], padding)
        other = TensorDescriptor.from_tensor(torch.zeros(2, rows, 32), [1, 8, 32])
        (launch,) = pair.compare((1,), source, 5, other)
        assert launch["shared"] > 0
        assert launch["args"][0].startswith(source.base.data_ptr().to_bytes(8, "little").hex())
    triton.set_allocator(lambda size, alignment, stream: X)
    (launch,) = Pair(with_scratch).compare((1,), X, 64, native_too=False)
    assert launch["args"][-2] == launch["args"][0]


@contextmanager
def through_triton(engine):
    """The engine's plans are made anew, with Triton's launcher and descriptors."""
    with (
        mock.patch.object(native, "kernel_for", lambda *_: None),
        mock.patch.object(plans, "_kernels", {}),
        mock.patch.object(engine, "_plans", type(engine._plans)()),
        mock.patch.object(engine, "_traces", type(engine._traces)()),
    ):
        yield


def same_call(engine, call):
    """Cold, warm, traced and through Triton, the call must allocate, launch and return the same."""
    outcomes, memory = [], {}

    def allocate(dims, strides=(1,), dtype=None, device=None):
        dims = (dims,) if isinstance(dims, int) else dims
        made.append(repr((tuple(dims), tuple(strides), dtype)))
        return memory.setdefault((len(made), made[-1]), empty_strided(dims, strides, dtype=dtype))

    def outcome():
        made.clear()
        results = []
        launches = seen(lambda: results.append(call()))
        results = results[0] if isinstance(results[0], tuple) else results
        return launches, made.copy(), [*map(id, results)]

    made, empty_strided = [], torch.empty_strided
    fake = mock.Mock(wraps=torch, empty=allocate, empty_strided=allocate, uint8=torch.uint8, _C=torch._C)
    with (
        mock.patch.object(plans, "_allocator", lambda handle: allocate),
        mock.patch.object(plans, "torch", fake),
    ):
        engine._plans.clear()
        outcomes += outcome(), outcome()
        assert len(engine._plans) == len(engine._plans.warm) == 1
        with through_triton(engine):
            outcomes.append(outcome())
            assert not engine._plans.warm
        with (
            mock.patch.object(engine, "_plans", type(engine._plans)()),
            mock.patch.object(engine, "_traces", type(engine._traces)()),
            mock.patch.object(engines, "FIRST_PLANS", 0),
            mock.patch.object(engine._plans, "run_anew", wraps=engine._plans.run_anew) as with_plan,
        ):
            for _ in range(3):  # the second is traced, so the third needs no plan
                engine._plans.clear()
                outcomes.append(outcome())
            assert with_plan.call_count == 2
    engine._plans.clear()
    assert outcomes == outcomes[:1] * 6
    return outcomes[0][0]


def operations():
    x, weight, engine = torch.zeros(2, 2, 64), torch.zeros(64), kp.engine("rms_norm")
    for eps in (1e-5, 1e-3):
        assert len(same_call(engine, lambda: kp.ops.rms_norm(x, weight, eps))) == 1  # noqa: B023
    assert len(same_call(engine, lambda: kp.ops.rms_norm(x, weight, residual=x))) == 1
    results = [kp.ops.rms_norm(x, weight, residual=x) for _ in range(2)]
    assert [(each.shape, each.dtype) for pair in results for each in pair] == [(x.shape, x.dtype)] * 4
    with torch.inference_mode():
        assert kp.ops.rms_norm(x, weight).is_inference()
    assert seen(kp.ops.rms_norm, x[:0], weight) == seen(kp.ops.rms_norm, x[:0], weight) == []


@mock.patch("kernelpick.patching.calls.interpreting", lambda: True)  # which admits tensors on the CPU
def warm_patched_layers():
    """Their short cut must launch what the operation would, and only where nothing else has a say."""

    class Mode(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return func(*args, **kwargs or {})

    x = torch.zeros(2, 2, 64, dtype=torch.float16)
    for name, operation, layer in [
        ("gemm", "linear", torch.nn.Linear(64, 64).half()),
        ("rms_norm", "rms_norm", torch.nn.RMSNorm(64, 1e-5).half()),
    ]:
        kp.patch_model(layer)
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):
            assert len(same_call(kp.engine(name), functools.partial(layer, x))) == 1
            layer(x)
            with mock.patch(f"kernelpick.patching.layers.{operation}", None):
                assert seen(layer, x)
                kp.engine(name).configure()  # as a pin does
                refused(TypeError, "not callable", layer, x)
            with operations_in() as ran:
                layer(x), layer(x)
            assert ran == {operation: 2} and f"kernelpick.{operation}" in make_fx(layer)(x).code
            for context in Mode(), torch.autograd.forward_ad.dual_level():
                with context:
                    assert not seen(layer, x)
            assert not seen(layer, x.as_subclass(Subclass)) and not seen(torch.vmap(layer), x[None])
            with torch.autocast("cpu", torch.bfloat16):
                assert not seen(layer, x)  # nor would the interpreter take bf16
        assert layer(x).requires_grad


def a_call_is_described_as_in_python():
    x, declined = torch.zeros(6, 8, 4), []
    plain = [x, None, x[1:, :, 1:].mT, x[0, 0, 0], x[:0].half(), torch.nn.Parameter(x), x.new_empty(2**29)]
    odd = [x._neg_view(), x.as_subclass(Subclass), x.to("meta")]

    def in_python(tensors, values):
        declined.append(tensors)
        return describe_call(tensors, values)

    for values in ({}, {"a": 1, "b": True, "c": 1.0, "d": None, "e": 2**70, "f": Count(1)}):
        for tensors in (plain, *([x, each] for each in odd), [x] * 60):
            found = native.library().describe_call(in_python, tensors, values)
            assert repr(found) == repr(describe_call(tensors, values))
    assert len(declined) == 8


def many_new_shapes():
    engine, weight, x = kp.engine("rms_norm"), torch.zeros(64), torch.zeros(400, 64)
    out, counts = torch.zeros(400, 64), range(17, 400, 2)
    engine.configure(variant=engine.pick(x, weight))

    def launches(kind=torch.Tensor):
        return [seen(engine, x[:rows].as_subclass(kind), weight, None, out[:rows]) for rows in counts]

    with mock.patch.object(shapes, "MOST_TRACES", 0):
        wanted = launches()
    engine._plans.clear()
    with mock.patch.object(shapes, "load_program", wraps=shapes.load_program) as load:
        assert launches() == wanted
    assert (load.call_count, len(engine._plans), len(engine._plans.warm)) == (
        1,
        engines.FIRST_PLANS,
        len(counts),
    )
    assert launches(Subclass) == wanted  # which C code declines, so that Python needs the plans again
    assert launches(Subclass) == wanted
    assert len(engine._plans) == len(counts)
    engine.configure()


def a_warm_engine_refuses_what_a_cold_one_does():
    engine, weight = kp.engine("rms_norm"), torch.zeros(64)
    x, out, freed, shrunk = (torch.zeros(4, 64) for _ in range(4))
    freed.untyped_storage().resize_(0)
    shrunk.untyped_storage().resize_(4 * 4 * 64 - 1)
    both = torch.zeros(7, 64)
    for version in (1, 2, 3):
        assert (engine(x, weight, None, out, eps=0.1) is out, out._version) == (True, version)
    assert any(key[-1] == 0.1 for key in engine._plans.warm)
    for tensors, message in [
        ((freed, weight, None, out), "x has no memory"),
        ((x, weight, None, shrunk), "out has no memory"),
        ((x._neg_view(), weight, None, out), "negated view"),
        ((x.to_sparse(), weight, None, out), "dense"),
        ((torch.nested.as_nested_tensor(x), weight, None, out), "dense"),
        ((x.to("meta"), weight, None, out), "no memory|meta"),
        ((x, weight, None, x), "shares memory"),
        ((both[:4], weight, None, both[3:]), "shares memory"),
        ((both[3:], weight, None, both[:4]), "shares memory"),
        ((x.clone().requires_grad_(), weight, None, out), "needs a gradient"),
    ]:
        for _ in range(2):
            refused(kp.KernelpickError, message, engine, *tensors, eps=0.1)
    with planted("launch_status", 1):
        refused(RuntimeError, "planted", engine, x, weight, None, out, eps=0.1)
    plan = engine.plan(x, weight, None, out, eps=0.1)
    refused(AttributeError, "data_ptr", plan.launch, x, None, None, out, None)
    refused(IndexError, "range", plan.launch, x)

    # With several GPUs, a call for another than the current one switches to it, in Python.
    switched = mock.MagicMock()
    with mock.patch.multiple(torch.cuda, device_count=lambda: 2, current_device=lambda: 1, device=switched):
        engine.configure()
        with mock.patch.object(torch._C, "_cuda_getDevice", lambda: 1, create=True):
            assert [len(seen(engine, x, weight, eps=0.1)) for _ in range(2)] == [1, 1]
    assert switched.call_count == 2
    engine.configure()


def plans_with_descriptors():
    gemm = {"m": 1280, "n": 4096, "k": 1024, "dtype": "bf16"}
    split = {"pack": "gemm_tma", "block_m": 192, "block_n": 128, "split_k": 2}
    prefill = {"batch": 2, "heads": 4, "kv_heads": 2, "seqlen_q": 96, "seqlen_k": 96, "head_size": 64}
    encodings = ctypes.c_int.in_dll(gpu.library, "encodings")
    for name, values, fields, size, others in [
        ("gemm", gemm | {"m": 300, "bias": True}, split, "m", (301, 302, 20, 2001)),
        ("gemm", gemm, {"pack": "gemm_persistent", "tail": True}, "m", (1264, 1248, 1232)),
        (
            "attention",
            prefill | {"dtype": "fp16"},
            {"pack": "attention_prefill_tma"},
            "seqlen_k",
            (112, 128, 1600),
        ),
    ]:
        engine = kp.engine(name)
        engine.configure(variant=engine.pick(**values, knobs=fields))
        for place, problem in enumerate({**values, size: each} for each in others):
            tensors = tensors_for(engine, problem)
            symbols = {name: each for name, each in problem.items() if name != "bias"}
            _encoded.clear()
            with mock.patch.object(shapes, "load_program", wraps=shapes.load_program) as load:
                engine(*tensors, **symbols)
            assert load.called == (place == 0)  # the later plans come from traces
            launches = same_call(engine, lambda: engine(*tensors, **symbols))  # noqa: B023
            assert launches[0]["args"][0].startswith(tensors[0].data_ptr().to_bytes(8, "little").hex())
        plan, calls = engine.plan(*tensors, **symbols), [tensors, tensors_for(engine, problem)]
        workspace = torch.empty(plan.workspace_bytes, dtype=torch.uint8)
        first = [seen(plan.launch, *each, workspace=workspace) for each in calls]
        encodings.value = 0
        assert first == [seen(plan.launch, *each, workspace=workspace) for each in calls]
        assert (encodings.value, first[0] == first[1]) == (0, False)
        engine.configure()


def gluon_kernels():
    from gluon_templates import height
    from gluon_toy import write_gluon_toy
    from triton.experimental import gluon
    from triton.experimental.gluon import language as gl
    from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

    function, config, names = height.fn.fn, height.configs[0], set()
    ours, theirs = kp.autotune([config], key=[])(gluon.jit(function)), gluon.jit(function)
    for swizzle in (64, 32):
        tiles = TensorDescriptor.from_tensor(X.view(4, 16), [8, 16], gl.NVMMASharedLayout(swizzle, 32))
        wanted = seen(theirs[1,], tiles, X, **config.all_kwargs())
        assert seen(ours[1,], tiles, X) == seen(ours[1,], tiles, X) == wanted
        names.add(wanted[0]["name"])
    assert len(names) == 2
    with tempfile.TemporaryDirectory() as folder:
        engine, x = kp.engine(write_gluon_toy(Path(folder))), torch.zeros(4096)
        for pack in ("scale", "by_tma"):
            engine.configure(knobs={"pack": pack, "block": 64})
            (launch,) = same_call(engine, lambda: engine(x))
            assert launch["name"].startswith(pack)
            assert launch["args"][0].startswith(x.data_ptr().to_bytes(8, "little").hex())


def tensors_for(engine, values):
    problem = engine._spec.signature.problem(values)
    layouts = [problem.layouts.get(tensor) for tensor in problem.signature.tensors]
    return [each and torch.empty(each.dims, dtype=torch_dtype(each.dtype)) for each in layouts]


def without_a_c_compiler():
    x, weight = torch.zeros(4, 64), torch.zeros(64)
    engine, out = kp.engine("rms_norm"), torch.zeros(4, 64)
    wanted = seen(engine, x, weight, None, out)
    for error, serving in [(RuntimeError, ""), (ImportError, ""), (RuntimeError, "1")]:
        with (
            mock.patch.object(native, "compile_module_from_src", side_effect=error("no cc")),
            mock.patch.object(native, "_build", functools.cache(native._build.__wrapped__)),
            mock.patch.object(plans, "_kernels", {}),
            mock.patch.dict(os.environ, KERNELPICK_NO_COMPILE=serving),
            silence() if serving else pytest.warns(match="cannot build the launcher"),
        ):
            Pair(fill).compare((2,), X, 5, native_too=False)
            engine.configure()
            assert [seen(engine, x, weight, None, out) for _ in range(2)] == [wanted] * 2
            assert not engine._plans.warm
    engine.configure()


def a_new_thread_gets_a_context():
    wanted = FILL.compare((1,), X, 5)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(seen, FILL.ours[1,], X, 5).result() == wanted
