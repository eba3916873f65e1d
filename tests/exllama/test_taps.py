"""Which state each tap is, in exllamav3's own model classes and blocks.

Attention and MLPs need kernels, so here each adds a known power of two to the residual stream instead.
"""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from exllamav3 import Cache, Config, Generator, Model
from exllamav3.modules import TransformerBlock

from dspark.engines.exllamav3 import with_sidecar
from dspark.engines.exllamav3.taps import check_fit, exported_layers, join_taps
from support.fake_drafter import FakeDrafter
from support.sidecar import ThreadSidecar

HIDDEN, LAYERS, VOCAB, STREAMS = 128, 4, 256, 4
TAPS = (4, 1, 3)
DENSE = {
    "vocab_size": VOCAB,
    "hidden_size": HIDDEN,
    "intermediate_size": 128,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "rms_norm_eps": 1e-6,
}
DEEPSEEK = DENSE | {
    "head_dim": 512,
    "q_lora_rank": 128,
    "o_groups": 1,
    "moe_intermediate_size": 128,
    "n_routed_experts": 2,
    "num_experts_per_tok": 1,
    "compress_ratios": [0] * LAYERS,
    "hc_mult": STREAMS,
}
CONFIGS = {
    "LlamaForCausalLM": DENSE,
    "Qwen3ForCausalLM": DENSE,
    "Qwen3_5ForCausalLM": DENSE,
    "DeepseekV4ForCausalLM": DEEPSEEK,
    "DeepseekV41ForCausalLM": {
        "text_config": DEEPSEEK | {"kv_source_layer_ids": [], "index_source_layer_ids": []}
    },
}


def build(folder, architecture, config, **settings):
    (folder / "config.json").write_text(json.dumps({"architectures": [architecture], **config}))
    return Model.from_config(Config.from_directory(str(folder), **settings))


def drafter(taps=TAPS):
    return FakeDrafter(hidden_size=HIDDEN, vocab_size=VOCAB, target_layers=LAYERS, tap_layers=taps)


def script(model):
    """Sublayer i adds 2**i, and to stream s that times s + 1."""
    for module in model:
        module.device, module.stored = torch.device("cpu"), torch.ones(HIDDEN)
    model.modules[0].stored = torch.arange(VOCAB)[:, None].expand(-1, HIDDEN).float()
    blocks = [module for module in model.modules if isinstance(module, TransformerBlock)]
    for index, sublayer in enumerate(each for block in blocks for each in (block.attn, block.mlp)):
        sublayer.forward = lambda x, _, added=2.0**index: torch.full(x.shape, added)
    for connection in filter(None, (each for block in blocks for each in (block.attn_hc, block.mlp_hc))):
        connection.mix_norm = lambda x, *_: (None, None, x[:, :, 0], True)
        connection.apply_ = lambda x, y, *_: x.add_(y[:, :, None] * torch.arange(1, STREAMS + 1)[:, None])


@pytest.mark.parametrize("is_prefill", [True, False], ids=["prefill", "decode"])
@pytest.mark.parametrize("architecture", CONFIGS)
def test_tap_n_is_the_mean_stream_that_enters_layer_n(tmp_path, architecture, is_prefill):
    model, info, ids = build(tmp_path, architecture, CONFIGS[architecture]), drafter().info, [3, 9]
    check_fit(model, info)
    script(model)
    params = {"export_state_layers": exported_layers(info)}
    model.run_section(torch.tensor([ids]), params, 0, model.last_kv_end, is_prefill)
    [taps] = join_taps(params["export_states"], info, slice(None))
    weight = np.arange(1, STREAMS + 1).mean() if "Deepseek" in architecture else 1
    expected = [[token + weight * (4**layer - 1) for layer in TAPS] for token in ids]
    assert taps.dtype == np.float16
    assert np.array_equal(taps, np.repeat(expected, HIDDEN, axis=1))


def test_taps_that_exllamav3_cannot_give_are_refused(tmp_path):
    def refusal(model):
        with pytest.raises(ValueError, match="the drafter taps layer") as error:
            check_fit(model, drafter().info)
        return str(error.value)

    cohere = DENSE | {"layer_norm_eps": 1e-5, "logit_scale": 1.0, "tie_word_embeddings": True}
    assert "blocks export no states" in refusal(build(tmp_path, "CohereForCausalLM", cohere))
    assert "layer map" in refusal(build(tmp_path, "LlamaForCausalLM", DENSE, layer_map=[0, 1, 1, 2, 3]))
    model = build(tmp_path, "LlamaForCausalLM", DENSE)
    model.last_kv_module_idx -= 1  # as where late layers share an earlier one's keys
    assert "layer 4, and exllamav3's prefill of this model stops before it" in refusal(model)
    model = build(tmp_path, "DeepseekV41ForCausalLM", CONFIGS["DeepseekV41ForCausalLM"])
    model.config.engram_layer_ids = [1]
    assert "layer 1, and exllamav3 exports its input before the Engram" in refusal(model)


def test_a_recurrent_target_verifies_no_more_than_its_cache_can_undo(tmp_path):
    model = build(tmp_path, "Qwen3_5ForCausalLM", DENSE)

    def drafts(max_history, **options):
        cache = Cache(model, max_num_tokens=512, max_history=max_history)
        options["endpoint"] = sidecar.endpoint
        generator = with_sidecar(Generator, model, cache, SimpleNamespace(), options, pipelined_prefill=False)
        generator.close()
        return generator.num_draft_tokens

    with ThreadSidecar(drafter()) as sidecar:
        assert [drafts(3), drafts(9), drafts(0, shadow=str(tmp_path / "log"))] == [3, 5, 0]
        with pytest.raises(ValueError, match=r"needs Cache\(\.\.\., max_history=5\)"):
            drafts(0)
