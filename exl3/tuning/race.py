"""Times contenders in turn, and says whether one is clearly faster than the first."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from ..capture import capturer_for
from .store import Verdict

Work = Callable[[], Any]
Clock = Callable[[Sequence[Work], Sequence[int]], Sequence[float]]  # microseconds of each work in an order

_WARM_UP_TURNS = 3  # a card that sat idle through a compilation has slowed down
_TURNS = 15  # of a heat
_LEAST_WINS = 12  # of those: by luck, one time in 57
_LEAST_SWEEP_BYTES = 128 << 20


def race(contenders: Mapping[str, Work], clock: Clock, margin: float) -> Verdict:
    """The first is the default. A rival must save `margin` of its time in two heats.

    The first heat alone picks the rival, so that the luckiest of many must win again without its luck.
    """
    names, count = list(contenders), len(contenders)
    turns = _WARM_UP_TURNS + 2 * _TURNS
    order = (np.arange(turns)[:, None] + np.arange(count)) % count  # each goes first equally often
    timed = np.reshape(clock(list(contenders.values()), order.flatten().tolist()), order.shape)
    times = np.take_along_axis(timed, order.argsort(axis=1), axis=1)[_WARM_UP_TURNS:]
    heats = np.split(times, 2)
    rival = int(np.median(heats[0], axis=0).argmin())
    ratios = [heat[:, rival] / heat[:, 0] for heat in heats]
    wins = all(np.median(ratio) < 1 - margin and (ratio < 1).sum() >= _LEAST_WINS for ratio in ratios)
    medians = np.median(times, axis=0).round(1).tolist()
    return Verdict(names[rival if wins else 0], dict(zip(names, medians, strict=True)))


def time_on_card(device: torch.device, works: Sequence[Work], order: Sequence[int]) -> list[float]:
    """Replays each work from a graph, with its weights pushed out of L2 as the rest of a round pushes them.

    The sweep that does so only reads, or the timed work would pay for writing its lines back. It also lasts
    long enough for the host to queue the next graph, so that no time includes a wait for the host.
    """
    with torch.cuda.device(device):
        capturer = capturer_for(device)  # a new one: torch refuses a pool whose graphs have all gone
        replays = [capturer(work) for work in works]
        size = max(2 * torch.cuda.get_device_properties(device).L2_cache_size, _LEAST_SWEEP_BYTES)
        sweep = torch.zeros(size // 4, dtype=torch.float32, device=device)
        events = [(torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)) for _ in order]
        for index, (start, end) in zip(order, events, strict=True):
            sweep.sum()
            start.record()
            replays[index]()
            end.record()
        events[-1][1].synchronize()
        return [1e3 * start.elapsed_time(end) for start, end in events]
