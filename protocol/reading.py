"""Reads users' files within limits. docs/files.md states them."""

import gzip
import json
import os
import select
import stat
import zlib
from io import BufferedIOBase, BufferedReader
from typing import Any

PathLike = str | os.PathLike[str]

MIB = 1 << 20
MOST_NESTING = 64
GZIP_ERRORS = (EOFError, zlib.error, gzip.BadGzipFile)
_PIPE_WAIT_MS = 2000  # for a writer that was started beside us


def open_input(path: PathLike, most_bytes: int) -> BufferedReader:
    """A regular file within the limit, or a pipe that has a writer. Errors leave the naming to the caller."""
    mode = os.stat(path := os.path.expanduser(path)).st_mode  # merely opening a device can act on it
    if not (stat.S_ISREG(mode) or stat.S_ISFIFO(mode)):
        raise ValueError(f"it is a {'folder' if stat.S_ISDIR(mode) else 'device or a socket'}, not a file")
    file = open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK))  # noqa: SIM115
    try:
        os.set_blocking(file.fileno(), True)
        if os.fstat(file.fileno()).st_size > most_bytes:
            raise too_large(most_bytes)
        if stat.S_ISFIFO(mode):
            waiting = select.poll()
            waiting.register(file, select.POLLIN)
            waiting.poll(_PIPE_WAIT_MS)
            if not file.peek(1):  # this waits only while there is a writer
                raise ValueError("it is a pipe that nothing writes to")
    except BaseException:
        file.close()
        raise
    return file


def inflated(file: BufferedReader) -> BufferedIOBase:
    """Its contents, whether or not it is gzipped."""
    return gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file


def too_large(most_bytes: int) -> ValueError:
    amount = f"{most_bytes >> 30} GiB" if most_bytes >> 30 else f"{most_bytes / MIB:g} MiB"
    return ValueError(f"it holds more than the limit of {amount}")


def read_bytes(path: PathLike, most_bytes: int, *, most_inflated: int = 0) -> bytearray:
    """With `most_inflated` it may be gzipped. That limit is lower, since reaching it takes time."""
    data = bytearray()
    with open_input(path, most_bytes) as file:
        source = inflated(file) if most_inflated else file
        try:
            while piece := source.read(MIB):
                data += piece
                if source is not file and len(data) > most_inflated:
                    raise ValueError(f"{too_large(most_inflated)} for a gzipped file")
                if len(data) > most_bytes:
                    raise too_large(most_bytes)
        except GZIP_ERRORS as error:
            raise ValueError(f"it is a damaged gzip file: {error}") from None
    return data


def read_json(path: PathLike, most_bytes: int) -> Any:
    data = read_bytes(path, most_bytes)
    try:
        document = json.loads(data)
    except RecursionError:
        raise too_deep() from None
    except UnicodeDecodeError as error:
        raise ValueError(describe_undecodable(error)) from None
    except ValueError as error:
        raise ValueError(f"it is not valid JSON ({error})") from None
    check_nesting(document)
    return document


def describe_undecodable(error: UnicodeDecodeError) -> str:
    line, byte = error.object.count(b"\n", 0, error.start) + 1, error.object[error.start]
    return f"line {line}: byte 0x{byte:02x} is not valid {error.encoding.upper()}; save it as UTF-8"


def check_nesting(document: Any) -> None:
    """The parser takes more than what later copies or prints the document could."""
    level = [document]
    for _ in range(MOST_NESTING + 1):
        containers = [each for each in level if isinstance(each, dict | list)]
        if not containers:
            return
        level = [item for each in containers for item in (each.values() if isinstance(each, dict) else each)]
    raise too_deep()


def too_deep() -> ValueError:
    return ValueError(f"it is nested more deeply than the limit of {MOST_NESTING} levels")


def failure(action: str, error: OSError | ValueError) -> OSError | ValueError:
    """The same kind of error, as one line that starts "cannot `action`"."""
    if isinstance(error, OSError):
        return type(error)(f"cannot {action}: {error.strerror or error}")
    return ValueError(f"cannot {action}: {error}")
