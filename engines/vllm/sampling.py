"""Tells vLLM's rejection sampler what each draft was drawn from."""

import numpy as np
import torch

from ...client import Draft
from ...protocol.arguments import MAX_TOP_K

PLANES = 2 * MAX_TOP_K  # a draft's candidates, then the bits of their float32 log-probabilities


def pack_candidates(planes: np.ndarray, ids: np.ndarray, drafts: dict[int, Draft]) -> None:
    """Fills zeroed `planes` [PLANES, R, drafts]. Padding, copies and greedy drafts were certain.

    Spare places repeat a candidate, so that writing them changes nothing.
    """
    candidates, logs = planes[:MAX_TOP_K], planes[MAX_TOP_K:].view(np.float32)
    candidates[:] = ids
    for row, draft in drafts.items():
        for step, (tokens, chances) in enumerate(
            zip(draft.candidate_ids, draft.candidate_probabilities, strict=True)
        ):
            spare = MAX_TOP_K - len(tokens)
            candidates[:, row, step] = tokens + tokens[:1] * spare
            logs[:, row, step] = np.log(chances + chances[:1] * spare)


def write_logits(
    logits: torch.Tensor, planes: torch.Tensor, slots: torch.Tensor, temperatures: torch.Tensor
) -> None:
    """`logits` [slots, drafts, vocab] are from before the temperature, which vLLM divides them by."""
    slots = slots.long()
    steps = torch.arange(logits.shape[1], device=logits.device)
    scaled = planes[MAX_TOP_K:].view(torch.float32) * temperatures[slots, None]
    logits.index_fill_(0, slots, -torch.inf)
    logits[slots[:, None], steps, planes[:MAX_TOP_K].long()] = scaled
