"""Checks a step's entries and books them into the windows. What the drafter must then do is a task."""

import logging
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from ..protocol.info import PREFIX_CACHE, ServerInfo
from ..protocol.messages import Entry, Result
from ..protocol.statuses import OK, PARTIAL, Status
from ..protocol.window import held_after
from .faults import Refusal
from .sessions import QueuedStep, Request, Session, Sessions
from .tasks import Task
from .validation import check_keys, check_ranges, read_sampling, read_taps

if TYPE_CHECKING:
    from .rounds import Rounds

log = logging.getLogger("dspark.server")


class Admission:
    """`tasks` holds at most one for each slot. `make_way(slot)` must finish that slot's task."""

    def __init__(
        self,
        rounds: "Rounds",
        info: ServerInfo,
        sessions: Sessions,
        tasks: dict[int, Task],
        make_way: Callable[[int], None],
    ) -> None:
        self._info, self._sessions, self._tasks, self._make_way = info, sessions, tasks, make_way
        self._rounds, self._has_cache = rounds, PREFIX_CACHE in info.features

    def admit(self, session: Session, step: QueuedStep, now: float) -> None:
        header, info, tasks, requests = step.header, self._info, self._tasks, session.requests
        for name in header.release or ():
            self._sessions.release(session, name)
        if not header.entries:
            return
        if header.release:  # now, since an entry may be written at once, or take a slot that is still full
            self._rounds.free_pages(tasks)
        depth, window, shared, row = header.depth or info.block_size, info.window, step.shared, 0
        is_served = depth in info.depths and (header.n_out or 0) <= depth - info.first_draft_row
        for index, entry in enumerate(header.entries):
            rows, position, anchor, keys = entry.rows, entry.position, entry.anchor, entry.keys
            row += rows
            try:
                sampling = None if entry.seed is None else read_sampling(entry)
                check_ranges(entry, info)
                if shared is None:
                    bits, row = read_taps(entry, step.frames[index], info), rows
                else:
                    bits = shared  # not scanned: its client has done so, and could change it anyway
                if keys is not None or entry.store:
                    check_keys(entry)
                    keys = keys if self._has_cache else None
                    if entry.store:
                        if keys and rows:
                            self._rounds.store(step, entry, bits[row - rows : row])
                        step.results.append(Result(OK, None, (position, position + rows)))
                        continue
                request = requests.get(entry.request)
                if request is None or request.slot in tasks:
                    request = self._find(session, entry, now)
                before, is_written = range(0) if entry.open else request.held, False
                if keys:
                    before, is_written = self._use_cache(
                        session, request.slot, step, entry, before, bits[row - rows : row]
                    )
            except Refusal as refusal:
                log.debug("session %d: request %r: %s", session.number, entry.request, refusal.detail)
                step.results.append(Result(refusal.status, refusal.detail))
                continue
            held = request.held = held_after(before, position, rows, window)
            request.used_at, start, stop = now, held.start, held.stop
            result = Result(OK, None, (start, stop))
            if anchor is not None and not is_served:
                result.status, anchor = Status.UNSUPPORTED_DEPTH, None
                result.detail = (
                    f"the captured depths are {list(info.depths)}, and n_out cannot exceed a block's drafts"
                )
            elif anchor is not None and start and (stop - start < window or info.window_is_limit):
                result.status = PARTIAL
            resets, rows = not before.start < position <= before.stop, rows if rows < window else window
            if is_written:
                resets, rows = False, 0
            tasks[request.slot] = Task(
                session,
                request,
                step,
                result,
                resets,
                bits,
                entry.dtype,
                row - rows,
                rows,
                stop,
                anchor,
                sampling,
                keys,
            )
            step.results.append(result)
            step.unfinished += 1

    def _use_cache(
        self, session: Session, slot: int, step: QueuedStep, entry: Entry, before: range, bits: np.ndarray
    ) -> tuple[range, bool]:
        """Returns the window that the entry is applied to, and whether its rows are in the slot already."""
        rounds = self._rounds
        rounds.cache.is_used = True
        try:
            if entry.open and entry.restore and entry.position:
                before = rounds.restore(step, entry, slot)
            if is_long := entry.rows > rounds.cache.keepable:
                rounds.free_pages(self._tasks)  # of a dead engine's requests, which opening this one ended
                rounds.insert_long(step, entry, slot, bits, not before.start < entry.position <= before.stop)
        except Refusal:
            rounds.cache.forget(slot)
            self._sessions.release(session, entry.request)
            raise
        return before, is_long

    def _find(self, session: Session, entry: Entry, now: float) -> Request:
        """The entry's request, with a slot that has no task. Running one can close a request."""
        while True:
            request = session.requests.get(entry.request)
            if request is None:
                if not entry.open:
                    detail = "the request was never opened, was released or expired"
                    raise Refusal(Status.UNKNOWN_REQUEST, detail)
                request = self._sessions.open_request(session, entry.request, now)
            if request.slot not in self._tasks:
                return request
            self._make_way(request.slot)
