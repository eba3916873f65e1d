"""How a report's time and memory grow with the log."""

import json
import random
import resource
import sys
import tempfile
from pathlib import Path
from time import process_time
from typing import Any

from ..reporting.analysis import analyse
from ..reporting.costs import Costs
from ..reporting.rounds import Log

GROWTH = 10
_BLOCK = 5
_AT_ONCE = 16  # requests whose lines interleave
_CASES = {"requests end": (200, True), "requests never end": (4, False)}  # rounds a request; whether it ends


def measure(rounds: int) -> dict[str, Any]:
    with tempfile.TemporaryDirectory(prefix="dspark-") as folder:
        return {name: _measure(Path(folder, "log"), rounds, *case) for name, case in _CASES.items()}


def _measure(path: Path, rounds: int, request_rounds: int, ends: bool) -> dict[str, Any]:
    seconds, peaks = [], []
    for repeats in (GROWTH, 1):  # so that both get the same time on the machine
        _write_log(path, rounds // repeats, request_rounds, ends)
        started = process_time()
        for _ in range(repeats):
            report = analyse(Log([path]), Costs())
        seconds.append((process_time() - started) / repeats)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        peaks.append(peak / (2**20 if sys.platform == "darwin" else 2**10))
        if report["rounds"] != rounds // repeats:
            raise RuntimeError(f"the report read {report['rounds']} of {rounds // repeats} rounds")
    started = process_time()
    with path.open() as file:
        for line in file:
            json.loads(line)
    return {
        "short_seconds": seconds[0],
        "long_seconds": seconds[1],
        "ratio": seconds[1] / seconds[0],
        "ratio_to_json_loads": seconds[1] / (process_time() - started),
        "short_peak_mib": peaks[0],
        "long_peak_mib": peaks[1],
    }


def _write_log(path: Path, rounds: int, request_rounds: int, ends: bool) -> None:
    generator = random.Random(0)
    outcomes = [_outcome(generator) for _ in range(1009)]
    with path.open("w") as file:
        file.write('{"v":1,"type":"run","run":"bench","mode":"shadow"}\n')
        for number in range(rounds):
            step, lane = divmod(number, _AT_ONCE)
            wave, position = divmod(step, request_rounds)
            shared = f'"run":"bench","request":"{wave * _AT_ONCE + lane:032x}","position":'
            file.write(f'{{"v":1,"type":"round",{shared}{position},{outcomes[number % len(outcomes)]}\n')
            if ends and position == request_rounds - 1:
                file.write(f'{{"v":1,"type":"end",{shared}{request_rounds},"reason":"length"}}\n')


def _outcome(generator: random.Random) -> str:
    """The rest of a round's line."""
    confidences = [round(generator.uniform(0.3, 1), 6) for _ in range(_BLOCK)]
    fields = {
        "status": "ok",
        "latency": round(generator.lognormvariate(-5.5, 0.3), 6),
        "confidences": confidences,
        "margins": [round(generator.expovariate(0.4), 5) for _ in range(_BLOCK)],
        "offered": _BLOCK,
        "accepted": [*(generator.random() < chance for chance in confidences), False].index(False),
    }
    return json.dumps(fields, separators=(",", ":"))[1:]
