"""The HTTP server on which a sidecar or an engine answers scrapes and probes."""

import socket
from collections.abc import Callable
from socketserver import ThreadingMixIn
from threading import Thread
from typing import Any
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer

from .endpoints import Endpoint, parse_endpoint

_MOST_CONNECTIONS = 64


def parse_address(text: str) -> Endpoint:
    """PORT, on loopback, or HOST:PORT."""
    address = text.strip().removeprefix("http://").removesuffix("/metrics").removesuffix("/")
    address = address if ":" in address else f"127.0.0.1:{address}"
    try:
        return parse_endpoint(f"tcp://{address}", to_bind=True)
    except ValueError:
        raise ValueError(f"bad metrics address {text!r}: expected PORT or HOST:PORT") from None


class _Handler(WSGIRequestHandler):
    timeout = 10

    def log_message(self, *_: Any) -> None:
        """Scrapes are not news."""


class _HttpServer(ThreadingMixIn, WSGIServer):
    daemon_threads = True

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._connections: set[Any] = set()

    def verify_request(self, request: Any, _: Any) -> bool:
        """Idle connections here must not take the descriptors that engines need."""
        self._connections.add(request)
        return len(self._connections) <= _MOST_CONNECTIONS

    def close_request(self, request: Any) -> None:
        self._connections.discard(request)
        super().close_request(request)

    def server_bind(self) -> None:
        """The inherited one looks the host's name up, which can stall for seconds."""
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self.socket.bind(self.server_address)
        self.server_name, self.server_port = self.socket.getsockname()[:2]
        self.setup_environ()

    def handle_error(self, *_: Any) -> None:
        """A scraper that hangs up or stalls is its own problem."""


class _HttpServer6(_HttpServer):
    address_family = socket.AF_INET6


class ScrapeServer:
    """Runs a WSGI app on a thread of its own."""

    def __init__(self, address: str, app: Callable[..., Any]) -> None:
        endpoint = parse_address(address)
        host = endpoint.address.strip("[]").replace("*", "0.0.0.0")
        kind = _HttpServer6 if endpoint.is_ipv6 else _HttpServer
        try:
            self._http = kind((host, endpoint.port or 0), _Handler)
        except OSError as error:
            raise OSError(f"cannot serve metrics on {address}: {error.strerror}") from None
        self.url = f"http://{endpoint.address}:{self._http.server_port}"
        self._http.set_app(app)
        Thread(target=self._http.serve_forever, args=(0.2,), name="dspark-monitor", daemon=True).start()

    def close(self) -> None:
        self._http.shutdown()
        self._http.server_close()
