"""The instruction sets that this processor runs, and the threads that kernels run on."""

import ctypes
from dataclasses import dataclass

import torch

from . import _kernels


def _find_openmp() -> int:
    """The address of `GOMP_parallel` in the runtime that torch itself uses, or 0."""
    try:
        entry = ctypes.CDLL(torch._C.__file__).GOMP_parallel  # searches the library's dependencies
    except (OSError, AttributeError):
        return 0
    return ctypes.cast(entry, ctypes.c_void_p).value or 0


_OPENMP = _find_openmp()


@dataclass(frozen=True)
class Tier:
    index: int
    name: str
    lanes: int

    def where(self) -> tuple[int, int, int]:
        """Every kernel's first argument."""
        return self.index, torch.get_num_threads(), _OPENMP


TIERS = {name: Tier(index, name, lanes) for index, (name, lanes) in enumerate(_kernels.tiers())}


def find_tier(name: str | None = None) -> Tier:
    """The fastest tier, unless a test or a benchmark names another."""
    if name is None:
        return list(TIERS.values())[-1]
    if name not in TIERS:
        raise ValueError(f"this processor runs the kernels for {', '.join(TIERS)}, not {name}")
    return TIERS[name]
