"""Checks that kernels share, since they would read or write past a tensor of the wrong shape."""

from typing import NamedTuple

import torch
from torch import Tensor

from .types import Context, GroupedAttention, Listing

_NO_WINDOW = 1 << 30  # beyond any ring, and far from int32's limits


class AttentionSizes(NamedTuple):
    batch: int
    depth: int
    heads: int
    kv_heads: int
    window: int  # a slot's cells, in its ring or in its pages
    reach: int  # the most context rows that a block sees
    rows_ahead: int  # how many later block rows a row sees
    row_window: int  # a row sees no key this far before it


def check_shape(name: str, tensor: Tensor, *shape: int) -> None:
    if tensor.shape != shape:
        raise ValueError(f"`{name}` must have shape {shape}, not {tuple(tensor.shape)}")


def check_store(
    kv: Tensor,
    layer: GroupedAttention,
    ring: Tensor,
    slots: Tensor,
    positions: Tensor,
    listing: Listing | None,
) -> None:
    _check_ring_rows(kv, layer, ring, positions)
    check_shape("slots", slots, *positions.shape)
    if listing:
        _window(ring, listing.table)
        check_shape("listed slots", listing.slots, *positions.shape)


def attention_sizes(
    queries: Tensor,
    kv: Tensor,
    layer: GroupedAttention,
    ring: Tensor,
    context: Context,
    positions: Tensor,
    table: Tensor | None,
) -> AttentionSizes:
    kv_heads, head_size = _check_ring_rows(kv, layer, ring, positions), layer.head_size
    (rows, width), batch, window = queries.shape, context.slots.numel(), _window(ring, table)
    depth, group = rows // max(batch, 1), max(width // (kv_heads * head_size), 1)
    check_shape("queries", queries, batch * depth, group * kv_heads * head_size)
    check_shape("positions", positions, rows)
    if layer.query_norm:
        check_shape("query gain", layer.query_norm.gain, layer.value_size)
    if layer.sinks is not None:
        check_shape("sinks", layer.sinks, group * kv_heads)
    for name, field in zip(context._fields, context, strict=True):
        check_shape(name, field, batch)
    sliding = min(layer.sliding_window or _NO_WINDOW, _NO_WINDOW)
    row_window = sliding if layer.window_per_row else _NO_WINDOW
    reach, rows_ahead = (
        min(sliding, row_window - 1, window),
        0 if layer.causal else min(depth, row_window - 1),
    )
    return AttentionSizes(batch, depth, group * kv_heads, kv_heads, window, reach, rows_ahead, row_window)


def _window(ring: Tensor, table: Tensor | None) -> int:
    if table is None:
        return ring.shape[1]
    if table.dtype != torch.int32 or table.ndim != 2 or not table.numel():
        raise ValueError(f"`table` must be int32 [slots, entries], not {table.dtype} {tuple(table.shape)}")
    return table.shape[1] * ring.shape[1]


def _check_ring_rows(kv: Tensor, layer: GroupedAttention, ring: Tensor, positions: Tensor) -> int:
    """Gives the number of KV heads."""
    (slots, window, width), pairs = ring.shape, layer.frequencies.numel()
    kv_heads = max(width // layer.ring_channels, 1)
    check_shape("key gain", layer.key_norm.gain, layer.value_size)
    check_shape("frequencies", layer.frequencies, min(max(pairs, 1), layer.head_size // 2))
    if layer.value_norm:
        check_shape("value gain", layer.value_norm.gain, layer.value_size)
    check_shape("ring", ring, slots, max(window, 1), kv_heads * layer.ring_channels)
    check_shape("kv", kv, positions.numel(), width // 2 if layer.values == "keys" else width)
    return kv_heads
