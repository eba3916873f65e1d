"""One prompt's state from its prefill to its last token."""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Tensor

from ..log.records import Reply
from ..lookup import Lookup
from ..verification import DraftDistribution
from .cache import RequestCache
from .results import Completion
from .sampling import Sampler
from .stops import Stops
from .text import TextStream


@dataclass(kw_only=True, eq=False)
class Request:
    prompt_index: int
    prompt: list[int]
    source: str = ""
    max_new_tokens: int
    stops: Stops
    sampler: Sampler
    cache: RequestCache
    text: TextStream
    completion: Completion
    lookup: Lookup | None = None
    taps: Tensor | None = None  # of the tokens that the last pass committed, which the drafter hasn't seen
    id: str = field(default_factory=lambda: uuid.uuid4().hex)

    @property
    def anchor(self) -> int:
        return self.completion.token_ids[-1]

    @property
    def first_tap_position(self) -> int:
        return self.cache.length - (0 if self.taps is None else len(self.taps))

    @property
    def remaining(self) -> int:
        return self.max_new_tokens - len(self.completion.token_ids)

    @property
    def finished(self) -> bool:
        return self.completion.finish_reason is not None

    def usable(self, drafts: Sequence[int]) -> list[int]:
        """The drafts that could become output: none past a stop or the length cap."""
        answer, counts = self.completion.token_ids, range(1, len(drafts))
        stops = (count for count in counts if self.stops.end(self.prompt, answer, drafts[:count]))
        return list(drafts[: min(next(stops, len(drafts)), self.remaining)])

    def extend(self, logits: Tensor, drafts: Sequence[int], sources: Sequence[DraftDistribution] = ()) -> int:
        """Appends a token per row of `logits` for as long as the drafts hold. Returns how many held.

        `sources` are what sampled drafts were drawn from.
        """
        answer = self.completion.token_ids
        accepted, known = 0, len(answer)
        for row, draft in zip(logits, [*drafts, None], strict=False):
            source = sources[accepted] if sources and draft is not None else None
            answer.append(self.sampler.choose(row, answer, draft, source))
            accepted += self.anchor == draft
            if self.stops.end(self.prompt, answer):
                self.completion.finish_reason = "stop"
            elif not self.remaining:
                self.completion.finish_reason = "length"
            if self.finished or self.anchor != draft:
                break
        if self.lookup is not None:
            self.lookup.extend(answer[known:])
        return accepted

    def count_round(self, reply: Reply, offered: int, accepted: int, is_copy: bool) -> None:
        completion, status = self.completion, str(reply.status)
        completion.rounds += 1
        completion.lookup_rounds += is_copy
        completion.lookup_accepted += accepted * is_copy
        completion.partial_rounds += status == "partial"
        if not reply.ids:
            completion.rounds_without_drafts[status] = completion.rounds_without_drafts.get(status, 0) + 1
        for counts, reached in (
            (completion.offered_by_position, offered),
            (completion.accepted_by_position, accepted),
        ):
            counts += [0] * (offered - len(counts))
            for position in range(reached):
                counts[position] += 1
