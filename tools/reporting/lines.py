"""The lines of acceptance logs, checked and typed. Whatever is passed over is counted in `Skipped`."""

import io
import json
import os
import sys
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec

from ...engines.log.parts import rotated_parts
from ...engines.log.schema import VERSION, Line
from ...protocol.reading import GZIP_ERRORS, MIB, failure, inflated, open_input, too_large
from .repeats import Repeats

_LONGEST_LINE = 1 << 16  # characters
_MOST_BYTES = 64 << 30
_MOST_UNUSABLE_LINES, _MOST_UNUSABLE_CHARACTERS = 100_000, 64 * MIB  # in a row
_OPENING_LINES = 1000  # are searched for where a file's runs begin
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
    paths, repeats = _distinct(paths, skipped), Repeats()
    for path in paths[1:]:
        if str(path) != "-" and path.is_file():
            with closing(_read_path(path, Skipped())) as lines:
                repeats.expect(islice(lines, _OPENING_LINES))
    for path in paths:
        yield from repeats.once(_read_path(path, skipped), partial(skipped.add, "repeated_rounds", str(path)))


def _distinct(paths: Sequence[Path], skipped: Skipped) -> list[Path]:
    found: dict[Any, Path] = {}
    for path in paths:
        if not path.exists() and str(path) != "-":
            raise OSError(f"there is no log at {path}")
        if path.is_dir():
            raise OSError(f"{path} is a folder; name the logs in it, as in {path / '*.jsonl'}")
        if found.setdefault(os.path.realpath(path), path) is not path:
            skipped.add("repeated_files", str(path))
    for real in found:
        with suppress(OSError):  # a folder that can't be listed
            for _, part in rotated_parts(Path(real)):
                if str(part) not in found:
                    skipped.add("rotated_files", f"{part}; name it too, to have it read")
    return list(found.values())


def _read_path(path: Path, skipped: Skipped) -> Generator[Line, None, None]:
    with ExitStack() as stack:
        try:
            file: Any = (
                sys.stdin.buffer if str(path) == "-" else stack.enter_context(open_input(path, _MOST_BYTES))
            )
        except (OSError, ValueError) as error:
            raise failure(f"read the log {path}", error) from None
        contents: Any = inflated(file)
        yield from _read_text(
            stack.enter_context(io.TextIOWrapper(contents, "utf-8-sig", "replace")), str(path), skipped
        )


def _read_text(file: io.TextIOWrapper, name: str, skipped: Skipped) -> Iterator[Line]:
    number = size = 0
    usable_number = usable_size = 0  # those two, at the last usable line
    complaint, readline = "", file.readline
    try:
        while text := readline(_LONGEST_LINE):
            number += 1
            size += len(text)
            try:
                line: Line | None = _decode(text)
            except _UNDECODABLE:
                while len(text) >= _LONGEST_LINE and text[-1] != "\n" and (more := readline(_LONGEST_LINE)):
                    text = text[-_LONGEST_LINE:] + more
                    size += len(more)
                    _check_unusable(name, usable_number, 0, size - usable_size)
                _check_unusable(name, usable_number, number - usable_number, size - usable_size)
                line, cause = _salvage(text, f"{name}, line {number}", skipped)
                complaint = complaint or (cause and f"line {number}: {cause}")
            if size > _MOST_BYTES:
                raise failure(f"read the log {name}", too_large(_MOST_BYTES))
            if line is not None:
                usable_number, usable_size = number, size
                yield line
    except GZIP_ERRORS as error:
        cause = "it is cut short" if isinstance(error, EOFError) else str(error)
        if not number:
            raise ValueError(f"cannot read {name}, a damaged gzip file: {cause}") from None
        skipped.add("damaged_gzip_files", f"{name}, after line {number}: {cause}")
    if complaint and not usable_number:
        raise ValueError(f"{name} is not an acceptance log: one JSON object a line, in UTF-8 ({complaint})")


def _check_unusable(name: str, after: int, lines: int, characters: int) -> None:
    if lines > _MOST_UNUSABLE_LINES or characters > _MOST_UNUSABLE_CHARACTERS:
        raise ValueError(
            f"{name} is not an acceptance log from line {after + 1} on: the limit is "
            f"{_MOST_UNUSABLE_LINES:,} blank or damaged lines in a row, "
            f"or {_MOST_UNUSABLE_CHARACTERS // MIB} MiB of them"
        )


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
