"""Speculative sampling has the target's distribution."""

import itertools
import math
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from dspark.client import Draft, Status
from dspark.engines import CostTable, Scheduler, verification
from dspark.engines.lookup import Lookup
from dspark.engines.transformers import Completion, Engine, Sampling
from dspark.engines.transformers import sampling as sampling_module
from dspark.engines.transformers.drafting import Proposal, with_lookup
from dspark.engines.transformers.request import Request
from dspark.engines.transformers.stops import Stops
from dspark.engines.verification import DraftDistribution, verify_draft
from support.targets import ScriptedClient, drafts_from, tiny_target

VOCAB, LENGTH, RUNS = 5, 3, 1200
RULES = {"temperature": 0.8, "top_k": 4, "top_p": 0.9, "frequency_penalty": 0.6, "presence_penalty": 0.5}
# The next token's logits depend on the last token alone.
LOGITS = torch.randn(VOCAB, VOCAB, generator=torch.Generator().manual_seed(1)) * 0.7 + torch.eye(VOCAB)
SOURCE = DraftDistribution(torch.tensor([3, 0, 2]), torch.tensor([0.6, 0.3, 0.1]))
NEXT_SOURCE = DraftDistribution(torch.tensor([0, 1, 3]), torch.tensor([0.7, 0.2, 0.1]))
HISTORY = [0, 0, 2, 1, 0, 3, 3, 1, 2, 4, 0]
BLOCK_OF_TWO = SimpleNamespace(block_size=2, depths=(2,), first_draft_row=0)


def next_token_odds(logits, answer):
    """Plain decoding's distribution, from the definitions."""
    weights = {}
    for token, logit in enumerate(logits.tolist()):
        uses = answer.count(token)
        penalty = RULES["frequency_penalty"] * uses + RULES["presence_penalty"] * (uses > 0)
        weights[token] = math.exp((logit - penalty) / RULES["temperature"])
    ranked = sorted(weights, key=weights.get, reverse=True)[: RULES["top_k"]]
    enough, nucleus = RULES["top_p"] * sum(weights[token] for token in ranked), {}
    for token in ranked:
        if sum(nucleus.values()) < enough:
            nucleus[token] = weights[token]
    return {token: weight / sum(nucleus.values()) for token, weight in nucleus.items()}


def p_value(answers):
    """Pearson's chi-square over whole answers, with the rare ones pooled."""
    seen, cells, rare = Counter(answers), [], torch.zeros(2)
    for answer in itertools.product(range(VOCAB), repeat=LENGTH):
        steps = enumerate(zip((0, *answer), answer, strict=False))
        odds = math.prod(next_token_odds(LOGITS[last], answer[:n]).get(new, 0) for n, (last, new) in steps)
        if odds * RUNS >= 5:
            cells.append((seen[answer], odds * RUNS))
        elif odds:
            rare += torch.tensor([seen[answer], odds * RUNS])
        elif seen[answer]:
            return 0.0
    cells += [rare.tolist()] if rare[1] else []
    statistic = sum((count - expected) ** 2 / expected for count, expected in cells)
    return torch.special.gammaincc(torch.tensor((len(cells) - 1) / 2), torch.tensor(statistic / 2)).item()


def answers_from(propose, history=None):
    """Rounds of two drafts. `propose(anchor)` gives them, and what they were drawn from.

    With a `history` for lookup to copy from, they are the sidecar's drafts that it may replace.
    """
    sampling = Sampling(**RULES, seed=7)
    for index in range(RUNS):
        request = Request(
            prompt_index=0,
            prompt=[0],
            max_new_tokens=LENGTH,
            stops=Stops(),
            sampler=sampling_module.Sampler(sampling, (), [0], index),
            cache=None,
            text=None,
            completion=Completion(prompt_tokens=1),
            lookup=history and Lookup(history),
        )
        while not request.finished:
            anchor = [0, *request.completion.token_ids][-1]
            drafts, sources = propose(anchor)
            if history:
                candidates = [source.ids.tolist() for source in sources]
                reply = Draft(Status.OK, drafts, confidences_of(drafts, 0.45), candidate_ids=candidates)
                _, drafts, sources, *_ = with_lookup(request, Proposal(reply, drafts, sources), BLOCK_OF_TWO)
            request.extend(LOGITS[[anchor, *drafts]], drafts, sources)
        yield tuple(request.completion.token_ids)


def answers_from_greedy_drafts(history=None):
    """Each draft is the likeliest token before penalties."""
    likeliest = LOGITS.argmax(1).tolist()
    return answers_from(lambda anchor: ([likeliest[anchor], likeliest[likeliest[anchor]]], ()), history)


def answers_from_sampled_drafts(verify_length=len, history=None):
    generator, sources = torch.Generator().manual_seed(3), (SOURCE, NEXT_SOURCE)

    def draw(source):
        return int(source.ids[source.probabilities.multinomial(1, generator=generator)])

    def propose(anchor):
        drafts = [draw(source) for source in sources]
        return drafts[: verify_length(drafts)], sources

    return answers_from(propose, history)


def confidences_of(drafts, first=0.3):
    """The second depends on the first draft, as the drafter's does."""
    return [first, 0.9 if drafts[0] == 3 else 0.05]


# The first row costs much and the second nothing, which tempts a search to look ahead.
STEEP = CostTable([1.0, 1.35, 1.35])


@pytest.mark.parametrize("policy", [Scheduler(CostTable([1.0, 1.1, 1.2])), Scheduler(STEEP)])
def test_choosing_the_verify_length_keeps_the_targets_distribution(policy):
    answers = answers_from_sampled_drafts(lambda drafts: policy.lengths([confidences_of(drafts)])[0])
    assert p_value(answers) > 0.01


def test_the_best_length_with_hindsight_fails_the_same_check():
    def best(drafts):
        first, second = confidences_of(drafts)
        tokens = (1, 1 + first, 1 + first + first * second)
        return max(range(3), key=lambda length: tokens[length] / STEEP.verify_seconds[length])

    assert p_value(answers_from_sampled_drafts(best)) < 1e-6


@pytest.mark.parametrize("answers", [answers_from_greedy_drafts, answers_from_sampled_drafts])
def test_answers_have_the_targets_distribution(answers):
    assert p_value(answers()) > 0.01


@pytest.mark.parametrize("answers", [answers_from_greedy_drafts, answers_from_sampled_drafts])
def test_lookup_keeps_the_targets_distribution(answers, monkeypatch):
    choose, chosen = Lookup.choose, Counter()

    def counted(*arguments):
        choice = choose(*arguments)
        chosen[choice.source] += 1
        return choice

    monkeypatch.setattr(Lookup, "choose", counted)
    assert p_value(answers(history=HISTORY)) > 0.01
    assert min(chosen["drafter"], chosen["lookup"]) > RUNS / 10


def test_choosing_by_a_sampled_draft_fails_the_same_check(monkeypatch):
    choose = Lookup.choose
    monkeypatch.setattr(Lookup, "choose", lambda self, r, n: choose(self, replace(r, candidate_ids=[]), n))
    assert p_value(answers_from_sampled_drafts(history=HISTORY)) < 1e-6


def second_chance(target, draft, source, generator):
    """Accepts with the right chance, but leaves the draft in what a rejection draws from."""
    if draft is not None and torch.rand((), generator=generator) < target[draft]:
        return draft
    return verify_draft(target, None, None, generator)


@pytest.mark.parametrize(
    ("answers", "module", "name", "broken"),
    [
        (answers_from_greedy_drafts, sampling_module, "verify_draft", second_chance),
        (answers_from_sampled_drafts, verification, "_accepts", lambda chance, p, q: chance * q < 2 * p),
        (answers_from_sampled_drafts, verification, "_residual", lambda p, q: p),
    ],
    ids=["second chance", "lenient", "no residual"],
)
def test_a_broken_rule_fails_the_same_check(monkeypatch, answers, module, name, broken):
    monkeypatch.setattr(module, name, broken)
    assert p_value(answers()) < 1e-6


def test_a_draft_that_its_source_rules_out_is_an_error():
    with pytest.raises(ValueError, match="draft 1 has no probability"):
        verify_draft(torch.full((VOCAB,), 0.2), 1, SOURCE, torch.Generator())


@pytest.mark.parametrize("kind", ["llama", "hybrid"])
def test_a_seed_fixes_the_text_whatever_the_drafter_does(kind):
    model, prompt = tiny_target(kind), [3, 14, 15]

    def run(seed, client=None):
        engine = Engine(model, client=client)
        return engine.generate([prompt], max_new_tokens=16, sampling=Sampling(**RULES, seed=seed))[0]

    plain = run(1).token_ids
    drafted = run(1, ScriptedClient(model, drafts_from(prompt + plain, (5, 1, "timeout", 3))))
    assert (drafted.token_ids, drafted.accepted) == (plain, 11)
    assert run(2).token_ids != plain


def test_no_round_reuses_the_noise_of_drafts_that_an_earlier_one_discarded():
    """Through a batch mate's verify length, that noise could have a say in its own draft's admission."""
    model, sampling = tiny_target(), Sampling(temperature=1, draft_temperature=1, seed=1)

    def seeds():
        client = ScriptedClient(model, lambda step: "busy")
        Engine(model, client=client).generate([[3], [3]], max_new_tokens=5, sampling=sampling, stop_ids=())
        return [step.sampling.seed for call in client.calls for step in call]

    assert len(set(first := seeds())) == 8
    assert seeds() == first


def test_unseeded_runs_and_repeated_prompts_differ():
    engine = Engine(tiny_target())
    options = {"max_new_tokens": 12, "sampling": Sampling(temperature=5)}
    assert engine.generate([[3]], **options)[0].token_ids != engine.generate([[3]], **options)[0].token_ids
    first, second = engine.generate([[3], [3]], max_new_tokens=12, sampling=Sampling(temperature=5, seed=0))
    assert first.token_ids != second.token_ids


def choose(logits, answer=(), **settings):
    sampler = sampling_module.Sampler(Sampling(**settings), (), [0], 0)
    return sampler.choose(torch.tensor(logits), list(answer), None)


def test_penalties_apply_to_greedy_decoding_and_spare_the_prompt():
    assert choose([1.0, 2.0, 0.9], [1, 1], frequency_penalty=0.6) == 0
    assert choose([1.0, 2.0, 0.9], [1, 1], presence_penalty=0.6) == 1


def test_extreme_values_are_safe():
    assert choose([1.0, 30.0, -math.inf], temperature=1e-300, top_k=99, top_p=1e-9) == 1


@pytest.mark.parametrize(
    "setting",
    [
        {"temperature": -1},
        {"temperature": math.nan},
        {"top_p": 0},
        {"top_k": -1},
        {"repetition_penalty": 0},
        {"draft_temperature": -1},
        {"seed": 1.5},
    ],
)
def test_bad_settings_are_named(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        Sampling(**setting)
