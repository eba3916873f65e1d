"""The connection to one server: its socket, its session, and the messages that await a reply."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from math import inf
from time import monotonic
from typing import Any, Protocol

import numpy as np
import zmq

from ...protocol.endpoints import Endpoint
from ...protocol.info import DEADLINES, PREFIX_CACHE, SAMPLING, SHARED_MEMORY, Limits, ServerInfo
from ...protocol.keys import ClientKeys
from ...protocol.memory import Channel, attach_channel
from ...protocol.messages import (
    MORE_NO_WAIT,
    MOST_SECONDS,
    NO_WAIT,
    VERSION,
    Header,
    HelloHeader,
    Notice,
    Reply,
    SessionHeader,
    SoundStepReply,
    StepHeader,
    StepReply,
    decode_as,
    pack_header,
    unpack_header,
)
from ...protocol.statuses import OK, PARTIAL, Status
from ..drafters import Drafters
from ..replies import read_damaged_reply, read_detail, read_hello, read_status
from ..taps import Rows
from .addresses import LOOKUP_POLL_SECONDS, Addresses
from .breaker import Breaker
from .dialing import dial
from .messages import Message
from .pace import Pace
from .routes import Routes
from .staging import Staging

log = logging.getLogger("dspark.client")

# A peer that vanished without closing would leave TCP retransmitting at ever longer intervals.
_REDIAL_AFTER = 1.5
_SLOWEST_LINK = 4e6  # bytes a second; a piece gets this long on top of the deadline before it is missed
_PAUSE_SECONDS = 3.0  # a server that has been silent for less is expected back, with its windows
_RESTING_SECONDS = 1.0  # since the last reply; a draining server's requests may never step again
_WORTH_SHARING_BYTES = 16 << 10  # a session asks for shared memory once a step has this many
_QUIET_SECONDS = 10.0
_RESEND_RELEASES_AFTER = 1.0


class Owner(Protocol):
    drafters: Drafters
    may_share: bool
    may_move: bool

    def on_results(self, link: "Link", message: Message, reply: StepReply[Any], now: float) -> None: ...
    def on_refusal(self, message: Message, status: Status, detail: str, now: float) -> None: ...
    def on_loss(self, message: Message) -> None: ...
    def on_session_end(self, link: "Link") -> None: ...
    def on_draining(self, link: "Link") -> None: ...


class Link:
    def __init__(
        self, context: zmq.Context, endpoint: Endpoint, keys: ClientKeys | None, owner: Owner
    ) -> None:
        self.endpoint = endpoint
        self.addresses = Addresses(endpoint)
        self.socket = dial(context, self.addresses.current, keys)
        self.breaker, self.pace = Breaker(), Pace()
        self.info: ServerInfo | None = None  # of the last handshake that gave a session
        self.session: bytes | None = None
        self.limits = Limits()
        self.staging: Staging | None = None
        self.pipe: int | None = None  # the descriptor on which a reply is expected, if one is
        self.can_sample = False  # a server that can't ignores the request, and drafts greedily
        self.has_cache, self.routes = False, Routes()
        self.refusal: tuple[Status, str] | None = None  # why the last handshake gave no session
        self.requests = 0  # with those on their way here
        self.is_draining = False  # from the server's word of it until a handshake with the next one
        self.last_call_at = inf  # halfway through its grace: then even a request that loses rows must move
        self.stays = False  # its requests have nowhere to go, and it is told so
        self.unlisted_at = inf  # when its address left the pool's name
        self.releases: list[str] = []  # not yet sent, or sent and lost
        self.in_flight: dict[int, Message] = {}
        self.heard_at = -inf
        self._context, self._keys, self._owner = context, keys, owner
        self._has_deadlines = self._may_share = False
        self._channel: Channel | None = None
        self._last_id = self._piped_id = 0
        self._redial_at = inf
        self._quiet_until = -inf

    def is_usable(self, now: float) -> bool:
        """Worth waiting for, though its handshake may still be under way."""
        return not self.breaker.is_open and self.refusal is None and now >= self.breaker.resume_at

    def takes_requests(self, now: float) -> bool:
        return self.session is not None and not self.is_draining and self.is_usable(now)

    @property
    def is_leaving(self) -> bool:
        return self.is_draining or self.unlisted_at < inf

    @property
    def is_idle(self) -> bool:
        """Whether it needs no attention until it is given something to send."""
        is_busy = self.requests or self.in_flight or self.releases or self.addresses.is_looking
        return self.session is not None and not (is_busy or self.is_leaving or self.breaker.is_open)

    def is_working(self, now: float) -> bool:
        """Usable, or only pausing: it will still want the rows that it lacks, and still have the others."""
        is_lost = self.breaker.is_open and now >= self.breaker.opened_at + _PAUSE_SECONDS
        return self.info is not None and self.refusal is None and not is_lost

    def note_load(self, now: float) -> None:
        """The server is short of time and sheds what it must, so it needs no rest."""
        self.pace.note_load(now)
        self.breaker.answered_in_time()

    def has_piece_in_flight(self) -> bool:
        return any(message.piece_bytes for message in self.in_flight.values())

    def is_behind_by(self, seconds: float, now: float) -> bool:
        """Whether a large piece has met this much silence. The breaker is more patient than a call may be."""
        heavy = (message for message in self.in_flight.values() if message.is_heavy)
        return any(now >= max(message.since, self.heard_at) + seconds for message in heavy)

    def new_step(self) -> StepHeader:
        """With no entries it is a probe, or just a release."""
        assert self.session is not None
        header = StepHeader(VERSION, "step", 0, self.session)
        if self.stays:
            header.stays = True
        return header

    def send_step(self, header: StepHeader, message: Message, frames: Sequence[Any] = ()) -> None:
        if self.releases:
            count = self.limits.max_entries
            message.releases = header.release = self.releases[:count]
            del self.releases[:count]
        self._send(header, message, frames)

    def send_entries(
        self, header: StepHeader, message: Message, rows: list[list[Rows]], size: int, deadline: float
    ) -> None:
        """`rows` are each entry's, and `size` is all their bytes."""
        if self._has_deadlines:
            now, transit = message.since, min(min(self.pace.overheads), message.timeout / 4)
            seconds = min(deadline - now, message.timeout, MOST_SECONDS) - transit
            header.seconds_left, header.sent_at = seconds if seconds > 0 else 0.0, now
        if self.staging and size and len({entry.dtype for entry in header.entries or ()}) == 1:
            parts = [part.bits for parts in rows for part in parts]
            header.offset = self.staging.put(self._last_id + 1, parts, size)
        elif self._may_share and size >= _WORTH_SHARING_BYTES:
            header.share = message.asks_to_share = True
        self.send_step(header, message, list(map(_as_frame, rows)) if header.offset is None else ())
        message.own_seconds = monotonic() - message.since

    def send_releases(self, now: float) -> None:
        # Half of the queue stays free for steps, which carry the remaining releases anyway.
        while self.releases and not self.breaker.is_open and 2 * len(self.in_flight) < self.limits.max_queue:
            self.send_step(self.new_step(), Message(now, inf))

    def probe(self, now: float, timeout: float = inf) -> None:
        self.breaker.probed(now)
        if self.session is None:
            hello = HelloHeader(VERSION, "hello", 0, notices=True, may_move=self._owner.may_move)
            self._send(hello, Message(now, timeout, is_hello=True))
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
            due = max(message.since + message.own_seconds, self.heard_at) + message.timeout + patience
            if message.since < self.pace.loaded_until:  # a server that sheds load cuts it fine
                due += message.timeout
            if due < earliest[0]:
                earliest = due, message
        return earliest

    def wake_at(self, now: float) -> float:
        """When `watch` may have something to do, though no reply has come."""
        due = self.next_due()[0]
        return min(due, now + LOOKUP_POLL_SECONDS) if self.addresses.is_looking else due

    def watch(self, now: float, since: float, timeout: float) -> None:
        """Shakes hands, notices silence and probes. Replies that have arrived must have been read first."""
        breaker = self.breaker
        if self.addresses.is_looking and self.addresses.has_moved():
            self._redial(now, timeout)
        if self.in_flight and not breaker.is_open:
            self._check_in_flight(now)
        if breaker.is_open:
            if now >= self._redial_at:
                self.addresses.try_next()
                self._redial(now, timeout)
            if now >= breaker.next_probe_at:
                self.probe(now)
        elif (
            self.session is None and not self.in_flight and (not self.refusal or now >= breaker.next_probe_at)
        ):
            self.probe(max(since, self.heard_at) if not self.refusal else now, timeout)
        elif self.is_draining and self._is_resting(now) and now >= breaker.next_probe_at:
            self.probe(now, timeout)  # or its successor at this address might never be noticed

    def _is_resting(self, now: float) -> bool:
        return not self.in_flight and (not self.requests or now >= self.heard_at + _RESTING_SECONDS)

    def receive(self, now: float, is_fresh: bool = False) -> bool:
        """Handles one reply, if one has arrived. One that ended a wait `is_fresh`: its time is known."""
        if self.pipe is not None and self._receive_piped(now, is_fresh):
            return True
        try:
            frame = last = self.socket.recv(NO_WAIT, copy=False)
        except zmq.Again:
            return False
        while last.more:
            last = self.socket.recv(NO_WAIT, copy=False)
        if self.pipe is not None:
            self._receive_piped(now, is_fresh)  # a reply there was sent before this one
        self._read(frame, now, is_fresh)
        return True

    def _receive_piped(self, now: float, is_fresh: bool) -> bool:
        assert self._channel
        if (reply := self._channel.receive()) is None:
            return False
        self.pipe = None
        if reply:
            self._read(reply, now, is_fresh)
        else:  # the session has ended, or the server; the socket will say which
            self._stop_sharing()
            self._give_up_before(self._piped_id + 1)
        return True

    def _stop_sharing(self) -> None:
        if self._channel:
            self._channel.close()
        self._channel = self.staging = self.pipe = None

    def _read(self, frame: Any, now: float, is_fresh: bool) -> None:
        try:
            reply: Reply = decode_as(SoundStepReply, frame)
        except ValueError:
            try:
                reply = decode_as(Reply, frame)
            except ValueError as error:
                log.debug("%s sent an unreadable reply: %s", self.endpoint, error)
                return
        if reply.id is not None and reply.id in self.in_flight:
            # A refusal may overtake the piped step's reply, which must then still be read.
            if reply.id == self._piped_id or (reply.id > self._piped_id and reply.status == OK):
                self.pipe = None
            self._handle(reply.id, reply, frame, now, is_fresh)
        elif reply.id is None and reply.draining is not None:
            self._read_notice(frame, now)

    def _read_notice(self, frame: Any, now: float) -> None:
        with suppress(ValueError):
            notice = decode_as(Notice, frame)
            if notice.session == self.session:  # and not an earlier run's
                self._note_draining(notice.draining or 0.0, now)
                if notice.gone:
                    self._end_session()

    def _note_draining(self, seconds: float, now: float) -> None:
        if not self.is_draining:
            log.info("%s is draining, for up to %.0f s", self.endpoint, seconds)
            self.is_draining, self.last_call_at = True, now + seconds / 2
            self._owner.on_draining(self)
        elif now + seconds / 2 < self.last_call_at:  # the first word had lain unread
            self.last_call_at = now + seconds / 2

    def _end_session(self) -> None:
        self._give_up_before(inf)
        self.session, self.stays = None, False
        self._stop_sharing()
        self.releases.clear()
        self.pace.forget_server()
        self._owner.on_session_end(self)

    def close(self) -> None:
        """Says goodbye, so that the slots are free at once, but doesn't wait long for that to leave."""
        self._stop_sharing()
        if self.session is None:
            self.socket.close()
            return
        self._send(SessionHeader(VERSION, "bye", 0, self.session), Message(0.0, inf))
        self.socket.close(linger=100)
        self.session = None

    def _send(self, header: Header, message: Message, frames: Sequence[Any] = ()) -> None:
        header.id = self._last_id = self._last_id + 1  # a header is numbered as it leaves
        is_alone, packed = not self.in_flight and self.pipe is None, pack_header(header)
        self.in_flight[self._last_id] = message
        # libzmq's I/O threads would cost a small exchange more than all the rest of it.
        if is_alone and message.entries and not frames and self._channel and self._channel.send(packed):
            self.pipe, self._piped_id = self._channel.inbound, self._last_id
            return
        send = self.socket.send
        try:
            send(packed, MORE_NO_WAIT if frames else NO_WAIT)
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
        is_expected = self._owner.drafters.info is None or (self.is_draining and not self.requests)
        is_outage = bool(message.entries) or (message.is_hello and not is_expected)
        is_news = is_outage and now >= self._quiet_until
        if is_news:
            self._quiet_until = now + _QUIET_SECONDS
        text = "no answer from %s in %g s; not waiting for it again until it answers"
        log.log(logging.WARNING if is_news else logging.DEBUG, text, self.endpoint, message.timeout)
        self.breaker.trip(now, too_slow=bool(message.entries) and not message.is_heavy)
        self._redial_at = now + max(_REDIAL_AFTER, message.timeout)

    def _redial(self, now: float, timeout: float) -> None:
        try:
            socket = dial(self._context, self.addresses.current, self._keys)
        except (zmq.ZMQError, ValueError) as error:  # out of descriptors: the old socket may yet recover
            log.debug("cannot redial %s: %s", self.endpoint, error)
        else:
            self.socket.close()
            self.socket = socket
            self._give_up_before(inf)
        self._redial_at = now + max(_REDIAL_AFTER, timeout)
        self.breaker.next_probe_at = now

    def _handle(self, number: int, reply: Reply, frame: Any, now: float, is_fresh: bool) -> None:
        message, status = self.in_flight.pop(number), read_status(reply.status)
        message.reached_at, self.heard_at = max(message.since, self.heard_at), now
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
            if self.staging:
                self.staging.free_through(number)
            self._handle_step(message, reply, frame, now, is_fresh)
        elif status is Status.UNKNOWN_SESSION:
            log.info("%s restarted or dropped our session; sending the windows again", self.endpoint)
            self._owner.on_loss(message)
            self._end_session()
        else:
            if status in (Status.BUSY, Status.STALE):
                self.releases += message.releases
            self._owner.on_refusal(message, status, detail, now)
        if reply.draining is not None:
            self._note_draining(reply.draining, now)

    def _handle_step(self, message: Message, reply: Reply, frame: Any, now: float, is_fresh: bool) -> None:
        try:
            step = reply if isinstance(reply, StepReply) else read_damaged_reply(frame)
            if len(step.results) != len(message.entries):
                raise ValueError("the reply does not have one result for each entry")
        except ValueError as error:
            self._owner.on_refusal(message, Status.BAD_REPLY, str(error), now)
            return
        if not 0 <= (drafter_seconds := step.drafter_seconds or 0.0) < inf:
            drafter_seconds = 0.0
        step.drafter_seconds = drafter_seconds
        if message.asks_to_share and self._may_share:
            self._may_share = False
            if step.memory and (channel := attach_channel(step.memory)):
                self._channel, self.staging = channel, Staging(channel.memory)
        if (
            message.is_late
            and self._has_deadlines
            and 2 * drafter_seconds > message.timeout
            and not message.is_heavy
        ):
            self.note_load(now)
        if message.piece_bytes:
            seconds = drafter_seconds  # under load, the rest of its time is a wait for its turn
            if now >= self.pace.loaded_until and (is_fresh or message.is_late):
                seconds = inf if message.is_late else now - message.reached_at
            self.pace.note_piece(message.piece_bytes, seconds, message.timeout)
        elif message.entries:
            seconds = now - message.since
            if not is_fresh:  # it may have lain here for most of that
                known = drafter_seconds + min(self.pace.overheads)
                seconds = min(seconds, max(known, message.timeout if message.is_late else 0.0))
            self.pace.note_step(seconds, drafter_seconds, now)
            if not message.is_late:
                self.breaker.answered_in_time()
        self._owner.on_results(self, message, step, now)

    def _handle_hello(self, status: Status, detail: str, frame: Any) -> None:
        self._give_up_before(inf)  # only further hellos can be in flight
        if status is OK:
            try:
                status = Status.BAD_REPLY
                hello = read_hello(unpack_header(frame))
                status = Status.WRONG_DRAFTER
                self._owner.drafters.admit(self.endpoint, info := hello.info)
            except ValueError as error:
                detail = str(error)
            else:
                self.session, self.info, self.limits = hello.session, info, info.limits
                is_near = self._owner.may_share and (self.addresses.current or self.endpoint).is_private
                self._may_share = is_near and SHARED_MEMORY in info.features
                self._has_deadlines = DEADLINES in info.features
                self.has_cache = PREFIX_CACHE in info.features
                self.can_sample, self.refusal = SAMPLING in info.features, None
                self.is_draining, self.last_call_at = False, inf
                return
        refusal = (Status.BAD_REPLY if status is PARTIAL else status, f"{self.endpoint}: {detail}")
        if refusal != self.refusal:
            log.warning("not using %s", refusal[1])
        self.refusal = refusal

    def _give_up_before(self, number: float) -> None:
        for earlier in [earlier for earlier in self.in_flight if earlier < number]:
            message = self.in_flight.pop(earlier)
            self.releases += message.releases
            if message.piece_bytes:
                self.pace.note_piece(message.piece_bytes, inf, message.timeout)
            self._owner.on_loss(message)


def _as_frame(parts: list[Rows]) -> Any:
    if len(parts) == 1:
        return parts[0].as_frame()
    return np.concatenate([part.bits for part in parts]) if parts else b""
