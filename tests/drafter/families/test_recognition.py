"""Telling checkpoints apart, converting their conventions, and saying what the others are."""

import json
import shutil
from dataclasses import replace

import huggingface_hub
import pytest
import torch
from huggingface_hub.errors import LocalEntryNotFoundError
from safetensors.torch import save_file

from dspark.drafter import CheckpointError, Drafter
from dspark.drafter.checkpoint.reading import Checkpoint
from dspark.drafter.checkpoint.tensor_files import Shard
from dspark.drafter.checks.synthetic import DENSE_TINY, QWEN3_8B, V4_FLASH, V41_TINY, SyntheticWeights
from dspark.drafter.families.conventions import Conventions
from dspark.drafter.families.recognition import config_document, parse_config
from support.checkpoints import DEEPSPEC, DFLASH, FULL_DENSE, LAYERS, tiny_tensors, write_checkpoint

SPECULATORS = config_document(DENSE_TINY)
UNKNOWN = DEEPSPEC | {"architectures": ["SomeDraftModel"], "enable_confidence_head": True}


def speculators_without_layout(drafts):
    methods = {"proposal_methods": [{"speculative_tokens": drafts}]}
    return SPECULATORS | {"sample_from_anchor": None, "speculators_config": methods}


def write(folder, document, tensors=None):
    write_checkpoint(folder, tiny_tensors(DENSE_TINY) if tensors is None else tensors, DENSE_TINY)
    (folder / "config.json").write_text(json.dumps(document))
    return folder


@pytest.mark.parametrize(
    ("document", "answers", "tap_layers", "first_draft_row", "markov_kind"),
    [
        (SPECULATORS, {}, (1, 2, 3), 0, "vanilla"),
        (speculators_without_layout(5), {}, (1, 2, 3), 0, "vanilla"),
        (speculators_without_layout(4), {}, (1, 2, 3), 1, "vanilla"),
        (speculators_without_layout(3), {"block_layout": "mask"}, (1, 2, 3), 1, "vanilla"),
        (
            speculators_without_layout(3) | {"speculators_model_type": "dflash", "markov_rank": None},
            {},
            (1, 2, 3),
            1,
            "none",
        ),
        (DEEPSPEC, {"tap_ids": "output"}, (1, 2, 3), 0, "vanilla"),
        (DEEPSPEC | {"target_layer_ids": [-1, 3], "markov_rank": 0}, {}, (0, 4), 0, "none"),
        (DEEPSPEC | {"architectures": ["DSparkDraftModel"]}, {}, (1, 2, 3), 0, "vanilla"),
        (DFLASH, {}, (1, 2, 3), 1, "none"),
        (UNKNOWN, {"tap_ids": "input", "block_layout": "mask"}, (0, 1, 2), 1, "vanilla"),
    ],
)
def test_conventions_are_converted_at_load(document, answers, tap_layers, first_draft_row, markov_kind):
    config = parse_config(document, Conventions(**answers))
    assert (config.tap_layers, config.first_draft_row) == (tap_layers, first_draft_row)
    assert config.markov_kind == markov_kind


def test_both_dense_formats_give_one_config():
    assert (
        parse_config(DEEPSPEC)
        == parse_config(config_document(FULL_DENSE))
        == replace(FULL_DENSE, window=1 << 20)
    )


def test_an_older_configs_keys_are_understood():
    older = {"rope_parameters": None, "rope_theta": 1e6, "layer_types": None, "max_window_layers": 1}
    layers = SPECULATORS["transformer_layer_config"] | older
    assert parse_config(SPECULATORS | {"transformer_layer_config": layers}) == parse_config(SPECULATORS)


@pytest.mark.parametrize(
    ("keys", "masks"),
    [
        ({"is_causal": False}, ((None, 6), False, False)),
        ({"causal": True}, ((None, 6), True, True)),
        (
            {"use_swa": True, "swa_window_size": 9, "layer_types": ["full_attention"] * 2},
            ((9, 9), False, False),
        ),
    ],
)
def test_dflashs_own_mask_keys_are_obeyed(keys, masks):
    sliding = {"layer_types": ["full_attention", "sliding_attention"], "sliding_window": 6}
    config = parse_config(DFLASH | sliding | {"dspark_window_per_row": False} | keys)
    assert (config.sliding_windows, config.attention.sliding_causal, config.attention.full_causal) == masks


def test_an_unreachable_hub_is_not_called_a_missing_file(tmp_path, monkeypatch):
    def download(repo, name, revision):
        if name != "config.json":
            raise LocalEntryNotFoundError("no connection")
        return write(tmp_path, DEEPSPEC, {}) / name

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    with pytest.raises(CheckpointError, match=r"the hub gave no model\.safetensors: no connection"):
        Drafter.load("owner/name")


def test_v4_taps_leave_the_listed_layers():
    document = config_document(V4_FLASH)
    assert (document["dspark_target_layer_ids"], document["n_routed_experts"]) == ([40, 41, 42], 256)
    assert parse_config(document).tap_layers == (41, 42, 43)


def test_the_full_size_layouts_have_the_released_counts():
    v4 = SyntheticWeights(V4_FLASH, native=True).layout
    plain = sum(name.startswith("mtp.") for name in v4.tensors) + len(v4.unquantized)
    assert plain + 2 * (len(v4.linears) - len(v4.unquantized) - 1) == 4705  # a weight and a scale each
    assert SyntheticWeights(QWEN3_8B).layout.linears["fc"] == (5 * 4096, 4096)


@pytest.mark.parametrize(
    ("document", "answers", "message"),
    [
        (speculators_without_layout(3), {}, "no sample_from_anchor.*Pass --block-layout anchor"),
        (UNKNOWN, {}, "SomeDraftModel doesn't tell how target_layer_ids.*Pass --tap-ids input"),
        (UNKNOWN, {"tap_ids": "output"}, "Pass --block-layout"),
        (DFLASH | {"markov_rank": 32}, {}, "Pass --block-layout"),
        (DEEPSPEC, {"tap_ids": "input"}, "--tap-ids is input, but this checkpoint's is output"),
        (config_document(V41_TINY), {"block_layout": "mask"}, "--block-layout is mask, but"),
        (DEEPSPEC, {"tap_ids": "after"}, "--tap-ids must be input or output"),
        (SPECULATORS | {"speculators_model_type": "eagle3"}, {}, "this is a speculators eagle3 drafter"),
        (LAYERS | {"architectures": ["LlamaForCausalLMEagle3"]}, {}, "this is an EAGLE drafter"),
        (DEEPSPEC | {"model_type": "gemma3"}, {}, "this is a drafter with Gemma layers"),
        (LAYERS | {"architectures": ["Qwen3ForCausalLM"]}, {}, "a model without a DSpark drafter.*'qwen3'"),
        (
            {"model_type": "deepseek_v4", "num_nextn_predict_layers": 1},
            {},
            "a target without a DSpark drafter",
        ),
        (LAYERS | {"draft_vocab_size": 100}, {}, "this is an EAGLE-style drafter"),
        (LAYERS | {"medusa_num_heads": 4}, {}, "this is a Medusa drafter"),
        (DFLASH | {"architectures": ["DominoDraftModel"]}, {}, "this is a Domino drafter"),
        (DFLASH | {"tap_shift": 2}, {}, "tap_shift is 2"),
        (DFLASH | {"partial_rotary_factor": 0.3}, {}, "partial_rotary_factor must give an even number"),
        (
            DEEPSPEC | {"rope_scaling": {"rope_type": "yarn"}},
            {},
            "rope_type and rope_scaling.rope_type disagree",
        ),
        (DEEPSPEC | {"quantization_config": {"quant_method": "awq"}}, {}, "quant_method is 'awq'"),
        ([], {}, "must hold a JSON object"),
        (DEEPSPEC | {"rope_parameters": {"rope_theta": 1, "rope_type": "dynamic"}}, {}, "rope_type is 'dyn"),
        (DEEPSPEC | {"rope_parameters": {"rope_theta": 9, "rope_type": "llama3"}}, {}, "not valid llama3"),
        (DEEPSPEC | {"attention_bias": True}, {}, "q_proj.bias is missing"),
        (DEEPSPEC | {"markov_head_type": "lstm"}, {}, "markov_head_type is 'lstm'"),
        (DEEPSPEC | {"layer_types": ["linear_attention"] * 2}, {}, "layer_types must give"),
        (DEEPSPEC | {"num_key_value_heads": 3}, {}, "must divide num_attention_heads"),
        (DEEPSPEC | {"target_layer_ids": [4]}, {}, "a tap lies beyond"),
        (DEEPSPEC | {"mask_token_id": 512}, {}, "mask_token_id is 512"),
        (DEEPSPEC | {"markov_head_type": "gated"}, {}, "markov_head.gate_proj.bias is missing"),
        (DEEPSPEC | {"enable_confidence_head": False}, {}, r"confidence_head\.\S+ is unexpected"),
        (DEEPSPEC | {"dspark_conventions": {"format_version": 2}}, {}, "is 2.*upgrade"),
    ],
)
def test_what_cant_be_served_is_explained(tmp_path, document, answers, message):
    with pytest.raises(ValueError, match=message):
        Drafter.load(write(tmp_path, document), **answers)


def test_a_copys_config_keeps_the_answers(tmp_path):
    first = Checkpoint(write(tmp_path / "first", UNKNOWN), tap_ids="input", block_layout="mask")
    assert Checkpoint(write(tmp_path / "copy", first.portable_document())).config == first.config


def test_a_targets_weights_under_a_drafters_config_are_explained(tmp_path):
    with pytest.raises(CheckpointError, match="holds no drafter"):
        Drafter.load(write(tmp_path, DEEPSPEC, {"model.embed_tokens.weight": torch.ones(2)}))


@pytest.mark.parametrize(
    ("files", "given", "message"),
    [
        ({"model.gguf": b"GGUF\3\0\0\0"}, "model.gguf", "is GGUF, which is for llama.cpp"),
        ({"model.gguf": b"GGUF\3\0\0\0"}, "", "it holds GGUF"),
        ({"config.json": None, "Model.Q4.GGUF": b"GGUF"}, "", "it holds GGUF"),
        ({"config.json": None, "model.safetensors": b"GGUF\3\0\0\0"}, "", "is GGUF"),
        ({"config.json": None, "pytorch_model.bin": b"PK"}, "", "pickles are never loaded"),
        ({"config.json": b"version https://git-lfs.github.com/spec/v1\n"}, "", "Git LFS pointer"),
        ({"config.json": json.dumps(DFLASH).encode(), "mask_embedding.pt": b"PK"}, "", "replaces a row"),
        ({"snapshots/abc/config.json": None}, "", "hub's cache; give .*abc"),
    ],
)
def test_other_files_are_named_for_what_they_are(tmp_path, files, given, message):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content or json.dumps(DEEPSPEC).encode())
    with pytest.raises(CheckpointError, match=message):
        Drafter.load(tmp_path / given)


def test_a_hub_cache_snapshot_with_an_edited_config_loads(each_tiny, tmp_path):
    entry = tmp_path / "mes mod\u00e8les" / "models--owner--name"
    snapshot, blobs = entry / "snapshots" / "abc", entry / "blobs"
    snapshot.mkdir(parents=True)
    blobs.mkdir()
    shutil.copy(each_tiny / "model.safetensors", blobs / "0")
    document = json.loads((each_tiny / "config.json").read_text()) | {"note": {"caf\u00e9": [None]}}
    (blobs / "1").write_text(json.dumps(document, indent=2, ensure_ascii=False), "utf-8-sig", newline="\r\n")
    (snapshot / "model.safetensors").symlink_to("../../blobs/0")
    (snapshot / "config.json").symlink_to("../../blobs/1")
    assert Drafter.load(snapshot).info == Drafter.load(each_tiny).info


@pytest.fixture
def nothing_is_read(monkeypatch):
    monkeypatch.setattr(Shard, "read", lambda self, name: pytest.fail(f"{name} was read"))


@pytest.mark.parametrize("shard", ["../outside.safetensors", "sub/../../outside.safetensors", "{outside}"])
def test_an_index_that_points_outside_is_refused(tmp_path, nothing_is_read, shard):
    outside = tmp_path / "outside.safetensors"
    save_file(tiny_tensors(DENSE_TINY), outside)
    folder = write(tmp_path / "drafter", DEEPSPEC, {})
    index = {"weight_map": {"fc.trellis": shard.format(outside=outside)}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(CheckpointError, match="outside the checkpoint's folder"):
        Drafter.load(folder)


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"hidden_size": 10**12}, {}, "hidden_size is 1000000000000"),
        ({"num_hidden_layers": 10**9}, {}, "num_hidden_layers is"),
        ({"block_size": 10**6}, {}, "block_size is"),
        ({"rms_norm_eps": 10**400}, {}, "rms_norm_eps is"),
        ({"vocab_size": 1 << 24, "intermediate_size": 1 << 24}, {}, "has shape"),
        (
            {"max_position_embeddings": 1 << 30},
            {"pool_mib": 1 << 20, "slots": 60_000},
            "lower --slots, --window or --pool-mib",
        ),
    ],
)
def test_absurd_sizes_are_refused_before_anything_is_read(
    tmp_path, nothing_is_read, changes, options, message
):
    with pytest.raises(ValueError, match=message):
        Drafter.load(write(tmp_path, DEEPSPEC | changes), **options)
