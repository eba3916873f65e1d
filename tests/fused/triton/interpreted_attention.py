from dataclasses import replace

import pytest
import torch

from dspark.fused.ops import REFERENCE_OPS
from dspark.fused.triton import TRITON_OPS
from dspark.fused.types import Context
from support.fused_cases import AWKWARD, GOLDEN, SMALL, V41, Inputs, assert_matches, assert_same_bits

pytest_plugins = "support.mended_interpreter", "support.checked_memory"
pytestmark = pytest.mark.usefixtures("poisoned_memory", "checked_memory")


def spans(window):
    """Full and wrapped at the last positions, empty at the start, partial, and empty after a gap."""
    last = 1_048_570
    return [(last - window + 1, last), (0, -1), (window - 2, window + 3), (90, 40)]


@pytest.mark.parametrize(
    ("sizes", "depth", "requests"),
    [
        (replace(V41, heads=3), 5, 2),
        (GOLDEN, 1, 4),
        (replace(GOLDEN, heads=1), 16, 4),
        (replace(SMALL, heads=2), 4, 1),
        (AWKWARD, 7, 3),
        (replace(AWKWARD, head_size=22, rotary=22, window=7, heads=1), 2, 4),
    ],
)
def test_attend_reads_only_valid_cells(device, dtype, sizes, depth, requests):
    arguments = Inputs(sizes, device, dtype).attention(depth, spans(sizes.window)[:requests])
    got = TRITON_OPS.attend(*arguments)
    assert got.isfinite().all()
    assert_matches(got, REFERENCE_OPS.attend(*arguments), stray_share=0.03)


@pytest.mark.parametrize("sizes", [replace(V41, heads=1, window=16), AWKWARD])
def test_query_heads_are_normed(device, dtype, sizes):
    queries, *rest = Inputs(sizes, device, dtype).attention(3, spans(sizes.window)[2:3])
    queries *= torch.tensor([1e4, 0.05, 0], device=device)[:, None]  # eps counts in the second row
    got, expected = (ops.attend(queries, *rest, 1e-2) for ops in (TRITON_OPS, REFERENCE_OPS))
    assert_matches(got, expected, stray_share=0.03)


def test_huge_scores_and_sinks_do_not_overflow(device, dtype):
    queries, *rest, sinks = Inputs(GOLDEN, device, dtype).attention(2, [(0, 9)])
    sinks[:2] = torch.tensor([1e4, -1e4])
    got, expected = (ops.attend(100 * queries, *rest, sinks) for ops in (TRITON_OPS, REFERENCE_OPS))
    assert_matches(got, expected, tolerance=2e-4, stray_share=0.03)


def test_a_request_attends_the_same_beside_any_others(device, dtype, monkeypatch):
    monkeypatch.setattr("dspark.fused.triton.attention._PROGRAMS_WANTED", 2)  # alone, programs share tiles
    inputs = Inputs(replace(V41, heads=2, window=16), device, dtype)
    queries, block_kv, ring, context, positions, *weights = inputs.attention(3, [(0, 4), (7, 22), (3, 9)])
    block_kv[0, 0], ring[context.slots[2], 5, -1] = torch.nan, torch.nan
    together = TRITON_OPS.attend(queries, block_kv, ring, context, positions, *weights)
    assert together[:3].isnan().all()
    assert together[6:].isnan().all()
    own = Context(*(field[1:2] for field in context))
    alone = TRITON_OPS.attend(queries[3:6], block_kv[3:6], ring, own, positions[3:6].clone(), *weights)
    assert alone.isfinite().all()
    assert_same_bits(alone, together[3:6])
