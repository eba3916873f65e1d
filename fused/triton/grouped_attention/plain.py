"""Attention for Qwen3's heads, which a program norms and rotates itself, held as the halves that RoPE pairs.

The spans are dealt out to a few strands. The join adds up each strand's spans in order, and then the
strands. So in a batch that fills the card anyway, one program can take a whole strand and write one partial
sum for it, with no bit changed.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ....exl3.backends.triton.codebooks import SPARES_REGISTERS
from ...shapes import attention_sizes, check_store
from ...types import Context, GroupedAttention, Listing
from ..launching import launch, row_warps
from ..numerics import INF, TILE, exact_dot, inverse_rms, rounded
from ..rotary import cos_sin, pair_angles
from .cells import held_cells, listing_arguments, page_rows, written_cell
from .spans import (
    cut,
    join,
    load_channels,
    merge,
    no_rows,
    partial_softmaxes,
    span_count,
    span_weights,
    store_channels,
)

_PROGRAMS = 160  # for one request: an RTX 3090 runs 164 at once
_SPANS_IN_STRAND = 5  # or a few more
_STRAND_PROGRAMS = 240  # with fewer, too much of the card would idle as the last ones finish
_MOST_MERGING_QUERIES = 32  # a larger tile has no registers for a strand's sums beside a span's
_LARGEST_HEAD = 256


def serves(layer: GroupedAttention) -> bool:
    turns_halves = not layer.interleaved and 2 * len(layer.frequencies) == layer.head_size
    has_plain_values = layer.values == "own" and not layer.value_norm
    return turns_halves and has_plain_values and bool(layer.query_norm) and layer.head_size <= _LARGEST_HEAD


def store(
    kv: Tensor,
    layer: GroupedAttention,
    ring: Tensor,
    slots: Tensor,
    positions: Tensor,
    listing: Listing | None,
) -> None:
    check_store(kv, layer, ring, slots, positions, listing)
    (_, window, width), norm = ring.shape, layer.key_norm
    launch(
        store_keys_and_values_kernel,
        (len(kv),),
        *(kv, norm.gain, layer.frequencies, ring, slots, positions, norm.eps, window),
        *listing_arguments(listing),
        KV_HEADS=width // (2 * len(norm.gain)),
        D=len(norm.gain),
        num_warps=row_warps(width),
    )


def attend(
    queries: Tensor,
    kv: Tensor,
    layer: GroupedAttention,
    ring: Tensor,
    context: Context,
    positions: Tensor,
    table: Tensor | None,
) -> Tensor:
    sizes = attention_sizes(queries, kv, layer, ring, context, positions, table)
    (batch, depth, heads, kv_heads), size = sizes[:4], layer.head_size
    members = depth * heads // kv_heads
    tile, keys, warps, stages = _tiling(members if SPARES_REGISTERS else min(members, 32), size, ring.dtype)
    most_spans = min(max(_PROGRAMS // kv_heads, 8), 64) - 1
    spans = span_count(sizes.reach, most_spans)
    strands = 1 << (((1 + most_spans) // _SPANS_IN_STRAND).bit_length() - 1)
    tiles = triton.cdiv(members, tile) * kv_heads
    merges = tile <= _MOST_MERGING_QUERIES
    parts = min(spans, strands) if merges and batch * tiles * strands >= _STRAND_PROGRAMS else spans
    softmaxes = partial_softmaxes(ring, context, sizes, parts, size)
    query_norm, key_norm = layer.query_norm, layer.key_norm
    assert query_norm
    launch(
        attend_spans_kernel,
        (tiles, parts, batch),
        *(*softmaxes, queries, kv, ring, context.slots, positions, layer.frequencies),
        *(query_norm.gain, key_norm.gain, query_norm.eps, key_norm.eps, layer.score_scale),
        *(sizes.window, depth, sizes.rows_ahead, sizes.row_window, table),
        PAGE_ROWS=page_rows(ring, table),
        D=size,
        KEYS=keys,
        MOST_SPANS=most_spans,
        KV_HEADS=kv_heads,
        GROUP=heads // kv_heads,
        QUERIES=tile,
        BLOCK_ROWS=max(triton.next_power_of_2(depth), 16),
        MERGES=merges,
        num_warps=warps,
        # Triton shares the stages out between a page's number and its rows. This keeps the rows' share.
        num_stages=stages if table is None else 2 * stages - 1,
        maxnreg=255,  # or ptxas spills a few, to make room for a third program
    )
    return join(softmaxes, layer, sizes, ring.dtype, keys, most_spans, strands)


def _tiling(members: int, head_size: int, dtype: torch.dtype) -> tuple[int, int, int, int]:
    """A program's queries, keys a step, warps and stages. In bf16 each warp scores eight of the keys.

    With heads of up to 128 in bf16, two programs fit an RTX 3090's SM.
    """
    wanted = max(triton.next_power_of_2(members), TILE.value)
    if dtype != torch.bfloat16:
        return (min(wanted, 32), 32, 8, 2) if head_size <= 128 else (16, 16, 8, 2)
    if head_size > 128:
        return min(wanted, 32), 64, 8, 2
    return (wanted, 32, 4, 3) if wanted <= 32 else (64, 32, 4, 2)


@triton.jit
def _norm_and_rotate(
    heads: tl.tensor,
    wanted: tl.tensor,
    gain: tl.tensor,
    eps: tl.tensor,
    positions: tl.tensor,
    frequencies: tl.tensor,
    dtype: tl.constexpr,
    D: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    real = rounded(load_channels(heads, wanted, D // 2), dtype)
    imaginary = rounded(load_channels(heads + D // 2, wanted, D // 2), dtype)
    pairs = tl.arange(0, real.shape[1])[None, :]
    factors = inverse_rms(tl.sum(real * real + imaginary * imaginary, 1, keep_dims=True), eps, D)
    real = rounded(tl.load(gain + pairs, pairs < D // 2, other=0.0) * real * factors, dtype)
    imaginary = rounded(
        tl.load(gain + D // 2 + pairs, pairs < D // 2, other=0.0) * imaginary * factors, dtype
    )
    cos, sin = cos_sin(pair_angles(positions, frequencies, pairs, D, D))
    return (real * cos - imaginary * sin).to(dtype), (real * sin + imaginary * cos).to(dtype)


@triton.jit
def _scores(queries: tl.tuple, keys: tl.tuple, seen: tl.tensor, scale: tl.tensor) -> tl.tensor:
    products = tl.zeros((queries[0].shape[0], keys[0].shape[0]), tl.float32)
    products = exact_dot(queries[1], keys[1].T, exact_dot(queries[0], keys[0].T, products))
    return tl.where(seen, products * scale, -INF)


@triton.jit(
    do_not_specialize=["window", "entries"], do_not_specialize_on_alignment=["slots", "positions", "owners"]
)
def store_keys_and_values_kernel(
    kv: tl.tensor,
    gain: tl.tensor,
    frequencies: tl.tensor,
    ring: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    eps: tl.tensor,
    window: tl.tensor,
    table: tl.tensor,
    owners: tl.tensor,
    entries: tl.tensor,
    KV_HEADS: tl.constexpr,
    D: tl.constexpr,
) -> None:
    dtype: tl.constexpr = ring.dtype.element_ty
    row, heads = tl.program_id(0).to(tl.int64), tl.arange(0, triton.next_power_of_2(KV_HEADS))
    position, live = tl.load(positions + row), heads < KV_HEADS
    source = kv + (row * (2 * KV_HEADS) + heads) * D
    cell = (
        ring
        + (written_cell(row, position, slots, window, table, owners, entries) * (2 * KV_HEADS) + heads) * D
    )
    values = load_channels(source + KV_HEADS * D, live, D).to(dtype)
    real, imaginary = _norm_and_rotate(source, live, gain, eps, position, frequencies, dtype, D)
    store_channels(cell, live, real, D // 2)
    store_channels(cell + D // 2, live, imaginary, D // 2)
    store_channels(cell + KV_HEADS * D, live, values, D)


@triton.jit(
    do_not_specialize=["reach", "window", "depth", "rows_ahead", "row_window"],
    do_not_specialize_on_alignment=["starts", "lasts", "slots", "positions"],
)
def attend_spans_kernel(
    starts: tl.tensor,
    lasts: tl.tensor,
    peaks: tl.tensor,
    totals: tl.tensor,
    sums: tl.tensor,
    reach: tl.tensor,
    queries: tl.tensor,
    kv: tl.tensor,
    ring: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    frequencies: tl.tensor,
    query_gain: tl.tensor,
    key_gain: tl.tensor,
    query_eps: tl.tensor,
    key_eps: tl.tensor,
    scale: tl.tensor,
    window: tl.tensor,
    depth: tl.tensor,
    rows_ahead: tl.tensor,
    row_window: tl.tensor,
    table: tl.tensor,
    PAGE_ROWS: tl.constexpr,
    D: tl.constexpr,
    KEYS: tl.constexpr,
    MOST_SPANS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    QUERIES: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    MERGES: tl.constexpr,
) -> None:
    """Part p is the partial softmax of spans p, p + parts, and so on: one span, or a whole strand."""
    dtype: tl.constexpr = ring.dtype.element_ty
    ROW: tl.constexpr = 2 * KV_HEADS * D
    head, part, request = tl.program_id(0) % KV_HEADS, tl.program_id(1), tl.program_id(2).to(tl.int64)
    last = tl.load(lasts + request)
    count, length = cut(tl.load(starts + request), last, reach, KEYS, MOST_SPANS)
    if (part - 1) * length >= count:  # span 0 is the block
        return

    members = tl.program_id(0) // KV_HEADS * QUERIES + tl.arange(0, QUERIES)
    offsets, live = members // GROUP, members < depth * GROUP
    rows = request * depth + offsets
    query_heads = (rows * KV_HEADS + head) * GROUP + members % GROUP
    query_positions = tl.load(positions + rows, live, other=0)[:, None]
    query = _norm_and_rotate(
        queries + query_heads * D, live, query_gain, query_eps, query_positions, frequencies, dtype, D
    )
    joined, parts = no_rows(QUERIES, D), tl.num_programs(1)

    if part == 0:
        own = tl.arange(0, BLOCK_ROWS)
        block, in_block = kv + (request * depth + own) * ROW + head * D, own < depth
        own_positions = tl.load(positions + request * depth + own, in_block, other=0)[:, None]
        own_keys = _norm_and_rotate(block, in_block, key_gain, key_eps, own_positions, frequencies, dtype, D)
        ahead = own[None, :] - offsets[:, None]
        seen = in_block[None, :] & (ahead <= rows_ahead) & (ahead > -row_window)
        own_scores = _scores(query, own_keys, seen, scale)
        own_peak = tl.floor(tl.max(own_scores, 1))
        own_weights = span_weights(own_scores, own_peak, dtype)
        own_mixed = exact_dot(own_weights, load_channels(block + ROW // 2, in_block, D).to(dtype), joined[2])
        joined = own_peak, tl.sum(own_weights.to(tl.float32), 1), own_mixed

    slot = tl.load(slots + request)
    oldest = ((last + 1 - count) % window).to(tl.int32)
    too_old = (count - row_window + offsets)[:, None]  # the newest context row that a query has lost
    for first in range((tl.where(part == 0, parts, part) - 1) * length, count, parts * length):
        stop = tl.minimum(first + length, count)
        peak, _, mixed = no_rows(QUERIES, D)
        running = tl.zeros((QUERIES, KEYS), tl.float32)  # summed at the end, since that takes a barrier
        for step in range(first, stop, KEYS):
            indices = step + tl.arange(0, KEYS)
            valid, unwrapped = indices < stop, oldest + indices
            cells = tl.where(unwrapped < window, unwrapped, unwrapped - window)
            past = ring + head * D + held_cells(slot, cells, valid, window, table, PAGE_ROWS) * ROW
            keys = load_channels(past, valid, D // 2), load_channels(past + D // 2, valid, D // 2)
            scores = _scores(query, keys, valid[None, :] & (indices[None, :] > too_old), scale)
            higher = tl.maximum(peak, tl.floor(tl.max(scores, 1)))
            weights, kept, peak = span_weights(scores, higher, dtype), tl.exp2(peak - higher)[:, None], higher
            running = running * kept + weights.to(tl.float32)
            mixed = exact_dot(weights, load_channels(past + ROW // 2, valid, D), mixed * kept)
        span = peak, tl.sum(running, 1), mixed
        joined = merge(joined, span) if MERGES else span

    results = query_heads * parts + part
    tl.store(peaks + results, joined[0], live)
    tl.store(totals + results, joined[1], live)
    store_channels(sums + results * D, live, joined[2], D)
