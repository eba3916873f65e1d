"""Keeps the process from running out of file descriptors, of which each connection takes one."""

import logging
import os
import resource
import select
import socket
import threading
from contextlib import suppress
from time import monotonic

log = logging.getLogger("dspark.server")

_AMPLE = 1 << 16
_MOST_RESERVE = 2048
_FASTEST_CONNECTIONS = 100_000  # a second: more than libzmq's one thread can accept
_QUIET_SECONDS = 60.0


def raise_descriptor_limit() -> None:
    """For an entry point. The usual soft limit of 1,024 exists only for programs that call select()."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _AMPLE if hard == resource.RLIM_INFINITY else min(hard, _AMPLE)
    if 0 <= soft < wanted:
        with suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


class Doorman:
    """Turns IPC connections away while descriptors are short. Their clients keep trying.

    libzmq aborts the process if it lacks a descriptor to accept one with, and has no limit on connections. So
    for that time its descriptor, `theirs`, is pointed from `listening` to `nameless`, which nobody can reach.
    Over TCP, libzmq lets them wait.
    """

    def __init__(self, theirs: int, listening: socket.socket, nameless: socket.socket) -> None:
        self._theirs, self._listening, self._nameless = theirs, listening, nameless
        self._reserve = min(_free_descriptors() // 2, _MOST_RESERVE)
        self._quiet_until = 0.0
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="dspark-doorman", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Before libzmq's socket closes."""
        self._closed.set()
        if self._thread is not threading.current_thread():  # the garbage collector may run in any thread
            self._thread.join()

    def _watch(self) -> None:
        with self._listening, self._nameless:
            free = _free_descriptors()
            # It looks again before the fastest flood could take half of what is free.
            while not self._closed.wait(min(max(free / 2 / _FASTEST_CONNECTIONS, 0.001), 1.0)):
                if (free := _free_descriptors()) < self._reserve:
                    self._turn_away()

    def _turn_away(self) -> None:
        os.dup2(self._nameless.fileno(), self._theirs, inheritable=False)
        try:
            if monotonic() >= self._quiet_until:
                self._quiet_until = monotonic() + _QUIET_SECONDS
                log.warning("short of file descriptors, so new connections must wait; raise `ulimit -n`")
            waiting = select.poll()
            waiting.register(self._listening, select.POLLIN)
            while not self._closed.is_set() and _free_descriptors() < self._reserve:
                try:
                    if waiting.poll(50):
                        self._listening.accept()[0].close()  # libzmq's thread spins while one is waiting
                except OSError:
                    self._closed.wait(0.05)
        finally:
            os.dup2(self._listening.fileno(), self._theirs, inheritable=False)


def _free_descriptors() -> int:
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    try:
        return (limit if limit >= 0 else _AMPLE) - len(os.listdir("/dev/fd"))
    except OSError:  # even listing them takes one
        return 0
