"""Counters by which the last of several programs learns that it may finish their common work."""

import triton
import triton.language as tl


@triton.jit
def clear_counters(counters: tl.tensor, first: tl.tensor, count: tl.tensor, step: tl.tensor) -> None:
    """Zeroes 128 of `count` counters at `first`, and at every `step` from there."""
    for start in range(first, count, step):
        counter = start + tl.arange(0, 128)
        tl.store(counters + counter, 0, counter < count)


@triton.jit
def is_last(counter: tl.tensor, expected: tl.tensor, mask: tl.tensor = None) -> tl.tensor:
    """Counts this program's arrival, and says whether it completes the `expected` number. None waits.

    The first barrier puts every thread's stores before the counting thread's release. The last program's
    acquire follows all those releases, and the second barrier puts every thread's loads after it. Those loads
    must bypass L1. A counter ends on a multiple of `expected`, so a repeated launch needs no clearing.
    """
    tl.debug_barrier()
    earlier = tl.atomic_add(counter, 1, mask, sem="acq_rel", scope="gpu")
    tl.debug_barrier()
    return earlier % expected == expected - 1
