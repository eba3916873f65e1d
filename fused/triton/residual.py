"""The dense family's residual stream and MLP activation. A program holds a whole row."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...exl3.backends.triton.staging import stage_channels
from ...exl3.backends.triton.transforms import power_of_two
from ..shapes import check_shape
from ..types import Norm, Readers
from .launching import empty
from .norms import fp16_shift, load_row, magnitude_bits, normed
from .numerics import rounded
from .shares import launch_rows, own_channels, store_and_stage, store_own

_SWIGLU_PIECE = 4096  # channels: a wide row is padded to a multiple of this, not to a power of two


def embed_block(
    anchor_rows: Tensor,
    noise_row: Tensor,
    lasts: Tensor,
    last_position: Tensor,
    depth: int,
    norm: Norm,
    dtype: torch.dtype,
    readers: Readers = (),
) -> tuple[Tensor, Tensor, Tensor]:
    rows, hidden = len(lasts) * depth, len(noise_row)
    check_shape("anchor_rows", anchor_rows, len(lasts), hidden)
    check_shape("gain", norm.gain, hidden)
    embedded, out = (empty(lasts, rows, hidden, dtype=dtype) for _ in range(2))
    positions = empty(lasts, rows, dtype=torch.int64)
    sources = (anchor_rows, noise_row, lasts, last_position, norm.gain)
    launch_rows(embed_block_kernel, out, readers, *sources, embedded, positions, norm.eps, depth)
    return embedded, out, positions


def add_and_norm(
    residual: Tensor, output: Tensor, scales: Tensor | None, norm: Norm, readers: Readers = ()
) -> tuple[Tensor, Tensor]:
    rows, hidden = residual.shape
    check_shape("output", output, rows, hidden)
    check_shape("gain", norm.gain, hidden)
    if scales is not None:
        check_shape("scales", scales, rows)
    total, out = (empty(residual, rows, hidden, dtype=residual.dtype) for _ in range(2))
    launch_rows(add_and_norm_kernel, out, readers, residual, output, scales, norm.gain, total, norm.eps)
    return total, out


def swiglu(gate_and_up: Tensor, dtype: torch.dtype, readers: Readers = ()) -> tuple[Tensor, Tensor]:
    rows, width = len(gate_and_up), gate_and_up.shape[1] // 2
    check_shape("gate_and_up", gate_and_up, rows, 2 * width)
    out, scales = empty(gate_and_up, rows, width, dtype=dtype), empty(gate_and_up, rows)
    piece = min(triton.next_power_of_2(width), _SWIGLU_PIECE)
    launch_rows(swiglu_kernel, out, readers, gate_and_up, scales, PIECE=piece)
    return out, scales


@triton.jit(do_not_specialize=["depth"], do_not_specialize_on_alignment=["lasts", "last_position"])
def embed_block_kernel(
    out: tl.tensor,
    stagings: tl.tuple,
    anchor_rows: tl.tensor,
    noise_row: tl.tensor,
    lasts: tl.tensor,
    last_position: tl.tensor,
    gain: tl.tensor,
    embedded: tl.tensor,
    positions: tl.tensor,
    eps: tl.tensor,
    depth: tl.tensor,
    WIDTH: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    dtype: tl.constexpr = out.dtype.element_ty
    row, own = tl.program_id(0).to(tl.int64), own_channels(WIDTH, RUN)
    request, offset = (tl.program_id(0) // depth).to(tl.int64), tl.program_id(0) % depth
    source = anchor_rows + request * WIDTH if offset == 0 else noise_row
    position = tl.minimum(tl.load(lasts + request) + 1 + offset, tl.load(last_position))
    x = rounded(load_row(source, WIDTH), dtype)
    result = normed(x, gain, eps, WIDTH, dtype)
    store_own(embedded + row * WIDTH, tl.arange(0, x.shape[0]), x, own, WIDTH)
    tl.store(positions + row, position, tl.program_id(1) == 0)
    store_and_stage(out, result, own, stagings, WIDTH, RUN)


@triton.jit
def add_and_norm_kernel(
    out: tl.tensor,
    stagings: tl.tuple,
    residual: tl.tensor,
    output: tl.tensor,
    scales: tl.tensor,
    gain: tl.tensor,
    total: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    dtype: tl.constexpr = out.dtype.element_ty
    row, own = tl.program_id(0).to(tl.int64), own_channels(WIDTH, RUN)
    added = load_row(output + row * WIDTH, WIDTH)
    if scales is not None:
        added *= tl.load(scales + row)
    x = rounded(load_row(residual + row * WIDTH, WIDTH) + rounded(added, dtype), dtype)
    result = normed(x, gain, eps, WIDTH, dtype)
    store_own(total + row * WIDTH, tl.arange(0, x.shape[0]), x, own, WIDTH)
    store_and_stage(out, result, own, stagings, WIDTH, RUN)


@triton.jit
def swiglu_kernel(
    out: tl.tensor,
    stagings: tl.tuple,
    gate_and_up: tl.tensor,
    scales: tl.tensor,
    PIECE: tl.constexpr,
    WIDTH: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    dtype: tl.constexpr = out.dtype.element_ty
    row, own = tl.program_id(0).to(tl.int64), own_channels(WIDTH, RUN)
    products: tl.tuple = ()
    peak_bits = tl.zeros((PIECE,), tl.int32)
    for first in tl.static_range(0, WIDTH, PIECE):
        channels = first + tl.arange(0, PIECE)
        gates = gate_and_up + row * (2 * WIDTH) + channels
        gate = rounded(tl.load(gates, channels < WIDTH, other=0.0), dtype)
        up = rounded(tl.load(gates + WIDTH, channels < WIDTH, other=0.0), dtype)
        product = rounded(gate / (1.0 + tl.exp(-gate)) * up, dtype)
        peak_bits = tl.maximum(peak_bits, magnitude_bits(product))
        products += (product,)
    shift = fp16_shift(tl.max(peak_bits))
    for piece in tl.static_range(len(products)):
        channels = piece * PIECE + tl.arange(0, PIECE)
        store_own(out + row * WIDTH, channels, products[piece] * power_of_two(-shift), own, WIDTH)
    tl.store(scales + row, power_of_two(shift), tl.program_id(1) == 0)
    stage_channels(stagings, out, own, WIDTH, RUN)
