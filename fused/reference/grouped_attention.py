"""The dense family's grouped-query attention. A row of its ring is K key heads, then K value heads."""

import math

import torch
from torch import Tensor

from ..types import Context, GroupedAttention, Norm
from .norms import rms_norm


def store_keys_and_values(
    kv: Tensor, layer: GroupedAttention, ring: Tensor, slots: Tensor, positions: Tensor
) -> None:
    """Writes fp32 kv [rows, 2 K D] into one layer's ring [slots, W, 2 K D], at each position modulo W.

    Only padding rows, which name the scratch slot, may share a cell.
    """
    ring[slots, positions % ring.shape[1]] = ring_rows(kv, layer, positions, ring.dtype)


def attend_grouped(
    queries: Tensor, kv: Tensor, layer: GroupedAttention, ring: Tensor, context: Context, positions: Tensor
) -> Tensor:
    """Block rows attend to their request's context and to its block, as far as `layer` lets them.

    queries: fp32 [R, heads * D], and kv: fp32 [R, 2 K D], neither normed nor rotated yet. Query head h
    reads key head h // (heads / K). Returns activation [R, heads * D].

    Scores are in base 2 and are shifted by a whole number. That only changes a weight's exponent, so a kernel
    rounds each weight as this does, however it splits the context.
    """
    dtype, window, batch = ring.dtype, ring.shape[1], len(context.slots)
    depth, width = len(queries) // batch, len(layer.key_norm.gain)
    lasts = context.lasts[:, None]
    ages = (lasts - torch.arange(window, device=ring.device)) % window
    valid = (lasts - ages >= context.starts[:, None]) & (ages < (layer.sliding_window or window))
    # Invalid cells may hold anything, and zero times NaN is NaN: masking the scores is not enough.
    past = torch.where(valid[:, :, None], ring[context.slots], 0)
    rows = torch.cat([past, ring_rows(kv, layer, positions, dtype).view(batch, depth, -1)], 1).float()
    keys, values = rows.view(batch, window + depth, 2, -1, width).unbind(2)
    in_block = torch.ones(depth, depth, dtype=torch.bool, device=ring.device)
    in_block = in_block.tril() if layer.causal else in_block
    seen = torch.cat([valid[:, None].expand(-1, depth, -1), in_block.expand(batch, -1, -1)], 2)

    rotated = norm_and_rotate(queries, layer.query_norm, layer.frequencies, positions, dtype)
    grouped = rotated.float().view(batch, depth, keys.shape[2], -1, width)
    scores = torch.einsum("bqkgd,bnkd->bqkgn", grouped, keys) * score_scale(width)
    scores = torch.where(seen[:, :, None, None], scores, -torch.inf)
    weights = (scores - scores.amax(-1, keepdim=True).floor()).exp2().to(dtype).float()
    out = torch.einsum("bqkgn,bnkd->bqkgd", weights, values) / weights.sum(-1, keepdim=True)
    return out.to(dtype).reshape(queries.shape)


def score_scale(head_size: int) -> float:
    return math.log2(math.e) / math.sqrt(head_size)


def ring_rows(kv: Tensor, layer: GroupedAttention, positions: Tensor, dtype: torch.dtype) -> Tensor:
    keys, values = kv.chunk(2, 1)
    return torch.cat(
        [norm_and_rotate(keys, layer.key_norm, layer.frequencies, positions, dtype), values.to(dtype)], 1
    )


def norm_and_rotate(
    heads: Tensor, norm: Norm, frequencies: Tensor, positions: Tensor, dtype: torch.dtype
) -> Tensor:
    """Norms each head of [rows, n * D], and rotates channel j with channel j + D / 2. Angles are fp32."""
    normed = rms_norm(heads.unflatten(1, (-1, len(norm.gain))), norm, dtype)
    angles = positions.float()[:, None, None] * frequencies
    cos, sin = angles.cos(), angles.sin()
    real, imaginary = normed.float().chunk(2, -1)
    return torch.cat([real * cos - imaginary * sin, real * sin + imaginary * cos], -1).to(dtype).flatten(1)
