"""Counts rounds by how they ended, for summaries. vLLM's own metrics cannot tell padding from drafts."""

import logging
from collections import Counter
from collections.abc import Callable
from time import monotonic

logger = logging.getLogger("dspark.engines")

_INTERVAL = 10.0  # seconds between summaries


class Tally:
    def __init__(self, clock: Callable[[], float] = monotonic, *, is_shadow: bool = False) -> None:
        self._clock, self._is_shadow = clock, is_shadow
        self.rounds: Counter[str] = Counter()  # by status, since the start
        self._reported: Counter[str] = Counter()
        self._report_at = clock() + _INTERVAL
        self._blocks = self._accepted = self._calls = 0  # these and the wait are since the last summary
        self._waited = 0.0

    def count_wait(self, seconds: float) -> None:
        self._calls += 1
        self._waited += seconds

    def count_verified(self, accepted: int) -> None:
        self._blocks += 1
        self._accepted += accepted

    def report_if_due(self) -> None:
        if self._clock() >= self._report_at:
            self.report()

    def report(self) -> None:
        recent, self._reported = self.rounds - self._reported, self.rounds.copy()
        self._report_at = self._clock() + _INTERVAL
        if not recent:
            return
        parts = ["rounds: " + ", ".join(f"{count} {status}" for status, count in recent.most_common())]
        if blocks := self._blocks:
            # Drafting at every position overstates the accepted length, so only a report gives that.
            shadowed = f"{self._accepted / blocks:.2f} drafts matched at each of {blocks} positions"
            verified = f"accepted length {1 + self._accepted / blocks:.2f} over {blocks} verified blocks"
            parts.append(shadowed if self._is_shadow else verified)
        parts.append(f"mean wait {1000 * self._waited / max(self._calls, 1):.2f} ms")
        logger.info("sidecar %s", "; ".join(parts))
        self._blocks = self._accepted = self._calls = 0
        self._waited = 0.0
