"""The engine's side of `dspark bench rpc`."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from time import perf_counter
from typing import Any

import numpy as np
import torch
import zmq

from ....client import Client, Status, Step
from ....drafter.arguments import usable_device
from ....protocol.messages import VERSION, Entry, StepHeader, pack_header
from . import peer as far_side

_BLOCK = 50  # exchanges of one kind in a row: each runs warm, and drift hits all kinds alike
_PATIENCE = 30.0


def measure(*, rounds: int, rows: int, batch: int, device: str) -> dict[str, Any]:
    taps = torch.randn(batch, rows, far_side.INFO.tap_width).to(usable_device(device), torch.bfloat16)
    with tempfile.TemporaryDirectory(prefix="dspark") as folder:
        command = [sys.executable, "-P", "-m", far_side.__name__, folder]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as peer:
            assert peer.stdout
            if not (line := peer.stdout.readline()):
                raise OSError("the benchmark's server did not start")
            transports = {name: _compare(taps, rounds, **ends) for name, ends in json.loads(line).items()}
    return {"step_bytes": taps.nbytes, "rounds": rounds, "device": device, "transports": transports}


def _compare(taps: torch.Tensor, rounds: int, server: str, echo: str) -> dict[str, float]:
    with Client(server, _PATIENCE) as client, zmq.Context() as context, context.socket(zmq.DEALER) as socket:
        socket.linger, socket.rcvtimeo = 0, round(1000 * _PATIENCE)
        socket.connect(echo)
        exchanges = {"dspark": _stepper(client, taps), "bare": _bare_exchanger(socket, taps)}
        times: dict[str, list[float]] = {name: [] for name in exchanges}
        while len(times["dspark"]) < _BLOCK + rounds:
            for name, exchange in exchanges.items():
                times[name] += [exchange() for _ in range(_BLOCK)]
    figures: dict[str, float] = {}
    for name, seconds in times.items():
        median, tail = np.percentile(seconds[_BLOCK : _BLOCK + rounds], [50, 99]) * 1e6
        figures |= {f"{name}_us": float(median), f"{name}_p99_us": float(tail)}
    return {**figures, "ratio": figures["dspark_us"] / figures["bare_us"]}


def _stepper(client: Client, taps: torch.Tensor) -> Callable[[], float]:
    requests = [(f"request-{index}", rows) for index, rows in enumerate(taps)]
    position = 0

    def exchange() -> float:
        nonlocal position
        steps = [Step(name, rows, position, 42) for name, rows in requests]
        position += taps.shape[1]
        started = perf_counter()
        drafts = client.step(steps)
        seconds = perf_counter() - started
        for draft in drafts:
            if draft.status is not Status.OK:
                raise OSError(f"a step ended as {draft.status}: {draft.detail}")
        return seconds - drafts[0].drafter_seconds

    return exchange


def _bare_exchanger(socket: zmq.Socket, taps: torch.Tensor) -> Callable[[], float]:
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
