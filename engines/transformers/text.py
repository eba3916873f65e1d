"""Between text and tokens."""

from collections.abc import Sequence
from typing import Any

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"


def encode_prompt(tokenizer: Any, text: str) -> list[int]:
    """The text as a user's turn, or as it stands for a model without a chat template."""
    if not tokenizer.chat_template:
        return tokenizer.encode(text)
    messages = [{"role": "user", "content": text}]
    chat = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    return tokenizer.encode(chat, add_special_tokens=False)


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
        if not piece or (piece.endswith(_UNFINISHED) and not last):
            return ""
        self._shown, self._held = self._held, []
        return piece
