"""A server's counters. The loop only adds to plain numbers; Prometheus reads them when it scrapes.

Labels come from a fixed set of statuses, never from anything that a client sends.
"""

import logging
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import accumulate
from math import inf
from operator import attrgetter
from time import monotonic
from typing import Any

from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    InfoMetricFamily,
)
from prometheus_client.metrics_core import Metric

from ..protocol.info import ServerInfo
from ..protocol.statuses import ENTRY_STATUSES, MESSAGE_STATUSES, OK, Status
from .allow_list import AllowList
from .cache.prefixes import PrefixCache
from .sessions import QueuedStep, Sessions

log = logging.getLogger("dspark.server")

_STUCK_AFTER = 60.0  # seconds in one batch; far above any real one, a CPU's included
_QUIET_SECONDS = 10.0
_ROUTINE = (Status.UNKNOWN_SESSION, Status.UNKNOWN_REQUEST, Status.STALE)  # clients mend these by themselves
_SECONDS = tuple(float(f"{step}e{power}") for power in range(-4, 1) for step in (1, 1.5, 2, 3, 5, 7))
_BATCHES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 64, 128)
_EVENTS = {
    "inserts": "Entries that only inserted rows.",
    "received_bytes": "Bytes of the messages received.",
    "shared_bytes": "Bytes of the rows that came through shared memory.",
    "dropped_replies": "Replies whose client had gone or had stopped reading.",
    "expired_requests": "Requests that lost their slot for being idle.",
    "reclaimed_requests": "Requests of absent clients whose slot another request took.",
}
_CACHE_TOTALS = {  # each with its place in the cache
    "prefix_hits": ("hits", "Requests that got earlier rows from the prefix cache."),
    "prefix_misses": ("misses", "Requests that asked the prefix cache for rows, and got none."),
    "restored_rows": ("restored_rows", "Rows that requests got from the prefix cache."),
    "stored_rows": ("stored_rows", "Rows that were sent only for the prefix cache, and entered it."),
    "evicted_pages": ("index.evicted", "Cached pages that made room for others."),
    "cut_rows": ("pages.rows_cut", "Rows that live requests lost because the pool ran out."),
}
_CACHE_GAUGES = {
    "cached_pages": ("index.size", "Pages in the prefix cache, those that live requests share included."),
    "pool_pages": ("pages.total", "Pages in the pool."),
    "pool_pages_free": ("pages.free", "Pages that neither a request nor the prefix cache holds."),
    "pool_page_bytes": ("pages.page_bytes", "Bytes of one page."),
}


class Distribution:
    __slots__ = ("_bounds", "_counts", "_sum")

    def __init__(self, bounds: Sequence[float]) -> None:
        self._bounds = bounds
        self._counts = [0] * (len(bounds) + 1)
        self._sum = 0.0

    def add(self, value: float) -> None:
        self._counts[bisect_left(self._bounds, value)] += 1
        self._sum += value

    def summary(self) -> dict[str, Any]:
        """A percentile is the upper bound of the bucket that holds it; None past the last bucket."""
        totals = list(accumulate(self._counts))
        count, bounds = totals[-1], (*self._bounds, None)
        percentiles = {
            f"p{rank}": bounds[bisect_left(totals, count * rank / 100)] if count else None
            for rank in (50, 99)
        }
        return {"count": count, "mean": self._sum / count if count else None, **percentiles}

    def family(self, name: str, documentation: str) -> Metric:
        labels = (*(str(float(bound)) for bound in self._bounds), "+Inf")
        buckets = list(zip(labels, accumulate(self._counts), strict=True))
        return HistogramMetricFamily(name, documentation, buckets=buckets, sum_value=self._sum)


class Metrics:
    """All that probes see of a server: its state and its counters. It is a prometheus-client collector."""

    def __init__(self, info: ServerInfo, sessions: Sessions, cache: PrefixCache) -> None:
        self.rounds: dict[str, int] = dict.fromkeys(ENTRY_STATUSES, 0)
        self.refusals: dict[str, int] = dict.fromkeys(MESSAGE_STATUSES, 0)
        self.events = dict.fromkeys(_EVENTS, 0)
        self.step_seconds = Distribution(_SECONDS)
        self.replay_seconds = Distribution(_SECONDS)
        self.batch_size = Distribution(_BATCHES)
        self.ticked_at = inf  # when the loop last came round
        self.is_stopping = False
        self.allowed: AllowList | None = None
        self._info, self._sessions, self._cache = info, sessions, cache
        self._started = monotonic()
        self._quiet_until: dict[str, float] = {}

    @property
    def state(self) -> str:
        if self.is_stopping:
            return "stopping"
        if monotonic() > self.ticked_at + _STUCK_AFTER:
            return "stuck"
        return "draining" if self._sessions.is_draining else "serving"

    def count_step(self, step: QueuedStep, now: float) -> None:
        if step.results:
            self.step_seconds.add(now - step.received_at)
        if step.shared is not None:
            self.events["shared_bytes"] += step.shared.nbytes
        for result in step.results:
            if result.status is OK and result.ids is None:
                self.events["inserts"] += 1
            else:
                self.rounds[result.status] += 1
                if result.detail:
                    self._warn(result.status, result.detail)

    def count_refusal(self, status: Status, detail: str) -> None:
        self.refusals[status] += 1
        self._warn(status, detail)

    def snapshot(self) -> dict[str, Any]:
        return {
            "uptime_seconds": monotonic() - self._started,
            "draining": self._sessions.is_draining,
            "sessions": len(self._sessions.by_token),
            "slots": self._info.slots,
            "slots_used": self._sessions.slots.used,
            "rounds": self.rounds,
            "refusals": self.refusals,
            **self.events,
            **{
                name: attrgetter(path)(self._cache)
                for name, (path, _) in (_CACHE_TOTALS | _CACHE_GAUGES).items()
            },
            "step_seconds": self.step_seconds.summary(),
            "replay_seconds": self.replay_seconds.summary(),
            "batch_size": self.batch_size.summary(),
        }

    def collect(self) -> Iterator[Metric]:
        names = ("family", "identity", "fingerprint", "device", "dtype", "kv_format", "backend")
        yield InfoMetricFamily(
            "dspark_drafter", "What is served.", {name: getattr(self._info, name) or "" for name in names}
        )
        yield _by_status("dspark_rounds", "Entries that asked for drafts or failed.", self.rounds)
        yield _by_status("dspark_refusals", "Messages refused whole.", self.refusals)
        for name, documentation in _EVENTS.items():
            yield CounterMetricFamily(f"dspark_{name}", documentation, self.events[name])
        for family, figures in ((CounterMetricFamily, _CACHE_TOTALS), (GaugeMetricFamily, _CACHE_GAUGES)):
            for name, (path, documentation) in figures.items():
                yield family(f"dspark_{name}", documentation, attrgetter(path)(self._cache))
        yield GaugeMetricFamily("dspark_sessions", "Open sessions.", len(self._sessions.by_token))
        yield GaugeMetricFamily("dspark_slots", "Slots in all.", self._info.slots)
        yield GaugeMetricFamily("dspark_slots_used", "Slots that hold a request.", self._sessions.slots.used)
        yield GaugeMetricFamily("dspark_draining", "1 from SIGTERM on.", self._sessions.is_draining)
        yield GaugeMetricFamily(
            "dspark_allow_list_stale",
            "1 while the allowed keys cannot be read, and the last good ones stand.",
            self.allowed is not None and self.allowed.is_stale,
        )
        yield self.step_seconds.family("dspark_step_seconds", "From reading a step to sending its reply.")
        yield self.replay_seconds.family("dspark_replay_seconds", "The drafter's time for one batch.")
        yield self.batch_size.family("dspark_batch_size", "Requests in one batch.")

    def _warn(self, status: str, detail: str) -> None:
        if (now := monotonic()) >= self._quiet_until.get(status, 0.0):
            self._quiet_until[status] = now + _QUIET_SECONDS
            text = "%s: %s (more of these within %g s are only counted)"
            log.log(
                logging.INFO if status in _ROUTINE else logging.WARNING, text, status, detail, _QUIET_SECONDS
            )


def _by_status(name: str, documentation: str, counts: dict[str, int]) -> Metric:
    family = CounterMetricFamily(name, documentation, labels=["status"])
    for status, count in counts.items():
        family.add_metric([str(status)], count)
    return family
