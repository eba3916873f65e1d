import json

import pytest
import torch

from dspark.drafter.model.parts import LoadedParts
from support.checkpoints import write_tiny_checkpoint
from support.commands import run, run_json


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_this_machine_passes(device):
    report = run_json("doctor", "--device", device)
    names = [check["name"] for check in report["checks"]]
    assert report["passed"]
    assert {"head", "mtp.0.ffn.experts", "mtp.0.attn.wo_a", "candidate_selector.hidden_projection"} < set(
        names
    )
    assert names[-1].endswith("against eager")


def test_a_wrong_kernel_is_named_and_fails_the_command(monkeypatch, tmp_path):
    sound = LoadedParts.grouped_linear

    def spoiled(self, name, groups):
        product = sound(self, name, groups)
        return (lambda x: product(x).flip(1)) if type(self) is LoadedParts else product

    monkeypatch.setattr(LoadedParts, "grouped_linear", spoiled)
    result = run("doctor", write_tiny_checkpoint(tmp_path, stages=1), "--device", "cpu", "--json")
    assert result.exit_code == 1
    assert [c["name"] for c in json.loads(result.stdout)["checks"] if not c["passed"]] == ["mtp.0.attn.wo_a"]


def test_a_kernel_that_crashes_is_a_finding(monkeypatch):
    monkeypatch.setattr(LoadedParts, "grouped_linear", lambda *args: lambda x: torch.ones(2) @ x)
    result = run("doctor", "--device", "cpu")
    assert result.exit_code == 1
    assert "RuntimeError" in result.stdout
