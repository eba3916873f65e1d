"""The lines of acceptance logs, checked and typed. Whatever is passed over is counted in `Skipped`."""

import gzip
import io
import json
import os
import sys
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import msgspec

from ...engines.log.schema import VERSION, Line

_LONGEST_LINE = 1 << 16  # characters
_decode = msgspec.json.Decoder(Line, strict=False).decode
_UNDECODABLE = (ValueError, msgspec.MsgspecError, RecursionError)


class Skipped:
    """What was passed over, by kind, with the first example of each."""

    def __init__(self) -> None:
        self.kinds: dict[str, dict[str, Any]] = {}

    def add(self, kind: str, example: str) -> None:
        self.kinds.setdefault(kind, {"count": 0, "first": example})["count"] += 1


def read_lines(paths: Sequence[Path], skipped: Skipped) -> Iterator[Line]:
    """`-` is standard input. Every file is looked for before any is read."""
    for path in _distinct(paths, skipped):
        with ExitStack() as stack:
            file: Any = sys.stdin.buffer if str(path) == "-" else stack.enter_context(path.open("rb"))
            yield from _read_file(file, str(path), skipped, stack)


def _distinct(paths: Sequence[Path], skipped: Skipped) -> list[Path]:
    found: dict[Any, Path] = {}
    for path in paths:
        if not path.exists() and str(path) != "-":
            raise OSError(f"there is no log at {path}")
        if path.is_dir():
            raise OSError(f"{path} is a folder; name the logs in it, as in {path / '*.jsonl'}")
        if found.setdefault(os.path.realpath(path), path) is not path:
            skipped.add("repeated_files", str(path))
    return list(found.values())


def _read_file(file: Any, name: str, skipped: Skipped, stack: ExitStack) -> Iterator[Line]:
    number = usable = 0
    complaint = ""
    try:
        if file.peek(2).startswith(b"\x1f\x8b"):
            file = gzip.GzipFile(fileobj=file)
        readline = stack.enter_context(io.TextIOWrapper(file, "utf-8-sig", "replace")).readline
        while text := readline(_LONGEST_LINE):
            number += 1
            try:
                line: Line | None = _decode(text)
            except _UNDECODABLE:
                while len(text) >= _LONGEST_LINE and text[-1] != "\n" and (more := readline(_LONGEST_LINE)):
                    text = text[-_LONGEST_LINE:] + more
                line, cause = _salvage(text, f"{name}, line {number}", skipped)
                complaint = complaint or (cause and f"line {number}: {cause}")
            if line is not None:
                usable += 1
                yield line
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        cause = "it is cut short" if isinstance(error, EOFError) else str(error)
        if not number:
            raise ValueError(f"cannot read {name}, a damaged gzip file: {cause}") from None
        skipped.add("damaged_gzip_files", f"{name}, after line {number}: {cause}")
    if complaint and not usable:
        raise ValueError(f"{name} is not an acceptance log: one JSON object a line, in UTF-8 ({complaint})")


def _salvage(text: str, place: str, skipped: Skipped) -> tuple[Line | None, str]:
    """For a line that did not decode: what it still holds, and what is wrong if it is damaged."""
    stripped = text.strip().lstrip("\ufeff\0")  # joining files with `cat` leaves a BOM in the middle
    if not stripped:
        skipped.add("blank_lines", place)
        return None, ""
    try:
        return _decode(stripped), ""
    except _UNDECODABLE as error:
        cause = str(error)
    try:
        content = json.loads(stripped)
    except (ValueError, RecursionError):
        return _salvage_torn(text, place, skipped, cause)
    version, kind = (content.get("v"), content.get("type")) if type(content) is dict else (None, None)
    if isinstance(version, int | float) and version > VERSION:
        raise ValueError(f"{place} has log version {version}, and this release reads {VERSION}; upgrade it")
    if version == VERSION and type(kind) is str and kind not in ("run", "costs", "round", "end"):
        skipped.add("lines_of_unknown_type", place)
        return None, ""
    skipped.add("damaged_lines", f"{place}: {cause}")
    return None, cause


def _salvage_torn(text: str, place: str, skipped: Skipped, cause: str) -> tuple[Line | None, str]:
    """A writer that dies leaves part of a line, and the next one may append a whole line to it."""
    if not text.startswith("{"):
        skipped.add("damaged_lines", f"{place}: {cause}")
        return None, cause
    skipped.add("torn_lines", place)
    try:
        return _decode(text[text.rfind('{"v"') :]), ""
    except _UNDECODABLE:
        return None, "" if text[-1] != "\n" else cause
