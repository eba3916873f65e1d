"""The acceptance log. A thread does the writing, so that no disk can stall an engine."""

import logging
import os
import threading
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from ...protocol.arguments import whole_number
from .parts import LogParts, Pending, pending

logger = logging.getLogger("dspark.engines")

_MAX_WAITING_BYTES = 4 << 20
_WRITE_EVERY_SECONDS = 0.25
_CLOSE_SECONDS = 5.0  # a disk that has hung must not hold up the engine's exit
_SIZE_VARIABLE, _DEFAULT_MIB = "DSPARK_LOG_MIB", 1024


class AcceptanceLog:
    """Appends to `path`, which other processes may share. It holds no token ids unless `token_ids` is set.

    Lines that the disk is too slow or too full for are counted in `lost`. With `wait`, a slow disk holds
    the engine up instead. The file and its rotated parts take up to `max_mib` together, by default
    DSPARK_LOG_MIB or 1024; then the oldest part is deleted.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        token_ids: bool = False,
        wait: bool = False,
        max_mib: int | None = None,
    ) -> None:
        self.token_ids = token_ids
        self._file = _Appender(LogParts(Path(path).expanduser(), _most_bytes(max_mib), token_ids), wait)
        self._close = weakref.finalize(self, self._file.close)  # at exit too

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def lost(self) -> int:
        return self._file.lost

    def write(self, fields: Mapping[str, Any]) -> None:
        """Adds one line."""
        self._file.append(pending(fields))

    def hurry(self) -> None:
        """Has what is waiting written now, without waiting for it. An idle engine may be killed any time."""
        self._file.hurry()

    def close(self) -> None:
        """Writes what is waiting."""
        self._close()


def _most_bytes(max_mib: int | None) -> int:
    if max_mib is not None:
        return whole_number("max_mib", max_mib, 1) << 20
    text = os.environ.get(_SIZE_VARIABLE, "").strip() or str(_DEFAULT_MIB)
    return whole_number(_SIZE_VARIABLE, int(text) if text.isdecimal() else text, 1) << 20


class _Appender:
    def __init__(self, parts: LogParts, wait: bool) -> None:
        self.lost = 0
        self._parts, self._path, self._wait = parts, parts.path, wait
        self._lines: list[Pending] = []
        self._in_hand = 0  # lines that the thread is writing
        self._bytes = 0  # of both
        self._is_closed = self._is_hurried = False
        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self._run, name="dspark-log", daemon=True)
        self._thread.start()

    def append(self, line: Pending) -> None:
        with self._changed:
            while self._wait and self._bytes >= _MAX_WAITING_BYTES:
                self._changed.wait()
            # Rounds make no sense without their run's heading, so that has room to spare.
            if self._is_closed or self._bytes >= _MAX_WAITING_BYTES * (2 if line.heading else 1):
                self._lose(1, "it is closed" if self._is_closed else "its disk is too slow")
            else:
                self._lines.append(line)
                self._bytes += len(line.text)

    def hurry(self) -> None:
        with self._changed:
            self._is_hurried = True
            self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
        self._thread.join(None if self._wait else _CLOSE_SECONDS)
        with self._changed:
            self._lose(len(self._lines) + self._in_hand, "its disk is too slow")
            self._lines, self._in_hand = [], 0
        if self.lost:
            logger.warning("the log %s lacks %d lines", self._path, self.lost)

    def _run(self) -> None:
        is_last = False
        while not is_last:
            with self._changed:
                self._changed.wait_for(lambda: self._is_closed or self._is_hurried, _WRITE_EVERY_SECONDS)
                is_last, self._is_hurried = self._is_closed, False
                lines, self._lines, self._in_hand = self._lines, [], len(self._lines)
            written, cause = self._parts.write(lines)
            with self._changed:
                self._lose(max(self._in_hand - written, 0), cause)
                self._in_hand = 0
                self._bytes -= sum(len(line.text) for line in lines)
                self._changed.notify_all()
        self._parts.close()

    def _lose(self, count: int, cause: str) -> None:
        if count and not self.lost:
            logger.warning("the log %s is losing lines (%s); decoding goes on", self._path, cause)
        self.lost += count
