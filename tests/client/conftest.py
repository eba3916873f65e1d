import socket

import pytest

from dspark.client import Client
from support.fake_drafter import FakeDrafter
from support.sidecar import PATIENCE, ThreadSidecar
from support.simulation import World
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


@pytest.fixture
def world(monkeypatch):
    with World(monkeypatch) as world:
        yield world


@pytest.fixture
def names(monkeypatch):
    """A scripted resolver: each name's addresses, or a function that gives them."""
    known = {}

    def look_up(name, port, **_):
        if name not in known:
            raise socket.gaierror(socket.EAI_NONAME, "not known")
        return [
            (0, 0, 0, "", (host, port)) for host in (known[name]() if callable(known[name]) else known[name])
        ]

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    monkeypatch.setattr("dspark.client.links.link._REDIAL_AFTER", 0.05)
    return known
