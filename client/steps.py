"""What a caller passes to the client and gets back."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from ..protocol.arguments import DraftSampling
from ..protocol.info import ServerInfo
from ..protocol.statuses import Status


@dataclass(slots=True, eq=False)
class Step:
    """One request's news: the taps of the tokens that the target has kept since its last step.

    `taps` is [rows, tap_width], a numpy array or a torch tensor, and `position` is its first row's position.
    `anchor` is the token at `position + rows`; None only inserts. Without `sampling`, drafts are greedy.

    `tokens` are the request's token ids from position 0 through the last row. With them, a request that opens
    past position 0 gets its earlier rows from the sidecar's cache. Rows are shared only within a `scope`,
    such as an adapter's name, and `media` maps each multimodal item's first position to its identifier. Those
    two are read with the request's first tokens.
    """

    request_id: str
    taps: Any
    position: int
    anchor: int | None = None
    _: KW_ONLY
    sampling: DraftSampling | None = None
    tokens: Any = field(default=None, repr=False)
    scope: str | bytes = ""
    media: Mapping[int, str | bytes] | None = None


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
    restored: int = field(default=0, compare=False)  # rows from the cache, since the request's last answer
    source: ServerInfo | None = field(default=None, compare=False, repr=False)  # whose drafts they are
