"""Running totals of acceptance and latency, in fixed memory."""

from collections import defaultdict
from typing import Any

import numpy as np

from ...engines.log.schema import MAX_DRAFTS
from .intervals import Sums, ratio, share
from .rounds import LOGGED, Batch

_CONTEXT_EDGES = np.array([0, *(64 << power for power in range(20))])
_MARGIN_EDGES = np.array([0, 0.25, 0.5, 1, 2, 4, 8])


class ByPosition:
    def __init__(self) -> None:
        self._offered, self._reached, self._accepted = (Sums(MAX_DRAFTS) for _ in range(3))

    def add(self, batch: Batch) -> None:
        pairs = (self._offered, batch.known), (self._reached, batch.reached), (self._accepted, batch.survived)
        for sums, counted in pairs:
            rounds, drafts = np.nonzero(counted)
            sums.add(drafts, batch.groups[rounds])

    def summary(self) -> list[dict[str, Any]]:
        rows = zip(self._offered.totals, self._reached.totals, self._accepted.totals, strict=True)
        return [
            {
                "position": position,
                "offered": int(offered.sum()),
                "reached": int(reached.sum()),
                "accepted": int(accepted.sum()),
                **share("acceptance", accepted, reached),
                **share("survival", accepted, offered),
            }
            for position, (offered, reached, accepted) in enumerate(rows, 1)
            if offered.any()
        ]


class ByContext:
    def __init__(self) -> None:
        self._offered, self._first, self._rounds, self._length = (Sums(len(_CONTEXT_EDGES)) for _ in range(4))

    def add(self, batch: Batch) -> None:
        cells, groups = bucket(_CONTEXT_EDGES, batch.positions), batch.groups
        is_anchor = batch.ways[LOGGED].weights[:, -1]
        self._offered.add(cells, groups, batch.offered > 0)
        self._first.add(cells, groups, batch.accepted > 0)
        self._rounds.add(cells, groups, is_anchor)
        self._length.add(cells, groups, is_anchor * (batch.accepted + 1))

    def summary(self) -> list[dict[str, Any]]:
        return [
            {
                **bounds(_CONTEXT_EDGES, index),
                "offered": int(offered.sum()),
                **share("acceptance", self._first[index], offered),
                **ratio("accepted_length", self._length[index], self._rounds[index], least=1.0),
            }
            for index, offered in enumerate(self._offered.totals)
            if offered.any()
        ]


class ByMargin:
    def __init__(self) -> None:
        self._reached, self._accepted = Sums(len(_MARGIN_EDGES)), Sums(len(_MARGIN_EDGES))

    def add(self, batch: Batch) -> None:
        counted = batch.reached & ~np.isnan(batch.margins)
        cells, groups = bucket(_MARGIN_EDGES, batch.margins[counted]), batch.groups[counted.nonzero()[0]]
        self._reached.add(cells, groups)
        self._accepted.add(cells, groups, batch.survived[counted])

    def summary(self) -> list[dict[str, Any]]:
        return [
            {
                **bounds(_MARGIN_EDGES, index),
                "reached": int(reached.sum()),
                **share("acceptance", self._accepted[index], reached),
            }
            for index, reached in enumerate(self._reached.totals)
            if reached.any()
        ]


class Jumps:
    """The rounds of live speculation, as [is live, verify length, group]."""

    def __init__(self, way: str = LOGGED) -> None:
        self.rounds, self.accepted, self.undrafted, self.unverified = (
            Sums(2, MAX_DRAFTS + 1) for _ in range(4)
        )
        self._way = way

    def add(self, batch: Batch) -> None:
        way = batch.ways[self._way]
        longest, (rounds, lengths) = way.weights.shape[1] - 1, np.nonzero(way.weights)
        cells, groups = batch.is_live[rounds] * (MAX_DRAFTS + 1) + lengths, batch.groups[rounds]
        weights, accepted, drafts = way.weights[rounds, lengths], way.accepted[rounds], way.drafts[rounds]
        self.rounds.add(cells, groups, weights)
        self.accepted.add(cells, groups, weights * np.minimum(accepted, lengths))
        self.undrafted.add(cells, groups, weights * (drafts == 0))
        is_cut = (accepted == way.offered[rounds]) & (accepted < np.minimum(drafts, lengths))
        self.unverified.add(cells, groups, weights * is_cut)
        for sums in (self.rounds, self.accepted, self.undrafted, self.unverified):
            # A verify length beyond every block so far has behaved like the longest.
            sums.totals[:, longest + 1 :] = sums.totals[:, longest, None]


class Latencies:
    """Counted to three significant digits, which bounds the number of distinct values.

    A call counts once, however many rounds shared it.
    """

    def __init__(self) -> None:
        self._microseconds: dict[float, float] = defaultdict(float)
        self._total = 0.0

    def add(self, batch: Batch) -> None:
        is_timed = ~np.isnan(batch.latencies)
        seconds, shares = batch.latencies[is_timed], 1 / batch.sharers[is_timed]
        self._total += float(seconds @ shares)
        unit = 10 ** np.floor(np.log10((seconds * 1e6).clip(100)) - 2)
        values, which = np.unique(np.round(seconds * 1e6 / unit) * unit, return_inverse=True)
        for value, calls in zip(values.tolist(), np.bincount(which, shares).tolist(), strict=True):
            self._microseconds[value] += calls

    def summary(self) -> dict[str, Any] | None:
        if not self._microseconds:
            return None
        values, counts = np.array(sorted(self._microseconds.items())).T
        calls = float(counts.cumsum()[-1])

        def percentile(rank: int) -> float:
            return float(values[np.searchsorted(100 * counts.cumsum(), rank * calls)]) / 1e6

        ranks = {f"p{rank}": percentile(rank) for rank in (50, 90, 99)}
        return {"calls": round(calls), "mean": self._total / calls, **ranks, "max": percentile(100)}


def bucket(edges: np.ndarray, values: np.ndarray) -> np.ndarray:
    return np.searchsorted(edges, values, "right") - 1


def bounds(edges: np.ndarray, index: int) -> dict[str, Any]:
    return {"from": edges[index].item(), "below": edges[index + 1].item() if index + 1 < len(edges) else None}
