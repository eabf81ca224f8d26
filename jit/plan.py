"""Plans, and the launch functions inside them, which have everything but the addresses worked out."""

import threading
from collections.abc import Callable, Mapping, Sequence
from functools import cache, cached_property, partial
from inspect import isbuiltin
from typing import Any, NoReturn, Self, TypeAlias

import torch
from torch.autograd.graph import increment_version

from kernelpick.forks import Lock
from kernelpick.jit.backend import Binary, Kernel, Program, Request, Step, backend
from kernelpick.jit.device import Device
from kernelpick.jit.launch_checks import check_call, check_memory, check_storages
from kernelpick.jit.tensors import arrange, check_tensor, torch_dtype
from kernelpick.variants.dispatch import Buffer, TensorDescriptorArg
from kernelpick.variants.engine import EngineSpec
from kernelpick.variants.errors import InputError
from kernelpick.variants.problem import POINTER_ALIGNMENT, SMALL_STORAGE, Layout, contiguous_strides

_interpreter = Lock()  # it patches Triton's language for as long as a kernel runs
_thread = threading.local()  # has an attribute for each GPU whose context it has been given

# Takes the engine's tensors in their declared order, with None for an absent one, and the workspace.
Launcher: TypeAlias = Callable[[Sequence[Any], Any], None]

# Never unloaded: a captured graph may launch a kernel long after its plan has gone.
_kernels: dict[tuple[Request, Device], Kernel] = {}


class Plan:
    """A compiled variant, bound to a problem. A call checks the tensors, and `launch` does not.

    It may be shared between threads.
    """

    def __init__(
        self, engine: EngineSpec, program: Program, binaries: Mapping[Request, Binary], device: Device
    ) -> None:
        self.variant = program.variant
        self.problem = program.problem
        self.workspace_bytes = program.workspace_bytes
        self._takes_workspace = bool(self.workspace_bytes) or any(  # its intermediates may all be empty
            isinstance(arg, Buffer) and arg.offset is not None for step in program.steps for arg in step.args
        )
        self._engine, self._target, self._device = engine, program.target, device
        self._signature = signature = program.problem.signature
        self._launcher = make_launcher(program.steps, list(signature.tensors), binaries, device)
        function = getattr(self._launcher, "func", None)
        # The C module that launches it, if one does.
        self._library: Any = function.__self__ if isbuiltin(function) else None
        self._amd = program.target.vendor == "amd"
        self._switches = not device.interpreted and torch.cuda.device_count() > 1
        layouts = program.problem.layouts
        self._results, self._needed, self._outputs, self._extents = [], [], [], []
        for place, (name, spec) in enumerate(signature.tensors.items()):
            if layout := layouts.get(name):
                dtype = torch_dtype(layout.dtype)
                self._extents.append((place, name, dtype.itemsize, layout.span * dtype.itemsize))
                if spec.read:
                    self._needed.append((place, name))
                if spec.written:
                    self._results.append(place)
                    self._outputs.append((place, (*layout.dims,), (*layout.strides,), dtype))

    def launch(self, *tensors: Any, workspace: torch.Tensor | None = None) -> None:
        """Launch on the current stream, with no checks and no allocation.

        Pass every tensor in the engine's order, with None for an absent one, and `workspace_bytes` of
        workspace. The plan's device must be the current one.
        """
        self._launcher(tensors, workspace)

    def __call__(self, *args: Any, workspace: torch.Tensor | None = None, **named: Any) -> Any:
        """Check that the tensors fit the binaries, launch, and return what was written.

        Outputs and workspace that are not given are allocated.
        """
        if torch.compiler.is_dynamo_compiling():  # break the graph, and run as without it
            disable: Any = torch.compiler.disable
            return disable(self.__call__)(*args, workspace=workspace, **named)
        tensors = arrange(self._signature, args, named)
        self._check_call(tensors)
        try:
            for place, tensor in enumerate(tensors):
                if tensor is not None:
                    self._check(tensor, *self._wanted[place])
        except RuntimeError:  # some subclasses have no address to give
            check_memory(self._signature.tensors, tensors)
            raise
        if workspace is not None:
            self._check_workspace(workspace)
            increment_version(workspace)
        return self._run(tensors, workspace)

    def to_json(self) -> dict[str, Any]:
        """What `Engine.load_plan` needs to make this plan again, ready for `json.dump`."""
        from kernelpick.jit.stored_plan import store

        return store(self._engine, self.variant, self.problem, self._target)

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> NoReturn:
        raise InputError(
            "a plan holds kernels that are loaded on a GPU, so it cannot be pickled; "
            "store plan.to_json(), and give that to engine.load_plan"
        )

    @cached_property
    def _wanted(self) -> list[tuple[str, Layout | None, torch.dtype | None]]:
        layouts = self.problem.layouts
        return [
            (name, layouts[name], torch_dtype(layouts[name].dtype)) if name in layouts else (name, None, None)
            for name in self._signature.tensors
        ]

    def _check_call(self, tensors: Sequence[Any]) -> None:
        check_call(self._engine.name, self._signature.tensors, tensors)

    def _reshape_outputs(self, shape: tuple[int, ...]) -> None:
        """Allocate and return the outputs, which are contiguous, in this shape."""
        shape, strides = (*shape,), contiguous_strides(shape)
        self._outputs = [(place, shape, strides, dtype) for place, _, _, dtype in self._outputs]

    def _run(self, tensors: list[Any], workspace: torch.Tensor | None) -> Any:
        """Allocate what is missing and launch, for a caller that knows that the given tensors fit."""
        handle = self._device.handle
        check_storages(tensors, self._extents)
        for place, name in self._needed:
            if tensors[place] is None:
                raise InputError(f"{name} must be a tensor, not None")
        for place, dims, strides, dtype in self._outputs:
            if tensors[place] is not None:
                self._check_apart(place, tensors)
                increment_version(tensors[place])  # autograd may have saved what it held
            else:
                tensors[place] = torch.empty_strided(dims, strides, dtype=dtype, device=handle)
        if workspace is None and self._takes_workspace:
            workspace = torch.empty(self.workspace_bytes, dtype=torch.uint8, device=handle)
        if self._switches and torch.cuda.current_device() != handle.index:
            with torch.cuda.device(handle):
                self._launcher(tensors, workspace)
        else:
            self._launcher(tensors, workspace)
        results = self._results
        return tensors[results[0]] if len(results) == 1 else tuple(tensors[place] for place in results)

    def _for_library(self) -> tuple[Any, ...]:
        """What the library needs in order to do all that `_run` does."""
        handle, size = self._device.handle, self.workspace_bytes
        return (
            *self._launcher.args,  # type: ignore[attr-defined]
            self._extents,
            self._needed,
            self._outputs,
            ((size,), (1,), torch.uint8) if size else None,
            _allocator(handle),
            torch._C._cuda_getDevice if self._switches else None,
            handle.index,
        )

    def _check(self, tensor: Any, name: str, layout: Layout | None, dtype: torch.dtype | None) -> None:
        if layout is None:
            raise InputError(f"this plan was made without {name}; make one with it")
        check_tensor(name, tensor)
        found: object
        wanted: object
        if tensor.dtype is not dtype:
            what, found, wanted = "dtype", tensor.dtype, dtype
        elif tensor.shape != layout.dims:
            what, found, wanted = "shape", list(tensor.shape), list(layout.dims)
        elif tensor.stride() != layout.strides and not layout.steps_like(tensor.stride()):
            what, found, wanted = "strides", tensor.stride(), layout.strides
        elif tensor.device != self._device.handle:
            what, found, wanted = "device", tensor.device, self._device.handle
        elif layout.aligned and tensor.data_ptr() % POINTER_ALIGNMENT:
            what, found, wanted = "address", hex(tensor.data_ptr()), f"a multiple of {POINTER_ALIGNMENT}"
        elif self._amd and layout.small and tensor.untyped_storage().nbytes() >= SMALL_STORAGE:
            what, found, wanted = "storage of", f"{tensor.untyped_storage().nbytes():,} bytes", "under 2 GiB"
        else:
            return
        raise InputError(f"{name} has {what} {found}, but this plan needs {wanted}; make a plan for it")

    def _check_apart(self, output: int, tensors: Sequence[Any]) -> None:
        ranges = {
            place: (name, tensors[place].data_ptr(), nbytes)
            for place, name, _, nbytes in self._extents
            if tensors[place] is not None
        }
        name, start, size = ranges.pop(output)
        for other, other_start, other_size in ranges.values():
            if size and other_size and start - other_size < other_start < start + size:
                raise InputError(f"{name} is written, but shares memory with {other}")

    def _check_workspace(self, workspace: torch.Tensor) -> None:
        check_tensor("workspace", workspace)
        if not (
            workspace.dtype is torch.uint8
            and workspace.device == self._device.handle
            and workspace.stride() == (1,)
            and workspace.numel() >= self.workspace_bytes
            and workspace.data_ptr() % POINTER_ALIGNMENT == 0
        ):
            raise InputError(
                f"the workspace must be a contiguous, aligned uint8 vector of at least "
                f"{self.workspace_bytes:,} bytes on {self._device.handle}"
            )
        check_storages([workspace], [(0, "workspace", 1, self.workspace_bytes)])

    def __repr__(self) -> str:
        return f"<Plan {self.variant} for {self.problem} on {self._device.name}>"


def make_launcher(
    steps: Sequence[Step], order: Sequence[str], binaries: Mapping[Request, Binary], device: Device
) -> Launcher:
    """One function that launches every step. `order` names its tensors. The interpreter needs no binaries."""
    kernels: list[Any] = [_kernel(step.request, binaries, device) for step in steps]
    if kernels and all(getattr(kernel, "library", None) for kernel in kernels):
        native = [
            kernel.step(step.grid, step.args, order) for kernel, step in zip(kernels, steps, strict=True)
        ]
        return partial(kernels[0].library.launch_steps, native, device.stream)
    calls = []
    for kernel, step in zip(kernels, steps, strict=True):
        run, args, stream_place = kernel.bind(step.grid)
        # A buffer goes as its address. A descriptor, and all that the interpreter takes, is made of a tensor.
        given, own, made = [], [], []
        for place, arg in enumerate(step.args, len(args)):
            if isinstance(arg, TensorDescriptorArg) or (isinstance(arg, Buffer) and device.interpreted):
                made.append((place, _maker(arg, order)))
            elif isinstance(arg, Buffer) and arg.offset is None:
                given.append((place, order.index(arg.name)))
            elif isinstance(arg, Buffer):
                own.append((place, arg.offset))
        places = {place for place, _ in [*given, *own, *made]}
        fixed = [None if place in places else arg for place, arg in enumerate([*args, *step.args])]
        calls.append((run, fixed, stream_place, given, own, made))
    # Sizes are held by partial functions, which a trace can make again, and never by closures.
    if device.interpreted:
        return partial(_interpret, calls, device.stream)
    if any(isinstance(arg, TensorDescriptorArg) for step in steps for arg in step.args):
        return partial(_launch_in_context, device.handle, str(device.handle), calls, device.stream)
    return partial(_launch, calls, device.stream)


def _launch(calls: Sequence[Any], current_stream: Any, tensors: Sequence[Any], workspace: Any) -> None:
    stream = current_stream()
    for run, fixed, stream_place, given, own, made in calls:
        args = fixed.copy()
        args[stream_place] = stream
        # Given an address, Triton's launcher skips asking the driver about each tensor.
        for place, index in given:
            args[place] = tensors[index].data_ptr()
        for place, offset in own:
            args[place] = workspace.data_ptr() + offset
        for place, make in made:
            args[place] = make(tensors, workspace)
        run(*args)


def _interpret(calls: Sequence[Any], current_stream: Any, tensors: Sequence[Any], workspace: Any) -> None:
    with _interpreter:
        _launch(
            calls, current_stream, [None if each is None else each.detach() for each in tensors], workspace
        )


def _launch_in_context(handle: Any, name: str, *args: Any) -> None:
    """Triton encodes a tensor descriptor, which needs a context, before it gives a new thread one."""
    if not hasattr(_thread, name):
        if handle.type == "cuda":
            torch.cuda.set_device(handle)
        setattr(_thread, name, True)
    _launch(*args)


@cache
def _allocator(handle: torch.device) -> Callable[..., torch.Tensor]:
    """`torch.empty_strided` on the current device without the dispatcher, as in Inductor's code."""
    found: Callable[..., torch.Tensor] = getattr(torch._C._dynamo.guards, f"_empty_strided_{handle.type}")
    return found


def _maker(arg: Buffer | TensorDescriptorArg, order: Sequence[str]) -> Callable[[Sequence[Any], Any], Any]:
    """A function from a launch's tensors and workspace to this argument, as a tensor or its descriptor."""
    from kernelpick.jit.triton_backend.launch import describer

    buffer = arg if isinstance(arg, Buffer) else arg.buffer
    dtype = torch_dtype(buffer.layout.dtype)
    wrap = None if isinstance(arg, Buffer) else partial(describer(arg.block, dtype), arg.shape, arg.strides)
    if buffer.offset is None:
        return partial(_of_tensor, wrap, order.index(buffer.name))
    end = buffer.offset + buffer.layout.span * dtype.itemsize
    return partial(_of_workspace, wrap, buffer.offset, end, dtype)


def _of_tensor(wrap: Any, index: int, tensors: Sequence[Any], workspace: Any) -> Any:
    return wrap(tensors[index]) if wrap else tensors[index]


def _of_workspace(wrap: Any, start: int, end: int, dtype: Any, tensors: object, workspace: Any) -> Any:
    part = workspace[start:end].view(dtype)
    return wrap(part) if wrap else part


def is_loaded(program: Program, device: Device) -> bool:
    return device.interpreted or all((step.request, device) in _kernels for step in program.steps)


def _kernel(request: Request, binaries: Mapping[Request, Binary], device: Device) -> Kernel:
    if device.interpreted:
        return backend(request.source.kind).interpret(request)
    key = (request, device)
    if key not in _kernels:
        with torch.cuda.device(device.handle):
            _kernels.setdefault(key, backend(request.source.kind).load(binaries[request]))
    return _kernels[key]
