import pytest
import torch

from dspark.fused.native import enter_sublayer
from dspark.fused.reference import streams as reference
from dspark.fused.types import MixSite, Norm, Streams


def inputs(rows, copies, hidden, dtype):
    torch.manual_seed(hidden)
    mixes = copies * (2 + copies)
    values = torch.randn(rows, copies, hidden).to(dtype)
    streams = Streams(
        values, torch.rand(rows, copies), torch.rand(rows, copies), torch.rand(rows, copies, copies)
    )
    fn = torch.randn(mixes, copies * hidden) / hidden**0.5
    site = MixSite(fn, torch.randn(mixes), torch.rand(3) + 0.5, 3, 1e-3)
    return streams, torch.randn(rows, hidden), site, Norm(torch.randn(hidden), 1e-2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("sizes", [(1, 1, 5), (7, 3, 77), (5, 4, 576), (2, 16, 33)])
@pytest.mark.parametrize("carry", [True, False])
def test_it_matches_the_reference(sizes, dtype, carry):
    arguments = *inputs(*sizes, dtype), carry
    (got, normed), (expected, expected_normed) = (
        enter_sublayer(*arguments),
        reference.enter_sublayer(*arguments),
    )
    torch.testing.assert_close((got.values, normed), (expected.values, expected_normed))
    torch.testing.assert_close(got[1:], expected[1:], rtol=0, atol=1e-5 if dtype == torch.float32 else 1e-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_row_keeps_its_bits_beside_a_nan(dtype):
    streams, output, *weights = inputs(2, 4, 77, dtype)
    output[0, 3] = torch.nan
    together, normed = enter_sublayer(streams, output, *weights)
    alone, alone_normed = enter_sublayer(Streams(*(field[1:] for field in streams)), output[1:], *weights)
    assert normed[0].isnan().all()
    assert all(map(torch.equal, (field[1:] for field in (*together, normed)), (*alone, alone_normed)))


def test_a_misfit_is_refused_before_any_memory_is_touched():
    streams, output, *weights = inputs(2, 4, 77, torch.float32)
    for wrong in (output[:1], output.bfloat16()):
        with pytest.raises(ValueError, match="must be fp32 and fit"):
            enter_sublayer(streams, wrong, *weights)
