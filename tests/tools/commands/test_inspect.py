import json
from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub.errors import EntryNotFoundError
from huggingface_hub.utils import TensorInfo

from dspark.drafter import Drafter
from dspark.drafter.checkpoint.tensor_files import Shard, open_shard
from support.checkpoints import FAMILIES, write_family
from support.commands import run, run_json
from support.golden import golden_set


@pytest.mark.parametrize("family", FAMILIES)
def test_headers_alone_foretell_what_a_load_finds(tmp_path, monkeypatch, family):
    drafter = Drafter.load(write_family(tmp_path, family), dtype="bfloat16", slots=3)
    monkeypatch.setattr(Shard, "read", lambda self, name: pytest.fail(f"{name} was read"))
    facts, table = run_json("inspect", tmp_path, "--slots", 3), drafter.memory_table()
    for name in ("family", "tap_layers", "target_layers", "block_size", "window", "window_is_limit"):
        assert facts[name] == json.loads(json.dumps(getattr(drafter.info, name)))
    foretold = facts["memory_bytes"]
    assert foretold.pop("windows") == table.pop("windows")
    assert ("pages" in foretold) == bool(facts["paged_stages"])
    assert facts["pool_row_bytes"] * 16 == drafter.pages.page_bytes
    for memory in (foretold, table):  # a CPU counts only the pages that it has used
        memory.pop("pages", None)
    del foretold["working memory"], foretold["self-check"], table["buffers"]
    assert sum(foretold.values()) == pytest.approx(sum(table.values()), rel=0.1)


def test_the_table_names_formats_and_what_is_borrowed():
    assert run_json("inspect", golden_set("v41-native"))["formats"]["experts"] == ["FP4", "FP8"]
    output = run("inspect", golden_set("speculators"), "--window", 100).stdout
    for text in ("layers 1, 3, 5 of 6", "7 rows, 7 drafts", "256 of", "from the target", "100 rows, a limit"):
        assert text in output


def test_a_hub_checkpoints_weights_are_not_downloaded(tmp_path, monkeypatch):
    write_family(tmp_path, "dense-rnn")

    def download(repo, name, revision):
        assert not name.endswith(".safetensors")
        if not (tmp_path / name).exists():
            raise EntryNotFoundError(name)
        return str(tmp_path / name)

    def metadata(repo, name, revision):
        entries = open_shard(tmp_path / name).entries
        return SimpleNamespace(tensors={key: TensorInfo(*entry, (0, 0)) for key, entry in entries.items()})

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub, "parse_safetensors_file_metadata", metadata)
    assert run_json("inspect", "owner/name") == run_json("inspect", tmp_path)
