"""A server's last seconds: whom it tells that it is going, and whom it waits for."""

import logging
from collections.abc import Callable
from math import inf

from ..protocol.messages import MOST_SECONDS, VERSION, Notice
from ..protocol.statuses import OK
from .sessions import Session, Sessions

log = logging.getLogger("dspark.server")

DEFAULT_GRACE = 20.0  # under the 30 s after which Kubernetes kills a Pod
_IDLE_SECONDS = 5.0  # without a step; a client moves requests only inside its engine's calls


def check_grace(seconds: float) -> None:
    if not 0 <= seconds <= MOST_SECONDS:
        raise ValueError(f"the grace must be a number of seconds, 0 or more, not {seconds}")


class Drain:
    def __init__(self, sessions: Sessions, most_peers: int, send: Callable[[bytes, Notice], None]) -> None:
        self._sessions, self._most_peers, self._send = sessions, most_peers, send
        self._ends_at = inf
        self._is_announced = False
        # Tokens by connection. They outlast an idle session, whose client may yet bring a request here.
        self._audience: dict[bytes, bytes] = {}

    def begin(self, ends_at: float) -> None:
        self._ends_at = min(self._ends_at, ends_at)
        self._sessions.is_draining = True

    def seconds_left(self, now: float) -> float:
        return max(0.0, self._ends_at - now)

    def subscribe(self, session: Session) -> None:
        self.unsubscribe(address := session.peer.address)
        self._audience[address] = session.token
        if len(self._audience) > self._most_peers:
            self.unsubscribe(next(iter(self._audience)))

    def unsubscribe(self, address: bytes) -> None:
        self._audience.pop(address, None)

    def is_over(self, now: float) -> bool:
        """Announces the drain, the first time."""
        if not self._is_announced:
            self._is_announced, used = True, self._sessions.slots.used
            log.info("draining for up to %.0f s, with %d requests open", self.seconds_left(now), used)
            self._tell(self.seconds_left(now), None)
        return now >= self._ends_at or not any(
            _is_moving(session, now) for session in self._sessions.by_token.values()
        )

    def finish(self) -> None:
        """After the last reply."""
        if self._sessions.is_draining:
            if left := self._sessions.slots.used:
                log.warning("stopping with %d requests still open; their clients must resend them", left)
            self._tell(0.0, True)

    def _tell(self, seconds: float, gone: bool | None) -> None:
        for address, token in self._audience.items():
            self._send(address, Notice(token, gone, v=VERSION, id=None, status=OK, draining=seconds))


def _is_moving(session: Session, now: float) -> bool:
    is_able = session.may_move and not session.stays and now < session.used_at + _IDLE_SECONDS
    return is_able and bool(session.requests) and not session.peer.has_gone
