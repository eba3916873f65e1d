"""Tells the log why rounds get no drafts, and when an outage is over, without flooding it."""

import logging
from collections.abc import Callable, Sequence
from math import inf
from time import monotonic

from ..client import Draft, Status

logger = logging.getLogger("dspark.engines")

_PAUSE_SECONDS = 10.0  # between warnings of one kind
_DRAFTED = (Status.OK, Status.PARTIAL)
_OUTAGES = (
    Status.TIMEOUT,
    Status.UNAVAILABLE,
    Status.WRONG_DRAFTER,
    Status.BAD_REPLY,
    Status.FAILED,
    Status.UNSUPPORTED_VERSION,
)


class Outages:
    """`remark` ends the warning that one has begun."""

    def __init__(self, remark: str = "", clock: Callable[[], float] = monotonic) -> None:
        self._remark, self._clock = remark, clock
        self._warn_at: dict[Status, float] = {}
        self._since: float | None = None  # the start of a logged one
        self._lost = 0  # rounds since then
        self._has_failed = False

    def follow(self, drafts: Sequence[Draft]) -> None:
        """Takes a call's answers, which may begin an outage or end it."""
        if self._since is not None and drafts and not any(draft.status in _OUTAGES for draft in drafts):
            seconds, self._since = self._clock() - self._since, None
            logger.warning(
                "sidecar outage over after %.1f s and %d rounds without drafts", seconds, self._lost
            )
        for draft in drafts:
            if draft.status not in _DRAFTED:
                self.warn(draft)

    def warn(self, draft: Draft) -> None:
        """Takes one round's reason for having no drafts."""
        now, is_outage = self._clock(), draft.status in _OUTAGES
        if now >= self._warn_at.get(draft.status, -inf):
            self._warn_at[draft.status] = now + _PAUSE_SECONDS
            cause = f"{draft.status}: {draft.detail}" if draft.detail else str(draft.status)
            if is_outage:
                logger.warning("sidecar outage (%s). Decoding goes on without drafts%s", cause, self._remark)
            else:
                logger.warning("a request got no drafts from the sidecar (%s)", cause)
            if is_outage and self._since is None:
                self._since, self._lost = now, 0
        self._lost += is_outage

    def failure(self, place: str, error: Exception) -> Draft:
        """The reason to give for an exception on the engine's side. Only the first shows its traceback."""
        logger.log(logging.DEBUG if self._has_failed else logging.ERROR, "drafting failed", exc_info=error)
        self._has_failed = True
        return Draft(Status.FAILED, detail=f"in {place}: {error!r}")
