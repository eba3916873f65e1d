"""Whatever is drafted, the text is transformers' own, and the counts say what happened."""

import subprocess
import sys

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from dspark.engines.transformers import Engine
from dspark.engines.transformers.loading import pack_linears
from support.targets import ScriptedClient, drafts_from, greedy_reference, tiny_target

PROMPT = [3, 14, 15, 9, 26, 5, 35]


@pytest.fixture(scope="module")
def model():
    return tiny_target()


@pytest.fixture(scope="module")
def answer(model):
    return greedy_reference(model, PROMPT, 30)


def speculate(model, answer, right=(5,), max_new_tokens=30, **options):
    client = ScriptedClient(model, drafts_from(PROMPT + answer, right))
    [completion] = Engine(model, client=client).generate([PROMPT], max_new_tokens=max_new_tokens, **options)
    return completion


@pytest.mark.parametrize("kind", ["llama", "sliding", "mixed", "hybrid"])
@pytest.mark.parametrize("prompt", [PROMPT, [7]], ids=["long", "one token"])
def test_text_equals_transformers(kind, prompt):
    model = tiny_target(kind)
    answer = greedy_reference(model, prompt, 28)
    assert len(set(answer)) > 5
    client = ScriptedClient(model, drafts_from(prompt + answer, (0, 5, 2, "timeout", 1, 4, 3)))
    [drafted] = Engine(model, client=client, prefill_chunk=3).generate([prompt], max_new_tokens=28)
    [plain] = Engine(model).generate([prompt], max_new_tokens=28)
    assert drafted.token_ids == plain.token_ids == answer
    assert (drafted.rounds, drafted.accepted) == (9, 19)
    assert drafted.rounds_without_drafts == {"timeout": 1}
    assert (plain.rounds, plain.accepted, plain.rounds_without_drafts) == (27, 0, {"no_drafter": 27})


@settings(max_examples=15)
@given(
    right=st.lists(st.integers(0, 6) | st.just("timeout"), min_size=1, max_size=5),
    depth=st.integers(1, 6),
    cap=st.integers(1, 14),
)
def test_any_drafts_and_any_cap(model, answer, right, depth, cap):
    client = ScriptedClient(model, drafts_from(PROMPT + answer, right, depth))
    tokens = list(Engine(model, client=client).stream([PROMPT], max_new_tokens=cap))
    completion = tokens[-1].completion
    assert [token.id for token in tokens] == completion.token_ids == answer[:cap]
    assert completion.finish_reason == "length"
    assert completion.accepted == sum(token.drafted for token in tokens)
    assert completion.rounds + completion.accepted == cap - 1 + tokens[-1].drafted


def test_counts_by_position(model, answer):
    completion = speculate(model, answer, right=(5, 1, 0, 5), max_new_tokens=12)
    assert completion.offered_by_position == [4, 4, 3, 2, 2]  # the cap left the last two rounds 3 and 2
    assert completion.accepted_by_position == [3, 2, 1, 1, 1]
    assert completion.accepted_length == 1 + 8 / 4


@pytest.mark.parametrize("index", range(7))
def test_any_stop_id_ends_the_answer_inside_a_block(answer, index):
    model = tiny_target()
    end = answer.index(answer[index]) + 1
    model.generation_config.eos_token_id = [min(set(range(64)) - set(answer)), answer[index]]
    completion = speculate(model, answer)
    assert completion.token_ids == answer[:end] == greedy_reference(model, PROMPT, 30)
    assert completion.finish_reason == "stop"
    assert completion.accepted == sum(completion.offered_by_position) == min(end - 1, 5)


def test_a_rejected_stop_token_stops_nothing(model, answer):
    stop = min(set(range(64)) - set(answer))
    client = ScriptedClient(model, lambda step: [stop] * 5)
    [completion] = Engine(model, client=client).generate([PROMPT], max_new_tokens=6, stop_ids=[stop])
    assert completion.token_ids == answer[:6]


SETTINGS = {
    "repetition_penalty": lambda answer: 1.8,
    "encoder_repetition_penalty": lambda answer: 3.0,
    "no_repeat_ngram_size": lambda answer: 1,
    "encoder_no_repeat_ngram_size": lambda answer: 1,
    "suppress_tokens": lambda answer: [answer[3]],
    "begin_suppress_tokens": lambda answer: [answer[0]],
    "bad_words_ids": lambda answer: [answer[2:4]],
    "sequence_bias": lambda answer: [[answer[2:4], -50.0]],
    "forced_eos_token_id": lambda answer: 1,
    "forced_bos_token_id": lambda answer: 1,
    "min_length": lambda answer: len(PROMPT) + 9,
    "min_new_tokens": lambda answer: 9,
    "exponential_decay_length_penalty": lambda answer: (1, 3.0),
}


@pytest.mark.parametrize("name", SETTINGS)
def test_the_generation_config_is_honoured(answer, name, caplog):
    model, prompt = tiny_target(), [7] if name == "forced_bos_token_id" else PROMPT
    if name.startswith(("min_", "exponential")):
        model.generation_config.eos_token_id = answer[7]
    before = greedy_reference(model, prompt, 20)
    setattr(model.generation_config, name, SETTINGS[name](answer))
    expected = greedy_reference(model, prompt, 20)
    assert expected != before
    client = ScriptedClient(model, drafts_from(prompt + expected, (5, 2)))
    assert Engine(model, client=client).generate([prompt], max_new_tokens=20)[0].token_ids == expected
    assert "does not apply" not in caplog.text


@pytest.mark.parametrize(
    ("name", "value", "off"),
    [
        ("num_beams", 4, 1),
        ("guidance_scale", 1.5, 1.0),
        ("penalty_alpha", 0.6, 0.0),
        ("dola_layers", "high", None),
        ("force_words_ids", [[3]], None),
        ("token_healing", True, False),
        ("max_time", 2.0, None),
        ("watermarking_config", transformers.WatermarkingConfig(), None),
        ("cache_implementation", "quantized", "hybrid"),
    ],
)
def test_settings_that_are_not_applied_are_named(model, monkeypatch, caplog, name, value, off):
    for each in (off, value):
        monkeypatch.setattr(model.generation_config, name, each)
        Engine(model)
    [warning] = caplog.messages
    assert f"sets {name}, which" in warning


def test_requests_share_drafter_calls_and_are_released(model):
    prompts = [PROMPT, [8], [9, 10, 11], [12, 13]]
    answers = [greedy_reference(model, prompt, 9) for prompt in prompts]
    unassigned = [drafts_from(p + a, (n,)) for p, a, n in zip(prompts, answers, (5, 0, 2, 1), strict=True)]
    scripts = {}

    def script(step):
        if step.request_id not in scripts:
            scripts[step.request_id] = unassigned.pop(0)
        return scripts[step.request_id](step)

    client = ScriptedClient(model, script)
    completions = Engine(model, client=client, batch_size=3).generate(prompts, max_new_tokens=9)
    assert [completion.token_ids for completion in completions] == answers
    assert [completion.rounds for completion in completions] == [2, 8, 3, 4]
    assert [len(call) for call in client.calls] == [3, 3, 3, 2, 2, 2, 1, 1]
    assert sorted(client.released) == sorted(scripts)


def test_an_abandoned_stream_releases_its_slot(model):
    client = ScriptedClient(model, lambda step: [1, 2])
    stream = Engine(model, client=client).stream([PROMPT])
    next(stream), next(stream)
    assert not torch.is_inference_mode_enabled()
    stream.close()
    assert client.released == [client.calls[0][0].request_id]


def test_drafts_never_run_past_a_table_of_positions():
    model = tiny_target("gpt2", max_position_embeddings=12)
    expected = greedy_reference(model, PROMPT, 6)
    completion = speculate(model, expected, right=(1,))
    assert (completion.token_ids, completion.finish_reason) == (expected, "length")
    with pytest.raises(ValueError, match="has 14 tokens, and the target reads 12"):
        Engine(model).generate([PROMPT * 2])


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_non_finite_logits_raise(answer, value):
    model = tiny_target()
    model.model.embed_tokens.weight[answer[0]] = value
    with pytest.raises(ValueError, match="logits are not finite at position 8 of prompt 1"):
        Engine(model).generate([PROMPT])


@pytest.mark.parametrize(
    ("prompts", "message"),
    [
        ("hello", "not one string"),
        (PROMPT, "prompt 1 is neither text nor"),
        ([[1], []], "prompt 2 is empty"),
        ([[64]], "outside the target's 0 to 63"),
        (["hello"], "no tokenizer"),
    ],
)
def test_bad_prompts_are_refused_before_any_token(model, prompts, message):
    with pytest.raises(ValueError, match=message):
        Engine(model).stream(prompts)


def test_packed_linears_compute_the_same():
    model = tiny_target(attention_bias=True, tie_word_embeddings=True)
    attention = model.model.layers[0].self_attn
    attention.q_proj.bias.normal_()
    weight, expected = attention.q_proj.weight.clone(), model(torch.tensor([PROMPT])).logits
    pack_linears(model)
    torch.testing.assert_close(model(torch.tensor([PROMPT])).logits, expected, atol=1e-4, rtol=0)
    assert torch.equal(attention.q_proj.weight, weight)


def test_importing_the_package_loads_no_engine():
    code = "import sys, dspark.engines; print({'torch', 'transformers'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
