"""The client and real servers, with a seeded adversary for a network and a clock, against a model."""

import random
from collections import Counter, deque
from contextlib import ExitStack, closing

import pytest
import zmq

from dspark.client import Client, Step
from dspark.server import Server
from support.fake_drafter import DRAFTED, VOCAB, FakeDrafter, Sequence, hashed_draft, taps_of
from support.sidecar import ANY_PORT
from support.simulation import Socket, script_clocks

TIMEOUT = 0.05
SHIFTS = {"f00d": 0, "beef": 1, "cafe": 2}  # by identity
WINDOWS = 8, 16, 24


class Wire(Socket):
    """Messages move only when the test moves them. A piped one moves when the server next turns."""

    def __init__(self, world):
        super().__init__()
        self.inbound, self.delivered, self._world, self._cleanup = [], deque(maxlen=12), world, ExitStack()
        self._changes = {}
        self.restart()

    def restart(self, **changes):
        """Messages on their way reach the new run."""
        self.stop()
        self._changes |= changes
        drafter = FakeDrafter(slots=3, **self._world.sizes | self._changes)
        drafter.before_draft = self._world.compute
        self.server = self._cleanup.enter_context(Server(drafter, ANY_PORT))
        self.server._socket.bind("inproc://wire")
        self._dealer = self._cleanup.enter_context(self.server._socket.context.socket(zmq.DEALER))
        self._dealer.connect("inproc://wire")

    def stop(self):
        self._cleanup.close()

    def deliver(self, *messages):
        for frames in messages:
            self.delivered.append(frames)
            self._dealer.send_multipart(frames)
        self.server._turn()
        while self.server._scheduler.waiting:
            self.server._turn()
        if has_drained := self.server.metrics.is_stopping:
            self.server._drain.finish()
        while self._dealer.poll(0):
            self.inbound.append(self._dealer.recv())
        if has_drained:
            self._world.seen["drained"] += 1
            self.restart()

    def flow(self):
        if self.server._sessions.by_pipe or self.server._sessions.is_draining:
            self.deliver()
        while self.outbound:
            self.deliver(*(self.outbound.pop(0) for _ in self.outbound[:8]))
        self.arrived += self.inbound
        self.inbound = []


class World:
    """With `resizes`, an upgrade may change the window, after which only some of it may be left."""

    def __init__(self, seed, replicas, monkeypatch, *, resizes=False, shares=False, cost=0.0, **sizes):
        self.random, self.now, self.sizes = random.Random(seed), 0.0, sizes
        self.cost, self._resizes = cost, resizes
        script_clocks(monkeypatch, lambda: self.now, lambda: self.now)
        monkeypatch.setattr("dspark.server.server._TICK", 0)
        monkeypatch.setattr("dspark.protocol.memory.PIPE_BYTES", self.random.choice([0, 250, 4096]))
        self.wires = {port: Wire(self) for port in range(1, replicas + 1)}
        monkeypatch.setattr(
            "dspark.client.links.link.dial", lambda context, endpoint, keys: self.wires[endpoint.port]
        )
        monkeypatch.setattr("dspark.client.links.link._WORTH_SHARING_BYTES", 1)
        self.client = Client(
            [f"tcp://127.0.0.1:{port}" for port in self.wires], TIMEOUT, shared_memory=shares
        )
        self.sequences, self.pending, self.seen = {}, [], Counter()
        handovers = self.client._dispatcher._handovers
        switch = handovers._switch
        handovers._switch = lambda handover: self.seen.update(["handed over"]) or switch(handover)

    def compute(self, slots):
        self.now += self.cost * len(slots)

    def submit(self, *moves):
        """Each move is a name, a row count, and how far from the sequence's end the rows start."""
        steps, contexts = [], []
        for name, rows, shift in moves:
            if name not in self.sequences:
                sizes = self.sizes | ({"window": max(WINDOWS)} if self._resizes else {})
                self.sequences[name] = Sequence(name, seed=self.random.getrandbits(32), **sizes)
            sequence = self.sequences[name]
            anchor = self.random.choice([None, 1, 2, 3])
            steps.append(sequence.next(rows, position=max(0, sequence.position + shift), anchor=anchor))
            contexts.append((sequence.model.rows, anchor, sequence.position))
        self.pending.append((self.client.submit(steps), contexts))

    def collect(self):
        for call, contexts in [each for each in self.pending if each[0].done()]:
            self.pending = [each for each in self.pending if each[0] is not call]
            for draft, (rows, anchor, stop) in zip(call.collect(), contexts, strict=True):
                self.seen[draft.status] += 1
                assert draft.status != "bad_reply", draft.detail
                if draft.status in DRAFTED and anchor is not None:
                    assert (draft.status, draft.ids) in self._right_answers(draft.source, rows, anchor, stop)
                    self.seen["upgraded"] += draft.source.identity != "f00d"
                else:
                    assert not draft.ids

    def _right_answers(self, source, rows, anchor, stop):
        most, shift = min(len(rows), source.window), SHIFTS[source.identity]
        for count in range(most, -1 if self._resizes else most - 1, -1):
            ids = hashed_draft({at: rows[at] for at in range(stop - count, stop)}, anchor, stop - 1)[0]
            yield (
                "ok" if count == min(source.window, stop) else "partial",
                [(each + shift) % VOCAB for each in ids],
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
        weights |= {
            "drop": 6,
            "duplicate": 3,
            "echo": 3,
            "delay": 3,
            "expire": 1,
            "restart": 0.5,
            "upgrade": 0.7,
            "drain": 0.8,
        }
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
            case "drain":
                wire.server.drain(pick([0.0, 0.2, 4.0]))
            case "upgrade":
                identity, window = pick(list(SHIFTS)), {"window": pick(WINDOWS)} if self._resizes else {}
                wire.restart(identity=identity, shift=SHIFTS[identity], **window)
        self.collect()

    def heal(self):
        self.cost = 0.0
        for _ in range(3):
            self.now += 2.0
            self.flow(8)
        assert not self.pending

    def close(self):
        self.client.close()
        for wire in self.wires.values():
            wire.stop()


class CachingWorld(World):
    """A request opens within an earlier one's text, as after an engine's prefix hit.

    Whatever the cache gives it, the drafts must come from the last rows of its own text.
    """

    def __init__(self, seed, replicas, monkeypatch, **options):
        super().__init__(seed, replicas, monkeypatch, resizes=True, **options)
        self._texts = deque([("", [])], maxlen=6)

    def submit(self, *moves):
        steps, contexts, pick = [], [], self.random.choice
        for name, rows, shift in moves:
            if name not in self.sequences:
                scope, tokens = pick(self._texts)
                stop = pick([len(tokens), self.random.randint(0, len(tokens))])
                self.sequences[name] = pick([scope, scope, scope, "", "adapter"]), tokens[:stop]
            scope, tokens = self.sequences[name]
            position = max(0, len(tokens) + shift)
            tokens = (tokens + self.random.choices([1, 2], k=50))[:position]
            tokens += self.random.choices([1, 2], k=rows)
            self.sequences[name] = scope, tokens
            self._texts.append((scope, tokens))
            taps, anchor = taps_of(tokens, scope), pick([None, 1, 2, 3])
            given = None if self.random.random() < 0.03 else tokens
            steps.append(Step(name, taps[position:], position, anchor, tokens=given, scope=scope))
            contexts.append((dict(enumerate(taps)), anchor, len(tokens)))
        self.pending.append((self.client.submit(steps), contexts))

    def act(self):
        if self.random.random() < 0.15:
            self.release(self.random.choice("abcd"))
        elif self.random.random() < 0.4:
            self.flow(3)
        super().act()


@pytest.mark.parametrize(
    "seeds", [range(8), pytest.param(range(8, 200), marks=pytest.mark.slow)], ids=["few", "many"]
)
def test_the_cache_gives_a_request_only_its_own_texts_rows(seeds, monkeypatch):
    seen = Counter()
    for seed in seeds:
        sizes = {"pages": (3, 12, 256)[seed % 3], "keepable": (None, 8)[seed % 4 // 2], "window": WINDOWS[-1]}
        options = {"shares": seed % 8 > 3, "cost": 0.017 * (seed % 5 < 2)}
        with closing(CachingWorld(seed, 1 + seed % 2, monkeypatch, **options, **sizes)) as world:
            for _ in range(400):
                world.act()
            for name in "abcd":
                world.release(name)
            world.heal()
            seen += world.seen
            assert not world.client._dispatcher.prefixes.readers
            for wire in world.wires.values():
                stats = wire.server.metrics.snapshot()
                seen += {name: stats[name] for name in ("prefix_hits", "stored_rows", "evicted_pages")}
                assert stats["cached_pages"] == stats["pool_pages"] - stats["pool_pages_free"], f"seed {seed}"
                assert not stats["slots_used"], f"seed {seed}"
    assert all(
        seen[name] > 10 for name in ("ok", "partial", "prefix_hits", "stored_rows", "evicted_pages")
    ), seen


@pytest.mark.parametrize(
    "seeds", [range(12), pytest.param(range(12, 400), marks=pytest.mark.slow)], ids=["few", "many"]
)
def test_drafts_are_those_of_an_undisturbed_run(seeds, monkeypatch):
    seen = Counter()
    for seed in seeds:
        world = World(
            seed,
            1 + seed % 2,
            monkeypatch,
            resizes=seed % 3 == 2,
            shares=seed % 4 > 1,
            cost=0.017 * (seed % 5 < 2),
        )
        with closing(world):
            for _ in range(400):
                world.act()
            seen += world.seen

            world.release("d")
            world.heal()
            for _ in range(4):  # the first of these may still be judged by the old costs
                world.seen.clear()
                world.submit(*((name, 1, 0) for name in "abc"))
                world.flow(10)
            assert world.seen["ok"] + world.seen["partial"] == 3, f"seed {seed}: drafting did not come back"

            for name in "abc":
                world.release(name)
            world.flow(3)
            assert not any(wire.server._sessions.slots.used for wire in world.wires.values()), f"seed {seed}"
            assert not any(link.requests for link in world.client._dispatcher.links), f"seed {seed}"
    assert all(
        seen[status] > 10
        for status in (
            "ok",
            "partial",
            "timeout",
            "unavailable",
            "full",
            "shed",
            "upgraded",
            "drained",
            "handed over",
        )
    ), seen


@pytest.mark.parametrize("rate", [5e6, 12.5e6, 125e6], ids=["40 Mbit", "100 Mbit", "1 Gbit"])
def test_a_full_size_window_is_resent_in_pieces_without_tripping_the_breaker(rate, monkeypatch):
    with closing(World(0, 1, monkeypatch, width=7680, window=128)) as world:  # V4.1's 3.9 MB
        [wire], [link] = world.wires.values(), world.client._dispatcher.links
        world.submit(("a", 130, 0))
        world.flow(8)
        link.pace.piece_bytes = 1 << 20  # undo what an infinitely fast link has taught it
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
