"""A dense drafter's scales, norms and activations, against plain twins and against their formulas."""

from dataclasses import replace

import pytest
import torch
from torch.nn.functional import gelu, rms_norm

from dspark.drafter import Drafter, DraftSampling
from dspark.drafter.families.dense.logits import LogitSpec
from dspark.drafter.families.dense.mlp import MlpSpec
from dspark.drafter.families.dense.norms import NormSpec
from support.checkpoints import FULL_DENSE, tiny_tensors, write_checkpoint
from support.drafting import feed, random_taps
from support.golden import assert_within

HEAD, MARKOV = "lm_head.weight", "markov_head.markov_w2.weight"


def weights_of(config):
    return {name: tensor.float() for name, tensor in tiny_tensors(config, dense=True).items()}


def build(folder, weights, config, device="cpu"):
    drafter = Drafter.load(write_checkpoint(folder, weights, config), device, "float32", slots=1, window=16)
    feed(drafter, 0, random_taps(9))
    return drafter


def trace(drafter):
    return {name: value[0].cpu() for name, value in drafter.trace([0], [7], [8]).items()}


@pytest.mark.parametrize(
    ("kind", "changes", "factors"),
    [
        ("vanilla", {"logits": LogitSpec(embedding_scale=3.0)}, {"embed_tokens.weight": 3}),
        ("vanilla", {"logits": LogitSpec(multiplier=3.0, divisor=5.0)}, {HEAD: 0.6}),
        ("vanilla", {"logits": LogitSpec(scale=0.3)}, {HEAD: 0.3, MARKOV: 0.3}),
        ("gated", {"logits": LogitSpec(scale=3.0), "confidence_head": False}, {HEAD: 3, MARKOV: 3}),
        ("vanilla", {"norms": NormSpec(adds_one=True)}, {}),
    ],
)
def test_a_key_drafts_as_its_twin_with_other_weights(tmp_path, device, kind, changes, factors):
    config = replace(FULL_DENSE, markov_kind=kind, **changes)
    weights = weights_of(config)
    folded = {
        name: tensor * factors.get(name, 1) + (config.norms.adds_one and "norm" in name)
        for name, tensor in weights.items()
    }
    keyed = build(tmp_path / "keyed", weights, config, device)
    twin = build(tmp_path / "twin", folded, replace(config, logits=LogitSpec(), norms=NormSpec()), device)
    assert_within(trace(keyed)["logits"], trace(twin)["logits"], 1e-3)
    for sampling in (None, [DraftSampling(temperature=0.7, seed=1)]):
        got, expected = (each.draft([0], [7], [8], sampling=sampling)._fields for each in (keyed, twin))
        torch.testing.assert_close(got, expected, atol=1e-3, rtol=0)


def test_the_cap_comes_after_the_multiplier_and_before_the_bias(tmp_path):
    config = replace(FULL_DENSE, logits=LogitSpec(multiplier=3.0, cap=2.0))
    weights = weights_of(config)
    seen = trace(build(tmp_path, weights, config))
    before = weights["markov_head.markov_w1.weight"][[7, *seen["ids"][:-1].tolist()]]
    expected = 2 * (1.5 * seen["head_hidden"] @ weights[HEAD].T).tanh() + before @ weights[MARKOV].T
    assert_within(seen["logits"], expected, 1e-4)
    assert torch.equal(seen["ids"], expected.argmax(1))


@pytest.mark.parametrize(
    ("mlp", "formula"),
    [
        (MlpSpec("gelu_pytorch_tanh"), lambda g, u: gelu(g, approximate="tanh") * u),
        (
            MlpSpec("swigluoai", 1.702, 0.8),
            lambda g, u: g.clamp(max=0.8) * (1.702 * g.clamp(max=0.8)).sigmoid() * (u.clamp(-0.8, 0.8) + 1),
        ),
    ],
)
def test_each_activation_follows_its_formula(tmp_path, mlp, formula):
    config = replace(FULL_DENSE, mlp=mlp)
    weights = weights_of(config)
    seen = trace(build(tmp_path, weights, config))
    gate, up, down = (weights[f"layers.1.mlp.{name}_proj.weight"].T for name in ("gate", "up", "down"))
    x = seen["stage1.ffn_in"]
    assert_within(seen["stage1.ffn_out"], formula(x @ gate, x @ up) @ down, 1e-4)


def test_a_sandwiched_layer_norms_its_outputs_and_scales_their_sum(tmp_path):
    config = replace(FULL_DENSE, stages=1, sliding_windows=(None,), norms=NormSpec(sandwich=True))
    weights = weights_of(config) | {"layers.0.layer_scalar": torch.tensor([-0.7])}
    seen = trace(build(tmp_path, weights, config))

    def norm(x, name):
        return rms_norm(x, (128,), weights[f"{name}.weight"], 1e-6)

    for output, name in (("attn_out", "post_attention"), ("ffn_out", "post_feedforward")):
        plain = seen[f"stage0.{output}"] / weights[f"layers.0.{name}_layernorm.weight"]
        assert_within(plain.square().mean(1), torch.ones(5), 1e-3)
    x = weights["embed_tokens.weight"][[7, 3, 3, 3, 3]] + seen["stage0.attn_out"]
    assert_within(seen["stage0.ffn_in"], norm(x, "layers.0.pre_feedforward_layernorm"), 1e-4)
    assert_within(seen["head_hidden"], norm(-0.7 * (x + seen["stage0.ffn_out"]), "norm"), 1e-4)


def test_each_tap_may_have_its_own_norm(tmp_path):
    config = replace(FULL_DENSE, norms=NormSpec(each_tap=True))
    weights, taps = weights_of(config), random_taps(4) * torch.logspace(0, 5, 384)
    normed = [
        rms_norm(tap, (128,), weights[f"fc_norm.{index}.weight"], 1e-6)
        for index, tap in enumerate(taps.chunk(3, 1))
    ]
    expected = rms_norm(
        torch.cat(normed, 1) @ weights["fc.weight"].T, (128,), weights["hidden_norm.weight"], 1e-6
    )
    assert_within(build(tmp_path, weights, config).main_x(taps), expected, 1e-4)
