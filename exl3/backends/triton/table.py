"""Matrices as the kernels read them: repacked on the device, and described by a row of a table there.

A kernel finds a matrix by its row, so one launch serves matrices of different sizes and formats, and an
expert can be chosen on the device.
"""

import math
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad

from ...formats import DenseMatrix, Exl3Matrix, Fp8Matrix, Matrix
from ...formats.trellis import BLOCK, CODEBOOKS, Codebook, check_rate, padded
from .experts.slabs import Slabs
from .kinds import BF16, FP16, FP32, name_of
from .repacking import kind_of_codes, repack_codes
from .trellis import repack_trellis


class Entry(NamedTuple):
    """A row of the table. The first four are addresses, or 0."""

    weights: int
    in_scales: int  # EXL3's suh, or the block exponents of an FP8 linear
    out_scales: int
    bias: int
    format: int  # see `kinds`
    factor: int  # the bits of an fp32 number; any but an EXL3 matrix fits fp16 once it is divided by it
    in_blocks: int
    out_features: int
    in_start: int  # where its slices of the product's input and output begin
    out_start: int
    block_start: int  # where its outputs begin in a buffer that pads every matrix to whole blocks


WEIGHTS, IN_SCALES, OUT_SCALES, BIAS, FORMAT, FACTOR = map(tl.constexpr, range(6))
IN_BLOCKS, OUT_FEATURES, IN_START, OUT_START, BLOCK_START = map(tl.constexpr, range(6, 11))
ENTRY_SIZE = tl.constexpr(len(Entry._fields))

FP8_BLOCK = tl.constexpr(32)
_DENSE_FORMATS = {torch.bfloat16: BF16.value, torch.float16: FP16.value, torch.float32: FP32.value}
_FP16_EXPONENT = 15  # every number below 2 ** 15 is finite in fp16


class Placed(NamedTuple):
    """A matrix, and where it reads and writes in its product."""

    matrix: Matrix
    in_start: int = 0
    out_start: int = 0


class Table:
    """Owns the tensors whose addresses `entries` holds. `placed` is read a matrix at a time.

    `fit_fp16` prepares matrices for `multiply_block`, and otherwise they are for `plain_product`.
    """

    def __init__(self, placed: Iterable[Placed], device: torch.device, *, fit_fp16: bool = False) -> None:
        loaded: list[tuple[list[Tensor | None], tuple[int, ...]]] = []
        slabs, self.out_blocks = Slabs(), 0
        for matrix, in_start, out_start in placed:
            matrix = supported(matrix)
            tensors, factor = _fit_fp16(matrix, device) if fit_fp16 else (_move(matrix, device), 1.0)
            bits = int(np.float32(factor).view(np.int32))
            slabs.add(tensors)
            sizes = (blocks(matrix.in_features), matrix.out_features)
            loaded.append((tensors, (format_of(matrix), bits, *sizes, in_start, out_start, self.out_blocks)))
            self.out_blocks += blocks(matrix.out_features)
        slabs.flush()
        self._tensors = [tensor for tensors, _ in loaded for tensor in tensors if tensor is not None]
        self.rows = [
            Entry(*(0 if t is None else t.data_ptr() for t in tensors), *fields) for tensors, fields in loaded
        ]
        self.entries = torch.tensor(self.rows, dtype=torch.int64, device=device)
        self.formats = tuple(sorted({row.format for row in self.rows}))
        self.nbytes = self.entries.nbytes + sum(tensor.nbytes for tensor in self._tensors)

    @property
    def shape(self) -> str:
        """How many matrices it has of each size and format, as in "2 of 5120x2304 mul1 2-bit"."""
        counts = Counter((row.in_blocks * BLOCK, row.out_features, row.format) for row in self.rows)
        return ", ".join(f"{count} of {k}x{n} {name_of(kind)}" for (k, n, kind), count in counts.items())


@triton.jit
def weights_of(entry: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    address = tl.load(entry + WEIGHTS)
    if KIND < BF16:
        pointer = address.to(tl.pointer_type(tl.uint32))
    elif KIND == BF16:
        pointer = address.to(tl.pointer_type(tl.bfloat16))
    elif KIND == FP16:
        pointer = address.to(tl.pointer_type(tl.float16))
    else:
        pointer = address.to(tl.pointer_type(tl.float32))
    return tl.multiple_of(pointer, 16)


def blocks(features: int) -> int:
    return padded(features) // BLOCK


def supported(matrix: Matrix) -> Matrix:
    """The kernels take FP8 scales by 32 x 32 blocks. Other FP8 matrices become bf16, which is exact."""
    if isinstance(matrix, Fp8Matrix) and matrix.block % FP8_BLOCK.value:
        return DenseMatrix(matrix.dequantize().bfloat16())
    return matrix


def format_of_rate(codebook: Codebook, bits: float) -> int:
    check_rate(bits, codebook)
    return 32 * CODEBOOKS.index(codebook) + round(2 * bits)


def format_of(matrix: Matrix) -> int:
    if isinstance(matrix, Exl3Matrix):
        return format_of_rate(matrix.codebook, matrix.bits)
    if not isinstance(matrix, DenseMatrix):
        return kind_of_codes(matrix)
    if matrix.weight.dtype not in _DENSE_FORMATS:
        raise ValueError(f"a dense matrix must be bf16, fp16 or fp32, not {matrix.weight.dtype}")
    return _DENSE_FORMATS[matrix.weight.dtype]


def _move(matrix: Matrix, device: torch.device) -> list[Tensor | None]:
    """Every result is a fresh allocation, hence aligned, and padded to whole blocks."""
    k, n = padded(matrix.in_features), padded(matrix.out_features)
    if isinstance(matrix, Exl3Matrix):
        suh, svh, bias = (
            None if vector is None else _padded_copy(vector[:size].half(), (size,), device)
            for vector, size in ((matrix.suh, k), (matrix.svh, n), (matrix.bias, n))
        )
        return [repack_trellis(matrix.trellis[: k // 16, : n // 16], device), suh, svh, bias]
    weights = _padded_copy(matrix.weight, (n, k), device)
    if not isinstance(matrix, Fp8Matrix):
        return [weights, None, None, None]
    # Pieces of 32 outputs by 64 inputs, each of which a warp reads at once.
    weights = weights.view(n // 32, 32, k // 64, 64).transpose(1, 2).contiguous()
    repeats = matrix.block // FP8_BLOCK.value
    scale = matrix.scale.repeat_interleave(repeats, 0).repeat_interleave(repeats, 1)
    rows, columns = n // FP8_BLOCK.value, k // FP8_BLOCK.value
    scale = pad(scale, (0, columns - scale.shape[1], 0, rows - scale.shape[0]))
    return [weights, _padded_copy(scale, (rows, columns), device), None, None]


def _padded_copy(source: Tensor, shape: tuple[int, ...], device: torch.device) -> Tensor:
    copy = torch.zeros(shape, dtype=source.dtype, device=device)
    copy[tuple(slice(size) for size in source.shape)] = source.detach()
    return copy


def _fit_fp16(matrix: Matrix, device: torch.device) -> tuple[list[Tensor | None], float]:
    if not isinstance(matrix, Exl3Matrix | DenseMatrix):
        packed, factor = repack_codes(matrix, device)
        return [packed, None, None, None], factor
    exponent = 0
    if isinstance(matrix, DenseMatrix) and not matrix.weight.is_meta:
        largest = float(matrix.weight.detach().nan_to_num(0, 0, 0).abs().max())
        exponent = max(math.frexp(largest)[1] - _FP16_EXPONENT, -126)
    return _move(matrix, device), 2.0**exponent
