"""The Containerfiles' own steps, with a new folder for /opt/dspark and no container engine.

Steps that change the base system (apt-get, useradd) are left out: this host's compiler and user stand in.
"""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from dspark.client import Client, Step
from support.deployment import CHECKOUT, instructions, output_of
from support.fake_drafter import random_taps
from support.sidecar import PATIENCE, ProcessSidecar

pytestmark = pytest.mark.slow


def copy_context(folder):
    """What .dockerignore admits. It lists names at the top, and then what to drop at any depth."""
    lines = [
        line for line in (CHECKOUT / ".dockerignore").read_text().splitlines() if not line.startswith("#")
    ]
    assert lines[0] == "*"
    assert all(line.startswith(("!", "**/")) for line in lines[1:])
    dropped = shutil.ignore_patterns(*(line[3:] for line in lines if line.startswith("**/")))
    folder.mkdir(parents=True)
    for name in (line[1:] for line in lines if line.startswith("!")):
        if (CHECKOUT / name).is_dir():
            shutil.copytree(CHECKOUT / name, folder / name, ignore=dropped)
        else:
            shutil.copy(CHECKOUT / name, folder)


def build(containerfile, root, python_folder):
    """Returns the variables of a process in the image."""
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    variables["PATH"] = f"{python_folder}:/usr/bin:/bin"
    for keyword, rest in instructions(containerfile):
        rest = rest.replace("/opt/dspark", f"{root}/opt/dspark")
        if keyword == "ENV":
            words = shlex.split(rest.replace("$PATH", variables["PATH"]).replace("=/cache", f"={root}/cache"))
            variables |= dict(word.split("=", 1) for word in words)
        elif keyword == "COPY":
            source, destination = rest.split()
            assert Path(destination).is_relative_to(root)
            copy_context(Path(destination)) if source == "." else shutil.copy(CHECKOUT / source, destination)
        elif keyword == "RUN" and str(root) in rest:
            output_of("sh", "-c", rest, env=variables, cwd=root)
        elif keyword == "RUN":
            assert rest.startswith(("apt-get ", "useradd "))
        else:
            assert keyword in ("ARG", "FROM", "VOLUME", "USER", "ENTRYPOINT", "CMD")
    return variables


@pytest.fixture
def root(tmp_path):
    yield tmp_path
    shutil.rmtree(tmp_path / "opt", ignore_errors=True)  # gigabytes, which pytest would keep


def test_the_sidecars_steps_give_a_server_that_drafts_and_is_closed_without_keys(root):
    variables = build("Containerfile", root, Path(sys.base_prefix, "bin"))
    output_of("pip", "check", env=variables)
    image = dict(instructions())
    entrypoint, command = json.loads(image["ENTRYPOINT"]), json.loads(image["CMD"])
    assert Path(shutil.which(entrypoint[0], path=variables["PATH"])).is_relative_to(root)

    with (
        ProcessSidecar("demo", program=entrypoint, env=variables) as sidecar,
        Client(sidecar.endpoint, PATIENCE) as client,
    ):
        info = client.wait_ready(PATIENCE)
        [draft] = client.step([Step("request", random_taps(3, width=info.tap_width), 0, 1)])
    assert (draft.status, len(draft.ids)) == ("ok", 5)
    assert info.backend.startswith("native")
    assert list((root / "cache/huggingface").rglob("config.json"))  # downloads land in the volume

    # With no network, so that nothing opens even if this check fails.
    wide = ["unshare", "--map-root-user", "--net", *entrypoint, *command, "demo", "--bind=tcp://0.0.0.0:5599"]
    refusal = subprocess.run(wide, env=variables, capture_output=True, text=True, timeout=PATIENCE)
    assert refusal.returncode == 1
    assert "--key and --allow" in refusal.stderr


def test_the_engines_steps_install_the_plugin(root):
    output_of(sys.executable, "-m", "venv", root / "opt/base")
    variables = build("vllm.Containerfile", root, root / "opt/base/bin")
    script = (
        "from importlib.metadata import entry_points; "
        "print(entry_points(group='vllm.general_plugins')['dspark'].load())"
    )
    assert "function register" in output_of("python3", "-c", script, env=variables, cwd=root)
