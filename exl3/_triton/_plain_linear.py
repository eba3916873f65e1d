"""Any number of dense or FP8 matrices of one format, in one launch.

A program takes few outputs, and its four warps take 64 each of every 256 inputs. That fills the card with no
sums between programs.
"""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._launch import launch_triton
from ._codebooks import INTERPRETED, decode_e4m3, decode_e8m0
from ._table import (
    BF16,
    ENTRY_SIZE,
    FP8,
    IN_SCALES,
    IN_START,
    OUT_FEATURES,
    OUT_START,
    Placed,
    Table,
    weights_of,
)


class PlainProducts:
    def __init__(self, placed: Sequence[Placed], device: torch.device, dtype: torch.dtype) -> None:
        self._table = Table(placed, device)
        [self._format] = self._table.formats
        self._in_features = placed[0].matrix.in_features
        self._widest = max(row.out_features for row in self._table.rows)
        self._in_bf16 = dtype == torch.bfloat16 and self._format in (FP8.value, BF16.value)
        # Narrow programs read the input more often, which pays only where there would be too few of them.
        narrow = self._format != FP8.value and self._table.out_blocks < 32
        self._width = 16 if narrow else 32
        self._stages = 4 if narrow and self._in_bf16 else 2 + self._in_bf16
        self._aligned = math.gcd(16, *(row.in_start for row in self._table.rows))
        self.nbytes = self._table.nbytes

    def write(self, x: Tensor, out: Tensor) -> None:
        height = min(max(8, triton.next_power_of_2(len(x))), 32) if self._in_bf16 else 8
        launch_triton(
            plain_product,
            (triton.cdiv(len(x), height) * triton.cdiv(self._widest, self._width), len(self._table.rows)),
            *(self._table.entries, x, x.stride(0), self._in_features, out, out.stride(0), len(x)),
            KIND=self._format,
            IN_BF16=self._in_bf16,
            ALIGNED=self._aligned,
            HEIGHT=height,
            WIDTH=self._width,
            num_warps=4,
            num_stages=1 if self._format == FP8.value or x.element_size() > 2 else self._stages,
            enable_fp_fusion=False,
        )


@triton.jit(do_not_specialize=["rows", "out_stride"])
def plain_product(
    table: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    in_features: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    rows: tl.tensor,
    KIND: tl.constexpr,
    IN_BF16: tl.constexpr,
    ALIGNED: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Grid: (runs of WIDTH outputs x groups of HEIGHT rows, matrices)."""
    groups = tl.cdiv(rows, HEIGHT)
    first_output, first_row = tl.program_id(0) // groups * WIDTH, tl.program_id(0) % groups * HEIGHT
    entry = table + tl.program_id(1) * ENTRY_SIZE
    out_features = tl.load(entry + OUT_FEATURES)
    if first_output >= out_features:
        return
    x += tl.multiple_of(tl.load(entry + IN_START), ALIGNED) + first_row.to(tl.int64) * x_stride
    source = (x, tl.cast(x_stride, tl.int64), rows - first_row, in_features)
    sums = tl.zeros((4, WIDTH, HEIGHT), tl.float32)
    if KIND == FP8:
        sums = _add_fp8(sums, entry, first_output.to(tl.int64), source, IN_BF16)
    else:
        sums = _add_dense(sums, weights_of(entry, KIND), first_output.to(tl.int64), source, IN_BF16)

    # Spelt out, because the order of a tl.sum follows the layout, which changes with HEIGHT.
    even, odd = tl.split(tl.reshape(tl.permute(sums, (2, 1, 0)), (HEIGHT, WIDTH, 2, 2)))
    low, high = tl.split(even + odd)
    row, output = first_row + tl.arange(0, HEIGHT)[:, None], first_output + tl.arange(0, WIDTH)[None, :]
    target = out + tl.load(entry + OUT_START) + row.to(tl.int64) * out_stride + output
    tl.store(target, low + high, (row < rows) & (output < out_features))


@triton.jit
def _add_dense(
    sums: tl.tensor, matrix: tl.tensor, first_output: tl.tensor, source: tl.tuple, IN_BF16: tl.constexpr
) -> tl.tensor:
    x, x_stride, count, in_features = source
    stored = tl.cdiv(in_features, 128) * 128
    channel = tl.arange(0, 4)[:, None, None] * 64 + tl.arange(0, 64)[None, None, :]
    row = tl.arange(0, sums.shape[2])[None, :, None]
    x += row * x_stride + channel
    matrix += (first_output + tl.arange(0, sums.shape[1])[None, :, None]) * stored + channel
    for start in range(0, stored, 256):
        inputs = tl.load(x + start, (row < count) & (start + channel < in_features), 0.0)
        weights = tl.load(matrix + start, start + channel < stored, 0.0)
        sums = _add_product(sums, weights, tl.permute(inputs, (0, 2, 1)), IN_BF16)
    return sums


@triton.jit
def _add_fp8(
    sums: tl.tensor, entry: tl.tensor, first_output: tl.tensor, source: tl.tuple, IN_BF16: tl.constexpr
) -> tl.tensor:
    """As for a trellis, each thread loads and decodes what it feeds to the tensor cores: here 16 consecutive
    inputs, which share a scale, of each of 4 outputs."""
    HEIGHT: tl.constexpr = sums.shape[2]
    x, x_stride, count, in_features = source
    tiles = tl.cdiv(in_features, 128) * 2  # of 32 outputs by 64 inputs
    matrix = weights_of(entry, FP8) + first_output * tiles * 16
    scales = tl.load(entry + IN_SCALES).to(tl.pointer_type(tl.uint32)) + first_output // 32 * (tiles // 2)
    index = tl.arange(0, 256 * HEIGHT)  # [row // 8, half, warp, row % 8, quad, 8 inputs]
    row = index // 2048 * 8 + index // 32 % 8
    channel = index // 256 % 4 * 64 + index // 8 % 4 * 16 + index // 1024 % 2 * 8 + index % 8
    x += tl.minimum(row, count - 1) * x_stride + channel
    word = tl.arange(0, 512)
    shift = (word // 128 * 16 + word // 8 % 2 * 8).to(tl.uint64)  # to each word's exponent
    words, exponents = _load_fp8(matrix, scales, 0, tiles)
    for tile in range(0, tiles, 4):
        upcoming = _load_fp8(matrix, scales, tile + 4, tiles)
        inputs = tl.load(x + tile * 64, tile * 64 + channel < in_features, 0.0)
        if tile * 64 < in_features:  # a branch keeps ptxas from putting the loads off
            scale = decode_e8m0(exponents >> shift & 255)
            weights = decode_e4m3(words) * scale[None, :, None, None]
            # [output // 8, warp, output % 8, quad, then the four bits of an input among the 16]
            weights = tl.reshape(weights, (4, 4, 8, 4, 2, 2, 2, 2))
            weights = tl.reshape(tl.permute(weights, (1, 0, 2, 4, 6, 3, 5, 7)), (4, 32, 64))
            operand = tl.reshape(inputs, (HEIGHT // 8, 2, 4, 8, 4, 2, 2, 2))
            operand = tl.reshape(tl.permute(operand, (2, 1, 6, 4, 5, 7, 0, 3)), (4, 64, HEIGHT))
            sums = _add_product(sums, weights, operand, IN_BF16)
        words, exponents = upcoming
    return sums


@triton.jit
def _load_fp8(matrix: tl.tensor, scales: tl.tensor, first_tile: tl.tensor, tiles: tl.tensor) -> tl.tuple:
    """A tile for each warp, and their 8 exponents. Past the end it is the last again, which meets inputs of 0."""
    index = tl.arange(0, 512)[None, :]  # [warp, output % 8, quad, 4 words]
    tile = tl.minimum(first_tile + index // 128, tiles - 1)
    words = tl.load(matrix + tile * 512 + tl.arange(0, 4)[:, None] * 128 + index % 128)
    low = tl.load(scales + tl.minimum(first_tile, tiles - 2) // 2)
    high = tl.load(scales + tl.minimum(first_tile + 2, tiles - 2) // 2)
    return words, low.to(tl.uint64) | high.to(tl.uint64) << 32


@triton.jit
def _add_product(sums: tl.tensor, weights: tl.tensor, inputs: tl.tensor, IN_BF16: tl.constexpr) -> tl.tensor:
    if IN_BF16:
        weights, inputs = weights.to(tl.bfloat16), inputs.to(tl.bfloat16)
    if INTERPRETED or not IN_BF16:  # the interpreter can't multiply bf16
        weights, inputs = weights.to(tl.float32), inputs.to(tl.float32)
    return tl.dot(weights, inputs, sums, input_precision="ieee")
