"""The far side of `dspark bench rpc`: real servers whose drafter does nothing, and bare echoes."""

import json
import os
import sys
from pathlib import Path
from threading import Thread
from time import process_time
from types import SimpleNamespace
from typing import Any, Self

import torch
import zmq

from ....drafter import DrafterInfo
from ....protocol.messages import VERSION, Result, StepReply, pack_header
from ....server import Server
from .baseline import import_baseline

# DeepSeek-V4.1's shapes.
INFO = DrafterInfo(
    family="none",
    identity="0",
    hidden_size=5120,
    vocab_size=129280,
    tap_layers=(37, 38, 39),
    target_layers=40,
    block_size=5,
    window=128,
    max_model_len=1 << 31,
    slots=128,
    device="cpu",
    dtype="bfloat16",
    kv_format="none",
    backend="none",
)


class _Output:
    def __init__(self, batch: int) -> None:
        self.ids = torch.zeros(batch, INFO.block_size, dtype=torch.int64)
        self.confidences = self.margins = torch.zeros(batch, INFO.block_size)

    def cpu(self) -> Self:
        return self


class _IdleDrafter:
    info, depths, cut_slots = INFO, (INFO.block_size,), ()
    pages = SimpleNamespace(total=0, free=0, page_bytes=0, rows_cut=0, keepable=INFO.window)

    def __init__(self) -> None:
        self._outputs = [_Output(batch) for batch in range(INFO.slots + 1)]

    def step(self, slots: list[int], *_: Any, **__: Any) -> _Output:
        return self._outputs[len(slots)]

    draft = step

    def insert(self, *_: Any) -> None:
        pass

    reset_slots = insert


def _echo(socket: zmq.Socket) -> None:
    result = Result("ok", held=(100_000, 100_000), ids=[0] * 5, confidences=[0.0] * 5, margins=[0.0] * 5)
    replies = [
        pack_header(StepReply([result] * count, 0.0, v=VERSION, id=1000, status="ok"))
        for count in range(INFO.slots + 1)
    ]
    while True:
        frames = socket.recv_multipart()
        socket.send_multipart([frames[0], replies[len(frames) - 2]])


def _serve(folder: str, baseline: str | None = None) -> None:
    """Prints the endpoints, and then this process's CPU seconds for each line that it reads."""
    kinds = {"server": Server} | (
        {"baseline": import_baseline(Path(baseline), "server").Server} if baseline else {}
    )
    context, endpoints = zmq.Context(), {}
    for transport, pattern in (("tcp", "tcp://127.0.0.1:*"), ("ipc", f"ipc://{folder}/NAME")):
        socket = context.socket(zmq.ROUTER)
        socket.bind(pattern.replace("/NAME", "/echo"))
        Thread(target=_echo, args=(socket,), daemon=True).start()
        ends = endpoints[transport] = {"echo": socket.getsockopt_string(zmq.LAST_ENDPOINT)}
        for name, kind in kinds.items():
            server = kind(_IdleDrafter(), pattern.replace("/NAME", f"/{name}"))  # type: ignore[arg-type]
            Thread(target=server.serve_forever, daemon=True).start()
            ends[name] = server.endpoint
    print(json.dumps(endpoints), flush=True)
    for _ in sys.stdin:
        print(process_time(), flush=True)
    os._exit(0)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
