"""Hyper-connections: the block's residual streams, and how sublayers read and write them."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..shapes import check_shape
from ..types import MixSite, Norm, Readers, Streams
from .launching import empty, launch, row_warps
from .mixes import collapse, finish_entry_kernel
from .numerics import TILE, exact_dot, inverse_rms, rounded, sigmoid
from .shares import launch_rows, own_channels, store_and_stage, store_own

_OPEN_CHANNELS = 1024  # per program
_NORM_CHANNELS = 256  # per program
_SLICE_VALUES = 256  # of a row's streams, per program: V4.1's `fn` is spread over 80 programs
_MOST_COPIES = 8  # past this, a slice of `fn` overflows shared memory


def open_block(
    anchor_rows: Tensor,
    noise_row: Tensor,
    lasts: Tensor,
    last_position: Tensor,
    depth: int,
    copies: int,
    dtype: torch.dtype,
) -> tuple[Streams, Tensor, Tensor]:
    rows, hidden = len(lasts) * depth, len(noise_row)
    check_shape("anchor_rows", anchor_rows, len(lasts), hidden)
    streams = _empty_streams(lasts, rows, copies, hidden, dtype)
    output, positions = empty(lasts, rows, hidden), empty(lasts, rows, dtype=torch.int64)
    launch(
        open_block_kernel,
        (rows, triton.cdiv(hidden, _OPEN_CHANNELS)),
        *(anchor_rows, noise_row, lasts, last_position, *streams, output, positions, depth),
        C=copies,
        H=hidden,
        CHANNELS=_OPEN_CHANNELS,
    )
    return streams, output, positions


def enter_sublayer(
    streams: Streams, output: Tensor, site: MixSite, norm: Norm, carry: bool = True, readers: Readers = ()
) -> tuple[Streams, Tensor]:
    """The first launch works on slices of the hidden size; the second adds up their sums in a fixed order."""
    rows, copies, hidden = _checked_sizes(streams, output, norm)
    dtype, mixes = streams.values.dtype, copies * (copies + 2)
    check_shape("fn", site.fn, mixes, copies * hidden)
    check_shape("base", site.base, mixes)
    if copies > _MOST_COPIES:
        raise ValueError(f"the stream kernels take up to {_MOST_COPIES} stream copies, not {copies}")
    mix_columns = max(triton.next_power_of_2(mixes), 32)  # eight for each warp
    # Without tensor cores, a wide slice's operands would not fit in registers.
    narrow = dtype != torch.bfloat16 or mix_columns > 32
    channels = (_SLICE_VALUES // 2 if narrow else _SLICE_VALUES) // triton.next_power_of_2(copies)
    slices = triton.cdiv(hidden, channels)
    entered = _empty_streams(output, rows, copies, hidden, dtype)
    x = empty(output, rows, hidden, dtype=dtype)
    collapsed = torch.empty_like(x) if carry else None
    scores, squares = empty(output, rows, slices, mixes), empty(output, rows, 2, slices)
    launch(
        join_streams_kernel,
        (triton.cdiv(rows, TILE.value), slices),
        *(*streams, output, site.fn, entered.values, collapsed, scores, squares, rows),
        C=copies,
        H=hidden,
        CHANNELS=channels,
        MIX_COLUMNS=mix_columns,
    )
    launch_rows(
        finish_entry_kernel,
        x,
        readers,
        *(scores, squares, collapsed if carry else entered.values, site.base, site.scale, norm.gain),
        *(entered.pre, entered.post, entered.combine, norm.eps, site.floor),
        C=copies,
        SLICES=slices,
        ITERATIONS=site.sinkhorn_iterations,
        CARRY=carry,
        # A site's own pre is known only now, so without `carry` a program collapses and norms a whole row.
        num_warps=1 if carry else row_warps(hidden // 2),
        fixed_run=_NORM_CHANNELS if carry else None,
        others=1,
    )
    return entered, x


def close_block(
    streams: Streams,
    output: Tensor,
    norm: Norm,
    depth: int,
    n_out: int,
    site: MixSite | None = None,
    readers: Readers = (),
) -> tuple[Tensor, Tensor]:
    rows, copies, width = _checked_sizes(streams, output, norm)
    if not 1 <= n_out <= depth or rows % depth:
        raise ValueError(f"cannot keep {n_out} rows of each block of {depth} among {rows} rows")
    batch, dtype = rows // depth, streams.values.dtype
    hidden, normed = (empty(output, batch * n_out, width, dtype=dtype) for _ in range(2))
    if site is not None:
        check_shape("fn", site.fn, copies, copies * width)
        check_shape("base", site.base, copies)
    launch_rows(
        close_block_kernel,
        normed,
        readers,
        *(*streams, output, norm.gain, hidden, norm.eps, depth, n_out),
        *((None,) * 4 if site is None else (site.fn, site.base, site.scale, site.floor)),
        C=copies,
        maxnreg=128,  # left to itself, ptxas spills to stay within 64
    )
    return hidden, normed


def _empty_streams(beside: Tensor, rows: int, copies: int, hidden: int, dtype: torch.dtype) -> Streams:
    pre, post = empty(beside, rows, copies), empty(beside, rows, copies)
    values = empty(beside, rows, copies, hidden, dtype=dtype)
    return Streams(values, pre, post, empty(beside, rows, copies, copies))


def _checked_sizes(streams: Streams, output: Tensor, norm: Norm) -> tuple[int, int, int]:
    rows, copies, hidden = streams.values.shape
    check_shape("output", output, rows, hidden)
    check_shape("gain", norm.gain, hidden)
    return rows, copies, hidden


@triton.jit(
    do_not_specialize=["depth"],
    do_not_specialize_on_alignment=["lasts", "last_position"],
)
def open_block_kernel(
    anchor_rows: tl.tensor,
    noise_row: tl.tensor,
    lasts: tl.tensor,
    last_position: tl.tensor,
    values: tl.tensor,
    pre: tl.tensor,
    post: tl.tensor,
    combine: tl.tensor,
    output: tl.tensor,
    positions: tl.tensor,
    depth: tl.tensor,
    C: tl.constexpr,
    H: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    request, offset = tl.program_id(0) // depth, tl.program_id(0) % depth
    source = anchor_rows + request * H if offset == 0 else noise_row
    position = tl.minimum(tl.load(lasts + request) + 1 + offset, tl.load(last_position))
    channels = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    inside = channels < H
    embedded = tl.load(source + channels, inside).to(tl.float32).to(values.dtype.element_ty)
    for copy in tl.static_range(C):
        tl.store(values + (row * C + copy) * H + channels, embedded, inside)
    tl.store(output + row * H + channels, 0.0, inside)
    if tl.program_id(1) == 0:
        cells = tl.arange(0, triton.next_power_of_2(C * C))
        tl.store(combine + row * C * C + cells, tl.where(cells // C == cells % C, 1.0, 0.0), cells < C * C)
        tl.store(pre + row * C + cells, tl.where(cells == 0, 1.0, 0.0), cells < C)
        tl.store(post + row * C + cells, 0.0, cells < C)
        tl.store(positions + row, position)


@triton.jit
def _join(
    values: tl.tensor,
    pre: tl.tensor,
    post: tl.tensor,
    combine: tl.tensor,
    output: tl.tensor,
    rows: tl.tensor,
    channels: tl.tensor,
    C: tl.constexpr,
    H: tl.constexpr,
) -> tuple[tuple[tl.tensor, ...], tl.tensor]:
    """Each stream with the sublayer's output joined, and their collapse. Channels past H are zeros."""
    dtype: tl.constexpr = values.dtype.element_ty
    inside = channels < H
    spread = rounded(tl.load(output + rows * H + channels, inside, other=0.0), dtype)
    streams: tl.tuple = ()
    merged = tl.zeros_like(spread)
    for copy in tl.static_range(C):
        mixed = tl.zeros_like(spread)
        for source in tl.static_range(C):
            stream = tl.load(values + (rows * C + source) * H + channels, inside, other=0.0)
            mixed += tl.load(combine + (rows * C + source) * C + copy) * stream.to(tl.float32)
        joined = rounded(tl.load(post + rows * C + copy) * spread + mixed, dtype)
        merged += tl.load(pre + rows * C + copy) * joined
        streams += (joined,)
    return streams, rounded(merged, dtype)


@triton.jit(do_not_specialize=["row_count"])
def join_streams_kernel(
    values: tl.tensor,
    pre: tl.tensor,
    post: tl.tensor,
    combine: tl.tensor,
    output: tl.tensor,
    fn: tl.tensor,
    joined_values: tl.tensor,
    collapsed: tl.tensor,
    scores: tl.tensor,
    squares: tl.tensor,
    row_count: tl.tensor,
    C: tl.constexpr,
    H: tl.constexpr,
    CHANNELS: tl.constexpr,
    MIX_COLUMNS: tl.constexpr,
) -> None:
    """Joins and collapses one slice of a tile of rows, and leaves its part of each sum over the row."""
    dtype: tl.constexpr = values.dtype.element_ty
    COPIES: tl.constexpr = triton.next_power_of_2(C)
    MIXES: tl.constexpr = C * (C + 2)
    SLICES: tl.constexpr = (H + CHANNELS - 1) // CHANNELS
    piece = tl.program_id(1)

    # `fn` comes from memory and the rest from the cache, so it is asked for first.
    flat, mixes = tl.arange(0, COPIES * CHANNELS), tl.arange(0, MIX_COLUMNS)[None, :]
    flat_channels = piece * CHANNELS + flat % CHANNELS
    cells, is_cell = flat // CHANNELS * H + flat_channels, (flat < C * CHANNELS) & (flat_channels < H)
    weights = tl.load(fn + mixes * (C * H) + cells[:, None], (mixes < MIXES) & is_cell[:, None], other=0.0)

    rows = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)[:, None]
    channels = piece * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    live, stored = rows < row_count, (rows < row_count) & (channels < H)
    streams, merged = _join(values, pre, post, combine, output, tl.where(live, rows, 0), channels, C, H)
    stream_squares = tl.zeros_like(merged)
    for copy in tl.static_range(C):
        tl.store(joined_values + (rows * C + copy) * H + channels, streams[copy].to(dtype), stored)
        stream_squares += streams[copy] * streams[copy]
    tl.store(squares + 2 * rows * SLICES + piece, tl.sum(stream_squares, 1, keep_dims=True), live)
    if collapsed is not None:
        tl.store(collapsed + rows * H + channels, merged.to(dtype), stored)
        tl.store(squares + (2 * rows + 1) * SLICES + piece, tl.sum(merged * merged, 1, keep_dims=True), live)

    # Fed from registers, the product would make every warp repeat the join, and spill.
    tl.debug_barrier()  # this program's stores, by whichever thread, are now visible to it
    joined = tl.load(joined_values + rows * (C * H) + cells[None, :], live & is_cell[None, :], other=0.0)
    partial = exact_dot(joined, weights, tl.zeros((TILE, MIX_COLUMNS), tl.float32))
    tl.store(scores + (rows * SLICES + piece) * MIXES + mixes, partial, live & (mixes < MIXES))


@triton.jit
def _scores(
    streams: tl.tuple, fn: tl.tensor, channels: tl.tensor, eps: tl.tensor, H: tl.constexpr
) -> tl.tensor:
    """A whole row's normed products with as many rows of `fn` as it has streams."""
    C: tl.constexpr = len(streams)
    copies = tl.arange(0, triton.next_power_of_2(C))
    scores, squares = tl.zeros(copies.shape, tl.float32), tl.zeros_like(streams[0])
    for mix in tl.static_range(C):
        terms = tl.zeros_like(squares)
        for copy in tl.static_range(C):
            terms += tl.load(fn + (mix * C + copy) * H + channels, channels < H, other=0.0) * streams[copy]
        scores = tl.where(copies == mix, tl.sum(terms), scores)
        squares += streams[mix] * streams[mix]
    return scores * inverse_rms(tl.sum(squares), eps, C * H)


@triton.jit(do_not_specialize=["depth", "n_out"])
def close_block_kernel(
    normed: tl.tensor,
    stagings: tl.tuple,
    values: tl.tensor,
    pre: tl.tensor,
    post: tl.tensor,
    combine: tl.tensor,
    output: tl.tensor,
    gain: tl.tensor,
    hidden: tl.tensor,
    eps: tl.tensor,
    depth: tl.tensor,
    n_out: tl.tensor,
    fn: tl.tensor,
    base: tl.tensor,
    scale: tl.tensor,
    floor: tl.tensor,
    C: tl.constexpr,
    WIDTH: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    kept = tl.program_id(0)
    row = (kept // n_out).to(tl.int64) * depth + kept % n_out
    channels = tl.arange(0, triton.next_power_of_2(WIDTH))
    streams, merged = _join(values, pre, post, combine, output, row, channels, C, WIDTH)
    if fn is not None:
        copies = tl.arange(0, triton.next_power_of_2(C))
        learned = _scores(streams, fn, channels, eps, WIDTH) * tl.load(scale)
        learned = sigmoid(learned + tl.load(base + copies, copies < C, other=0.0)) + floor
        merged = collapse(streams, learned, values.dtype.element_ty)
    scaled = tl.load(gain + channels, channels < WIDTH, other=0.0) * merged
    own = own_channels(WIDTH, RUN)
    store_own(hidden + kept.to(tl.int64) * WIDTH, channels, merged, own, WIDTH)
    store_and_stage(
        normed, scaled * inverse_rms(tl.sum(merged * merged), eps, WIDTH), own, stagings, WIDTH, RUN
    )
