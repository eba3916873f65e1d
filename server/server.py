"""The socket loop: read what has arrived, run it as one batch, reply."""

import logging
from collections.abc import Sequence
from dataclasses import fields
from threading import Lock
from time import monotonic
from typing import TYPE_CHECKING, Any, Self

import zmq

from ..protocol.endpoints import DEFAULT_ENDPOINT
from ..protocol.info import (
    DEADLINES,
    DRAINING,
    PREFIX_CACHE,
    SAMPLING,
    SHARED_MEMORY,
    DrafterInfo,
    Limits,
    ServerInfo,
)
from ..protocol.keys import PathLike
from ..protocol.memory import Channel
from ..protocol.messages import (
    MORE_NO_WAIT,
    NO_WAIT,
    VERSION,
    HelloHeader,
    HelloReply,
    Reply,
    SessionHeader,
    StatsReply,
    StepHeader,
    StepReply,
    pack_header,
    read_as,
    unpack_header,
)
from ..protocol.statuses import OK, Status
from .allow_list import AllowList
from .cache.prefixes import PrefixCache
from .calibration import read_calibration
from .draining import DEFAULT_GRACE, Drain, check_grace
from .faults import Refusal
from .listener import Listener
from .metrics import Metrics
from .peers import find_peer, public_key
from .scheduler import Scheduler
from .sessions import QueuedStep, Session, Sessions, check_idle_timeout
from .slots import SlotPool
from .validation import read_header, read_shared_rows, read_sound_step, read_step

if TYPE_CHECKING:
    from ..drafter import Drafter

log = logging.getLogger("dspark.server")

_TICK = 0.1  # seconds between looks at the stop flag and at idle slots
_MAX_READS = 256  # between two batches, so that a flood cannot keep queued steps waiting
_READABLE = int(zmq.POLLIN)


class Server:
    """Serves one captured drafter. It binds at once; `endpoint` is then the address, a `*` port resolved.

    Beyond loopback and socket files it needs `key` (its secret key file) with `allow` (its clients' public
    key files, or folders of them), or else `insecure`. A request idle for `idle_timeout` s loses its slot.
    `calibration` is a file from `dspark calibrate`, which is then applied to the confidences.
    """

    def __init__(
        self,
        drafter: "Drafter",
        endpoint: str = DEFAULT_ENDPOINT,
        *,
        key: PathLike | None = None,
        allow: PathLike | Sequence[PathLike] = (),
        insecure: bool = False,
        idle_timeout: float = 30.0,
        limits: Limits | None = None,
        calibration: PathLike | None = None,
    ) -> None:
        from .rounds import Rounds  # imports torch, which a mistyped option should not have to wait for

        self.info = _describe(drafter, limits or Limits(), idle_timeout, calibration)
        self._limits = self.info.limits
        self._sessions = Sessions(
            SlotPool(self.info.slots),
            self._limits.max_sessions,
            idle_timeout,
            lambda: 2 * drafter.pages.free < drafter.pages.total,
        )
        cache = PrefixCache(drafter.pages, self.info.window)
        self.metrics = Metrics(self.info, self._sessions, cache)
        rounds = Rounds(drafter, self.info, self._sessions, cache, self.metrics)
        self._scheduler = Scheduler(rounds, self.info, self._sessions, self._answer)
        self._answered: list[QueuedStep] = []
        self._socket_lock = Lock()
        self._listener = Listener(endpoint, self._limits, key=key, allow=allow, insecure=insecure)
        self._socket = self._listener.socket
        self.endpoint = self._listener.endpoint
        self._allowed = self.metrics.allowed = self._listener.allowed
        self._revocations = 0  # of the list's, that have been acted on
        self._drain = Drain(self._sessions, self._limits.max_sessions, self._notify)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def serve_forever(self) -> None:
        """Serves until `stop` or a `drain`'s end, then closes. Raises `DeviceFault` if the drafter fails."""
        try:
            with self._socket_lock:
                self.metrics.ticked_at = monotonic()
                while not self.metrics.is_stopping:
                    self._turn()
                self._drain.finish()
        finally:
            self.close()

    def stop(self) -> None:
        """Makes `serve_forever` return after its current batch. Safe from any thread or signal handler."""
        self.metrics.is_stopping = True

    def drain(self, grace: float = DEFAULT_GRACE) -> None:
        """Takes no new request, and stops once clients have moved theirs or after `grace` seconds.

        It returns at once, and is safe from any thread or signal handler.
        """
        check_grace(grace)
        self._drain.begin(monotonic() + grace)

    def close(self) -> None:
        """Stops, waits for the loop if another thread runs it, and unbinds."""
        self.metrics.is_stopping = True
        with self._socket_lock:
            self._listener.close()
            for session in self._sessions.by_token.values():
                self._sessions.stop_sharing(session)

    def _turn(self) -> None:
        scheduler, by_pipe = self._scheduler, self._sessions.by_pipe
        sources: list[tuple[Any, int]] = [(each, _READABLE) for each in (*by_pipe, self._socket)]
        for source, _ in zmq.zmq_poll(sources, 0 if scheduler.has_work else round(1000 * _TICK)):
            if source is not self._socket:
                if session := by_pipe.get(source):
                    self._receive_piped(session)
                continue
            for _ in range(_MAX_READS):
                if not self._receive() or scheduler.queued_bytes > 2 * scheduler.room:
                    break
                if not zmq.zmq_poll(sources[-1:], 0):
                    break
        scheduler.run()
        now = monotonic()
        while self._answered:  # after the replies, which should not wait for this
            self.metrics.count_step(self._answered.pop(), now)
        self.metrics.events["reclaimed_requests"] = self._sessions.reclaimed
        if now >= self.metrics.ticked_at + _TICK:
            self.metrics.ticked_at = now
            self.metrics.events["expired_requests"] += self._sessions.expire(now)
            if self._allowed and self._allowed.revocations != self._revocations:
                self._cut_revoked(self._allowed)
        if self._sessions.is_draining and self._drain.is_over(now):
            self.stop()

    def _cut_revoked(self, allowed: AllowList) -> None:
        self._revocations = allowed.revocations
        for session in list(self._sessions.by_token.values()):
            if session.peer.key not in allowed.keys:
                log.warning("session %d is cut off, since its key was revoked", session.number)
                self._scheduler.cancel(session)
                self._close(session)
                session.peer.hang_up()

    def _close(self, session: Session) -> None:
        self._drain.unsubscribe(session.peer.address)
        self._sessions.close(session)

    def _receive(self) -> bool:
        receive = self._socket.recv
        try:
            peer = receive(NO_WAIT)
        except zmq.Again:
            return False
        frame = receive(NO_WAIT, copy=False)
        frames, size = [frame], len(frame)
        most_frames = self._limits.max_entries + 2  # enough to see that there are too many
        while frame.more:
            frame = receive(NO_WAIT, copy=False)
            size += len(frame)
            if len(frames) < most_frames:
                frames.append(frame)
        # ZeroMQ checks a key only when its client connects.
        if not (self._revocations and self._allowed and public_key(frames[0]) not in self._allowed.keys):
            self._handle(peer, frames, size, None)
        return True

    def _receive_piped(self, session: Session) -> None:
        if session.channel and (header := session.channel.receive()):
            self._handle(session.peer.address, [header], len(header), session.channel)

    def _handle(self, peer: bytes, frames: list[Any], size: int, channel: Channel | None) -> None:
        self.metrics.events["received_bytes"] += size
        header, number = frames[0], None
        try:
            if len(header) > self._limits.max_header_bytes:
                raise Refusal(Status.TOO_LARGE, f"a header has at most {self._limits.max_header_bytes} bytes")
            if step := read_sound_step(header, len(frames) - 1, size, self._limits):
                number = step.id
                self._accept(self._sessions.find(step), step, peer, frames, size, channel)
            elif channel:
                raise ValueError("a pipe takes only sound steps, with no unknown field")
            else:
                fields = unpack_header(header)
                number = fields["id"] if type(fields.get("id")) is int else None
                self._dispatch(peer, fields, frames, size)
        except Refusal as refusal:
            self._refuse(peer, number, refusal.status, refusal.detail)
        except ValueError as error:
            self._refuse(peer, number, Status.MALFORMED, str(error))

    def _dispatch(self, peer: bytes, fields: dict[str, Any], frames: list[zmq.Frame], size: int) -> None:
        header = read_header(fields, len(frames) - 1, size, self._limits)
        if header.op == "step":
            session = self._sessions.find(read_as(SessionHeader, fields))
            self._accept(session, read_step(fields, len(frames) - 1, self._limits), peer, frames, size)
        elif header.op == "hello":
            hello, session = read_as(HelloHeader, fields), self._sessions.open(monotonic())
            session.wants_notices, session.may_move = bool(hello.notices), bool(hello.may_move)
            self._locate(session, peer, frames[0])
            self._reply(peer, header.id, HelloReply, session.token, self.info)
        elif header.op == "bye":
            session = self._sessions.find(read_as(SessionHeader, fields))
            for step in self._scheduler.cancel(session):
                self._refuse(step.peer, step.header.id, Status.UNKNOWN_SESSION, "the session ended")
            log.info("session %d ends, with %d requests open", session.number, len(session.requests))
            self._close(session)
            self._reply(peer, header.id, Reply)
        elif header.op == "stats":
            self._reply(peer, header.id, StatsReply, self.info, self.metrics.snapshot())
        else:
            raise Refusal(Status.UNSUPPORTED_OP, "the ops are hello, step, bye and stats")

    def _accept(
        self,
        session: Session,
        header: StepHeader,
        peer: bytes,
        frames: list[Any],
        size: int,
        channel: Channel | None = None,
    ) -> None:
        if channel is None and session.channel:
            self._receive_piped(session)  # a step there was sent before this one
            self._sessions.find(header)
        step = QueuedStep(header, frames[1:], peer, size, monotonic(), channel=channel)
        if header.offset is not None:
            step.shared = read_shared_rows(session.channel, header, self.info.tap_width)
        self._scheduler.submit(session, step)
        if channel is None and peer != session.peer.address:
            self._locate(session, peer, frames[0])
        session.stays = header.stays
        if header.share:
            step.offer = self._sessions.share(session, self._limits.max_message_bytes)

    def _locate(self, session: Session, peer: bytes, frame: zmq.Frame) -> None:
        self._drain.unsubscribe(session.peer.address)
        session.peer = find_peer(peer, frame)
        if session.wants_notices:
            self._drain.subscribe(session)

    def _answer(self, step: QueuedStep) -> None:
        reply = StepReply(
            step.results, step.drafter_seconds, step.offer, v=VERSION, id=step.header.id, status=OK
        )
        if self._sessions.is_draining:
            reply.draining = self._drain.seconds_left(monotonic())
        if not (step.channel and step.channel.send(pack_header(reply))):
            self._send(step.peer, reply)
        self._answered.append(step)

    def _refuse(self, peer: bytes, number: int | None, status: Status, detail: str) -> None:
        self.metrics.count_refusal(status, detail)
        self._send(peer, Reply(v=VERSION, id=number, status=status, detail=detail))

    def _reply(self, peer: bytes, number: int, kind: type[Reply], *body: Any) -> None:
        seconds = self._drain.seconds_left(monotonic()) if self._sessions.is_draining else None
        self._send(peer, kind(*body, v=VERSION, id=number, status=OK, draining=seconds))

    def _notify(self, peer: bytes, notice: Reply) -> None:
        """Some of those peers left long ago, which is no dropped reply."""
        dropped = self.metrics.events["dropped_replies"]
        self._send(peer, notice)
        self.metrics.events["dropped_replies"] = dropped

    def _send(self, peer: bytes, reply: Reply) -> None:
        packed = pack_header(reply)
        try:
            self._socket.send(peer, MORE_NO_WAIT)
            self._socket.send(packed, NO_WAIT)
        except zmq.ZMQError as error:
            if error.errno not in (zmq.EAGAIN, zmq.EHOSTUNREACH):
                raise
            self.metrics.events["dropped_replies"] += 1


def _describe(
    drafter: "Drafter", limits: Limits, idle_timeout: float, calibration_file: PathLike | None
) -> ServerInfo:
    check_idle_timeout(idle_timeout)
    calibration = None if calibration_file is None else read_calibration(calibration_file)
    if calibration:
        calibration.check_drafter(drafter.info.identity, drafter.info.fingerprint)
    depths = tuple(drafter.depths) or (drafter.info.block_size,)
    info = ServerInfo(
        **{field.name: getattr(drafter.info, field.name) for field in fields(DrafterInfo)},
        depths=depths,
        limits=limits,
        idle_timeout=float(idle_timeout),
        features=(
            SAMPLING,
            DEADLINES,
            SHARED_MEMORY,
            DRAINING,
            *([PREFIX_CACHE] if drafter.pages.total else []),
        ),
        calibration=calibration.temperatures if calibration else None,
        calibration_biases=calibration.biases if calibration else None,
    )
    if 4 * info.tap_width > min(limits.max_frame_bytes, limits.max_message_bytes - limits.max_header_bytes):
        raise ValueError(f"the limits leave no room for one row of {4 * info.tap_width} bytes")
    return info
