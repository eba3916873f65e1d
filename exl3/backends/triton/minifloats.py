"""FP4 and FP8 matrices for `multiply_block`, in the runs and planes of a trellis.

A code's bits, moved into fp16's fields, read as its value over a power of two, subnormals included. One fp16
product then applies the scale, taken relative to the matrix's largest. That is exact for scales down to
2 ** -22 of the largest, and below them the error is under 2 ** -26 of the largest weight.

A word holds its pairs (b0 = 0, 1) at the same place in its two halves. After a block's planes come its
scales, as the high bytes of fp16 numbers: [thread // 2, run, b5, b2].
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad

from ...formats import Fp4Matrix, Fp8Matrix
from ...formats.fp4 import FP4_GROUP
from ...formats.trellis import padded
from .codebooks import INLINE_PTX
from .trellis import join_positions, load_planes, runs_as_operand, split_halves

_TOP_FIELD = 30  # fp16's largest exponent field: 2 ** 15
# From [out block, warp and tile, b2, quarter, b5, in block, run, quad, b1, b4, b3, b0].
_CODE_AXES = (8, 2, 4, 2), (2, 4, 2, 2, 2, 2)
_FP4_ORDER = (0, 5, 4, 9, 1, 3, 7, 10, 6, 11, 2, 8)
_FP8_ORDER = (0, 5, 4, 9, 10, 1, 3, 7, 2, 6, 11, 8)


def repack_minifloats(matrix: Fp4Matrix | Fp8Matrix, device: torch.device) -> tuple[Tensor, int]:
    """uint8 [n/128, k/128, a block's bytes], and the power of two by which it is too small."""
    n, k = padded(matrix.out_features), padded(matrix.in_features)
    codes, scale = matrix.weight.to(device), matrix.scale.to(device)
    is_fp4 = isinstance(matrix, Fp4Matrix)
    if isinstance(matrix, Fp4Matrix):
        codes = torch.stack([codes & 15, codes >> 4], -1).flatten(1)
    else:
        scale = scale.repeat_interleave(matrix.block, 0).repeat_interleave(matrix.block // FP4_GROUP, 1)
    codes = _padded(codes, n, k).view(n // 128, *_CODE_AXES[0], k // 128, *_CODE_AXES[1])
    codes = codes.permute(_FP4_ORDER if is_fp4 else _FP8_ORDER)
    if is_fp4:
        codes = codes[..., 0] | codes[..., 1] << 4

    # From 8 up, so that the power of two is a normal fp32 number.
    largest = 127 if matrix.scale.is_meta else max(int(matrix.scale.max()), 8)
    fields = (_padded(scale, n, k // FP4_GROUP).short() + (_TOP_FIELD - largest)).clamp_(min=0).byte() << 2
    # [out block, warp and tile, b2, quarter, b5, in block, run, quad // 2]
    fields = fields.view(n // 128, *_CODE_AXES[0], k // 128, 2, 2).permute(0, 5, 1, 3, 7, 6, 4, 2)
    packed = torch.cat([codes.flatten(2), fields.flatten(2)], 2)
    return packed, largest - 127 - 15 + (14 if is_fp4 else 8)


def _padded(tensor: Tensor, rows: int, columns: int) -> Tensor:
    if tensor.shape != (rows, columns):
        tensor = pad(tensor, (0, columns - tensor.shape[1], 0, rows - tensor.shape[0]))
    return tensor.contiguous()


@triton.jit
def load_minifloats(block: tl.tensor, WORDS: tl.constexpr) -> tl.tuple:
    """A tuple of uint32 [thread, run]: each run's four scales, then its own words."""
    place = tl.arange(0, 128)[:, None] // 2 * 2 + tl.arange(0, 2)[None, :]
    return load_planes((tl.load(block + 256 * WORDS + place),), block, WORDS)


@triton.jit
def decode_minifloats(words: tl.tuple, WORDS: tl.constexpr) -> tl.tensor:
    """fp16, ordered as `decode_runs` orders it."""
    pairs: tl.tuple = ()
    for pair in tl.static_range(32):  # b5, b4, b3, b2, b1
        word = words[1 + pair * WORDS // 32]
        if WORDS == 8:
            word <<= 4 - 4 * (pair % 2)
            halves = _as_high_bytes((word & 0x80808080) | (word >> 3 & 0x0E0E0E0E), pair // 2 % 2, 2)
        else:
            word <<= 8 - 8 * (pair % 2)
            halves = (word & 0x80008000) | (word >> 1 & 0x3F803F80)
        pairs += (_multiply_halves(halves, _as_high_bytes(words[0], pair // 16 * 2 + pair // 2 % 2, 0)),)
    return runs_as_operand(split_halves(join_positions(pairs, 5)))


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
        low, high = tl.split((split_halves(left) * split_halves(right)).to(tl.uint16, bitcast=True))
        product = low.to(tl.uint32) | high.to(tl.uint32) << 16
    return product
