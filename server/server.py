"""The socket loop: read what has arrived, run it as one batch, reply."""

import logging
from collections.abc import Sequence
from dataclasses import asdict, fields
from math import inf
from threading import Lock
from time import monotonic
from typing import TYPE_CHECKING, Any, Self

import msgpack
import zmq

from ..protocol.endpoints import DEFAULT_ENDPOINT
from ..protocol.info import SAMPLING, DrafterInfo, Limits, ServerInfo
from ..protocol.keys import PathLike
from ..protocol.messages import MORE_NO_WAIT, NO_WAIT, VERSION, unpack_header
from ..protocol.statuses import OK, Status
from .calibration import read_calibration
from .listener import Listener
from .messages import Refusal, StepMessage, check_header, read_step
from .metrics import Metrics
from .sessions import Session, Sessions, check_idle_timeout

if TYPE_CHECKING:
    from ..drafter import Drafter

log = logging.getLogger("dspark.server")

_TICK = 0.1  # seconds between looks at the stop flag and at idle slots
_MAX_READS = 256  # between two batches, so that a flood cannot keep queued steps waiting
_QUEUED_MESSAGES_OF_FULL_SIZE = 8
_QUIET_SECONDS = 10.0
_ROUTINE = (Status.UNKNOWN_SESSION, Status.UNKNOWN_REQUEST, Status.STALE)  # clients mend these by themselves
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
        self._announcement = asdict(self.info)
        self._sessions = Sessions(self.info.slots, self._limits.max_sessions, idle_timeout)
        self._rounds = Rounds(drafter, self.info, self._sessions)
        self._metrics = Metrics(self.info, self._sessions)
        self._waiting: dict[Session, None] = {}  # those with queued steps, in turn
        self._queued_bytes = 0
        self._queue_room = _QUEUED_MESSAGES_OF_FULL_SIZE * self._limits.max_message_bytes
        self._packer = msgpack.Packer()
        self._quiet_until: dict[Status, float] = {}
        self._ticked_at = inf
        self._is_stopping = False
        self._socket_lock = Lock()
        self._listener = Listener(endpoint, self._limits, key=key, allow=allow, insecure=insecure)
        self._socket = self._listener.socket
        self._socket.rcvtimeo = round(1000 * _TICK)
        self.endpoint = self._listener.endpoint

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def serve_forever(self) -> None:
        """Serves until `stop`, then closes. Raises `DeviceFault` if the drafter fails."""
        try:
            with self._socket_lock:
                self._ticked_at = monotonic()
                while not self._is_stopping:
                    self._turn()
        finally:
            self.close()

    def stop(self) -> None:
        """Makes `serve_forever` return after its current batch. Safe from any thread or signal handler."""
        self._is_stopping = True

    def close(self) -> None:
        """Stops, waits for the loop if another thread runs it, and unbinds."""
        self._is_stopping = True
        with self._socket_lock:
            self._listener.close()

    def _turn(self) -> None:
        if self._receive(NO_WAIT if self._waiting else 0):
            for _ in range(_MAX_READS):
                is_waiting = zmq.zmq_poll([(self._socket, _READABLE)], 0)
                if not is_waiting or self._queued_bytes > 2 * self._queue_room or not self._receive(NO_WAIT):
                    break
        now = monotonic()
        if self._waiting:
            self._run_batch(now)
        if now >= self._ticked_at + _TICK:
            self._ticked_at = now
            self._metrics.events["expired_requests"] += self._sessions.expire(now)

    def _receive(self, flags: int) -> bool:
        receive = self._socket.recv
        try:
            peer = receive(flags)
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
        self._metrics.events["received_bytes"] += size
        number = None
        try:
            header = self._read_header(frames[0])
            number = header.get("id") if type(header.get("id")) is int else None
            self._dispatch(peer, number, header, frames[1:], size)
        except Refusal as refusal:
            self._refuse(peer, number, refusal)
        return True

    def _read_header(self, frame: zmq.Frame) -> dict[str, Any]:
        if len(frame) > self._limits.max_header_bytes:
            raise Refusal(Status.TOO_LARGE, f"a header has at most {self._limits.max_header_bytes} bytes")
        try:
            return unpack_header(frame)
        except ValueError as error:
            raise Refusal(Status.MALFORMED, str(error)) from None

    def _dispatch(
        self, peer: bytes, number: int | None, header: dict[str, Any], frames: list[zmq.Frame], size: int
    ) -> None:
        limits, op, now = self._limits, header.get("op"), monotonic()
        if type(header.get("v")) is not int or header["v"] != VERSION:
            raise Refusal(Status.UNSUPPORTED_VERSION, f"this server speaks version {VERSION}")
        if number is None or number < 0 or type(op) is not str:
            raise Refusal(Status.MALFORMED, "a header needs an op, and an id that is not negative")
        if size > limits.max_message_bytes or len(frames) > limits.max_entries:
            detail = (
                f"a message has at most {limits.max_message_bytes} bytes and {limits.max_entries} tap frames"
            )
            raise Refusal(Status.TOO_LARGE, detail)
        check_header(header, limits)
        if op == "step":
            self._enqueue(
                self._find_session(header, number), read_step(header, frames, limits, peer, size, now)
            )
        elif op == "hello":
            session = self._sessions.open(now)
            log.debug("session %d opens", session.number)
            self._reply(peer, number, {"session": session.token, "info": self._announcement})
        elif op == "bye":
            self._end_session(self._find_session(header, number))
            self._reply(peer, number, {})
        elif op == "stats":
            self._reply(peer, number, {"info": self._announcement, "stats": self._metrics.snapshot()})
        else:
            raise Refusal(Status.UNSUPPORTED_OP, "the ops are hello, step, bye and stats")

    def _find_session(self, header: dict[str, Any], number: int) -> Session:
        token = header.get("session")
        if type(token) is not bytes:
            raise Refusal(Status.MALFORMED, "session must be the bytes that hello returned")
        session = self._sessions.by_token.get(token)
        if session is None:
            raise Refusal(
                Status.UNKNOWN_SESSION, "the session ended, or belongs to another run of the server"
            )
        if number <= session.last_id:
            raise Refusal(Status.STALE, f"the session has reached id {session.last_id}")
        return session

    def _enqueue(self, session: Session, message: StepMessage) -> None:
        limits = self._limits
        if len(session.queue) >= limits.max_queue:
            raise Refusal(Status.BUSY, f"{limits.max_queue} steps of this session are waiting already")
        # A session's first step always gets in, so that those who fill the queue are the ones refused.
        if session.queue and self._queued_bytes > self._queue_room:
            raise Refusal(Status.BUSY, "the server's queue is full")
        if session.last_id < 0:
            log.info("session %d starts", session.number)
        session.last_id, session.used_at = message.id, message.received_at
        session.queue.append(message)
        self._waiting[session] = None
        self._queued_bytes += message.size

    def _end_session(self, session: Session) -> None:
        for message in session.queue:
            self._queued_bytes -= message.size
            self._refuse(message.peer, message.id, Refusal(Status.UNKNOWN_SESSION, "the session ended"))
        self._waiting.pop(session, None)
        log.info("session %d ends, with %d requests open", session.number, len(session.requests))
        self._sessions.close(session)

    def _run_batch(self, now: float) -> None:
        """Every waiting session gets a turn in each batch, so that none can keep another waiting."""
        batch = []
        for session in list(self._waiting):
            for message in _take_turn(session, self._limits.max_entries):
                self._queued_bytes -= message.size
                self._rounds.add(session, message, now)
                batch.append(message)
            if not session.queue:
                del self._waiting[session]
        self._rounds.flush()
        for message in batch:
            self._reply(
                message.peer,
                message.id,
                {"results": message.results, "drafter_seconds": message.drafter_seconds},
            )
        self._count(batch)

    def _count(self, batch: list[StepMessage]) -> None:
        metrics, now = self._metrics, monotonic()
        for message in batch:
            if message.results:
                metrics.step_seconds.add(now - message.received_at)
            for result in message.results:
                status = result["status"]
                if status is OK and "ids" not in result:
                    metrics.events["inserts"] += 1
                else:
                    metrics.rounds[status] += 1
                    if "detail" in result:
                        self._warn(status, result["detail"])
        for size, seconds in self._rounds.replays:
            metrics.batch_size.add(size)
            metrics.replay_seconds.add(seconds)
        self._rounds.replays.clear()

    def _refuse(self, peer: bytes, number: int | None, refusal: Refusal) -> None:
        self._metrics.refusals[refusal.status] += 1
        self._warn(refusal.status, refusal.detail)
        self._reply(peer, number, {"status": refusal.status, "detail": refusal.detail})

    def _warn(self, status: Status, detail: str) -> None:
        now = monotonic()
        if now >= self._quiet_until.get(status, 0.0):
            self._quiet_until[status] = now + _QUIET_SECONDS
            level = logging.INFO if status in _ROUTINE else logging.WARNING
            log.log(
                level, "%s: %s (more of these within %g s are only counted)", status, detail, _QUIET_SECONDS
            )

    def _reply(self, peer: bytes, number: int | None, body: dict[str, Any]) -> None:
        packed = self._packer.pack({"v": VERSION, "id": number, "status": "ok", **body})
        try:
            self._socket.send(peer, MORE_NO_WAIT)
            self._socket.send(packed, NO_WAIT)
        except zmq.ZMQError as error:
            if error.errno not in (zmq.EAGAIN, zmq.EHOSTUNREACH):
                raise
            self._metrics.events["dropped_replies"] += 1


def _take_turn(session: Session, max_entries: int) -> list[StepMessage]:
    """The session's oldest steps, as far as they speak of different requests."""
    queue = session.queue
    taken = [queue.popleft()]
    if queue:
        names = {entry.request for entry in taken[0].entries}
        while (
            queue
            and len(names) < max_entries
            and names.isdisjoint(entry.request for entry in queue[0].entries)
        ):
            taken.append(queue.popleft())
            names.update(entry.request for entry in taken[-1].entries)
    return taken


def _describe(
    drafter: "Drafter", limits: Limits, idle_timeout: float, calibration_file: PathLike | None
) -> ServerInfo:
    check_idle_timeout(idle_timeout)
    calibration = None if calibration_file is None else read_calibration(calibration_file)
    if calibration:
        calibration.check_drafter(drafter.info.identity)
    depths = tuple(drafter.depths) or (drafter.info.block_size,)
    info = ServerInfo(
        **{field.name: getattr(drafter.info, field.name) for field in fields(DrafterInfo)},
        depths=depths,
        limits=limits,
        idle_timeout=float(idle_timeout),
        features=(SAMPLING,),
        calibration=calibration.temperatures if calibration else None,
        calibration_biases=calibration.biases if calibration else None,
    )
    if 4 * info.tap_width > min(limits.max_frame_bytes, limits.max_message_bytes - limits.max_header_bytes):
        raise ValueError(f"the limits leave no room for one row of {4 * info.tap_width} bytes")
    return info
