"""What dense drafters add to the contract: a limited window, and blocks with an unused row."""

from dataclasses import replace

import pytest

from dspark.client import Client, Step
from dspark.drafter import Drafter
from dspark.drafter.checks.synthetic import DENSE_TINY
from support.checkpoints import FULL_DENSE, tiny_tensors, write_checkpoint
from support.drafting import random_taps
from support.sidecar import PATIENCE, ThreadSidecar
from support.wire import RawClient, entry


@pytest.fixture(scope="module")
def sidecar(tmp_path_factory):
    config = replace(DENSE_TINY, first_draft_row=1, target_layers=None)
    folder = write_checkpoint(tmp_path_factory.mktemp("dense"), tiny_tensors(config), config)
    with ThreadSidecar(Drafter.load(folder, slots=4, window=300)) as running:
        yield running


def test_a_request_that_outgrows_the_window_is_partial_and_still_drafted(sidecar):
    taps = random_taps(301)
    with Client(sidecar.endpoint, PATIENCE) as client:
        [within] = client.step([Step("a", taps[:300], 0, 7)])
        [beyond] = client.step([Step("a", taps[300:], 300, 7)])
        [newest] = client.step([Step("b", taps[1:], 1, 7)])
        assert (client.info.window, client.info.window_is_limit, client.info.target_layers) == (
            300,
            True,
            None,
        )
    assert (within.status, beyond.status, beyond.ids) == ("ok", "partial", newest.ids)
    assert beyond.margins == pytest.approx(newest.margins, abs=1e-4)


def test_depth_counts_rows_and_n_out_counts_drafts(sidecar):
    step = Step("a", random_taps(2), 0, 7)
    with Client(sidecar.endpoint, PATIENCE) as client, RawClient(sidecar.endpoint) as raw:
        assert [len(client.step([step], **lengths)[0].ids) for lengths in ({}, {"depth": 5})] == [4, 4]
        with pytest.raises(ValueError, match="the block's 4 drafts"):
            client.step([step], n_out=5)
        [refused] = raw.step(entry("b", step.taps.numpy(), 0, 7, open=True), n_out=5)
    assert refused["status"] == "unsupported_depth"


def test_a_request_cut_by_a_full_pool_is_partial_and_a_released_one_frees_its_pages(tmp_path):
    folder = write_checkpoint(tmp_path, tiny_tensors(FULL_DENSE), FULL_DENSE)
    drafter, taps = Drafter.load(folder, slots=3, pool_mib=1), random_taps(220)
    with ThreadSidecar(drafter) as sidecar, Client(sidecar.endpoint, PATIENCE) as client:
        first = client.step([Step("a", taps[:200], 0, 7)])
        client.release("a")
        alone = client.step([Step("b", taps[:200], 0, 7)])
        assert drafter.pages.rows_cut == 0
        crowded = client.step([Step("c", taps[:70], 0, 7)]) + client.step([Step("b", taps[200:], 200, 7)])
    assert [draft.status for draft in first + alone + crowded] == ["ok", "ok", "ok", "partial"]
    assert drafter.pages.rows_cut == 48
