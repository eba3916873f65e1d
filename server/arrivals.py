"""How long a step took to get here. Most of that may be a wait in the socket, whose start we never see."""

from math import inf

_PERIOD = 5.0  # seconds; two hosts' clocks drift apart by far less than a deadline in two of these


class Arrivals:
    """The quickest recent step gives the offset between a client's clock and ours. Others were that late."""

    __slots__ = ("_earlier", "_least", "_period")

    def __init__(self) -> None:
        self._period = self._least = self._earlier = inf

    def delay(self, sent_at: float, now: float) -> float:
        offset, period = now - sent_at, sent_at // _PERIOD
        if period != self._period:
            self._earlier = self._least if period == self._period + 1 else inf
            self._period, self._least = period, offset
        elif offset < self._least:
            self._least = offset
        return offset - min(self._least, self._earlier)
