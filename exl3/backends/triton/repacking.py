"""Lays codes out for `multiply_block`, in the runs and planes of a trellis, with their scales behind them.

A word holds its pairs (b0 = 0, 1) at the same place in its two halves. `codes` says how the scales are used.

    FP4, FP8      the high bytes of fp16 numbers    [thread // 2, run, b5, b2]
    NVFP4         its own e4m3 bytes                [thread, run, b5, b2]
    the others    `ScaledMatrix.scale_words`        [group, thread // 4, b5, b2]
"""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...formats import Fp4Matrix, Fp8Matrix, NvFp4Matrix, ScaledMatrix, unpack_nibbles
from ...formats.fp4 import FP4_GROUP
from ...formats.nvfp4 import NVFP4_GROUP
from ...formats.trellis import BLOCK, padded
from .kinds import FP4, FP8, INT4, INT8, NVFP4, SCALED_FP8, run_words, scale_words

CodedMatrix = Fp4Matrix | Fp8Matrix | NvFp4Matrix | ScaledMatrix
_Scales = Callable[
    [CodedMatrix], Tensor
]  # from some of a matrix's outputs to bytes [out block, in block, ...]

_CHUNK_WEIGHTS = 32 << 20  # bounds the temporaries of a large matrix
_TOP_FIELD = 30  # fp16's largest exponent field: 2 ** 15
# From [out block, warp and tile, b2, quarter, b5, in block, run, quad, b1, b4, b3, b0].
_OUT_AXES, _IN_AXES = (8, 2, 4, 2), (2, 4, 2, 2, 2, 2)
_NIBBLE_ORDER = (0, 5, 4, 9, 1, 3, 7, 10, 6, 11, 2, 8)
_BYTE_ORDER = (0, 5, 4, 9, 10, 1, 3, 7, 2, 6, 11, 8)
# code: (kind, the power of two up to which a scale keeps any weight within fp16, that by which it reads low)
_SCALED = {"e4m3": (SCALED_FP8.value, 15, 8), "int4": (INT4.value, 12, 0), "int8": (INT8.value, 8, 0)}


def kind_of_codes(matrix: CodedMatrix) -> int:
    if isinstance(matrix, ScaledMatrix):
        return _SCALED[matrix.code][0] + {64: 1, 32: 2}.get(matrix.group, 0)
    return (NVFP4 if isinstance(matrix, NvFp4Matrix) else FP4 if isinstance(matrix, Fp4Matrix) else FP8).value


def repack_codes(matrix: CodedMatrix, device: torch.device) -> tuple[Tensor, float]:
    """uint8 [n/128, k/128, a block's bytes], and the factor by which its weights decode too small."""
    kind, k, n = kind_of_codes(matrix), padded(matrix.in_features), padded(matrix.out_features)
    code_bytes = 1024 * run_words(kind)
    packed = torch.empty(
        n // BLOCK, k // BLOCK, code_bytes + 4 * scale_words(kind), dtype=torch.uint8, device=device
    )
    arrange_scales, factor = _scaling(matrix)
    chunk = max(1, _CHUNK_WEIGHTS // (k * BLOCK))
    for start in () if packed.is_meta else range(0, len(packed), chunk):
        part = (
            matrix if chunk >= len(packed) else matrix.slice_outputs(start * BLOCK, (start + chunk) * BLOCK)
        )
        part, blocks = part.map_tensors(lambda tensor: tensor.to(device)), packed[start : start + chunk]
        blocks[..., :code_bytes] = _arrange_codes(part, in_nibbles=run_words(kind) == 8).flatten(2)
        blocks[..., code_bytes:] = arrange_scales(part).flatten(2)
    return packed, factor


def _arrange_codes(matrix: CodedMatrix, *, in_nibbles: bool) -> Tensor:
    codes = _in_blocks(unpack_nibbles(matrix.weight) if in_nibbles else matrix.weight, matrix, 1, _IN_AXES)
    if not in_nibbles:
        return codes.permute(_BYTE_ORDER)
    codes = codes.permute(_NIBBLE_ORDER)
    return codes[..., 0] | codes[..., 1] << 4


def _scaling(matrix: CodedMatrix) -> tuple[_Scales, float]:
    """Scales are taken relative to the matrix's largest, which brings them within fp16."""
    if isinstance(matrix, NvFp4Matrix):
        return _arrange_e4m3, matrix.factor * 2.0 ** (14 - 7)
    largest = 1 if matrix.scale.is_meta else matrix.scale.abs().max().item()
    if isinstance(matrix, ScaledMatrix):
        _, top, low_by = _SCALED[matrix.code]
        exponent = max(math.frexp(largest)[1] - top, -126)
        return partial(_arrange_words, 2.0**-exponent), 2.0 ** (exponent + low_by)
    largest = max(int(largest), 8)  # so that the factor is a normal fp32 number
    low_by = 14 if isinstance(matrix, Fp4Matrix) else 8
    return partial(_arrange_exponents, _TOP_FIELD - largest), 2.0 ** (largest - 127 - 15 + low_by)


def _arrange_e4m3(matrix: CodedMatrix) -> Tensor:
    return _in_blocks(matrix.scale, matrix, NVFP4_GROUP, (2, 4)).permute(0, 5, 1, 3, 7, 6, 4, 2)


def _arrange_exponents(offset: int, matrix: CodedMatrix) -> Tensor:
    scale = matrix.scale
    if isinstance(matrix, Fp8Matrix):
        scale = scale.repeat_interleave(matrix.block, 0).repeat_interleave(matrix.block // FP4_GROUP, 1)
    fields = (scale.short() + offset).clamp_(min=0).byte() << 2
    return _in_blocks(fields, matrix, FP4_GROUP, (2, 2)).permute(0, 5, 1, 3, 7, 6, 4, 2)


def _arrange_words(multiplier: float, matrix: CodedMatrix) -> Tensor:
    assert isinstance(matrix, ScaledMatrix)
    group = min(matrix.group, BLOCK)
    words = matrix.scale_words(multiplier).repeat_interleave(matrix.group // group, 1)
    words = _in_blocks(words, matrix, group, (BLOCK // group,)).permute(0, 5, 6, 1, 3, 4, 2)
    return words.contiguous().view(torch.uint8)


def _in_blocks(values: Tensor, matrix: CodedMatrix, inputs_each: int, in_axes: tuple[int, ...]) -> Tensor:
    """[outputs, a value for so many inputs], padded to [out block, *_OUT_AXES, in block, *in_axes]."""
    n, k = padded(matrix.out_features), padded(matrix.in_features)
    if values.shape != (n, k // inputs_each):
        values = pad(values, (0, k // inputs_each - values.shape[1], 0, n - len(values)))
    return values.reshape(n // BLOCK, *_OUT_AXES, k // BLOCK, *in_axes)
