"""The bundled drafter on its target's recorded text, with no download."""

import pytest
import torch

from dspark.drafter import Drafter
from dspark.drafter.checks import real_text
from dspark.drafter.checks.real_text import RealText, compare_drafts, draft_passage
from dspark.drafter.runtime.output import join_outputs
from dspark.exl3 import selection
from dspark.exl3.launch import intercept_launches


@pytest.fixture(scope="module")
def text():
    return RealText.read()


@pytest.fixture(scope="module")
def load(text):
    with text.stand_in_target() as target:
        yield lambda *args, **options: Drafter.load("demo", *args, slots=1, target=target, **options)


@pytest.fixture(scope="module")
def on_cpu(load):
    return load("cpu", "float32")


def drafts(drafter, text, anchors):
    return join_outputs(
        [draft_passage(drafter, passage, passage.anchor_positions[anchors]) for passage in text.passages]
    )


def test_the_recorded_answer_bears_out_the_drafts_only_with_its_own_taps(text, on_cpu):
    def accepted(passage):
        positions = passage.anchor_positions[::8]
        return sum(map(passage.accepted, positions, draft_passage(on_cpu, passage, positions).ids.tolist()))

    code = text.passages[1]
    assert accepted(code) >= 20
    assert accepted(code._replace(taps=code.taps.roll(3, 0))) < 10


def test_a_difference_is_excused_only_at_a_near_tie(text, on_cpu):
    expected = drafts(on_cpu, text, slice(1))
    found = join_outputs([expected])
    expected.margins[:2, 1] = torch.tensor([0.1, 3.0])
    found.margins.copy_(expected.margins)
    found.ids[0, 1:] += 1
    agreement = compare_drafts(found, expected)
    assert (agreement.passed, agreement.near_ties, agreement.compared) == (True, 1, 12)
    found.margins[2, 0] = torch.nan
    assert not compare_drafts(found, expected).passed
    found.margins.copy_(expected.margins)
    found.ids[1, 1] += 1
    assert not compare_drafts(found, expected).passed


def test_a_later_format_is_refused(text, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(real_text, "_FORMAT_VERSION", 2)
        text.write(tmp_path / "later.safetensors")
    with pytest.raises(ValueError, match="has format 2"):
        RealText.read(tmp_path / "later.safetensors")


def assert_drafts_alike(found, expected):
    agreement = compare_drafts(found, expected)
    print(agreement)
    assert agreement.passed, agreement
    assert agreement.near_ties <= agreement.rounds / 3, agreement


@pytest.mark.slow
def test_the_kernels_compiled_for_sm_86_draft_as_the_cpu_does(text, load, on_cpu, monkeypatch):
    pytest.importorskip("triton")
    from support.ptx_emulator import emulate

    anchors = slice(8, 14, 5)  # one after a prompt, and one after a decode round's few rows
    expected = drafts(on_cpu, text, anchors)
    monkeypatch.setattr(selection, "_check_device", lambda choice, device: None)
    with intercept_launches(emulate):
        found = drafts(load("cpu", "bfloat16", exl3_backend="triton"), text, anchors)
    assert_drafts_alike(found, expected)


@pytest.mark.gpu
def test_a_card_drafts_as_the_cpu_does(text, load, on_cpu):
    drafter = load("cuda", "bfloat16", exl3_backend="triton")
    drafter.capture(batch_sizes=[1])
    assert_drafts_alike(drafts(drafter, text, slice(None)), drafts(on_cpu, text, slice(None)))
