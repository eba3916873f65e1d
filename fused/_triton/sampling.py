"""Sampled drafts: each run of the vocabulary gives its best tokens, then one program merges and draws.

A key holds a logit's bits above its negated token, so the largest key is the best token, lowest id first.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._reference.sampling import INCREMENT, MULTIPLIERS
from .._shapes import check_shape
from .._types import CANDIDATES, Draw, SamplingControls
from .launching import empty, launch
from .numerics import INF
from .scan import biased

_RUN = 2048  # tokens for each program
_NO_KEY = tl.constexpr(-(1 << 63) + 1)
_KEPT = tl.constexpr(CANDIDATES)
_INCREMENT = tl.constexpr(INCREMENT)
_FIRST_MULTIPLIER, _SECOND_MULTIPLIER = map(tl.constexpr, MULTIPLIERS)


def sample_draft(
    base: Tensor,
    bias: Tensor,
    row: int,
    controls: SamplingControls,
    lasts: Tensor,
    target_ids: Tensor | None,
    dtype: torch.dtype,
) -> Draw:
    batch, n_out, tokens = base.shape
    check_shape("bias", bias, batch, tokens)
    for name, tensor in (*controls._asdict().items(), ("lasts", lasts)):
        check_shape(name, tensor, batch)
    runs = triton.cdiv(tokens, _RUN)
    keys = empty(base, batch, runs * CANDIDATES, dtype=torch.int64)
    launch(
        shortlist_kernel,
        (batch, runs),
        *(base, bias, keys, n_out, row),
        N=tokens,
        RUN=_RUN,
        BF16=dtype == torch.bfloat16,
        num_warps=4,
    )
    draw = Draw(
        empty(base, batch, dtype=torch.int64),
        empty(base, batch, CANDIDATES, dtype=torch.int64),
        empty(base, batch, CANDIDATES),
    )
    launch(
        draw_kernel, (batch,), keys, *controls, lasts, target_ids, *draw, row, KEYS=keys.shape[1], num_warps=4
    )
    return draw


@triton.jit
def _largest(keys: tl.tensor) -> tl.tensor:
    """The largest keys, in falling order."""
    ranks, kept = tl.arange(0, _KEPT), tl.zeros((_KEPT,), tl.int64)
    for rank in range(_KEPT):
        best = tl.max(keys, 0)
        kept = tl.where(ranks == rank, best, kept)
        keys = tl.where(keys == best, _NO_KEY, keys)
    return kept


@triton.jit
def _flip_negatives(bits: tl.tensor) -> tl.tensor:
    """Between a float's bits and an integer that sorts as it does. It is its own inverse."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ ((x >> 30) & 0x3FFFFFFFF)) * _FIRST_MULTIPLIER
    x = (x ^ ((x >> 27) & 0x1FFFFFFFFF)) * _SECOND_MULTIPLIER
    return x ^ ((x >> 31) & 0x1FFFFFFFF)


@triton.jit(do_not_specialize=["n_out", "row"])
def shortlist_kernel(
    base: tl.tensor,
    bias: tl.tensor,
    keys: tl.tensor,
    n_out: tl.tensor,
    row: tl.tensor,
    N: tl.constexpr,
    RUN: tl.constexpr,
    BF16: tl.constexpr,
) -> None:
    request, run = tl.program_id(0).to(tl.int64), tl.program_id(1)
    tokens = run * RUN + tl.arange(0, RUN)
    logits = biased(
        tl.load(base + (request * n_out + row) * N + tokens, tokens < N, other=0.0),
        tl.load(bias + request * N + tokens, tokens < N, other=0.0),
        tl.bfloat16 if BF16 else tl.float32,
    )
    usable = (tl.abs(logits) < INF) & (logits != 0)
    order = _flip_negatives(tl.where(usable, logits.to(tl.int32, bitcast=True), 0)).to(tl.int64)
    kept = _largest(tl.where(tokens < N, (order << 32) + (0x7FFFFFFF - tokens), _NO_KEY))
    tl.store(keys + (request * tl.num_programs(1) + run) * _KEPT + tl.arange(0, _KEPT), kept)


@triton.jit(do_not_specialize=["row"])
def draw_kernel(
    keys: tl.tensor,
    seeds: tl.tensor,
    top_ks: tl.tensor,
    temperatures: tl.tensor,
    lasts: tl.tensor,
    target_ids: tl.tensor,
    picks: tl.tensor,
    candidate_ids: tl.tensor,
    probabilities: tl.tensor,
    row: tl.tensor,
    KEYS: tl.constexpr,
) -> None:
    request, ranks = tl.program_id(0).to(tl.int64), tl.arange(0, _KEPT)
    cells = tl.arange(0, triton.next_power_of_2(KEYS))
    kept = _largest(tl.load(keys + request * KEYS + cells, cells < KEYS, other=_NO_KEY))
    logits = _flip_negatives((kept >> 32).to(tl.int32)).to(tl.float32, bitcast=True)
    ids = 0x7FFFFFFF - (kept & 0x7FFFFFFF)
    if target_ids is not None:
        ids = tl.load(target_ids + ids)

    weights = tl.exp((logits - tl.max(logits, 0)) / tl.load(temperatures + request).to(tl.float32))
    weights = tl.where(ranks < tl.load(top_ks + request), weights, 0.0)
    running = tl.cumsum(weights, 0)
    total = tl.max(running, 0)
    noise = _mix(_mix(tl.load(seeds + request)) + (tl.load(lasts + request) + 2 + row) * _INCREMENT)
    uniform = ((noise >> 40) & 0xFFFFFF).to(tl.float32) * (1.0 / (1 << 24))
    chosen = tl.min(tl.where((running > uniform * total) & (weights > 0), ranks, _KEPT), 0) % _KEPT
    tl.store(picks + request, tl.sum(tl.where(ranks == chosen, ids, 0), 0))
    tl.store(candidate_ids + request * _KEPT + ranks, ids)
    tl.store(probabilities + request * _KEPT + ranks, weights / total)
