"""What a server shares with one client on its host: memory for the taps, and a pipe each way for headers.

They are anonymous files, which the client opens through /proc. So only the server's own user can reach them,
and they have no name that could outlive a kill. Where any of this is impossible, everything takes the socket.
"""

import fcntl
import os
import secrets
import weakref
from contextlib import ExitStack
from mmap import mmap

from .messages import SharedMemory

ALIGNMENT = 64  # of a step's rows, in bytes
PIPE_BYTES = 4096  # a write of at most these is never read in part
_LARGEST = 1 << 30
# Linux's own numbers. A Python that was built against an old glibc lacks their names.
_ADD_SEALS, _GET_SEALS, _SEAL_SHRINK, _SEAL_GROW = 1033, 1034, 2, 4
_OPEN = os.O_NONBLOCK | os.O_NOCTTY


class Channel:
    """One side's end. A pipe holds one message at a time, so it needs no framing."""

    def __init__(self, memory: mmap, inbound: int, outbound: int, descriptors: ExitStack) -> None:
        self.memory, self.inbound, self._outbound = memory, inbound, outbound
        self.is_open = True
        self._close = weakref.finalize(self, descriptors.close)

    def send(self, message: bytes) -> bool:
        """False if it must take the socket instead."""
        try:
            return self.is_open and len(message) <= PIPE_BYTES and os.write(self._outbound, message) > 0
        except BlockingIOError:
            return False

    def receive(self) -> bytes | None:
        """None if nothing has come. A client gets no bytes once the server has closed its end."""
        try:
            return os.read(self.inbound, PIPE_BYTES)
        except BlockingIOError:
            return None

    def close(self) -> None:
        """The memory goes with the last array that views it."""
        self.is_open = False
        self._close()


def create_channel(size: int) -> tuple[SharedMemory, Channel] | None:
    """The server's side."""
    if not hasattr(os, "memfd_create"):
        return None
    name = f"dspark-{secrets.token_hex(16)}"
    try:
        with ExitStack() as stack:
            steps, replies = _create_pipe(stack), _create_pipe(stack)
            descriptor = os.memfd_create(name, os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
            stack.callback(os.close, descriptor)  # before the pipes, so that it vouches for their numbers
            os.fchmod(descriptor, 0o600)
            os.ftruncate(descriptor, size)
            # Shrinking it would end the other side with SIGBUS.
            fcntl.fcntl(descriptor, _ADD_SEALS, _SEAL_SHRINK | _SEAL_GROW)
            offer = SharedMemory(os.getpid(), descriptor, name, size, steps, replies)
            return offer, Channel(mmap(descriptor, size), steps, replies, stack.pop_all())
    except OSError:
        return None


def attach_channel(offer: SharedMemory) -> Channel | None:
    """The client's side. Behind a tunnel or in a container the numbers name some other files, or none."""
    folder, expected = f"/proc/{offer.pid}/fd", f"/memfd:{offer.name} (deleted)"
    if not offer.name.startswith("dspark-") or not 0 < offer.size <= _LARGEST:
        return None
    try:
        with ExitStack() as stack, ExitStack() as passing:
            descriptor = _open(f"{folder}/{offer.descriptor}", expected, os.O_RDWR, passing)
            # Reading our own end too means that a write can never raise SIGPIPE.
            steps = _open(f"{folder}/{offer.steps}", "pipe:[", os.O_RDWR, stack)
            replies = _open(f"{folder}/{offer.replies}", "pipe:[", os.O_RDONLY, stack)
            is_sealed = fcntl.fcntl(descriptor, _GET_SEALS) & _SEAL_SHRINK
            if not is_sealed or os.readlink(f"{folder}/{offer.descriptor}") != expected:
                return None
            return Channel(mmap(descriptor, offer.size), replies, steps, stack.pop_all())
    except (OSError, ValueError):
        return None


def _create_pipe(stack: ExitStack) -> int:
    """One descriptor for both ends, so that a client's absence is neither an end of file nor a signal."""
    ends = os.pipe()
    try:
        return _open(f"/proc/self/fd/{ends[0]}", "pipe:[", os.O_RDWR, stack)
    finally:
        for end in ends:
            os.close(end)


def _open(path: str, kind: str, mode: int, stack: ExitStack) -> int:
    """Only a private file of our user's, whose link starts with `kind`. Opening any other could do harm."""
    if os.readlink(path).startswith(kind):
        stack.callback(os.close, descriptor := os.open(path, mode | _OPEN))
        found = os.fstat(descriptor)
        is_private = found.st_uid == os.geteuid() and not found.st_mode & 0o077
        if is_private and os.readlink(f"/proc/self/fd/{descriptor}").startswith(kind):
            return descriptor
    raise PermissionError(f"{path} is not what was offered")
