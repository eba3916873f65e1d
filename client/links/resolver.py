"""Follows a pool's name in a thread of its own, so that no step waits for a lookup."""

import logging
from threading import Event, Thread

from ...protocol.endpoints import Endpoint
from .addresses import look_up

log = logging.getLogger("dspark.client")

_LOOK_EVERY_SECONDS = 1.0  # getaddrinfo doesn't tell a record's lifetime


class Resolver:
    """`addresses` is the last answer that had any. It is another object only when it has changed."""

    def __init__(self, name: Endpoint) -> None:
        self.name = name
        self.addresses: frozenset[Endpoint] = frozenset()
        self.has_looked = self.is_failing = False
        self._closed = Event()

    def start(self) -> None:
        Thread(target=self._keep_looking, name="dspark-dns", daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def look(self) -> None:
        found = frozenset(look_up(self.name))
        if not found and not self.is_failing:
            log.warning("%s has no address; keeping the replicas that still answer", self.name)
        if found and found != self.addresses:
            self.addresses = found
        self.is_failing, self.has_looked = not found, True

    def _keep_looking(self) -> None:
        self.look()
        while not self._closed.wait(_LOOK_EVERY_SECONDS):
            self.look()
