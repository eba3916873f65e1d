"""Between text and tokens."""

from collections.abc import Iterable, Sequence
from typing import Any

from ..prompt import Prompt
from .chat import as_conversation, as_user_turn, is_rendered

UNFINISHED = "\N{REPLACEMENT CHARACTER}"


def encode_prompt(tokenizer: Any, prompt: str | Prompt) -> list[int]:
    """A string is a user's turn, or stands as it is for a model without a chat template."""
    prompt = Prompt(prompt) if isinstance(prompt, str) else prompt
    if sum(map(bool, (prompt.text, prompt.messages, prompt.token_ids))) > 1:
        raise ValueError("a prompt takes only one of text, messages and token_ids")
    if prompt.token_ids:
        return list(prompt.token_ids)
    if tokenizer is None:
        raise ValueError("it is text, and the engine has no tokenizer")
    text, is_whole = prompt.text, True  # whether it has its special tokens
    if prompt.raw or not tokenizer.chat_template:
        if prompt.messages or prompt.template_options:
            what = "messages or a system prompt" if prompt.messages else "tools or chat_template_kwargs"
            raise ValueError(f'the target has no chat template to take {what}; give raw "text" instead')
        is_whole = bool(tokenizer.bos_token) and text.startswith(tokenizer.bos_token)
    elif prompt.messages:
        text = as_conversation(tokenizer, prompt.messages, prompt.template_options)
    elif is_rendered(tokenizer, text):
        raise ValueError(
            'it is already in the chat template; give it as raw "text" to use it as it stands, '
            'or as "messages" to have it templated again'
        )
    else:
        text = as_user_turn(tokenizer, text, prompt.template_options)
    adds = not is_whole if prompt.add_special_tokens is None else prompt.add_special_tokens
    return tokenizer.encode(text, add_special_tokens=adds)


def encode_prompts(tokenizer: Any, prompts: Iterable[str | Prompt], vocab_size: int) -> list[list[int]]:
    """An error names the prompt by its place, from 1."""
    encoded = []
    for number, prompt in enumerate(prompts, 1):
        try:
            token_ids = encode_prompt(tokenizer, prompt)
        except ValueError as error:
            raise ValueError(f"prompt {number}: {error}") from error
        if not token_ids:
            raise ValueError(f"prompt {number} is empty")
        if min(token_ids) < 0 or max(token_ids) >= vocab_size:
            raise ValueError(f"prompt {number} has a token id outside the target's 0 to {vocab_size - 1}")
        encoded.append(token_ids)
    return encoded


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
