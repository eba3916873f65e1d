"""The second half of entering a sublayer: from the slices' sums to the mixes and the normed input."""

import triton
import triton.language as tl

from .numerics import INF, inverse_rms, sigmoid


@triton.jit
def _sum_of_slices(first: tl.tensor, SLICES: tl.constexpr) -> tl.tensor:
    slices = tl.arange(0, triton.next_power_of_2(SLICES))
    return tl.sum(tl.load(first + slices, slices < SLICES, other=0.0))


@triton.jit
def _scores(
    row_scores: tl.tensor, mixes: tl.tensor, wanted: tl.tensor, MIXES: tl.constexpr, SLICES: tl.constexpr
) -> tl.tensor:
    """Adds up the slices' products with the rows of `fn` that the matrix `mixes` names."""
    slices = tl.arange(0, triton.next_power_of_2(SLICES))[:, None, None]
    parts = row_scores + slices * MIXES + mixes[None, :, :]
    return tl.sum(tl.load(parts, (slices < SLICES) & wanted[None, :, :], other=0.0), 0)


@triton.jit
def _sinkhorn(logits: tl.tensor, inside: tl.tensor, floor: tl.tensor, ITERATIONS: tl.constexpr) -> tl.tensor:
    logits = tl.where(inside, logits, -INF)
    matrix = tl.exp(logits - tl.max(logits, 1, keep_dims=True))
    matrix = tl.where(inside, matrix / tl.sum(matrix, 1, keep_dims=True) + floor, 0.0)
    for iteration in range(ITERATIONS):
        if iteration > 0:
            matrix = tl.where(inside, matrix / (tl.sum(matrix, 1, keep_dims=True) + floor), 0.0)
        matrix = tl.where(inside, matrix / (tl.sum(matrix, 0, keep_dims=True) + floor), 0.0)
    return matrix


@triton.jit
def finish_entry_kernel(
    scores: tl.tensor,
    squares: tl.tensor,
    collapsed: tl.tensor,
    base: tl.tensor,
    scale: tl.tensor,
    gain: tl.tensor,
    pre: tl.tensor,
    post: tl.tensor,
    combine: tl.tensor,
    x: tl.tensor,
    eps: tl.tensor,
    floor: tl.tensor,
    C: tl.constexpr,
    H: tl.constexpr,
    SLICES: tl.constexpr,
    ITERATIONS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """A row's first program makes its mixes, while the others norm CHANNELS of its input each."""
    MIXES: tl.constexpr = C * (C + 2)
    row = tl.program_id(0).to(tl.int64)
    if tl.program_id(1) == 0:
        copies = tl.arange(0, triton.next_power_of_2(C))
        side = tl.arange(0, 2)[:, None]  # pre, then post
        gates, is_gate = side * C + copies[None, :], (side < 2) & (copies[None, :] < C)
        cells, is_cell = copies[:, None] * C + copies[None, :], (copies[:, None] < C) & (copies[None, :] < C)
        gate_scale, gate_base = tl.load(scale + side), tl.load(base + gates, is_gate, other=0.0)
        cell_scale, cell_base = tl.load(scale + 2), tl.load(base + 2 * C + cells, is_cell, other=0.0)

        row_scores = scores + row * SLICES * MIXES
        gate_scores = _scores(row_scores, gates, is_gate, MIXES, SLICES)
        cell_scores = _scores(row_scores, 2 * C + cells, is_cell, MIXES, SLICES)
        factor = inverse_rms(_sum_of_slices(squares + 2 * row * SLICES, SLICES), eps, C * H)
        opening = sigmoid(gate_scores * factor * gate_scale + gate_base)
        tl.store(pre + row * C + gates, opening + floor, is_gate & (side == 0))
        tl.store(post + (row - 1) * C + gates, 2.0 * opening, is_gate & (side == 1))
        matrix = _sinkhorn(cell_scores * factor * cell_scale + cell_base, is_cell, floor, ITERATIONS)
        tl.store(combine + row * C * C + cells, matrix, is_cell)
    else:
        channels = (tl.program_id(1) - 1) * CHANNELS + tl.arange(0, CHANNELS)
        inside = channels < H
        merged = tl.load(collapsed + row * H + channels, inside, other=0.0).to(tl.float32)
        scaled = tl.load(gain + channels, inside, other=0.0) * merged
        normed = scaled * inverse_rms(_sum_of_slices(squares + (2 * row + 1) * SLICES, SLICES), eps, H)
        tl.store(x + row * H + channels, normed.to(x.dtype.element_ty), inside)
