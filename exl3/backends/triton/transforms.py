"""What comes before and after the inner product of an EXL3 layer, on tiles of fp32 [rows, 128 channels].

`entry` points at each row's matrix in the table, as [rows, 1]. Other formats need no transform.
"""

import triton
import triton.language as tl

from .kinds import FP8
from .table import BIAS, FACTOR, FORMAT, IN_BLOCKS, IN_SCALES, OUT_FEATURES, OUT_SCALES


@triton.jit
def power_of_two(exponent: tl.tensor) -> tl.tensor:
    """Exact, for exponents from -126 to 127."""
    return ((127 + exponent) << 23).to(tl.float32, bitcast=True)


@triton.jit
def _hadamard(x: tl.tensor) -> tl.tensor:
    for level in tl.static_range(7):
        pairs = tl.reshape(x, (x.shape[0] * (64 >> level), 2, 1 << level))
        bits = pairs.to(tl.int32, bitcast=True)
        # Integer sums wrap, so this swaps each pair exactly, at one shuffle an element.
        partners = (tl.sum(bits, 1, keep_dims=True) - bits).to(tl.float32, bitcast=True)
        second = tl.arange(0, 2)[None, :, None] == 1
        x = tl.reshape(tl.where(second, partners - pairs, pairs + partners), x.shape)
    return x * 128**-0.5


@triton.jit
def _load_vector(
    entry: tl.tensor, FIELD: tl.constexpr, block: tl.tensor, wanted: tl.tensor, default: tl.tensor
) -> tl.tensor:
    address = tl.load(entry + FIELD)
    pointers = (
        tl.multiple_of(address.to(tl.pointer_type(tl.float16)), (16, 16))
        + block * 128
        + tl.arange(0, 128)[None, :]
    )
    return tl.load(pointers, wanted & (address != 0), default).to(tl.float32)


@triton.jit
def store_input(
    x: tl.tensor,
    entry: tl.tensor,
    block: tl.tensor,
    activations: tl.tensor,
    scales: tl.tensor,
    line: tl.tensor,
    live: tl.tensor,
    in_blocks: tl.tensor,
    PARTS: tl.constexpr,
) -> None:
    """Transforms a block of inputs and stores it for `multiply_block`, in each `live` line [rows, 1].

    activations: fp16 [lines, PARTS, in_blocks, 128]. scales: fp32 [lines, in_blocks].
    Each block of each row has its own power-of-two scale, so no input overflows fp16 and no row affects
    another. A second part holds what rounding to fp16 lost, which brings the precision to 22 bits.
    """
    is_exl3 = tl.load(entry + FORMAT) < FP8
    x *= _load_vector(entry, IN_SCALES, block, is_exl3 & (block < tl.load(entry + IN_BLOCKS)), 1.0)
    x = tl.where(is_exl3, _hadamard(x), x)
    largest = tl.max(x.to(tl.int32, bitcast=True) >> 23 & 255, 1, keep_dims=True) - 127
    exponent = tl.maximum(largest - 14, -126)
    x *= power_of_two(-exponent)  # the largest lands in [2 ** 14, 2 ** 15)
    line = line.to(tl.int64)
    tl.store(scales + line * in_blocks + block, power_of_two(exponent), live)
    target = activations + (line * PARTS * in_blocks + block) * 128 + tl.arange(0, 128)[None, :]
    rounded = x.to(tl.float16)
    tl.store(target, rounded, live)
    if PARTS == 2:
        tl.store(target + in_blocks * 128, (x - rounded.to(tl.float32)).to(tl.float16), live)


@triton.jit
def load_output(
    partials: tl.tensor,
    split_stride: tl.tensor,
    splits: tl.tensor,
    entry: tl.tensor,
    block: tl.tensor,
    live: tl.tensor,
) -> tl.tensor:
    """Adds a block's partial sums in order and transforms them. Padding, and rows not `live`, come out as 0.

    `partials` points at each row's block in the first split, as [rows, 1].
    """
    channel = tl.arange(0, 128)[None, :]
    out_features = tl.load(entry + OUT_FEATURES)
    live &= block * 128 < out_features
    is_exl3 = tl.load(entry + FORMAT) < FP8
    factor = tl.load(entry + FACTOR).to(tl.int32).to(tl.float32, bitcast=True)
    svh = _load_vector(entry, OUT_SCALES, block, live, 1.0)
    bias = _load_vector(entry, BIAS, block, live, 0.0)
    total = tl.zeros((partials.shape[0], 128), tl.float32)
    terms = tl.where(live, splits, 0)
    for first in range(0, splits, 4):
        for offset in tl.static_range(4):  # four loads in flight
            # Other programs of this launch may have written them, so they must not come from L1.
            source = partials + (first + offset) * split_stride + channel
            total += tl.load(source, first + offset < terms, 0.0, cache_modifier=".cg")
    total = tl.where(is_exl3, _hadamard(total), total * factor) * svh + bias
    return tl.where(live & (block * 128 + channel < out_features), total, 0.0)
