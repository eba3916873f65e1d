"""DFlash2's selector and sampled drafts. Its greedy drafts are among the golden sets."""

from dataclasses import replace

import pytest
import torch

from dspark.client import Client, Step
from dspark.drafter import Drafter, DraftSampling, SelfCheckError
from dspark.drafter.checks.synthetic import DFLASH2_TINY
from dspark.drafter.families.dense.dflash2 import SelectorSpec
from dspark.drafter.families.recognition import config_document, parse_config
from dspark.engines.verification import DraftDistribution, verify_draft
from dspark.fused.reference.selector import select_drafts, selector_scores
from dspark.fused.types import CANDIDATES, Sampling, SamplingControls
from support.checkpoints import write_family
from support.drafting import feed, random_taps
from support.fused_cases import Inputs, run_markov
from support.golden import (
    CASES,
    SELECTOR_SETS,
    assert_within,
    check_in_process,
    golden_set,
    load_case,
    load_golden,
)
from support.sidecar import PATIENCE, ThreadSidecar

TOKENS, TOP_K, RUNS = 40, 3, 12_000


@pytest.mark.parametrize("name", SELECTOR_SETS)
def test_candidates_and_their_chances_match_the_golden_ones(tmp_path, name):
    drafter = load_golden(name, "", tmp_path, slots=2)
    for case in (load_case(golden_set(name), index) for index in CASES):
        trace, (logits, chances) = check_in_process(drafter, case), case.tolerances()
        assert_within(trace["base_logits"], case["base_logits"], logits)
        for key in (key for key in case.tensors if key.endswith("_in")):
            assert_within(trace[key], case[key], logits)
        path = trace["base_logits"], trace["head_hidden"], case["anchor"][None], case["sampled_ids"][None]
        scores = drafter.probe.model.biased_logits(*path)
        assert_within((scores / 0.8).softmax(1).gather(1, case["candidates"]), case["sampled_probs"], chances)


def test_speculators_own_format_has_its_defaults():
    attention = replace(DFLASH2_TINY.attention, window_per_row=False)
    config = replace(DFLASH2_TINY, window=17, attention=attention, selector=SelectorSpec(rank=256, top_k=16))
    defaults = ("conv_", "selector_", "markov_", "enable_confidence", "sliding_window_non", "sample_from")
    document = {key: value for key, value in config_document(config).items() if not key.startswith(defaults)}
    document |= {"speculators_model_type": "dflash2", "architectures": ["DFlash2DraftModel"]}
    assert parse_config(document) == config


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_family(tmp_path_factory.mktemp("dflash2"), "dense-dflash2")


def test_a_draw_reports_the_selectors_distribution_over_the_wire(folder):
    local, sampling = Drafter.load(folder, slots=1), DraftSampling(temperature=3, seed=4)
    feed(local, 0, random_taps(9))
    trace = local.trace([0], [7], [8])
    with (
        ThreadSidecar(Drafter.load(folder, slots=1)) as sidecar,
        Client(sidecar.endpoint, PATIENCE) as client,
    ):
        [draft] = client.step([Step("a", random_taps(9), 0, 7, sampling=sampling)])
    assert (draft.status, draft.ids != trace["ids"][0].tolist()) == ("ok", True)
    path = trace["base_logits"][0], trace["head_hidden"][0], torch.tensor([7]), torch.tensor([draft.ids])
    expected = (local.probe.model.biased_logits(*path) / 3).softmax(1)
    assert (expected > 0).sum(1).tolist() == [16] * 5
    assert all(len(set(ids)) == len(ids) for ids in draft.candidate_ids)  # so that an engine may scatter them
    listed = torch.tensor(draft.candidate_ids), torch.tensor(draft.candidate_probabilities)
    assert_within(torch.zeros(5, 512).scatter_(1, *listed), expected, 1e-4)


@pytest.fixture(scope="module")
def paths():
    """Two drafts for each of many seeds, what they were drawn from, and every path's true chance."""
    inputs, ones = Inputs(None, "cpu", None), torch.ones(RUNS, dtype=torch.int64)
    selector, base, projected = (
        inputs.selector(TOKENS, 4, TOP_K),
        inputs.normal(2, TOKENS),
        inputs.normal(2, 4, scale=0.4),
    )
    controls = SamplingControls(torch.arange(RUNS), CANDIDATES * ones, 1.5 * ones.double())
    sampling = Sampling(controls, ones, ones.new_empty(RUNS, 2, CANDIDATES), torch.empty(RUNS, 2, CANDIDATES))

    def head(base, projected, anchors, *rest):
        select_drafts(base, projected, anchors, selector, *rest)

    out = run_markov(head, base.repeat(RUNS, 1), projected.repeat(RUNS, 1), ones, sampling)
    first, second = (
        (
            selector_scores(base[row].expand(TOKENS, -1), projected[row], torch.arange(TOKENS), selector)
            / 1.5
        ).softmax(1)
        for row in (0, 1)
    )
    return out, sampling, first[1][:, None] * second


def p_value(counts, chances):
    """Pearson's chi-square."""
    expected, possible = counts.sum() * chances, chances > 0
    if counts[~possible].any():
        return 0.0
    statistic = ((counts - expected).square() / expected)[possible].sum()
    return torch.special.gammaincc((possible.sum() - 1) / 2, statistic / 2).item()


def test_paths_are_drawn_with_the_selectors_chances(paths):
    out, _, chances = paths
    counts = (TOKENS * out.ids[:, 0] + out.ids[:, 1]).bincount(minlength=TOKENS**2)
    assert p_value(counts, chances.flatten()) > 0.01
    assert (
        p_value(counts, torch.outer(chances.sum(1), chances.sum(0)).flatten()) < 1e-6
    )  # were rows independent


def test_a_confidence_doesnt_betray_its_own_draw(paths):
    """Engines cut a block by confidence, which is exact only if that depends on earlier drafts alone."""
    out = paths[0]
    assert (len(out.ids[:, 0].unique()), len(out.confidences[:, 0].unique())) == (TOP_K, 1)
    assert len(out.confidences[:, 1].unique()) == TOP_K


def test_verified_drafts_have_the_targets_distribution(paths):
    """The target gives half of its weight to tokens that are never drafted."""
    (out, sampling, chances), generator = paths, torch.Generator().manual_seed(0)
    drafted = chances.sum(0) > 0
    target = torch.where(drafted, 0.5 / TOP_K, 0.5 / (TOKENS - TOP_K))
    lists = zip(
        out.ids[:3000, 1].tolist(), sampling.candidate_ids[:, 1], sampling.probabilities[:, 1], strict=False
    )
    tokens = [verify_draft(target, draft, DraftDistribution(*source), generator) for draft, *source in lists]
    assert p_value(torch.tensor(tokens).bincount(minlength=TOKENS), target) > 0.01


def other_predecessor(op):
    return lambda base, projected, anchors, *rest: op(base, projected, anchors + 1, *rest)


def colder_draws(op):
    def run(*args):
        if sampling := args[-1]:
            controls = sampling.controls._replace(temperatures=sampling.controls.temperatures / 2)
            sampling = sampling._replace(controls=controls)
        op(*args[:-1], sampling)

    return run


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("select_drafts", other_predecessor),
        ("select_drafts", colder_draws),
        ("convolve", lambda op: lambda x, *rest: op(x.roll(1, 0), *rest)),
    ],
)
def test_the_self_check_names_a_wrong_op(folder, name, spoil):
    drafter = Drafter.load(folder, slots=1)
    parts = drafter.probe.parts
    ops = parts.ops
    parts.ops = ops.replacing(
        **{name: lambda *args: getattr(ops, name)(*args)}
    )  # no longer its own reference
    drafter.self_check()
    parts.ops = ops.replacing(**{name: spoil(getattr(ops, name))})
    with pytest.raises(SelfCheckError, match=f"cpu: {name} is off by"):
        drafter.self_check()
