"""Fits a calibration one draft position at a time, left to right, to the running product of confidences."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ...protocol.info import LEAST_TEMPERATURE, MOST_BIAS, MOST_TEMPERATURE
from ...server.calibration import Calibration
from .confidence import bin_of, sigmoid
from .rounds import Log

LEAST_DRAFTS = 200  # at a position; with fewer, a fit is mostly noise
SAMPLE_ROUNDS = 200_000  # leaves a calibration error of about 0.2% to chance
_GRID = 41
_MOST_STEPS = 50
_PRIOR = 0.1  # a slight pull towards no change, which settles the fit when the logits are all alike


@dataclass(frozen=True)
class Fit:
    calibration: Calibration
    rounds: int
    positions: list[dict[str, Any]]


def fit_log(log: Log, with_bias: bool) -> Fit:
    logits, offered, accepted = _sample(log)
    log.check_logits()
    if len(offered) < LEAST_DRAFTS:
        raise ValueError(
            f"a fit needs at least {LEAST_DRAFTS} scored rounds, and the logs have {len(offered)}"
        )
    drafters, fingerprints = log.distinct("drafter"), log.distinct("fingerprint")
    if not drafters:
        raise ValueError("the logs do not name their drafter, so a calibration cannot be tied to it")
    if len(drafters) > 1:
        found = ", ".join(repr(identity[:12]) for identity in drafters)
        raise ValueError(f"the logs hold several drafters ({found}); choose one with --drafter")
    if len(fingerprints) > 1:
        found = ", ".join(repr(each[:12]) for each in fingerprints)
        raise ValueError(
            f"the logs hold the same weights under several configs or KV formats (fingerprints {found}); "
            "choose one with --drafter"
        )
    raw, fitted = np.ones(len(offered)), np.ones(len(offered))  # the running products
    positions = []
    for index, column in enumerate(logits.T):
        known = offered > index
        if known.sum() < LEAST_DRAFTS:
            break
        own, survived = column.astype(float), accepted[known] > index
        fit = _most_likely if with_bias else _least_error
        temperature, bias = (round(float(each), 3) for each in fit(fitted[known], own[known], survived))
        raw *= sigmoid(own)
        fitted *= sigmoid(own / temperature + bias)
        positions.append(
            {
                "position": index + 1,
                "drafts": len(survived),
                "temperature": temperature,
                "bias": bias,
                "error_before": _error(raw[known], survived),
                "error_after": _error(fitted[known], survived),
            }
        )
    temperatures, biases = (tuple(row[name] for row in positions) for name in ("temperature", "bias"))
    return Fit(Calibration(drafters[0], temperatures, biases, *fingerprints), len(offered), positions)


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


def _least_error(before: np.ndarray, logits: np.ndarray, survived: np.ndarray) -> tuple[float, float]:
    """A temperature alone, from a coarse grid and then a fine one: the error is too jagged to descend."""
    low, high = LEAST_TEMPERATURE, MOST_TEMPERATURE
    for _ in range(2):
        grid = np.geomspace(low, high, _GRID)
        errors = [_error(before * sigmoid(logits / each), survived) for each in grid]
        best = int(np.argmin(errors + 1e-9 * np.abs(np.log(grid))))  # a tie goes to the least change
        low, high = grid[max(best - 1, 0)], grid[min(best + 1, _GRID - 1)]
    return grid[best], 0.0


def _most_likely(before: np.ndarray, logits: np.ndarray, survived: np.ndarray) -> tuple[float, float]:
    """A temperature and a bias, by Fisher scoring of the likelihood.

    The calibration error would not do here: it is least when every draft is given the average confidence.
    """
    features = np.stack([logits, np.ones_like(logits)])
    weights = np.array([1 / MOST_TEMPERATURE, 0.0])  # slope and bias; a start at 1 could be saturated
    for _ in range(_MOST_STEPS):
        chances = sigmoid(weights @ features)
        predicted = before * chances
        leverage = (1 - chances) / (1 - predicted).clip(1e-12)
        gradient = features @ ((survived - predicted) * leverage) - _PRIOR * (weights - (1, 0))
        information = features * (predicted * (1 - chances) * leverage) @ features.T + _PRIOR * np.eye(2)
        slope = weights[0] + np.linalg.solve(information, gradient)[0]
        slope = np.clip(slope, 1 / MOST_TEMPERATURE, 1 / LEAST_TEMPERATURE)
        # The bias that suits this slope, even if it was clipped.
        bias = weights[1] + (gradient[1] - information[1, 0] * (slope - weights[0])) / information[1, 1]
        step = np.array([slope, np.clip(bias, -MOST_BIAS, MOST_BIAS)]) - weights
        weights += step / max(1.0, np.abs(step @ features).mean())
        if np.abs(step).max() < 1e-5:
            break
    return 1 / weights[0], weights[1]


def _error(predicted: np.ndarray, survived: np.ndarray) -> float:
    return float(np.abs(np.bincount(bin_of(predicted), predicted - survived)).sum()) / len(predicted)
