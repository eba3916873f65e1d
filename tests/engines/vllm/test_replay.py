"""The plugin on inputs recorded from vLLM. The fake drafter hashes its window, so any wrong row shows."""

import logging
import re
from dataclasses import replace

import pytest
import torch
from torch.overrides import TorchFunctionMode

from dspark.client import Draft, Status
from dspark.engines.connection import Outages
from dspark.engines.tally import Tally
from dspark.engines.vllm.proposer import PADDING
from dspark.engines.vllm.rows import RowFetcher
from support.fake_drafter import BLOCK, VOCAB, WIDTH, WINDOW, FakeDrafter
from support.sidecar import ThreadSidecar, ipc_endpoint, wait_until
from support.vllm_passes import replay_pass
from support.vllm_replay import HIDDEN, LAYERS, Recording, name_of, new_request, play, proposer_for
from support.vllm_server import scrape, total

NO_DRAFTS = [PADDING] * BLOCK


@pytest.fixture(scope="module")
def recording():
    return Recording()


@pytest.fixture
def serve():
    """Starts a sidecar and a proposer for it."""
    opened = []

    def start(drafter=None, **options):
        sidecar = ThreadSidecar(drafter or FakeDrafter(), endpoint)
        proposer = proposer_for(endpoint, **options)
        opened.extend([proposer.close, sidecar.stop])
        return sidecar, proposer

    with ipc_endpoint() as endpoint:
        yield start
        for close in opened:
            close()


def check_run(recording, proposer, *, window=WINDOW, layers=LAYERS, **tensors):
    checked = 0
    for record in recording.events:
        for row, ids in enumerate(play(proposer, record, **tensors) or ()):
            is_real = not record["dummy_run"] and name_of(record["req_ids"][row]) in recording.sequences
            expected = recording.expected(record, row, window=window, layers=layers) if is_real else []
            if expected is not None:
                assert ids == (expected or NO_DRAFTS), (record["req_ids"][row], record["positions"])
                checked += bool(expected)
    assert checked > 50


@pytest.mark.parametrize("mode", ["sync", "async"])
@pytest.mark.parametrize("window", [3, 40])  # shorter than a block, and longer than a chunk
def test_every_draft_comes_from_the_requests_true_window(serve, mode, window):
    # With three slots, one that a finished request kept would leave another without drafts.
    _, proposer = serve(FakeDrafter(window=window, slots=3))
    check_run(Recording(mode), proposer, window=window)
    assert proposer.asker.tally.rounds.keys() == ({"ok", "partial"} if window == 40 else {"ok"})


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_bfloat16_graph_padding_and_the_drafters_own_layer_order(serve, recording, device):
    drafter = FakeDrafter()
    drafter.info.tap_layers = (2, 1)
    _, proposer = serve(drafter, device=device)
    check_run(recording, proposer, layers=(2, 1), dtype=torch.bfloat16, device=device, padding=3)


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_the_recordings_hold_every_case(mode):
    recording = Recording(mode)
    passes = [record for name in recording.sequences for record in recording.passes(name)]
    assert any(0 in record["num_sampled"] and max(record["num_sampled"]) for record in passes), (
        "mixed batches"
    )
    assert {0, 1, 2, 3} <= {count for record in passes for count in record["num_sampled"]}, "accepted counts"
    assert recording.passes("repeat")[0]["positions"][0] > 0, "a prefix hit"
    prefills = {
        pair for record in passes for pair in zip(record["req_ids"], record["prefill_len_np"], strict=True)
    }
    assert len(prefills) > len(recording.sequences), "a preemption"


class HostCopies(TorchFunctionMode):
    """Sees what would leave a device: the plugin's download is its only `copy_`."""

    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_function__(self, op, types, args=(), kwargs=None):
        assert op.__name__ not in ("item", "cpu", "__int__", "__bool__")
        if op.__name__ == "copy_":
            self.sizes.append(args[1].nbytes)
        return op(*args, **(kwargs or {}))


def test_only_the_prompts_last_window_is_copied_in_one_transfer_a_pass(recording):
    fetcher, copied = RowFetcher(torch.device("cpu")), []
    for record in recording.passes("limit"):
        target = replay_pass(record, LAYERS, HIDDEN)
        with HostCopies() as copies:
            fetcher.fetch(target, [0, 1], WINDOW)
        assert len(copies.sizes) <= 1
        copied.append(sum(size - 40 for size in copies.sizes) // (4 * WIDTH))  # less five int64 values
        if record["num_sampled"][0]:
            break
    assert copied[:2] == [0, 0]
    assert sum(copied) == WINDOW


@pytest.mark.parametrize(
    ("request_id", "dummy_run"), [("r", True), ("_warmup_0_", False), ("_v2_mixed_warmup_decode_", False)]
)
def test_dummy_runs_and_warm_up_never_reach_the_sidecar(serve, recording, request_id, dummy_run):
    sidecar, proposer = serve()
    record = recording.passes("limit")[-1] | {"req_ids": [request_id], "dummy_run": dummy_run}
    assert play(proposer, record) == [NO_DRAFTS]
    assert not sidecar.drafter.rows_inserted
    assert not proposer.asker.tally.rounds


def test_a_model_that_skips_a_layer_is_refused_in_its_dummy_run(serve, recording):
    _, proposer = serve()
    with pytest.raises(ValueError, match=r"each of the layers \[1, 2\]"):
        proposer.propose(replay_pass(recording.passes("limit")[0], [1], HIDDEN), dummy_run=True)


def test_fewer_drafts_are_the_start_of_the_same_block_and_none_still_fills_the_window(serve, recording):
    _, proposer = serve(num_drafts=3)
    for number, record in enumerate(recording.passes("outage")):
        count = (0, 2, None)[number % 3]
        [ids] = play(proposer, record, count=count)
        if (expected := recording.expected(record, 0)) is not None:
            assert ids == (expected[: 3 if count is None else count] + NO_DRAFTS)[:3]


def test_a_sidecar_without_the_trained_depth_is_asked_for_its_longest(serve, recording):
    drafter = FakeDrafter()
    drafter.depths = (BLOCK - 1,)
    _, proposer = serve(drafter, num_drafts=BLOCK - 1)
    record = recording.passes("outage")[3]
    for earlier in recording.passes("outage")[:3]:
        play(proposer, earlier)
    assert play(proposer, record) == [recording.expected(record, 0, depth=BLOCK - 1)]


def test_past_the_drafters_limit_a_request_gives_up_its_slot(serve, recording, caplog):
    _, proposer = serve(FakeDrafter(slots=1, max_model_len=116))
    for record in recording.passes("limit"):
        [ids] = play(proposer, record)
        anchor_position = record["seq_lens"][0] - record["num_rejected"][0]
        assert ids == ((anchor_position < 116 and recording.expected(record, 0)) or NO_DRAFTS)
    for record in recording.passes("outage")[:3]:
        [ids] = play(proposer, record)
    assert ids == recording.expected(record, 0)
    assert proposer.asker.tally.rounds.keys() == {"ok", "out_of_range"}
    assert "--max-model-len of 116" in caplog.text
    assert "sidecar outage" not in caplog.text


def test_an_outage_is_padded_logged_and_left_out_of_acceptance(serve, recording, caplog):
    caplog.set_level(logging.INFO, "dspark.engines")
    sidecar, proposer = serve()
    client, tally = proposer.asker.connection.client, proposer.asker.tally
    first, second, *lost, last = [
        record for record in recording.passes("outage") if record["num_sampled"][0]
    ][:6]
    for record in (recording.passes("outage")[0], first, second):
        play(proposer, record)
    sidecar.stop()
    client.timeout = 0.02
    assert [play(proposer, record) for record in lost] == [[NO_DRAFTS]] * 3
    sidecar.start(FakeDrafter())
    client.timeout = 60
    client.wait_ready(60)
    assert play(proposer, last) == [recording.expected(last, 0)]
    tally.report()
    assert tally.rounds == {"ok": 3, "timeout": 1, "unavailable": 2}
    assert "sidecar outage (timeout" in caplog.text
    assert "s and 3 rounds without drafts" in caplog.text
    length = (second["num_sampled"][0] + lost[0]["num_sampled"][0]) / 2
    assert f"accepted length {length:.2f} over 2 verified blocks" in caplog.text


@pytest.mark.parametrize(("tap_layers", "status"), [((1, 2), "ok"), ((0, 2), "wrong_drafter")])
def test_a_sidecar_that_appears_after_the_worker_is_checked_again(recording, monkeypatch, tap_layers, status):
    monkeypatch.setattr("dspark.engines.connection.HANDSHAKE_SECONDS", 0.01)
    drafter, record = FakeDrafter(window=1), recording.passes("outage")[2]
    drafter.info.tap_layers = tap_layers
    with ipc_endpoint() as endpoint:
        proposer = proposer_for(endpoint, timeout=0.02)
        assert play(proposer, record) == [NO_DRAFTS]
        assert proposer.asker.tally.rounds == {"unavailable": 1}
        with ThreadSidecar(drafter, endpoint):
            wait_until(lambda: play(proposer, record) and proposer.asker.tally.rounds[status])
        proposer.close()
    assert bool(drafter.rows_inserted) == (status == "ok")


@pytest.mark.parametrize("bad_id", [-1, VOCAB])
def test_an_invalid_id_never_reaches_vllm(serve, recording, bad_id):
    class Faulty(FakeDrafter):
        def draft(self, *arguments, **options):
            output = super().draft(*arguments, **options)
            output.ids[:, 1] = bad_id
            return output

    _, proposer = serve(Faulty())
    assert play(proposer, recording.passes("outage")[2]) == [NO_DRAFTS]
    assert proposer.asker.tally.rounds.keys() <= {"bad_reply", "failed", "non_finite"}


def test_a_fault_in_the_plugin_costs_only_the_drafts(serve, recording, caplog):
    _, proposer = serve()
    target = replay_pass(recording.passes("outage")[2], LAYERS, HIDDEN)
    for _ in range(2):
        assert proposer.propose(replace(target, taps=())).tolist() == [NO_DRAFTS]
    assert proposer.asker.tally.rounds == {"failed": 2}
    assert caplog.text.count("Traceback") == 1


def test_a_flapping_sidecar_does_not_flood_the_log(caplog):
    caplog.set_level(logging.INFO, "dspark.engines")
    now = 0.0
    outages = Outages(clock=lambda: now)
    for step in range(2500):
        now = step / 100
        outages.follow([Draft(Status.TIMEOUT if step % 2 else Status.OK)])
    assert caplog.text.count("sidecar outage (") == caplog.text.count("outage over") == 3


def test_a_burst_is_summed_up_whole_with_no_later_step(monkeypatch, caplog):
    caplog.set_level(logging.INFO, "dspark.engines")
    timers, tally = [], Tally()
    monkeypatch.setattr("threading.Timer.start", lambda timer: timers.append(timer))
    for burst in (32, 3):
        for _ in range(burst):
            tally.count_rounds(["ok"])
        timers[-1].function()
    assert len(timers) == 2
    assert [line.partition(";")[0] for line in caplog.messages] == [
        "sidecar rounds: 32 ok",
        "sidecar rounds: 3 ok",
    ]


def test_metrics_count_real_drafts_by_position(serve, recording, caplog):
    caplog.set_level(logging.INFO, "dspark.engines")
    drafter = FakeDrafter()
    _, proposer = serve(drafter, metrics=0)
    passes = [record for record in recording.passes("outage") if record["num_sampled"][0]]
    drafter.nan_anchor = passes[1]["last_sampled"][passes[1]["idx_mapping"][0]][0]
    proposed = [play(proposer, record, count=2)[0] for record in passes]
    accepted = [
        record["num_sampled"][0] - 1 for ids, record in zip(proposed, passes[1:], strict=False) if any(ids)
    ]
    metrics = scrape(re.search(r"metrics are at (\S+)/metrics", caplog.text)[1])
    assert metrics["rounds_total", "non_finite"] == proposed.count(NO_DRAFTS) > 0
    assert total(metrics, "rounds_total") == metrics["wait_seconds_bucket", "+Inf"] == len(passes)
    assert total(metrics, "verified_drafts_total") == 2 * len(accepted)
    for position in range(2):
        assert metrics["accepted_drafts_total", str(position), "drafter"] == sum(
            each > position for each in accepted
        )
    assert metrics["breaker_open", proposer.asker.connection.client.open_breakers.popitem()[0]] == 0


def test_a_target_that_zeroes_early_taps_gives_only_its_true_rows(serve, recording):
    sidecar, proposer = serve(FakeDrafter(window=40), true_rows=8)
    for record in recording.passes("limit"):
        play(proposer, record)
        if record["num_sampled"][0]:
            break
    assert sidecar.drafter.rows_inserted == 8


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_vllm_is_told_exactly_what_each_draft_was_drawn_from(serve, recording, device):
    class Sampling(FakeDrafter):
        def draft(self, slots, anchors, last_positions, depth=None, n_out=None, sampling=None):
            output = super().draft(slots, anchors, last_positions, depth, n_out, sampling)
            if sampling:
                seeds.extend(each.seed for each in sampling)
                output.candidate_probabilities[:] = [0.8, 0.2]
            return output

    logits, temperatures = (
        torch.zeros(3, BLOCK, VOCAB, device=device),
        torch.tensor([0.5, 2, 0.7], device=device),
    )
    seeds, drafter = [], Sampling()
    _, proposer = serve(drafter, logits=logits, temperature_scale=1.0, device=device)
    passes = recording.passes("outage")
    drafter.nan_anchor = passes[3]["last_sampled"][passes[3]["idx_mapping"][0]][0]
    proposer.add(new_request(passes[0]["req_ids"][0], 1000, temperature=0.5))
    for record in passes:
        target = replace(replay_pass(record, LAYERS, HIDDEN, device=device), temperatures=temperatures)
        [ids], [slot] = proposer.propose(target), record["idx_mapping"]
        one_hot = torch.eye(VOCAB, device=device)
        expected = 0.8 * one_hot[ids] + 0.2 * one_hot[ids ^ 1] if ids.any() else one_hot[ids]
        torch.testing.assert_close((logits[slot] / temperatures[slot]).softmax(-1), expected)
    assert proposer.asker.tally.rounds.keys() == {"ok", "non_finite"}
    assert len(set(seeds)) == len(seeds) > 5


@pytest.mark.parametrize(
    ("copied", "expected"), [([7, 8, 9], [7, 8, 9]), ([7, VOCAB, 9], [7, PADDING, PADDING])]
)
def test_lookup_drafts_without_a_sidecar_and_only_from_the_vocabulary(
    recording, monkeypatch, copied, expected
):
    monkeypatch.setattr("dspark.engines.connection.HANDSHAKE_SECONDS", 0.01)
    record = next(record for record in recording.passes("outage") if record["num_sampled"][0])
    [anchor], [length] = record["last_sampled"][record["idx_mapping"][0]], record["seq_lens"]
    prompt = [anchor, *copied] + [anchor ^ 1] * (length - 4)
    with ipc_endpoint() as nowhere:
        proposer = proposer_for(nowhere, timeout=0.01, num_drafts=3, lookup=True)
        proposer.add(new_request(record["req_ids"][0], 1000, prefill_token_ids=prompt))
        assert play(proposer, record) == [expected]
        proposer.close()
