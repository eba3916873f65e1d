"""V4, and DeepSeek's native formats. `test_golden.py` has their drafts on the default back end."""

import pytest
import torch
from safetensors.torch import load_file

from dspark.drafter import CheckpointError, Drafter
from dspark.fused.reference.kv import round_record
from support.checkpoints import write_checkpoint
from support.conversions import FORMS, V4, check_against_twin, twin_tensors
from support.golden import CASES, assert_within, check_in_process, golden_set, load_case, load_golden

WO_A = "mtp.0.attn.wo_a"


@pytest.mark.parametrize(
    ("name", "variant", "dtype"),
    [
        *((name, "", dtype) for name in ("v41-native", "v4") for dtype in ("float32", "bfloat16")),
        ("v4", "kvq.", "float32"),
        ("v4", "short.", "float32"),
    ],
)
def test_the_reference_matches_the_golden_drafts(tmp_path, name, variant, dtype):
    drafter = load_golden(name, variant, tmp_path, "cpu", dtype, slots=2, exl3_backend="reference")
    for index in CASES:
        check_in_process(drafter, load_case(golden_set(name), index), variant)


@pytest.mark.parametrize("backend", ["reference", "native"])
@pytest.mark.parametrize("name", ["v41", "v4"])
def test_intermediate_tensors_match(tmp_path, name, backend):
    drafter = load_golden(name, "", tmp_path, slots=2, exl3_backend=backend)
    assert drafter.info.tap_layers == {"v41": (3, 4, 5), "v4": (4, 5, 6)}[name]  # both configs say 3, 4, 5
    for index in range(5):
        check_intermediates(drafter, load_case(golden_set(name), index))


def check_intermediates(drafter, case):
    trace = check_in_process(drafter, case)
    assert_within(drafter.main_x(case["taps"])[-4:], case["main_x"], 1e-4)
    assert_within(trace["head_hidden"], case["head_hidden"], 1e-3)
    for stage in ("stage0", "stage1", "stage2"):
        for name in ("attn_out", "ffn_in", "ffn_out"):
            assert_within(trace[f"{stage}.{name}"], case[f"{stage}.{name}"], 1e-3)
        assert_within(trace[f"{stage}.context_kv"][-2:], case[f"{stage}.context_kv"], 1e-4)
        experts, order = trace[f"{stage}.experts"].sort(1)
        assert torch.equal(experts, case[f"{stage}.experts"])
        assert_within(trace[f"{stage}.route_w"].gather(1, order), case[f"{stage}.route_w"], 1e-4)


def test_v4s_kv_rounding_is_exact():
    cases = load_file(golden_set("v4") / "cases.safetensors")
    assert torch.equal(round_record(cases["quant.input"], "v4", 64), cases["quant.kvq"])


@pytest.mark.parametrize("backend", ["reference", "native"])
@pytest.mark.parametrize("form", FORMS)
def test_each_published_form_drafts_as_its_plain_twin(tmp_path, form, backend):
    check_against_twin(tmp_path, form, backend)


@pytest.mark.parametrize("form", ["native", "exllamav3"])
def test_weights_stay_packed_and_pass_the_self_check(tmp_path, form):
    stored, _ = twin_tensors(form)
    drafter = Drafter.load(write_checkpoint(tmp_path, stored, V4), slots=1)
    for component, marker in (("experts", "experts."), ("wo_a", "wo_a")):
        on_disk = sum(tensor.nbytes for name, tensor in stored.items() if marker in name)
        assert drafter.memory_table()[component] == pytest.approx(on_disk, rel=0.01)
    drafter.self_check()


@pytest.mark.parametrize(
    ("dropped", "added", "message"),
    [
        (f"{WO_A}.slice.0.trellis", None, f"no {WO_A}.slice.0.trellis"),
        (f"{WO_A}.slice.1.svh", None, f"{WO_A}.slice.1.svh is missing"),
        (None, f"{WO_A}.slice.2.trellis", f"{WO_A}.slice.2.trellis is unexpected"),
        (None, f"{WO_A}.weight", f"{WO_A}.weight is unexpected"),
        ("mtp.0.hc_head_fn", None, "hc_head_fn is missing"),
        ("embed.weight", "embed.trellis", "embed.weight is missing.*--target"),
    ],
)
def test_a_damaged_conversion_is_refused_by_name(tmp_path, dropped, added, message):
    stored, _ = twin_tensors("exllamav3")
    stored.pop(dropped, None)
    stored |= {added: torch.zeros(1)} if added else {}
    with pytest.raises(CheckpointError, match=message):
        Drafter.load(write_checkpoint(tmp_path, stored, V4))


def test_a_quantised_embedding_gives_way_to_the_targets(tmp_path):
    stored, plain = twin_tensors("exllamav3")
    whole, target = (
        write_checkpoint(tmp_path / "whole", stored, V4),
        write_checkpoint(tmp_path / "t", plain, V4),
    )
    del stored["embed.weight"]
    stored |= {"embed.trellis": torch.zeros(1), "embed.signs": torch.zeros(1)}
    borrowing = Drafter.load(write_checkpoint(tmp_path / "part", stored, V4), target=target, slots=1)
    got, expected = (drafter.draft([0], [5], [-1]) for drafter in (borrowing, Drafter.load(whole, slots=1)))
    assert torch.equal(got.margins, expected.margins)
