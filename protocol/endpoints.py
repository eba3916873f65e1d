"""The endpoints that we speak: tcp://HOST:PORT, ipc://PATH, and for a client dns+tcp://NAME:PORT."""

import os
import re
from collections.abc import Sequence
from ipaddress import ip_address
from typing import NamedTuple

import zmq

DEFAULT_ENDPOINT = "tcp://127.0.0.1:5599"
_POOL = "dns+"
_TCP = re.compile(
    r"tcp://(?P<host>\[[0-9A-Za-z:.%]+\]|[0-9A-Za-z_][0-9A-Za-z_.-]*|\*):(?P<port>[0-9]{1,9}|\*)"
)


class Endpoint(NamedTuple):
    """`port` is None for IPC, where `address` is the path, and 0 for any free port."""

    address: str
    port: int | None
    is_pool: bool = False  # each address of the name is a replica

    def __str__(self) -> str:
        if self.port is None:
            return f"ipc://{self.address}"
        return f"{_POOL if self.is_pool else ''}tcp://{self.address}:{self.port or '*'}"

    @property
    def is_ipv6(self) -> bool:
        return self.port is not None and self.address.startswith("[")

    @property
    def is_file(self) -> bool:
        return self.port is None and not self.address.startswith("@")

    @property
    def is_private(self) -> bool:
        """Loopback, or a socket file. An abstract socket (@name) has no owner to restrict it to."""
        if self.port is None:
            return self.is_file
        try:
            return ip_address(self.address.strip("[]")).is_loopback
        except ValueError:
            return False


def split_list(values: Sequence[str] | None) -> list[str]:
    """The items of an option that may be repeated, or hold several with commas between them."""
    return [part.strip() for value in values or () for part in value.split(",") if part.strip()]


def parse_endpoint(text: str, *, to_bind: bool = False) -> Endpoint:
    """Stricter than libzmq, which takes port 70000 for 4464 and "80x" for 80."""
    if not isinstance(text, str):
        raise ValueError(f"an endpoint must be a string, not {text!r}")
    text = text.strip()
    if text.startswith("ipc://"):
        path = os.path.expanduser(text.removeprefix("ipc://"))
        if path in ("", "*", "@") or "\0" in path:
            raise ValueError(f"bad endpoint {text!r}: give the socket's path, as in ipc://~/.dspark/drafter")
        if len(os.fsencode(path)) > zmq.IPC_PATH_MAX_LEN:
            raise ValueError(f"bad endpoint {text!r}: the path is over {zmq.IPC_PATH_MAX_LEN} bytes long")
        return Endpoint(path, None)
    is_pool = text.startswith(_POOL)
    if is_pool and to_bind:
        raise ValueError(f"bad endpoint {text!r}: dns+tcp:// is for clients; a replica binds tcp://HOST:PORT")
    match = _TCP.fullmatch(text.removeprefix(_POOL))
    if not match:
        pool = "" if to_bind else ", or dns+tcp://NAME:PORT for a pool"
        raise ValueError(f"bad endpoint {text!r}: expected tcp://HOST:PORT or ipc://PATH{pool}")
    host = "127.0.0.1" if match["host"].lower() == "localhost" else match["host"]
    port = 0 if match["port"] == "*" else int(match["port"])
    if port > 65535:
        raise ValueError(f"bad endpoint {text!r}: ports end at 65535")
    if not to_bind and (host == "*" or not port):
        raise ValueError(f"bad endpoint {text!r}: a client needs the server's host and port, not a wildcard")
    return Endpoint(host, port, is_pool)
