"""Lookup in the engine: the text stays the target's, and the log keeps the two sources apart."""

import pytest

from dspark.engines import AcceptanceLog, FixedLength, Shadow, Threshold
from dspark.engines.transformers import Engine, Sampling
from support.commands import run_json
from support.logs import read_log
from support.targets import ScriptedClient, drafts_from, greedy_reference, tiny_target

PROMPT, TOKENS = [3, 1, 4, 1, 5, 2, 6, 5, 3, 5], 60


@pytest.fixture(scope="module", params=["llama", pytest.param("hybrid", marks=pytest.mark.slow)])
def target(request):
    """So few words that the text repeats itself."""
    model = tiny_target(request.param, vocab_size=8)
    return model, greedy_reference(model, PROMPT, TOKENS)


def unsure_client(model, answer, right):
    client = ScriptedClient(model, drafts_from(PROMPT + answer, right))
    client.confidences = [0.5] * 5
    return client


@pytest.mark.parametrize("policy", [None, FixedLength(2), Threshold(0.3)])
def test_greedy_text_is_unchanged(target, policy):
    model, answer = target
    engine = Engine(model, client=unsure_client(model, answer, (0, 2, "busy")), policy=policy, lookup=True)
    [completion] = engine.generate([PROMPT], max_new_tokens=TOKENS)
    assert completion.token_ids == answer
    assert 0 < completion.lookup_accepted <= completion.accepted
    assert 0 < completion.lookup_rounds < completion.rounds


def test_an_outage_drafts_as_lookup_alone_does(target):
    model, answer = target
    alone, cut_off = (
        Engine(model, client=client, lookup=True).generate([PROMPT], max_new_tokens=TOKENS)[0]
        for client in (None, unsure_client(model, answer, ("unavailable",)))
    )
    assert alone.token_ids == cut_off.token_ids == answer
    assert alone.accepted == cut_off.accepted == cut_off.lookup_accepted > 0
    assert cut_off.rounds_without_drafts == {"unavailable": cut_off.rounds}


def test_a_seed_gives_the_same_sample_with_lookup(target):
    options = {"max_new_tokens": TOKENS, "sampling": Sampling(temperature=1, seed=3)}
    plain, copied = (Engine(target[0], lookup=on).generate([PROMPT], **options)[0] for on in (False, True))
    assert copied.token_ids == plain.token_ids
    assert copied.lookup_accepted > 0


def test_the_log_scores_the_drafter_whatever_was_verified(target, tmp_path):
    model, answer = target
    right = (3, 0, 5, 1)
    with AcceptanceLog(tmp_path / "log") as log:
        engine = Engine(model, client=unsure_client(model, answer, right), log=log, lookup=True)
        [completion] = engine.generate([PROMPT], max_new_tokens=TOKENS)
    rounds = read_log(tmp_path / "log", "round")
    assert [line["position"] for line in rounds] == sorted({line["position"] for line in rounds})
    for number, line in enumerate(rounds):
        offered = min(5, len(PROMPT) + TOKENS - 1 - line["position"])
        assert (line["offered"], line["accepted"]) == (offered, min(right[number % 4], offered))
    copies = [line["lookup_accepted"] for line in rounds if line["verified"] == "lookup"]
    assert (len(copies), sum(copies)) == (completion.lookup_rounds, completion.lookup_accepted)
    assert 0 < len(copies) < len(rounds) == completion.rounds
    report = run_json("report", tmp_path / "log")
    assert report["accepted_length"] == pytest.approx(completion.accepted_length)
    assert report["by_position"][0]["accepted"] == sum(line["accepted"] > 0 for line in rounds)


def test_a_shadow_log_gives_the_accepted_lengths_of_live_runs(target, tmp_path):
    model, answer = target

    def script(step):
        return drafts_from(PROMPT + answer, ((step.position + len(step.taps)) % 4,))(step)

    client = ScriptedClient(model, script)
    client.confidences = [0.5] * 5
    with AcceptanceLog(tmp_path / "log") as log, Shadow(client, log, wait=True) as shadow:
        Engine(model, shadow=shadow).generate([PROMPT], max_new_tokens=TOKENS)
    comparison = run_json("report", tmp_path / "log")["comparison"]
    for way, drafter, lookup in (("drafter", client, False), ("lookup", None, True), ("both", client, True)):
        [live] = Engine(model, client=drafter, lookup=lookup).generate([PROMPT], max_new_tokens=TOKENS)
        assert comparison[way]["accepted_length"] == pytest.approx(live.accepted_length)
    assert len({row["accepted_length"] for row in comparison.values()}) == 3


def test_batch_mates_share_the_cost_of_their_call(target):
    model, _ = target
    engine = Engine(model, client=ScriptedClient(model, lambda step: "busy"))
    answers = engine.generate([PROMPT] * 4, max_new_tokens=4)
    charged = sum(each.decode_seconds - each.target_seconds for each in answers)
    assert charged == pytest.approx(sum(answers[0].draft_seconds))
