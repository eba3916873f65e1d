from dataclasses import replace

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map

from dspark.fused.ops import REFERENCE_OPS
from dspark.fused.reference.streams import _mixes
from dspark.fused.triton import TRITON_OPS
from support.fused_cases import AWKWARD, GOLDEN, SMALL, V41, Inputs, assert_matches, assert_same_bits

pytest_plugins = "support.mended_interpreter", "support.checked_memory"
pytestmark = pytest.mark.usefixtures("poisoned_memory", "checked_memory")
BOTH = TRITON_OPS, REFERENCE_OPS


@pytest.mark.parametrize(("hidden", "copies", "depth"), [(203, 3, 1), (1100, 2, 5), (128, 4, 16), (8, 1, 2)])
def test_open_block_is_exact(device, dtype, hidden, copies, depth):
    inputs = Inputs(GOLDEN, device, dtype)
    lasts, limit = inputs.indices([-1, 1_048_572]), inputs.indices([1_048_575])
    anchors, noise = inputs.normal(2, hidden, dtype=dtype), inputs.normal(hidden, dtype=dtype)
    got, expected = (ops.open_block(anchors, noise, lasts, limit, depth, copies, dtype) for ops in BOTH)
    assert_same_bits(got, expected)


@pytest.mark.parametrize(
    ("sizes", "rows", "iterations", "carry"),
    [
        (replace(V41, hidden=1100), 2, 20, True),
        (GOLDEN, 5, 20, True),
        (SMALL, 3, 2, True),
        (AWKWARD, 17, 1, True),
        (replace(AWKWARD, copies=1), 1, 3, True),
        (replace(AWKWARD, copies=5, hidden=40), 1, 3, True),
        (SMALL, 2, 2, False),
        (AWKWARD, 3, 1, False),
    ],
)
def test_enter_sublayer(device, dtype, sizes, rows, iterations, carry):
    inputs = Inputs(sizes, device, dtype)
    streams, output = inputs.streams(rows), inputs.normal(rows, sizes.hidden)
    site, norm = inputs.site(iterations), inputs.norm(sizes.hidden)
    before = tree_map(torch.clone, streams)
    (entered, x), expected = (ops.enter_sublayer(streams, output, site, norm, carry) for ops in BOTH)
    assert_matches(entered.values, expected[0].values)
    assert_matches(x, expected[1])
    # From the kernel's own streams, so that the mixes are held to fp32's accuracy in bf16 too.
    for got, mix in zip(entered[1:], _mixes(entered.values, site, norm.eps), strict=True):
        assert_matches(got, mix, tolerance=2e-6 if device.type == "cpu" else 2e-5)
    assert_same_bits(streams, before)


@pytest.mark.parametrize("carry", [True, False])
def test_a_row_enters_the_same_beside_any_others(device, dtype, carry):
    inputs = Inputs(AWKWARD, device, dtype)
    streams, output = inputs.streams(19), inputs.normal(19, AWKWARD.hidden)
    weights = inputs.site(2), inputs.norm(AWKWARD.hidden), carry
    output[3, -1], streams.values[16, 0, 0] = torch.nan, torch.inf
    together = TRITON_OPS.enter_sublayer(streams, output, *weights)
    for row in (2, 11, 17):

        def only(tensor, row=row):
            return tensor[row : row + 1].clone()

        alone = TRITON_OPS.enter_sublayer(tree_map(only, streams), only(output), *weights)
        assert_same_bits(alone, tree_map(only, together))
    for result in tree_leaves(together):
        assert (~result.isfinite()).flatten(1).any(1).nonzero().flatten().tolist() == [3, 16]


@pytest.mark.parametrize(("sizes", "depth", "n_out"), [(V41, 2, 1), (SMALL, 1, 1), (AWKWARD, 5, 3)])
@pytest.mark.parametrize("learned", [False, True])
def test_close_block(device, dtype, sizes, depth, n_out, learned):
    inputs = Inputs(sizes, device, dtype)
    streams, output = inputs.streams(3 * depth), inputs.normal(3 * depth, sizes.hidden)
    output[depth, 5], norm = torch.nan, inputs.norm(sizes.hidden)
    site = inputs.closing_site() if learned else None
    results, expected = (ops.close_block(streams, output, norm, depth, n_out, site) for ops in BOTH)
    for got, wanted in zip(results, expected, strict=True):
        assert_matches(got, wanted)
    first_rows = TRITON_OPS.close_block(streams, output, norm, depth, 1, site)
    assert_same_bits(first_rows, [result[::n_out] for result in results])
