import pytest
import torch
from safetensors.torch import load_file

from dspark.fused.reference.kv import round_record
from support.golden import (
    CASES,
    DENSE_SETS,
    SELECTOR_SETS,
    SETS,
    assert_within,
    check_in_process,
    depth_of,
    golden_set,
    load_case,
    load_golden,
)


@pytest.mark.parametrize(("name", "variant"), SETS)
def test_fp32_drafts_match(tmp_path, name, variant, device):
    drafter = load_golden(name, variant, tmp_path, device, slots=len(CASES))
    drafter.capture(batch_sizes=(2,), insert_rows=(8,))
    for index in CASES:
        case = load_case(golden_set(name), index)
        check_in_process(drafter, case, variant, slot=index)
        out = drafter.draft([index], case["anchor"][None], case["positions"][-1:], depth_of(variant))
        case.check(out.ids[0], out.confidences[0], out.margins[0], variant)


@pytest.mark.parametrize("name", [name for name, variant in SETS if not variant])
def test_bf16_drafts_match(tmp_path, name, device):
    drafter = load_golden(name, "", tmp_path, device, "bfloat16", slots=2)
    for index in CASES:
        check_in_process(drafter, load_case(golden_set(name), index))


@pytest.mark.parametrize("name", [name for name, variant in DENSE_SETS if not variant])
def test_a_dense_drafters_intermediate_tensors_match(tmp_path, name):
    folder, drafter = golden_set(name), load_golden(name, "", tmp_path, slots=2)
    assert drafter.info.tap_layers == ((2, 5) if name.endswith("w4a16") else (1, 3, 5))
    assert drafter.info.target_layers == (8 if name in SELECTOR_SETS else 6)
    for case in (load_case(folder, index) for index in (0, 4, 6)):
        trace = check_in_process(drafter, case)
        assert_within(drafter.main_x(case["taps"])[-4:], case["main_x"], 1e-4)
        # Some sets give it for the anchor's row too, which drafts nothing.
        assert_within(trace["head_hidden"], case["head_hidden"][-len(case["ids"]) :], 1e-4)
        for key in (key for key in case.tensors if key.startswith("stage") and key.endswith("_out")):
            assert_within(trace[key], case[key], 1e-4)


@pytest.mark.parametrize(("kv_format", "key"), [("v41", "quant.kvq"), ("v4", "quant.kvq_v4")])
def test_kv_rounding_is_exact(kv_format, key):
    cases = load_file(golden_set("v41") / "cases.safetensors")
    assert torch.equal(round_record(cases["quant.input"], kv_format, 64), cases[key])
