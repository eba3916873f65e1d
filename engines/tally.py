"""Counts rounds by how they ended, and tells the log. vLLM's own metrics cannot tell padding from drafts."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from math import inf
from time import monotonic

from ..client import Draft, Status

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
    def __init__(self, clock: Callable[[], float] = monotonic, *, is_shadow: bool = False) -> None:
        self._is_shadow = is_shadow
        self.rounds: Counter[str] = Counter()  # since the start
        self._clock = clock
        self._reported: Counter[str] = Counter()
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

    def count_shadowed(self, reply: Draft | str, accepted: int | None) -> None:
        """`reply` is just a status if no call was made."""
        if isinstance(reply, str):
            self.rounds[reply] += 1
        else:
            self.count_call([reply], reply.seconds)
        if accepted is not None:
            self.count_verified(accepted)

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
            # Drafting at every position overstates the accepted length, so only a report gives that.
            shadowed = f"{length - 1:.2f} drafts matched at each of {blocks} positions"
            verified = f"accepted length {length:.2f} over {blocks} verified blocks"
            parts.append(shadowed if self._is_shadow else verified)
        parts.append(f"mean wait {1000 * self._waited / max(self._calls, 1):.2f} ms")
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
            effect = "" if self._is_shadow else ", which vLLM reports as low acceptance"
            logger.warning("sidecar outage (%s). Decoding goes on without drafts%s", cause, effect)
        else:
            logger.warning("a request got no drafts from the sidecar (%s)", cause)
