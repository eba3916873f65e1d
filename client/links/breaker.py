"""The circuit breaker: an outage costs the engine one deadline, not one per call."""

_FIRST_PROBE_GAP = 0.05
_MAX_PROBE_GAP = 0.4
_FIRST_REST = 0.05
_MAX_REST = 1.0


class Breaker:
    """Opens when a server stays silent past a deadline, and closes when it is heard again.

    A server that does answer, but late time after time, is also rested for a doubling interval.
    """

    def __init__(self) -> None:
        self.is_open = False
        self.opened_at = 0.0
        self.trips = 0
        self.next_probe_at = 0.0
        self.resume_at = 0.0
        self._probe_gap = _FIRST_PROBE_GAP
        self._rest = 0.0

    def trip(self, now: float, *, too_slow: bool) -> None:
        self.is_open, self.opened_at = True, now
        self.trips += 1
        self.next_probe_at = now
        self._probe_gap = _FIRST_PROBE_GAP
        if too_slow:
            self.resume_at = now + self._rest
            self._rest = min(max(2 * self._rest, _FIRST_REST), _MAX_REST)

    def probed(self, now: float) -> None:
        self.next_probe_at = now + self._probe_gap
        self._probe_gap = min(2 * self._probe_gap, _MAX_PROBE_GAP)

    def answered_in_time(self) -> None:
        self._rest = self.resume_at = 0.0
