"""What a checkpoint may leave unsaid. A wrong guess would only draft badly, so none is made."""

from dataclasses import dataclass, replace
from typing import Any, Self

from ..errors import CheckpointError
from .keys import Keys

CONVENTIONS_KEY = "dspark_conventions"
_VERSION = 1
_CHOICES = {"block_layout": ("anchor", "mask"), "tap_ids": ("input", "output")}


@dataclass(frozen=True)
class Conventions:
    """The user's answers. None leaves a question to the checkpoint."""

    target: str | None = None
    block_layout: str | None = None  # the row that gives the first draft
    tap_ids: str | None = None  # whether a listed layer's input or its output is tapped
    ignore_keys: tuple[str, ...] = ()  # unknown ones that the user vouches for

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in (None, *choices):
                raise ValueError(f"{_flag(name)} must be {' or '.join(choices)}, not {value!r}")

    def over(self, document: Keys) -> Self:
        """These answers, and where there is none, those that were saved in a config."""
        if CONVENTIONS_KEY not in document:
            return self
        saved = document.section(CONVENTIONS_KEY)
        saved.require_version("format_version", _VERSION)
        answers = {name: saved.choice(name, None, *choices) for name, choices in _CHOICES.items()}
        answers["target"] = saved.get("target", str, default=None)
        return replace(self, **{name: getattr(self, name) or answer for name, answer in answers.items()})

    def saved(self) -> dict[str, Any]:
        """The keys that make a copy of the config load without these answers."""
        answers = {name: value for name in ("target", *_CHOICES) if (value := getattr(self, name))}
        return {CONVENTIONS_KEY: {"format_version": _VERSION, **answers}} if answers else {}

    def first_draft_row(self, known: str | None, doubt: str = "") -> int:
        question = "anchor if the anchor's own row gives the first draft, or mask if the next row does"
        return int(self._settle("block_layout", known, doubt, question) == "mask")

    def tap_shift(self, known: str | None, doubt: str = "") -> int:
        """What turns a listed id into the layer that the tap enters."""
        question = "input if a tap is what enters the listed layer, or output if it is what leaves it"
        return int(self._settle("tap_ids", known, doubt, question) == "output")

    def _settle(self, name: str, known: str | None, doubt: str, question: str) -> str:
        given = getattr(self, name)
        if known and given not in (None, known):
            raise CheckpointError(f"{_flag(name)} is {given}, but this checkpoint's is {known}; leave it out")
        if answer := known or given:
            return answer
        raise CheckpointError(f"config.json is ambiguous: {doubt}. Pass {_flag(name)} {question}")


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"
