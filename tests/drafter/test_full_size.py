"""What a full-size round asks of a card, read from its recorded launches."""

import pytest

pytest.importorskip("triton")

from dspark.exl3.launch import Launch
from dspark.tools.bench.full_size import decode_round, record_default_graphs
from support.commands import run_json

FULL_SIZE = ["v41", "v41-native", "v4", "v4-native", "qwen3-8b", "qwen3-8b-native"]


@pytest.mark.parametrize("name", ["v41", "qwen3-8b", pytest.param("v4-native", marks=pytest.mark.slow)])
def test_a_round_is_few_launches_and_all_are_ours(name):
    drafter, recordings = record_default_graphs(name)
    assert 0 < len(recordings[decode_round(drafter)].work) <= (64 if name == "v41" else 100)
    for key, each in recordings.items():
        trims_rows = drafter.info.family == "dense" and key.batch > 1 and key.n_out < key.depth
        torch_ops = [item.name for item in each.work if not isinstance(item, Launch)]
        assert torch_ops == ["clone"] * trims_rows
    if name == "v41":
        assert 4200 < sum(drafter.memory_table().values()) / 2**20 <= 4400


@pytest.mark.compiles
@pytest.mark.slow
@pytest.mark.parametrize("architecture", [86, 90])
@pytest.mark.parametrize("name", FULL_SIZE)
def test_every_kernel_compiles_within_a_3090s_shared_memory_and_without_spills(name, architecture):
    kernels = run_json("bench", "kernels", "--synthetic", name, "--architecture", architecture)["kernels"]
    assert len({kernel["name"] for kernel in kernels}) > 10
    assert [k for k in kernels if k["local_bytes"] or k["shared_bytes"] > 101_376] == []
