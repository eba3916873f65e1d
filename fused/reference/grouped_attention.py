"""The dense family's grouped-query attention.

A row of its ring is K key heads, then K value heads, unless the values are a latent within the keys.
"""

import torch
from torch import Tensor

from ..types import LOG2_E, Context, GroupedAttention, Listing, Norm
from .norms import rms_norm


def store_keys_and_values(
    kv: Tensor,
    layer: GroupedAttention,
    ring: Tensor,
    slots: Tensor,
    positions: Tensor,
    listing: Listing | None = None,
) -> None:
    """Writes fp32 kv into one layer's ring [slots, W, ring width], at each position modulo W.

    kv is [rows, K D], or twice as wide if the values have their own projection. Only
    padding rows, which name the scratch slot, may share a cell. With a `listing`, the ring is a pool
    [pages, P, ring width], and `slots` are the rows' pages.
    """
    ring[slots, positions % ring.shape[1]] = ring_rows(kv, layer, positions, ring.dtype)
    if listing:
        listing.table[listing.slots, positions // ring.shape[1] % listing.table.shape[1]] = slots.int()


def attend_grouped(
    queries: Tensor,
    kv: Tensor,
    layer: GroupedAttention,
    ring: Tensor,
    context: Context,
    positions: Tensor,
    table: Tensor | None = None,
) -> Tensor:
    """Block rows attend to their request's context and to its block, as far as `layer` lets them.

    queries: fp32 [R, heads * D], and kv as it is stored, neither normed nor rotated yet. Query head h
    reads key head h // (heads / K). Returns activation [R, heads * value size]. With a `table`, as in
    `Listing`, the ring is a pool of pages.

    Scores are in base 2 and are shifted by a whole number. That only changes a weight's exponent, so a kernel
    rounds each weight as this does, however it splits the context.
    """
    if table is not None:
        return _attend_pages(queries, kv, layer, ring, context, positions, table)
    dtype, window, batch = ring.dtype, ring.shape[1], len(context.slots)
    depth, width = len(queries) // batch, layer.head_size
    lasts = context.lasts[:, None]
    ages = (lasts - torch.arange(window, device=ring.device)) % window
    reach = layer.sliding_window - layer.window_per_row if layer.sliding_window else window
    valid = (lasts - ages >= context.starts[:, None]) & (ages < reach)
    # Invalid cells may hold anything, and zero times NaN is NaN: masking the scores is not enough.
    past = torch.where(valid[:, :, None], ring[context.slots], 0)
    rows = torch.cat([past, ring_rows(kv, layer, positions, dtype).view(batch, depth, -1)], 1).float()
    if layer.values == "latent":
        keys = rows.unflatten(2, (-1, width))
        values = keys[..., : layer.value_size]
    else:
        keys, values = rows.unflatten(2, (2, -1, width)).unbind(2)
    offsets = torch.arange(depth, device=ring.device)
    ahead = torch.cat([-1 - ages, offsets.expand(batch, -1)], 1)[:, None] - offsets[:, None]  # key less query
    seen = torch.cat([valid, valid.new_ones(batch, depth)], 1)[:, None] & (
        ahead <= (0 if layer.causal else depth)
    )
    if layer.sliding_window and layer.window_per_row:
        seen = seen & (ahead.abs() < layer.sliding_window)

    rotated = norm_and_rotate(queries, layer.query_norm, layer, positions, dtype)
    grouped = rotated.float().view(batch, depth, keys.shape[2], -1, width)
    scores = torch.einsum("bqkgd,bnkd->bqkgn", grouped, keys) * layer.score_scale
    scores = torch.where(seen[:, :, None, None], scores, -torch.inf)
    peaks = scores.amax(-1, keepdim=True).floor()
    weights = (scores - peaks).exp2().to(dtype).float()
    totals = weights.sum(-1, keepdim=True)
    if layer.sinks is not None:
        totals = totals + (layer.sinks.view(*peaks.shape[2:]) * LOG2_E - peaks).exp2()
    out = torch.einsum("bqkgn,bnkd->bqkgd", weights, values) / totals * layer.value_scale
    return out.to(dtype).reshape(len(queries), -1)


def _attend_pages(
    queries: Tensor,
    kv: Tensor,
    layer: GroupedAttention,
    pool: Tensor,
    context: Context,
    positions: Tensor,
    table: Tensor,
) -> Tensor:
    """Each request gets a ring of just its rows. That reads the host, but a whole window may not fit."""
    page_rows, depth, outs = pool.shape[1], len(queries) // len(context.slots), []
    for request, (slot, start, last) in enumerate(torch.stack(context, 1).tolist()):
        size = max(last + 1 - start, 1)
        held = last - (last - torch.arange(size, device=pool.device)) % size
        ring = pool[table[slot, held // page_rows % table.shape[1]], held % page_rows]
        own, rows = slice(request, request + 1), slice(request * depth, (request + 1) * depth)
        alone = Context(context.slots.new_zeros(1), context.starts[own], context.lasts[own])
        outs.append(attend_grouped(queries[rows], kv[rows], layer, ring[None], alone, positions[rows]))
    return torch.cat(outs)


def ring_rows(kv: Tensor, layer: GroupedAttention, positions: Tensor, dtype: torch.dtype) -> Tensor:
    keys, values = kv.chunk(2, 1) if layer.values == "own" else (kv, kv)
    keys = norm_and_rotate(keys, layer.key_norm, layer, positions, dtype)
    if layer.values == "latent":
        return keys
    if layer.value_norm:
        values = rms_norm(values.unflatten(1, (-1, layer.value_size)), layer.value_norm, dtype).flatten(1)
    return torch.cat([keys, values.to(dtype)], 1)


def norm_and_rotate(
    heads: Tensor, norm: Norm | None, layer: GroupedAttention, positions: Tensor, dtype: torch.dtype
) -> Tensor:
    """Finishes each head of queries or keys [rows, n * D]. Angles are fp32."""
    x, normed = heads.unflatten(1, (-1, layer.head_size)).to(dtype), layer.value_size
    if norm:
        x = torch.cat([rms_norm(x[..., :normed], norm, dtype), x[..., normed:]], -1)
    first, count = normed if layer.values == "latent" else 0, 2 * len(layer.frequencies)
    before, turning, after = x.float().tensor_split([first, first + count], -1)
    shape, side = ((-1, 2), -1) if layer.interleaved else ((2, -1), -2)
    real, imaginary = turning.unflatten(-1, shape).unbind(side)
    angles = positions.float()[:, None, None] * layer.frequencies
    cos, sin = angles.cos(), angles.sin()
    turned = torch.stack([real * cos - imaginary * sin, real * sin + imaginary * cos], side).flatten(-2)
    return torch.cat([before, turned, after], -1).to(dtype).flatten(1)
