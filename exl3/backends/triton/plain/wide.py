"""The loop of `plain_product` for many rows: its warps split the outputs, and share the inputs.

A row must get the bits that the narrow loop gives it, where each of four warps sums 64 of every 256 inputs.
So this one makes four passes, each over one warp's share, and adds them up in the same order.

Rows go in groups of 16. From 64 on, Triton would pick other tensor-core instructions for sm_90 than the
narrow loop gets, and they might not round alike.
"""

import triton
import triton.language as tl

from ..codebooks import decode_e4m3, decode_e8m0
from ..kinds import FP8
from ..table import IN_SCALES, weights_of
from .narrow import add_product


@triton.jit
def multiply_wide(
    entry: tl.tensor,
    first_output: tl.tensor,
    source: tl.tuple,
    KIND: tl.constexpr,
    GROUPS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tuple:
    """fp32 [16 rows, WIDTH outputs] for each group. Rows past the last repeat it."""
    x, x_stride, count, in_features = source
    pieces = tl.cdiv(in_features, 128) * 2  # of 64 inputs
    matrix, scales = weights_of(entry, KIND), tl.load(entry + IN_SCALES)
    output = first_output + tl.arange(0, WIDTH)[:, None]
    zeros = (tl.zeros((16, WIDTH), tl.float32),) * GROUPS
    totals = zeros
    for share in range(4):
        sums = zeros
        for piece in range(share, pieces, 4):
            channel = piece * 64 + tl.arange(0, 64)[None, :]
            if KIND == FP8:
                weights = _load_fp8(matrix, scales, output, piece, pieces)
            else:
                weights = tl.load(matrix + output * pieces * 64 + channel)
            updated: tl.tuple = ()
            for group in tl.static_range(GROUPS):
                row = tl.minimum(16 * group + tl.arange(0, 16)[:, None], count - 1)
                inputs = tl.load(x + row * x_stride + channel, channel < in_features, 0.0)
                inputs = _in_fp8_order(inputs) if KIND == FP8 else inputs
                updated += (add_product(sums[group], inputs, tl.trans(weights), True),)
            sums = updated
        added: tl.tuple = ()
        for group in tl.static_range(GROUPS):
            added += (totals[group] + sums[group],)
        totals = added
    return totals


@triton.jit
def _load_fp8(
    matrix: tl.tensor, scales: tl.tensor, output: tl.tensor, piece: tl.tensor, pieces: tl.tensor
) -> tl.tensor:
    """bf16 [outputs, 64 inputs]. The matrix is stored in pieces of 32 outputs, each with two exponents."""
    place, word = output // 32 * pieces + piece, tl.arange(0, 16)[None, :]
    words = tl.load(matrix.to(tl.pointer_type(tl.int32)) + place * 512 + output % 32 * 16 + word)
    exponents = tl.load(scales.to(tl.pointer_type(tl.uint16)) + place).to(tl.int32) >> word // 8 * 8 & 255
    return _in_fp8_order((decode_e4m3(words) * decode_e8m0(exponents)[:, :, None, None]).to(tl.bfloat16))


@triton.jit
def _in_fp8_order(values: tl.tensor) -> tl.tensor:
    """[n, 64 inputs], in the order in which the narrow loop gives FP8's inputs to the tensor cores."""
    bits = tl.reshape(values, (values.shape[0], 4, 2, 2, 2, 2))
    return tl.reshape(tl.permute(bits, (0, 2, 4, 1, 3, 5)), (values.shape[0], 64))
