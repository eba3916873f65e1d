"""Shadow mode and the live log: what is scored, and what is given up under load."""

import copy
import threading
from contextlib import contextmanager

import numpy as np
import pytest

from dspark.client import Client, Step
from dspark.engines import AcceptanceLog, CostTable, FixedLength, Shadow, tally
from dspark.engines.shadow.backlog import MAX_WAITING
from dspark.engines.transformers import Engine, Sampling
from support.fake_drafter import WIDTH, WINDOW, FakeDrafter, Sequence, ids_from, taps_of
from support.logs import columns, read_log
from support.sidecar import PATIENCE, ThreadSidecar, wait_until
from support.targets import ScriptedClient, drafts_from, greedy_reference, tiny_target

PROMPT = list(range(3, 24))
OUTCOME = ("position", "status", "offered", "accepted")


@pytest.fixture(scope="module")
def model():
    return tiny_target()


@pytest.fixture(scope="module")
def answer(model):
    return greedy_reference(model, PROMPT, 9)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "log.jsonl"


@contextmanager
def shadowed(model, client, path, wait=True, **options):
    with AcceptanceLog(path, **options) as log, Shadow(client, log, wait=wait) as shadow:
        yield Engine(model, shadow=shadow)


@pytest.mark.parametrize("wait", [True, False])
def test_each_position_is_scored_against_the_tokens_that_followed(model, answer, path, wait):
    client = ScriptedClient(model, drafts_from(PROMPT + answer, (2, 5, "timeout", 0, 5, 1, 5, 0)))
    with shadowed(model, client, path, wait) as engine:
        [completion] = engine.generate([PROMPT], max_new_tokens=9)
    assert (completion.token_ids, completion.rounds, completion.accepted) == (answer, 8, 0)
    rounds = read_log(path, "round")
    assert columns(rounds, *OUTCOME) == [
        (21, "ok", 5, 2),
        (22, "ok", 5, 5),
        (23, "timeout", 0, 0),
        (24, "ok", 5, 0),
        (25, "ok", 4, 4),  # the fifth draft is past the end, so it is unknown
        (26, "ok", 3, 1),
        (27, "ok", 2, 2),
        (28, "ok", 1, 0),
    ]
    assert columns(rounds[:1], "latency", "confidences", "margins") == [(0.25, client.confidences, [2.0] * 5)]
    assert not any({"drafts", "tokens", "temperature"} & line.keys() for line in rounds)
    assert columns(read_log(path)[-1:], "type", "position", "reason") == [("end", 29, "length")]
    assert columns(read_log(path, "run")[-1:], "mode", "drafter", "block") == [("shadow", "scripted", 5)]
    assert [line["token_ids"] for line in read_log(path, "run")] == [False, False]
    assert client.released == [rounds[0]["request"]]


def test_a_live_log_has_the_rounds_that_the_shadows_jumps_visit(model, answer, tmp_path):
    def by_position(step):
        return drafts_from(PROMPT + answer, [(step.position + len(step.taps)) % 3 + 1])(step)

    with shadowed(model, ScriptedClient(model, by_position), tmp_path / "shadow") as engine:
        engine.generate([PROMPT], max_new_tokens=9)
    with AcceptanceLog(tmp_path / "live", token_ids=True) as log:
        Engine(model, client=ScriptedClient(model, by_position), log=log).generate([PROMPT], max_new_tokens=9)
    shadow, live = (read_log(tmp_path / name, "round") for name in ("shadow", "live"))
    assert columns(live, *OUTCOME) == [(21, "ok", 5, 1), (23, "ok", 5, 3), (27, "ok", 2, 1)]
    assert set(columns(live, *OUTCOME)) < set(columns(shadow, *OUTCOME))
    assert [token for line in live for token in line["tokens"]] == answer[1:]
    assert columns(read_log(tmp_path / "live", "end"), "position", "reason") == [(29, "length")]


def test_unverified_drafts_are_not_logged_as_rejected(model, answer, path):
    client = ScriptedClient(model, drafts_from(PROMPT + answer, (5, "busy")))
    with AcceptanceLog(path) as log:
        Engine(model, client=client, log=log, policy=FixedLength(2)).generate([PROMPT], max_new_tokens=5)
    assert columns(read_log(path, "round"), *OUTCOME) == [(21, "ok", 2, 2), (24, "busy", 0, 0)]


def test_a_stop_token_and_an_abandoned_stream_each_end_their_request(model, answer, path):
    stop = next(index for index in range(2, 9) if answer[index] not in answer[:index])
    with shadowed(model, ScriptedClient(model, drafts_from(PROMPT + answer)), path) as engine:
        engine.generate([PROMPT], stop_ids=[answer[stop]])
        stream = engine.stream([PROMPT])
        for _ in range(3):
            next(stream)
        stream.close()
    assert columns(read_log(path, "end"), "position", "reason") == [(21 + stop, "stop"), (23, "aborted")]
    assert [line["offered"] for line in read_log(path, "round")] == [*range(stop, 0, -1), 2, 1]


def test_sampled_text_is_unchanged_and_sampled_drafts_are_refused(model, path):
    options = {"max_new_tokens": 6, "sampling": Sampling(temperature=1.5, seed=3)}
    [plain] = Engine(model).generate([PROMPT], **options)
    with shadowed(model, ScriptedClient(model, lambda step: [1, 2]), path) as engine:
        assert engine.generate([PROMPT], **options)[0].token_ids == plain.token_ids
        with pytest.raises(ValueError, match="greedy drafts only"):
            engine.generate([PROMPT], sampling=Sampling(temperature=1, draft_temperature=1))
    assert [line["temperature"] for line in read_log(path, "round")] == [1.5] * 5


@pytest.mark.parametrize(("hidden_size", "later"), [(32, "ok"), (48, "wrong_drafter")])
def test_a_sidecar_that_starts_late_is_checked_and_used(model, answer, path, hidden_size, later):
    client = ScriptedClient(model, drafts_from(PROMPT + answer), hidden_size=hidden_size)
    client.up = False
    with shadowed(model, client, path) as engine:
        for count, _ in enumerate(engine.stream([PROMPT], max_new_tokens=5), 1):
            client.up = count >= 2
    assert [line["status"] for line in read_log(path, "round")] == ["unavailable"] * 2 + [later] * 2


def test_rounds_reach_the_log_while_the_shadow_is_open(model, answer, path):
    with shadowed(model, ScriptedClient(model, drafts_from(PROMPT + answer)), path, wait=False) as engine:
        for count in (1, 2):  # the thread sleeps in between
            engine.generate([PROMPT], max_new_tokens=3)
            wait_until(lambda count=count: path.read_text().count('"end"') == count)


def test_a_fault_in_the_client_costs_only_the_drafts(model, answer, path, caplog):
    with shadowed(model, ScriptedClient(model, lambda step: 1 / 0), path, wait=False) as engine:
        assert engine.generate([PROMPT], max_new_tokens=9)[0].token_ids == answer
    assert [line["status"] for line in read_log(path, "round")] == ["failed"] * 8
    assert caplog.text.count("Traceback") == 1


def test_a_fault_in_the_engines_check_does_not_end_the_thread(model, path):
    client = ScriptedClient(model, None)
    client.up = False
    with AcceptanceLog(path) as log, Shadow(client, log) as shadow:
        shadow.start("test", check=lambda info: 1 / 0)
        client.up = True
        for position in range(3):
            shadow.observe([Step("a", None, position, 1)])
        wait_until(lambda: shadow.counts.total() == 2)


def test_a_shadow_that_never_catches_up_still_gives_its_summaries(model, path, monkeypatch, caplog):
    monkeypatch.setattr(tally, "_INTERVAL", 0)
    caplog.set_level("INFO", "dspark.engines")
    taps, summaries = np.zeros((1, 64)), []

    def outrun(step):
        summaries.append(
            not step.position or wait_until(lambda: caplog.text.count("sidecar rounds") == step.position)
        )
        if step.position < 9:
            shadow.observe([Step("a", taps, step.position + 1, 1)])
        return [1]

    with AcceptanceLog(path) as log, Shadow(ScriptedClient(model, outrun), log) as shadow:
        shadow.start("test")
        shadow.observe([Step("a", taps, 0, 1)])
        wait_until(lambda: len(summaries) == 10)
    assert all(summaries)


@pytest.mark.parametrize("is_shadow", [True, False])
def test_the_log_follows_a_sidecar_that_comes_back_calibrated(model, path, is_shadow):
    client = ScriptedClient(model, lambda step: "busy")
    calibrated = copy.copy(client.handshake)
    calibrated.calibration, calibrated.calibration_biases = (2.0,), (-1.0,)
    with AcceptanceLog(path) as log, Shadow(client, log, wait=True) as shadow:
        engine = Engine(model, shadow=shadow) if is_shadow else Engine(model, client=client, log=log)
        for _ in range(2):
            engine.generate([PROMPT], max_new_tokens=3)
            client.handshake = calibrated
    lines = read_log(path)[1:]
    assert [line["type"] for line in lines] == ["run", "round", "round", "end"] * 2
    assert columns(lines[::4], "calibration", "calibration_biases") == [(None, None), ([2], [-1])]


@contextmanager
def stuck_shadow(path):
    """Its sidecar stops inside the first draft, until the block ends."""
    drafter, entered, gate = FakeDrafter(slots=64), threading.Event(), threading.Event()
    drafter.before_draft = lambda slots: entered.set() or gate.wait(PATIENCE)
    with (
        ThreadSidecar(drafter) as sidecar,
        Client(sidecar.endpoint, PATIENCE) as client,
        AcceptanceLog(path, token_ids=True) as log,
        Shadow(client, log) as shadow,
    ):
        client.wait_ready(PATIENCE)
        shadow.start("test")
        shadow.observe([Sequence("first").next()])
        assert entered.wait(PATIENCE)
        try:
            yield shadow
        finally:
            gate.set()


def held_rows(shadow):
    return sum(len(piece.taps) for each in (*shadow._open.values(), *shadow._ended) for piece in each.pieces)


@pytest.mark.parametrize("steps", [MAX_WAITING, 5 * MAX_WAITING + 3, 20 * MAX_WAITING])
def test_under_load_drafts_are_dropped_and_the_rest_come_from_true_windows(path, steps):
    sequence, expected = Sequence("a"), {}
    with stuck_shadow(path) as shadow:
        for number in range(steps):
            step = sequence.next(1 if number else 40, anchor=number)
            expected[sequence.position] = sequence.expected
            shadow.observe([step])
            step.taps[:] = np.nan  # the engine reuses its buffer
            assert held_rows(shadow) <= 2 * WINDOW + MAX_WAITING
        shadow.finish("a", "stop", (sequence.position + 1, 0))
    rounds, drafted = read_log(path, "round"), (steps - 1) % MAX_WAITING + 1
    assert [line["position"] for line in rounds] == list(expected)
    assert [line["status"] for line in rounds] == ["dropped"] * (steps - drafted) + ["ok"] * drafted
    assert all((line["status"], line["drafts"]) == expected[line["position"]] for line in rounds[-drafted:])
    assert shadow.counts["dropped"] == steps - drafted


def test_finished_requests_do_not_pile_up_behind_a_stuck_sidecar(path):
    with stuck_shadow(path) as shadow:
        for number in range(200):
            shadow.observe([Sequence(str(number)).next(WINDOW)])
            shadow.finish(str(number), "stop", (WINDOW + 1, 0))
        assert held_rows(shadow) == 16 * WINDOW
    assert shadow.counts == {"ok": 16, "dropped": 184}
    assert len(read_log(path, "end")) == 201


def test_chunks_rewinds_and_a_reused_id_keep_windows_true(path):
    first, second, expected = Sequence("a"), Sequence("a", seed=1), []
    with stuck_shadow(path) as shadow:
        shadow.observe([first.next(5, anchor=None), first.next(4)])
        expected.append(first.expected)
        shadow.observe([first.next(1)])
        expected.append(first.expected)
        shadow.observe([first.next(3, position=6, anchor=None), first.next(2)])  # resumed after a preemption
        expected.append(first.expected)
        shadow.finish("a", "stop", (12, 0))
        shadow.observe([second.next(3)])
        expected.append(second.expected)
        shadow.finish("a", "stop", (4, 0))
    scored = list(zip(read_log(path, "round"), expected, strict=True))
    assert [line["position"] for line, _ in scored] == [9, 10, 11, 3]
    assert [line["status"] for line, _ in scored] == ["ok", "dropped", "ok", "ok"]
    assert all(line["drafts"] == ids for line, (_, ids) in scored if line["drafts"])


def test_misuse_is_named(model, path):
    client = ScriptedClient(model, None)
    with AcceptanceLog(path) as log, Shadow(client, log) as shadow:
        with pytest.raises(ValueError, match="between start and close"):
            shadow.observe([Step("a", np.zeros((1, WIDTH)), 0, 1)])
        with pytest.raises(ValueError, match="between start and close"):
            shadow.record_costs(CostTable([1, 2]))
        for options, message in [
            ({"shadow": shadow, "client": client}, "its own client"),
            ({"log": log}, "needs a client"),
            ({"policy": FixedLength(0)}, "needs a client"),
            ({"shadow": Shadow(ScriptedClient(model, None, hidden_size=48), log)}, "does not fit"),
        ]:
            with pytest.raises(ValueError, match=message):
                Engine(model, **options)
        Engine(model, shadow=shadow)
        for step, message in [
            (Step("a", np.zeros((1, 3)), 0, 1), "3 wide"),
            (Step("a", np.zeros((1, 64)), -1, 1), "negative"),
            (Step(7, np.zeros((1, 64)), 0, 1), "must be a string"),
        ]:
            with pytest.raises(ValueError, match=message):
                shadow.observe([step])
        with pytest.raises(ValueError, match="stop, length or aborted, not None"):
            shadow.finish("a", None)
        with pytest.raises(ValueError, match="serves one engine"):
            Engine(model, shadow=shadow)


def test_tokens_reach_the_sidecars_cache_as_they_were_when_observed(path):
    with (
        ThreadSidecar(FakeDrafter()) as sidecar,
        Client(sidecar.endpoint, PATIENCE) as client,
        AcceptanceLog(path, token_ids=True) as log,
        Shadow(client, log) as shadow,
    ):
        shadow.start("test")
        text = list(range(60))
        for name, scope, position, stop in (
            ("first", "a", 0, 60),
            ("hit", "a", 30, 32),
            ("miss", "b", 30, 32),
        ):
            tokens = list(text)
            shadow.observe(
                [Step(name, taps_of(text)[position:stop], position, 7, tokens=tokens, scope=scope)]
            )
            tokens.clear()
            shadow.finish(name, "length", (stop + 1, 7))
    assert sorted(columns(read_log(path, "round"), "position", "status", "drafts")) == [
        (32, "ok", ids_from(taps_of(text[:32]), 7)),
        (32, "partial", ids_from(taps_of(text[:32]), 7, window=2)),
        (60, "ok", ids_from(taps_of(text), 7)),
    ]
