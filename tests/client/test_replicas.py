"""Where requests go, and what replicas may run. On a scripted clock, but for the names."""

import threading
from dataclasses import replace

import pytest

from dspark.client import Client
from dspark.client.stats import fetch_stats
from dspark.engines import Connection
from dspark.protocol.endpoints import parse_endpoint
from support.fake_drafter import FakeDrafter, Sequence, sequences
from support.sidecar import PATIENCE, ThreadSidecar, wait_until


def slots_used(world):
    return [host.server._sessions.slots.used for host in world.hosts]


def test_requests_leave_a_slow_replica_and_return_once_it_is_quick(world):
    world.host(lambda requests: 0.005, slots=8)
    slow = world.host(lambda requests: 0.04, slots=8)
    client, requests = world.client(), sequences(8)
    for _ in range(12):
        assert set(world.step(client, requests)) == {"ok"}
    assert (slots_used(world), world.waited < 0.01) == ([8, 0], True)
    assert world.step(client, [*requests, Sequence("no room on the quick one")])[-1] == "ok"
    client.release("no room on the quick one")

    slow.cost = lambda requests: 0.005
    world.now += 25
    for _ in range(20):
        assert set(world.step(client, requests)) == {"ok"}
        world.now += 1
    assert slots_used(world) == [4, 4]


def test_like_replicas_keep_their_requests(world):
    for _ in range(2):
        world.host(lambda requests: 0.008 * requests, slots=8)
    client, requests = world.client(), sequences(3)
    for _ in range(30):
        world.step(client, requests, 1)
    assert sum(host.drafter.rows_inserted for host in world.hosts) == 90


def test_a_short_pause_keeps_a_window_that_only_its_replica_has(world):
    pausing, _ = (world.host(window=512, slots=8) for _ in range(2))
    client, requests = world.client(resend_bytes=8000), sequences(4, window=512)
    assert world.step(client, requests, 300) == ["ok"] * 4
    pausing.is_paused = True
    assert [world.step(client, requests).count("ok") for _ in range(20)] == [2] * 20
    pausing.is_paused = False
    world.sleep(0.01)
    assert world.step(client, requests) == ["ok"] * 4

    pausing.is_paused = True
    world.step(client, requests)
    world.step(client, requests, gap=3.1)
    drafts = client.step([each.next() for each in requests])
    assert sorted(draft.status for draft in drafts) == ["ok", "ok", "partial", "partial"]


def test_a_rolling_upgrade_costs_a_deadline_a_replica_and_ends_balanced(world, caplog):
    for _ in range(2):
        world.host(slots=8)
    client, requests, rounds = world.client(), sequences(6), []

    def steps(count):
        rounds.extend(world.step(client, requests) for _ in range(count))

    for host in world.hosts:
        steps(5)
        host.stop()
        steps(20)
        host.start(identity="beef")
        steps(40)
        assert slots_used(world) == [3, 3]
    assert sum(set(statuses) != {"ok"} for statuses in rounds) == 2
    assert client.info.identity == "beef"
    assert caplog.text.count("identity 'beef' in place of 'f00d'") == 2


def test_a_drafter_whose_first_row_drafts_nothing_makes_no_earlier_n_out_a_mistake(world):
    world.host()
    client, requests = world.client(), sequences(1)
    drafters = client._dispatcher.drafters
    drafters.admit("another replica", replace(client.info, first_draft_row=1))
    assert world.step(client, requests, depth=5, n_out=5) == ["ok"]


def test_another_window_length_limit_and_block_are_followed(world):
    host = world.host()
    client, [request] = world.client(), sequences(1)
    connection = Connection(client)
    connection.open()
    world.step(client, [request], 20)

    host.start(window=8, max_model_len=25)
    request.model.window = 8
    assert [world.step(client, [request]) for _ in range(3)] == [["ok"], ["ok"], ["out_of_range"]]
    assert client.info.window == 8

    host.start(window=32, block_size=3)
    request = Sequence("new", window=32)
    client.wait_ready()
    [draft] = client.step([request.next(40)], n_out=5)
    assert (draft.status, len(draft.ids), draft.source.window) == ("ok", 3, 32)

    host.start(window=32, block_size=7)
    assert [len(draft.ids) for draft in connection.draft([request.next()])] == [5]
    assert connection.info.block_size == 7


def test_a_rewind_that_was_cut_to_the_old_window_leaves_no_void_row_in_a_longer_one(world):
    host = world.host(window=8)
    client, request = world.client(10), Sequence("a", window=8)
    world.step(client, [request], 8)
    host.start(window=24)
    first = client.submit([request.next(0)])
    [draft] = client.step([request.next(9, position=3)])  # waits behind the first, which meets the new window
    assert (first.collect()[0].status, draft.status, draft.ids) == ("ok", "partial", request.expected[1])


def test_a_request_goes_to_the_replica_whose_length_limit_allows_it(world):
    world.host(max_model_len=10)
    world.host()
    client, requests = world.client(), sequences(2)
    assert {status for _ in range(12) for status in world.step(client, requests)} == {"ok"}
    assert slots_used(world) == [0, 2]


@pytest.mark.parametrize(
    ("pin", "change"),
    [
        (None, {"tap_layers": (0, 2)}),
        (None, {"vocab_size": 2000}),
        (None, {"target": "another/model"}),
        ("f00d", {"identity": "beef"}),
        (" 0123456789AB\n", {"fingerprint": "f" * 64}),
    ],
)
def test_a_drafter_that_does_not_fit_or_is_not_the_pinned_one_is_refused(world, pin, change):
    host = world.host(target="some/model", fingerprint="0123456789abcdef")
    client, requests = world.client(identity=pin), sequences(1)
    assert world.step(client, requests, 20) == ["ok"]
    host.start(**change)
    assert world.step(client, requests) == ["wrong_drafter"]
    with pytest.raises(ConnectionError, match="another drafter"):
        client.wait_ready()
    assert (host.drafter.rows_inserted, client.info.fingerprint) == (0, "0123456789abcdef")
    host.start(target="Some/Model")
    assert [world.step(client, requests, gap=0.5) for _ in range(3)][-1] == ["ok"]


@pytest.mark.parametrize("identity", ["", " ", 5])
def test_a_pin_must_be_a_hash(identity):
    with pytest.raises(ValueError, match="identity must be"):
        Client(identity=identity)


def named(name, sidecar):
    return f"tcp://{name}:{sidecar.endpoint.rpartition(':')[2]}"


def test_one_slow_name_delays_no_other_replica_nor_closing(names):
    answered = threading.Event()
    names |= {"slow.test": lambda: answered.wait(10 * PATIENCE) and [], "quick.test": ["127.0.0.1"]}
    try:
        with (
            ThreadSidecar(FakeDrafter()) as sidecar,
            Client([named(name, sidecar) for name in names], PATIENCE) as client,
        ):
            assert Sequence("a").step(client) == "ok"
    finally:
        answered.set()


def test_a_name_is_followed_from_unknown_through_a_dead_address_to_ipv6(names):
    try:
        sidecar = ThreadSidecar(FakeDrafter(), "tcp://[::1]:*")
    except OSError:
        pytest.skip("this host has no IPv6 loopback")
    with sidecar, Client(endpoint := named("six.test", sidecar), 0.2) as client:
        sequence = Sequence("a")
        assert sequence.step(client) != "ok"
        names["six.test"] = ["::1"]
        wait_until(lambda: sequence.step(client) == "ok")

        names["six.test"] = ["::1", "127.0.0.1"]
        assert fetch_stats(parse_endpoint(endpoint), None, PATIENCE)["stats"]["slots_used"] == 1
        with Client(endpoint, 0.2) as second:
            wait_until(lambda: Sequence("b").step(second) == "ok")
