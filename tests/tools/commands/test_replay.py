"""`generate --record`, and what reads its trace."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from dspark.drafter import Drafter
from dspark.drafter.checkpoint.reading import Checkpoint
from dspark.engines.trace.reader import TraceReader
from dspark.tools.quantization.texts import open_texts
from dspark.tools.reporting.intervals import difference, ratio
from support.checkpoints import write_tiny_checkpoint
from support.commands import run, run_json
from support.sidecar import PATIENCE, ThreadSidecar
from support.targets import SMOLLM, TINY_PAIR, write_tiny_pair

PROMPTS = [
    {"prompt": "Write a Python function that adds two numbers.", "source": "code"},
    {"prompt": "Count from one to ten.", "source": "[b]\x1b"},
]


def generate(folder, target, drafter, *options):
    (folder / "prompts").write_text(json.dumps(PROMPTS))
    with ThreadSidecar(Drafter.load(drafter)) as sidecar:
        given = "--target", target, "--prompts", folder / "prompts", "--max-new-tokens", 14, "--batch-size", 2
        sidecar_options = "--drafter", sidecar.endpoint, "--timeout", PATIENCE, "--record", folder / "trace"
        result = run("generate", *given, *sidecar_options, "--json", *options)
    return [json.loads(line) for line in result.stdout.splitlines()]


@pytest.fixture(scope="module")
def shadowed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shadowed")
    target, drafter = write_tiny_pair(folder)
    answers = generate(folder, target, drafter, "--shadow", folder / "log")
    return SimpleNamespace(trace=folder / "trace", target=target, drafter=drafter, answers=answers)


def test_a_replay_has_the_live_runs_rounds(tmp_path):
    answers = generate(tmp_path, SMOLLM, "demo", "--lookup")
    found = run_json("replay", tmp_path / "trace", "--drafter", "demo", "--lookup")
    [row] = found["drafters"]
    assert [row["rounds"], row["accepted"]] == [
        sum(a[key] for a in answers) for key in ("rounds", "accepted")
    ]
    assert found["accepted_length"] == 1 + row["accepted"] / row["rounds"] > 1.3
    by_source = {each["source"]: each["accepted_length"] for each in row["by_source"]}
    assert by_source == {p["source"]: a["accepted_length"] for p, a in zip(PROMPTS, answers, strict=True)}


def test_a_shadow_run_records_whole_prompts_and_calibrates_without_the_target(shadowed):
    with TraceReader(shadowed.trace) as trace:
        texts = list(trace.texts())
    assert [(text.start, text.tokens[text.prompt_length :].tolist()) for text in texts] == [
        (0, answer["token_ids"]) for answer in shadowed.answers
    ]
    checkpoint, cpu = Checkpoint(shadowed.drafter, target=shadowed.target), torch.device("cpu")
    traced, answered = (
        sorted(open_texts(path, 9, checkpoint, cpu), key=lambda text: text.prompt_length)
        for path in (shadowed.trace, shadowed.trace.with_name("prompts"))
    )
    for one, other in zip(traced, answered, strict=True):
        assert (one.tokens.tolist(), one.prompt_length) == (
            other.tokens[: len(one.tokens)].tolist(),
            other[2],
        )
        torch.testing.assert_close(one.taps, other.taps[: len(one.taps)], rtol=1e-3, atol=1e-2)


def test_drafters_are_shown_side_by_side_and_a_misfit_is_refused_first(shadowed, tmp_path):
    fewer = write_tiny_checkpoint(
        tmp_path / "fewer", **TINY_PAIR | {"tap_layers": TINY_PAIR["tap_layers"][1:]}
    )
    both = "replay", shadowed.trace, "--drafter", shadowed.drafter, "--drafter", fewer
    first, second = (found := run_json(*both))["drafters"]
    assert "accepted_length" not in found
    assert second["gain"] == second["accepted_length"] - first["accepted_length"]
    assert 0 < second["weight_bytes"] < first["weight_bytes"]
    assert second["round_seconds"] > 0
    assert all(part in run(*both).stdout for part in ("Gain", r"[b]\x1b"))
    with pytest.raises(ValueError, match="cannot replay demo: the drafter is for a hidden size of 576"):
        run(*both, "--drafter", "demo")


def test_pairing_finds_a_small_gain_among_requests_that_differ_widely():
    random, hits = np.random.default_rng(0), 0
    for _ in range(200):
        tokens, rounds = np.full(30, 128.0), random.uniform(30, 100, 30)
        better = rounds * random.normal(0.98, 0.01, 30)
        low, high = difference("gain", (tokens, better), (tokens, rounds))["gain_interval"]
        hits += low < 128 / 65 * (1 / 0.98 - 1) < high
        alone = ratio("length", tokens, rounds)["length_interval"]
        assert 0 < low < high < low + (alone[1] - alone[0]) / 5
    assert 180 <= hits < 200
