"""What `Step(tokens=)` gets from a sidecar's prefix cache, and what it must not."""

from contextlib import ExitStack
from math import inf

import numpy as np
import pytest
import torch

from dspark.client import Client, Limits, Step
from dspark.client.prefixes import trails
from support.fake_drafter import WIDTH, WINDOW, FakeDrafter, ids_from, taps_of
from support.sidecar import PATIENCE, ThreadSidecar, wait_until
from support.simulation import World
from support.wire import Relay

ANCHOR = 7
SECRET = "sixteen bytes or more"
SHAPES = {
    "ring": {"window": 40},
    "full": {"window": 1000, "window_is_limit": True},
    "mixed": {"window": 1000, "window_is_limit": True, "keepable": 32},
}


def text(length, seed=0):
    return np.random.default_rng(seed).integers(1000, size=length).tolist()


def step_of(name, tokens, position=0, **fields):
    return Step(name, taps_of(tokens)[position:], position, ANCHOR, tokens=tokens, **fields)


def ask(client, name, tokens, position=0, **fields):
    [draft] = client.step([step_of(name, tokens, position, **fields)])
    return draft


def is_whole(draft, tokens, window=WINDOW):
    return (draft.status, draft.ids) == ("ok", ids_from(taps_of(tokens), ANCHOR, window))


def is_miss(draft, tokens, position):
    own = ids_from(taps_of(tokens), ANCHOR, len(tokens) - position)
    return (draft.status, draft.ids, draft.restored) == ("partial", own, 0)


def stats_of(sidecar):
    return sidecar.server.metrics.snapshot()


@pytest.fixture(params=SHAPES)
def shaped(request):
    """A client, and its drafter's window."""
    drafter = FakeDrafter(slots=8, **SHAPES[request.param])
    with ThreadSidecar(drafter) as sidecar, Client(sidecar.endpoint, PATIENCE) as client:
        yield client, drafter.info.window


@pytest.mark.parametrize("is_released", [False, True])
def test_a_hit_anywhere_in_a_prompt_or_its_answer_is_whole(shaped, is_released):
    (client, window), first = shaped, text(200)
    ask(client, "first", first[:150])
    for stop in range(155, 201, 5):
        ask(client, "first", first[:stop], stop - 5)
    if is_released:
        client.release("first")
    for position in (200, 199, 161, 160, 159, 150, 113, 110, 109, 64, 17, 16, 1):
        tokens = first[:position] + text(3, position)
        draft = ask(client, "later", tokens, position)
        assert is_whole(draft, tokens, window), position
        assert draft.restored == min(position, window - 3)
        assert is_whole(ask(client, "later", [*tokens, 5], len(tokens)), [*tokens, 5], window)
        client.release("later")
    assert client.restored_rows > 13


def test_a_hit_right_after_a_prompt_waits_for_the_rows_that_it_needs(shaped):
    (client, window), first = shaped, text(300)
    ask(client, "first", first)
    client.release("first")
    assert is_whole(ask(client, "later", [*first[:70], 1], 70), [*first[:70], 1], window)


def test_samples_that_open_in_their_prompts_own_call_are_whole(shaped):
    (client, window), prompt = shaped, text(300)
    steps = [step_of("second", prompt, 288), step_of("first", prompt), step_of("third", prompt, 299)]
    assert all(is_whole(draft, prompt, window) for draft in client.step(steps))


def test_a_chat_goes_on_from_turn_to_turn_with_no_row_sent_twice(sidecar, client):
    chat, position = text(200), 0
    for stop in (10, 13, 21, 22, 35, 48, 50):
        assert is_whole(ask(client, "turn", chat[:stop], position), chat[:stop])
        client.release("turn")
        position = stop
    assert sidecar.drafter.rows_inserted == 50


def test_a_request_that_is_put_back_far_gets_its_own_older_rows(client):
    tokens = text(100)
    ask(client, "a", tokens)
    assert is_whole(ask(client, "a", tokens[:42], 40), tokens[:42])


def test_a_prompt_that_is_still_on_its_way_is_sent_for_the_request_that_needs_it():
    drafter, prompt = FakeDrafter(**SHAPES["full"]), text(400)
    with (
        ThreadSidecar(drafter, limits=Limits(max_rows=50)) as sidecar,
        Client(sidecar.endpoint, PATIENCE) as client,
    ):
        client.wait_ready()
        for name, tokens in (("idle", prompt), ("released", prompt[::-1])):
            [early] = client.step([step_of(name, tokens)], timeout=1e-9)
            assert not early.ids
            client.wait_ready()  # closes the breaker
            client.release(*{name} - {"idle"})
            assert is_whole(ask(client, f"after {name}", [*tokens[:390], 1], 390), [*tokens[:390], 1], 1000)
        assert client.counts.total() == 4


@pytest.mark.parametrize(
    ("changed", "fields"),
    [(0, {}), (39, {}), (None, {"scope": "adapter"}), (None, {"media": {5: "another image"}})],
)
def test_other_tokens_another_scope_or_another_image_get_no_rows(client, changed, fields):
    tokens, same = text(42), {"media": {5: "an image"}}
    ask(client, "first", tokens, **same)
    other = [token + (at == changed) for at, token in enumerate(tokens)]
    assert is_miss(ask(client, "other", other, 40, **same | fields), other, 40)
    assert is_whole(ask(client, "same", tokens, 40, **same), tokens)


def test_the_text_before_an_image_is_shared(client):
    tokens = text(42)
    ask(client, "first", tokens, media={40: "an image"})
    assert is_whole(ask(client, "other", tokens, 40, media={40: b"another"}), tokens)


def test_a_step_without_tokens_leaves_its_rows_out_and_keeps_the_scope(client):
    tokens = text(12)
    ask(client, "a", tokens[:4], scope="adapter")
    client.step([Step("a", taps_of(tokens)[4:6], 4)])
    ask(client, "a", tokens[:10], 6)
    assert is_miss(ask(client, "b", tokens, 10), tokens, 10)
    draft = ask(client, "c", tokens, 10, scope="adapter")
    assert (draft.status, draft.restored) == ("partial", 4)


def test_clients_share_rows_only_by_a_common_secret(sidecar, monkeypatch):
    tokens = text(12)
    with ExitStack() as stack:

        def connect(**options):
            return stack.enter_context(Client(sidecar.endpoint, PATIENCE, **options))

        for first in (connect(), connect(cache_secret=SECRET)):
            ask(first, "a", tokens)
            first.close()
        for stranger in (connect(), connect(cache_secret=SECRET + "!")):
            assert is_miss(ask(stranger, "a", tokens, 10), tokens, 10)
        monkeypatch.setenv("DSPARK_CACHE_SECRET", SECRET)
        assert is_whole(ask(connect(), "a", tokens, 10), tokens)
    with pytest.raises(ValueError, match="at least 16 bytes"):
        Client(sidecar.endpoint, cache_secret="short")


def test_the_newest_rows_for_the_same_tokens_win(client):
    tokens = text(40)
    for weights in ("old", "new"):
        taps = taps_of(tokens, weights)
        client.step([Step("a", taps, 0, ANCHOR, tokens=tokens)])
        client.release("a")
    [draft] = client.step([Step("b", taps[38:], 38, ANCHOR, tokens=tokens)])
    assert (draft.status, draft.ids) == ("ok", ids_from(taps, ANCHOR))


def test_a_restart_forgets_the_rows(sidecar):
    tokens = text(12)
    with Client(sidecar.endpoint, PATIENCE) as client:
        ask(client, "a", tokens[:8])
        assert is_whole(ask(client, "b", tokens[:10], 8), tokens[:10])
        client.release("a")
        sidecar.restart(FakeDrafter())
        client.wait_ready()
        assert is_miss(ask(client, "b", tokens, 10), tokens, 8)


def test_the_least_recently_used_rows_go_first():
    with ThreadSidecar(FakeDrafter(pages=3)) as sidecar, Client(sidecar.endpoint, PATIENCE) as client:

        def has(seed):
            [draft] = client.step([Step("r", taps_of([]), 10, ANCHOR, tokens=text(10, seed))])
            client.release("r")
            return draft.status == "ok"

        for seed in range(4):
            ask(client, "r", text(10, seed))
            client.release("r")
            assert has(0)
        assert [has(seed) for seed in range(4)] == [True, False, True, True]
        figures = {"evicted_pages": 1, "cached_pages": 3, "prefix_hits": 7, "prefix_misses": 1}
        assert figures.items() <= stats_of(sidecar).items()


def test_a_request_goes_to_the_replica_that_has_its_prefix():
    with (
        ThreadSidecar(FakeDrafter(slots=16)) as one,
        ThreadSidecar(FakeDrafter(slots=16)) as other,
        Client([one.endpoint, other.endpoint], PATIENCE) as client,
    ):
        prompts = [text(100, seed) for seed in range(4)]
        client.wait_ready()
        client.step([step_of(f"first {index}", prompt) for index, prompt in enumerate(prompts[:3])])
        assert {stats_of(each)["slots_used"] for each in (one, other)} == {1, 2}
        for index in (0, 0, 1, 1, 2, 2):
            for position in (99, 50):
                tokens = [*prompts[index][:position], 1]
                assert is_whole(ask(client, "later", tokens, position), tokens)
                client.release("later")
        steps = [step_of("a", prompts[3], 96), step_of("b", prompts[3], 96), step_of("c", prompts[3])]
        assert all(is_whole(draft, prompts[3]) for draft in client.step(steps))

        client._dispatcher._requests["c"].link.pace.loaded_until = float("inf")
        assert is_miss(ask(client, "d", prompts[3], 96), prompts[3], 96)


def test_older_rows_follow_the_drafts_and_no_token_travels(sidecar, relay, client):
    tokens = [0x5EED0000 + at for at in range(110)]
    ask(client, "a", tokens[:100])
    for stop in range(101, 110):
        ask(client, "a", tokens[:stop], stop - 1)
    wait_until(lambda: stats_of(sidecar)["stored_rows"] == 100 - WINDOW)
    opening, *rest = relay.entries()
    assert (opening["position"], opening["anchor"]) == (100 - WINDOW, ANCHOR)
    assert sidecar.drafter.rows_inserted == WINDOW + 9
    fields = {"request", "position", "rows", "dtype", "anchor", "keys", "store"}
    assert all(each.keys() <= fields and b"\xed\x5e\0\0" not in each["keys"] for each in rest)


def test_older_rows_stay_within_the_memory_cap_and_the_prompts_ends_are_kept():
    tokens, cap = text(3000), 1000 * 4 * WIDTH
    with (
        ThreadSidecar(FakeDrafter()) as sidecar,
        Client(sidecar.endpoint, PATIENCE, resend_bytes=cap) as client,
    ):
        ask(client, "a", tokens)
        assert client._dispatcher.prefixes.backfill.nbytes <= cap
        for position, status in ((2992, "ok"), (500, "ok"), (2000, "partial")):
            assert ask(client, str(position), tokens[: position + 1], position).status == status


def test_an_overflow_in_older_rows_costs_the_request_nothing(client):
    tokens = text(100)
    step = step_of("a", tokens)
    step.taps[0] = np.inf
    assert is_whole(client.step([step])[0], tokens)


def test_a_sidecar_without_a_cache_is_sent_nothing_for_one():
    tokens = text(100)
    with (
        ThreadSidecar(FakeDrafter(pages=0)) as sidecar,
        Relay(sidecar.endpoint) as relay,
        Client(relay.endpoint, PATIENCE) as client,
    ):
        assert is_whole(ask(client, "a", tokens), tokens)
        assert is_miss(ask(client, "b", tokens, 96), tokens, 96)
        assert [(each["rows"], "keys" in each) for each in relay.entries()] == [(WINDOW, False), (4, False)]


def test_a_step_reads_only_the_tokens_that_it_adds(client, monkeypatch):
    tokens, read, original = text(1010), [], trails.read_ids
    monkeypatch.setattr(trails, "read_ids", lambda *given: read.append(given[1:]) or original(*given))
    taps = taps_of(tokens)
    for position, stop in ((990, 1000), (1000, 1002), (1001, 1010)):
        client.step([Step("a", taps[position:stop], position, tokens=tokens)])
    assert read == [(0, 1000), (1000, 1002), (1001, 1010)]


@pytest.mark.parametrize("form", [tuple, np.array, lambda ids: torch.tensor(ids, dtype=torch.int32)])
def test_tokens_may_be_any_sequence_of_ids(client, form):
    tokens = text(12)
    ask(client, "a", tokens)
    assert is_whole(client.step([Step("b", taps_of(tokens)[9:], 9, ANCHOR, tokens=form(tokens))])[0], tokens)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"tokens": [1, 2]}, "from position 0 through 4, but there are 2"),
        ({"tokens": np.ones((1, 5), int)}, "flat list"),
        ({"tokens": np.ones(5)}, "flat list"),
        ({"tokens": "hello"}, "flat list"),
        ({"tokens": range(5), "scope": 3}, "scope must be text or bytes"),
        ({"tokens": range(5), "media": [(0, "image")]}, "media must map"),
        ({"tokens": range(5), "media": {-1: "image"}}, "position"),
    ],
)
def test_a_callers_mistake_is_named(client, fields, message):
    with pytest.raises(ValueError, match=message):
        client.step([Step("a", taps_of([1, 2]), 3, **fields)])


def test_a_hit_at_the_start_of_a_sent_window_finds_its_replica_before_the_older_rows_have(monkeypatch):
    prompt = text(100)
    with World(monkeypatch) as world:
        world.host(), world.host()
        client = world.client()
        monkeypatch.setattr("dspark.client.prefixes.backfill.Backfill.send_behind", lambda *_: None)
        ask(client, "first", prompt)
        assert is_whole(ask(client, "later", prompt, 96), prompt)


def test_a_lull_that_ends_the_sessions_leaves_prefixes_where_they_were(monkeypatch):
    prompt = text(100)
    with World(monkeypatch) as world:
        hosts, client = [world.host(slots=8), world.host(slots=8)], world.client()
        ask(client, "first", prompt)
        client.release("first")
        world.sleep(0.1)
        for host in hosts:
            host.server._sessions.expire(inf)
        for index in range(4):
            assert is_whole(ask(client, str(index), [*prompt, index], 100), [*prompt, index])


def test_a_replica_that_has_lost_a_prefix_is_not_asked_for_it_again(monkeypatch):
    prompt = text(12)
    with World(monkeypatch) as world:
        hosts, client = [world.host(slots=8), world.host(slots=8)], world.client()
        client.step([step_of(name, prompt) for name in "ab"])
        client.release("a", "b")
        world.sleep(0.1)
        hosts[0].start()
        statuses = [ask(client, str(index), [*prompt, index], 12).status for index in range(4)]
        assert statuses == ["partial", "ok", "ok", "ok"]


def test_older_rows_that_meet_an_ended_session_are_sent_again(monkeypatch):
    prompt = text(400)
    with World(monkeypatch) as world:
        host, client = world.host(width=4096), world.client()
        taps = np.tile(taps_of(prompt), 4096 // WIDTH)
        client.step([Step("first", taps, 0, ANCHOR, tokens=prompt)])
        client.release("first")
        world.sleep(0.1)
        assert host.server.metrics.snapshot()["stored_rows"] < 300
        host.server._sessions.expire(inf)
        [draft] = client.step([Step("later", taps[360:362], 360, ANCHOR, tokens=prompt)])
        assert (draft.status, draft.ids) == ("ok", ids_from(taps[:362], ANCHOR))


def test_rows_written_while_no_sidecar_had_a_cache_never_get_older_tokens_keys(monkeypatch):
    old, new = text(12), text(8) + text(4, seed=1)
    with World(monkeypatch) as world:
        host, client = world.host(), world.client()
        ask(client, "a", old)
        host.start(pages=0)
        ask(client, "a", old, 12)
        ask(client, "a", new, 8)
        host.start()
        ask(client, "a", new, 12)
        assert is_miss(ask(client, "b", [*old, 1], 12), [*old, 1], 12)
