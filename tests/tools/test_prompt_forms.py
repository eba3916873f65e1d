"""From a line of a chat log or a data set to the text that the target reads."""

import json

import pytest

from dspark.engines.transformers.text import encode_prompt
from dspark.tools.prompt_forms import as_prompt
from dspark.tools.prompts import for_greedy_answers
from support.targets import byte_tokenizer

TEMPLATE = (
    "{% for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}"
    "{% for m in messages %}<t>{{ m.role }}:{{ m.content }}"
    "{% for call in m.tool_calls or [] %}({{ call.function.arguments.city }}){% endfor %}</t>{% endfor %}"
    "{% if add_generation_prompt %}<t>assistant:{{ '.' if enable_thinking is false }}{% endif %}"
)
ONLY_THE_FIRST = "Q: {{ messages[0].content }} A:"
TOOLS = [{"type": "function", "function": {"name": "weather"}}]
CALL = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
HI, RULE = {"role": "user", "content": "hi"}, {"role": "system", "content": "rule"}
ASKED, RULED = "<t>user:hi</t><t>assistant:", "<t>system:rule</t><t>user:hi</t><t>assistant:"
CALLED = [
    HI,
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "content": "wet"},
]


@pytest.fixture(scope="module")
def read():
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<t>", "</t>"]})

    def text_of(entry, template=TEMPLATE):
        tokenizer.chat_template = template
        return tokenizer.decode(encode_prompt(tokenizer, as_prompt(entry)))

    return text_of


def shared(*turns):
    return [{"from": speaker, "value": text} for speaker, text in turns]


@pytest.mark.parametrize(
    ("entry", "text"),
    [
        ({"prompt": "hi", "id": 3, "n": 1, "tools": [], "temperature": None}, ASKED),
        ({"prompt": "hi", "system": "rule"}, RULED),
        ({"messages": [RULE, HI], "model": "any", "prompt": "hi"}, RULED),
        ({"messages": [{**RULE, "role": "developer"}, HI]}, RULED),
        ({"prompt": [RULE, HI]}, RULED),
        ({"custom_id": "1", "url": "/v1/chat/completions", "body": {"messages": [HI]}}, ASKED),
        ({"custom_id": "1", "url": "/v1/completions", "body": {"prompt": "hi"}}, "hi"),
        ({"conversations": shared(("system", "rule"), ("human", "hi"), ("gpt", "the old answer"))}, RULED),
        ({"conversations": shared(("human", "hi")), "tools": json.dumps(TOOLS)}, f"[weather]{ASKED}"),
        (
            {"messages": [{"role": "user", "content": [{"type": "text", "text": each} for each in "ab"]}]},
            "<t>user:a\nb</t><t>assistant:",
        ),
        (
            {"messages": CALLED, "tools": TOOLS},
            "[weather]<t>user:hi</t><t>assistant:(Oslo)</t><t>tool:wet</t><t>assistant:",
        ),
        (
            {"messages": [HI, {"role": "assistant", "content": "So"}], "continue_final_message": True},
            f"{ASKED}So",
        ),
        ({"prompt": "hi", "chat_template_kwargs": {"enable_thinking": False}}, f"{ASKED}."),
        ({"messages": [HI], "extra_body": {"chat_template_kwargs": {"enable_thinking": False}}}, f"{ASKED}."),
        ({"text": ASKED}, ASKED),
        ({"prompt": "hi", "raw": True}, "hi"),
        ({"prompt_token_ids": [71, 72]}, "hi"),
        ({"prompt": "Is <t> like </t>?"}, "<t>user:Is <t> like </t>?</t><t>assistant:"),
    ],
)
def test_each_form_gives_its_text(read, entry, text):
    assert read(entry) == text


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"prompt": ASKED}, "already in the chat template"),
        ({"prompt": "<t>user:hi</t>"}, "already in the chat template"),
        ({"prompt": "hi", "response_format": {"type": "json_object"}}, '"response_format" is not supported'),
        ({"prompt": "hi", "tool_choice": "required"}, '"tool_choice" is not supported'),
        ({"prompt": "hi", "input": "more"}, '"input" is not part of the prompt'),
        ({"prompt": "hi", "System": "rule"}, 'write the key "System" as "system"'),
        ({"prompt": "hi", "top_p": float("nan")}, '"top_p" must be above 0 and at most 1, not NaN'),
        ({"prompt": "hi", "max_tokens": 0}, '"max_tokens" must be a whole number from 1, not 0'),
        ({"prompt": "hi", "max_tokens": 1, "max_new_tokens": 2}, "disagree"),
        ({"prompt": "hi", "seed": 1, "sampling_params": {"seed": 2}}, '"seed" is given twice'),
        ({"prompt": "hi", "chat_template_kwargs": {"tokenize": True}}, "cannot set 'tokenize'"),
        ({"prompt": "other", "messages": [HI]}, "each give a prompt"),
        ({"text": "hi", "system": "rule"}, '"system" needs the chat template'),
        ({"input_ids": [1, -100]}, "must be a list of token ids"),
        ({"messages": "hi"}, "must be a list of messages"),
        ({"messages": [{"role": "assistant", "content": "hi"}]}, "nothing to answer"),
        ({"messages": [HI, {"role": "narrator", "content": "hi"}]}, "message 2: its role must be"),
        ({"messages": [{"role": "user"}]}, "message 1: its content must be"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "only text parts"),
        ({"messages": [{"role": "user", "content": "\ud83d"}]}, "lone surrogate"),
    ],
)
def test_what_is_not_obeyed_is_refused_by_name(read, entry, message):
    with pytest.raises(ValueError, match=message):
        read(entry)


@pytest.mark.parametrize(
    ("entry", "template", "message"),
    [
        ({"messages": [RULE, HI]}, ONLY_THE_FIRST, "leaves out message 2"),
        ({"prompt": "hi", "tools": TOOLS}, ONLY_THE_FIRST, 'leaves "tools" out'),
        (
            {"messages": CALLED},
            "{% for m in messages %}{{ m.content }}{% endfor %}",
            'leaves "tool_calls" out',
        ),
        ({"prompt": "Q: hi A:"}, ONLY_THE_FIRST, "already in the chat template"),
        ({"prompt": "hi", "system": "rule"}, None, "no chat template to take messages or a system prompt"),
    ],
)
def test_what_a_template_would_drop_is_refused(read, entry, template, message):
    with pytest.raises(ValueError, match=message):
        read(entry, template)


def test_a_line_has_its_own_settings_and_greedy_commands_say_that_they_replace_them(capsys):
    prompt = as_prompt({"prompt": "hi", "max_completion_tokens": 9.0, "top_k": -1, "top_p": 1, "stop": "\n"})
    assert (prompt.max_new_tokens, prompt.sampling, prompt.stop_strings) == (
        9,
        {"top_k": 0, "top_p": 1},
        ("\n",),
    )
    assert for_greedy_answers([prompt], keep_length=True) == [as_prompt({"prompt": "hi", "max_tokens": 9})]
    assert "1 of the prompts have sampling or stop settings" in capsys.readouterr().err


def test_a_plain_prompt_keeps_the_fingerprint_that_unfinished_work_has():
    assert as_prompt({"prompt": "hi", "source": "a"}).content() == "hi" != as_prompt({"text": "hi"}).content()
