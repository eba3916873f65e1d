"""The dense family's residual stream and MLP activation. One program holds one row."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...exl3._triton._transforms import power_of_two
from .._shapes import check_shape
from .._types import Norm
from .launching import empty, launch, row_warps
from .norms import fp16_shift, load_row, magnitude_bits, normed, store_row
from .numerics import rounded

_SWIGLU_RUN = 4096  # channels: a wide row is padded to a multiple of this, not to a power of two


def embed_block(
    anchor_rows: Tensor,
    noise_row: Tensor,
    lasts: Tensor,
    last_position: Tensor,
    depth: int,
    norm: Norm,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor, Tensor]:
    rows, hidden = len(lasts) * depth, len(noise_row)
    check_shape("anchor_rows", anchor_rows, len(lasts), hidden)
    check_shape("gain", norm.gain, hidden)
    embedded, out = (empty(lasts, rows, hidden, dtype=dtype) for _ in range(2))
    positions = empty(lasts, rows, dtype=torch.int64)
    launch(
        embed_block_kernel,
        (depth, len(lasts)),
        *(anchor_rows, noise_row, lasts, last_position, norm.gain, embedded, out, positions, norm.eps),
        H=hidden,
        num_warps=row_warps(hidden),
    )
    return embedded, out, positions


def add_and_norm(
    residual: Tensor, output: Tensor, scales: Tensor | None, norm: Norm
) -> tuple[Tensor, Tensor]:
    rows, hidden = residual.shape
    check_shape("output", output, rows, hidden)
    check_shape("gain", norm.gain, hidden)
    if scales is not None:
        check_shape("scales", scales, rows)
    total, out = (empty(residual, rows, hidden, dtype=residual.dtype) for _ in range(2))
    launch(
        add_and_norm_kernel,
        (rows,),
        *(residual, output, scales, norm.gain, total, out, norm.eps),
        H=hidden,
        num_warps=row_warps(hidden),
    )
    return total, out


def swiglu(gate_and_up: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    rows, width = len(gate_and_up), gate_and_up.shape[1] // 2
    check_shape("gate_and_up", gate_and_up, rows, 2 * width)
    out, scales = empty(gate_and_up, rows, width, dtype=dtype), empty(gate_and_up, rows)
    run = min(triton.next_power_of_2(width), _SWIGLU_RUN)
    launch(swiglu_kernel, (rows,), gate_and_up, out, scales, WIDTH=width, RUN=run, num_warps=row_warps(run))
    return out, scales


@triton.jit(do_not_specialize_on_alignment=["lasts", "last_position"])
def embed_block_kernel(
    anchor_rows: tl.tensor,
    noise_row: tl.tensor,
    lasts: tl.tensor,
    last_position: tl.tensor,
    gain: tl.tensor,
    embedded: tl.tensor,
    out: tl.tensor,
    positions: tl.tensor,
    eps: tl.tensor,
    H: tl.constexpr,
) -> None:
    dtype: tl.constexpr = out.dtype.element_ty
    offset, request = tl.program_id(0), tl.program_id(1).to(tl.int64)
    row = request * tl.num_programs(0) + offset
    source = anchor_rows + request * H if offset == 0 else noise_row
    position = tl.minimum(tl.load(lasts + request) + 1 + offset, tl.load(last_position))
    x = rounded(load_row(source, H), dtype)
    store_row(out + row * H, normed(x, gain, eps, H, dtype), H)
    store_row(embedded + row * H, x, H)
    tl.store(positions + row, position)


@triton.jit
def add_and_norm_kernel(
    residual: tl.tensor,
    output: tl.tensor,
    scales: tl.tensor,
    gain: tl.tensor,
    total: tl.tensor,
    out: tl.tensor,
    eps: tl.tensor,
    H: tl.constexpr,
) -> None:
    dtype: tl.constexpr = out.dtype.element_ty
    row = tl.program_id(0).to(tl.int64)
    added = load_row(output + row * H, H)
    if scales is not None:
        added *= tl.load(scales + row)
    x = rounded(load_row(residual + row * H, H) + rounded(added, dtype), dtype)
    store_row(out + row * H, normed(x, gain, eps, H, dtype), H)
    store_row(total + row * H, x, H)


@triton.jit
def swiglu_kernel(
    gate_and_up: tl.tensor, out: tl.tensor, scales: tl.tensor, WIDTH: tl.constexpr, RUN: tl.constexpr
) -> None:
    dtype: tl.constexpr = out.dtype.element_ty
    row = tl.program_id(0).to(tl.int64)
    products: tl.tuple = ()
    peak_bits = tl.zeros((RUN,), tl.int32)
    for first in tl.static_range(0, WIDTH, RUN):
        channels = first + tl.arange(0, RUN)
        gates = gate_and_up + row * (2 * WIDTH) + channels
        gate = rounded(tl.load(gates, channels < WIDTH, other=0.0), dtype)
        up = rounded(tl.load(gates + WIDTH, channels < WIDTH, other=0.0), dtype)
        product = rounded(gate / (1.0 + tl.exp(-gate)) * up, dtype)
        peak_bits = tl.maximum(peak_bits, magnitude_bits(product))
        products += (product,)
    shift = fp16_shift(tl.max(peak_bits))
    for run in tl.static_range(len(products)):
        channels = run * RUN + tl.arange(0, RUN)
        tl.store(
            out + row * WIDTH + channels, (products[run] * power_of_two(-shift)).to(dtype), channels < WIDTH
        )
    tl.store(scales + row, power_of_two(shift))
