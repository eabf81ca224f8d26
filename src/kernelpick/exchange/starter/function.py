"""The sum of each column, as a function template."""

import torch
import triton
import triton.language as tl

import kernelpick as kp


@triton.jit
def sum_rows(
    x: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The programs along the grid's second axis take turns at the rows, and each writes a row of `out`."""
    part, column = tl.program_id(1), tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(part * ROWS, rows, tl.num_programs(1) * ROWS):
        row = (first + tl.arange(0, ROWS)).to(tl.int64)[:, None]
        total += tl.load(x + row * columns + column[None, :], (row < rows) & (column < columns)[None, :], 0.0)
    tl.store(out + part.to(tl.int64) * columns + column, tl.sum(total, 0), column < columns)


@kp.template(
    key=["x_0", "x_1"],  # until there is a model, each new value of these is timed once
    enum={"PARTS": [1, 8, 64]},  # every value is crossed with every entry below
    grid_variants=[
        {"ROWS": 64, "COLUMNS": 32, "num_warps": 4},
        {"ROWS": 32, "COLUMNS": 128, "num_warps": 8},
        {"ROWS": 4, "COLUMNS": 512, "num_warps": 4},
    ],
    constraints=["PARTS == 1 or PARTS * ROWS <= x_0"],
)
def column_sums(x: torch.Tensor, *, PARTS: int, ROWS: int, COLUMNS: int, num_warps: int) -> torch.Tensor:
    """`x.sum(0)`. The variant decides the workspace's size, and whether there is a second launch."""
    rows, columns = x.shape
    out, tiles = x.new_empty(columns), triton.cdiv(columns, COLUMNS)
    parts = out if PARTS == 1 else x.new_empty(PARTS, columns, dtype=torch.float32)
    sum_rows[tiles, PARTS](x.contiguous(), parts, rows, columns, ROWS, COLUMNS, num_warps=num_warps)
    if PARTS > 1:
        sum_rows[tiles, 1](parts, out, PARTS, columns, ROWS, COLUMNS, num_warps=num_warps)
    return out


def check(rows: int, columns: int) -> None:
    """One call, against torch. With no GPU, set TRITON_INTERPRET=1."""
    x = torch.randn(rows, columns, device="cuda" if torch.cuda.is_available() else "cpu")
    torch.testing.assert_close(column_sums(x), x.sum(0), atol=1e-5 * rows**0.5, rtol=1e-4)
