"""The log on disk: the file at its path, whichever that is by now, and the parts rotated out of it."""

import fcntl
import json
import logging
import os
import re
import stat
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from ...protocol.reading import failure
from ...protocol.writing import is_stream, open_stream
from .schema import VERSION

logger = logging.getLogger("dspark.engines")

_PARTS = 4  # the open one included
_WRITES_A_PART = 16  # at least, so that writers who share a file overshoot its size by little
_HEAD_BYTES = 1 << 16
_MARK_BYTES = 256
_OPENING = re.compile(r'\{"v": ?(\d{1,9}), ?"type": ?"')
_TYPES = ("run", "costs", "round", "end")
_encode = json.JSONEncoder(separators=(",", ":")).encode


class Pending(NamedTuple):
    text: bytes
    run: str | None
    heading: tuple[Any, ...] | None  # if later lines rely on it; a later one with the same key replaces it


def pending(fields: Mapping[str, Any]) -> Pending:
    kind = fields.get("type")
    heading = (kind, fields.get("drafter"), fields.get("fingerprint")) if kind in ("run", "costs") else None
    return Pending(f"{_encode({'v': VERSION, **fields})}\n".encode(), fields.get("run"), heading)


def rotated_parts(path: Path) -> list[tuple[int, Path]]:
    """Oldest first, with their numbers. They sort before the log itself, so a glob gives them in order."""
    form = re.compile(rf"{re.escape(path.stem)}\.([0-9]{{6,}})\.old{re.escape(path.suffix)}")
    found = map(form.fullmatch, os.listdir(path.parent))
    return sorted((int(each[1]), path.with_name(each[0])) for each in found if each)


class LogParts:
    """Each part can be read alone, because a run's headings are repeated before its first line there."""

    def __init__(self, path: Path, most_bytes: int, is_private: bool) -> None:
        self.path, self._part_bytes, self._is_private = path, most_bytes // _PARTS, is_private
        self._headings: dict[str | None, dict[tuple[Any, ...], bytes]] = {}
        self._introduced: set[str | None] = set()  # the runs whose headings this part has
        self._mark = 0, b""  # the offset and the bytes of the end of our last write
        self._mode, self._has_warned = 0o666, False
        try:
            if path.suffix == ".gz":
                raise ValueError("a log is plain text, to be compressed afterwards")
            self._is_stream = path.exists() and is_stream(path.stat())
            self._is_torn = False  # which only a stream needs to remember
            # Resolved, so that it rotates where a link leads, and whatever the working directory becomes.
            self._file = path.resolve()
            self._descriptor = open_stream(path) if self._is_stream else self._open()
        except (OSError, ValueError) as error:
            raise failure(f"write the log {path}", error) from None

    def write(self, lines: Sequence[Pending]) -> tuple[int, str]:
        """How many lines were written, and what stopped the rest."""
        written, cause = 0, ""
        for batch in _batches(lines, self._part_bytes // _WRITES_A_PART):
            try:
                self._follow()
            except (OSError, ValueError) as error:
                cause = getattr(error, "strerror", None) or str(error)
                self._with_headings(batch)  # they are remembered for the next file
                continue
            count, failed = self._append(batch)
            written, cause = written + count, failed or cause
        return written, cause

    def close(self) -> None:
        os.close(self._descriptor)

    def _follow(self) -> None:
        """Moves on to a new part if this one is full, or was renamed, deleted, truncated or written over."""
        if self._is_stream:
            return
        offset, ending = self._mark
        if self._is_at_path() and os.pread(self._descriptor, len(ending), offset) == ending:
            if os.fstat(self._descriptor).st_size < self._part_bytes - self._part_bytes // _WRITES_A_PART:
                return
            self._rotate()
        self._introduced.clear()
        descriptor = self._open()
        os.close(self._descriptor)
        self._descriptor, self._mark = descriptor, (0, b"")

    def _is_at_path(self) -> bool:
        try:
            return os.path.samestat(self._file.stat(), os.fstat(self._descriptor))
        except FileNotFoundError:
            return False

    def _open(self) -> int:
        if self._file.exists() and not self._file.is_file():
            raise ValueError("it is no longer a file")
        self._file.parent.mkdir(parents=True, exist_ok=True)
        mode = self._mode & (0o600 if self._is_private else 0o666)
        descriptor = os.open(self._file, os.O_RDWR | os.O_APPEND | os.O_CREAT, mode)
        try:
            _check_contents(descriptor)
            self._mode = stat.S_IMODE(os.fstat(descriptor).st_mode)  # the next part is no more open than this
            if self._is_private and self._mode & 0o077:
                try:
                    os.fchmod(descriptor, self._mode & 0o700)
                except PermissionError:
                    raise ValueError("token ids reveal answers, and others can read that file") from None
        except BaseException:
            os.close(descriptor)
            raise
        return descriptor

    def _append(self, lines: Sequence[Pending]) -> tuple[int, str]:
        """One call keeps other writers out of a line."""
        entries = self._with_headings(lines)
        data, done, cause = b"".join(entries), 0, ""
        try:
            if self._ends_in_mid_line():
                os.write(self._descriptor, b"\n")
                self._is_torn = False
            while done < len(data):
                done += os.write(self._descriptor, data[done:])
                self._is_torn = not data.endswith(b"\n", 0, done)
            if not self._is_stream:
                self._set_mark(data)
        except OSError as error:
            cause = error.strerror or str(error)
        if done == len(data):
            return len(lines), cause
        self._introduced.clear()
        count = 0
        while (done := done - len(entries[count])) >= 0:
            count += 1
        return count, cause

    def _ends_in_mid_line(self) -> bool:
        """A file is looked at only before our first write: later, another writer may be in mid-line."""
        if self._is_stream or self._mark[1]:
            return self._is_torn
        size = os.fstat(self._descriptor).st_size
        return size > 0 and os.pread(self._descriptor, 1, size - 1) != b"\n"

    def _set_mark(self, data: bytes) -> None:
        end, ending = os.lseek(self._descriptor, 0, os.SEEK_CUR), data[-_MARK_BYTES:]
        if end - len(data) < self._mark[0]:  # it was truncated just after we looked
            self._introduced.clear()
        self._mark = end - len(ending), ending

    def _with_headings(self, lines: Sequence[Pending]) -> list[bytes]:
        entries = []
        for text, run, heading in lines:
            if run in self._introduced:
                entries.append(text)
            else:
                self._introduced.add(run)
                entries.append(b"".join([*self._headings.get(run, {}).values(), text]))
            if heading:
                headings = self._headings.setdefault(run, {})
                headings.pop(heading, None)  # so that the latest comes last
                headings[heading] = text
        return entries

    def _rotate(self) -> None:
        """Of several writers, the first to get the lock does it."""
        with suppress(OSError):  # some network file systems have no locks
            fcntl.flock(self._descriptor, fcntl.LOCK_EX)
        try:
            if not self._is_at_path():
                return
            earlier = rotated_parts(self._file)
            number = earlier[-1][0] + 1 if earlier else 1
            self._file.rename(self._file.with_name(f"{self._file.stem}.{number:06}.old{self._file.suffix}"))
            for _, part in earlier[: 2 - _PARTS]:
                self._delete(part)
        finally:
            with suppress(OSError):
                fcntl.flock(self._descriptor, fcntl.LOCK_UN)

    def _delete(self, part: Path) -> None:
        """Only a log, and not one so large that it must have been written under another limit, or none."""
        with suppress(OSError, ValueError):
            found = part.lstat()
            if stat.S_ISREG(found.st_mode) and found.st_size <= 2 * self._part_bytes:
                with part.open("rb") as file:
                    _check_contents(file.fileno())
                part.unlink()
                level, self._has_warned = logging.INFO if self._has_warned else logging.WARNING, True
                logger.log(
                    level, "deleted %s, the log's oldest part; DSPARK_LOG_MIB sets how much is kept", part
                )


def _batches(lines: Sequence[Pending], most_bytes: int) -> Iterator[Sequence[Pending]]:
    start = size = 0
    for index, line in enumerate(lines):
        if size and size + len(line.text) > most_bytes:
            yield lines[start:index]
            start, size = index, 0
        size += len(line.text)
    if size:
        yield lines[start:]


def _check_contents(descriptor: int) -> None:
    """A slip of the keyboard must not add lines to some other file. The first whole line decides."""
    head = os.pread(descriptor, _HEAD_BYTES, 0)
    lines = map(str.strip, head.decode("utf-8-sig", "replace").split("\n"))
    # A writer that died may have left only the first few characters of a line.
    first = next((line for line in lines if line == "{" or not '{"v":1,"type":"'.startswith(line)), None)
    if first is None and len(head) < _HEAD_BYTES:
        return
    if (version := _version_of(first or "")) is None:
        raise ValueError("it is not a plain acceptance log, so nothing is added to it")
    if version > VERSION:
        raise ValueError(f"it is a log of version {version}, and this release writes {VERSION}")


def _version_of(line: str) -> float | None:
    """None unless it is a log's line, whole or torn."""
    try:
        fields = json.loads(line)
    except (ValueError, RecursionError):
        return int(torn[1]) if (torn := _OPENING.match(line)) else None
    if isinstance(fields, dict) and isinstance(version := fields.get("v"), int | float):
        return version if fields.get("type") in _TYPES or {"type", "run"} <= fields.keys() else None
    return None
