"""DFlash2's selector: each row's best tokens are rescored by the draft before them."""

import torch
from torch import Tensor

from ..types import CANDIDATES, Drafts, Draw, Sampling, Selector
from .sampling import best_columns, draw


def select_drafts(
    base: Tensor,
    projected: Tensor,
    anchors: Tensor,
    selector: Selector,
    out: Drafts,
    sampling: Sampling | None = None,
) -> None:
    """Fills `out` from fp32 logits [B * n_out, V] and fp32 projected states [B * n_out, rank].

    Ties go to the lowest id, among candidates and among scores. If a row has a logit or a score that isn't
    finite, its margin is NaN and its id is still a valid one.

    A confidence is the best score's chance at temperature 1, also for a drawn draft. The drawn token's own
    chance would bias the text, since engines choose by confidence which drafts to verify.
    """
    blocks, states = (each.unflatten(0, out.ids.shape) for each in (base, projected))
    previous, draws = anchors, list[Draw]()
    for row in range(blocks.shape[1]):
        ids, scores = _scored_candidates(blocks[:, row], states[:, row], previous, selector)
        sound = scores[:, : selector.top_k].isfinite()
        scores[:, : selector.top_k] = torch.where(sound, scores[:, : selector.top_k], 0)
        order = best_columns(scores, ids)
        ids, scores = ids.gather(1, order), scores.gather(1, order)
        out.margins[:, row] = torch.where(sound.all(1), scores[:, 0] - scores[:, 1], torch.nan)
        out.confidences[:, row] = 1 / (scores - scores[:, :1]).exp().sum(1)
        if sampling:
            draws.append(draw(scores, ids, row, sampling.controls, sampling.lasts))
        out.ids[:, row] = previous = draws[-1].picks if sampling else ids[:, 0]
    if sampling:
        sampling.write(draws, out.ids)


def selector_scores(base: Tensor, projected: Tensor, previous: Tensor, selector: Selector) -> Tensor:
    """[n, V], for rows whose predecessors [n] are known. Minus infinity outside the candidates."""
    ids, scores = _scored_candidates(base, projected, previous, selector)
    return torch.full_like(base, -torch.inf).scatter_(1, ids, scores)


def _scored_candidates(
    base: Tensor, projected: Tensor, previous: Tensor, selector: Selector
) -> tuple[Tensor, Tensor]:
    """[n, CANDIDATES]. The tokens past `top_k` only fill a draw's list, and score minus infinity."""
    logits = base.nan_to_num(torch.inf, torch.inf, torch.inf)  # so that a fault is always a candidate
    ids = best_columns(logits, torch.arange(base.shape[1], device=base.device))
    query = selector.predecessors[previous].float() * projected
    scores = logits.gather(1, ids) + (selector.successors[ids].float() * query[:, None]).sum(2)
    return ids, torch.where(torch.arange(CANDIDATES, device=base.device) < selector.top_k, scores, -torch.inf)
