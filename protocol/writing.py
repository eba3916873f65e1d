"""Saves a command's output in one piece, and never over a file of another kind."""

import json
import os
import secrets
import stat
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from .reading import MIB, PathLike, failure

_MOST_BYTES = 64 * MIB  # none of our outputs comes near


@dataclass(frozen=True)
class Output:
    """A kind of file that we write. `is_ours` tells one from a file's whole contents."""

    name: str
    is_ours: Callable[[bytes], bool]

    @classmethod
    def json_with(cls, name: str, *keys: str) -> Self:
        """One JSON object with these keys, however an editor has left it."""

        def has_keys(data: bytes) -> bool:
            try:
                document = json.loads(data)
            except (ValueError, RecursionError):
                return False
            return isinstance(document, dict) and all(key in document for key in keys)

        return cls(name, has_keys)

    def check(self, path: PathLike) -> None:
        """Call it before long work, so that a slip costs no time. An empty file holds nothing to lose."""
        path = Path(path).expanduser()
        try:
            found = path.stat()
            if is_stream(found) or not found.st_size:
                return
            if found.st_size > _MOST_BYTES or not self.is_ours(path.read_bytes()):
                raise ValueError(f"it is not {self.name}, so nothing is overwritten; name another file")
        except FileNotFoundError:
            return
        except (OSError, ValueError) as error:
            raise failure(f"write {path}", error) from None

    def write(self, path: PathLike, contents: str | bytes) -> None:
        """A reader sees the old file or the new one, never a part."""
        self.check(path := Path(path).expanduser())
        data = contents.encode() if isinstance(contents, str) else contents
        try:
            if path.exists() and not path.is_file():
                with open(open_stream(path), "wb") as stream:
                    stream.write(data)
            else:
                _replace(path.resolve(), data)
        except OSError as error:
            raise failure(f"write {path}", error) from None


def is_stream(found: os.stat_result) -> bool:
    """A pipe or a terminal, as against a regular file. Anything else is refused."""
    if stat.S_ISREG(found.st_mode):
        return False
    if stat.S_ISFIFO(found.st_mode) or stat.S_ISCHR(found.st_mode):
        return True
    raise OSError(f"it is a {'folder' if stat.S_ISDIR(found.st_mode) else 'disk or a socket'}")


def open_stream(path: Path) -> int:
    descriptor = os.open(path, os.O_WRONLY | os.O_NONBLOCK)  # or a pipe with no reader would hang here
    os.set_blocking(descriptor, True)
    return descriptor


def _replace(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_name(f".{secrets.token_hex(8)}.part")
    try:
        with unfinished.open("xb") as file:
            if path.exists():
                os.fchmod(file.fileno(), stat.S_IMODE(path.stat().st_mode))
            file.write(data)
            file.flush()
            os.fsync(file.fileno())  # or a power cut could keep the renaming and lose the contents
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)
