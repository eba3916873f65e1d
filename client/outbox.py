"""Packs what a server lacks into messages."""

from typing import Any

from ..protocol.info import ServerInfo
from ..protocol.messages import Entry
from .jobs import Call, Request, SentEntry
from .link import Link, Message


def send_missing_rows(link: Link, requests: list[Request], info: ServerInfo) -> None:
    """Ordinary steps leave first and together. Prompts and backlogs follow, one piece at a time."""
    step_rows = info.block_size + 1
    behind = []
    parcel = None
    for request in requests:
        start = request.history.first_missing()
        if request.history.held.stop - start > step_rows and not request.lacks_slot:
            behind.append((request, start))
            continue
        call = request.jobs[0].call
        if parcel and (parcel.call is not call or not parcel.has_room(4 * info.tap_width * step_rows)):
            parcel.send()
            parcel = None
        if parcel is None:
            if len(link.in_flight) >= link.limits.max_queue:
                return
            parcel = _Parcel(link, call)
        parcel.add(request, start, link.limits.max_message_bytes)
    if parcel:
        parcel.send()
    if not behind or len(link.in_flight) >= link.limits.max_queue:
        return
    if not any(message.piece_bytes for message in link.in_flight.values()):
        _send_piece(link, behind, step_rows, info.tap_width)


def _send_piece(link: Link, behind: list[tuple[Request, int]], step_rows: int, width: int) -> None:
    first = behind[0][0].jobs[0]
    parcel = _Parcel(link, first.call)
    budget = max(link.piece_bytes, step_rows * width * first.rows.format.itemsize)
    for request, start in behind:
        if parcel.entries and (parcel.bytes >= budget or not parcel.has_room(4 * width)):
            break
        if request.jobs[0].call is parcel.call:
            parcel.add(request, start, budget - parcel.bytes)
    parcel.send(is_piece=True, is_heavy=sum(entry.rows for entry in parcel.entries) > step_rows)


class _Parcel:
    """One step message in the making. Its entries belong to one call, whose options it carries."""

    __slots__ = ("_frames", "_link", "_room", "_sent", "bytes", "call", "entries")

    def __init__(self, link: Link, call: Call) -> None:
        self.call = call
        self.entries: list[Entry] = []
        self.bytes = 0
        self._link = link
        self._room = link.limits.max_message_bytes - link.limits.max_header_bytes
        self._frames: list[Any] = []
        self._sent: list[SentEntry] = []

    def has_room(self, size: int) -> bool:
        return len(self.entries) < self._link.limits.max_entries and self.bytes + size <= self._room

    def add(self, request: Request, start: int, max_bytes: int) -> None:
        history, job, limits = request.history, request.jobs[0], self._link.limits
        entry = Entry(request.name, start, 0, job.rows.format.name)
        if start == history.held.stop or request.lacks_slot:
            self._frames.append(b"")
        else:
            max_bytes = min(max_bytes, limits.max_frame_bytes, self._room - self.bytes)
            rows = history.piece(start, limits.max_rows, max_bytes)
            entry.rows, entry.dtype = rows.stop - start, rows.format.name
            self._frames.append(rows.frame)
            self.bytes += rows.bits.nbytes
        stop = start + entry.rows
        job.is_asked = stop == history.held.stop
        if job.is_asked and job.anchor is not None:
            entry.anchor = job.anchor
            if sampling := job.sampling:
                entry.temperature = float(sampling.temperature)
                entry.seed, entry.top_k = int(sampling.seed), int(sampling.top_k)
        if history.confirmed is None:
            entry.open = True
        request.sent = SentEntry(request, history.epoch, stop, job, job.is_asked)
        self.entries.append(entry)
        self._sent.append(request.sent)

    def send(self, *, is_piece: bool = False, is_heavy: bool = False) -> None:
        call, link = self.call, self._link
        message = Message(max(call.started, link.heard_at), call.timeout, self._sent)
        if is_piece:
            message.piece_bytes, message.is_heavy = self.bytes, is_heavy
        header = link.new_step()
        header.entries, header.depth, header.n_out = self.entries, call.depth, call.n_out
        header.margins = None if call.margins else False
        link.send_step(header, message, self._frames)
