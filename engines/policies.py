"""How many of each request's drafts to verify.

A draft's confidence depends on the drafts before it, and not on the draft itself. Each policy here admits a
request's drafts in order, and never reads a confidence past the first that it refuses. So no token has a
say in its own admission, which keeps sampled drafts exact.
"""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, takewhile
from numbers import Integral, Real
from operator import mul
from typing import Protocol

from .costs import CostTable


class VerifyPolicy(Protocol):
    def lengths(self, confidences: Sequence[Sequence[float]]) -> list[int]:
        """A verify length for each request of a step. One without drafts has no confidences."""


@dataclass(frozen=True)
class FixedLength:
    """The first `length` drafts, which may be none."""

    length: int

    def __post_init__(self) -> None:
        if not isinstance(self.length, Integral) or self.length < 0:
            raise ValueError(f"a verify length must be whole and at least 0, not {self.length!r}")

    def lengths(self, confidences: Sequence[Sequence[float]]) -> list[int]:
        return [min(self.length, len(each)) for each in confidences]


@dataclass(frozen=True)
class Threshold:
    """The drafts whose chance of becoming output, the running product of confidences, is `least` or more."""

    least: float

    def __post_init__(self) -> None:
        if not isinstance(self.least, Real) or not 0 <= self.least <= 1:
            raise ValueError(f"a verify threshold must be from 0 to 1, not {self.least!r}")

    def lengths(self, confidences: Sequence[Sequence[float]]) -> list[int]:
        survivals = (accumulate(each, mul) for each in confidences)
        return [len(list(takewhile(lambda chance: chance >= self.least, each))) for each in survivals]


@dataclass(frozen=True)
class Scheduler:
    """The DSpark paper's rule: admit the likeliest drafts for as long as expected tokens per second rise."""

    costs: CostTable

    def lengths(self, confidences: Sequence[Sequence[float]]) -> list[int]:
        costs, count = self.costs, len(confidences)
        lengths, rows, tokens = [0] * count, count, float(count)
        seconds = self._pass(count - 1) if costs.batched else count * self._pass(0)
        seconds += costs.draft_seconds or 0.0
        # Each request's next draft, by its negated survival.
        waiting = [(-each[0], request) for request, each in enumerate(confidences) if len(each)]
        heapq.heapify(waiting)
        while waiting:
            key, request = heapq.heappop(waiting)
            survival, before = -key, rows - 1 if costs.batched else lengths[request]
            extra = self._pass(before + 1) - self._pass(before)
            if survival * seconds <= tokens * extra:  # (tokens + survival) / (seconds + extra) is no higher
                if costs.batched:
                    break
                continue  # another request's pass is at another length, where a row may be cheaper
            rows, tokens, seconds = rows + 1, tokens + survival, seconds + extra
            lengths[request] += 1
            if lengths[request] < len(confidences[request]):
                heapq.heappush(waiting, (key * confidences[request][lengths[request]], request))
        return lengths

    @cached_property
    def _times(self) -> list[float]:
        """Kernels can make a pass cheaper than a shorter one. Such a bump must not stop the search."""
        return list(accumulate(reversed(self.costs.verify_seconds), min))[::-1]

    def _pass(self, drafts: int) -> float:
        """Past the table's end, each row costs what the table's rows do on average."""
        times = self._times
        last = len(times) - 1
        if drafts <= last:
            return times[drafts]
        return times[last] + (drafts - last) * (times[last] - times[0]) / last
