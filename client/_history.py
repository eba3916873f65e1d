"""The client's copy of one request's window, and how much of it the server is known to have."""

from collections import deque

import numpy as np

from ._protocol import held_after
from ._taps import Rows


class History:
    """`held` is the window of an undisturbed run. Sending `piece()` until none is left recreates it."""

    __slots__ = ("_chunks", "_kept_bytes", "confirmed", "epoch", "held")

    def __init__(self) -> None:
        self.held = range(0)
        self.confirmed: int | None = None  # the server's rows are right below this; None: it must start anew
        self.epoch = 0  # changes whenever acknowledgements still on their way lose their meaning
        self._chunks: deque[Rows] = deque()  # consecutive, ending at held.stop
        self._kept_bytes = 0

    def write(self, rows: Rows, window: int, budget: int) -> None:
        """Applies a step. Of the earlier rows, at most `budget` bytes are kept for resending."""
        position, held = rows.position, self.held
        if position != held.stop:
            # While rows are unacknowledged, nobody knows which older ones they evicted on the server.
            if self.confirmed == held.stop and held.start < position < held.stop:
                self.confirmed = position
                self.epoch += 1
            else:
                self.start_anew()
            self._drop_from(position if position < held.stop else 0)
        self.held = held_after(held, position, len(rows.bits), window)
        chunks = self._chunks
        while chunks and (chunks[0].stop <= self.held.start or self._kept_bytes > budget):
            oldest = chunks.popleft()
            self._kept_bytes -= oldest.bits.nbytes
            if oldest.stop > self.held.start:
                self._keep_tail(oldest, budget)
        if len(rows.bits):
            chunks.append(rows)
            self._kept_bytes += rows.bits.nbytes

    def start_anew(self) -> None:
        self.confirmed = None
        self.epoch += 1

    def first_missing(self) -> int:
        """Where the next piece starts. If it must open the request, `confirmed` is None afterwards."""
        oldest = self._chunks[0].position if self._chunks else self.held.stop
        if oldest < self.held.start:
            oldest = self.held.start
        if self.confirmed is not None and self.confirmed >= oldest:
            return self.confirmed
        self.confirmed = None
        self.held = range(oldest, self.held.stop)
        return oldest

    def piece(self, start: int, max_rows: int, max_bytes: int) -> Rows:
        """Rows of one format from `start` on, within the limits, and at least one."""
        newest = self._chunks[-1]
        if newest.position == start and len(newest.bits) <= max_rows and newest.bits.nbytes <= max_bytes:
            return newest
        chunks = [chunk for chunk in self._chunks if chunk.stop > start]
        first = chunks[0]
        stop = start + max(1, min(max_rows, max_bytes // first.bits[0].nbytes))
        parts = []
        for chunk in chunks:
            if chunk.format is not first.format or chunk.position >= stop:
                break
            parts.append(chunk.bits[max(0, start - chunk.position) : stop - chunk.position])
        return Rows(start, parts[0] if len(parts) == 1 else np.concatenate(parts), first.format)

    def _keep_tail(self, oldest: Rows, budget: int) -> None:
        # Leave some room, or a long chunk would be copied again at every step.
        rows = min(
            oldest.stop - self.held.start, (budget * 7 // 8 - self._kept_bytes) // oldest.bits[0].nbytes
        )
        if rows > 0:
            self._chunks.appendleft(Rows(oldest.stop - rows, oldest.bits[-rows:].copy(), oldest.format))
            self._kept_bytes += self._chunks[0].bits.nbytes

    def _drop_from(self, position: int) -> None:
        chunks = self._chunks
        while chunks and chunks[-1].stop > position:
            newest = chunks.pop()
            self._kept_bytes -= newest.bits.nbytes
            if newest.position < position:
                chunks.append(
                    Rows(newest.position, newest.bits[: position - newest.position].copy(), newest.format)
                )
                self._kept_bytes += chunks[-1].bits.nbytes
