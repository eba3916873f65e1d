import pytest
from hypothesis import settings

from support.release import import_release
from support.shared import shared_folder

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=30)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared():
    return shared_folder()


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    """The first release: `release.client`, `release.server`, and all its files in `release.__path__[0]`."""
    return import_release(tmp_path_factory.mktemp("release"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA card")
