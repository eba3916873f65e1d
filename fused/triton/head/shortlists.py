"""Shortlists: how programs that each hold part of the vocabulary hand a draw their best tokens.

A key holds a logit's bits above its negated token, so the largest key is the best token, lowest id first.
A program leaves its CANDIDATES largest keys, in any order, in lists [B, programs, CANDIDATES], and the
largest again in leaders [B, programs].
"""

import triton
import triton.language as tl

from ...types import CANDIDATES
from ..numerics import INF

KEPT = tl.constexpr(CANDIDATES)
NO_KEY = tl.constexpr(-(1 << 63) + 1)  # this and the next KEPT integers lie under every token's key


@triton.jit
def _flip_negatives(bits: tl.tensor) -> tl.tensor:
    """Between a float's bits and an integer that sorts as it does. It is its own inverse."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def key_of(logits: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """No logit may be NaN or -0."""
    order = _flip_negatives(logits.to(tl.int32, bitcast=True)).to(tl.int64)
    return (order << 32) + (0x7FFFFFFF - tokens)


@triton.jit
def keys_of(logits: tl.tensor, tokens: tl.tensor, wanted: tl.tensor, bar: tl.tensor) -> tl.tensor:
    """Of the wanted tokens whose logits reach the bar. A logit that isn't finite counts as zero."""
    logits = tl.where((tl.abs(logits) < INF) & (logits != 0), logits, 0.0)  # which also turns -0 into 0
    return tl.where(wanted & (logits >= bar), key_of(logits, tokens), NO_KEY)


@triton.jit
def logits_and_tokens(keys: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    logits = _flip_negatives((keys >> 32).to(tl.int32)).to(tl.float32, bitcast=True)
    return logits, 0x7FFFFFFF - (keys & 0x7FFFFFFF)


@triton.jit
def largest(keys: tl.tensor, COUNT: tl.constexpr = KEPT) -> tl.tensor:
    """The COUNT largest of a row of keys, in falling order, padded to a power of two."""
    ranks = tl.arange(0, triton.next_power_of_2(COUNT))
    kept = tl.full(ranks.shape, NO_KEY, tl.int64)
    for rank in range(COUNT):
        best = tl.max(keys, 0)
        kept = tl.where(ranks == rank, best, kept)
        keys = tl.where(keys == best, NO_KEY, keys)
    return kept


@triton.jit
def empty_lists(ROWS: tl.constexpr) -> tl.tensor:
    """The cells of a row differ, so that `admit` replaces one at a time."""
    return tl.full((ROWS, KEPT), NO_KEY, tl.int64) + tl.arange(0, KEPT)[None, :]


@triton.jit
def admit(kept: tl.tensor, keys: tl.tensor) -> tl.tensor:
    """Each row's KEPT largest of both. Each key that might get in takes a turn, and a screen leaves few."""
    newcomers = tl.sum((keys > tl.min(kept, 1, keep_dims=True)).to(tl.int32), 1)
    for _ in range(tl.minimum(tl.max(newcomers), KEPT)):
        best, worst = tl.max(keys, 1, keep_dims=True), tl.min(kept, 1, keep_dims=True)
        kept = tl.where((kept == worst) & (best > worst), best, kept)
        keys = tl.where(keys == best, NO_KEY, keys)
    return kept


@triton.jit
def candidates_bar(floors: tl.tensor) -> tl.tensor:
    """Each row's KEPT-th highest floor, rounded down to bf16, or -inf. Bisection finds a bit a turn."""
    order = _flip_negatives(floors.to(tl.int32, bitcast=True)) >> 16
    bar = tl.full((floors.shape[0],), -(1 << 15), tl.int32)
    for bit in range(16):
        trial = bar + ((1 << 15) >> bit)
        reaching = tl.sum(tl.where(order >= trial[:, None], 1.0, 0.0), 1)  # integers would use the stack
        bar = tl.where(reaching >= KEPT, trial, bar)
    lowest = _flip_negatives(bar << 16).to(tl.float32, bitcast=True)  # a NaN, if under -inf
    return tl.where(lowest > -INF, lowest, -INF)
