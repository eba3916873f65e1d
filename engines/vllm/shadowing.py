"""The asking rank in shadow mode. It stands where `Asker` does, proposes nothing and waits for nothing."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from copy import copy
from functools import partial
from typing import Any

import torch

from ...client import Draft, ServerInfo, Step
from ..connection import Outages
from ..log.schema import EndReason
from ..shadow.scoring import Shadow
from .endings import Endings
from .recording import Recording
from .requests import Request
from .rows import Download, Kept, Pass, RowFetcher
from .scopes import Scopes
from .setup import Plan


class Shadower:
    """A pass's rows leave the device in the background, and are looked at in a later call."""

    def __init__(self, shadow: Shadow, plan: Plan, device: torch.device, recording: Recording | None) -> None:
        shadow.start("vllm", plan.name, plan.check)
        self.shadow, self._plan, self._endings = shadow, plan, Endings(plan.max_model_len)
        self.tally, self._fetcher = shadow.tally, RowFetcher(device)
        self._running: set[str] = set()
        self._requests: defaultdict[str, Request] = defaultdict(Request)
        self._scopes, self._recording = Scopes(), recording
        # vLLM's calls, in order: whether each can be dealt with yet, and how.
        self._waiting: deque[tuple[Callable[[], bool], Callable[[], None]]] = deque()
        self._harmless = partial(Outages().harmless, "shadow mode")

    @property
    def info(self) -> ServerInfo | None:
        return self.shadow.info

    def add(self, request: Any) -> None:
        self._running.add(request.req_id)
        # On one card this list is the scheduler's own, and may have grown by the time that it is read.
        request = copy(request)
        request.prefill_token_ids = list(request.prefill_token_ids)
        self._queue(lambda: True, partial(self._add, request))

    def ask(self, target: Pass, count: int) -> dict[int, Draft]:
        with self._harmless():
            info = self.info
            # Before a handshake, one row of one layer brings the positions and tokens.
            order = self._plan.order(info) if info else [0]
            download = self._fetcher.start(target, order, self._plan.rows(info) if info else 1)
            self._queue(download.has_arrived, partial(self._observe, download, info))
        return {}

    def finish(self, request_ids: Iterable[str]) -> None:
        finished = list(request_ids)
        self._running.difference_update(finished)
        self._queue(lambda: True, partial(self._finish, finished))
        if not self._running:  # no later call may come, and an idle engine can afford the wait
            self._drain()

    def close(self) -> None:
        self._drain()
        self.shadow.close()

    def _drain(self) -> None:
        while self._waiting:
            with self._harmless():
                self._waiting.popleft()[1]()

    def _queue(self, is_due: Callable[[], bool], action: Callable[[], None]) -> None:
        self._waiting.append((is_due, action))
        while self._waiting and self._waiting[0][0]():
            with self._harmless():
                self._waiting.popleft()[1]()

    def _add(self, request: Any) -> None:
        self._endings.add(request)
        self.shadow.begin(request.req_id, request.prefill_token_ids)
        scope = self._scopes.of(request) if self._plan.shares_prefixes and self.info else ""
        self._requests[request.req_id] = Request(request, scope=scope)
        if self._recording:
            self._recording.add(request)

    def _finish(self, request_ids: list[str]) -> None:
        for request_id in request_ids:
            self.shadow.finish(request_id, "aborted")  # unless its text was seen to end
            self._requests.pop(request_id, None)
        self._endings.forget(request_ids)
        if self._recording:
            self._recording.finish(request_ids)

    def _observe(self, download: Download, info: ServerInfo | None) -> None:
        has_taps = info is not None
        steps: list[Step] = []
        ends: list[tuple[str, EndReason, tuple[int, int]]] = []
        for kept in download.wait():
            request = self._requests[kept.request_id]
            added = request.advance(kept)
            if self._recording and info:
                self._recording.record(kept, added, info)
            if kept.anchor is None:
                steps += [request.step(kept, None)] if has_taps else []
                continue
            # Where vLLM insists on a verify row, the target now and then agrees with the padding.
            first = kept.stop - (kept.accepted or 0)
            tokens, reason = self._endings.cut(kept.request_id, first, added)
            if reason:
                last = tokens.pop()
                ends.append((kept.request_id, reason, (first + len(tokens), last)))
            steps += map(request.with_tokens, _steps(kept, first, tokens, has_taps))
            if reason and has_taps and request.scope:  # no draft needs these rows, but a later hit may
                stop = first + len(tokens)
                start = stop - 1 if tokens else kept.position
                rows = kept.taps[start - kept.position : stop - kept.position]
                steps.append(request.with_tokens(Step(kept.request_id, rows, start)))
        self.shadow.observe(steps, [self._endings.temperature(step.request_id) for step in steps])
        for end in ends:
            self.shadow.finish(*end)


def _steps(kept: Kept, first: int, tokens: list[int], has_taps: bool) -> Iterator[Step]:
    """A step for each token from position `first` on, with the rows that lead up to it."""
    start = kept.position
    for position, token in enumerate(tokens, first):
        if has_taps and position >= start:
            yield Step(
                kept.request_id, kept.taps[start - kept.position : position - kept.position], start, token
            )
            start = position
        else:
            yield Step(kept.request_id, None, position, token)
