"""Attention for heads of any form and width: Gemma 4's, a shared latent, and partial or interleaved RoPE.

Such heads may not fit a program's registers. So the queries and the block's rows are first finished in
memory, and a program then reads them, as it does the ring, a piece of the channels at a time.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...shapes import attention_sizes, check_store
from ...types import Context, GroupedAttention, Listing, Norm
from ..launching import empty, launch, row_warps
from ..norms import load_normed, load_row, store_row
from ..numerics import INF, TILE, exact_dot, inverse_rms, rounded
from ..rotary import cos_sin
from .cells import held_cells, listing_arguments, page_rows, written_cell
from .spans import LOWEST, cut, join, partial_softmaxes, span_count, span_weights, store_channels

_HEADS_TIMES_SPANS = 512  # with a block of 7, about a program for each of an RTX 3090's SMs
_KEY_PIECE, _VALUE_PIECE = 64, 128  # channels


def store(
    kv: Tensor,
    layer: GroupedAttention,
    ring: Tensor,
    slots: Tensor,
    positions: Tensor,
    listing: Listing | None,
) -> None:
    check_store(kv, layer, ring, slots, positions, listing)
    _finish_rows(kv, layer, ring, slots, positions, ring.shape[1], listing)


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
    finished = empty(ring, *queries.shape, dtype=ring.dtype)
    block = empty(ring, len(kv), ring.shape[2], dtype=ring.dtype)
    _finish(layer, layer.query_norm, sizes.heads, queries, finished, positions)
    _finish_rows(kv, layer, block, None, positions, 1, None)

    members = sizes.depth * sizes.heads // sizes.kv_heads
    is_bf16 = ring.dtype == torch.bfloat16
    tile = 32 if is_bf16 and members > TILE.value and layer.value_size <= 512 else TILE.value
    keys, most_spans = 64 if is_bf16 else 16, min(max(_HEADS_TIMES_SPANS // sizes.heads, 8), 32) - 1
    parts = span_count(sizes.reach, most_spans)
    softmaxes = partial_softmaxes(ring, context, sizes, parts, layer.value_size)
    launch(
        attend_pieces_kernel,
        (triton.cdiv(members, tile) * sizes.kv_heads, parts, sizes.batch),
        *(*softmaxes, finished, block, ring, context.slots, layer.score_scale),
        *(sizes.window, sizes.depth, sizes.rows_ahead, sizes.row_window, table),
        PAGE_ROWS=page_rows(ring, table),
        D=layer.head_size,
        V=layer.value_size,
        KEYS=keys,
        MOST_SPANS=most_spans,
        KV_HEADS=sizes.kv_heads,
        GROUP=sizes.heads // sizes.kv_heads,
        QUERIES=tile,
        KEY_PIECE=_piece(layer.head_size, _KEY_PIECE),
        VALUE_PIECE=_piece(layer.value_size, _VALUE_PIECE),
        num_warps=8,
        num_stages=3 if is_bf16 else 2,
        maxnreg=255,
    )
    return join(softmaxes, layer, sizes, ring.dtype, keys, most_spans, strands=4)


def _piece(channels: int, most: int) -> int:
    return min(max(triton.next_power_of_2(channels), 16), most)


def _finish_rows(
    kv: Tensor,
    layer: GroupedAttention,
    out: Tensor,
    slots: Tensor | None,
    positions: Tensor,
    window: int,
    listing: Listing | None,
) -> None:
    heads = out.shape[-1] // layer.ring_channels
    _finish(
        layer,
        layer.key_norm,
        heads,
        kv,
        out,
        positions,
        slots,
        window,
        listing,
        layer.values,
        layer.value_norm,
    )


def _finish(
    layer: GroupedAttention,
    norm: Norm | None,
    heads: int,
    source: Tensor,
    out: Tensor,
    positions: Tensor,
    slots: Tensor | None = None,
    window: int = 1,
    listing: Listing | None = None,
    values: str | None = None,
    value_norm: Norm | None = None,
) -> None:
    own, of_values = ((each.gain, each.eps) if each else (None, 0.0) for each in (norm, value_norm))
    launch(
        finish_heads_kernel,
        (len(source), heads),
        *(source, out, slots, positions, layer.frequencies, *own, *of_values, window),
        *listing_arguments(listing),
        D=layer.head_size,
        NORMED=layer.value_size,
        PAIRS=len(layer.frequencies),
        INTERLEAVED=layer.interleaved,
        READ_HALVES=2 if values == "own" else 1,
        WRITTEN_HALVES=2 if values in ("own", "keys") else 1,
        num_warps=row_warps(2 * layer.head_size),
    )


@triton.jit
def _normed_channels(
    head: tl.tensor,
    channels: tl.tensor,
    gain: tl.tensor,
    factor: tl.tensor,
    dtype: tl.constexpr,
    D: tl.constexpr,
    NORMED: tl.constexpr,
) -> tl.tensor:
    x = rounded(tl.load(head + channels, channels < D, other=0.0), dtype)
    if gain is not None:
        gains = tl.load(gain + channels, channels < NORMED, other=0.0)
        x = tl.where(channels < NORMED, rounded(gains * x * factor, dtype), x)
    return x


@triton.jit(
    do_not_specialize=["window", "entries"], do_not_specialize_on_alignment=["slots", "positions", "owners"]
)
def finish_heads_kernel(
    source: tl.tensor,
    out: tl.tensor,
    slots: tl.tensor,  # without them, rows keep their places
    positions: tl.tensor,
    frequencies: tl.tensor,
    gain: tl.tensor,
    eps: tl.tensor,
    value_gain: tl.tensor,
    value_eps: tl.tensor,
    window: tl.tensor,
    table: tl.tensor,
    owners: tl.tensor,
    entries: tl.tensor,
    D: tl.constexpr,
    NORMED: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    READ_HALVES: tl.constexpr,  # 2 if values follow the keys in a row
    WRITTEN_HALVES: tl.constexpr,
) -> None:
    """Norms and rotates one head of queries or keys, and writes the values that go with it."""
    dtype: tl.constexpr = out.dtype.element_ty
    row, heads = tl.program_id(0).to(tl.int64), tl.num_programs(1)
    position, cell = tl.load(positions + row), row
    if slots is not None:
        cell = written_cell(row, position, slots, window, table, owners, entries)
    head = source + (row * (READ_HALVES * heads) + tl.program_id(1)) * D
    target = out + (cell * (WRITTEN_HALVES * heads) + tl.program_id(1)) * D

    channels = tl.arange(0, triton.next_power_of_2(D))
    index = channels - NORMED % D  # a latent's rotary channels follow its normed ones
    turns = (index >= 0) & (index < 2 * PAIRS)
    pairs = index // 2 if INTERLEAVED else index % PAIRS
    signs = tl.where(index % 2 == 0 if INTERLEAVED else index < PAIRS, -1, 1)
    partners = tl.where(turns, channels - signs * (1 if INTERLEAVED else PAIRS), channels)
    raw = rounded(load_row(head, NORMED), dtype)
    factor = inverse_rms(tl.sum(raw * raw), eps, NORMED)
    own = _normed_channels(head, channels, gain, factor, dtype, D, NORMED)
    other = _normed_channels(head, partners, gain, factor, dtype, D, NORMED)
    cos, sin = cos_sin(position.to(tl.int32).to(tl.float32) * tl.load(frequencies + pairs, turns, other=0.0))
    store_row(target, tl.where(turns, own * cos + signs * other * sin, own), D)

    if WRITTEN_HALVES == 2:
        values = head + (READ_HALVES - 1) * heads * D
        if value_gain is None:
            store_row(target + heads * D, load_row(values, D), D)
        else:
            store_row(target + heads * D, load_normed(values, value_gain, value_eps, D, dtype), D)


@triton.jit
def _load_piece(
    heads: tl.tensor, wanted: tl.tensor, first: tl.tensor, PIECE: tl.constexpr, COUNT: tl.constexpr
) -> tl.tensor:
    channels = first + tl.arange(0, PIECE)[None, :]
    return tl.load(heads[:, None] + channels, wanted[:, None] & (channels < COUNT), other=0.0)


@triton.jit(
    do_not_specialize=["reach", "window", "depth", "rows_ahead", "row_window"],
    do_not_specialize_on_alignment=["starts", "lasts", "slots"],
)
def attend_pieces_kernel(
    starts: tl.tensor,
    lasts: tl.tensor,
    peaks: tl.tensor,
    totals: tl.tensor,
    sums: tl.tensor,
    reach: tl.tensor,
    queries: tl.tensor,
    block: tl.tensor,
    ring: tl.tensor,
    slots: tl.tensor,
    scale: tl.tensor,
    window: tl.tensor,
    depth: tl.tensor,
    rows_ahead: tl.tensor,
    row_window: tl.tensor,
    table: tl.tensor,
    PAGE_ROWS: tl.constexpr,
    D: tl.constexpr,
    V: tl.constexpr,  # less than D for a latent, whose values are the start of its keys
    KEYS: tl.constexpr,
    MOST_SPANS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    QUERIES: tl.constexpr,
    KEY_PIECE: tl.constexpr,
    VALUE_PIECE: tl.constexpr,
) -> None:
    dtype: tl.constexpr = ring.dtype.element_ty
    TO_VALUES: tl.constexpr = KV_HEADS * D if V == D else 0
    ROW: tl.constexpr = KV_HEADS * D + TO_VALUES
    PIECES: tl.constexpr = (V + VALUE_PIECE - 1) // VALUE_PIECE
    head, part, request = tl.program_id(0) % KV_HEADS, tl.program_id(1), tl.program_id(2).to(tl.int64)
    last = tl.load(lasts + request)
    count, length = cut(tl.load(starts + request), last, reach, KEYS, MOST_SPANS)
    if (part - 1) * length >= count:
        return

    members = tl.program_id(0) // KV_HEADS * QUERIES + tl.arange(0, QUERIES)
    offsets, live = members // GROUP, members < depth * GROUP
    query_heads = ((request * depth + offsets) * KV_HEADS + head) * GROUP + members % GROUP
    # Keys are numbered from the block's first row, so the context's are negative.
    in_block = part == 0
    first = tl.where(in_block, 0, (part - 1) * length - count)
    stop = tl.where(in_block, depth, tl.minimum(first + length, 0))
    source, slot = block if in_block else ring, tl.load(slots + request)
    origin = tl.where(in_block, 0, (last + 1) % window).to(tl.int32)

    peak, running = tl.full((QUERIES,), LOWEST, tl.float32), tl.zeros((QUERIES, KEYS), tl.float32)
    mixed: tl.tuple = ()
    for _ in tl.static_range(PIECES):
        mixed += (tl.zeros((QUERIES, VALUE_PIECE), tl.float32),)
    for step in range(first, stop, KEYS):
        indices = step + tl.arange(0, KEYS)
        valid, unwrapped = indices < stop, origin + indices
        cells = tl.where(unwrapped < 0, unwrapped + window, unwrapped)
        past = held_cells(slot, tl.where(in_block, 0, cells), valid, window, table, PAGE_ROWS)
        keys = source + tl.where(in_block, request * depth + indices, past) * ROW + head * D
        products = tl.zeros((QUERIES, KEYS), tl.float32)
        for channel in range(0, D, KEY_PIECE):
            query = _load_piece(queries + query_heads * D, live, channel, KEY_PIECE, D)
            products = exact_dot(query, _load_piece(keys, valid, channel, KEY_PIECE, D).T, products)
        ahead = indices[None, :] - offsets[:, None]
        scores = tl.where(
            valid[None, :] & (ahead <= rows_ahead) & (ahead > -row_window), products * scale, -INF
        )
        higher = tl.maximum(peak, tl.floor(tl.max(scores, 1)))
        weights, kept, peak = span_weights(scores, higher, dtype), tl.exp2(peak - higher)[:, None], higher
        running = running * kept + weights.to(tl.float32)
        updated: tl.tuple = ()
        for piece in tl.static_range(PIECES):
            values = _load_piece(keys + TO_VALUES, valid, piece * VALUE_PIECE, VALUE_PIECE, V)
            updated += (exact_dot(weights, values, mixed[piece] * kept),)
        mixed = updated

    results = query_heads * tl.num_programs(1) + part
    tl.store(peaks + results, peak, live)
    tl.store(totals + results, tl.sum(running, 1), live)
    for piece in tl.static_range(PIECES):
        store_channels(sums + results * V + piece * VALUE_PIECE, live, mixed[piece], V - piece * VALUE_PIECE)
