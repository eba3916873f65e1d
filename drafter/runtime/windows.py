"""Which positions each slot's ring holds. This lives on the host, so the step never has to read it back."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise

from ...protocol.window import held_after


class Windows:
    """Each slot's unbroken run of valid positions. Ring cells outside it may hold anything."""

    def __init__(self, slots: int, size: int) -> None:
        self.size = size
        self.held = [range(0)] * slots

    def admit(self, slots: Sequence[int], positions: Sequence[int]) -> list[int]:
        """Notes an insert, and returns the indices of the rows to write: no two of them share a cell.

        A slot's rows may come in any order. If this raises, nothing has changed.
        """
        rows_of: dict[int, dict[int, int]] = defaultdict(dict)
        for row, (slot, position) in enumerate(zip(slots, positions, strict=True)):
            if rows_of[slot].setdefault(position, row) != row:
                raise ValueError(f"position {position} of slot {slot} comes twice in one insert")
        kept: list[int] = []
        for slot, row_at in rows_of.items():
            ordered = sorted(row_at)
            gap_ends = [later for earlier, later in pairwise(ordered) if later > earlier + 1]
            first, stop = gap_ends[-1] if gap_ends else ordered[0], ordered[-1] + 1
            before = range(0) if gap_ends else self.held[slot]  # rows before a gap are never used again
            self.held[slot] = held_after(before, first, stop - first, self.size)
            kept += (row_at[position] for position in range(max(first, stop - self.size), stop))
        return sorted(kept)

    def context_start(self, slot: int, last: int) -> int:
        """Where the run that ends at `last` begins; last + 1, an empty context, if `last` isn't held."""
        held = self.held[slot]
        return held.start if last in held else last + 1

    def reset(self, slot: int) -> None:
        self.held[slot] = range(0)
