"""Sampled drafts: one program a request merges the vocabulary's shortlists, and draws.

The Markov head's scan makes its own shortlists. `sample_draft` serves the other heads.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..shapes import check_shape
from ..types import CANDIDATES, Draw, SamplingControls
from .head.drawing import draw
from .head.scan import biased
from .head.shortlists import KEPT, NO_KEY, keys_of, largest, logits_and_tokens
from .launching import empty, launch
from .numerics import INF

_RUN = 2048  # tokens for each program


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
    runs = triton.cdiv(tokens, _RUN)
    shortlists = empty_shortlists(base, batch, runs)
    launch(
        shortlist_kernel,
        (batch, runs),
        *(base, bias, *shortlists, n_out, row),
        N=tokens,
        RUN=_RUN,
        BF16=dtype == torch.bfloat16,
        num_warps=4,
    )
    drawn = Draw(
        empty(base, batch, dtype=torch.int64),
        empty(base, batch, CANDIDATES, dtype=torch.int64),
        empty(base, batch, CANDIDATES),
    )
    draw_from(shortlists, _RUN, row, controls, lasts, target_ids, drawn)
    return drawn


def empty_shortlists(beside: Tensor, batch: int, programs: int) -> tuple[Tensor, Tensor]:
    """The lists, and their leaders."""
    return (
        empty(beside, batch, programs, CANDIDATES, dtype=torch.int64),
        empty(beside, batch, programs, dtype=torch.int64),
    )


def draw_from(
    shortlists: tuple[Tensor, Tensor],
    run: int,
    row: int,
    controls: SamplingControls,
    lasts: Tensor,
    target_ids: Tensor | None,
    out: Draw,
) -> None:
    """Draws block row `row` from the shortlists of programs that took runs of `run` tokens in turn.

    `out` holds that row alone, or every row along a second axis.
    """
    batch, programs = shortlists[1].shape
    for name, tensor in (*controls._asdict().items(), ("lasts", lasts)):
        check_shape(name, tensor, batch)
    check_shape("candidate_ids", out.candidate_ids, *out.picks.shape, CANDIDATES)
    check_shape("probabilities", out.probabilities, *out.picks.shape, CANDIDATES)
    launch(
        draw_kernel,
        (batch,),
        *(*shortlists, *controls, lasts, target_ids, *out, row, out.picks.shape[1:].numel()),
        PROGRAMS=programs,
        RUN=run,
        num_warps=4,
    )


@triton.jit(do_not_specialize=["n_out", "row"])
def shortlist_kernel(
    base: tl.tensor,
    bias: tl.tensor,
    lists: tl.tensor,
    leaders: tl.tensor,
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
    kept, own = largest(keys_of(logits, tokens, tokens < N, -INF)), request * tl.num_programs(1) + run
    tl.store(lists + own * KEPT + tl.arange(0, KEPT), kept)
    tl.store(leaders + own, tl.max(kept, 0))


@triton.jit(
    do_not_specialize=["row", "out_rows"],
    do_not_specialize_on_alignment=[*SamplingControls._fields, "lasts", *Draw._fields],
)
def draw_kernel(
    lists: tl.tensor,
    leaders: tl.tensor,
    seeds: tl.tensor,
    top_ks: tl.tensor,
    temperatures: tl.tensor,
    lasts: tl.tensor,
    target_ids: tl.tensor,
    picks: tl.tensor,
    candidate_ids: tl.tensor,
    probabilities: tl.tensor,
    row: tl.tensor,
    out_rows: tl.tensor,
    PROGRAMS: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    """The best KEPT tokens lie in the lists of the best KEPT leaders, so no other list is read."""
    request, ranks = tl.program_id(0).to(tl.int64), tl.arange(0, KEPT)
    if PROGRAMS > KEPT:
        programs = tl.arange(0, triton.next_power_of_2(PROGRAMS))
        leading = largest(tl.load(leaders + request * PROGRAMS + programs, programs < PROGRAMS, other=NO_KEY))
        owners, real = logits_and_tokens(leading)[1] // RUN % PROGRAMS, leading > NO_KEY + KEPT
    else:
        owners, real = ranks, ranks < PROGRAMS
    cells = lists + (request * PROGRAMS + owners[:, None]) * KEPT + ranks[None, :]
    logits, ids = logits_and_tokens(largest(tl.load(cells, real[:, None], other=NO_KEY).reshape(KEPT * KEPT)))
    if target_ids is not None:
        ids = tl.load(target_ids + ids)

    out = request * out_rows + row % out_rows
    controls, lists_out = (seeds, top_ks, temperatures, lasts), (candidate_ids, probabilities)
    tl.store(picks + out, draw(logits, ids, controls, request, row, lists_out, out))
