"""What DFlash2 and Gemma add to the dense kernels: convolutions, the selector, scales and activations."""

import pytest
import torch

from dspark.fused.ops import REFERENCE_OPS
from dspark.fused.triton import TRITON_OPS
from dspark.fused.triton.head import selector as kernels
from dspark.fused.types import Convolution, Gating, Sandwich
from support.fused_cases import Inputs, assert_matches, assert_same_bits, run_markov, run_sampled

pytest_plugins = "support.mended_interpreter", "support.checked_memory"
pytestmark = pytest.mark.usefixtures("poisoned_memory", "checked_memory")
BOTH = TRITON_OPS, REFERENCE_OPS


@pytest.mark.parametrize(("hidden", "depth", "reach", "group_size"), [(640, 3, 2, 16), (203, 2, 3, 7)])
def test_convolutions_stay_inside_a_request(device, dtype, hidden, depth, reach, group_size):
    inputs, rows = Inputs(None, device, dtype), 2 * depth
    convolution, norm = inputs.convolution(rows, hidden, depth, reach, group_size), inputs.norm(hidden)
    x, output = inputs.normal(rows, hidden, dtype=dtype), inputs.normal(rows, hidden)
    scales = 2.0 ** torch.arange(rows, device=device)
    x[depth - 1, 0] = output[depth - 1, 0] = torch.nan

    def run(ops, own=slice(None)):
        part = Convolution(convolution.base, convolution.dynamic[own], depth)
        return ops.convolve(x[own], part), *ops.add_and_norm(x[own], output[own], scales[own], norm, (), part)

    together = run(TRITON_OPS)
    for got, expected in zip(together, run(REFERENCE_OPS), strict=True):
        assert_matches(got, expected)
        assert got[depth:].isfinite().all()
    assert_same_bits(run(TRITON_OPS, slice(depth, None)), [each[depth:] for each in together])


@pytest.mark.parametrize("scalar", [None, 0.7])
def test_a_sandwiched_output_is_normed_added_and_scaled(device, dtype, scalar):
    inputs = Inputs(None, device, dtype)
    sandwich = Sandwich(inputs.norm(203, eps=0.3), scalar and torch.tensor([scalar], device=device))
    scales = torch.tensor([1, 2.0**20], device=device)
    arguments = inputs.normal(2, 203, dtype=dtype), inputs.normal(2, 203), scales, inputs.norm(203, eps=0.1)
    for got, expected in zip(*(ops.add_and_norm(*arguments, (), sandwich) for ops in BOTH), strict=True):
        assert_matches(got, expected)


def test_the_embedding_is_scaled(device, dtype):
    inputs = Inputs(None, device, dtype)
    rows = inputs.normal(1, 203, dtype=dtype), inputs.normal(203, dtype=dtype)
    block = *rows, inputs.indices([4]), inputs.indices([100]), 2, inputs.norm(203)
    got, expected = (ops.embed_block(*block, dtype, (), 11.3) for ops in BOTH)
    assert_same_bits(got[0], expected[0])


@pytest.mark.parametrize("gating", [Gating(1.6, 0.07), Gating(1.702, up_offset=1.0, limit=1.5)])
def test_other_activations(device, dtype, gating):
    gate_and_up = Inputs(None, device, dtype).normal(4, 600, scale=2)
    gate_and_up[1] *= 300
    gate_and_up[2, 5] = gate_and_up[3, -1] = torch.nan
    (got, scales), expected = (ops.swiglu(gate_and_up, dtype, (), gating) for ops in BOTH)
    assert_same_bits(scales, expected[1])
    for row in range(2):
        assert_matches(got[row], expected[0][row], stray_share=0.03)
    assert got[[2, 3], [5, -1]].isnan().all()


@pytest.mark.parametrize("cap", [0.0, 20.0])
def test_logits_are_scaled_and_capped_and_faults_stay(device, cap):
    base = Inputs(None, device, None).normal(2, 2100) * torch.logspace(-4, 4, 2100, device=device)
    base[1, :3] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    got, expected = (ops.scale_logits(base, 0.196, cap) for ops in BOTH)
    torch.testing.assert_close(got, expected, rtol=2e-6, atol=0, equal_nan=True)
    assert not got[1, :3].isfinite().any()


def selecting(ops, selector):
    return lambda base, projected, anchors, *rest: ops.select_drafts(
        base, projected, anchors, selector, *rest
    )


@pytest.mark.parametrize(
    ("tokens", "rank", "top_k", "most_runs"),
    [(32, 8, 32, 2048), (4500, 300, 16, 2048), (1100, 41, 3, 4)],
    ids=["all-tokens", "more-runs-than-candidates", "long-runs"],
)
def test_the_selector_picks_and_draws_as_its_reference(device, monkeypatch, tokens, rank, top_k, most_runs):
    monkeypatch.setattr(kernels, "_MOST_RUNS", most_runs)
    inputs = Inputs(None, device, None)
    selector, anchors = inputs.selector(tokens, rank, top_k), inputs.indices([31, 0, 10])
    base, projected = inputs.normal(6, tokens, scale=2), inputs.normal(6, rank, scale=rank**-0.5)
    base[0, -20:] += 10  # all in the last, ragged run
    base[2], projected[2] = (
        base[2].round().clamp(max=0),
        0,
    )  # ties at the cut and among scores, and both zeros
    base[3] -= 50
    base[4, 17] = -torch.inf
    fast, reference = (selecting(ops, selector) for ops in BOTH)

    greedy, sampled = run_markov(fast, base, projected, anchors), run_sampled(fast, base, projected, anchors)
    close = {"atol": 2e-5, "rtol": 0, "equal_nan": True}
    torch.testing.assert_close(greedy, run_markov(reference, base, projected, anchors), **close)
    torch.testing.assert_close(sampled, run_sampled(reference, base, projected, anchors), **close)
    assert greedy.margins.isnan().flatten().tolist() == [False] * 4 + [True, False]
    alone = run_markov(fast, base[2:3], projected[2:3], anchors[1:2])
    for batch in (greedy, sampled[:3]):  # the second request is greedy in both
        assert_same_bits(list(alone), [field[1:2, :1] for field in batch])
    assert_same_bits([field[1] for field in greedy], [field[1] for field in sampled[:3]])
