import pytest
import torch

from dspark.fused.reference import sampling as reference
from dspark.fused.triton import sampling
from dspark.fused.types import SamplingControls


@pytest.mark.usefixtures("poisoned_memory")
@pytest.mark.parametrize(("tokens", "pruned"), [(32, False), (4099, True)])
def test_draws_equal_the_references(device, dtype, tokens, pruned):
    generator = torch.Generator().manual_seed(tokens)
    base, bias = torch.randn(4, 2, tokens, generator=generator), torch.randn(4, tokens, generator=generator)
    base[1], bias[1] = base[1].round().clamp(max=0), -0.0  # ties, and both zeros
    base[2] -= 50
    base[3, :, :3] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    seeds = torch.tensor([0, 1, 2**63 - 1, 12345])
    controls = seeds, torch.tensor([32, 20, 1, 5]), torch.tensor([1.0, 0.7, 1.0, 30.0], dtype=torch.float64)
    controls = SamplingControls(*(field.to(device) for field in controls))
    target_ids = (3 * torch.arange(tokens) + 1).to(device) if pruned else None
    lasts = torch.tensor([-1, 5, 1_000_000, 77], device=device)
    for row in (0, 1):
        arguments = base.to(device), bias.to(device), row, controls, lasts, target_ids, dtype
        torch.testing.assert_close(sampling.sample_draft(*arguments), reference.sample_draft(*arguments))
