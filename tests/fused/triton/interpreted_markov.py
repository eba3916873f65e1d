from dataclasses import replace

import pytest
import torch

from dspark.exl3.backends.reference import ReferenceBackend
from dspark.exl3.launch import Launch, intercept_launches
from dspark.fused.ops import REFERENCE_OPS
from dspark.fused.triton import markov
from dspark.fused.triton.sampling import sample_draft
from dspark.fused.types import CANDIDATES
from support.fused_cases import (
    AWKWARD,
    GOLDEN,
    V41,
    Inputs,
    assert_matches,
    assert_same_bits,
    run_markov,
    run_sampled,
    sampling_for,
)
from support.interpreter import EMULATED
from support.ptx_emulator import emulate

pytest_plugins = "support.mended_interpreter", "support.checked_memory"
pytestmark = pytest.mark.usefixtures("poisoned_memory", "checked_memory")


@pytest.fixture
def build(device, dtype, monkeypatch):
    """Few programs, so that each takes several steps, as at full size."""
    monkeypatch.setattr(markov, "_PROGRAMS", 2)

    def build_head(weights, mode):
        monkeypatch.setattr(markov, "SCREEN_FROM_BYTES", 0 if mode == "screened" else 1 << 40)
        if mode == "reference":
            return REFERENCE_OPS.markov_head(weights, ReferenceBackend(device, dtype), device, dtype)
        return markov.MarkovHead(weights, None, device, dtype)

    return build_head


def screens(head, *call, run=run_markov):
    """The drafts, and each position's (ceilings, floors)."""
    bounds = []

    def run_and_look(launch):
        (emulate if EMULATED else Launch.run)(launch)
        if launch.name == "screen_kernel":
            named = dict(zip(launch.kernel.arg_names, launch.args, strict=False))
            bounds.append((named["ceilings"].float().clone(), named["floors"].clone()))

    with intercept_launches(run_and_look):
        return run(head, *call), bounds


@pytest.mark.parametrize(
    ("sizes", "stored", "batch", "n_out"),
    [
        (GOLDEN, torch.bfloat16, 1, 5),
        (AWKWARD, torch.float16, 18, 2),
        (replace(V41, vocabulary=300, draft_vocabulary=300), torch.bfloat16, 2, 2),
        (replace(AWKWARD, vocabulary=5, draft_vocabulary=2, rank=3), torch.float32, 1, 16),
    ],
)
def test_drafts_match_the_reference(device, dtype, build, sizes, stored, batch, n_out):
    inputs = Inputs(sizes, device, dtype)
    weights, call = inputs.markov_weights(stored), inputs.markov_call(batch, n_out)
    head, reference = build(weights, "plain"), build(weights, "reference")
    got, expected = run_markov(head, *call), run_markov(reference, *call)
    assert torch.equal(got.ids, expected.ids)
    assert_matches(got.confidences, expected.confidences)
    assert_matches(got.margins.to(dtype), expected.margins.to(dtype))
    assert_matches(head.bias(call[2]), reference.bias(call[2]))


@pytest.mark.parametrize("mode", ["plain", "screened"])
def test_ties_go_to_the_lowest_id(device, dtype, build, mode):
    inputs = Inputs(GOLDEN, device, dtype)
    weights, (base, hidden, anchors) = inputs.markov_weights(), inputs.markov_call(4, 1)
    weights.projection.weight[:] = weights.projection.weight[0].clone()
    base[0] = 1
    for row, tied in enumerate([(70, 198), (69, 130), (511, 510)], 1):  # one lane, two programs, two lanes
        base[row, tied] = 30
    out = run_markov(build(weights, mode), base, hidden, anchors)
    assert out.ids.flatten().tolist() == [0, 70, 69, 510]
    assert not out.margins.any()


@pytest.mark.parametrize("mode", ["plain", "screened"])
def test_a_logit_that_is_not_finite_fails_its_own_row(device, dtype, build, mode):
    inputs = Inputs(AWKWARD, device, dtype)
    weights, (base, hidden, anchors) = inputs.markov_weights(), inputs.markov_call(6, 2)
    clean = run_markov(build(weights, mode), base[:2], hidden[:2], anchors[:1])
    base[2, 332], base[4, 0], base[7, 100], base[8] = torch.nan, torch.inf, -torch.inf, torch.nan
    weights.embedding[anchors[5].item(), 40] = torch.nan
    out = run_markov(build(weights, mode), base, hidden, anchors)
    assert out.margins.isnan().flatten().nonzero().flatten().tolist() == [2, 4, 7, 8, 10]
    assert torch.isin(out.ids.cpu(), weights.target_ids).all()
    assert_same_bits([field[:1] for field in out], clean)


def test_a_weight_that_is_not_finite_is_never_screened_out(device, dtype, build):
    inputs = Inputs(AWKWARD, device, dtype)
    weights, (base, hidden, anchors) = inputs.markov_weights(), inputs.markov_call(2, 1)
    weights.projection.weight[200, 3], base[:, 200] = torch.inf, -100
    assert run_markov(build(weights, "screened"), base, hidden, anchors).margins.isnan().all()


@pytest.mark.parametrize("mode", ["plain", "screened"])
def test_drafts_do_not_depend_on_batch_mates_or_n_out(device, dtype, build, mode):
    inputs = Inputs(AWKWARD, device, dtype)
    head, (base, hidden, anchors) = build(inputs.markov_weights(), mode), inputs.markov_call(19, 3)
    together = run_markov(head, base, hidden, anchors)
    for request in (9, 17):
        rows = slice(3 * request, 3 * request + 2)
        alone = run_markov(head, base[rows].clone(), hidden[rows].clone(), anchors[request : request + 1])
        assert_same_bits(alone, [field[request : request + 1, :2] for field in together])


@pytest.mark.parametrize("base_scale", [0, 3])
def test_the_screen_and_the_cache_change_no_bit(device, dtype, build, base_scale):
    inputs = Inputs(AWKWARD, device, dtype)
    weights, (base, hidden, anchors) = inputs.markov_weights(), inputs.markov_call(2, 3)
    call = base_scale * base, hidden, anchors
    expected = run_markov(build(weights, "plain"), *call)
    assert_same_bits(run_markov(build(weights, "screened"), *call), expected)
    # Both requests hit at position 0, one at position 1, and neither is meant to at position 2.
    cached = build(replace(weights, cached_tokens=[*anchors.tolist(), expected.ids[1, 0].item()]), "plain")
    assert cached.cache_nbytes >= 3 * AWKWARD.draft_vocabulary * dtype.itemsize
    assert_same_bits(run_markov(cached, *call), expected)


def test_cached_rows_stand_in_for_the_sketch(device, dtype, build):
    inputs = Inputs(AWKWARD, device, dtype)
    weights, call = inputs.markov_weights(), inputs.markov_call(2, 1)
    head = build(replace(weights, cached_tokens=call[2].tolist()), "plain")
    head._sketch.codes.fill_(-128)
    _, [(cached, _)] = screens(head, *call)
    _, [(sketched, _)] = screens(build(weights, "screened"), *call)
    logits = call[0] + head.bias(call[2])
    assert (cached - logits).abs().mean() < (sketched - logits).mean() / 4


@pytest.mark.parametrize("magnitude", [1e-20, 1, 1e12])
def test_the_screen_bounds_every_logit(device, dtype, build, magnitude):
    """Even for embeddings that point along a token's sketch error, where the bound is tight."""
    sizes = replace(V41, hidden=8, vocabulary=400, draft_vocabulary=400)
    inputs = Inputs(sizes, device, dtype)
    weights, (base, hidden, _) = inputs.markov_weights(torch.float32), inputs.markov_call(16, 1)
    weights.projection.weight[20:30] = 0
    weights.projection.weight[30:40, 7] = 50
    codes, scales, _ = (tensor.cpu() for tensor in build(weights, "screened")._sketch)
    misses = (
        weights.projection.weight - torch.cat([codes, 16 * (codes & 15).float() - 120], 1) * scales[:, None]
    )
    weights.embedding[:8] = 100 * misses[:8]
    weights.embedding[8, 3], weights.embedding[9] = 300, 0
    weights.embedding[:] *= magnitude
    head, anchors, base = build(weights, "screened"), inputs.indices(range(16)), base * magnitude
    _, [(ceilings, floors)] = screens(head, base, hidden, anchors)
    logits = (base.to(dtype) + head.bias(anchors).to(dtype)).float()
    assert (ceilings >= logits).all()
    assert (floors.sort(1).values <= logits.topk(2).values.flip(1)).all()
    if magnitude == 1:
        assert (ceilings - logits).diagonal()[:8].max() < 0.3 * (ceilings - logits)[:8].median()


def test_the_scan_reads_only_contenders(device, dtype, build):
    inputs = Inputs(replace(GOLDEN, vocabulary=1000, draft_vocabulary=1000), device, dtype)
    head, call = build(inputs.markov_weights(), "screened"), inputs.markov_call(1, 1)
    expected, [(ceilings, floors)] = screens(head, *call)
    ruled_out = ceilings[0] < floors.min()
    assert ruled_out.float().mean() > 0.95
    head._projection[ruled_out] = torch.nan
    assert_same_bits(run_markov(head, *call), expected)


def draw_from_whole_rows(head, base, hidden, anchors):
    """What `run_sampled` must give: draws from every logit, and the greedy head's scores after them."""
    controls, lasts, *_ = sampling_for(base, anchors)
    blocks, tokens, draws = base.unflatten(0, (len(anchors), -1)), [anchors], []
    for row in range(blocks.shape[1]):
        bias = head.bias(tokens[-1])
        draws.append(sample_draft(blocks, bias, row, controls, lasts, head._target_ids, hidden.dtype))
        tokens.append(draws[-1].picks)
    ids, *candidates = (torch.stack(field, 1) for field in zip(*draws, strict=True))
    greedy = run_markov(head, base, hidden, torch.stack(tokens[:-1], 1).flatten())
    return ids, greedy.confidences.view_as(ids), greedy.margins.view_as(ids), *candidates


@pytest.mark.parametrize(("mode", "dtype"), [("plain", torch.float32), ("screened", torch.bfloat16)], ids=str)
def test_sampled_drafts_are_those_of_whole_rows(device, dtype, build, mode):
    """Two tiles of requests, two of them greedy, with a pruned vocabulary."""
    inputs = Inputs(AWKWARD, device, dtype)
    weights, (base, hidden, _) = inputs.markov_weights(), inputs.markov_call(17, 2)
    anchors = inputs.indices([31, *range(0, 64, 4)])
    base[2, 332], base[4, 0], base[7, 100], base[8] = torch.nan, torch.inf, -torch.inf, torch.nan
    base[2] -= 50  # so that the NaN, which counts as zero, is the best
    weights.embedding[anchors[5].item(), 40] = torch.nan
    got = run_sampled(build(weights, mode), base, hidden, anchors)
    assert_same_bits(got, draw_from_whole_rows(build(weights, "plain"), base, hidden, anchors))
    assert got[2].isnan().flatten().nonzero().flatten().tolist() == [2, 4, 7, 8, 10]
    assert (got[0] != got[3][:, :, 0]).any()


@pytest.mark.parametrize("dtype", [torch.bfloat16], ids=str)
def test_a_sampled_scan_reads_only_contenders(device, dtype, build, monkeypatch):
    """A bar needs a floor from each of 32 programs."""
    monkeypatch.setattr(markov, "_PROGRAMS", 36)
    inputs = Inputs(replace(GOLDEN, vocabulary=2300, draft_vocabulary=2300), device, dtype)
    weights, (base, hidden, _) = inputs.markov_weights(), inputs.markov_call(4, 1)
    call = base, hidden, inputs.indices([31, 32, 19, 5])
    weights.embedding[19] = 0
    base[0] -= 50
    base[0, 7], base[1, 100:140] = torch.nan, 20  # the best is not finite; one program has the best
    base[2] = torch.where(torch.arange(2300, device=device) % 60 == 0, 1.0, -1.0)  # ties at the bar
    head = build(weights, "screened")
    got, [(ceilings, floors)] = screens(head, *call, run=run_sampled)
    assert_same_bits(got, draw_from_whole_rows(build(weights, "plain"), *call))

    bars = floors.topk(CANDIDATES).values[:, -1:]
    ruled_out = (ceilings < bars - bars.abs() / 128).all(0)  # a bar is rounded down to bf16
    assert ruled_out.float().mean() > 0.6
    head._projection[ruled_out] = torch.nan
    assert_same_bits(run_sampled(head, *call), got)
