"""Keeps taps from a socket file that another user planted in a public folder, such as /tmp.

The rule is the kernel's own for links and pipes: in a sticky folder that anyone may write, a name counts only
if it is ours, root's or the folder's owner's. Whoever may write in any other folder was let in by its owner.
"""

import logging
import os
import stat
import threading
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import zmq

from .endpoints import Endpoint

log = logging.getLogger("dspark.client")

_OWNER_VARIABLE = "DSPARK_SOCKET_OWNER"
_PUBLIC = stat.S_ISVTX | stat.S_IWOTH
_MOST_LINKS = 40  # as the kernel
_LOOK_EVERY_SECONDS = 0.05
_DESCRIPTORS = "/proc/self/fd"


class PlantedError(PermissionError):
    """Another user owns a part of a socket's path, in a folder where anyone could have put it."""


def check_owners(path: str) -> os.stat_result | None:
    """Raises `PlantedError`, or returns what is at the path, if anything."""
    trusted, entry = _trusted_users(), None
    for name, folder, entry in _walk(path):
        if entry and _is_public(folder) and entry.st_uid not in (*trusted, folder.st_uid):
            raise PlantedError(
                f"{name} belongs to user {entry.st_uid}, in a folder where anyone could have put it to read "
                f"the taps; use a folder of your own, or set {_OWNER_VARIABLE}={entry.st_uid} to trust them"
            )
    return entry


def find_planted(endpoint: Endpoint) -> str | None:
    """Why a client keeps away from an endpoint, if it does."""
    try:
        if endpoint.is_file:
            check_owners(endpoint.address)
    except PlantedError as error:
        return str(error)
    return None


class GuardedSocket(zmq.Socket):
    """A client's socket. Make it with `context.socket(kind, socket_class=GuardedSocket)`."""

    _pin: "_Pin | None" = None

    def reach(self, endpoint: Endpoint) -> None:
        """Connects, now and after each outage, but never to a planted socket file."""
        address = str(endpoint)
        is_exposed = endpoint.is_file and any(_is_public(folder) for _, folder, _ in _walk(endpoint.address))
        if is_exposed and self.mechanism != zmq.CURVE:  # with keys, an impostor can read nothing
            if hasattr(os, "O_PATH") and os.path.isdir(_DESCRIPTORS):
                self._pin = _Pin(endpoint.address)
                address = f"ipc://{_DESCRIPTORS}/{self._pin.descriptor}"
            elif find_planted(endpoint):
                return
        self.connect(address)

    def close(self, linger: int | None = None) -> None:
        super().close(linger)
        if self._pin:
            self._pin.close()


class _Pin:
    """A descriptor of the latest socket file at `path` that passed the check.

    libzmq reconnects by itself and sends what is queued, so a check of the path would always come too late.
    It is given this descriptor's name instead, and a thread moves the descriptor on when the server restarts.
    """

    def __init__(self, path: str) -> None:
        self._path, self._complaint = str(Path(path).absolute()), ""
        try:
            self.descriptor = os.open("/", os.O_PATH)  # refuses connections until there is a socket
        except OSError as error:
            raise zmq.ZMQError(error.errno) from None  # as when libzmq itself runs out of descriptors
        self._look()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._follow, name="dspark-socket", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        if self._thread is not threading.current_thread():  # the garbage collector may run in any thread
            self._thread.join(1.0)

    def _follow(self) -> None:
        while not self._closed.wait(_LOOK_EVERY_SECONDS):
            self._look()
        os.close(self.descriptor)

    def _look(self) -> None:
        with suppress(OSError):
            if os.path.samestat(os.stat(self._path), os.fstat(self.descriptor)):
                return
            found = os.open(self._path, os.O_PATH)  # first, so that its inode's number cannot be reused
            try:
                if (checked := check_owners(self._path)) and os.path.samestat(checked, os.fstat(found)):
                    os.dup2(found, self.descriptor, inheritable=False)
            except PlantedError as error:
                if str(error) != self._complaint:
                    log.warning("not using ipc://%s: %s", self._path, error)
                self._complaint = str(error)
            finally:
                os.close(found)


def _trusted_users() -> set[int]:
    named = os.environ.get(_OWNER_VARIABLE, "").strip()
    return {0, os.geteuid(), int(named) if named.isdecimal() else 0}  # the refusal shows the right form


def _is_public(folder: os.stat_result) -> bool:
    return folder.st_mode & _PUBLIC == _PUBLIC


def _walk(path: str) -> Iterator[tuple[str, os.stat_result, os.stat_result | None]]:
    """Each name on the way, links included, with its folder and itself. It ends at a name that is missing."""
    parts = str(Path(path).absolute()).split("/")
    here, folder, links = "/", os.stat("/"), 0
    while parts:
        name = os.path.normpath(os.path.join(here, parts.pop(0)))  # `here` has no links, so .. is plain
        try:
            entry = os.lstat(name)
            target = os.readlink(name) if stat.S_ISLNK(entry.st_mode) else None
        except OSError:
            yield name, folder, None
            return
        yield name, folder, entry
        if target is None:
            here, folder = name, entry
        elif (links := links + 1) > _MOST_LINKS:
            return
        else:
            parts[:0] = target.split("/")
            if target[0] == "/":
                here, folder = "/", os.stat("/")
