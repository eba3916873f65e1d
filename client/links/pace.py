"""What a link's replies have shown of its speed and its server's load."""

from collections import deque
from math import inf
from statistics import median

_FIRST_PIECE_BYTES = 1 << 20
_MAX_PIECE_BYTES = 8 << 20
_LOADED_SECONDS = 1.0  # after a sign of overload
_FULL_SECONDS = 5.0  # after a request found no slot
_KNOWN_SECONDS = 30.0  # after these without a step, a replica that was slow gets another chance
_ENOUGH_WAITS = 3


class Pace:
    def __init__(self) -> None:
        self.piece_bytes = _FIRST_PIECE_BYTES
        self.loaded_until = self.full_until = -inf
        self.overheads = deque([0.0], maxlen=16)  # of recent steps: their seconds outside the drafter
        self._waits: deque[float] = deque(maxlen=5)
        self._median: float | None = None
        self._known_until = -inf

    def latency(self, now: float) -> float | None:
        """What an ordinary step waits, if enough recent ones say."""
        if now >= self._known_until or len(self._waits) < _ENOUGH_WAITS:
            return None
        if self._median is None:  # placing a call's requests asks again and again
            self._median = median(self._waits)
        return self._median

    def note_step(self, seconds: float, drafter_seconds: float, now: float) -> None:
        if now >= self._known_until:
            self._waits.clear()
        self._known_until, self._median = now + _KNOWN_SECONDS, None
        self._waits.append(seconds)
        self.overheads.append(seconds - drafter_seconds if seconds > drafter_seconds else 0.0)

    def note_piece(self, size: int, seconds: float, timeout: float) -> None:
        """A step may have to wait behind one, so a piece should add well under a deadline to an exchange."""
        seconds -= min(self._waits, default=0.0)
        if seconds > timeout / 2:
            self.piece_bytes = size // 2
        elif seconds < timeout / 4 and 2 * size > self.piece_bytes:
            self.piece_bytes = min(2 * size, _MAX_PIECE_BYTES)

    def note_load(self, now: float) -> None:
        self.loaded_until = now + _LOADED_SECONDS

    def note_full(self, now: float) -> None:
        self.full_until = now + _FULL_SECONDS

    def forget_server(self) -> None:
        self._known_until = self.loaded_until = self.full_until = -inf
