"""Launching a stored binary, without its source and without compiling."""

import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from triton.compiler import CompiledKernel
from triton.runtime.errors import OutOfResources

from kernelpick.jit.backend import Binary, CompileError, Request
from kernelpick.jit.triton_backend.entry import entry_of
from kernelpick.variants.errors import InputError


class _Loaded:
    def __init__(self, kernel: Any) -> None:
        self._kernel = kernel  # Triton unloads the module when this is collected
        self._run = kernel.run  # reading this loads the binary

    def bind(self, grid: tuple[int, int, int]) -> tuple[Callable[..., object], list[Any], int]:
        # After the metadata come the launch's description and its two hooks.
        return (
            self._run,
            [*grid, None, self._kernel.function, self._kernel.packed_metadata, None, None, None],
            3,
        )


class _Interpreted:
    def __init__(self, kernel: Any) -> None:
        self._kernel = kernel

    def bind(self, grid: tuple[int, int, int]) -> tuple[Callable[..., object], list[Any], int]:
        return lambda stream, *args: self._kernel[grid](*args), [None], 0


def load(request: Request, binary: Binary) -> _Loaded:
    loader = json.loads(binary.loader)
    with tempfile.TemporaryDirectory() as scratch:
        metadata, code = Path(scratch, "kernel.json"), Path(scratch, f"kernel.{binary.suffix}")
        metadata.write_text(json.dumps(loader["metadata"]))
        code.write_bytes(binary.code)
        files = {file.name: str(file) for file in (metadata, code)}
        kernel = CompiledKernel(
            SimpleNamespace(signature=loader["signature"]), files, loader["metadata"]["hash"]
        )
    try:
        return _Loaded(kernel)
    except OutOfResources as error:
        raise CompileError(f"{binary.name} does not fit the device: {error}") from None


def interpret(request: Request) -> _Interpreted:
    if any(
        kind.startswith(("*bf16", "*kbf16", "tensordesc<bf16"))
        for kind, _ in json.loads(request.spec)["params"]
    ):
        raise InputError("Triton's interpreter gives wrong results in bf16; use fp16 there")
    return _Interpreted(entry_of(request.source).kernel)
