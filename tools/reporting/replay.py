"""Which of a shadow log's anchors live speculation would have drafted at, for every verify length at once."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

Lengths = int | np.ndarray
"""The verify lengths that have a round. In a bit mask, bit k stands for verifying k drafts. After a gap it is
an array of chances instead, whose last stands for all longer lengths too."""
EVERY_LENGTH = -1
_LONGEST_GAP = 16  # positions. By then a replay has all but forgotten where it began
_REFIT_GROWTH = 1.1
_FIT_STEPS = 20


class Gaps:
    """Where a replay lands after the rounds that a shadow log lacks. No figure counts those.

    Live speculation mostly drafts just after a miss, so beginning anew at a gap's end would favour easy
    passages. A gap is crossed on every path instead, each with its chance under a Markov chain of the drafts
    accepted at one position after another. The chain is learnt from the log.
    """

    def __init__(self) -> None:
        self._pairs: Counter[tuple[int, int, int]] = Counter()  # by the length of the gap, before and after
        self._seen = self._fitted = 0
        self._powers = np.ones((0, 0, 0))  # of the chain's step: [steps, before, after]

    def learn(self, before: int, length: int, after: int) -> None:
        """Takes the drafts accepted on both sides of a gap, which may be empty."""
        if length < 2:
            self._pairs[length, before, after] += 1
            self._seen += 1

    def cross(self, due: np.ndarray, before: int, length: int, after: int) -> np.ndarray:
        """`due` [verify length, distance] holds the chances of where the next round is. Moves it on."""
        size = len(due)
        if size != self._powers.shape[1] or self._seen > _REFIT_GROWTH * self._fitted:
            self._fit(size)
        values = np.arange(size)
        lengths, jumps = values[:, None], 1 + np.minimum.outer(values, values)
        paths = np.zeros((size, length + size, size))  # [verify length, next round, drafts accepted here]
        paths[:, :size, before] = due
        for at in range(length):
            step = self._powers[1] * self._powers[length - at, :, after]
            paths = paths @ (step / step.sum(1, keepdims=True))
            paths[lengths, at + jumps, values] += paths[:, at]
        return paths[:, length:].sum(2)

    def _fit(self, size: int) -> None:
        pairs = np.zeros((2, size, size))
        for (length, before, after), count in self._pairs.items():
            pairs[length, min(before, size - 1), min(after, size - 1)] += count
        # Until the log says otherwise, a run of right drafts tends to be one shorter at the next position,
        # unless it goes on past the block.
        pairs[0, -1, -1] += 2
        counts = known = pairs[0] + np.eye(size, k=-1) + 0.5 ** np.arange(1, size + 1)
        for _ in range(_FIT_STEPS):  # expectation maximisation, for a log with few neighbours
            step = counts / counts.sum(1, keepdims=True)
            surprise = pairs[1] / (step @ step)
            counts = known + step * (surprise @ step.T + step.T @ surprise)
        self._powers = np.array([np.linalg.matrix_power(step, steps) for steps in range(_LONGEST_GAP + 1)])
        self._fitted = self._seen


class Replay:
    """One request's jumps. With a drafts accepted, verify length k goes on min(a, k) + 1 positions later."""

    __slots__ = ("_accepted", "_chances", "_due", "_gaps", "_position")

    def __init__(self, first_position: int, gaps: Gaps) -> None:
        self._due, self._gaps = {first_position: EVERY_LENGTH}, gaps
        self._chances: np.ndarray | None = None  # in place of `_due`: [verify length, distance]
        self._position = first_position - 1
        self._accepted: int | None = None  # at that position

    def visit(self, position: int, accepted: int, block: int) -> Lengths:
        """Takes the next known round. `block` is the most drafts that any round has had so far."""
        before, gap = self._accepted, position - self._position - 1
        if before is not None:
            self._gaps.learn(before, gap, accepted)
        if gap or self._chances is not None:
            chances = self._as_chances(block + 1)
            if gap:
                chances = self._gaps.cross(chances, before or 0, min(gap, _LONGEST_GAP), accepted)
            self._position, self._accepted = position, accepted
            return self._spread(chances, accepted)
        self._position, self._accepted, due = position, accepted, self._due
        lengths = due.pop(position, 0)
        for length in range(accepted):
            if bit := lengths & 1 << length:
                due[position + length + 1] = due.get(position + length + 1, 0) | bit
        if longer := lengths >> accepted << accepted:
            due[position + accepted + 1] = due.get(position + accepted + 1, 0) | longer
        return lengths

    def overshoot(self, last_position: int) -> Lengths:
        """The verify lengths whose last round ended the request on a draft, with no token of the target's."""
        if self._chances is None:
            return self._due.get(last_position + 1, 0)
        distance = last_position - self._position
        return self._chances[:, distance] if 0 <= distance < len(self._chances) else 0

    def _as_chances(self, size: int) -> np.ndarray:
        if (chances := self._chances) is None:
            return as_weights([self._due.get(self._position + 1 + ahead, 0) for ahead in range(size)], size).T
        if more := size - len(chances):
            chances = np.pad(np.pad(chances, ((0, 0), (0, more))), ((0, more), (0, 0)), "edge")
        return chances

    def _spread(self, chances: np.ndarray, accepted: int) -> np.ndarray:
        here, lengths = chances[:, 0].copy(), np.arange(len(chances))
        self._chances = np.zeros_like(chances)
        self._chances[:, :-1] = chances[:, 1:]
        self._chances[lengths, np.minimum(lengths, accepted)] += here
        return here


def as_weights(rounds: Sequence[Lengths], width: int) -> np.ndarray:
    """[rounds, verify length]: the chance that live speculation has each round."""
    masks = np.array([each if type(each) is int else 0 for each in rounds])
    weights = (masks[:, None] >> np.arange(width) & 1).astype(float)
    for row, each in zip(weights, rounds, strict=True):
        if isinstance(each, np.ndarray):
            row[: len(each)], row[len(each) :] = each, each[-1]
    return weights


def of_longest(lengths: Lengths) -> float:
    """The chance of the round when every draft is verified."""
    return lengths < 0 if isinstance(lengths, int) else float(lengths[-1])
