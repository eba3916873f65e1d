"""The client's copy of one request's window, and how much of it the server is known to have."""

from collections import deque
from collections.abc import Iterable, Iterator

from ..protocol.window import held_after
from .taps import Rows, drop_oldest


class History:
    """`held` is the window of an undisturbed run. Sending `piece()` until none is left recreates it."""

    __slots__ = ("_chunks", "borrows_until", "confirmed", "epoch", "held", "kept_bytes")

    def __init__(self) -> None:
        self.held = range(0)
        self.confirmed: int | None = None  # the server's rows are right below this; None: it must start anew
        self.epoch = 0  # changes whenever acknowledgements still on their way lose their meaning
        self._chunks: deque[Rows] = deque()  # consecutive, ending at held.stop
        self.kept_bytes = 0
        self.borrows_until = 0  # while `held` stops short of this, the server adds older rows from its cache

    @property
    def is_whole(self) -> bool:
        """Whether its server holds no row that it lacks."""
        return self.confirmed is None or (
            self.oldest() == self.held.start and self.held.stop >= self.borrows_until
        )

    def write(self, position: int, stop: int, rows: Iterable[Rows], window: int) -> None:
        """Applies a step."""
        held = self.held
        if position != held.stop:
            # While rows are unacknowledged, nobody knows which older ones they evicted on the server.
            if self.confirmed == held.stop and held.start < position < held.stop:
                self.confirmed = position
                self.epoch += 1
            else:
                self.start_anew()
            self._drop_from(position if position < held.stop else 0)
        self.held = held_after(held, position, stop - position, window)
        chunks, start = self._chunks, self.held.start
        for chunk in rows:
            chunks.append(chunk)
            self.kept_bytes += chunk.bits.nbytes
        while chunks and chunks[0].stop <= start:
            self.kept_bytes -= chunks.popleft().bits.nbytes

    def clear(self) -> None:
        self.start_anew()
        self._drop_from(0)
        self.held = range(0)

    def shed(self, budget: int, spare_unconfirmed: bool) -> None:
        """Forgets the oldest rows, until at most `budget` bytes are left or the rest are to be spared."""
        limit = self.held.stop
        if spare_unconfirmed:
            limit = self.held.start if self.confirmed is None else self.confirmed
        self.kept_bytes -= drop_oldest(self._chunks, self.kept_bytes - budget, limit)

    def start_anew(self) -> None:
        self.confirmed, self.borrows_until = None, 0
        self.epoch += 1

    def continue_from(self, held: range, window: int) -> None:
        """On another server, which has acknowledged `held`."""
        self.start_anew()
        self.confirmed = held.stop
        self.held = range(max(held.start, self.held.stop - window), self.held.stop)

    def first_missing(self, window: int) -> int:
        """Where the next piece starts. If it must open the request, `confirmed` is None afterwards."""
        confirmed, stop = self.confirmed, self.held.stop
        if stop - self.held.start > window:  # written for a replica with a longer one
            self.held = range(stop - window, stop)
        oldest = self.oldest()
        if confirmed is not None and confirmed >= oldest:
            return confirmed
        self.confirmed, self.borrows_until = None, 0
        self.held = range(oldest, stop)
        return oldest

    def piece(self, start: int, max_rows: int, max_bytes: int) -> list[Rows]:
        """Rows of one format from `start` on, within the limits, and at least one."""
        newest = self._chunks[-1]
        if newest.position == start and newest.stop - start <= max_rows and newest.bits.nbytes <= max_bytes:
            return [newest]
        parts: list[Rows] = []
        for chunk in self._chunks:
            if chunk.stop <= start:
                continue
            if not parts:
                stop = start + max(1, min(max_rows, max_bytes // chunk.bits[0].nbytes))
            elif chunk.format is not parts[0].format or chunk.position >= stop:
                break
            parts.append(chunk.view(max(start, chunk.position), min(stop, chunk.stop)))
        return parts

    def rows(self, start: int, stop: int) -> Iterator[Rows]:
        """Those that it has of these positions."""
        start = max(start, self.held.start)
        for chunk in self._chunks:
            if chunk.position >= stop:
                return
            if (first := max(start, chunk.position)) < (last := min(stop, chunk.stop)):
                chunk.own()
                yield chunk.view(first, last)

    def oldest(self) -> int:
        """The first position that it can send."""
        oldest, start = self._chunks[0].position if self._chunks else self.held.stop, self.held.start
        return oldest if oldest > start else start

    def _drop_from(self, position: int) -> None:
        chunks = self._chunks
        while chunks and chunks[-1].stop > position:
            newest = chunks.pop()
            self.kept_bytes -= newest.bits.nbytes
            if newest.position < position:
                chunks.append(newest.copy(newest.position, position))
                self.kept_bytes += chunks[-1].bits.nbytes
