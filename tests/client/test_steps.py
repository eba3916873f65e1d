"""The client against a healthy server."""

import gc
import subprocess
import sys

import numpy as np
import pytest
import torch

from dspark.client import Client, Limits, Step
from dspark.protocol.taps import TAP_FORMATS
from support.fake_drafter import VOCAB, WINDOW, FakeDrafter, Sequence, WindowModel, random_taps
from support.sidecar import PATIENCE, ThreadSidecar, wait_until

TAPS = random_taps(6)
TENSOR = torch.from_numpy(TAPS)


def test_importing_and_using_the_client_loads_no_torch(sidecar):
    program = (
        "import sys, numpy; from dspark.client import Client, Step\n"
        f"[draft] = Client({sidecar.endpoint!r}, 60).step([Step('a', numpy.ones((2, 8)), 0, 1)])\n"
        "print(draft.status, 'torch' in sys.modules)"
    )
    assert (
        subprocess.check_output([sys.executable, "-P", "-c", program], text=True, timeout=120) == "ok False\n"
    )


def test_every_kind_of_array_arrives_unrounded(client):
    arrays = [TAPS, TAPS.astype("f2"), TAPS.astype(">f4"), TAPS.astype(">f2"), TAPS.astype("f8")]
    arrays += [np.asfortranarray(TAPS), TAPS[::-2], np.broadcast_to(TAPS[0], (3, 8)), TAPS[:1].astype("f2")]
    tensors = [TENSOR, TENSOR.bfloat16(), TENSOR.half(), TENSOR.double(), TENSOR.bfloat16()[:0]]
    tensors += [TENSOR.T.contiguous().T.bfloat16(), TENSOR.repeat(1, 2).bfloat16()[:, ::2]]
    tensors += [TENSOR.clone().requires_grad_().to(dtype) for dtype in (torch.float32, torch.bfloat16)]
    tensors += [TENSOR[2:], TENSOR.T.contiguous().T, torch.nn.Parameter(TENSOR.half()), TENSOR.repeat(9, 1)]
    for taps in arrays + tensors:
        values = taps.detach().float().numpy() if isinstance(taps, torch.Tensor) else taps
        [draft] = client.step([Step("a", taps, np.int64(0), torch.tensor(3))])
        assert (draft.status, draft.ids) == WindowModel().expect(0, values, 3)


@pytest.mark.parametrize("name", ["bfloat16", "float16"])
def test_the_finite_check_knows_every_16_bit_value(name):
    bits = np.arange(1 << 16).astype("<u2")
    is_finite = torch.from_numpy(bits.view("<i2")).view(getattr(torch, name)).isfinite().numpy()
    assert TAP_FORMATS[name].all_finite(bits[is_finite])
    assert not any(TAP_FORMATS[name].all_finite(np.array([0, value], "<u2")) for value in bits[~is_finite])


def test_options_shape_the_drafts(client):
    step = Step("a", TAPS, 0, 3)
    [full], [short] = client.step([step]), client.step([step], n_out=2, margins=False)
    assert (short.ids, short.confidences, short.margins) == (full.ids[:2], full.confidences[:2], [])
    assert len(full.margins) == 5
    assert 0 < full.drafter_seconds < full.seconds
    assert client.step([step], depth=4)[0].ids == WindowModel().expect(0, TAPS, 3, depth=4)[1]
    assert client.step([step], depth=3)[0].status == "unsupported_depth"
    assert client.step([]) == []
    assert client.counts == {"ok": 3, "unsupported_depth": 1}


def test_only_the_rows_that_the_window_needs_are_sent_and_once(client, relay):
    sequence = Sequence("a")
    assert [sequence.step(client, rows) for rows in (5000, 3, 0)] == ["ok"] * 3
    assert [(each["position"], each["rows"]) for each in relay.entries()] == [
        (5000 - WINDOW, WINDOW),
        (5000, 3),
        (5003, 0),
    ]


def test_large_calls_are_split_to_the_servers_limits():
    limits = Limits(
        max_header_bytes=1000,
        max_frame_bytes=160,
        max_message_bytes=1400,
        max_entries=3,
        max_rows=4,
        max_queue=2,
    )
    with (
        ThreadSidecar(FakeDrafter(slots=20), limits=limits) as sidecar,
        Client(sidecar.endpoint, PATIENCE) as client,
    ):
        sequences = [Sequence(str(number)) for number in range(20)]
        for rows in (30, 6, 1):
            drafts = client.step([sequence.next(rows) for sequence in sequences])
            assert [(draft.status, draft.ids) for draft in drafts] == [each.expected for each in sequences]


@pytest.mark.parametrize(
    ("step", "options", "cause"),
    [
        (Step("b", TAPS[:, :7], 0, 1), {}, "7 wide"),
        (Step("b", TAPS, -1, 1), {}, "position must be a whole number from 0"),
        (Step("b", TAPS, 1.0, 1), {}, "position must be a whole number"),
        (Step("b", TAPS, 0, "1"), {}, "anchor must be a whole number"),
        (Step("b", TAPS[0], 0, 1), {}, r"\[rows, width\]"),
        (Step("b", TAPS.tolist(), 0, 1), {}, "numpy array or a torch tensor"),
        (Step("b", TAPS.astype("i4"), 0, 1), {}, "floats"),
        (Step("b", TENSOR.long(), 0, 1), {}, "floats"),
        (Step(1, TAPS, 0, 1), {}, "string"),
        (("b", TAPS, 0, 1), {}, "expected a Step"),
        (Step("b", TAPS, 0, 1), {"depth": 0}, "depth"),
        (Step("b", TAPS, 0, 1), {"n_out": 6}, "n_out"),
        (Step("b", TAPS, 0, 1), {"timeout": float("nan")}, "timeout"),
    ],
)
def test_a_callers_mistake_raises_before_anything_is_sent(client, relay, step, options, cause):
    with pytest.raises(ValueError, match=cause):
        client.step([Step("a", TAPS, 0, 1), step], **options)
    assert client.step([Step("a", TAPS, 6, 1)])[0].status == "partial"
    assert [each["position"] for each in relay.entries()] == [6]


def test_a_bad_step_fails_alone_and_stays_out_of_the_resent_window(client, sidecar):
    sequence, mate = Sequence("a"), Sequence("b")
    sequence.step(client, 20)
    bad = [
        Step("a", TAPS * np.inf, 20, 1),
        Step("a", TAPS, 20, VOCAB),
        Step("a", TAPS, 5, -1),
        Step("a", TAPS, 2**70),
    ]
    *failed, good = client.step([*bad, mate.next()])
    assert [draft.status for draft in failed] == ["bad_taps"] + 3 * ["out_of_range"]
    assert (good.status, good.ids) == mate.expected
    sidecar.restart(FakeDrafter())
    assert sequence.step(client) == "ok"


def test_any_string_is_a_request_id(client):
    sequences = [Sequence(name) for name in ("", "\ud800\n#1", "é" * 999 + "a", "é" * 999 + "b")]
    assert {sequence.step(client) for sequence in sequences * 2} == {"ok"}


def test_submitted_steps_run_in_order_on_a_copy_of_their_taps(client):
    sequence, submitted = Sequence("a"), []
    for rows in (20, 1, 6, 2):
        step = sequence.next(rows)
        submitted.append((client.submit([step]), sequence.expected))
        step.taps[:] = 0
    client.release("a")
    for pending, expected in reversed(submitted):
        assert [(draft.status, draft.ids) for draft in pending.collect()] == [expected]
        assert pending.done()


def test_a_full_server_says_so_and_drafts_once_there_is_room(client, relay):
    sequences = [Sequence(name) for name in "abcde"]
    assert [sequence.step(client, 20) for sequence in sequences] == ["ok"] * 4 + ["full"]
    assert sequences[4].step(client) == "full"
    assert relay.entries()[-1]["rows"] == 0, "rows were sent to a server known to be full"
    client.release("a", "never opened")
    assert sequences[4].step(client) == "ok"


@pytest.mark.parametrize("budget", [0, 200, 400])
def test_resend_memory_is_bounded_at_the_price_of_a_partial_window(sidecar, budget):
    with Client(sidecar.endpoint, PATIENCE, resend_bytes=budget) as client:
        client.wait_ready()
        sequence = Sequence("a")
        assert [sequence.step(client, rows) for rows in (20, 2, 2, 2)] == ["ok"] * 4
        sidecar.restart(FakeDrafter())
        assert client.step([sequence.next(1)])[0].status == "partial"
        assert budget // 64 < sidecar.drafter.rows_inserted <= budget // 32 + 1


def kept_bytes(client):
    return [request.history.kept_bytes for request in client._dispatcher._requests.values()]


def test_the_cap_is_for_the_whole_client_and_takes_from_the_longest_windows():
    long, cap = 4096, 40_000
    with (
        ThreadSidecar(FakeDrafter(window=long)) as sidecar,
        Client(sidecar.endpoint, resend_bytes=cap) as client,
    ):
        client.timeout = PATIENCE
        sequences = [Sequence(name, window=long) for name in "abc"]
        for rows in ((3000, 20, 5000), (2, 2, 2), (1, 1, 1)):
            assert [each.step(client, count) for each, count in zip(sequences, rows, strict=True)] == [
                "ok"
            ] * 3
            assert sum(kept_bytes(client)) <= cap
        sidecar.restart(FakeDrafter(window=long))
        statuses = [draft.status for draft in client.step([each.next(1) for each in sequences])]
        assert statuses == ["partial", "ok", "partial"]


def test_a_long_prompt_arrives_whole_under_a_small_cap_while_steps_pile_up_behind_it():
    drafter = FakeDrafter(window=4096, width=2048)  # 8 KB a row, so the prompt is several messages long
    with (
        ThreadSidecar(drafter) as sidecar,
        Client(sidecar.endpoint, PATIENCE, resend_bytes=1 << 20) as client,
    ):
        client.wait_ready()
        sequence = Sequence("a", width=2048, window=4096)
        for rows in (4090, 3, 3):
            client.submit([sequence.next(rows, anchor=None)], timeout=1e-9 if rows == 3 else PATIENCE)
        assert sequence.step(client) == "ok"
        assert drafter.rows_inserted == 4098
        assert sum(kept_bytes(client)) <= 1 << 20


@pytest.mark.parametrize(
    "endpoint",
    [
        "",
        [],
        "127.0.0.1:5599",
        "http://127.0.0.1:1",
        "tcp://127.0.0.1",
        "tcp://127.0.0.1:70000",
        "tcp://*:1",
        "ipc://",
    ],
)
def test_a_bad_endpoint_is_refused(endpoint):
    with pytest.raises(ValueError, match="endpoint"):
        Client(endpoint)


def test_a_closed_client_answers_what_was_pending_and_takes_no_more(client, relay):
    relay.on_reply = lambda reply: []
    pending = client.submit([Step("a", TAPS, 0, 1)])
    client.close()
    client.release("a")
    assert [draft.status for draft in pending.collect()] == ["unavailable"]
    with pytest.raises(ValueError, match="closed"):
        client.step([])


def test_a_forgotten_client_frees_its_slots(sidecar):
    cycle = [Client(sidecar.endpoint, PATIENCE)]
    cycle.append(cycle)
    assert Sequence("a").step(cycle[0]) == "ok"
    del cycle
    gc.collect()
    wait_until(lambda: not sidecar.server._sessions.slots.used, timeout=20)  # sooner than it would expire
