"""The first release and today's code, on either end of the wire."""

import random
from collections import Counter
from types import SimpleNamespace

import pytest

import dspark.client
import dspark.server
from support.fake_drafter import FakeDrafter, Sequence
from support.fuzz import mutated_message
from support.golden import CASES, golden_set, load_case, load_golden
from support.sidecar import PATIENCE, ThreadSidecar, wait_until
from support.wire import RawClient


@pytest.mark.parametrize("name", ["v41-exl3", "qwen3"])
def test_either_client_gets_golden_drafts_from_the_other_server(release, tmp_path, name):
    cases = [load_case(golden_set(name), index) for index in CASES]
    drafter, sampled = load_golden(name, "", tmp_path), []
    for near, far in ((release.client, dspark.server), (dspark.client, release.server)):
        steps = [near.Step(f"{c.index}", c["taps"], int(c["positions"][0]), int(c["anchor"])) for c in cases]
        with (
            ThreadSidecar(drafter, kind=far.Server) as sidecar,
            near.Client(sidecar.endpoint, PATIENCE) as client,
        ):
            for case, draft in zip(cases, client.step(steps), strict=True):
                case.check(draft.ids, draft.confidences, draft.margins)
            steps[0].sampling = near.DraftSampling(temperature=0.8, seed=3, top_k=4)
            [draft] = client.step(steps[:1], n_out=2)
            sampled.append((draft.ids, draft.candidate_ids, draft.candidate_probabilities))
    assert sampled[0] == sampled[1]
    assert [len(ids) for ids in sampled[0][1]] == [4, 4]


def test_a_released_client_is_sent_on_by_a_draining_server_and_never_waited_for(release, monkeypatch):
    monkeypatch.setattr("dspark.server.draining._IDLE_SECONDS", 10 * PATIENCE)

    def step(name):
        given = (sequence := Sequence(name)).next()
        [draft] = client.step([release.client.Step(name, given.taps, given.position, given.anchor)])
        assert (draft.status, draft.ids) == sequence.expected

    with (
        ThreadSidecar(FakeDrafter(), idle_timeout=1e6) as leaving,
        ThreadSidecar(FakeDrafter()) as heir,
        release.client.Client([leaving.endpoint, heir.endpoint], PATIENCE) as client,
    ):
        wait_until(lambda: client.wait_ready() and all(link.session for link in client._dispatcher.links))
        for name in "ab":
            step(name)
        with monkeypatch.context() as patch:
            patch.setattr("dspark.server.draining.Drain.is_over", lambda *_: False)
            leaving.server.drain(10 * PATIENCE)
            for name in "cd":
                step(name)
        assert [each.server._sessions.slots.used for each in (leaving, heir)] == [1, 3]
        assert leaving.server.metrics.rounds["full"]
        wait_until(lambda: leaving.server.metrics.is_stopping)


def without_prose(reply):
    """Or times, or the handshake, which has grown."""
    kept = {name: reply[name] for name in reply.keys() - {"detail", "drafter_seconds", "info"}}
    return kept | {"results": [without_prose(result) for result in reply.get("results", ())]}


@pytest.mark.parametrize("count", [1000, pytest.param(30_000, marks=pytest.mark.slow)])
def test_both_servers_answer_faulty_messages_alike(release, monkeypatch, count):
    for module in ("released.server._sessions", "dspark.server.sessions"):  # the same tokens on both
        monkeypatch.setattr(f"{module}.secrets", SimpleNamespace(token_bytes=random.Random(0).randbytes))
    rng, statuses = random.Random(count), Counter()
    with (
        ThreadSidecar(FakeDrafter(slots=2), kind=release.server.Server, idle_timeout=1e6) as old,
        ThreadSidecar(FakeDrafter(slots=2), idle_timeout=1e6) as new,
        RawClient(old.endpoint) as first,
        RawClient(new.endpoint) as second,
    ):
        for number in range(1, count):
            frames = mutated_message(rng, first)
            for client in (first, second):
                client.socket.send_multipart(frames)
            expected, reply = first.receive(), second.receive()
            if "info" in expected:  # the handshake may gain fields
                reply["info"] = {name: reply["info"][name] for name in expected["info"]}
            assert without_prose(reply) == without_prose(expected), frames
            statuses.update(each["status"] for each in (reply, *reply.get("results", ())))
            if number % 50 == 0:  # a mutated id may have made every later one stale
                for client in (first, second):
                    client.call("bye", id=2**64 - 1)
                    client.hello()
    assert {"ok", "malformed", "too_large", "stale", "bad_taps", "out_of_range", "full"} <= statuses.keys()
