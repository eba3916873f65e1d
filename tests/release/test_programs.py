"""Programs and scripts that follow the first release's docs."""

import json
import re
import shlex
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
import typer.main
from safetensors.torch import load_file

from dspark.drafter import Drafter
from dspark.tools.cli import app
from support import surface
from support.golden import golden_set
from support.logs import read_log
from support.sidecar import PATIENCE, ThreadSidecar, wait_until
from support.targets import write_tiny_pair

RELEASED = json.loads(Path(__file__).with_name("files").joinpath("surface.json").read_text())


@pytest.fixture
def examples(release):
    def blocks(page, language="python"):
        text = Path(release.__path__[0], page).read_text()
        return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)

    return blocks


def test_every_name_takes_the_same_arguments():
    today = surface.python_names()
    for name in (name for name in RELEASED if name.startswith("dspark.")):
        assert name in today
        if name == "dspark.client.Status":  # an enum's signature is Python's own, and varies with it
            continue
        old, new = ([each.rstrip("=") for each in found[name]] for found in (RELEASED, today))
        by_position = [each for each in old if not each.startswith("*")]
        assert new[: len(by_position)] == by_position, name
        assert {each.lstrip("*") for each in old} <= {each.lstrip("*") for each in new}, name
        assert {each for each in today[name] if not each.endswith("=")} <= set(RELEASED[name]), name


def test_every_command_takes_the_same_flags_and_variables():
    today = surface.commands()
    for name in (name for name in RELEASED if name.startswith("dspark ")):
        assert set(RELEASED[name]) <= set(today[name]), name


def test_the_docs_command_lines_parse(release, examples):
    pages = Path(release.__path__[0]).glob("**/*.md")
    scripts = "".join(block for page in pages for block in examples(page, "sh")).replace("\\\n", " ")
    lines = re.findall(r"(?:^|&& )dspark ([^&\n]*)", scripts, re.MULTILINE)
    assert len(lines) > 20
    for line in lines:
        command, words = typer.main.get_command(app), shlex.split(re.sub(r"[][]", "", line), comments=True)
        while hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        command.make_parser(command.context_class(command)).parse_args(words)  # raises for an unknown flag


def test_the_examples_in_process(examples):
    names = {}
    exec(*examples("docs/drafter.md"), names)
    assert names["out"].finite.all()

    shard = next(
        path for path in golden_set("v41-exl3").glob("model-*") if "mtp.0.attn.wq_a.suh" in load_file(path)
    )
    names = {"x": torch.ones(2, 128)}
    exec(examples("docs/exl3.md")[0].replace("model.safetensors", str(shard)), names)
    assert names["y"].shape == (2, names["layer"].out_features)


def test_the_examples_of_a_server_and_its_clients(examples):
    served = {}
    thread = threading.Thread(target=exec, args=(*examples("docs/serving.md"), served), daemon=True)
    thread.start()
    server = wait_until(lambda: served.get("server"))
    try:
        step, submit, _ = examples("docs/client.md")
        step = step.replace("tcp://127.0.0.1:5599", server.endpoint).replace("0.05", str(PATIENCE))
        names = {"taps": np.ones((3, server.info.tap_width), np.float32)}
        exec(step, names)
        assert names["draft"].status == "ok"
        with names["Client"](server.endpoint, PATIENCE) as names["client"]:
            exec(submit, names := names | {"steps": [names["Step"]("b", names["taps"], 0, 42)]})
            assert names["pending"].collect()[0].ids == names["draft"].ids

        exec(*examples("CONTRACT.md"), names)
        taps = torch.from_numpy(names["taps"]).bfloat16().view(torch.uint8).numpy().tobytes()
        assert names["draft_once"](server.endpoint, taps, 0, 42) == list(names["draft"].ids)
    finally:
        server.stop()
        thread.join(PATIENCE)


@pytest.mark.slow
def test_the_examples_of_an_engine(examples, tmp_path, monkeypatch):
    target, drafter = write_tiny_pair(tmp_path)
    monkeypatch.chdir(tmp_path)
    with ThreadSidecar(Drafter.load(drafter)) as sidecar:
        for page in ("docs/transformers.md", "docs/shadow.md"):
            code = examples(page)[0].replace("ipc:///tmp/drafter", sidecar.endpoint)
            code = code.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(target))
            exec(code.replace("timeout=1.0", f"timeout={PATIENCE}"), names := {})
            assert "answer" not in names or names["answer"].accepted_length >= 1
    assert read_log(tmp_path / "shadow.jsonl", "round")
