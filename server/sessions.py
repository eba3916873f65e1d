"""Who owns which slot, and for how long."""

import logging
import secrets
from collections import deque
from math import inf
from typing import Any

from msgspec import Struct, field

from ..protocol.messages import Result, SessionHeader, StepHeader
from ..protocol.statuses import Status
from .faults import Refusal
from .slots import SlotPool

log = logging.getLogger("dspark.server")


def check_idle_timeout(seconds: float) -> None:
    if not 0 < seconds < inf:
        raise ValueError(f"the idle timeout must be a positive number of seconds, not {seconds}")


class Request(Struct):
    slot: int
    used_at: float
    held: range = range(0)


class QueuedStep(Struct):
    """A step message, from its arrival until its reply."""

    header: StepHeader
    frames: list[Any]  # the tap rows of each entry
    peer: bytes  # where the reply goes
    size: int  # in bytes
    received_at: float
    results: list[Result] = []
    drafter_seconds: float = 0.0


class Session(Struct, eq=False):
    token: bytes  # whoever knows it speaks for the session, so logs show the number instead
    number: int
    used_at: float
    last_id: int = -1
    requests: dict[str, Request] = {}
    queue: deque[QueuedStep] = field(default_factory=deque)


class Sessions:
    def __init__(self, slots: SlotPool, max_sessions: int, idle_timeout: float) -> None:
        self.by_token: dict[bytes, Session] = {}
        self.slots = slots
        self._max_sessions = max_sessions
        self._idle_timeout = idle_timeout
        self._opened = 0

    def open(self, now: float) -> Session:
        """At the limit, the longest-unused empty session makes room, which costs its client a hello."""
        if len(self.by_token) >= self._max_sessions:
            empty = (
                session for session in self.by_token.values() if not session.requests and not session.queue
            )
            oldest = min(empty, key=lambda session: session.used_at, default=None)
            if oldest is None:
                raise Refusal(Status.BUSY, f"all {self._max_sessions} sessions are in use")
            self.close(oldest)
        self._opened += 1
        session = Session(secrets.token_bytes(16), self._opened, now)
        self.by_token[session.token] = session
        log.debug("session %d opens", session.number)
        return session

    def find(self, header: SessionHeader) -> Session:
        session = self.by_token.get(header.session)
        if session is None:
            raise Refusal(
                Status.UNKNOWN_SESSION, "the session ended, or belongs to another run of the server"
            )
        if header.id <= session.last_id:
            raise Refusal(Status.STALE, f"the session has reached id {session.last_id}")
        return session

    def close(self, session: Session) -> None:
        for name in list(session.requests):
            self.release(session, name)
        del self.by_token[session.token]

    def open_request(self, session: Session, name: str, now: float) -> Request:
        request = session.requests[name] = Request(self.slots.take(), now)
        log.debug("session %d: request %r opens in slot %d", session.number, name, request.slot)
        return request

    def release(self, session: Session, name: str) -> None:
        if request := session.requests.pop(name, None):
            self.slots.give_back(request.slot)
            log.debug("session %d: request %r leaves slot %d", session.number, name, request.slot)

    def expire(self, now: float) -> int:
        """Drops idle requests and sessions, and returns how many slots that freed."""
        oldest_kept, used = now - self._idle_timeout, self.slots.used
        for session in list(self.by_token.values()):
            if session.queue:
                continue
            for name, request in list(session.requests.items()):
                if request.used_at < oldest_kept:
                    log.info("session %d: request %r expired", session.number, name)
                    self.release(session, name)
            if session.used_at < oldest_kept and not session.requests:
                self.close(session)
        return used - self.slots.used
