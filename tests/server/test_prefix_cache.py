"""The prefix cache over the wire, with each family's real drafter and its pool."""

import os
from dataclasses import replace

import pytest

from dspark.client import Client, Step
from dspark.drafter import Drafter
from dspark.drafter.checks.synthetic import DENSE_TINY, DFLASH2_TINY, V4_TINY, V41_TINY
from dspark.protocol.messages import KEY_BYTES
from dspark.protocol.window import PAGE_ROWS
from support.checkpoints import tiny_tensors, write_checkpoint
from support.drafting import random_taps
from support.sidecar import PATIENCE, ThreadSidecar, wait_until
from support.wire import RawClient, entry

FULL = replace(DENSE_TINY, sliding_windows=(None, None))
FAMILIES = {"v41": V41_TINY, "v4": V4_TINY, "full": FULL, "mixed": DENSE_TINY, "sliding": DFLASH2_TINY}


def load(config, folder, **options):
    return Drafter.load(write_checkpoint(folder, tiny_tensors(config), config), dtype="float32", **options)


def pages_used(sidecar):
    stats = sidecar.server.metrics.snapshot()
    return stats["pool_pages"] - stats["pool_pages_free"]


def assert_same(draft, expected):
    assert (draft.status, draft.ids) == ("ok", expected.ids)
    assert draft.margins == pytest.approx(expected.margins, abs=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_hit_drafts_as_the_whole_prompt_does(family, tmp_path):
    drafter = load(FAMILIES[family], tmp_path, slots=3)
    taps, tokens = random_taps(330), list(range(330))
    with ThreadSidecar(drafter) as sidecar, Client(sidecar.endpoint, PATIENCE) as client:
        client.step([Step("first", taps[:300], 0, 7, tokens=tokens)])
        for start in range(300, 321, 7):
            client.step([Step("first", taps[start : start + 7], start, 7, tokens=tokens)])
        for position in (321, 303, 288, 175, 33, 3):
            if position == 288:
                client.release("first")
            own, text = taps[:330].clone(), [*tokens[:position], *range(1000, 1330)]
            own[position : position + 4] = -taps[:4]
            stop = position + 2
            hit, whole = client.step(
                [Step("hit", own[position:stop], position, 7, tokens=text), Step("whole", own[:stop], 0, 7)]
            )
            assert_same(hit, whole)
            assert hit.restored == min(position, drafter.info.window - 2)
            rows = own[stop : stop + 2]
            assert_same(*client.step([Step("hit", rows, stop, 9, tokens=text), Step("whole", rows, stop, 9)]))
            client.release("hit", "whole")
        [miss] = client.step([Step("miss", taps[175:177], 175, 7, tokens=tokens, scope="adapter")])
        assert (miss.status, miss.restored) == ("partial", 0)


def test_sixteen_requests_hold_their_shared_rows_once(tmp_path):
    shared, own = 3000, 40
    drafter, taps = load(FULL, tmp_path, slots=16), random_taps(shared + own)
    texts = [[*range(shared), *[index] * own] for index in range(16)]
    steps = [Step(str(index), taps[shared:], shared, 7, tokens=text) for index, text in enumerate(texts)]
    steps[5] = replace(steps[5], taps=taps, position=0)
    with ThreadSidecar(drafter) as sidecar, Client(sidecar.endpoint, PATIENCE) as client:
        drafts = client.step(steps)
        for draft in drafts:
            assert_same(draft, drafts[5])
        assert shared < pages_used(sidecar) * PAGE_ROWS <= 1.2 * shared + 16 * own


def test_the_cache_gives_way_to_a_live_request(tmp_path):
    drafter = load(FULL, tmp_path, slots=2, pool_mib=1)
    rows = (drafter.pages.total - 1) * PAGE_ROWS
    taps = random_taps(rows)
    with ThreadSidecar(drafter) as sidecar, Client(sidecar.endpoint, PATIENCE) as client:
        [first] = client.step([Step("first", taps, 0, 7, tokens=[1] * rows)])
        client.release("first")
        wait_until(lambda: sidecar.server.metrics.snapshot()["cached_pages"] == rows // PAGE_ROWS)
        assert_same(client.step([Step("second", taps, 0, 7, tokens=[2] * rows)])[0], first)
        stats = sidecar.server.metrics.snapshot()
        assert (stats["evicted_pages"] >= rows // PAGE_ROWS - 1, stats["cut_rows"]) == (True, 0)


@pytest.mark.slow
def test_a_32k_token_request_and_its_next_turn_are_whole_with_default_options(tmp_path):
    """Its rows are over the client's memory cap, and each of the server's limits."""
    config, rows = replace(FULL, hidden_size=768, max_positions=40960), 32768
    drafter, tokens = load(config, tmp_path), list(range(rows + 5000))
    taps = random_taps(512).repeat(1, config.tap_width // FULL.tap_width).repeat(rows // 512, 1)
    assert taps.nbytes > 256 << 20

    def first_drafts(client, name, position, prompt):
        while not (draft := client.step([Step(name, prompt, position, 7, tokens=tokens)])[0]).ids:
            position, prompt = position + len(prompt), taps[:0]
        return draft

    with ThreadSidecar(drafter) as sidecar, Client(sidecar.endpoint) as client:
        client.wait_ready()
        client.timeout = 1.0  # a CPU's draft from so many rows outlasts a card's deadline
        assert first_drafts(client, "first", 0, taps).status == "ok"
        client.release("first")
        assert first_drafts(client, "next", rows, taps[:5]).status == "ok"
        assert client.restored_rows == rows


def test_a_long_prompt_gets_the_pages_that_its_own_step_releases(tmp_path):
    drafter = load(DENSE_TINY, tmp_path, slots=3, pool_mib=1)
    taps = random_taps(drafter.pages.total // 3 * PAGE_ROWS)
    assert len(taps) > drafter.pages.keepable
    longest, keys = random_taps(len(taps) + 2 * PAGE_ROWS).numpy(), os.urandom(KEY_BYTES * (len(taps) + 1))
    with ThreadSidecar(drafter) as sidecar, RawClient(sidecar.endpoint) as client:
        client.step(entry("live", longest, 0, open=True), entry("ended", taps.numpy(), 0, open=True))
        client.step(entry("new", taps.numpy(), 0, open=True, keys=keys), release=["ended"])
        assert client.stats()["cut_rows"] == 0
