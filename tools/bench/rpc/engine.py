"""The engine's side of `dspark bench rpc`."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from time import perf_counter, process_time
from typing import Any

import numpy as np
import torch
import zmq

from .... import client as ours
from ....drafter.arguments import usable_device
from ....protocol.messages import VERSION, Entry, StepHeader, pack_header
from . import peer as far_side
from .baseline import import_baseline

_BLOCK = 50  # exchanges of one kind in a row: each runs warm, and drift hits all kinds alike
_PATIENCE = 30.0

_Exchange = Callable[[], float]  # makes one, and returns its seconds


def measure(*, rounds: int, rows: int, batch: int, device: str, baseline: Path | None) -> dict[str, Any]:
    """Against servers of our own, in another process."""
    taps = _random_taps(batch, rows, far_side.INFO.tap_width, device)
    theirs = import_baseline(baseline, "client") if baseline else None
    with tempfile.TemporaryDirectory(prefix="dspark") as folder:
        command = [
            sys.executable,
            "-P",
            "-m",
            far_side.__name__,
            folder,
            *([str(baseline)] if baseline else []),
        ]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as peer:

            def ask(line: bytes) -> Any:
                assert peer.stdin
                assert peer.stdout
                peer.stdin.write(line)
                if not (answer := peer.stdout.readline()):
                    raise OSError("the benchmark's server did not start, or has ended")
                return json.loads(answer)

            def cpu_seconds() -> float:
                return ask(b"\n") + process_time()

            transports = {
                name: _compare(taps, rounds, ends, theirs, cpu_seconds) for name, ends in ask(b"").items()
            }
    return {"step_bytes": taps.nbytes, "rounds": rounds, "device": device, "transports": transports}


def measure_link(endpoint: str, *, rounds: int, rows: int, batch: int, device: str) -> dict[str, Any]:
    """Against a running sidecar. Nothing there echoes, so there is no bare exchange to compare with."""
    with ours.Client(endpoint, _PATIENCE) as client:
        taps = _random_taps(batch, rows, client.wait_ready(_PATIENCE).tap_width, device)
        figures = _time({"dspark": _stepper(ours, client, taps)}, rounds, process_time)
    return {"step_bytes": taps.nbytes, "rounds": rounds, "device": device, "transports": {endpoint: figures}}


def _random_taps(batch: int, rows: int, width: int, device: str) -> torch.Tensor:
    return torch.randn(batch, rows, width).to(usable_device(device), torch.bfloat16)


def _compare(
    taps: torch.Tensor, rounds: int, ends: dict[str, str], theirs: Any, cpu_seconds: Callable[[], float]
) -> dict[str, float]:
    with ExitStack() as stack:
        socket = stack.enter_context(stack.enter_context(zmq.Context()).socket(zmq.DEALER))
        socket.linger, socket.rcvtimeo = 0, round(1000 * _PATIENCE)
        socket.connect(ends["echo"])
        exchanges = {"bare": _bare_exchanger(socket, taps)}
        for name, shares in (("dspark", True), ("frames", False)):
            client = stack.enter_context(ours.Client(ends["server"], _PATIENCE, shared_memory=shares))
            exchanges[name] = _stepper(ours, client, taps)
        if theirs:
            client = stack.enter_context(theirs.Client(ends["baseline"], _PATIENCE))
            exchanges["baseline"] = _stepper(theirs, client, taps)
        figures = _time(exchanges, rounds, cpu_seconds)
    figures["ratio"] = figures["dspark_us"] / figures["bare_us"]
    if theirs:
        figures["ratio_to_baseline"] = figures["dspark_us"] / figures["baseline_us"]
    return figures


def _time(exchanges: dict[str, _Exchange], rounds: int, cpu_seconds: Callable[[], float]) -> dict[str, float]:
    """The first block of each kind only warms up."""
    times: dict[str, list[float]] = {name: [] for name in exchanges}
    cpu: dict[str, list[float]] = {name: [] for name in exchanges}
    for _ in range(1 - rounds // -_BLOCK):
        for name, exchange in exchanges.items():
            before = cpu_seconds()
            times[name] += [exchange() for _ in range(_BLOCK)]
            cpu[name].append((cpu_seconds() - before) / _BLOCK)
    figures: dict[str, float] = {}
    for name, seconds in times.items():
        median, tail = np.percentile(seconds[_BLOCK : _BLOCK + rounds], [50, 99]) * 1e6
        figures |= {f"{name}_us": float(median), f"{name}_p99_us": float(tail)}
        figures[f"{name}_cpu_us"] = float(np.median(cpu[name][1:]) * 1e6)
    return figures


def _stepper(package: Any, client: Any, taps: torch.Tensor) -> _Exchange:
    """`package` is the client's, which may be another checkout's."""
    requests = [(f"request-{index}", rows) for index, rows in enumerate(taps)]
    position, count, limit = 0, taps.shape[1], client.wait_ready(_PATIENCE).max_model_len

    def exchange() -> float:
        nonlocal position
        position = position if position + count < limit else 0
        steps = [package.Step(name, rows, position, 42) for name, rows in requests]
        position += count
        started = perf_counter()
        drafts = client.step(steps)
        seconds = perf_counter() - started
        for draft in drafts:
            if not draft.ids:
                raise OSError(f"a step ended as {draft.status}: {draft.detail}")
        return seconds - max(draft.drafter_seconds for draft in drafts)

    return exchange


def _bare_exchanger(socket: zmq.Socket, taps: torch.Tensor) -> _Exchange:
    """The frames are ready beforehand, and neither side looks inside them."""
    entries = [Entry("request-0#1", 100_000, taps.shape[1], "bfloat16", anchor=42)] * len(taps)
    header = pack_header(StepHeader(VERSION, "step", 1000, bytes(16), entries=entries))
    bits = list(taps.view(torch.int16))
    on_host = [rows.numpy() for rows in bits] if taps.is_cpu else None

    def exchange() -> float:
        started = perf_counter()
        socket.send_multipart([header, *(on_host or (rows.cpu().numpy() for rows in bits))])
        socket.recv_multipart()
        return perf_counter() - started

    return exchange
