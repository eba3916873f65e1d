"""Checks that kernels share, since they would read or write past a tensor of the wrong shape."""

from typing import NamedTuple

from torch import Tensor

from .types import Context, GroupedAttention


class AttentionSizes(NamedTuple):
    batch: int
    depth: int
    heads: int
    kv_heads: int
    head_size: int
    reach: int  # the most context rows that a block sees


def check_shape(name: str, tensor: Tensor, *shape: int) -> None:
    if tensor.shape != shape:
        raise ValueError(f"`{name}` must have shape {shape}, not {tuple(tensor.shape)}")


def check_store(kv: Tensor, layer: GroupedAttention, ring: Tensor, slots: Tensor, positions: Tensor) -> None:
    _check_ring_rows(kv, layer, ring, positions)
    check_shape("slots", slots, *positions.shape)


def attention_sizes(
    queries: Tensor, kv: Tensor, layer: GroupedAttention, ring: Tensor, context: Context, positions: Tensor
) -> AttentionSizes:
    kv_heads, head_size = _check_ring_rows(kv, layer, ring, positions)
    (rows, width), batch, window = queries.shape, context.slots.numel(), ring.shape[1]
    depth, group = rows // max(batch, 1), max(width // (kv_heads * head_size), 1)
    check_shape("queries", queries, batch * depth, group * kv_heads * head_size)
    check_shape("positions", positions, rows)
    check_shape("query gain", layer.query_norm.gain, head_size)
    for name, field in zip(context._fields, context, strict=True):
        check_shape(name, field, batch)
    reach = min(layer.sliding_window or window, window)
    return AttentionSizes(batch, depth, group * kv_heads, kv_heads, head_size, reach)


def _check_ring_rows(kv: Tensor, layer: GroupedAttention, ring: Tensor, positions: Tensor) -> tuple[int, int]:
    """Gives the KV heads and their size."""
    head_size, (slots, window, width) = 2 * layer.frequencies.numel(), ring.shape
    kv_heads = max(width // (2 * head_size), 1)
    check_shape("key gain", layer.key_norm.gain, head_size)
    check_shape("ring", ring, slots, max(window, 1), 2 * kv_heads * head_size)
    check_shape("kv", kv, positions.numel(), width)
    return kv_heads, head_size
