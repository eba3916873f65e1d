"""A replica that is told to stop hands its requests over first. On a scripted clock."""

import pytest

from dspark.client import Step
from support.fake_drafter import Sequence, sequences, taps_of
from support.simulation import POOL


def until_gone(world, host, client, requests, gap=0.0):
    """Every status on the way, and one step after."""
    statuses, started = set(), world.now
    while host.server:
        assert world.now < started + 30
        statuses.update(world.step(client, requests))
        world.now += gap
    return statuses | set(world.step(client, requests))


def test_windows_that_take_many_deadlines_to_move_cost_no_round(world):
    sizes = {"window": 256, "width": 1024}
    leaving = world.host(row_cost=2e-5, slots=8, **sizes)
    world.list([leaving])
    client, requests = world.client(endpoints=POOL), sequences(8, **sizes)
    for each in requests:
        assert world.step(client, [each], 300, timeout=1) == ["ok"]
    heir = world.host(row_cost=6e-5, slots=8, **sizes)  # 8 windows take 123 ms
    leaving.drain()
    world.list([])  # as Kubernetes does, before it lists the successor
    for _ in range(3):
        assert set(world.step(client, requests)) == {"ok"}
    assert world.step(client, [Sequence("new", **sizes)]) == ["unavailable"]
    client.release("new")
    world.list([heir])
    started = world.now
    assert until_gone(world, leaving, client, requests) == {"ok"}
    assert (len(heir.requests), world.now - started < 2) == (8, True)
    assert heir.drafter.rows_inserted < 8 * 320  # each window went once


def test_a_rolling_restart_costs_no_round_while_requests_come_and_go(world):
    hosts = [world.host(slots=8) for _ in range(3)]
    client, requests = world.client(), sequences(9)
    for number in range(90):
        host = hosts[number // 30]
        if number % 30 == 3:
            host.drain()
        elif number % 30 == 12:
            assert host.server is None
            host.start(identity="beef")
        client.release(requests.pop(0).name)
        requests.append(Sequence(f"later {number}"))
        assert set(world.step(client, requests)) == {"ok"}
    assert all(host.requests for host in hosts)


@pytest.mark.parametrize("has_expired", [False, True])
def test_an_idle_replica_goes_at_once_and_no_request_is_lost_on_it(world, has_expired):
    idle, _ = world.host(), world.host()
    client = world.client()
    world.step(client, [])
    if has_expired:
        idle.server._sessions.expire(float("inf"))
    idle.drain()
    world.sleep(0.002)
    assert idle.server is None
    assert world.step(client, sequences(4)) == ["ok"] * 4


def test_a_resting_engine_is_not_waited_for_and_finds_out_in_time(world):
    leaving, _ = world.host(), world.host()
    client, requests = world.client(), sequences(4)
    world.step(client, requests, 20)
    world.now += 6
    leaving.drain()
    world.sleep(0.002)
    assert leaving.server is None
    assert world.step(client, requests) == ["ok"] * 4


def test_a_lone_replica_goes_at_once_and_its_successor_is_used_at_once(world):
    host = world.host()
    client, requests = world.client(), sequences(2)
    world.step(client, requests)
    host.drain()
    world.sleep(0.002)
    assert host.server is None
    host.start()
    assert world.step(client, requests) == ["ok", "ok"]


@pytest.mark.parametrize("is_killed", [False, True])
def test_a_resting_request_does_not_hide_a_drained_replicas_successor(world, is_killed):
    host = world.host()
    client, resting = world.client(), sequences(1)
    world.step(client, resting)
    host.drain()
    assert world.step(client, resting) == ["ok"]  # its reply tells of the drain
    if is_killed:
        host.sockets[0].arrived.clear()  # the notices
    host.start()
    world.now += 1
    new = [Sequence("new")]
    world.step(client, new)
    assert world.step(client, new) == ["ok"]


def test_replicas_that_all_drain_do_not_wait_for_each_other(world):
    hosts = world.host(), world.host()
    client, requests = world.client(), sequences(4)
    world.step(client, requests)
    for host in hosts:
        host.drain()
    for _ in range(3):
        world.step(client, requests)
    assert [host.server for host in hosts] == [None, None]


def test_with_no_room_elsewhere_it_drafts_until_its_grace_is_over(world):
    leaving, _ = world.host(slots=2), world.host(slots=2)
    client, requests = world.client(), sequences(4)
    world.step(client, requests)
    leaving.drain(3.2)
    for _ in range(6):
        assert world.step(client, requests) == ["ok"] * 4
        world.now += 0.5
    world.sleep(0.1)
    assert leaving.server is None
    assert sorted(world.step(client, requests)) == ["full", "full", "ok", "ok"]


def test_a_window_beyond_the_clients_copy_stays_for_half_the_grace_and_is_then_partial(world):
    leaving, heir = world.host(window=512), world.host(window=512)
    client, long = world.client(resend_bytes=4096), Sequence("long", window=512)
    assert world.step(client, [long], 400) == ["ok"]
    leaving.drain(8)
    started, seen = world.now, []
    while leaving.server:
        seen += [(client.step([long.next()])[0].status, world.now - started)]
        world.sleep(0.01)
        world.now += 0.5
    assert {status for status, at in seen if at < 4} == {"ok"}
    assert {status for status, _ in seen} == {"ok", "partial"}
    assert (heir.requests, world.now - started < 7) == ({"long"}, True)


def test_a_moved_requests_rows_reach_its_new_replicas_cache(world):
    leaving, _ = world.host(), world.host()
    client, tokens = world.client(), list(range(1, 16))
    taps = taps_of(tokens, "")
    client.step([Step("turn 1", taps[:8], 0, 1, tokens=tokens)])
    leaving.drain()
    for at in range(8, 14):
        client.step([Step("turn 1", taps[at : at + 1], at, 1, tokens=tokens)])
        world.sleep(0.02)
    assert leaving.server is None
    client.release("turn 1")
    [draft] = client.step([Step("turn 2", taps[12:], 12, 1, tokens=tokens)])
    assert (draft.status, draft.restored) == ("ok", 12)


def test_when_the_heir_dies_midway_the_next_one_takes_over(world):
    leaving = world.host()
    world.list([leaving])
    client, requests = world.client(endpoints=POOL), sequences(1)
    world.step(client, requests, 20)
    world.list([leaving, world.host(), world.host()])
    for _ in range(4):
        world.step(client, requests)
    world.hosts[1].stop()
    leaving.drain()
    assert until_gone(world, leaving, client, requests) == {"ok"}
    assert world.hosts[2].requests == {"0"}
