"""One draw from a row's candidates, with noise keyed by seed and position."""

import triton
import triton.language as tl

from ...reference.sampling import INCREMENT, MULTIPLIERS
from ..numerics import INF
from .shortlists import KEPT

_INCREMENT = tl.constexpr(INCREMENT)
_FIRST_MULTIPLIER, _SECOND_MULTIPLIER = map(tl.constexpr, MULTIPLIERS)


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ ((x >> 30) & 0x3FFFFFFFF)) * _FIRST_MULTIPLIER
    x = (x ^ ((x >> 27) & 0x1FFFFFFFFF)) * _SECOND_MULTIPLIER
    return x ^ ((x >> 31) & 0x1FFFFFFFF)


@triton.jit
def draw(
    logits: tl.tensor,
    ids: tl.tensor,
    controls: tl.tuple,
    request: tl.tensor,
    row: tl.tensor,
    lists: tl.tuple,
    out: tl.tensor,
) -> tl.tensor:
    """Gives one of ids [KEPT], whose logits fall, and stores them and their chances as list `out`."""
    seeds, top_ks, temperatures, lasts = controls
    candidate_ids, probabilities = lists
    ranks = tl.arange(0, KEPT)
    weights = tl.exp((logits - tl.max(logits, 0)) / tl.load(temperatures + request).to(tl.float32))
    weights = tl.where((ranks < tl.load(top_ks + request)) & (logits > -INF), weights, 0.0)
    running = tl.cumsum(weights, 0)
    total = tl.max(running, 0)
    noise = _mix(_mix(tl.load(seeds + request)) + (tl.load(lasts + request) + 2 + row) * _INCREMENT)
    uniform = ((noise >> 40) & 0xFFFFFF).to(tl.float32) * (1.0 / (1 << 24))
    chosen = tl.min(tl.where((running > uniform * total) & (weights > 0), ranks, KEPT), 0) % KEPT
    tl.store(candidate_ids + out * KEPT + ranks, ids)
    tl.store(probabilities + out * KEPT + ranks, weights / total)
    return tl.sum(tl.where(ranks == chosen, ids, 0), 0)
