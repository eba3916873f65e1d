"""Rejected drafts leave no trace in recurrent state, conv state or a sliding window."""

import pytest
import torch
from torch.nn.functional import silu, softplus
from transformers import cache_utils
from transformers.models.qwen3_5 import modeling_qwen3_5

from dspark.engines.transformers import Engine
from dspark.engines.transformers.target import Target
from support.targets import ScriptedClient, greedy_reference, tiny_target

PROMPT = [3, 14, 15, 9, 26, 5, 35]
BLOCK = [11, 22, 33, 44, 55, 60]  # the anchor and five drafts


@pytest.fixture(scope="module")
def hybrid():
    return Target(tiny_target("hybrid"))


def prefilled(target, tokens, chunk=512):
    cache = target.new_cache()
    return cache, target.prefill(cache, tokens, chunk, (), 0).logits[-1]


def states(cache):
    for layer in cache.states.layers:
        if hasattr(layer, "recurrent_states"):
            yield from (layer.recurrent_states[0], layer.conv_states[0])
        else:
            yield from (layer.keys, layer.values)


def assert_same_as_a_fresh_run(target, cache, tokens):
    for held, fresh in zip(states(cache), states(prefilled(target, tokens)[0]), strict=True):
        torch.testing.assert_close(held, fresh, atol=2e-4, rtol=0)


@pytest.mark.parametrize("kind", ["hybrid", "sliding", "mixed"])
@pytest.mark.parametrize("prompt", [PROMPT, [7]], ids=["long", "one token"])
def test_every_accepted_count_then_a_round_without_drafts(kind, prompt):
    target = Target(tiny_target(kind))
    for accepted in range(len(BLOCK)):
        cache, _ = prefilled(target, prompt)
        target.verify(cache, BLOCK, ())
        cache.commit(len(BLOCK), accepted + 1)
        tokens = prompt + BLOCK[: accepted + 1]
        assert_same_as_a_fresh_run(target, cache, tokens)
        logits = target.verify(cache, [8], ()).logits[0]
        cache.commit(1, 1)
        assert_same_as_a_fresh_run(target, cache, [*tokens, 8])
        fresh = target.model(torch.tensor([[*tokens, 8]]), use_cache=False).logits[0, -1]
        torch.testing.assert_close(logits, fresh, atol=2e-4, rtol=0)


def delta_rule_by_token(model, tokens):
    """The first layer's state [heads, dk, dv] and last conv inputs, from the formulas, in float64."""
    block = model.model.layers[0]
    net = block.linear_attn
    weights = {name: value.double() for name, value in net.named_parameters()}
    taps = weights["conv1d.weight"][:, 0]  # [channels, width]
    recent = torch.zeros_like(taps)
    state = torch.zeros(net.num_v_heads, net.head_k_dim, net.head_v_dim, dtype=torch.float64)
    for x in block.input_layernorm(model.model.embed_tokens.weight[tokens]).double():
        recent = torch.cat([recent[:, 1:], (weights["in_proj_qkv.weight"] @ x)[:, None]], dim=1)
        _, keys, values = silu((taps * recent).sum(1)).split([net.key_dim, net.key_dim, net.value_dim])
        log_decay = -weights["A_log"].exp() * softplus(weights["in_proj_a.weight"] @ x + weights["dt_bias"])
        beta = (weights["in_proj_b.weight"] @ x).sigmoid()
        for head, value in enumerate(values.view(net.num_v_heads, -1)):
            key = keys.view(net.num_k_heads, -1)[head // (net.num_v_heads // net.num_k_heads)]
            key = key / (key.square().sum() + 1e-6).sqrt()
            decayed = log_decay[head].exp() * state[head]
            state[head] = decayed + torch.outer(key, beta[head] * (value - decayed.T @ key))
    return state.float(), recent[:, 1:].float()


def assert_follows_the_delta_rule(target, cache, tokens):
    state, conv_inputs = delta_rule_by_token(target.model, tokens)
    layer = cache.states.layers[0]
    torch.testing.assert_close(layer.recurrent_states[0][0], state, atol=2e-5, rtol=0)
    torch.testing.assert_close(layer.conv_states[0][0, :, 1:], conv_inputs, atol=2e-5, rtol=0)


@pytest.mark.parametrize("chunk", [3, 69, 512])
def test_chunked_prefill_follows_the_delta_rule(hybrid, chunk):
    tokens = PROMPT * 10  # longer than transformers' own chunk of 64
    assert_follows_the_delta_rule(hybrid, prefilled(hybrid, tokens, chunk)[0], tokens)


def test_verify_passes_of_changing_depth_follow_the_delta_rule(hybrid):
    tokens = list(PROMPT)
    cache, _ = prefilled(hybrid, tokens)
    for rows, kept in [(2, 1), (6, 1), (6, 2), (1, 1), (6, 3), (3, 3), (6, 4), (6, 5), (6, 6)]:
        hybrid.verify(cache, BLOCK[:rows], ())
        cache.commit(rows, kept)
        tokens += BLOCK[:kept]
        assert_follows_the_delta_rule(hybrid, cache, tokens)


def test_too_few_recorded_states_are_caught_where_transformers_restores_a_wrong_one(hybrid):
    cache, _ = prefilled(hybrid, PROMPT)
    cache.begin(drafts=2)
    hybrid._forward(cache, BLOCK, (), logit_rows=1)
    with pytest.raises(ValueError, match="recorded 3 states in a pass of 6 tokens"):
        cache.commit(6, 3)
    cache.states.crop(-3)
    expected, _ = delta_rule_by_token(hybrid.model, PROMPT + BLOCK[:3])
    assert (cache.states.layers[0].recurrent_states[0][0] - expected).abs().max() > 0.01


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("activate_past_recording", lambda self: None, "keeps no past recurrent states"),
        ("is_croppable", False, "cannot be cropped"),
    ],
)
def test_a_cache_that_cannot_roll_back_is_refused_but_decodes_plainly(
    hybrid, monkeypatch, name, value, message
):
    expected = greedy_reference(hybrid.model, PROMPT, 3)
    monkeypatch.setattr(cache_utils.LinearAttentionLayer, name, value)
    with pytest.raises(ValueError, match=message):
        Engine(hybrid.model, client=ScriptedClient(hybrid.model, None))
    assert Engine(hybrid.model).generate([PROMPT], max_new_tokens=3)[0].token_ids == expected


def test_a_models_own_cache_layer_needs_its_own_crop():
    class WithExtraState(cache_utils.DynamicLayer):
        pass

    cache = Target(tiny_target()).new_cache()
    cache.states.layers[1] = WithExtraState()
    with pytest.raises(ValueError, match="WithExtraState cache cannot be cropped"):
        cache.begin(drafts=1)


def test_a_layer_that_forgets_its_state_is_neither_chunked_nor_drafted_for(hybrid, monkeypatch):
    rule = modeling_qwen3_5.torch_chunk_gated_delta_rule

    def forgetful(*args, initial_state, **options):
        return rule(*args, initial_state=None, **options)

    monkeypatch.setattr(modeling_qwen3_5, "torch_chunk_gated_delta_rule", forgetful)
    with pytest.raises(ValueError, match="ignores its recurrent state"):
        Engine(hybrid.model, client=ScriptedClient(hybrid.model, None))
    [completion] = Engine(hybrid.model, prefill_chunk=2).generate([PROMPT], max_new_tokens=8)
    assert completion.token_ids == greedy_reference(hybrid.model, PROMPT, 8)
