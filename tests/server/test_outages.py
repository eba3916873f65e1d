"""Real sidecar processes are frozen, killed and restarted under a real generation."""

import os
import signal
import sys
import time
from pathlib import Path

import pytest

from dspark.client import Client
from dspark.drafter import Drafter
from dspark.engines.transformers import Engine
from support.sidecar import PATIENCE, ProcessSidecar, wait_until
from support.targets import greedy_reference, write_tiny_pair

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads scheduling delays from /proc")

OPTIONS = ("--kv-format", "none", "--batch-sizes", "1,2", "--depths", "5", "--no-self-check")
TIMEOUT = 0.5
NOISE = 0.25  # what remains once waiting for a core is taken out: mostly Python's garbage collector
PROMPTS = [list(range(1, 40)), [5, 9, 2]]
LENGTH = 24


def own_time():
    """A clock that stands still while this thread waits for a core."""
    return time.monotonic() - int(Path("/proc/thread-self/schedstat").read_text().split()[1]) / 1e9


class WatchedClient(Client):
    """Times each call, and checks each draft against an undisturbed drafter's."""

    def __init__(self, endpoint, drafter):
        super().__init__(endpoint, TIMEOUT)
        self.longest, self.drafted_at, self.is_drafting = 0.0, None, False
        self._drafter, self._slots = drafter, {}

    def step(self, steps, **options):
        started = own_time()
        drafts = super().step(steps, **options)
        self.longest = max(self.longest, own_time() - started)
        self.is_drafting = all(draft.status == "ok" for draft in drafts)
        for step, draft in zip(steps, drafts, strict=True):
            slot = self._slots.setdefault(step.request_id, len(self._slots) % len(PROMPTS))
            stop = step.position + len(step.taps)
            self._drafter.insert([slot] * len(step.taps), range(step.position, stop), step.taps)
            assert draft.status != "partial"
            if draft.ids:
                expected = self._drafter.draft([slot], [step.anchor], [stop - 1])
                assert draft.confidences[0] == pytest.approx(expected.confidences[0, 0].item(), abs=1e-4)
                assert draft.margins[0] == pytest.approx(expected.margins[0, 0].item(), abs=1e-3)
        return drafts


class Generation:
    """Generates the same answers over and over, one token at a time, and checks each."""

    def __init__(self, target, client):
        self.client, self._engine = client, Engine.load(target, device="cpu", client=client)
        self._expected = [greedy_reference(self._engine.model, prompt, LENGTH) for prompt in PROMPTS]
        self._tokens, self._answers = self._generate(), 0

    def _generate(self):
        while True:
            for token in self._engine.stream(PROMPTS, max_new_tokens=LENGTH):
                if token.completion:
                    assert token.completion.token_ids == self._expected[token.prompt_index]
                    self._answers += 1
                yield token

    def until(self, condition):
        """Returns how long that took."""
        started = own_time()
        wait_until(lambda: next(self._tokens) and condition(), pause=0.02)
        return own_time() - started

    def until_drafting(self, is_drafting=True):
        return self.until(lambda: self.client.is_drafting == is_drafting)

    def finish(self):
        answers = self._answers + len(PROMPTS)
        self.until(lambda: self._answers >= answers)
        assert self.client.longest < TIMEOUT + NOISE
        print(f"\nlongest call {self.client.longest:.4f} s of {TIMEOUT} s; {dict(self.client.counts)}")


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    target, checkpoint = write_tiny_pair(tmp_path_factory.mktemp("pair"))
    return target, checkpoint, Drafter.load(checkpoint, kv_format="none")


def test_a_sidecar_is_frozen_killed_and_restarted(pair):
    target, checkpoint, drafter = pair
    with ProcessSidecar(checkpoint, *OPTIONS) as sidecar, WatchedClient(sidecar.endpoint, drafter) as client:
        generation, resumed = Generation(target, client), []
        for fail, mend in ((sidecar.freeze, sidecar.thaw), (sidecar.kill, sidecar.start)):
            generation.until_drafting()
            fail()
            generation.until_drafting(False)
            down = client.counts["unavailable"]
            generation.until(lambda down=down: client.counts["unavailable"] > down + 6)
            mend()
            resumed.append(generation.until_drafting())
        generation.finish()
        print(f"drafting resumed after {resumed} s")
        assert max(resumed) < 2

        sidecar.process.stdin.close()
        assert sidecar.process.wait(PATIENCE) == 0


def test_one_of_two_replicas_is_killed(pair):
    target, checkpoint, drafter = pair
    with (
        ProcessSidecar(checkpoint, *OPTIONS, replicas=2) as sidecar,
        WatchedClient(sidecar.endpoint, drafter) as client,
    ):
        generation, (victim, survivor) = Generation(target, client), sidecar.ready
        generation.until(
            lambda: client.is_drafting and all(link.requests for link in client._dispatcher.links)
        )
        sidecar.freeze()  # the supervisor, so that it cannot bring the replica back yet
        os.kill(victim["pid"], signal.SIGKILL)
        generation.until_drafting(False)
        resumed = generation.until_drafting()
        print(f"\ndrafting resumed after {resumed} s")
        assert resumed < 2
        generation.finish()

        sidecar.thaw()
        successor = sidecar.next_ready()
        assert successor["endpoint"] == victim["endpoint"]
        generation.until(
            lambda: client.is_drafting and all(link.requests for link in client._dispatcher.links)
        )
        assert sidecar.stop() == 0
        assert not any(Path(f"/proc/{line['pid']}").exists() for line in (successor, survivor))
