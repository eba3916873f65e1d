"""Checkpoints and corpora that the first release wrote."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from dspark.drafter import Drafter
from dspark.tools.distillation.corpus import CorpusSettings, read_corpus
from support.commands import run_json
from support.golden import golden_set

FILES = Path(__file__).with_name("files")


@pytest.mark.parametrize("name", ["quantized", "compact"])
def test_a_checkpoint_has_the_same_identity_and_drafts(release, name):
    """The quantised one needs its saved conventions, and the compact one borrows its embedding."""
    folder = FILES / name if name == "quantized" else Path(release.__path__[0], "drafter/bundled")
    drafter = Drafter.load(folder, dtype="float32", kv_format="none")
    expected = json.loads((FILES / "drafts.json").read_text())[name]
    drafter.insert([0] * 9, range(9), (torch.arange(9 * drafter.info.tap_width) * 0.37).sin().view(9, -1))
    out = drafter.draft([0], [7], [8])
    assert (drafter.info.identity, out.ids[0].tolist()) == (expected["identity"], expected["ids"])
    assert out.confidences[0].tolist() == pytest.approx(expected["confidences"], abs=1e-4)
    assert out.margins[0].tolist() == pytest.approx(expected["margins"], abs=1e-3)


@pytest.mark.parametrize(("name", "start"), [("v41-exl3", "483fc7c917178062"), ("qwen3", "4dff6ed0febf6c84")])
def test_a_fingerprint_is_what_stored_calibrations_hold(name, start):
    assert Drafter.load(golden_set(name), kv_format="none", slots=1).info.fingerprint.startswith(start)


def test_an_unfinished_quantisation_is_continued(tmp_path):
    shutil.copytree(FILES / "unfinished.partial", tmp_path / "copy.partial")
    options = "--bits", 16, "--mlp-bits", 3, "--tap-ids", "output", "--block-layout", "mask"
    options += "--ignore-keys", "trained_steps"  # the source has this unknown key; its copies need no word
    report = run_json("quantize", FILES / "source", tmp_path / "copy", *options, "--device", "cpu")
    assert report["resumed"] == 2
    got, whole = (
        load_file(folder / "model.safetensors") for folder in (tmp_path / "copy", FILES / "quantized")
    )
    assert got.keys() == whole.keys()
    searched_now = report["matrices"][-1]["name"]  # its bits may differ between processors
    assert all(torch.equal(got[name], whole[name]) for name in got if not name.startswith(searched_now))
    assert Drafter.load(tmp_path / "copy").info.first_draft_row == 1


def test_a_corpus_is_read():
    settings, texts = read_corpus(FILES / "corpus")
    assert settings == CorpusSettings("owner/target", (1, 2), new_tokens=2, seed=0)
    assert [(bytes(text.tokens.tolist()), text.prompt_length) for text in texts] == [
        (b"de\1\1", 2),
        (b"abc\1\1", 3),
    ]
    assert torch.equal(texts[1].states, torch.arange(48).view(4, 3, 4).bfloat16())
