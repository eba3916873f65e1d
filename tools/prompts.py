"""Reads prompt files: JSON Lines or one JSON array, as editors and shells save them."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

_BLANK = re.compile(r"[\s\ufeff]*")  # files joined with `cat` have a BOM in the middle
_EXAMPLE = '{"prompt": "..."}'


@dataclass(frozen=True)
class Prompt:
    text: str
    source: str = ""  # the label that reports group by


class _LineError(ValueError):
    def __init__(self, text: str, offset: int, cause: str) -> None:
        line = text.count("\n", 0, offset) + 1
        super().__init__(f"line {line}: {cause}")


def read_prompts(path: str | Path) -> list[Prompt]:
    """Raises ValueError naming the line and the cause rather than skip anything."""
    try:
        text = _decode(Path(path).read_bytes())
        prompts = [_as_prompt(value, text, offset) for value, offset in _entries(text)]
    except _LineError as error:
        raise ValueError(f"{path}, {error}") from None
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise ValueError(f"{path} is a damaged gzip file: {error}") from None
    if not prompts:
        raise ValueError(f"{path} has no prompts; it needs one {_EXAMPLE} a line")
    return prompts


def _decode(data: bytes) -> str:
    if data.startswith(b"\x1f\x8b"):
        data = gzip.decompress(data)
    try:
        # The docs promise UTF-16, which Windows shells write. This is how `json.loads` reads bytes.
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeDecodeError as error:
        before = error.object[: error.start].decode(error.encoding, "replace")
        cause = (
            f"byte 0x{error.object[error.start]:02x} is not valid {error.encoding.upper()}; save it as UTF-8"
        )
        raise _LineError(before, len(before), cause) from None


def _entries(text: str) -> Iterator[tuple[Any, int]]:
    """Each entry with its offset. An entry may span lines, as a pretty-printer leaves it."""
    offset = _skip_blank(text, 0)
    while offset < len(text):
        value, end = _parse(text, offset)
        if isinstance(value, list):
            for _ in value:
                offset = _skip_blank(text, offset + 1)  # past the bracket or the comma
                item, item_end = _parse(text, offset)
                yield item, offset
                offset = _skip_blank(text, item_end)
        else:
            yield value, offset
        offset = _skip_blank(text, end)


def _skip_blank(text: str, offset: int) -> int:
    blank = _BLANK.match(text, offset)
    return blank.end() if blank else offset


def _parse(text: str, offset: int) -> tuple[Any, int]:
    try:
        return json.JSONDecoder().raw_decode(text, offset)
    except json.JSONDecodeError as error:
        # An unclosed object is only noticed on a later line, so name the one where it starts.
        blamed = error.pos if text[offset] == "[" else offset
        where = f"line {error.lineno}, column {error.colno}"
        cause = f"not valid JSON ({error.msg.removesuffix(' at')} at {where}); expected {_EXAMPLE}"
        raise _LineError(text, blamed, cause) from None
    except RecursionError:
        raise _LineError(text, offset, "nested too deeply") from None


def _as_prompt(entry: Any, text: str, offset: int) -> Prompt:
    if isinstance(entry, str):
        entry = {"prompt": entry}
    if not isinstance(entry, dict):
        raise _LineError(text, offset, f"expected {_EXAMPLE}, not {_excerpt(entry)}")
    if "prompt" not in entry:
        raise _LineError(text, offset, f'no "prompt" among the keys {_excerpt(list(entry))}')
    prompt, source = entry["prompt"], entry.get("source")
    if not isinstance(prompt, str) or not prompt.strip():
        raise _LineError(text, offset, f'"prompt" must be some text, not {_excerpt(prompt)}')
    if re.search(r"[\ud800-\udfff]", f"{prompt}{source}"):
        raise _LineError(text, offset, "half of an escaped character (a lone surrogate)")
    return Prompt(prompt, "" if source is None else str(source))


def _excerpt(value: Any) -> str:
    shown = json.dumps(value)
    return shown if len(shown) <= 60 else f"{shown[:57]}..."
