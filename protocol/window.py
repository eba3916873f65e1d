"""The window rule, by which client, server and drafter agree on what a request holds."""

PAGE_ROWS = 16  # page i has the positions from i * PAGE_ROWS on


def held_after(held: range, position: int, rows: int, window: int) -> range:
    """The positions that a window holds once `rows` rows are written from `position` on."""
    start, stop = held.start if held.start < position <= held.stop else position, position + rows
    return range(start if stop - start <= window else stop - window, stop)
