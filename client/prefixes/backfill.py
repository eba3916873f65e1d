"""Rows that no window needs now, but that a later request may. They travel behind the decode steps."""

from collections.abc import Iterable, Sequence
from math import inf
from typing import ClassVar

from msgspec import Struct

from ...protocol.messages import KEY_BYTES, Entry
from ..jobs import Request
from ..links.link import Link
from ..links.messages import Message
from ..taps import Rows
from .trails import Trail

_SPARE_BYTES = 512  # an allowance for the objects around some rows
_LEAST_PIECE_BYTES, _FIRST_PIECE_BYTES = 256 << 10, 1 << 20


class Spare(Struct, eq=False):
    trail: Trail
    rows: Rows
    is_near_end: bool  # of its prompt, where the same prompt's other samples will open


class _Unawaited(Struct, eq=False):
    """Stands for a piece's entry among those in flight. No request waits for it, so its result is dropped."""

    request: ClassVar[Request] = Request("")
    trail: Trail
    parts: list[Rows]


class Backfill:
    def __init__(self) -> None:
        self.spares: dict[Spare, None] = {}  # oldest first
        self.nbytes = 0
        self._paces: dict[Link, tuple[int, int]] = {}  # the last piece's allowance, and its message's id

    def add(self, trail: Trail, chunks: Iterable[Rows], is_near_end: bool = False) -> None:
        for rows in chunks:
            self.spares[Spare(trail, rows, is_near_end)] = None
            self.nbytes += rows.bits.nbytes + _SPARE_BYTES

    def take_back(self, message: Message) -> int:
        """Returns the bytes added. An engine gives a cached prefix's rows only once, so a loss would last."""
        before = self.nbytes
        for entry in message.entries:
            if isinstance(entry, _Unawaited):
                self.add(entry.trail, entry.parts)
        return self.nbytes - before

    def forget(self, link: Link) -> None:
        self._paces.pop(link, None)

    def trim(self, room: int, now: float) -> int:
        """Returns the bytes that are left. Prompts' beginnings outlast their middles: more share them."""

        def worth(spare: Spare) -> tuple[bool, bool, int]:
            link = spare.trail.link
            return link is None or link.is_working(now), spare.is_near_end, -spare.rows.position

        if self.nbytes > room:
            for spare in sorted(self.spares, key=worth):
                self._take(spare, spare.rows.stop - spare.rows.position)
                if self.nbytes <= room:
                    break
        return self.nbytes

    def takers(self, links: Sequence[Link]) -> Iterable[Link]:
        """Those that some spare may go to."""
        if len(links) == 1:
            return links
        homes = dict.fromkeys(spare.trail.link for spare in self.spares)
        staying = [home for home in homes if home is not None and not home.is_leaving]
        return staying if len(staying) == len(homes) else links

    def send_behind(self, link: Link, now: float, timeout: float) -> None:
        """One piece, sized to have gone by the time of the engine's next step."""
        size, last = self._paces.get(link, (_FIRST_PIECE_BYTES, 0))
        if last in link.in_flight:
            self._paces[link] = max(size // 2, _LEAST_PIECE_BYTES), last
        elif now >= link.pace.loaded_until:
            size = min(size + size // 4, link.pace.piece_bytes)
            spares = (spare for spare in self.spares if _may_go_to(spare, link))
            if piece := self.send(link, spares, size, now, timeout):
                self._paces[link] = size, piece

    def send(self, link: Link, spares: Iterable[Spare], size: int, now: float, timeout: float) -> int | None:
        """The first of `spares`, up to `size` bytes and at least a row, if the link has room for a piece.

        Returns the message's id.
        """
        limits = link.limits
        if link.has_piece_in_flight() or len(link.in_flight) >= limits.max_queue:
            return None
        size = min(size, limits.max_frame_bytes, limits.max_message_bytes - limits.max_header_bytes)
        rows_left = min(limits.max_rows, max(1, limits.max_header_bytes // 4 // KEY_BYTES))
        chosen: list[tuple[Spare, int]] = []
        spent = 0
        for spare in spares:
            rows = spare.rows
            count = min(rows.stop - rows.position, rows_left, (size - spent) // rows.bits[0].nbytes)
            if (count < 1 and chosen) or len(chosen) == limits.max_entries:
                break
            chosen.append((spare, count := max(1, count)))
            spent, rows_left = spent + count * rows.bits[0].nbytes, rows_left - count
        if not chosen:
            return None
        runs = _runs((spare.trail, self._take(spare, count)) for spare, count in chosen)
        header = link.new_step()
        header.entries = []
        for trail, parts in runs:
            start, stop, trail.link = parts[0].position, parts[-1].stop, link
            keys = trail.keys(start, stop)
            link.routes.note(start, keys)
            header.entries.append(Entry("", start, stop - start, parts[0].format.name, keys=keys, store=True))
        message = Message(now, timeout, [_Unawaited(*run) for run in runs], piece_bytes=spent, is_heavy=True)
        link.send_entries(header, message, [parts for _, parts in runs], spent, inf)
        return header.id

    def _take(self, spare: Spare, count: int) -> Rows:
        rows = spare.rows
        taken = rows.view(rows.position, rows.position + count)
        self.nbytes -= taken.bits.nbytes
        if taken.stop < rows.stop:
            spare.rows = rows.view(taken.stop, rows.stop)
        else:
            del self.spares[spare]
            self.nbytes -= _SPARE_BYTES
        return taken


def _may_go_to(spare: Spare, link: Link) -> bool:
    home = spare.trail.link
    return home is link or home is None or home.is_leaving


def _runs(parts: Iterable[tuple[Trail, Rows]]) -> list[tuple[Trail, list[Rows]]]:
    """Neighbours make one entry."""
    runs: list[tuple[Trail, list[Rows]]] = []
    for trail, rows in parts:
        last = runs[-1][1][-1] if runs and runs[-1][0] is trail else None
        if last and last.stop == rows.position and last.format is rows.format:
            runs[-1][1].append(rows)
        else:
            runs.append((trail, [rows]))
    return runs
