"""Element types, under one spelling each."""

from typing import NamedTuple


class DType(NamedTuple):
    size: int  # bytes
    torch: str  # its name in torch


# The keys are Triton's names.
DTYPES = {
    "fp16": DType(2, "float16"),
    "bf16": DType(2, "bfloat16"),
    "fp32": DType(4, "float32"),
    "fp64": DType(8, "float64"),
    "fp8e4nv": DType(1, "float8_e4m3fn"),
    "fp8e4b8": DType(1, "float8_e4m3fnuz"),
    "fp8e5": DType(1, "float8_e5m2"),
    "i8": DType(1, "int8"),
    "i16": DType(2, "int16"),
    "i32": DType(4, "int32"),
    "i64": DType(8, "int64"),
    "u8": DType(1, "uint8"),
    "u1": DType(1, "bool"),
}
_SPELLINGS = {dtype.torch: name for name, dtype in DTYPES.items()} | {
    "half": "fp16",
    "f16": "fp16",
    "float": "fp32",
    "f32": "fp32",
    "double": "fp64",
    "f64": "fp64",
}


def dtype_name(dtype: object) -> str:
    """`BF16`, `bfloat16` and `torch.bfloat16` are all `bf16`. An unknown type keeps its own name."""
    text = str(dtype).lower().removeprefix("torch.")
    return _SPELLINGS.get(text, text)
