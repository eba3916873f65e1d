import json
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM
from typer.testing import CliRunner

from dspark.client import Client
from dspark.drafter import Drafter
from dspark.engines.transformers import Engine
from dspark.tools.cli import app
from support.logs import columns, read_log
from support.sidecar import PATIENCE, ThreadSidecar, ipc_endpoint
from support.targets import byte_tokenizer, greedy_reference, tiny_target, write_tiny_pair

PROMPTS = ["The first prompt is longer than the window.", "x", "café"]


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    return write_tiny_pair(tmp_path_factory.mktemp("pair"))


@pytest.fixture(scope="module")
def model(pair):
    return AutoModelForCausalLM.from_pretrained(pair[0])


@pytest.fixture(scope="module")
def drafter(pair):
    return Drafter.load(pair[1], device="cpu", dtype=torch.float32)


@pytest.fixture(scope="module")
def expected(model):
    return [greedy_reference(model, byte_tokenizer().encode(prompt), 8) for prompt in PROMPTS]


@pytest.fixture
def generate(pair, tmp_path):
    (tmp_path / "prompts.jsonl").write_text("\n".join(json.dumps({"prompt": text}) for text in PROMPTS))

    def run(options, target=pair[0]):
        arguments = f"generate --target {target} --prompts {tmp_path}/prompts.jsonl --max-new-tokens 8"
        return CliRunner().invoke(app, f"{arguments} {options}", catch_exceptions=False)

    return run


def records(result):
    return [json.loads(line) for line in result.stdout.splitlines()]


def test_a_json_line_per_prompt_in_order(generate, drafter, expected):
    with ThreadSidecar(drafter) as sidecar:
        lines = records(generate(f"--drafter {sidecar.endpoint} --timeout {PATIENCE} --batch-size 2 --json"))
    assert [line["token_ids"] for line in lines] == expected
    for line in lines:
        assert line["text"] == byte_tokenizer().decode(line["token_ids"], skip_special_tokens=True)
        assert (line["rounds_without_drafts"], line["partial_rounds"]) == ({}, 0)
        assert line["offered_by_position"][0] == line["rounds"]


def test_without_a_drafter_text_is_plain_and_batch_mates_do_not_mix(generate, expected):
    texts = (byte_tokenizer().decode(answer, skip_special_tokens=True) for answer in expected)
    assert generate("--batch-size 3").stdout_bytes.decode() == "".join(f"{text}\n\n" for text in texts)


def test_lookup_needs_no_sidecar(generate, expected):
    result = generate("--lookup --json")
    assert [line["token_ids"] for line in records(result)] == expected
    assert "rounds verified a copy" in result.stderr


def test_a_line_has_its_own_settings_and_source(generate, drafter, expected, tmp_path):
    ids = byte_tokenizer().encode(PROMPTS[1])
    entries = [
        {"prompt": ids, "max_tokens": 3, "source": "short"},
        {"text": PROMPTS[1], "stop_token_ids": expected[1][1:2]},
        {"input_ids": ids, "temperature": 50, "seed": 1},
    ]
    (tmp_path / "prompts.jsonl").write_text(json.dumps(entries))
    with ThreadSidecar(drafter) as sidecar:
        result = generate(f"--drafter {sidecar.endpoint} --timeout {PATIENCE} --json --shadow {tmp_path}/log")
    short, stopped, sampled = (line["token_ids"] for line in records(result))
    assert (short, stopped) == (expected[1][:3], expected[1][: expected[1].index(expected[1][1]) + 1])
    assert len(sampled) == 8
    assert sampled != expected[1]
    assert [line.get("source") for line in read_log(tmp_path / "log", "round")[:3]] == [
        "short",
        "short",
        None,
    ]


def test_stop_options_end_answers(generate, expected, tmp_path):
    lines = records(generate(f"--json --stop-id {expected[1][2]}"))
    end = expected[1].index(expected[1][2]) + 1
    assert (lines[1]["token_ids"], lines[1]["finish_reason"]) == (expected[1][:end], "stop")
    model, tokenizer = tiny_target(vocab_size=257), byte_tokenizer()
    model.generation_config.sequence_bias = [[tokenizer.encode("z"), 100.0]]
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "sleepy")
    assert generate("--stop zzz --stop never", target=tmp_path / "sleepy").stdout == "zzz\n\n" * 3
    with pytest.raises(ValueError, match="stop id 512 is outside"):
        generate("--stop-id 512")


def test_an_absent_sidecar_costs_no_token_and_is_reported(generate, expected):
    with ipc_endpoint() as endpoint:
        result = generate(f"--drafter {endpoint} --timeout 0.01 --json")
    assert [line["token_ids"] for line in records(result)] == expected
    assert "21 of 21 rounds had no drafts (unavailable 21)" in result.stderr


def test_a_seed_repeats_at_any_batch_size(generate):
    first, second, other = (
        [line["token_ids"] for line in records(generate(f"--temperature 2 --top-p 0.9 --json {options}"))]
        for options in ("--seed 1", "--seed 1 --batch-size 3", "--seed 2")
    )
    assert first == second != other


def test_bad_options_name_the_cause(generate, drafter, tmp_path):
    with pytest.raises(ValueError, match="cannot use device nowhere"):
        generate("--device nowhere")
    with pytest.raises(OSError, match="no such folder"):
        generate("", target=tmp_path / "missing")
    tiny_target().save_pretrained(tmp_path / "narrow")
    byte_tokenizer().save_pretrained(tmp_path / "narrow")
    with ThreadSidecar(drafter) as sidecar, pytest.raises(ValueError, match="hidden size of 128"):
        generate(f"--drafter {sidecar.endpoint} --timeout {PATIENCE}", target=tmp_path / "narrow")


def test_shadow_and_live_runs_add_to_one_log_and_keep_the_text(generate, drafter, expected, tmp_path):
    log, costs = tmp_path / "log.jsonl", tmp_path / "costs.json"
    runs = [
        f"--shadow {log} --batch-size 2",
        f"--log {log} --log-token-ids --verify-length auto --costs {costs}",
        f"--log {log} --verify-length 0 --costs {costs}",
    ]
    with ThreadSidecar(drafter) as sidecar:
        for options in runs:
            lines = records(generate(f"--drafter {sidecar.endpoint} --timeout {PATIENCE} --json {options}"))
            assert [line["token_ids"] for line in lines] == expected
    shadow, scheduled, none = (
        [line for line in read_log(log, "round") if line["run"] == run]
        for run in dict.fromkeys(line["run"] for line in read_log(log))
    )
    assert [line["status"] for line in shadow] == ["ok"] * 21
    assert {line.get("batch") for line in shadow} == {2, None}
    assert all("lookup_offered" in line for line in shadow)
    assert all("tokens" in line for line in scheduled)
    assert columns(none, "status", "offered") == [("ok", 0)] * 21
    assert len(read_log(log, "end")) == 9
    measured, saved, given = (line["verify_seconds"] for line in read_log(log, "costs"))
    assert len(measured) == 6
    assert saved == given == json.loads(costs.read_text())["verify_seconds"]


def test_a_shadow_run_stops_without_its_sidecar_and_a_live_one_without_its_disk(generate, tmp_path):
    with ipc_endpoint() as endpoint:
        with pytest.raises(TimeoutError, match=f"--shadow needs its sidecar.*{endpoint}"):
            generate(
                f"--drafter {endpoint} --timeout 0.01 --shadow {tmp_path}/log", target=tmp_path / "missing"
            )
        if Path("/dev/full").exists():
            with pytest.raises(OSError, match="25 lines could not be written"):
                generate(f"--drafter {endpoint} --timeout 0.01 --log /dev/full")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--shadow {0}/log", "--shadow needs a sidecar"),
        ("{1} --shadow {0}/log --log {0}/log", "not both"),
        ("{1} --shadow {0}/log --verify-length 2", "verifies no drafts"),
        ("{1} --shadow {0}/prompts.jsonl", "not a plain acceptance log"),
        ("{1} --shadow {0}/log --lookup", "scores lookup unasked"),
        ("--stop ''", "not empty"),
        ("{1} --verify-length=-1", "a number from 0"),
        ("{1} --verify-threshold 30", "from 0 to 1"),
        ("{1} --log-token-ids", "needs --shadow or --log"),
        ("{1} --costs {0}/prompts.jsonl", "cannot read the cost table"),
        ("{1} --log {0}/log --costs {0}/log", "the same file"),
    ],
)
def test_options_that_cannot_work_are_refused_before_the_target_loads(generate, tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        generate(options.format(tmp_path, f"--drafter ipc://{tmp_path}/s"[:90]), target=tmp_path / "missing")


def test_drafting_starts_stops_and_resumes_with_the_sidecar(model, drafter):
    prompt = byte_tokenizer().encode(PROMPTS[0])
    with ipc_endpoint() as endpoint, Client(endpoint, timeout=0.01) as client:
        stream = Engine(model, client=client).stream([prompt], max_new_tokens=24)
        tokens = [next(stream) for _ in range(3)]
        for _ in range(2):
            with ThreadSidecar(drafter, endpoint):
                client.timeout = PATIENCE
                client.wait_ready(PATIENCE)
                before = client.counts
                tokens += [next(stream) for _ in range(6)]
                drafted = client.counts - before
                assert drafted["ok"] + drafted["partial"] > 0
            client.timeout = 0.01
            tokens += [next(stream) for _ in range(3)]
        tokens += stream
    assert [token.id for token in tokens] == greedy_reference(model, prompt, 24)
    completion = tokens[-1].completion
    missed = completion.rounds_without_drafts
    assert missed["unavailable"] >= 2
    assert sum(missed.values()) + completion.offered_by_position[0] == completion.rounds
    assert completion.partial_rounds > 0
