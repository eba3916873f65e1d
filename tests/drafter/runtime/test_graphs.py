import random

import pytest
import torch

from dspark.drafter import Drafter, DraftSampling, loading
from dspark.drafter.checkpoint.reading import Checkpoint
from dspark.drafter.checks.recorder import NotCapturableError, record
from dspark.drafter.checks.synthetic import named_weights
from dspark.drafter.runtime.buffers import Request, Rows
from dspark.exl3.backends.reference import ReferenceBackend
from support.drafting import assert_same_bits, feed, fields, random_taps
from support.replay import capture_with_recorder

SIZES = {"batch_sizes": (1, 3), "depths": (4, 5), "n_outs": (5,), "insert_rows": (4, 16), "sampled": True}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_replay_equals_eager_in_random_key_order(each_tiny, device, dtype):
    replayed, eager = (Drafter.load(each_tiny, device, dtype, slots=5) for _ in range(2))
    capture_with_recorder(replayed, **SIZES) if device == "cpu" else replayed.capture(**SIZES)
    eager.capture(**SIZES)
    eager._runner.graphs.clear()  # the same keys and padding, never replayed
    replayed._runner.model = None  # any eager step would now fail
    rng, kept = random.Random(0), []
    for round_ in range(16):
        slots = rng.sample(range(5), rng.randint(1, 5))
        stops = {slot: eager.held_range(slot).stop for slot in slots}
        rows = [(slot, stops[slot] + i) for slot in slots for i in range(rng.choice((1, 1, 2, 6, 20)))]
        depth, n_out = rng.choice([(4, 2), (4, 3), (5, 3), (5, 4), (5, 5)])
        anchors, lasts = [rng.randrange(512) for _ in slots], [dict(rows)[slot] for slot in slots]
        tap_slots, positions = zip(*rows, strict=True)
        options = {"tap_slots": tap_slots, "tap_positions": positions, "depth": depth, "n_out": n_out}
        if round_ % 4 == 0:
            options["sampling"] = [DraftSampling(temperature=rng.random(), seed=round_) for _ in slots]
        for drafter in (replayed, eager):
            drafter.set_query_clamp(max(lasts) + 3 if round_ % 3 else None)
        taps = random_taps(len(rows), round_).to(device if round_ % 2 else "cpu")
        kept.append([d.step(slots, anchors, lasts, taps=taps, **options) for d in (replayed, eager)])
    for got, expected in kept:  # compared last: a later replay must not reach an earlier result
        assert_same_bits(fields(got.cpu()), fields(expected))
    replayed._runner.model = replayed._model
    replayed.self_check()


def test_padding_rows_never_reach_a_real_slot(tiny):
    drafter = capture_with_recorder(Drafter.load(tiny, slots=2), batch_sizes=(), insert_rows=(8,))
    feed(drafter, 0, random_taps(8))
    before = drafter._storage.ring[:, 0].clone()
    feed(drafter, 1, random_taps(1, seed=1))
    assert torch.equal(drafter._storage.ring[:, 0], before)


def test_a_decode_round_is_one_graph(tiny):
    drafter = Drafter.load(tiny)
    drafter.capture(batch_sizes=(2,), depths=(5,))
    graphs, replayed = drafter._runner.graphs, []
    graphs.update({key: lambda key=key: replayed.append(key) for key in graphs})
    drafter.step(
        [0, 1],
        [1, 1],
        [5, 5],
        tap_slots=[0, 1] * 6,
        tap_positions=sorted([*range(6)] * 2),
        taps=random_taps(12),
    )
    assert replayed == [(2, 5, 5, 12, False)]


@pytest.mark.parametrize("slots", [1, 5, 16, 70])
def test_by_default_a_step_of_any_size_up_to_the_slots_is_one_graph(tiny, slots):
    drafter = Drafter.load(tiny, slots=slots)
    drafter.capture()
    graphs, replayed = drafter._runner.graphs, []
    graphs.update({key: lambda key=key: replayed.append(key) for key in graphs})
    for batch in range(1, slots + 1):
        rows = {"tap_slots": [*range(batch)] * 6, "tap_positions": sorted([*range(6)] * batch)}
        drafter.step(range(batch), [1] * batch, [5] * batch, taps=random_taps(6 * batch), **rows)
        assert batch <= replayed.pop().batch < 1.5 * batch
        assert not replayed
    assert len({key.batch for key in graphs}) <= 2 * slots.bit_length()


def test_the_ladder_stops_where_the_card_is_full(monkeypatch, caplog):
    weights, card = named_weights("qwen3-8b", meta=True), torch.device("cuda", 0)
    batches = []
    for free in (0, 2 << 30, 20 << 30):
        monkeypatch.setattr(loading, "card_memory", lambda device, free=free: (free, 24 << 30))
        batches.append(loading.largest_graph_batch(weights, 1000, 7, card))
    assert 4 == batches[0] < batches[1] < batches[2] == 256
    assert caplog.text.count("larger steps will be split") == 2


def test_a_card_holds_no_embedding_and_a_step_gets_its_anchors_rows(tiny):
    weights, meta = Checkpoint(tiny), torch.device("meta")
    drafter = Drafter(weights, ReferenceBackend(meta, torch.bfloat16), meta, torch.bfloat16)
    assert drafter.memory_table()["embedding"] == 0
    inputs = drafter._runner.inputs
    inputs.fill(3, [Request(0, 0, 5, anchor) for anchor in (7, 500)], Rows())
    expected = weights.tensor(weights.layout.embedding)[[7, 500, 0]].bfloat16()
    assert torch.equal(inputs._host_anchor_rows[-3:], expected)


def test_a_cpu_multiplies_in_integers_unless_float32_is_asked_for():
    taps = torch.randn(9, Drafter.load("demo").info.tap_width, generator=torch.Generator().manual_seed(0))
    logits = []
    for options in ({}, {"dtype": "float32"}, {"exl3_backend": "reference"}):
        drafter = Drafter.load("demo", kv_format="none", **options)
        assert drafter.info.dtype == "float32"
        feed(drafter, 0, taps)
        logits.append(drafter.trace([0], [42], [8])["base_logits"])
    default, exact = ((got - logits[2]).norm() / logits[2].norm() for got in logits[:2])
    assert exact < 2e-5
    assert 2e-5 < default < 3e-3 or Drafter.load("demo").info.backend == "native-portable"


def test_captures_add_up_and_keep_the_windows(tiny):
    drafter = Drafter.load(tiny)
    feed(drafter, 0, random_taps(5))
    before = fields(drafter.draft([0], [1], [4]))
    assert not drafter.has_graph(1, 5, 5)
    drafter.capture(batch_sizes=(1,), depths=(4, 5), n_outs=(4, 5))
    drafter.capture(batch_sizes=(2,), depths=(3,))
    assert all(drafter.has_graph(*key) for key in [(1, 4, 4), (1, 5, 4), (1, 5, 5), (2, 3, 3)])
    assert not any(drafter.has_graph(*key) for key in [(1, 4, 5), (2, 5, 5)])
    assert drafter.depths == (3, 4, 5)
    assert_same_bits(fields(drafter.draft([0], [1], [4])), before)


@pytest.mark.parametrize(
    "step",
    [
        lambda x: x.sum().item(),
        lambda x: x.tolist(),
        lambda x: x.numpy(),
        lambda x: bool(x[0] > 0),
        lambda x: x[x > 0],
        lambda x: x.nonzero(),
        lambda x: torch.where(x > 0),
        lambda x: x.unique(),
        lambda x: x[: x.long()[0]],
        lambda x: x[[0, 1]],
        lambda x: x + torch.tensor([1.0]),
        lambda x: x.repeat_interleave(x.long()),
    ],
)
def test_the_recorder_refuses_what_a_graph_could_not_repeat(step):
    x = torch.ones(3)
    with pytest.raises(NotCapturableError), torch.inference_mode():
        record(lambda: step(x))


def test_the_recorder_freezes_python_values_and_rereads_tensors():
    x, out, factor = torch.ones(2), torch.zeros(2), [2]
    replay = record(lambda: out.copy_((x * factor[0]).view(1, 2)[0] + 1))
    x.fill_(10)
    factor[0] = 3
    replay()
    assert out.tolist() == [21, 21]
    assert [item.name for item in replay.work] == ["mul", "add", "copy_"]
