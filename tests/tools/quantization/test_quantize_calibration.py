import json
from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file

from dspark.drafter import Drafter
from dspark.drafter.checkpoint.reading import Checkpoint
from dspark.drafter.checks.real_text import Passage
from dspark.drafter.checks.synthetic import DENSE_TINY, DFLASH2_TINY, V4_TINY, V41_TINY
from dspark.drafter.families.dense.norms import NormSpec
from dspark.tools.distillation.corpus import CorpusSettings, write_shard
from dspark.tools.distillation.writer import Writer
from dspark.tools.quantization import calibration as calibration_module
from dspark.tools.quantization import job
from dspark.tools.quantization import texts as texts_module
from dspark.tools.quantization.calibration import Calibration
from dspark.tools.quantization.texts import open_texts
from support.checkpoints import tiny_tensors, write_checkpoint, write_tiny_checkpoint
from support.commands import run, run_json
from support.matrices import make_input
from support.targets import byte_tokenizer, tiny_target

CPU = torch.device("cpu")
PROMPTS = ["first", "another, longer one", "a third"]
FIT = {"vocab_size": 260, "hidden_size": 32, "target_layers": 3, "tap_layers": (2, 0)}
ONE_LAYER = {"stages": 1, "sliding_windows": (None,), "mlp_size": 32}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A target, its drafter, prompts, and a corpus of their answers."""
    folder = tmp_path_factory.mktemp("calibration")
    target = str(folder / "target")
    tiny_target(vocab_size=260).save_pretrained(target)
    byte_tokenizer().save_pretrained(target)
    write_tiny_checkpoint(folder / "drafter", DENSE_TINY, dense=True, verifier=target, **FIT, **ONE_LAYER)
    (folder / "prompts.jsonl").write_text("\n".join(json.dumps({"prompt": text}) for text in PROMPTS))
    (folder / "corpus").mkdir()
    writer, settings = Writer(target, "cpu", torch.float32), CorpusSettings(target, (0, 1, 2), 12, 0)
    write_shard(
        folder / "corpus" / "shard-0.safetensors", writer, list(map(writer.encode, PROMPTS)), settings
    )
    return folder


@pytest.fixture(autouse=True)
def short_answers(monkeypatch):
    monkeypatch.setattr(texts_module, "_ANSWER_TOKENS", 12)


def random_text(config, length, answer):
    tokens = torch.arange(length + 1) * 7 % config.vocab_size
    return Passage(tokens, make_input(length, config.tap_width, length), length + 1 - answer)


def test_prompts_and_their_corpus_give_the_same_texts(folder):
    checkpoint = Checkpoint(folder / "drafter")
    answered, kept = (
        list(open_texts(folder / path, 9, checkpoint, CPU)) for path in ("prompts.jsonl", "corpus")
    )
    assert len(answered) == len(PROMPTS)
    for one, other in zip(answered, kept, strict=True):
        assert (one.tokens.tolist(), one.prompt_length) == (other.tokens.tolist(), other.prompt_length)
        torch.testing.assert_close(one.taps, other.taps.float(), rtol=1e-2, atol=1e-3)


@pytest.mark.parametrize(
    "base",
    [V41_TINY, V4_TINY, DENSE_TINY, replace(DFLASH2_TINY, norms=NormSpec(adds_one=True))],
    ids=["v41", "v4", "dense", "dflash2"],
)
def test_the_recorded_inputs_are_those_of_serving(base, tmp_path, monkeypatch):
    """The texts outgrow the window, and differ in length."""
    tensors = tiny_tensors(base, dense=True)
    if base is V4_TINY:  # as exllamav3 converts it
        for group, rows in enumerate(tensors.pop("mtp.0.attn.wo_a.weight").chunk(base.output_groups)):
            tensors[f"mtp.0.attn.wo_a.slice.{group}.weight"] = rows.clone()
    source = write_checkpoint(tmp_path / "drafter", tensors, base)
    checkpoint, drafter = Checkpoint(source), Drafter.load(source, kv_format="none")
    texts, logits = [random_text(base, 30, 2), random_text(base, 9, 1)], []
    for slot, text in enumerate(texts):
        for last in range(text.prompt_length - 1, len(text.taps)):
            drafter.insert([slot] * (last + 1), range(last + 1), text.taps[: last + 1])
            logits.append(drafter.trace([slot], text.tokens[last + 1][None], [last])["base_logits"][0])
    served = torch.cat(logits)

    monkeypatch.setattr(calibration_module, "_DOUBT", 0)
    calibration = Calibration(checkpoint, texts, CPU, tmp_path / "calibration")
    head = checkpoint.matrix(checkpoint.layout.head).weight.float()
    expected = served.T @ served / len(served)
    assert (
        head @ calibration.hessian(checkpoint.layout.head) @ head.T - expected
    ).norm() < 0.01 * expected.norm()
    for name, (k, _) in checkpoint.layout.linears.items():
        if name not in checkpoint.layout.unquantized:
            assert calibration.hessian(name).diagonal().count_nonzero() == k, name


def test_an_expert_leans_on_its_layer_until_it_has_rows_of_its_own(tmp_path):
    checkpoint = Checkpoint(write_tiny_checkpoint(tmp_path / "drafter", dense=True, stages=1))
    x = make_input(2000, 128)
    x[:1000, 0] *= 10  # the rows of experts 0 and 1; expert 3 has none
    ids = torch.tensor([[0, 1]] * 1000 + [[2, 1]] * 1000)
    fields = {"x": x, "ids": ids, "weights": torch.full((2000, 2), 0.7)}
    (tmp_path / "rows").mkdir()
    calls = {f"0 {field} mtp.0.ffn": value for field, value in fields.items()}
    save_file(calls, tmp_path / "rows" / "inputs-0.safetensors")
    calibration = Calibration(checkpoint, [], CPU, tmp_path / "rows")
    first = [float(calibration.hessian(f"mtp.0.ffn.experts.{index}.w1")[0, 0]) for index in range(4)]
    assert first == pytest.approx([97, 50, 4, 50], rel=0.12)
    assert torch.linalg.matrix_rank(calibration.hessian("mtp.0.ffn.experts.3.w2")) == 128


def test_calibration_lowers_the_output_error_and_is_not_repeated_on_resuming(folder, tmp_path, monkeypatch):
    options = ["--bits", 16, "--tap-bits", 5, "--head-bits", 5, "--calibration", folder / "prompts.jsonl"]
    report = run_json("quantize", folder / "drafter", tmp_path / "a", *options)
    assert report["calibration_texts"] == len(PROMPTS)
    assert all(0 < m["output_error"] < min(m["relative_error"], 2**-5) for m in report["matrices"])

    def interrupt(*args, **options):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(job, "quantize_matrix", interrupt)
        assert run("quantize", folder / "drafter", tmp_path / "b", *options).exit_code
    monkeypatch.setattr(calibration_module, "record_inputs", None)
    assert run_json("quantize", folder / "drafter", tmp_path / "b", *options) == report
    assert len({(tmp_path / name / "model.safetensors").read_bytes() for name in "ab"}) == 1


@pytest.mark.parametrize(
    ("changes", "path", "reason"),
    [
        ({"tap_layers": (3,)}, "corpus", r"the drafter needs \[3\]"),
        ({"hidden_size": 64}, "corpus", "not this drafter's target"),
        ({"hidden_size": 64}, "prompts.jsonl", "not this drafter's target"),
        ({"verifier": None}, "prompts.jsonl", "name it with --target"),
        ({}, "target", "not a corpus"),
    ],
)
def test_texts_that_do_not_fit_are_refused_and_leave_nothing(folder, tmp_path, changes, path, reason):
    sizes = FIT | ONE_LAYER | {"verifier": str(folder / "target")} | changes
    source = write_tiny_checkpoint(tmp_path / "drafter", DENSE_TINY, dense=True, **sizes)
    with pytest.raises(ValueError, match=reason):
        run("quantize", source, tmp_path / "exl3", "--bits", 4, "--calibration", folder / path)
    assert list(tmp_path.iterdir()) == [source]
