"""Rejection sampling of one draft. Whatever was drafted, the token has the target's distribution."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class DraftDistribution:
    """What a sampled draft was drawn from. Ids that it doesn't list had no chance."""

    ids: Tensor  # [k] int64
    probabilities: Tensor  # [k], summing to one


def verify_draft(
    target: Tensor, draft: int | None, source: DraftDistribution | None, generator: torch.Generator
) -> int:
    """Returns the token for one position, given its `target` probabilities [vocab].

    The draft is accepted if it is that token. Without a `source` the draft is a point mass, for which
    the rule (accept with chance p(draft), else draw from p without it) is the same as drawing from p
    and comparing. Done that way, the token doesn't depend on the draft, so neither the drafter nor its
    outages can change a seeded run's text.
    """
    if draft is None or source is None:
        return _draw(target, generator)
    proposed = torch.zeros_like(target)
    proposed.index_add_(0, source.ids.to(target.device), source.probabilities.to(target))
    if not proposed[draft] > 0:
        raise ValueError(f"draft {draft} has no probability in the distribution it was drawn from")
    chance = torch.rand((), generator=generator, device=target.device)
    if _accepts(chance, target[draft], proposed[draft]):
        return draft
    residual = _residual(target, proposed)
    # Only rounding can reject a draft when the two distributions are equal.
    return _draw(residual if residual.any() else target, generator)


def _accepts(chance: Tensor, target: Tensor, proposed: Tensor) -> bool:
    return bool(chance * proposed < target)


def _residual(target: Tensor, proposed: Tensor) -> Tensor:
    return (target - proposed).clamp_(min=0)


def _draw(weights: Tensor, generator: torch.Generator) -> int:
    """An exponential race. Unlike a cumulative sum, it lets rounding change the winner only at a near tie."""
    times = torch.empty_like(weights).exponential_(generator=generator)
    return int((weights / times.clamp_(min=torch.finfo(times.dtype).tiny)).argmax())
