"""Normalisation and range control. A program holds a whole row."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...exl3.backends.triton.transforms import power_of_two
from ..reference.norms import TAP_LIMIT_LOG2
from ..shapes import check_shape
from ..types import Norm, Readers
from .launching import empty
from .numerics import inverse_rms, rounded
from .shares import launch_rows, own_channels, store_and_stage

_LIMIT_LOG2 = tl.constexpr(TAP_LIMIT_LOG2)


def rms_norm(x: Tensor, norm: Norm, dtype: torch.dtype, readers: Readers = ()) -> Tensor:
    rows, width = x.shape
    check_shape("gain", norm.gain, width)
    out = empty(x, rows, width, dtype=dtype)
    launch_rows(rms_norm_kernel, out, readers, x, norm.gain, norm.eps)
    return out


def prescale_taps(taps: Tensor, readers: Readers = ()) -> Tensor:
    out = empty(taps, *taps.shape, dtype=taps.dtype)
    launch_rows(prescale_taps_kernel, out, readers, taps)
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
    out: tl.tensor,
    stagings: tl.tuple,
    x: tl.tensor,
    gain: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    row = load_normed(x + tl.program_id(0).to(tl.int64) * WIDTH, gain, eps, WIDTH, out.dtype.element_ty)
    store_and_stage(out, row, own_channels(WIDTH, RUN), stagings, WIDTH, RUN)


@triton.jit
def magnitude_bits(x: tl.tensor) -> tl.tensor:
    """They order as the magnitudes do, with NaN on top."""
    return x.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def fp16_shift(peak_bits: tl.tensor) -> tl.tensor:
    return tl.maximum(((peak_bits - 1) >> 23) - 126 - _LIMIT_LOG2, 0)


@triton.jit
def prescale_taps_kernel(
    out: tl.tensor, stagings: tl.tuple, taps: tl.tensor, WIDTH: tl.constexpr, RUN: tl.constexpr
) -> None:
    x = load_row(taps + tl.program_id(0).to(tl.int64) * WIDTH, WIDTH)
    x *= power_of_two(-fp16_shift(tl.max(magnitude_bits(x))))
    store_and_stage(out, x, own_channels(WIDTH, RUN), stagings, WIDTH, RUN)
