"""How a product is launched: the choices that change its speed and leave every row's bits alone.

A product owns a `Plans`, and asks it at each call. The tuner finds a product by that question, then repeats
the call, with the same arguments, under each candidate.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

_ROW_CLASSES = (8, 16, 32, 64, 128, 256)  # each by its most rows; the last is open-ended


class Plan(NamedTuple):
    tiles: int  # of 8 rows, that a program has room for
    registers: int = 0  # the most for a thread, or 0 for as many as the compiler likes
    width: int = 128  # outputs of a program
    stages: int = 1  # of Triton's pipeline through shared memory
    warps: int = 4
    wide: bool = False  # whether a plain product takes its loop for many rows

    def __str__(self) -> str:
        details = {"registers": self.registers, "stages": self.stages > 1 and self.stages}
        details["warps"] = self.warps != 4 and self.warps
        tile = f"{'wide ' * self.wide}{8 * self.tiles}x{self.width}"
        return ", ".join([tile, *(f"{count} {name}" for name, count in details.items() if count)])


def row_class(rows: int) -> int:
    return next((most for most in _ROW_CLASSES if rows <= most), _ROW_CLASSES[-1])


class Plans:
    """`shape` names all that the speed depends on. `candidates` gives a row class's, the default first."""

    def __init__(self, shape: str, candidates: Callable[[int], Sequence[Plan]]) -> None:
        self.shape = shape
        self.candidates = {rows: list(dict.fromkeys(candidates(rows))) for rows in _ROW_CLASSES}
        self.plainest = self.candidates[_ROW_CLASSES[0]][0]  # any plan serves any number of rows
        self.chosen = {rows: plans[0] for rows, plans in self.candidates.items()}

    def choose(self, rows: int) -> Plan:
        if (asked := _asked.get()) is not None:
            asked.append((self, row_class(rows)))
        return self.chosen[row_class(rows)]


_asked: ContextVar[list[tuple[Plans, int]] | None] = ContextVar("plans_asked", default=None)


@contextmanager
def watching_plans() -> Iterator[list[tuple[Plans, int]]]:
    """Lists the plans that this thread asks, each with the row class."""
    asked: list[tuple[Plans, int]] = []
    token = _asked.set(asked)
    try:
        yield asked
    finally:
        _asked.reset(token)
