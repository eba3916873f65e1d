"""Moves a request without costing it a round: its replica drafts on until the next one has the window."""

from collections.abc import Callable
from math import inf
from typing import Any

from msgspec import Struct

from ..protocol.messages import KEY_BYTES, Entry, Result
from .jobs import Request
from .links.link import Link
from .links.messages import Message
from .taps import Rows

_LAGGING_STEPS = 3  # whose rows a request's first step on its new replica may bring along


class Handover(Struct, eq=False):
    request: Request
    target: Link
    session: bytes | None  # the target's
    name: str  # the request's, there
    epoch: int  # of its history; in another, the rows that were sent may be void
    held: range | None = None  # what the target has acknowledged
    sent_stop: int | None = None  # of the piece in flight


class Handovers:
    """`switch` is called once a target lacks no more rows than a step can carry."""

    def __init__(self, switch: Callable[[Handover], None]) -> None:
        self.by_request: dict[Request, Handover] = {}
        self._switch = switch

    def begin(self, request: Request, target: Link, name: str) -> None:
        target.requests += 1
        self.by_request[request] = Handover(request, target, target.session, name, request.history.epoch)

    def cancel(self, request: Request) -> None:
        if handover := self.by_request.pop(request, None):
            target = handover.target
            target.requests -= 1
            if target.session == handover.session:
                target.releases.append(handover.name)

    def settle(self, now: float) -> None:
        """Before a call's steps leave: ends those that are complete, or in vain."""
        for request, handover in list(self.by_request.items()):
            held, info = handover.held, handover.target.info
            assert info
            if not _is_sound(handover, now):
                self.cancel(request)
            elif held is not None and handover.sent_stop is None and request.sent is None:
                lag = request.history.held.stop - held.stop
                if lag <= _LAGGING_STEPS * (info.block_size + 1):
                    del self.by_request[request]
                    self._switch(handover)

    def send(self, now: float, timeout: float) -> None:
        """Behind a call's steps: a piece to each target that has room for one."""
        waiting: dict[Link, list[Handover]] = {}
        for request, handover in self.by_request.items():
            is_behind = handover.held is None or handover.held.stop < request.history.held.stop
            if is_behind and handover.sent_stop is None and _is_sound(handover, now):
                waiting.setdefault(handover.target, []).append(handover)
        for link, handovers in waiting.items():
            if not link.has_piece_in_flight() and 2 * len(link.in_flight) < link.limits.max_queue:
                _send_piece(link, handovers, now, timeout)

    def on_results(self, message: Message, results: list[Any], now: float) -> None:
        for handover, result in zip(message.entries, results, strict=True):
            if self._is_current(handover):
                held = result.held if isinstance(result, Result) else None
                if held and 0 <= held[0] <= held[1] == handover.sent_stop:
                    handover.held, handover.sent_stop = range(*held), None
                else:  # full, as a rule; whatever it is, the next try is elsewhere or later
                    handover.target.pace.note_full(now)
                    self.cancel(handover.request)

    def on_loss(self, message: Message) -> None:
        """A piece that is sent twice can shorten a window, so these begin again."""
        for handover in message.entries:
            if self._is_current(handover):
                self.cancel(handover.request)

    def _is_current(self, handover: Handover) -> bool:
        return self.by_request.get(handover.request) is handover


def _is_sound(handover: Handover, now: float) -> bool:
    history, target, held = handover.request.history, handover.target, handover.held
    assert target.info
    stop = handover.sent_stop if handover.sent_stop is not None else inf if held is None else held.stop
    follows_on = history.epoch == handover.epoch and history.oldest() <= stop
    fits = history.held.stop < target.info.max_model_len
    return follows_on and fits and target.session == handover.session and target.takes_requests(now)


def _send_piece(link: Link, handovers: list[Handover], now: float, timeout: float) -> None:
    info, limits = link.info, link.limits
    assert info
    most = min(limits.max_frame_bytes, limits.max_message_bytes - limits.max_header_bytes)
    # A piece must outrun the steps that lengthen the window meanwhile.
    size = min(most, max(link.pace.piece_bytes, 2 * (info.block_size + 1) * 4 * info.tap_width))
    rows_left = min(limits.max_rows, max(1, limits.max_header_bytes // 4 // KEY_BYTES))
    entries: list[Entry] = []
    rows, spent = [], 0
    for handover in handovers[: limits.max_entries]:
        if entries and (rows_left < 1 or size - spent < 4 * info.tap_width):
            break
        entry, parts = _next_entry(handover, info.window, rows_left, size - spent)
        entries.append(entry)
        rows.append(parts)
        spent, rows_left = spent + sum(part.bits.nbytes for part in parts), rows_left - entry.rows
    header = link.new_step()
    header.entries = entries
    message = Message(now, timeout, handovers[: len(entries)], is_heavy=True, is_handover=True)
    message.piece_bytes = max(1, spent)
    link.send_entries(header, message, rows, spent, inf)


def _next_entry(handover: Handover, window: int, max_rows: int, max_bytes: int) -> tuple[Entry, list[Rows]]:
    request, link, held = handover.request, handover.target, handover.held
    history, trail = request.history, request.trail
    start = max(history.oldest(), history.held.stop - window) if held is None else held.stop
    parts = history.piece(start, max_rows, max_bytes) if start < history.held.stop else []
    stop = handover.sent_stop = parts[-1].stop if parts else start
    entry = Entry(handover.name, start, stop - start, parts[0].format.name if parts else "float32")
    entry.open = held is None or None
    if trail is not None and link.has_cache and start >= request.keyed_from:
        entry.keys = trail.keys(start, stop)
        link.routes.note(start, entry.keys)
        if entry.open and start and history.held.stop - start < window:
            entry.restore = True
    return entry, parts
