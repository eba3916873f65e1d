import pytest
import tokenizers
from hypothesis import example, given
from hypothesis import strategies as st
from transformers import PreTrainedTokenizerFast

from dspark.engines.transformers.text import TextStream, decode, encode_prompt
from support.targets import byte_tokenizer


@pytest.fixture(scope="module")
def tokenizer():
    return byte_tokenizer()


def pieces(tokenizer, token_ids):
    stream = TextStream(tokenizer)
    return [stream.push(token, last=count == len(token_ids)) for count, token in enumerate(token_ids, 1)]


@given(text=st.text())
@example(text="naïve 日本語 👨‍💻 it 's .")
def test_pieces_are_whole_characters(tokenizer, text):
    assert "".join(pieces(tokenizer, tokenizer.encode(text))) == text


@given(token_ids=st.lists(st.integers(0, 256), max_size=20))
def test_pieces_add_up_to_the_text_even_for_broken_bytes(tokenizer, token_ids):
    assert "".join(pieces(tokenizer, token_ids)) == decode(tokenizer, token_ids)


def test_a_character_comes_with_its_last_byte(tokenizer):
    assert pieces(tokenizer, tokenizer.encode("a€b")) == ["a", "", "", "€", "b"]


def test_spaces_survive_a_tokenizer_that_strips_the_first():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"▁one": 0, "▁two": 1, "<s>": 2}, "<s>"))
    words.decoder = tokenizers.decoders.Metaspace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, bos_token="<s>")
    assert pieces(tokenizer, [0, 1, 2, 0]) == ["one", " two", "", " one"]


def test_the_chat_template_is_applied_if_there_is_one():
    tokenizer = byte_tokenizer()
    assert decode(tokenizer, encode_prompt(tokenizer, "hi")) == "hi"
    tokenizer.chat_template = "{{messages[0].role}}: {{messages[0].content}}{{' A:' * add_generation_prompt}}"
    assert decode(tokenizer, encode_prompt(tokenizer, "hi")) == "user: hi A:"


def test_a_template_that_reads_only_parts_gets_parts_and_one_that_drops_the_prompt_is_refused():
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = "Q:{% for part in messages[0].content %}{{ part.text }}{% endfor %}"
    assert decode(tokenizer, encode_prompt(tokenizer, "hi")) == "Q:hi"
    for template, message in (("Q:", "leaves the prompt out"), ("{{ raise_exception('no') }}", "fails: no")):
        tokenizer.chat_template = template
        with pytest.raises(ValueError, match=message):
            encode_prompt(tokenizer, "hi")
