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
        tiles = 4 if len(x) > 8 and self._in_bf16 else 1
        launch_triton(
            plain_product,
            (triton.cdiv(len(x), 8 * tiles) * triton.cdiv(self._widest, self._width), len(self._table.rows)),
            *(self._table.entries, x, x.stride(0), self._in_features, out, out.stride(0), len(x)),
            KIND=self._format,
            IN_BF16=self._in_bf16,
            ALIGNED=self._aligned,
            TILES=tiles,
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
    TILES: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Grid: (runs of WIDTH outputs x groups of TILES tiles of 8 rows, matrices)."""
    groups = tl.cdiv(rows, 8 * TILES)
    first_output, first_row = tl.program_id(0) // groups * WIDTH, tl.program_id(0) % groups * (8 * TILES)
    entry = table + tl.program_id(1) * ENTRY_SIZE
    out_features = tl.load(entry + OUT_FEATURES)
    if first_output >= out_features:
        return
    x += tl.multiple_of(tl.load(entry + IN_START), ALIGNED) + first_row.to(tl.int64) * x_stride
    source = (x, tl.cast(x_stride, tl.int64), rows - first_row, in_features)
    sums = (tl.zeros((4, WIDTH, 8), tl.float32),) * TILES
    if KIND == FP8:
        sums = _add_fp8(sums, entry, first_output.to(tl.int64), source, IN_BF16)
    else:
        sums = _add_dense(sums, weights_of(entry, KIND), first_output.to(tl.int64), source, IN_BF16)

    output = first_output + tl.arange(0, WIDTH)[None, :]
    out += tl.load(entry + OUT_START) + output
    for tile in tl.static_range(TILES):
        # Spelt out, because the order of a tl.sum is the compiler's to choose.
        even, odd = tl.split(tl.reshape(tl.permute(sums[tile], (2, 1, 0)), (8, WIDTH, 2, 2)))
        low, high = tl.split(even + odd)
        row = first_row + 8 * tile + tl.arange(0, 8)[:, None]
        tl.store(out + row.to(tl.int64) * out_stride, low + high, (row < rows) & (output < out_features))


@triton.jit
def _add_dense(
    sums: tl.tuple, matrix: tl.tensor, first_output: tl.tensor, source: tl.tuple, IN_BF16: tl.constexpr
) -> tl.tuple:
    x, x_stride, count, in_features = source
    stored = tl.cdiv(in_features, 128) * 128
    channel = tl.arange(0, 4)[:, None, None] * 64 + tl.arange(0, 64)[None, None, :]
    matrix += (first_output + tl.arange(0, sums[0].shape[1])[None, :, None]) * stored + channel
    for start in range(0, stored, 256):
        weights = tl.load(matrix + start, start + channel < stored, 0.0)
        updated: tl.tuple = ()
        for tile in tl.static_range(len(sums)):
            row = 8 * tile + tl.arange(0, 8)[None, :, None]
            inputs = tl.load(
                x + row * x_stride + channel + start, (row < count) & (start + channel < in_features), 0.0
            )
            updated += (_add_product(sums[tile], weights, tl.permute(inputs, (0, 2, 1)), IN_BF16),)
        sums = updated
    return sums


@triton.jit
def _add_fp8(
    sums: tl.tuple, entry: tl.tensor, first_output: tl.tensor, source: tl.tuple, IN_BF16: tl.constexpr
) -> tl.tuple:
    """As for a trellis, each thread loads and decodes what it feeds to the tensor cores: here 16 consecutive
    inputs, which share a scale, of each of 4 outputs."""
    x, x_stride, count, in_features = source
    pieces = tl.cdiv(in_features, 128) * 2  # of 32 outputs by 64 inputs
    matrix = weights_of(entry, FP8).to(tl.pointer_type(tl.int32)) + first_output * pieces * 16
    scales = tl.load(entry + IN_SCALES).to(tl.pointer_type(tl.uint32)) + first_output // 32 * (pieces // 2)
    index = tl.arange(0, 2048)  # [half, warp, row, quad, 8 inputs]
    channel = index // 256 % 4 * 64 + index // 8 % 4 * 16 + index // 1024 * 8 + index % 8
    words, exponents = _load_fp8(matrix, scales, 0, pieces)
    for piece in range(0, pieces, 4):
        upcoming = _load_fp8(matrix, scales, piece + 4, pieces)
        if piece * 64 < in_features:  # always true, but it keeps ptxas from putting the loads off
            weights = _decode_fp8(words, exponents)
            updated: tl.tuple = ()
            for tile in tl.static_range(len(sums)):
                total = sums[tile]
                if tile == 0 or count > 8 * tile:
                    rows = x + tl.minimum(8 * tile + index // 32 % 8, count - 1) * x_stride
                    inputs = tl.load(rows + channel + piece * 64, channel + piece * 64 < in_features, 0.0)
                    inputs = tl.permute(tl.reshape(inputs, (2, 4, 8, 4, 2, 2, 2)), (1, 0, 5, 3, 4, 6, 2))
                    total = _add_product(total, weights, tl.reshape(inputs, (4, 64, 8)), IN_BF16)
                updated += (total,)
            sums = updated
        words, exponents = upcoming
    return sums


@triton.jit
def _decode_fp8(words: tl.tensor, exponents: tl.tensor) -> tl.tensor:
    """fp32 [warp, 32 outputs, 64 inputs], with the inputs in the tensor cores' order."""
    word = tl.arange(0, 512)
    scale = decode_e8m0(exponents >> (word // 128 * 16 + word // 8 % 2 * 8).to(tl.uint64) & 255)
    # [output // 8, warp, output % 8, quad, then the four bits of an input among the 16]
    weights = tl.reshape(decode_e4m3(words) * scale[None, :, None, None], (4, 4, 8, 4, 2, 2, 2, 2))
    return tl.reshape(tl.permute(weights, (1, 0, 2, 4, 6, 3, 5, 7)), (4, 32, 64))


@triton.jit
def _load_fp8(matrix: tl.tensor, scales: tl.tensor, first_piece: tl.tensor, pieces: tl.tensor) -> tl.tuple:
    """A piece for each warp, and their 8 exponents. Past the end come earlier ones, to meet inputs of 0."""
    index = tl.arange(0, 512)[None, :]  # [warp, output % 8, quad, 4 words]
    piece = tl.minimum(first_piece + index // 128, pieces - 1)
    words = tl.load(matrix + piece * 512 + tl.arange(0, 4)[:, None] * 128 + index % 128)
    low = tl.load(scales + tl.minimum(first_piece, pieces - 2) // 2)
    high = tl.load(scales + tl.minimum(first_piece + 2, pieces - 2) // 2)
    return words, low.to(tl.uint64) | high.to(tl.uint64) << 32


@triton.jit
def _add_product(sums: tl.tensor, weights: tl.tensor, inputs: tl.tensor, IN_BF16: tl.constexpr) -> tl.tensor:
    if IN_BF16:
        weights, inputs = weights.to(tl.bfloat16), inputs.to(tl.bfloat16)
    if INTERPRETED or not IN_BF16:  # the interpreter can't multiply bf16
        weights, inputs = weights.to(tl.float32), inputs.to(tl.float32)
    return tl.dot(weights, inputs, sums, input_precision="ieee")
