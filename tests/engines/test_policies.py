"""Verify length: the policies, the cost table, and the engine under them."""

import itertools
import json
import math
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dspark.engines import CostTable, FixedLength, Scheduler, Threshold
from dspark.engines.transformers import Engine, timing
from support.targets import ScriptedClient, drafts_from, greedy_reference, tiny_target

PROMPT = list(range(3, 24))
STEP = [[0.9, 0.8, 0.5, 0.5], [0.4, 0.9, 0.9, 0.9], [], [0.1, 1.0]]
LINEAR = [10.0 + 2 * drafts for drafts in range(5)]

steps = st.lists(st.lists(st.floats(0, 1), max_size=3), min_size=1, max_size=3)


def test_fixed_lengths_and_thresholds():
    assert FixedLength(0).lengths(STEP) == [0, 0, 0, 0]
    assert FixedLength(3).lengths(STEP) == [3, 3, 0, 2]
    assert Threshold(0.35).lengths(STEP) == [3, 2, 0, 0]
    assert Threshold(0).lengths(STEP) == [4, 4, 0, 2]


def test_the_scheduler_on_a_step_worked_out_by_hand():
    # Survivals 0.9, 0.72, 0.36, 0.18: tokens per time go 1/10, 1.9/12, 2.62/14, and 2.98/16 is lower.
    assert Scheduler(CostTable(LINEAR)).lengths(STEP[:1]) == [2]
    # A dear draft call is worth spreading over more tokens: 2.62/24, 2.98/26, and 3.16/28 is lower.
    assert Scheduler(CostTable(LINEAR, draft_seconds=10)).lengths(STEP[:1]) == [3]
    # In one pass, four requests start at 4/16, so a row must bring over 0.5. In four, they start at 4/40.
    assert Scheduler(CostTable(LINEAR, batched=True)).lengths(STEP) == [2, 0, 0, 0]
    assert Scheduler(CostTable(LINEAR)).lengths(STEP) == [3, 4, 0, 0]


def test_a_length_that_costs_more_than_a_longer_one_does_not_stop_the_scheduler():
    assert Scheduler(CostTable([10, 19, 10.5, 14])).lengths([[0.4, 0.5, 0.5]]) == [2]


@given(steps, st.floats(0, 5), st.floats(0, 20), st.booleans())
def test_where_rows_cost_the_same_no_lengths_score_higher(confidences, row, call, batched):
    times = [10 + row * drafts for drafts in range(12)]

    def score(lengths):
        tokens = sum(
            math.prod(each[:n]) for each, k in zip(confidences, lengths, strict=True) for n in range(k + 1)
        )
        passes = times[len(lengths) + sum(lengths) - 1] if batched else sum(times[k] for k in lengths)
        return tokens / (call + passes)

    chosen = Scheduler(CostTable(times, call, batched=batched)).lengths(confidences)
    every = itertools.product(*(range(len(each) + 1) for each in confidences))
    assert score(chosen) == pytest.approx(max(map(score, every)))


@given(steps, st.lists(st.floats(1, 3), min_size=2, max_size=6), st.floats(0, 1), st.booleans())
def test_a_draft_has_no_say_in_its_own_admission(confidences, times, other, batched):
    """Draft i reaches only the confidences after its own, so changing those must not change its fate."""
    for policy in (Scheduler(CostTable(times, batched=batched)), Threshold(0.3)):
        lengths = policy.lengths(confidences)
        for request, own in enumerate(confidences):
            for index in range(len(own)):
                changed = [*confidences]
                changed[request] = own[: index + 1] + [other] * (len(own) - index - 1)
                assert (policy.lengths(changed)[request] > index) == (lengths[request] > index)


@pytest.mark.parametrize(
    ("policy", "verified"),
    [(FixedLength(0), 0), (FixedLength(2), 2), (Threshold(0.3), 3), (Scheduler(CostTable(LINEAR)), 2)],
)
@pytest.mark.parametrize("kind", ["llama", "hybrid"])
def test_the_engine_verifies_what_the_policy_says_and_its_text_is_the_same(kind, policy, verified):
    model = tiny_target(kind)
    answer = greedy_reference(model, PROMPT, 12)
    client = ScriptedClient(model, drafts_from(PROMPT + answer, (5, 1, "timeout")))
    [completion] = Engine(model, client=client, policy=policy).generate([PROMPT], max_new_tokens=12)
    assert (completion.token_ids, len(completion.offered_by_position)) == (answer, verified)
    assert len(client.calls) == completion.rounds


@pytest.mark.parametrize(("kind", "settings"), [("llama", {}), ("gpt2", {"max_position_embeddings": 24})])
def test_measured_costs_are_each_lengths_own_through_drift_and_spikes(monkeypatch, kind, settings):
    model, clock, passes = tiny_target(kind, **settings), [0.0], itertools.count()

    def tick(module, arguments, options):
        number = next(passes)
        clock[0] += (10 + options["input_ids"].shape[1]) * (1 + number / 500) * (9 if number == 30 else 1)

    def call(step):
        clock[0] += 3
        return [1] * 5

    client = ScriptedClient(model, call)
    engine = Engine(model, client=client)
    model.register_forward_pre_hook(tick, with_kwargs=True)
    monkeypatch.setattr(timing, "perf_counter", lambda: clock[0])
    monkeypatch.setattr("dspark.engines.transformers.drafting.perf_counter", lambda: clock[0])
    costs = engine.measure_costs(context=100)
    assert [each / costs.plain_seconds for each in costs.verify_seconds] == pytest.approx(
        [rows / 11 for rows in range(11, 17)], rel=0.015
    )
    assert costs.draft_seconds == pytest.approx(3)
    assert {step.request_id for [step] in client.calls} == set(client.released)
    for [before], [after] in itertools.pairwise(client.calls):
        assert after.request_id != before.request_id or after.position == before.position + len(before.taps)


@pytest.mark.parametrize("bump", [0, 10])
def test_noise_is_taken_out_of_a_cost_table_and_a_real_bump_is_not(bump):
    rng, true = random.Random(0), {length: 40 + length + bump * (length == 1) for length in range(-1, 6)}
    seconds = timing._typical([{k: rng.gauss(at, 2) for k, at in true.items()} for _ in range(9)])
    rows = [seconds[length + 1] - seconds[length] for length in range(5)]
    if bump:
        assert rows[0] > 7 > -5 > rows[1]
    else:
        assert rows == pytest.approx([rows[0]] * 5)
        assert rows[0] == pytest.approx(1, abs=0.5)


def test_noise_asks_for_more_sweeps_and_never_makes_longer_passes_cheaper():
    rng = random.Random(0)
    for spread in (0.2, 8):
        sweeps = [{k: rng.gauss(40 - 0.01 * spread * k, spread) for k in range(-1, 6)} for _ in range(9)]
        assert timing._too_noisy(sweeps) == (spread == 8)
    falling = [{k: 40 - k + 6 * (-1) ** (k + n) * (n > 0) for k in range(-1, 6)} for n in range(9)]
    seconds = timing._typical(falling)
    assert len({seconds[length] for length in range(6)}) == 1


def test_a_cost_table_is_saved_and_read_back_however_an_editor_left_it(tmp_path):
    table, path = CostTable(LINEAR, 0.5, 9.0, 128), tmp_path / "costs.json"
    table.save(path)
    assert CostTable.load(path) == table
    text = json.dumps(json.loads(path.read_text()) | {"note": "é"}, indent=1).replace("\n", "\r\n")
    for encoding in ("utf-8-sig", "utf-16"):
        path.write_bytes(text.encode(encoding))
        assert CostTable.load(path) == table


def test_a_cost_table_takes_numpys_numbers():
    assert CostTable(list(np.array([1, 2], np.float32)), np.float64(0.5)) == CostTable((1.0, 2.0), 0.5)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not valid JSON"),
        ("[1, 2]", 'with a "format_version"'),
        ('{"format_version": 2}', "its version is 2"),
        ('{"format_version": 1}', "verify_seconds must"),
        ('{"format_version": 1, "verify_seconds": [1, NaN]}', "verify_seconds must"),
        ('{"format_version": 1, "verify_seconds": "12"}', "verify_seconds must"),
        ('{"format_version": 1, "verify_seconds": [1, 2], "draft_seconds": -1}', "draft_seconds must"),
        ('{"format_version": 1, "verify_seconds": [1, 2], "context": NaN}', "context must"),
        pytest.param(
            f'{{"format_version": 1, "verify_seconds": [1, {10**400}]}}', "verify_seconds must", id="huge"
        ),
        pytest.param("[" * 100_000, "nested", id="deep"),
    ],
)
def test_a_bad_cost_table_is_named(tmp_path, text, message):
    (tmp_path / "costs.json").write_text(text)
    with pytest.raises(ValueError, match=rf"cost table .*costs\.json: .*{message}"):
        CostTable.load(tmp_path / "costs.json")


@pytest.mark.parametrize(("kind", "value"), [(FixedLength, -1), (FixedLength, 1.5), (Threshold, math.nan)])
def test_a_bad_policy_is_refused(kind, value):
    with pytest.raises(ValueError, match="a verify"):
        kind(value)
