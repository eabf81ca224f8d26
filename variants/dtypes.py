"""Element types, under one spelling each."""

from typing import NamedTuple


class DType(NamedTuple):
    """An element type's size in bytes, and its names in torch and hipDNN."""

    size: int
    torch: str
    hipdnn: str | None = None


# The keys are Triton's names, but for the last three.
DTYPES = {
    "fp16": DType(2, "float16", "HALF"),
    "bf16": DType(2, "bfloat16", "BFLOAT16"),
    "fp32": DType(4, "float32", "FLOAT"),
    "fp64": DType(8, "float64", "DOUBLE"),
    "fp8e4nv": DType(1, "float8_e4m3fn", "FP8_E4M3"),
    "fp8e4b8": DType(1, "float8_e4m3fnuz", "FP8_E4M3_FNUZ"),
    "fp8e5": DType(1, "float8_e5m2", "FP8_E5M2"),
    "i8": DType(1, "int8", "INT8"),
    "i16": DType(2, "int16"),
    "i32": DType(4, "int32", "INT32"),
    "i64": DType(8, "int64", "INT64"),
    "u8": DType(1, "uint8", "UINT8"),
    "u1": DType(1, "bool", "BOOLEAN"),
    "float8_e5m2fnuz": DType(1, "float8_e5m2fnuz", "FP8_E5M2_FNUZ"),
    "float8_e8m0fnu": DType(1, "float8_e8m0fnu", "FP8_E8M0"),
    # hipDNN's FP4_E2M1 counts values, and this counts pairs.
    "float4_e2m1fn_x2": DType(1, "float4_e2m1fn_x2"),
}
# MXFP4's values and scales. Neither compiler takes tensors of them; `tl.dot_scaled` reads their bytes.
AS_BYTES = ("float4_e2m1fn_x2", "float8_e8m0fnu")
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
