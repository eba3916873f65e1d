"""How well a draft's predicted survival, the running product of its round's confidences, matches its fate."""

from math import pi, sqrt
from typing import Any

import numpy as np

from ...engines.log.schema import MAX_DRAFTS
from ...server.calibration import Calibration
from .intervals import Sums, share
from .rounds import Batch

BINS = 10
TARGET_ERROR = 0.03
_RANKS = 4096  # for the AUC; predictions within 0.8% of each other in odds may count as ties
_WIDEST_LOGIT = 16.0


def sigmoid(logits: np.ndarray) -> np.ndarray:
    return 0.5 + 0.5 * np.tanh(logits / 2)


def recalibrate(logits: np.ndarray, calibration: Calibration) -> np.ndarray:
    """The confidences [rounds, drafts] that a server with this calibration would give."""
    logits, count = logits.copy(), min(logits.shape[1], len(calibration.temperatures))
    logits[:, :count] = logits[:, :count] / calibration.temperatures[:count] + calibration.biases[:count]
    return sigmoid(logits)


def bin_of(predicted: np.ndarray) -> np.ndarray:
    return np.minimum((predicted * BINS).astype(int), BINS - 1)


class Reliability:
    """Of the confidences as served, or as a server with `calibration` would have served them."""

    def __init__(self, calibration: Calibration | None = None) -> None:
        self._calibration = calibration
        self._counts, self._predicted, self._survived = (Sums(MAX_DRAFTS, BINS) for _ in range(3))
        self._ranked = np.zeros((MAX_DRAFTS, 2, _RANKS))  # [position, survived, rank]

    def add(self, batch: Batch) -> None:
        calibration, known = self._calibration, batch.known
        confidences = recalibrate(batch.logits, calibration) if calibration else batch.confidences
        rounds, drafts = np.nonzero(known)
        predicted, survived = confidences.cumprod(1)[known], batch.survived[known]
        cells, groups = drafts * BINS + bin_of(predicted), batch.groups[rounds]
        self._counts.add(cells, groups)
        self._predicted.add(cells, groups, predicted)
        self._survived.add(cells, groups, survived)
        with np.errstate(divide="ignore"):
            scaled = (np.log(predicted / (1 - predicted)) / _WIDEST_LOGIT + 1) / 2
        ranks = (scaled * _RANKS).clip(0, _RANKS - 1).astype(int)
        counts = np.bincount((drafts * 2 + survived) * _RANKS + ranks)
        self._ranked.reshape(-1)[: len(counts)] += counts

    def summary(self) -> list[dict[str, Any]]:
        return [self._position(index) for index in range(MAX_DRAFTS) if self._counts[index].any()]

    def _position(self, index: int) -> dict[str, Any]:
        counts, predicted, survived = self._counts[index], self._predicted[index], self._survived[index]
        total = float(counts.sum())
        excess = predicted - survived  # [bin, group]
        scatter = excess - counts * excess.sum(1, keepdims=True) / counts.sum(1, keepdims=True).clip(1)
        return {
            "position": index + 1,
            "drafts": int(total),
            "predicted": float(predicted.sum()) / total,
            "observed": float(survived.sum()) / total,
            "error": float(np.abs(excess.sum(1)).sum()) / total,
            # The mean size of a normal error is sqrt(2 / pi) of its deviation.
            "noise": sqrt(2 / pi) * float(np.linalg.norm(scatter, axis=1).sum()) / total,
            "auc": _area_under_curve(*self._ranked[index]),
            "bins": [
                {
                    "drafts": int(count.sum()),
                    "predicted": float(chances.sum() / count.sum()),
                    **share("observed", survivors, count),
                }
                for count, chances, survivors in zip(counts, predicted, survived, strict=True)
                if count.any()
            ],
        }


def _area_under_curve(failed: np.ndarray, survived: np.ndarray) -> float | None:
    pairs = failed.sum() * survived.sum()
    return float(survived @ (failed.cumsum() - failed / 2) / pairs) if pairs else None
