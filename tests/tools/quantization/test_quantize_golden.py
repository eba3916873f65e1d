"""Every golden drafter, quantised to 8 bits, still drafts its golden ids."""

import pytest
import torch

from dspark.drafter import Drafter
from dspark.drafter.checkpoint.reading import Checkpoint
from dspark.exl3.quantize.quantizer import quantize_matrix
from dspark.tools.quantization import job
from support.commands import run_json
from support.golden import CASES, DENSE_SETS, golden_folder, golden_set, golden_target, load_case

NEAR_MARGIN = 0.5  # no golden case has a near tie in its routing


@pytest.fixture(scope="module", autouse=True)
def each_matrix_once():
    """A set's configs share nearly all their weights, and the search is the cost of this test."""
    known = {}

    def remembered(source, bits, *, seed, **options):
        key = (source.dequantize().numpy().tobytes(), bits, seed)
        if key not in known:
            known[key] = quantize_matrix(source, bits, seed=seed, **options)
        return known[key]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(job, "quantize_matrix", remembered)
        yield


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "variant"), [("v41-native", ""), ("v4", ""), ("dense-nvfp4-modelopt", ""), *DENSE_SETS]
)
def test_ids_hold_up_to_the_first_near_tie(name, variant, tmp_path):
    options = "--bits", 8, *(("--target", golden_target(name)) if golden_target(name) else ())
    report = run_json("quantize", golden_folder(name, variant, tmp_path), tmp_path / "k8", *options)
    assert max(matrix["relative_error"] for matrix in report["matrices"]) < 0.006
    drafter, compared = Drafter.load(tmp_path / "k8", kv_format="none"), 0
    config = Checkpoint(tmp_path / "k8").config
    for index in CASES:
        case = load_case(golden_set(name), index)
        positions = case["positions"]
        drafter.insert(torch.full_like(positions, index), positions, case["taps"])
        ids = drafter.draft([index], case["anchor"][None], positions[-1:]).ids[0]
        sure = case[f"{variant}margin"] >= NEAR_MARGIN
        if config.markov_rank or getattr(config, "selector", None):  # a draft depends on the one before it
            sure = sure.cumprod(0).bool()
        assert ids[sure].tolist() == case[f"{variant}ids"][sure].tolist()
        compared += int(sure.sum())
    assert compared >= len(CASES)
