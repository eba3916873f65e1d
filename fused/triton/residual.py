"""The dense family's residual stream, convolutions and MLP activation. A program holds a whole row."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...exl3.backends.triton.staging import stage_channels
from ...exl3.backends.triton.transforms import power_of_two
from ..shapes import check_shape
from ..types import SWIGLU, Convolution, Gating, Norm, Readers, Sandwich
from .launching import empty
from .norms import fp16_shift, load_row, magnitude_bits, normed
from .numerics import rounded
from .shares import launch_rows, own_channels, store_and_stage, store_own

_REGISTERS = 128  # all that 16 warps can have. Left to itself, ptxas spills to stay within 32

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
    scale: float = 1.0,
) -> tuple[Tensor, Tensor, Tensor]:
    rows, hidden = len(lasts) * depth, len(noise_row)
    check_shape("anchor_rows", anchor_rows, len(lasts), hidden)
    check_shape("gain", norm.gain, hidden)
    embedded, out = (empty(lasts, rows, hidden, dtype=dtype) for _ in range(2))
    positions = empty(lasts, rows, dtype=torch.int64)
    sources = (anchor_rows, noise_row, lasts, last_position, norm.gain)
    launch_rows(
        embed_block_kernel,
        out,
        readers,
        *sources,
        embedded,
        positions,
        norm.eps,
        depth,
        SCALE=scale,
        maxnreg=_REGISTERS,
    )
    return embedded, out, positions


def add_and_norm(
    residual: Tensor,
    output: Tensor,
    scales: Tensor | None,
    norm: Norm,
    readers: Readers = (),
    finish: Sandwich | Convolution | None = None,
) -> tuple[Tensor, Tensor]:
    rows, hidden = residual.shape
    check_shape("output", output, rows, hidden)
    check_shape("gain", norm.gain, hidden)
    if scales is not None:
        check_shape("scales", scales, rows)
    total, out = (empty(residual, rows, hidden, dtype=residual.dtype) for _ in range(2))
    sandwich: tuple[Any, ...] = None, None, None
    if isinstance(finish, Sandwich):
        check_shape("output gain", finish.norm.gain, hidden)
        sandwich = finish.norm.gain, finish.norm.eps, finish.scalar
    sources = (residual, output, scales, norm.gain, total, norm.eps, *sandwich)
    convolution, sizes = _convolution(finish if isinstance(finish, Convolution) else None, rows, hidden)
    launch_rows(add_and_norm_kernel, out, readers, *sources, *convolution, **sizes, maxnreg=_REGISTERS)
    return total, out


def convolve(x: Tensor, convolution: Convolution, readers: Readers = ()) -> Tensor:
    out = empty(x, *x.shape, dtype=x.dtype)
    arguments, sizes = _convolution(convolution, *x.shape)
    launch_rows(convolve_kernel, out, readers, x, *arguments, **sizes)
    return out


def _convolution(
    convolution: Convolution | None, rows: int, hidden: int
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A kernel's arguments and constants."""
    if convolution is None:
        return (None, None, 0), {"REACH": 0, "GROUPS": 0}
    reach = convolution.base.shape[1]
    groups = max(convolution.dynamic.shape[1] // (2 * reach), 1)
    if hidden % groups:
        raise ValueError(f"{hidden} channels can't form {groups} equal groups")
    check_shape("base", convolution.base, 2, reach, hidden)
    check_shape("dynamic", convolution.dynamic, rows, 2 * reach * groups)
    return (convolution.base, convolution.dynamic, convolution.depth), {"REACH": reach, "GROUPS": groups}


def swiglu(
    gate_and_up: Tensor, dtype: torch.dtype, readers: Readers = (), gating: Gating = SWIGLU
) -> tuple[Tensor, Tensor]:
    rows, width = len(gate_and_up), gate_and_up.shape[1] // 2
    check_shape("gate_and_up", gate_and_up, rows, 2 * width)
    out, scales = empty(gate_and_up, rows, width, dtype=dtype), empty(gate_and_up, rows)
    piece = min(triton.next_power_of_2(width), _SWIGLU_PIECE)
    formula = {name.upper(): value for name, value in vars(gating).items()}
    launch_rows(swiglu_kernel, out, readers, gate_and_up, scales, PIECE=piece, **formula)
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
    SCALE: tl.constexpr,
    WIDTH: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    dtype: tl.constexpr = out.dtype.element_ty
    row, own = tl.program_id(0).to(tl.int64), own_channels(WIDTH, RUN)
    request, offset = (tl.program_id(0) // depth).to(tl.int64), tl.program_id(0) % depth
    source = anchor_rows + request * WIDTH if offset == 0 else noise_row
    position = tl.minimum(tl.load(lasts + request) + 1 + offset, tl.load(last_position))
    x = rounded(load_row(source, WIDTH) * SCALE, dtype)
    result = normed(x, gain, eps, WIDTH, dtype)
    store_own(embedded + row * WIDTH, tl.arange(0, x.shape[0]), x, own, WIDTH)
    tl.store(positions + row, position, tl.program_id(1) == 0)
    store_and_stage(out, result, own, stagings, WIDTH, RUN)


@triton.jit
def _load_scaled(
    rows: tl.tensor, scales: tl.tensor, row: tl.tensor, WIDTH: tl.constexpr, dtype: tl.constexpr
) -> tl.tensor:
    x = load_row(rows + row * WIDTH, WIDTH)
    if scales is not None:
        x *= tl.load(scales + row)
    return rounded(x, dtype)


@triton.jit
def _convolved(
    rows: tl.tensor,
    scales: tl.tensor,
    base: tl.tensor,
    dynamic: tl.tensor,
    depth: tl.tensor,
    SIDE: tl.constexpr,
    REACH: tl.constexpr,
    GROUPS: tl.constexpr,
    WIDTH: tl.constexpr,
    dtype: tl.constexpr,
) -> tl.tensor:
    """This program's row. It never reads another request's."""
    row, offset = tl.program_id(0).to(tl.int64), tl.program_id(0) % depth
    channels = tl.arange(0, triton.next_power_of_2(WIDTH))
    total = tl.zeros(channels.shape, tl.float32)
    for back in range(tl.minimum(offset + 1, REACH)):
        cells = dynamic + ((row * 2 + SIDE) * REACH + back) * GROUPS + channels // (WIDTH // GROUPS)
        weights = rounded(tl.load(cells, channels < WIDTH, other=0.0), dtype)
        weights += load_row(base + (SIDE * REACH + back) * WIDTH, WIDTH)
        total += weights * _load_scaled(rows, scales, row - back, WIDTH, dtype)
    return rounded(total, dtype)


@triton.jit(do_not_specialize=["depth"])
def convolve_kernel(
    out: tl.tensor,
    stagings: tl.tuple,
    x: tl.tensor,
    base: tl.tensor,
    dynamic: tl.tensor,
    depth: tl.tensor,
    REACH: tl.constexpr,
    GROUPS: tl.constexpr,
    WIDTH: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    result = _convolved(x, None, base, dynamic, depth, 0, REACH, GROUPS, WIDTH, out.dtype.element_ty)
    store_and_stage(out, result, own_channels(WIDTH, RUN), stagings, WIDTH, RUN)


@triton.jit(do_not_specialize=["depth"])
def add_and_norm_kernel(
    out: tl.tensor,
    stagings: tl.tuple,
    residual: tl.tensor,
    output: tl.tensor,
    scales: tl.tensor,
    gain: tl.tensor,
    total: tl.tensor,
    eps: tl.tensor,
    output_gain: tl.tensor,
    output_eps: tl.tensor,
    scalar: tl.tensor,
    base: tl.tensor,
    dynamic: tl.tensor,
    depth: tl.tensor,
    REACH: tl.constexpr,
    GROUPS: tl.constexpr,
    WIDTH: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    dtype: tl.constexpr = out.dtype.element_ty
    row, own = tl.program_id(0).to(tl.int64), own_channels(WIDTH, RUN)
    if base is not None:
        added = _convolved(output, scales, base, dynamic, depth, 1, REACH, GROUPS, WIDTH, dtype)
    else:
        added = _load_scaled(output, scales, row, WIDTH, dtype)
    if output_gain is not None:
        added = normed(added, output_gain, output_eps, WIDTH, dtype)
    x = rounded(load_row(residual + row * WIDTH, WIDTH) + added, dtype)
    if scalar is not None:
        x = rounded(x * tl.load(scalar), dtype)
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
    LINEAR: tl.constexpr,
    CUBIC: tl.constexpr,
    UP_OFFSET: tl.constexpr,
    LIMIT: tl.constexpr,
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
        if LIMIT is not None:  # comparisons keep a NaN, which a minimum would drop
            gate = tl.where(gate > LIMIT, LIMIT, gate)
            up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up))
        if UP_OFFSET != 0:
            up += UP_OFFSET
        slope = LINEAR
        if CUBIC != 0:
            slope = LINEAR + CUBIC * gate * gate
        product = rounded(gate / (1.0 + tl.exp(-(gate * slope))) * up, dtype)
        peak_bits = tl.maximum(peak_bits, magnitude_bits(product))
        products += (product,)
    shift = fp16_shift(tl.max(peak_bits))
    for piece in tl.static_range(len(products)):
        channels = piece * PIECE + tl.arange(0, PIECE)
        store_own(out + row * WIDTH, channels, products[piece] * power_of_two(-shift), own, WIDTH)
    tl.store(scales + row, power_of_two(shift), tl.program_id(1) == 0)
    stage_channels(stagings, out, own, WIDTH, RUN)
