"""Makes text from a checkpoint, a log or a peer safe to show."""

import logging
import re

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_COLOURS = re.compile(r"\x1b\[[0-9;]*m")


def printable(text: str, limit: int | None = None) -> str:
    """For a name: one line, with whatever would act, reorder or hide spelled out."""
    if limit and len(text) > limit:
        text = text[: limit - 1] + "…"
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def harmless(text: str) -> str:
    """For prose: it keeps its lines, tabs and joiners, and spells out only what a terminal would obey."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


class _HarmlessRecord(logging.LogRecord):
    def getMessage(self) -> str:
        return harmless(_COLOURS.sub("", super().getMessage()))  # transformers colours its own warnings


def make_logs_harmless() -> None:
    """For an entry point. It covers other libraries too, which quote configs and tensors' names."""
    logging.setLogRecordFactory(_HarmlessRecord)
