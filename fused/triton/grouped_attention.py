"""Grouped-query attention, reading the ring in place.

A context is cut into spans by its length alone, and the block is one more span. A program takes one span of
one KV head, for all the queries that share it, and leaves at once if the context is too short to need it.
A second launch joins the spans' softmaxes. Heads are held as their two halves, which RoPE pairs up.

The spans are dealt out to a few strands. The join adds up each strand's spans in order, and then the
strands. So in a batch that fills the card anyway, one program can take a whole strand and write one partial
sum for it, with no bit changed.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..reference.grouped_attention import score_scale
from ..shapes import attention_sizes, check_store
from ..types import Context, GroupedAttention
from .launching import empty, launch, row_warps
from .numerics import INF, TILE, exact_dot, inverse_rms, rounded
from .rotary import cos_sin, pair_angles

_PROGRAMS = 160  # for one request: an RTX 3090 runs 164 at once
_SPANS_IN_STRAND = 5  # or a few more
_STRAND_PROGRAMS = 240  # with fewer, too much of the card would idle as the last ones finish
_MOST_MERGING_QUERIES = 32  # a larger tile has no registers for a strand's sums beside a span's
_LOWEST = tl.constexpr(-3.4028234663852886e38)  # the peak of no scores: -inf less itself would be NaN
_SHORTEST_SPAN = tl.constexpr(128)  # rows: shorter spans would write nearly as much as they read
_LARGEST_HEAD = 256


def store_keys_and_values(
    kv: Tensor, layer: GroupedAttention, ring: Tensor, slots: Tensor, positions: Tensor
) -> None:
    check_store(kv, layer, ring, slots, positions)
    (_, window, width), norm = ring.shape, layer.key_norm
    launch(
        store_keys_and_values_kernel,
        (len(kv),),
        *(kv, norm.gain, layer.frequencies, ring, slots, positions, norm.eps, window),
        KV_HEADS=width // (2 * len(norm.gain)),
        D=len(norm.gain),
        num_warps=row_warps(width),
    )


def attend_grouped(
    queries: Tensor, kv: Tensor, layer: GroupedAttention, ring: Tensor, context: Context, positions: Tensor
) -> Tensor:
    batch, depth, heads, kv_heads, size, reach = attention_sizes(queries, kv, layer, ring, context, positions)
    if size > _LARGEST_HEAD:
        raise ValueError(f"the attention kernel takes heads of up to {_LARGEST_HEAD} channels, not {size}")
    members = depth * heads // kv_heads
    tile, keys, warps, stages = _tiling(members, size, ring.dtype)
    most_spans = min(max(_PROGRAMS // kv_heads, 8), 64) - 1
    spans = 1 + min(triton.cdiv(reach, _SHORTEST_SPAN.value), most_spans)
    strands = 1 << (((1 + most_spans) // _SPANS_IN_STRAND).bit_length() - 1)
    tiles = triton.cdiv(members, tile) * kv_heads
    merges = tile <= _MOST_MERGING_QUERIES
    parts = min(spans, strands) if merges and batch * tiles * strands >= _STRAND_PROGRAMS else spans
    peaks, totals = (empty(ring, batch * depth * heads, parts) for _ in range(2))
    sums = empty(ring, batch * depth * heads, parts, size)
    out = empty(ring, batch * depth, heads * size, dtype=ring.dtype)
    shared = (context.starts, context.lasts, peaks, totals, sums, reach)
    sizes = {"D": size, "KEYS": keys, "MOST_SPANS": most_spans}
    query_norm, key_norm = layer.query_norm, layer.key_norm
    launch(
        attend_spans_kernel,
        (tiles, parts, batch),
        *(*shared, queries, kv, ring, context.slots, positions, layer.frequencies),
        *(query_norm.gain, key_norm.gain, query_norm.eps, key_norm.eps, score_scale(size)),
        *(ring.shape[1], depth, 0 if layer.causal else depth),
        **sizes,
        KV_HEADS=kv_heads,
        GROUP=heads // kv_heads,
        QUERIES=tile,
        BLOCK_ROWS=max(triton.next_power_of_2(depth), 16),
        MERGES=merges,
        num_warps=warps,
        num_stages=stages,
        maxnreg=255,  # or ptxas spills a few, to make room for a third program
    )
    launch(join_spans_kernel, (depth * heads, batch), *shared, out, parts, **sizes, STRANDS=strands)
    return out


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
def _load_channels(heads: tl.tensor, wanted: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """Padded with zeros for a product. Heads that are not wanted may hold NaN, so they are never read."""
    channels = tl.arange(0, max(triton.next_power_of_2(COUNT), 16))[None, :]
    return tl.load(heads[:, None] + channels, wanted[:, None] & (channels < COUNT), other=0.0)


@triton.jit
def _store_channels(heads: tl.tensor, wanted: tl.tensor, x: tl.tensor, COUNT: tl.constexpr) -> None:
    channels = tl.arange(0, x.shape[1])[None, :]
    tl.store(heads[:, None] + channels, x, wanted[:, None] & (channels < COUNT))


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
    real = rounded(_load_channels(heads, wanted, D // 2), dtype)
    imaginary = rounded(_load_channels(heads + D // 2, wanted, D // 2), dtype)
    pairs = tl.arange(0, real.shape[1])[None, :]
    factors = inverse_rms(tl.sum(real * real + imaginary * imaginary, 1, keep_dims=True), eps, D)
    real = rounded(tl.load(gain + pairs, pairs < D // 2, other=0.0) * real * factors, dtype)
    imaginary = rounded(
        tl.load(gain + D // 2 + pairs, pairs < D // 2, other=0.0) * imaginary * factors, dtype
    )
    cos, sin = cos_sin(pair_angles(positions, frequencies, pairs, D, D))
    return (real * cos - imaginary * sin).to(dtype), (real * sin + imaginary * cos).to(dtype)


@triton.jit
def _cut(
    start: tl.tensor, last: tl.tensor, reach: tl.tensor, KEYS: tl.constexpr, MOST_SPANS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The context rows that a block sees, and how many of them make a span."""
    count = tl.maximum(tl.minimum(last - start + 1, reach), 0).to(tl.int32)
    return count, tl.maximum(tl.cdiv(count, MOST_SPANS * KEYS) * KEYS, _SHORTEST_SPAN)


@triton.jit
def _scores(queries: tl.tuple, keys: tl.tuple, seen: tl.tensor, scale: tl.tensor) -> tl.tensor:
    products = tl.zeros((queries[0].shape[0], keys[0].shape[0]), tl.float32)
    products = exact_dot(queries[1], keys[1].T, exact_dot(queries[0], keys[0].T, products))
    return tl.where(seen, products * scale, -INF)


@triton.jit
def _weights(scores: tl.tensor, peak: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """A maximum may pass over a NaN score, but its weight is NaN all the same."""
    return tl.exp2(scores - peak[:, None]).to(dtype)


@triton.jit
def _no_rows(QUERIES: tl.constexpr, D: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A partial softmax: each query's peak, the total of its weights, and their sum of values."""
    mixed = tl.zeros((QUERIES, max(triton.next_power_of_2(D), 16)), tl.float32)
    return tl.full((QUERIES,), _LOWEST, tl.float32), tl.zeros((QUERIES,), tl.float32), mixed


@triton.jit
def _merge(left: tl.tuple, right: tl.tuple) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Two partial softmaxes as one. It is elementwise, so either kernel gets the same bits from it."""
    peak = tl.maximum(left[0], right[0])
    first, second = tl.exp2(left[0] - peak), tl.exp2(right[0] - peak)
    return peak, left[1] * first + right[1] * second, left[2] * first[:, None] + right[2] * second[:, None]


@triton.jit(do_not_specialize=["window"], do_not_specialize_on_alignment=["slots", "positions"])
def store_keys_and_values_kernel(
    kv: tl.tensor,
    gain: tl.tensor,
    frequencies: tl.tensor,
    ring: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    eps: tl.tensor,
    window: tl.tensor,
    KV_HEADS: tl.constexpr,
    D: tl.constexpr,
) -> None:
    dtype: tl.constexpr = ring.dtype.element_ty
    row, heads = tl.program_id(0).to(tl.int64), tl.arange(0, triton.next_power_of_2(KV_HEADS))
    position, live = tl.load(positions + row), heads < KV_HEADS
    source = kv + (row * (2 * KV_HEADS) + heads) * D
    cell = ring + ((tl.load(slots + row) * window + position % window) * (2 * KV_HEADS) + heads) * D
    values = _load_channels(source + KV_HEADS * D, live, D).to(dtype)
    real, imaginary = _norm_and_rotate(source, live, gain, eps, position, frequencies, dtype, D)
    _store_channels(cell, live, real, D // 2)
    _store_channels(cell + D // 2, live, imaginary, D // 2)
    _store_channels(cell + KV_HEADS * D, live, values, D)


@triton.jit(
    do_not_specialize=["reach", "window", "depth", "rows_ahead"],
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
    rows_ahead: tl.tensor,  # how many later block rows a row sees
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
    count, length = _cut(tl.load(starts + request), last, reach, KEYS, MOST_SPANS)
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
    joined, parts = _no_rows(QUERIES, D), tl.num_programs(1)

    if part == 0:
        own = tl.arange(0, BLOCK_ROWS)
        block, in_block = kv + (request * depth + own) * ROW + head * D, own < depth
        own_positions = tl.load(positions + request * depth + own, in_block, other=0)[:, None]
        own_keys = _norm_and_rotate(block, in_block, key_gain, key_eps, own_positions, frequencies, dtype, D)
        seen = in_block[None, :] & (own[None, :] <= offsets[:, None] + rows_ahead)
        own_scores = _scores(query, own_keys, seen, scale)
        own_peak = tl.floor(tl.max(own_scores, 1))
        own_weights = _weights(own_scores, own_peak, dtype)
        own_mixed = exact_dot(own_weights, _load_channels(block + ROW // 2, in_block, D).to(dtype), joined[2])
        joined = own_peak, tl.sum(own_weights.to(tl.float32), 1), own_mixed

    cells = ring + tl.load(slots + request) * window * ROW + head * D
    oldest = ((last + 1 - count) % window).to(tl.int32)
    for first in range((tl.where(part == 0, parts, part) - 1) * length, count, parts * length):
        stop = tl.minimum(first + length, count)
        peak, _, mixed = _no_rows(QUERIES, D)
        running = tl.zeros((QUERIES, KEYS), tl.float32)  # summed at the end, since that takes a barrier
        for step in range(first, stop, KEYS):
            indices = step + tl.arange(0, KEYS)
            valid, unwrapped = indices < stop, oldest + indices
            past = cells + tl.where(unwrapped < window, unwrapped, unwrapped - window).to(tl.int64) * ROW
            keys = _load_channels(past, valid, D // 2), _load_channels(past + D // 2, valid, D // 2)
            scores = _scores(query, keys, valid[None, :], scale)
            higher = tl.maximum(peak, tl.floor(tl.max(scores, 1)))
            weights, kept, peak = _weights(scores, higher, dtype), tl.exp2(peak - higher)[:, None], higher
            running = running * kept + weights.to(tl.float32)
            mixed = exact_dot(weights, _load_channels(past + ROW // 2, valid, D), mixed * kept)
        span = peak, tl.sum(running, 1), mixed
        joined = _merge(joined, span) if MERGES else span

    results = query_heads * parts + part
    tl.store(peaks + results, joined[0], live)
    tl.store(totals + results, joined[1], live)
    _store_channels(sums + results * D, live, joined[2], D)


@triton.jit(do_not_specialize=["reach", "parts"], do_not_specialize_on_alignment=["starts", "lasts"])
def join_spans_kernel(
    starts: tl.tensor,
    lasts: tl.tensor,
    peaks: tl.tensor,
    totals: tl.tensor,
    sums: tl.tensor,
    reach: tl.tensor,
    out: tl.tensor,
    parts: tl.tensor,
    D: tl.constexpr,
    KEYS: tl.constexpr,
    MOST_SPANS: tl.constexpr,
    STRANDS: tl.constexpr,
) -> None:
    request = tl.program_id(1).to(tl.int64)
    query_head = request * tl.num_programs(0) + tl.program_id(0)
    count, length = _cut(tl.load(starts + request), tl.load(lasts + request), reach, KEYS, MOST_SPANS)
    written, joined = tl.minimum(1 + tl.cdiv(count, length), parts), _no_rows(STRANDS, D)
    for first in tl.static_range(0, 1 + MOST_SPANS, STRANDS):
        part = first + tl.arange(0, STRANDS)
        results, used = query_head * parts + part, part < written
        peak = tl.load(peaks + results, used, other=_LOWEST)
        total = tl.load(totals + results, used, other=0.0)
        joined = _merge(joined, (peak, total, _load_channels(sums + results * D, used, D)))
    shares = tl.exp2(joined[0] - tl.max(joined[0]))
    total, mixed = tl.sum(shares * joined[1]), tl.sum(shares[:, None] * joined[2], 0)
    channels = tl.arange(0, mixed.shape[0])
    tl.store(out + query_head * D + channels, (mixed / total).to(out.dtype.element_ty), channels < D)
