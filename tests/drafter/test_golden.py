import pytest
import torch
from safetensors.torch import load_file

from dspark.drafter import Drafter
from dspark.fused._reference.kv import round_record
from support.golden import CASES, VARIANTS, assert_within, check_in_process, load_case


@pytest.mark.parametrize(("name", "variant"), [*(("v41", variant) for variant in VARIANTS), ("v41-exl3", "")])
def test_fp32_drafts_match(shared, name, variant, device):
    folder = shared / "golden" / name
    kv_format, depth = VARIANTS[variant]
    drafter = Drafter.load(folder, device, torch.float32, kv_format)
    drafter.capture(batch_sizes=(2,), insert_rows=(8,))
    for index in CASES:
        case = load_case(folder, index)
        check_in_process(drafter, case, variant, slot=index)
        out = drafter.draft([index], case["anchor"][None], case["positions"][-1:], depth)
        case.check(out.ids[0], out.confidences[0], out.margins[0], variant)


@pytest.mark.parametrize("name", ["v41", "v41-exl3"])
def test_bf16_drafts_match(shared, name, device):
    folder = shared / "golden" / name
    drafter = Drafter.load(folder, device, torch.bfloat16, "none")
    for index in CASES:
        check_in_process(drafter, load_case(folder, index))


@pytest.mark.parametrize("index", range(5))
def test_intermediate_tensors_match(shared, index):
    folder = shared / "golden" / "v41"
    drafter, case = Drafter.load(folder, kv_format="none"), load_case(folder, index)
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


@pytest.mark.parametrize(("kv_format", "key"), [("v41", "quant.kvq"), ("v4", "quant.kvq_v4")])
def test_kv_rounding_is_exact(shared, kv_format, key):
    cases = load_file(shared / "golden" / "v41" / "cases.safetensors")
    assert torch.equal(round_record(cases["quant.input"], kv_format, 64), cases[key])
