"""Counts rounds by how they ended, for the log and metrics. vLLM's own cannot tell padding from drafts."""

import logging
import threading
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable
from copy import deepcopy
from dataclasses import dataclass, field

logger = logging.getLogger("dspark.engines")

_INTERVAL = 10.0  # seconds from a first unreported round to its summary
WAIT_BOUNDS = tuple(float(f"{step}e{power}") for power in range(-4, 1) for step in (1, 2, 3, 5))  # seconds


@dataclass
class Totals:
    rounds: Counter[str] = field(default_factory=Counter)  # by status
    blocks: Counter[tuple[str, int, int]] = field(default_factory=Counter)  # by source, offered and accepted
    waits: Counter[int] = field(default_factory=Counter)  # calls, by their place in WAIT_BOUNDS
    waited: float = 0.0
    clamped_rows: int | None = None  # None where the engine never clamps taps


class Tally:
    """A timer writes the summary, so that it comes whether or not another step does."""

    def __init__(self, *, is_shadow: bool = False) -> None:
        self._is_shadow = is_shadow
        self._totals, self._reported = Totals(), Totals()
        self._lock = threading.Lock()
        self._timer: threading.Timer | None = None

    @property
    def rounds(self) -> Counter[str]:
        return self.totals().rounds

    def totals(self) -> Totals:
        """Since the start."""
        with self._lock:
            return deepcopy(self._totals)

    def count_rounds(self, statuses: Iterable[str]) -> None:
        with self._lock:
            self._totals.rounds.update(statuses)
            if self._timer is None:
                self._timer = threading.Timer(_INTERVAL, self.report)
                self._timer.daemon = True
                self._timer.start()

    def count_wait(self, seconds: float) -> None:
        with self._lock:
            self._totals.waits[bisect_left(WAIT_BOUNDS, seconds)] += 1
            self._totals.waited += seconds

    def count_verified(self, offered: int, accepted: int, source: str = "drafter") -> None:
        """One block's real drafts, without any padding."""
        with self._lock:
            self._totals.blocks[source, offered, accepted] += 1

    def count_clamped(self, rows: int) -> None:
        with self._lock:
            self._totals.clamped_rows = (self._totals.clamped_rows or 0) + rows

    def report(self) -> None:
        with self._lock:
            if self._timer:
                self._timer.cancel()
            self._timer, now = None, deepcopy(self._totals)
            before, self._reported = self._reported, now
        if not (rounds := now.rounds - before.rounds):
            return
        parts = ["rounds: " + ", ".join(f"{count} {status}" for status, count in rounds.most_common())]
        recent = now.blocks - before.blocks
        if blocks := recent.total():
            mean = sum(accepted * count for (_, _, accepted), count in recent.items()) / blocks
            # Drafting at every position overstates the accepted length, so only a report gives that.
            shadowed = f"{mean:.2f} drafts matched at each of {blocks} positions"
            verified = f"accepted length {1 + mean:.2f} over {blocks} verified blocks"
            parts.append(shadowed if self._is_shadow else verified)
        calls = max(now.waits.total() - before.waits.total(), 1)
        parts.append(f"mean wait {1000 * (now.waited - before.waited) / calls:.2f} ms")
        if clamped := (now.clamped_rows or 0) - (before.clamped_rows or 0):
            parts.append(f"{clamped} rows clamped")
        logger.info("sidecar %s", "; ".join(parts))
