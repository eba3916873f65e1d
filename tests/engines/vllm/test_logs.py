"""Shadow mode, the live log and confidences in the plugin, on inputs recorded from vLLM."""

import json
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from dspark.engines.shadow import backlog
from dspark.engines.trace.reader import TraceReader
from dspark.engines.vllm import rows
from dspark.engines.vllm.rows import PADDING
from dspark.engines.vllm.setup import Options
from dspark.engines.vllm.shadowing import Shadower
from dspark.server.calibration import Calibration
from support.fake_drafter import BLOCK, FakeDrafter
from support.logs import columns, read_log
from support.sidecar import ThreadSidecar, ipc_endpoint, wait_until
from support.vllm_passes import made_up_tap, replay_pass
from support.vllm_replay import HIDDEN, LAYERS, Recording, name_of, new_request, play, proposer_for


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(backlog, "MAX_WAITING", 1000)  # a replay outruns any sidecar
    return tmp_path / "log.jsonl"


@contextmanager
def serving(drafter=None, **options):
    with ThreadSidecar(drafter or FakeDrafter(slots=16)) as sidecar:
        proposer = proposer_for(sidecar.endpoint, **options)
        try:
            yield proposer
        finally:
            proposer.close()


def play_all(proposer, recording, **options):
    """Announces each request as vLLM does, capped at its recorded text. Returns the drafts due, by anchor."""
    expected, kept, has_rewound = {}, {}, False
    for record in recording.events:
        for row, request_id in enumerate(record.get("req_ids", ())):
            if (name := name_of(request_id)) not in recording.sequences:
                continue
            if request_id not in kept:
                proposer.add(new_request(request_id, len(recording.sequences[name]) - 1))
            position = record["seq_lens"][row] - record["num_rejected"][row]
            has_rewound |= position < kept.get(request_id, 0)
            kept[request_id] = position
            if drafts := recording.expected(record, row):
                expected[name, position] = drafts
        if has_rewound and isinstance(proposer.asker, Shadower):
            let_catch_up(proposer.asker.shadow)
        proposed = play(proposer, record, **options)
        assert "count" not in options or not np.any(proposed)
    return expected


def let_catch_up(shadow):
    """A preempted request's recomputed rows replace any that still wait, whose drafts are then dropped."""
    wait_until(lambda: not any(each.pieces for each in list(shadow._open.values())))


def check_ends(path, recording):
    ends = {name_of(line["request"]): (line["position"], line["reason"]) for line in read_log(path, "end")}
    assert ends == {name: (len(tokens) - 1, "length") for name, tokens in recording.sequences.items()}


@pytest.mark.parametrize("is_slow", [False, True])
def test_shadow_drafts_come_from_true_windows_and_meet_the_true_tokens(path, monkeypatch, is_slow):
    recording, events = Recording("shadow"), []

    def late_event(device):
        """Stands for a card on which a copy ends two passes after it was queued."""
        number = len(events)
        events.append(SimpleNamespace(query=lambda: len(events) > number + 2))
        events[-1].synchronize = lambda: waits.append(not events[number].query() and proposer.asker._running)
        return events[-1]

    waits = []
    if is_slow:
        monkeypatch.setattr(rows, "_mark_stream", late_event)
    with serving(shadow=str(path), log_token_ids=True) as proposer:
        expected = play_all(proposer, recording, count=0)
        assert not any(waits)
    rounds = read_log(path, "round")
    assert len(rounds) == len(expected) - len(recording.sequences) > 50  # a last token has no round
    for line in rounds:
        name, position = name_of(line["request"]), line["position"]
        assert line["drafts"] == expected[name, position]
        assert line["tokens"] == recording.sequences[name][position + 1 :][:BLOCK].tolist()
    check_ends(path, recording)


@pytest.mark.parametrize(("mode", "option"), [("shadow", "shadow"), ("async", "log")])
def test_once_vllm_is_idle_the_log_is_whole_without_a_shutdown(path, monkeypatch, mode, option):
    monkeypatch.setattr("dspark.engines.log.file._WRITE_EVERY_SECONDS", 3600)
    still_copying = SimpleNamespace(query=lambda: False, synchronize=lambda: None)
    monkeypatch.setattr(rows, "_mark_stream", lambda device: still_copying)
    recording = Recording(mode)
    passes = recording.passes("primes")
    [request_id] = {each for record in passes for each in record["req_ids"] if name_of(each) == "primes"}
    with serving(**{option: str(path)}) as proposer:
        proposer.add(new_request(request_id, 1000))
        for record in passes:
            play(proposer, record)
        proposer.finish({each for record in passes for each in record["req_ids"]})
        wait_until(lambda: path.exists() and path.read_text().count('"end"') == 2)
        written = path.read_text()
    assert path.read_text() == written
    assert len(read_log(path, "round")) > 10


def test_where_vllm_insists_on_verify_rows_accepted_padding_is_a_position_too(path):
    recording = Recording()  # live, so its accepted drafts stand in for accepted padding
    with serving(shadow=str(path), log_token_ids=True) as proposer:
        expected = play_all(proposer, recording, count=1)
    rounds = {(name_of(line["request"]), line["position"]): line for line in read_log(path, "round")}
    for name, tokens in recording.sequences.items():
        first = min(position for owner, position in expected if owner == name)
        assert [position for owner, position in rounds if owner == name] == list(
            range(first, len(tokens) - 1)
        )
    assert all(line["drafts"] == expected[key] for key, line in rounds.items() if key in expected)
    assert any(PADDING in line["tokens"] for line in rounds.values())


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_the_live_log_has_each_verify_pass_up_to_the_texts_end(path, mode):
    recording = Recording(mode)
    with serving(log=str(path), log_token_ids=True) as proposer:
        expected = play_all(proposer, recording)
    for name, tokens in recording.sequences.items():
        rounds = [line for line in read_log(path, "round") if name_of(line["request"]) == name]
        anchors = sorted(
            position for owner, position in expected if owner == name and position < len(tokens) - 1
        )
        assert [line["position"] for line in rounds] == anchors
        for line, following in zip(rounds, [*anchors[1:], None], strict=True):
            assert line["drafts"] == expected[name, line["position"]]
            assert len(line["margins"]) == BLOCK >= line["offered"] >= line["accepted"]
            assert line["position"] + line["accepted"] < len(tokens)
            assert following in (None, line["position"] + line["accepted"] + 1)
    check_ends(path, recording)


@pytest.mark.parametrize(("mode", "option"), [("shadow", "shadow"), ("async", "log")])
@pytest.mark.parametrize("is_up", [True, False])
def test_a_stop_token_ends_the_log_though_vllm_decodes_on(path, monkeypatch, mode, option, is_up):
    monkeypatch.setattr("dspark.engines.connection.HANDSHAKE_SECONDS", 0.01 + 60 * is_up)
    passes = Recording(mode).passes("primes")
    row, record = next(
        (row, record)
        for record in passes[6:]
        for row, request_id in enumerate(record["req_ids"])
        if name_of(request_id) == "primes"
    )
    record["last_sampled"][record["idx_mapping"][row]] = [999]
    with ThreadSidecar(FakeDrafter()) as sidecar, ipc_endpoint() as nowhere:
        endpoint, timeout = (sidecar.endpoint, 60) if is_up else (nowhere, 0.01)
        proposer = proposer_for(endpoint, timeout=timeout, **{option: str(path)})
        proposer.add(new_request(record["req_ids"][row], 1000, [999], temperature=0.5))
        for each in passes:
            play(proposer, each)
        proposer.close()
    stop = record["seq_lens"][row] - record["num_rejected"][row]
    *rounds, end = (line for line in read_log(path) if line.get("request") == record["req_ids"][row])
    assert columns([end], "type", "position", "reason") == [("end", stop, "stop")]
    assert set(columns(rounds, "status", "temperature")) == {("ok" if is_up else "unavailable", 0.5)}
    assert rounds[-1]["position"] < stop


def test_the_live_log_follows_a_sidecar_that_comes_back_calibrated(path, tmp_path):
    drafter, recording = FakeDrafter(slots=16), Recording()
    (tmp_path / "fit").write_text(json.dumps(Calibration(drafter.info.identity, (2,), (-1,)).to_json()))
    with ipc_endpoint() as endpoint, ThreadSidecar(drafter, endpoint) as sidecar:
        proposer = proposer_for(endpoint, log=str(path))
        sidecar.options["calibration"] = tmp_path / "fit"
        sidecar.restart()
        play_all(proposer, recording)
        proposer.close()
    assert [line["calibration"] for line in read_log(path, "run")] == [None, None, [2]]


def test_confidences_reach_vllm_and_rows_are_split_as_the_device_says():
    """Adaptive verification tells the host only how many rows the verifying requests have in all."""
    recording, drafter, confidences = Recording(), FakeDrafter(slots=16), torch.full((3, BLOCK), torch.nan)
    moved = 0
    with serving(drafter, confidences=confidences) as proposer:
        for record in recording.events:
            if "finished" in record or name_of(record["req_ids"][0]) not in recording.sequences:
                play(proposer, record)
                continue
            target = replay_pass(record, LAYERS, HIDDEN)
            if all((record["num_draft_tokens_per_req"] or [0])[:2]) and len(record["req_ids"]) > 1:
                target.batch.query_start_loc_np[1] += 1
                moved += 1
            for row, ids in enumerate(proposer.propose(target).tolist()):
                if expected := recording.expected(record, row):
                    assert ids == expected
                    # The fake drafter makes a draft and its confidence from one number.
                    assert ((confidences[row] * 65536).long() % 1000).tolist() == ids
                elif expected is not None:
                    assert not confidences[row].any()
    assert moved > 5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shadow": True}, "shadow in speculator_options must be the path"),
        ({"log": ""}, "log in speculator_options must be the path"),
        ({"shadow": "a", "log": "b"}, "not both"),
        ({"shadow": "a", "lookup": True}, "shadow or lookup, not both"),
        ({"log_token_ids": True}, "needs shadow or log"),
        ({"log": "a", "log_token_ids": "false"}, "true or false"),
        ({"resend_bytes": "1GB"}, "whole number of bytes"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        Options.parse(options)


@pytest.mark.parametrize("mode", ["sync", "async", "shadow"])
def test_a_trace_holds_each_text_with_its_true_rows(path, mode):
    """The recorded runs have chunked prompts, a prefix hit, preemption and drafts past a text's end."""
    recording, seen = Recording(mode), set()
    options = {"shadow": str(path), "num_drafts": 1} if mode == "shadow" else {}
    with serving(record=str(path.with_name("trace")), **options) as proposer:
        for record in recording.events:
            for row, request_id in enumerate(record.get("req_ids", ())):
                if (name := name_of(request_id)) in recording.sequences and request_id not in seen:
                    seen.add(request_id)
                    tokens, hit = recording.sequences[name], recording.first_position[name]
                    prompt = tokens[: record["prefill_len_np"][row]].tolist()
                    fields = {"prefill_token_ids": prompt, "num_computed_tokens": hit}
                    proposer.add(new_request(request_id, len(tokens) - 1, **fields))
            play(proposer, record, **({"count": 0} if options else {}))
            for row, request_id in enumerate(record.get("req_ids", ())):
                if not options and request_id in seen:
                    offer_what_vllm_verified(proposer, recording, record, row)
    with TraceReader(path.with_name("trace")) as trace:
        texts = list(trace.texts())
        for text in texts:
            positions = range(text.start, len(text.tokens) - 1)
            rows = trace.rows(text, positions.start, positions.stop, [0, 1]).view(np.float32)
            true = [made_up_tap(text.tokens[positions], positions, layer, HIDDEN) for layer in LAYERS]
            assert np.array_equal(rows, np.hstack(true))
    assert sorted(text.tokens.tolist() for text in texts) == sorted(map(list, recording.sequences.values()))


def offer_what_vllm_verified(proposer, recording, record, row):
    """The recorded acceptances were of another drafter's drafts, which were the text's own tokens."""
    request_id, stop = record["req_ids"][row], record["seq_lens"][row] - record["num_rejected"][row]
    ahead = recording.sequences[name_of(request_id)][stop + 1 : stop + 1 + BLOCK]
    proposer.asker._requests[request_id].offered = ahead.tolist()
