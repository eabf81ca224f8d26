"""Runs a recorded launch in NumPy, from the MLIR that FlyDSL made on the way to its code object.

That is the kernel after layouts have become addresses, and before LLVM. A value is an array with a row for
each thread of a workgroup. An access that is out of bounds, misaligned or races in LDS is an AssertionError.
"""

import operator
import re
import struct

import numpy as np
import torch
from flydsl._mlir import ir
from flydsl.compiler.jit_function import _create_mlir_context

STORAGE = {"i1": bool, "i8": np.int8, "i16": np.int16, "i32": np.int32, "i64": np.int64, "index": np.int64}
STORAGE |= {"f16": np.float16, "bf16": np.int16, "f32": np.float32}
ELEMENTWISE = {
    **dict.fromkeys(["addi", "addf"], operator.add),
    **dict.fromkeys(["muli", "mulf"], operator.mul),
    **dict.fromkeys(["index_cast", "extsi", "extf", "truncf", "sitofp"], lambda value: value),
    "subi": operator.sub,
    "divf": operator.truediv,
    "floordivsi": operator.floordiv,
    "ceildivsi": lambda a, b: -(-a // b),
    "remsi": np.fmod,
    "minsi": np.minimum,
    "andi": operator.and_,
    "xori": operator.xor,
    "select": np.where,
    "rsqrt": lambda value: 1 / np.sqrt(value),
}
COMPARISONS = [operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge]
NOBODY, MANY = -1, -2


def emulate(text, launch, memory, wave):
    """`memory` maps addresses to byte arrays, which are written in place."""
    with _create_mlir_context(), np.errstate(all="ignore"):
        module = ir.Module.parse(text)
        *shared, kernel = module.body.operations[0].regions[0].blocks[0].operations
        sizes = {
            each.attributes["sym_name"].value: int(
                re.search(r"<(\d+) x i8", str(each.attributes["global_type"]))[1]
            )
            for each in shared
        }
        assert launch["grid"][1:] == launch["block"][1:] == [1, 1]
        body = kernel.regions[0].blocks[0]
        args = [
            _argument(each.type, bytes.fromhex(data))
            for each, data in zip(body.arguments, launch["args"], strict=True)
        ]
        for index in range(launch["grid"][0]):
            Workgroup(index, launch["block"][0], wave, sizes, memory).run(body, args, True)


def _argument(kind, data):
    """A tensor's layout is a list of its sizes and a list of its strides."""
    if "struct" not in str(kind):
        return np.frombuffer(data, np.int64 if "ptr" in str(kind) else _storage(kind)).reshape(1, 1)
    rank = str(kind).count("i32")
    values = struct.unpack(f"<{rank}i{rank - 1}q", data)
    return [values[:rank], values[rank:]]


def _element(kind):
    return str(kind.element_type if isinstance(kind, ir.VectorType) else kind)


def _storage(kind):
    return STORAGE[_element(kind)]


def _length(kind):
    return kind.shape[0] if isinstance(kind, ir.VectorType) else 1


def _number(bits, element):
    return (bits.astype(np.int32) << 16).view(np.float32) if element == "bf16" else bits


def _bits(number, kind):
    if _element(kind) == "bf16":
        return torch.tensor(number, dtype=torch.float32).bfloat16().view(torch.int16).numpy()
    return np.asarray(number).astype(_storage(kind))


def mfma(a, b, c):
    """A 16x16 product for each wave, with `count` values of k in a lane, as in FlyDSL's CDNA3 MMA atom.

    Lane `l` holds `a[l % 16, l // 16 * count + i]`, `b[l // 16 * count + i, l % 16]` and
    `c[l // 16 * 4 + i, l % 16]`.
    """
    a, b = (each.astype(np.float32).reshape(len(c) // 64, 4, 16, -1) for each in (a, b))
    product = np.einsum("wgri,wgci->wrc", a, b)
    return c + product.reshape(-1, 4, 4, 16).transpose(0, 1, 3, 2).reshape(c.shape)


class Workgroup:
    def __init__(self, index, threads, wave, shared, memory):
        self.index, self.wave, self.threads = index, wave, np.arange(threads)[:, None]
        self.symbols = {name: (place + 1) << 24 for place, name in enumerate(shared)}
        # LDS starts as NaN in every floating type.
        self.lds = {self.symbols[name]: np.full(size, 0xFF, np.uint8) for name, size in shared.items()}
        self.memory, self.values = memory, {}
        self.barrier()

    def barrier(self):
        self.readers = {base: np.full(len(data), NOBODY) for base, data in self.lds.items()}
        self.writers = {base: each.copy() for base, each in self.readers.items()}

    def run(self, block, args, active):
        self.values.update(zip(block.arguments, args, strict=True))
        for op in block.operations:
            operands = [self.values[each] for each in op.operands]
            if op.operation.name in ("scf.yield", "gpu.return"):
                return operands
            self.values.update(zip(op.results, self.step(op, operands, active), strict=False))
        raise AssertionError("a block has no end")

    def step(self, op, operands, active):
        name, attributes = op.operation.name, op.attributes
        kind = op.results[0].type if len(op.results) else None
        match name.split("."):
            case ["scf", "for"]:
                carried = operands[3:]
                for count in range(*(each.item() for each in operands[:3])):
                    carried = self.run(op.regions[0].blocks[0], [np.int32([[count]]), *carried], active)
                return carried
            case ["scf", "if"] if not len(op.results) and not len(op.regions[1].blocks):
                return self.run(op.regions[0].blocks[0], [], active & operands[0])
            case ["gpu", "barrier"]:
                assert np.all(active), "some threads miss a barrier"
                self.barrier()
                return []
            case ["rocdl", "sched", "barrier"]:
                return []
            case ["gpu", "block_id" | "thread_id"] if "x" in str(attributes["dimension"]):
                return [self.threads if name == "gpu.thread_id" else np.int64([[self.index]])]
            case ["gpu", "shuffle"] if "xor" in str(attributes["mode"]):
                assert np.all(active) and operands[1].item() < operands[2].item() == self.wave
                return [self.each(operands[0])[self.threads[:, 0] ^ operands[1].item()]]
            case ["rocdl", "mfma", "f32", shape, *rest] if shape.startswith("16x16x"):
                assert np.all(active) and self.wave == 64
                element = "bf16" if "bf16" in shape + "".join(rest) else "f16"
                a, b, c = map(self.each, operands)
                return [mfma(_number(a, element), _number(b, element), c)]
            case ["arith", "constant"]:
                value = attributes["value"]
                scalar = value.get_splat_value() if isinstance(kind, ir.VectorType) else value
                return [_bits(np.full((1, _length(kind)), scalar.value), kind)]
            case ["arith", "cmpi"]:
                return [COMPARISONS[attributes["predicate"].value](*operands)]
            case ["arith" | "math", verb] if verb in ELEMENTWISE:
                numbers = [
                    _number(value, _element(each.type))
                    for value, each in zip(operands, op.operands, strict=True)
                ]
                return [_bits(ELEMENTWISE[verb](*numbers), kind)]
            case ["ub", "poison"]:
                return [None]
            case ["vector", "shuffle"]:
                return [operands[0][:, list(attributes["mask"])]]
            case ["vector", "extract"]:
                return [operands[0][:, list(attributes["static_position"])]]
            case ["vector", "broadcast"]:
                return [operands[0].repeat(_length(kind), 1)]
            case ["vector", "bitcast"]:
                return [np.ascontiguousarray(operands[0]).view(_storage(kind))]
            case ["llvm", "extractvalue"]:
                part, axis = attributes["position"]
                return [_bits([[operands[0][part][axis]]], kind)]
            case ["llvm", "mlir", "addressof"]:
                return [np.int64([[self.symbols[attributes["global_name"].value]]])]
            case ["llvm", "getelementptr"]:
                offset = operands[1] if len(operands) > 1 else attributes["rawConstantIndices"][0]
                return [
                    operands[0]
                    + np.int64(offset) * np.dtype(_storage(attributes["elem_type"].value)).itemsize
                ]
            case ["llvm", "load"]:
                loaded = np.zeros((len(self.threads), _length(kind)), _storage(kind))
                self.access(op, operands[0], loaded.view(np.uint8), active, writes=False)
                return [loaded]
            case ["llvm", "store"]:
                self.access(
                    op, operands[1], self.each(operands[0]).copy().view(np.uint8), active, writes=True
                )
                return []
        raise NotImplementedError(name)

    def each(self, value):
        return np.broadcast_to(value, (len(self.threads), np.shape(value)[-1]))

    def access(self, op, pointer, registers, active, writes):
        (threads,) = np.nonzero(self.each(np.atleast_2d(active))[:, 0])
        if not len(threads):
            return
        starts = self.each(pointer)[threads]
        assert not np.any(starts % op.attributes["alignment"].value), "an access is misaligned"
        space = self.lds if "<3>" in str(op.operands[int(writes)].type) else self.memory
        base = max((each for each in space if each <= starts.min()), default=None)
        assert base and starts.max() + registers.shape[1] <= base + len(space[base]), "out of bounds"
        places, who = starts - base + np.arange(registers.shape[1]), threads[:, None]
        if space is self.lds:
            for others in [self.writers, self.readers][: 1 + writes]:
                assert np.all((others[base][places] == NOBODY) | (others[base][places] == who)), (
                    "a race in LDS"
                )
            users = (self.writers if writes else self.readers)[base]
            users[places] = np.where(users[places] == NOBODY, who, users[places])
            users[places[users[places] != who]] = MANY
            assert not writes or np.all(users[places] == who), "a race in LDS"
        if writes:
            space[base][places] = registers[threads]
        else:
            registers[threads] = space[base][places]
