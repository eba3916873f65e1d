"""Asks a server for its counters. This needs no session."""

from typing import Any

import msgpack
import zmq

from ..protocol.endpoints import Endpoint
from ..protocol.keys import ClientKeys
from ..protocol.messages import VERSION, unpack_header
from ..protocol.statuses import Status
from .link import dial, no_answer
from .replies import read_detail, read_info, read_status


def fetch_stats(endpoint: Endpoint, keys: ClientKeys | None, timeout: float) -> dict[str, Any]:
    """The reply's `info` and `stats`, as the contract describes them."""
    with zmq.Context() as context, dial(context, endpoint, keys) as socket:
        socket.send(msgpack.packb({"v": VERSION, "op": "stats", "id": 0}))
        if not socket.poll(round(1000 * timeout)):
            raise no_answer([endpoint], timeout)
        frame = socket.recv()
    try:
        reply = unpack_header(frame)
        if read_status(reply) is not Status.OK:
            raise ValueError(read_detail(reply))
        read_info(reply.get("info"))
        if type(reply.get("stats")) is not dict:
            raise ValueError("they are missing from its reply")
    except ValueError as error:
        raise ConnectionError(f"{endpoint} gave no counters: {error}") from None
    return {"info": reply["info"], "stats": reply["stats"]}
