"""Expert choice."""

import torch
from torch import Tensor

from ...exl3.interface import Reader


def route(
    logits: Tensor,
    bias: Tensor,
    top_k: int,
    scale: float,
    bank: Reader | None = None,
    x: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """fp32 [R, experts] to ids and fp32 weights, both [R, top_k], best expert first.

    The bias steers the choice but not the weights. Ties go to the lowest id. A row's ids are distinct
    and in range whatever its logits hold. `bank` and `x` are a hint: the call that the ids are for.
    """
    scores = torch.nn.functional.softplus(logits).sqrt()
    ids = (scores + bias).argsort(dim=1, descending=True, stable=True)[:, :top_k].contiguous()
    chosen = scores.gather(1, ids)
    return ids, scale * chosen / (chosen.sum(1, keepdim=True) + 1e-20)
