"""Memory that a server shares with one client on its host, so that taps need not cross the socket.

It is an anonymous file, which the client opens through /proc. So only the server's own user can reach it, and
it has no name that could outlive a kill. Where any of this is impossible, taps travel as frames.
"""

import fcntl
import mmap
import os
import secrets
from contextlib import suppress

from .messages import SharedMemory

ALIGNMENT = 64  # of a step's rows, in bytes
_LARGEST = 1 << 30


def create_memory(size: int) -> tuple[SharedMemory, mmap.mmap] | None:
    """The server's side. The caller closes the offer's descriptor, when the session ends."""
    if not hasattr(os, "memfd_create"):
        return None
    name = f"dspark-{secrets.token_hex(16)}"
    try:
        descriptor = os.memfd_create(name, os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
    except OSError:
        return None
    try:
        os.fchmod(descriptor, 0o600)
        os.ftruncate(descriptor, size)
        # Shrinking it would end the other side with SIGBUS.
        fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW)
        return SharedMemory(os.getpid(), descriptor, name, size), mmap.mmap(descriptor, size)
    except OSError:
        os.close(descriptor)
        return None


def attach_memory(offer: SharedMemory) -> mmap.mmap | None:
    """The client's side. Behind a tunnel or in a container the numbers name some other file, or none."""
    path, expected = f"/proc/{offer.pid}/fd/{offer.descriptor}", f"/memfd:{offer.name} (deleted)"
    with suppress(OSError, ValueError):
        if offer.name.startswith("dspark-") and os.readlink(path) == expected:
            descriptor = os.open(path, os.O_RDWR | os.O_NONBLOCK | os.O_NOCTTY)
            try:
                found = os.fstat(descriptor)
                if (
                    os.readlink(f"/proc/self/fd/{descriptor}") == expected
                    and (found.st_uid, found.st_mode & 0o077) == (os.geteuid(), 0)
                    and 0 < found.st_size == offer.size <= _LARGEST
                    and fcntl.fcntl(descriptor, fcntl.F_GET_SEALS) & fcntl.F_SEAL_SHRINK
                ):
                    return mmap.mmap(descriptor, offer.size)
            finally:
                os.close(descriptor)
    return None
