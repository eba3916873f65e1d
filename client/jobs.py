"""The client's bookkeeping: calls, their steps, and the requests those belong to."""

from collections import deque
from typing import Any

from msgspec import Struct, field

from ..protocol.arguments import DraftSampling
from .history import History
from .link import Link
from .steps import Draft
from .taps import Rows


class Call(Struct, eq=False):
    timeout: float
    depth: int | None
    n_out: int | None
    margins: bool
    drafts: list[Any]  # None until the step has its answer
    remaining: int = 0
    started: float = 0.0
    deadline: float = 0.0

    def answer(self, index: int, draft: Draft, now: float) -> None:
        draft.seconds = now - self.started
        self.drafts[index] = draft
        self.remaining -= 1


class Job(Struct, eq=False):
    """One step of a call."""

    call: Call
    index: int
    rows: Rows
    anchor: int | None
    sampling: DraftSampling | None
    is_written: bool = False  # into its request's history
    is_asked: bool = False  # its last row and its anchor have been sent
    full_links: tuple[Link, ...] = ()


class Request(Struct, eq=False):
    """Its jobs run in order, and at most one message in flight speaks of it."""

    name: str  # on the wire; never used twice, so that a late message cannot reach an id's next owner
    history: History = field(default_factory=History)
    jobs: deque[Job] = field(default_factory=deque)
    early: deque[Job] = field(default_factory=deque)  # unanswered steps from before the first handshake
    early_bytes: int = 0
    link: Link | None = None
    sent: "SentEntry | None" = None
    lacks_slot: bool = False  # ask for one before sending rows again
    is_released: bool = False


class SentEntry(Struct, eq=False):
    request: Request
    epoch: int
    stop: int  # the position after its last row
    job: Job
    completes_job: bool
