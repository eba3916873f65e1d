import json
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from io import StringIO
from pathlib import Path

import pytest
import torch
from rich.console import Console
from typer.testing import CliRunner

from dspark.engines.transformers import Engine
from dspark.engines.transformers.loading import load_target
from dspark.engines.transformers.text import encode_prompt
from dspark.tools.cli import app
from dspark.tools.commands import demo
from support.sidecar import PATIENCE, wait_until
from support.targets import (
    SMOLLM,
    ScriptedClient,
    byte_tokenizer,
    drafts_from,
    greedy_reference,
    tiny_target,
    write_tiny_pair,
)

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="finds processes through /proc")


@pytest.fixture
def sockets(monkeypatch, tmp_path_factory):
    """The folder for this test's sockets. It also tells this test's sidecars from any others."""
    tmp_path_factory.getbasetemp()  # fixed now, or pytest's own folders would land in this one
    with tempfile.TemporaryDirectory(prefix="demo", dir="/tmp") as folder:
        monkeypatch.setenv("TMPDIR", folder)
        monkeypatch.setattr(tempfile, "tempdir", folder)
        yield Path(folder)


def sidecars(sockets):
    found = []
    for command_line in Path("/proc").glob("[0-9]*/cmdline"):
        with suppress(OSError):
            if f"ipc://{sockets}/".encode() in command_line.read_bytes():
                found.append(command_line.parent.name)
    return found


def test_the_bundled_drafter_speeds_smollm_to_its_own_answer(sockets, monkeypatch):
    monkeypatch.setenv("DSPARK_SERVER_KEY", "a/deployment/key")
    prompt = "Write a Python function that adds two numbers."
    arguments = ["demo", "--json", "--max-new-tokens", "24", "--prompt", prompt]
    record = json.loads(CliRunner().invoke(app, arguments, catch_exceptions=False).stdout)
    assert not sidecars(sockets)
    assert not list(sockets.glob("dspark-*"))
    model, tokenizer = load_target(SMOLLM, None, torch.float32)
    assert record["token_ids"] == greedy_reference(model, encode_prompt(tokenizer, prompt), 24)
    assert record["same_as_plain"]
    assert record["accepted"] > 0
    assert record["rounds_without_drafts"] == {}
    console = Console(file=StringIO(), width=120)
    console.print(demo._figures({**record, "same_as_plain": False}))
    for part in (f"{record['accepted_length']:.2f} tokens a round", record["backend"], "tokens/s", "DIFFERS"):
        assert part in console.file.getvalue()


@pytest.mark.parametrize(
    ("terminal", "shown"), [(False, "a[bc]d[e]"), (True, "a\x1b[1;32mb\x1b[0m\x1b[1;32mc\x1b[0md\x1b[1;32me")]
)
def test_accepted_drafts_stand_out(terminal, shown):
    tokenizer, model = byte_tokenizer(), tiny_target(vocab_size=256)
    prompt = tokenizer.encode("hi")
    answer = greedy_reference(model, prompt, 5)
    letters = dict(zip(answer, "abcde", strict=True))
    tokenizer.decode = lambda ids, **_: "".join(map(letters.get, ids))
    client = ScriptedClient(model, drafts_from(prompt + answer, (2,)))
    console = Console(file=StringIO(), color_system="standard" if terminal else None, no_color=False)
    demo._stream_answer(Engine(model, tokenizer, client=client), "hi", 5, console)
    assert shown in console.file.getvalue()


def test_a_sidecar_that_cannot_start_says_why(sockets, tmp_path):
    (tmp_path / "config.json").write_text("{")
    with pytest.raises(OSError, match=r"the sidecar did not start: .*config\.json"):
        CliRunner().invoke(app, ["demo", "--drafter", str(tmp_path)], catch_exceptions=False)


def test_an_error_leaves_nothing_behind(sockets, tmp_path):
    with pytest.raises(OSError, match="no such folder"):
        CliRunner().invoke(app, ["demo", "--target", str(tmp_path / "missing")], catch_exceptions=False)
    assert not sidecars(sockets)
    assert not list(sockets.glob("dspark-*"))


@pytest.mark.parametrize("moment", ["starting", pytest.param("answering", marks=pytest.mark.slow)])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda n: n.name)
def test_a_signal_leaves_no_process(sockets, tmp_path, number, moment):
    target, drafter = write_tiny_pair(tmp_path)
    options = ["--target", target, "--drafter", drafter, "--max-new-tokens", "100000"]
    with subprocess.Popen(
        [sys.executable, "-m", "dspark.tools", "demo", *options],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        start_new_session=True,
        # A test run started in the background would hand down an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            wait_until(lambda: sidecars(sockets), pause=0.05)
            if moment == "answering":
                assert process.stdout.readline()
            os.killpg(process.pid, number)
            _, errors = process.communicate(timeout=PATIENCE)
        finally:
            process.kill()
    assert process.returncode in (128 + number, -number)
    assert b"Traceback" not in errors
    wait_until(lambda: not sidecars(sockets), pause=0.05)
    if number != signal.SIGKILL:
        assert not list(sockets.glob("dspark-*"))
