"""Long prompts beside decoding requests, and the memory that the client spends on them."""

import gc
import weakref

import numpy as np
import pytest

from dspark.client import Client, Step, intake
from dspark.client.links.link import Link
from support.fake_drafter import FakeDrafter, Sequence, random_taps
from support.sidecar import PATIENCE, ThreadSidecar, ipc_endpoint
from support.simulation import checked

SIZES = {"width": 1024, "window": 1024}  # 4 KB a row


def kept_bytes(client):
    requests = client._dispatcher._requests.values()
    unwritten = [job for each in requests for job in (*each.early, *each.jobs)]
    chunks = [chunk for job in unwritten for chunk in job.chunks]
    return sum(each.history.kept_bytes for each in requests) + sum(chunk.bits.nbytes for chunk in chunks)


@pytest.mark.parametrize("shared_memory", [False, True])
def test_prompts_that_take_many_deadlines_to_copy_and_send_hold_up_nobody(world, monkeypatch, shared_memory):
    world.host(row_cost=0.0001, slots=8, **SIZES)
    client = world.client(resend_bytes=1 << 20, shared_memory=shared_memory)
    decoding, prompted = ([Sequence(name, **SIZES) for name in names] for names in ("ab", "cde"))
    world.step(client, decoding)
    copy = intake.view_rows
    monkeypatch.setattr(
        intake, "view_rows", lambda taps, *more: world.sleep(len(taps) // 10 / 1000) or copy(taps, *more)
    )
    steps = [each.next(900) for each in prompted] + [each.next() for each in decoding]
    drafts = client.step(steps)
    assert checked(drafts, [each.expected for each in prompted + decoding])[3:] == ["ok"] * 2
    assert max(draft.seconds for draft in drafts[3:]) < 0.05

    buffers = [weakref.ref(step.taps) for step in steps]
    del steps
    gc.collect(0)
    assert all(buffer() is None for buffer in buffers)

    rounds = [world.step(client, prompted + decoding, 1) for _ in range(16)]
    assert rounds[-1] == ["ok"] * 5
    assert all(statuses[3:] == ["ok"] * 2 for statuses in rounds)
    assert {status for statuses in rounds for status in statuses} == {"ok", "catching_up"}
    assert client._dispatcher.links[0].breaker.trips == 0
    assert kept_bytes(client) <= 1 << 20


def test_a_deadline_that_the_client_itself_used_up_is_no_outage(world, monkeypatch):
    world.host()
    client, requests = world.client(), [Sequence("a")]
    world.step(client, requests)
    [link], send = client._dispatcher.links, Link.send_step
    with monkeypatch.context() as patch:
        patch.setattr(Link, "send_step", lambda *arguments: world.sleep(0.06) or send(*arguments))
        assert world.step(client, requests) == ["timeout"]
    assert (world.step(client, requests), link.breaker.trips) == (["ok"], 0)


def test_drafts_wait_only_a_little_for_another_requests_prompt(world):
    world.host(row_cost=0.00002, window=4096, width=1024)
    client = world.client()
    client._dispatcher.links[0].pace.note_piece = lambda *_: None  # pieces stay at 5 ms
    decoding, prompted = (Sequence(name, window=4096, width=1024) for name in "ab")
    started = world.now
    drafts = client.step([decoding.next(), prompted.next(4000)])
    assert ([draft.status for draft in drafts], world.now - started < 0.015) == (["ok", "catching_up"], True)


def test_a_prompt_keeps_its_place_among_its_requests_steps_and_a_late_nan_spoils_it_whole(world):
    world.host(**SIZES)
    client, sequence = world.client(10), Sequence("a", **SIZES)
    steps = [sequence.next(600), sequence.next(2)]
    bad = np.ones((600, 1024), np.float32)
    bad[-1, -1] = np.nan
    drafts = client.step([steps[0], Step("a", bad, 600, 1), steps[1]])
    assert [draft.status for draft in drafts] == ["ok", "bad_taps", "ok"]
    assert drafts[2].ids == sequence.expected[1]


def test_a_generator_may_use_one_buffer_for_every_prompt(world):
    world.host(**SIZES)
    sequences, buffer = [Sequence(name, **SIZES) for name in "ab"], np.empty((600, 1024), np.float32)

    def steps():
        for sequence in sequences:
            buffer[:] = sequence.next(600).taps
            yield Step(sequence.name, buffer, 0, 7)

    assert checked(world.client(10).step(steps()), [each.expected for each in sequences]) == ["ok"] * 2


def test_rows_are_kept_through_a_pause_and_come_under_the_cap_once_the_server_is_lost(world):
    host = world.host(window=4096)
    client, requests = world.client(resend_bytes=10_000), [Sequence(name, window=4096) for name in "abc"]
    host.is_paused = True
    world.step(client, requests[:1], 2000, gap=0.5)
    assert world.step(client, requests[1:], 2000, gap=0.5) == ["unavailable"] * 2
    host.is_paused = False
    assert [world.step(client, requests) for _ in range(4)][-1] == ["ok"] * 3

    host.stop()
    for _ in range(4):
        world.step(client, requests, 2000, gap=2)
    assert kept_bytes(client) <= 10_000


@pytest.mark.parametrize("timeout", [1e-6, PATIENCE], ids=["answered", "pending"])
def test_the_cap_holds_before_the_first_handshake(timeout):
    cap, taps = 4 << 20, random_taps(600, width=1024)
    with ipc_endpoint() as endpoint, Client(endpoint, timeout, resend_bytes=cap) as client:
        short = Sequence("short", **SIZES)
        client.submit([short.next(8)])
        for number in range(12):
            client.submit([Step(f"{number}{name}", taps, 0) for name in "ab"])
            assert kept_bytes(client) <= cap
        with ThreadSidecar(FakeDrafter(slots=32, **SIZES), endpoint):
            client.wait_ready(PATIENCE)
            assert short.step(client, timeout=PATIENCE) == "ok"
            assert client.step([Step("0a", taps[:1], 600, 1)], timeout=PATIENCE)[0].status == "partial"
