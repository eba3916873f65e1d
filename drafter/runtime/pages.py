"""Rows that outlive their slot: what a prefix cache is made of."""

from collections.abc import Callable, Iterable, Sequence

from torch import Tensor

from ...protocol.arguments import whole_number
from ...protocol.window import PAGE_ROWS
from ..arguments import tap_pieces
from .pool import Pool
from .runner import Runner, on_device
from .storage import Storage
from .windows import Windows

_LONGEST_PIECE = 1024  # rows: the most that a full pool makes `write` compute in vain


class Page:
    """Every layer's rows for the positions `held`, which lie within one page. They never change."""

    __slots__ = ("_places", "held")

    def __init__(self, held: range, places: tuple[int, ...]) -> None:
        self.held = held
        self._places = places  # in the pool: the paged layers' page, then the ring's copy. Empty if released


class Pages:
    """A drafter's pool. Each `Page` that it returns is a reference, which must be released once.

    Short of room, a method calls `reclaim` and then returns fewer pages: it never takes a slot's.
    """

    def __init__(self, storage: Storage, pool: Pool, windows: Windows, runner: Runner) -> None:
        """Private: use `Drafter.pages`."""
        self._storage, self._pool, self._windows = storage, pool, windows
        self.runner = runner  # the drafter's own, which it replaces at each capture
        self._paged = int(storage.table is not None)  # where the ring's copy starts, in a Page's places
        self.total, self.page_bytes = pool.total, storage.page_bytes
        self.keepable = storage.ring.shape[2] if len(storage.ring) else windows.size
        """How many of a slot's newest rows `keep` can give."""

    @property
    def free(self) -> int:
        return self._pool.free

    @property
    def rows_cut(self) -> int:
        """The rows that slots have lost because the pool ran out."""
        return self._windows.rows_cut

    @property
    def reclaim(self) -> Callable[[], bool] | None:
        """Called while a page is wanted and none is free. It releases some, or else returns False."""
        return self._pool.reclaim

    @reclaim.setter
    def reclaim(self, function: Callable[[], bool] | None) -> None:
        self._pool.reclaim = function

    def keep(self, slot: int, start: int, stop: int) -> list[Page]:
        """As much of start..stop - 1 as the slot still has. Paged rows are shared, and ring rows copied."""
        return self._keep(self._checked_slot(slot), _position("start", start), _position("stop", stop))

    def insert(self, slot: int, position: int, taps: Tensor) -> list[Page]:
        """Inserts consecutive rows and keeps them all, even those that pass through a ring."""
        return self._pass_through(self._checked_slot(slot), position, self._checked_taps(position, taps))

    def write(self, position: int, taps: Tensor) -> list[Page]:
        """Pages of consecutive rows that no slot gets."""
        scratch, taps = self._storage.scratch_slot, self._checked_taps(position, taps)
        try:
            return self._pass_through(scratch, position, taps) if self.total else []
        finally:
            self._windows.reset(scratch)

    def join(self, older: Page, newer: Page) -> Page | None:
        """A new page from two parts of one, which touch or overlap."""
        first, second = _unreleased([older, newer])
        start, stop = older.held.start, max(older.held.stop, newer.held.stop)
        if not start <= newer.held.start <= older.held.stop or (stop - 1) // PAGE_ROWS > start // PAGE_ROWS:
            raise ValueError(f"{older.held} and {newer.held} are not consecutive parts of one page")
        self._pool.share(first + second)  # `reclaim` may release either
        page = None
        if self._pool.make_room(len(first)):
            page = Page(range(start, stop), tuple(self._pool.take() for _ in first))
            for held, places in ((older.held, first), (newer.held, second)):
                for source, target in zip(places, page._places, strict=True):
                    self._storage.copy_page(source, target, held)
        self._pool.release(first + second)
        return page

    def restore(self, slot: int, pages: Sequence[Page], stop: int) -> range:
        """Empties the slot, and gives it the unbroken run that ends at stop - 1, as far as a window goes.

        `pages` are in order of position. Returns what the slot then holds.
        """
        slot, start = self._checked_slot(slot), _position("stop", stop)
        oldest = stop - self._windows.size
        run: list[Page] = []
        for page in reversed(pages):
            if start <= oldest or (run and start % PAGE_ROWS) or page.held.stop < start:
                break
            if page.held.start < start:
                run.append(page)
                start = page.held.start
        places, held = _unreleased(run[::-1]), range(max(start, oldest), stop)
        self._windows.reset(slot)
        if not run:
            return range(0)
        self._windows.adopt(slot, held, [page for each in places for page in each[: self._paged]])
        if len(self._storage.ring):
            ringed = held[-self.keepable :]
            skipped = ringed.start // PAGE_ROWS - held.start // PAGE_ROWS
            self._storage.restore_ring(slot, ringed, [each[self._paged :] for each in places[skipped:]])
        return held

    def release(self, pages: Iterable[Page]) -> None:
        for page in pages:
            self._pool.release(*_unreleased([page]))
            page._places = ()

    def _keep(self, slot: int, start: int, stop: int) -> list[Page]:
        whole, copy_size = self._windows.whole_rows(slot), self._storage.pages_of_ring_copy
        start, stop, pages = max(start, whole.start), min(stop, whole.stop), []
        while start < stop and self._pool.make_room(copy_size):
            self._pool.share(shared := self._windows.pages_at(slot, start))
            held = range(start, min(stop, _page_start(start) + PAGE_ROWS))
            pages.append(Page(held, (*shared, *(self._pool.take() for _ in range(copy_size)))))
            start = held.stop
        if pages and copy_size:
            copies = [page._places[self._paged :] for page in pages]
            self._storage.save_ring(slot, range(pages[0].held.start, start), copies)
        return pages

    def _pass_through(self, slot: int, position: int, taps: Tensor) -> list[Page]:
        """In pieces that a ring can hold, with the earlier rows of their first page."""
        kept: list[Page] = []
        is_scratch = slot == self._storage.scratch_slot
        reclaim, longest = self.reclaim, min(self.keepable, _LONGEST_PIECE)

        def give_way() -> bool:
            """Until the caller has them, only we can give these back to a slot that is short."""
            if reclaim and reclaim():
                return True
            had_any = bool(kept) and not is_scratch
            self.release([kept.pop()] if had_any else ())
            return had_any

        self.reclaim, start, stop = give_way, position, position + len(taps)
        try:
            while start < stop:
                end = min(stop, start + longest, _page_start(start) + max(_page_start(longest), PAGE_ROWS))
                piece = taps[start - position : end - position]
                rows = self._windows.admit([slot] * len(piece), range(start, end), [piece])
                with on_device(self._storage.pool.device):
                    self.runner.insert(rows, pads_with_copies=is_scratch)
                fresh = self._keep(slot, _page_start(start), end)
                if not fresh and is_scratch:
                    break
                if fresh and kept and kept[-1].held.stop > _page_start(start):  # a ring shorter than a page
                    parts = kept.pop(), fresh.pop()
                    fresh = [joined] if (joined := self._joined(*parts)) else []
                    self.release(parts)
                kept += fresh
                start = end
        finally:
            self.reclaim = reclaim
        return kept

    def _joined(self, older: Page, newer: Page) -> Page | None:
        return self.join(older, newer) if older.held.start <= newer.held.start <= older.held.stop else None

    def _checked_taps(self, position: int, taps: Tensor) -> Tensor:
        [taps] = tap_pieces([taps], self.runner.inputs.taps.shape[1])
        whole_number("position", position, 0, (1 << 31) - len(taps))
        return taps

    def _checked_slot(self, slot: int) -> int:
        return whole_number("slot", slot, 0, self._storage.scratch_slot - 1)


def _page_start(position: int) -> int:
    return position - position % PAGE_ROWS


def _position(name: str, value: int) -> int:
    return whole_number(name, value, 0, 1 << 31)


def _unreleased(pages: Sequence[Page]) -> list[tuple[int, ...]]:
    if released := next((page for page in pages if not page._places), None):
        raise ValueError(f"the page of {released.held} has been released")
    return [page._places for page in pages]
