"""Decides which waiting steps run together, and which get no drafts. It knows nothing of sockets.

A step is started when its entries are booked into the windows, which leaves a task for each. A batch takes
as many tasks as the deadlines allow. One that can no longer be in time is shed, and its rows are kept.
"""

import logging
from collections.abc import Callable, Sequence
from math import inf
from time import monotonic
from typing import TYPE_CHECKING

from ..protocol.info import ServerInfo
from ..protocol.statuses import Status
from .admission import Admission
from .faults import Refusal
from .sessions import QueuedStep, Session, Sessions
from .tasks import Task

if TYPE_CHECKING:
    from .rounds import Rounds

log = logging.getLogger("dspark.server")

_QUEUED_MESSAGES_OF_FULL_SIZE = 8
_USABLE_SHARE = 0.88  # of a step's time; the rest is for a batch that runs long, and for the replies
_BLOCKS_OF_A_PROMPT = 4  # a step with more rows than this for each entry carries a prompt
_MOST_PASSES = 2  # batches that a prompt lets go first
_ACTIVE_SECONDS = 2.0  # an engine that stepped within these is expected back
_MOST_CREDIT = 16  # drafts that an engine can be owed
_SHED = Status.SHED
_NO_TIME = "no time to draft within the deadline"


class Scheduler:
    def __init__(
        self, rounds: "Rounds", info: ServerInfo, sessions: Sessions, answer: Callable[[QueuedStep], None]
    ) -> None:
        self.waiting: dict[Session, None] = {}  # those with unanswered steps, in turn
        self.queued_bytes = 0
        self.room = _QUEUED_MESSAGES_OF_FULL_SIZE * info.limits.max_message_bytes
        self._rounds, self._costs, self._limits, self._answer = rounds, rounds.costs, info.limits, answer
        self._prompt_rows = _BLOCKS_OF_A_PROMPT * (max(info.depths) + 1)
        self._tasks: dict[int, Task] = {}  # by slot
        self._admission = Admission(rounds, info, sessions, self._tasks, self._make_way)
        self._sessions = sessions.by_token
        self._passes = self._drafts = 0

    @property
    def has_work(self) -> bool:
        return bool(self.waiting or self._rounds.put_off)

    def submit(self, session: Session, step: QueuedStep) -> None:
        unanswered = len(session.queue) + len(session.started)
        if unanswered >= self._limits.max_queue:
            raise Refusal(Status.BUSY, f"{self._limits.max_queue} steps of this session are waiting already")
        # A session's first step always gets in, so that those who fill the queue are the ones refused.
        if unanswered and self.queued_bytes > self.room:
            raise Refusal(Status.BUSY, "the server's queue is full")
        if session.last_id < 0:
            log.info("session %d starts", session.number)
        header, now = step.header, step.received_at
        session.last_id, session.used_at = header.id, now
        if entries := header.entries:
            rows = sum([entry.rows for entry in entries])
            step.is_prompt = rows > self._prompt_rows * len(entries) or bool(entries[0].store)
        if (seconds := header.seconds_left) is not None:
            sent_at = now if header.sent_at is None else now - session.arrivals.delay(header.sent_at, now)
            step.deadline, step.halfway = sent_at + _USABLE_SHARE * seconds, sent_at + seconds / 2
            if entries and not step.is_prompt:
                session.allowance = seconds
        session.queue.append(step)
        self.waiting[session] = None
        self.queued_bytes += step.size

    def cancel(self, session: Session) -> list[QueuedStep]:
        """Returns the session's unanswered steps. Its slots are about to be freed, so no rows are missed."""
        self.waiting.pop(session, None)
        for slot in [slot for slot, task in self._tasks.items() if task.session is session]:
            del self._tasks[slot]
        steps = [*session.started, *session.queue]
        self.queued_bytes -= sum(step.size for step in steps)
        return steps

    def run(self) -> None:
        """At most one prompt's rows and one batch, so that new arrivals are soon seen."""
        if not self.waiting:
            self._rounds.catch_up()
            self._rounds.tidy(self._tasks)
            return
        self._start_steps(monotonic())
        if self._tasks:
            self._run_batch()
        self._answer_finished()
        self._rounds.book_batches()
        self._rounds.tidy(self._tasks)

    def _start_steps(self, now: float) -> None:
        prompted = None
        for session in self.waiting:
            queue = session.queue
            while queue and not (session.started and self._must_wait(session, queue[0])):
                if queue[0].is_prompt:
                    prompted = prompted or session
                    break
                self._start(session, now)
        if prompted is None:
            return
        if self._tasks and self._passes < _MOST_PASSES:
            self._passes += 1
            return
        self._passes, step = 0, self._start(prompted, now)
        self.waiting[prompted] = self.waiting.pop(prompted)  # the next prompt is another engine's
        if tasks := [task for task in self._tasks.values() if task.step is step]:
            self._rounds.catch_up(self._tasks)
            self._rounds.run(tasks, drafts=False)  # apart, so that the time left is known when drafting

    def _start(self, session: Session, now: float) -> QueuedStep:
        step = session.queue.popleft()
        session.started.append(step)
        if self._rounds.put_off:  # first, since rows that the drafter refuses close their request
            self._rounds.catch_up(_slots_of(session, step))
        self._admission.admit(session, step, now)
        self._rounds.free_pages(self._tasks)
        return step

    def _must_wait(self, session: Session, step: QueuedStep) -> bool:
        """Whether it speaks of a request whose last step is still to run."""
        return any(slot in self._tasks for slot in _slots_of(session, step))

    def _make_way(self, slot: int) -> None:
        while slot in self._tasks:
            self._run_batch(may_answer=False)

    def _run_batch(self, may_answer: bool = True) -> None:
        pool = self._tasks
        if self._rounds.put_off:
            self._rounds.catch_up(pool)
        tasks, now = list(pool.values()), monotonic()
        asks = [task for task in tasks if task.anchor is not None]
        if asks and self._costs.capacity(len(asks), self._time_for(asks, now), now) < len(asks):
            steps = {task.step for task in asks}
            late = {step for step in steps if not self._costs.capacity(1, step.deadline - now, now)}
            self._shed([task for task in asks if task.step in late])
            if asks := [task for task in asks if task.step not in late]:
                count = self._costs.capacity(len(asks), self._time_for(asks, now), now)
                asks = _fairest(asks, max(1, count))
            chosen = set(asks)
            tasks = [task for task in pool.values() if task.anchor is None or task in chosen]
        if may_answer and (len(self.waiting) > 1 or len(asks) < len(pool)):
            self._answer_finished()  # those that are done must not wait for this batch
        if tasks:
            self._rounds.run(tasks)
        for task in asks:
            self._drafts = task.request.last_draft = self._drafts + 1
            task.session.drafted += 1
        self._retire(tasks)
        if pool:
            # A step that waited for its last moment would keep every batch until then short.
            now = monotonic()
            self._shed([task for task in pool.values() if now >= task.step.halfway])

    def _time_for(self, asks: list[Task], now: float) -> float:
        """Until the nearest deadline, and short enough for an engine that may step meanwhile."""
        seconds = min([task.step.deadline for task in asks]) - now
        if len(self._sessions) > len(self.waiting):
            active = [each for each in self._sessions.values() if now < each.used_at + _ACTIVE_SECONDS]
            others = (each.allowance for each in active if each not in self.waiting)
            if (turn := min(others, default=inf) / max(2, len(active))) < seconds:
                # One that could never be served must not make every batch tiny.
                seconds = min(seconds, max(turn, 2 * self._costs.seconds(1, now)))
        return seconds

    def _shed(self, tasks: Sequence[Task]) -> None:
        if tasks:
            for task in tasks:
                task.result.status, task.result.detail = _SHED, _NO_TIME
            self._rounds.postpone(tasks)
            self._retire(tasks)

    def _retire(self, tasks: Sequence[Task]) -> None:
        for task in tasks:
            del self._tasks[task.request.slot]
            task.step.unfinished -= 1

    def _answer_finished(self) -> None:
        """A session's steps are answered in order."""
        for session in list(self.waiting):
            started = session.started
            while started and not started[0].unfinished:
                step = started.popleft()
                self.queued_bytes -= step.size
                self._answer(step)
            if not started and not session.queue:
                del self.waiting[session]


def _slots_of(session: Session, step: QueuedStep) -> list[int]:
    requests = (session.requests.get(entry.request) for entry in step.header.entries or ())
    return [request.slot for request in requests if request]


def _fairest(asks: list[Task], count: int) -> list[Task]:
    """Engines get equal shares, and one that has lately had less goes first. So does such a request."""
    sessions = {task.session for task in asks}
    least = max(session.drafted for session in sessions) - _MOST_CREDIT
    turns = {}
    for session in sessions:
        turns[session] = session.drafted = max(session.drafted, least)
    ranks = {}
    for task in sorted(asks, key=lambda task: task.request.last_draft):
        ranks[task] = turns[task.session]
        turns[task.session] += 1
    return sorted(ranks, key=ranks.__getitem__)[:count]
