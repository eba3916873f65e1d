"""The client's copy of one request's window, and how much of it the server is known to have."""

from collections import deque
from itertools import takewhile

import numpy as np

from ..protocol.window import held_after
from .taps import Rows

_CHUNK_BYTES = 1 << 20  # of the parts into which a long step is cut, once some of it has to go


class History:
    """`held` is the window of an undisturbed run. Sending `piece()` until none is left recreates it."""

    __slots__ = ("_chunks", "confirmed", "epoch", "held", "kept_bytes")

    def __init__(self) -> None:
        self.held = range(0)
        self.confirmed: int | None = None  # the server's rows are right below this; None: it must start anew
        self.epoch = 0  # changes whenever acknowledgements still on their way lose their meaning
        self._chunks: deque[Rows] = deque()  # consecutive, ending at held.stop
        self.kept_bytes = 0

    def write(self, rows: Rows, window: int) -> None:
        """Applies a step."""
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
        while chunks and chunks[0].stop <= self.held.start:
            self.kept_bytes -= chunks.popleft().bits.nbytes
        if len(rows.bits):
            chunks.append(rows)
            self.kept_bytes += rows.bits.nbytes

    def shed(self, budget: int, spare_unconfirmed: bool) -> None:
        """Forgets the oldest rows, until at most `budget` bytes are left or the rest are to be spared."""
        chunks, limit = self._chunks, self.held.stop
        if spare_unconfirmed:
            limit = self.held.start if self.confirmed is None else self.confirmed
        while self.kept_bytes > budget and chunks[0].position < limit:
            oldest = chunks[0]
            row_bytes = oldest.bits[0].nbytes
            cut = oldest.position - (budget - self.kept_bytes) // row_bytes
            if limit < min(cut, oldest.stop):
                return  # a prompt on its way would be copied again for each piece
            chunks.popleft()
            self.kept_bytes -= oldest.bits.nbytes
            # In small parts, so that later cuts don't copy these rows again.
            for start in reversed(range(cut, oldest.stop, rows := max(1, _CHUNK_BYTES // row_bytes))):
                bits = oldest.bits[start - oldest.position :][:rows].copy()
                chunks.appendleft(Rows(start, bits, oldest.format))
                self.kept_bytes += bits.nbytes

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
        chunks = list(takewhile(lambda chunk: chunk.stop > start, reversed(self._chunks)))[::-1]
        first = chunks[0]
        stop = start + max(1, min(max_rows, max_bytes // first.bits[0].nbytes))
        parts = []
        for chunk in chunks:
            if chunk.format is not first.format or chunk.position >= stop:
                break
            parts.append(chunk.bits[max(0, start - chunk.position) : stop - chunk.position])
        return Rows(start, parts[0] if len(parts) == 1 else np.concatenate(parts), first.format)

    def _drop_from(self, position: int) -> None:
        chunks = self._chunks
        while chunks and chunks[-1].stop > position:
            newest = chunks.pop()
            self.kept_bytes -= newest.bits.nbytes
            if newest.position < position:
                chunks.append(
                    Rows(newest.position, newest.bits[: position - newest.position].copy(), newest.format)
                )
                self.kept_bytes += chunks[-1].bits.nbytes
