"""The launcher with a real TabbyAPI checkout, over HTTP: SmolLM2 on a CPU, and `dspark serve demo`."""

import json
import os
import shutil
import socket
import subprocess
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from huggingface_hub import snapshot_download

from support.logs import read_log
from support.sidecar import PATIENCE, ProcessSidecar, ipc_endpoint, wait_until
from support.targets import SMOLLM

QUESTIONS = ("Why does water boil sooner on a mountain?", "List the planets of the solar system in order.")
# TabbyAPI also asks for a card.
START = """
import runpy, sys, torch
from support import exllamav3_cpu
exllamav3_cpu.install()
torch.cuda.device_count, torch.cuda.get_device_capability = lambda: 1, lambda device: (8, 6)
sys.path.insert(0, "")
runpy.run_module(sys.argv.pop(1), run_name="__main__", alter_sys=True)
"""


@contextmanager
def serving(folder, output, *command):
    """Yields a function that posts to it."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def post(path, **body):
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(
            f"http://127.0.0.1:{port}/v1/{path}", json.dumps(body).encode(), headers
        )
        with urllib.request.urlopen(request, timeout=5 * PATIENCE) as reply:
            return reply.read()

    def is_up():
        assert process.poll() is None, output.read_text()
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True

    search = os.pathsep.join([str(Path(__file__).parents[1]), os.environ["PYTHONPATH"]])
    with output.open("w") as log:
        process = subprocess.Popen(
            [sys.executable, "-c", START, *map(str, command), "--host", "127.0.0.1", "--port", str(port)],
            cwd=folder,
            env=os.environ | {"PYTHONPATH": search},
            stdout=log,
            stderr=log,
        )
    try:
        wait_until(is_up, 5 * PATIENCE, pause=0.2)
        yield post
        process.terminate()
        assert process.wait(PATIENCE) == 0
    finally:
        process.kill()


def chat(post, question):
    messages = [{"role": "user", "content": question}]
    reply = json.loads(post("chat/completions", messages=messages, max_tokens=24, temperature=0))
    return reply["choices"][0]["message"]["content"]


def test_an_unmodified_tabbyapi_gives_its_own_text_with_drafts_from_a_sidecar(tmp_path):
    checkout, log, output = tmp_path / "tabby", tmp_path / "log.jsonl", tmp_path / "output"
    left_out = shutil.ignore_patterns(".*", "venv", "models", "config.yml")
    shutil.copytree(os.environ["DSPARK_TABBYAPI"], checkout, ignore=left_out)
    (checkout / "models").mkdir()
    (checkout / "models/smol").symlink_to(
        snapshot_download(SMOLLM, allow_patterns=["*.json", "model.safetensors"])
    )
    config = {"network": {"disable_auth": True}, "model": {"model_name": "smol", "max_seq_len": 4096}}
    (checkout / "config.yml").write_text(json.dumps(config))
    with serving(checkout, output, "main") as post:
        expected = [chat(post, question) for question in QUESTIONS]

    options = json.dumps({"timeout": 5, "log": str(log)})
    with ipc_endpoint() as endpoint, ProcessSidecar("demo", endpoint=endpoint) as sidecar:
        launcher = (
            "dspark.engines.exllamav3.tabby",
            checkout,
            "--sidecar",
            endpoint,
            "--sidecar-options",
            options,
        )
        with serving(tmp_path, output, *launcher) as post, ThreadPoolExecutor() as pool:
            assert list(pool.map(chat, [post] * 2, QUESTIONS)) == expected
            post("model/unload")
            post("model/load", model_name="smol", max_seq_len=4096)
            assert chat(post, QUESTIONS[0]) == expected[0]
            sidecar.kill()
            assert chat(post, QUESTIONS[1]) == expected[1]

    rounds = read_log(log, "round")
    assert len({line["run"] for line in rounds if line["accepted"]}) == 2  # one for each load
    assert rounds[-1]["status"] == "unavailable"
    assert len(read_log(log, "end")) == 4
    assert "accepted length" in output.read_text()
    assert "sidecar outage" in output.read_text()
