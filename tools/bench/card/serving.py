"""The round trip from a client to a real server, in another process, that holds the V4.1 drafter."""

import multiprocessing
import tempfile
from collections.abc import Iterator
from importlib.util import find_spec
from multiprocessing.connection import Connection
from time import perf_counter
from typing import TYPE_CHECKING

import numpy as np
import torch

from ....drafter.checks.synthetic import named_weights
from .drafters import captured_drafter, use_device
from .plan import Form, Row, SkippedError

if TYPE_CHECKING:
    from ....client import Client, ServerInfo

_PACKAGES = {
    "zmq": "pyzmq",
    "msgspec": "msgspec",
    "msgpack": "msgpack",
    "prometheus_client": "prometheus-client",
}
_WARM_UP_ROUNDS = 3
_PATIENCE = 30.0  # seconds


def round_trips(device_name: str, form: Form) -> Iterator[Row]:
    if missing := [package for module, package in _PACKAGES.items() if not find_spec(module)]:
        raise SkippedError(f"a server needs `pip install {' '.join(missing)}`")
    from ....client import Client

    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    endpoint = f"ipc://{tempfile.gettempdir()}/sidecar"  # the part's own folder
    server = context.Process(target=_serve, args=(device_name, form, endpoint, theirs))
    server.start()
    theirs.close()
    try:
        try:
            ours.recv()
        except EOFError:
            raise OSError("the server did not start; the log says why") from None
        with Client(endpoint, _PATIENCE) as client:
            info = client.wait_ready(_PATIENCE)
            for batch in form.few_batch_sizes:
                yield {"weights": form.drafters["v41"], **_time_steps(client, info, batch, form.round_trips)}
    finally:
        server.kill()
        server.join()


def _serve(device_name: str, form: Form, endpoint: str, parent: Connection) -> None:
    from ....server import Server

    weights = named_weights(form.drafters["v41"])
    server = Server(captured_drafter(weights, use_device(device_name), form.few_batch_sizes), endpoint)
    parent.send("ready")
    server.serve_forever()


def _time_steps(client: "Client", info: "ServerInfo", batch: int, count: int) -> Row:
    """Requests open with a full window. Then each step has a block's taps and an anchor's, in host memory."""
    from ....client import Status, Step

    generator, rows = torch.Generator().manual_seed(0), info.block_size + 1
    taps = torch.randn(batch, max(info.window, rows), info.tap_width, generator=generator).bfloat16()
    names, position, seconds = [f"request-{index}" for index in range(batch)], 0, []
    for length in [info.window] + [rows] * (_WARM_UP_ROUNDS + count):
        anchors = torch.randint(info.vocab_size, (batch,), generator=generator).tolist()
        steps = [
            Step(name, each[:length], position, anchor)
            for name, each, anchor in zip(names, taps, anchors, strict=True)
        ]
        position += length
        started = perf_counter()
        drafts = client.step(steps)
        seconds.append((perf_counter() - started, drafts[0].drafter_seconds))
        for draft in drafts:
            if draft.status is not Status.OK:
                raise OSError(f"a step ended as {draft.status}: {draft.detail}")
    for name in names:
        client.release(name)
    whole, in_drafter = 1e3 * np.array(seconds[-count:]).T
    spans = {"round_trip_ms": whole, "drafter_ms": in_drafter, "overhead_ms": whole - in_drafter}
    figures = {name: {"p50": np.median(ms), "p99": np.percentile(ms, 99)} for name, ms in spans.items()}
    return {
        "transport": "ipc",
        "batch": batch,
        "step_bytes": taps[:, :rows].nbytes,
        "samples": count,
        **figures,
    }
