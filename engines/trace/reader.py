"""Reads a trace a request at a time. Rows stay on disk until they are asked for."""

import os
from array import array
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, pairwise
from pathlib import Path
from typing import Self

import numpy as np

from ...protocol.info import MOST_PADDING
from ...protocol.reading import PathLike, failure, open_input
from ...protocol.taps import TAP_FORMATS
from .format import MAGIC, TOKEN, Begin, End, Pass, Run, Walk

_MOST_BYTES = 1 << 44
_REMEMBERED_TOKENS = 1 << 21  # of ended requests, whose rows a later prefix hit may need; 12 bytes each
_LEAST_CHARGE = 256  # tokens, for remembering a request at all
_MISSING = -1


@dataclass(frozen=True)
class Text:
    """A prompt and two or more tokens of its answer. From `start` on, all but the last have a row."""

    tokens: np.ndarray
    prompt_length: int
    start: int
    source: str
    offsets: np.ndarray  # of the rows in the file, by position


@dataclass(eq=False)
class _Request:
    prompt_length: int
    source: str
    scope: str
    tokens: array = field(default_factory=lambda: array("i"))
    offsets: array = field(default_factory=lambda: array("q"))

    def extend(self, tokens: Sequence[int]) -> None:
        self.tokens.extend(tokens)
        self.offsets.extend([_MISSING] * len(tokens))

    def add(self, record: Pass, offset: int, row_bytes: int) -> None:
        """After a pass that went unrecorded, the text stays as it was."""
        stop = record.position + record.rows
        if stop + 1 - len(record.tokens) == len(self.tokens):
            self.extend(record.tokens)
        if stop <= len(self.tokens):
            rows = range(offset, offset + record.rows * row_bytes, row_bytes)
            self.offsets[record.position : stop] = array("q", rows)

    def borrow(self, others: Iterator["_Request"]) -> None:
        """Fills in the prompt's rows from requests that began alike."""
        tokens, offsets = np.asarray(self.tokens), np.asarray(self.offsets)[: self.prompt_length]
        for other in others:
            if other.scope == self.scope:
                if not len(holes := np.flatnonzero(offsets == _MISSING)):
                    return
                reach = min(holes[-1] + 1, len(other.tokens))
                differs = np.flatnonzero(tokens[:reach] != np.asarray(other.tokens)[:reach])
                shared = holes[holes < (differs[0] if len(differs) else reach)]
                offsets[shared] = np.asarray(other.offsets)[shared]

    def as_text(self) -> Text | None:
        holes = np.flatnonzero(np.asarray(self.offsets) == _MISSING)
        start = int(holes[holes < self.prompt_length].max(initial=-1)) + 1
        length = int(holes[holes >= self.prompt_length].min(initial=len(self.tokens) - 1)) + 1
        if start >= self.prompt_length or length < self.prompt_length + 2:
            return None
        tokens, offsets = np.array(self.tokens[:length]), np.array(self.offsets[: length - 1])
        return Text(tokens, self.prompt_length, start, self.source, offsets)


def is_trace(path: Path) -> bool:
    if not path.is_file():  # reading a pipe would use it up
        return False
    with path.open("rb") as file:
        return file.read(len(MAGIC)) == MAGIC


class TraceReader:
    """Sees the file as it was when opened, so every reading is the same though an engine still records."""

    def __init__(self, path: PathLike) -> None:
        self.path = Path(path).expanduser()
        try:
            if self.path.is_fifo():
                raise ValueError("it is a pipe, and a trace is read more than once")
            self._file = open_input(path, _MOST_BYTES)
        except (OSError, ValueError) as error:
            raise failure(f"read {path}", error) from None
        self.size = os.fstat(self._file.fileno()).st_size
        self.read_bytes = 0  # by the latest reading, so far
        self.damaged_at: int | None = None
        try:
            next(iter(walk := Walk(self._file.fileno(), self.size)), None)
            if walk.first is None:
                raise ValueError("it is damaged" if walk.is_damaged else "it holds no request")
        except ValueError as error:
            self._file.close()
            raise failure(f"read {path}", error) from None
        self.run = walk.first

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def columns(self, tap_layers: Sequence[int], hidden_size: int, vocab_size: int) -> list[int]:
        """Where a drafter's layers are among the trace's. Raises ValueError if it can't use them."""
        run = self.run
        if hidden_size != run.hidden_size or abs(vocab_size - run.vocab_size) > MOST_PADDING:
            raise ValueError(
                f"the drafter is for a hidden size of {hidden_size} and {vocab_size} tokens, "
                f"and {self.path} is of a target with {run.hidden_size} and {run.vocab_size}"
            )
        if not set(tap_layers) <= set(run.tap_layers):
            raise ValueError(
                f"the drafter taps layers {list(tap_layers)}, and {self.path} holds {list(run.tap_layers)}"
            )
        return [run.tap_layers.index(layer) for layer in tap_layers]

    def texts(self) -> Iterator[Text]:
        """In the order in which they ended."""
        running: dict[int, _Request] = {}
        ended: deque[_Request] = deque()
        remembered = 0
        for request in self._requests(running):
            if request.scope:
                request.borrow(chain(reversed(ended), running.values()))
                ended.append(request)
                remembered += len(request.tokens) + _LEAST_CHARGE
                while remembered > _REMEMBERED_TOKENS:
                    remembered -= len(ended.popleft().tokens) + _LEAST_CHARGE
            if text := request.as_text():
                yield text

    def rows(self, text: Text, start: int, stop: int, columns: Sequence[int]) -> np.ndarray:
        """[rows, tap width], as the integers that `run.dtype` is stored in."""
        run, offsets = self.run, text.offsets[start:stop]
        bits = np.empty((stop - start, len(run.tap_layers), run.hidden_size), TAP_FORMATS[run.dtype].bits)
        edges = [0, *(np.flatnonzero(np.diff(offsets) != run.row_bytes) + 1), len(offsets)]
        for first, last in pairwise(edges):
            self._file.seek(offsets[first])
            if self._file.readinto(bits[first:last].data) != bits[first:last].nbytes:
                raise ValueError(f"{self.path} was cut while it was being read")
        return bits.take(columns, 1).reshape(len(bits), -1)

    def _requests(self, running: dict[int, _Request]) -> Iterator[_Request]:
        """Each as it ends. Those that a run left open end with it."""
        walk, row_bytes = Walk(self._file.fileno(), self.size), self.run.row_bytes
        for record, offset in chain(walk, [(self.run, 0)]):
            self.read_bytes = walk.end
            match record:
                case Pass() if record.request in running:
                    running[record.request].add(record, offset, row_bytes)
                case Begin():
                    prompt = np.frombuffer(record.prompt, TOKEN).tolist()
                    running[record.request] = _Request(len(prompt), record.source, record.scope)
                    running[record.request].extend(prompt)
                case End() if record.request in running:
                    yield running.pop(record.request)
                case Run():
                    yield from map(running.pop, list(running))
        self.damaged_at = walk.end if walk.is_damaged else None
