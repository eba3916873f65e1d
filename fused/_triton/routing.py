"""Expert choice. One warp routes one row."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._shapes import check_shape
from .launching import empty, launch
from .numerics import INF


def route(logits: Tensor, bias: Tensor, top_k: int, scale: float) -> tuple[Tensor, Tensor]:
    rows, experts = logits.shape
    check_shape("bias", bias, experts)
    if not 1 <= top_k <= experts:
        raise ValueError(f"cannot choose {top_k} of {experts} experts")
    ids, weights = empty(logits, rows, top_k, dtype=torch.int64), empty(logits, rows, top_k)
    launch(
        route_kernel, (rows,), logits, bias, ids, weights, float(scale), E=experts, TOP_K=top_k, num_warps=1
    )
    return ids, weights


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))
    # log(1 + small), with the error of the rounded sum taken back, so that a tiny `small` keeps its digits.
    total = 1.0 + small
    return tl.where(x > 0, x, 0.0) + (tl.log(total) + (small - (total - 1.0)) / total)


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
    experts = tl.arange(0, triton.next_power_of_2(E))
    free = experts < E
    scores = tl.sqrt_rn(_softplus(tl.load(logits + row * E + experts, free, other=0.0)))
    keys = scores + tl.load(bias + experts, free, other=0.0)
    keys = tl.where(keys == keys, keys, INF)  # NaN comes first, so that it reaches the weights
    ranks = tl.zeros_like(experts)
    for rank in tl.static_range(TOP_K):
        best = tl.max(tl.where(free, keys, -INF))
        picked = experts == tl.min(tl.where(free & (keys == best), experts, E))
        ranks = tl.where(picked, rank, ranks)
        free &= ~picked
    chosen = ~free & (experts < E)
    total = tl.sum(tl.where(chosen, scores, 0.0))
    tl.store(ids + row * TOP_K + ranks, experts.to(tl.int64), chosen)
    tl.store(weights + row * TOP_K + ranks, scale * scores / (total + 1e-20), chosen)
