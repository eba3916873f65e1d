"""Takes an engine's steps, asks for drafts on a thread of its own, and scores them."""

import threading
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from time import perf_counter
from typing import Any, Self, get_args

import numpy as np

from ...client import Client, ServerInfo, Step
from ...client.taps import tap_shape
from ...protocol.arguments import whole_number
from ...protocol.info import PREFIX_CACHE
from ..connection import Connection
from ..costs import CostTable
from ..log.file import AcceptanceLog
from ..log.records import Reply, RunRecords, Unasked, shared_length
from ..log.schema import EndReason
from ..tally import Tally
from .backlog import Backlog, Piece, Round

_MAX_ENDED = 16  # finished requests that may keep their taps while they wait for the sidecar

# Waking a thread can cost the waker its core. So while requests are open the thread looks for news by itself,
# and is woken only for a first request, or when this many of one's steps are waiting.
_LOOK_EVERY_SECONDS = 0.01
_WAKE_AT_STEPS = 4


class Shadow:
    """Scores a sidecar's greedy drafts against the tokens that an engine really produced, into `log`.

    A thread of its own talks to the sidecar, so leave `client` alone until `close`. If the sidecar falls
    behind, drafts are dropped and counted; taps never are. With `wait` there is no thread and no dropping:
    `observe` waits for the drafts.
    """

    def __init__(self, client: Client, log: AcceptanceLog, *, wait: bool = False) -> None:
        self._client, self._log, self._wait = client, log, wait
        self.tally = Tally(is_shadow=True)
        self._open: dict[str, Backlog] = {}
        self._begun: dict[str, tuple[Sequence[int], str]] = {}  # prompts and sources, until their first steps
        self._ended: list[Backlog] = []
        self._lock = threading.Lock()  # over both and their backlogs; never held during a call or a copy
        self._has_news, self._alarm = False, threading.Event()
        self._thread: threading.Thread | None = None
        self._is_started = self._is_closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def info(self) -> ServerInfo | None:
        """The handshake, once one has passed the engine's check."""
        return self._connection.info if self._is_started else None

    @property
    def counts(self) -> Counter[str]:
        """The rounds logged so far, by status."""
        return Counter(dict(self.tally.rounds))

    def start(
        self, engine: str, target: str | None = None, check: Callable[[ServerInfo], None] | None = None
    ) -> None:
        """The engine calls this once, with its and its target's names for the log.

        `check` raises ValueError for a drafter that doesn't fit. If the sidecar is up, so does this call.
        """
        if self._is_started:
            raise ValueError("a Shadow serves one engine, and this one has been started")
        self._records = RunRecords(self._log, "shadow", engine, target)
        self._connection = Connection(self._client, check, self._records)
        self._connection.open(self._client.timeout if self._wait else 0)
        self._is_started = True
        if not self._wait:
            self._thread = threading.Thread(target=self._run, name="dspark-shadow", daemon=True)
            self._thread.start()

    def begin(self, request_id: str, prompt: Sequence[int], source: str = "") -> None:
        """Optional, before a request's first step. With the prompt's token ids, lookup is scored too.

        `source` is a label for the log, by which a report groups requests.
        """
        with self._lock:
            if request_id not in self._open:
                self._begun[request_id] = tuple(prompt), source

    def observe(self, steps: Iterable[Step], temperatures: Sequence[float] = ()) -> None:
        """Takes one step of the engine. Each anchor is also the truth that earlier drafts are held to.

        While `info` is None the layers are unknown, so pass None for the taps and the anchor's position.
        `temperatures` are the target's, one for each step, for the log.
        """
        self._check_running()
        info, is_urgent = self.info, False
        for index, step in enumerate(steps):
            if not isinstance(step.request_id, str):
                raise ValueError(f"a request id must be a string, not {step.request_id!r}")
            piece = _copy_piece(step, info) if info and step.taps is not None else None
            with self._lock:
                backlog = self._open.get(step.request_id)
                if backlog is None:
                    temperature = float(temperatures[index]) if len(temperatures) else 0.0
                    begun = self._begun.pop(step.request_id, None) or (None, "")
                    backlog = self._open[step.request_id] = Backlog(step.request_id, temperature, *begun)
                    is_urgent |= len(self._open) == 1
                text = backlog.read_text(step)
                if info and piece:
                    piece.text = text
                    if step.anchor is not None:
                        piece.round = backlog.add_token(piece.stop, int(step.anchor))
                    backlog.add_taps(piece, info.window)
                    is_urgent |= len(backlog.pieces) == _WAKE_AT_STEPS
                elif step.anchor is not None:
                    position = int(step.position) + (0 if step.taps is None else len(step.taps))
                    backlog.add_token(position, int(step.anchor), self._connection.untapped)
        self._announce(is_urgent)

    def finish(self, request_id: str, reason: EndReason, last: tuple[int, int] | None = None) -> None:
        """Ends a request. `last` is the position and id of its last token, if that was not observed."""
        if reason not in get_args(EndReason):
            raise ValueError(f"a request ends by stop, length or aborted, not {reason!r}")
        with self._lock:
            self._begun.pop(request_id, None)
            if (backlog := self._open.pop(request_id, None)) is None:
                return
            if last:
                backlog.add_token(int(last[0]), int(last[1]), Unasked(reason))
            backlog.end = reason
            self._ended.append(backlog)
            if len(self._ended) > _MAX_ENDED:
                backlog.give_up()
        self._announce(is_urgent=False)

    def record_costs(self, costs: CostTable) -> None:
        """Logs what verifying costs this engine, from which a report projects the speed-up."""
        self._check_running()
        self._records.costs(costs)

    def close(self) -> None:
        """Aborts the open requests, and waits until every round is in the log. The client stays open."""
        if not self._is_started or self._is_closed:
            return
        for request_id in list(self._open):
            self.finish(request_id, "aborted")
        self._is_closed = True
        self._announce(is_urgent=True)
        if self._thread:
            self._thread.join()
        self.tally.report()

    def _check_running(self) -> None:
        if not self._is_started or self._is_closed:
            raise ValueError("a Shadow works only between start and close")

    def _announce(self, is_urgent: bool) -> None:
        if self._wait:
            self._catch_up()
            return
        self._has_news = True
        if is_urgent:
            self._alarm.set()

    def _run(self) -> None:
        is_last = False
        while not is_last:
            with self._lock:
                is_idle = not (self._open or self._ended)
            if is_idle:
                self._log.hurry()
            self._alarm.wait(None if is_idle else _LOOK_EVERY_SECONDS)
            self._alarm.clear()
            is_last = self._is_closed
            if self._has_news or is_last:
                self._has_news = False
                self._catch_up()

    def _catch_up(self) -> None:
        if not self._is_closed:
            self._connection.poll()
        while True:
            with self._lock:
                # An id may be in use again, and its new owner's rows must wait for the old one's release.
                firsts = {each.request_id: each for each in (*self._open.values(), *reversed(self._ended))}
                taken = {each.request_id: each.take() for each in firsts.values() if each.pieces}
            if taken:
                self._ask(taken)
            any_done = self._score(firsts.values())
            if not any_done and not taken:
                return

    def _ask(self, taken: dict[str, list[Piece]]) -> None:
        rounds = [pieces[-1].round if pieces[-1].asks else None for pieces in taken.values()]
        outages, started = self._connection.outages, perf_counter()
        try:
            steps = [
                Step(
                    request_id,
                    _join(pieces),
                    pieces[0].position,
                    asked.anchor if asked else None,
                    **(pieces[-1].text or {}),
                )
                for (request_id, pieces), asked in zip(taken.items(), rounds, strict=True)
            ]
            drafts = self._connection.draft(steps)
        except Exception as error:  # the engine can do without drafts, and this thread must go on
            drafts = [outages.failure("shadow mode", error)] * len(rounds)
            outages.follow(drafts)
        if any(rounds):
            self.tally.count_wait(perf_counter() - started)
        batch = len(rounds) - rounds.count(None)
        for asked, draft in zip(rounds, drafts, strict=True):
            if asked:
                asked.batch, asked.reply = batch, draft

    def _score(self, backlogs: Iterable[Backlog]) -> bool:
        """Logs the rounds whose fate is known. Returns whether a request is now done with."""
        any_done = False
        for backlog in backlogs:
            with self._lock:
                settled = list(backlog.settled())
                if end := None if backlog.pieces else backlog.end:
                    self._ended.remove(backlog)
            for scored in settled:
                self._log_round(backlog, *scored)
            if end:
                any_done = True
                self._client.release(backlog.request_id)
                if backlog.last_position >= 0:
                    self._records.end(backlog.request_id, backlog.last_position, end)
        return any_done

    def _log_round(self, backlog: Backlog, settled: Round, reply: Reply, tokens: list[int]) -> None:
        accepted = shared_length(reply.ids, tokens)
        self.tally.count_rounds([reply.status])
        if reply.ids:
            self.tally.count_verified(min(len(reply.ids), len(tokens)), accepted)
        self._records.round(
            backlog.request_id,
            settled.position,
            reply,
            offered=min(len(reply.ids), len(tokens)),
            accepted=accepted,
            tokens=tokens,
            temperature=backlog.temperature,
            source=backlog.source,
            batch=settled.batch,
            rival=backlog.rival(settled, reply, tokens),
        )


def _copy_piece(step: Step, info: ServerInfo) -> Piece:
    """The engine may reuse its buffer at once. Its mistakes are raised here, on its own thread."""
    rows, width = tap_shape(step.taps)
    if width != info.tap_width:
        raise ValueError(f"taps are {width} wide, but the drafter takes rows of {info.tap_width}")
    if (position := whole_number("position", step.position)) < 0:
        raise ValueError(f"position must not be negative, but is {position}")
    is_cached = step.tokens is not None and PREFIX_CACHE in info.features
    stop, tail = position + rows, step.taps if is_cached else step.taps[-info.window :]
    taps = tail.copy() if isinstance(tail, np.ndarray) else tail.detach().to("cpu", copy=True)
    return Piece(stop - len(taps), stop, taps, None)


def _join(pieces: list[Piece]) -> Any:
    parts = [piece.taps for piece in pieces]
    if len(parts) == 1:
        return parts[0]
    if isinstance(parts[0], np.ndarray):
        return np.concatenate(parts)
    import torch

    return torch.cat(parts)
