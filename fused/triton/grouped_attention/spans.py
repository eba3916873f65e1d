"""How attention's work is split and joined.

A context is cut into spans by its length alone, and the block is one more span, the first. A program takes
one span of one KV head, for a tile of the queries that share it, and leaves at once if the context is too
short to need it. A second launch joins the spans' softmaxes.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...shapes import AttentionSizes
from ...types import LOG2_E, Context, GroupedAttention
from ..launching import empty, launch

LOWEST = tl.constexpr(-3.4028234663852886e38)  # the peak of no scores: -inf less itself would be NaN
_SHORTEST_SPAN = tl.constexpr(128)  # rows: shorter spans would write nearly as much as they read
_LOG2_E = tl.constexpr(LOG2_E)


class Softmaxes(NamedTuple):
    """The first arguments of both launches."""

    starts: Tensor
    lasts: Tensor
    peaks: Tensor  # [R * heads, parts]
    totals: Tensor
    sums: Tensor  # [R * heads, parts, value size]
    reach: int


def span_count(reach: int, most_spans: int) -> int:
    return 1 + min(triton.cdiv(reach, _SHORTEST_SPAN.value), most_spans)


def partial_softmaxes(
    ring: Tensor, context: Context, sizes: AttentionSizes, parts: int, size: int
) -> Softmaxes:
    shape = sizes.batch * sizes.depth * sizes.heads, parts
    partials = empty(ring, *shape), empty(ring, *shape), empty(ring, *shape, size)
    return Softmaxes(context.starts, context.lasts, *partials, sizes.reach)


def join(
    softmaxes: Softmaxes,
    layer: GroupedAttention,
    sizes: AttentionSizes,
    dtype: torch.dtype,
    keys: int,
    most_spans: int,
    strands: int,
) -> Tensor:
    _, parts, size = softmaxes.sums.shape
    out = empty(softmaxes.sums, sizes.batch * sizes.depth, sizes.heads * size, dtype=dtype)
    launch(
        join_spans_kernel,
        (sizes.depth * sizes.heads, sizes.batch),
        *(*softmaxes, out, layer.sinks, layer.value_scale, parts, sizes.heads),
        D=size,
        KEYS=keys,
        MOST_SPANS=most_spans,
        STRANDS=strands,
    )
    return out


@triton.jit
def load_channels(heads: tl.tensor, wanted: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """Padded with zeros for a product. Heads that are not wanted may hold NaN, so they are never read."""
    channels = tl.arange(0, max(triton.next_power_of_2(COUNT), 16))[None, :]
    return tl.load(heads[:, None] + channels, wanted[:, None] & (channels < COUNT), other=0.0)


@triton.jit
def store_channels(heads: tl.tensor, wanted: tl.tensor, x: tl.tensor, COUNT: tl.constexpr) -> None:
    channels = tl.arange(0, x.shape[1])[None, :]
    tl.store(heads[:, None] + channels, x, wanted[:, None] & (channels < COUNT))


@triton.jit
def cut(
    start: tl.tensor, last: tl.tensor, reach: tl.tensor, KEYS: tl.constexpr, MOST_SPANS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The context rows that a block sees, and how many of them make a span."""
    count = tl.maximum(tl.minimum(last - start + 1, reach), 0).to(tl.int32)
    return count, tl.maximum(tl.cdiv(count, MOST_SPANS * KEYS) * KEYS, _SHORTEST_SPAN)


@triton.jit
def span_weights(scores: tl.tensor, peak: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """A maximum may pass over a NaN score, but its weight is NaN all the same."""
    return tl.exp2(scores - peak[:, None]).to(dtype)


@triton.jit
def no_rows(QUERIES: tl.constexpr, D: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A partial softmax: each query's peak, the total of its weights, and their sum of values."""
    mixed = tl.zeros((QUERIES, max(triton.next_power_of_2(D), 16)), tl.float32)
    return tl.full((QUERIES,), LOWEST, tl.float32), tl.zeros((QUERIES,), tl.float32), mixed


@triton.jit
def merge(left: tl.tuple, right: tl.tuple) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Two partial softmaxes as one. It is elementwise, so either kernel gets the same bits from it."""
    peak = tl.maximum(left[0], right[0])
    first, second = tl.exp2(left[0] - peak), tl.exp2(right[0] - peak)
    return peak, left[1] * first + right[1] * second, left[2] * first[:, None] + right[2] * second[:, None]


@triton.jit(do_not_specialize=["reach", "parts", "heads"], do_not_specialize_on_alignment=["starts", "lasts"])
def join_spans_kernel(
    starts: tl.tensor,
    lasts: tl.tensor,
    peaks: tl.tensor,
    totals: tl.tensor,
    sums: tl.tensor,
    reach: tl.tensor,
    out: tl.tensor,
    sinks: tl.tensor,
    value_scale: tl.tensor,
    parts: tl.tensor,
    heads: tl.tensor,
    D: tl.constexpr,
    KEYS: tl.constexpr,
    MOST_SPANS: tl.constexpr,
    STRANDS: tl.constexpr,
) -> None:
    request = tl.program_id(1).to(tl.int64)
    query_head = request * tl.num_programs(0) + tl.program_id(0)
    count, length = cut(tl.load(starts + request), tl.load(lasts + request), reach, KEYS, MOST_SPANS)
    written, joined = tl.minimum(1 + tl.cdiv(count, length), parts), no_rows(STRANDS, D)
    for first in tl.static_range(0, 1 + MOST_SPANS, STRANDS):
        part = first + tl.arange(0, STRANDS)
        results, used = query_head * parts + part, part < written
        peak = tl.load(peaks + results, used, other=LOWEST)
        total = tl.load(totals + results, used, other=0.0)
        joined = merge(joined, (peak, total, load_channels(sums + results * D, used, D)))
    highest = tl.max(joined[0])
    shares = tl.exp2(joined[0] - highest)
    total, mixed = tl.sum(shares * joined[1]), tl.sum(shares[:, None] * joined[2], 0)
    if sinks is not None:
        total += tl.exp2(tl.load(sinks + tl.program_id(0) % heads) * _LOG2_E - highest)
    channels, result = tl.arange(0, mixed.shape[0]), mixed / total * value_scale
    tl.store(out + query_head * D + channels, result.to(out.dtype.element_ty), channels < D)
