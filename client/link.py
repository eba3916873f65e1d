"""The connection to one server: its socket, its session, and the messages that await a reply."""

import errno
import logging
from collections.abc import Sequence
from math import inf
from typing import Any, Protocol, cast

import zmq
from msgspec import Struct

from ..protocol.endpoints import Endpoint
from ..protocol.info import SAMPLING, Limits, ServerInfo
from ..protocol.keys import ClientKeys
from ..protocol.messages import (
    MORE_NO_WAIT,
    NO_WAIT,
    VERSION,
    Header,
    Reply,
    SessionHeader,
    StepHeader,
    decode_as,
    pack_header,
    unpack_header,
)
from ..protocol.socket_files import GuardedSocket, find_planted
from ..protocol.statuses import OK, PARTIAL, Status
from .breaker import Breaker
from .replies import read_detail, read_hello, read_status

log = logging.getLogger("dspark.client")

_MAX_REPLY_BYTES = 4 << 20
# A peer that vanished without closing would leave TCP retransmitting at ever longer intervals.
_REDIAL_AFTER = 1.5
_SLOWEST_LINK = 4e6  # bytes a second; a piece gets this long on top of the deadline before it is missed
_FIRST_PIECE_BYTES = 1 << 20
_MAX_PIECE_BYTES = 8 << 20
_QUIET_SECONDS = 10.0
_RESEND_RELEASES_AFTER = 1.0


def dial(context: zmq.Context, endpoint: Endpoint, keys: ClientKeys | None) -> zmq.Socket:
    socket = cast(GuardedSocket, context.socket(zmq.DEALER, socket_class=GuardedSocket))
    socket.linger = 0
    socket.sndhwm = socket.rcvhwm = 256
    socket.maxmsgsize = _MAX_REPLY_BYTES
    socket.reconnect_ivl, socket.reconnect_ivl_max = 20, 200  # milliseconds
    socket.ipv6 = endpoint.is_ipv6
    if keys:
        socket.curve_serverkey = keys.server
        socket.curve_publickey, socket.curve_secretkey = keys.own
    try:
        socket.reach(endpoint)
    except zmq.ZMQError as error:
        socket.close()
        if error.errno in (errno.EMFILE, errno.ENFILE):
            raise
        raise ValueError(f"bad endpoint {str(endpoint)!r}: {error.strerror}") from None
    return socket


def no_answer(endpoints: Sequence[Endpoint], timeout: float) -> TimeoutError:
    """ZeroMQ tells a client with the wrong keys nothing, so the two causes look the same."""
    names = " or ".join(map(str, endpoints))
    planted = "; ".join(filter(None, map(find_planted, endpoints)))
    cause = planted or "is `dspark serve` running, with matching keys if any?"
    return TimeoutError(f"no answer from {names} in {timeout:g} s: {cause}")


class Message(Struct):
    """A message that awaits its reply, perhaps for longer than the call that sent it."""

    since: float  # when the wait began
    timeout: float  # inf if nobody waits for it
    entries: Sequence[Any] = ()
    releases: Sequence[str] = ()
    is_hello: bool = False
    piece_bytes: int = 0  # of a backlog or a prompt; 0 for ordinary steps
    is_heavy: bool = False  # more rows than an ordinary step, so lateness doesn't show a slow server
    is_late: bool = False


class Owner(Protocol):
    info: ServerInfo | None

    def check_drafter(self, info: ServerInfo) -> None: ...
    def on_results(self, link: "Link", message: Message, frame: zmq.Frame, now: float) -> None: ...
    def on_refusal(self, message: Message, status: Status, detail: str, now: float) -> None: ...
    def on_loss(self, message: Message) -> None: ...
    def on_session_end(self, link: "Link") -> None: ...


class Link:
    def __init__(
        self, context: zmq.Context, endpoint: Endpoint, keys: ClientKeys | None, owner: Owner
    ) -> None:
        self.endpoint = endpoint
        self.socket = dial(context, endpoint, keys)
        self.breaker = Breaker()
        self.session: bytes | None = None
        self.limits = Limits()
        self.slots = 1
        self.can_sample = False  # a server that can't ignores the request, and drafts greedily
        self.refusal: tuple[Status, str] | None = None  # why the last handshake gave no session
        self.requests = 0
        self.releases: list[str] = []  # not yet sent, or sent and lost
        self.in_flight: dict[int, Message] = {}
        self.piece_bytes = _FIRST_PIECE_BYTES
        self.heard_at = -inf
        self._context, self._keys, self._owner = context, keys, owner
        self._last_id = 0
        self._redial_at = inf
        self._quiet_until = -inf

    def is_usable(self, now: float) -> bool:
        """Worth waiting for, though its handshake may still be under way."""
        return not self.breaker.is_open and self.refusal is None and now >= self.breaker.resume_at

    def is_behind_by(self, seconds: float, now: float) -> bool:
        """Whether a large piece has met this much silence. The breaker is more patient than a call may be."""
        heavy = (message for message in self.in_flight.values() if message.is_heavy)
        return any(now >= max(message.since, self.heard_at) + seconds for message in heavy)

    def new_step(self) -> StepHeader:
        """With no entries it is a probe, or just a release."""
        assert self.session is not None
        return StepHeader(VERSION, "step", 0, self.session)

    def send_step(self, header: StepHeader, message: Message, frames: Sequence[Any] = ()) -> None:
        if self.releases:
            count = self.limits.max_entries
            message.releases = header.release = self.releases[:count]
            del self.releases[:count]
        self._send(header, message, frames)

    def send_releases(self, now: float) -> None:
        # Half of the queue stays free for steps, which carry the remaining releases anyway.
        while self.releases and not self.breaker.is_open and 2 * len(self.in_flight) < self.limits.max_queue:
            self.send_step(self.new_step(), Message(now, inf))

    def probe(self, now: float, timeout: float = inf) -> None:
        self.breaker.probed(now)
        if self.session is None:
            self._send(Header(VERSION, "hello", 0), Message(now, timeout, is_hello=True))
        else:
            self.send_step(self.new_step(), Message(now, timeout))

    def next_due(self) -> tuple[float, Message | None]:
        """When silence will open the breaker, and over which message."""
        earliest: tuple[float, Message | None] = inf, None
        patience = 0.0
        if self.breaker.is_open:
            return earliest
        for message in self.in_flight.values():
            if message.is_heavy:  # whatever was sent after it waits behind it
                patience += message.piece_bytes / _SLOWEST_LINK
            due = max(message.since, self.heard_at) + message.timeout + patience
            if due < earliest[0]:
                earliest = due, message
        return earliest

    def watch(self, now: float, since: float, timeout: float) -> None:
        """Shakes hands, notices silence and probes. Replies that have arrived must have been read first."""
        breaker = self.breaker
        if self.in_flight and not breaker.is_open:
            self._check_in_flight(now)
        if breaker.is_open:
            if now >= self._redial_at:
                self._redial(now, timeout)
            if now >= breaker.next_probe_at:
                self.probe(now)
        elif (
            self.session is None and not self.in_flight and (not self.refusal or now >= breaker.next_probe_at)
        ):
            self.probe(max(since, self.heard_at) if not self.refusal else now, timeout)

    def receive(self, now: float) -> bool:
        """Handles one reply, if one has arrived."""
        try:
            frame = last = self.socket.recv(NO_WAIT, copy=False)
        except zmq.Again:
            return False
        while last.more:
            last = self.socket.recv(NO_WAIT, copy=False)
        try:
            reply = decode_as(Reply, frame)
        except ValueError as error:
            log.debug("%s sent an unreadable reply: %s", self.endpoint, error)
            return True
        if reply.id is not None and reply.id in self.in_flight:
            self._handle(reply.id, reply, frame, now)
        return True

    def close(self) -> None:
        """Says goodbye, so that the slots are free at once, but doesn't wait long for that to leave."""
        if self.session is None:
            self.socket.close()
            return
        self._send(SessionHeader(VERSION, "bye", 0, self.session), Message(0.0, inf))
        self.socket.close(linger=100)

    def _send(self, header: Header, message: Message, frames: Sequence[Any] = ()) -> None:
        header.id = self._last_id = self._last_id + 1  # a header is numbered as it leaves
        self.in_flight[self._last_id] = message
        send = self.socket.send
        try:
            send(pack_header(header), MORE_NO_WAIT if frames else NO_WAIT)
        except zmq.Again:
            return  # the same as a loss on the way, and noticed like one
        for count, frame in enumerate(frames, 1):
            send(frame, MORE_NO_WAIT if count < len(frames) else NO_WAIT)

    def _check_in_flight(self, now: float) -> None:
        for message in self.in_flight.values():
            message.is_late = now >= message.since + message.timeout
        due, awaited = self.next_due()
        if awaited and now >= due:
            self._trip(awaited, now)
        elif not awaited and all(
            now >= sent.since + _RESEND_RELEASES_AFTER for sent in self.in_flight.values()
        ):
            self._give_up_before(inf)  # nothing but releases, whose loss no later reply will show

    def _trip(self, message: Message, now: float) -> None:
        # Waiting for the first server is no outage, and one that is always late must not fill the log.
        is_outage = bool(message.entries) or (message.is_hello and self._owner.info is not None)
        is_news = is_outage and now >= self._quiet_until
        if is_news:
            self._quiet_until = now + _QUIET_SECONDS
        text = "no answer from %s in %g s; not waiting for it again until it answers"
        log.log(logging.WARNING if is_news else logging.DEBUG, text, self.endpoint, message.timeout)
        self.breaker.trip(now, too_slow=bool(message.entries) and not message.is_heavy)
        self._redial_at = now + max(_REDIAL_AFTER, message.timeout)

    def _redial(self, now: float, timeout: float) -> None:
        try:
            socket = dial(self._context, self.endpoint, self._keys)
        except zmq.ZMQError as error:  # out of descriptors: the old socket may yet recover
            log.debug("cannot redial %s: %s", self.endpoint, error)
        else:
            self.socket.close()
            self.socket = socket
            self._give_up_before(inf)
        self._redial_at = now + max(_REDIAL_AFTER, timeout)
        self.breaker.next_probe_at = now

    def _handle(self, number: int, reply: Reply, frame: zmq.Frame, now: float) -> None:
        message, status = self.in_flight.pop(number), read_status(reply.status)
        self.heard_at = now
        if self.breaker.is_open:
            self.breaker.is_open = False
            log.info("%s answers again", self.endpoint)
        detail = "" if status is OK else read_detail(reply.detail)
        if reply.v != VERSION:
            status, detail = Status.UNSUPPORTED_VERSION, f"the server does not speak version {VERSION}"
        if message.is_hello:
            self._handle_hello(status, detail, frame)
        elif status is OK:
            if self.in_flight:
                self._give_up_before(number)  # a session's steps are answered in order
            self._learn_pace(message)
            self._owner.on_results(self, message, frame, now)
        elif status is Status.UNKNOWN_SESSION:
            log.info("%s restarted or dropped our session; sending the windows again", self.endpoint)
            self._owner.on_loss(message)
            self._give_up_before(inf)
            self.session = None
            self.releases.clear()
            self._owner.on_session_end(self)
        else:
            if status in (Status.BUSY, Status.STALE):
                self.releases += message.releases
            self._owner.on_refusal(message, status, detail, now)

    def _handle_hello(self, status: Status, detail: str, frame: zmq.Frame) -> None:
        self._give_up_before(inf)  # only further hellos can be in flight
        if status is OK:
            try:
                status = Status.BAD_REPLY
                hello = read_hello(unpack_header(frame))
                status = Status.WRONG_DRAFTER
                self._owner.check_drafter(info := hello.info)
            except ValueError as error:
                detail = str(error)
            else:
                self.session, self.limits, self.slots = hello.session, info.limits, info.slots
                self.can_sample, self.refusal = SAMPLING in info.features, None
                return
        refusal = (Status.BAD_REPLY if status is PARTIAL else status, f"{self.endpoint}: {detail}")
        if refusal != self.refusal:
            log.warning("not using %s", refusal[1])
        self.refusal = refusal

    def _learn_pace(self, message: Message) -> None:
        if message.piece_bytes and message.is_late:
            self.piece_bytes = message.piece_bytes // 2
        elif 2 * message.piece_bytes > self.piece_bytes:
            self.piece_bytes = min(2 * message.piece_bytes, _MAX_PIECE_BYTES)
        if message.entries and not message.is_late and not message.piece_bytes:
            self.breaker.answered_in_time()

    def _give_up_before(self, number: float) -> None:
        for earlier in [earlier for earlier in self.in_flight if earlier < number]:
            message = self.in_flight.pop(earlier)
            self.releases += message.releases
            if message.piece_bytes:
                self.piece_bytes = message.piece_bytes // 2
            self._owner.on_loss(message)
