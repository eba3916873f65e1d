"""Which steps share a replay. The tests turn the server's loop by hand, so that this is repeatable."""

from contextlib import ExitStack

import pytest

from dspark.client import Limits
from dspark.server import Server
from support.fake_drafter import FakeDrafter, WindowModel, random_taps
from support.sidecar import ANY_PORT
from support.wire import RawClient, entry

TAPS = random_taps(2)


class Bench:
    def __init__(self, stack):
        self.drafter, self.batches, self._stack = FakeDrafter(slots=8), [], stack
        self.drafter.before_draft = lambda slots: self.batches.append(len(slots))
        self.server = stack.enter_context(Server(self.drafter, ANY_PORT, limits=Limits(max_queue=4)))
        self.server._socket.bind("inproc://bench")  # a message sent here has arrived when `send` returns
        self.turn = self.server._turn

    def connect(self, **options):
        context = self.server._socket.context
        client = self._stack.enter_context(
            RawClient("inproc://bench", hello=False, context=context, **options)
        )
        client.send("hello")
        self.turn()
        client.session = client.receive()["session"]
        return client


@pytest.fixture
def bench():
    with ExitStack() as stack:
        yield Bench(stack)


def test_waiting_steps_of_all_sessions_share_a_replay(bench):
    first, second = bench.connect(), bench.connect()
    first.send_step(entry("a", TAPS, 0, 1, open=True), n_out=2)
    first.send_step(entry("b", TAPS, 0, 2, open=True), margins=False)
    second.send_step(entry("a", TAPS, 0, 3, open=True), entry("b", TAPS, 0, open=True), n_out=3)
    bench.turn()
    assert bench.batches == [3]
    results = [client.receive()["results"][0] for client in (first, first, second)]
    expected = [
        WindowModel().expect(0, TAPS, anchor)[1][:n_out] for anchor, n_out in ((1, 2), (2, 5), (3, 3))
    ]
    assert [result["ids"] for result in results] == expected
    assert ["margins" in result for result in results] == [True, False, True]


def test_depths_are_never_padded_into_one_replay(bench):
    clients = {depth: bench.connect() for depth in (4, 5)}
    for depth, client in clients.items():
        client.send_step(entry("a", TAPS, 0, 1, open=True), depth=depth)
    bench.turn()
    for depth, client in clients.items():
        assert client.receive()["results"][0]["ids"] == WindowModel().expect(0, TAPS, 1, depth)[1]


def test_a_deep_queue_is_refused_and_holds_nobody_back(bench):
    greedy, modest, model = bench.connect(), bench.connect(), WindowModel()
    for count in range(6):
        greedy.send_step(entry("a", TAPS, 2 * count, 1, open=not count))
    for count in range(4):
        modest.send_step(entry("a", TAPS, 0, 1, open=True))
        bench.turn()
        assert modest.receive()["status"] == "ok"
        assert bench.batches == [2] * (count + 1)
    assert [greedy.receive()["status"] for _ in range(2)] == ["busy"] * 2
    for count in range(4):
        assert greedy.receive()["results"][0]["ids"] == model.expect(2 * count, TAPS, 1)[1]


def test_a_slot_can_change_hands_within_one_turn(bench):
    client = bench.connect()
    client.send_step(*(entry(str(name), TAPS, 0, 1, open=True) for name in range(8)))
    client.send_step(entry("heir", -TAPS, 2, 1, open=True), release=["3"])
    bench.turn()
    assert client.receive()["results"][3]["ids"] == WindowModel().expect(0, TAPS, 1)[1]
    assert client.receive()["results"][0]["ids"] == WindowModel().expect(2, -TAPS, 1)[1]


def test_bye_refuses_the_steps_that_wait(bench):
    client = bench.connect()
    client.send_step(entry("a", TAPS, 0, 1, open=True))
    client.send("bye")
    bench.turn()
    assert [client.receive()["status"] for _ in range(2)] == ["unknown_session", "ok"]
    assert (bench.batches, bench.server._scheduler.queued_bytes) == ([], 0)


def test_a_client_that_stops_reading_delays_nobody(bench):
    deaf, other = bench.connect(rcvhwm=1), bench.connect()
    for _ in range(300):
        for client in (deaf, other):
            client.send_step(entry("a", TAPS, 0, 1, open=True))
        bench.turn()  # a send that blocked would never return, since nothing else runs
        assert other.receive()["results"][0]["status"] == "ok"
    other.send("stats")
    bench.turn()
    assert other.receive()["stats"]["dropped_replies"] > 0


def test_a_queue_full_of_bytes_refuses_those_who_filled_it(bench):
    greedy, modest = bench.connect(), bench.connect()
    bench.server._scheduler.room = 1000
    for _ in range(2):
        greedy.send_step(entry("a", random_taps(40), 0, open=True))
    modest.send_step(entry("a", TAPS, 0, open=True))
    for _ in range(2):  # the long one goes second
        bench.turn()
    assert [client.receive()["status"] for client in (greedy, greedy, modest)] == ["busy", "ok", "ok"]
