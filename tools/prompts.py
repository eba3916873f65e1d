"""Reads prompt files: JSON Lines or one JSON array, as editors and shells save them."""

import json
import re
import sys
from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..engines.prompt import Prompt
from ..protocol.reading import check_nesting, describe_undecodable, failure, read_bytes, too_deep
from .prompt_forms import EXAMPLE, as_prompt

_MOST_BYTES, _MOST_INFLATED = 1 << 30, 256 << 20
_MOST_PROMPTS = 2_000_000
_BLANK = re.compile(r"[\s\ufeff]*")  # files joined with `cat` have a BOM in the middle
_parse_one = json.JSONDecoder().raw_decode


class _LineError(ValueError):
    def __init__(self, text: str, offset: int, cause: str) -> None:
        line = text.count("\n", 0, offset) + 1
        super().__init__(f"line {line}: {cause}")


def read_prompts(path: str | Path) -> list[Prompt]:
    """Raises ValueError naming the line and the cause rather than skip anything."""
    try:
        prompts = json.loads(read_bytes(path, _MOST_BYTES, most_inflated=_MOST_INFLATED), cls=_PromptsDecoder)
    except _LineError as error:
        raise ValueError(f"{path}, {error}") from None
    except UnicodeDecodeError as error:
        raise ValueError(f"{path}, {describe_undecodable(error)}") from None
    except (OSError, ValueError) as error:
        raise failure(f"read the prompts {path}", error) from None
    if not prompts:
        raise ValueError(f"{path} has no prompts; it needs one {EXAMPLE} a line")
    return prompts


class _PromptsDecoder(json.JSONDecoder):
    """Takes any number of documents, where the usual decoder takes one."""

    def decode(self, s: str, *_: Any) -> list[Prompt]:
        text, prompts = s.replace("\r\n", "\n").replace("\r", "\n"), list[Prompt]()
        for value, offset in _entries(text):
            if len(prompts) == _MOST_PROMPTS:
                raise ValueError(f"it holds more than the limit of {_MOST_PROMPTS:,} prompts")
            try:
                prompts.append(as_prompt(value))
            except ValueError as error:
                raise _LineError(text, offset, str(error)) from None
        return prompts


def _entries(text: str) -> Iterator[tuple[Any, int]]:
    """Each entry with its offset. An entry may span lines, as a pretty-printer leaves it."""
    offset = _skip_blank(text, 0)
    while offset < len(text):
        if text[offset] == "[":
            end = yield from _items(text, offset)
        else:
            value, end = _parse(text, offset)
            yield value, offset
        offset = _skip_blank(text, end)


def _items(text: str, start: int) -> Generator[tuple[Any, int], None, int]:
    """An array's items one by one, so that each is checked before the next is read. Returns its end."""
    offset = _skip_blank(text, start + 1)
    while not text.startswith("]", offset):
        item, end = _parse(text, offset)
        yield item, offset
        offset = _skip_blank(text, end)
        if text.startswith(",", offset):
            offset = _skip_blank(text, offset + 1)
        elif not text.startswith("]", offset):
            raise _LineError(text, end, "not valid JSON (expecting a comma or a closing bracket)")
    return offset + 1


def _skip_blank(text: str, offset: int) -> int:
    blank = _BLANK.match(text, offset)
    return blank.end() if blank else offset


def _parse(text: str, offset: int) -> tuple[Any, int]:
    try:
        value, end = _parse_one(text, offset)
        check_nesting(value)
    except json.JSONDecodeError as error:
        # An unclosed object is only noticed on a later line, so name the one where it starts.
        where = f"line {error.lineno}, column {error.colno}"
        cause = f"not valid JSON ({error.msg.removesuffix(' at')} at {where}); expected {EXAMPLE}"
        raise _LineError(text, offset, cause) from None
    except RecursionError:
        raise _LineError(text, offset, str(too_deep())) from None
    except ValueError as error:
        raise _LineError(text, offset, str(error)) from None
    return value, end


def for_greedy_answers(prompts: Sequence[Prompt], *, keep_length: bool) -> list[Prompt]:
    """For commands that must answer greedily to the target's own stop. It says what that sets aside."""
    neutral: dict[str, Any] = {"sampling": {}, "stop_strings": (), "stop_ids": (), "ignore_eos": False}
    neutral |= {} if keep_length else {"max_new_tokens": None}
    if count := sum(any(getattr(prompt, name) for name in neutral) for prompt in prompts):
        kinds = "sampling or stop" if keep_length else "length, sampling or stop"
        said = f"{count} of the prompts have {kinds} settings, which this command replaces with its own"
        print(f"WARNING: {said}", file=sys.stderr)
    return [replace(prompt, **neutral) for prompt in prompts] if count else list(prompts)
