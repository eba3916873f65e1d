"""Saves an engine's passes. Nothing that goes wrong here reaches its requests."""

import fcntl
import hashlib
import logging
import os
import shutil
import stat
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path
from typing import Any, Self

import numpy as np

from ...client.taps import tap_format, tap_shape, view_rows
from ...protocol.arguments import whole_number
from ...protocol.info import DrafterInfo
from ...protocol.reading import MIB, PathLike, failure
from ..log.records import LONGEST_SOURCE
from .format import MAGIC, TOKEN, VERSION, Begin, End, Pass, Record, Run, Walk, frame

logger = logging.getLogger("dspark.engines")

DEFAULT_MIB = 8192
_MOST_WAITING = 1024 * MIB  # for the disk
_DISK_SHARE = 0.9  # of the space that is free at the start


class Trace:
    """Adds taps and tokens to a file that only its owner can read, until that holds `max_mib`.

    A thread writes them, and a request that finds too much waiting for the disk is cut short. With `wait`
    there is no thread and no cutting. Use it from one thread at a time.
    """

    def __init__(self, path: PathLike, *, max_mib: int = DEFAULT_MIB, wait: bool = False) -> None:
        self.path, most = Path(path).expanduser(), whole_number("max_mib", max_mib, 1) * MIB
        try:
            self._descriptor, self._earlier = _open_to_add(self.path)
        except (OSError, ValueError) as error:
            raise failure(f"record to {path}", error) from None
        size = os.fstat(self._descriptor).st_size
        self._room = min(most - size, int(_DISK_SHARE * shutil.disk_usage(self.path).free))
        self._disk = None if wait else ThreadPoolExecutor(1, "dspark-trace")
        self._queued = self._written = 0  # bytes; each is changed by one thread only
        self._names: tuple[str, str | None] = "", None
        self._run: Run | None = None
        self._numbers = count()
        self._open: dict[str, int] = {}
        self._unwritten: dict[str, Begin] = {}  # until their first rows, which a run's record precedes
        self.requests = self.cut_requests = 0
        self.is_full = self._is_closed = False
        self.error: str | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def is_recording(self) -> bool:
        return not (self.is_full or self.error or self._is_closed)

    def start(self, engine: str, target: str | None = None) -> None:
        """The engine calls this once, with its and its target's names."""
        if self._earlier and self._earlier.target != target:
            raise ValueError(f"{self.path} holds {self._earlier.describe()}; name another file")
        self._names = engine, target

    def begin(self, request_id: str, prompt: Sequence[int], source: str = "", scope: str = "") -> None:
        """Requests of one `scope` have the same taps wherever they begin with the same tokens.

        So a replay can fill in what a prefix hit left out. A request that is resumed stays as it is.
        """
        if self.is_recording and request_id not in self._open:
            number = self._open[request_id] = next(self._numbers)
            digest = scope and hashlib.sha256(scope.encode(errors="replace")).hexdigest()[:32]
            label = source[:LONGEST_SOURCE].encode(errors="replace").decode()
            self._unwritten[request_id] = Begin(number, np.asarray(prompt, TOKEN).tobytes(), label, digest)

    def add(
        self, request_id: str, info: DrafterInfo, position: int, taps: Any, tokens: Sequence[int]
    ) -> None:
        """A pass's kept rows, from `position` on, and its new tokens. The last of those follows the rows."""
        rows, width = tap_shape(taps)
        if width != info.tap_width:
            raise ValueError(f"taps are {width} wide, but the drafter takes rows of {info.tap_width}")
        if not (rows and self.is_recording and request_id in self._open):
            return
        if self._queued - self._written > _MOST_WAITING:
            if not self.cut_requests:
                logger.warning("the disk is too slow for the trace %s, so requests are cut short", self.path)
            self.cut_requests += 1
            self.finish(request_id)
            return
        kept = view_rows(taps, position, tap_format(taps))
        kept.own()
        run = Run(VERSION, *self._names, info.tap_layers, info.hidden_size, info.vocab_size, kept.format.name)  # type: ignore[arg-type]
        if (earlier := self._run or self._earlier) and not run.matches(earlier):
            self._fail(f"it holds {earlier.describe()}, and these are {run.describe()}")
            return
        records: list[Record] = [] if self._run else [run]
        if begin := self._unwritten.pop(request_id, None):
            records.append(begin)
        self._run = run
        records.append(Pass(self._open[request_id], int(position), rows, list(map(int, tokens))))
        if self._put(records, kept.bits):
            self.requests += begin is not None

    def finish(self, request_id: str) -> None:
        number = self._open.pop(request_id, None)
        if self._unwritten.pop(request_id, None) is None and number is not None and self.is_recording:
            self._put([End(number)])

    def close(self) -> None:
        """Waits until everything is written."""
        if not self._is_closed:
            self._is_closed = True
            if self._disk:
                self._disk.shutdown()
            os.close(self._descriptor)

    def _put(self, records: list[Record], rows: np.ndarray | None = None) -> bool:
        parts = [memoryview(b"".join(map(frame, records))), *([] if rows is None else [rows.data.cast("B")])]
        if self._queued + (size := sum(map(len, parts))) > self._room:
            self.is_full = True
            logger.warning("recording has ended: %s is at its size limit, or the disk nearly full", self.path)
            return False
        self._queued += size
        if self._disk:
            self._disk.submit(self._write, parts, size)
        else:
            self._write(parts, size)
        return True

    def _write(self, parts: list[memoryview], size: int) -> None:
        try:
            for part in parts:
                while part and not self.error:  # nothing may follow a torn record
                    part = part[os.write(self._descriptor, part) :]
        except OSError as error:
            self._fail(error.strerror or str(error))
        self._written += size

    def _fail(self, cause: str) -> None:
        self.error = f"cannot record to {self.path}: {cause}"
        logger.error("%s", self.error)


def _open_to_add(path: Path) -> tuple[int, Run | None]:
    """The locked file, ready for the next record, and its first run."""
    if path.exists() and not path.is_file():
        raise ValueError("it is not a regular file")
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ValueError("another engine is recording to it") from None
        if (found := os.fstat(descriptor)).st_uid != os.geteuid():
            raise ValueError("it belongs to another user, who could read the prompts")
        if not found.st_size:
            os.write(descriptor, MAGIC)
        try:
            walk = Walk(descriptor, found.st_size)
            for _ in walk:
                pass
            if walk.is_damaged:
                raise ValueError(f"it is damaged at byte {walk.end:,}")
        except ValueError as error:
            raise ValueError(f"{error}, so nothing is added; name another file") from None
        os.fchmod(descriptor, stat.S_IMODE(found.st_mode) & 0o600)
        os.ftruncate(descriptor, walk.end)  # drops only the torn record of a killed engine
    except BaseException:
        os.close(descriptor)
        raise
    return descriptor, walk.first
