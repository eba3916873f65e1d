"""The client and real servers, with a seeded adversary for a network and a clock, against a model."""

import random
from collections import Counter, deque
from contextlib import ExitStack, closing

import pytest
import zmq

from dspark.client import Client
from dspark.server import Server
from support.fake_drafter import DRAFTED, FakeDrafter, Sequence
from support.sidecar import ANY_PORT

TIMEOUT = 0.05


class Wire:
    """Stands in for a link's socket. Messages move only when the test moves them."""

    def __init__(self, sizes):
        self.outbound, self.inbound, self.arrived, self._frames = [], [], [], []
        self._cleanup = ExitStack()
        self.drafter_sizes, self.delivered = sizes, deque(maxlen=12)
        self.restart()

    def send(self, frame, flags):
        self._frames.append(bytes(frame))
        if not flags & zmq.SNDMORE:
            self.outbound.append(self._frames)
            self._frames = []

    def recv(self, flags, copy):
        if not self.arrived:
            raise zmq.Again
        return zmq.Frame(self.arrived.pop(0))

    def close(self, linger=0):
        """Whatever was on its way stays so, which is the harder case."""

    def restart(self):
        """Messages on their way reach the new run."""
        self.stop()
        self.server = self._cleanup.enter_context(
            Server(FakeDrafter(slots=3, **self.drafter_sizes), ANY_PORT)
        )
        self.server._socket.bind("inproc://wire")
        self._dealer = self._cleanup.enter_context(self.server._socket.context.socket(zmq.DEALER))
        self._dealer.connect("inproc://wire")

    def stop(self):
        self._cleanup.close()

    def deliver(self, frames):
        self.delivered.append(frames)
        self._dealer.send_multipart(frames)
        self.server._turn()
        self.inbound.append(self._dealer.recv(zmq.DONTWAIT))

    def flow(self):
        while self.outbound:
            self.deliver(self.outbound.pop(0))
        self.arrived += self.inbound
        self.inbound = []


class World:
    def __init__(self, seed, replicas, monkeypatch, **sizes):
        self.random, self.now, self.sizes = random.Random(seed), 0.0, sizes
        self.wires = {port: Wire(sizes) for port in range(1, replicas + 1)}
        monkeypatch.setattr(
            "dspark.client.link.dial", lambda context, endpoint, keys: self.wires[endpoint.port]
        )
        for module in ("client", "dispatcher"):
            monkeypatch.setattr(f"dspark.client.{module}.monotonic", lambda: self.now)
        self.client = Client([f"tcp://127.0.0.1:{port}" for port in self.wires], TIMEOUT)
        self.sequences, self.pending, self.seen = {}, [], Counter()

    def submit(self, *moves):
        """Each move is a name, a row count, and how far from the sequence's end the rows start."""
        steps, expected = [], []
        for name, rows, shift in moves:
            if name not in self.sequences:
                self.sequences[name] = Sequence(name, seed=self.random.getrandbits(32), **self.sizes)
            sequence = self.sequences[name]
            anchor = self.random.choice([None, 1, 2, 3])
            steps.append(sequence.next(rows, position=max(0, sequence.position + shift), anchor=anchor))
            expected.append(sequence.expected)
        self.pending.append((self.client.submit(steps), expected))

    def collect(self):
        for call, expected in [each for each in self.pending if each[0].done()]:
            self.pending.remove((call, expected))
            for draft, wanted in zip(call.collect(), expected, strict=True):
                self.seen[draft.status] += 1
                assert draft.status != "bad_reply", draft.detail
                assert (draft.status, draft.ids) == (
                    wanted if draft.status in DRAFTED else (draft.status, [])
                )

    def flow(self, times=1):
        for _ in range(times):
            for wire in self.wires.values():
                wire.flow()
            self.client.release()  # lets the client read and send, even with no call pending
            self.collect()

    def release(self, name):
        self.sequences.pop(name, None)
        self.client.release(name)

    def act(self):
        pick, wire = self.random.choice, self.random.choice(list(self.wires.values()))
        queue = pick([wire.outbound, wire.inbound])
        weights = {"append": 30, "rewind": 5, "gap": 2, "release": 3, "flow": 25, "wait": 8, "deliver": 8}
        weights |= {"drop": 6, "duplicate": 3, "echo": 3, "delay": 3, "expire": 1, "restart": 0.5}
        match self.random.choices(list(weights), list(weights.values()))[0]:
            case "append":
                self.submit(
                    *((pick("abcd"), pick([0, 1, 1, 2, 6, 9, 40]), 0) for _ in range(pick([1, 1, 3])))
                )
            case "rewind":
                self.submit((pick("abcd"), pick([0, 1, 3, 9]), -pick([1, 2, 5, 15, 16, 30])))
            case "gap":
                self.submit((pick("abcd"), pick([0, 1, 9]), pick([1, 2, 50])))
            case "release":
                self.release(pick("abcd"))
            case "flow":
                self.flow(pick([1, 1, 4]))
            case "wait":
                self.now += pick([0.01, TIMEOUT, TIMEOUT, 2.0])
            case "deliver" if wire.outbound:
                wire.deliver(wire.outbound.pop(0))
            case "drop" if queue:
                queue.pop(0)
            case "duplicate" if queue:
                queue.append(queue[0])
            case "echo" if wire.delivered:  # a duplicate that is also very late
                wire.deliver(pick(wire.delivered))
            case "delay" if queue:
                queue.append(queue.pop(0))
            case "expire":
                wire.server._sessions.expire(float("inf"))
            case "restart":
                wire.restart()
        self.collect()

    def heal(self):
        for _ in range(3):
            self.now += 2.0
            self.flow(8)
        assert not self.pending

    def close(self):
        self.client.close()
        for wire in self.wires.values():
            wire.stop()


@pytest.mark.parametrize(
    "seeds", [range(12), pytest.param(range(12, 400), marks=pytest.mark.slow)], ids=["few", "many"]
)
def test_drafts_are_those_of_an_undisturbed_run(seeds, monkeypatch):
    seen = Counter()
    for seed in seeds:
        world = World(seed, 1 + seed % 2, monkeypatch)
        with closing(world):
            for _ in range(400):
                world.act()
            seen += world.seen

            world.release("d")
            world.heal()
            world.seen.clear()
            world.submit(*((name, 1, 0) for name in "abc"))
            world.flow(40)
            assert world.seen["ok"] + world.seen["partial"] == 3, f"seed {seed}: drafting did not come back"

            for name in "abc":
                world.release(name)
            world.flow(3)
            assert not any(wire.server._sessions.slots.used for wire in world.wires.values()), f"seed {seed}"
    assert all(seen[status] > 10 for status in ("ok", "partial", "timeout", "unavailable", "full")), seen


@pytest.mark.parametrize("rate", [5e6, 12.5e6, 125e6], ids=["40 Mbit", "100 Mbit", "1 Gbit"])
def test_a_full_size_window_is_resent_in_pieces_without_tripping_the_breaker(rate, monkeypatch):
    with closing(World(0, 1, monkeypatch, width=7680, window=128)) as world:  # V4.1's 3.9 MB
        [wire], [link] = world.wires.values(), world.client._dispatcher.links
        world.submit(("a", 130, 0))
        world.flow(8)
        link.piece_bytes = 1 << 20  # undo what an infinitely fast link has taught it
        wire.restart()
        world.seen.clear()
        carried = next_token_at = 0.0
        while not world.seen["ok"]:
            assert world.now < 2 * 3.9e6 / rate + 2 * TIMEOUT, world.seen
            if not world.pending and world.now >= next_token_at:
                world.submit(("a", 1, 0))
                next_token_at = world.now + 0.02  # the target's pass, when a call returns at once
            world.now += 0.001
            carried = carried + 0.001 * rate if wire.outbound else 0.0
            if wire.outbound and carried >= (size := sum(map(len, wire.outbound[0]))):
                carried -= size
                wire.deliver(wire.outbound.pop(0))
                wire.arrived.append(wire.inbound.pop())
            world.collect()
        assert link.breaker.trips == 0
        assert world.seen["catching_up"] >= 3.9e6 / rate // TIMEOUT - 1
