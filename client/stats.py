"""Asks a server for its counters. This needs no session."""

from contextlib import ExitStack, suppress
from typing import Any

import zmq

from ..protocol.endpoints import Endpoint
from ..protocol.keys import ClientKeys
from ..protocol.messages import (
    NO_WAIT,
    VERSION,
    Header,
    Reply,
    StatsReply,
    pack_header,
    read_as,
    unpack_header,
)
from ..protocol.statuses import Status
from .links.addresses import is_name, look_up
from .links.dialing import dial, no_address, no_answer
from .replies import read_detail


def replicas_of(endpoint: Endpoint) -> list[Endpoint]:
    """A pool's addresses as they are now, or else the endpoint itself."""
    if not endpoint.is_pool:
        return [endpoint]
    if not (addresses := look_up(endpoint)):
        raise ConnectionError(no_address([endpoint]))
    return sorted(addresses)


def fetch_stats(endpoint: Endpoint, keys: ClientKeys | None, timeout: float) -> dict[str, Any]:
    """The reply's `info` and `stats`, as the contract describes them."""
    with zmq.Context() as context, ExitStack() as stack:
        addresses = look_up(endpoint) if is_name(endpoint) else [endpoint]
        sockets = [stack.enter_context(dial(context, address, keys)) for address in addresses]
        for socket in sockets:
            with suppress(zmq.Again):  # it was not connected
                socket.send(pack_header(Header(VERSION, "stats", 0)), NO_WAIT)
        if not sockets or not (answered := zmq.select(sockets, [], [], timeout)[0]):
            raise no_answer([endpoint], timeout)
        frame = answered[0].recv()
    try:
        header = unpack_header(frame)
        if (reply := read_as(Reply, header)).status != Status.OK:
            raise ValueError(read_detail(reply.detail))
        read_as(StatsReply, header)
    except ValueError as error:
        raise ConnectionError(f"{endpoint} gave no counters: {error}") from None
    return {"info": header["info"], "stats": header["stats"]}
