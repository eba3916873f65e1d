"""Obey or refuse: no key that changes the maths is skipped."""

import json
from dataclasses import replace

import pytest
import torch

from dspark.drafter import CheckpointError, Drafter
from dspark.drafter.checkpoint.folders import ModelFolder
from dspark.drafter.checkpoint.reading import Checkpoint
from dspark.drafter.checkpoint.target_config import TargetConfig
from dspark.drafter.checks.synthetic import DENSE_TINY, V4_TINY, V41_TINY
from dspark.drafter.families.architectures import _FLAT
from dspark.drafter.families.key_table import SPELLINGS
from dspark.drafter.families.recognition import config_document, parse_config
from support.checkpoints import DEEPSPEC, DFLASH, FULL_DENSE, tiny_tensors, write_checkpoint
from support.drafting import feed, random_taps
from support.golden import golden_set, golden_target

# Written apart from the loader's tables.
MATHS = {
    "block_size": 4,
    "dspark_block_size": 4,
    "mask_token_id": 9,
    "dspark_noise_token_id": 9,
    "target_layer_ids": [0, 1, 1],
    "dspark_target_layer_ids": [0, 1, 1],
    "aux_hidden_state_layer_ids": [1, 2, 2],
    "eagle_aux_hidden_state_layer_ids": [1, 2, 2],
    "target_hidden_size": 64,
    "markov_rank": 16,
    "dspark_markov_rank": 16,
    "markov_head_type": "lstm",
    "swa_window_size": 3,
    "attention_value_scale": 0.6,
    "partial_rotary_factor": 0.75,
    "backbone_rotary_base": 5e6,
    "hidden_act": "swigluoai",
    "hidden_activation": "gelu_pytorch_tanh",
    "input_embedding_scale": 11.3,
    "output_multiplier": 0.5,
    "logits_mup_width_multiplier": 4.0,
    "final_logit_softcapping": 5.0,
    "logit_scale": 0.5,
    "conv_kernel_size": 3,
    "selector_rank": 8,
    "projector_type": "domino",
    "dspark_fixup_head_type": "gru",
    "attention_mode": "mla",
    "dspark_attention": "gemma4",
    "no_rope_layers": [1, 0],
    "hidden_size_per_layer_input": 8,
    "num_kv_shared_layers": 1,
    "aux_hidden_stream": "attn_res",
    "tap_shift": 1,
}
# Either value of a switch may be what a family does anyway, so the two values must differ from each other.
SWITCHES = """
    sample_from_anchor shift_label dspark_bonus_anchor enable_confidence_head use_confidence_head
    confidence_head_with_markov is_causal causal causal_head dflash_query_causal sliding_window_non_causal
    use_swa dspark_window_per_row attention_bias attention_sink_bias add_swa_attention_sink_bias
    rope_is_neox_style is_neox_style use_gemma_norm enable_qwen35_gated_q_proj gating mla_use_nope
    mla_use_output_gate mla_use_qk_norm draft_block_causal mlp_bias enable_moe_block use_hc
    log_snr_conditioning mtp_t1_residual fc_norm dspark_sandwich_norms
""".split()  # noqa: SIM905
NO_HEADS = replace(FULL_DENSE, markov_rank=0, markov_kind="none", confidence_head=False)
NEEDS_SLIDING = {"swa_window_size", "sliding_window_non_causal", "dspark_window_per_row"}
# family: (its tensors' config, its document, the section that gains the key, the keys that are idle in it)
FAMILIES = {
    "v41": (V41_TINY, config_document(V41_TINY), "text_config", set()),
    "v4": (V4_TINY, config_document(V4_TINY), None, set()),
    "speculators": (DENSE_TINY, config_document(DENSE_TINY), None, {"partial_rotary_factor", "use_swa"}),
    "deepspec": (FULL_DENSE, DEEPSPEC, None, {"partial_rotary_factor", *NEEDS_SLIDING}),
    "dflash": (NO_HEADS, DFLASH, "dflash_config", {"confidence_head_with_markov", *NEEDS_SLIDING}),
}
NEEDS_HEADS = {"confidence_head_with_markov"}
IDLE_IN_GOLDEN = {
    "dflash2": {"use_swa", "sliding_window_non_causal", *NEEDS_HEADS},  # layer_types and is_causal overrule
    "dflash-sliding": {"use_swa", *NEEDS_HEADS},
    "dflash-bias": NEEDS_SLIDING | NEEDS_HEADS,
    "jetspec": NEEDS_SLIDING | NEEDS_HEADS,
    "lfm2": NEEDS_SLIDING,
    "muse": {"use_swa", *NEEDS_HEADS},
    "gemma4": {"hidden_activation", "dspark_attention", *NEEDS_SLIDING},  # the values tried are its own
    "kimi-k3-mla": NEEDS_SLIDING,
}


def with_keys(document, section, keys):
    return document | ({section: document.get(section, {}) | keys} if section else keys)


def rewritten(folder, document):
    (folder / "config.json").write_text(json.dumps(document))
    return folder


def test_every_key_of_the_loaders_tables_is_tried():
    assert {each.name for names in SPELLINGS.values() for each in names} == {*MATHS, *SWITCHES}


def skipped_keys(folder, document, section, **options):
    """Those that load and change nothing. A key that the config has already is changed where it stands."""

    def outcome(key=None, value=None):
        home = next(
            (name for name, inner in document.items() if type(inner) is dict and key in inner), section
        )
        changed = with_keys(document, None if key in document else home, {key: value} if key else {})
        try:
            drafter = Drafter.load(rewritten(folder, changed), slots=1, window=16, **options)
        except CheckpointError:
            return None
        feed(drafter, 0, random_taps(12))
        return drafter.trace([0], [7], [11])["logits"].tolist(), drafter.info.tap_layers

    plain = outcome()
    assert plain
    skipped = {key for key, value in MATHS.items() if outcome(key, value) == plain}
    return skipped | {key for key in SWITCHES if outcome(key, True) == plain == outcome(key, False)}


@pytest.mark.parametrize("family", FAMILIES)
def test_each_maths_key_changes_the_logits_or_is_refused(tmp_path, family):
    config, document, section, idle = FAMILIES[family]
    write_checkpoint(tmp_path, tiny_tensors(config, dense=True), config)
    assert skipped_keys(tmp_path, document, section) == idle


@pytest.mark.slow
@pytest.mark.parametrize("name", IDLE_IN_GOLDEN)
def test_so_it_does_in_each_trainers_own_config(tmp_path, name):
    document = json.loads((golden_set(name) / "config.json").read_text())
    (tmp_path / "model.safetensors").symlink_to(golden_set(name) / "model.safetensors")
    section = "dflash_config" if "dflash_config" in document else None
    assert skipped_keys(tmp_path, document, section, target=golden_target(name)) == IDLE_IN_GOLDEN[name]


def test_every_dense_architecture_is_tried():
    names = {
        document["architectures"][0] for _, document, _, _ in FAMILIES.values() if "architectures" in document
    }
    for name in IDLE_IN_GOLDEN:
        names.add(json.loads((golden_set(name) / "config.json").read_text())["architectures"][0])
    assert {label.split("/")[0] for label, row in _FLAT.items() if not row.refusal} <= names


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"causal": True, "causal_head": False}, "causal and dflash_config.causal_head disagree"),
        ({"shift_label": True, "dspark_bonus_anchor": True}, "shift_label and .*bonus_anchor disagree"),
        ({"block_size": 8}, "dflash_config.block_size and block_size disagree"),
        ({"eagle_aux_hidden_state_layer_ids": [0, 1, 2]}, "eagle_aux.* and .*target_layer_ids disagree"),
        ({"rope_theta": 10}, "rope_parameters.rope_theta and dflash_config.rope_theta disagree"),
        ({"mlp_bias": True, "tap_shift": 2}, r"biases in the MLP.*mlp_bias is True.*tap_shift is 2"),
        ({"hidden_act": None, "hidden_activation": "relu"}, "hidden_act.* disagree"),
        ({"logit_scale": 1e-9}, "logit_scale is 1e-09; expected 1e-06 to 1e"),
        ({"conv_kernel_size": 2, "conv_group_size": 48}, "conv_group_size must divide hidden_size"),
        ({"selector_rank": 8, "selector_top_k": 33}, "selector_top_k is 33; expected .* from 2 to 32"),
        ({"selector_rank": 8, "selector_top_k": 4, "logit_scale": 2}, "selector together with logit_scale"),
        ({"target_layer_ids": [0, 1, 3], "num_target_layers": 4}, "taps the target's last layer"),
        ({"target_layer_ids": None}, "target_layer_ids is missing"),
    ],
)
def test_a_refusal_names_its_causes(keys, message):
    with pytest.raises(CheckpointError, match=message):
        parse_config(with_keys(DFLASH, "dflash_config", keys))


def test_other_trainers_spellings_give_deepspecs_config():
    tensorrt = {"projector_type": "dspark", "shift_label": True, "use_confidence_head": True, "causal": False}
    modelopt = {"eagle_aux_hidden_state_layer_ids": [1, 2, 3], "dspark_markov_rank": 32, "block_size": 5}
    torchspec = {"num_target_layers": 3, "target_num_hidden_layers": 4}
    document = with_keys(DFLASH, "dflash_config", tensorrt) | modelopt | torchspec
    assert parse_config(document) == parse_config(DEEPSPEC)


@pytest.mark.parametrize(
    ("family", "section", "key"),
    [
        ("dflash", "dflash_config", "novelty"),
        ("deepspec", "rope_parameters", "novelty"),
        ("v41", "text_config", "dspark_novelty"),
    ],
)
def test_an_unknown_key_of_the_drafters_own_needs_the_users_word(tmp_path, family, section, key):
    config, document, _, _ = FAMILIES[family]
    document = with_keys(document, section, {key: 1}) | {"inherited": 1}
    rewritten(write_checkpoint(tmp_path, tiny_tensors(config), config), document)
    with pytest.raises(CheckpointError, match=rf"pass --ignore-keys {section}\.{key}$"):
        Checkpoint(tmp_path, ignore_keys="other")
    for vouched in ([key], f"other, {section}.{key}"):
        assert {"inherited", f"{section}.{key}"} <= {
            *Checkpoint(tmp_path, ignore_keys=vouched).config.unread_keys
        }
    Drafter.load(tmp_path, slots=1, window=16, ignore_keys=[key])
    copy = document | {"quantization_config": {"quant_method": "exl3", "dspark_format_version": 1}}
    assert f"{section}.{key}" in Checkpoint(rewritten(tmp_path, copy)).config.unread_keys


def test_a_key_that_is_known_to_matter_cant_be_vouched_for(tmp_path):
    with pytest.raises(CheckpointError, match="use_hc is True"):
        Checkpoint(rewritten(tmp_path, DEEPSPEC | {"use_hc": True}), ignore_keys="use_hc")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"n_group": 2, "topk_group": 1}, "n_group limits routing"),
        ({"rope_parameters": {"main": {"rope_theta": 5}}}, "rope_parameters and rope_theta disagree"),
        ({"rope_interleave": False}, "rope_interleave is False"),
    ],
)
def test_deepseeks_own_variants_are_refused(keys, message):
    with pytest.raises(CheckpointError, match=message):
        parse_config(config_document(V4_TINY) | keys)


def test_exllamav3s_names_for_the_markov_head_give_the_same_drafter(tmp_path):
    tensors = tiny_tensors()
    plain = Checkpoint(write_checkpoint(tmp_path / "plain", tensors)).identity()
    for old, new in (("embed", "markov_w1"), ("head", "markov_w2")):
        tensors[f"mtp.1.markov_head.{new}.weight"] = tensors.pop(f"mtp.1.markov_head.{old}.weight")
    assert Checkpoint(write_checkpoint(tmp_path / "renamed", tensors)).identity() == plain
    with pytest.raises(CheckpointError, match="two names of one tensor"):
        Checkpoint(write_checkpoint(tmp_path / "both", tiny_tensors() | tensors))


def test_a_confidence_head_that_no_key_promises_may_be_absent(tmp_path):
    config = replace(FULL_DENSE, confidence_head=False)
    folder = rewritten(write_checkpoint(tmp_path, tiny_tensors(config), config), DEEPSPEC)
    assert not Checkpoint(folder).config.confidence_head


def borrower(root, document, tensors, **target_keys):
    lent = {name: tensors.pop(name) for name in ("embed_tokens.weight", "lm_head.weight")}
    target = {"text_config": {"num_hidden_layers": 4, "vocab_size": 512} | target_keys}
    rewritten(write_checkpoint(root / "target", lent), target)
    return Checkpoint(
        rewritten(write_checkpoint(root / "drafter", tensors), document), target=root / "target"
    )


def test_muse_has_its_own_tensor_names_and_its_targets_vocabulary(tmp_path):
    tensors = tiny_tensors(NO_HEADS, dense=True)
    plain = borrower(tmp_path / "plain", DFLASH, dict(tensors))
    for old, new in (("fc", "encoder.fc"), ("hidden_norm", "encoder.output_norm_enc")):
        tensors[f"{new}.weight"] = tensors.pop(f"{old}.weight")
    muse = borrower(
        tmp_path, DFLASH | {"architectures": ["MuseGlimmerAssistantModel"], "vocab_size": None}, tensors
    )
    assert (muse.identity(), muse.config.vocab_size) == (plain.identity(), 512)
    assert parse_config(muse.portable_document()) == muse.config


@pytest.mark.parametrize(
    ("target_keys", "message"),
    [({"logits_mup_width_multiplier": -24}, "multiplier is -24"), ({"num_hidden_layers": 3}, "last layer")],
)
def test_the_targets_config_is_audited_too(tmp_path, target_keys, message):
    with pytest.raises(CheckpointError, match=f"from its target, but .*{message}"):
        borrower(tmp_path, DFLASH, tiny_tensors(NO_HEADS, dense=True), **target_keys)


@pytest.mark.parametrize(
    ("keys", "model_type", "scale"),
    [
        ({"final_logit_softcapping": 30}, "gemma4_text", 128**0.5),
        ({"final_logit_softcapping": 30, "input_embedding_scale": 1}, "gemma4_text", 1),
        ({"final_logit_softcapping": 30}, "qwen3", 1),
        ({}, "gemma4_text", 1),
    ],
)
def test_a_capped_drafter_inherits_gemmas_embedding_scale(tmp_path, caplog, keys, model_type, scale):
    document, tensors = with_keys(DFLASH, "dflash_config", keys), tiny_tensors(NO_HEADS, dense=True)
    drafter = borrower(tmp_path, document, tensors, model_type=model_type, logits_mup_width_multiplier=4)
    assert (drafter.config.logits.embedding_scale, drafter.config.logits.divisor) == (scale, 4)
    assert ("assuming" in caplog.text) == (scale != 1)
    assert parse_config(drafter.portable_document()) == drafter.config


OUR_COPY = {"quantization_config": {"quant_method": "exl3", "dspark_format_version": 1}}


def test_a_released_copy_that_holds_gemmas_embedding_gets_its_scale(tmp_path, monkeypatch):
    write_checkpoint(tmp_path, tiny_tensors(NO_HEADS, dense=True))
    capped = with_keys(DFLASH, "dflash_config", {"final_logit_softcapping": 30})
    saved = OUR_COPY | {"dspark_conventions": {"format_version": 1, "target": "/gone"}}

    def scale(document):
        return Checkpoint(rewritten(tmp_path, document)).config.logits.embedding_scale

    assert scale(capped | saved) == 1
    monkeypatch.setattr("dspark.drafter.checkpoint.reading.GEMMA_VOCABULARY", NO_HEADS.vocab_size)
    assert scale(capped | saved) == NO_HEADS.hidden_size**0.5
    assert scale(Checkpoint(rewritten(tmp_path, capped)).portable_document() | saved) == 1


def test_a_released_copy_with_keys_that_disagree_obeys_the_inner_ones():
    document = DFLASH | {"mask_token_id": 9, "rope_theta": 7}
    with pytest.raises(CheckpointError, match="disagree"):
        parse_config(document)
    assert parse_config(document | OUR_COPY) == parse_config(DFLASH)


@pytest.mark.parametrize(
    ("document", "layers", "is_tied"),
    [
        ({"model_type": "gpt2", "n_layer": 7}, 7, True),
        ({"model_type": "qwen3", "num_hidden_layers": 3}, 3, False),
        (
            {"model_type": "novel", "llm_config": {"num_hidden_layers": 5, "tie_word_embeddings": False}},
            5,
            False,
        ),
    ],
)
def test_a_targets_config_has_transformers_defaults(tmp_path, document, layers, is_tied):
    config = TargetConfig(ModelFolder(rewritten(tmp_path, document)))
    assert (config.layers, config.ties_head) == (layers, is_tied)


def test_an_index_that_leaves_the_drafter_out_is_named(tmp_path):
    write_checkpoint(tmp_path, {"embed.weight": torch.ones(1)})
    index = {"weight_map": {"embed.weight": "model.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(CheckpointError, match="its index lists none of the drafter's tensors"):
        Checkpoint(tmp_path)
