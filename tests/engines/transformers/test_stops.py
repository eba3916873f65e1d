"""Stop strings, and the chat template's end of turn."""

import pytest
import torch

from dspark.engines.transformers import Engine
from dspark.engines.transformers.stops import Stops
from support.targets import ScriptedClient, byte_tokenizer, drafts_from, greedy_reference, tiny_target

STOP, END, START = 256, 257, 258
TURNS = "{% for m in messages %}<start>{{ m.content }}CLOSE{% endfor %}"


@pytest.fixture
def tokenizer():
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["<end>", "<start>"], special_tokens=True)
    return tokenizer


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (TURNS.replace("CLOSE", "<end>\n"), {STOP, END}),
        (TURNS.replace("CLOSE", " <end>") + "<start>", {STOP, END}),  # it always opens another turn
        (TURNS.replace("CLOSE", "<end><stop>"), {STOP}),
        (TURNS.replace("CLOSE", "\n###<end>"), {STOP}),
        (TURNS.replace("CLOSE", "{{ '<stop>' if loop.last else '<end>' }}"), {STOP}),
        ("{{ raise_exception('needs a system turn') }}", {STOP}),
        (None, {STOP}),
    ],
)
def test_the_special_token_that_closes_the_last_turn_is_a_stop(tokenizer, template, expected):
    model = tiny_target(vocab_size=260, eos_token_id=STOP)
    tokenizer.chat_template = template
    assert Engine(model, tokenizer).stop_ids == expected


def test_the_end_of_turn_ends_an_answer_unless_stop_ids_replace_it(tokenizer):
    model = tiny_target(vocab_size=260, eos_token_id=STOP)
    model.generation_config.sequence_bias = [[[END], 100.0]]
    tokenizer.chat_template = TURNS.replace("CLOSE", "<end>")
    engine = Engine(model, tokenizer)
    assert engine.generate(["hi"], max_new_tokens=3)[0].token_ids == [END]
    assert engine.generate(["hi"], max_new_tokens=3, stop_ids=[STOP])[0].token_ids == [END] * 3


@pytest.mark.parametrize("start", [-1, 1, 4, 8])
def test_a_stop_string_ends_a_block_where_transformers_ends(tokenizer, start):
    model, prompt = tiny_target(vocab_size=64), [3, 14, 15]  # these ids are ASCII
    text = prompt + greedy_reference(model, prompt, 16)
    model.generation_config.stop_strings = ["never", tokenizer.decode(text[3 + start :][:2])]
    expected = model.generate(torch.tensor([prompt]), max_new_tokens=16, tokenizer=tokenizer)[0, 3:].tolist()
    engine = Engine(model, tokenizer, client=ScriptedClient(model, drafts_from(text)))
    [completion] = engine.generate([prompt], max_new_tokens=16)
    assert (completion.token_ids, completion.finish_reason) == (expected, "stop")
    assert completion.accepted == sum(completion.offered_by_position)


@pytest.mark.parametrize(("text", "stop", "ends"), [("a€b€", "€", [4, 8]), ("aaab", "aa", [2, 3])])
def test_only_the_token_that_completes_a_string_stops(tokenizer, text, stop, ends):
    ids, stops = tokenizer.encode(text), Stops(strings=(stop,), tokenizer=tokenizer)
    assert [n for n in range(2, len(ids) + 1) if stops.end(ids[:1], ids[1:n])] == ends


def test_stops_that_cannot_work_are_refused(tokenizer):
    with pytest.raises(ValueError, match="need a tokenizer"):
        Engine(tiny_target()).stream([[1]], stop_strings=["x"])
    with pytest.raises(ValueError, match="not empty"):
        Engine(tiny_target(), tokenizer).stream([[1]], stop_strings=[""])
