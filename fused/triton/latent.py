"""The two ends of latent attention. A program multiplies a tile of rows by part of one head's matrix."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..shapes import check_shape
from .launching import empty, launch
from .numerics import TILE, exact_dot, rounded

_COLUMNS = tl.constexpr(64)
_TERMS = tl.constexpr(32)


def absorb_queries(
    queries: Tensor, up: Tensor, key_size: int, magnitude: float, dtype: torch.dtype
) -> Tensor:
    (rows, width), (heads, _, latent) = queries.shape, up.shape
    rotary = max(width // heads - key_size, 0)
    check_shape("queries", queries, rows, heads * (key_size + rotary))
    out = empty(queries, rows, heads * (latent + rotary))
    _multiply(queries, up, out, dtype, magnitude, INPUTS=key_size, OUTPUTS=latent, KEPT=rotary, FIRST_ROW=0)
    return out


def expand_values(mixed: Tensor, up: Tensor, key_size: int) -> Tensor:
    heads, value_size, latent = len(up), up.shape[1] - key_size, up.shape[2]
    check_shape("mixed", mixed, len(mixed), heads * latent)
    out = empty(mixed, len(mixed), heads * value_size, dtype=mixed.dtype)
    _multiply(mixed, up, out, mixed.dtype, 1.0, INPUTS=latent, OUTPUTS=value_size, KEPT=0, FIRST_ROW=key_size)
    return out


def _multiply(x: Tensor, up: Tensor, out: Tensor, dtype: torch.dtype, magnitude: float, **sizes: int) -> None:
    launch(
        multiply_heads_kernel,
        (triton.cdiv(len(x), TILE.value), triton.cdiv(sizes["OUTPUTS"], _COLUMNS.value), len(up)),
        *(x, up, out, magnitude, len(x)),
        **sizes,
        UP_ROWS=up.shape[1],
        BF16=dtype == torch.bfloat16,
    )


@triton.jit(do_not_specialize=["row_count"])
def multiply_heads_kernel(
    x: tl.tensor,
    up: tl.tensor,
    out: tl.tensor,
    magnitude: tl.tensor,
    row_count: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    KEPT: tl.constexpr,  # channels that follow both, and are only scaled
    FIRST_ROW: tl.constexpr,  # of a head's matrix. The keys' rows are inputs, and the later ones outputs
    UP_ROWS: tl.constexpr,
    BF16: tl.constexpr,
) -> None:
    dtype: tl.constexpr = tl.bfloat16 if BF16 else tl.float32
    LATENT: tl.constexpr = INPUTS if FIRST_ROW else OUTPUTS
    rows, head = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None], tl.program_id(2)
    heads, live = rows.to(tl.int64) * tl.num_programs(2) + head, rows < row_count
    source, target = x + heads * (INPUTS + KEPT), out + heads * (OUTPUTS + KEPT)
    matrix = up + (head.to(tl.int64) * UP_ROWS + FIRST_ROW) * LATENT
    columns = tl.program_id(1) * _COLUMNS + tl.arange(0, _COLUMNS)[None, :]
    total = tl.zeros((TILE, _COLUMNS), tl.float32)
    for first in range(0, INPUTS, _TERMS):
        terms = first + tl.arange(0, _TERMS)
        left = tl.load(source + terms[None, :], live & (terms[None, :] < INPUTS), other=0.0)
        cells = columns * LATENT + terms[:, None] if FIRST_ROW else terms[:, None] * LATENT + columns
        right = tl.load(matrix + cells, (terms[:, None] < INPUTS) & (columns < OUTPUTS), other=0.0)
        total = exact_dot(left.to(dtype), right, total)
    tl.store(target + columns, total.to(out.dtype.element_ty), live & (columns < OUTPUTS))
    if KEPT > 0 and tl.program_id(1) == 0:
        channels = tl.arange(0, triton.next_power_of_2(KEPT))[None, :]
        wanted = live & (channels < KEPT)
        kept = rounded(tl.load(source + INPUTS + channels, wanted, other=0.0), dtype)
        tl.store(target + OUTPUTS + channels, kept * magnitude, wanted)
