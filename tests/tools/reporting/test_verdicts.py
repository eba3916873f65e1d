"""What could make a report's verdict wrong: gaps, shared calls, the cause of partial windows, and lookup."""

import json
import random
import shlex

import pytest

from dspark.engines import CostTable
from support.commands import run, run_json
from support.synthetic_logs import drawn_rounds, end_line, line, round_line, run_line, write_log


@pytest.fixture
def report(tmp_path):
    return lambda lines, *options: run_json("report", write_log(tmp_path / "log", lines), *options)


def passages(requests=32, length=200, block=5):
    """As in real text, a hard token stops every draft that reaches it, and easy ones come in runs."""
    luck, lines = random.Random(0), []
    for name in map(str, range(requests)):
        is_easy = [True]
        while len(is_easy) <= length:
            is_easy.append(luck.random() < (0.8 if is_easy[-1] else 0.45))
        for position in range(length):
            ahead = is_easy[position + 1 : position + 1 + block]
            lines.append(round_line(name, position, [*ahead, False].index(False), [0.7] * block, len(ahead)))
        lines.append(end_line(name, length))
    return lines


DROPS = {
    "at random": lambda position, luck: luck.random() < 0.5,
    "every other": lambda position, luck: position % 2,
    "in short runs": lambda position, luck: position % 8 >= 4,
    "in long runs": lambda position, luck: position % 40 >= 20,
}


@pytest.mark.parametrize("drop", DROPS.values(), ids=DROPS)
def test_dropping_half_of_the_positions_does_not_bias_the_replay(report, drop):
    luck, whole, lines = random.Random(1), passages(), []
    for each in whole:
        is_dropped = each["type"] == "round" and drop(each["position"] + int(each["request"]), luck)
        lines.append(round_line(each["request"], each["position"], status="dropped") if is_dropped else each)
    truth, found = (report([run_line(), *each]) for each in (whole, lines))
    assert found["missing_share"] == pytest.approx(0.5, abs=0.02)
    for row, true_row in zip(found["by_verify_length"], truth["by_verify_length"], strict=True):
        assert row["accepted_length"] == pytest.approx(true_row["accepted_length"], rel=0.03)


def test_absent_lines_are_gaps_too_however_long_and_as_blocks_grow(report):
    rounds = [
        round_line("a", 0, 1, [0.5]),
        round_line("a", 2, 0, [0.5]),
        round_line("a", 1 << 50, 3, [0.5] * 3),
    ]
    assert 1 < report([run_line(), *rounds])["accepted_length"] < 4


@pytest.mark.parametrize(
    ("engine", "costs", "charged"),
    [
        ("transformers", None, 0.02),
        ("transformers", {"draft_seconds": 0.05}, 0.02),  # which is a call for one request
        ("vllm", None, 0.08),  # the verify costs are then a whole step's too
        ("mine", {"batched": False}, 0.02),
        ("mine", {"batched": True}, 0.08),
    ],
)
def test_a_call_is_charged_once(report, engine, costs, charged):
    tables = [line("costs", verify_seconds=[1, 1], **costs)] if costs else []
    lines = [run_line(engine=engine), *drawn_rounds(4, 10, latency=0.08, batch=4), *tables]
    found = report(lines, "--verify-ms", "30")
    assert found["costs"]["draft_seconds"] == pytest.approx(charged)
    assert found["latency_seconds"]["calls"] == 10
    [row] = found["by_concurrency"]
    assert (row["from"], row["below"], row["call_seconds"]) == (3, 5, pytest.approx(0.08))


@pytest.mark.parametrize(
    ("engine", "window", "first", "cause", "advice"),
    [
        ("vllm", 4, "partial", "window", "--window"),
        ("vllm", 99, "partial", "prefix", "prefix-cache"),
        ("vllm", 99, "unavailable", "outage", "down or restarted"),
        ("vllm", 99, "ok", "outage", "down or restarted"),
        ("transformers", 99, "partial", "outage", "down or restarted"),
        ("transformers", None, "ok", "window", "--window"),  # a log of release 0.1
    ],
)
def test_partial_rounds_are_blamed_on_their_cause(report, engine, window, first, cause, advice):
    heading = run_line(engine=engine, window=window, window_is_limit=window and True)
    rounds = [round_line("a", 10 + at, 0, [0.5], status=each) for at, each in enumerate([first, "partial"])]
    found = report([heading, *rounds])
    assert list(found["partial_causes"]) == [cause]
    [message] = [each["message"] for each in found["warnings"] if each["code"] == "partial_windows"]
    assert advice in message


def with_copies(lines, copied):
    """Lookup gets `copied(request's number)` drafts right in every round."""
    for each in lines:
        if each["type"] == "round":
            number = int(each["request"].split("-")[1])
            right = min(copied(number), each["offered"])
            preferred = "lookup" if right > each["accepted"] else "drafter"
            copy = {"lookup_offered": each["offered"], "lookup_accepted": right, "preferred": preferred}
            each |= copy | {"source": "<even>" if number % 2 == 0 else "odd"}
    return [run_line(), *lines]


@pytest.mark.parametrize(
    ("copied", "costs", "headline"),
    [
        (lambda number: 0, ("--verify-ms", "10", "--draft-ms", 1), "Switch it on"),
        (lambda number: 3, ("--verify-ms", "10", "--draft-ms", 1), "Use lookup alone"),
        (lambda number: 3, (), "Use lookup alone"),
        (lambda number: 1, ("--verify-ms", "10", "--draft-ms", 5), "Use lookup alone"),
        (lambda number: 0, ("--verify-ms", "10", "--draft-ms", 30), "Don't switch it on"),
        (lambda number: 3 * (number % 2), ("--verify-ms", "10,16,20,24"), "Switch it on, with lookup"),
    ],
)
def test_no_card_is_advised_where_lookup_does_as_well(report, copied, costs, headline):
    found = report(with_copies(drawn_rounds(), copied), *costs)
    assert found["recommendation"]["headline"] == headline
    assert (found["recommendation"]["verdict"] == "enable") == headline.startswith("Switch")
    assert found["comparison"]["drafter"]["accepted_length"] == found["accepted_length"]


def test_results_are_broken_down_by_source(report, tmp_path):
    even, odd = report(with_copies(drawn_rounds(), lambda number: 3 * (number % 2)))["by_source"]
    assert (even["source"], even["lookup_accepted_length"], odd["lookup_accepted_length"]) == ("<even>", 1, 4)
    assert even["both_accepted_length"] == even["accepted_length"]
    assert all(part in run("report", tmp_path / "log").stdout for part in ("<even>", "Lookup alone"))


def batched_table(path, rows):
    """A pass is bound by memory up to 24 rows, and by compute from there."""
    CostTable([0.001 * max(24, size) for size in range(1, rows + 1)], batched=True).save(path)
    return "--costs", path


def test_a_deployments_table_gives_a_schedule_by_batch_size_to_paste(report, tmp_path):
    lines = [run_line(engine="vllm"), *drawn_rounds(latency=0.002, batch=4)]
    found = report(lines, *batched_table(tmp_path / "costs", 100))
    assert found["costs"]["verify_seconds"] == pytest.approx([0.024] * 4)
    assert (found["costs"]["batch"], found["recommendation"]["verdict"]) == (4, "enable")
    rows = found["by_batch_size"]
    assert [row["priced_drafts"] for row in rows] == [3, 3, 3, 3, 3, 2]
    assert [row["draft_seconds"] for row in rows[1:4]] == pytest.approx([0.002, 0.002, 0.004])
    tokens = found["by_verify_length"][2]["tokens_per_round"]
    assert rows[3]["speedup"] == pytest.approx(tokens * 24 / (24 + 4))
    assert found["settings"] == {
        "generate": None,
        "exllamav3": None,
        "vllm": {
            "method": "dspark_sidecar",
            "num_speculative_tokens": 3,
            "num_speculative_tokens_per_batch_size": [[1, 4, 3], [5, 8, 2], [9, 33, 0]],
            "speculator_options": {"endpoint": "ENDPOINT"},
        },
    }
    last = run("report", tmp_path / "log", "--costs", tmp_path / "costs").stdout.splitlines()[-1]
    assert json.loads(shlex.split(last)[1]) == found["settings"]["vllm"]


def test_the_verdict_is_for_the_logged_load(report, tmp_path):
    lines = [run_line(engine="vllm"), *drawn_rounds(latency=0.002, batch=32)]
    found = report(lines, *batched_table(tmp_path / "costs", 128))
    assert found["recommendation"]["verdict"] == "dont"
    assert found["settings"]["vllm"]["num_speculative_tokens_per_batch_size"][0] == [1, 4, 3]
    with pytest.raises(ValueError, match="about 32 requests, and the cost table ends at 16 rows"):
        report(lines, *batched_table(tmp_path / "costs", 16))


@pytest.mark.parametrize(
    ("copied", "draft_ms", "flags"),
    [
        (lambda number: 0, 1, "--drafter ENDPOINT --verify-length 3"),
        (lambda number: 3 * (number % 2), 0, "--drafter ENDPOINT --verify-length 3 --lookup"),
        (lambda number: 3, 1, "--lookup"),
        (lambda number: 0, 30, None),
    ],
)
def test_the_flags_follow_the_advice(report, copied, draft_ms, flags):
    lines = [run_line(engine="transformers"), *with_copies(drawn_rounds(), copied)[1:]]
    found = report(lines, "--verify-ms", 10, "--draft-ms", draft_ms)
    assert found["settings"] == {"generate": flags, "vllm": None, "exllamav3": None}


@pytest.mark.parametrize("is_batched", [False, True])
def test_an_engine_gets_its_own_settings_or_none(report, tmp_path, is_batched):
    costs = batched_table(tmp_path / "costs", 100) if is_batched else ("--verify-ms", 10)
    rounds, nothing = drawn_rounds(latency=0.002), dict.fromkeys(["generate", "vllm", "exllamav3"])
    found = report([run_line(engine="mine"), *rounds], *costs)
    assert (found["recommendation"]["verdict"], found["settings"]) == ("enable", nothing)
    own = {"sidecar": {"endpoint": "ENDPOINT"}, "num_draft_tokens": 3}
    assert report([run_line(engine="exllamav3"), *rounds], *costs)["settings"] == nothing | {"exllamav3": own}
    text = run("report", tmp_path / "log", *costs).stdout
    assert "sidecar={'endpoint': 'ENDPOINT'}, num_draft_tokens=3" in text
    assert text.rstrip().endswith("""--sidecar-options '{"endpoint": "ENDPOINT"}' --sidecar-drafts 3""")


def test_the_settings_wait_long_enough_for_the_calls_that_were_logged(report):
    found = report([run_line(engine="vllm"), *drawn_rounds(latency=0.08)], "--verify-ms", 500)
    assert found["settings"]["vllm"]["speculator_options"] == {"endpoint": "ENDPOINT", "timeout": 0.16}
    found = report([run_line(engine="transformers"), *drawn_rounds(latency=1.5)], "--verify-ms", 9000)
    assert found["settings"]["generate"] == "--drafter ENDPOINT --verify-length 3 --timeout 3.0"


def test_a_table_that_ends_at_the_logged_batch_asks_for_more_rows(report, tmp_path):
    lines = [run_line(engine="vllm"), *drawn_rounds(latency=0.002, batch=32)]
    advice = report(lines, *batched_table(tmp_path / "costs", 32))["recommendation"]
    assert advice["verdict"] == "need_costs"
    assert "too short for steps of 32 requests. Measure with `--rows 128`" in advice["reason"]
