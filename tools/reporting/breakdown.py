"""Accepted length by the prompts' source and by concurrency, and of the drafter beside lookup."""

from typing import Any

import numpy as np

from .acceptance import Jumps, bounds, bucket
from .costs import best_row, project
from .intervals import Sums, ratio
from .rounds import LOGGED, MAX_SOURCES, RIVALS, Batch, Log

_BATCH_EDGES = np.array([1, *(1 + (1 << power) for power in range(10))])


class BySource:
    def __init__(self) -> None:
        self._ways = {way: _Lengths(MAX_SOURCES + 1) for way in (LOGGED, "lookup", "both")}

    def add(self, batch: Batch) -> None:
        for way in self._ways.keys() & batch.ways:
            self._ways[way].add(batch, way, batch.sources)

    def summary(self, log: Log, is_live: bool) -> list[dict[str, Any]]:
        if not any(log.sources):
            return []
        logged, lookup, both = self._ways.values()
        return [
            {
                "source": name,
                **logged.describe("accepted_length", is_live, index),
                **lookup.describe("lookup_accepted_length", is_live, index),
                **both.describe("both_accepted_length", is_live, index),
                "rounds": rounds,
            }
            for name, index in log.sources.items()
            if (rounds := logged.count(is_live, index))
        ]


class ByConcurrency:
    def __init__(self) -> None:
        self._lengths = _Lengths(len(_BATCH_EDGES))
        self._calls, self._seconds = Sums(2, len(_BATCH_EDGES)), Sums(2, len(_BATCH_EDGES))

    def add(self, batch: Batch) -> None:
        cells = bucket(_BATCH_EDGES, batch.sharers)
        self._lengths.add(batch, LOGGED, cells)
        cells, shares = cells + batch.is_live * len(_BATCH_EDGES), ~np.isnan(batch.latencies) / batch.sharers
        self._calls.add(cells, batch.groups, shares)
        self._seconds.add(cells, batch.groups, shares * np.nan_to_num(batch.latencies))

    def summary(self, is_live: bool) -> list[dict[str, Any]]:
        calls, seconds = (sums[int(is_live)].sum(1) for sums in (self._calls, self._seconds))
        return [
            {
                **bounds(_BATCH_EDGES, index),
                "rounds": rounds,
                **self._lengths.describe("accepted_length", is_live, index),
                "call_seconds": float(seconds[index] / calls[index]) if calls[index] else None,
            }
            for index in range(len(_BATCH_EDGES))
            if (rounds := self._lengths.count(is_live, index))
        ]


class Comparison:
    """Over the shadow requests for which lookup was scored."""

    def __init__(self) -> None:
        self._jumps = {way: Jumps(way) for way in RIVALS}

    def add(self, batch: Batch) -> None:
        for way in self._jumps.keys() & batch.ways:
            self._jumps[way].add(batch)

    def project(self, way: str, log: Log, longest: int, costs: dict[str, Any] | None) -> list[dict[str, Any]]:
        own_costs = costs | {"draft_seconds": 0.0} if costs and way == "lookup" else costs
        return project(self._jumps[way], log.overshoots[way], False, longest, own_costs)

    def summary(self, log: Log, longest: int, costs: dict[str, Any] | None) -> dict[str, Any] | None:
        if not longest or not self._jumps["lookup"].rounds[0].any():
            return None
        found = {}
        for way in self._jumps:
            rows = self.project(way, log, longest, costs)
            best = best_row(rows) or rows[-1]
            found[way] = rows[-1] | {
                key: best[key] for key in ("verify_length", "speedup", "speedup_interval")
            }
            del found[way]["round_seconds"]
        return found


class _Lengths:
    """Rounds and their tokens with every draft verified, as [is live, cell, group]."""

    def __init__(self, cells: int) -> None:
        self._cells, self._rounds, self._tokens = cells, Sums(2, cells), Sums(2, cells)

    def add(self, batch: Batch, way: str, cells: np.ndarray) -> None:
        cells, weights = cells + batch.is_live * self._cells, batch.ways[way].weights[:, -1]
        self._rounds.add(cells, batch.groups, weights)
        self._tokens.add(cells, batch.groups, weights * (batch.ways[way].accepted + 1))

    def count(self, is_live: bool, cell: int) -> int:
        return round(self._rounds[int(is_live), cell].sum())

    def describe(self, name: str, is_live: bool, cell: int) -> dict[str, Any]:
        return ratio(name, self._tokens[int(is_live), cell], self._rounds[int(is_live), cell], least=1.0)
