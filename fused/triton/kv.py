"""KV rows: norm, rotation, FP8 rounding, and the store into the ring. One program makes one row."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..shapes import check_shape
from ..types import KvRecord, Norm, Readers
from .launching import empty, launch, row_warps
from .norms import load_normed, store_row
from .numerics import rounded
from .rotary import cos_sin, pair_angles, rotate
from .shares import launch_rows, own_channels, store_and_stage


def store_context(
    kv: Tensor, norm: Norm, record: KvRecord, ring: Tensor, slots: Tensor, positions: Tensor
) -> None:
    rows, (stages, slot_count, window, width) = len(kv), ring.shape
    check_shape("kv", kv, rows, stages * width)
    check_shape("gain", norm.gain, stages, width)
    check_shape("slots", slots, rows)
    check_shape("positions", positions, rows)
    launch(
        store_context_kernel,
        (rows, stages),
        *(kv, norm.gain, record.frequencies, ring, slots, positions, norm.eps, slot_count),
        W=window,
        **_record_constants(record, width),
        num_warps=row_warps(2 * width),
    )


def split_query_and_kv(
    projected: Tensor,
    query_norm: Norm,
    kv_norm: Norm,
    record: KvRecord,
    positions: Tensor,
    dtype: torch.dtype,
    readers: Readers = (),
) -> tuple[Tensor, Tensor]:
    rows, latent_width, width = len(projected), len(query_norm.gain), len(kv_norm.gain)
    check_shape("projected", projected, rows, latent_width + width)
    check_shape("positions", positions, rows)
    latent, kv = empty(projected, rows, latent_width, dtype=dtype), empty(projected, rows, width, dtype=dtype)
    launch_rows(
        split_query_and_kv_kernel,
        latent,
        readers,
        *(projected, query_norm.gain, kv_norm.gain, record.frequencies, positions, kv),
        *(query_norm.eps, kv_norm.eps),
        **_record_constants(record, width),
        num_warps=row_warps(2 * width),
        others=1,
    )
    return latent, kv


def _record_constants(record: KvRecord, width: int) -> dict[str, int]:
    """The first FP8_CHANNELS of a row are rounded to FP8, with one scale for each GROUP."""
    rotary = 2 * len(record.frequencies)
    fp8_channels, group = {"none": (0, 1), "v41": (width, 32), "v4": (width - rotary, 64)}[record.format]
    if width % 2 or rotary > width or fp8_channels % group:
        raise ValueError(
            f"KV format {record.format!r} cannot hold heads of {width} channels with {rotary} rotary ones"
        )
    return {"D": width, "ROTARY": rotary, "FP8_CHANNELS": fp8_channels, "GROUP": group}


@triton.jit
def _fp8_round_trip(x: tl.tensor, GROUP: tl.constexpr) -> tl.tensor:
    """Rounds to e4m3 times a power of two. sm_86 has no FP8 type, so an fp32 addition does the rounding."""
    groups = tl.reshape(x, (x.shape[0] // GROUP, GROUP))
    magnitudes = groups.to(tl.int32, bitcast=True) & 0x7FFFFFFF
    peak = tl.maximum(tl.max(magnitudes, 1, keep_dims=True), 0x38D1B717)  # the bits of 1e-4
    # The least power of two s with peak / s <= 448 = 1.75 * 2^8: a mantissa over 1.75 carries.
    scale_exponent = ((tl.minimum(peak, 0x7F800000) + 0x1FFFFF) >> 23) - 8
    scaled = groups * ((254 - scale_exponent) << 23).to(tl.float32, bitcast=True)
    binade = tl.maximum(magnitudes >> 23, scale_exponent - 6) - scale_exponent + 127
    # In 1.5 * 2^20 times the binade, fp32's last place is e4m3's.
    shifter = (((binade + 20) << 23) | 0x400000).to(tl.float32, bitcast=True)
    nearest = (scaled + shifter) - shifter
    return tl.reshape(nearest * (scale_exponent << 23).to(tl.float32, bitcast=True), x.shape)


@triton.jit
def _store_record(
    destination: tl.tensor,
    normed: tl.tensor,
    position: tl.tensor,
    frequencies: tl.tensor,
    D: tl.constexpr,
    ROTARY: tl.constexpr,
    FP8_CHANNELS: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    pairs = tl.arange(0, normed.shape[0] // 2)[None, :]
    cos, sin = cos_sin(pair_angles(position, frequencies, pairs, D, ROTARY))
    row = rounded(tl.reshape(rotate(normed[None, :], cos, sin), normed.shape), destination.dtype.element_ty)
    if FP8_CHANNELS > 0:
        row = tl.where(tl.arange(0, row.shape[0]) < FP8_CHANNELS, _fp8_round_trip(row, GROUP), row)
    store_row(destination, row, D)


@triton.jit(do_not_specialize=["slot_count"], do_not_specialize_on_alignment=["slots", "positions"])
def store_context_kernel(
    kv: tl.tensor,
    gains: tl.tensor,
    frequencies: tl.tensor,
    ring: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    eps: tl.tensor,
    slot_count: tl.tensor,
    W: tl.constexpr,
    D: tl.constexpr,
    ROTARY: tl.constexpr,
    FP8_CHANNELS: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    row, stage = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    position = tl.load(positions + row)
    cell = (stage * slot_count + tl.load(slots + row)) * W + position % W
    source = kv + (row * tl.num_programs(1) + stage) * D
    normed = load_normed(source, gains + stage * D, eps, D, ring.dtype.element_ty)
    _store_record(ring + cell * D, normed, position, frequencies, D, ROTARY, FP8_CHANNELS, GROUP)


@triton.jit
def split_query_and_kv_kernel(
    latent: tl.tensor,
    stagings: tl.tuple,
    projected: tl.tensor,
    query_gain: tl.tensor,
    kv_gain: tl.tensor,
    frequencies: tl.tensor,
    positions: tl.tensor,
    kv: tl.tensor,
    query_eps: tl.tensor,
    kv_eps: tl.tensor,
    WIDTH: tl.constexpr,
    RUN: tl.constexpr,
    D: tl.constexpr,
    ROTARY: tl.constexpr,
    FP8_CHANNELS: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    source = projected + row * (WIDTH + D)
    if tl.program_id(1) == 0:
        position = tl.load(positions + row)
        normed = load_normed(source + WIDTH, kv_gain, kv_eps, D, kv.dtype.element_ty)
        _store_record(kv + row * D, normed, position, frequencies, D, ROTARY, FP8_CHANNELS, GROUP)
    else:
        query = load_normed(source, query_gain, query_eps, WIDTH, latent.dtype.element_ty)
        store_and_stage(latent, query, own_channels(WIDTH, RUN, 1), stagings, WIDTH, RUN)
