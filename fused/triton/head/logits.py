"""The multiplier and soft cap on the head's logits."""

import triton
import triton.language as tl
from torch import Tensor

from ..launching import empty, launch
from ..numerics import INF

_RUN = 2048  # tokens for each program


def scale_logits(base: Tensor, multiplier: float, cap: float) -> Tensor:
    (rows, tokens), out = base.shape, empty(base, *base.shape)
    grid = rows, triton.cdiv(tokens, _RUN)
    launch(scale_logits_kernel, grid, base, out, N=tokens, RUN=_RUN, MULTIPLIER=multiplier, CAP=cap)
    return out


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """Near zero the exponential's form cancels, and the series takes over."""
    square, decay = x * x, tl.exp(-2.0 * tl.abs(x))
    series = x + x * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
    return tl.where(square < 1 / 16, series, tl.where(x < 0, decay - 1.0, 1.0 - decay) / (1.0 + decay))


@triton.jit
def scale_logits_kernel(
    base: tl.tensor,
    out: tl.tensor,
    N: tl.constexpr,
    RUN: tl.constexpr,
    MULTIPLIER: tl.constexpr,
    CAP: tl.constexpr,
) -> None:
    first, tokens = tl.program_id(0).to(tl.int64) * N, tl.program_id(1) * RUN + tl.arange(0, RUN)
    logits = tl.load(base + first + tokens, tokens < N, other=0.0) * MULTIPLIER
    if CAP != 0:
        logits = tl.where(tl.abs(logits) < INF, _tanh(logits / CAP) * CAP, logits)
    tl.store(out + first + tokens, logits, tokens < N)
