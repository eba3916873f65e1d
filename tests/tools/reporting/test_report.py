"""The figures of `dspark report`, its warnings and its advice."""

import random

import numpy as np
import pytest
from pytest import approx  # noqa: PT013

from dspark.engines.costs import CostTable
from dspark.tools.reporting.intervals import ratio, share
from support.commands import run, run_json
from support.synthetic_logs import drawn_rounds, end_line, line, round_line, run_line, sigmoid, write_log

SURE = {"confidences": [0.85, 0.5], "margins": [5, 0.3]}
UNSURE = {"confidences": [0.35, 0.5], "margins": [0.3, 0.3]}
WORKED = [
    run_line(),
    round_line("a", 10, 2, **SURE, latency=0.001),
    round_line("b", 100, 0, **SURE, latency=0.002),
    round_line("a", 11, 1, **SURE, latency=0.003),
    round_line("b", 101, status="timeout", latency=0.05),
    round_line("a", 12, 0, **UNSURE, latency=0.004),
    round_line("a", 13, 2, **SURE, latency=0.005),
    round_line("a", 14, 1, **UNSURE, offered=1, latency=0.006),
    end_line("a", 15),
    round_line("b", 102, 1, **UNSURE, latency=0.007),
    round_line("b", 103, 0, **UNSURE, offered=1, latency=0.008),
    end_line("b", 104),
    line("costs", verify_seconds=[0.010, 0.012, 0.016], plain_seconds=0.010, draft_seconds=0.002),
]


@pytest.fixture
def report(tmp_path):
    return lambda lines, *options: run_json("report", write_log(tmp_path / "log", lines), *options)


def columns(rows, *names):
    return [tuple(row[name] for name in names) for row in rows]


def codes(found):
    return {warning["code"] for warning in found["warnings"]}


def test_a_log_worked_by_hand(report):
    found = report(WORKED)
    # With two drafts, a has rounds at 10 and 13, and b at 100, 101 and 102. They accept 2, 2, 0, 0 and 1.
    assert found["accepted_length"] == 2
    # a makes 6 in 2 rounds and b 4 in 3: residuals of ±2, so a standard error of sqrt(8 * 2) / 5.
    assert found["accepted_length_interval"] == approx([1, 2 + 12.706 * 0.8])
    # Verifying one, a has 10, 12 and 13. Every length makes the same 9 tokens. The timeout verifies nothing.
    assert columns(found["by_verify_length"], "rounds", "accepted_length", "tokens_per_round", "speedup") == [
        (9, 1, 1, approx(90 / (9 * 12))),
        (6, 1.5, 1.5, approx(90 / (5 * 14 + 12))),
        (5, 2, 1.8, approx(90 / (4 * 18 + 12))),
    ]
    # The second drafts at 14 and 103 lie past their requests' ends.
    assert columns(found["by_position"], "offered", "reached", "accepted", "acceptance", "survival") == [
        (8, 8, 5, 5 / 8, 5 / 8),
        (6, 4, 2, 2 / 4, 2 / 6),
    ]
    assert columns(found["by_context"], "from", "below", "acceptance", "accepted_length") == [
        (0, 64, 4 / 5, 6 / 2),
        (64, 128, 1 / 3, 4 / 3),
    ]
    assert columns(found["by_margin"], "from", "reached", "acceptance") == [(0.25, 8, 4 / 8), (4, 4, 3 / 4)]
    # First drafts: 3 of 4 survive at 0.85, and 2 of 4 at 0.35. Second: 2 of 4 at 0.425, and 0 of 2 at 0.175.
    assert columns(found["calibration"], "error", "auc") == [
        approx(((0.4 + 0.6) / 8, (3 * 2 + (3 + 4) / 2) / 15)),
        approx(((0.3 + 0.35) / 6, (2 * 2 + 4 / 2) / 8)),
    ]
    latency = {"calls": 9, "mean": 0.086 / 9, "p50": 0.005, "p90": 0.05, "p99": 0.05, "max": 0.05}
    assert found["latency_seconds"] == approx(latency)
    assert found["rounds_without_drafts"] == {"timeout": 1}
    assert columns(found["worst_requests"], "request", "accepted_length") == [("b", approx(4 / 3)), ("a", 3)]
    assert (found["recommendation"]["verdict"], found["recommendation"]["verify_length"]) == ("more_data", 1)


def test_given_costs_replace_measured_ones(report, tmp_path):
    CostTable([0.1, 0.2, 0.3, 0.4], draft_seconds=0.01, plain_seconds=0.09).save(tmp_path / "table")
    costs = report(WORKED, "--costs", tmp_path / "table", "--draft-ms", 0)["costs"]
    assert list(costs.values()) == ["given", 0.09, 0, [0.1, 0.2, 0.3]]
    flat = report(WORKED, "--verify-ms", "20", "--draft-ms", 0)["by_verify_length"]
    assert [row["speedup"] for row in flat] == approx([1, 1.5, 1.8])
    short = report(WORKED, "--verify-ms", "[10, 12]", "--plain-ms", 5)["by_verify_length"]
    assert [row["speedup"] for row in short] == [approx(45 / 108), approx(45 / 82), None]
    assert report(WORKED[:-1], "--verify-ms", "10")["costs"]["draft_seconds"] == approx(0.086 / 9)


@pytest.mark.parametrize(
    "options", [("--verify-ms", "1;2"), ("--verify-ms", "0,nan"), ("--draft-ms", "-1"), ("--plain-ms", "3")]
)
def test_unusable_costs_are_named(report, options):
    with pytest.raises(ValueError, match=options[0]):
        report(WORKED[:-1], *options)


def live_rounds(lines, length):
    """What an engine that verifies `length` drafts would log, found the obvious way."""
    due, kept = {}, []
    for each in lines:
        if each["type"] == "end":
            kept.append(each)
        elif each["position"] >= due.get(each["request"], 0):
            kept.append(each | {name: min(each[name], length) for name in ("accepted", "offered")})
            due[each["request"]] = each["position"] + kept[-1]["accepted"] + 1
    return kept


def test_the_replay_has_the_rounds_of_a_live_run_at_each_length(report, monkeypatch):
    monkeypatch.setattr("dspark.tools.reporting.rounds._BATCH_ROUNDS", 50)
    chance = random.Random(1).random
    lines = [*drawn_rounds(4, block=2, mean=2), *drawn_rounds(8, block=6, mean=2, seed=1)]
    for index, each in enumerate(lines):
        if each["type"] == "round" and chance() < 0.1:
            lines[index] = round_line(each["request"], each["position"], status="timeout")
    shadow = report([run_line(), *lines])
    for length, row in enumerate(shadow["by_verify_length"]):
        live = report([run_line("live"), *live_rounds(lines, length)])
        assert (row["rounds"], row["accepted_length"]) == (live["rounds"], live["accepted_length"])
        assert row["tokens_per_round"] == live["by_verify_length"][-1]["tokens_per_round"]
        if length in (1, 6):
            assert ("drafts_not_verified" in codes(live)) == (length == 1)
    assert length == 6


def test_shadow_and_live_logs_are_kept_apart(report):
    live = [run_line("live", run="s"), round_line("a", 10, 2, **SURE, run="s")]
    found = report([*WORKED[:3], *live, *WORKED[3:]])
    assert found["accepted_length"] == 2
    assert columns(found["modes"].values(), "rounds", "accepted_length") == [(5, 2), (1, 3)]


def test_short_requests_do_not_bias_later_positions(report):
    found = report([run_line(), *drawn_rounds(1500, 4, mean=0)])
    assert [row["survival"] for row in found["by_position"]] == approx([0.5, 0.25, 0.125], abs=0.015)
    assert max(row["error"] for row in found["calibration"]) < 0.02


def test_intervals_cover_the_truth_when_requests_differ():
    generator, covered = np.random.default_rng(0), np.zeros(2)
    for _ in range(400):
        trials = generator.integers(50, 150, 25)
        successes = generator.binomial(trials, generator.beta(6, 4, 25))
        intervals = [estimate("x", successes, trials)["x_interval"] for estimate in (share, ratio)]
        covered += [low <= 0.6 <= high for low, high in intervals]
    assert covered / 400 == approx([0.95, 0.95], abs=0.03)


def replace_rounds(lines, every, **fields):
    return [
        round_line(each["request"], each["position"], **fields)
        if index % every == 1 and "status" in each
        else each
        for index, each in enumerate(lines)
    ]


def overrated(logits):
    return sigmoid(logits + 4)


SIGNS = {
    "near_zero_acceptance": lambda: drawn_rounds(mean=-6),
    "overconfident": lambda: drawn_rounds(mean=-1, serve=overrated),
    "later_drafts_fail": lambda: drawn_rounds(mean=[1, -5, -5]),
    "bad_values": lambda: replace_rounds(drawn_rounds(), 10, status="non_finite"),
    "no_drafts": lambda: [round_line("a", position, status="unavailable") for position in range(9)],
    "near_total_acceptance": lambda: drawn_rounds(mean=9),
    "falls_with_context": lambda: drawn_rounds() + drawn_rounds(mean=-2, start=5000, seed=1),
    "miscalibrated": lambda: drawn_rounds(serve=lambda logits: sigmoid(logits + 1)),
    "uninformative_confidences": lambda: drawn_rounds(serve=lambda logits: logits * 0 + 0.7),
    "rounds_without_drafts": lambda: replace_rounds(drawn_rounds(), 10, status="timeout"),
    "missing_rounds": lambda: replace_rounds(drawn_rounds(), 3, status="dropped"),
    "partial_windows": lambda: drawn_rounds(status="partial"),
    "small_sample": lambda: drawn_rounds(3),
    "mixed_models": lambda: [*drawn_rounds(), run_line(run="s", drafter="beef"), *drawn_rounds(run="s")],
    "mixed_sampling": lambda: drawn_rounds() + drawn_rounds(temperature=1.0, seed=1),
    "unknown_runs": lambda: drawn_rounds(run="headless"),
    "uneven_costs": lambda: [*drawn_rounds(), line("costs", verify_seconds=[1, 2, 1, 1])],
}


@pytest.mark.parametrize("code", SIGNS)
def test_each_silent_fault_is_named(report, code):
    found = report([run_line(), *SIGNS[code]()])
    assert code in codes(found)
    assert (found["recommendation"]["verdict"] == "fix") == (list(SIGNS).index(code) < 5)


@pytest.mark.parametrize(
    ("costs", "verdict", "length"),
    [
        ((), "need_costs", None),
        (("--verify-ms", "10"), "enable", 3),
        (("--verify-ms", "10,11,20,30"), "enable", 1),
        (("--verify-ms", "10", "--draft-ms", "30"), "dont", 3),
        (("--verify-ms", "10,20,30,40"), "dont", 1),
    ],
)
def test_a_healthy_log_gets_advice_that_follows_the_costs(tmp_path, costs, verdict, length):
    log = write_log(tmp_path / "log", [run_line(), *drawn_rounds()])
    found = run_json("report", log, *costs)
    advice = found["recommendation"]
    assert (advice["verdict"], advice["verify_length"], found["warnings"]) == (verdict, length, [])
    text = " ".join(run("report", log, *costs).stdout.split())
    assert text.partition(" For `")[0].endswith(f"{advice['headline']}. {advice['reason']}")


def test_lengths_that_have_no_cost_or_were_not_verified_are_not_advised_against(report):
    lines, costs = drawn_rounds(mean=3), ("--draft-ms", 10, "--verify-ms")
    assert report([run_line(), *lines], *costs, "10,10,10,10")["recommendation"]["verdict"] == "enable"
    assert report([run_line(), *lines], *costs, "10,10")["recommendation"]["verdict"] == "need_costs"
    # A policy verifies three drafts in some requests and none in the rest, which then cost less.
    some, rest = live_rounds(drawn_rounds(20, mean=3), 3), live_rounds(drawn_rounds(20, seed=1), 0)
    advice = report([run_line("live"), *some, *rest], "--verify-ms", "10,14,18,22")["recommendation"]
    assert (advice["verdict"], "shadow" in advice["reason"]) == ("more_data", True)


def test_one_drafter_can_be_chosen(report):
    other = [run_line(run="s", drafter="beef"), *drawn_rounds(2, 5, run="s")]
    found = report([*other, *WORKED], "--drafter", "f0")
    assert (found["accepted_length"], found["drafters"]) == (2, ["f00d"])
    assert found["skipped"]["rounds_of_other_drafters"]["count"] == 10
    with pytest.raises(ValueError, match="no rounds of a drafter whose identity starts with 'ab'"):
        report(WORKED, "--drafter", "ab")


def test_bench_report_times_both_kinds_of_log():
    cases = run_json("bench", "report", "--rounds", 10_000)["cases"]
    assert [row["ratio"] > 0 for row in cases.values()] == [True, True]
