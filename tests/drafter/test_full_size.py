"""What a full-size round asks of a card, read from its recorded launches."""

import pytest

pytest.importorskip("triton")

from dspark.tools.bench._full_size import batch_1_round, record_default_graphs
from support.commands import run_json

FULL_SIZE = ["v41", "v41-native", "v4", "v4-native", "qwen3-8b", "qwen3-8b-native"]


@pytest.mark.parametrize("name", ["v41", "qwen3-8b", pytest.param("v4-native", marks=pytest.mark.slow)])
def test_a_round_is_few_launches_and_all_are_ours(name):
    drafter, recordings = record_default_graphs(name)
    assert 0 < len(recordings[batch_1_round(drafter)].work) <= (110 if name == "v41" else 130)
    assert all(each.work == each.launches for key, each in recordings.items() if not key.sampled)
    if name == "v41":
        assert 5500 < sum(drafter.memory_table().values()) / 2**20 <= 5800


@pytest.mark.slow
@pytest.mark.parametrize("architecture", [86, 90])
@pytest.mark.parametrize("name", FULL_SIZE)
def test_every_kernel_compiles_within_a_3090s_shared_memory_and_without_spills(name, architecture):
    kernels = run_json("bench", "kernels", "--synthetic", name, "--architecture", architecture)["kernels"]
    assert len({kernel["name"] for kernel in kernels}) > 10
    assert [k for k in kernels if k["local_bytes"] or k["shared_bytes"] > 101_376] == []
