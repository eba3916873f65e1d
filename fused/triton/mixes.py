"""The second half of entering a sublayer: from the slices' sums to the mixes and the normed input."""

import triton
import triton.language as tl

from ...exl3.backends.triton.staging import stage_channels
from .numerics import INF, inverse_rms, rounded, sigmoid
from .shares import own_channels, store_own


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
def collapse(streams: tl.tuple, pre: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Each stream's fp32 channels, weighted by its entry of `pre`."""
    copies = tl.arange(0, pre.shape[0])
    merged = tl.zeros_like(streams[0])
    for copy in tl.static_range(len(streams)):
        merged += tl.sum(tl.where(copies == copy, pre, 0.0)) * streams[copy]
    return rounded(merged, dtype)


@triton.jit
def finish_entry_kernel(
    x: tl.tensor,
    stagings: tl.tuple,
    scores: tl.tensor,
    squares: tl.tensor,
    source: tl.tensor,
    base: tl.tensor,
    scale: tl.tensor,
    gain: tl.tensor,
    pre: tl.tensor,
    post: tl.tensor,
    combine: tl.tensor,
    eps: tl.tensor,
    floor: tl.tensor,
    C: tl.constexpr,
    WIDTH: tl.constexpr,
    SLICES: tl.constexpr,
    ITERATIONS: tl.constexpr,
    RUN: tl.constexpr,
    CARRY: tl.constexpr,
) -> None:
    """A row's first program makes its mixes, while the others each norm and stage a share of its input.

    With CARRY, `source` is the collapsed row. Without, it is the streams, and every share collapses them all.
    """
    MIXES: tl.constexpr = C * (C + 2)
    dtype: tl.constexpr = x.dtype.element_ty
    row = tl.program_id(0).to(tl.int64)
    row_scores, row_squares = scores + row * SLICES * MIXES, squares + 2 * row * SLICES
    copies = tl.arange(0, triton.next_power_of_2(C))
    if tl.program_id(1) == 0:
        side = tl.arange(0, 2)[:, None]  # pre, then post
        gates, is_gate = side * C + copies[None, :], (side < 2) & (copies[None, :] < C)
        cells, is_cell = copies[:, None] * C + copies[None, :], (copies[:, None] < C) & (copies[None, :] < C)
        gate_scale, gate_base = tl.load(scale + side), tl.load(base + gates, is_gate, other=0.0)
        cell_scale, cell_base = tl.load(scale + 2), tl.load(base + 2 * C + cells, is_cell, other=0.0)

        gate_scores = _scores(row_scores, gates, is_gate, MIXES, SLICES)
        cell_scores = _scores(row_scores, 2 * C + cells, is_cell, MIXES, SLICES)
        factor = inverse_rms(_sum_of_slices(row_squares, SLICES), eps, C * WIDTH)
        opening = sigmoid(gate_scores * factor * gate_scale + gate_base)
        tl.store(pre + row * C + gates, opening + floor, is_gate & (side == 0))
        tl.store(post + (row - 1) * C + gates, 2.0 * opening, is_gate & (side == 1))
        matrix = _sinkhorn(cell_scores * factor * cell_scale + cell_base, is_cell, floor, ITERATIONS)
        tl.store(combine + row * C * C + cells, matrix, is_cell)
    else:
        own = own_channels(WIDTH, RUN, 1)
        channels = own[0] + tl.arange(0, RUN) if CARRY else tl.arange(0, triton.next_power_of_2(WIDTH))
        inside = channels < WIDTH
        gains = tl.load(gain + channels, inside, other=0.0)
        if CARRY:
            merged = tl.load(source + row * WIDTH + channels, inside, other=0.0).to(tl.float32)
            total = _sum_of_slices(row_squares + SLICES, SLICES)
        else:
            streams: tl.tuple = ()
            for copy in tl.static_range(C):
                streams += (
                    tl.load(source + (row * C + copy) * WIDTH + channels, inside, other=0.0).to(tl.float32),
                )
            mix = tl.sum(_scores(row_scores, copies[None, :], copies[None, :] < C, MIXES, SLICES), 0)
            mix *= inverse_rms(_sum_of_slices(row_squares, SLICES), eps, C * WIDTH)
            mix = sigmoid(mix * tl.load(scale) + tl.load(base + copies, copies < C, other=0.0)) + floor
            merged = collapse(streams, mix, dtype)
            total = tl.sum(merged * merged)
        store_own(x + row * WIDTH, channels, gains * merged * inverse_rms(total, eps, WIDTH), own, WIDTH)
        stage_channels(stagings, x, own, WIDTH, RUN)
