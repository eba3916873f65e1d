"""The pool: memory follows rows, a prefix is stored once, and no layout of pages changes a draft."""

import random
from dataclasses import replace
from functools import partial

import pytest
import torch

from dspark.drafter import Drafter, SelfCheckError, loading
from dspark.drafter.checks.recorder import record
from dspark.drafter.checks.synthetic import named_weights
from dspark.drafter.runtime.runner import GraphKey, Runner
from dspark.drafter.runtime.storage import Storage
from dspark.exl3.capture import uncaptured
from dspark.protocol.window import PAGE_ROWS, held_after
from support.checkpoints import write_family, write_tiny_checkpoint
from support.drafting import assert_same_bits, assert_same_values, feed, fields, random_taps

KINDS = {
    "full": {"sliding_windows": (None, None)},
    "mixed": {"stages": 5, "sliding_windows": (9, None, 9, None, 9)},
    "latent": {"family": "dense-latent", "sliding_windows": (None, None)},
    "sliding": {"sliding_windows": (40, 40)},
}


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    folders = {"v41": write_tiny_checkpoint(tmp_path_factory.mktemp("v41"), window=7)}
    for kind, sizes in KINDS.items():
        folders[kind] = write_family(tmp_path_factory.mktemp(kind), **{"family": "dense"} | sizes)
    return lambda kind, device="cpu", **options: Drafter.load(
        folders[kind], device, "float32", "none", **options
    )


def used(drafter):
    return drafter.pages.total - drafter.pages.free


def draft(drafter, slot):
    return fields(drafter.draft([slot], [11], [drafter.held_range(slot).stop - 1]))


def test_sixteen_requests_store_a_shared_prefix_once(load):
    drafter, shared = load("full"), random_taps(3000)
    pages = drafter.pages.insert(0, 0, shared)
    for slot in range(16):
        assert drafter.pages.restore(slot, pages, 3000) == range(3000)
        feed(drafter, slot, random_taps(9, seed=slot + 1), start=3000)
    assert used(drafter) * PAGE_ROWS <= 1.2 * 3000 + 16 * 9
    assert drafter.memory_table()["pages"] == (used(drafter) + 16) * drafter.pages.page_bytes
    restored = draft(drafter, 5)
    drafter.reset_slots(range(16))
    drafter.pages.release(pages)
    assert used(drafter) == 0
    feed(drafter, 0, torch.cat([shared, random_taps(9, seed=6)]))
    assert_same_values(restored, draft(drafter, 0))


def test_by_default_a_long_request_keeps_every_row(load):
    drafter = load("full")
    feed(drafter, 3, random_taps(33_000))
    assert drafter.draft([3], [11], [32_999]).finite.all()
    assert (drafter.held_range(3), drafter.cut_slots, used(drafter)) == (range(33_000), set(), 2063)


@pytest.mark.parametrize("kind", ["full", "mixed", "latent"])
def test_the_layout_of_pages_changes_no_bit(load, kind, device):
    tidy, scattered = (load(kind, device, slots=3, window=window) for window in (150, 1000))
    taps = random_taps(150)
    for start in range(0, 150, 10):
        feed(scattered, start % 20 // 10, random_taps(20, seed=1), start)
        for drafter in (tidy, scattered):
            feed(drafter, 2, taps[start : start + 10], 77 + start)
    assert_same_bits(draft(scattered, 2), draft(tidy, 2))


@pytest.mark.parametrize("kind", ["full", "mixed"])
def test_paging_adds_no_launch(load, kind):
    probe, key = load(kind, window=64).probe, GraphKey(2, 5, 5, 12)
    rings = Storage(
        torch.zeros(probe.config.stages, 17, 64, probe.config.ring_width), probe.storage.pool, None
    )
    work = []
    for storage in (probe.storage, rings):
        runner = Runner(probe.model, probe.config, storage, probe.last_position, [key], uncaptured)
        work.append([item.name for item in record(partial(runner.run_eagerly, key)).work])
    assert work[0] == work[1]


@pytest.mark.parametrize("kind", ["v41", *KINDS])
def test_a_restored_window_drafts_as_the_original_at_any_position(load, kind, device):
    drafter, taps = load(kind, device, slots=2), random_taps(200)
    drafter.capture(batch_sizes=(), insert_rows=(32,))  # so that there are padding rows
    pages = drafter.pages.write(0, taps[:96]) + drafter.pages.insert(0, 96, taps[96:])
    assert [position for page in pages for position in page.held] == list(range(200))
    for stop in (1, 16, 97, 150, 200):
        assert drafter.pages.restore(0, pages, stop) == range(stop)[-drafter.info.window :]
        drafter.reset_slots([1])
        feed(drafter, 1, taps[:stop])
        assert_same_values(draft(drafter, 0), draft(drafter, 1))
        feed(drafter, 0, random_taps(3, seed=1), stop)  # which must not reach the pages
    assert not drafter.cut_slots


def test_a_full_pool_empties_the_cache_and_then_cuts_the_longest_request(load):
    drafter, taps = load("full", slots=3, pool_mib=1), random_taps(200)
    assert drafter.pages.total == 16
    cache = drafter.pages.write(0, taps[:64])
    drafter.pages.reclaim = lambda: bool(cache) and not drafter.pages.release([cache.pop()])
    feed(drafter, 0, taps)
    assert (len(cache), drafter.pages.rows_cut) == (3, 0)
    feed(drafter, 1, taps[:70])
    assert (cache, drafter.pages.rows_cut, drafter.pages.write(0, taps)) == ([], 32, [])
    assert (drafter.held_range(0), drafter.held_range(1)) == (range(32, 200), range(70))
    cut, _ = draft(drafter, 0), draft(drafter, 1)
    assert drafter.cut_slots == {0}
    drafter.reset_slots([0, 1])
    feed(drafter, 2, taps[32:], start=32)
    assert_same_values(cut, draft(drafter, 2))
    assert not drafter.cut_slots


def test_a_full_pool_cuts_nothing_to_copy_a_page_that_only_the_cache_shares(load):
    drafter, taps = load("full", slots=1, pool_mib=1), random_taps(256)
    cache = drafter.pages.insert(0, 0, taps[:250])
    drafter.pages.reclaim = lambda: bool(cache) and not drafter.pages.release([cache.pop()])
    feed(drafter, 0, taps[250:], start=250)
    assert (drafter.held_range(0), len(cache)) == (range(256), 15)


def test_a_full_pool_takes_no_more_of_a_shared_prefix_than_it_needs(load):
    drafter, taps = load("full", slots=2, pool_mib=1), random_taps(257)
    pages = drafter.pages.insert(0, 0, taps[:160])
    drafter.pages.restore(1, pages, 160)
    drafter.pages.release(pages)
    feed(drafter, 0, taps[160:], start=160)
    assert (drafter.held_range(0), drafter.held_range(1)) == (range(16, 257), range(16, 160))


def test_a_sliding_layer_beside_full_ones_has_a_ring_of_its_own_size(load):
    drafter, taps = load("mixed", slots=2), random_taps(200)
    assert drafter.probe.storage.ring.shape[:3] == (3, 3, 9 + 64)
    feed(drafter, 0, taps)
    for last, is_cut in [(135, False), (134, True)]:
        drafter.reset_slots([1])
        feed(drafter, 1, taps[: last + 1])
        earlier = fields(drafter.draft([0], [11], [last]))
        assert drafter.cut_slots == ({0} if is_cut else set())
        assert torch.allclose(earlier[2], draft(drafter, 1)[2], atol=1e-4) != is_cut


@pytest.mark.parametrize("kind", ["v41", "full", "mixed"])
def test_random_use_of_a_small_pool_never_shows_a_wrong_row_or_leaks_a_page(load, kind):
    """A row is one of two for its position. Slots and pages are modelled as {position: which}."""
    drafter = load(kind, slots=3, pool_mib=1, **({} if kind == "v41" else {"window": 150}))
    probe, pages, rng, taps = (
        drafter.probe,
        drafter.pages,
        random.Random(0),
        random_taps(800).view(2, 400, -1),
    )
    rings = torch.zeros(probe.config.stages, 2, 400, probe.config.ring_width)
    indices = torch.arange(800)
    probe.model.insert(rings, indices // 400, indices % 400, taps.flatten(0, 1))
    slots, cache, restored = [{}, {}, {}], [], 0

    def reclaim():
        return bool(cache) and not pages.release([cache.pop(0)[0]])

    def note(fresh, rows):
        cache.extend((page, {position: rows[position] for position in page.held}) for page in fresh)

    for turn in range(300):
        pages.reclaim = reclaim if turn % 100 < 80 else None  # at times the cache holds on to its pages
        slot, which, action = rng.randrange(3), rng.randrange(2), rng.choice("aaaaikkwrrx")
        before = drafter.held_range(slot)
        start = max(before.stop + rng.choice([0, 0, 0, 0, 0, -3, -40, 5]), 0) % 280
        stop = start + rng.choice([1, 3, 6, 20, 110])
        rows = dict.fromkeys(range(start, stop), which)
        if action in "ai":
            slots[slot] |= rows
            if action == "a":
                feed(drafter, slot, taps[which, start:stop], start)
            else:
                note(pages.insert(slot, start, taps[which, start:stop]), slots[slot])
            due, held = held_after(before, start, stop - start, drafter.info.window), drafter.held_range(slot)
            assert held == due or (pages.rows_cut and held.start > due.start and held.stop == stop)
        elif action == "k":
            note(pages.keep(slot, 0, 400), slots[slot])
        elif action == "w":
            note(pages.write(start, taps[which, start:stop]), rows)
        elif action == "r" and cache:
            chosen = sorted({min(rows) // 16: (page, rows) for page, rows in cache}.items())
            stop = rng.choice(rng.choice(chosen)[1][0].held) + 1
            held = pages.restore(slot, [page for _, (page, _) in chosen], stop)
            assert held.stop == stop
            slots[slot] = {position: which for _, (_, rows) in chosen for position, which in rows.items()}
            restored += len(held)
        else:
            drafter.reset_slots([slot])
        for slot, rows in enumerate(slots):
            held, whole = drafter.held_range(slot), drafter._windows.whole_rows(slot)
            got = probe.storage.rows(probe.config.paged_stages, slot, torch.tensor(held, dtype=torch.int64))
            for stage, is_paged in enumerate(probe.config.paged_stages):
                seen = list(held if is_paged else whole)
                expected = rings[stage, [rows[position] for position in seen], seen]
                assert torch.allclose(got[stage, len(held) - len(seen) :], expected, atol=1e-4), turn
    assert restored > 100
    assert bool(pages.rows_cut) == (kind != "v41")
    drafter.reset_slots(range(3))
    pages.release(page for page, _ in cache)
    assert used(drafter) == 0


@pytest.mark.parametrize("kind", ["v41", "mixed"])
def test_two_parts_of_a_page_join(load, kind):
    drafter, taps = load(kind, slots=2), random_taps(14)
    feed(drafter, 0, taps[9:], start=9)
    [older], [newer] = drafter.pages.write(0, taps[:11]), drafter.pages.keep(0, 0, 99)
    with pytest.raises(ValueError, match="not consecutive parts"):
        drafter.pages.join(newer, older)
    whole = drafter.pages.join(older, newer)
    drafter.pages.release([older, newer])
    drafter.pages.restore(0, [whole], 14)
    feed(drafter, 1, taps)
    assert_same_values(draft(drafter, 0), draft(drafter, 1))
    for misuse in (drafter.pages.release, lambda pages: drafter.pages.restore(0, pages, 5)):
        with pytest.raises(ValueError, match="has been released"):
            misuse([older])
    assert drafter.held_range(0).stop == 14


@pytest.mark.parametrize("kind", ["full", "mixed"])
def test_the_self_check_passes_and_keeps_the_pages(load, kind, device):
    drafter = load(kind, device, slots=2)
    feed(drafter, 0, random_taps(40))
    before = draft(drafter, 0)
    drafter.capture(batch_sizes=(1,), insert_rows=(8,))
    drafter.self_check()
    assert_same_bits(draft(drafter, 0), before)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pool_mib": 1}, "16 slots need a --pool-mib of at least 2"),
        ({"pool_mib": -1}, "pool_mib must be"),
        ({"pool_share": 2}, "pool_share must be"),
    ],
)
def test_a_bad_pool_is_named(load, options, message):
    with pytest.raises(ValueError, match=message):
        load("full", **options)


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("attend_grouped", lambda op: lambda *args: op(*args[:-1], args[-1].roll(1, 1) // 2)),
        ("store_keys_and_values", lambda op: lambda *args: op(*args[:-1], None)),
    ],
)
def test_the_self_check_names_a_kernel_that_misuses_the_table(load, name, spoil):
    drafter = load("full")
    ops = drafter._parts.ops
    drafter._parts.ops = ops.replacing(**{name: spoil(getattr(ops, name))})
    with pytest.raises(SelfCheckError, match=f"{name} is off by"):
        drafter.self_check()


def test_the_default_pool_follows_the_card(monkeypatch):
    weights, card = named_weights("qwen3-8b", meta=True), torch.device("cuda", 0)
    least = loading.least_storage(weights.config, 16, torch.bfloat16)
    sizes = []
    for free in (0, 3 << 30, 20 << 30):
        monkeypatch.setattr(loading, "card_memory", lambda device, free=free: (free, 24 << 30))
        spare = loading.spare_bytes(weights, least, card)
        sizes.append(loading.default_storage(weights.config, least, spare, 0.8).pool.nbytes)
    assert least.pool.nbytes == sizes[0] < sizes[1] < 2 << 30
    assert 14 << 30 < sizes[2] < 16 << 30
    config = replace(weights.config, window=20_000)  # a window that was asked for outweighs a small share
    assert loading.default_storage(config, least, spare, 0.1, 20_000).pool.shape[1] > 16 * 20_000 / PAGE_ROWS
