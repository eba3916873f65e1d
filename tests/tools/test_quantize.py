import json

import pytest
import torch
from safetensors.torch import load_file

from dspark.drafter import CheckpointError, Drafter, _saving
from support.checkpoints import write_tiny_checkpoint
from support.commands import run, run_json


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    sizes = {"stages": 1, "experts": 1, "top_k": 1, "heads": 1, "output_groups": 1, "tap_layers": (1,)}
    return write_tiny_checkpoint(tmp_path_factory.mktemp("dense"), dense=True, vocab_size=100, **sizes)


def test_the_copy_is_exl3_and_drafts_like_its_source(source, tmp_path):
    dest = tmp_path / "new" / "exl3"
    report = run_json("quantize", source, dest, "--bits", 6, "--expert-bits", 5, "--head-bits", 8)
    stored = load_file(dest / "model.safetensors")
    for name, bits in (("head", 8), ("mtp.0.attn.wo_a", 6), ("mtp.0.ffn.experts.0.w2", 5)):
        assert stored[f"{name}.trellis"].shape[2] == 16 * bits
    assert stored["mtp.0.ffn.gate.weight"].dtype == torch.bfloat16
    assert all(0 < m["relative_error"] < 1.4 * 2 ** -m["bits"] for m in report["matrices"])

    dense, quantised = (Drafter.load(f).trace([0], [7], [-1])["base_logits"] for f in (source, dest))
    assert (quantised - dense).norm() < 0.1 * dense.norm()

    config = json.loads((dest / "config.json").read_text())
    config["quantization_config"]["dspark_format_version"] += 1
    (dest / "config.json").write_text(json.dumps(config))
    with pytest.raises(CheckpointError, match="dspark_format_version is 2"):
        Drafter.load(dest)


def test_nothing_is_overwritten(source):
    with pytest.raises(FileExistsError, match="not an empty folder"):
        run("quantize", source, source, "--bits", 4)


def test_the_working_directory_is_not_replaced(source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="working directory"):
        run("quantize", source, ".", "--bits", 4)


def test_an_impossible_rate_is_refused(source, tmp_path):
    with pytest.raises(ValueError, match=r"4\.5"):
        run("quantize", source, tmp_path / "exl3", "--bits", 4.5)


def test_a_failed_write_leaves_nothing_behind(tmp_path, monkeypatch):
    def full_disk(*args):
        raise OSError("no space left")

    monkeypatch.setattr(_saving, "save_file", full_disk)
    with pytest.raises(OSError, match="no space"):
        _saving.save_checkpoint(tmp_path / "exl3", {}, {"config.json": {}})
    assert list(tmp_path.iterdir()) == []
