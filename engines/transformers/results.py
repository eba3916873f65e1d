"""What the engine returns."""

from dataclasses import dataclass, field
from typing import Literal


@dataclass(kw_only=True)
class Completion:
    """One prompt's answer and how it was reached. A round is one target pass after the prefill."""

    prompt_tokens: int
    token_ids: list[int] = field(default_factory=list)  # new tokens, the stop token included
    text: str = ""
    finish_reason: Literal["stop", "length"] | None = None
    rounds: int = 0
    # By draft position. Drafts past a stop token or the length cap are in neither list.
    offered_by_position: list[int] = field(default_factory=list)
    accepted_by_position: list[int] = field(default_factory=list)
    rounds_without_drafts: dict[str, int] = field(default_factory=dict)  # from the sidecar, by reason
    partial_rounds: int = 0  # drafted from a window with missing history
    lookup_rounds: int = 0  # that verified a copy from the request's own text
    lookup_accepted: int = 0  # those rounds' part of `accepted`
    prefill_seconds: float = 0.0
    target_seconds: float = 0.0  # the rounds' passes, with sampling and rollback
    draft_seconds: list[float] = field(default_factory=list)  # each round's wait for the drafter
    charged_draft_seconds: float = 0.0  # this request's share of those waits, which its batch mates had too
    lookup_seconds: float = 0.0

    @property
    def accepted(self) -> int:
        """Drafts that became output."""
        return sum(self.accepted_by_position)

    @property
    def accepted_length(self) -> float:
        """Tokens per round, counting the target's own."""
        return 1 + self.accepted / max(self.rounds, 1)

    @property
    def decode_seconds(self) -> float:
        """Time spent on this request's rounds. The caller's time between tokens is left out."""
        return self.target_seconds + self.charged_draft_seconds + self.lookup_seconds


@dataclass(frozen=True, kw_only=True)
class Token:
    """One new token of a stream."""

    prompt_index: int
    id: int
    text: str  # whole characters only: empty while one is unfinished
    drafted: bool  # an accepted draft
    completion: Completion | None  # set on a prompt's last token
