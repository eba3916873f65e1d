import pytest

from support.checkpoints import ATTENTION_FAMILIES, FAMILIES, write_family, write_tiny_checkpoint


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return write_tiny_checkpoint(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(
    scope="session",
    params=[
        pytest.param(name, marks=[pytest.mark.slow] * (name in ATTENTION_FAMILIES))
        for name in (*FAMILIES, "paged")
    ],
)
def each_tiny(request, tmp_path_factory):
    if request.param == "paged":  # one layer of each kind
        return write_family(tmp_path_factory.mktemp("tiny"), "dense", sliding_windows=(None, 16))
    return write_family(tmp_path_factory.mktemp("tiny"), request.param)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param
