"""Lays matrices out in the order in which the kernels read them: one panel of outputs after another."""

import math
import struct
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...formats import Exl3Matrix, Fp4Matrix, Fp8Matrix, Matrix, NvFp4Matrix, ScaledMatrix
from ...formats.nvfp4 import NVFP4_GROUP
from ...formats.scaled import CODE_BITS
from ...formats.trellis import TILE, check_rate, padded
from .arena import Arena
from .tiers import Tier

_RUN = 32  # but for EXL3 and NVFP4, inputs are padded to a multiple of this; FP8 scales cover _RUN x _RUN


class Kind(IntEnum):
    """Mirrors csrc/tier.h."""

    FLOAT32 = 0
    FLOAT16 = 1
    BFLOAT16 = 2
    FP8 = 3
    FP4 = 4
    NVFP4 = 5
    SCALED_FP8 = 6
    INT4 = 7
    INT8 = 8
    THREE_INST = 9
    MCG = 10
    MUL1 = 11
    MUL1_INTEGER = 12
    MUL1_HALFWORDS = 13


class Record(NamedTuple):
    """Mirrors csrc/tier.h's `Matrix`. The fields from `weights` to `bias` are addresses, or 0."""

    kind: Kind
    inputs: int
    outputs: int
    half_bits: int = 0
    weights: int = 0
    scales: int = 0
    suh: int = 0
    svh: int = 0
    bias: int = 0
    group: int = 0
    factor: float = 1.0


FLOAT_KINDS = {torch.float32: Kind.FLOAT32, torch.float16: Kind.FLOAT16, torch.bfloat16: Kind.BFLOAT16}
_INTEGER_KINDS = {"avx2": Kind.MUL1_HALFWORDS, "avx512": Kind.MUL1_INTEGER}  # by tier
_SCALED_KINDS = {"e4m3": Kind.SCALED_FP8, "int4": Kind.INT4, "int8": Kind.INT8}


class MatrixTable:
    """Packed copies of matrices, and the array of csrc/tier.h's `Matrix` that describes them."""

    def __init__(self, arena: Arena, tier: Tier, *, exact: bool) -> None:
        self._arena, self._lanes, self._panel = arena, tier.lanes, 4 * tier.lanes
        self._mul1 = Kind.MUL1 if exact else _INTEGER_KINDS.get(tier.name, Kind.MUL1)
        self._tensors: list[Tensor] = []
        self._records: list[Record] = []

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._tensors)

    def add(self, matrix: Matrix) -> None:
        self._records.append(self._pack(matrix))

    def finish(self) -> int:
        """The array's address, valid for as long as this table lives."""
        fields = bytearray().join(struct.pack("10qd", *record) for record in self._records)
        return self._copy(torch.frombuffer(fields, dtype=torch.uint8))

    def _pack(self, matrix: Matrix) -> Record:
        sizes = matrix.in_features, matrix.out_features
        if isinstance(matrix, Exl3Matrix):
            _check_exl3(matrix)
            kind = {"3inst": Kind.THREE_INST, "mcg": Kind.MCG, "mul1": self._mul1}[matrix.codebook]
            pack = self._pack_halfwords if kind == Kind.MUL1_HALFWORDS else self._pack_trellis
            suh, svh, bias = (
                0 if v is None else self._copy(v.half()) for v in (matrix.suh, matrix.svh, matrix.bias)
            )
            return Record(kind, *sizes, round(2 * matrix.bits), pack(matrix.trellis), 0, suh, svh, bias)
        if isinstance(matrix, Fp8Matrix):
            scales = self._pack_scales(matrix)
            return Record(Kind.FP8, *sizes, 0, self._pack_plain(matrix.weight.view(torch.uint8)), scales)
        if isinstance(matrix, Fp4Matrix):
            return Record(Kind.FP4, *sizes, 0, *self._pack_fp4(matrix, _RUN))
        if isinstance(matrix, NvFp4Matrix):
            return Record(Kind.NVFP4, *sizes, 0, *self._pack_fp4(matrix, NVFP4_GROUP), factor=matrix.factor)
        if isinstance(matrix, ScaledMatrix):
            return Record(
                _SCALED_KINDS[matrix.code], *sizes, 0, *self._pack_scaled(matrix), group=matrix.group
            )
        weight = matrix.weight.detach()
        if weight.dtype not in FLOAT_KINDS:
            raise ValueError(f"dense weights must be bf16, fp16 or fp32, not {weight.dtype}")
        return Record(FLOAT_KINDS[weight.dtype], *sizes, 0, self._pack_plain(weight))

    def _pack_trellis(self, trellis: Tensor) -> int:
        """uint32 [panel][band of 16 inputs][word][tile][quarter of the ring]; the last two fill a vector."""
        bands, tiles, _ = trellis.shape
        words = trellis.contiguous().view(torch.int32)
        words = words.view(bands, tiles * TILE // self._panel, self._lanes, -1)
        return self._copy(words.permute(1, 0, 3, 2))

    def _pack_halfwords(self, trellis: Tensor) -> int:
        """uint16 [panel][pair of bands][halfword][tile][quarter of the ring][band within the pair]."""
        bands, tiles, _ = trellis.shape
        halves = trellis.reshape(bands // 2, 2, tiles * TILE // self._panel, self._lanes, -1)
        source = halves.permute(2, 0, 4, 3, 1)
        packed = self._zeros(source.shape, source.dtype)
        for band in range(2):  # one copy would run its inner loop over these two
            packed[..., band] = source[..., band]
        return packed.data_ptr()

    def _pack_plain(self, weight: Tensor, run: int = _RUN) -> int:
        """[panel][input][output within the panel], padded with zeros."""
        outputs, inputs = weight.shape
        whole, rest = divmod(outputs, self._panel)
        packed = self._zeros((whole + bool(rest), inputs + -inputs % run, self._panel), weight.dtype)
        panels = packed.transpose(1, 2)[:, :, :inputs]
        panels[:whole] = weight[: outputs - rest].unflatten(0, (whole, self._panel))
        if rest:
            panels[whole, :rest] = weight[-rest:]
        return packed.data_ptr()

    def _pack_words(self, codes: Tensor, bits: int, inputs: int, run: int) -> int:
        """Bytes of codes, as 32-bit elements."""
        if not 0 <= 8 * codes.shape[1] - bits * inputs < 32:
            raise ValueError(f"codes {list(codes.shape)} don't fit {inputs} inputs")
        codes = codes.contiguous()
        if missing := -codes.shape[1] % 4:
            codes = pad(codes, (0, missing))
        return self._pack_plain(codes.view(torch.int32), run * bits // 32)

    def _pack_fp4(self, matrix: Fp4Matrix | NvFp4Matrix, run: int) -> tuple[int, int]:
        if matrix.scale.shape != (matrix.out_features, -(-matrix.in_features // run)):
            raise ValueError(f"FP4 scales {list(matrix.scale.shape)} don't fit {matrix.in_features} inputs")
        return self._pack_words(matrix.weight, 4, matrix.in_features, run), self._pack_plain(matrix.scale, 1)

    def _pack_scaled(self, matrix: ScaledMatrix) -> tuple[int, int]:
        scales = self._pack_plain(matrix.scale_words(), 1)
        if matrix.code == "e4m3":
            return self._pack_plain(matrix.weight), scales
        return self._pack_words(matrix.weight, CODE_BITS[matrix.code], matrix.in_features, _RUN), scales

    def _pack_scales(self, matrix: Fp8Matrix) -> int:
        """[outputs / 32][inputs / 32], covering the padded panels."""
        blocks = [-(-size // matrix.block) for size in matrix.weight.shape]
        if matrix.block % _RUN or list(matrix.scale.shape) != blocks:
            raise ValueError(f"FP8 scales {list(matrix.scale.shape)} don't fit blocks of {matrix.block}")
        rows = torch.arange(0, padded(matrix.out_features), _RUN).clamp(max=matrix.out_features - 1)
        columns = torch.arange(0, matrix.in_features, _RUN)
        return self._copy(matrix.scale.view(torch.uint8)[rows // matrix.block][:, columns // matrix.block])

    def _copy(self, source: Tensor) -> int:
        return self._zeros(source.shape, source.dtype).copy_(source).data_ptr()

    def _zeros(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        self._tensors.append(self._arena.allocate(math.prod(shape) * dtype.itemsize))
        return self._tensors[-1].view(dtype).view(shape)


def _check_exl3(matrix: Exl3Matrix) -> None:
    """The kernels trust these sizes with raw addresses."""
    check_rate(matrix.bits, matrix.codebook)
    k, n = padded(matrix.in_features), padded(matrix.out_features)
    bias = matrix.svh if matrix.bias is None else matrix.bias
    found = (matrix.trellis.dtype, matrix.trellis.shape[:2], matrix.suh.shape, matrix.svh.shape, bias.shape)
    if found != (torch.int16, (k // TILE, n // TILE), (k,), (n,), (n,)):
        raise ValueError(f"the EXL3 tensors don't fit a {matrix.in_features} x {matrix.out_features} matrix")
