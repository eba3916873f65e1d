"""Offers a sidecar more and more requests, as an engine would: a step, then the target's pass."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil
from statistics import median
from time import perf_counter, sleep
from typing import Any

import numpy as np

from ....client import Client, Draft, ServerInfo, Step

_MULTIPLES = (0.25, 0.5, 0.75, 1, 1.5, 2, 4, 6)  # of what fits
_PATIENCE = 60.0
_PROMPT_ROWS = 128
_WARM_UP_STEPS = 4
_SIZING_STEPS = 5
_TURNS = 3  # that each level takes, so that a drift in the machine's speed reaches them all


@dataclass(frozen=True, kw_only=True)
class Workload:
    timeout: float
    pass_seconds: float
    rows: int
    seconds: float  # at each level


class _Engine:
    def __init__(self, client: Client, info: ServerInfo, workload: Workload) -> None:
        self._client, self._info, self._workload = client, info, workload
        self._random = np.random.default_rng(0)
        self._prompt_rows = max(1, min(_PROMPT_ROWS, info.window, info.max_model_len // 2))
        shape = max(self._prompt_rows, workload.rows), info.tap_width
        self._taps = self._random.standard_normal(shape, np.float32).astype(np.float16)
        self._positions: dict[str, int] = {}

    def resize(self, count: int) -> None:
        """New requests get their prompts at leisure, so that a level measures decoding alone."""
        while len(self._positions) > count:
            self._client.release(self._positions.popitem()[0])
        for name in (f"load-{number}" for number in range(len(self._positions), count)):
            [draft] = self._client.step([Step(name, self._taps[: self._prompt_rows], 0)], timeout=_PATIENCE)
            if draft.status != "ok":
                raise OSError(
                    f"request {len(self._positions) + 1} could not open ({draft.status}: {draft.detail})"
                )
            self._positions[name] = self._prompt_rows

    def step(self, timeout: float) -> tuple[list[Draft], float]:
        """The answers, and the seconds that they took. At the length limit a request starts over."""
        rows, positions = self._workload.rows, self._positions
        anchors = self._random.integers(self._info.vocab_size, size=len(positions)).tolist()
        starts = [start if start + rows < self._info.max_model_len else 0 for start in positions.values()]
        steps = [
            Step(name, self._taps[:rows], *rest)
            for name, *rest in zip(positions, starts, anchors, strict=True)
        ]
        self._positions = {step.request_id: step.position + rows for step in steps}
        started = perf_counter()
        drafts = self._client.step(steps, timeout=timeout)
        waited = perf_counter() - started
        sleep(self._workload.pass_seconds)
        return drafts, waited


def sweep(client: Client, slots: int, workload: Workload, levels: Sequence[int] | None) -> dict[str, Any]:
    """`slots` is the most requests that can be open. Without `levels`, they are multiples of what fits."""
    info = client.wait_ready(_PATIENCE)
    if levels and max(levels) > slots:
        raise ValueError(f"--requests goes up to {max(levels)}, and the sidecar has {slots} free slots")
    engine = _Engine(client, info, workload)
    fits = _find_fit(engine, workload.timeout, slots)
    levels = levels or sorted({min(max(1, round(each * fits)), slots) for each in _MULTIPLES})
    runs = list(map(_Level, levels))
    for level in runs * _TURNS:
        level.run(engine, workload, fits)
    rows = [level.summary() for level in runs]
    engine.resize(0)
    peak = max(row["drafts_per_second"] for row in rows)
    for row in rows:
        row["share_of_peak"] = row["drafts_per_second"] / peak if peak else 0.0
    return {
        "drafter": f"{info.family} {info.identity[:12]} on {info.device}",
        "timeout_ms": 1000 * workload.timeout,
        "pass_ms": 1000 * workload.pass_seconds,
        "slots": slots,
        "fits": fits,
        "levels": rows,
    }


def _find_fit(engine: _Engine, timeout: float, slots: int) -> int:
    """The most requests whose step would be in time if nothing were shed. It doubles, then interpolates."""
    fitting, fitting_wait, count = 0, 0.0, 1
    while fitting < slots:
        engine.resize(count)
        wait = median(engine.step(_PATIENCE)[1] for _ in range(_SIZING_STEPS))
        if wait > timeout:
            return fitting + int((count - fitting) * (timeout - fitting_wait) / (wait - fitting_wait))
        fitting, fitting_wait, count = count, wait, min(2 * count, slots)
    return slots


class _Level:
    def __init__(self, offered: int) -> None:
        self._offered, self._drafted, self._seconds = offered, np.zeros(offered, int), 0.0
        self._statuses: Counter[str] = Counter()
        self._waits: list[float] = []

    def run(self, engine: _Engine, workload: Workload, fits: int) -> None:
        """Takes at least the steps in which each request would be drafted twice, were the shares even."""
        engine.resize(self._offered)
        for _ in range(_WARM_UP_STEPS):
            engine.step(workload.timeout)
        least_steps, started = len(self._waits) + ceil(2 * self._offered / max(fits, 1)), perf_counter()
        while len(self._waits) < least_steps or perf_counter() < started + workload.seconds / _TURNS:
            drafts, waited = engine.step(workload.timeout)
            self._waits.append(1000 * waited)
            self._statuses.update(str(draft.status) for draft in drafts)
            self._drafted += [bool(draft.ids) for draft in drafts]
        self._seconds += perf_counter() - started

    def summary(self) -> dict[str, Any]:
        drafted, waits = self._drafted, self._waits
        return {
            "offered": self._offered,
            "steps": len(waits),
            "drafts_per_second": float(drafted.sum() / self._seconds),
            "drafts_per_step": float(drafted.sum() / len(waits)),
            "latency_ms": {"p50": float(np.median(waits)), "p99": float(np.percentile(waits, 99))},
            "least_share": float(drafted.min() / len(waits)),
            "most_share": float(drafted.max() / len(waits)),
            "statuses": dict(self._statuses.most_common()),
        }
