"""From the target's logits at one position to its token."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.generation import logits_process

from ...client import DraftSampling
from ...protocol.arguments import whole_number
from ..verification import DraftDistribution, verify_draft
from .settings import Rule


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """How tokens are chosen. The default is greedy. Penalties come first, then temperature, top-k, top-p."""

    temperature: float = 0.0
    top_k: int = 0  # 0 keeps every token
    top_p: float = 1.0
    frequency_penalty: float = 0.0  # taken off a logit for each time its token is in the answer
    presence_penalty: float = 0.0  # taken off once
    repetition_penalty: float | None = None  # transformers' own, over the prompt too; None: the model's
    seed: int | None = None
    draft_temperature: float = 0.0  # above 0, the sidecar samples its drafts too; unused when greedy

    def __post_init__(self) -> None:
        whole_number("top_k", self.top_k, 0)
        if self.seed is not None:
            whole_number("seed", self.seed, 0)
        repetition = self.repetition_penalty
        for name, valid, rule in (
            ("temperature", 0 <= self.temperature < math.inf, "finite and at least 0"),
            ("draft_temperature", 0 <= self.draft_temperature < math.inf, "finite and at least 0"),
            ("top_p", 0 < self.top_p <= 1, "above 0 and at most 1"),
            ("frequency_penalty", math.isfinite(self.frequency_penalty), "finite"),
            ("presence_penalty", math.isfinite(self.presence_penalty), "finite"),
            ("repetition_penalty", repetition is None or 0 < repetition < math.inf, "finite and above 0"),
        ):
            if not valid:
                raise ValueError(f"{name} must be {rule}, not {getattr(self, name)}")


class Sampler:
    """One request's choice of tokens. Its randomness is keyed by position, not by round."""

    def __init__(
        self, sampling: Sampling, history_rules: Sequence[Rule], prompt: Sequence[int], prompt_index: int
    ) -> None:
        self._sampling, self.temperature = sampling, float(sampling.temperature)
        self._prompt = list(prompt)
        self._seed = np.random.SeedSequence(sampling.seed).entropy
        self._prompt_index = prompt_index
        self._history_rules = history_rules

    def draft_sampling(self, answered: int) -> DraftSampling | None:
        """A new seed each round. Discarded drafts can sway a scheduler, so their noise must not return."""
        sampling = self._sampling
        if not (sampling.temperature and sampling.draft_temperature):
            return None
        # Its key is longer than any of `choose`'s, so the drafter's noise is independent of ours.
        key = np.random.SeedSequence(self._seed, spawn_key=(self._prompt_index, answered, 1))
        seed = int(key.generate_state(1, np.uint64)[0]) >> 1
        top_k = min(sampling.top_k or DraftSampling.top_k, DraftSampling.top_k)
        return DraftSampling(temperature=sampling.draft_temperature, seed=seed, top_k=top_k)

    def choose(
        self, logits: Tensor, answer: list[int], draft: int | None, source: DraftDistribution | None = None
    ) -> int:
        """The token that follows `answer`, from its `logits` [vocab]. A draft is accepted if it equals it."""
        # -inf is how some models forbid a token. NaN, +inf and a row of nothing but -inf show in the maximum.
        if not math.isfinite(logits.max()):
            raise ValueError(
                f"the target's logits are not finite at position {len(self._prompt) + len(answer)} of prompt "
                f"{self._prompt_index + 1}; check its weights, or use a wider dtype than {logits.dtype}"
            )
        scores = self._penalise(logits.float()[None], answer)
        if self._sampling.temperature == 0:
            return int(scores.argmax())
        key = np.random.SeedSequence(self._seed, spawn_key=(self._prompt_index, len(answer)))
        generator = torch.Generator(scores.device).manual_seed(int(key.generate_state(1, np.uint64)[0]))
        return verify_draft(self._probabilities(scores), draft, source, generator)

    def _penalise(self, scores: Tensor, answer: list[int]) -> Tensor:
        sampling = self._sampling
        if self._history_rules:
            history = torch.tensor([self._prompt + answer], device=scores.device)
            for rule in self._history_rules:
                scores = rule(history, scores)
        if answer and (sampling.frequency_penalty or sampling.presence_penalty):
            counts = torch.tensor(answer, device=scores.device).bincount(minlength=scores.shape[1])
            scores = scores - sampling.frequency_penalty * counts - sampling.presence_penalty * (counts > 0)
        return scores

    def _probabilities(self, scores: Any) -> Tensor:
        sampling = self._sampling
        unused: Any = None  # the warpers don't read the history
        # With the maximum at zero, no temperature is small enough to overflow.
        scores = (scores - scores.max()) / max(sampling.temperature, torch.finfo(scores.dtype).tiny)
        if sampling.top_k:
            scores = logits_process.TopKLogitsWarper(sampling.top_k)(unused, scores)
        if sampling.top_p < 1:
            scores = logits_process.TopPLogitsWarper(sampling.top_p)(unused, scores)
        return scores[0].softmax(-1)
