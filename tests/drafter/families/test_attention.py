"""The forms of attention that no golden file has, against their formulas and against transformers."""

import json
from dataclasses import replace

import pytest
import torch
from torch.nn.functional import linear, rms_norm
from transformers import DeepseekV3Config, DynamicCache
from transformers.models.deepseek_v3.modeling_deepseek_v3 import (
    DeepseekV3Attention,
    DeepseekV3RotaryEmbedding,
)

from dspark.drafter import CheckpointError, Drafter
from dspark.drafter.families.recognition import config_document, parse_config
from support.checkpoints import DEEPSPEC, tiny_tensors, write_checkpoint
from support.drafting import feed, random_taps

ROWS, FIRST = 9, 500  # of the context
POSITIONS = torch.arange(FIRST, FIRST + ROWS + 5)
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 8.0, "original_max_position_embeddings": 5120}
GEMMA = DEEPSPEC | {"architectures": ["Gemma4DSparkModel"], "global_head_dim": 32, "input_embedding_scale": 1}
LATENT_SIZES = {"q_lora_rank": 48, "kv_lora_rank": 40, "qk_nope_head_dim": 24, "qk_rope_head_dim": 16}
LATENT = DEEPSPEC | LATENT_SIZES | {"architectures": ["K3DSparkModel"], "v_head_dim": 20}


def first_sublayer(folder, document):
    """Its weights, its inputs for the context's rows and then the block's, and the drafter's output."""
    config = parse_config(document)
    assert parse_config(config_document(config)) == replace(config, unread_keys=())
    tensors = tiny_tensors(config, dense=True)
    write_checkpoint(folder, tensors, config).joinpath("config.json").write_text(json.dumps(document))
    drafter, taps = Drafter.load(folder, dtype="float32", slots=1, window=16), random_taps(ROWS)
    feed(drafter, 0, taps, start=FIRST)
    drafter.self_check()
    block = tensors["embed_tokens.weight"][[7, 3, 3, 3, 3]].float()
    block = rms_norm(block, (128,), tensors["layers.0.input_layernorm.weight"].float(), 1e-6)
    prefix = "layers.0.self_attn."
    weights = {name.removeprefix(prefix): t.float() for name, t in tensors.items() if name.startswith(prefix)}
    weights["post_norm"] = tensors["layers.0.post_attention_layernorm.weight"].float()
    got = drafter.trace([0], [7], [FIRST + ROWS - 1])["stage0.attn_out"][0]
    return weights, torch.cat([drafter.main_x(taps), block]), got


def by_the_book(weights, x, rotary, size=64, scale=1 / 8, value_scale=1.0, is_gemma=False):
    def heads(name):
        return linear(x, weights[f"{name}_proj.weight"]).unflatten(1, (-1, size))

    def finished(name):
        normed, pairs = (
            rms_norm(heads(name), (size,), weights[f"{name}_norm.weight"], 1e-6),
            len(rotary.frequencies),
        )
        for pair, frequency in enumerate(rotary.frequencies):
            channels = [2 * pair, 2 * pair + 1] if rotary.interleaved else [pair, pair + pairs]
            turn = torch.polar(torch.tensor(rotary.magnitude), POSITIONS * frequency)[:, None]
            normed[..., channels] = torch.view_as_real(
                torch.view_as_complex(normed[..., channels].contiguous()) * turn
            )
        return normed

    values = rms_norm(heads("v"), (size,), eps=1e-6) if is_gemma else heads("v") * value_scale
    scores = torch.einsum("qhd,khd->qhk", finished("q")[ROWS:], finished("k").repeat_interleave(2, 1)) * scale
    sinks = weights.get("attention_sink_bias", torch.full((4,), -torch.inf)).expand(5, 4)
    shares = torch.cat([scores, sinks[..., None]], 2).softmax(2)[..., :-1]
    mixed = torch.einsum("qhk,khd->qhd", shares, values.repeat_interleave(2, 1))
    out = linear(mixed.flatten(1), weights["o_proj.weight"])
    return rms_norm(out, (128,), weights["post_norm"], 1e-6) if is_gemma else out


@pytest.mark.parametrize(
    ("document", "pairs", "settings"),
    [
        (DEEPSPEC | {"attention_sink_bias": True, "attention_value_scale": 0.6}, 32, {"value_scale": 0.6}),
        (DEEPSPEC | {"rope_parameters": YARN | {"partial_rotary_factor": 0.25}}, 8, {}),
        (DEEPSPEC | {"rope_parameters": YARN | {"rope_dim": 20}, "is_neox_style": False}, 10, {}),
        (GEMMA, 16, {"size": 32, "scale": 1, "is_gemma": True}),
    ],
    ids=["sinks", "partial", "partial-interleaved", "gemma-with-values"],
)
def test_grouped_heads_follow_their_formula(tmp_path, document, pairs, settings):
    weights, x, got = first_sublayer(tmp_path, document)
    rotary = parse_config(document).rotary
    assert (len(rotary.frequencies), rotary.interleaved) == (pairs, "is_neox_style" in document)
    torch.testing.assert_close(got, by_the_book(weights, x, rotary, **settings), atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    "keys",
    [
        {"rope_parameters": YARN},
        {"rope_parameters": YARN | {"mscale": 1.5, "mscale_all_dim": 0.5}, "rope_interleave": False},
    ],
)
def test_latent_attention_is_deepseek_v3s(tmp_path, keys):
    weights, x, got = first_sublayer(tmp_path, LATENT | keys)
    sizes = {"hidden_size": 128, "num_attention_heads": 4, "num_key_value_heads": 4, "v_head_dim": 20}
    config = DeepseekV3Config(
        **sizes, **LATENT_SIZES, **keys, max_position_embeddings=40960, attn_implementation="eager"
    )
    attention = DeepseekV3Attention(config, 0)
    del weights["post_norm"]
    attention.load_state_dict(weights)
    angles = DeepseekV3RotaryEmbedding(config)(x, POSITIONS[None])
    expected = attention(x[None], angles, None, DynamicCache())[0][0, ROWS:]
    torch.testing.assert_close(got, expected.detach(), atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    ("document", "message"),
    [
        (GEMMA | {"layer_types": ["sliding_attention"] * 2, "sliding_window": 8}, "no Gemma4DSparkModel has"),
        (GEMMA | {"global_head_dim": 33}, "global_head_dim must be even"),
        (GEMMA | {"enable_moe_block": True}, "Gemma's experts"),
        (LATENT | {"kv_lora_rank": None}, "kv_lora_rank is missing"),
        (LATENT | {"qk_rope_head_dim": 15}, "qk_rope_head_dim must be even"),
        (LATENT | {"attention_bias": True}, "attention biases"),
        (LATENT | {"rope_is_neox_style": True}, "rope_is_neox_style is True"),
        (LATENT | {"partial_rotary_factor": 0.5}, "MLA has neither"),
        (LATENT | {"rope_parameters": YARN | {"mscale_all_dim": -5}}, "mscale_all_dim is -5"),
        (LATENT | {"mla_use_nope": True}, "latent attention without RoPE"),
    ],
)
def test_what_no_trainer_computes_is_refused(document, message):
    with pytest.raises(CheckpointError, match=message):
        parse_config(document)


@pytest.mark.parametrize(
    ("architecture", "rows"), [("DFlashDraftModel", 7), ("MuseGlimmerAssistantModel", 8)]
)
def test_a_window_for_each_row_keeps_only_what_the_anchor_sees(architecture, rows):
    sliding = {"layer_types": ["sliding_attention"] * 2, "sliding_window": 8, "markov_rank": None}
    config = parse_config(DEEPSPEC | sliding | {"architectures": [architecture]})
    assert (config.window, config.window_is_limit) == (rows, False)
