"""Building launcher.c, and describing Triton's kernels and their parameters to it.

One build serves every kernel, where Triton 3.6 builds a launcher for each signature. The tuples here are
what the C code reads, field by field.
"""

import ctypes
import logging
import re
import struct
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache, cached_property, partial
from pathlib import Path
from subprocess import CalledProcessError
from typing import Any, NamedTuple

import triton
from triton.compiler import make_backend
from triton.runtime import driver
from triton.runtime.build import compile_module_from_src

from kernelpick.forks import Lock
from kernelpick.jit.backend import NEWEST_TRITON, numbers_of
from kernelpick.jit.triton_backend.own_cache import guard_again, is_guarded, may_compile
from kernelpick.variants import steps
from kernelpick.variants.errors import warn

MOST_VALUES, _MOST_MAPS = 254, 16  # that the C code has room for, beside Triton's two scratch buffers
_MOST_SHARED, _MOST_CTAS = 228 * 1024, 8  # beyond either, CUDA needs attributes that only Triton sets

# A format has one of these for each parameter, P for a pointer, `(...)` for a tuple, and `[M...)` for a
# descriptor: its tensor map, shape and strides.
_CODES = {
    "constexpr": "-", "i1": "B", "u1": "B", "fp16": "e", "bf16": "E", "fp32": "f", "f32": "f", "fp64": "d",
    "i8": "b", "i16": "h", "i32": "i", "i64": "q", "u8": "B", "u16": "H", "u32": "I", "u64": "Q",
}  # fmt: skip
_DESCRIPTOR = re.compile(r"tensordesc<\w+\[([^]]*)\]")

_TORCH = """
    data_ptr dim sizes strides storage_offset storage_size dtype layout device_type device_index
"""
_DRIVERS = {  # by the name of Triton's launcher
    "CudaLauncher": """
        cuPointerGetAttribute cuLaunchKernelEx cuGetErrorString cuCtxGetCurrent cuDeviceGet
        cuDevicePrimaryCtxRetain cuCtxSetCurrent - -
    """,
    "HIPLauncher": "hipPointerGetAttribute - - - - - - hipModuleLaunchKernel hipGetErrorString",
}
_lock = Lock()


class Kernel(NamedTuple):
    """All that is the same in every launch of one binary on one device."""

    format: bytes
    expanders: tuple[Callable[[Any], list[Any]], ...]  # give each descriptor's parameters
    threads: int
    shared_bytes: int
    ctas: int
    cooperative: bool
    dependent: bool  # a programmatic dependent launch
    device_type: int
    device: int


class Step(NamedTuple):
    """One launch of a plan.

    A buffer among the values is `(index, offset)`, where the workspace's index is -1. For a descriptor,
    a form and two functions follow. They find and make its parameters, given `(form, address)`.
    """

    kernel: Kernel
    function: int
    grid: Sequence[int]
    values: Sequence[Any]
    used: tuple[int, ...]  # the buffers' indexes


class Mode:
    """How much of an argument is in a call's key. Plain integers, since an enum's bits are slow to test."""

    CONSTANT = 1  # its value and type
    SPECIALISED = 2  # whether it is 1
    ALIGNED = 4  # whether it, or its address, is a multiple of 16
    EXACT = 8  # its value, or a tensor's shape
    SIZES = 16  # likewise, but for a float or a tuple
    STRIDES = 32
    RANGED = 64  # a tensor may have a `ptr_range`, which AMD's compiler reads


class Signature(NamedTuple):
    """How a decorated kernel's calls become keys."""

    serial: int  # no two signatures give the same key
    places: Mapping[str, int]
    defaults: tuple[Any, ...]
    missing: object  # stands for no default
    modes: bytes
    star: int  # the place of a `*` parameter, or -1
    device: Callable[[], int]
    describe: Callable[[Any, int], Any]  # the part of the key for an argument and its mode


class Test:
    """What a guard, `(test, owner, name, expected)`, asks. An item that is absent counts as None."""

    ITEM_IS = 0
    ITEM_EQUALS = 1
    ATTRIBUTE_EQUALS = 2
    NO_HOOK = 3


class Direct(NamedTuple):
    """A launch of a decorated kernel's binary, while the guards hold."""

    guards: Sequence[tuple[int, Any, Any, Any]]
    own: tuple[tuple[int, Any], ...]  # the config's values, with their places
    names: tuple[str, ...]
    named: dict[str, None]  # has those names, and is copied for a grid's function
    stream: Callable[[int], int]
    device: int
    kernel: Kernel | None
    run: Callable[..., object]  # Triton's launcher, for what the C code declines
    fixed: tuple[Any, ...]  # its arguments between the stream and the kernel's own
    compiled: Any

    def __call__(self, values: list[Any], grid: Any) -> Any:
        return library().launch_bound(self, values, grid)


def library() -> Any:
    """The module, which Triton builds and keeps as it does its own. None if it cannot be had."""
    with _lock:  # a second copy would not be told of the driver
        return _build()


@cache
def _build() -> Any:
    import torch  # here, since it would triple the time that a compile worker takes to start
    from torch.autograd.graph import increment_version

    if numbers_of(triton.__version__)[:2] > NEWEST_TRITON:  # it may specialise or launch in another way
        return None
    try:
        files = Path(steps.__file__).with_suffix(".c"), Path(__file__).with_name("launcher.c")
        source = "".join(file.read_text(encoding="utf-8") for file in files)
        module = compile_module_from_src(source, "kernelpick_launcher", ccflags=["-O2", "-DNDEBUG"])
        readers = _addresses(torch._C.__file__, (f"aoti_torch_get_{name}" for name in _TORCH.split()))
        probe = torch.Tensor()
        handle = [*(ctypes.c_void_p * 4).from_address(id(probe))].index(probe._cdata)
    except (OSError, RuntimeError, ImportError, CalledProcessError, AttributeError, ValueError) as error:
        tell = warn if may_compile() else logging.getLogger("kernelpick").info  # a server needs no compiler
        tell(f"cannot build the launcher ({error}), so launches are slower; see `kernelpick doctor`")
        return None
    module.use_torch(readers, handle, torch.Tensor, torch.nn.Parameter, increment_version)
    return module


def _addresses(path: str, names: Iterable[str]) -> bytes:
    opened = ctypes.CDLL(path)
    found = [0 if name == "-" else ctypes.cast(opened[name], ctypes.c_void_p).value for name in names]
    return struct.pack(f"{len(found)}P", *found)


@cache
def _use_driver(launcher: type) -> None:
    find = getattr(sys.modules[launcher.__module__], "_get_path_to_hip_runtime_dylib", lambda: "libcuda.so.1")
    library().use_driver(_addresses(find(), _DRIVERS[launcher.__name__].split()))


def kernel_for(launcher: type, source: Any, metadata: Any) -> Kernel | None:
    """For the current device. None if only Triton's `launcher` will do, as with scratch memory."""
    if launcher.__name__ not in _DRIVERS or library() is None:
        return None
    amd, ctas = metadata.target.backend == "hip", metadata.num_ctas
    cooperative, dependent = metadata.launch_cooperative_grid, getattr(metadata, "launch_pdl", False)
    forms = getattr(metadata, "tensordesc_meta", None) or ()
    if (
        make_backend(metadata.target).pack_metadata(metadata) != (metadata.num_warps, ctas, metadata.shared)
        or any(getattr(metadata, f"{kind}_scratch_size", 0) for kind in ("global", "profile"))
        or getattr(metadata, "instrumentation_mode", "")
        or (amd and (ctas > 1 or cooperative or forms))
        or (not amd and (ctas > _MOST_CTAS or metadata.shared > _MOST_SHARED))
    ):
        return None
    codes = "".join(_codes(source.signature.values()))
    if "?" in codes or len(codes) > MOST_VALUES or not codes.count("M") == len(forms) <= _MOST_MAPS:
        return None
    _use_driver(launcher)
    expand = sys.modules[launcher.__module__].make_tensordesc_arg
    unused = (None,) * (expand.__code__.co_argcount - 2)
    device = driver.active.get_active_torch_device()
    return Kernel(
        f"{codes})".encode(),
        tuple(partial(_expand, expand, (form, *unused)) for form in forms),
        metadata.num_warps * metadata.warp_size,
        metadata.shared,
        ctas,
        bool(cooperative),
        bool(dependent),
        int(device.type == "cuda"),
        -1 if device.index is None else device.index,
    )


def _expand(expand: Callable[..., list[Any]], others: Sequence[Any], descriptor: Any) -> list[Any]:
    return expand(descriptor, *others)


def _codes(kinds: Iterable[Any]) -> Iterator[str]:
    for kind in kinds:
        if isinstance(kind, tuple):
            yield from ("(", *_codes(kind), ")")
        elif block := _DESCRIPTOR.match(kind):
            rank = block[1].count(",") + 1
            yield f"[M{'i' * rank}{'q' * rank})"
        else:
            yield "P" if kind.startswith("*") else _CODES.get(kind, "?")


class Launcher:
    """In place of Triton's launcher, which is built only for a profiler's hooks or to word an error."""

    def __init__(self, kernel: Kernel, build: Callable[[], Any]) -> None:
        self.kernel, self._build, self._guard = kernel, build, guard_again()
        self._launch = partial(library().launch_kernel, kernel)

    @cached_property
    def tritons(self) -> Any:
        with self._guard():
            return self._build()

    def __call__(self, *args: Any) -> None:
        x, y, z, stream, function, _, _, enter, leave = args[:9]
        hooked = getattr(enter, "calls", enter) or getattr(leave, "calls", leave)
        if hooked or not self._launch(x, y, z, stream, function, args[9:]):
            self.tritons(*args)

    def __getattr__(self, name: str) -> Any:
        """Some programs reach into a compiled kernel's launcher."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.tritons, name)


class Stored(NamedTuple):
    """What a launcher needs of the source of a binary from our cache."""

    signature: Mapping[str, Any]


def use_our_launcher() -> None:
    """For the binaries that kernelpick loads or has Triton load, from now on. Others keep Triton's."""
    if getattr(theirs := driver.active.launcher_cls, "__name__", None) in _DRIVERS:
        driver.active.launcher_cls = partial(_make_launcher, theirs)


def _make_launcher(theirs: type, source: Any, metadata: Any) -> Any:
    kernel = kernel_for(theirs, source, metadata) if is_guarded() or isinstance(source, Stored) else None
    return Launcher(kernel, partial(theirs, source, metadata)) if kernel else theirs(source, metadata)
