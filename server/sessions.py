"""Who owns which slot, and for how long."""

import logging
import secrets
from collections import deque
from collections.abc import Callable
from math import inf
from typing import Any

import numpy as np
from msgspec import Struct, field

from ..protocol.memory import Channel, create_channel
from ..protocol.messages import Result, SessionHeader, SharedMemory, StepHeader
from ..protocol.statuses import Status
from .arrivals import Arrivals
from .faults import Refusal
from .peers import Peer
from .slots import SlotPool

log = logging.getLogger("dspark.server")

_MOST_CHANNELS = 32  # each may grow to its whole size; later sessions use the socket
_SWEEP_SECONDS = 0.1
_SILENT_SHARE = 1 / 3  # of the idle timeout, after which a connected client's slots may go to others


def check_idle_timeout(seconds: float) -> None:
    if not 0 < seconds < inf:
        raise ValueError(f"the idle timeout must be a positive number of seconds, not {seconds}")


class Request(Struct, eq=False):
    name: str
    slot: int
    used_at: float
    held: range = range(0)
    last_draft: int = 0  # its number among all of the server's


class QueuedStep(Struct, eq=False):
    """A step message, from its arrival until its reply."""

    header: StepHeader
    frames: list[Any]  # the tap rows of each entry
    peer: bytes  # where the reply goes
    size: int  # in bytes
    received_at: float
    shared: np.ndarray | None = None  # all entries' rows, if they are in shared memory
    channel: Channel | None = None  # if it came through a pipe
    offer: SharedMemory | None = None
    deadline: float = inf  # for its last batch to end
    halfway: float = inf  # through the time that its client gave it
    is_prompt: bool = False
    results: list[Result] = []
    unfinished: int = 0  # of its tasks
    drafter_seconds: float = 0.0


class Session(Struct, eq=False):
    token: bytes  # whoever knows it speaks for the session, so logs show the number instead
    number: int
    used_at: float
    last_id: int = -1
    requests: dict[str, Request] = {}
    queue: deque[QueuedStep] = field(default_factory=deque)
    started: deque[QueuedStep] = field(default_factory=deque)
    drafted: int = 0  # counts its drafts, for comparing with other sessions'
    allowance: float = inf  # the time that its last ordinary step was given
    peer: Peer = Peer(b"")  # of its last message
    arrivals: Arrivals = field(default_factory=Arrivals)
    channel: Channel | None = None
    offer: SharedMemory | None = None  # of that
    wants_notices: bool = False
    may_move: bool = False
    stays: bool | None = None  # its requests have nowhere to go, by its last step

    @property
    def is_waiting(self) -> bool:
        return bool(self.queue or self.started)


class Sessions:
    def __init__(
        self, slots: SlotPool, max_sessions: int, idle_timeout: float, lacks_pages: Callable[[], bool]
    ) -> None:
        self.by_token: dict[bytes, Session] = {}
        self.by_pipe: dict[int, Session] = {}  # those that share, by the descriptor on which steps arrive
        self.slots = slots
        self.reclaimed = 0  # requests whose slot went to another
        self.is_draining = False
        self._max_sessions = max_sessions
        self._idle_timeout = idle_timeout
        self._opened = 0
        self._searched_at = self._swept_at = -inf
        self._lacks_pages = lacks_pages

    def open(self, now: float) -> Session:
        """At the limit, the longest-unused empty session makes room, which costs its client a hello."""
        if len(self.by_token) >= self._max_sessions:
            empty = (
                session
                for session in self.by_token.values()
                if not session.requests and not session.is_waiting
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
        self.stop_sharing(session)

    def share(self, session: Session, size: int) -> SharedMemory | None:
        if not session.channel and len(self.by_pipe) < _MOST_CHANNELS and (made := create_channel(size)):
            session.offer, session.channel = made
            self.by_pipe[session.channel.inbound] = session
        return session.offer

    def stop_sharing(self, session: Session) -> None:
        if session.channel:
            del self.by_pipe[session.channel.inbound]
            session.channel.close()
            session.offer = session.channel = None

    def open_request(self, session: Session, name: str, now: float) -> Request:
        if self.is_draining:  # `full` sends a client of any release to another replica
            raise Refusal(Status.FULL, "the server is draining, and takes no new request")
        if now >= self._swept_at + _SWEEP_SECONDS and self._lacks_pages():
            self._release_the_dead(now)
        if self.slots.used == self.slots.size and now != self._searched_at:
            self._reclaim(now)
        request = session.requests[name] = Request(name, self.slots.take(), now)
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
            if session.is_waiting:
                continue
            for name, request in list(session.requests.items()):
                if request.used_at < oldest_kept:
                    log.info("session %d: request %r expired", session.number, name)
                    self.release(session, name)
            if session.used_at < oldest_kept and not session.requests:
                self.close(session)
        return used - self.slots.used

    def _release_the_dead(self, now: float) -> None:
        """Their pages would otherwise come out of a live request's context."""
        self._swept_at = now
        for session in self.by_token.values():
            if session.requests and not session.is_waiting and session.peer.has_gone:
                self.reclaimed += len(session.requests)
                for name in list(session.requests):
                    self.release(session, name)

    def _reclaim(self, now: float) -> None:
        """Frees one slot of a client that has gone or is frozen. If it does return, it resends the window."""
        heard_since = now - _SILENT_SHARE * self._idle_timeout
        holders = (each for each in self.by_token.values() if each.requests and not each.is_waiting)
        for session in holders:
            if session.used_at < heard_since or session.peer.has_gone:
                name = min(session.requests.values(), key=lambda request: request.used_at).name
                log.info("session %d is absent, so request %r gives up its slot", session.number, name)
                self.release(session, name)
                self.reclaimed += 1
                return
        self._searched_at = now  # the rest of this turn's entries need not look again
