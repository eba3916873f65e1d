"""Expert choice. A warp routes a row."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...exl3.backends.triton.backend import own_bank
from ...exl3.backends.triton.experts.inputs import stage_slots
from ...exl3.interface import Reader
from ..shapes import check_shape
from .launching import empty, launch
from .numerics import INF

# To sort its slots, a program of a bank's first step needs every row's choices. Up to these sizes, repeating
# them in each program costs less than a launch.
_ROWS, _EXPERTS = tl.constexpr(8), 128
_TAKEN = tl.constexpr(1 - 2**31)  # below every key


def route(
    logits: Tensor,
    bias: Tensor,
    top_k: int,
    scale: float,
    bank: Reader | None = None,
    x: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    rows, experts = logits.shape
    check_shape("bias", bias, experts)
    if not 1 <= top_k <= experts:
        raise ValueError(f"cannot choose {top_k} of {experts} experts")
    weights, ours = empty(logits, rows, top_k), own_bank(bank)
    if ours and x is not None and 0 < rows <= _ROWS.value and experts <= _EXPERTS:
        if (len(x), ours.routed_experts) != (rows, experts):
            raise ValueError(
                f"{len(x)} rows for {ours.routed_experts} experts can't be routed by {rows, experts} logits"
            )
        staged = ours.new_slots(x, top_k, _ROWS.value)
        copies = empty(logits, staged.programs, rows, top_k, dtype=torch.int64)
        arguments = (logits, bias, copies, weights, float(scale))
        launch(route_and_stage_kernel, (staged.programs,), *staged, *arguments, E=experts, TOP_K=top_k)
        ours.expect(ids := copies[0], staged)
    else:
        ids = empty(logits, rows, top_k, dtype=torch.int64)
        arguments = (logits, bias, ids, weights, float(scale))
        launch(route_kernel, (rows,), *arguments, E=experts, TOP_K=top_k, num_warps=1)
    return ids, weights


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))
    # log(1 + small), with the error of the rounded sum taken back, so that a tiny `small` keeps its digits.
    total = 1.0 + small
    return tl.where(x > 0, x, 0.0) + (tl.log(total) + (small - (total - 1.0)) / total)


@triton.jit
def _route_tile(
    logits: tl.tensor,
    bias: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    scale: tl.tensor,
    first_row: tl.tensor,
    rows: tl.tensor,
    weighted_rows: tl.tensor,
    ROWS: tl.constexpr,
    E: tl.constexpr,
    TOP_K: tl.constexpr,
) -> None:
    """Every reduction is of integers, which a warp does in one instruction, and in any order alike."""
    row = first_row + tl.arange(0, ROWS)[:, None]
    experts, ranks = (
        tl.arange(0, triton.next_power_of_2(E))[None, :],
        tl.arange(0, triton.next_power_of_2(TOP_K))[None, :],
    )
    scores = tl.sqrt_rn(
        _softplus(tl.load(logits + row * E + experts, (row < rows) & (experts < E), other=0.0))
    )
    # Loaded as one row, the bias would make Triton spread every row over all the warps.
    keys = scores + tl.load(bias + experts + tl.zeros_like(row), experts < E, other=0.0)
    # NaN comes first, so that it reaches the weights. No key is -0, so these integers order as the keys do.
    keys = tl.where(keys == keys, keys, INF).to(tl.int32, bitcast=True)
    keys = tl.where(experts < E, keys ^ (keys >> 31 & 0x7FFFFFFF), _TAKEN)
    total = tl.zeros((ROWS, 1), tl.float32)
    picks, chosen = tl.zeros((ROWS, ranks.shape[1]), tl.int32), tl.zeros((ROWS, ranks.shape[1]), tl.float32)
    for rank in tl.static_range(TOP_K):
        pick = tl.min(tl.where(keys == tl.max(keys, 1, keep_dims=True), experts, E), 1, keep_dims=True)
        bits = tl.sum(tl.where(experts == pick, scores.to(tl.int32, bitcast=True), 0), 1, keep_dims=True)
        score, keys = bits.to(tl.float32, bitcast=True), tl.where(experts == pick, _TAKEN, keys)
        picks, chosen = tl.where(ranks == rank, pick, picks), tl.where(ranks == rank, score, chosen)
        total += score
    place = row * TOP_K + ranks
    tl.store(ids + place, picks.to(tl.int64), (row < rows) & (ranks < TOP_K))
    tl.store(weights + place, scale * chosen / (total + 1e-20), (row < weighted_rows) & (ranks < TOP_K))


@triton.jit
def route_kernel(
    logits: tl.tensor,
    bias: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    scale: tl.tensor,
    E: tl.constexpr,
    TOP_K: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    _route_tile(logits, bias, ids, weights, scale, row, row + 1, row + 1, 1, E, TOP_K)


@triton.jit(do_not_specialize=["rows", "top_k", "group_size", "most_groups", "counters"])
def route_and_stage_kernel(
    staging: tl.tuple,
    rows: tl.tensor,
    top_k: tl.tensor,
    group_size: tl.tensor,
    most_groups: tl.tensor,
    counters: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    logits: tl.tensor,
    bias: tl.tensor,
    copies: tl.tensor,
    weights: tl.tensor,
    scale: tl.tensor,
    E: tl.constexpr,
    TOP_K: tl.constexpr,
) -> None:
    """Each program writes and reads a copy of the ids that no other touches. The first writes the weights."""
    ids = copies + tl.program_id(0) * rows * TOP_K
    weighted_rows = tl.where(tl.program_id(0) == 0, rows, 0)
    _route_tile(logits, bias, ids, weights, scale, 0, rows, weighted_rows, _ROWS, E, TOP_K)
    tl.debug_barrier()  # this program's stores, by whichever thread, are now visible to it
    stage_slots(staging, (rows, TOP_K, group_size, most_groups, counters), x, x_stride, ids)
