"""Reads what clients send. Nothing changes state until it has passed through here."""

from dataclasses import dataclass
from math import inf
from typing import TYPE_CHECKING, Any

import numpy as np

from ..protocol.arguments import MAX_SEED, MAX_TOP_K
from ..protocol.info import Limits, ServerInfo
from ..protocol.statuses import Status
from ..protocol.taps import TAP_FORMATS, TapFormat

if TYPE_CHECKING:
    import zmq

_HEADER_FIELDS = frozenset(("v", "op", "id", "session", "entries", "release", "depth", "n_out", "margins"))
_ENTRY_FIELDS = frozenset(("request", "position", "rows", "dtype", "anchor", "open"))
_SAMPLED_ENTRY_FIELDS = _ENTRY_FIELDS | {"temperature", "seed", "top_k"}


class Refusal(Exception):
    """Why a message, or one entry, changes nothing. The detail never quotes what the client sent."""

    def __init__(self, status: Status, detail: str) -> None:
        self.status, self.detail = status, detail


@dataclass(slots=True)
class Entry:
    request: str
    position: int
    rows: int
    dtype: str
    anchor: int | None
    opens: bool
    frame: "zmq.Frame"
    sampling: dict[str, Any] | None = None  # temperature, seed and top_k


@dataclass(slots=True)
class StepMessage:
    peer: Any
    id: int
    received_at: float
    size: int
    entries: list[Entry]
    releases: list[str]
    depth: int | None
    n_out: int | None
    margins: bool
    results: list[dict[str, Any]]
    drafter_seconds: float = 0.0


def check_nesting(fields: dict[str, Any], known: frozenset[str], allowed: int) -> None:
    """Known fields have fixed shapes, so only unknown ones need the walk."""
    level = [value for name, value in fields.items() if name not in known]
    for _ in range(allowed):
        level = [
            inner
            for value in level
            if type(value) in (list, dict)
            for inner in (value.values() if type(value) is dict else value)
        ]
    if any(type(value) in (list, dict) for value in level):
        raise Refusal(Status.TOO_LARGE, "containers nest deeper than max_nesting")


def check_header(header: dict[str, Any], limits: Limits) -> None:
    if not _HEADER_FIELDS.issuperset(header):
        check_nesting(header, _HEADER_FIELDS, limits.max_nesting - 1)


def read_step(
    header: dict[str, Any], frames: list["zmq.Frame"], limits: Limits, peer: Any, size: int, now: float
) -> StepMessage:
    entries, releases = header.get("entries"), header.get("release")
    depth, n_out, margins = header.get("depth"), header.get("n_out"), header.get("margins")
    entries = [] if entries is None else entries
    releases = [] if releases is None else releases
    if type(entries) is not list or type(releases) is not list:
        raise Refusal(Status.MALFORMED, "entries and release must be arrays")
    if len(entries) > limits.max_entries or len(releases) > limits.max_entries:
        raise Refusal(Status.TOO_LARGE, f"a message holds at most {limits.max_entries} entries and releases")
    if len(frames) != len(entries):
        raise Refusal(Status.MALFORMED, f"{len(entries)} entries came with {len(frames)} tap frames")
    for length in (depth, n_out):
        if length is not None and (type(length) is not int or length < 1):
            raise Refusal(Status.MALFORMED, "depth and n_out must be positive integers")
    if margins is not None and type(margins) is not bool:
        raise Refusal(Status.MALFORMED, "margins must be a boolean")
    for name in releases:
        _check_name(name, limits)
    read = [_read_entry(entry, frame, limits) for entry, frame in zip(entries, frames, strict=True)]
    return StepMessage(peer, header["id"], now, size, read, releases, depth, n_out, margins is not False, [])


def read_taps(entry: Entry, info: ServerInfo, width: int) -> tuple[np.ndarray, TapFormat]:
    """Checks the entry's values, and returns the rows that the window can use as [rows, width] bits."""
    if entry.anchor is not None and not 0 <= entry.anchor < info.vocab_size:
        raise Refusal(Status.OUT_OF_RANGE, f"token ids run from 0 to {info.vocab_size - 1}")
    if not 0 <= entry.rows <= info.limits.max_rows:
        raise Refusal(Status.OUT_OF_RANGE, f"an entry has from 0 to {info.limits.max_rows} rows")
    if entry.position < 0 or entry.position + entry.rows + (entry.anchor is not None) > info.max_model_len:
        raise Refusal(Status.OUT_OF_RANGE, f"positions run from 0 to {info.max_model_len - 1}")
    if (sampling := entry.sampling) and not (
        0 <= sampling["temperature"] < inf
        and 0 <= sampling["seed"] <= MAX_SEED
        and 0 < sampling["top_k"] <= MAX_TOP_K
    ):
        detail = f"temperature runs from 0, seed from 0 to 2^63 - 1, and top_k from 1 to {MAX_TOP_K}"
        raise Refusal(Status.OUT_OF_RANGE, detail)
    format = TAP_FORMATS.get(entry.dtype)
    if format is None:
        raise Refusal(Status.BAD_TAPS, f"dtype must be one of {', '.join(TAP_FORMATS)}")
    if len(entry.frame) != entry.rows * width * format.itemsize:
        raise Refusal(
            Status.BAD_TAPS, f"{len(entry.frame)} bytes are not {entry.rows} rows of {width} values"
        )
    bits = np.ndarray((entry.rows, width), format.bits, entry.frame if entry.rows else None)  # type: ignore[arg-type]
    flags = bits.flags
    if not flags.aligned or not flags.writeable:  # small frames sit anywhere in libzmq's read buffer
        bits = bits.copy()
    if not format.all_finite(bits):
        raise Refusal(Status.BAD_TAPS, "the taps hold NaN or infinity")
    return (bits[-info.window :] if entry.rows > info.window else bits), format


def _read_entry(entry: Any, frame: "zmq.Frame", limits: Limits) -> Entry:
    if type(entry) is not dict:
        raise Refusal(Status.MALFORMED, "an entry must be a map")
    request, position, rows = entry.get("request"), entry.get("position"), entry.get("rows")
    dtype, anchor, opens = entry.get("dtype"), entry.get("anchor"), entry.get("open")
    request = _check_name(request, limits)
    if type(position) is not int or type(rows) is not int or (anchor is not None and type(anchor) is not int):
        raise Refusal(Status.MALFORMED, "an entry's position, rows and anchor must be integers")
    if type(dtype) is not str or (opens is not None and type(opens) is not bool):
        raise Refusal(Status.MALFORMED, "an entry's dtype must be a string, and open a boolean")
    read = Entry(request, position, rows, dtype, anchor, opens is True, frame)
    if not _ENTRY_FIELDS.issuperset(entry):
        read.sampling = _read_sampling(entry)
        check_nesting(entry, _SAMPLED_ENTRY_FIELDS, limits.max_nesting - 3)
    return read


def _read_sampling(entry: dict[str, Any]) -> dict[str, Any] | None:
    temperature, seed, top_k = entry.get("temperature"), entry.get("seed"), entry.get("top_k")
    if temperature is None and seed is None and top_k is None:
        return None
    top_k = MAX_TOP_K if top_k is None else top_k
    if type(temperature) not in (int, float) or type(seed) is not int or type(top_k) is not int:
        raise Refusal(
            Status.MALFORMED, "sampling needs a number as temperature, and integers as seed and top_k"
        )
    return {"temperature": temperature, "seed": seed, "top_k": top_k}


def _check_name(name: Any, limits: Limits) -> str:
    if type(name) is not str:
        raise Refusal(Status.MALFORMED, "a request's name must be a string")
    if len(name.encode()) > limits.max_request_bytes:
        raise Refusal(Status.TOO_LARGE, f"a request's name has at most {limits.max_request_bytes} bytes")
    return name
