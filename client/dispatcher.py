"""Moves steps from calls to servers, and replies back. It runs only inside the client's own calls."""

from collections import Counter
from collections.abc import Sequence
from math import ceil, inf
from time import monotonic

import zmq

from ..protocol.endpoints import Endpoint
from ..protocol.info import ServerInfo
from ..protocol.keys import ClientKeys
from ..protocol.messages import RawStepReply, Result, decode_as
from ..protocol.statuses import OK, PARTIAL, Status
from .jobs import Job, Request, SentEntry
from .link import Link, Message
from .outbox import send_missing_rows
from .replies import read_candidates, read_detail, read_draft, read_status
from .steps import Draft

_READABLE = int(zmq.POLLIN)
_MAX_REPLIES_AT_ONCE = 256  # a server that never stops talking must not hold a call past its deadline
_ON_ITS_WAY = "a window is still on its way to the server"
_SAME_DRAFTER = (
    "identity",
    "fingerprint",
    "hidden_size",
    "vocab_size",
    "tap_layers",
    "block_size",
    "first_draft_row",
    "window",
)


class Dispatcher:
    def __init__(
        self, endpoints: Sequence[Endpoint], keys: Sequence[ClientKeys | None], timeout: float, budget: int
    ) -> None:
        self.info: ServerInfo | None = None
        self.counts: Counter[Status] = Counter()
        self.links: list[Link] = []
        self.timeout = timeout
        self.budget = budget
        self._requests: dict[str, Request] = {}
        self._active: dict[Request, None] = {}  # those with jobs, oldest first
        self._opened = 0
        self._kept_bytes = 0  # in all histories, at most: only `_shed` counts what has left them
        self._context = zmq.Context()
        try:
            for endpoint, own_keys in zip(endpoints, keys, strict=True):
                self.links.append(Link(self._context, endpoint, own_keys, self))
        except ValueError:
            self.close()
            raise

    @property
    def share(self) -> int:
        """One request's part of the budget, were another to open."""
        return self.budget // (len(self._requests) + 1)

    def enqueue(self, request_id: str, job: Job) -> None:
        request = self._requests.get(request_id)
        if request is None:
            self._opened += 1
            label = request_id[:100].encode("ascii", "backslashreplace")[:100].decode()
            request = self._requests[request_id] = Request(f"{label}#{self._opened}")
        request.jobs.append(job)
        self._active[request] = None

    def release(self, request_id: str) -> None:
        if request := self._requests.pop(request_id, None):
            request.is_released = True
            if not request.jobs:
                self._assign(request, None)

    def drain(self) -> None:
        """Reads the replies that have arrived, so that none of them is taken for missing."""
        for link in self.links:
            for _ in range(_MAX_REPLIES_AT_ONCE):
                if not link.in_flight or not link.receive(monotonic()):
                    break

    def advance(self, now: float, since: float, timeout: float) -> None:
        """Does whatever needs no waiting. A handshake begun here has `timeout` seconds from `since`."""
        for link in self.links:
            link.watch(now, since, timeout)
        sendable: dict[Link, list[Request]] = {}
        for request in list(self._active):
            if (chosen := self._next_link(request, now)) and request.sent is None:
                sendable.setdefault(chosen, []).append(request)
            if len(request.jobs) > 1:
                self._expire_queued(request, now)
        for link, requests in sendable.items():
            assert self.info
            send_missing_rows(link, requests, self.info)
        for link in self.links:
            if link.releases:
                link.send_releases(now)
        if self._kept_bytes > self.budget:
            self._shed(now)

    def wait(self, until: float) -> None:
        """Sleeps until a reply arrives, a breaker or another call's step is due, or it is `until`."""
        times, sockets, now = [until], [], monotonic()
        for link in self.links:
            times.append(link.next_due()[0])
            sockets.append((link.socket, _READABLE))
        for request in self._active:
            times.append(request.jobs[0].call.deadline)
        seconds = min(*times, now + 60) - now
        ready = zmq.zmq_poll(sockets, ceil(1000 * seconds) if seconds > 0 else 0)
        now = monotonic()
        for socket, _ in ready:
            for link in self.links:
                if link.socket is socket:
                    link.receive(now)

    def close(self) -> None:
        now = monotonic()
        for request in list(self._active):
            while request.jobs:
                self._finish(request, Draft(Status.UNAVAILABLE, detail="the client was closed"), now)
        for link in self.links:
            link.close()
        self._context.term()
        self.links = []
        self._requests.clear()

    def _shed(self, now: float) -> None:
        """Cuts the longest histories down to one size. Rows on their way to a working server are spared."""
        requests = sorted(self._requests.values(), key=lambda request: request.history.kept_bytes)
        if sum(request.history.kept_bytes for request in requests) > self.budget:
            room = self.budget * 7 // 8  # leaves some free, or every step would come here
            for index, request in enumerate(requests):
                link, share = request.link, room // (len(requests) - index)
                is_served = link is not None and link.is_usable(now) and not request.lacks_slot
                request.history.shed(share, spare_unconfirmed=is_served or bool(request.jobs))
                room -= min(share, request.history.kept_bytes)
        self._kept_bytes = sum(request.history.kept_bytes for request in requests)

    def _next_link(self, request: Request, now: float) -> Link | None:
        """Answers the request's jobs that need no server, and returns where the next one can go now."""
        while request.jobs:
            job = request.jobs[0]
            link = request.link
            if not job.is_written and self.info and (fault := self._write(request, job, self.info)):
                self._finish(request, fault, now)
            elif now >= job.call.deadline:
                self._finish(request, _explain_lateness(job, link), now)
            elif link and link.is_usable(now) and link not in job.full_links:
                if not link.in_flight or not link.is_behind_by(job.call.timeout, now):
                    return link if link.session else None
                # A slow link or a dead server: either way, it has had its one deadline.
                self._finish(request, Draft(Status.CATCHING_UP, detail=_ON_ITS_WAY), now)
            elif usable := [
                other for other in self.links if other.is_usable(now) and other not in job.full_links
            ]:
                ready = [other for other in usable if other.session]
                if not ready:
                    return None
                self._assign(request, min(ready, key=lambda other: other.requests / other.slots))
            else:
                self._finish(request, self._explain_absence(job), now)
        return None

    def _write(self, request: Request, job: Job, info: ServerInfo) -> Draft | None:
        """A bad step must stay out of the history too, or every resend would fail with it."""
        while request.early and job is request.jobs[0]:
            self._write(request, request.early.popleft(), info)
        rows, anchor = job.rows, job.anchor
        if rows.bits.shape[1] != info.tap_width:
            return Draft(Status.BAD_TAPS, detail=f"the drafter takes rows of {info.tap_width}")
        if anchor is not None and not 0 <= anchor < info.vocab_size:
            return Draft(Status.OUT_OF_RANGE, detail=f"token ids end at {info.vocab_size - 1}, not {anchor}")
        if rows.stop + (anchor is not None) > info.max_model_len:
            return Draft(Status.OUT_OF_RANGE, detail=f"positions end at {info.max_model_len - 1}")
        if not rows.format.all_finite(
            rows.bits if len(rows.bits) <= info.window else rows.bits[-info.window :]
        ):
            return Draft(Status.BAD_TAPS, detail="the taps hold NaN or infinity")
        request.history.write(rows, info.window)
        self._kept_bytes += rows.bits.nbytes
        job.is_written = True
        return None

    def _expire_queued(self, request: Request, now: float) -> None:
        """Answers steps whose deadline passes behind a more patient one. Their rows keep their turn."""
        for job in request.jobs:
            if now >= job.call.deadline:
                self._answer(job, _explain_lateness(job, None), now)

    def _answer(self, job: Job, draft: Draft, now: float) -> None:
        if job.call.drafts[job.index] is None:
            job.call.answer(job.index, draft, now)
            self.counts[draft.status] += 1

    def _finish(self, request: Request, draft: Draft, now: float) -> None:
        job = request.jobs.popleft()
        self._answer(job, draft, now)
        if self.info is None:
            request.early.append(job)
            request.early_bytes += _weight(job)
            while request.early_bytes - _weight(request.early[0]) >= self.share and len(request.early) > 1:
                request.early_bytes -= _weight(request.early.popleft())
        if not request.jobs:
            del self._active[request]
            if request.is_released:
                self._assign(request, None)

    def _assign(self, request: Request, link: Link | None) -> None:
        if previous := request.link:
            previous.requests -= 1
            # Even if it was told `full`: a later try, whose reply was lost, may have won.
            if previous.session:
                previous.releases.append(request.name)
            if link:
                # It may come back here one day, and must not meet its own release.
                self._opened += 1
                request.name = f"{request.name.rpartition('#')[0]}#{self._opened}"
        if link:
            link.requests += 1
        request.link, request.sent = link, None
        request.history.start_anew()

    def _explain_absence(self, job: Job) -> Draft:
        if job.full_links:
            return Draft(Status.FULL, detail="no slot is free")
        for link in self.links:
            if link.refusal and not link.breaker.is_open:
                return Draft(link.refusal[0], detail=link.refusal[1])
        return Draft(Status.UNAVAILABLE, detail="no server is answering in time")

    # What the links report.

    def check_drafter(self, info: ServerInfo) -> None:
        for name in _SAME_DRAFTER:
            if self.info and (found := getattr(info, name)) != (expected := getattr(self.info, name)):
                raise ValueError(f"it runs another drafter, whose {name} is {found!r} and not {expected!r}")
        self.info = info

    def on_results(self, link: Link, message: Message, frame: zmq.Frame, now: float) -> None:
        try:
            reply = decode_as(RawStepReply, frame)
            if len(reply.results) != len(message.entries):
                raise ValueError("the reply does not have one result for each entry")
        except ValueError as error:
            self.on_refusal(message, Status.BAD_REPLY, str(error), now)
            return
        seconds = reply.drafter_seconds or 0.0
        for sent, result in zip(message.entries, reply.results, strict=True):
            request = sent.request
            if request.sent is not sent:
                continue
            request.sent = None
            if sent.epoch != request.history.epoch:
                continue
            try:
                draft = self._read_result(link, sent, decode_as(Result, result))
            except ValueError as error:
                request.history.start_anew()
                draft = Draft(Status.BAD_REPLY, detail=str(error))
            if draft and _is_awaited(sent):
                draft.drafter_seconds = seconds if 0 <= seconds < inf else 0.0
                self._finish(request, draft, now)
        if self._kept_bytes > self.budget:  # these rows need no sparing now
            self._shed(now)

    def on_refusal(self, message: Message, status: Status, detail: str, now: float) -> None:
        for sent in message.entries:
            if sent.request.sent is sent:
                sent.request.sent = None
                if status is not Status.BUSY:
                    sent.request.history.start_anew()
                if _is_awaited(sent):
                    verdict = Status.BAD_REPLY if status is PARTIAL else status
                    self._finish(sent.request, Draft(verdict, detail=detail), now)

    def on_loss(self, message: Message) -> None:
        for sent in message.entries:
            if sent.request.sent is sent:
                sent.request.sent = None

    def on_session_end(self, link: Link) -> None:
        for request in (*self._requests.values(), *self._active):
            if request.link is link:
                request.history.start_anew()

    def _read_result(self, link: Link, sent: SentEntry, result: Result) -> Draft | None:
        """Takes the acknowledgement even from a late reply, whose drafts are of no use. None: carry on."""
        request, job, history = sent.request, sent.job, sent.request.history
        status, held = read_status(result.status), result.held
        has_succeeded = status is OK or status is PARTIAL
        request.lacks_slot = held is None and status is Status.FULL
        if held is None:
            if has_succeeded:
                raise ValueError("the result does not say what the window holds")
            history.start_anew()
            if status is Status.FULL:
                job.full_links += (link,)
            is_final = status not in (Status.FULL, Status.UNKNOWN_REQUEST)
            return Draft(status, detail=read_detail(result.detail)) if is_final else None
        is_answer = sent.completes_job and _is_awaited(sent)
        # Until the last piece is in, and after a late reply, only the window's end is known.
        if held[1] != sent.stop or (is_answer and held[0] != history.held.start):
            raise ValueError("the server's window is not the one that was sent")
        history.confirmed = sent.stop
        if not is_answer:
            return None
        if not has_succeeded or job.anchor is None:
            return Draft(status, detail=read_detail(result.detail))
        assert self.info
        call = job.call
        most = call.n_out or (call.depth or self.info.block_size) - self.info.first_draft_row
        counts = range(call.n_out or 1, most + 1)
        draft = read_draft(result, status, counts, call.margins, self.info.vocab_size)
        if job.sampling and link.can_sample:
            read_candidates(result, draft, self.info.vocab_size)
        return draft


def _is_awaited(sent: SentEntry) -> bool:
    jobs = sent.request.jobs
    return bool(jobs) and jobs[0] is sent.job


def _weight(job: Job) -> int:
    """Its bytes, with an allowance for the objects around them."""
    return job.rows.bits.nbytes + 1024


def _explain_lateness(job: Job, link: Link | None) -> Draft:
    if link and not link.breaker.is_open and link.session:
        is_moving = link.heard_at > job.call.started or any(sent.is_heavy for sent in link.in_flight.values())
        if is_moving and not job.is_asked:
            return Draft(Status.CATCHING_UP, detail=_ON_ITS_WAY)
    return Draft(Status.TIMEOUT, detail=f"no answer in {job.call.timeout:g} s")
