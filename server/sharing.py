"""The memory that a server shares with clients on its host."""

import os
import weakref
from mmap import mmap

import numpy as np

from ..protocol.info import ServerInfo
from ..protocol.memory import ALIGNMENT, create_memory
from ..protocol.messages import SharedMemory, StepHeader
from ..protocol.taps import TAP_FORMATS

_MOST_AREAS = 32  # each may grow to `max_message_bytes`; later sessions send frames


class Area:
    """One session's. It goes when the session does, and the last of its steps."""

    def __init__(self, offer: SharedMemory, memory: mmap) -> None:
        self.offer, self._memory = offer, memory
        weakref.finalize(self, os.close, offer.descriptor)

    def rows_of(self, header: StepHeader, width: int) -> np.ndarray:
        """The rows of all of a step's entries, as bits. Raises ValueError unless they lie within the area."""
        entries, offset = header.entries or (), header.offset or 0
        counts, dtypes = [entry.rows for entry in entries], {entry.dtype for entry in entries}
        if len(dtypes) != 1 or not (format := TAP_FORMATS.get(dtypes.pop())):
            raise ValueError("a step in shared memory needs entries, all of one known dtype")
        rows = sum(counts)
        if min(counts) < 0 or offset % ALIGNMENT or offset + rows * width * format.itemsize > self.offer.size:
            raise ValueError(f"the rows must lie within the shared memory, at a multiple of {ALIGNMENT}")
        return np.ndarray((rows, width), format.bits, self._memory, offset)


class Areas:
    def __init__(self, info: ServerInfo) -> None:
        self._size = info.limits.max_message_bytes
        self._open: weakref.WeakSet[Area] = weakref.WeakSet()

    def create(self) -> Area | None:
        if len(self._open) >= _MOST_AREAS or not (made := create_memory(self._size)):
            return None
        self._open.add(area := Area(*made))
        return area
