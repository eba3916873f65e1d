"""Where a slot's rows are: in its own ring, or in the pages that a table lists. See `Listing`."""

import triton
import triton.language as tl
from torch import Tensor

from ...types import Listing


def listing_arguments(listing: Listing | None) -> tuple[Tensor | None, Tensor | None, int]:
    """The table, the rows' slots, and a slot's entries."""
    return (*listing, listing.table.shape[1]) if listing else (None, None, 0)


def page_rows(ring: Tensor, table: Tensor | None) -> int:
    return 0 if table is None else ring.shape[1]


@triton.jit
def written_cell(
    row: tl.tensor,
    position: tl.tensor,
    slots: tl.tensor,
    window: tl.tensor,
    table: tl.tensor,
    owners: tl.tensor,
    entries: tl.tensor,
) -> tl.tensor:
    """With a table, `slots` are pages of `window` rows, and the row's page is listed for its owner."""
    slot = tl.load(slots + row)
    if table is not None:
        entry = position.to(tl.int32) // window % entries
        tl.store(table + tl.load(owners + row) * entries + entry, slot.to(tl.int32))
    return slot * window + position % window


@triton.jit
def held_cells(
    slot: tl.tensor,
    cells: tl.tensor,
    wanted: tl.tensor,
    window: tl.tensor,
    table: tl.tensor,
    PAGE_ROWS: tl.constexpr,
) -> tl.tensor:
    """From cells of a slot's window to int64 cells of the whole ring or pool."""
    if table is not None:
        pages = tl.load(table + slot * (window // PAGE_ROWS) + cells // PAGE_ROWS, wanted, other=0)
        found = pages.to(tl.int64) * PAGE_ROWS + cells % PAGE_ROWS
    else:
        found = slot * window + cells
    return found
