"""Random matrices in any format, for synthetic benchmarks and self-checks."""

import math
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from . import DenseMatrix, Exl3Matrix, Fp4Matrix, Fp8Matrix, Matrix
from .fp4 import FP4_GROUP
from .trellis import CODEBOOK_RMS, TILE, Codebook, check_rate, padded

Format = Literal["exl3", "fp8", "fp4", "dense"]

_CHUNK = 1 << 16  # elements drawn at a time, so that no large temporary exists
_INT8_RMS = 73.9
_FP8_RMS = 0.839  # of e4m3 values whose exponent field is 4..7
_FP4_RMS = 2.926  # of all e2m1 values


def random_matrix(
    format: Format,
    in_features: int,
    out_features: int,
    *,
    bits: float = 4,
    codebook: Codebook = "mul1",
    block: int = 32,
    dtype: torch.dtype = torch.bfloat16,
    generator: torch.Generator | None = None,
) -> Matrix:
    """A CPU matrix that maps unit-RMS inputs to outputs of about unit RMS.

    `bits` and `codebook` apply to EXL3, `block` to FP8, and `dtype` to dense matrices.
    """
    if in_features < 1 or out_features < 1:
        raise ValueError(f"a matrix needs positive sizes, not {in_features} x {out_features}")
    # numpy's raw bit stream is several times faster than torch's generator.
    rng = np.random.Generator(np.random.SFC64(int(torch.randint(1 << 62, (), generator=generator))))
    if format == "exl3":
        return _random_exl3(rng, in_features, out_features, bits, codebook)
    if format == "fp8":
        weight = _random_bits(rng, (out_features, in_features), torch.uint8)
        blocks = (-(-out_features // block), -(-in_features // block))
        scale = _random_scales(rng, blocks, _FP8_RMS * math.sqrt(in_features))
        return Fp8Matrix(weight.bitwise_and_(0x9F).bitwise_or_(0x20), scale, block)
    if format == "fp4":
        if in_features % 2:
            raise ValueError(f"an FP4 matrix takes an even number of inputs, not {in_features}")
        weight = _random_bits(rng, (out_features, in_features // 2), torch.uint8)
        groups = (out_features, -(-in_features // FP4_GROUP))
        return Fp4Matrix(weight, _random_scales(rng, groups, _FP4_RMS * math.sqrt(in_features)))
    if format == "dense":
        weight = torch.empty(out_features, in_features, dtype=dtype)
        for chunk in weight.view(-1).split(_CHUNK):
            levels = _random_bits(rng, (len(chunk),), torch.int8) + 0.5
            chunk.copy_(levels.div_(_INT8_RMS * math.sqrt(in_features)))
        return DenseMatrix(weight)
    raise ValueError(f"unknown matrix format {format!r}; choose from exl3, fp8, fp4, dense")


def _random_exl3(
    rng: np.random.Generator, in_features: int, out_features: int, bits: float, codebook: Codebook
) -> Exl3Matrix:
    def scales(size: int, rms: float) -> Tensor:
        return torch.from_numpy(rms * rng.uniform(0.75, 1.25, size) * rng.choice((-1, 1), size)).half()

    check_rate(bits, codebook)
    k, n = padded(in_features), padded(out_features)
    trellis = _random_bits(rng, (k // TILE, n // TILE, round(16 * bits)), torch.int16)
    svh = scales(n, 1 / (CODEBOOK_RMS[codebook] * math.sqrt(in_features)))
    return Exl3Matrix(trellis, scales(k, 1), svh, codebook, in_features, out_features)


def _random_scales(rng: np.random.Generator, shape: tuple[int, int], divisor: float) -> Tensor:
    """E8M0 codes of the two powers of two around 1 / divisor."""
    return torch.from_numpy((127 - math.log2(divisor) + rng.random(shape)).astype(np.uint8))


def _random_bits(rng: np.random.Generator, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    tensor = torch.empty(shape, dtype=dtype)
    raw = tensor.view(-1).view(torch.uint8).numpy()
    for start in range(0, len(raw), _CHUNK):
        chunk = raw[start : start + _CHUNK]
        chunk[:] = rng.bit_generator.random_raw(-(-len(chunk) // 8)).view(np.uint8)[: len(chunk)]
    return tensor
