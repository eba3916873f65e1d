"""DFlash2's selector, in three launches for a block of any depth.

Candidates don't depend on earlier drafts, so all rows find theirs at once. The first launch reads the logits
and keeps each run's best. A row's best K tokens lie in its K best runs, so the second reads only those again.
In the third, a program for each request walks down its block.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...shapes import check_shape
from ...types import CANDIDATES, Drafts, Sampling, SamplingControls, Selector
from ..launching import empty, launch
from ..numerics import INF
from .drawing import draw
from .scan import best_of, load_factors
from .shortlists import KEPT, NO_KEY, key_of, largest, logits_and_tokens

_MOST_RUNS = 2048  # a program holds a key for each; a larger vocabulary has longer runs
_LEAST_RUN = 128  # tokens
_TOKENS_PER_PROGRAM = 4096
_RANKS_AT_ONCE = 256


def select_drafts(
    base: Tensor,
    projected: Tensor,
    anchors: Tensor,
    selector: Selector,
    out: Drafts,
    sampling: Sampling | None = None,
) -> None:
    (batch, n_out), (tokens, rank) = out.ids.shape, selector.successors.shape
    rows = batch * n_out
    check_shape("base", base, rows, tokens)
    check_shape("projected", projected, rows, rank)
    check_shape("anchors", anchors, batch)
    check_shape("predecessors", selector.predecessors, tokens, rank)
    check_shape("confidences", out.confidences, batch, n_out)
    check_shape("margins", out.margins, batch, n_out)
    drawing: tuple[Tensor | None, ...] = (None,) * 6
    if sampling:
        for name, tensor in (*sampling.controls._asdict().items(), ("lasts", sampling.lasts)):
            check_shape(name, tensor, batch)
        check_shape("candidate_ids", sampling.candidate_ids, batch, n_out, CANDIDATES)
        check_shape("probabilities", sampling.probabilities, batch, n_out, CANDIDATES)
        drawing = *sampling.controls, sampling.lasts, sampling.candidate_ids, sampling.probabilities

    run = max(triton.next_power_of_2(tokens) // _MOST_RUNS, _LEAST_RUN)
    runs, runs_per_program = triton.cdiv(tokens, run), max(_TOKENS_PER_PROGRAM // run, 1)
    count = CANDIDATES if sampling else selector.top_k  # a draw's list is always full of distinct tokens
    leaders, lists = (empty(base, rows, width, dtype=torch.int64) for width in (runs, count))
    sizes = {"N": tokens, "RUN": run, "RUNS": runs}
    grid = rows, triton.cdiv(runs, runs_per_program)
    launch(run_leaders_kernel, grid, base, leaders, **sizes, OWN_RUNS=runs_per_program, num_warps=4)
    launch(candidates_kernel, (rows,), base, leaders, lists, **sizes, COUNT=count, num_warps=8)
    launch(
        select_kernel,
        (batch,),
        *(lists, projected, anchors, selector.predecessors, selector.successors, *out, *drawing, n_out),
        COUNT=count,
        TOP_K=selector.top_k,
        RANK=rank,
        PIECE=min(triton.next_power_of_2(rank), _RANKS_AT_ONCE),
        num_warps=4,
    )


@triton.jit
def _load_logits(base: tl.tensor, tokens: tl.tensor, wanted: tl.tensor, N: tl.constexpr) -> tl.tensor:
    """Of this program's row. One that isn't finite counts as +inf, so that it is always a candidate."""
    logits = tl.load(base + tl.program_id(0).to(tl.int64) * N + tokens, wanted, other=0.0)
    logits = tl.where(tl.abs(logits) < INF, tl.where(logits != 0, logits, 0.0), INF)
    return tl.where(wanted, logits, -INF)


@triton.jit
def run_leaders_kernel(
    base: tl.tensor,
    leaders: tl.tensor,
    N: tl.constexpr,
    RUN: tl.constexpr,
    RUNS: tl.constexpr,
    OWN_RUNS: tl.constexpr,
) -> None:
    runs = tl.program_id(1) * OWN_RUNS + tl.arange(0, OWN_RUNS)
    tokens = runs[:, None] * RUN + tl.arange(0, RUN)[None, :]
    best, token = best_of(_load_logits(base, tokens, tokens < N, N), tokens)
    tl.store(leaders + tl.program_id(0).to(tl.int64) * RUNS + runs, key_of(best, token), runs < RUNS)


@triton.jit
def candidates_kernel(
    base: tl.tensor,
    leaders: tl.tensor,
    lists: tl.tensor,
    N: tl.constexpr,
    RUN: tl.constexpr,
    RUNS: tl.constexpr,
    COUNT: tl.constexpr,
) -> None:
    row, runs = tl.program_id(0).to(tl.int64), tl.arange(0, triton.next_power_of_2(RUNS))
    leading = largest(tl.load(leaders + row * RUNS + runs, runs < RUNS, other=NO_KEY), COUNT)
    firsts = tl.where(leading > NO_KEY, logits_and_tokens(leading)[1] // RUN * RUN, N).to(tl.int32)
    tokens = firsts[:, None] + tl.arange(0, RUN)[None, :]
    keys = tl.where(tokens < N, key_of(_load_logits(base, tokens, tokens < N, N), tokens), NO_KEY)
    ranks = tl.arange(0, leading.shape[0])
    tl.store(lists + row * COUNT + ranks, largest(keys.reshape(keys.numel), COUNT), ranks < COUNT)


@triton.jit
def _sorted(keys: tl.tensor) -> tl.tensor:
    """KEPT distinct keys, in falling order."""
    places = tl.sum(tl.where(keys[None, :] > keys[:, None], 1.0, 0.0), 1)  # integers would use the stack
    return tl.max(tl.where(places[None, :] == tl.arange(0, KEPT)[:, None], keys[None, :], NO_KEY), 1)


@triton.jit(
    do_not_specialize=["n_out"],
    do_not_specialize_on_alignment=[
        "anchors",
        *Drafts._fields,
        *SamplingControls._fields,
        *Sampling._fields[1:],
    ],
)
def select_kernel(
    lists: tl.tensor,
    projected: tl.tensor,
    anchors: tl.tensor,
    predecessors: tl.tensor,
    successors: tl.tensor,
    ids: tl.tensor,
    confidences: tl.tensor,
    margins: tl.tensor,
    seeds: tl.tensor,
    top_ks: tl.tensor,
    temperatures: tl.tensor,
    lasts: tl.tensor,
    candidate_ids: tl.tensor,
    probabilities: tl.tensor,
    n_out: tl.tensor,
    COUNT: tl.constexpr,
    TOP_K: tl.constexpr,
    RANK: tl.constexpr,
    PIECE: tl.constexpr,
) -> None:
    """Greedy and sampled rounds hold KEPT places alike, so that their sums have the same order."""
    request, places = tl.program_id(0).to(tl.int64), tl.arange(0, KEPT)
    previous, scored = tl.load(anchors + request), places < TOP_K
    for position in range(n_out):
        row = request * n_out + position
        logits, tokens = logits_and_tokens(tl.load(lists + row * COUNT + places, places < COUNT, other=0))
        bias = tl.zeros((KEPT,), tl.float32)
        for first in range(0, RANK, PIECE):
            ranks = first + tl.arange(0, PIECE)
            query = tl.load(predecessors + previous * RANK + ranks, ranks < RANK, other=0.0).to(tl.float32)
            query *= tl.load(projected + row * RANK + ranks, ranks < RANK, other=0.0)
            bias += tl.sum(load_factors(successors, tokens, scored, ranks, RANK).to(tl.float32) * query, 1)
        scores = logits + bias
        sound = tl.abs(scores) < INF
        failed = tl.max((scored & ~sound).to(tl.int32), 0) > 0
        scores = tl.where(scored, tl.where(sound & (scores != 0), scores, 0.0), -INF)

        keys = key_of(scores, tokens)
        leader = tl.max(keys, 0)
        best, previous = logits_and_tokens(leader)
        second = tl.max(tl.where(keys == leader, -INF, scores), 0)
        tl.store(margins + row, tl.where(failed, float("nan"), best - second))
        # Whole numbers sum alike in any order. A weight is at most 1, and KEPT of them fit 62 bits.
        total = tl.sum((tl.exp(scores - best) * 2.0**56).to(tl.int64), 0)
        tl.store(confidences + row, 2.0**56 / total.to(tl.float32))
        if seeds is not None:
            scores, tokens = logits_and_tokens(_sorted(keys))
            controls = seeds, top_ks, temperatures, lasts
            previous = draw(scores, tokens, controls, request, position, (candidate_ids, probabilities), row)
        tl.store(ids + row, previous)
