"""The sequential Markov head, with confidences and margins."""

import logging

import torch
from torch import Tensor

from ...exl3.interface import Backend
from ..types import Drafts, Draw, MarkovWeights, Sampling
from .sampling import sample_draft

_log = logging.getLogger(__name__)


class MarkovHead:
    """See the protocol of the same name. The projection runs on the matrix back end."""

    cache_nbytes = 0

    def __init__(
        self, weights: MarkovWeights, backend: Backend, device: torch.device, dtype: torch.dtype
    ) -> None:
        if weights.cached_tokens:
            _log.warning("the Markov row cache is not used: only the Triton kernels can skip a cached row")
        self._dtype = dtype
        self._embedding = weights.embedding.to(device)
        self._project = backend.linear([weights.projection])
        self._confidence = weights.confidence_with_bias().to(device)
        self.target_ids = None if weights.target_ids is None else weights.target_ids.to(device)

    @property
    def nbytes(self) -> int:
        tensors = (self._embedding, self._confidence, self.target_ids)
        return self._project.nbytes + sum(tensor.nbytes for tensor in tensors if tensor is not None)

    def bias(self, tokens: Tensor) -> Tensor:
        return self._project(self._embedding[tokens].to(self._dtype))

    def __call__(
        self, base: Tensor, hidden: Tensor, anchors: Tensor, out: Drafts, sampling: Sampling | None = None
    ) -> None:
        if sampling is None:
            self._pick(base, hidden, anchors, out)
            return
        blocks, tokens, draws = base.unflatten(0, out.ids.shape), [anchors], list[Draw]()
        for row in range(blocks.shape[1]):
            noise = row, sampling.controls, sampling.lasts
            draws.append(sample_draft(blocks, self.bias(tokens[-1]), *noise, self.target_ids, self._dtype))
            tokens.append(draws[-1].picks)
        # With every row's predecessor known, one greedy position over all rows gives confidences and margins.
        rows = Drafts(*(field.view(-1, 1) for field in out))
        self._pick(base, hidden, torch.stack(tokens[:-1], 1).flatten(), rows)
        sampling.write(draws, out.ids)

    def _pick(self, base: Tensor, hidden: Tensor, anchors: Tensor, out: Drafts) -> None:
        base = base.unflatten(0, out.ids.shape).to(self._dtype)
        hidden = hidden.unflatten(0, out.ids.shape)
        previous = anchors
        for row in range(base.shape[1]):
            features = torch.cat([hidden[:, row], self._embedding[previous].to(self._dtype)], 1)
            score = (features.float() * self._confidence[:-1]).sum(1) + self._confidence[-1]
            out.confidences[:, row] = score.sigmoid()
            logits = (base[:, row] + self.bias(previous).to(self._dtype)).float()
            picks, out.margins[:, row] = picks_and_margins(logits)
            previous = picks if self.target_ids is None else self.target_ids[picks]
            out.ids[:, row] = previous


def picks_and_margins(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Along the last axis; a non-finite logit gives a NaN margin. The best logits are overwritten."""
    best, picks = logits.max(-1, keepdim=True)
    finite = (best - logits.amin(-1, keepdim=True)).isfinite()
    runner_up = logits.scatter_(-1, picks, -torch.inf).amax(-1, keepdim=True)
    return picks[..., 0], torch.where(finite, best - runner_up, torch.nan)[..., 0]
