"""What a batch costs on this device, learnt from the batches that run."""

from collections import deque
from math import inf
from statistics import median_low

_FIRST_GUESS = 0.01  # seconds a request. A first batch that is too small is soon followed by another
_SAMPLES = 3  # of each size; one slow batch is no news
_TRUSTED_SECONDS = 2.0  # after these, a size that seemed too dear may be tried again
_RETRY_SECONDS = 0.5  # between attempts, while not even one request fits
_CHANGE = 1.5  # a size whose cost moves by this factor shows that the others' are out of date


def _rung(requests: int) -> int:
    """Sizes are kept apart to four significant bits, which tells every default graph from the next."""
    return requests if requests <= 16 else requests + -requests % (1 << requests.bit_length() - 4)


class BatchCosts:
    def __init__(self) -> None:
        self._samples: dict[int, deque[float]] = {}  # these three are by rung
        self._seconds: dict[int, float] = {}
        self._measured_at: dict[int, float] = {}
        self._latest: deque[float] = deque(maxlen=_SAMPLES)  # of any size
        self._latest_at = -inf

    def add(self, requests: int, seconds: float, now: float) -> None:
        rung = _rung(requests)
        self._latest.append(seconds)
        self._latest_at = now
        if now > self._measured_at.get(rung, -inf) + _TRUSTED_SECONDS:
            self._samples[rung] = deque(maxlen=_SAMPLES)
        samples = self._samples[rung]
        samples.append(seconds * rung / requests)
        before, cost = self._seconds.get(rung), median_low(samples)
        if before is not None and len(samples) > 1 and not before / _CHANGE <= cost <= before * _CHANGE:
            self._seconds, self._measured_at = {}, {}
        self._seconds[rung], self._measured_at[rung] = cost, now

    def seconds(self, requests: int, now: float) -> float:
        """Other sizes' costs are scaled, which errs on the dear side going up."""
        rung, known = _rung(requests), self._seconds
        cost = known.get(rung, inf)
        if cost < inf and len(self._samples[rung]) > 1 and now <= self._measured_at[rung] + _TRUSTED_SECONDS:
            return cost
        below = max((size for size in known if size < rung), default=0)
        above = min((size for size in known if size > rung), default=0)
        if below:
            growth = rung / below - 1
            growth /= 2 if rung == _rung(below + 1) else 1  # so that the next size up does get tried
            return min(cost, known[below] * (1 + growth), known.get(above, inf))
        if above:
            return min(cost, known[above] * rung / above)
        return cost if known else _FIRST_GUESS * requests

    def capacity(self, wanted: int, seconds: float, now: float) -> int:
        """How many of the `wanted` requests a batch can take within `seconds`."""
        if seconds <= 0:
            return 0
        if self._seconds.get(_rung(wanted), inf) <= seconds / 2:
            return wanted
        for requests in range(wanted, 0, -1):
            if requests in (wanted, _rung(requests)) and self.seconds(requests, now) <= seconds:
                return requests
        # Without a batch now and then, nothing would show that the device has become quicker.
        is_certain = len(self._latest) == _SAMPLES and min(self._latest) > seconds
        return 0 if is_certain and now < self._latest_at + _RETRY_SECONDS else 1
