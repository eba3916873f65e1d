"""Keeps a bank of experts from reserving more of the card than it uses.

torch's CUDA allocator cuts tensors of 1 to 10 MiB from segments of 20 MiB, whose ends then stay empty: four
of V4's FP4 matrices fill only 17. A larger allocation is just rounded up to 2 MiB.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

_AWKWARD_BYTES = range((1 << 20) + 1, 10 << 20)
_SLAB_BYTES = 128 << 20


class Slabs:
    """Moves tensors of those sizes into shared storage, in place. Take their addresses after `flush`.

    They must own their storage, and be whole blocks of a matrix, which keeps each one aligned.
    """

    def __init__(self) -> None:
        self._waiting: list[Tensor] = []

    def add(self, tensors: Iterable[Tensor | None]) -> None:
        self._waiting += (t for t in tensors if t is not None and t.nbytes in _AWKWARD_BYTES)
        if sum(tensor.nbytes for tensor in self._waiting) >= _SLAB_BYTES:
            self.flush()

    def flush(self) -> None:
        tensors, self._waiting = self._waiting, []
        if len(tensors) > 1:
            slab = torch.cat([tensor.view(-1).view(torch.uint8) for tensor in tensors])
            for tensor, part in zip(tensors, slab.split([t.nbytes for t in tensors]), strict=True):
                tensor.set_(part.view(tensor.dtype).view(tensor.shape))
