"""dns+tcp://: the replicas follow a name. On a scripted clock, but for the lookups' own thread."""

import json
import sys
import threading
from contextlib import ExitStack

import pytest

from dspark.client import Client
from dspark.protocol.endpoints import parse_endpoint
from dspark.protocol.keys import write_key_pair
from support.commands import run, run_json
from support.fake_drafter import FakeDrafter, Sequence, sequences
from support.sidecar import PATIENCE, ThreadSidecar, wait_until
from support.simulation import POOL, checked


def pool_of(world, count, **sizes):
    hosts = [world.host(**{"slots": 8} | sizes) for _ in range(count)]
    world.list(hosts)
    return hosts, world.client(endpoints=POOL)


def drafts_for(world, client, requests, steps, gap=0.0):
    for _ in range(steps):
        assert set(world.step(client, requests)) == {"ok"}
        world.now += gap


def test_the_replicas_follow_the_name(world):
    [first], client = pool_of(world, 1)
    drafts_for(world, client, requests := sequences(6), 2)
    world.list(hosts := [first, world.host(slots=8), world.host(slots=8)])
    drafts_for(world, client, requests, 20)
    assert [len(host.requests) for host in hosts] == [2, 2, 2]

    kept = first.requests
    world.list(hosts[1:])
    drafts_for(world, client, requests, 5)
    drafts_for(world, client, requests := [*requests, *map(Sequence, "ab")], 5)
    assert first.requests == kept  # it keeps its own, and gets no new one
    drafts_for(world, client, requests, 12, gap=0.5)
    assert [len(host.requests) for host in hosts] == [0, 4, 4]
    assert list(client.open_breakers) == [host.endpoint for host in hosts[1:]]
    assert not first.server._sessions.by_token


def test_a_failed_lookup_keeps_the_replicas_that_answer(world, caplog):
    (living, dying), client = pool_of(world, 2)
    drafts_for(world, client, requests := sequences(4), 2)
    world.list([])
    world.list([])
    dying.stop()
    world.step(client, requests)
    drafts_for(world, client, requests, 8, gap=5)
    assert list(client.open_breakers) == [living.endpoint]
    assert caplog.text.count("has no address") == 1

    dying.start()
    world.list([living, dying])
    drafts_for(world, client, requests, 15)
    assert len(dying.requests) == 2


def test_a_replica_returns_though_its_name_did_just_as_it_was_dropped(world, monkeypatch):
    (_, dying), client = pool_of(world, 2)
    drafts_for(world, client, requests := sequences(4), 2)
    world.list([])
    dying.stop()
    world.step(client, requests)
    link = client._dispatcher.links[1]
    monkeypatch.setattr(link, "close", lambda: world.list(world.hosts))  # as the lookups' thread may
    drafts_for(world, client, requests, 8, gap=5)
    assert link not in client._dispatcher.links

    dying.start()
    world.list(world.hosts)
    drafts_for(world, client, requests, 15)
    assert len(dying.requests) == 2


def test_an_unlisted_replica_serves_on_while_no_listed_one_answers(world):
    [old], client = pool_of(world, 1)
    (new := world.host()).stop()
    world.list([new])
    for name in "abcd":
        drafts_for(world, client, [Sequence(name)], 2, gap=2)
        client.release(name)
        world.sleep(0.01)
    assert client.open_breakers == {old.endpoint: False, new.endpoint: True}


def test_an_unlisted_replica_keeps_a_window_that_only_it_has(world):
    world.list([old := world.host(window=512)])
    client, long = world.client(endpoints=POOL, resend_bytes=4096), Sequence("long", window=512)
    assert world.step(client, [long], 400) == ["ok"]
    world.list([world.host(window=512)])
    drafts_for(world, client, [long], 8, gap=2)
    assert old.requests == {"long"}


def test_a_dead_replica_that_left_the_name_is_forgotten_with_its_resting_requests(world):
    (_, dead), client = pool_of(world, 2)
    drafts_for(world, client, requests := sequences(4), 1)
    dead.stop()
    world.list(world.hosts[:1])
    world.step(client, requests[:2])
    drafts_for(world, client, requests[:2], 3, gap=2)
    assert dead.endpoint not in client.open_breakers
    drafts_for(world, client, requests, 1)


def test_a_name_with_no_address_yet(world):
    client, sequence = world.enter_context(Client(POOL)), Sequence("early")
    with pytest.raises(TimeoutError, match=r"no address for dns\+tcp://pool.test:5599"):
        client.wait_ready(0.1)
    assert (world.step(client, [sequence]), world.waited) == (["unavailable"], 0)
    assert client.open_breakers == {POOL: True}
    world.list([world.host()])
    drafts_for(world, client, [sequence], 1)


def calls_in_steps(world, client, requests, steps=12):
    """The functions that the client calls, builtins included. The simulated servers' are left out."""
    count = 0

    def note(frame, event, argument):
        nonlocal count
        count += event in ("call", "c_call")

    for _ in range(steps):
        taps = [each.next() for each in requests]
        sys.setprofile(note)
        pending = client.submit(taps)
        sys.setprofile(None)
        world.sleep(0.005)
        world.now += 0.025
        sys.setprofile(note)
        drafts = pending.collect()
        sys.setprofile(None)
        assert set(checked(drafts, [each.expected for each in requests])) == {"ok"}
    return count


def test_in_a_pool_of_64_a_step_pays_for_those_in_use_and_a_leaver_moves_only_its_own(world):
    hosts = [world.host(slots=64) for _ in range(64)]
    work = {}
    for size in (4, 64):
        world.list(hosts[:size])
        with world.client(endpoints=POOL) as client:
            drafts_for(world, client, few := sequences(4), 4)
            work[size] = calls_in_steps(world, client, few, 60)
    assert work[64] < 1.05 * work[4]

    client, requests = world.client(endpoints=POOL), sequences(256)
    drafts_for(world, client, requests, 2)
    assert calls_in_steps(world, client, requests, 2) / 2 < 64 * work[4] / 60
    before = [host.requests for host in hosts]
    assert set(map(len, before)) == {4}
    rows = sum(host.drafter.rows_inserted for host in hosts)
    hosts[0].drain()
    world.list(hosts[1:])
    drafts_for(world, client, requests, 5)
    assert hosts[0].server is None
    assert all(host.requests >= had for host, had in zip(hosts[1:], before[1:], strict=True))
    assert sum(len(host.requests) for host in hosts) == 256
    assert sum(host.drafter.rows_inserted for host in hosts) - rows <= 256 * 5 * 2 + 4 * 16


@pytest.mark.parametrize(
    ("text", "to_bind", "cause"),
    [
        ("dns+tcp://pool", False, "expected"),
        ("dns+ipc://pool", False, "expected"),
        ("dns+tcp://*:1", False, "wildcard"),
        ("dns+tcp://pool:1", True, "for clients"),
    ],
)
def test_a_bad_pool_endpoint_is_named(text, to_bind, cause):
    with pytest.raises(ValueError, match=cause):
        parse_endpoint(text, to_bind=to_bind)


@pytest.fixture
def keyed_pool(names, tmp_path, monkeypatch):
    """Two real servers with one key, at two loopback addresses of a name."""
    (server, secret), (engine, engine_secret) = (write_key_pair(tmp_path / name) for name in "se")
    monkeypatch.setenv("DSPARK_SERVER_KEY", str(server))
    monkeypatch.setenv("DSPARK_CLIENT_KEY", str(engine_secret))
    monkeypatch.setattr("dspark.client.links.resolver._LOOK_EVERY_SECONDS", 0.01)
    names["pool.test"], port, sidecars = ["127.0.0.1", "127.0.0.2"], "*", []
    with ExitStack() as stack:
        for host in names["pool.test"]:
            try:
                sidecar = ThreadSidecar(FakeDrafter(), f"tcp://{host}:{port}", key=secret, allow=engine)
            except OSError:
                pytest.skip("this host has one loopback address")
            sidecars.append(stack.enter_context(sidecar))
            port = sidecar.endpoint.rpartition(":")[2]
        yield f"dns+tcp://pool.test:{port}", sidecars


def test_one_key_serves_the_pool_and_a_hung_lookup_delays_nothing(keyed_pool, names):
    (endpoint, sidecars), hung, answered = keyed_pool, threading.Event(), threading.Event()
    threads = set(threading.enumerate())
    with Client(endpoint, PATIENCE) as client:
        assert Sequence("first").step(client) == "ok"
        wait_until(lambda: client.wait_ready() and all(link.session for link in client._dispatcher.links))
        names["pool.test"] = lambda: hung.set() or (answered.wait(10 * PATIENCE) and [])
        assert hung.wait(PATIENCE)
        assert [each.step(client) for each in sequences(3)] == ["ok"] * 3
        assert [each.server._sessions.slots.used for each in sidecars] == [2, 2]
    answered.set()
    wait_until(lambda: set(threading.enumerate()) <= threads)


def test_the_commands_cover_every_address(keyed_pool):
    endpoint, sidecars = keyed_pool
    lines = map(json.loads, run("stats", endpoint, "--json").stdout.splitlines())
    assert [line["endpoint"] for line in lines] == [each.endpoint for each in sidecars]
    with pytest.raises(OSError, match=r"no address for dns\+tcp://other.test:1"):
        run("stats", "dns+tcp://other.test:1")
    run_json("bench", "load", endpoint, "--requests", 8, "--seconds", 0, "--timeout", 10, "--pass-ms", 0)
    assert all(each.server.metrics.rounds["ok"] for each in sidecars)
