"""Many clients for a long time: every draft right, and memory flat."""

import gc
import os
import random
import sys
from collections import Counter
from contextlib import ExitStack

import pytest

from dspark.client import Client
from support.fake_drafter import PROGRAM, VOCAB, Sequence
from support.sidecar import PATIENCE, ProcessSidecar, memory_of, wait_until
from support.simulation import World
from support.wire import RawClient

CLIENTS, SLOTS, WIDTH = 8, 160, 256
STEPS_A_CALL = 4


class Engine:
    """Keeps its share of the slots full of requests that come and go. All engines use the same ids."""

    def __init__(self, client, seed, width=WIDTH):
        self.client, self._random = client, random.Random(seed)
        self._sequences, self._width = {}, width

    def submit(self):
        steps, rng = [], self._random
        names = [f"request-{number}" for number in rng.sample(range(SLOTS // CLIENTS), STEPS_A_CALL)]
        for name in names:
            if name in self._sequences and rng.random() > 0.02:
                sequence = self._sequences[name]
                shift = rng.choices([0, -3, 5], [98, 1, 1])[0]
                steps.append(sequence.next(rng.randint(1, 6), position=max(0, sequence.position + shift)))
            else:
                self.client.release(name)
                self._sequences[name] = Sequence(name, width=self._width, seed=rng.getrandbits(32))
                steps.append(self._sequences[name].next(rng.randint(1, 40)))
        return self.client.submit(steps), [self._sequences[name].expected for name in names]


@pytest.mark.skipif(sys.platform != "linux", reason="reads memory from /proc")
@pytest.mark.parametrize("turns", [40, pytest.param(800, marks=pytest.mark.slow)])
def test_soak_under_overload_and_upgrades(turns, monkeypatch):
    """On a scripted clock: three engines offer two replicas more than fits, while those change weights."""
    statuses, samples = Counter(), []
    with World(monkeypatch) as world:
        hosts = [world.host(lambda requests: 0.012 * requests, slots=SLOTS, width=2048) for _ in range(2)]
        engines = [Engine(world.client(), seed, width=2048) for seed in range(3)]
        for turn in range(1, turns + 1):
            if turn % 10 == 0:
                hosts[turn // 10 % 2].start(identity=str(turn), shift=turn)
            for pending, expected in [engine.submit() for engine in engines]:
                for draft, (status, ids) in zip(pending.collect(), expected, strict=True):
                    statuses[draft.status.value] += 1
                    if draft.ids:
                        shift = int(draft.source.identity.replace("f00d", "0"))
                        assert (draft.status, draft.ids) == (status, [(each + shift) % VOCAB for each in ids])
            world.sleep(0.02)
            if turn % (turns // 4) == 0:
                gc.collect()
                samples.append((memory_of("self") >> 20, len(os.listdir("/proc/self/fd"))))
    print(f"\n{turns} turns: {dict(statuses)}; MiB and descriptors at each quarter: {samples}")
    assert statuses["ok"] > 2 * turns < statuses["shed"]
    assert "bad_reply" not in statuses
    if turns > 100:  # until then the windows are still filling
        assert samples[-1][0] - samples[1][0] < 16
        assert samples[-1][1] <= samples[0][1] + 8


@pytest.mark.skipif(sys.platform != "linux", reason="reads memory from /proc")
@pytest.mark.parametrize("calls", [800, pytest.param(100_000, marks=pytest.mark.slow)])
def test_soak(calls):
    turns, samples, statuses = calls // CLIENTS, [], Counter()
    with ProcessSidecar(WIDTH, "--slots", SLOTS, "--idle-timeout", 3600, program=PROGRAM) as sidecar:
        with ExitStack() as stack:
            engines = [
                Engine(stack.enter_context(Client(sidecar.endpoint, PATIENCE)), seed)
                for seed in range(CLIENTS)
            ]
            for turn in range(1, turns + 1):
                for pending, expected in [engine.submit() for engine in engines]:
                    drafts = pending.collect()
                    assert [(draft.status, draft.ids) for draft in drafts] == expected
                    statuses.update(draft.status.value for draft in drafts)
                if turn % (turns // 4) == 0:
                    samples.append((memory_of(sidecar.process.pid), memory_of("self")))
            observer = stack.enter_context(RawClient(sidecar.endpoint, hello=False))
            stats = observer.stats()
        with RawClient(sidecar.endpoint, hello=False) as observer:
            wait_until(lambda: observer.stats()["slots_used"] == 0)

    server, clients = ([round(size / 2**20, 1) for size in sizes] for sizes in zip(*samples, strict=True))
    print(f"\n{calls} calls: {dict(statuses)}; MiB at each quarter: server {server}, clients {clients}")
    assert stats["slots_used"] == SLOTS
    assert stats["rounds"]["ok"] + stats["rounds"]["partial"] == calls * STEPS_A_CALL
    assert server[-1] - server[0] < 4
    assert clients[-1] - clients[0] < 4
