"""Fits one temperature for each draft position, left to right, on the running product's calibration error."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ...server._calibration import LEAST_TEMPERATURE, MOST_TEMPERATURE, Calibration
from ._confidence import bin_of, tempered
from ._rounds import Log

LEAST_DRAFTS = 200  # at a position; with fewer, a fit is mostly noise
SAMPLE_ROUNDS = 200_000  # leaves a calibration error of about 0.2% to chance
_GRID = 41


@dataclass(frozen=True)
class Fit:
    calibration: Calibration
    rounds: int
    positions: list[dict[str, Any]]


def fit_log(log: Log) -> Fit:
    logits, offered, accepted = _sample(log)
    drafters = log.distinct("drafter")
    if any(run.mode is None for run in log.runs.values()) or not drafters:
        raise ValueError(
            "some rounds come before their run's first line, which names the drafter and its calibration; "
            "give rotated logs oldest first, or keep to one drafter's runs with --drafter"
        )
    if len(drafters) > 1:
        found = ", ".join(repr(identity[:12]) for identity in drafters)
        raise ValueError(f"the logs hold several drafters ({found}); choose one with --drafter")
    if len(offered) < LEAST_DRAFTS:
        raise ValueError(
            f"a fit needs at least {LEAST_DRAFTS} scored rounds, and the logs have {len(offered)}"
        )
    temperatures: list[float] = []
    positions = []
    for index in range(logits.shape[1]):
        known = offered > index
        if known.sum() < LEAST_DRAFTS:
            break
        rows, survived = logits[known, : index + 1], accepted[known] > index
        temperatures.append(
            _best_temperature(tempered(rows[:, :-1], temperatures).prod(1), rows[:, -1:], survived)
        )
        positions.append(
            {
                "position": index + 1,
                "drafts": len(rows),
                "temperature": temperatures[-1],
                "error_before": _error(tempered(rows, ()).prod(1), survived),
                "error_after": _error(tempered(rows, temperatures).prod(1), survived),
            }
        )
    return Fit(Calibration(drafters[0], tuple(temperatures)), len(offered), positions)


def _sample(log: Log) -> list[np.ndarray]:
    """Logits, offered and accepted of a uniform sample of the scored rounds: those with the lowest lots."""
    random = np.random.default_rng(0)
    kept: list[np.ndarray] = [
        np.zeros((0, 0), np.float32),
        np.zeros(0, np.int8),
        np.zeros(0, np.int8),
        np.zeros(0),
    ]
    highest_lot = 1.0
    for batch in log.batches():
        lots = random.random(len(batch.offered))
        taken = (batch.offered > 0) & (lots < highest_lot)
        new = [column[taken] for column in (batch.logits, batch.offered, batch.accepted, lots)]
        width = max(kept[0].shape[1], new[0].shape[1])
        for columns in (kept, new):
            columns[0] = np.pad(columns[0], ((0, 0), (0, width - columns[0].shape[1])))
        kept = [np.concatenate([old, more], dtype=old.dtype) for old, more in zip(kept, new, strict=True)]
        if len(kept[3]) > SAMPLE_ROUNDS:
            highest_lot = np.partition(kept[3], SAMPLE_ROUNDS)[SAMPLE_ROUNDS]
            kept = [column[kept[3] < highest_lot] for column in kept]
    return kept[:3]


def _best_temperature(before: np.ndarray, logits: np.ndarray, survived: np.ndarray) -> float:
    """A coarse grid and then a fine one, since bins make the error too jagged for a descent."""
    low, high = LEAST_TEMPERATURE, MOST_TEMPERATURE
    for _ in range(2):
        grid = np.geomspace(low, high, _GRID)
        errors = [_error(before * tempered(logits, [each])[:, 0], survived) for each in grid]
        best = int(np.argmin(errors + 1e-9 * np.abs(np.log(grid))))  # a tie goes to the least change
        low, high = grid[max(best - 1, 0)], grid[min(best + 1, _GRID - 1)]
    return round(float(grid[best]), 3)


def _error(predicted: np.ndarray, survived: np.ndarray) -> float:
    return float(np.abs(np.bincount(bin_of(predicted), predicted - survived)).sum()) / len(predicted)
