"""Block attention with sinks, reading the ring in place.

All of a request's heads and rows share their keys, so a program takes a tile of (row, head) queries. It
holds the whole window's scores at once and walks the channels twice, for scores and then for values. Unlike
a running softmax, that rounds each weight where the reference does.
"""

import triton
import triton.language as tl
from torch import Tensor

from ..shapes import check_shape
from ..types import Context
from .launching import empty, launch
from .numerics import INF, TILE, exact_dot, inverse_rms, rounded
from .rotary import cos_sin, pair_angles, rotate

_KEY_TILE_BYTES = 16384
_LARGEST_WINDOW_BYTES = 2048  # per channel: past this, the narrowest key tiles overflow shared memory
# Programs that share a tile each repeat its scores. Past this many, cache traffic costs what they save.
_PROGRAMS_WANTED = 40


def attend(
    queries: Tensor,
    block_kv: Tensor,
    ring: Tensor,
    context: Context,
    positions: Tensor,
    frequencies: Tensor,
    sinks: Tensor,
    query_eps: float | None = None,
) -> Tensor:
    rows, heads, batch, (window, width) = len(queries), len(sinks), len(context.slots), ring.shape[1:]
    depth = rows // batch
    check_shape("queries", queries, batch * depth, heads * width)
    check_shape("block_kv", block_kv, rows, width)
    check_shape("positions", positions, rows)
    check_shape("starts", context.starts, batch)
    check_shape("lasts", context.lasts, batch)
    cells = max(triton.next_power_of_2(window), 16)
    if cells * ring.itemsize > _LARGEST_WINDOW_BYTES:
        limit = _LARGEST_WINDOW_BYTES // ring.itemsize
        raise ValueError(f"the attention kernel holds windows of up to {limit} in {ring.dtype}, not {window}")
    channels = min(max(_KEY_TILE_BYTES // (cells * ring.itemsize), 16), 64)
    tiles = triton.cdiv(depth * heads, TILE.value)
    sharers = min(max(_PROGRAMS_WANTED // (batch * tiles), 1), triton.cdiv(width, 4 * channels))
    out = empty(queries, rows, heads * width, dtype=ring.dtype)
    launch(
        attend_kernel,
        (tiles, sharers, batch),
        *(queries, block_kv, ring, *context, positions, frequencies, sinks, out, width**-0.5, depth),
        query_eps,
        HEADS=heads,
        D=width,
        W=window,
        ROTARY=2 * len(frequencies),
        CELLS=cells,
        BLOCK_ROWS=max(triton.next_power_of_2(depth), 16),
        CHANNELS=channels,
        STAGES=4 if cells * channels * ring.itemsize <= _KEY_TILE_BYTES else 2,
    )
    return out


@triton.jit
def _valid_cells(start: tl.tensor, last: tl.tensor, W: tl.constexpr, CELLS: tl.constexpr) -> tl.tensor:
    cells = tl.arange(0, CELLS)
    newest = ((last + W) % W).to(tl.int32)  # `last` may be -1, and % takes the sign of its left side
    ages = tl.where(cells <= newest, newest - cells, newest - cells + W)
    return (cells < W) & (ages < tl.minimum(last - start + 1, W).to(tl.int32))


@triton.jit
def _load_channels(rows: tl.tensor, wanted: tl.tensor, channels: tl.tensor, D: tl.constexpr) -> tl.tensor:
    """Rows that are not wanted may hold NaN, so they are never read."""
    return tl.load(rows[:, None] + channels[None, :], wanted[:, None] & (channels[None, :] < D), other=0.0)


@triton.jit
def _query_factors(
    queries: tl.tensor,
    live: tl.tensor,
    eps: tl.tensor,
    dtype: tl.constexpr,
    D: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> tl.tensor:
    """What norms each query, as [TILE, 1]."""
    squares = tl.zeros((TILE, CHANNELS), tl.float32)
    for first in tl.static_range(0, D, CHANNELS):
        query = rounded(_load_channels(queries, live, first + tl.arange(0, CHANNELS), D), dtype)
        squares += query * query
    return inverse_rms(tl.sum(squares, 1, keep_dims=True), eps, D)


@triton.jit
def _load_queries(
    queries: tl.tensor,
    live: tl.tensor,
    factors: tl.tensor,
    channels: tl.tensor,
    dtype: tl.constexpr,
    D: tl.constexpr,
) -> tl.tensor:
    query = _load_channels(queries, live, channels, D).to(dtype)
    if factors is not None:
        query = (query.to(tl.float32) * factors).to(dtype)
    return query


@triton.jit
def _rotary_runs(
    queries: tl.tensor,
    live: tl.tensor,
    factors: tl.tensor,
    positions: tl.tensor,
    frequencies: tl.tensor,
    dtype: tl.constexpr,
    D: tl.constexpr,
    ROTARY: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> tuple[tl.tuple, tl.tuple, tl.tuple]:
    """The rotated queries, cos and sin of each run of channels that has rotary ones."""
    rotated: tl.tuple = ()
    cosines: tl.tuple = ()
    sines: tl.tuple = ()
    for run in tl.static_range((D - ROTARY) // CHANNELS, (D + CHANNELS - 1) // CHANNELS):
        query = _load_queries(queries, live, factors, run * CHANNELS + tl.arange(0, CHANNELS), dtype, D)
        pairs = run * (CHANNELS // 2) + tl.arange(0, CHANNELS // 2)
        cos, sin = cos_sin(pair_angles(positions[:, None], frequencies, pairs[None, :], D, ROTARY))
        rotated += (rotate(query.to(tl.float32), cos, sin).to(dtype),)
        cosines += (cos,)
        sines += (sin,)
    return rotated, cosines, sines


@triton.jit
def _choose(options: tl.tuple, index: tl.tensor, default: tl.tensor) -> tl.tensor:
    """Not a branch: Triton's layout passes can fail on one that yields a product's operand."""
    for known in tl.static_range(len(options)):
        default = tl.where(index == known, options[known], default)
    return default


@triton.jit
def _softmax(window: tl.tensor, block: tl.tensor, sink: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The weights of scores [keys, queries], not yet divided by their total, which includes the sink's."""
    # A maximum may pass over a NaN score, but its weight is NaN all the same.
    peak = tl.maximum(tl.maximum(tl.max(window, 0), tl.max(block, 0)), sink)
    window, block = tl.exp(window - peak[None, :]), tl.exp(block - peak[None, :])
    return window, block, tl.sum(window, 0) + tl.sum(block, 0) + tl.exp(sink - peak)


@triton.jit(do_not_specialize=["depth"], do_not_specialize_on_alignment=["slots", "starts", "lasts"])
def attend_kernel(
    queries: tl.tensor,
    block_kv: tl.tensor,
    ring: tl.tensor,
    slots: tl.tensor,
    starts: tl.tensor,
    lasts: tl.tensor,
    positions: tl.tensor,
    frequencies: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    scale: tl.tensor,
    depth: tl.tensor,
    query_eps: tl.tensor,
    HEADS: tl.constexpr,
    D: tl.constexpr,
    W: tl.constexpr,
    ROTARY: tl.constexpr,
    CELLS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    dtype: tl.constexpr = ring.dtype.element_ty
    RUNS: tl.constexpr = (D + CHANNELS - 1) // CHANNELS
    PLAIN_RUNS: tl.constexpr = (D - ROTARY) // CHANNELS  # those with no rotary channel
    request = tl.program_id(2).to(tl.int64)
    members = tl.program_id(0) * TILE + tl.arange(0, TILE)  # row * HEADS + head
    live = members < depth * HEADS
    offsets = (request * depth * HEADS + members) * D
    query_positions = tl.load(positions + request * depth + members // HEADS, live, other=0)
    sink = tl.load(sinks + members % HEADS)
    window = ring + tl.load(slots + request) * (W * D) + tl.arange(0, CELLS) * D
    in_window = _valid_cells(tl.load(starts + request), tl.load(lasts + request), W, CELLS)
    block = block_kv + request * depth * D + tl.arange(0, BLOCK_ROWS) * D
    in_block = tl.arange(0, BLOCK_ROWS) < depth
    factors = None
    if query_eps is not None:
        factors = _query_factors(queries + offsets, live, query_eps, dtype, D, CHANNELS)
    rotated, cosines, sines = _rotary_runs(
        queries + offsets, live, factors, query_positions, frequencies, dtype, D, ROTARY, CHANNELS
    )

    # Scores are [keys, queries]: Triton spreads a product's rows over the warps, and TILE rows fill only one.
    window_scores = tl.zeros((CELLS, TILE), tl.float32)
    block_scores = tl.zeros((BLOCK_ROWS, TILE), tl.float32)
    for run in tl.range(RUNS, num_stages=STAGES):
        channels = run * CHANNELS + tl.arange(0, CHANNELS)
        query = _load_queries(queries + offsets, live, factors, channels, dtype, D)
        query = _choose(rotated, run - PLAIN_RUNS, query).T
        window_scores = exact_dot(_load_channels(window, in_window, channels, D), query, window_scores)
        block_scores = exact_dot(_load_channels(block, in_block, channels, D), query, block_scores)

    window_weights, block_weights, total = _softmax(
        tl.where(in_window[:, None], window_scores * scale, -INF),
        tl.where(in_block[:, None], block_scores * scale, -INF),
        sink,
    )
    window_weights, block_weights = window_weights.to(dtype).T, block_weights.to(dtype).T

    for run in tl.range(tl.program_id(1), RUNS, tl.num_programs(1), num_stages=STAGES):
        channels = run * CHANNELS + tl.arange(0, CHANNELS)
        mixed = tl.zeros((TILE, CHANNELS), tl.float32)
        mixed = exact_dot(window_weights, _load_channels(window, in_window, channels, D), mixed)
        mixed = exact_dot(block_weights, _load_channels(block, in_block, channels, D), mixed)
        cos, sin = _choose(cosines, run - PLAIN_RUNS, 1.0), _choose(sines, run - PLAIN_RUNS, 0.0)
        result = rotate(rounded(mixed / total[:, None], dtype), cos, -sin).to(dtype)
        tl.store(out + offsets[:, None] + channels[None, :], result, live[:, None] & (channels[None, :] < D))
