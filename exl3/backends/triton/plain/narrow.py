"""The loops of `plain_product` for few rows.

A program takes few outputs, and its four warps take 64 each of every 256 inputs. That fills the card with no
sums between programs.
"""

import triton
import triton.language as tl

from ..codebooks import INTERPRETED, decode_e4m3, decode_e8m0
from ..kinds import FP8
from ..table import IN_SCALES, weights_of


@triton.jit
def multiply_narrow(
    entry: tl.tensor,
    first_output: tl.tensor,
    source: tl.tuple,
    KIND: tl.constexpr,
    IN_BF16: tl.constexpr,
    TILES: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tuple:
    """fp32 [8 rows, WIDTH outputs] for each tile."""
    sums = (tl.zeros((4, WIDTH, 8), tl.float32),) * TILES
    if KIND == FP8:
        sums = _add_fp8(sums, entry, first_output, source, IN_BF16)
    else:
        sums = _add_dense(sums, weights_of(entry, KIND), first_output, source, IN_BF16)
    totals: tl.tuple = ()
    for tile in tl.static_range(TILES):
        # Spelt out, because the order of a tl.sum is the compiler's to choose.
        even, odd = tl.split(tl.reshape(tl.permute(sums[tile], (2, 1, 0)), (8, WIDTH, 2, 2)))
        first, third = tl.split(even)
        second, fourth = tl.split(odd)
        totals += (first + second + third + fourth,)
    return totals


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
            updated += (add_product(sums[tile], weights, tl.permute(inputs, (0, 2, 1)), IN_BF16),)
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
                    total = add_product(total, weights, tl.reshape(inputs, (4, 64, 8)), IN_BF16)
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
def add_product(sums: tl.tensor, left: tl.tensor, right: tl.tensor, IN_BF16: tl.constexpr) -> tl.tensor:
    if IN_BF16:
        left, right = left.to(tl.bfloat16), right.to(tl.bfloat16)
    if INTERPRETED or not IN_BF16:  # the interpreter can't multiply bf16
        left, right = left.to(tl.float32), right.to(tl.float32)
    return tl.dot(left, right, sums, input_precision="ieee")
