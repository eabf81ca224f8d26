"""One kernel, `out = 2 * x`, behind every front end. Its block of 64 can be given a fault."""

import importlib.util
import sys
import uuid

import torch

import kernelpick as kp
from support import launch, write_toy

BLOCKS = (16, 32, 64)
FAULTS = {"none": "n", "writes nothing": "0", "skips a tail": "n // BLOCK * BLOCK"}

KERNEL = """
import triton
import triton.language as tl

import kernelpick as kp

CONFIGS = [triton.Config({{"BLOCK": block}}, num_warps=1) for block in {blocks}]


{decorator}
@triton.jit
def scale(x, out, n, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    end = {end} if BLOCK == 64 else n
    tl.store(out + offsets, 2 * tl.load(x + offsets, offsets < n), offsets < end)
"""
FUNCTION = """

@kp.template(key=["n"], enum={{"BLOCK": {blocks}, "num_warps": [1]}})
def scale(x, n, *, BLOCK, num_warps):
    out = x.new_empty(n)
    scale_kernel[(triton.cdiv(n, BLOCK),)](x, out, n, BLOCK, num_warps=num_warps)
    return out
"""
DECORATORS = {
    "descriptors": "",
    "template": f'@kp.template(key=["n"], enum={{"BLOCK": {list(BLOCKS)}, "num_warps": [1]}})',
    "autotune": '@kp.autotune(CONFIGS, key=["n"])',
    "patched": '@triton.autotune(CONFIGS, key=["n"])',
    "function": "",
}


class Front:
    """`restart` loads the kernel afresh, so that it knows only what is on disk, as a new process would."""

    def __init__(self, kind, folder, device):
        self.kind, self.folder, self.device = kind, folder, device
        self.is_engine = kind == "descriptors"
        self.file = folder / f"kernel_{uuid.uuid4().hex}.py"
        self.reference = str(folder) if self.is_engine else f"{self.file}:scale"
        self.write("none")

    def write(self, fault):
        source = KERNEL.format(blocks=BLOCKS, decorator=DECORATORS[self.kind], end=FAULTS[fault])
        if self.kind == "function":
            source = source.replace("def scale(", "def scale_kernel(") + FUNCTION.format(blocks=list(BLOCKS))
        if self.is_engine:
            fields = [{"name": "BLOCK", "type": "int", "enum": list(BLOCKS)}]
            main = launch(grid={"x": "ceil_div(n, BLOCK)"}, constants={}, options={"num_warps": 1})
            descriptors = {
                "kmd": {"fields": fields},
                "umd": {"criteria": "BLOCK > 0"},
                "udd": {"launches": [main]},
            }
            write_toy(self.folder, kernels=source, **descriptors)
        else:
            self.folder.mkdir(exist_ok=True)
            self.file.write_text(source)
        self.restart()

    def restart(self):
        if self.is_engine:
            self.kernel = kp.engine(self.folder)
            return
        module = importlib.util.module_from_spec(
            importlib.util.spec_from_file_location(self.file.stem, self.file)
        )
        sys.modules[self.file.stem] = module
        exec(compile(self.file.read_text(), self.file, "exec"), vars(module))
        self.kernel = module.scale

    def launch(self, n):
        """Whether the result is right."""
        x, out = torch.rand(n, device=self.device) + 1, torch.zeros(n, device=self.device)
        if self.is_engine:
            self.kernel(x, out)
        elif self.kind == "function":
            out = self.kernel(x, n)
        else:
            self.kernel[lambda meta: (-(-n // meta["BLOCK"]),)](x, out, n)
        return torch.equal(out, 2 * x)

    def problem(self, n):
        """For `-p`. A function's launches can be read only if its tensors are described."""
        return f"n={n},x_0={n},x_dtype=fp32" if self.kind == "function" else f"n={n}"

    def pick(self, n):
        """A patched kernel has no `pick`."""
        given = {"x_0": n, "x_dtype": "fp32"} if self.kind == "function" else {}
        return None if self.kind == "patched" else self.kernel.pick(n=n, **given).metadata["BLOCK"]
