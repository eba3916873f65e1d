"""Load beyond what fits the deadline, on a scripted clock."""

import logging
from collections import Counter

import pytest

from dspark.engines import Connection
from dspark.server.arrivals import Arrivals
from dspark.server.costs import BatchCosts
from support.fake_drafter import Sequence
from support.simulation import TICK, World, checked

FIT = 32
COSTS = {
    "proportional": lambda requests: 0.05 * requests / FIT,
    "mostly fixed": lambda requests: 0.02 + 0.03 * requests / FIT,
    "padded": lambda requests: 0.042 * next(size for size in (8, 16, 32, 64, 256) if size >= requests) / FIT,
}


@pytest.fixture
def world(monkeypatch):
    with World(monkeypatch) as world:
        yield world


def sequences(count):
    return [Sequence(str(number)) for number in range(count)]


@pytest.mark.parametrize("cost", COSTS)
def test_six_times_what_fits_still_gets_most_of_it_and_every_request_a_share(world, cost, caplog):
    world.host(COSTS[cost], slots=6 * FIT)
    client, requests = world.client(), sequences(6 * FIT)
    for _ in range(6):
        world.step(client, requests, 1)
    caplog.clear()
    rounds = [world.step(client, requests, 1) for _ in range(16)]
    assert {status for statuses in rounds for status in statuses} == {"ok", "shed"}
    assert sum(statuses.count("ok") for statuses in rounds) >= 0.7 * FIT * len(rounds)
    shares = [statuses.count("ok") for statuses in zip(*rounds, strict=True)]
    assert 1 <= min(shares) >= max(shares) - 1
    assert "no answer" not in caplog.text

    assert set(world.step(client, requests, 1, timeout=10)) == {"ok"}, "rows of shed steps were lost"
    assert world.hosts[0].drafter.rows_inserted == 23 * len(requests), "rows were sent twice"


def test_requests_take_turns_when_most_of_them_fit(world):
    world.host(COSTS["proportional"], slots=40)
    client, requests = world.client(), sequences(40)
    shares = [
        each.count("ok") for each in zip(*(world.step(client, requests, 1) for _ in range(12)), strict=True)
    ]
    assert 12 > min(shares) >= max(shares) - 1


def test_shed_rows_outlive_the_shared_memory_that_brought_them(world):
    world.host(COSTS["proportional"], slots=64, width=256)
    client, requests = world.client(), [Sequence(str(number), width=256) for number in range(64)]
    statuses = Counter(status for _ in range(8) for status in world.step(client, requests, gap=0))
    assert statuses["shed"] > 100 < statuses["ok"]
    assert world.hosts[0].server.metrics.events["shared_bytes"] > 0


def test_an_overloaded_server_recovers_from_a_pause(world):
    host = world.host(COSTS["proportional"], slots=6 * FIT, window=64)
    client, requests = world.client(), [Sequence(str(number), window=64) for number in range(6 * FIT)]
    for host.is_paused in [False] * 2 + [True] * 6 + [False] * 6:
        statuses = world.step(client, requests, 5)
    assert set(statuses) == {"ok", "shed"}
    assert statuses.count("ok") > 0.7 * FIT


def test_nothing_is_shed_while_everything_fits(world):
    world.host(lambda requests: 0.004 + 0.0001 * requests, slots=64)
    client, requests = world.client(), sequences(64)
    for count in (1, 1, 1, 64, 1, 64, 7, 33):
        assert set(world.step(client, requests[:count], gap=0.3)) == {"ok"}


def test_a_step_that_waited_past_its_deadline_costs_no_batch(world):
    host = world.host()
    client, requests = world.client(), sequences(2)
    world.step(client, requests)
    host.is_paused = True
    assert world.step(client, requests) == ["timeout"] * 2
    host.is_paused = False
    world.sleep(0.01)
    assert (host.batches, host.drafter.rows_inserted) == ([2], 8)
    assert world.step(client, requests) == ["ok"] * 2


def test_drafting_returns_after_a_spell_in_which_nothing_fits(world):
    host = world.host(lambda requests: 0.2)
    client, requests = world.client(), sequences(4)
    started = world.now
    while world.now < started + 4:
        world.step(client, requests, 1)
    assert len(host.batches) < 12
    host.cost = lambda requests: 0.002
    assert [set(world.step(client, requests, 1, gap=0.1)) for _ in range(20)][-1] == {"ok"}


def test_two_slow_batches_cost_a_lone_request_no_more_rounds_than_those(world):
    host, client, requests = world.host(), world.client(), sequences(1)
    statuses = []
    for seconds in (0.03, 0.03, 0.03, 0.047, 0.047, 0.03, 0.03):
        host.cost = lambda requests, seconds=seconds: seconds
        statuses += world.step(client, requests)
    assert statuses == ["ok"] * 7


class Engine:
    """Steps without waiting, so that several can share the clock."""

    def __init__(self, world, count, timeout=0.05, gap=0.02, rows=1, **sizes):
        self.client, self.rounds = world.client(timeout), []
        self._requests = [Sequence(str(number), **sizes) for number in range(count)]
        self._world, self._gap, self._rows, self._pending, self._due = world, gap, rows, None, 0

    def tick(self):
        if self._pending and self._pending.done():
            self.rounds.append(checked(self._pending.collect(), [each.expected for each in self._requests]))
            self._pending, self._due = None, self._world.now + self._gap
        if not self._pending and self._world.now >= self._due:
            self._pending = self.client.submit([each.next(self._rows) for each in self._requests])

    def counts(self):
        return Counter(status for statuses in self.rounds[4:] for status in statuses)


def run(world, engines, seconds):
    for _ in range(round(seconds / TICK)):
        world.sleep(TICK)
        for engine in engines:
            engine.tick()


@pytest.mark.parametrize("timeout", [0.05, 1.0], ids=["as hurried", "patient"])
def test_a_large_engine_does_not_starve_a_small_one(world, timeout):
    world.host(COSTS["proportional"], slots=200)
    large, small = Engine(world, 128, timeout, gap=0.003), Engine(world, 4, gap=0.017)
    run(world, (large, small), 1.5)
    assert small.counts()["ok"] > 0.9 * small.counts().total() > 0
    assert sum(world.hosts[0].batches) > 0.7 * 1.5 * FIT / 0.05
    assert timeout < 1 or set(large.counts()) == {"ok"}


def test_engines_that_all_overload_get_like_shares(world):
    world.host(COSTS["proportional"], slots=200)
    engines = [Engine(world, 40, gap=gap) for gap in (0.005, 0.011, 0.017)]
    run(world, engines, 1.5)
    drafted = [engine.counts()["ok"] for engine in engines]
    assert min(drafted) > 0.6 * max(drafted)
    assert sum(drafted) > 0.6 * 1.5 * FIT / 0.05


def test_decode_steps_go_before_prompts_which_still_get_their_turn(world):
    host = world.host(row_cost=0.0002, window=64, slots=16)
    prompting = [Engine(world, 1, 1.0, gap=0, rows=64, window=64) for _ in range(5)]  # 13 ms each
    decoding = [Engine(world, 1, gap=0, window=64) for _ in range(2)]
    run(world, prompting + decoding, 0.8)
    assert all(set(engine.counts()) == {"ok"} for engine in prompting + decoding), host.batches


def test_a_late_answer_from_a_loaded_server_is_no_outage(world, caplog):
    caplog.set_level(logging.INFO, "dspark")
    host = world.host(COSTS["proportional"], slots=64)
    connection, requests = Connection(world.client()), sequences(64)

    def step():
        return {draft.status for draft in connection.draft([each.next(1) for each in requests])}

    for _ in range(4):
        step()
        world.sleep(0.06)
    connection = Connection(connection.client)
    caplog.clear()
    host.cost = lambda requests: 0.07
    assert step() == {"shed"}
    host.cost = COSTS["proportional"]
    assert step() == {"ok", "shed"}
    assert "outage" not in caplog.text
    assert "no answer" not in caplog.text

    host.stop()
    assert [step() for _ in range(3)][-1] == {"unavailable"}


def test_the_costs_follow_a_device_that_slows_down_and_ignore_one_slow_batch():
    costs, now = BatchCosts(), 0.0

    def late_batches(each, count):
        late = 0
        for _ in range(count):
            size = costs.capacity(200, 0.05, now)
            costs.add(size, size * each, now)
            late += size * each > 0.055  # the scheduler keeps more than this in reserve
        return late

    assert late_batches(0.001, 10) == 0
    costs.add(48, 3.0, now)
    assert costs.capacity(200, 0.05, now) == 48
    assert late_batches(0.004, 10) <= 2
    late_batches(0.001, 10)
    assert costs.capacity(200, 0.05, now) == 48


def test_a_wait_is_told_from_an_offset_between_clocks_and_from_their_drift():
    arrivals = Arrivals()
    for second in range(1000):
        assert arrivals.delay(second, 5e6 + second * 1.0001) < 0.0011
    assert arrivals.delay(1000, 5e6 + 1000.13) == pytest.approx(0.03, abs=0.001)
