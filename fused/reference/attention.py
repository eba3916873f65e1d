"""Block attention with sinks. One vector is key and value, for all heads."""

import torch
from torch import Tensor

from ..types import Context
from .kv import rotate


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
    """Every block row attends to its request's context and whole block; there is no causal mask.

    queries: fp32 [R, heads * D], not yet rotated. block_kv: [R, D]. ring: one stage's [slots, W, D].
    sinks: fp32 [heads]. Returns activation [R, heads * D], rotated back to the query's position.
    With a `query_eps`, each query head is first normed, with no gain.
    """
    dtype, (window, width), batch = ring.dtype, ring.shape[1:], len(context.slots)
    lasts = context.lasts[:, None]
    cell_positions = lasts - (lasts - torch.arange(window, device=ring.device)) % window
    valid = cell_positions >= context.starts[:, None]
    # Invalid cells may hold anything, and zero times NaN is NaN: masking the scores is not enough.
    keys = torch.where(valid[:, :, None], ring[context.slots], 0)
    keys = torch.cat([keys, block_kv.view(batch, -1, width)], 1).float()
    valid = torch.nn.functional.pad(valid, (0, keys.shape[1] - window), value=True)

    heads = queries.to(dtype).unflatten(1, (len(sinks), width))
    if query_eps is not None:
        heads = (heads * torch.rsqrt(heads.float().square().mean(-1, keepdim=True) + query_eps)).to(dtype)
    rotated = rotate(heads, positions, frequencies)
    scores = (rotated.float().view(batch, -1, width) @ keys.transpose(1, 2)) * width**-0.5
    scores = torch.where(valid[:, None], scores, -torch.inf)
    row_sinks = sinks.repeat(len(queries) // batch)[:, None]
    peak = torch.maximum(scores.amax(-1, keepdim=True), row_sinks)
    weights = (scores - peak).exp()
    out = (weights.to(dtype).float() @ keys) / (weights.sum(-1, keepdim=True) + (row_sinks - peak).exp())
    return rotate(out.to(dtype).view_as(rotated), -positions, frequencies).flatten(1)
