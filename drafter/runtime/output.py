"""A step's results, packed as int32 planes [planes, batch, n_out] so that they need one download."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...fused.types import CANDIDATES, Drafts

_GREEDY_PLANES = 4  # two for the int64 ids, then confidences and margins


def planes(sampled: bool) -> int:
    """Sampled drafts add their candidates: int64 ids, then fp32 probabilities."""
    return _GREEDY_PLANES + sampled * 3 * CANDIDATES


def unpack_drafts(packed: Tensor) -> Drafts:
    ids = packed[:2].view(-1).view(torch.int64).view(packed.shape[1:])
    return Drafts(ids, packed[2].view(torch.float32), packed[3].view(torch.float32))


def unpack_candidates(packed: Tensor) -> tuple[Tensor, Tensor]:
    ids, probabilities = packed[_GREEDY_PLANES:].split(2 * CANDIDATES)
    shape = (*packed.shape[1:], CANDIDATES)
    return ids.view(-1).view(torch.int64).view(shape), probabilities.view(torch.float32).view(shape)


class DraftOutput:
    """A batch's drafts. It is a copy, which later calls leave alone."""

    ids: Tensor
    """int64 [batch, n_out], in the target's vocabulary."""
    confidences: Tensor
    """fp32 [batch, n_out]: the chance that a draft is accepted if the earlier ones are."""
    margins: Tensor
    """fp32 [batch, n_out]: the best logit less the second best."""
    candidate_ids: Tensor | None = None
    """int64 [batch, n_out, 32]: the tokens that each sampled draft was drawn from, best first."""
    candidate_probabilities: Tensor | None = None
    """fp32 [batch, n_out, 32]: their chances of being drawn; zero past the request's `top_k`."""

    def __init__(self, packed: Tensor, batch: int, n_out: int) -> None:
        self._packed = packed
        fields = list(unpack_drafts(packed))
        if len(packed) > _GREEDY_PLANES:
            fields += unpack_candidates(packed)
        self._fields = [field[:batch, :n_out] for field in fields]
        self.ids, self.confidences, self.margins, *candidates = self._fields
        if candidates:
            self.candidate_ids, self.candidate_probabilities = candidates

    @property
    def finite(self) -> Tensor:
        """bool [batch]. False marks a request whose logits were NaN or infinite: don't use its drafts."""
        return (self.margins + self.confidences).isfinite().all(1)

    def cpu(self) -> "DraftOutput":
        """Everything on the host, in one transfer."""
        return self if self._packed.is_cpu else DraftOutput(self._packed.cpu(), *self.ids.shape)


def join_outputs(outputs: Sequence[DraftOutput]) -> DraftOutput:
    first, batch = outputs[0], sum(len(output.ids) for output in outputs)
    shape = batch, first.ids.shape[1]
    joined = DraftOutput(first._packed.new_empty(len(first._packed), *shape), *shape)
    for field, *pieces in zip(joined._fields, *(output._fields for output in outputs), strict=True):
        field.copy_(torch.cat(pieces))
    return joined
