"""What the asking rank knows of each request: its tokens, how it samples, and the drafts being verified."""

import secrets
from array import array
from collections.abc import Sequence
from itertools import takewhile
from typing import Any

from ...client import Draft, DraftSampling, Step
from ...protocol.arguments import MAX_SEED, MAX_TOP_K
from ..log.schema import DraftSource
from ..lookup import Lookup
from .rows import PADDING, Kept


class Request:
    def __init__(
        self, data: Any = None, temperature_scale: float = 0.0, lookup: bool = False, scope: str = ""
    ) -> None:
        """`data` is vLLM's NewRequestData. Drafts are sampled at its temperature times the scale.

        With a `scope`, its steps use the sidecar's prefix cache.
        """
        # Through the anchor. None once a pass has been missed.
        self.tokens = array("q", data.prefill_token_ids) if data else None
        self.offered: Sequence[int] = ()  # what the next pass verifies, ahead of any padding
        self.source: DraftSource | None = None  # of those drafts, with lookup
        self._lookup = Lookup(data.prefill_token_ids) if lookup else None
        self.scope = scope if scope and data.prompt_embeds is None else ""  # embeddings have no ids to key on
        self._media = (
            {item.mm_position.offset: item.identifier for item in data.mm_features} if scope else None
        )
        self._temperature = 0.0
        if data and temperature_scale and (sampling := data.sampling_params):
            self._temperature = sampling.temperature * temperature_scale
            self._top_k = min(sampling.top_k, MAX_TOP_K) if sampling.top_k > 0 else MAX_TOP_K
            self._seed = secrets.randbits(63) if sampling.seed is None else sampling.seed

    def advance(self, kept: Kept) -> list[int]:
        """Returns the tokens that the pass added. The target now and then agrees with the padding."""
        if kept.anchor is None:
            return []
        added = [*[*self.offered, *[PADDING] * kept.verified][: kept.accepted or 0], kept.anchor]
        if self.tokens is not None and len(self.tokens) + len(added) == kept.stop + 1:
            self.tokens.extend(added)
            if self._lookup is not None:
                self._lookup.extend(added)
        else:
            self.tokens = self._lookup = None
        return added

    def offer(self, reply: Draft, count: int, vocab_size: int) -> Draft:
        """What the next pass is to verify: the sidecar's drafts, or a copy from the text."""
        self.source = None
        if self._lookup is not None:
            self.source, ids, confidences = self._lookup.choose(reply, count)
            if self.source == "lookup":  # a prompt's placeholders may lie outside the vocabulary
                known = list(takewhile(range(vocab_size).__contains__, ids))
                reply = Draft(reply.status, known, list(confidences[: len(known)]))
        self.offered = reply.ids
        return reply

    def step(self, kept: Kept, anchor: int | None) -> Step:
        step = Step(kept.request_id, kept.taps, kept.position, anchor)
        if anchor is not None:
            step.sampling = self._sampling(kept.stop)
        return self.with_tokens(step)

    def with_tokens(self, step: Step) -> Step:
        if self.scope:
            step.tokens, step.scope, step.media = self.tokens, self.scope, self._media
        return step

    def _sampling(self, anchor_position: int) -> DraftSampling | None:
        """Each round has its own seed: noise that shaped a discarded draft must not come back."""
        if not self._temperature:
            return None
        seed = hash((self._seed, anchor_position)) & MAX_SEED
        return DraftSampling(temperature=self._temperature, seed=seed, top_k=self._top_k)
