"""The package works away from the checkout, however it was installed."""

import json
import os
import subprocess
import sys
import sysconfig
import venv
from importlib.metadata import distributions
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[1]


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.slow
@pytest.mark.skipif(not (CHECKOUT / ".git").exists(), reason="installs the last commit, so it needs git")
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_demo_runs_from_an_installed_copy(source, tmp_path):
    venv.create(tmp_path / "env", with_pip=True)
    python = tmp_path / "env/bin/python"
    # A plain path borrows this environment's torch, but not the hook that finds the editable checkout.
    [site] = (tmp_path / "env/lib").glob("python*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    requirement = f"git+{CHECKOUT.as_uri()}"
    if source == "wheel":
        run("git", "clone", "--quiet", CHECKOUT, "clone", cwd=tmp_path)
        run(sys.executable, "-m", "build", "--outdir", "dist", "clone", cwd=tmp_path)  # by way of the sdist
        [requirement] = (tmp_path / "dist").glob("*.whl")
    run(python, "-m", "pip", "install", "--no-deps", "--ignore-installed", requirement, cwd=tmp_path)

    where = run(python, "-c", "import dspark.client as c; print(c.__file__)", cwd=tmp_path)
    assert Path(where.strip()).is_relative_to(site)
    assert sum(path.stat().st_size for path in (site / "dspark/drafter/bundled").iterdir()) <= 12_000_000
    demo = json.loads(
        run(tmp_path / "env/bin/dspark", "demo", "--max-new-tokens", "32", "--json", cwd=tmp_path)
    )
    assert demo["accepted"] > 0
    assert demo["backend"].startswith("native")


@pytest.mark.slow
@pytest.mark.skipif(not (CHECKOUT / ".git").exists(), reason="installs the last commit, so it needs git")
def test_the_plugin_installs_from_git_with_no_compiler_and_asks_for_little(tmp_path, monkeypatch):
    monkeypatch.setenv("CC", "false")
    monkeypatch.setenv("CXX", "false")
    url = f"git+{CHECKOUT.as_uri()}#subdirectory=plugin"
    run(
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-compile",
        "--target",
        "site",
        url,
        cwd=tmp_path,
    )
    assert {path.name for path in (tmp_path / "site/dspark").iterdir()} == {"client", "engines", "protocol"}
    [plugin] = distributions(path=[str(tmp_path / "site")])
    needs = {each.partition(">")[0] for each in plugin.requires}
    assert needs == {"msgpack", "msgspec", "numpy", "prometheus-client", "pyzmq"}
    assert plugin.entry_points.groups == {"vllm.general_plugins"}
