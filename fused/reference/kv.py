"""KV rows: norm, rotation, FP8 rounding, and the store into the ring."""

import torch
from torch import Tensor

from ..types import KvFormat, KvRecord, Norm, Readers
from .norms import rms_norm


def store_context(
    kv: Tensor, norm: Norm, record: KvRecord, ring: Tensor, slots: Tensor, positions: Tensor
) -> None:
    """Writes fp32 kv [rows, stages * D] into ring [stages, slots, W, D], at each position modulo W.

    The norm's gain is [stages, D]. Only padding rows, which name the scratch slot, may share a cell.
    """
    stages, _, window, width = ring.shape
    rows = kv_rows(kv.unflatten(1, (stages, width)), norm, record, positions, ring.dtype)
    ring[:, slots, positions % window] = rows.transpose(0, 1)


def split_query_and_kv(
    projected: Tensor,
    query_norm: Norm,
    kv_norm: Norm,
    record: KvRecord,
    positions: Tensor,
    dtype: torch.dtype,
    readers: Readers = (),
) -> tuple[Tensor, Tensor]:
    """fp32 [R, Q + D] to the normed query latent [R, Q], for `readers`, and the block's KV rows [R, D]."""
    latent, kv = projected.split([len(query_norm.gain), len(kv_norm.gain)], 1)
    return rms_norm(latent, query_norm, dtype), kv_rows(kv[:, None], kv_norm, record, positions, dtype)[:, 0]


def kv_rows(kv: Tensor, norm: Norm, record: KvRecord, positions: Tensor, dtype: torch.dtype) -> Tensor:
    """[rows, n, D] as attention reads it: normed, rotated, and rounded to the record's format."""
    rotated = rotate(rms_norm(kv, norm, dtype), positions, record.frequencies)
    return round_record(rotated, record.format, 2 * len(record.frequencies))


def rotate(x: Tensor, positions: Tensor, frequencies: Tensor) -> Tensor:
    """Rotates adjacent pairs among the last channels of [rows, n, D]. Angles are formed in fp32."""
    plain, rotary = x.split([x.shape[-1] - 2 * len(frequencies), 2 * len(frequencies)], -1)
    angles = positions.float()[:, None, None] * frequencies
    cos, sin = angles.cos(), angles.sin()
    real, imaginary = rotary.float().unflatten(-1, (-1, 2)).unbind(-1)
    turned = torch.stack([real * cos - imaginary * sin, real * sin + imaginary * cos], -1)
    return torch.cat([plain, turned.flatten(-2).to(x.dtype)], -1)


def round_record(x: Tensor, kv_format: KvFormat, rotary_channels: int) -> Tensor:
    if kv_format == "none":
        return x
    if kv_format == "v41":
        return _fp8_round_trip(x, 32)
    plain, rotary = x.split([x.shape[-1] - rotary_channels, rotary_channels], -1)
    return torch.cat([_fp8_round_trip(plain, 64), rotary], -1)


def _fp8_round_trip(x: Tensor, group: int) -> Tensor:
    groups = x.float().unflatten(-1, (x.shape[-1] // group, group))
    peak_bits = groups.abs().amax(-1, keepdim=True).clamp(min=1e-4).view(torch.int32)
    # The least power of two s with peak / s <= 448 = 1.75 * 2^8: a mantissa over 1.75 carries.
    scale = ((((peak_bits + 0x1FFFFF) >> 23) - 8) << 23).view(torch.float32)
    return ((groups / scale).to(torch.float8_e4m3fn).float() * scale).flatten(-2).to(x.dtype)
