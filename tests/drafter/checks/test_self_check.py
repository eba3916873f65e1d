"""The self-check passes a sound drafter, and names the kernel of a broken one."""

import pytest
import torch

from dspark.drafter import Drafter, SelfCheckError
from dspark.drafter.checks import self_check
from dspark.drafter.loading import require_room
from dspark.drafter.runtime.runner import GraphKey
from support.drafting import assert_same_bits, feed, fields, random_taps
from support.replay import capture_with_recorder


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_sound_drafter_passes_and_keeps_its_windows(tiny, device, dtype):
    drafter = Drafter.load(tiny, device, dtype)
    drafter.capture(batch_sizes=(1, 2))
    feed(drafter, 0, random_taps(9))
    before = fields(drafter.draft([0], [1], [8]))
    drafter.self_check()
    assert_same_bits(fields(drafter.draft([0], [1], [8])), before)


@pytest.mark.parametrize("name", ["head", "mtp.0.main_proj", "mtp.1.attn.wo_a", "mtp.1.ffn.experts"])
@pytest.mark.parametrize("factor", [1.01, torch.nan])
def test_a_wrong_product_is_named(tiny, name, factor):
    drafter = Drafter.load(tiny)
    sound = drafter._parts.built[name]
    drafter._parts.built[name] = lambda *args: sound(*args) * factor
    with pytest.raises(SelfCheckError, match=f"cpu: {name} is off by"):
        drafter.self_check()


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("attend", lambda op: lambda *args: op(*args[:-2], args[-2] + 1, args[-1])),
        ("route", lambda op: lambda logits, *rest: op(logits.flip(1), *rest)),
        ("route", lambda op: lambda *args: (op(*args)[0] + 100, op(*args)[1])),
        ("open_block", lambda op: lambda *args: (*op(*args)[:2], op(*args)[2] + 1)),
        ("store_context", lambda op: lambda *args: op(*args[:-1], args[-1] + 1)),
    ],
)
def test_a_wrong_op_is_named(tiny, name, spoil):
    drafter = Drafter.load(tiny)
    ops = drafter._parts.ops
    drafter._parts.ops = ops.replacing(**{name: spoil(getattr(ops, name))})
    with pytest.raises(SelfCheckError, match=f"cpu: {name} is off by"):
        drafter.self_check()


def test_a_card_is_also_probed_with_the_rows_that_take_wide_tiles(tiny, monkeypatch):
    rounds = self_check._probe_rounds
    monkeypatch.setattr(self_check, "_probe_rounds", lambda depth, _: rounds(depth, torch.device("cuda")))
    drafter = Drafter.load(tiny)
    drafter.self_check()
    sound = drafter._parts.built["mtp.1.attn.wo_a"]
    drafter._parts.built["mtp.1.attn.wo_a"] = lambda x: sound(x) * (2 if len(x) > 32 else 1)
    with pytest.raises(SelfCheckError, match="wo_a is off by"):
        drafter.self_check()


def test_an_op_that_stages_a_wrong_input_is_named_instead_of_the_product(tiny):
    drafter, staged = Drafter.load(tiny), []
    ops, head = drafter._parts.ops, drafter._parts.built["head"]

    def close_block(*args):
        staged[:] = ops.close_block(*args)
        return tuple(staged)

    drafter._parts.ops = ops.replacing(close_block=close_block)
    drafter._parts.built["head"] = lambda x: head(x) * (2 if x is staged[1] else 1)
    with pytest.raises(SelfCheckError, match=r"cpu: close_block \(staging for head\) is off by"):
        drafter.self_check()


@pytest.mark.parametrize("many_rows", [False, True])
def test_the_kernels_for_few_and_for_many_rows_are_both_checked(tiny, many_rows):
    drafter = Drafter.load(tiny)
    sound = drafter._parts.built["head"]
    drafter._parts.built["head"] = lambda x: sound(x) * (2 if (len(x) > 8) == many_rows else 1)
    with pytest.raises(SelfCheckError, match="head is off by"):
        drafter.self_check()


@pytest.mark.parametrize(
    ("field", "sampled"),
    [(field, False) for field in ("ids", "confidences", "margins")]
    + [(field, True) for field in ("ids", "margins", "candidate_ids", "probabilities")],
)
def test_a_wrong_markov_head_is_named(tiny, field, sampled):
    drafter = Drafter.load(tiny)
    sound = drafter._parts.built["markov_head"]

    def spoiled(base, hidden, anchors, out, sampling):
        sound(base, hidden, anchors, out, sampling)
        if sampled == bool(sampling):
            getattr(out if field in out._fields else sampling, field)[:, -1] += 1

    spoiled.bias = sound.bias
    drafter._parts.built["markov_head"] = spoiled
    with pytest.raises(SelfCheckError, match="markov_head is off by"):
        drafter.self_check()


@pytest.mark.parametrize("key", [GraphKey(1, 5, 5), GraphKey(insert_rows=8)])
def test_a_graph_that_skips_work_is_named(tiny, key):
    drafter = capture_with_recorder(Drafter.load(tiny), batch_sizes=(1,), depths=(5,), insert_rows=(8,))
    drafter._runner.graphs[key].work.pop()
    with pytest.raises(SelfCheckError, match=f"replaying GraphKey.batch={key.batch}"):
        drafter.self_check()


def test_weights_that_wont_fit_are_refused_before_loading(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (4000 << 20, 24576 << 20))
    card = torch.device("cuda:0")
    require_room(card, {"weights": 3000 << 20})
    with pytest.raises(ValueError, match=r"won't fit cuda:0.*weights 5,511.*4,000 of 24,576 MiB are free"):
        require_room(card, {"weights": 5511 << 20})
