"""What a full-size round asks of a card, read from its recorded launches."""

import pytest

pytest.importorskip("triton")

from dspark.drafter.checks.synthetic import named_weights
from dspark.exl3.launch import Launch
from dspark.tools.bench.full_size import decode_round, outline_drafter, record_default_graphs, record_step
from support.commands import run_json

FULL_SIZE = ["v41", "v41-native", "v4", "v4-native", "qwen3-8b", "qwen3-8b-native"]
FULL_SIZE += ["dflash2", "dflash2-native", "dflash2-w4a16"]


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


def test_dflash2s_selector_is_three_launches_and_each_convolved_sublayer_adds_two():
    drafter = outline_drafter(named_weights("dflash2-w4a16", meta=True))
    for sampled in (False, True):
        work = record_step(drafter, decode_round(drafter, sampled=sampled)).work
        assert all(isinstance(item, Launch) for item in work)
        names = [item.name for item in work]
        assert names[-3:] == ["run_leaders_kernel", "candidates_kernel", "select_kernel"]
        assert names.count("convolve_kernel") == names.count("add_and_norm_kernel") == 10
        assert len(names) <= 100


@pytest.mark.compiles
@pytest.mark.slow
@pytest.mark.parametrize("architecture", [86, 90])
@pytest.mark.parametrize("name", FULL_SIZE)
def test_every_kernel_compiles_within_a_3090s_shared_memory_and_without_spills(name, architecture):
    kernels = run_json("bench", "kernels", "--synthetic", name, "--architecture", architecture)["kernels"]
    assert len({kernel["name"] for kernel in kernels}) > 10
    assert [k for k in kernels if k["local_bytes"] or k["shared_bytes"] > 101_376] == []
