import os
from pathlib import Path

import pytest
from hypothesis import settings

from support.release import import_release

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=30)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared():
    """The folder of golden files and evaluation prompts, which is not part of the project."""
    folder = Path(os.environ.get("DSPARK_SHARED", Path(__file__).parents[2] / "shared"))
    if not (folder / "golden").is_dir():
        reason = f"no golden files in {folder}; set DSPARK_SHARED to the folder that holds them"
        if os.environ.get("CI") == "true":
            pytest.fail(reason)
        pytest.skip(reason)
    return folder.resolve()


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    """The first release: `release.client`, `release.server`, and all its files in `release.__path__[0]`."""
    return import_release(tmp_path_factory.mktemp("release"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA card")
