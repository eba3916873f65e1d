"""Memory for packed weights."""

import mmap
from contextlib import suppress

import torch
from torch import Tensor

_REGION_BYTES = 64 << 20
_CACHE_LINE = 64


class Arena:
    """Hands out zeroed bytes from large private mappings, each freed along with its last tensor.

    On the heap, packed weights would lie between their short-lived sources and fragment it. A
    mapping can also ask for huge pages, which spare a streaming kernel its TLB misses.
    """

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8, device="cpu")

    def allocate(self, nbytes: int) -> Tensor:
        """uint8 [nbytes], aligned to a cache line."""
        if nbytes > len(self._free):
            region = mmap.mmap(-1, max(nbytes, _REGION_BYTES), flags=mmap.MAP_PRIVATE)
            with suppress(AttributeError, OSError):  # not every system has huge pages
                region.madvise(mmap.MADV_HUGEPAGE)
            self._free = torch.frombuffer(region, dtype=torch.uint8)
        taken, self._free = self._free[:nbytes], self._free[nbytes + -nbytes % _CACHE_LINE :]
        return taken
