"""An adapter's figures for Prometheus, on their own port: an engine's /metrics may be in another process."""

from collections import Counter
from collections.abc import Iterator
from itertools import accumulate

from prometheus_client import CollectorRegistry, make_wsgi_app
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.metrics_core import Metric

from ..client import Client, Status
from ..protocol.scrapes import ScrapeServer
from .tally import WAIT_BOUNDS, Tally, Totals


def serve_metrics(address: str, tally: Tally, client: Client) -> ScrapeServer:
    registry = CollectorRegistry()
    registry.register(_Collector(tally, client))
    return ScrapeServer(address, make_wsgi_app(registry))


class _Collector:
    def __init__(self, tally: Tally, client: Client) -> None:
        self._tally, self._client = tally, client

    def collect(self) -> Iterator[Metric]:
        totals = self._tally.totals()
        rounds = CounterMetricFamily("dspark_engine_rounds", "One a request in each step.", labels=["status"])
        for status in dict.fromkeys((*Status, *totals.rounds)):
            rounds.add_metric([str(status)], totals.rounds[status])
        yield rounds
        yield from _by_position(totals)
        counts = accumulate(totals.waits[place] for place in range(len(WAIT_BOUNDS) + 1))
        yield HistogramMetricFamily(
            "dspark_engine_wait_seconds",
            "A step's time in its call to the sidecar.",
            buckets=list(zip((*map(str, WAIT_BOUNDS), "+Inf"), counts, strict=True)),
            sum_value=totals.waited,
        )
        breakers = GaugeMetricFamily(
            "dspark_engine_breaker_open", "1 while steps pass a silent sidecar over.", labels=["endpoint"]
        )
        for endpoint, is_open in self._client.open_breakers.items():
            breakers.add_metric([endpoint], is_open)
        yield breakers
        restored = self._client.restored_rows
        yield CounterMetricFamily(
            "dspark_engine_restored_rows", "Rows from the sidecar's prefix cache.", restored
        )
        if totals.clamped_rows is not None:
            yield CounterMetricFamily(
                "dspark_engine_clamped_rows", "Rows of taps that the engine clamped.", totals.clamped_rows
            )


def _by_position(totals: Totals) -> Iterator[Metric]:
    verified: Counter[tuple[str, int]] = Counter()
    accepted: Counter[tuple[str, int]] = Counter()
    for (source, offered, held), count in totals.blocks.items():
        for position in range(offered):
            verified[source, position] += count
            accepted[source, position] += count * (position < held)
    for name, counts in (("verified", verified), ("accepted", accepted)):
        family = CounterMetricFamily(
            f"dspark_engine_{name}_drafts", f"Drafts {name}, without padding.", labels=["source", "position"]
        )
        for (source, position), count in counts.items():
            family.add_metric([source, str(position)], count)
        yield family
