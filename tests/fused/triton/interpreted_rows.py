"""The kernels that work a row at a time: norms, KV records and routing."""

import pytest
import torch
import triton
import triton.language as tl

from dspark.fused.ops import REFERENCE_OPS
from dspark.fused.reference.kv import round_record
from dspark.fused.triton import TRITON_OPS
from dspark.fused.triton.kv import _fp8_round_trip
from dspark.fused.triton.launching import launch
from dspark.fused.triton.rotary import cos_sin
from support.fused_cases import AWKWARD, GOLDEN, SMALL, V41, Inputs, assert_matches, assert_same_bits
from support.interpreter import INTERPRETED

pytest_plugins = "support.mended_interpreter", "support.checked_memory"
pytestmark = pytest.mark.usefixtures("poisoned_memory", "checked_memory")
BOTH = TRITON_OPS, REFERENCE_OPS
RECORDS = [(V41, "v4"), (V41, "v41"), (GOLDEN, "none"), (SMALL, "v4"), (AWKWARD, "v4"), (AWKWARD, "v41")]
POSITIONS = [0, 1, 77, 70_001, 1_048_575]


@triton.jit
def _cos_sin_kernel(angles, cosines, sines, SIZE: tl.constexpr):
    cos, sin = cos_sin(tl.load(angles + tl.arange(0, SIZE)))
    tl.store(cosines + tl.arange(0, SIZE), cos)
    tl.store(sines + tl.arange(0, SIZE), sin)


@triton.jit
def _fp8_kernel(x, out, SIZE: tl.constexpr):
    cells = tl.program_id(0) * SIZE + tl.arange(0, SIZE)
    tl.store(out + cells, _fp8_round_trip(tl.load(x + cells), 32))


@triton.jit
def _copy_kernel(x, SOURCE: tl.constexpr, STEP: tl.constexpr):
    tl.store(x + tl.program_id(0) * STEP, tl.load(x + SOURCE))


@pytest.mark.skipif(not INTERPRETED, reason="the memory checks run in the interpreter")
@pytest.mark.parametrize(
    ("source", "step", "fault"), [(4, 1, "out of bounds"), (3, 0, "wrote this"), (1, 1, "read this")]
)
def test_the_memory_checks_catch_faults(source, step, fault):
    with pytest.raises(triton.TritonError, match=fault):
        launch(_copy_kernel, (2,), torch.zeros(4), SOURCE=source, STEP=step)


def assert_records_match(got, expected, kv_format):
    """Where a sum's order tips a value over an FP8 step, it moves by up to an eighth."""
    if kv_format != "none":
        tipped = (got - expected).abs() > 0.01 * expected.abs() + 1e-4
        assert tipped.float().mean() < 0.002
        torch.testing.assert_close(got, expected, rtol=0.13, atol=0.01)
        got = torch.where(tipped, expected, got)
    assert_matches(got, expected)


def test_cos_and_sin_hold_their_accuracy_at_any_angle(device):
    spread = 2 ** torch.linspace(-20, 30.99, 3072)
    near_octants = torch.arange(1024, dtype=torch.float64) * 1303 * torch.pi / 4
    angles = torch.cat([spread, near_octants.float()]).to(device)
    for part in angles.split(1024):
        cos, sin = torch.empty_like(part), torch.empty_like(part)
        launch(_cos_sin_kernel, (1,), part, cos, sin, SIZE=1024)
        assert (cos - part.double().cos()).abs().max() < 3e-7
        assert (sin - part.double().sin()).abs().max() < 3e-7
    assert (cos[0].item(), sin[0].item()) == (1, 0)  # channels that are not rotated pass through unchanged


@pytest.mark.parametrize("peak", [1e-7, 1e-4, 1.0, 1.75, 1.7578125, 448.0, 3e30])
def test_fp8_rounding_is_exact_for_every_bf16_value_under_a_peak(device, peak):
    top = torch.tensor(peak).bfloat16().view(torch.int16).item()
    values = (top - torch.arange(31 * 128)).clamp(min=0).short().view(torch.bfloat16).float().view(128, 31)
    x = torch.cat([values, torch.full((128, 1), peak)], 1)
    x = torch.cat([x, -x]).to(device)
    out = torch.empty_like(x)
    launch(_fp8_kernel, (4,), x, out, SIZE=2048)
    assert torch.equal(out, round_record(x, "v41", 0))


@pytest.mark.parametrize("width", [1, 203, 5120])
def test_rms_norm(device, dtype, width):
    inputs = Inputs(GOLDEN, device, dtype)
    x = inputs.normal(5, width) * torch.tensor([1, 1e-11, 1e12, 0, 1], device=device)[:, None]
    x[4, -1] = torch.nan
    norm = inputs.norm(width)
    got, expected = (ops.rms_norm(x, norm, dtype) for ops in BOTH)
    assert_matches(got, expected)
    assert got[4].isnan().all()
    assert_same_bits(TRITON_OPS.rms_norm(x[:1], norm, dtype), got[:1])


@pytest.mark.parametrize("width", [3, 609, 15360])
def test_prescale_taps_is_exact(device, dtype, width):
    taps = Inputs(GOLDEN, device, dtype).normal(9, width, dtype=dtype)
    taps[:, -1] = torch.tensor([1, 16384, 16512, -32768, 2.8e5, 3e38, torch.inf, torch.nan, 0])
    taps[8] = 0
    got, expected = (ops.prescale_taps(taps) for ops in BOTH)
    assert_same_bits(got[:6], expected[:6])
    assert_same_bits(got[8], expected[8])
    assert got[6, -1].isinf()
    assert got[7, -1].isnan()


@pytest.mark.parametrize(("sizes", "kv_format"), RECORDS)
def test_store_context_writes_its_cells_and_no_others(device, dtype, sizes, kv_format):
    inputs = Inputs(sizes, device, dtype)
    kv, norm = inputs.normal(5, 2 * sizes.head_size, scale=30), inputs.norm(2, sizes.head_size)
    slots, positions = inputs.indices([2, 2, 0, 1, 3]), inputs.indices(POSITIONS)
    before = inputs.normal(2, 4, sizes.window, sizes.head_size, dtype=dtype)
    got, expected = before.clone(), before.clone()
    for ops, ring in zip(BOTH, (got, expected), strict=True):
        ops.store_context(kv, norm, inputs.record(kv_format), ring, slots, positions)
    written = (expected != before).any(-1)
    assert written.sum() == 10
    assert torch.equal(got[~written], before[~written])
    assert_records_match(got[written], expected[written], kv_format)


@pytest.mark.parametrize(("sizes", "kv_format"), RECORDS)
def test_split_query_and_kv(device, dtype, sizes, kv_format):
    inputs = Inputs(sizes, device, dtype)
    projected, positions = inputs.normal(6, sizes.latent + sizes.head_size), inputs.indices([*POSITIONS, 9])
    projected[5, -1] = torch.nan
    weights = inputs.norm(sizes.latent), inputs.norm(sizes.head_size, eps=0.1), inputs.record(kv_format)
    (latent, kv), expected = (ops.split_query_and_kv(projected, *weights, positions, dtype) for ops in BOTH)
    assert_matches(latent, expected[0])
    assert_records_match(kv[:5], expected[1][:5], kv_format)
    assert kv[5].isnan().all()
    alone = TRITON_OPS.split_query_and_kv(projected[3:4].clone(), *weights, positions[3:4].clone(), dtype)
    assert_same_bits(alone, (latent[3:4], kv[3:4]))


@pytest.mark.parametrize(("experts", "top_k"), [(1, 1), (4, 2), (4, 4), (11, 4), (128, 3), (256, 6)])
def test_route(device, experts, top_k):
    inputs = Inputs(GOLDEN, device, torch.float32)
    logits, bias = inputs.normal(5, experts, scale=3), inputs.normal(experts, scale=0.3)
    logits[1] -= 40  # softplus must keep the digits of tiny scores, which are then normalised
    logits[2] *= 40
    logits[3] = -200
    (ids, weights), expected = (ops.route(logits, bias, top_k, 1.5) for ops in BOTH)
    assert torch.equal(ids, expected[0])
    assert_matches(weights, expected[1])


def test_route_breaks_ties_low_and_survives_any_logits(device):
    logits = torch.zeros(5, 11, device=device)
    logits[1, [9, 4]], logits[2], logits[3, 7], logits[4] = 1, torch.nan, torch.nan, -torch.inf
    ids, weights = TRITON_OPS.route(logits, torch.zeros(11, device=device), 3, 1)
    assert ids.tolist() == [[0, 1, 2], [4, 9, 0], [0, 1, 2], [7, 0, 1], [0, 1, 2]]
    assert weights.isnan().all(1).tolist() == [False, False, True, True, False]
