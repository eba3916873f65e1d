"""Random matrices in any format, for synthetic benchmarks and self-checks."""

import math
from dataclasses import replace
from typing import Any, Literal, get_args

import numpy as np
import torch
from torch import Tensor

from . import (
    DenseMatrix,
    Exl3Matrix,
    Fp4Matrix,
    Fp8Matrix,
    IntegerMatrix,
    Matrix,
    NvFp4Matrix,
    ScaledFp8Matrix,
)
from .fp4 import FP4_GROUP
from .integer import word_count
from .nvfp4 import NVFP4_GROUP
from .scaled_fp8 import Scaling, scale_shapes
from .trellis import CODEBOOK_RMS, TILE, Codebook, check_rate, padded

Format = Literal[
    "exl3",
    "fp8",
    "fp4",
    "dense",
    "w4a16",
    "w4a16-asym",
    "w8a16",
    "w8a16-asym",
    "fp8-tensor",
    "fp8-channel",
    "fp8-block",
    "nvfp4",
]
_SCALINGS: dict[Format, Scaling] = {"fp8-tensor": "tensor", "fp8-channel": "channel", "fp8-block": "block"}

_CHUNK = 1 << 16  # elements drawn at a time, so that no large temporary exists
_INT8_RMS = 73.9
_FP8_RMS = 0.839  # of e4m3 values whose exponent field is 4..7
_FP4_RMS = 2.926  # of all e2m1 values


def outline_matrix(
    format: Format,
    in_features: int,
    out_features: int,
    *,
    bits: float = 4,
    codebook: Codebook = "mul1",
    block: int = 32,
    group: int | None = 128,
    dtype: torch.dtype = torch.bfloat16,
) -> Matrix:
    """A matrix of meta tensors.

    `bits` and `codebook` apply to EXL3, `block` to "fp8", `group` to integers (None for whole rows), and
    `dtype` to dense weights and float scales. "fp8" and "fp4" are DeepSeek's.
    """

    def empty(dtype: torch.dtype, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=dtype, device="meta")

    k, n = in_features, out_features
    if format not in get_args(Format):
        raise ValueError(f"unknown matrix format {format!r}; choose from {', '.join(get_args(Format))}")
    if k < 1 or n < 1:
        raise ValueError(f"a matrix needs positive sizes, not {k} x {n}")
    if format.endswith("fp4") and k % 2:
        raise ValueError(f"an FP4 matrix takes an even number of inputs, not {k}")
    if format == "exl3":
        check_rate(bits, codebook)
        trellis = empty(torch.int16, padded(k) // TILE, padded(n) // TILE, round(16 * bits))
        return Exl3Matrix(trellis, empty(torch.half, padded(k)), empty(torch.half, padded(n)), codebook, k, n)
    if format == "dense":
        return DenseMatrix(empty(dtype, n, k))
    if format == "fp8":
        return Fp8Matrix(empty(torch.uint8, n, k), empty(torch.uint8, -(-n // block), -(-k // block)), block)
    if format == "fp4":
        return Fp4Matrix(empty(torch.uint8, n, k // 2), empty(torch.uint8, n, -(-k // FP4_GROUP)))
    if format == "nvfp4":
        scale = empty(torch.uint8, n, -(-k // NVFP4_GROUP))
        return NvFp4Matrix(empty(torch.uint8, n, k // 2), scale, empty(torch.float32), divides=False)
    if scaling := _SCALINGS.get(format):
        return ScaledFp8Matrix(empty(torch.uint8, n, k), empty(dtype, *scale_shapes(n, k)[scaling]), scaling)
    width, groups = int(format[1]), -(-k // (group or k))
    zero_points = empty(torch.int32, word_count(n, width), groups) if format.endswith("asym") else None
    codes = empty(torch.uint8, n, 4 * word_count(k, width))
    return IntegerMatrix(codes, empty(dtype, n, groups), zero_points, width, k)


def random_matrix(
    format: Format,
    in_features: int,
    out_features: int,
    *,
    generator: torch.Generator | None = None,
    **options: Any,
) -> Matrix:
    """A CPU matrix that maps unit-RMS inputs to outputs of about unit RMS. Options are as above."""
    outline = outline_matrix(format, in_features, out_features, **options)
    # numpy's raw bit stream is several times faster than torch's generator.
    rng = np.random.Generator(np.random.SFC64(int(torch.randint(1 << 62, (), generator=generator))))
    gain = math.sqrt(in_features)
    if isinstance(outline, Exl3Matrix):
        return _random_exl3(rng, outline)
    if isinstance(outline, DenseMatrix):
        weight = torch.empty(out_features, in_features, dtype=outline.weight.dtype)
        for chunk in weight.view(-1).split(_CHUNK):
            levels = _random_bits(rng, (len(chunk),), torch.int8) + 0.5
            chunk.copy_(levels.div_(_INT8_RMS * gain))
        return DenseMatrix(weight)

    codes, shape = _random_bits(rng, outline.weight.shape, torch.uint8), outline.scale.shape
    if isinstance(outline, Fp8Matrix | ScaledFp8Matrix):
        _keep_near_one(codes)
    if isinstance(outline, Fp8Matrix | Fp4Matrix):
        rms = _FP8_RMS if isinstance(outline, Fp8Matrix) else _FP4_RMS
        return replace(outline, weight=codes, scale=_random_scales(rng, shape, rms * gain))
    if isinstance(outline, NvFp4Matrix):
        scale = _keep_near_one(_random_bits(rng, shape, torch.uint8)).bitwise_and_(0x7F)
        return NvFp4Matrix(codes, scale, torch.tensor(1 / (_FP4_RMS * _FP8_RMS * gain)), outline.divides)
    spread = torch.from_numpy(rng.random(shape, np.float32)).mul_(0.3).add_(0.85)
    if not isinstance(outline, IntegerMatrix):
        return replace(outline, weight=codes, scale=spread.div_(_FP8_RMS * gain).to(outline.scale.dtype))
    rms, zero_points = 2**outline.bits / math.sqrt(12), outline.zero_points
    if zero_points is not None:
        rms, zero_points = rms * math.sqrt(2), _random_bits(rng, zero_points.shape, torch.int32)
    scale = spread.div_(rms * gain).to(outline.scale.dtype)
    return replace(outline, weight=codes, scale=scale, zero_points=zero_points)


def _keep_near_one(codes: Tensor) -> Tensor:
    """Confines e4m3 codes to the exponent fields 4..7, in place."""
    return codes.bitwise_and_(0x9F).bitwise_or_(0x20)


def _random_exl3(rng: np.random.Generator, outline: Exl3Matrix) -> Exl3Matrix:
    def scales(size: int, rms: float) -> Tensor:
        return torch.from_numpy(rms * rng.uniform(0.75, 1.25, size) * rng.choice((-1, 1), size)).half()

    trellis = _random_bits(rng, outline.trellis.shape, torch.int16)
    svh = scales(len(outline.svh), 1 / (CODEBOOK_RMS[outline.codebook] * math.sqrt(outline.in_features)))
    return replace(outline, trellis=trellis, suh=scales(len(outline.suh), 1), svh=svh)


def _random_scales(rng: np.random.Generator, shape: tuple[int, ...], divisor: float) -> Tensor:
    """E8M0 codes of the two powers of two around 1 / divisor."""
    return torch.from_numpy((127 - math.log2(divisor) + rng.random(shape)).astype(np.uint8))


def _random_bits(rng: np.random.Generator, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    tensor = torch.empty(shape, dtype=dtype)
    raw = tensor.view(-1).view(torch.uint8).numpy()
    for start in range(0, len(raw), _CHUNK):
        chunk = raw[start : start + _CHUNK]
        chunk[:] = rng.bit_generator.random_raw(-(-len(chunk) // 8)).view(np.uint8)[: len(chunk)]
    return tensor
