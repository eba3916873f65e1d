import pytest

from dspark.client import Client
from support.fake_drafter import FakeDrafter
from support.sidecar import PATIENCE, ThreadSidecar
from support.wire import Relay


@pytest.fixture
def sidecar():
    with ThreadSidecar(FakeDrafter(max_model_len=100_000)) as running:
        yield running


@pytest.fixture
def relay(sidecar):
    with Relay(sidecar.endpoint) as running:
        yield running


@pytest.fixture
def client(relay):
    with Client(relay.endpoint, PATIENCE) as connected:
        yield connected
