"""A trace's records, and the walk over them. docs/replay.md specifies the file."""

import os
import struct
import zlib
from collections.abc import Iterator
from typing import Annotated, Literal

from msgspec import DecodeError, Meta, Struct, msgpack

from ...protocol.reading import MIB
from ...protocol.taps import TAP_FORMATS
from ...protocol.text import printable

MAGIC = b"DSPARK TRACE\n"
VERSION = 1
TOKEN = "<i4"
_HEAD = struct.Struct("<II")  # a record's length and its CRC-32
_LONGEST_RECORD = 64 * MIB  # without its rows: a prompt of 16 million tokens

_Count = Annotated[int, Meta(ge=0, lt=1 << 31)]
_Size = Annotated[int, Meta(gt=0, lt=1 << 31)]


class Run(Struct, tag="run", frozen=True):
    format_version: int
    engine: str
    target: str | None
    tap_layers: Annotated[tuple[_Count, ...], Meta(min_length=1)]
    hidden_size: _Size
    vocab_size: _Size
    dtype: Literal["bfloat16", "float16", "float32"]

    @property
    def row_bytes(self) -> int:
        return len(self.tap_layers) * self.hidden_size * TAP_FORMATS[self.dtype].itemsize

    def matches(self, other: "Run") -> bool:
        names = "target", "tap_layers", "hidden_size", "dtype"
        return all(getattr(self, name) == getattr(other, name) for name in names)

    def describe(self) -> str:
        return f"{self.dtype} taps of {printable(self.target or 'a target')} at {list(self.tap_layers)}"


class Begin(Struct, tag="begin"):
    request: _Count
    prompt: bytes
    source: str = ""
    scope: str = ""


class Pass(Struct, tag="pass"):
    """Its rows follow it. The last of `tokens` is the one after the last row."""

    request: _Count
    position: _Count
    rows: _Count
    tokens: list[_Count]


class End(Struct, tag="end"):
    request: _Count


class _Versioned(Struct):
    format_version: int = VERSION


Record = Run | Begin | Pass | End
_DECODER = msgpack.Decoder(Record)


def frame(record: Record) -> bytes:
    packed = msgpack.encode(record)
    return _HEAD.pack(len(packed), zlib.crc32(packed)) + packed


class Walk:
    """Over the whole records in a file's first `size` bytes. `end` is where the last one yielded ends."""

    def __init__(self, descriptor: int, size: int) -> None:
        if os.pread(descriptor, len(MAGIC), 0) != MAGIC:
            raise ValueError("it is not a trace")
        self._descriptor, self._size, self.end = descriptor, size, len(MAGIC)
        self.first: Run | None = None
        self.is_damaged = False  # as against merely cut short, which is how a killed engine leaves it

    def __iter__(self) -> Iterator[tuple[Record, int]]:
        """Each record, with the offset of its rows."""
        while (start := self.end + _HEAD.size) <= self._size:
            length, checksum = _HEAD.unpack(os.pread(self._descriptor, _HEAD.size, self.end))
            if length <= _LONGEST_RECORD and start + length > self._size:
                return
            record = self._decode(start, length, checksum) if length <= _LONGEST_RECORD else None
            if self.first is None and isinstance(record, Run):
                self.first = record
            if not (record and self.first) or (isinstance(record, Run) and not record.matches(self.first)):
                self.is_damaged = True
                return
            end = start + length + (record.rows * self.first.row_bytes if isinstance(record, Pass) else 0)
            if end > self._size:
                return
            self.end = end
            yield record, start + length

    def _decode(self, start: int, length: int, checksum: int) -> Record | None:
        if zlib.crc32(packed := os.pread(self._descriptor, length, start)) != checksum:
            return None
        try:
            if (version := msgpack.decode(packed, type=_Versioned).format_version) == VERSION:
                record: Record = _DECODER.decode(packed)
                return None if isinstance(record, Begin) and len(record.prompt) % 4 else record
        except (DecodeError, UnicodeDecodeError, RecursionError):
            return None
        raise ValueError(f"its version is {version}, and this release reads {VERSION}")
