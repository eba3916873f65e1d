"""Times work on a device: by CUDA events on a card, by the wall clock on a CPU."""

import time
from collections.abc import Callable, Sequence

import numpy as np
import torch

_MIN_ROUNDS, _MAX_ROUNDS = 3, 300
_BANDWIDTH_BYTES = 512 << 20  # far beyond any cache


def milliseconds(work: Callable[[], object], device: torch.device) -> float:
    if device.type != "cuda":
        started = time.perf_counter()
        work()
        return 1e3 * (time.perf_counter() - started)
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    work()
    end.record()
    end.synchronize()
    return start.elapsed_time(end)


def take_turns(
    works: Sequence[Callable[[], object]],
    device: torch.device,
    seconds: float,
    before: Callable[[int], object] = lambda index: None,
) -> np.ndarray:
    """Milliseconds [works, rounds]. Taking turns makes a drifting machine slow them all alike."""
    rounds: list[list[float]] = []
    deadline = time.monotonic() + seconds
    while len(rounds) < _MIN_ROUNDS or (len(rounds) < _MAX_ROUNDS and time.monotonic() < deadline):
        rounds.append([])
        for index, work in enumerate(works):
            before(index)
            rounds[-1].append(milliseconds(work, device))
    return np.array(rounds).T


def read_bandwidth(device: torch.device) -> float:
    """Bytes a second at which torch sums a large array, at best."""
    array = torch.ones(_BANDWIDTH_BYTES // 4, device=device)
    return float(array.nbytes / take_turns([array.sum], device, 0.3).min() * 1e3)
