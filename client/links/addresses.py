"""Finds a host name's addresses. libzmq would look in its one I/O thread, and for one address family."""

import logging
import socket
from ipaddress import ip_address
from threading import Thread

from ...protocol.endpoints import Endpoint

log = logging.getLogger("dspark.client")

LOOKUP_POLL_SECONDS = 0.002  # while a caller waits for a name


def is_name(endpoint: Endpoint) -> bool:
    if endpoint.port is None or endpoint.is_ipv6:
        return False
    try:
        ip_address(endpoint.address)
    except ValueError:
        return True
    return False


def look_up(endpoint: Endpoint) -> list[Endpoint]:
    """IPv4 first, which a server binds unless told otherwise. It blocks, and finds none on any failure."""
    try:
        found = socket.getaddrinfo(endpoint.address.strip("[]"), endpoint.port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        log.debug("cannot look up %s: %s", endpoint, error)
        return []
    hosts = sorted(dict.fromkeys(str(each[4][0]) for each in found), key=lambda host: ":" in host)
    return [Endpoint(f"[{host}]" if ":" in host else host, endpoint.port) for host in hosts]


class Addresses:
    """One endpoint's. `current` is None until a name is found; a failed lookup keeps the last answer."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint, self._is_name = endpoint, is_name(endpoint)
        self._known = [] if self._is_name else [endpoint]
        self.current = None if self._is_name else endpoint
        self.is_looking = False
        self._answers: list[list[Endpoint]] = []
        self._look()

    def has_moved(self) -> bool:
        """Takes a lookup's answer, if it is in. Returns whether that changed `current`."""
        if not self._answers:
            return False
        self._known, self.is_looking = self._answers.pop() or self._known, False
        if not self._known or self.current in self._known:
            return False
        self.current = self._known[0]
        return True

    def try_next(self) -> None:
        """After silence: moves on to the name's next address, and looks it up again."""
        if self.current:
            self.current = self._known[(self._known.index(self.current) + 1) % len(self._known)]
        self._look()

    def _look(self) -> None:
        if self._is_name and not self.is_looking:
            self.is_looking, answers, endpoint = True, self._answers, self._endpoint
            Thread(target=lambda: answers.append(look_up(endpoint)), name="dspark-dns", daemon=True).start()
