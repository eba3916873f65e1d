"""Whether a client's connection is still open. A ROUTER socket doesn't say, short of sending to it."""

import os
from typing import NamedTuple

import zmq


class Peer(NamedTuple):
    address: bytes  # the ROUTER's name for the connection
    socket: tuple[int, int] | None = None  # its descriptor and inode, where those are known

    @property
    def has_gone(self) -> bool:
        return self.socket is not None and _inode(self.socket[0]) != self.socket[1]


def find_peer(address: bytes, frame: zmq.Frame) -> Peer:
    try:
        descriptor = int(frame.get(zmq.SRCFD))
    except zmq.ZMQError:
        return Peer(address)
    return Peer(address, (descriptor, _inode(descriptor) or -1))


def _inode(descriptor: int) -> int | None:
    try:
        return os.fstat(descriptor).st_ino
    except OSError:
        return None
