"""Normalisation and range control. One program holds one row."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...exl3._triton._transforms import power_of_two
from .._reference.norms import _TAP_LIMIT_LOG2
from .._shapes import check_shape
from .._types import Norm
from .launching import empty, launch, row_warps
from .numerics import inverse_rms, rounded

_LIMIT_LOG2 = tl.constexpr(_TAP_LIMIT_LOG2)


def rms_norm(x: Tensor, norm: Norm, dtype: torch.dtype) -> Tensor:
    rows, width = x.shape
    check_shape("gain", norm.gain, width)
    out = empty(x, rows, width, dtype=dtype)
    launch(rms_norm_kernel, (rows,), x, norm.gain, out, norm.eps, WIDTH=width, num_warps=row_warps(width))
    return out


def prescale_taps(taps: Tensor) -> Tensor:
    rows, width = taps.shape
    out = empty(taps, rows, width, dtype=taps.dtype)
    launch(prescale_taps_kernel, (rows,), taps, out, WIDTH=width, num_warps=row_warps(width))
    return out


@triton.jit
def load_normed(
    row: tl.tensor, gain: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr, dtype: tl.constexpr
) -> tl.tensor:
    """The normed row, rounded to `dtype` before and after, and padded with zeros to a power of two."""
    return normed(rounded(load_row(row, WIDTH), dtype), gain, eps, WIDTH, dtype)


@triton.jit
def normed(
    x: tl.tensor, gain: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr, dtype: tl.constexpr
) -> tl.tensor:
    return rounded(load_row(gain, WIDTH) * x * inverse_rms(tl.sum(x * x), eps, WIDTH), dtype)


@triton.jit
def load_row(row: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    channels = tl.arange(0, triton.next_power_of_2(WIDTH))
    return tl.load(row + channels, channels < WIDTH, other=0.0).to(tl.float32)


@triton.jit
def store_row(row: tl.tensor, x: tl.tensor, WIDTH: tl.constexpr) -> None:
    channels = tl.arange(0, x.shape[0])
    tl.store(row + channels, x.to(row.dtype.element_ty), channels < WIDTH)


@triton.jit
def rms_norm_kernel(
    x: tl.tensor, gain: tl.tensor, out: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr
) -> None:
    start = tl.program_id(0).to(tl.int64) * WIDTH
    store_row(out + start, load_normed(x + start, gain, eps, WIDTH, out.dtype.element_ty), WIDTH)


@triton.jit
def magnitude_bits(x: tl.tensor) -> tl.tensor:
    """They order as the magnitudes do, with NaN on top."""
    return x.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def fp16_shift(peak_bits: tl.tensor) -> tl.tensor:
    return tl.maximum(((peak_bits - 1) >> 23) - 126 - _LIMIT_LOG2, 0)


@triton.jit
def prescale_taps_kernel(taps: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr) -> None:
    start = tl.program_id(0).to(tl.int64) * WIDTH
    x = load_row(taps + start, WIDTH)
    store_row(out + start, x * power_of_two(-fp16_shift(tl.max(magnitude_bits(x)))), WIDTH)
