"""Counts rounds by how they ended, and tells the log. vLLM's own metrics cannot tell padding from drafts."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from math import inf
from time import monotonic

from ...client import Draft, Status

logger = logging.getLogger("dspark.engines")

_INTERVAL = 10.0  # seconds between summaries, and between warnings of one kind
_DRAFTED = (Status.OK, Status.PARTIAL)
_OUTAGES = (
    Status.TIMEOUT,
    Status.UNAVAILABLE,
    Status.WRONG_DRAFTER,
    Status.BAD_REPLY,
    Status.FAILED,
    Status.UNSUPPORTED_VERSION,
)


class Tally:
    def __init__(self, clock: Callable[[], float] = monotonic) -> None:
        self.rounds: Counter[Status] = Counter()  # since the start
        self._clock = clock
        self._reported: Counter[Status] = Counter()
        self._report_at = clock() + _INTERVAL
        self._accepted: Counter[int] = Counter()  # verified blocks since the last summary, by drafts accepted
        self._calls, self._waited = 0, 0.0
        self._warn_at: dict[Status, float] = {}
        self._outage: tuple[float, int] | None = None  # a logged one: its start, and the rounds lost before

    def count_call(self, drafts: Sequence[Draft], seconds: float) -> None:
        self._calls += 1
        self._waited += seconds
        if self._outage and not any(draft.status in _OUTAGES for draft in drafts):
            since, lost_before = self._outage
            self._outage = None
            logger.warning(
                "sidecar outage over after %.1f s and %d rounds without drafts",
                self._clock() - since,
                self._lost() - lost_before,
            )
        for draft in drafts:
            if draft.status not in _DRAFTED:
                self._warn(draft)
            self.rounds[draft.status] += 1

    def count_verified(self, accepted: int) -> None:
        self._accepted[accepted] += 1

    def report_if_due(self) -> None:
        if self._clock() >= self._report_at:
            self.report()

    def report(self) -> None:
        recent, self._reported = self.rounds - self._reported, self.rounds.copy()
        self._report_at = self._clock() + _INTERVAL
        if not recent:
            return
        parts = ["rounds: " + ", ".join(f"{count} {status}" for status, count in recent.most_common())]
        if blocks := self._accepted.total():
            length = 1 + sum(accepted * count for accepted, count in self._accepted.items()) / blocks
            parts.append(f"accepted length {length:.2f} over {blocks} verified blocks")
        parts.append(f"mean wait {1000 * self._waited / self._calls:.2f} ms")
        logger.info("sidecar %s", "; ".join(parts))
        self._accepted.clear()
        self._calls, self._waited = 0, 0.0

    def _lost(self) -> int:
        return sum(self.rounds[status] for status in _OUTAGES)

    def _warn(self, draft: Draft) -> None:
        now = self._clock()
        if now < self._warn_at.get(draft.status, -inf):
            return
        self._warn_at[draft.status] = now + _INTERVAL
        cause = f"{draft.status}: {draft.detail}" if draft.detail else str(draft.status)
        if draft.status in _OUTAGES:
            self._outage = self._outage or (now, self._lost())
            logger.warning(
                "sidecar outage (%s). Decoding goes on without drafts, which vLLM reports as low acceptance",
                cause,
            )
        else:
            logger.warning("a request got no drafts from the sidecar (%s)", cause)
