"""The engine's handle on one sidecar, or on several replicas of it."""

import weakref
from collections import Counter
from collections.abc import Iterable, Sequence
from math import inf
from numbers import Real
from time import monotonic
from typing import Any, Self

from ..protocol.arguments import whole_number
from ..protocol.endpoints import DEFAULT_ENDPOINT, parse_endpoint, split_list
from ..protocol.info import ServerInfo
from ..protocol.keys import PathLike, read_client_keys
from ..protocol.statuses import Status
from .dispatcher import Dispatcher
from .drafters import Drafters
from .intake import borrow_taps, copy_in_chunks, read_step
from .jobs import Call, Job
from .links.addresses import LOOKUP_POLL_SECONDS
from .links.dialing import no_address, no_answer
from .prefixes.planner import Planner
from .prefixes.trails import read_secret
from .steps import Draft, Step
from .taps import CHUNK_BYTES, Rows

_MAX_DEPTH = 1 << 16
_READY_POLL = 0.05
_OTHER_REPLICAS_GRACE = 0.1
_FIRST_LOOKUP_SECONDS = 1.0


class Pending:
    """A submitted call. Its deadline runs from `submit`, but a reply in by `collect` still counts."""

    __slots__ = ("_call", "_client")

    def __init__(self, client: "Client", call: Call) -> None:
        self._client, self._call = client, call

    def done(self) -> bool:
        """Whether `collect` would return at once. It never waits."""
        if self._call.remaining:
            _catch_up(self._client._dispatcher, self._call.timeout)
        return not self._call.remaining

    def collect(self) -> list[Draft]:
        """One draft for each step, in order. It waits at most until the call's deadline."""
        self.done()
        return _wait_for(self._client._dispatcher, self._call)


class Client:
    """Asks a sidecar for drafts. A server's or the network's fault becomes a status, never an exception.

    `endpoints` is one endpoint, or several replicas as a list or with commas between them. With
    dns+tcp://NAME:PORT, each address of the name is a replica. `timeout` is each call's deadline in seconds.
    For CURVE, `server_key` names the server's public key file and `client_key` this client's secret one; they
    default to DSPARK_SERVER_KEY and DSPARK_CLIENT_KEY. Requests' windows are kept for resending, up to
    `resend_bytes` for all of them together.

    Any drafter for the same taps and target is used, unless `identity` names one by its identity or its
    fingerprint. Taps reach a server on this host through shared memory, unless `shared_memory` is false.
    Steps with `tokens` share cached rows with this client's other requests, and with clients that have the
    same `cache_secret`, which defaults to DSPARK_CACHE_SECRET. Use a client from one thread at a time.
    """

    def __init__(
        self,
        endpoints: str | Sequence[str] = DEFAULT_ENDPOINT,
        timeout: float = 0.05,
        *,
        server_key: PathLike | None = None,
        client_key: PathLike | None = None,
        resend_bytes: int = 256 << 20,
        identity: str | None = None,
        shared_memory: bool = True,
        cache_secret: str | bytes | None = None,
    ) -> None:
        texts = split_list([endpoints]) if isinstance(endpoints, str) else endpoints
        parsed = list(dict.fromkeys(parse_endpoint(text) for text in texts))
        if not parsed:
            raise ValueError("a client needs at least one endpoint")
        resend_bytes = whole_number("resend_bytes", resend_bytes, 0)
        keys = read_client_keys(server_key, client_key, len(parsed))
        prefixes = Planner(read_secret(cache_secret))
        self._dispatcher = Dispatcher(
            parsed, keys, _seconds(timeout), resend_bytes, Drafters(identity), bool(shared_memory), prefixes
        )
        self._has_waited_for_names = False
        # The garbage collector could finalise the context first, which would wait for the sockets forever.
        weakref.finalize(self, self._dispatcher.close).atexit = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def timeout(self) -> float:
        return self._dispatcher.timeout

    @timeout.setter
    def timeout(self, seconds: float) -> None:
        self._dispatcher.timeout = _seconds(seconds)

    @property
    def info(self) -> ServerInfo | None:
        """The latest handshake. With none yet it tries for one deadline, and is None if that fails."""
        if self._dispatcher.info is None and not self._dispatcher.pool.is_closed:
            self._shake_hands(monotonic(), self.timeout)
        return self._dispatcher.info

    @property
    def counts(self) -> Counter[Status]:
        """How many steps have ended with each status."""
        return self._dispatcher.counts.copy()

    @property
    def open_breakers(self) -> dict[str, bool]:
        """By endpoint, whether calls pass it over after its silence. Any thread may read this."""
        pool = self._dispatcher.pool
        breakers = {str(link.endpoint): link.breaker.is_open for link in pool.links}
        return breakers or {str(name): True for name in pool.endpoints if not pool.is_closed}

    @property
    def restored_rows(self) -> int:
        """How many rows the sidecars' caches have given this client's requests."""
        return self._dispatcher.prefixes.restored_rows

    def wait_ready(self, timeout: float = 30.0) -> ServerInfo:
        """Waits until a server answers. Raises TimeoutError, or ConnectionError if it cannot be used."""
        dispatcher = self._open_dispatcher()
        timeout, started = _seconds(timeout), monotonic()
        dispatcher.drain()
        asked = monotonic()
        for link in dispatcher.links:
            dispatcher.pool.awake[link] = None
            link.probe(asked, min(timeout, max(self.timeout, 1.0)))
        deadline = started + timeout
        while True:
            now = monotonic()
            dispatcher.advance(now, now, max(self.timeout, 1.0))
            heard = [link for link in dispatcher.links if link.heard_at >= asked]
            ready = [link for link in heard if link.session and link.is_usable(now)]
            refusals = [link.refusal[1] for link in heard if link.refusal]
            if ready:
                deadline = min(deadline, now + _OTHER_REPLICAS_GRACE)
            have_all_answered = heard and len(ready) + len(refusals) == len(dispatcher.links)
            if now >= deadline or (have_all_answered and not dispatcher.pool.is_looking):
                break
            dispatcher.wait(min(deadline, now + _READY_POLL))
        if ready and dispatcher.info:
            return dispatcher.info
        if refusals:
            raise ConnectionError(f"cannot use {'; '.join(refusals)}")
        if not dispatcher.links:
            raise TimeoutError(no_address(dispatcher.pool.endpoints))
        raise no_answer(dispatcher.pool.endpoints, timeout)

    def step(
        self,
        steps: Iterable[Step],
        *,
        depth: int | None = None,
        n_out: int | None = None,
        margins: bool = True,
        timeout: float | None = None,
    ) -> list[Draft]:
        """One draft for each step, in order, by the deadline. The taps are copied, and kept on failure."""
        dispatcher = self._open_dispatcher()
        timeout = dispatcher.timeout if timeout is None else _seconds(timeout)
        spent = 0.0
        if dispatcher.drafters.info is None:
            self._shake_hands(started := monotonic(), timeout)
            spent = monotonic() - started
        return _wait_for(dispatcher, self._start(steps, depth, n_out, margins, timeout, spent))

    def submit(
        self,
        steps: Iterable[Step],
        *,
        depth: int | None = None,
        n_out: int | None = None,
        margins: bool = True,
        timeout: float | None = None,
    ) -> Pending:
        """`step` without the wait. Any number may be pending; each request's steps run in order."""
        dispatcher = self._open_dispatcher()
        timeout = dispatcher.timeout if timeout is None else _seconds(timeout)
        return Pending(self, self._start(steps, depth, n_out, margins, timeout, 0.0))

    def release(self, *request_ids: str) -> None:
        """Frees the requests' slots and windows, after their pending steps. It never waits."""
        for request_id in request_ids:
            self._dispatcher.release(request_id)
        _catch_up(self._dispatcher, self.timeout)

    def close(self) -> None:
        """Releases every request."""
        self._dispatcher.close()

    def _open_dispatcher(self) -> Dispatcher:
        if self._dispatcher.pool.is_closed:
            raise ValueError("the client is closed")
        return self._dispatcher

    def _shake_hands(self, started: float, timeout: float) -> None:
        """After the first replica it waits a little for the others, or it would get every early request."""
        dispatcher, deadline = self._dispatcher, started + timeout
        lookups_until = -inf if self._has_waited_for_names else started + _FIRST_LOOKUP_SECONDS
        self._has_waited_for_names = True  # a name server that is down must not cost every call its deadline
        dispatcher.drain()
        while True:
            now = monotonic()
            dispatcher.advance(now, started, timeout)
            is_looking = now < lookups_until and dispatcher.pool.is_looking
            is_greeting = any(link.is_usable(now) and not link.session for link in dispatcher.links)
            if now >= deadline or not (is_looking or is_greeting):
                return
            if dispatcher.info:
                deadline = min(deadline, now + min(timeout / 4, _OTHER_REPLICAS_GRACE))
            dispatcher.wait(min(deadline, now + LOOKUP_POLL_SECONDS) if is_looking else deadline)

    def _start(
        self,
        steps: Iterable[Step],
        depth: int | None,
        n_out: int | None,
        margins: bool,
        timeout: float,
        spent: float,
    ) -> Call:
        """`spent` seconds of the deadline went on a handshake."""
        dispatcher = self._dispatcher
        dispatcher.drain()
        if depth is not None or n_out is not None:
            depth, n_out = _lengths(depth, n_out, dispatcher.drafters)
        if isinstance(steps, Step):
            raise ValueError("pass a list of steps, even for one")
        call = Call(timeout, depth, n_out, bool(margins), [])
        ready, borrowed, prompts = self._read(steps, call)
        # The clock starts after the taps are read, which for a device tensor includes waiting for the target.
        dispatcher.drain()
        now = monotonic()
        call.remaining = len(ready) + len(prompts)
        call.started, call.drafts = now - spent, [None] * call.remaining
        call.deadline = inf if prompts else call.started + timeout
        if prompts:
            dispatcher.prefixes.is_copying = any(job.trail is not None for _, job, _ in prompts)
        try:
            try:
                dispatcher.enqueue(ready, now)
                dispatcher.advance(now, call.started, timeout)
            finally:
                for rows in borrowed:  # only now, so that the server is drafting meanwhile
                    rows.own()
            for request_id, job, taps in prompts:
                self._add_prompt(request_id, job, taps)
        finally:
            if prompts:
                call.deadline, dispatcher.prefixes.is_copying = monotonic() - spent + timeout, False
        if prompts and dispatcher.prefixes.is_used:
            _catch_up(dispatcher, timeout)  # for the steps that were held back meanwhile
        return call

    def _read(
        self, steps: Iterable[Step], call: Call
    ) -> tuple[list[tuple[str, Job]], list[Rows], list[tuple[str, Job, Any]]]:
        """Checks every step. Returns the jobs that can go, their borrowed rows, and those left for last."""
        dispatcher, ready, prompts = self._dispatcher, [], []
        info, prefixes = dispatcher.drafters.info, dispatcher.prefixes
        width, window = info.tap_width if info else None, dispatcher.drafters.window
        can_wait = type(steps) in (list, tuple)  # a generator may fill one buffer again and again
        borrowed: list[Rows] = []
        prompted: set[str] = set()
        for index, step in enumerate(steps):
            job = read_step(step, call, index, width, window)
            if info is None:
                job.keep_last(dispatcher.share)
            has_older_rows = False
            if step.tokens is not None or prefixes.is_used:
                prefixes.read(step, job)
                has_older_rows = self._has_older_rows(job, step.taps)
            if can_wait and (job.nbytes > CHUNK_BYTES or has_older_rows or step.request_id in prompted):
                prompted.add(step.request_id)
                prompts.append((step.request_id, job, step.taps))
                continue
            borrow_taps(job, step.taps, borrowed)
            ready.append((step.request_id, job))
            if borrowed and not can_wait:
                borrowed.pop().own()
            for _ in dispatcher.keep_older_rows(job, step.taps) if has_older_rows else ():
                pass
        return ready, borrowed, prompts

    def _add_prompt(self, request_id: str, job: Job, taps: Any) -> None:
        """Other steps' replies are seen to while it is copied."""
        dispatcher, timeout = self._dispatcher, job.call.timeout
        if dispatcher.info is None:
            job.keep_last(dispatcher.share)
        for _ in copy_in_chunks(job, taps):
            if dispatcher.drain():
                _catch_up(dispatcher, timeout)
        dispatcher.enqueue([(request_id, job)], monotonic())
        _catch_up(dispatcher, timeout)
        for _ in dispatcher.keep_older_rows(job, taps) if self._has_older_rows(job, taps) else ():
            if dispatcher.drain():
                _catch_up(dispatcher, timeout)

    def _has_older_rows(self, job: Job, taps: Any) -> bool:
        """Whether the step has rows that its window leaves out, and that a later request could restore."""
        drafters = self._dispatcher.drafters
        return job.trail is not None and drafters.has_cache and len(taps) > drafters.window


def _catch_up(dispatcher: Dispatcher, timeout: float) -> None:
    dispatcher.drain()
    now = monotonic()
    dispatcher.advance(now, now, timeout)


def _wait_for(dispatcher: Dispatcher, call: Call) -> list[Draft]:
    while call.remaining:
        dispatcher.wait(call.deadline)
        if call.remaining:
            _catch_up(dispatcher, call.timeout)
    return call.drafts


def _seconds(value: Any) -> float:
    if not isinstance(value, Real) or not 0 < float(value) < inf:
        raise ValueError(f"a timeout must be a positive number of seconds, not {value!r}")
    return float(value)


def _lengths(depth: Any, n_out: Any, drafters: Drafters) -> tuple[int | None, int | None]:
    depth = None if depth is None else whole_number("depth", depth, 1, _MAX_DEPTH)
    most = depth or _MAX_DEPTH
    if drafters.info:
        most = depth - drafters.least_first_draft_row if depth else drafters.most_drafts
    if n_out is not None and not 0 < (n_out := whole_number("n_out", n_out)) <= most:
        raise ValueError(f"n_out must be from 1 to the block's {most} drafts, not {n_out}")
    return depth, n_out
