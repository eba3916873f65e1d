"""Moves steps from calls to servers, and replies back. It runs only inside the client's own calls."""

from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from math import inf
from time import monotonic
from typing import Any

from ..protocol.endpoints import Endpoint
from ..protocol.info import ServerInfo
from ..protocol.keys import ClientKeys
from ..protocol.messages import StepReply
from ..protocol.statuses import PARTIAL, Status
from .budget import early_weight, trim_early_steps, trim_histories
from .drafters import Drafters
from .handovers import Handover, Handovers
from .jobs import Call, Job, Request, SentEntry
from .links.link import Link
from .links.messages import Message
from .links.pool import Pool
from .moves import Moves
from .outbox import send_missing_rows
from .outcomes import ON_ITS_WAY, explain_absence, explain_lateness, read_result
from .placement import can_take, choose_link
from .prefixes.planner import Planner, Waits
from .steps import Draft

_MAX_REPLIES_AT_ONCE = 256  # a server that never stops talking must not hold a call past its deadline
_TEND_EVERY_SECONDS = 0.05


class Dispatcher:
    def __init__(
        self,
        endpoints: Sequence[Endpoint],
        keys: Sequence[ClientKeys | None],
        timeout: float,
        budget: int,
        drafters: Drafters,
        may_share: bool,
        prefixes: Planner,
    ) -> None:
        self.drafters, self.may_share, self.prefixes = drafters, may_share, prefixes
        self.counts: Counter[Status] = Counter()
        self.may_move = len(endpoints) > 1 or endpoints[0].is_pool
        self.timeout = timeout
        self.budget = budget
        self._requests: dict[str, Request] = {}
        self._active: dict[Request, None] = {}  # those with jobs, oldest first
        self._opened = 0
        self._kept_bytes = 0  # of all requests, at most: only `_trim` counts what has left them
        self.pool = Pool(endpoints, keys, self)
        self._handovers = Handovers(self._switch)
        self._moves = Moves(self.pool, self._handovers, self._rename)
        self._tend_at = -inf if self.may_move else inf

    @property
    def links(self) -> list[Link]:
        return self.pool.links

    @property
    def info(self) -> ServerInfo | None:
        return self.drafters.info

    @property
    def share(self) -> int:
        """One request's part of the budget, were another to open."""
        return self.budget // (len(self._requests) + 1)

    def enqueue(self, jobs: Iterable[tuple[str, Job]], now: float) -> None:
        """Takes jobs with their requests' ids."""
        requests, active = self._requests, self._active
        if self.may_move:
            self._moves.balance(requests.values(), now, self.timeout)
        for request_id, job in jobs:
            request = requests.get(request_id)
            if request is None:
                self._opened += 1
                label = request_id[:100].encode("ascii", "backslashreplace")[:100].decode()
                request = requests[request_id] = Request(f"{label}#{self._opened}")
            request.jobs.append(job)
            active[request] = None
            self._kept_bytes += early_weight(job.nbytes)

    def keep_older_rows(self, job: Job, taps: Any) -> Iterator[None]:
        """Copies a step's rows from before its window, for the server's cache. Yields after each chunk."""
        backfill = self.prefixes.backfill
        before = backfill.nbytes
        for _ in self.prefixes.keep_older_rows(job, taps, self.drafters.window, self.budget * 3 // 4):
            self._kept_bytes += backfill.nbytes - before
            if self._kept_bytes > self.budget:
                self._trim(monotonic())
            yield
            before = backfill.nbytes

    def release(self, request_id: str) -> None:
        self.prefixes.readers.pop(request_id, None)
        if request := self._requests.pop(request_id, None):
            request.is_released = True
            if not request.jobs:
                self._assign(request, None)

    def drain(self) -> int:
        """Reads the replies that have arrived, so that none of them is taken for missing. Counts them."""
        total = 0
        for link in self.pool.awake:
            if link.in_flight:
                most = total + _MAX_REPLIES_AT_ONCE
                while link.in_flight and total < most and link.receive(monotonic()):
                    total += 1
        return total

    def advance(self, now: float, since: float, timeout: float) -> None:
        """Does whatever needs no waiting. A handshake begun here has `timeout` seconds from `since`."""
        if now >= self._tend_at:
            self._tend(now)
        awake, handovers = self.pool.awake, self._handovers
        for link in awake:
            link.watch(now, since, timeout)
        if handovers.by_request:
            handovers.settle(now)
        sendable: dict[Link, list[Request]] = {}
        active = list(self._active)
        if self.prefixes.is_used and self.may_move:
            active.sort(key=self._placing_order)
        for request in active:
            if (chosen := self._next_link(request, now)) and request.sent is None:
                sendable.setdefault(chosen, []).append(request)
            if len(request.jobs) > 1:
                self._expire_queued(request, now)
        if self.prefixes.is_used:
            self._send_with_prefixes(sendable, now, timeout)
        else:
            for link, requests in sendable.items():
                send_missing_rows(link, requests, now)
        if handovers.by_request:
            handovers.send(now, timeout)
        for link in awake:
            if link.releases:
                link.send_releases(now)
        if self._kept_bytes > self.budget:
            self._trim(now)

    def wait(self, until: float) -> None:
        """Sleeps until a reply arrives, a breaker or another call's step is due, or it is `until`."""
        for request in self._active:
            if (deadline := request.jobs[0].deadline) < until:
                until = deadline
        self.pool.wait(until)

    def close(self) -> None:
        now = monotonic()
        for request in list(self._active):
            while request.jobs:
                self._finish(request, Draft(Status.UNAVAILABLE, detail="the client was closed"), now)
        self.pool.close()
        self._requests.clear()
        self._handovers.by_request.clear()
        self.prefixes.backfill.trim(0, now)

    def _tend(self, now: float) -> None:
        """Follows the pool's names, and sees to the replicas that are leaving."""
        pool = self.pool
        if pool.follow_names(now):
            self._moves.look_soon()
        for link in pool.spent_links(now):
            for request in list(self._everyone()):
                if request.link is link:
                    self._assign(request, None)
            pool.drop(link)
            self.drafters.forget(link.endpoint)
            self.prefixes.backfill.forget(link)
        self._moves.evacuate(self._requests.values(), now, self.timeout)
        pool.let_idle_links_sleep()
        self._tend_at = now + _TEND_EVERY_SECONDS if self.drafters.info and pool.links else now

    def _send_with_prefixes(self, sendable: dict[Link, list[Request]], now: float, timeout: float) -> None:
        """Steps go first, then spare rows that a request is waiting for, or else any."""
        prefixes, backfill = self.prefixes, self.prefixes.backfill
        for link, requests in sendable.items():
            waits = Waits()
            while requests:
                prefixes.hold_back(link, requests, self._everyone(), waits, now)
                requests = [each for each in waits.senders if not each.jobs and each.sent is None]
                for sender in requests:  # rows move only for a job
                    sender.jobs.append(_errand(sender, waits.senders[sender]))
                    self._active[sender] = None
            send_missing_rows(link, waits.ready, now)
            if waits.spares:
                backfill.send(link, waits.spares, link.pace.piece_bytes, now, timeout)
        for link in backfill.takers(self.links) if backfill.spares and not prefixes.is_copying else ():
            has_turn = link in sendable or not link.requests
            if has_turn and link.has_cache and link.takes_requests(now):
                backfill.send_behind(link, now, timeout)
                if link.in_flight:
                    self.pool.awake[link] = None

    def _placing_order(self, request: Request) -> int:
        """A new request that needs earlier rows is placed after any that may bring them."""
        job = request.jobs[0]
        return job.position if request.link is None and job.stop - job.position < self.drafters.window else 0

    def _everyone(self) -> Iterator[Request]:
        yield from self._requests.values()
        yield from (request for request in self._active if request.is_released)

    def _trim(self, now: float) -> None:
        if self.info is None:
            self._kept_bytes = trim_early_steps({*self._requests.values(), *self._active}, self.budget)
            return
        requests, has_server = self._requests.values(), any(link.is_working(now) for link in self.links)
        for request in requests:
            self._write_early(request)
        queued = sum(job.nbytes for request in self._active for job in request.jobs if not job.is_written)
        backfill, budget = self.prefixes.backfill, self.budget
        reserved = min(backfill.nbytes, budget // 4)
        kept = trim_histories(requests, budget - reserved, has_server) + queued
        room = min(max(reserved, budget * 7 // 8 - kept), max(0, budget - kept))
        self._kept_bytes = kept + backfill.trim(room, now)

    def _next_link(self, request: Request, now: float) -> Link | None:
        """Answers the request's jobs that need no server, and returns where the next one can go now."""
        while request.jobs:
            job = request.jobs[0]
            link = request.link
            if not job.is_written and self.drafters.info and (fault := self._write(request, job)):
                self._finish(request, fault, now)
            elif now >= job.deadline:
                self._finish(request, explain_lateness(job, link, now), now)
            elif (
                link
                and link.is_usable(now)
                and can_take(link, job)
                and not (link.is_draining and self._is_better_off_elsewhere(request, now))
            ):
                if not link.in_flight or not link.is_behind_by(job.call.timeout, now):
                    return link if link.session else None
                # A slow link or a dead server: either way, it has had its one deadline.
                self._finish(request, Draft(Status.CATCHING_UP, detail=ON_ITS_WAY), now)
            elif link and link.is_working(now) and can_take(link, job) and not request.history.is_whole:
                detail = f"{link.endpoint} is not answering, and only it has the request's whole window"
                self._finish(request, Draft(Status.UNAVAILABLE, detail=detail), now)
            elif usable := [other for other in self.links if _may_open(other, job, now)]:
                ready = [other for other in usable if other.session]
                if not ready:
                    return None
                holders = []
                if request.trail is not None and len(ready) > 1:
                    if self.prefixes.is_copying and self._placing_order(request):
                        return None
                    holders = self.prefixes.holders(request, ready, self._everyone())
                link = choose_link(ready, now, self.timeout, holders)
                if link not in self.pool.awake:
                    link.receive(now)  # nobody has been reading its notices
                if not link.is_draining:
                    self._assign(request, link)
            else:
                self._finish(request, explain_absence(job, self.pool.links), now)
        return None

    def _is_better_off_elsewhere(self, request: Request, now: float) -> bool:
        """Of a request on a draining replica: whether it must send its whole window anyway."""
        if request.sent is not None or request.history.confirmed is not None:
            return False
        return any(link.takes_requests(now) and can_take(link, request.jobs[0]) for link in self.links)

    def _write_early(self, request: Request) -> None:
        if early := request.early:
            request.early = deque()
            for job in early:
                self._write(request, job)

    def _write(self, request: Request, job: Job) -> Draft | None:
        """A bad step must stay out of the history too, or every resend would fail with it."""
        if request.early:
            self._write_early(request)
        drafters, anchor, link = self.drafters, job.anchor, request.link
        info = drafters.info
        assert info
        if job.width != info.tap_width:
            return Draft(Status.BAD_TAPS, detail=f"the drafter takes rows of {info.tap_width}")
        if anchor is not None and not 0 <= anchor < info.vocab_size:
            return Draft(Status.OUT_OF_RANGE, detail=f"token ids end at {info.vocab_size - 1}, not {anchor}")
        if job.stop + (anchor is not None) > drafters.max_model_len:
            return Draft(Status.OUT_OF_RANGE, detail=f"positions end at {drafters.max_model_len - 1}")
        if not job.is_finite:
            return Draft(Status.BAD_TAPS, detail="the taps hold NaN or infinity")
        window = link.info.window if link and link.info else drafters.window
        if self.prefixes.is_used and drafters.has_cache:
            self.prefixes.before_write(request, job, window)
        else:
            request.trail = None  # or a later sidecar's cache would get these rows under older tokens' keys
        if job.is_cut:
            request.history.clear()
        request.history.write(job.position, job.stop, job.chunks, window)
        job.is_written, job.chunks = True, ()
        return None

    def _expire_queued(self, request: Request, now: float) -> None:
        """Answers steps whose deadline passes behind a more patient one. Their rows keep their turn."""
        for job in request.jobs:
            if now >= job.call.deadline:
                self._answer(job, explain_lateness(job, None, now), now)

    def _answer(self, job: Job, draft: Draft, now: float) -> None:
        call = job.call
        if call.drafts[job.index] is None:
            draft.seconds, call.drafts[job.index] = now - call.started, draft
            call.remaining -= 1
            self.counts[draft.status] += 1

    def _finish(self, request: Request, draft: Draft, now: float) -> None:
        job = request.jobs.popleft()
        if request.restored and job.call.drafts[job.index] is None:
            draft.restored, request.restored = request.restored, 0
            self.prefixes.restored_rows += draft.restored
        self._answer(job, draft, now)
        if self.drafters.info is None:
            request.early.append(job)
        if not request.jobs:
            del self._active[request]
            if request.is_released:
                self._assign(request, None)

    def _assign(self, request: Request, link: Link | None) -> None:
        if link is None and request.trail is not None:
            self.prefixes.keep_unsent_rows(request, request.history.held.stop)
        if previous := request.link:
            previous.requests -= 1
            # Even if it was told `full`: a later try, whose reply was lost, may have won.
            if previous.session:
                previous.releases.append(request.name)
            if link:
                request.name = self._rename(request)
            self._handovers.cancel(request)
        if link:
            link.requests += 1
            self.pool.awake[link] = None
            if request.trail is not None:
                request.trail.link = link
        request.link, request.sent, request.lag = link, None, 0
        request.history.start_anew()

    def _rename(self, request: Request) -> str:
        """A request may come back to a replica one day, and must not meet its own release."""
        self._opened += 1
        return f"{request.name.rpartition('#')[0]}#{self._opened}"

    def _switch(self, handover: Handover) -> None:
        request, target, held = handover.request, handover.target, handover.held
        assert target.info
        assert held is not None
        target.requests -= 1
        self._assign(request, target)
        request.history.continue_from(held, target.info.window)
        request.name, request.lacks_slot = handover.name, False
        request.lag = request.history.held.stop - held.stop

    # What the links report.

    def on_results(self, link: Link, message: Message, reply: StepReply[Any], now: float) -> None:
        if message.is_handover:
            self._handovers.on_results(message, reply.results, now)
            return
        seconds = reply.drafter_seconds or 0.0
        for sent, result in zip(message.entries, reply.results, strict=True):
            request = sent.request
            if request.sent is not sent:
                continue
            request.sent = None
            if sent.epoch != request.history.epoch:
                continue
            is_awaited = _is_awaited(sent)
            try:
                if isinstance(result, ValueError):
                    raise result
                draft = read_result(link, message, sent, result, is_awaited, now)
            except ValueError as error:
                request.history.start_anew()
                draft = Draft(Status.BAD_REPLY, detail=str(error))
            if draft and is_awaited:
                draft.drafter_seconds = seconds
                self._finish(request, draft, now)
        if self._kept_bytes > self.budget:  # these rows need no sparing now
            self._trim(now)

    def on_refusal(self, message: Message, status: Status, detail: str, now: float) -> None:
        if message.is_handover:
            self._handovers.on_results(message, [None] * len(message.entries), now)
            return
        if status is Status.BUSY:
            self._kept_bytes += self.prefixes.backfill.take_back(message)
        for sent in message.entries:
            if sent.request.sent is sent:
                sent.request.sent = None
                if status is not Status.BUSY:
                    sent.request.history.start_anew()
                if _is_awaited(sent):
                    verdict = Status.BAD_REPLY if status is PARTIAL else status
                    self._finish(sent.request, Draft(verdict, detail=detail), now)

    def on_loss(self, message: Message) -> None:
        if message.is_handover:
            self._handovers.on_loss(message)
            return
        self._kept_bytes += self.prefixes.backfill.take_back(message)
        for sent in message.entries:
            if sent.request.sent is sent:
                sent.request.sent = None

    def on_draining(self, link: Link) -> None:
        self.pool.awake[link] = None
        if self.may_move:
            self._tend_at = -inf

    def on_session_end(self, link: Link) -> None:
        for request in self._everyone():
            if request.link is link:
                request.history.start_anew()


def _may_open(link: Link, job: Job, now: float) -> bool:
    """One that has drained and gone may be back. That is worth a wait only if no other has answered."""
    is_closed = link.is_draining and (link.session or job.full_links)
    return not is_closed and link.is_usable(now) and can_take(link, job)


def _is_awaited(sent: SentEntry) -> bool:
    jobs = sent.request.jobs
    return bool(jobs) and jobs[0] is sent.job


def _errand(request: Request, waiting: Job) -> Job:
    """A step with no rows that nobody asked for. It has its answer already, so nothing counts it."""
    stop, call = request.history.held.stop, waiting.call
    own = Call(call.timeout, None, None, False, [Draft(Status.OK)])
    own.deadline = min(call.deadline, monotonic() + call.timeout)
    return Job(own, 0, stop, stop, waiting.width, waiting.format, None, None, is_written=True)
