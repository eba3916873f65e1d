"""A conversation in the target's chat template. What the template would leave out is refused."""

import inspect
import logging
import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from jinja2 import TemplateError

logger = logging.getLogger("dspark.engines")

Messages = Sequence[Mapping[str, Any]]

_QUESTION, _ANSWER = "70418253", "96025871"  # no template has these of its own, or changes them
_MARK = re.compile(rf"{_QUESTION}(\d+){_ANSWER}")
_ATTACHMENTS = ("tools", "documents")
_ENDINGS = ("add_generation_prompt", "continue_final_message")


def as_user_turn(tokenizer: Any, text: str, options: Mapping[str, Any] | None = None) -> str:
    messages = _turns(text)
    if options:
        return as_conversation(tokenizer, messages, options)
    return _render(tokenizer, messages, _takes_parts(tokenizer))


def as_conversation(tokenizer: Any, messages: Messages, options: Mapping[str, Any]) -> str:
    """OpenAI's `messages`, and then the opening of the model's turn. `options` go to the template."""
    template, parts = str(tokenizer.chat_template), _takes_parts(tokenizer)
    if "developer" not in template:
        messages = [{**each, "role": "system"} if each["role"] == "developer" else each for each in messages]
    for name in options.keys() - {*_ATTACHMENTS, *_ENDINGS}:
        if name in inspect.signature(tokenizer.apply_chat_template).parameters:
            raise ValueError(f"chat_template_kwargs cannot set {name!r}")
        if name not in template:
            _warn_of_unread(name)
    text = _render(tokenizer, messages, parts, options)
    for name in filter(options.get, _ATTACHMENTS):
        if text == _render(tokenizer, messages, parts, {**options, name: None}):
            raise ValueError(f'the target\'s chat template leaves "{name}" out')
    _check_messages(tokenizer, messages, parts, options)
    return text


def after_answer(tokenizer: Any) -> str:
    """What the chat template puts after the model's turn, when that is the last. Empty if it doesn't say."""
    if not tokenizer.chat_template:
        return ""
    turns, ending = _turns(_QUESTION, _ANSWER), {"add_generation_prompt": False}
    try:
        return _render(tokenizer, turns, _takes_parts(tokenizer), ending).partition(_ANSWER)[2]
    except ValueError:  # prompts that are token ids need no template
        return ""


def is_rendered(tokenizer: Any, text: str) -> bool:
    """Whether the text has been through the chat template. Merely to mention its marks is not enough."""
    sample, text = as_user_turn(tokenizer, _QUESTION), text.strip()
    before, _, after = map(str.strip, sample.partition(_QUESTION))
    if before and after and text.endswith(after) and before.split()[-1] in text[: -len(after)]:
        return True
    if text[:1].isalnum():  # spares most prompts the search
        return False
    marks = tuple(mark for mark in tokenizer.get_added_vocab() if mark.strip() and mark in sample)
    return text.startswith(marks) and sum(map(text.count, marks)) > 1


def _check_messages(tokenizer: Any, messages: Messages, parts: bool, options: Mapping[str, Any]) -> None:
    """Templates skip roles and keys that they don't know, without a word."""
    marked = list(messages)
    for number, message in enumerate(messages, 1):
        if _has_only_text(message):
            *earlier, last = _texts(message)
            marked[number - 1] = {**message, "content": [*earlier, f"{last}{_QUESTION}{number}{_ANSWER}"]}
    found = set(map(int, _MARK.findall(_render(tokenizer, marked, parts, options))))
    for number, message in enumerate(messages, 1):
        if _has_only_text(message) and number not in found:
            raise ValueError(f"the target's chat template leaves out message {number} ({message['role']!r})")
    if any(each.get("tool_calls") for each in messages) and "tool_calls" not in str(tokenizer.chat_template):
        raise ValueError('the target\'s chat template leaves "tool_calls" out')


def _has_only_text(message: Mapping[str, Any]) -> bool:
    return any(_texts(message)) and not message.get("tool_calls")


@lru_cache(maxsize=64)
def _warn_of_unread(name: str) -> None:
    logger.warning("chat_template_kwargs has %.80r, which the target's chat template never reads", name)


def _takes_parts(tokenizer: Any) -> bool:
    """Some vision-language templates read only a list of parts, and drop a plain string without a word."""
    fault = ValueError("the target's chat template leaves the prompt out")
    for parts in (False, True):
        try:
            if _QUESTION in _render(tokenizer, _turns(_QUESTION), parts):
                return parts
        except ValueError as error:
            fault = error
    raise fault


def _turns(*texts: str) -> Messages:
    return [{"role": role, "content": text} for role, text in zip(("user", "assistant"), texts, strict=False)]


def _texts(message: Mapping[str, Any]) -> list[str]:
    content = message.get("content") or ""
    if isinstance(content, str):
        return [content]
    if not all(isinstance(part, str) or part.get("type") == "text" for part in content):
        raise ValueError("a message has a part that is not text")
    return [part if isinstance(part, str) else part["text"] for part in content]


def _render(tokenizer: Any, messages: Messages, parts: bool, options: Mapping[str, Any] | None = None) -> str:
    """Text parts are joined by newlines for a template that takes strings, as vLLM joins them."""
    shaped = []
    for message in messages:
        texts = _texts(message)
        content = [{"type": "text", "text": text} for text in texts] if parts else "\n".join(texts)
        shaped.append({**message, "content": content})
    options = options or {}
    options = {"add_generation_prompt": not options.get("continue_final_message"), **options}
    try:
        return tokenizer.apply_chat_template(shaped, tokenize=False, **options)
    except (TemplateError, TypeError) as error:
        raise ValueError(f"the target's chat template fails: {error}") from error
