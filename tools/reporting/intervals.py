"""Ratios with 95% intervals. A request's rounds resemble each other, so the request is the unit of chance."""

from collections.abc import Sequence
from math import sqrt
from statistics import NormalDist
from typing import Any

import numpy as np

GROUPS = 256
"""Requests are dealt into this many groups, and sums are kept by group. That takes fixed memory, and groups
are as independent as the requests in them."""


class Sums:
    """Totals [*shape, GROUPS]."""

    def __init__(self, *shape: int) -> None:
        self.totals = np.zeros((*shape, GROUPS))

    def add(self, cells: np.ndarray | int, groups: np.ndarray, weights: np.ndarray | None = None) -> None:
        """`cells` are flat indices into the shape."""
        counts = np.bincount(cells * GROUPS + groups, weights)
        self.totals.reshape(-1)[: len(counts)] += counts

    def __getitem__(self, index: Any) -> np.ndarray:
        return self.totals[index]


def ratio(name: str, numerators: np.ndarray, denominators: np.ndarray, least: float = 0.0) -> dict[str, Any]:
    """The ratio of two sums by group, as `name` and `name_interval`. One request gives no interval."""
    value, error, quantile = _estimate(numerators, denominators)
    interval = None
    if value is not None and quantile:
        interval = [max(least, value - quantile * error), value + quantile * error]
    return {name: value, f"{name}_interval": interval}


def difference(name: str, one: Sequence[np.ndarray], other: Sequence[np.ndarray]) -> dict[str, Any]:
    """One ratio less another. Each is numerators and denominators by group, of the same requests."""
    values = [float(top.sum() / bottom.sum()) for top, bottom in (one, other)]
    pulls = [
        (top - each * bottom) / bottom.sum() for each, (top, bottom) in zip(values, (one, other), strict=True)
    ]
    value, groups, interval = values[0] - values[1], int(np.count_nonzero(one[1] + other[1])), None
    if groups > 1:
        error = sqrt(np.square(pulls[0] - pulls[1]).sum() * groups / (groups - 1))
        interval = [value + sign * _student_quantile(groups - 1) * error for sign in (-1, 1)]
    return {name: value, f"{name}_interval": interval}


def share(name: str, successes: np.ndarray, trials: np.ndarray) -> dict[str, Any]:
    """Like `ratio`, within 0 and 1: Wilson's interval, at the number of independent trials they are worth."""
    value, error, quantile = _estimate(successes, trials)
    interval = None
    if value is not None and quantile:
        worth = float(trials.sum())
        if error > 0:
            worth = min(worth, value * (1 - value) / error**2)
        pull = quantile**2 / worth
        centre, reach = value + pull / 2, sqrt(pull * value * (1 - value) + pull**2 / 4)
        interval = [max(0.0, (centre - reach) / (1 + pull)), min(1.0, (centre + reach) / (1 + pull))]
    return {name: value, f"{name}_interval": interval}


def _estimate(numerators: np.ndarray, denominators: np.ndarray) -> tuple[float | None, float, float]:
    """The ratio, its cluster-robust standard error, and that error's multiplier (0 if it is unknown)."""
    groups, total = int(np.count_nonzero(denominators)), float(denominators.sum())
    if not groups:
        return None, 0.0, 0.0
    value = float(numerators.sum()) / total
    if groups == 1:
        return value, 0.0, 0.0
    scatter = float(np.square(numerators - value * denominators).sum())
    return value, sqrt(scatter * groups / (groups - 1)) / total, _student_quantile(groups - 1)


def _student_quantile(freedom: int) -> float:
    """At 97.5%. From five degrees of freedom on, Fisher's expansion is within 0.2%."""
    if freedom < 5:
        return (12.706, 4.303, 3.182, 2.776)[freedom - 1]
    z = NormalDist().inv_cdf(0.975)
    terms = (
        z,
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
    )
    return sum(term / freedom**power for power, term in enumerate(terms))
