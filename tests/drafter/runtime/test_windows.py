import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dspark.drafter import Drafter
from support.drafting import WINDOW, assert_same_bits, assert_same_values, feed, fields, random_taps


@pytest.fixture(scope="module")
def loaded(tiny):
    return Drafter.load(tiny, kv_format="none", slots=4)


@pytest.fixture
def drafter(loaded):
    loaded.reset_slots(range(4))
    loaded.set_query_clamp(None)
    return loaded


@given(
    st.lists(
        st.tuples(st.sampled_from([0, 0, 0, 1, 3, -1, -5, -20]), st.integers(1, 20)), min_size=1, max_size=6
    )
)
def test_appends_gaps_and_rewinds_follow_a_simple_model(loaded, moves):
    loaded.reset_slots([0, 1])
    rows, stop = {}, 0
    for seed, (jump, count) in enumerate(moves):
        start = max(0, stop + jump)
        stop, taps = start + count, random_taps(count, seed)
        feed(loaded, 0, taps, start)
        older = {p: row for p, row in rows.items() if p < start} if start - 1 in rows else {}
        rows = older | dict(enumerate(taps, start))
        rows = {position: row for position, row in rows.items() if position >= stop - WINDOW}
        assert list(loaded.held_range(0)) == sorted(rows)
    feed(loaded, 1, torch.stack(list(rows.values())), min(rows))
    got, expected = (loaded.trace([slot], [9], [stop - 1])["logits"] for slot in (0, 1))
    torch.testing.assert_close(got, expected, atol=1e-4, rtol=0)


def test_a_gap_inside_one_insert_keeps_the_later_run(drafter):
    drafter.insert([0] * 5, [0, 1, 2, 6, 7], random_taps(5))
    assert drafter.held_range(0) == range(6, 8)


def test_the_whole_window_counts(drafter):
    feed(drafter, 0, random_taps(40))
    margins = [drafter.draft([0], [9], [39], context_start=[start]).margins for start in (0, 24, 25)]
    assert torch.equal(margins[0], margins[1])
    assert not torch.allclose(margins[0], margins[2], atol=1e-3)


def test_context_start_and_an_earlier_last_position_hide_rows(drafter):
    taps = random_taps(12)
    feed(drafter, 0, taps)
    feed(drafter, 1, taps[4:9], start=4)
    hidden = drafter.draft([0], [9], [8], context_start=[4])
    assert_same_values(fields(hidden), fields(drafter.draft([1], [9], [8])))


def test_an_anchor_past_a_gap_sees_an_empty_context(drafter):
    feed(drafter, 0, random_taps(12))
    assert_same_bits(fields(drafter.draft([0], [9], [12])), fields(drafter.draft([1], [9], [12])))
    assert drafter.draft([0], [9], [-1]).finite.all()


def test_the_clamp_stops_block_positions_at_the_length_limit(drafter):
    feed(drafter, 0, random_taps(12))
    free = drafter.trace([0], [9], [11])["head_hidden"][0]
    drafter.set_query_clamp(17)
    assert torch.equal(drafter.trace([0], [9], [11])["head_hidden"][0], free)
    drafter.set_query_clamp(15)
    clamped = drafter.trace([0], [9], [11])["head_hidden"][0]
    # Noise rows differ only by position, and rows 2 to 4 now all sit at 14.
    torch.testing.assert_close(clamped[2:], clamped[2].expand(3, -1))
    assert not torch.allclose(clamped[1], clamped[2], atol=1e-3)
    with pytest.raises(ValueError, match="positions must be a whole number from 0 to 14"):
        feed(drafter, 0, random_taps(4), start=12)


GOOD = {"slots": [0], "anchors": [9], "last_positions": [4], "tap_slots": [0, 0], "tap_positions": [3, 4]}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"slots": [4]}, "slots must be a whole number from 0 to 3, not 4"),
        ({"tap_slots": [0, -1]}, "slots must be"),
        ({"anchors": [512]}, "anchors must be"),
        ({"anchors": torch.tensor([1.5])}, "anchors must be a flat sequence"),
        ({"anchors": [1, 2]}, "anchors has 2 entries; expected 1"),
        ({"last_positions": [-2]}, "last_positions must be"),
        ({"tap_positions": [3, 3]}, "position 3 of slot 0 comes twice"),
        ({"tap_positions": [3]}, "positions has 1 entries; expected 2"),
        ({"taps": torch.zeros(2, 5)}, r"taps must be floats \[rows, 384\]"),
        ({"taps": torch.zeros(2, 384, dtype=torch.int16)}, "taps must be floats"),
        ({"taps": None}, "taps must be a tensor"),
        ({"depth": torch.tensor(5.0)}, "depth must be"),
        ({"depth": 0}, "depth must be"),
        ({"depth": 3, "n_out": 4}, "n_out must be a whole number from 1 to 3"),
    ],
)
def test_a_bad_argument_is_named_and_changes_nothing(drafter, change, message):
    feed(drafter, 0, random_taps(3))
    with pytest.raises(ValueError, match=message):
        drafter.step(**(GOOD | {"taps": random_taps(2)} | change))
    assert drafter.held_range(0) == range(3)


@pytest.mark.parametrize(
    "ambient", [torch.inference_mode(), torch.device("meta")], ids=["inference", "device"]
)
def test_set_up_ignores_the_callers_torch_modes(tiny, drafter, ambient):
    with ambient:
        other = Drafter.load(tiny, kv_format="none")
        other.capture(batch_sizes=(1,), insert_rows=(5,))
    other.set_query_clamp(99)
    for each in (other, drafter):
        feed(each, 0, random_taps(5))
    assert_same_bits(fields(other.draft([0], [9], [4])), fields(drafter.draft([0], [9], [4])))


def test_empty_calls_work(drafter):
    drafter.insert([], [], random_taps(0))
    out = drafter.step([], [], [], tap_slots=[2], tap_positions=[5], taps=random_taps(1))
    assert out.ids.shape == (0, 5)
    assert drafter.held_range(2) == range(5, 6)
    assert drafter.main_x(random_taps(0)).shape == (0, 128)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "tpu"}, "the device must be"),
        ({"device": "cuda:99"}, "there is no cuda:99"),
        ({"dtype": torch.float16}, "float32 or bfloat16"),
        ({"kv_format": "fp8"}, "v4, v41 or none"),
        ({"slots": 0}, "slots must be"),
        ({"max_model_len": 0}, "max_model_len must be"),
    ],
)
def test_bad_load_options_are_named(tiny, options, message):
    with pytest.raises(ValueError, match=message):
        Drafter.load(tiny, **options)
