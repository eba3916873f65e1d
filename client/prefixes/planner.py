"""Sees to it that a request which opens past position 0 finds its earlier rows on its server."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from msgspec import Struct

from ...protocol.window import held_after
from ..intake import chunks_of
from ..jobs import Job, Request
from ..links.link import Link
from ..links.routes import landmark
from ..steps import Step
from .backfill import Backfill, Spare
from .trails import TokenReader, Trail

_MOST_WAIT_SECONDS = 30.0  # for another request's rows; a 32K-token prompt crosses a 1 Gbit/s link in less


class Waits(Struct):
    """The requests that can be sent now, and what the others are waiting for."""

    ready: list[Request] = []
    senders: dict[Request, Job] = {}  # requests with unsent rows, each with a job that wants some of them
    spares: dict[Spare, None] = {}


class Planner:
    def __init__(self, secret: bytes) -> None:
        self.backfill = Backfill()
        self.readers: dict[str, TokenReader] = {}  # by request id
        self.is_used = False  # once a step has had tokens; until then nothing here is called
        self.is_copying = False  # a call's prompts, which its other steps may be about to open from
        self.restored_rows = 0
        self._secret = secret

    def read(self, step: Step, job: Job) -> None:
        """Gives the job its trail. Raises ValueError for a caller's mistake."""
        reader = self.readers.get(step.request_id)
        if step.tokens is not None and (reader is None or (step.scope and step.scope != reader.scope)):
            reader = TokenReader(self._secret, step)
        if reader:
            job.trail = reader.read(step.tokens, int(step.position), job.stop)
            self.readers[step.request_id], self.is_used = reader, True

    def keep_older_rows(self, job: Job, taps: Any, window: int, room: int) -> Iterator[None]:
        """Copies the rows that come before the job's window, up to `room` bytes. Yields after each chunk."""
        assert job.trail is not None
        first, stop = job.stop - len(taps), job.stop - window
        count = room // (job.width * job.format.itemsize)
        near = max(first, stop - min(window, count))
        for span in (range(near, stop), range(first, min(near, first + count - (stop - near)))):
            for rows in chunks_of(job, taps, span):
                if job.format.all_finite(rows.bits):
                    self.backfill.add(job.trail, [rows], is_near_end=span.start == near)
                yield

    def before_write(self, request: Request, job: Job, window: int) -> None:
        """The job's rows are about to enter the request's history, and may push others out."""
        held, old, new = request.history.held, request.trail, job.trail
        start = held_after(held, job.position, job.stop - job.position, window).start
        self.keep_unsent_rows(request, min(start, job.position))
        shared = min(job.position, held.stop)
        if old is None or new is None or (old is not new and old.key(shared) != new.key(shared)):
            request.keyed_from = job.position
        request.keyed_from, request.trail = min(request.keyed_from, job.position), new

    def keep_unsent_rows(self, request: Request, stop: int) -> None:
        """Those below `stop`, which the request is done with."""
        history, sent, link = request.history, request.sent, request.link
        start = sent.stop if sent and sent.epoch == history.epoch else history.confirmed or 0
        if start < stop and request.trail is not None and (link is None or link.has_cache):
            self.backfill.add(request.trail, history.rows(max(start, request.keyed_from), stop))

    def holders(self, request: Request, links: Sequence[Link], others: Iterable[Request]) -> list[Link]:
        """Those of `links` that have, or are being sent, the rows that the request will ask for."""
        found, others = [], list(others)
        for link in links:
            if (trail := request.trail) is not None and (wanted := _wanted(request, link)):
                is_sent = trail.key(landmark(wanted.stop)) in link.routes
                spares = (spare for spare in self.backfill.spares if spare.trail.link is link)
                if (
                    is_sent
                    or _senders(trail, wanted, link, others)
                    or any(_reaches(each, trail, wanted) for each in spares)
                ):
                    found.append(link)
        return found

    def hold_back(
        self, link: Link, requests: list[Request], others: Iterable[Request], waits: Waits, now: float
    ) -> None:
        """Sorts `requests` into `waits`. One that opened before its rows had arrived would never get them."""
        unsent: list[Request] | None = None
        for request in requests:
            trail = request.trail
            if (
                request.history.confirmed is not None
                or trail is None
                or not (wanted := _wanted(request, link))
            ):
                waits.ready.append(request)
                continue
            if unsent is None:
                unsent = [other for other in others if _unsent(other)]
            job, awaited = request.jobs[0], _senders(trail, wanted, link, unsent)
            its_spares = list(self._spares_for(trail, wanted))
            request.waits_until = request.waits_until or now + _MOST_WAIT_SECONDS
            if self.is_copying or ((awaited or its_spares) and now < request.waits_until):
                job.is_behind = True
                waits.senders |= dict.fromkeys(awaited, job)
                waits.spares |= dict.fromkeys(its_spares)
            else:
                waits.ready.append(request)
                request.waits_until = 0.0

    def _spares_for(self, trail: Trail, wanted: range) -> Iterator[Spare]:
        for spare in self.backfill.spares:
            first = max(spare.rows.position, wanted.start)
            if first < min(spare.rows.stop, wanted.stop) and spare.trail.key(first + 1) == trail.key(
                first + 1
            ):
                yield spare


def _wanted(request: Request, link: Link) -> range:
    """The positions that the request would ask this server's cache for, were it to open there."""
    history = request.history
    if not link.has_cache or not link.info or history.oldest() < request.keyed_from:
        return range(0)
    return range(max(0, history.held.stop - link.info.window), history.oldest())


def _unsent(request: Request) -> range:
    """The positions of its rows that its server is not known to have, those of queued steps included."""
    history = request.history
    if request.trail is None or request.lacks_slot:
        return range(0)
    start = history.oldest() if history.confirmed is None else history.confirmed
    return range(start, request.jobs[-1].stop if request.jobs else history.held.stop)


def _senders(trail: Trail, wanted: range, link: Link, others: Iterable[Request]) -> list[Request]:
    """The requests that have yet to get some of the wanted rows to this server."""
    found = []
    for other in others:
        unsent = _unsent(other)
        if other.link is link and max(unsent.start, wanted.start) < min(unsent.stop, wanted.stop):
            assert other.trail is not None
            length = min(wanted.stop, unsent.stop, len(other.trail))
            if other.trail.key(length) == trail.key(length):
                found.append(other)
    return found


def _reaches(spare: Spare, trail: Trail, wanted: range) -> bool:
    """Whether it has the wanted rows' landmark or a later one of them, which routes cannot know of yet."""
    length = min(spare.rows.stop, wanted.stop)
    is_near = spare.rows.position < length and landmark(wanted.stop) <= length
    return is_near and spare.trail.key(length) == trail.key(length)
