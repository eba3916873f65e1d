"""What the sidecar is sent, and what happens when it doesn't answer or doesn't fit."""

import re

import pytest
import torch

from dspark.client import Draft, Status
from dspark.engines.transformers import Engine, Sampling
from support.architectures import DYNAMIC, random_model, small_config
from support.targets import ScriptedClient, drafts_from, greedy_reference, tiny_target

PROMPT = list(range(3, 24))


@pytest.fixture(scope="module")
def model():
    return tiny_target()


@pytest.fixture(scope="module")
def answer(model):
    return greedy_reference(model, PROMPT, 16)


@pytest.mark.parametrize("chunk", [1, 4, 512])
def test_taps_are_the_kept_tokens_entering_each_layer(answer, chunk):
    model = tiny_target()
    text = PROMPT + answer
    client = ScriptedClient(model, drafts_from(text, (2, 0, "timeout", 5)), tap_layers=(3, 0, 2), window=6)
    Engine(model, client=client, prefill_chunk=chunk).generate([PROMPT], max_new_tokens=16)
    model.model.norm = torch.nn.Identity()  # so that the last entry is from before the final norm
    states = model(torch.tensor([text]), output_hidden_states=True).hidden_states
    expected = torch.cat([states[layer][0] for layer in (3, 0, 2)], dim=1)
    position = len(PROMPT) - 6
    for [step] in client.calls:
        assert step.position == position
        position += len(step.taps)
        torch.testing.assert_close(step.taps, expected[step.position : position], atol=1e-3, rtol=1e-4)
        assert step.anchor == text[position]
    assert [len(step.taps) for [step] in client.calls] == [6, 3, 1, 1, 6, 3]


def test_hyper_connection_streams_are_averaged():
    model = tiny_target(
        "deepseek_v4",
        num_key_value_heads=1,
        head_dim=16,
        q_lora_rank=8,
        o_groups=2,
        o_lora_rank=8,
        moe_intermediate_size=8,
        n_routed_experts=4,
        num_experts_per_tok=2,
        index_n_heads=2,
        index_head_dim=16,
        index_topk=64,
        sliding_window=4,
        layer_types=["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"],
    )
    answer = greedy_reference(model, PROMPT, 12)
    client = ScriptedClient(model, drafts_from(PROMPT + answer, (2, 0, 3)), tap_layers=(2,), window=32)
    [completion] = Engine(model, client=client).generate([PROMPT], max_new_tokens=12)
    assert completion.token_ids == answer
    streams = []
    model.model.layers[1].register_forward_hook(lambda module, args, output: streams.append(output[0]))
    model(torch.tensor([PROMPT]))
    assert streams[0].shape == (len(PROMPT), 4, 32)
    torch.testing.assert_close(client.calls[0][0].taps, streams[0].mean(1), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("difference", "message"),
    [
        ({"hidden_size": 48}, "hidden size of 48, and the target's is 32"),
        ({"vocab_size": 65}, "vocabulary size of 65"),
        ({"target_layers": 4}, "layer count of 4"),
        ({"tap_layers": (1, 4), "target": "some/model"}, "made for some/model.*taps layer 4"),
    ],
)
def test_a_drafter_that_does_not_fit_is_refused(model, difference, message):
    with pytest.raises(ValueError, match=message):
        Engine(model, client=ScriptedClient(model, None, **difference))


def test_a_padded_vocabulary_fits_and_its_padding_never_reaches_the_drafter(model, answer):
    client = ScriptedClient(model, lambda step: [0], vocab_size=32)
    assert Engine(model, client=client).generate([PROMPT], max_new_tokens=16)[0].token_ids == answer
    assert max(answer[:-1]) >= 32
    for [step] in client.calls:
        assert step.anchor == min((PROMPT + answer)[step.position + len(step.taps)], 31)


def test_sampled_drafts_may_name_padding_that_the_target_drops():
    model = tiny_target()
    model.lm_head = torch.nn.Linear(32, 60)
    client = ScriptedClient(model, lambda step: [63])
    reply = Draft(Status.OK, [63], [0.5], [1.0], candidate_ids=[[63]], candidate_probabilities=[[1.0]])
    client.step = lambda steps: [reply]
    sampling = Sampling(temperature=1, draft_temperature=1, seed=0)
    [completion] = Engine(model, client=client).generate([PROMPT], max_new_tokens=4, sampling=sampling)
    assert (completion.offered_by_position, completion.accepted) == ([3], 0)


def test_more_than_padding_is_another_vocabulary():
    model = tiny_target(vocab_size=1100)
    Engine(model, client=ScriptedClient(model, None, vocab_size=76))
    with pytest.raises(ValueError, match="vocabulary size of 75"):
        Engine(model, client=ScriptedClient(model, None, vocab_size=75))


def test_layers_that_share_their_kv_are_tapped_at_every_row():
    layers = ["sliding_attention", "full_attention"] * 2
    model = random_model(small_config("gemma4_text", layer_types=layers, num_kv_shared_layers=2))
    client = ScriptedClient(model, lambda step: [0], tap_layers=(3,), window=12)
    Engine(model, client=client, prefill_chunk=8).generate([PROMPT], max_new_tokens=2)
    expected = model(torch.tensor([PROMPT]), output_hidden_states=True).hidden_states[3][0, -12:]
    torch.testing.assert_close(client.calls[0][0].taps, expected, atol=1e-3, rtol=1e-3)


def test_rope_that_follows_the_length_out_of_our_sight_is_refused():
    model = random_model(small_config("llama", rope_parameters=DYNAMIC))
    del model.model.rotary_emb.rope_type
    with pytest.raises(ValueError, match="has dynamic RoPE"):
        Engine(model)


@pytest.mark.parametrize("drafts", [[1, 64], [-1]])
def test_invalid_ids_never_reach_the_target(model, answer, drafts):
    client = ScriptedClient(model, lambda step: drafts)
    [completion] = Engine(model, client=client).generate([PROMPT], max_new_tokens=4)
    assert (completion.token_ids, completion.rounds_without_drafts) == (answer[:4], {"bad_reply": 3})


def test_an_outage_is_logged_once_and_counted_in_full(model, answer, caplog):
    client = ScriptedClient(model, drafts_from(PROMPT + answer, (1, *["timeout"] * 4, 5, 5)))
    [completion] = Engine(model, client=client).generate([PROMPT], max_new_tokens=16)
    assert (completion.token_ids, completion.rounds_without_drafts) == (answer, {"timeout": 4})
    began, ended = caplog.messages
    assert began == "sidecar outage (timeout). Decoding goes on without drafts"
    assert re.fullmatch(r"sidecar outage over after \S+ s and 4 rounds without drafts", ended)


@pytest.mark.parametrize("hidden_size", [32, 48])
def test_a_sidecar_that_starts_late_is_used_if_it_fits(model, answer, caplog, hidden_size):
    client = ScriptedClient(model, drafts_from(PROMPT + answer), hidden_size=hidden_size)
    client.up = False
    for count, token in enumerate(Engine(model, client=client).stream([PROMPT], max_new_tokens=16), 1):
        client.up, completion = count >= 3, token.completion
    assert completion.token_ids == answer
    if hidden_size == 32:
        assert completion.rounds_without_drafts == {"unavailable": 2, "catching_up": 1}
        assert completion.accepted == 10
    else:
        assert completion.rounds_without_drafts == {"unavailable": 2, "wrong_drafter": 13}
        assert "hidden size of 48" in caplog.text
