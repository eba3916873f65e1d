"""Sampled drafts, from a real drafter over the wire to the engine's verifier."""

import math

import pytest

from dspark.client import Client, DraftSampling, Step
from dspark.drafter import Drafter
from dspark.engines.transformers import Engine, Sampling
from dspark.engines.transformers import sampling as sampling_module
from support.checkpoints import write_tiny_checkpoint
from support.drafting import feed, random_taps
from support.sidecar import PATIENCE, ThreadSidecar
from support.targets import tiny_target
from support.wire import RawClient, Relay, entry

SETTINGS = {"temperature": 0.9, "seed": 2**63 - 1, "top_k": 6}
TAPS = random_taps(9)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return write_tiny_checkpoint(tmp_path_factory.mktemp("tiny"), vocab_size=32)


@pytest.fixture(scope="module")
def sidecar(checkpoint):
    drafter = Drafter.load(checkpoint, kv_format="none")
    drafter.capture(batch_sizes=(2,), depths=(5,), sampled=True)
    with ThreadSidecar(drafter) as running:
        yield running


def sampled_step(name="sampled"):
    return Step(name, TAPS, 0, 7, sampling=DraftSampling(**SETTINGS))


def test_the_wire_gives_what_the_drafter_drew(checkpoint, sidecar):
    local = Drafter.load(checkpoint, kv_format="none")
    feed(local, 0, TAPS)
    expected = local.draft([0], [7], [8], n_out=3, sampling=[DraftSampling(**SETTINGS)])
    with Client(sidecar.endpoint, PATIENCE) as client:
        sampled, greedy = client.step([sampled_step(), Step("greedy", TAPS, 0, 7)], n_out=3)
    assert sampled.ids == expected.ids[0].tolist()
    assert sampled.candidate_ids == expected.candidate_ids[0, :, :6].tolist()
    for got, chances in zip(
        sampled.candidate_probabilities, expected.candidate_probabilities[0], strict=True
    ):
        assert got == pytest.approx(chances[:6].tolist(), abs=1e-5)
    assert (greedy.ids, greedy.candidate_ids) == (local.draft([0], [7], [8], n_out=3).ids[0].tolist(), [])


def test_margins_and_a_sampling_batch_mate_change_no_bit_of_a_greedy_draft(sidecar):
    with Client(sidecar.endpoint, PATIENCE) as client:
        [alone] = client.step([Step("a", TAPS, 0, 7)], margins=True)
        [bare] = client.step([Step("b", TAPS, 0, 7)], margins=False)
        [beside, _] = client.step([Step("c", TAPS, 0, 7), sampled_step()])
    assert (bare.ids, bare.confidences, bare.margins) == (alone.ids, alone.confidences, [])
    assert beside == alone


@pytest.mark.parametrize(
    ("change", "status"),
    [
        ({"temperature": math.nan}, "out_of_range"),
        ({"temperature": -1}, "out_of_range"),
        ({"seed": 2**63}, "out_of_range"),
        ({"top_k": 33}, "out_of_range"),
        ({"seed": None}, "malformed"),
        ({"temperature": "1"}, "malformed"),
    ],
)
def test_bad_settings_are_refused_by_both_sides(sidecar, change, status):
    with RawClient(sidecar.endpoint) as raw:
        raw.send_step(entry("a", TAPS.numpy(), 0, 7, open=True, **SETTINGS | change))
        reply = raw.receive()
    assert reply.get("results", [reply])[0]["status"] == status
    with pytest.raises(ValueError, match=next(iter(change))):
        DraftSampling(**SETTINGS | change)


@pytest.mark.parametrize(
    "change",
    [
        {"candidate_ids": None},
        {"candidate_ids": [[0, 1, 2, 3, 4, 32]] * 5},
        {"candidate_probabilities": [[0.5] * 6] * 5},
        {"candidate_probabilities": [[1.0, 0.0, 0.0, 0.0, 0.0, 0.0]] * 5},
        {"candidate_probabilities": [[1.0]]},
    ],
)
def test_drafts_with_unusable_candidates_are_dropped(sidecar, change):
    with Relay(sidecar.endpoint) as relay, Client(relay.endpoint, PATIENCE) as client:
        client.wait_ready()
        relay.on_reply = lambda reply: [reply | {"results": [each | change for each in reply["results"]]}]
        [draft] = client.step([sampled_step()])
    assert (draft.status, draft.ids) == ("bad_reply", [])


def test_the_engine_asks_for_a_depth_that_is_served(checkpoint):
    drafter, model = (
        Drafter.load(checkpoint),
        tiny_target(vocab_size=32, hidden_size=128, num_hidden_layers=4),
    )
    drafter.capture(batch_sizes=(1,), depths=(3,))
    with ThreadSidecar(drafter) as running, Client(running.endpoint, PATIENCE) as client:
        [completion] = Engine(model, client=client).generate([[3, 4]], max_new_tokens=6)
    assert (completion.rounds_without_drafts, len(completion.offered_by_position)) == ({}, 3)


def test_the_engine_verifies_each_draft_against_its_own_candidates(sidecar, monkeypatch):
    verified, verify = [], sampling_module.verify_draft

    def noting(target, draft, source, generator):
        verified.append((draft, source))
        return verify(target, draft, source, generator)

    monkeypatch.setattr(sampling_module, "verify_draft", noting)
    model = tiny_target(vocab_size=32, hidden_size=128, num_hidden_layers=4)
    sampling = Sampling(temperature=8, top_k=20, draft_temperature=4, seed=5)
    with Client(sidecar.endpoint, PATIENCE) as client:
        engine = Engine(model, client=client)
        first, again = (engine.generate([[3, 4]], max_new_tokens=30, sampling=sampling)[0] for _ in range(2))
    assert first.token_ids == again.token_ids
    assert first.accepted_by_position[1] > 0
    assert all(len(s.ids) == 20 and draft in s.ids for draft, s in verified if draft is not None)
