import json
import os
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

# These tests need vLLM's environment. `make test-vllm` builds it, and names its Python in this variable.
PYTHON = os.environ.get("DSPARK_VLLM_PYTHON")
collect_ignore_glob = [] if PYTHON else ["test_*.py"]


@pytest.fixture(scope="session", autouse=True)
def installation():
    """Installs the wheel of `make plugin-wheel` as a user with no compiler would."""

    def pip(*arguments):
        environment = os.environ | {"CC": "false", "CXX": "false", "PYTHONPATH": ""}
        return subprocess.check_output(
            [PYTHON, "-m", "pip", "--disable-pip-version-check", *arguments], env=environment
        )

    def packages():
        return {
            each["name"].replace("_", "-"): each["version"]
            for each in json.loads(pip("list", "--format", "json"))
        }

    [wheel] = (Path(__file__).parents[2] / "dist").glob("dspark_plugin-*.whl")
    before = packages()
    if before.pop("dspark-plugin", None):
        pip("uninstall", "--yes", "dspark-plugin")
    pip("install", "--no-compile", wheel)
    return SimpleNamespace(wheel=wheel, before=before, after=packages())
