"""What a V4.1 round asks of a card, read from its recorded launches."""

import pytest

pytest.importorskip("triton")

from dspark.tools.bench._full_size import BATCH_1_ROUND, record_default_graphs
from support.commands import run_json


@pytest.fixture(scope="module")
def recorded():
    return record_default_graphs()


def test_a_round_is_at_most_110_launches_and_all_are_ours(recorded):
    recordings = recorded[1]
    assert 0 < len(recordings[BATCH_1_ROUND].work) <= 110
    assert all(each.work == each.launches for key, each in recordings.items() if not key.sampled)


def test_the_default_drafter_fits_5800_mib(recorded):
    assert 5500 < sum(recorded[0].memory_table().values()) / 2**20 <= 5800


@pytest.mark.slow
@pytest.mark.parametrize("architecture", [86, 90])
def test_every_kernel_compiles_within_a_3090s_shared_memory_and_without_spills(architecture):
    kernels = run_json("bench", "kernels", "--architecture", architecture)["kernels"]
    assert len({kernel["name"] for kernel in kernels}) > 10
    assert [k for k in kernels if k["local_bytes"] or k["shared_bytes"] > 101_376] == []
