"""Packs what a server lacks into messages."""

from operator import attrgetter

from ..protocol.info import ServerInfo, served_depth
from ..protocol.messages import KEY_BYTES, Entry
from .jobs import Call, Request, SentEntry
from .links.link import Link
from .links.messages import Message
from .links.routes import landmark
from .taps import Rows

_MISSED_STEPS = 4  # whose rows still make an ordinary step, where the link is known not to be the trouble


def send_missing_rows(link: Link, requests: list[Request], now: float) -> None:
    """Ordinary steps leave first and together. Prompts and backlogs follow, one piece at a time."""
    info, is_loaded = link.info, now < link.pace.loaded_until
    assert info
    step_rows = (info.block_size + 1) * (_MISSED_STEPS if is_loaded or link.staging else 1)
    if is_loaded:  # a call's first message may take all of the server's time
        requests.sort(key=attrgetter("drafted_at"))
    behind = []
    parcel = None
    row_bytes, most_bytes = 4 * info.tap_width, info.limits.max_message_bytes
    for request in requests:
        history, job = request.history, request.jobs[0]
        start = history.first_missing(info.window)
        rows = 0 if request.lacks_slot else history.held.stop - start
        if rows > step_rows and rows - request.lag > step_rows:
            job.is_behind, job.is_asked = True, False
            behind.append((request, start))
            continue
        if parcel and (parcel.call is not job.call or not parcel.has_room(rows * row_bytes)):
            parcel.send(now)
            parcel = None
        if parcel is None:
            if len(link.in_flight) >= info.limits.max_queue:
                return
            parcel = _Parcel(link, info, job.call)
        parcel.add(request, start, most_bytes)
    if parcel:
        parcel.send(now)
    if behind and len(link.in_flight) < info.limits.max_queue and not link.has_piece_in_flight():
        _send_piece(link, info, behind, now)


def _send_piece(link: Link, info: ServerInfo, behind: list[tuple[Request, int]], now: float) -> None:
    first, step_rows = behind[0][0].jobs[0], info.block_size + 1
    parcel = _Parcel(link, info, first.call)
    budget = max(link.pace.piece_bytes, step_rows * info.tap_width * first.format.itemsize)
    for request, start in behind:
        if parcel.entries and (parcel.bytes >= budget or not parcel.has_room(4 * info.tap_width)):
            break
        if request.jobs[0].call is parcel.call:
            parcel.add(request, start, budget - parcel.bytes)
    parcel.send(now, is_piece=True, is_heavy=sum(entry.rows for entry in parcel.entries) > step_rows)


class _Parcel:
    """One step message in the making. Its entries belong to one call, whose options it carries."""

    __slots__ = (
        "_info",
        "_keys_left",
        "_limits",
        "_link",
        "_room",
        "_rows",
        "_sent",
        "bytes",
        "call",
        "entries",
    )

    def __init__(self, link: Link, info: ServerInfo, call: Call) -> None:
        self.call = call
        self.entries: list[Entry] = []
        self.bytes = 0
        self._link, self._info, self._limits = link, info, info.limits
        self._room = info.limits.max_message_bytes - info.limits.max_header_bytes
        self._keys_left = max(2, info.limits.max_header_bytes // 2 // KEY_BYTES)
        self._rows: list[list[Rows]] = []
        self._sent: list[SentEntry] = []

    def has_room(self, size: int) -> bool:
        return (
            len(self.entries) < self._limits.max_entries
            and self.bytes + size <= self._room
            and self._keys_left > 1
        )

    def add(self, request: Request, start: int, max_bytes: int) -> None:
        history, job, limits = request.history, request.jobs[0], self._limits
        has_keys = request.trail is not None and self._link.has_cache and start >= request.keyed_from
        if start == history.held.stop or request.lacks_slot:
            parts, stop, format = [], start, job.format
        else:
            max_bytes = min(max_bytes, limits.max_frame_bytes, self._room - self.bytes)
            max_rows = min(limits.max_rows, self._keys_left - 1) if has_keys else limits.max_rows
            parts = history.piece(start, max_rows, max_bytes)
            stop, format = parts[-1].stop, parts[-1].format
            self.bytes += (stop - start) * job.width * format.itemsize
        entry = Entry(request.name, start, stop - start, format.name)
        is_asked = job.is_asked = stop == history.held.stop
        if is_asked and job.anchor is not None:
            entry.anchor = job.anchor
            if sampling := job.sampling:
                entry.temperature = float(sampling.temperature)
                entry.seed, entry.top_k = int(sampling.seed), int(sampling.top_k)
        if history.confirmed is None:
            entry.open = True
        sent = request.sent = SentEntry(request, history.epoch, stop, job, is_asked)
        if has_keys:
            self._add_keys(request, entry, sent)
        self.entries.append(entry)
        self._rows.append(parts)
        self._sent.append(sent)

    def _add_keys(self, request: Request, entry: Entry, sent: SentEntry) -> None:
        trail, link, position = request.trail, self._link, entry.position
        assert trail is not None
        entry.keys, trail.link = trail.keys(position, sent.stop), link
        self._keys_left -= entry.rows + 1
        link.routes.note(position, entry.keys)
        if entry.open and position and len(request.history.held) < self._info.window:
            entry.restore, sent.restores_below = True, position
            sent.landmark = trail.key(landmark(position))

    def send(self, now: float, *, is_piece: bool = False, is_heavy: bool = False) -> None:
        call, info = self.call, self._info
        message = Message(now, call.timeout, self._sent)
        if is_piece:
            message.piece_bytes, message.is_heavy = self.bytes, is_heavy
        header, depth = self._link.new_step(), call.depth or served_depth(info)
        header.entries, header.depth = (
            self.entries,
            call.depth or (depth if depth != info.block_size else None),
        )
        # Another replica's block may be longer than this one's.
        message.drafts = max(1, min(call.n_out or depth, depth - info.first_draft_row))
        header.n_out = call.n_out and message.drafts
        header.margins = None if call.margins else False
        self._link.send_entries(header, message, self._rows, self.bytes, call.deadline)
