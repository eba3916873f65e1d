"""The dense family's ops on the CPU. Their C++ sources are in csrc/."""

import torch
from torch import Tensor

from ...exl3.backends.native.tiers import find_tier
from ...exl3.launch import launch_native
from ..shapes import attention_sizes, check_store
from ..types import Context, GroupedAttention, Listing, Norm
from . import _dense

_TIER = find_tier()
_ABSENT = torch.empty(0, dtype=torch.float32, device="cpu")  # its address is null
_NO_NORM = Norm(_ABSENT, 0.0)


def store_keys_and_values(
    kv: Tensor,
    layer: GroupedAttention,
    ring: Tensor,
    slots: Tensor,
    positions: Tensor,
    listing: Listing | None = None,
) -> None:
    check_store(kv, layer, ring, slots, positions, listing)
    table, owners = listing or (None, slots)
    tensors = *_readable(torch.float32, kv), *_readable(torch.int64, slots, positions, owners)
    launch_native("store_keys_and_values", _store, *_ring(ring, table, layer), tensors)


def attend_grouped(
    queries: Tensor,
    kv: Tensor,
    layer: GroupedAttention,
    ring: Tensor,
    context: Context,
    positions: Tensor,
    table: Tensor | None = None,
) -> Tensor:
    sizes = attention_sizes(queries, kv, layer, ring, context, positions, table)
    out = ring.new_empty(len(queries), sizes.heads * layer.value_size)
    norm, sinks = layer.query_norm or _NO_NORM, _ABSENT if layer.sinks is None else layer.sinks
    floats = _readable(torch.float32, queries, kv, norm.gain, sinks)
    tensors = *floats, *_readable(torch.int64, *context, positions), out
    counts = sizes.batch, sizes.depth, sizes.heads, sizes.reach, sizes.rows_ahead, sizes.row_window
    settings = *counts, norm.eps, layer.score_scale, layer.value_scale
    launch_native("attend_grouped", _attend, *_ring(ring, table, layer), tensors, settings)
    return out


def _readable(dtype: torch.dtype, *tensors: Tensor) -> tuple[Tensor, ...]:
    for tensor in tensors:
        if tensor.dtype != dtype or not tensor.is_cpu:
            raise ValueError(f"expected {dtype} on the CPU, not {tensor.dtype} on {tensor.device}")
    return tuple(tensor.contiguous() for tensor in tensors)


def _ring(
    ring: Tensor, table: Tensor | None, layer: GroupedAttention
) -> tuple[tuple[Tensor, ...], tuple[float, ...]]:
    if ring.dtype not in (torch.float32, torch.bfloat16) or not (ring.is_cpu and ring.is_contiguous()):
        raise ValueError("the ring must be contiguous, on the CPU, and float32 or bfloat16")
    if table is not None and not (table.is_cpu and table.is_contiguous()):
        raise ValueError("the table must be contiguous, and on the CPU")
    table, listed = (_ABSENT, (0, 0)) if table is None else (table, table.shape)
    (slots, window, width), keys, values = ring.shape, layer.key_norm, layer.value_norm or _NO_NORM
    heads = width // layer.ring_channels, layer.head_size, layer.value_size, len(layer.frequencies)
    flags = ring.dtype == torch.bfloat16, layer.interleaved, layer.values == "own"
    weights = _readable(torch.float32, keys.gain, values.gain, layer.frequencies)
    return (ring, table, *weights), (slots, window, *listed, *heads, *flags, keys.eps, values.eps)


def _fields(tensors: tuple[Tensor, ...], settings: tuple[float, ...]) -> tuple[float, ...]:
    return *map(Tensor.data_ptr, tensors), *settings


def _store(ring: tuple[Tensor, ...], sizes: tuple[float, ...], tensors: tuple[Tensor, ...]) -> None:
    _dense.store_keys_and_values(_fields(ring, sizes), *_fields(tensors, (len(tensors[0]),)))


def _attend(
    ring: tuple[Tensor, ...],
    sizes: tuple[float, ...],
    tensors: tuple[Tensor, ...],
    settings: tuple[float, ...],
) -> None:
    _dense.attend(_TIER.where(), _fields(ring, sizes), *_fields(tensors, settings))
