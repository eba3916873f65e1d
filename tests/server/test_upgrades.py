"""Replicas change their weights under a real generation, and are replaced when they freeze."""

import os
import signal
import sys
import threading
from contextlib import ExitStack

import pytest

from dspark.client import Client
from dspark.drafter import Drafter
from dspark.engines import AcceptanceLog
from dspark.engines.transformers import Engine
from dspark.server import Server
from dspark.server.process import replica
from support.checkpoints import write_tiny_checkpoint
from support.commands import run_json
from support.fake_drafter import PROGRAM, WIDTH, FakeDrafter, Sequence
from support.logs import read_log
from support.sidecar import ANY_PORT, PATIENCE, ProcessSidecar, ThreadSidecar, wait_until
from support.targets import TINY_PAIR, greedy_reference, write_tiny_pair

PROMPTS = [list(range(1, 20)), [5, 9, 2], [7, 7], [3]]
LENGTH = 10


class CountingClient(Client):
    """Patient, except just after a test has stopped a replica, so that no busy machine adds a miss."""

    missed, sources, made, deadline = 0, (), (), PATIENCE

    def step(self, steps, **options):
        drafts = super().step(steps, timeout=self.deadline, **options)
        if not all(draft.ids for draft in drafts):
            self.missed, self.deadline = self.missed + 1, PATIENCE
        self.sources = [draft.source for draft in drafts]
        self.made = [*self.made, *(source.identity for source in self.sources if source)]
        return drafts


def test_a_rolling_upgrade_changes_no_token_and_the_log_says_who_drafted(tmp_path):
    target, checkpoint = write_tiny_pair(tmp_path)
    upgrade = write_tiny_checkpoint(tmp_path / "upgrade", seed=1, **TINY_PAIR)
    with ExitStack() as stack:
        sidecars = [stack.enter_context(ThreadSidecar(Drafter.load(checkpoint))) for _ in range(2)]
        old, path = sidecars[0].drafter.info.identity, tmp_path / "live.jsonl"
        client = stack.enter_context(CountingClient([each.endpoint for each in sidecars], PATIENCE))
        links, log = client._dispatcher.links, stack.enter_context(AcceptanceLog(path, wait=True))
        engine = Engine.load(target, device="cpu", client=client, log=log, batch_size=len(PROMPTS))
        expected = [greedy_reference(engine.model, prompt, LENGTH) for prompt in PROMPTS]

        def generate():
            while True:
                for token in engine.stream(PROMPTS, max_new_tokens=LENGTH):
                    assert not token.completion or token.completion.token_ids == expected[token.prompt_index]
                    yield token

        tokens = generate()

        def until(condition):
            wait_until(lambda: next(tokens) and condition(), pause=0)

        for sidecar, link in zip(sidecars, links, strict=True):
            until(lambda: all(each.requests for each in links) and all(client.sources))
            sidecar.stop()
            client.deadline = 1.0
            until(lambda link=link: link.breaker.is_open and not link.requests and all(client.sources))
            sidecar.start(Drafter.load(upgrade))
            until(lambda link=link: link.info.identity != old and link.info in client.sources)
        for _ in range(2 * LENGTH * len(PROMPTS)):
            next(tokens)
        tokens.close()
        new = client.info.identity
    assert (client.missed, client.counts["partial"]) == (2, 0)

    latest, named = None, []
    for line in read_log(path):
        if line["type"] == "run":
            latest = line["drafter"]
        elif line["type"] == "round" and line["confidences"]:
            named.append(line.get("drafter", latest))
    assert len(named) > 50
    assert named == client.made[: len(named)]
    assert run_json("report", path)["drafters"] == sorted([old, new])
    assert run_json("report", path, "--drafter", old[:12])["rounds"] - named.count(old) in range(5)


def test_a_batch_that_never_returns_ends_the_process(monkeypatch):
    beats, ended = [], threading.Event()

    def exit_(code):
        beats.append(code)
        ended.set()
        server.stop()

    monkeypatch.setattr(replica, "_BEAT_SECONDS", 0.001)
    monkeypatch.setattr(replica.os, "_exit", exit_)
    with Server(FakeDrafter(), ANY_PORT) as server:
        watchdog = threading.Thread(target=replica._watch_loop, args=(server, lambda: beats.append(None)))
        watchdog.start()
        wait_until(lambda: len(beats) > 3)
        assert not ended.is_set()
        server.metrics.ticked_at = float("-inf")
        watchdog.join(PATIENCE)
    assert replica.DEVICE_FAULT_EXIT in beats


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="freezes a process")
def test_a_frozen_replica_is_replaced():
    with ProcessSidecar(WIDTH, replicas=2, program=PROGRAM) as sidecar:
        frozen = sidecar.ready[0]
        os.kill(frozen["pid"], signal.SIGSTOP)
        successor = sidecar.next_ready()
        assert (successor["endpoint"], successor["pid"] != frozen["pid"]) == (frozen["endpoint"], True)
        with Client(frozen["endpoint"], PATIENCE) as client:
            assert Sequence("a").step(client) == "ok"
        assert sidecar.log().count("showed no life") == 1
