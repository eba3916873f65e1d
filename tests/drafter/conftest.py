import pytest

from support.checkpoints import FAMILIES, write_family, write_tiny_checkpoint


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return write_tiny_checkpoint(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session", params=FAMILIES)
def each_tiny(request, tmp_path_factory):
    return write_family(tmp_path_factory.mktemp("tiny"), request.param)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param
