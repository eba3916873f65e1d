"""The measurements of `dspark bench shadow`."""

import logging
import random
import resource
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from ...client import ServerInfo, Step
from ...engines import AcceptanceLog, Shadow
from ...engines.prompt import Prompt
from ...engines.transformers import Engine
from ..generation import warm_up
from ..machine import hardware_name
from ..sidecar import PrivateSidecar
from .lockstep import answer_in_lockstep

_CALL_SECONDS = 1.0  # the vLLM plugin's default for a shadow
_FLOOD_REQUESTS, _FLOOD_ANSWER, _FLOOD_PAUSE_SECONDS = 4, 256, 0.001


class _TimedShadow(Shadow):
    """Notes the wall time of every call that an engine makes to it."""

    calls: list[float] | None = None

    def observe(self, *arguments: Any, **options: Any) -> None:
        self._timed(lambda: Shadow.observe(self, *arguments, **options))

    def finish(self, *arguments: Any, **options: Any) -> None:
        self._timed(lambda: Shadow.finish(self, *arguments, **options))

    def _timed(self, call: Callable[[], None]) -> None:
        started = time.perf_counter()
        call()
        if self.calls is not None:
            self.calls.append(time.perf_counter() - started)


def measure(
    sidecar: PrivateSidecar, target: str, texts: Sequence[Prompt], new_tokens: int, seconds: float, flood: int
) -> dict[str, Any]:
    plain = Engine.load(target, dtype=torch.float32)
    info = sidecar.wait_ready()
    sidecar.client.timeout = _CALL_SECONDS
    logging.getLogger("dspark").setLevel(logging.ERROR)  # the outage is of our own making
    report: dict[str, Any] = {"hardware": hardware_name(plain.model.device)}
    warm_up(plain)
    with tempfile.TemporaryDirectory(prefix="dspark-") as folder, AcceptanceLog(Path(folder, "log")) as log:
        for state in ("running", "frozen"):
            with _TimedShadow(sidecar.client, log) as shadow:
                engine = Engine(plain.model, plain.tokenizer, shadow=shadow)
                if state == "frozen":
                    sidecar.process.send_signal(signal.SIGSTOP)
                report[state] = _time_hook(plain, engine, shadow, texts, new_tokens, seconds)
                if state == "frozen":
                    report["memory"] = _flood(shadow, info, flood)
            report[state]["rounds"] = shadow.counts
    return report


def _time_hook(
    plain: Engine,
    engine: Engine,
    shadow: _TimedShadow,
    texts: Sequence[Prompt],
    new_tokens: int,
    seconds: float,
) -> dict[str, Any]:
    calls = shadow.calls = []
    trials, rng, deadline = [], random.Random(0), time.monotonic() + seconds
    for text in texts:
        trials.append(answer_in_lockstep({"plain": plain, "shadow": engine}, text, new_tokens, rng))
        if time.monotonic() >= deadline:
            break
    shadow.calls = None
    if not (steps := sum(trial["shadow"].rounds for trial in trials)):
        raise ValueError("every answer ended at its first token, so there is nothing to time")
    with_shadow, without = (sum(each[name].decode_seconds for each in trials) for name in ("shadow", "plain"))
    return {
        "steps": steps,
        "step_ms": 1000 * with_shadow / steps,
        "hook_ms": 1000 * sum(calls) / steps,
        "longest_hook_ms": 1000 * max(calls),
        "hook_share": sum(calls) / with_shadow,
        "step_over_plain": with_shadow / without,
        "same_as_plain": all(trial["shadow"].token_ids == trial["plain"].token_ids for trial in trials),
    }


def _flood(shadow: Shadow, info: ServerInfo, positions: int) -> dict[str, Any]:
    """Feeds the hook far faster than the target could. One request never ends, and the others come and go."""
    row, steps = torch.ones(1, info.tap_width), positions // _FLOOD_REQUESTS // 4 * 4
    lengths = [info.max_model_len - 1, *[min(_FLOOD_ANSWER, info.max_model_len - 1)] * (_FLOOD_REQUESTS - 1)]
    before, growth = _resident_bytes(), []
    for step in range(steps):
        places = [(f"flood {lane} {step // length}", step % length) for lane, length in enumerate(lengths)]
        shadow.observe([Step(name, row, position, 0) for name, position in places])
        for (name, position), length in zip(places, lengths, strict=True):
            if position == length - 1:
                shadow.finish(name, "length")
        time.sleep(_FLOOD_PAUSE_SECONDS)
        if (step + 1) % (steps // 4) == 0:
            growth.append(_resident_bytes() - before)
    fed = steps * _FLOOD_REQUESTS
    return {"positions": fed, "tap_bytes": fed * row.nbytes, "growth_bytes": growth}


def _resident_bytes() -> int:
    """Where there is no /proc, the peak has to do."""
    if (pages := Path("/proc/self/statm")).exists():
        return int(pages.read_text().split()[1]) * resource.getpagesize()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
