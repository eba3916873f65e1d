"""Asks a server for its counters. This needs no session."""

from typing import Any

import zmq

from ..protocol.endpoints import Endpoint
from ..protocol.keys import ClientKeys
from ..protocol.messages import VERSION, Header, Reply, StatsReply, pack_header, read_as, unpack_header
from ..protocol.statuses import Status
from .link import dial, no_answer
from .replies import read_detail


def fetch_stats(endpoint: Endpoint, keys: ClientKeys | None, timeout: float) -> dict[str, Any]:
    """The reply's `info` and `stats`, as the contract describes them."""
    with zmq.Context() as context, dial(context, endpoint, keys) as socket:
        socket.send(pack_header(Header(VERSION, "stats", 0)))
        if not socket.poll(round(1000 * timeout)):
            raise no_answer([endpoint], timeout)
        frame = socket.recv()
    try:
        header = unpack_header(frame)
        if (reply := read_as(Reply, header)).status != Status.OK:
            raise ValueError(read_detail(reply.detail))
        read_as(StatsReply, header)
    except ValueError as error:
        raise ConnectionError(f"{endpoint} gave no counters: {error}") from None
    return {"info": header["info"], "stats": header["stats"]}
