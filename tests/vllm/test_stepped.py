"""SmolLM2 in an engine of vLLM 0.35, stepped by hand and drafted for by `dspark serve demo`.

vLLM is slow to start, so each scheduler plays all the scenes once and the tests read what happened.
DSPARK_RECORD=1 also rewrites the recordings that the tests in tests/engines/vllm replay.
"""

import itertools
import json
import os
import re
import sys
import time
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from transformers import AutoTokenizer

from dspark.client import Client
from dspark.client.stats import fetch_stats
from dspark.engines import AcceptanceLog, Shadow
from dspark.engines.transformers import Engine
from dspark.engines.transformers.text import encode_prompt
from dspark.protocol.endpoints import parse_endpoint
from support.fake_drafter import FakeDrafter
from support.logs import columns, read_log
from support.sidecar import PATIENCE, ProcessSidecar, ThreadSidecar, ipc_endpoint, wait_until
from support.targets import SMOLLM
from support.vllm_process import VllmError, VllmProcess

NEW_TOKENS = 20
MAX_MODEL_LEN = 128
ENGINE = {"model": SMOLLM, "max_model_len": MAX_MODEL_LEN}
# A prompt takes several chunks. Two requests fit the KV cache, and three soon do not.
CRAMPED = {"max_num_seqs": 3, "max_num_batched_tokens": 32, "num_gpu_blocks_override": 7}

PRIMES = "Write a Python function that tells whether a number is prime, and then explain how it works."
PROMPTS = {
    "primes": PRIMES,
    "water": "Why does water boil sooner on a mountain?",
    "letter": "Write a short letter that thanks a neighbour for watering the plants.",
    "sum": "What is 17 plus 25? Show the steps.",
    "repeat": PRIMES,
    "outage": "List the planets of the solar system in order.",
    "crowd-1": "Describe how a bicycle's gears work, in words that a child of ten can follow easily.",
    "crowd-2": "Give three tips for keeping bread fresh for a week in a kitchen that is warm and damp.",
    "crowd-3": "Explain what a hash table is, and say when a sorted array would be the better choice.",
    "limit": "Count on from here: " + ", ".join(map(str, range(1, 23))),
}
MEASURED = ("primes", "water", "letter", "sum")


def speculation(endpoint, options=None, **settings):
    options = {"endpoint": endpoint, "timeout": 5.0, **(options or {})}
    return {"method": "dspark_sidecar", "speculator_options": options, **settings}


def add(vllm, prompts, *names):
    for name in names:
        vllm.call(
            "add", name=name, prompt=prompts[name], temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True
        )


def passes_of(passes, name):
    """Each pass that ran the request, with its row."""
    return [
        (record, row)
        for record in passes
        for row, request_id in enumerate(record.get("req_ids", ()))
        if request_id.rpartition("-")[0] == name  # vLLM adds a suffix
    ]


@pytest.fixture(scope="module")
def prompts():
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM)
    return {name: encode_prompt(tokenizer, text) for name, text in PROMPTS.items()}


@pytest.fixture(scope="module")
def sidecar():
    with ipc_endpoint() as endpoint, ProcessSidecar("demo", endpoint=endpoint) as sidecar:
        yield sidecar


@pytest.fixture(scope="module")
def plain(prompts):
    with VllmProcess() as vllm:
        vllm.started = vllm.call("start", **ENGINE, max_num_seqs=len(prompts), enable_prefix_caching=False)
        add(vllm, prompts, *prompts)
        vllm.finish()
        yield vllm


@pytest.fixture(scope="module")
def our_engine(prompts, sidecar):
    with Client(sidecar.endpoint, PATIENCE) as client:
        engine = Engine.load(SMOLLM, device="cpu", client=client)
        return engine.generate([prompts[name] for name in MEASURED], max_new_tokens=NEW_TOKENS, stop_ids=())


def play_outage(vllm, prompts, sidecar):
    add(vllm, prompts, "outage")
    while len(vllm.tokens.get("outage", ())) < 2:
        vllm.step()
    sidecar.kill()
    for _ in range(3):
        vllm.step()
    sidecar.start()
    time.sleep(1)  # for the client to reconnect
    vllm.finish()


@pytest.fixture(scope="module", params=["async", "sync"])
def run(request, prompts, sidecar):
    with VllmProcess() as vllm:
        config = {
            "speculative_config": speculation(sidecar.endpoint),
            "async_scheduling": request.param == "async",
        }
        started = vllm.call("start", **ENGINE, **CRAMPED, **config)
        vllm.call("warm_up")
        rounds = {"start": Counter(vllm.call("rounds"))}
        scenes = {
            "pair": MEASURED[:2],
            "prefix": ["repeat"],
            "another pair": MEASURED[2:],
            "outage": (),
            "crowd": ["crowd-1", "crowd-2", "crowd-3"],
            "limit": ["limit"],
        }
        for scene, names in scenes.items():
            before = Counter(vllm.call("rounds"))
            if scene == "outage":
                play_outage(vllm, prompts, sidecar)
            else:
                add(vllm, prompts, *names)
                vllm.finish()
            rounds[scene] = Counter(vllm.call("rounds")) - before
        vllm.step()  # vLLM tells the plugin of a request's end one step late
        stats = stats_after_releases(sidecar)
        vllm.call("stop")
        if os.environ.get("DSPARK_RECORD") == "1":
            write_recording(request.param, vllm, prompts)
        return SimpleNamespace(
            mode=request.param, started=started, rounds=rounds, stats=stats, vllm=vllm, log=vllm.log()
        )


def stats_after_releases(sidecar):
    """A release isn't awaited, so our question can overtake it. This waits far less than a slot's expiry."""
    deadline = time.monotonic() + 3
    while True:
        stats = fetch_stats(parse_endpoint(sidecar.endpoint), None, PATIENCE)["stats"]
        if not stats["slots_used"] or time.monotonic() > deadline:
            return stats
        time.sleep(0.05)


def write_recording(mode, vllm, prompts):
    sequences = {name: prompts[name] + tokens for name, tokens in vllm.tokens.items()}
    lines = [{"sequences": sequences}, *({k: v for k, v in p.items() if k != "drafts"} for p in vllm.passes)]
    text = "".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines)
    (Path(__file__).parent / "recorded" / f"{mode}.jsonl").write_text(text)


def test_unselected_the_plugin_loads_only_its_entry_point(plain):
    assert plain.started["modules"] == [
        "dspark",
        "dspark.engines",
        "dspark.engines.vllm",
        "dspark.engines.vllm.entry",
    ]
    assert "sidecar" not in plain.log()


def test_a_drafter_for_another_target_is_refused(plain):
    with ThreadSidecar(FakeDrafter()) as other, pytest.raises(VllmError, match="hidden size of 4, and the"):
        plain.call("configure", **ENGINE, speculative_config=speculation(other.endpoint))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"num_speculative_tokens": 50}, "num_speculative_tokens is 50, and the sidecar drafts"),
        ({"model": "some/drafter"}, "takes no model"),
        ({"options": {"shadow": True}}, "shadow in speculator_options must be the path"),
        ({"rejection_sample_method": "fly"}, "fly can accept wrong drafts"),
        ({"rejection_sample_method": "synthetic"}, "synthetic can accept wrong drafts"),
        ({"speculator_options": {"address": "x"}}, "has no 'address'"),
    ],
)
def test_settings_that_cannot_work_are_refused(plain, sidecar, settings, message):
    with pytest.raises(VllmError, match=message):
        plain.call("configure", **ENGINE, speculative_config=speculation(sidecar.endpoint, **settings))


@pytest.mark.parametrize(("stages", "method"), [(1, None), (2, "dspark_sidecar")])
def test_the_config_in_the_docs_reaches_workers_and_the_compile_cache(plain, sidecar, stages, method):
    page = (Path(__file__).parents[2] / "docs" / "vllm.md").read_text()
    config = json.loads(re.search(r"--speculative-config '(.*?)'", page, re.DOTALL)[1])
    config["speculator_options"]["endpoint"] = sidecar.endpoint
    info = sidecar.ready[0]["info"]
    assert plain.call("configure", **ENGINE, speculative_config=config, pipeline_parallel_size=stages) == {
        "layers": info["tap_layers"],
        "num_drafts": info["block_size"],
        "method": method,
        "wants_embedding": False,
        "compiled_layers": info["tap_layers"],
        "target_is_changed": False,
    }


def as_v41(window):
    return ENGINE | {"hf_overrides": {"model_type": "deepseek_v41", "sliding_window": window}}


def test_v41_is_told_the_drafters_window_and_refused_a_pipeline(plain, sidecar):
    config, window = speculation(sidecar.endpoint), sidecar.ready[0]["info"]["window"]
    assert plain.call("windows", **as_v41(window + 1), speculative_config=config) == [window, window + 1]
    assert plain.call("windows", **as_v41(window - 1), speculative_config=config) == [window, sys.maxsize]
    with pytest.raises(VllmError, match=r"V4\.1 under pipeline parallelism"):
        plain.call("configure", **as_v41(window), speculative_config=config, pipeline_parallel_size=2)


@pytest.mark.parametrize("release", ["0.35", "0.36"])
def test_a_newer_release_with_this_interface_is_tried_with_a_warning(sidecar, release):
    with VllmProcess(release) as vllm:
        vllm.call("pose_as", version="0.99.0", **ENGINE, speculative_config=speculation(sidecar.endpoint))
        assert re.search(r"WARNING.*this is vLLM 0\.99\.0\. Its interface fits", vllm.log())


def test_the_handshake_sets_the_block_and_warm_up_asks_nothing(run, sidecar):
    with Client(sidecar.endpoint) as client:
        info = client.wait_ready(PATIENCE)
    assert run.started["num_speculative_tokens"] == info.block_size
    assert f"auxiliary layers from config: {info.tap_layers}" in run.log
    assert run.started["scheduler"] == {"sync": "Scheduler", "async": "AsyncScheduler"}[run.mode]
    assert run.vllm.passes[0]["dummy_run"]
    assert not run.vllm.passes[1]["dummy_run"]
    assert not run.rounds["start"]


def test_greedy_output_equals_plain_vllms(run, plain):
    assert run.vllm.tokens.keys() == PROMPTS.keys()
    assert run.vllm.tokens == plain.tokens


def test_requests_shared_passes_and_prompts_came_in_chunks(run):
    sampled = [record["num_sampled"] for record, _ in passes_of(run.vllm.passes, "water")]
    assert any(len(counts) == 2 and min(counts) > 0 for counts in sampled)
    assert any(0 in counts and max(counts) > 0 for counts in sampled)
    assert run.rounds["pair"].keys() == run.rounds["another pair"].keys() == {"ok"}


def test_accepted_length_is_within_5_percent_of_our_engines(run, our_engine):
    rounds = accepted = 0
    for name in MEASURED:
        counts = [record["num_sampled"][row] for record, row in passes_of(run.vllm.passes, name)]
        remaining = NEW_TOKENS - 1
        for count in [count for count in counts if count][1:]:
            if remaining > 0:
                rounds, accepted = rounds + 1, accepted + min(count - 1, remaining)
            remaining -= count
    theirs = 1 + accepted / rounds
    ours = 1 + sum(answer.accepted for answer in our_engine) / sum(answer.rounds for answer in our_engine)
    print(f"accepted length: {theirs:.3f} in vLLM ({run.mode}), {ours:.3f} in the transformers engine")
    assert ours > 1.2, "a drafter that is never right would make the comparison empty"
    assert theirs == pytest.approx(ours, rel=0.05)


def test_a_prefix_hit_drafts_from_a_whole_window(run):
    assert run.vllm.cached["repeat"] > 0
    assert run.rounds["prefix"].keys() == {"ok"}


def test_an_outage_is_logged_as_one_and_drafting_resumes(run):
    rounds = run.rounds["outage"]
    assert rounds["timeout"] == 1
    assert rounds["unavailable"] >= 1
    assert "partial" not in rounds, "the restarted sidecar did not get the whole window"
    record, row = passes_of(run.vllm.passes, "outage")[-1]
    assert any(record["drafts"][row])
    assert re.search(r"WARNING.*sidecar outage \(timeout.*sidecar outage over after", run.log, re.DOTALL)


def test_a_preempted_request_drafts_again(run):
    assert any(name.startswith("crowd") for name in run.vllm.preempted)
    assert run.rounds["crowd"].keys() == {"ok"}


def test_a_request_can_run_into_the_length_limit(run, prompts):
    assert len(prompts["limit"]) + len(run.vllm.tokens["limit"]) == MAX_MODEL_LEN
    assert run.rounds["limit"].keys() == {"ok"}


def test_finished_requests_free_their_slots(run):
    assert run.stats["slots_used"] == 0


def test_the_log_reports_acceptance(run):
    assert re.search(r"INFO.*sidecar rounds: \d+ ok.*accepted length \d\.\d\d over", run.log)


def logged(path, kind, name):
    return [line for line in read_log(path, kind) if line["request"].rpartition("-")[0] == name]


@pytest.fixture(scope="module")
def shadow_run(prompts, sidecar, plain, tmp_path_factory):
    path = tmp_path_factory.mktemp("shadow") / "log.jsonl"
    config = speculation(sidecar.endpoint, {"shadow": str(path), "timeout": PATIENCE})
    with VllmProcess() as vllm:
        vllm.call("start", **ENGINE, **CRAMPED, speculative_config=config, async_scheduling=True)
        vllm.call("warm_up")
        add(vllm, prompts, "primes")
        stop = plain.tokens["water"][6]
        vllm.call("add", name="water", prompt=prompts["water"], temperature=0, stop_token_ids=[stop])
        vllm.finish()
        add(vllm, prompts, "crowd-1", "crowd-2", "crowd-3")
        vllm.finish()
        wait_until(lambda: path.read_text().count('"end"') == len(vllm.tokens))  # and then it is killed
        if os.environ.get("DSPARK_RECORD") == "1":
            write_recording("shadow", vllm, prompts)
        return SimpleNamespace(vllm=vllm, path=path, log=vllm.log())


def test_shadow_mode_verifies_no_row_and_changes_no_token(shadow_run, plain):
    tokens = shadow_run.vllm.tokens
    assert len(tokens["water"]) <= 7
    assert tokens == {name: plain.tokens[name] for name in tokens} | {
        "water": plain.tokens["water"][: len(tokens["water"])]
    }
    passes = [record for name in tokens for record, _ in passes_of(shadow_run.vllm.passes, name)]
    assert {record["num_draft_tokens_per_req"] is None for record in passes} == {True}
    assert "shadow mode: vLLM verifies no drafts" in shadow_run.log


def test_shadow_mode_scores_every_position_through_a_stop_and_a_preemption(shadow_run, prompts):
    assert shadow_run.vllm.preempted
    for name, tokens in shadow_run.vllm.tokens.items():
        first, last = len(prompts[name]), len(prompts[name]) + len(tokens) - 1
        rounds = columns(logged(shadow_run.path, "round", name), "position", "status", "offered")
        assert rounds == [(position, "ok", min(5, last - position)) for position in range(first, last)]
        ends = columns(logged(shadow_run.path, "end", name), "position", "reason")
        assert ends == [(last, "stop" if name == "water" else "length")]


def test_the_shadow_log_equals_our_engines(shadow_run, prompts, sidecar, tmp_path):
    with (
        Client(sidecar.endpoint, PATIENCE) as client,
        AcceptanceLog(tmp_path / "log") as log,
        Shadow(client, log, wait=True) as shadow,
    ):
        engine = Engine.load(SMOLLM, device="cpu", shadow=shadow)
        engine.generate([prompts["primes"]], max_new_tokens=NEW_TOKENS, stop_ids=())
    ours, theirs = read_log(tmp_path / "log", "round"), logged(shadow_run.path, "round", "primes")
    assert columns(theirs, "position", "accepted") == columns(ours, "position", "accepted")
    assert sum(line["accepted"] for line in ours) > 0


@pytest.fixture(scope="module")
def adaptive_run(prompts, sidecar, tmp_path_factory):
    path = tmp_path_factory.mktemp("adaptive") / "log.jsonl"
    options = {"log": str(path), "log_token_ids": True, "timeout": PATIENCE}
    config = speculation(
        sidecar.endpoint, options, enable_adaptive_verification=True, draft_sample_method="probabilistic"
    )
    curve = [(rows, 10.0 + rows) for rows in range(1, 33)]
    with VllmProcess() as vllm:
        vllm.call(
            "start", **ENGINE, **CRAMPED, speculative_config=config, async_scheduling=True, verify_curve=curve
        )
        add(vllm, prompts, "primes", "water")
        vllm.finish()
        vllm.call("stop")
        return SimpleNamespace(vllm=vllm, path=path)


def test_adaptive_verification_splits_rows_by_our_confidences_and_changes_no_token(adaptive_run, plain):
    assert adaptive_run.vllm.tokens == {name: plain.tokens[name] for name in ("primes", "water")}
    uneven = 0
    passes = [record for record in adaptive_run.vllm.passes if "req_ids" in record]
    for before, record in itertools.pairwise(passes):
        if sorted(before["req_ids"]) == sorted(record["req_ids"]) and min(before["num_sampled"]):
            rows = dict(zip(record["req_ids"], np.diff(record["query_start_loc_np"]), strict=False))
            admitted, refused = [], []
            for request_id, survivals in zip(
                before["req_ids"], np.cumprod(before["confidences"], 1), strict=True
            ):
                admitted += list(survivals[: rows[request_id] - 1])
                refused += list(survivals[rows[request_id] - 1 :])
            assert min(admitted, default=1) >= max(refused, default=0)
            uneven += record["host_edges"] != record["query_start_loc_np"]
    assert uneven, "the host's guess at the rows was never wrong"


def test_the_live_log_follows_the_text_and_counts_only_verified_drafts(adaptive_run, prompts):
    for name, tokens in adaptive_run.vllm.tokens.items():
        rounds = logged(adaptive_run.path, "round", name)
        assert [token for line in rounds for token in line["tokens"]] == tokens[1:]
        assert all(
            line["tokens"][: line["accepted"]] == line["drafts"][: line["accepted"]] for line in rounds
        )
        assert {line["status"] for line in rounds} == {"ok"}
        assert len({line["offered"] for line in rounds}) > 1
        assert sum(line["accepted"] for line in rounds) > 0
        ends = columns(logged(adaptive_run.path, "end", name), "position", "reason")
        assert ends == [(len(prompts[name]) + NEW_TOKENS - 1, "length")]
