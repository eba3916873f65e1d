"""The first release's code, taken from git history."""

import io
import os
import subprocess
import sys
import tarfile
from importlib import import_module
from pathlib import Path
from types import ModuleType

import pytest

COMMIT = "ea195db3cf9d22c266e0d77736438787eeb46c61"


def import_release(folder):
    """Unpacks it into `folder`, as a package of another name with `client` and `server` imported.

    Its server runs today's drafter, since its own would need its C++ built.
    """
    archive = subprocess.run(["git", "archive", COMMIT], cwd=Path(__file__).parents[2], capture_output=True)
    if archive.returncode:
        reason = f"the release's commit {COMMIT[:7]} is not here; it needs a clone with its whole history"
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    package = sys.modules["released"] = ModuleType("released")
    package.__path__ = [str(folder)]
    sys.modules["released.drafter"] = import_module("dspark.drafter")
    for name in ("client", "server"):
        import_module(f"released.{name}")
    return package
