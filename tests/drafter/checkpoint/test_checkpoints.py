import json
import os
import re
import shutil
from dataclasses import replace
from pathlib import Path

import huggingface_hub
import pytest
import torch
from huggingface_hub.errors import EntryNotFoundError
from safetensors.torch import save_file

from dspark.drafter import CheckpointError, Drafter
from dspark.drafter.checkpoint.reading import Checkpoint
from dspark.drafter.checks.synthetic import V41_FLASH, V41_TINY, SyntheticWeights
from dspark.drafter.families.deepseek.config import Compact, config_document
from dspark.drafter.families.recognition import parse_config
from dspark.exl3.formats import matrix_tensors
from dspark.exl3.formats.random import random_matrix
from support.checkpoints import tiny_tensors, write_checkpoint, write_tiny_checkpoint
from support.drafting import assert_same_bits, feed, fields, random_taps


@pytest.fixture(scope="module")
def tensors():
    return tiny_tensors()


def drafts(drafter):
    feed(drafter, 0, random_taps(7))
    return fields(drafter.draft([0], [9], [6]))


def write_sharded(folder, tensors):
    """Shard b holds only the target's tensors and is absent; shard a mixes both."""
    write_checkpoint(folder, {})
    (folder / "model.safetensors").unlink()
    shards = {
        "a.safetensors": {k: v for k, v in tensors.items() if "mtp" not in k}
        | {"norm.weight": torch.ones(3)},
        "c.safetensors": {k: v for k, v in tensors.items() if "mtp" in k},
    }
    for name, held in shards.items():
        save_file(held, folder / name)
    weight_map = {key: name for name, held in shards.items() for key in held} | {
        "layers.0.w": "b.safetensors"
    }
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return folder


def test_sharding_changes_neither_identity_nor_drafts(tiny, tensors, tmp_path):
    single, sharded = Drafter.load(tiny), Drafter.load(write_sharded(tmp_path / "mod\u00e8le 1", tensors))
    assert single.info.identity == sharded.info.identity
    assert_same_bits(drafts(sharded), drafts(single))


def test_one_changed_bit_changes_the_identity(tiny, tensors, tmp_path):
    name = "mtp.1.ffn.experts.3.w2.trellis"
    changed = tensors[name].clone()
    changed[-1, -1, -1] ^= 1
    other = Drafter.load(write_checkpoint(tmp_path, tensors | {name: changed}))
    assert other.info.identity != Drafter.load(tiny).info.identity


def test_only_the_drafters_shards_are_fetched_from_a_hub(tensors, tmp_path, monkeypatch):
    folder, asked = write_sharded(tmp_path, tensors), []

    def download(repo, name, revision):
        asked.append(name)
        if not (folder / name).exists():
            raise EntryNotFoundError(name)
        return str(folder / name)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    Drafter.load("owner/model")
    assert asked == ["config.json", "model.safetensors.index.json", "a.safetensors", "c.safetensors"]


def test_a_hub_failure_is_one_clear_error(monkeypatch):
    def download(repo, name, revision):
        raise RuntimeError("404\nno such repository")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    with pytest.raises(CheckpointError, match=r"owner/model is not a folder.*404 no such repository"):
        Drafter.load("owner/model")


def test_each_linear_may_have_any_format(tmp_path):

    weights, generator = SyntheticWeights(V41_TINY), torch.Generator().manual_seed(0)
    mixed = {name: weights.tensor(name) for name in weights.layout.tensors}
    for index, (name, sizes) in enumerate(weights.layout.linears.items()):
        form = "dense" if name.endswith("gate") else ("exl3", "fp8", "dense", "exl3")[index % 4]
        mixed |= matrix_tensors(random_matrix(form, *sizes, bits=2 + index % 5, generator=generator), name)
    folder = write_checkpoint(tmp_path, mixed)
    fast, reference = (Drafter.load(folder, kv_format="none", exl3_backend=b) for b in ("auto", "reference"))
    torch.testing.assert_close(drafts(fast), drafts(reference), atol=1e-3, rtol=0)


def test_every_shape_comes_from_the_config(tmp_path):
    sizes = {"hidden_size": 72, "vocab_size": 301, "stream_copies": 3, "stages": 1, "tap_layers": (2,)}
    sizes |= {"head_size": 48, "rotary_channels": 16, "window": 7, "block_size": 3, "expert_size": 40}
    folder = write_tiny_checkpoint(tmp_path, **sizes)
    with pytest.raises(ValueError, match="use the KV format none"):
        Drafter.load(folder)
    drafter = Drafter.load(folder, kv_format="none")
    feed(drafter, 0, torch.randn(9, 72))
    out = drafter.draft([0], [300], [8])
    assert (out.ids.shape, drafter.held_range(0)) == ((1, 3), range(2, 9))
    drafter.self_check()


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("mtp.1.attn.attn_sink", None),
        ("mtp.0.ffn.experts.2.w3.suh", None),
        ("mtp.0.attn.wo_a.scale", None),
        ("head.trellis", None),
        ("embed.weight", None),
        ("embed.weight", lambda t: t[:-1]),
        ("mtp.0.hc_ffn_fn", lambda t: t.T),
        ("mtp.0.main_proj.trellis", lambda t: t[8:]),
        ("mtp.1.norm.weight", lambda t: t.int()),
        ("mtp.1.norm.weight", lambda t: t.double()),
        ("mtp.1.norm.weight", lambda t: t * torch.nan),
        ("mtp.0.ffn.gate.weight", lambda t: t / 0),
        ("head.mul1", lambda t: t + 1),
        ("mtp.2.attn_norm.weight", lambda t: torch.ones(128)),
        ("mtp.0.ffn.experts.4.w1.suh", lambda t: torch.ones(128).half()),
        ("mtp.0.main_proj.bias", lambda t: torch.ones(128).half()),
    ],
)
def test_a_bad_tensor_stops_the_load_with_its_name(tensors, tmp_path, name, damage):
    broken = {key: value for key, value in tensors.items() if key != name}
    if damage:
        broken[name] = damage(tensors.get(name)).contiguous()
    with pytest.raises(CheckpointError, match=re.escape(name)):
        Drafter.load(write_checkpoint(tmp_path, broken))


@pytest.mark.parametrize(
    ("file", "rewrite", "message"),
    [
        ("c.safetensors", lambda data: data[:-1], r"mtp\.\S+ is truncated"),
        ("c.safetensors", lambda data: data[:100], "truncated inside its header"),
        ("c.safetensors", lambda data: b"", "not a safetensors file"),
        ("c.safetensors", lambda data: b"version https://git-lfs", "Git LFS pointer"),
        ("c.safetensors", lambda data: data.replace(b"[3]", b"[4]"), r"c.safetensors .* is damaged: .*shape"),
        ("c.safetensors", None, r"c.safetensors is missing .* it holds mtp\."),
        ("model.safetensors.index.json", lambda data: data.replace(b'"c.', b'"../c.'), "outside"),
        ("model.safetensors.index.json", lambda data: data.replace(b'"mtp', b'"x'), "holds no drafter"),
        ("model.safetensors.index.json", lambda data: b"[]", "no weight_map"),
        ("config.json", None, "has no config.json"),
        ("config.json", lambda data: data[:-5], "not valid JSON"),
        ("config.json", lambda data: data.replace(b"deepseek_v41", b"llama"), "model_type is 'llama'"),
        ("config.json", lambda data: data.replace(b"sqrtsoftplus", b"sigmoid"), "scoring_func"),
        ("config.json", lambda data: data.replace(b"dspark_block", b"x"), "without a DSpark drafter"),
        ("config.json", lambda data: data.replace(b": 512", b": 1e12"), "vocab_size"),
        ("config.json", lambda data: data.replace(b": 512", b': "512"'), "vocab_size"),
    ],
)
def test_a_bad_file_is_explained(tensors, tmp_path, file, rewrite, message):
    path = write_sharded(tmp_path, tensors) / file
    path.write_bytes(rewrite(path.read_bytes())) if rewrite else path.unlink()
    with pytest.raises(CheckpointError, match=message):
        Drafter.load(tmp_path)


def test_a_file_cut_during_a_load_names_the_tensor_and_none_stays_mapped(tensors, tmp_path):
    path = write_checkpoint(tmp_path, tensors) / "model.safetensors"
    checkpoint = Checkpoint(tmp_path)
    embedding = checkpoint.tensor("embed.weight")
    assert str(path) not in Path("/proc/self/maps").read_text()
    os.truncate(path, 100)
    assert torch.equal(embedding, tensors["embed.weight"])
    with pytest.raises(CheckpointError, match=r"embed\.weight can't be read"):
        checkpoint.tensor("embed.weight")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_by_an_editor_and_linked_weights_load(tiny, tmp_path, encoding):
    (tmp_path / "model.safetensors").symlink_to(tiny / "model.safetensors")
    (tmp_path / "config.json").write_text((tiny / "config.json").read_text(), encoding, newline="\r\n")
    assert Drafter.load(tmp_path).info == Drafter.load(tiny).info


def test_a_path_that_is_no_folder_is_explained(tiny, tmp_path):
    with pytest.raises(CheckpointError, match="is a file; give the folder"):
        Drafter.load(tiny / "config.json")
    with pytest.raises(CheckpointError, match="neither a folder nor a hub id"):
        Drafter.load(str(tmp_path / "absent"))


def test_the_full_size_layout_has_the_released_byte_count():
    never_resident = 3 * 128 * 4 + 1175 * 4  # the image biases, and the codebook markers
    assert SyntheticWeights(V41_FLASH).nbytes + never_resident == 5_774_535_652
    assert parse_config(config_document(V41_FLASH)) == V41_FLASH


def test_the_memory_table_shows_packed_weights(tiny):
    table = Drafter.load(tiny, slots=3).memory_table()
    assert table["windows"] == 2 * 4 * 16 * 128 * 4  # stages, slots with the scratch one, window, head, fp32
    expert_weights = 2 * 5 * 3 * 128 * 128
    assert expert_weights * 2 / 8 < table["experts"] < expert_weights * 4 / 8


@pytest.fixture
def compact(tmp_path):
    """A dense drafter, and a compact one that keeps its odd tokens and borrows its embedding."""
    whole = tiny_tensors(dense=True)
    kept, markov = torch.arange(1, 512, 2), "mtp.1.markov_head"
    whole[f"{markov}.embed.weight"][::2] = 0
    write_checkpoint(tmp_path / "whole", whole)
    write_checkpoint(tmp_path / "target", {"tokens.weight": whole.pop("embed.weight")})
    pruned = {
        name: whole[name][kept] for name in ("head.weight", f"{markov}.embed.weight", f"{markov}.head.weight")
    }
    config = replace(V41_TINY, compact=Compact(str(tmp_path / "target"), "tokens.weight", 256))
    return whole | pruned | {"d2t": kept - torch.arange(256)}, config


@pytest.mark.parametrize("anchor", [8, 9])
def test_a_pruned_vocabulary_speaks_in_target_ids(compact, tmp_path, anchor):
    pruned, whole = (
        Drafter.load(write_checkpoint(tmp_path / "pruned", *compact)),
        Drafter.load(tmp_path / "whole"),
    )
    trace = pruned.trace([0], [anchor], [-1])
    base, hidden = (whole.trace([0], [anchor], [-1])[name][0] for name in ("base_logits", "head_hidden"))
    logits = whole._model.biased_logits(base, hidden, torch.tensor([anchor]), trace["ids"])
    torch.testing.assert_close(trace["logits"][0], logits[:, 1::2])
    assert torch.equal(trace["ids"][0], 2 * logits[:, 1::2].argmax(1) + 1)


def test_a_bad_compact_checkpoint_is_explained(compact, tmp_path):
    tensors, config = compact
    folder = write_checkpoint(tmp_path / "pruned", tensors | {"d2t": -torch.arange(256)}, config)
    with pytest.raises(CheckpointError, match="d2t must map to ascending ids"):
        Drafter.load(folder)
    shutil.rmtree(tmp_path / "target")
    with pytest.raises(CheckpointError, match="takes its embedding from its target"):
        Drafter.load(folder)
    document = config_document(config)
    document["dspark_compact"]["format_version"] = 2
    with pytest.raises(CheckpointError, match=r"format_version is 2.*upgrade"):
        parse_config(document)
