"""A request's drafts depend on its own window and anchor, and on nothing else."""

from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dspark.drafter import Drafter
from support.drafting import WINDOW, assert_same_bits, assert_same_values, feed, fields, random_taps


@pytest.fixture
def drafter(each_tiny, device):
    drafter = Drafter.load(each_tiny, device, torch.float32, "none", slots=24)
    for slot in range(6):
        feed(drafter, slot, random_taps(3 + 5 * slot, seed=slot))
    return drafter


def draft(drafter, slots, **options):
    lasts = [drafter.held_range(slot)[-1] for slot in slots]
    return drafter.draft(slots, [10 + slot for slot in slots], lasts, **options)


def test_batch_mates_change_no_bit_within_a_graph_key(drafter):
    drafter.capture(batch_sizes=(3,), depths=(5,), insert_rows=())
    alone = fields(draft(drafter, [2]), 0)
    assert_same_bits(fields(draft(drafter, [2, 0, 5]), 0), alone)
    assert_same_bits(fields(draft(drafter, [2, 4]), 0), alone)
    assert_same_values(fields(draft(drafter, [1, 3, 2]), 2), alone)


def test_batches_of_any_size_are_padded_or_split(drafter):
    alone = [fields(draft(drafter, [slot]), 0) for slot in range(6)]
    slots = [index % 6 for index in range(19)]
    eager = draft(drafter, slots)
    drafter.capture(batch_sizes=(1, 4), depths=(5,), insert_rows=())
    for out in (eager, draft(drafter, slots)):
        for row, slot in enumerate(slots):
            assert_same_values(fields(out, row), alone[slot])


@pytest.mark.parametrize("captured", [False, True])
def test_n_out_only_trims(drafter, captured):
    if captured:
        drafter.capture(batch_sizes=(2,), depths=(5,), n_outs=(3, 5), insert_rows=())
    whole = draft(drafter, [1, 4])
    for n_out in range(1, 5):
        assert_same_values(fields(draft(drafter, [1, 4], n_out=n_out)), fields(whole, n_out=n_out))


def test_a_shorter_depth_is_never_served_by_a_longer_block(drafter):
    shorter = fields(draft(drafter, [3], depth=4))
    drafter.capture(batch_sizes=(1,), depths=(5,), insert_rows=())
    assert_same_bits(fields(draft(drafter, [3], depth=4)), shorter)
    assert not torch.allclose(draft(drafter, [3], n_out=4).margins.cpu(), shorter[2], atol=1e-3)


@pytest.fixture(scope="module")
def bucketed(each_tiny):
    drafter = Drafter.load(each_tiny, kv_format="none")
    drafter.capture(batch_sizes=(1,), depths=(5,), insert_rows=(2, 8))
    return drafter


@given(cuts=st.sets(st.integers(1, 44), max_size=8), joint=st.booleans())
def test_any_split_of_the_taps_gives_the_same_drafts(bucketed, cuts, joint):
    taps, edges = random_taps(45), [0, *sorted(cuts)]
    bucketed.reset_slots([0, 1])
    feed(bucketed, 0, taps, start=100)
    for start, stop in pairwise(edges):
        feed(bucketed, 1, taps[start:stop], start=100 + start)
    tail, positions = taps[edges[-1] :], range(100 + edges[-1], 145)
    if joint:
        out = bucketed.step([1], [7], [144], tap_slots=[1] * len(tail), tap_positions=positions, taps=tail)
    else:
        bucketed.insert([1] * len(tail), positions, list(tail.split(3)))
        out = bucketed.draft([1], [7], [144])
    assert_same_values(fields(out), fields(bucketed.draft([0], [7], [144])))


def test_rows_of_several_slots_may_come_shuffled(drafter):
    taps = random_taps(60)
    slots, positions = torch.arange(60) // 30 + 10, torch.arange(60) % 30
    order = torch.randperm(60, generator=torch.Generator().manual_seed(0))
    drafter.insert(slots[order], positions[order], taps[order])
    feed(drafter, 12, taps[:30])
    feed(drafter, 13, taps[30:])
    shuffled, ordered = (drafter.draft(pair, [3, 4], [29, 29]) for pair in ([10, 11], [12, 13]))
    assert_same_values(fields(shuffled), fields(ordered))


@pytest.mark.parametrize("rows", [0, 1, WINDOW - 1])
def test_nan_in_invalid_cells_has_no_effect(drafter, rows):
    feed(drafter, 9, random_taps(rows), start=40)
    clean = fields(drafter.draft([9], [5], [39 + rows]))
    drafter._storage.ring.fill_(torch.nan)
    drafter._storage.pool[:, :100] = torch.nan
    drafter.reset_slots([9])
    feed(drafter, 9, random_taps(rows), start=40)
    poisoned = drafter.draft([9], [5], [39 + rows])
    assert poisoned.finite.all()
    assert_same_bits(fields(poisoned), clean)


@pytest.mark.parametrize("start", [0, 28], ids=["shorter prompt", "prefix hit at the old end"])
def test_a_slots_previous_owner_has_no_effect(drafter, start):
    assert drafter.held_range(5).stop == 28
    drafter.reset_slots([5])
    for slot in (5, 9):
        feed(drafter, slot, random_taps(4, seed=99), start)
    reused, fresh = (fields(drafter.draft([slot], [5], [start + 3])) for slot in (5, 9))
    assert_same_bits(reused, fresh)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_bad_taps_fail_their_own_request_alone(drafter, value):
    healthy = fields(draft(drafter, [0, 1]), 0)
    taps = random_taps(1)
    taps[0, 7] = value
    feed(drafter, 1, taps, start=8)
    out = draft(drafter, [0, 1])
    assert out.finite.tolist() == [True, False]
    assert 0 <= out.ids.min() <= out.ids.max() < drafter.info.vocab_size
    assert_same_bits(fields(out, 0), healthy)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_huge_taps_are_scaled_per_row(each_tiny, device, dtype):
    drafter = Drafter.load(each_tiny, device, dtype)
    taps = random_taps(3)
    scaled = drafter.main_x(taps * torch.tensor([[1.0], [2.0**18], [2.0**100]]))
    torch.testing.assert_close(
        scaled, drafter.main_x(taps), atol=0.05 if dtype.itemsize == 2 else 1e-5, rtol=0
    )
