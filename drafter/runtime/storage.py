"""The tensors that hold context rows, and the copies between them. None of these copies is in a graph."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from ...protocol.window import PAGE_ROWS
from ..model.config import Config

SCRATCH_PAGES = 16  # the first of a pool that layers read: for padding rows, tuning and the self-check


class Storage(NamedTuple):
    """`ring` and `table` have one slot more than was asked for: padding rows write to the last.

    A page has a plane for each full-attention layer. Copies of ring rows fill as many pages as they need.
    Where no layer is paged, the pool holds only such copies, and a page has a plane for every layer.
    """

    ring: Tensor  # [ring layers, slots, ring rows, width]
    pool: Tensor  # [planes, pages, PAGE_ROWS, width]
    table: Tensor | None  # int32 [slots, entries], if any layer is paged. See `Listing`

    @classmethod
    def outline(cls, config: Config, slots: int, pages: int, dtype: torch.dtype) -> Self:
        paged, width = sum(config.paged_stages), config.ring_width
        pool_shape = paged or config.stages, pages + SCRATCH_PAGES * bool(paged), PAGE_ROWS, width
        ring_shape = config.stages - paged, slots + 1, config.ring_rows, width
        ring, pool = (torch.empty(shape, dtype=dtype, device="meta") for shape in (ring_shape, pool_shape))
        table = ring.new_empty(slots + 1, pages_of_window(config.window), dtype=torch.int32)
        return cls(ring, pool, table if paged else None)

    def allocated(self, device: torch.device) -> Self:
        """The pool is left untouched, so that a CPU's takes memory only as it is used."""
        pool = torch.empty_like(self.pool, device=device)
        pool[:, : self.first_page].zero_()
        table = None if self.table is None else torch.zeros_like(self.table, device=device)
        return type(self)(torch.zeros_like(self.ring, device=device), pool, table)

    @property
    def scratch_slot(self) -> int:
        return self.ring.shape[1] - 1

    @property
    def first_page(self) -> int:
        return 0 if self.table is None else SCRATCH_PAGES

    @property
    def page_bytes(self) -> int:
        return len(self.pool) * PAGE_ROWS * self.pool.shape[3] * self.pool.itemsize

    @property
    def window_bytes(self) -> int:
        """What the slots take, whether they are used or not."""
        return self.ring.nbytes + (0 if self.table is None else self.table.nbytes)

    @property
    def pages_of_ring_copy(self) -> int:
        return -(-len(self.ring) // len(self.pool))

    def copy_page(self, source: int, target: int, positions: range = range(PAGE_ROWS)) -> None:
        rows = slice(positions.start % PAGE_ROWS, (positions.stop - 1) % PAGE_ROWS + 1)
        self.pool[:, target, rows] = self.pool[:, source, rows]

    def list_pages(self, slot: int, first_position: int, pages: Sequence[int]) -> None:
        assert self.table is not None
        entries = (first_position // PAGE_ROWS + torch.arange(len(pages), device="cpu")) % self.table.shape[1]
        self.table[slot, self._sent(entries)] = self._sent(
            torch.tensor(pages, dtype=torch.int32, device="cpu")
        )

    def save_ring(self, slot: int, positions: range, copies: Sequence[Sequence[int]]) -> None:
        """`copies` has the pool's pages for each page that `positions` touch."""
        in_pool, cells = self._ring_copy(positions, copies)
        self.pool.view(-1, self.pool.shape[3])[in_pool] = self.ring[:, slot, cells]

    def restore_ring(self, slot: int, positions: range, copies: Sequence[Sequence[int]]) -> None:
        in_pool, cells = self._ring_copy(positions, copies)
        self.ring[:, slot, cells] = self.pool.view(-1, self.pool.shape[3])[in_pool]

    def rows(self, paged_stages: Sequence[bool], slot: int, positions: Tensor) -> Tensor:
        """[stages, positions, width]. Rows that the slot doesn't hold may be anything."""
        ringed = self.ring[:, slot, positions % self.ring.shape[2]]
        if self.table is None:
            return ringed
        pages = self.table[slot, positions // PAGE_ROWS % self.table.shape[1]]
        layers = iter(ringed), iter(self.pool[:, pages, positions % PAGE_ROWS])
        return torch.stack([next(layers[is_paged]) for is_paged in paged_stages])

    def _ring_copy(self, positions: range, copies: Sequence[Sequence[int]]) -> tuple[Tensor, Tensor]:
        """The pool's cells [ring layers, positions], and the ring's."""
        planes, page_count = self.pool.shape[:2]
        with torch.device("cpu"):
            at, layers = torch.arange(positions.start, positions.stop), torch.arange(len(self.ring))[:, None]
            pages = torch.tensor(copies)[at // PAGE_ROWS - positions.start // PAGE_ROWS, layers // planes]
        in_pool = (layers % planes * page_count + pages) * PAGE_ROWS + at % PAGE_ROWS
        both = self._sent(torch.cat([in_pool, at[None] % self.ring.shape[2]]))
        return both[:-1], both[-1]

    def _sent(self, indices: Tensor) -> Tensor:
        return indices.to(self.pool.device, non_blocking=True)


def pages_of_window(rows: int) -> int:
    """The most that so many consecutive rows touch."""
    return -(-(rows - 1) // PAGE_ROWS) + 1
