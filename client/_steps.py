"""What a caller passes to the client and gets back."""

from dataclasses import KW_ONLY, dataclass, field
from math import inf
from numbers import Real
from typing import Any

from ._protocol import MAX_SEED, MAX_TOP_K, Status
from ._taps import whole_number


@dataclass(frozen=True, kw_only=True)
class DraftSampling:
    """Asks for drafts drawn from the softmax of their `top_k` best logits. Give each request its own seed."""

    temperature: float
    seed: int
    top_k: int = MAX_TOP_K

    def __post_init__(self) -> None:
        if not isinstance(self.temperature, Real) or not 0 <= float(self.temperature) < inf:
            raise ValueError(f"temperature must be finite and at least 0, not {self.temperature!r}")
        for name, least, most in (("seed", 0, MAX_SEED), ("top_k", 1, MAX_TOP_K)):
            if not least <= whole_number(getattr(self, name), name) <= most:
                raise ValueError(f"{name} must be from {least} to {most}, not {getattr(self, name)}")


@dataclass(slots=True, eq=False)
class Step:
    """One request's news: the taps of the tokens that the target has kept since its last step.

    `taps` is [rows, tap_width], a numpy array or a torch tensor, and `position` is its first row's position.
    `anchor` is the token at `position + rows`; None only inserts. Without `sampling`, drafts are greedy.
    """

    request_id: str
    taps: Any
    position: int
    anchor: int | None = None
    _: KW_ONLY
    sampling: DraftSampling | None = None


@dataclass(slots=True)
class Draft:
    """The answer to one step. The lists are empty unless the status is `ok` or `partial`."""

    status: Status
    ids: list[int] = field(default_factory=list)
    confidences: list[float] = field(default_factory=list)
    margins: list[float] = field(default_factory=list)
    _: KW_ONLY
    # For each sampled draft, the tokens that it was drawn from and their chances. Empty for greedy drafts.
    candidate_ids: list[list[int]] = field(default_factory=list)
    candidate_probabilities: list[list[float]] = field(default_factory=list)
    detail: str = field(default="", compare=False)  # why there are no drafts, for people
    seconds: float = field(default=0.0, compare=False)  # from the call's start to this answer
    drafter_seconds: float = field(default=0.0, compare=False)  # of which the drafter computed
