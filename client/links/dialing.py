"""Opens a client's socket."""

import errno
from collections.abc import Sequence
from typing import cast

import zmq

from ...protocol.endpoints import Endpoint
from ...protocol.keys import ClientKeys
from ...protocol.socket_files import GuardedSocket, find_planted

_MAX_REPLY_BYTES = 4 << 20


def dial(context: zmq.Context, endpoint: Endpoint | None, keys: ClientKeys | None) -> zmq.Socket:
    """Without an endpoint the socket is not connected, and what is sent to it is lost."""
    socket = cast(GuardedSocket, context.socket(zmq.DEALER, socket_class=GuardedSocket))
    socket.linger = 0
    socket.sndhwm = socket.rcvhwm = 256
    socket.maxmsgsize = _MAX_REPLY_BYTES
    socket.reconnect_ivl, socket.reconnect_ivl_max = 20, 200  # milliseconds
    if endpoint is None:
        return socket
    socket.ipv6 = endpoint.is_ipv6
    if keys:
        socket.curve_serverkey = keys.server
        socket.curve_publickey, socket.curve_secretkey = keys.own
    try:
        socket.reach(endpoint)
    except zmq.ZMQError as error:
        socket.close()
        if error.errno in (errno.EMFILE, errno.ENFILE):
            raise
        raise ValueError(f"bad endpoint {str(endpoint)!r}: {error.strerror}") from None
    return socket


def no_address(names: Sequence[Endpoint]) -> str:
    return f"found no address for {' or '.join(map(str, names))}: is the name right, and a replica ready?"


def no_answer(endpoints: Sequence[Endpoint], timeout: float) -> TimeoutError:
    """ZeroMQ tells a client with the wrong keys nothing, so the two causes look the same."""
    names = " or ".join(map(str, endpoints))
    planted = "; ".join(filter(None, map(find_planted, endpoints)))
    cause = planted or "is `dspark serve` running, with matching keys if any?"
    return TimeoutError(f"no answer from {names} in {timeout:g} s: {cause}")
