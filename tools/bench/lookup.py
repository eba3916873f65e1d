"""Lookup's time and memory by the length of the context, on made-up text."""

import tracemalloc
from collections.abc import Sequence
from statistics import median
from time import process_time
from typing import Any

import numpy as np

from ...client import Draft, Status
from ...engines.lookup import Lookup

_ROUNDS, _TOKENS_A_ROUND, _VOCABULARY = 100, 3, 150_000
_REPLY = Draft(Status.OK, [1, 2, 3, 4, 5], [0.7] * 5)


def measure(contexts: Sequence[int] = (1_000, 10_000, 100_000), repeats: int = 5) -> dict[str, Any]:
    random, size = np.random.default_rng(0), max(contexts) + _ROUNDS * _TOKENS_A_ROUND
    texts = {
        "word-like": random.zipf(1.2, size) % _VOCABULARY,
        "random": random.integers(_VOCABULARY, size=size),  # the largest index
        "one token": np.zeros(size, int),  # the longest matches
    }
    cases = []
    for name, array in texts.items():
        text = array.tolist()
        sweeps = [[_time(text, context) for context in contexts] for _ in range(repeats)]
        times = [list(map(median, zip(*each, strict=True))) for each in zip(*sweeps, strict=True)]
        cases += [
            {
                "text": name,
                "context": context,
                "round_microseconds": 1e6 * a_round,
                "round_ratio": a_round / times[0][1],
                "prompt_microseconds_per_token": 1e6 * a_token,
                "bytes_per_token": _weigh(text[:context]) / context,
            }
            for context, (a_token, a_round) in zip(contexts, times, strict=True)
        ]
    return {"cases": cases}


def _time(text: list[int], context: int) -> tuple[float, float]:
    """Seconds for a token of the prompt, and for a round."""
    started = process_time()
    lookup = Lookup(text[:context])
    indexed = process_time()
    for start in range(context, context + _ROUNDS * _TOKENS_A_ROUND, _TOKENS_A_ROUND):
        lookup.choose(_REPLY, len(_REPLY.ids))
        lookup.extend(text[start : start + _TOKENS_A_ROUND])
    return (indexed - started) / context, (process_time() - indexed) / _ROUNDS


def _weigh(text: list[int]) -> int:
    tracemalloc.start()
    try:
        _held = Lookup(text)
        return tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
