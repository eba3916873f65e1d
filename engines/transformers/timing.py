"""Measures what a round costs at each verify length."""

import random
from collections.abc import Callable, Sequence
from math import sqrt
from statistics import linear_regression, median
from time import perf_counter

import torch

from ...client import ServerInfo
from ..costs import CostTable
from ..fit import served_drafts
from .drafting import Drafting
from .request import Request
from .target import Target

_PLAIN = -1  # in place of a verify length: a step that takes no taps either
_NOISE_PER_DEVIATION = 5.5  # three standard errors of a median, in median absolute deviations
_TOLERABLE_NOISE = 0.05  # of a round
_PATIENCE = 4  # times the sweeps asked for


@torch.inference_mode()
def measure_costs(
    target: Target,
    new_request: Callable[[list[int]], Request],
    drafting: Drafting,
    info: ServerInfo,
    *,
    context: int,
    repeats: int,
    chunk: int,
) -> CostTable:
    """Each sweep runs every length once, in a new order. The first only warms up; noise adds more."""
    depth, rng = served_drafts(info), random.Random(0)
    lengths = list(range(_PLAIN, depth + 1))
    growth = (repeats + 1) * len(lengths)  # a round keeps one token

    def made_up(count: int) -> list[int]:
        return [rng.randrange(target.shape.vocab_size) for _ in range(count)]

    def start(size: int) -> Request:
        request = new_request(made_up(size))
        result = target.prefill(request.cache, request.prompt, chunk, info.tap_layers, info.window)
        request.extend(result.logits, ())
        request.taps = result.taps
        return request

    first = max(1, min(context - growth // 2, target.context_length - growth - depth))
    request, calls = start(first), []
    sweeps: list[dict[int, float]] = []
    try:
        while len(sweeps) <= repeats or (len(sweeps) <= _PATIENCE * repeats and _too_noisy(sweeps[1:])):
            if request.cache.length + len(lengths) + depth > target.context_length:
                drafting.release(request)
                request = start(first)
            sweeps.append({})
            for length in rng.sample(lengths, len(lengths)):
                layers = () if length == _PLAIN else info.tap_layers
                # As in a real round, the call comes first and leaves the processor's caches to the drafter.
                if layers and request.taps is not None:
                    calls.append(drafting.time_call(request))
                taps = request.taps
                sweeps[-1][length] = _time_round(target, request, made_up(max(length, 0)), layers)
                if not layers and taps is not None:  # the window must stay unbroken, with rows of any value
                    request.taps = torch.cat([taps, taps[-1:]])
    finally:
        drafting.release(request)
    seconds = _typical(sweeps[1:])
    answered = [each for each in calls[depth + 1 :] if each is not None]
    return CostTable(
        [seconds[length] for length in range(depth + 1)],
        draft_seconds=median(answered) if answered else None,
        plain_seconds=seconds[_PLAIN],
        context=first + growth // 2,
    )


def _time_round(target: Target, request: Request, drafts: list[int], tap_layers: Sequence[int]) -> float:
    """Choosing the token waits for the device, so the time is the whole pass's."""
    started = perf_counter()
    result = target.verify(request.cache, [request.anchor, *drafts], tap_layers)
    request.extend(result.logits, ())
    request.cache.commit(len(drafts) + 1, 1)
    request.taps = None if result.taps is None else result.taps[:1]
    return perf_counter() - started


def _medians(sweeps: Sequence[dict[int, float]]) -> tuple[dict[int, float], float]:
    """Seconds by length, and their noise. Each sweep is levelled first, so that drift favours no length."""
    levels = [median(sweep.values()) for sweep in sweeps]
    samples = {
        length: [sweep[length] * median(levels) / at for sweep, at in zip(sweeps, levels, strict=True)]
        for length in sweeps[0]
    }
    seconds = {length: median(each) for length, each in samples.items()}
    deviation = median(abs(value - seconds[length]) for length, each in samples.items() for value in each)
    return seconds, _NOISE_PER_DEVIATION * deviation / sqrt(len(sweeps))


def _too_noisy(sweeps: Sequence[dict[int, float]]) -> bool:
    seconds, noise = _medians(sweeps)
    return noise > _TOLERABLE_NOISE * seconds[_PLAIN]


def _typical(sweeps: Sequence[dict[int, float]]) -> dict[int, float]:
    """A scheduler reads the differences between lengths, in which noise is large. So if the verify times lie
    on a straight line that doesn't fall, as far as the noise can tell, the line replaces them.
    """
    seconds, noise = _medians(sweeps)
    lengths = [length for length in seconds if length != _PLAIN]
    slope, start = linear_regression(lengths, [seconds[length] for length in lengths])
    if slope < 0:
        slope, start = 0.0, median(seconds[length] for length in lengths)
    line = {length: start + slope * length for length in lengths}
    fits = all(abs(seconds[length] - line[length]) <= noise and line[length] > 0 for length in lengths)
    return seconds | line if fits else seconds
