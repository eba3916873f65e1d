import pytest
import torch

from dspark.drafter import Drafter, DraftSampling
from dspark.fused.reference.sampling import sample_draft
from dspark.fused.types import SamplingControls
from support.drafting import assert_same_values, feed, fields, random_taps


@pytest.fixture
def drafter(tiny, device):
    drafter = Drafter.load(tiny, device, torch.float32, "none")
    feed(drafter, 0, random_taps(9))
    return drafter


def draft(drafter, *sampling, **options):
    count = len(sampling)
    return drafter.draft([0] * count, [7] * count, [8] * count, sampling=sampling, **options).cpu()


def test_candidates_are_the_top_k_after_the_drafts_that_were_drawn(drafter):
    out = draft(drafter, DraftSampling(temperature=1.5, seed=3, top_k=10))
    trace = drafter.trace([0], [7], [8])
    assert not torch.equal(out.ids, trace["ids"].cpu())
    block = trace["base_logits"][0], trace["head_hidden"][0], torch.tensor([7], device=drafter.info.device)
    best, ids = drafter._model.biased_logits(*block, out.ids.to(drafter.info.device)).cpu().topk(32)
    assert torch.equal(out.candidate_ids[0], ids)
    expected = torch.nn.functional.pad((best[:, :10] / 1.5).softmax(1), (0, 22))
    torch.testing.assert_close(out.candidate_probabilities[0], expected, atol=1e-5, rtol=0)
    torch.testing.assert_close(out.margins[0], best[:, 0] - best[:, 1], atol=1e-4, rtol=0)
    assert (out.ids[0, :, None] == ids[:, :10]).any(1).all()


def test_greedy_requests_can_share_a_sampled_batch(drafter):
    warm = DraftSampling(temperature=1, seed=1)
    out = draft(
        drafter, None, DraftSampling(temperature=0, seed=1), DraftSampling(temperature=1e-40, seed=1), warm
    )
    greedy = drafter.draft([0], [7], [8])
    assert greedy.candidate_ids is None
    for row in range(3):
        assert_same_values(fields(out, row), fields(greedy, 0))
    assert (out.candidate_probabilities[:3, :, 0] == 1).all()


def test_a_seed_gives_the_same_drafts_at_any_batch_size_and_n_out(drafter):
    settings = [DraftSampling(temperature=1, seed=seed) for seed in (0, 1, 2, 2**63 - 1, 0)]
    drafter.capture(batch_sizes=(2,), depths=(5,), insert_rows=(), sampled=True)
    together = draft(drafter, *settings)
    assert len({tuple(ids) for ids in together.ids.tolist()}) == 4
    for row, each in enumerate(settings):
        alone = draft(drafter, each, n_out=3)
        assert torch.equal(alone.ids[0], together.ids[row, :3])
        assert torch.equal(alone.candidate_ids[0], together.candidate_ids[row, :3])


@pytest.mark.parametrize("varied", ["seed", "position"])
def test_draws_follow_the_reported_probabilities_independently(varied):
    count, generator = 20_000, torch.Generator().manual_seed(0)
    base = torch.randn(40, generator=generator).expand(count, 2, 40)
    steps, ones = torch.arange(count), torch.ones(count, dtype=torch.int64)
    seeds, lasts = (steps, ones) if varied == "seed" else (ones, 2 * steps)
    controls = SamplingControls(seeds, 4 * ones, 0.7 * ones.double())
    first, second = (
        sample_draft(base, torch.zeros(1), row, controls, lasts, None, torch.float32) for row in (0, 1)
    )
    chances = torch.zeros(40).index_put_((first.candidate_ids[0],), first.probabilities[0])
    expected = count * torch.outer(chances, chances).flatten()
    observed = (40 * first.picks + second.picks).bincount(minlength=1600)
    assert observed[expected == 0].sum() == 0
    assert ((observed - expected).square() / expected)[expected > 0].sum() < 37.7  # 15 degrees, p = 0.001


def test_nan_fails_a_sampled_request_alone(drafter):
    feed(drafter, 1, random_taps(9) * torch.nan)
    out = drafter.draft([0, 1], [7, 7], [8, 8], sampling=[DraftSampling(temperature=1, seed=0)] * 2)
    assert out.finite.tolist() == [True, False]
    assert 0 <= out.ids.min() <= out.ids.max() < 512


@pytest.mark.parametrize(
    "bad", [{"temperature": -1}, {"temperature": torch.nan}, {"seed": -1}, {"top_k": 33}]
)
def test_bad_settings_are_named(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        DraftSampling(**{"temperature": 1, "seed": 0} | bad)


def test_sampling_needs_an_entry_for_each_request(drafter):
    for sampling in ([], DraftSampling(temperature=1, seed=0), [0.7]):
        with pytest.raises(ValueError, match="for each of the 1 requests"):
            drafter.draft([0], [7], [8], sampling=sampling)
