"""Every writer keeps off other files, every reader has a limit, and others' words stay text."""

import gzip
import json
import logging
import os
import shutil
import threading
from pathlib import Path

import pytest
from matplotlib.figure import Figure

from dspark.drafter import CheckpointError
from dspark.drafter.checkpoint.folders import ModelFolder
from dspark.engines import AcceptanceLog, CostTable
from dspark.protocol import reading
from dspark.protocol.keys import read_public_keys, write_key_pair
from dspark.server.calibration import read_calibration
from dspark.tools import cli, prompts
from dspark.tools.bench.card.results import choose_path
from dspark.tools.figures import save_figure
from dspark.tools.reporting import lines
from support.commands import run
from support.synthetic_logs import as_text, drawn_rounds, run_line, write_log

GOLDEN = Path(__file__).parents[1] / "golden/qwen3"
LOG = [run_line(), *drawn_rounds(6, 40, block=1)]
CODES = "\x1b]0;title\x07\x1b[2J\x9b[/red]"


def append_to_log(path):
    with AcceptanceLog(path) as log:
        log.write(run_line())


@pytest.fixture
def writers(tmp_path, monkeypatch):
    from dspark.tools.reporting.html import page

    monkeypatch.setattr(page, "plot", lambda *_: "")
    log = write_log(tmp_path / "given.jsonl", LOG)
    return {
        "calibration": lambda path: run("calibrate", log, "--out", path),
        "page": lambda path: run("report", log, "--html", path),
        "costs": CostTable([1, 2]).save,
        "log": append_to_log,
        "plot": lambda path: save_figure(Figure((1, 1)), path, "bench graphs"),
    }


def test_each_writer_takes_its_own_output_and_no_other_file(tmp_path, writers):
    others = {
        "prompts": b'{"prompt": "Why?"}\n',
        "config": (GOLDEN / "config.json").read_bytes(),
        "weights": (GOLDEN / "model.safetensors").read_bytes(),
        "secret": write_key_pair(tmp_path / "server")[1].read_bytes(),
        "their page": b"<!doctype html><title>Mine</title>",
    }
    path = tmp_path / "file.svg"
    for name, write in writers.items():
        path.write_bytes(b"")  # as `mktemp` leaves it
        write(path)
        others[name] = path.read_bytes()
    for name, write in writers.items():
        for kind, contents in others.items():
            path.write_bytes(contents)
            os.utime(path, (0, 0))
            if kind == name:
                write(path)
                assert path.stat().st_mtime > 0
            else:
                with pytest.raises(ValueError, match=r"cannot write .*: it is not a"):
                    write(path)
                assert path.read_bytes() == contents
    assert not list(tmp_path.glob(".*"))
    with pytest.raises(ValueError, match="nothing is overwritten"):
        choose_path(shutil.copyfile(GOLDEN / "config.json", tmp_path / "config.json"))


@pytest.mark.parametrize("suffix", ["png", "pdf"])
def test_a_plot_is_known_in_every_format(tmp_path, suffix):
    for _ in range(2):
        save_figure(Figure((1, 1)), path := tmp_path / f"plot.{suffix}", "bench graphs")
    Figure((1, 1)).savefig(path)
    with pytest.raises(ValueError, match="not a plot"):
        save_figure(Figure((1, 1)), path, "bench graphs")


def test_a_replaced_file_keeps_its_mode_and_its_link_and_no_pipe_hangs_a_writer(tmp_path):
    (real := tmp_path / "real").touch(0o600)
    (link := tmp_path / "link").symlink_to(real)
    CostTable([1, 2]).save(link)
    assert (link.is_symlink(), real.stat().st_mode & 0o777) == (True, 0o600)
    assert CostTable.load(real) == CostTable([1, 2])
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(OSError, match="cannot write"):
        CostTable([1, 2]).save(tmp_path / "pipe")


def read_log(path):
    return list(lines.read_lines([path], lines.Skipped()))


READERS = {
    "prompts": (prompts.read_prompts, "1 GiB"),
    "costs": (CostTable.load, "1 MiB"),
    "calibration": (read_calibration, "1 MiB"),
    "key": (read_public_keys, "1 MiB"),
    "log": (read_log, "64 GiB"),
    "config": (lambda path: ModelFolder(path.parent).read_json(path.name), "64 MiB"),
}


@pytest.mark.parametrize("kind", READERS)
def test_huge_files_devices_and_idle_pipes_are_refused_in_a_line(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(reading, "_PIPE_WAIT_MS", 1)
    read, limit = READERS[kind]
    (tmp_path / "huge").touch()
    os.truncate(tmp_path / "huge", 65 << 30)
    (tmp_path / "device").symlink_to("/dev/zero")
    os.mkfifo(tmp_path / "pipe")
    for name, cause in {"huge": f"limit of {limit}", "device": "a device", "pipe": "a pipe"}.items():
        with pytest.raises(ValueError, match=rf"\A.*/{name}.*{cause}.*\Z"):
            read(tmp_path / name)
    assert limit in (Path(__file__).parents[2] / "docs/files.md").read_text()


@pytest.mark.parametrize("depth", [70, 100_000])
@pytest.mark.parametrize("kind", ["prompts", "costs", "calibration", "config"])
def test_deep_nesting_is_refused(tmp_path, kind, depth):
    (path := tmp_path / "deep").write_text('{"prompt": "a", "x": ' + "[" * depth + "]" * depth + "}")
    with pytest.raises(ValueError, match="limit of 64 levels"):
        READERS[kind][0](path)


def test_a_pipe_is_read_even_if_its_writer_comes_a_little_later(tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    threading.Timer(0.05, path.write_text, ['"Why?"']).start()
    assert prompts.read_prompts(path) == [prompts.Prompt("Why?")]


def test_what_gzip_hides_counts_too(tmp_path, monkeypatch):
    monkeypatch.setattr(prompts, "_MOST_INFLATED", 1 << 20)
    monkeypatch.setattr(prompts, "_MOST_PROMPTS", 10)
    monkeypatch.setattr(lines, "_MOST_BYTES", 1 << 20)
    monkeypatch.setattr(lines, "_MOST_UNUSABLE_LINES", 100)
    monkeypatch.setattr(lines, "_MOST_UNUSABLE_CHARACTERS", 1 << 18)
    head = as_text(LOG[:2]).encode()
    for read, data, cause in (
        (prompts.read_prompts, b" " * (2 << 20), "limit of 1 MiB"),
        (prompts.read_prompts, json.dumps(["a"] * 11).encode(), "limit of 10 prompts"),
        (read_log, head + b"\n" * 101, "from line 3 on: the limit is 100 blank"),
        (read_log, head + b"x" * (2 << 20), "from line 3 on"),
        (read_log, head * 6000, "limit of 1 MiB"),
    ):
        (tmp_path / "packed").write_bytes(gzip.compress(data, 1))
        with pytest.raises(ValueError, match=cause):
            read(tmp_path / "packed")


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "chat_template.jinja"])
def test_a_targets_files_are_looked_at_before_transformers_reads_them(tmp_path, name):
    from dspark.engines.transformers.sources import pretrained_source

    (tmp_path / name).touch()
    os.truncate(tmp_path / name, 4 << 30)
    with pytest.raises(ValueError, match=f"{name}: .* limit of 256 MiB"):
        pretrained_source(str(tmp_path))


def with_tensor(folder, name, shape):
    data = (GOLDEN / "model.safetensors").read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    entry = {"dtype": "U8", "shape": shape, "data_offsets": [0, 0]}
    header = json.dumps(json.loads(data[8:end]) | {name: entry}).encode()
    (folder / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + data[end:])
    return ModelFolder(folder)


def test_a_tensors_dimensions_are_limited_and_its_name_is_text(tmp_path):
    with pytest.raises(CheckpointError, match=r"^\\x1b]0;title.* has 9 dimensions; the limit is 8"):
        with_tensor(tmp_path, CODES, [0] * 9).tensors(lambda name: True)


def test_inspect_shows_a_configs_words_as_text(tmp_path):
    shutil.copyfile(GOLDEN / "model.safetensors", tmp_path / "model.safetensors")
    words = {"dspark_conventions": {"format_version": 1, "target": CODES}, f"key{CODES}": 1}
    (tmp_path / "config.json").write_text(
        json.dumps(json.loads((GOLDEN / "config.json").read_text()) | words)
    )
    shown = run("inspect", tmp_path).stdout
    assert shown.count(r"\x1b]0;title\x07\x1b[2J\x9b[/red]") == 2
    assert not set("\x1b\x07\x9b") & set(shown)


def test_errors_and_any_librarys_log_lines_are_text_of_a_sane_length(monkeypatch, capsys, caplog):
    def fail(**_):
        logging.getLogger("library").warning("about %s", CODES)
        raise ValueError(f"bad {CODES}{'x' * 100_000}; try again")

    monkeypatch.setattr(cli, "app", fail)
    monkeypatch.setenv("OMP_WAIT_POLICY", "passive")
    monkeypatch.setattr(logging, "_logRecordFactory", logging.getLogRecordFactory())  # to have it put back
    with pytest.raises(SystemExit):
        cli.main()
    error = capsys.readouterr().err
    assert len(error) < 2100
    assert error.endswith("try again\n")
    for text in (error, caplog.text):
        assert r"\x1b]0;title" in text
        assert "\x1b" not in text
