"""Where a session's steps put their rows in the memory that its server shares."""

from collections import deque
from collections.abc import Sequence
from mmap import mmap
from typing import Any

from ...protocol.memory import ALIGNMENT


class Staging:
    """A ring. A step's place stays its own until it or a later one is answered, however late that is."""

    def __init__(self, memory: mmap) -> None:
        self._memory, self._size = memory, len(memory)
        self._taken: deque[tuple[int, int, int]] = deque()  # message id, start and stop

    def put(self, number: int, parts: Sequence[Any], size: int) -> int | None:
        """Copies `size` bytes in, for the message of that number. Returns their offset; None if full."""
        start, limit = 0, self._size  # an empty ring starts over, in memory that the caches still hold
        if self._taken:
            first, last = self._taken[0][1], self._taken[-1][2]
            start = last + -last % ALIGNMENT
            if last <= first:
                limit = first
            elif start + size > limit:
                start, limit = 0, first
        if start + size > limit:
            return None
        self._taken.append((number, start, start + size))
        memory = self._memory
        memory.seek(start)
        for part in parts:
            memory.write(part)
        return start

    def free_through(self, number: int) -> None:
        while self._taken and self._taken[0][0] <= number:
            self._taken.popleft()
