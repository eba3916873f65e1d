"""Between text and tokens."""

from collections.abc import Sequence
from typing import Any

from jinja2 import TemplateError

UNFINISHED = "\N{REPLACEMENT CHARACTER}"
_QUESTION, _ANSWER = "70418253", "96025871"  # no template has these of its own, or changes them


def encode_prompt(tokenizer: Any, text: str) -> list[int]:
    """The text as a user's turn, or as it stands for a model without a chat template."""
    if not tokenizer.chat_template:
        return tokenizer.encode(text)
    return tokenizer.encode(as_user_turn(tokenizer, text), add_special_tokens=False)


def as_user_turn(tokenizer: Any, text: str) -> str:
    return _render(tokenizer, [text], _takes_parts(tokenizer))


def after_answer(tokenizer: Any) -> str:
    """What the chat template puts after the model's turn, when that is the last. Empty if it doesn't say."""
    if not tokenizer.chat_template:
        return ""
    try:
        return _render(tokenizer, [_QUESTION, _ANSWER], _takes_parts(tokenizer)).partition(_ANSWER)[2]
    except ValueError:  # prompts that are token ids need no template
        return ""


def _takes_parts(tokenizer: Any) -> bool:
    """Some vision-language templates read only a list of parts, and drop a plain string without a word."""
    fault = ValueError("the target's chat template leaves the prompt out")
    for parts in (False, True):
        try:
            if _QUESTION in _render(tokenizer, [_QUESTION], parts):
                return parts
        except ValueError as error:
            fault = error
    raise fault


def _render(tokenizer: Any, turns: Sequence[str], parts: bool) -> str:
    """A user's turn, and then the model's turn or the opening of it."""
    messages = [
        {"role": role, "content": [{"type": "text", "text": text}] if parts else text}
        for role, text in zip(("user", "assistant"), turns, strict=False)
    ]
    try:
        return tokenizer.apply_chat_template(messages, add_generation_prompt=len(turns) == 1, tokenize=False)
    except (TemplateError, TypeError) as error:
        raise ValueError(f"the target's chat template fails: {error}") from error


def decode(tokenizer: Any, token_ids: Sequence[int]) -> str:
    if tokenizer is None:
        return ""
    return tokenizer.decode(token_ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)


class TextStream:
    """Turns tokens into text as they come, holding back a character until its last byte is there."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._shown: list[int] = []  # the last piece, since a token's leading space depends on it
        self._held: list[int] = []

    def push(self, token_id: int, *, last: bool) -> str:
        if self._tokenizer is None:
            return ""
        self._held.append(token_id)
        shown = decode(self._tokenizer, self._shown)
        piece = decode(self._tokenizer, self._shown + self._held)[len(shown) :]
        if not piece or (piece.endswith(UNFINISHED) and not last):
            return ""
        self._shown, self._held = self._held, []
        return piece
