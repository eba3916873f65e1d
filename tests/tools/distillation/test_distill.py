import json
import random
from dataclasses import replace

import pytest
import torch

from dspark.drafter import Drafter
from dspark.drafter.checkpoint.saving import save_checkpoint
from dspark.drafter.families.recognition import config_document
from dspark.tools.distillation import pipeline, recipe, training
from dspark.tools.distillation.examples import make_batch, make_example
from dspark.tools.distillation.openings import Opening, draw_opening
from dspark.tools.distillation.writer import Writer
from support.commands import run, run_json
from support.targets import byte_tokenizer, greedy_reference, tiny_target

FAMILIES = pytest.mark.parametrize("family", ["deepseek_v41", "dense"])


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    folder = tmp_path_factory.mktemp("target")
    tiny_target(vocab_size=260).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def writer(target):
    return Writer(target, "cpu", torch.float32)


def tiny_config(*args):
    config = recipe.small_config(*args)
    if config.family == "dense":
        return replace(config, mlp_size=32, window=48, sliding_windows=(48, 48), pruned_vocab_size=200)
    sizes = {
        "head_size": 64,
        "heads": 2,
        "query_rank": 16,
        "output_rank": 16,
        "expert_size": 16,
        "window": 48,
    }
    return replace(config, **sizes, compact=replace(config.compact, draft_vocab_size=200))


@pytest.fixture
def quick(monkeypatch):
    monkeypatch.setattr(pipeline, "small_config", tiny_config)
    monkeypatch.setattr(training, "TEXTS_PER_STEP", 2)
    return ["--no-compile", "--dtype", "float32", "--max-new-tokens", 12]


def test_batched_writing_equals_transformers_own_generation(writer):
    prompts, model = [[5], list(range(20, 41)), [9, 8, 7]], tiny_target(vocab_size=260)
    for prompt, text in zip(prompts, writer.write(prompts, 20, tap_layers=(0, 2)), strict=True):
        assert text.tokens.tolist() == prompt + greedy_reference(model, prompt, 20)
        states = model(text.tokens[None, :-1], output_hidden_states=True).hidden_states
        expected = torch.stack([states[0][0], states[2][0], states[-1][0]], 1)
        torch.testing.assert_close(text.states.float(), expected, rtol=1e-2, atol=1e-3)


@FAMILIES
def test_the_student_computes_what_its_checkpoint_serves(family, writer, target, tmp_path):
    config, target_ids = tiny_config(family, target, writer.model, (0, 2)), torch.arange(30, 230)
    [text] = writer.write([list(range(40, 50))], 12, tap_layers=(0, 2))
    example = make_example(text, writer.model.lm_head.weight.detach()[target_ids], config.window)
    student = recipe.new_student(config, writer.model, target_ids, [example], seed=0)
    with torch.no_grad():
        for parameter in student.parameters.values():
            parameter += 0.05 * torch.randn_like(parameter)  # many start at zero, which would hide them
    save_checkpoint(tmp_path, student.export(), {"config.json": config_document(config)})
    drafter = Drafter.load(tmp_path, kv_format="none")
    drafter.insert([0] * 21, range(21), example.taps.flatten(1))

    anchors = torch.tensor([10, 15])
    served = drafter.trace([0, 0], example.tokens[anchors], anchors - 1)
    batch = make_batch([example], [anchors], config.window, 5)
    assert torch.equal(batch.tokens[0], text.tokens[10:16])
    batch.tokens[:, 1:] = served["ids"]
    logits, confidence = student.forward(batch)
    assert (logits - served["logits"]).norm() < 0.02 * logits.norm()  # the export rounds to bf16
    torch.testing.assert_close(confidence.sigmoid(), served["confidences"], atol=0.01, rtol=0)


@FAMILIES
def test_a_drafter_learns_its_corpus_and_the_corpus_is_reused(family, target, tmp_path, quick, monkeypatch):
    prompts = tmp_path / "prompts.jsonl"
    prompts.write_text("\n".join(json.dumps({"prompt": text}) for text in ("first", "another one")))
    options = ["--target", target, "--prompts", prompts, "--corpus", tmp_path / "corpus", *quick]
    options += ["--family", family]
    assert run_json("distill", tmp_path / "a", *options, "--steps", 70)["training_accepted"] > 1.5
    info = Drafter.load(tmp_path / "a").info
    assert (info.family, info.target) == (family, target)

    monkeypatch.setattr(Writer, "write", None)
    assert run_json("distill", tmp_path / "b", *options, "--steps", 1)["answer_tokens"] == 22
    with pytest.raises(ValueError, match="made with other settings"):
        run("distill", tmp_path / "c", *options, "--tap-layers", "1")


def test_the_target_can_write_its_own_prompts(target, tmp_path, quick):
    summary = run_json("distill", tmp_path / "a", "--target", target, "--count", 3, "--steps", 1, *quick)
    assert summary["texts"] == 3


@pytest.mark.parametrize("layers", ["3", "-1", "1;2"])
def test_bad_tap_layers_are_refused(target, tmp_path, layers):
    with pytest.raises(ValueError, match="--tap-layers"):
        run("distill", tmp_path / "a", "--target", target, "--tap-layers", layers)


@pytest.mark.parametrize("kind", ["sliding", "mixed"])
def test_targets_that_the_writer_would_get_wrong_are_refused(kind, tmp_path):
    tiny_target(kind).save_pretrained(tmp_path)
    byte_tokenizer().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="sliding_attention layers"):
        Writer(str(tmp_path), "cpu", torch.float32)


def test_openings_vary_and_are_closed_tidily():
    rng = random.Random(0)
    assert len({draw_opening(rng).text for _ in range(1000)}) > 500
    assert Opening("Why", closing=" Be brief.").complete(" not? And the", False) == "Why not? Be brief."
    assert Opening('"""Adds', '"""', '"""').complete(' two."""\nreturn', False) == '"""Adds two."""'
