"""Decodes FP4, FP8 and integer codes to fp16, two at a time, from the blocks that `repacking` lays out.

A minifloat's bits, moved into fp16's fields, read as its value over a power of two, subnormals included. An
integer, put into the fraction of 1024, reads as 1024 more. One fp16 product then applies the scale.

With NVFP4's scales that product is exact. With powers of two it is exact down to 2 ** -22 of the matrix's
largest, and below that the error is under 2 ** -26 of the largest weight. With float scales it rounds, so
float32 activations get a second operand: what the rounding lost.
"""

import triton
import triton.language as tl

from .codebooks import INLINE_PTX
from .kinds import FP4, INT4, NVFP4, SCALED_FP8, run_words, scale_words
from .trellis import join_positions, load_planes, runs_as_operand, split_halves

_1024, _ONE, _2_TO_THE_15 = map(tl.constexpr, (0x64006400, 0x3C003C00, 0x78007800))  # as pairs of fp16


@triton.jit
def load_codes(block: tl.tensor, KIND: tl.constexpr) -> tl.tuple:
    """A tuple of uint32 [thread, run]: the scales of each run's four outputs, then its own words."""
    scales = block + 256 * run_words(KIND)
    if KIND >= SCALED_FP8:
        GROUPS: tl.constexpr = scale_words(KIND) // 128
        first = _load_scale_words(scales, 0, GROUPS)
        second = first if GROUPS == 1 else _load_scale_words(scales, 1, GROUPS)
        words: tl.tuple = ()
        for output in tl.static_range(4):
            words += (tl.join(first[output], second[output]),)
    else:
        SHARERS: tl.constexpr = 256 // scale_words(KIND)  # threads
        words = (tl.load(scales + tl.arange(0, 128)[:, None] // SHARERS * 2 + tl.arange(0, 2)[None, :]),)
    return load_planes(words, block, run_words(KIND))


@triton.jit
def _load_scale_words(scales: tl.tensor, RUN: tl.constexpr, GROUPS: tl.constexpr) -> tl.tuple:
    """uint32 [thread] for each output."""
    index = tl.arange(0, 512)  # [thread // 4, quad, b5, b2]
    group = RUN * GROUPS // 2 + index // 8 % 2 * (GROUPS // 4)
    even, odd = tl.split(tl.reshape(tl.load(scales + group * 128 + index // 16 * 4 + index % 4), (128, 2, 2)))
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    return first, second, third, fourth


@triton.jit
def decode_codes(words: tl.tuple, KIND: tl.constexpr, REMAINDER: tl.constexpr) -> tl.tensor:
    """fp16, ordered as `decode_runs` orders it. With REMAINDER, what those weights lack of the exact ones."""
    WORDS: tl.constexpr = run_words(KIND)
    scalings: tl.tuple = ()
    for output in tl.static_range(4):
        scalings += (_scaling(words, output, KIND),)
    pairs: tl.tuple = ()
    for pair in tl.static_range(32):  # b5, b4, b3, b2, b1
        scale, scale_remainder, offset = scalings[pair // 16 * 2 + pair // 2 % 2]
        values = _values(words[len(words) - WORDS + pair * WORDS // 32], pair % (32 // WORDS), offset, KIND)
        weights = _multiply_halves(values, scale)
        if REMAINDER:
            weights = _multiply_add_halves(values, scale, weights ^ 0x80008000)
            weights = _multiply_add_halves(values, scale_remainder, weights)
        pairs += (weights,)
    return runs_as_operand(split_halves(join_positions(pairs, 5)))


@triton.jit
def _scaling(words: tl.tuple, OUTPUT: tl.constexpr, KIND: tl.constexpr) -> tl.tuple:
    """Pairs of fp16: an output's scale, what that lacks of the exact one, and what to add to an integer."""
    if KIND >= SCALED_FP8:
        zero = words[OUTPUT] & ((1 << run_words(KIND) // 2) - 1) * (KIND >= INT4)
        exact = (words[OUTPUT] ^ zero).to(tl.float32, bitcast=True)
        rounded = exact.to(tl.float16)
        scale, remainder = _twice(rounded), _twice((exact - rounded.to(tl.float32)).to(tl.float16))
        offset = (zero | 0xE400) * 0x10001  # -(1024 + zero)
    else:
        scale = _as_high_bytes(words[0], OUTPUT, 0)
        if KIND == NVFP4:  # raised to 2 ** 7 times its value, so that no product underflows
            scale = _multiply_halves(_e4m3_halves(scale), tl.full(scale.shape, _2_TO_THE_15, tl.uint32))
        remainder, offset = scale, scale  # never used
    return scale, remainder, offset


@triton.jit
def _values(word: tl.tensor, PLACE: tl.constexpr, offset: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """The code at PLACE in each half of a word, as fp16: e2m1 over 2 ** 14, e4m3 over 2 ** 8."""
    BITS: tl.constexpr = run_words(KIND) // 2
    if KIND >= INT4:
        raised = _masked_or(word >> BITS * PLACE, ((1 << BITS) - 1) * 0x10001, _1024)
        halves = _multiply_add_halves(raised, tl.full(word.shape, _ONE, tl.uint32), offset)
    elif KIND == FP4 or KIND == NVFP4:  # noqa: SIM109 (Triton has no `in`)
        word <<= 4 - 4 * (PLACE % 2)
        halves = _as_high_bytes((word & 0x80808080) | (word >> 3 & 0x0E0E0E0E), PLACE // 2, 2)
    else:
        halves = _e4m3_halves(word << 8 - 8 * PLACE)
    return halves


@triton.jit
def _e4m3_halves(word: tl.tensor) -> tl.tensor:
    """The high byte of each half, as fp16 over 2 ** 8."""
    return (word & 0x80008000) | (word >> 1 & 0x3F803F80)


@triton.jit
def _twice(value: tl.tensor) -> tl.tensor:
    return value.to(tl.uint16, bitcast=True).to(tl.uint32) * 0x10001


@triton.jit
def _masked_or(word: tl.tensor, MASK: tl.constexpr, BITS: tl.constexpr) -> tl.tensor:
    """With two constants, the compiler would spend two instructions."""
    if INLINE_PTX:
        operands = [word, tl.full(word.shape, MASK, tl.uint32), tl.full(word.shape, BITS, tl.uint32)]
        word = tl.inline_asm_elementwise(
            "lop3.b32 $0, $1, $2, $3, 0xEA;", "=r,r,r,r", operands, tl.uint32, True, 1
        )
    else:
        word = word & MASK | BITS
    return word


@triton.jit
def _as_high_bytes(word: tl.tensor, FIRST: tl.constexpr, GAP: tl.constexpr) -> tl.tensor:
    """Bytes FIRST and FIRST + GAP, each at the top of a half of zeros."""
    if INLINE_PTX:
        selector = 0x0404 + (FIRST << 4) + (FIRST + GAP << 12)
        halves = tl.inline_asm_elementwise(
            "prmt.b32 $0, $1, 0, $2;", "=r,r,r", [word, selector], tl.uint32, True, 1
        )
    else:
        halves = (word >> 8 * FIRST & 255) << 8 | word >> 8 * (FIRST + GAP) << 24
    return halves


@triton.jit
def _multiply_halves(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    """Of words of two fp16 numbers. Left to itself, the compiler takes each word apart and rebuilds it."""
    if INLINE_PTX:
        product = tl.inline_asm_elementwise(
            "mul.rn.f16x2 $0, $1, $2;", "=r,r,r", [left, right], tl.uint32, True, 1
        )
    else:
        product = _join_halves(split_halves(left) * split_halves(right))
    return product


@triton.jit
def _multiply_add_halves(left: tl.tensor, right: tl.tensor, addend: tl.tensor) -> tl.tensor:
    if INLINE_PTX:
        total = tl.inline_asm_elementwise(
            "fma.rn.f16x2 $0, $1, $2, $3;", "=r,r,r,r", [left, right, addend], tl.uint32, True, 1
        )
    else:
        product = split_halves(left).to(tl.float32) * split_halves(right).to(tl.float32)
        total = _join_halves((product + split_halves(addend).to(tl.float32)).to(tl.float16))
    return total


@triton.jit
def _join_halves(values: tl.tensor) -> tl.tensor:
    low, high = tl.split(values.to(tl.uint16, bitcast=True))
    return low.to(tl.uint32) | high.to(tl.uint32) << 16
