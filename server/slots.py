"""The drafter's slots, each of which holds one request's window."""

from collections import deque

from ..protocol.statuses import Status
from .faults import Refusal


class SlotPool:
    def __init__(self, size: int) -> None:
        self.size = size
        self.vacated: set[int] = set()  # free, but the drafter still has their rows
        self._free = deque(range(size))

    @property
    def used(self) -> int:
        return self.size - len(self._free)

    def take(self) -> int:
        """The slot still holds its last owner's rows."""
        if not self._free:
            raise Refusal(Status.FULL, f"all {self.size} slots are in use")
        self.vacated.discard(slot := self._free.popleft())
        return slot

    def give_back(self, slot: int) -> None:
        self._free.append(slot)
        self.vacated.add(slot)
