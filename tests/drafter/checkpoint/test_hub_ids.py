"""Revisions and subfolders in hub ids, through the hub's own client and a cache of our making, offline."""

import json
import logging
from dataclasses import replace

import huggingface_hub
import pytest
import torch

from dspark.drafter import CheckpointError
from dspark.drafter.checkpoint.reading import Checkpoint
from dspark.engines.transformers import loading, sources
from dspark.protocol.hub_ids import parse_hub_id
from support.checkpoints import FULL_DENSE, tiny_tensors, write_checkpoint, write_tiny_checkpoint
from support.targets import byte_tokenizer, tiny_target

OLD, NEW = "a" * 40, "b" * 40


@pytest.fixture
def snapshot(tmp_path, monkeypatch):
    """Points a branch at a commit, and gives that commit's folder."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)

    def point(name, branch, commit):
        entry = tmp_path / f"models--owner--{name}"
        (entry / "refs").mkdir(parents=True, exist_ok=True)
        (entry / "refs" / branch).write_text(commit)
        return entry / "snapshots" / commit

    return point


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("owner/name", ("owner/name", "", None)),
        ("owner/name@4.0bpw", ("owner/name", "", "4.0bpw")),
        ("owner/name/a/b@refs/pr/1", ("owner/name", "a/b", "refs/pr/1")),
        *(
            (text, None)
            for text in ("name", "/owner/name", "owner/name/../x", "owner/name@", "owner/name@..")
        ),
    ],
)
def test_an_id_is_cut_into_its_parts(text, parts):
    assert parse_hub_id(text) == parts


@pytest.mark.parametrize("headers_only", [False, True])
def test_a_drafter_and_its_target_come_from_their_branches_and_subfolders(snapshot, caplog, headers_only):
    tensors = tiny_tensors(FULL_DENSE)
    lent = {"embed_tokens.weight": tensors.pop("embed_tokens.weight")}
    target = write_checkpoint(snapshot("target", "v2", OLD) / "llm", lent)
    (target / "config.json").write_text(json.dumps({"num_hidden_layers": 4}))
    config = replace(FULL_DENSE, verifier="owner/target/llm@v2")
    write_checkpoint(snapshot("drafter", "4.0bpw", NEW) / "dflash", tensors, config)
    with caplog.at_level(logging.INFO, "dspark"):
        opened = Checkpoint("owner/drafter/dflash@4.0bpw", headers_only=headers_only)
    assert (opened.folder.commit, opened.target) == (NEW, "owner/target/llm@v2")
    assert caplog.messages == [
        f"owner/drafter/dflash@4.0bpw is commit {NEW}",
        f"{opened.target} is commit {OLD}",
    ]
    with pytest.raises(
        CheckpointError, match=r"owner/drafter@other is not a folder, and the hub gave no config"
    ):
        Checkpoint("owner/drafter@other")


def test_a_branch_that_moves_during_a_load_is_not_followed(snapshot, monkeypatch):
    write_tiny_checkpoint(snapshot("drafter", "main", NEW), seed=1)
    old, download = write_tiny_checkpoint(snapshot("drafter", "main", OLD)), huggingface_hub.hf_hub_download

    def download_then_move(*arguments, **options):
        path = download(*arguments, **options)
        snapshot("drafter", "main", NEW)
        return path

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download_then_move)
    assert Checkpoint("owner/drafter").identity() == Checkpoint(old).identity()


def test_every_part_of_an_engines_target_comes_from_one_commit_and_subfolder(snapshot, monkeypatch, caplog):
    model, tokenizer, resolve = tiny_target(), byte_tokenizer(), sources.cached_file
    for stop, commit, subfolder in ((1, NEW, "llm"), (2, OLD, ""), (3, OLD, "llm")):
        model.generation_config.eos_token_id, tokenizer.chat_template = stop, f"template {stop}"
        model.lm_head.weight.fill_(stop)
        for part in (model, tokenizer):
            part.save_pretrained(snapshot("target", "v2", commit) / subfolder)

    def resolve_then_move(*arguments, **options):
        path = resolve(*arguments, **options)
        snapshot("target", "v2", NEW)
        return path

    monkeypatch.setattr(sources, "cached_file", resolve_then_move)
    with caplog.at_level(logging.INFO, "dspark"):
        model, tokenizer = loading.load_target("owner/target/llm@v2", "cpu", torch.float32)
    assert model.lm_head.weight[0, 0] == model.generation_config.eos_token_id == 3
    assert (tokenizer.chat_template, model.name_or_path) == ("template 3", "owner/target/llm@v2")
    assert caplog.messages.count(f"owner/target/llm@v2 is commit {OLD}") == 1
