"""The bound socket, and who may reach it. Taps reveal prompts, so the default is this host alone."""

import errno
import logging
import os
import socket as sockets
import stat
import weakref
from collections.abc import Sequence
from contextlib import ExitStack, suppress

import zmq

from ..protocol.endpoints import Endpoint, parse_endpoint
from ..protocol.info import Limits
from ..protocol.keys import PathLike, read_key_pair
from ..protocol.socket_files import check_owners
from .allow_list import AllowList
from .descriptors import Doorman

log = logging.getLogger("dspark.server")

_UNREAD_MESSAGES = 16  # from one peer; beyond these, TCP holds the sender back
_UNSENT_REPLIES = 256  # to one peer; beyond these they are dropped
_CLOSING_LINGER_MS = 200


def check_exposure(endpoint: Endpoint, *, has_key: bool, has_allowed: bool, insecure: bool) -> None:
    if has_key != has_allowed:
        raise ValueError(
            "CURVE needs both the server's secret key (--key) and its clients' public keys (--allow)"
        )
    if not endpoint.is_private and not has_key and not insecure:
        raise ValueError(
            f"{endpoint} is open to others, and taps reveal prompts: "
            "give --key and --allow (see `dspark keygen`), or --insecure on a network that you trust"
        )


class Listener:
    def __init__(
        self,
        endpoint: str,
        limits: Limits,
        *,
        key: PathLike | None = None,
        allow: PathLike | Sequence[PathLike] = (),
        insecure: bool = False,
    ) -> None:
        parsed = parse_endpoint(endpoint, to_bind=True)
        allow = [allow] if isinstance(allow, str | os.PathLike) else allow
        check_exposure(parsed, has_key=key is not None, has_allowed=bool(allow), insecure=insecure)
        self.allowed = AllowList(allow) if allow else None
        with ExitStack() as self._cleanup:
            self._context = zmq.Context()
            self._cleanup.callback(self._context.term)
            if key is not None:
                assert self.allowed
                keys = read_key_pair(key)
                self._authenticate(self.allowed)
            self.socket = self._context.socket(zmq.ROUTER)
            self._cleanup.callback(self.socket.close)
            # Before the bind, which copies it: else a peer that leaves as we close can hang `term` for good.
            self.socket.linger = _CLOSING_LINGER_MS
            if key is not None:
                self.socket.curve_server, self.socket.curve_secretkey = True, keys.secret
            self.socket.router_mandatory = True  # so that a dropped reply can be counted
            largest = max(limits.max_frame_bytes, limits.max_header_bytes)
            self.socket.maxmsgsize = largest + 64  # CURVE adds 33
            self.socket.rcvhwm, self.socket.sndhwm = _UNREAD_MESSAGES, _UNSENT_REPLIES
            self.socket.tcp_keepalive, self.socket.tcp_keepalive_idle = 1, 60
            self.socket.ipv6 = parsed.is_ipv6
            self.endpoint = self._bind(parsed)
            self._cleanup = self._cleanup.pop_all()
        # The garbage collector could finalise the context first, which would wait for the socket forever.
        weakref.finalize(self, self._cleanup.close).atexit = False

    def close(self) -> None:
        self._cleanup.close()

    def _authenticate(self, allowed: AllowList) -> None:
        from zmq.auth.thread import ThreadAuthenticator

        quiet = logging.getLogger("dspark.server.zap")
        quiet.setLevel(logging.ERROR)  # it would log every retry of a refused client
        authenticator = ThreadAuthenticator(self._context, log=quiet)
        authenticator.configure_curve_callback("*", allowed)
        authenticator.start()
        self._cleanup.callback(authenticator.stop)
        allowed.watch()
        self._cleanup.callback(allowed.close)

    def _bind(self, endpoint: Endpoint) -> str:
        try:
            if endpoint.port is None:
                self._bind_ipc(endpoint)
            else:
                self.socket.bind(str(endpoint))
        except (OSError, zmq.ZMQError) as error:
            reasons = {
                errno.EADDRINUSE: "it is in use",
                errno.ENODEV: "this host has no such address or interface",
            }
            reason = reasons.get(error.errno or 0, os.strerror(error.errno) if error.errno else str(error))
            raise OSError(f"cannot bind {endpoint}: {reason}") from None
        return str(endpoint) if endpoint.port is None else self.socket.getsockopt_string(zmq.LAST_ENDPOINT)

    def _bind_ipc(self, endpoint: Endpoint) -> None:
        """libzmq would delete whatever is at the path, even a live server's socket, and obey the umask."""
        path = endpoint.address
        with sockets.socket(sockets.AF_UNIX) as listening, sockets.socket(sockets.AF_UNIX) as nameless:
            if endpoint.is_file:
                with suppress(FileExistsError):
                    os.mkdir(os.path.dirname(path) or ".", 0o700)
                check_owners(path)
                _remove_if_abandoned(path)
                nameless.bind(path)  # only a bound socket can listen
                os.unlink(path)
                listening.bind(path)
                self._cleanup.callback(_remove_if_ours, os.path.abspath(path), os.stat(path).st_ino)
                os.chmod(path, 0o600)  # before listening, so nobody gets in first
            else:
                nameless.bind("")
                listening.bind(f"\0{path[1:]}")
            for each in (listening, nameless):
                each.listen(100)
                each.setblocking(False)
            theirs = os.dup(listening.fileno())  # libzmq closes it
            self.socket.setsockopt(zmq.USE_FD, theirs)
            self.socket.bind(str(endpoint))
            self._cleanup.callback(Doorman(theirs, listening.dup(), nameless.dup()).close)


def _remove_if_abandoned(path: str) -> None:
    if not os.path.lexists(path):
        return
    if not stat.S_ISSOCK(os.lstat(path).st_mode):
        raise OSError("a file that is not a socket is there")
    with sockets.socket(sockets.AF_UNIX) as probe:
        probe.setblocking(False)
        if probe.connect_ex(path) != errno.ECONNREFUSED:
            raise OSError(errno.EADDRINUSE, "in use")
    os.unlink(path)


def _remove_if_ours(path: str, inode: int) -> None:
    with suppress(OSError):
        if os.stat(path).st_ino == inode:
            os.unlink(path)
