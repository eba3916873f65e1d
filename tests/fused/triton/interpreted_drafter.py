"""The whole drafter on Triton kernels: these ops, and the Triton matrix back end."""

import pytest
import torch

from dspark.drafter import Drafter, DraftSampling
from support.checkpoints import FAMILIES, write_family
from support.conversions import FORMS, check_against_twin
from support.fused_cases import assert_same_bits
from support.golden import CASES, SETS, check_in_process, golden_set, load_case, load_golden
from support.replay import capture_with_recorder

pytest_plugins = "support.mended_interpreter"
pytestmark = pytest.mark.usefixtures("poisoned_memory")
_QUICK = {("v41", 3, "", "float32"), ("speculators", 3, "sliding.", "float32")}


def golden_runs():
    runs = [(name, index, variant, "float32") for name, variant in SETS for index in CASES]
    runs += [(name, index, "", "bfloat16") for name, variant in SETS if not variant for index in CASES]
    return [pytest.param(*run, marks=() if run in _QUICK else pytest.mark.slow) for run in runs]


@pytest.mark.parametrize(("name", "index", "variant", "dtype_name"), golden_runs())
def test_matches_the_golden_drafter(tmp_path, device, name, index, variant, dtype_name):
    drafter = load_golden(name, variant, tmp_path, device, dtype_name, slots=2, exl3_backend="triton")
    check_in_process(drafter, load_case(golden_set(name), index), variant)


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_v4_drafts_as_its_plain_twin(tmp_path, device, form):
    check_against_twin(tmp_path, form, "triton", device)


@pytest.fixture(
    params=[
        pytest.param(("v41", "bfloat16", 1, True), id="small"),
        pytest.param(("v41", "float32", 2, False), id="v41-float32", marks=pytest.mark.slow),
        *(pytest.param((name, "bfloat16", 2, False), id=name, marks=pytest.mark.slow) for name in FAMILIES),
    ]
)
def drafter(request, device, tmp_path):
    family, dtype_name, stages, dense = request.param
    sizes = {"pruned_vocab_size": None} if family.startswith("dense") else {"sinkhorn_iterations": 2}
    folder = write_family(tmp_path, family, dense=dense, stages=stages, vocab_size=128, **sizes)
    return Drafter.load(folder, device, dtype_name, slots=4, exl3_backend="triton")


def drafts(out, request=slice(None), n_out=None):
    return [field[request, :n_out] for field in (out.ids, out.confidences, out.margins)]


def test_drafts_have_the_same_bits_alone_in_a_batch_and_in_replay(drafter, device):
    """The last request's rows straddle two tiles in the batch, and one of its mates is poisoned."""
    taps = torch.randn(7, 384, generator=torch.Generator().manual_seed(0))
    taps[2, 0] = torch.nan
    drafter.insert([0, 0, 1, 3, 3, 3, 3], [0, 1, 8, 70_000, 70_001, 70_002, 70_003], taps)
    together = drafter.draft([0, 1, 2, 3], [5, 6, 7, 8], [1, 8, -1, 70_003], n_out=3)
    assert together.finite.tolist() == [True, False, True, True]

    sizes = {"batch_sizes": [1], "depths": [5], "n_outs": [2], "insert_rows": []}
    if device.type == "cuda":
        drafter.capture(**sizes)
    else:
        capture_with_recorder(drafter, **sizes)
    assert drafter.has_graph(1, 5, 2)
    positions = range(70_000, 70_004)
    alone = drafter.step(
        [2], [8], [70_003], tap_slots=[2] * 4, tap_positions=positions, taps=taps[3:], n_out=2
    )
    assert_same_bits(drafts(alone), drafts(together, slice(3, 4), 2))


@pytest.mark.slow
def test_a_sampled_request_has_the_same_bits_alone_and_changes_no_greedy_mate(drafter):
    taps = torch.randn(4, 384, generator=torch.Generator().manual_seed(0))
    drafter.insert([0, 0, 1, 1], [0, 1, 8, 9], taps)
    sampling = DraftSampling(temperature=0.9, seed=3)
    together = drafter.draft([0, 1], [5, 6], [1, 9], n_out=2, sampling=[None, sampling])
    alone = drafter.draft([1], [6], [9], n_out=2, sampling=[sampling])
    assert_same_bits(drafts(alone), drafts(together, slice(1, 2)))
    assert_same_bits(drafts(drafter.draft([0], [5], [1], n_out=2)), drafts(together, slice(1)))


@pytest.mark.slow
def test_the_self_check_passes(drafter):
    drafter.self_check()
