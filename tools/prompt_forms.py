"""One entry of a prompt file, in the forms that chat logs and data sets have.

A key that would change the prompt or the answer is obeyed or refused by name. Other keys are a record's own.
"""

import json
import re
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from ..engines.prompt import Prompt
from ..protocol.reading import check_nesting

EXAMPLE = '{"prompt": "..."}'

_Ids = list[Annotated[int, Meta(ge=0)]]
_Text = Annotated[str, Meta(min_length=1)]
_Finite = Annotated[float, Meta(ge=-1e30, le=1e30)]
_SWITCH, _LENGTH = (bool, "true or false"), (Annotated[int, Meta(ge=1)], "a whole number from 1")

_CONVERSATIONS = ("messages", "conversations", "conversation")
_TOKEN_IDS = ("prompt_token_ids", "input_ids", "token_ids")
_SYSTEMS = ("system", "system_prompt")
_LENGTHS = ("max_tokens", "max_completion_tokens", "max_new_tokens")
_SECTIONS = ("body", "extra_body", "sampling_params")  # their keys count as the entry's own
_SAMPLING: dict[str, tuple[Any, str]] = {
    "temperature": (Annotated[float, Meta(ge=0, le=1e30)], "a number from 0"),
    "top_p": (Annotated[float, Meta(gt=0, le=1)], "above 0 and at most 1"),
    "top_k": (Annotated[int, Meta(ge=-1)], "a whole number from -1"),
    "frequency_penalty": (_Finite, "a number"),
    "presence_penalty": (_Finite, "a number"),
    "repetition_penalty": (Annotated[float, Meta(gt=0, le=1e30)], "a number above 0"),
    "seed": (Annotated[int, Meta(ge=0)], "a whole number from 0"),
}
_TEMPLATE_OPTIONS: dict[str, tuple[Any, str]] = {
    **dict.fromkeys(("tools", "documents"), (list[dict[str, Any]], "a list of objects")),
    **dict.fromkeys(("enable_thinking", "add_generation_prompt", "continue_final_message"), _SWITCH),
    "reasoning_effort": (str, "text"),
}
_TYPES: dict[str, tuple[Any, str]] = {
    **_SAMPLING,
    **_TEMPLATE_OPTIONS,
    **dict.fromkeys(_LENGTHS, _LENGTH),
    **dict.fromkeys(_SYSTEMS, (str, "text")),
    **dict.fromkeys((*_TOKEN_IDS, "stop_token_ids"), (_Ids, "a list of token ids")),
    **dict.fromkeys(("raw", "add_special_tokens", "ignore_eos"), _SWITCH),
    "chat_template_kwargs": (dict[str, Any], "an object"),
    "stop": (_Text | list[_Text], "text or a list of texts"),
}
_UNSUPPORTED = """
    allowed_token_ids audio audios bad_words chat_template function_call functions guided_choice
    guided_grammar guided_json guided_regex history image images instructions logit_bias min_p min_tokens
    multi_modal_data prompt_embeds structured_outputs suffix truncate_prompt_tokens use_beam_search
    video videos
"""
# Refused, unless their value is empty or one of these.
_HARMLESS: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(_UNSUPPORTED.split(), ()),
    **dict.fromkeys(("n", "best_of", "typical_p"), (1,)),
    "tool_choice": ("auto", "none"),
    "response_format": ({"type": "text"},),
}
_INGREDIENTS = ("instruction", "input", "context")  # data sets keep them beside the prompt made of them
_KNOWN = {"prompt", "text", "source", *_CONVERSATIONS, *_SECTIONS, *_TYPES, *_HARMLESS, *_INGREDIENTS}
_ROLES = {name: name for name in ("system", "developer", "user", "assistant", "tool")}
_ROLES |= {"human": "user", "observation": "tool"}
_ROLES |= dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model"), "assistant")
_MESSAGE_KEYS = ("role", "from", "content", "value", "tool_calls")


def as_prompt(entry: Any) -> Prompt:
    """Raises ValueError, naming the key at fault."""
    if isinstance(entry, str):
        entry = {"prompt": entry}
    if not isinstance(entry, dict):
        raise ValueError(f"expected {EXAMPLE}, not {_excerpt(entry)}")
    keys = _checked_keys(entry)
    options = _merged(
        keys.get("chat_template_kwargs", {}), {n: keys[n] for n in _TEMPLATE_OPTIONS if n in keys}
    )
    content, stop = _content(keys, options), keys.get("stop", ())
    sampling = {name: keys[name] for name in _SAMPLING if name in keys}
    prompt = Prompt(
        **content,
        source=str(keys.get("source", "")),
        template_options=options,
        add_special_tokens=keys.get("add_special_tokens"),
        max_new_tokens=_one_of(keys, _LENGTHS),
        sampling=sampling | ({"top_k": 0} if sampling.get("top_k") == -1 else {}),
        stop_strings=(stop,) if isinstance(stop, str) else tuple(stop),
        stop_ids=tuple(keys.get("stop_token_ids", ())),
        ignore_eos=keys.get("ignore_eos", False),
    )
    shown = json.dumps([prompt.content(), prompt.source, prompt.stop_strings], ensure_ascii=False)
    if re.search(r"[\ud800-\udfff]", shown):
        raise ValueError("half of an escaped character (a lone surrogate)")
    for name in filter(keys.get, _INGREDIENTS):
        if (
            isinstance(keys[name], str)
            and json.dumps(keys[name].strip(), ensure_ascii=False)[1:-1] not in shown
        ):
            raise ValueError(f'"{name}" is not part of the prompt; put it there, or remove the key')
    return prompt


def _checked_keys(entry: dict[str, Any]) -> dict[str, Any]:
    """In one level, typed, and without nulls."""
    keys = _merged({}, entry)
    for name in _SECTIONS:
        if isinstance(keys.get(name), dict):
            keys = _merged(keys, keys.pop(name))
    _check_spelling(keys, _KNOWN)
    for name, value in keys.items():
        if name in _HARMLESS and value and value not in _HARMLESS[name]:
            raise ValueError(f'"{name}" is not supported, and would change the prompt or its answer')
        if name in _TYPES:
            kind, wanted = _TYPES[name]
            try:
                # Not strictly, since a data frame writes 64 as 64.0.
                keys[name] = msgspec.convert(
                    _unquoted(value) if name == "tools" else value, kind, strict=False
                )
            except msgspec.ValidationError:
                raise ValueError(f'"{name}" must be {wanted}, not {_excerpt(value)}') from None
    return {name: value for name, value in keys.items() if name not in _TYPES or value not in ([], "")}


def _content(keys: dict[str, Any], options: dict[str, Any]) -> dict[str, Any]:
    """Those of a `Prompt`'s fields that hold its words."""
    names = [name for name in (*_CONVERSATIONS, *_TOKEN_IDS, "prompt") if name in keys]
    if not names and "text" not in keys:
        raise ValueError(f'no "prompt", "messages" or "text" among the keys {_excerpt(list(keys))}')
    name, *others = names or ["text"]
    value, system = keys[name], _one_of(keys, _SYSTEMS)
    is_list = isinstance(value, list) and len(value) > 0
    if name in _CONVERSATIONS or (is_list and isinstance(value[0], dict)):
        if not is_list:
            raise ValueError(f'"{name}" must be a list of messages, not {_excerpt(value)}')
        messages = [_message(each, number) for number, each in enumerate(value, 1)]
        if others == ["prompt"] and any(each["content"] == keys["prompt"] for each in messages):
            others = []  # it repeats a turn
        content: dict[str, Any] = {"messages": _up_to_the_answer(messages, options)}
    elif is_list and all(type(each) is int and each >= 0 for each in value):
        content = {"token_ids": value}
    elif not isinstance(value, str) or not value.strip():
        raise ValueError(f'"{name}" must be some text, not {_excerpt(value)}')
    elif keys.get("raw", name == "text" or keys.get("url") == "/v1/completions"):
        content = {"text": value, "raw": True}
    else:
        content = {"messages": [{"role": "user", "content": value}]} if system else {"text": value}
    if others:
        raise ValueError(f'"{name}" and "{others[0]}" each give a prompt; keep one')
    if ("raw" in content or "token_ids" in content) and (system or options):
        unused = "system" if system else next(iter(options))
        raise ValueError(
            f'"{unused}" needs the chat template, which raw text and token ids don\'t go through'
        )
    if "messages" in content and keys.get("raw"):
        raise ValueError(f'"raw" is for text, and "{name}" is a conversation')
    if system and content["messages"][0] != (opening := {"role": "system", "content": system}):
        content["messages"].insert(0, opening)
    return content


def _up_to_the_answer(messages: list[dict[str, Any]], options: dict[str, Any]) -> list[dict[str, Any]]:
    """A log's last turn is the answer that was given then, which the target now writes anew."""
    if not options.get("continue_final_message") and options.get("add_generation_prompt", True):
        while messages and messages[-1]["role"] == "assistant":
            messages.pop()
    if not any(each["content"] for each in messages):
        raise ValueError("the conversation has nothing to answer")
    return messages


def _message(given: Any, number: int) -> dict[str, Any]:
    """In OpenAI's form, with its other keys kept for the template."""
    try:
        if not isinstance(given, dict):
            raise ValueError(f"expected an object, not {_excerpt(given)}")
        given = _merged({}, given)
        _check_spelling(given, set(_MESSAGE_KEYS))
        role, content = _one_of(given, ("role", "from")), _one_of(given, ("content", "value"))
        if not isinstance(role, str) or role.lower() not in _ROLES:
            raise ValueError(f"its role must be system, user, assistant or tool, not {_excerpt(role)}")
        if unsupported := next(filter(given.get, ("function_call", "images", "audio")), None):
            raise ValueError(f'"{unsupported}" is not supported')
        message = {name: value for name, value in given.items() if name not in _MESSAGE_KEYS}
        if calls := given.get("tool_calls"):
            message["tool_calls"], content = _tool_calls(calls), content or ""
        if isinstance(content, list):
            content = list(map(_text_part, content))
        elif not isinstance(content, str):
            raise ValueError(f"its content must be text or a list of text parts, not {_excerpt(content)}")
    except ValueError as error:
        raise ValueError(f"message {number}: {error}") from None
    return {"role": _ROLES[role.lower()], "content": content, **message}


def _text_part(part: Any) -> str:
    match part:
        case str(text) | {"type": "text" | "input_text" | "output_text", "text": str(text)}:
            return text
    raise ValueError(f"only text parts are supported, not {_excerpt(part)}")


def _tool_calls(calls: Any) -> list[Any]:
    """The API quotes a call's arguments, and templates take them as an object."""
    unquoted = []
    listed: list[Any] = calls if isinstance(calls, list) else [calls]
    for call in listed:
        match call:
            case {"function": {"name": str()} as function}:
                arguments = _unquoted(function.get("arguments") or {})
                unquoted.append({**call, "function": {**function, "arguments": arguments}})
            case _:
                raise ValueError(f'"tool_calls" must be a list of function calls, not {_excerpt(calls)}')
    return unquoted


def _unquoted(value: Any) -> Any:
    """What a string of JSON holds. A model may have written one that isn't valid, which stays as it is."""
    if not isinstance(value, str):
        return value
    try:
        check_nesting(held := json.loads(value or "[]"))
    except (ValueError, RecursionError):
        return value
    return held


def _merged(first: dict[str, Any], second: dict[str, Any]) -> dict[str, Any]:
    merged = dict(first)
    for name, value in second.items():
        if value is None:
            continue
        if name in first and name in _KNOWN and first[name] != value:
            raise ValueError(f'"{name}" is given twice, with different values')
        merged[name] = value
    return merged


def _one_of(keys: dict[str, Any], names: tuple[str, ...]) -> Any:
    given = [name for name in names if name in keys]
    if any(keys[name] != keys[given[0]] for name in given[1:]):
        raise ValueError(f'"{given[0]}" and "{given[-1]}" disagree; keep one')
    return keys[given[0]] if given else None


def _check_spelling(keys: dict[str, Any], known: set[str]) -> None:
    for name in keys.keys() - known:
        meant = re.sub(r"(?<=[a-z])(?=[A-Z])|[ -]", "_", name.strip()).lower()
        if meant in known:
            raise ValueError(f'write the key {_excerpt(name)} as "{meant}"')


def _excerpt(value: Any) -> str:
    shown = json.dumps(value)
    return shown if len(shown) <= 60 else f"{shown[:57]}..."
