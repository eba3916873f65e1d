"""The acceptance log's file. A thread does the writing, so that no disk can stall an engine."""

import json
import logging
import os
import re
import stat
import threading
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from .schema import VERSION

logger = logging.getLogger("dspark.engines")

_MAX_WAITING_BYTES = 4 << 20
_WRITE_EVERY_SECONDS = 0.25
_CLOSE_SECONDS = 5.0  # a disk that has hung must not hold up the engine's exit
_FIRST_LINE = re.compile(r'\s*(?:$|\{[^\n]*?"v"\s*:\s*(\d+))')
_encode = json.JSONEncoder(separators=(",", ":")).encode


class AcceptanceLog:
    """Appends to `path`, which other processes may share. It holds no token ids unless `token_ids` is set.

    Lines that the disk is too slow or too full for are counted in `lost`. With `wait`, a slow disk holds
    the engine up instead.
    """

    def __init__(self, path: str | os.PathLike[str], *, token_ids: bool = False, wait: bool = False) -> None:
        self.token_ids = token_ids
        self._file = _Appender(Path(path).expanduser(), wait)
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
        self._file.append(f"{_encode({'v': VERSION, **fields})}\n".encode())

    def close(self) -> None:
        """Writes what is waiting."""
        self._close()


class _Appender:
    def __init__(self, path: Path, wait: bool) -> None:
        self.lost = 0
        self._path, self._wait = path, wait
        self._descriptor, self._is_torn = _open(path)
        self._lines: list[bytes] = []
        self._in_hand = 0  # lines that the thread is writing
        self._bytes = 0  # of both
        self._is_closed = False
        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self._run, name="dspark-log", daemon=True)
        self._thread.start()

    def append(self, line: bytes) -> None:
        with self._changed:
            while self._wait and self._bytes >= _MAX_WAITING_BYTES:
                self._changed.wait()
            if self._is_closed or self._bytes >= _MAX_WAITING_BYTES:
                self._lose(1, "it is closed" if self._is_closed else "its disk is too slow")
            else:
                self._lines.append(line)
                self._bytes += len(line)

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
                is_last = self._changed.wait_for(lambda: self._is_closed, _WRITE_EVERY_SECONDS)
                lines, self._lines, self._in_hand = self._lines, [], len(self._lines)
            written, cause = self._write(b"".join(lines))
            with self._changed:
                self._lose(max(self._in_hand - written, 0), cause)
                self._in_hand = 0
                self._bytes -= sum(map(len, lines))
                self._changed.notify_all()
        os.close(self._descriptor)

    def _write(self, data: bytes) -> tuple[int, str]:
        """The lines written, and what stopped the rest. One call keeps other writers out of a line."""
        if not data:
            return 0, ""
        done, cause = 0, ""
        try:
            if self._is_torn:
                os.write(self._descriptor, b"\n")
                self._is_torn = False
            while done < len(data):
                done += os.write(self._descriptor, data[done:])
                self._is_torn = not data.endswith(b"\n", 0, done)
        except OSError as error:
            cause = error.strerror or str(error)
        return data.count(b"\n", 0, done), cause

    def _lose(self, count: int, cause: str) -> None:
        if count and not self.lost:
            logger.warning("the log %s is losing lines (%s); decoding goes on", self._path, cause)
        self.lost += count


def _open(path: Path) -> tuple[int, bool]:
    """A descriptor for appending, and whether the file's last line lacks its end."""
    if path.suffix == ".gz":
        raise ValueError(f"cannot write the log {path}: a log is plain text, to be compressed afterwards")
    try:
        is_torn = path.is_file() and _check_contents(path)
        path.parent.mkdir(parents=True, exist_ok=True)
        # Without O_NONBLOCK, a named pipe with no reader would hang here.
        flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK
        descriptor = os.open(path, flags, 0o666)
    except OSError as error:
        raise OSError(f"cannot write the log {path}: {error.strerror}") from None
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.set_blocking(descriptor, True)
    return descriptor, is_torn


def _check_contents(path: Path) -> bool:
    """A slip of the keyboard must not add lines to some other file. Returns whether the last line is torn."""
    with path.open("rb") as file:
        head = file.read(4096).decode("utf-8-sig", "replace")
        if not file.tell():
            return False
        first = _FIRST_LINE.match(head)
        if first is None and not '{"v":'.startswith(head.lstrip().partition("\n")[0]):
            raise ValueError(f"{path} exists and is not a plain acceptance log, so nothing is added to it")
        if first and int(first[1] or 0) > VERSION:
            raise ValueError(f"{path} is a log of version {int(first[1])}, and this release writes {VERSION}")
        file.seek(-1, os.SEEK_END)
        return file.read(1) != b"\n"
