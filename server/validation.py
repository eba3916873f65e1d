"""Checks what clients send against its types and the limits. Nothing changes state before that.

Of two faults in one message the first found gives the status, so the order of these checks shows on the wire.
"""

from typing import Any

import numpy as np

from ..protocol.arguments import MAX_TOP_K, DraftSampling
from ..protocol.info import Limits, ServerInfo
from ..protocol.memory import ALIGNMENT, Channel
from ..protocol.messages import KEY_BYTES, VERSION, Entry, Header, HelloHeader, StepHeader, decode_as, read_as
from ..protocol.statuses import Status
from ..protocol.taps import TAP_FORMATS
from .faults import Refusal

_HEADER_FIELDS = frozenset(StepHeader.__struct_fields__)
_HELLO_FIELDS = _HEADER_FIELDS.union(HelloHeader.__struct_fields__)
_ENTRY_FIELDS = frozenset(Entry.__struct_fields__)


def read_sound_step(frame: Any, frames: int, size: int, limits: Limits) -> StepHeader | None:
    """The usual message, in one pass. None leaves it to the checks below, which say what is wrong."""
    try:
        step = decode_as(StepHeader, frame)
        entries, names = step.entries or (), step.release or ()
        for name in names:
            _read_name(name, limits)
        for entry in entries:
            if 4 * len(entry.request) > limits.max_request_bytes:  # no character takes more
                _read_name(entry.request, limits)
            if entry.temperature is not None or entry.seed is not None or entry.top_k is not None:
                _check_sampling(entry)
    except (ValueError, Refusal):
        return None
    fits = size <= limits.max_message_bytes and max(len(entries), len(names)) <= limits.max_entries
    has_frames = frames == (len(entries) if step.offset is None else 0)
    return step if fits and has_frames and step.v == VERSION and step.op == "step" else None


def read_header(fields: dict[str, Any], frames: int, size: int, limits: Limits) -> Header:
    """Like `read_step`, it raises ValueError for what is malformed, and a Refusal for any other fault."""
    if type(fields.get("v")) is not int or fields["v"] != VERSION:
        raise Refusal(Status.UNSUPPORTED_VERSION, f"this server speaks version {VERSION}")
    unknown = _pop_unknown(fields, _HELLO_FIELDS if fields.get("op") == "hello" else _HEADER_FIELDS)
    header = read_as(Header, fields)
    if size > limits.max_message_bytes or frames > limits.max_entries:
        detail = f"a message has at most {limits.max_message_bytes} bytes and {limits.max_entries} tap frames"
        raise Refusal(Status.TOO_LARGE, detail)
    _check_nesting(unknown, limits.max_nesting - 1)
    return header


def read_step(fields: dict[str, Any], frames: int, limits: Limits) -> StepHeader:
    entries, names = fields.pop("entries", None), fields.pop("release", None)
    entries, names = [] if entries is None else entries, [] if names is None else names
    if type(entries) is not list or type(names) is not list:
        raise ValueError("entries and release must be arrays")
    if len(entries) > limits.max_entries or len(names) > limits.max_entries:
        raise Refusal(Status.TOO_LARGE, f"a message holds at most {limits.max_entries} entries and releases")
    if frames != (len(entries) if fields.get("offset") is None else 0):
        raise ValueError(f"{len(entries)} entries came with {frames} tap frames")
    step = read_as(StepHeader, fields)
    step.release = [_read_name(name, limits) for name in names]
    step.entries = [_read_entry(entry, limits) for entry in entries]
    return step


def read_sampling(entry: Any) -> DraftSampling:
    """Of an Entry that has a seed, and so a temperature."""
    try:
        top_k = MAX_TOP_K if entry.top_k is None else entry.top_k
        return DraftSampling(temperature=entry.temperature, seed=entry.seed, top_k=top_k)
    except ValueError:
        detail = f"temperature runs from 0, seed from 0 to 2^63 - 1, and top_k from 1 to {MAX_TOP_K}"
        raise Refusal(Status.OUT_OF_RANGE, detail) from None


def check_ranges(entry: Entry, info: ServerInfo) -> None:
    if entry.anchor is not None and not 0 <= entry.anchor < info.vocab_size:
        raise Refusal(Status.OUT_OF_RANGE, f"token ids run from 0 to {info.vocab_size - 1}")
    if not 0 <= entry.rows <= info.limits.max_rows:
        raise Refusal(Status.OUT_OF_RANGE, f"an entry has from 0 to {info.limits.max_rows} rows")
    if entry.position < 0 or entry.position + entry.rows + (entry.anchor is not None) > info.max_model_len:
        raise Refusal(Status.OUT_OF_RANGE, f"positions run from 0 to {info.max_model_len - 1}")


def check_keys(entry: Entry) -> None:
    if len(entry.keys or b"") != (entry.rows + 1) * KEY_BYTES:
        raise Refusal(Status.OUT_OF_RANGE, f"keys must be rows + 1 hashes of {KEY_BYTES} bytes")
    if entry.store and (entry.open or entry.anchor is not None):
        raise Refusal(Status.OUT_OF_RANGE, "an entry that stores rows has no request to open or to draft for")


def read_taps(entry: Entry, frame: Any, info: ServerInfo) -> np.ndarray:
    """The entry's rows, as [rows, width] bits."""
    format, width = TAP_FORMATS.get(entry.dtype), info.tap_width
    if format is None:
        raise Refusal(Status.BAD_TAPS, f"dtype must be one of {', '.join(TAP_FORMATS)}")
    if len(frame) != entry.rows * width * format.itemsize:
        raise Refusal(Status.BAD_TAPS, f"{len(frame)} bytes are not {entry.rows} rows of {width} values")
    bits = np.ndarray((entry.rows, width), format.bits, frame if entry.rows else None)
    flags = bits.flags
    if not flags.aligned or not flags.writeable:  # small frames sit anywhere in libzmq's read buffer
        bits = bits.copy()
    if not format.all_finite(bits):
        raise Refusal(Status.BAD_TAPS, "the taps hold NaN or infinity")
    return bits


def read_shared_rows(channel: Channel | None, header: StepHeader, width: int) -> np.ndarray:
    """The rows of all of a step's entries, as bits. Raises ValueError unless they lie within the memory."""
    entries, offset, rows = header.entries, header.offset or 0, 0
    if channel is None or not entries or not (format := TAP_FORMATS.get(dtype := entries[0].dtype)):
        raise ValueError("an offset needs shared memory, and entries of a known dtype")
    for entry in entries:
        if entry.rows < 0 or entry.dtype != dtype:
            raise ValueError("entries in shared memory need one dtype, and no negative rows")
        rows += entry.rows
    if offset % ALIGNMENT or offset + rows * width * format.itemsize > len(channel.memory):
        raise ValueError(f"the rows must lie within the shared memory, at a multiple of {ALIGNMENT}")
    return np.ndarray((rows, width), format.bits, channel.memory, offset)


def _read_entry(fields: Any, limits: Limits) -> Entry:
    if type(fields) is not dict:
        raise ValueError("an entry must be a map")
    _read_name(fields.get("request"), limits)
    unknown = _pop_unknown(fields, _ENTRY_FIELDS)
    entry = read_as(Entry, fields)
    _check_sampling(entry)
    _check_nesting(unknown, limits.max_nesting - 3)
    return entry


def _check_sampling(entry: Entry) -> None:
    is_greedy = entry.temperature is None and entry.seed is None and entry.top_k is None
    if not is_greedy and (entry.temperature is None or entry.seed is None):
        raise ValueError("sampling needs both a temperature and a seed")


def _read_name(name: Any, limits: Limits) -> str:
    if type(name) is not str:
        raise ValueError("a request's name must be a string")
    if len(name.encode()) > limits.max_request_bytes:
        raise Refusal(Status.TOO_LARGE, f"a request's name has at most {limits.max_request_bytes} bytes")
    return name


def _pop_unknown(fields: dict[str, Any], known: frozenset[str]) -> list[Any]:
    return [fields.pop(name) for name in fields.keys() - known]


def _check_nesting(level: list[Any], allowed: int) -> None:
    """Known fields have fixed shapes, so only unknown ones' values need the walk."""
    for _ in range(allowed):
        level = [
            inner
            for value in level
            if type(value) in (list, dict)
            for inner in (value.values() if type(value) is dict else value)
        ]
    if any(type(value) in (list, dict) for value in level):
        raise Refusal(Status.TOO_LARGE, "containers nest deeper than max_nesting")
