"""The client's bookkeeping: calls, their steps, and the requests those belong to."""

from collections import deque
from collections.abc import Sequence
from math import inf
from typing import Any

from msgspec import Struct, field

from ..protocol.arguments import DraftSampling
from ..protocol.taps import TapFormat
from .history import History
from .links.link import Link
from .prefixes.trails import Trail
from .taps import Rows, drop_oldest

_BACKLOG_SHARE = 0.25  # of the deadline, for which drafts that have arrived wait for others' windows


class Call(Struct, eq=False):
    timeout: float
    depth: int | None
    n_out: int | None
    margins: bool
    drafts: list[Any]  # None until the step has its answer
    remaining: int = 0
    started: float = 0.0
    deadline: float = inf  # while its prompts are being copied
    has_drafts: bool = False


class Job(Struct, eq=False):
    """One step of a call. Its rows are those of the positions from `position` up to `stop`."""

    call: Call
    index: int
    position: int
    stop: int
    width: int
    format: TapFormat
    anchor: int | None
    sampling: DraftSampling | None
    chunks: Sequence[Rows] = ()  # until they are written into its request's history
    nbytes: int = 0  # of those
    is_cut: bool = False  # its first rows were left out, so no older ones may precede the rest
    is_finite: bool = True
    is_written: bool = False
    is_asked: bool = False  # its last row and its anchor have been sent
    is_behind: bool = False  # its rows go in pieces
    full_links: tuple[Link, ...] = ()
    trail: Trail | None = None  # its request's tokens, at least through `stop`

    @property
    def deadline(self) -> float:
        call = self.call
        if self.is_behind and call.has_drafts and not self.is_asked:
            return call.deadline - (1 - _BACKLOG_SHARE) * call.timeout
        return call.deadline

    def keep_last(self, size: int) -> None:
        """Before its rows are copied: narrows it to as many as fit `size` bytes, and at least one."""
        row_bytes = self.width * self.format.itemsize
        if (rows := max(1, size // row_bytes)) < self.stop - self.position:
            self.position, self.nbytes, self.is_cut = self.stop - rows, rows * row_bytes, True

    def drop_oldest(self, size: int) -> int:
        """Drops at least `size` bytes, or all. Returns how many went."""
        chunks = self.chunks = deque(self.chunks)
        dropped = drop_oldest(chunks, size, self.stop)
        self.position, self.nbytes = chunks[0].position if chunks else self.stop, self.nbytes - dropped
        self.is_cut |= dropped > 0
        return dropped


class Request(Struct, eq=False):
    """Its jobs run in order, and at most one message in flight speaks of it."""

    name: str  # on the wire; never used twice, so that a late message cannot reach an id's next owner
    history: History = field(default_factory=History)
    jobs: deque[Job] = field(default_factory=deque)
    early: deque[Job] = field(default_factory=deque)  # unanswered steps from before the first handshake
    link: Link | None = None
    sent: "SentEntry | None" = None
    drafted_at: float = -inf
    lacks_slot: bool = False  # ask for one before sending rows again
    is_released: bool = False
    trail: Trail | None = None  # the tokens of its history's rows
    keyed_from: int = 0  # older rows came without tokens, or with others
    waits_until: float = 0.0  # at the latest, for the rows that it is to restore; 0 unless it is waiting
    lag: int = 0  # rows that its replica lacked when it was handed over; they don't make a step a backlog
    restored: int = 0  # rows that its next answer will report


class SentEntry(Struct, eq=False):
    request: Request
    epoch: int
    stop: int  # the position after its last row
    job: Job
    completes_job: bool
    restores_below: int = 0  # its position, if it asked for earlier rows
    landmark: bytes = b""  # the key by which its link's routes know those
