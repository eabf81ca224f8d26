"""Runs a warp-specialised Gluon kernel's own source in NumPy, since Triton's interpreter cannot.

Each partition is a thread. One runs at a time, in a random order that favours some, and loads land at random
times. A buffer holds NaN until its load lands. Products and stores read when they are waited for. So a
missing wait or an early release spoils the result, and a wrong phase or count deadlocks. Layouts are ignored.
"""

import math
import random
import threading
from collections import Counter
from functools import partial
from types import FunctionType, SimpleNamespace

import numpy as np
import torch
import triton.language as tl

from kernelpick.jit.triton_backend import launch
from kernelpick.jit.triton_backend.specialise import entry_of


class Tile(np.ndarray):
    type = SimpleNamespace(layout=None)
    __iadd__ = np.ndarray.__add__  # two names may hold one tile

    def to(self, dtype):
        return self.astype(dtype)

    def index(self, slot):
        assert 0 <= slot < len(self)
        return self[int(slot)]

    def permute(self, order):
        return self.transpose(order)

    def slice(self, start, length):
        return self[start : start + length]

    def split(self):
        return self[..., 0], self[..., 1]

    def load(self, layout):
        return self.copy()

    def store(self, values):
        self[...] = values


def tiles(function):
    """Scalars stay Python's, which take the dtype of the tile that they meet."""

    def call(*args):
        result = np.asarray(function(*args))
        return result.view(Tile) if result.ndim else result.item()

    return call


def ignore(*args, **options):
    pass


class Descriptor:
    def __init__(self, given):
        whole = given.base.as_strided(given.shape, given.strides)
        self.whole = (whole.half() if whole.itemsize == 1 else whole).numpy()  # NumPy has no FP8
        self.block_shape, self.dtype, self.layout = given.block_shape, self.whole.dtype, None
        self.block_type = SimpleNamespace(nbytes=math.prod(self.block_shape) * whole.itemsize)

    def overlap(self, corner, buffer):
        """The parts of the tensor and of a block at `corner` that lie over each other."""
        assert min(corner) >= 0
        own = self.whole[tuple(slice(at, at + size) for at, size in zip(corner, buffer.shape, strict=True))]
        return own, buffer[tuple(map(slice, own.shape))]


class Barriers(list):
    index = list.__getitem__
    shape = property(lambda self: [len(self), 1])


class Barrier:
    def init(self, arrivals):
        self.arrivals, self.missing, self.bytes, self.phase = arrivals, arrivals, 0, 0

    def change(self, arrivals=1, bytes=0):
        self.missing, self.bytes = self.missing - arrivals, self.bytes + bytes
        assert self.missing >= 0
        if self.missing == self.bytes == 0:
            self.missing, self.phase = self.arrivals, self.phase ^ 1


class Program:
    def __init__(self, number, count, rng):
        self.rng, self.own, self.arrived = rng, threading.local(), Counter()
        self.ready, self.faults = [], []  # each of the first is a weight, a condition and what to do
        self.paused = threading.Semaphore(0)
        elementwise = {
            name: tiles(getattr(np, name)) for name in ("where", "minimum", "maximum", "exp2", "log2", "abs")
        }
        language = SimpleNamespace(
            **elementwise,
            **{name: getattr(np, name) for name in ("float16", "float32", "int32", "int64")},
            **dict.fromkeys(("assume", "static_assert", "SliceLayout", "DotOperandLayout"), ignore),
            **dict.fromkeys(("NVMMADistributedLayout", "BlockedLayout"), ignore),
            max=tiles(np.max),
            sum=tiles(np.sum),
            clamp=tiles(np.clip),
            zeros_like=tiles(np.zeros_like),
            fma=tiles(lambda a, b, c: a * b + c),
            full=tiles(lambda shape, value, dtype, _: np.full(shape, value, dtype)),
            zeros=tiles(lambda shape, dtype, _: np.zeros(shape, dtype)),
            arange=tiles(lambda start, end, _: np.arange(start, end)),
            load=lambda pointer: pointer.elements[np.atleast_1d(pointer.at)].view(Tile),
            store=lambda pointer, values, mask=...: np.put(pointer.elements, pointer.at[mask], values[mask]),
            cdiv=lambda a, b: -(-a // b),
            **dict.fromkeys(("to_tensor", "cast", "convert_layout"), lambda value, *_: value),
            static_range=range,
            program_id=lambda _: number,
            num_programs=lambda _: count,
            allocate_shared_memory=self.allocate,
            inline_asm_elementwise=self.named_barrier,
            warp_specialize=self.warp_specialize,
        )
        self.names = {
            "gl": language,
            "tl": language,
            "mbarrier": SimpleNamespace(
                MBarrierLayout=ignore,
                init=Barrier.init,
                arrive=lambda barrier, pred=True: pred and barrier.change(),
                expect=lambda barrier, bytes: barrier.change(1, bytes),
                wait=lambda barrier, phase: self.pause(lambda: barrier.phase != phase),
            ),
            "tma": SimpleNamespace(store_wait=partial(self.finish, "stores")),
            "_now": lambda value: value,
            "tma_load": self.load,
            "tma_store": self.store,
            "warpgroup_mma": self.multiply,
            "warpgroup_mma_wait": self.wait_for_products,
            **dict.fromkeys(("fence_async_shared", "sync_warp_group"), ignore),
        }
        self.modules = {}

    def translated(self, value):
        if isinstance(value, tl.constexpr):
            return value.value
        if not isinstance(function := getattr(value, "fn", None), FunctionType):
            return value
        if function.__module__ not in self.modules:
            names = self.modules[function.__module__] = {}
            names |= {name: self.translated(each) for name, each in function.__globals__.items()} | self.names
        return FunctionType(function.__code__, self.modules[function.__module__])

    def allocate(self, dtype, shape, _):
        if dtype is np.int64:
            return Barriers(Barrier() for _ in range(shape[0]))
        return np.full(shape, np.nan, dtype).view(Tile)

    def load(self, descriptor, corner, barrier, buffer):
        def land():
            buffer[...] = 0
            source, part = descriptor.overlap(corner, buffer)
            part[...] = source
            barrier.change(0, -descriptor.block_type.nbytes)

        buffer[...] = np.nan
        self.ready.append((self.weight(), lambda: True, land))

    def store(self, descriptor, corner, buffer):
        self.own.stores.append(partial(np.copyto, *descriptor.overlap(corner, buffer)))

    def multiply(self, a, b, accumulator, *, use_acc=True, is_async=False):
        result, early = SimpleNamespace(), (a.copy(), b.copy())

        def end():
            assert all(map(partial(np.array_equal, equal_nan=True), early, (a, b))), (
                "an operand was overwritten"
            )
            before = getattr(accumulator, "value", accumulator) if use_acc else 0
            result.value = a.astype(np.float32) @ b.astype(np.float32) + before

        self.own.products.append(end)
        return result if is_async else self.wait_for_products(0, [result])

    def wait_for_products(self, left, deps):
        self.finish("products", left)
        values = tuple(getattr(each, "value", each) for each in deps)  # one that still runs has none
        return values if len(values) > 1 else values[0]

    def finish(self, kind, left):
        self.pause(lambda: True)
        while len(pending := getattr(self.own, kind)) > left:
            pending.pop(0)()

    def named_barrier(self, text, *_):
        """Of two warp groups, one that arrives and one that waits."""
        instruction, number, _ = text.split()
        if instruction == "bar.sync":
            self.pause(lambda: self.arrived[number])
        self.arrived[number] += 1 if instruction == "bar.arrive" else -1
        assert self.arrived[number] <= 1

    def weight(self):
        return 100 ** self.rng.random()

    def pause(self, until):
        resumed = threading.Semaphore(0)
        self.ready.append((self.own.weight, until, lambda: (resumed.release(), self.paused.acquire())))
        self.paused.release()
        resumed.acquire()

    def partition(self, function, arguments):
        vars(self.own).update(weight=self.weight(), products=[], stores=[])
        try:
            self.pause(lambda: True)
            with np.errstate(all="ignore"):
                function(*arguments)
            assert not (self.own.products or self.own.stores)
        except BaseException as fault:
            self.faults.append(fault)
        self.paused.release()

    def warp_specialize(self, partitions, *_):
        for each in partitions:
            threading.Thread(target=self.partition, args=each, daemon=True).start()
            self.paused.acquire()
        while self.ready and not self.faults:
            runnable = [each for each in self.ready if each[1]()]
            assert runnable, "deadlock"
            [chosen] = self.rng.choices(runnable, [weight for weight, _, _ in runnable])
            self.ready.remove(chosen)
            chosen[2]()
        if self.faults:
            raise self.faults[0]


class Pointer:
    def __init__(self, elements, at):
        self.elements, self.at = elements, at

    def __add__(self, offset):
        return Pointer(self.elements, self.at + offset)


def _argument(value):
    if isinstance(value, torch.Tensor):
        return Pointer(value.new_empty(0).set_(value.untyped_storage()).numpy(), value.storage_offset())
    return Descriptor(value) if hasattr(value, "block_shape") else value


class StandIn:
    """Launches as a kernel does, on tensors in host memory."""

    def __init__(self, kernel, seed=0):
        self.kernel, self.rng = kernel, random.Random(seed)

    def __getitem__(self, grid):
        def run(*arguments):
            for number in range(grid[0]):
                Program(number, grid[0], self.rng).translated(self.kernel)(*map(_argument, arguments))

        return run


def install(monkeypatch):
    """Lets engines pick Gluon variants under the interpreter, and runs them here."""
    interpret = launch.interpret

    def either(request):
        if not request.source.gluon:
            return interpret(request)
        return launch._Interpreted(StandIn(entry_of(request.source).kernel))

    monkeypatch.setattr("kernelpick.jit.triton_backend.entry.interpret", either)
    monkeypatch.setattr("kernelpick.runtime.engine.for_interpreter", lambda _, options: options)
