import json
import os
import shutil
import signal
import subprocess
import sys
import weakref

import pytest
import torch
from safetensors.torch import load_file, save_file

from dspark.drafter import CheckpointError, Drafter
from dspark.drafter.checkpoint import saving
from dspark.drafter.checkpoint.reading import Checkpoint
from dspark.drafter.checks.synthetic import DENSE_TINY
from dspark.tools.quantization import job as job_module
from dspark.tools.quantization import workspace
from support.checkpoints import write_tiny_checkpoint
from support.commands import run, run_json

# Three matrices of 128 x 128, since the search is what these tests cost.
ONLY_MLP = ("--bits", 16, "--mlp-bits", 6)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    sizes = {"stages": 1, "sliding_windows": (None,), "mlp_size": 128, "vocab_size": 100, "tap_layers": (1,)}
    return write_tiny_checkpoint(tmp_path_factory.mktemp("dense"), DENSE_TINY, dense=True, **sizes)


@pytest.fixture(scope="module")
def undisturbed(source, tmp_path_factory):
    dest = tmp_path_factory.mktemp("undisturbed")
    return run_json("quantize", source, dest, *ONLY_MLP), contents(dest)


@pytest.fixture(scope="module")
def killed(source, tmp_path_factory):
    """The folder of a run that got SIGKILL after its second matrix."""
    folder = tmp_path_factory.mktemp("killed")
    script = """if True:
        import os, signal
        from dspark.tools.cli import main
        from dspark.tools.quantization.workspace import Workspace

        def finish(self, *args, original=Workspace.finish):
            original(self, *args)
            if len(self.finished) == 2:
                os.kill(os.getpid(), signal.SIGKILL)

        Workspace.finish = finish
        main()
    """
    command = [sys.executable, "-c", script, "quantize", source, folder / "exl3", *map(str, ONLY_MLP)]
    assert subprocess.run(command, check=False).returncode == -signal.SIGKILL
    return folder / "exl3.partial"


@pytest.fixture
def partial(killed, tmp_path):
    return shutil.copytree(killed, tmp_path / "exl3.partial")


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def edit_json(path, edit):
    document = json.loads(path.read_text())
    edit(document)
    path.write_text(json.dumps(document))


def test_the_copy_is_exl3_and_drafts_like_its_source(tmp_path):
    sizes = {"stages": 1, "experts": 1, "top_k": 1, "heads": 1, "output_groups": 1, "tap_layers": (1,)}
    source = write_tiny_checkpoint(tmp_path / "native", native=True, vocab_size=100, **sizes)
    dest = tmp_path / "new" / "exl3"
    rates = ["--bits", 6, "--expert-bits", 5, "--head-bits", 8, "--attention-bits", 7, "--tap-bits", 16]
    report = run_json("quantize", source, dest, *rates)
    stored = load_file(dest / "model.safetensors")
    expected = {"attn.wo_a": 7, "attn.wkv": 7, "ffn.experts.0.w2": 5, "ffn.shared_experts.w1": 6}
    for name, bits in {"head": 8, **{f"mtp.0.{name}": bits for name, bits in expected.items()}}.items():
        assert stored[f"{name}.trellis"].shape[2] == 16 * bits
    assert stored["mtp.0.ffn.gate.weight"].dtype == torch.bfloat16
    assert stored["mtp.0.main_proj.weight"].dtype == torch.float8_e4m3fn
    assert all(0 < m["relative_error"] < 1.4 * 2 ** -m["bits"] for m in report["matrices"])
    assert os.listdir(dest.parent) == ["exl3"]

    exact, quantised = (Drafter.load(f).trace([0], [7], [-1])["base_logits"] for f in (source, dest))
    assert (quantised - exact).norm() < 0.1 * exact.norm()

    assert not run_json("quantize", dest, tmp_path / "again", *rates)["matrices"]
    assert contents(tmp_path / "again") == contents(dest)

    edit_json(dest / "config.json", lambda c: c["quantization_config"].update(dspark_format_version=2))
    with pytest.raises(CheckpointError, match="dspark_format_version is 2"):
        Drafter.load(dest)


def test_the_copy_needs_neither_its_sources_flags_nor_its_targets_folder(source, tmp_path):
    tensors = load_file(source / "model.safetensors")
    lent = {"model.embed_tokens.weight": tensors.pop("embed_tokens.weight")}
    lent["lm_head.weight"] = tensors.pop("lm_head.weight")
    drafter, target = shutil.copytree(source, tmp_path / "drafter"), tmp_path / "target"
    target.mkdir()
    save_file(tensors, drafter / "model.safetensors")
    save_file(lent, target / "model.safetensors")
    (target / "config.json").write_text('{"num_hidden_layers": 9}')
    for key in ("sample_from_anchor", "speculators_config", "num_target_layers"):
        edit_json(drafter / "config.json", lambda config, key=key: config.pop(key))

    options = ["--bits", 16, "--head-bits", 3.5, "--target", target, "--block-layout", "mask"]
    assert "lm_head" in run("quantize", drafter, tmp_path / "exl3", *options).stdout
    shutil.rmtree(target)
    copy = Checkpoint(tmp_path / "exl3")
    assert (copy.config.first_draft_row, copy.config.target_layers, copy.matrix("lm_head").bits) == (
        1,
        9,
        3.5,
    )
    assert torch.equal(copy.tensor("embed_tokens.weight"), lent["model.embed_tokens.weight"])


def test_one_matrix_is_in_memory_at_a_time(source, tmp_path, monkeypatch):
    seen, read, quantize = [], Checkpoint.matrix, job_module.quantize_matrix

    def watched_read(self, name):
        assert not any(reference() is not None for reference in seen)
        seen.append(weakref.ref((matrix := read(self, name)).weight))
        return matrix

    def watched_quantize(*args, **options):
        seen.append(weakref.ref((matrix := quantize(*args, **options)).trellis))
        return matrix

    monkeypatch.setattr(Checkpoint, "matrix", watched_read)
    monkeypatch.setattr(job_module, "quantize_matrix", watched_quantize)
    run("quantize", source, tmp_path / "exl3", "--bits", 16, "--head-bits", 8, "--tap-bits", 8)
    assert len(seen) == len(Checkpoint(source).layout.linears) + 2


def test_a_killed_run_leaves_nothing_that_loads(killed):
    assert os.listdir(killed.parent) == [killed.name]
    for folder in (killed, killed / "checkpoint"):
        with pytest.raises(CheckpointError, match=r"no config\.json"):
            Drafter.load(folder)


@pytest.mark.parametrize(
    ("damage", "kept"), [(None, 2), ("journal.jsonl", 1), ("checkpoint/model.safetensors", 0)]
)
def test_a_resumed_run_gives_the_same_bytes(source, undisturbed, partial, tmp_path, damage, kept):
    if damage:
        os.truncate(partial / damage, (partial / damage).stat().st_size - 5 if kept else 10)
    moved = shutil.copytree(source, tmp_path / "moved source")
    report = run_json("quantize", moved, tmp_path / "exl3", *ONLY_MLP)
    assert (report, contents(tmp_path / "exl3")) == (undisturbed[0] | {"resumed": kept}, undisturbed[1])
    assert not partial.exists()


def test_another_run_cannot_resume_it_and_costs_it_nothing(source, partial, tmp_path):
    before, dest = contents(partial), tmp_path / "exl3"
    other = shutil.copytree(source, tmp_path / "other")
    tensors = load_file(source / "model.safetensors")
    save_file(tensors | {"norm.weight": 2 * tensors["norm.weight"]}, other / "model.safetensors")
    (tmp_path / "prompts.jsonl").write_text('{"prompt": "Hello"}')
    for arguments, reason in [
        ((source, dest, "--bits", 6), "bits"),
        ((other, dest, *ONLY_MLP), "source"),
        (
            (source, dest, *ONLY_MLP, "--calibration", tmp_path / "prompts.jsonl", "--target", source),
            "calibration",
        ),
    ]:
        with pytest.raises(ValueError, match=f"differs in its {reason};"):
            run("quantize", *arguments)
    with workspace._locked(partial), pytest.raises(OSError, match="another `dspark quantize`"):
        run("quantize", source, dest, *ONLY_MLP)
    assert contents(partial) == before

    edit_json(partial / "job.json", lambda job: job.update(format_version=2))
    with pytest.raises(ValueError, match="format version 2"):
        run("quantize", source, dest, *ONLY_MLP)


def test_nothing_of_the_users_is_overwritten(source, tmp_path, monkeypatch):
    (tmp_path / "link").symlink_to(source)
    shutil.copytree(source, tmp_path / "a.partial")
    shutil.copytree(source, tmp_path / "outer" / "inner")
    (tmp_path / "empty").mkdir()
    monkeypatch.chdir(tmp_path / "empty")
    before = contents(source), contents(tmp_path)
    for origin, dest, reason in [
        (source, source, "inside the source"),
        (source, tmp_path / "link", "inside the source"),
        (tmp_path / "link", source / "new" / "exl3", "inside the source"),
        (tmp_path / "outer" / "inner", tmp_path / "outer", "not an empty folder"),
        (tmp_path / "a.partial", tmp_path / "a", "the source lies in"),
        (source, tmp_path / "a", "not an unfinished quantisation"),
        (source, ".", "working directory"),
    ]:
        with pytest.raises((ValueError, FileExistsError), match=reason):
            run("quantize", origin, dest, "--bits", 4)
    assert (contents(source), contents(tmp_path)) == before
    assert not (source / "new").exists()


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        (["--bits", 4.5], r"--bits takes .* not 4\.5"),
        (["--bits", 4, "--head-bits", 0], "--head-bits takes"),
        (["--bits", 4, "--expert-bits", 2], "no routed experts"),
    ],
)
def test_impossible_rates_are_refused(source, tmp_path, options, reason):
    with pytest.raises(ValueError, match=reason):
        run("quantize", source, tmp_path / "exl3", *options)


def test_a_full_disk_is_found_at_the_start_and_leaves_nothing(source, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=10)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(OSError, match="0 MB free"):
        run("quantize", source, tmp_path / "exl3", "--bits", 4)
    with pytest.raises(OSError, match="0 MB free"):
        saving.save_checkpoint(tmp_path / "exl3", {"a": torch.ones(9)}, {"config.json": {}})
    assert list(tmp_path.iterdir()) == []


def test_without_exllamav3_a_gpu_run_says_that_it_searches_on_the_cpu(caplog, monkeypatch):
    extension = pytest.importorskip("dspark.exl3.backends.exllamav3.extension")
    monkeypatch.setattr(extension, "extension_is_built", lambda: False)
    assert job_module._choose_search(torch.device("cuda"), {4}) is job_module.nearest_states
    assert "none is built" in caplog.text
