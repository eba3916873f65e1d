"""The dense family's kernels."""

from collections import Counter

import numpy as np
import pytest
import torch

from dspark.exl3.launch import intercept_launches
from dspark.fused.ops import REFERENCE_OPS
from dspark.fused.triton import TRITON_OPS
from dspark.fused.triton.grouped_attention import plain
from support import dense_cases
from support.dense_cases import DenseInputs, Heads, each_attention, each_stored, span
from support.fused_cases import Inputs, assert_matches, assert_same_bits
from support.interpreter import INTERPRETED, ON_CARD

pytest_plugins = "support.mended_interpreter", "support.checked_memory"
pytestmark = pytest.mark.usefixtures("poisoned_memory", "checked_memory")
BOTH = TRITON_OPS, REFERENCE_OPS


@pytest.mark.parametrize(("hidden", "depth"), [(2560, 3), (203, 1)])
def test_a_block_is_embedded(device, dtype, hidden, depth):
    inputs = Inputs(None, device, dtype)
    embedded = inputs.normal(2, hidden, dtype=dtype), inputs.normal(hidden, dtype=dtype)
    arguments = (
        *embedded,
        inputs.indices([-1, 98]),
        inputs.indices([100]),
        depth,
        inputs.norm(hidden, eps=0.1),
    )
    got, expected = (ops.embed_block(*arguments, dtype) for ops in BOTH)
    assert_same_bits(got[::2], expected[::2])
    assert_matches(got[1], expected[1])


@pytest.mark.parametrize(("hidden", "scaled"), [(2560, True), (203, False)])
def test_an_output_is_added_and_normed(device, dtype, hidden, scaled):
    inputs = Inputs(None, device, dtype)
    scales = torch.tensor([1, 2.0**20, 4], device=device) if scaled else None
    arguments = (
        inputs.normal(3, hidden, dtype=dtype),
        inputs.normal(3, hidden),
        scales,
        inputs.norm(hidden, eps=0.1),
    )
    got, expected = (ops.add_and_norm(*arguments) for ops in BOTH)
    assert_same_bits(got[0], expected[0])
    assert_matches(got[1], expected[1])


@pytest.mark.parametrize("width", [9728, 77])
def test_swiglu_scales_each_row_alone(device, dtype, width):
    gate_and_up = Inputs(None, device, dtype).normal(5, 2 * width, scale=2)
    gate_and_up[1] *= 300  # sigmoid's exponential overflows
    gate_and_up[2, [width - 1, -1]] = torch.tensor([1000.0, -5000.0], device=device)
    gate_and_up[3], gate_and_up[4, 5] = 0, torch.nan
    (got, scales), (expected, expected_scales) = (ops.swiglu(gate_and_up, dtype) for ops in BOTH)
    assert_same_bits(scales, expected_scales)
    assert scales[[0, 2, 3]].tolist() == [1, 512, 1]
    for row in range(4):
        assert_matches(got[row], expected[row], stray_share=0.03)
    assert got[4, 5].isnan()


@each_stored
def test_keys_and_values_are_stored(device, dtype, heads):
    dense_cases.check_store(TRITON_OPS, heads, device, dtype)


@each_attention
def test_attention_reads_only_valid_cells(device, dtype, heads, depth, window, spans, mask):
    arguments = DenseInputs(heads, device, dtype).attention(depth, spans, window, **mask)
    dense_cases.check_attention(TRITON_OPS, arguments)


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16])
def test_latent_queries_are_absorbed_and_values_expanded(device, dtype, stored):
    """Heads of 40 + 6 key channels and 70 value channels, from a latent of 72."""
    inputs = Inputs(None, device, dtype)
    up, queries, mixed = (
        inputs.normal(2, 110, 72, dtype=stored),
        inputs.normal(17, 92),
        inputs.normal(17, 144),
    )
    for name, x, rest in (("absorb_queries", queries, (1.3, dtype)), ("expand_values", mixed.to(dtype), ())):
        got, expected = (getattr(ops, name)(x, up, 40, *rest) for ops in BOTH)
        assert_matches(got, expected, stray_share=0.03)
        assert_same_bits(getattr(TRITON_OPS, name)(x[15:], up, 40, *rest), got[15:])


def test_huge_scores_do_not_overflow(device, dtype):
    dense_cases.check_huge_scores(TRITON_OPS, device, dtype)


@pytest.mark.parametrize("form", ["qwen3", "latent"])
def test_a_request_stands_alone(device, dtype, form):
    dense_cases.check_a_request_stands_alone(TRITON_OPS, device, dtype, 150, form)


@pytest.mark.parametrize("form", ["qwen3", "latent"])
def test_pages_give_a_rings_bits(device, dtype, form):
    dense_cases.check_pages(TRITON_OPS, device, dtype, 150, form)


def test_spans_grow_once_every_program_has_one(device, dtype, monkeypatch):
    monkeypatch.setattr(plain, "_PROGRAMS", 8)
    arguments = DenseInputs(Heads(1, 2, 16), device, dtype).attention(
        2, [span(7 * 128), span(7 * 128 + 1)], 900
    )
    dense_cases.check_attention(TRITON_OPS, arguments)


def test_whole_strands_give_the_bits_of_single_spans(device, dtype, monkeypatch):
    """With 10 spans in 2 strands, and contexts that use every span, some, one and none."""
    monkeypatch.setattr(plain, "_PROGRAMS", 10)
    spans = [span(1100), span(400), span(5), (0, -1)]
    arguments = DenseInputs(Heads(1, 2, 16), device, dtype).attention(2, spans, 1100)
    arguments[3][..., :16] *= torch.linspace(0, 3, 1100, device=device)[:, None]  # spans get different peaks
    singly = TRITON_OPS.attend_grouped(*arguments)
    monkeypatch.setattr(plain, "_STRAND_PROGRAMS", 8)
    with intercept_launches((launches := []).append):
        TRITON_OPS.attend_grouped(*arguments)
    assert launches[0].grid == (1, 2, 4)
    assert_same_bits(TRITON_OPS.attend_grouped(*arguments), singly)
    assert_matches(singly, REFERENCE_OPS.attend_grouped(*arguments), stray_share=0.03)


@pytest.mark.skipif(not INTERPRETED, reason="loads are counted in the interpreter")
@pytest.mark.parametrize(
    ("rows", "sliding_window", "programs"), [(0, None, 0), (63, None, 1), (300, None, 3), (300, 130, 2)]
)
def test_each_valid_row_is_read_once_and_nothing_else(device, monkeypatch, rows, sliding_window, programs):
    from triton.runtime.interpreter import InterpreterBuilder

    arguments = DenseInputs(Heads(2, 4, 16), device, torch.bfloat16).attention(
        7, [span(rows)], 4096, sliding_window
    )
    ring, load = arguments[3], InterpreterBuilder.create_masked_load
    reads, lanes = np.zeros(ring.numel(), int), Counter()

    def counted_load(self, pointers, mask, *rest):
        cells = (pointers.data.astype(np.int64) - ring.data_ptr()) // ring.itemsize
        if 0 <= cells.flat[0] < ring.numel():
            np.add.at(reads, cells[mask.data], 1)
            lanes[self.grid_idx] += cells.size
        return load(self, pointers, mask, *rest)

    monkeypatch.setattr(InterpreterBuilder, "create_masked_load", counted_load)
    TRITON_OPS.attend_grouped(*arguments)
    assert (reads == ring.isfinite().flatten().numpy()).all()
    assert len(lanes) == 2 * programs
    # Masked lanes cost time too. A step takes 32 rows, whose two key halves and values are 16 lanes each.
    assert lanes.total() == 2 * -(-(sliding_window or rows) // 32) * 32 * 48


@pytest.mark.skipif(INTERPRETED, reason="its memory checks would copy the ring")
def test_rows_past_two_to_the_31_elements_are_found(device):
    inputs, window = DenseInputs(Heads(8, 4, 128), device, torch.bfloat16), (1 << 20) + 64
    queries, kv, layer, small, context, positions = inputs.attention(7, [span(3, window - 1)], 64)
    expected = TRITON_OPS.attend_grouped(queries, kv, layer, small, context, positions)
    shape = 1, window, small.shape[2]
    ring = small.new_zeros(shape) if ON_CARD else dense_cases.untouched(shape, small.dtype)
    context.slots.zero_()
    ring[0, -3:] = small[1, -3:]
    assert_same_bits(TRITON_OPS.attend_grouped(queries, kv, layer, ring, context, positions), expected)
    for each in (ring, small):
        TRITON_OPS.store_keys_and_values(kv[:1], layer, each, context.slots, context.lasts)
    assert_same_bits(ring[0, -1], small[0, -1])
