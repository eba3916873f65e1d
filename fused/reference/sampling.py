"""Draws a draft from its most likely tokens, with noise keyed by seed and position."""

import torch
from torch import Tensor

from ..types import CANDIDATES, Draw, SamplingControls

# SplitMix64's constants, as signed integers: Triton's and torch's int64 products wrap alike.
INCREMENT = 0x9E3779B97F4A7C15 - (1 << 64)
MULTIPLIERS = 0xBF58476D1CE4E5B9 - (1 << 64), 0x94D049BB133111EB - (1 << 64)


def sample_draft(
    base: Tensor,
    bias: Tensor,
    row: int,
    controls: SamplingControls,
    lasts: Tensor,
    target_ids: Tensor | None,
    dtype: torch.dtype,
) -> Draw:
    """Samples block row `row` of fp32 base [B, n_out, N], given its fp32 Markov bias [B, N].

    Candidates come best first, the lower id first on a tie. A logit that isn't finite counts as zero
    here; the Markov head reports it.
    """
    logits = (base[:, row].to(dtype) + bias.to(dtype)).float()
    logits = torch.where(logits.isfinite(), logits, 0)
    ids = best_columns(logits, torch.arange(logits.shape[1], device=base.device))
    return draw(logits.gather(1, ids), ids if target_ids is None else target_ids[ids], row, controls, lasts)


def best_columns(logits: Tensor, tokens: Tensor) -> Tensor:
    """[n, CANDIDATES]: best first, and on a tie the column of the lower token. No logit may be NaN."""
    bits = (logits + 0.0).view(torch.int32)  # which turns -0 into 0
    order = (bits ^ ((bits >> 31) & 0x7FFFFFFF)).long()  # integers that sort as the floats do
    return order.bitwise_left_shift_(32).sub_(tokens).topk(CANDIDATES).indices


def draw(best: Tensor, ids: Tensor, row: int, controls: SamplingControls, lasts: Tensor) -> Draw:
    """From candidates [B, CANDIDATES] whose logits fall. One of minus infinity is never drawn."""
    weights = ((best - best[:, :1]) / controls.temperatures.float()[:, None]).exp()
    allowed = torch.arange(CANDIDATES, device=ids.device) < controls.top_ks[:, None]
    weights = torch.where(allowed & (best > -torch.inf), weights, 0)
    picks = choose(ids, weights, controls.seeds, lasts + 2 + row)
    return Draw(picks, ids, weights / weights.cumsum(1).amax(1, keepdim=True))


def choose(ids: Tensor, weights: Tensor, seeds: Tensor, positions: Tensor) -> Tensor:
    """One of each row of ids [n, CANDIDATES], with chances in proportion to their weights."""
    running = weights.cumsum(1)
    passed = (running > _uniform(seeds, positions)[:, None] * running.amax(1, keepdim=True)) & (weights > 0)
    return ids.gather(1, passed.int().argmax(1, keepdim=True))[:, 0]


def _uniform(seeds: Tensor, positions: Tensor) -> Tensor:
    """fp32 in [0, 1). The seed is mixed first, so that nearby seeds share no shifted sequence."""
    return ((_mix(_mix(seeds) + positions * INCREMENT) >> 40) & 0xFFFFFF).float() / (1 << 24)


def _mix(x: Tensor) -> Tensor:
    x = (x ^ ((x >> 30) & 0x3FFFFFFFF)) * MULTIPLIERS[0]
    x = (x ^ ((x >> 27) & 0x1FFFFFFFFF)) * MULTIPLIERS[1]
    return x ^ ((x >> 31) & 0x1FFFFFFFF)
