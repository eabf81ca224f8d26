"""Reading FlyDSL's compiled MLIR module: host code, with the code object inside it."""

import math
from typing import Any, NamedTuple

from flydsl._mlir import ir
from flydsl._mlir.dialects import gpu
from flydsl.compiler.jit_function import _create_mlir_context

from kernelpick.jit.backend import CompileError


class KernelLaunch(NamedTuple):
    kernel: str
    threads: int
    lds: int  # dynamic, in bytes


def read_module(text: str) -> tuple[bytes, list[KernelLaunch]]:
    """The code object, and the launches that the host code makes."""
    found: dict[str, list[Any]] = {"gpu.binary": [], "gpu.launch_func": []}

    def visit(operation: Any) -> Any:
        if operation.name in found:
            found[operation.name].append(operation.opview)
        return ir.WalkResult.ADVANCE

    with _create_mlir_context():
        module = ir.Module.parse(text)
        module.operation.walk(visit)
        binaries, launches = found.values()
        if not launches:
            raise CompileError("it launches no kernel")
        code = gpu.ObjectAttr(ir.ArrayAttr(binaries[0].attributes["objects"])[0]).object
        return code, [_launch(each) for each in launches]


def _launch(launch: Any) -> KernelLaunch:
    kernel = ir.SymbolRefAttr(launch.kernel).value[-1]
    if launch.asyncObject is None:
        raise CompileError(f"{kernel} would not run on the caller's stream; pass `stream=` to its launch")
    block = (launch.blockSizeX, launch.blockSizeY, launch.blockSizeZ)
    lds = launch.dynamicSharedMemorySize
    return KernelLaunch(kernel, math.prod(map(_constant, block)), 0 if lds is None else _constant(lds))


def _constant(value: Any) -> int:
    """FlyDSL only prints a launch's failure, so a size that cannot be checked beforehand is refused."""
    if getattr(value.owner, "name", None) != "llvm.mlir.constant":
        raise CompileError("a launch's block and smem must be known when compiling; use fx.Constexpr")
    return int(ir.IntegerAttr(value.owner.attributes["value"]).value)
