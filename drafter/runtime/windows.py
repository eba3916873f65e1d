"""Which positions each slot holds, and where. This lives on the host, so no step has to read it back."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor

from ...protocol.window import PAGE_ROWS, held_after
from ..model.config import Config
from .buffers import Request, Rows
from .pool import Pool
from .storage import Storage


class Windows:
    """Each slot's unbroken run of valid positions. Cells outside it may hold anything.

    The scratch slot has one too, for rows on their way to the pool.
    """

    def __init__(self, config: Config, storage: Storage, pool: Pool) -> None:
        self.size = config.window
        self.held = [range(0)] * (storage.scratch_slot + 1)
        self.cut_slots: set[int] = set()
        self.rows_cut = 0

    def admit(self, slots: Sequence[int], positions: Sequence[int], taps: Sequence[Tensor]) -> Rows:
        """Notes an insert. Returns the rows to write: no two of them share a cell.

        A slot's rows may come in any order. If this raises, nothing has changed.
        """
        rows_of: dict[int, dict[int, int]] = defaultdict(dict)
        for row, (slot, position) in enumerate(zip(slots, positions, strict=True)):
            if rows_of[slot].setdefault(position, row) != row:
                raise ValueError(f"position {position} of slot {slot} comes twice in one insert")
        firsts = {}
        for slot, row_at in rows_of.items():
            first, last = min(row_at), max(row_at)
            if last - first >= len(row_at):  # rows before a gap are never used again
                first = max(later for earlier, later in pairwise(sorted(row_at)) if later > earlier + 1)
                self.reset(slot)
            self._write(slot, first, last + 1)
            firsts[slot] = first
        kept: list[int] = []
        for slot, row_at in rows_of.items():  # only now, since one slot may have taken another's pages
            held = self.held[slot]
            kept += map(row_at.__getitem__, range(max(firsts[slot], held.start), held.stop))
        if len(kept) == len(slots):
            return self._placed(Rows(slots, positions, taps))
        return self._placed(Rows(slots, positions, taps).part(sorted(kept)))

    def clip(self, request: Request) -> Request:
        """Its context is the run that ends at its last position; none, if that isn't held."""
        return request._replace(start=max(request.start, _start_of(self.held[request.slot], request.last)))

    def whole_rows(self, slot: int) -> range:
        """The positions that every layer holds."""
        return self.held[slot]

    def pages_at(self, slot: int, position: int) -> tuple[int, ...]:
        """The page that the paged layers have it in, if there are any."""
        return ()

    def adopt(self, slot: int, held: range, pages: Sequence[int]) -> None:
        """Gives an empty slot rows that are already in place."""
        self.held[slot] = held

    def reset(self, slot: int) -> None:
        self.held[slot] = range(0)

    def _write(self, slot: int, first: int, stop: int) -> None:
        self.held[slot] = held_after(self.held[slot], first, stop - first, self.size)

    def _placed(self, rows: Rows) -> Rows:
        return rows


class PagedWindows(Windows):
    """For a drafter with full-attention layers. `held` is theirs; any sliding ones hold the end of it."""

    def __init__(self, config: Config, storage: Storage, pool: Pool) -> None:
        super().__init__(config, storage, pool)
        self._storage, self._pool, self._scratch = storage, pool, storage.scratch_slot
        self._ring_reach, self._ring_rows = config.ring_reach, config.ring_rows
        self._pages: list[list[int]] = [[] for _ in self.held]  # from the page of its first position on
        self._in_ring = self.held.copy()
        self._due = self.held.copy()  # what it would hold, if the pool had no end

    def clip(self, request: Request) -> Request:
        slot, last = request.slot, request.last
        start, due = _start_of(self.held[slot], last), _start_of(self._due[slot], last)
        ring_start = _start_of(self._in_ring[slot], last) if self._ring_reach else 0
        if start > due or ring_start > max(due, last + 1 - self._ring_reach):
            self.cut_slots.add(slot)
        else:
            self.cut_slots.discard(slot)
        return Request(slot, max(request.start, start), *request[2:-1], ring_start)

    def whole_rows(self, slot: int) -> range:
        held = self.held[slot]
        return range(max(held.start, self._in_ring[slot].start), held.stop) if self._ring_reach else held

    def pages_at(self, slot: int, position: int) -> tuple[int, ...]:
        return (self._pages[slot][position // PAGE_ROWS - self.held[slot].start // PAGE_ROWS],)

    def adopt(self, slot: int, held: range, pages: Sequence[int]) -> None:
        self._pool.share(pages)
        self._storage.list_pages(slot, held.start, pages)
        self._pages[slot] = list(pages)
        self.held[slot] = self._due[slot] = held
        self._in_ring[slot] = held[-self._ring_rows :]

    def reset(self, slot: int) -> None:
        self._pool.release(self._pages[slot])
        self._pages[slot].clear()
        self.held[slot] = self._in_ring[slot] = self._due[slot] = range(0)
        self.cut_slots.discard(slot)

    def _write(self, slot: int, first: int, stop: int) -> None:
        before, pages, count = self.held[slot], self._pages[slot], stop - first
        held = self.held[slot] = held_after(before, first, count, self.size)
        due = self._due[slot]
        self._due[slot] = held if due is before else held_after(due, first, count, self.size)
        if self._ring_reach:
            self._in_ring[slot] = held_after(self._in_ring[slot], first, count, self._ring_rows)

        older = newer = 0  # the pages between these keep some of their rows
        if held.start < first:
            origin = before.start // PAGE_ROWS
            older, newer = held.start // PAGE_ROWS - origin, (first - 1) // PAGE_ROWS + 1 - origin
        if older or newer < len(pages):
            self._pool.release(pages[:older] + pages[newer:])
            del pages[newer:], pages[:older]
        if pages and first % PAGE_ROWS and self._needs_copy(pages[-1]) and self._make_room(slot):
            shared, pages[-1] = pages[-1], self._pool.take()
            self._storage.copy_page(shared, pages[-1])
            self._pool.release([shared])
        while self._lacks_pages(slot) and self._make_room(slot):
            pages.append(self._pool.take())

    def _needs_copy(self, page: int) -> bool:
        """In a full pool the cache lets go first. If only it shared the page, no slot need be cut."""
        pool = self._pool
        while pool.is_shared(page) and not pool.free and pool.reclaim and pool.reclaim():
            pass
        return pool.is_shared(page)

    def _lacks_pages(self, slot: int) -> bool:
        held = self.held[slot]
        return bool(held) and held.start // PAGE_ROWS + len(self._pages[slot]) <= held[-1] // PAGE_ROWS

    def _make_room(self, slot: int) -> bool:
        """Frees a page: a cached one, or else the longest slot's oldest. Failing both, it empties `slot`."""
        while not self._pool.make_room(1):
            longest = max(self._pages[: self._scratch], key=len)
            if slot == self._scratch or len(longest) < 2:
                self._cut(slot, len(self._pages[slot]), self.held[slot].stop)
                return False
            oldest = longest[0]  # it is free only once all who share it let go
            for owner, pages in enumerate(self._pages):
                if len(pages) > 1 and pages[0] == oldest:
                    self._cut(owner, 1, (self.held[owner].start // PAGE_ROWS + 1) * PAGE_ROWS)
        return True

    def _cut(self, slot: int, pages: int, start: int) -> None:
        held = self.held[slot]
        self._pool.release(self._pages[slot][:pages])
        del self._pages[slot][:pages]
        self.held[slot] = range(start, held.stop)
        if slot != self._scratch:
            self.rows_cut += start - held.start

    def _placed(self, rows: Rows) -> Rows:
        held, pages, in_ring = self.held, self._pages, self._in_ring
        slots, places = rows.slots, list(zip(rows.slots, rows.positions, strict=True))
        if self._ring_reach:  # rows that have already left the ring go where padding does
            slots = [slot if at >= in_ring[slot].start else self._scratch for slot, at in places]
        listed = [pages[slot][at // PAGE_ROWS - held[slot].start // PAGE_ROWS] for slot, at in places]
        return Rows(slots, rows.positions, rows.taps, rows.slots, listed)


def _start_of(held: range, last: int) -> int:
    return held.start if last in held else last + 1
