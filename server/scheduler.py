"""Decides which waiting steps run together. It knows nothing of sockets."""

import logging
from typing import TYPE_CHECKING

from ..protocol.info import Limits
from ..protocol.statuses import Status
from .faults import Refusal
from .sessions import QueuedStep, Session

if TYPE_CHECKING:
    from .rounds import Rounds

log = logging.getLogger("dspark.server")

_QUEUED_MESSAGES_OF_FULL_SIZE = 8


class Scheduler:
    def __init__(self, rounds: "Rounds", limits: Limits) -> None:
        self.waiting: dict[Session, None] = {}  # those with queued steps, in turn
        self.queued_bytes = 0
        self.room = _QUEUED_MESSAGES_OF_FULL_SIZE * limits.max_message_bytes
        self._rounds, self._limits = rounds, limits

    def submit(self, session: Session, step: QueuedStep) -> None:
        if len(session.queue) >= self._limits.max_queue:
            raise Refusal(Status.BUSY, f"{self._limits.max_queue} steps of this session are waiting already")
        # A session's first step always gets in, so that those who fill the queue are the ones refused.
        if session.queue and self.queued_bytes > self.room:
            raise Refusal(Status.BUSY, "the server's queue is full")
        if session.last_id < 0:
            log.info("session %d starts", session.number)
        session.last_id, session.used_at = step.header.id, step.received_at
        session.queue.append(step)
        self.waiting[session] = None
        self.queued_bytes += step.size

    def cancel(self, session: Session) -> list[QueuedStep]:
        """Returns the session's waiting steps, which will not run."""
        self.waiting.pop(session, None)
        self.queued_bytes -= sum(step.size for step in session.queue)
        return list(session.queue)

    def run_batch(self, now: float) -> list[QueuedStep]:
        """Returns steps with their results. Each waiting session gets a turn, so none holds up another."""
        batch = []
        for session in list(self.waiting):
            for step in self._take_turn(session):
                self.queued_bytes -= step.size
                self._rounds.add(session, step, now)
                batch.append(step)
            if not session.queue:
                del self.waiting[session]
        self._rounds.flush()
        return batch

    def _take_turn(self, session: Session) -> list[QueuedStep]:
        """The session's oldest steps, as far as they speak of different requests."""
        queue = session.queue
        taken = [queue.popleft()]
        names = _requests_of(taken[0]) if queue else set()
        while queue and len(names) < self._limits.max_entries and names.isdisjoint(_requests_of(queue[0])):
            taken.append(queue.popleft())
            names |= _requests_of(taken[-1])
        return taken


def _requests_of(step: QueuedStep) -> set[str]:
    return {entry.request for entry in step.header.entries or ()}
