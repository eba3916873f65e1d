"""Whether a client's connection is still open. A ROUTER socket doesn't say, short of sending to it."""

import os
import socket
from contextlib import suppress
from typing import NamedTuple

import zmq


class Peer(NamedTuple):
    address: bytes  # the ROUTER's name for the connection
    socket: tuple[int, int] | None = None  # its descriptor and inode, where those are known
    key: bytes | None = None  # its public key, under CURVE

    @property
    def has_gone(self) -> bool:
        return self.socket is not None and _inode(self.socket[0]) != self.socket[1]

    def hang_up(self) -> None:
        """libzmq then closes the connection, as if the peer had."""
        with suppress(OSError):
            if self.socket and not self.has_gone:
                with socket.socket(fileno=os.dup(self.socket[0])) as connection:
                    if _inode(connection.fileno()) == self.socket[1]:  # libzmq may have reused the number
                        connection.shutdown(socket.SHUT_RDWR)


def public_key(frame: zmq.Frame) -> bytes | None:
    """pyzmq's authenticator names each connection's user by its key."""
    try:
        return str(frame.get("User-Id")).encode()
    except zmq.ZMQError:
        return None


def find_peer(address: bytes, frame: zmq.Frame) -> Peer:
    try:
        descriptor = int(frame.get(zmq.SRCFD))
    except zmq.ZMQError:
        return Peer(address, None, public_key(frame))
    return Peer(address, (descriptor, _inode(descriptor) or -1), public_key(frame))


def _inode(descriptor: int) -> int | None:
    try:
        return os.fstat(descriptor).st_ino
    except OSError:
        return None
