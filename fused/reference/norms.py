"""Normalisation and range control."""

import torch
from torch import Tensor

from ..types import Norm, Readers

TAP_LIMIT_LOG2 = 14  # 16384 leaves fp16 room for a Hadamard transform


def rms_norm(x: Tensor, norm: Norm, dtype: torch.dtype, readers: Readers = ()) -> Tensor:
    """[rows, width] to `dtype`. The input is rounded to `dtype` first; the arithmetic is fp32."""
    x = x.to(dtype).float()
    return (norm.gain * x * torch.rsqrt(x.square().mean(-1, keepdim=True) + norm.eps)).to(dtype)


def prescale_taps(taps: Tensor, readers: Readers = ()) -> Tensor:
    """Divides each row by the least power of two that brings it within 16384, so it fits fp16.

    Nothing multiplies it back: a bias-free projection and a norm follow, which cancel the scale.
    """
    return (taps * ((127 - fp16_shift(taps)) << 23).view(torch.float32)).to(taps.dtype)


def fp16_shift(x: Tensor) -> Tensor:
    """int32 [rows, 1]: how often each row must be halved to come within 16384."""
    peak_bits = x.detach().abs().amax(-1, keepdim=True).float().view(torch.int32)
    ceil_log2 = (((peak_bits & 0x7FFFFFFF) - 1) >> 23) - 126
    return (ceil_log2 - TAP_LIMIT_LOG2).clamp(min=0)
