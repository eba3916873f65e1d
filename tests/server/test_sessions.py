"""Sharing a server: slots, bad entries and expiry."""

import gc
import logging
import random
import threading
from contextlib import ExitStack
from types import SimpleNamespace

import numpy as np
import pytest

from dspark.client import Limits
from dspark.drafter import Drafter
from dspark.server import DeviceFault, Server
from support.checkpoints import write_tiny_checkpoint
from support.fake_drafter import VOCAB, FakeDrafter, WindowModel, random_taps
from support.sidecar import ANY_PORT, PATIENCE, ThreadSidecar, wait_until
from support.wire import RawClient, entry

TAPS = random_taps(4)


def ids_after(*steps, depth=5):
    model = WindowModel()
    return [model.expect(position, taps, anchor, depth)[1] for taps, position, anchor in steps][-1]


@pytest.fixture
def sidecar():
    with ThreadSidecar(FakeDrafter(max_model_len=100)) as running:
        yield running


@pytest.fixture
def client(sidecar):
    with RawClient(sidecar.endpoint) as connected:
        yield connected


def test_sessions_with_the_same_request_name_do_not_collide(sidecar, client):
    with RawClient(sidecar.endpoint) as other:
        client.step(entry("a", TAPS, 0, open=True))
        assert other.step(entry("a", TAPS, 4))[0]["status"] == "unknown_request"
        other.step(entry("a", -TAPS, 0, open=True))
        other.step(release=["a"])
        assert client.step(entry("a", TAPS, 4, 9))[0]["ids"] == ids_after((TAPS, 0, None), (TAPS, 4, 9))


def test_a_reused_slot_forgets_its_owner_and_refuses_its_messages():
    with ThreadSidecar(FakeDrafter(slots=1)) as sidecar, RawClient(sidecar.endpoint) as client:
        client.step(entry("old", random_taps(12, seed=1), 0, open=True))
        [new, old] = client.step(
            entry("new", TAPS[:2], 5, 9, open=True), entry("old", TAPS, 12, 9), release=["old"]
        )
        assert (new["status"], new["ids"]) == ("partial", ids_after((TAPS[:2], 5, 9)))
        assert old["status"] == "unknown_request"


@pytest.mark.parametrize(
    ("bad", "status"),
    [
        (entry("a", TAPS * np.nan, 4, 1), "bad_taps"),
        (entry("a", np.where(TAPS > 1, -np.inf, TAPS), 0, 1, open=True), "bad_taps"),
        (entry("a", np.full((1, 8), 0x7F80, "<u2"), 4, 1, dtype="bfloat16"), "bad_taps"),
        (entry("a", np.full((1, 8), -np.inf, "<f2"), 4, 1, dtype="float16"), "bad_taps"),
        (entry("a", TAPS, 4, 1, dtype="float64"), "bad_taps"),
        (entry("a", TAPS, 4, 1, rows=3), "bad_taps"),
        (entry("a", TAPS, 4, 1, rows=-4), "out_of_range"),
        (entry("a", TAPS, 4, 1, rows=2**63), "out_of_range"),
        (entry("a", TAPS, 4, VOCAB), "out_of_range"),
        (entry("a", TAPS, 4, -1), "out_of_range"),
        (entry("a", TAPS, -1, 1), "out_of_range"),
        (entry("a", TAPS, 96, 1), "out_of_range"),
        (entry("a", TAPS, 97), "out_of_range"),
        (entry("a", TAPS, 2**64 - 1), "out_of_range"),
    ],
)
def test_a_bad_entry_fails_alone_and_leaves_its_window(client, bad, status):
    client.step(entry("a", TAPS, 0, open=True))
    failed, mate = client.step(bad, entry("b", TAPS, 95, 2, open=True))
    assert failed.keys() == {"status", "detail"}
    assert (failed["status"], mate["ids"]) == (status, ids_after((TAPS, 95, 2)))
    assert client.step(entry("a", TAPS[:0], 4, 3))[0]["ids"] == ids_after((TAPS, 0, 3))


def test_non_finite_output_fails_alone(sidecar, client):
    sidecar.drafter.nan_anchor = 13
    failed, mate = client.step(entry("a", TAPS, 0, 13, open=True), entry("b", TAPS, 0, 2, open=True))
    assert (failed["status"], failed["held"], "ids" in failed) == ("non_finite", [0, 4], False)
    assert mate["ids"] == ids_after((TAPS, 0, 2))


@pytest.mark.parametrize("lengths", [{"depth": 3}, {"depth": 4, "n_out": 5}, {"n_out": 2**63}])
def test_an_unserved_depth_keeps_the_rows(client, lengths):
    [result] = client.step(entry("a", TAPS, 0, 1, open=True), **lengths)
    assert (result["status"], result["held"]) == ("unsupported_depth", [0, 4])
    assert client.step(entry("a", TAPS[:0], 4, 1))[0]["ids"] == ids_after((TAPS, 0, 1))


def test_entries_of_one_request_run_in_order(client):
    steps = [(random_taps(40), 0, 1), (TAPS, 40, 2), (-TAPS, 42, 3)]
    results = client.step(*(entry("a", *step, open=not step[1]) for step in steps))
    assert [result["ids"] for result in results] == [ids_after(*steps[:count]) for count in (1, 2, 3)]


def wander(seed, count, window, width):
    """Seeded appends, rewinds, gaps and reopenings, some empty, with the window that each leaves."""
    rng, model, stop = random.Random(seed), WindowModel(window), 0
    for number in range(count):
        position = max(0, stop + rng.choice([0, 0, 0, 1, 2, -1, -3, -window]))
        taps = random_taps(rng.choice([0, 0, 1, 3, window + 2]), number, width)
        if opens := not number or rng.random() < 0.05:
            model.rows = {}
        expected, stop = model.expect(position, taps, 1), position + len(taps)
        yield entry("a", taps, position, 1, open=opens), expected, model.rows, stop


def test_windows_follow_the_model():
    with ThreadSidecar(FakeDrafter()) as sidecar, RawClient(sidecar.endpoint) as client:
        for step, expected, rows, stop in wander(0, 400, 16, 8):
            [result] = client.step(step)
            assert (result["status"], result["ids"]) == expected
            assert result["held"] == [stop - len(rows), stop]


def test_a_real_drafter_sees_exactly_the_models_window(tmp_path):
    served, fresh = (Drafter.load(write_tiny_checkpoint(tmp_path / name), kv_format="none") for name in "ab")
    with ThreadSidecar(served) as sidecar, RawClient(sidecar.endpoint) as client:
        for step, _, rows, stop in wander(1, 25, served.info.window, served.info.tap_width):
            fresh.reset_slots([0])
            if rows:
                fresh.insert([0] * len(rows), list(rows), np.stack(list(rows.values())))
            expected = fresh.draft([0], [1], [stop - 1])
            assert client.step(step)[0]["margins"][0] == pytest.approx(
                expected.margins[0, 0].item(), abs=1e-3
            )


def test_formats_mix_in_one_batch_unrounded(client):
    half = TAPS.astype("<f2")
    results = client.step(
        entry("a", half, 0, 1, dtype="float16", open=True), entry("b", TAPS, 0, 1, open=True)
    )
    assert [result["ids"] for result in results] == [ids_after((half, 0, 1)), ids_after((TAPS, 0, 1))]


def test_idle_slots_and_sessions_expire():
    with (
        ThreadSidecar(FakeDrafter(slots=1), idle_timeout=1.0) as sidecar,
        RawClient(sidecar.endpoint) as client,
    ):
        client.step(entry("a", TAPS, 0, open=True))
        wait_until(lambda: client.stats()["sessions"] == 0, pause=0.05)
        assert (client.stats()["slots_used"], client.stats()["expired_requests"]) == (0, 1)
        assert client.call("step")["status"] == "unknown_session"


def test_a_dead_engines_slots_go_to_those_who_need_them_and_a_quiet_ones_do_not():
    with (
        ThreadSidecar(FakeDrafter(slots=3), idle_timeout=3000) as sidecar,
        RawClient(sidecar.endpoint) as quiet,
        RawClient(sidecar.endpoint) as needy,
    ):

        def opens(name):
            return needy.step(entry(name, TAPS, 0, open=True))[0]["status"] == "ok"

        quiet.step(entry("a", TAPS, 0, open=True))
        with RawClient(sidecar.endpoint) as dying:
            dying.step(*(entry(name, TAPS, 0, open=True) for name in "ab"))
            assert not opens("a")
        wait_until(lambda: opens("a"))
        assert [opens("b"), opens("c")] == [True, False]
        sidecar.server._sessions.by_token[quiet.session].used_at -= 1001  # as if it were frozen
        assert opens("c")
        assert needy.stats()["reclaimed_requests"] == 3


def test_a_dead_engines_requests_go_when_pages_are_short_though_slots_are_free():
    drafter = FakeDrafter(slots=8)
    with ThreadSidecar(drafter, idle_timeout=3000) as sidecar, RawClient(sidecar.endpoint) as needy:

        def reclaimed(name):
            needy.step(entry(name, TAPS, 0, open=True))
            return needy.stats()["reclaimed_requests"]

        with RawClient(sidecar.endpoint) as dying:
            dying.step(*(entry(name, TAPS, 0, open=True) for name in "ab"))
        wait_until(lambda: sidecar.server._sessions.by_token[dying.session].peer.has_gone)
        assert reclaimed("a") == 0
        drafter.pages = SimpleNamespace(free=1, total=4)
        assert reclaimed("b") == 2


def test_at_the_session_limit_only_empty_sessions_make_room():
    with ThreadSidecar(FakeDrafter(), limits=Limits(max_sessions=2)) as sidecar, ExitStack() as stack:
        working, idle = (stack.enter_context(RawClient(sidecar.endpoint)) for _ in range(2))
        working.step(entry("a", TAPS, 0, open=True))
        late = stack.enter_context(RawClient(sidecar.endpoint))
        late.step(entry("a", TAPS, 0, open=True))
        assert idle.call("step")["status"] == "unknown_session"
        assert idle.call("hello")["status"] == "busy"
        assert working.step(entry("a", TAPS, 4))[0]["held"] == [0, 8]


def test_a_refusal_by_the_drafter_closes_the_request_and_nothing_else(sidecar, client):
    client.step(entry("other", TAPS, 0, open=True))
    sidecar.drafter.before_draft = lambda slots: int("not a number")
    assert client.step(entry("a", TAPS, 0, 1, open=True))[0]["status"] == "failed"
    sidecar.drafter.before_draft = lambda slots: None
    closed, other = client.step(entry("a", TAPS, 4, 1), entry("other", TAPS[:0], 4, 1))
    assert (closed["status"], other["ids"]) == ("unknown_request", ids_after((TAPS, 0, 1)))


def test_a_device_fault_ends_the_server(sidecar, client):
    faulted = threading.Event()
    sidecar.drafter.before_draft = lambda slots: faulted.set() or 1 / 0
    client.send_step(entry("a", TAPS, 0, 1, open=True))
    assert faulted.wait(PATIENCE)
    with pytest.raises(DeviceFault, match="ZeroDivisionError"):
        sidecar.stop()


def test_request_names_stay_text_in_logs(client, caplog):
    caplog.set_level(logging.DEBUG, "dspark.server")
    client.step(entry("a\nERROR forged \x1b[31m%s", TAPS, 0, open=True))
    [message] = [message for message in caplog.messages if "forged" in message]
    assert message.isprintable()


def test_a_server_can_be_closed_from_another_thread_or_forgotten():
    with Server(FakeDrafter(), ANY_PORT) as server, RawClient(server.endpoint, hello=False) as client:
        thread = threading.Thread(target=server.serve_forever)
        thread.start()
        client.hello()
    thread.join(PATIENCE)
    assert not thread.is_alive()

    cycle = [Server(FakeDrafter(), server.endpoint)]
    cycle.append(cycle)
    del cycle
    gc.collect()
    Server(FakeDrafter(), server.endpoint).close()
