"""The client against servers and links that fail."""

import threading
import time

import pytest

from dspark.client import Client, Step
from dspark.client.links.breaker import Breaker
from support.fake_drafter import FakeDrafter, Sequence, random_taps
from support.sidecar import PATIENCE, ThreadSidecar, wait_until
from support.wire import SlowLink

BRIEF = 0.02


def recovers(sequence, client):
    return wait_until(lambda: sequence.step(client, 1) == "ok")


def test_taps_from_before_the_first_handshake_are_not_lost(sidecar):
    sidecar.stop()
    with Client(sidecar.endpoint, BRIEF) as client:
        sequence = Sequence("a")
        assert [sequence.step(client, rows) for rows in (40, 3)] == ["timeout", "unavailable"]
        client.step(
            [Step("a", random_taps(2) * float("nan"), 43, 1), Step("a", random_taps(2, width=9), 43, 1)]
        )
        assert client.info is None
        with pytest.raises(TimeoutError, match=sidecar.endpoint):
            client.wait_ready(BRIEF)
        sidecar.start()
        client.wait_ready(PATIENCE)
        assert sequence.step(client, 1, timeout=PATIENCE) == "ok"


def test_an_outage_costs_one_deadline(client, relay):
    sequence = Sequence("a")
    sequence.step(client, 20)
    relay.on_reply = lambda reply: []
    assert sequence.step(client, timeout=BRIEF) == "timeout"
    started = time.monotonic()
    assert {sequence.step(client) for _ in range(50)} == {"unavailable"}
    assert time.monotonic() - started < PATIENCE, "a call waited although the breaker was open"
    relay.on_reply = lambda reply: [reply]
    assert recovers(sequence, client)
    assert len(relay.entries()) <= 4, "steps were queued for a silent server"


def test_an_outage_that_meets_a_large_prompt_costs_one_deadline_too(monkeypatch):
    sizes = {"width": 7680, "window": 128}
    with ThreadSidecar(FakeDrafter(**sizes)) as sidecar, Client(sidecar.endpoint, BRIEF) as client:
        client.wait_ready(PATIENCE)
        sidecar.stop()
        sequence = Sequence("a", **sizes)
        sequence.step(client, 128)
        with monkeypatch.context() as patch:
            patch.setattr(client._dispatcher, "wait", lambda until: pytest.fail("a second call waited"))
            statuses = {each.step(client) for each in (sequence, Sequence("b", **sizes), sequence)}
        assert statuses <= {"catching_up", "unavailable"}
        sidecar.start()
        assert recovers(sequence, client)


def test_a_step_behind_a_more_patient_one_keeps_its_own_deadline_and_its_rows(client, relay):
    sequence = Sequence("a")
    sequence.step(client)
    relay.on_reply = lambda reply: []
    patient = client.submit([sequence.next()], timeout=2.0)
    assert sequence.step(client, timeout=BRIEF) == "timeout"
    assert not patient.done()
    patient.collect()
    relay.on_reply = lambda reply: [reply]
    assert recovers(sequence, client)
    assert client.counts["timeout"] == 2


def test_a_reply_that_came_while_taps_were_copied_counts(client, relay):
    first, second = Sequence("a"), Sequence("b")
    first.step(client)
    copying = threading.Event()
    relay.on_reply = lambda reply: [reply] if copying.wait(PATIENCE) else []
    pending = client.submit([first.next()], timeout=BRIEF)

    def slow_steps():
        copying.set()
        assert client._dispatcher.links[0].socket.poll(1000 * PATIENCE)
        time.sleep(BRIEF)
        yield second.next()

    assert client.step(slow_steps())[0].status == pending.collect()[0].status == "ok"


def test_closing_after_a_timeout_still_frees_the_slots(client, relay):
    relay.on_reply = lambda reply: [reply] if "session" in reply else []
    client.wait_ready(PATIENCE)
    assert Sequence("a").step(client, timeout=BRIEF) == "timeout"
    client.close()
    assert wait_until(lambda: relay.seen[-1]["op"] == "bye")


def test_a_late_reply_is_not_taken_for_the_next_step(client, relay):
    sequence, held = Sequence("a"), []
    sequence.step(client, 20)
    relay.on_reply = lambda reply: held.append(reply) or []
    assert sequence.step(client, timeout=BRIEF) == "timeout"
    wait_until(lambda: held)
    relay.on_reply = lambda reply: [*held, reply, reply]
    assert recovers(sequence, client)


def test_a_reply_that_came_before_collect_counts(client, relay):
    sequence = Sequence("a")
    sequence.step(client)
    pending = client.submit([sequence.next()], timeout=1.0)
    assert client._dispatcher.links[0].socket.poll(1000 * PATIENCE)
    pending._call.deadline -= 2
    assert [(draft.status, draft.ids) for draft in pending.collect()] == [sequence.expected]


def test_a_restart_or_an_expiry_is_mended_within_the_call(client, sidecar):
    sequence = Sequence("a")
    sequence.step(client, 20)
    sidecar.stop()
    sidecar.options["idle_timeout"] = 0.5
    sidecar.start(FakeDrafter())
    assert sequence.step(client) == "ok"
    wait_until(lambda: not sidecar.server._sessions.slots.used)
    assert sequence.step(client) == "ok"


def test_no_reply_is_used_unchecked(client, relay):
    nan = float("nan")
    changes = [
        *(
            {"ids": ids}
            for ids in ([1] * 4, [1] * 6, [1000] * 5, [-1] * 5, [1.0] * 5, [True] * 5, "12345", None)
        ),
        *({"confidences": values} for values in ([nan] * 5, [1.5] * 5, [0.5] * 4, None)),
        *({"margins": values} for values in ([-1.0] * 5, [nan] * 5, [float("inf")] * 5, [])),
        *({"held": held} for held in (None, [0, 1], [1], "ab", [0, 2**64 - 1])),
        {"status": 1},
    ]
    forgeries = [
        lambda reply, change=change: {**reply, "results": [reply["results"][0] | change]}
        for change in changes
    ]
    forgeries += [
        lambda reply, results=results: {**reply, "results": results} for results in (None, [], [1], [{}] * 2)
    ]
    forgeries += [lambda reply: {**reply, "status": "partial"}]
    sequence = Sequence("a")
    for forge in forgeries:
        assert sequence.step(client) == "ok"
        relay.on_reply = lambda reply, forge=forge: [forge(reply)]
        assert sequence.step(client) == "bad_reply"
        relay.on_reply = lambda reply: [
            b"",
            b"\xc1",
            b"\x81\xa1x" + b"\x91" * 99_999,
            [],
            {"id": [], "status": "ok"},
            {**reply, "later": {}},
        ]


@pytest.mark.parametrize("status", ["invented_later", "timeout"])
def test_a_status_that_servers_do_not_send_is_a_failure(client, relay, status):
    sequence = Sequence("a")
    sequence.step(client)
    relay.on_reply = lambda reply: [{**reply, "results": [reply["results"][0] | {"status": status}]}]
    assert sequence.step(client) == "failed"


@pytest.mark.parametrize(
    ("change", "status"),
    [
        (lambda reply: {**reply, "v": 2}, "unsupported_version"),
        (lambda reply: {**reply, "session": None}, "bad_reply"),
        (lambda reply: {**reply, "info": reply["info"] | {"window": 0}}, "bad_reply"),
        (lambda reply: {**reply, "info": reply["info"] | {"limits": {}}}, "bad_reply"),
        (lambda reply: {**reply, "info": reply["info"] | {"tap_layers": []}}, "bad_reply"),
        (lambda reply: {**reply, "session": "text"}, "bad_reply"),
    ],
)
def test_a_bad_handshake_is_a_status(client, relay, change, status):
    relay.on_reply = lambda reply: [change(reply)]
    assert Sequence("a").step(client) == status
    assert client.info is None


def test_nil_in_the_handshake_means_the_default(client, relay):
    nils = {"first_draft_row": None, "window_is_limit": None}
    relay.on_reply = lambda reply: [{**reply, "info": reply["info"] | nils}]
    assert (client.info.first_draft_row, client.info.window_is_limit) == (0, False)


def test_a_bad_result_spoils_no_other(client, relay):
    client.wait_ready(PATIENCE)
    relay.on_reply = lambda reply: [{**reply, "results": [{"status": "ok", "ids": "x"}, reply["results"][1]]}]
    drafts = client.step([Sequence(name).next() for name in "ab"])
    assert [draft.status for draft in drafts] == ["bad_reply", "ok"]


def test_a_window_that_outlasts_the_deadline_gets_across_a_slow_link():
    """V4.1's 3.9 MB, at 100 Mbit/s."""
    sizes = {"width": 7680, "window": 128}
    with (
        ThreadSidecar(FakeDrafter(**sizes)) as sidecar,
        SlowLink(sidecar.endpoint, 12.5e6) as link,
        Client(link.endpoint, 0.2, shared_memory=False) as client,
    ):
        client.wait_ready(PATIENCE)
        sequence = Sequence("a", **sizes)
        assert sequence.step(client, 130) != "ok"
        assert recovers(sequence, client)


def test_a_server_that_is_always_late_is_rested_for_longer_each_time():
    breaker, rests = Breaker(), []
    for _ in range(8):
        breaker.trip(0.0, too_slow=True)
        rests.append(breaker.resume_at)
    assert rests == [0, 0.05, 0.1, 0.2, 0.4, 0.8, 1, 1]
    breaker.answered_in_time()
    breaker.trip(0.0, too_slow=True)
    assert breaker.resume_at == 0


def test_requests_are_balanced_stay_put_and_leave_a_dead_replica():
    with (
        ThreadSidecar(FakeDrafter(slots=6)) as first,
        ThreadSidecar(FakeDrafter(slots=6)) as second,
        Client([first.endpoint, second.endpoint], PATIENCE) as client,
    ):
        wait_until(lambda: client.wait_ready() and all(link.session for link in client._dispatcher.links))
        sequences = [Sequence(name) for name in "abcdef"]
        assert {sequence.step(client, 5) for sequence in sequences * 3} == {"ok"}
        assert first.drafter.rows_inserted == second.drafter.rows_inserted == 45
        first.stop()
        client.step([sequence.next() for sequence in sequences], timeout=BRIEF)
        assert all(recovers(sequence, client) for sequence in sequences)
        assert Sequence("g").step(client) == "full"
        first.start()
        assert recovers(Sequence("h"), client)
