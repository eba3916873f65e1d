"""Where a step's requests share one pass, as in vLLM: the costs and the best verify length by batch size."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .costs import Costs, best_row

_LEAST_GAIN = 1.05  # below it, a batch size may as well go without drafts


def typical_batch(by_concurrency: Sequence[dict[str, Any]]) -> int:
    """The median round's, rounded up to its range's end."""
    rounds = np.cumsum([row["rounds"] for row in by_concurrency])
    return _size(by_concurrency[np.searchsorted(rounds, rounds[-1] / 2)]) if len(rounds) else 1


def costs_at(
    batch: int, given: Costs, by_concurrency: Sequence[dict[str, Any]], longest: int
) -> dict[str, Any]:
    """As `settle_costs` gives them, for a whole step. Lengths past the table's end get no cost."""
    assert given.verify
    if batch > len(given.verify):
        raise ValueError(
            f"the logs' steps have about {batch} requests, and the cost table ends at {len(given.verify)} "
            "rows; measure larger passes"
        )
    verify = given.verify[batch - 1 :: batch][: longest + 1]
    return {
        "source": "given",
        "batch": batch,
        "plain_seconds": verify[0] * (given.plain or given.verify[0]) / given.verify[0],
        "draft_seconds": _call_seconds(batch, by_concurrency) if given.draft is None else given.draft,
        "verify_seconds": verify,
    }


def plan_batches(
    given: Costs,
    by_concurrency: Sequence[dict[str, Any]],
    longest: int,
    project: Callable[[dict[str, Any]], list[dict[str, Any]]],
) -> list[dict[str, Any]]:
    """A row for each power of two that the table can price with a draft. It is judged at its largest size."""
    rows = []
    for batch in (1 << power for power in range((len(given.verify or ()) // 2).bit_length())):
        costs = costs_at(batch, given, by_concurrency, longest)
        if best := best_row(project(costs)):
            rows.append(
                {
                    "from": batch // 2 + 1,
                    "below": batch + 1,
                    "plain_seconds": costs["plain_seconds"],
                    "draft_seconds": costs["draft_seconds"],
                    "priced_drafts": len(costs["verify_seconds"]) - 1,
                    "verify_length": best["verify_length"] * (best["speedup"] >= _LEAST_GAIN),
                    **{key: best[key] for key in ("speedup", "speedup_interval")},
                }
            )
    return rows


def _size(row: dict[str, Any]) -> int:
    return int(row["below"] - 1 if row["below"] else row["from"])


def _call_seconds(batch: int, by_concurrency: Sequence[dict[str, Any]]) -> float:
    """Past the largest logged batch it grows in proportion, which is the most that it can."""
    calls = {_size(row): row["call_seconds"] for row in by_concurrency if row["call_seconds"] is not None}
    if not calls:
        return 0.0
    return float(np.interp(batch, list(calls), list(calls.values()))) * max(1, batch / max(calls))
