"""Who can reach a server. Nothing here binds or connects beyond loopback."""

import re
import socket
import stat
from pathlib import Path

import pytest
import zmq.auth

from dspark.client import Client, Limits
from dspark.protocol.endpoints import parse_endpoint
from dspark.protocol.keys import write_key_pair
from dspark.server import Server
from dspark.server.listener import Listener, check_exposure
from support.fake_drafter import FakeDrafter, Sequence
from support.sidecar import ANY_PORT, PATIENCE, ThreadSidecar, ipc_endpoint, wait_until

WIDE = [
    "tcp://*:5599",
    "tcp://0.0.0.0:5599",
    "tcp://[::]:5599",
    "tcp://eth0:1",
    "tcp://127.example:1",
    "ipc://@name",
]


@pytest.fixture
def keys(tmp_path):
    for name in ("server", "allowed/engine", "stranger"):
        write_key_pair(tmp_path / name)
    return tmp_path


@pytest.mark.parametrize("endpoint", WIDE)
def test_a_wide_bind_is_a_choice(endpoint, monkeypatch):
    monkeypatch.setattr(Listener, "_bind", lambda *_: pytest.fail("it went on to bind"))
    with pytest.raises(ValueError, match=r"--key and --allow .* --insecure"):
        Server(FakeDrafter(), endpoint)
    parsed = parse_endpoint(endpoint, to_bind=True)
    check_exposure(parsed, has_key=False, has_allowed=False, insecure=True)
    check_exposure(parsed, has_key=True, has_allowed=True, insecure=False)


def test_a_key_needs_a_list_of_clients(keys):
    for options in ({"key": keys / "server.key_secret"}, {"allow": keys / "allowed"}):
        with pytest.raises(ValueError, match="needs both"):
            Server(FakeDrafter(), ANY_PORT, **options)


def test_only_a_listed_client_with_the_servers_key_gets_anything(keys, monkeypatch, caplog):
    wrong_keys = [
        {},
        {"server_key": keys / "server.key", "client_key": keys / "stranger.key_secret"},
        {"server_key": keys / "stranger.key", "client_key": keys / "allowed/engine.key_secret"},
    ]
    with ThreadSidecar(FakeDrafter(), key=keys / "server.key_secret", allow=keys / "allowed") as sidecar:
        outsiders = [Client(sidecar.endpoint, 0.01, **options) for options in wrong_keys]
        for outsider in outsiders:
            Sequence("a").step(outsider)
        monkeypatch.setenv("DSPARK_SERVER_KEY", str(keys / "server.key"))
        monkeypatch.setenv("DSPARK_CLIENT_KEY", str(keys / "allowed/engine.key_secret"))
        with Client(sidecar.endpoint, PATIENCE) as client:
            assert Sequence("a").step(client, 20) == "ok"
            wait_until(lambda: "public key is not allowed" in caplog.text)
            for outsider in outsiders:
                with outsider, pytest.raises(TimeoutError, match="keys"):
                    outsider.wait_ready(0.2)
            assert len(sidecar.server._sessions.by_token) == 1


def test_key_files_are_zeromq_certificates_and_are_never_overwritten(keys):
    public, secret = zmq.auth.load_certificate(keys / "server.key_secret")
    assert (
        zmq.auth.load_certificate(keys / "server.key") == (zmq.curve_public(secret), None) == (public, None)
    )
    assert stat.S_IMODE((keys / "server.key_secret").stat().st_mode) == 0o600
    with pytest.raises(FileExistsError):
        write_key_pair(keys / "server")
    assert zmq.auth.load_certificate(keys / "server.key_secret")[1] == secret


def test_a_socket_file_is_its_owners_alone_and_goes_with_the_server():
    with ipc_endpoint() as endpoint:
        path = Path(endpoint.removeprefix("ipc://"))
        with socket.socket(socket.AF_UNIX) as abandoned:
            abandoned.bind(str(path))
        with ThreadSidecar(FakeDrafter(), endpoint), Client(endpoint, PATIENCE) as client:
            assert stat.S_IMODE(path.stat().st_mode) == 0o600
            with pytest.raises(OSError, match="in use"):
                Server(FakeDrafter(), endpoint)
            assert Sequence("a").step(client) == "ok"
        assert not path.exists()

        path.write_text("precious")
        with pytest.raises(OSError, match="not a socket"):
            Server(FakeDrafter(), endpoint)
        assert path.read_text() == "precious"


def test_nothing_on_the_wire_is_pickled():
    root = Path(__file__).parents[2]
    sources = [*root.glob("client/*.py"), *root.glob("server/*.py"), *root.glob("protocol/*.py")]
    assert len(sources) > 10
    assert not [path for path in sources if re.search(r"pickle|pyobj|multiprocessing", path.read_text())]


def test_replicas_may_have_keys_of_their_own(keys):
    joined = keys / "replicas.key"
    joined.write_text((keys / "server.key").read_text() + (keys / "stranger.key").read_text())
    own = {"server_key": joined, "client_key": keys / "allowed/engine.key_secret"}
    with (
        ThreadSidecar(FakeDrafter(), key=keys / "server.key_secret", allow=keys / "allowed") as first,
        ThreadSidecar(FakeDrafter(), key=keys / "stranger.key_secret", allow=keys / "allowed") as second,
        Client([first.endpoint, second.endpoint], PATIENCE, **own) as client,
    ):
        wait_until(lambda: client.wait_ready() and all(link.session for link in client._dispatcher.links))
        assert [Sequence(name).step(client) for name in "ab"] == ["ok", "ok"]
        assert first.drafter.rows_inserted == second.drafter.rows_inserted == 2
        with pytest.raises(ValueError, match="or one for each endpoint"):
            Client(first.endpoint, **own)


def test_the_listeners_linger_is_finite_by_the_time_it_binds(monkeypatch):
    """libzmq copies it then. With the default, a peer that left during `close` hung the server for good."""
    lingers, bind = [], zmq.Socket.bind
    monkeypatch.setattr(zmq.Socket, "bind", lambda self, at: (lingers.append(self.linger), bind(self, at)))
    Listener("tcp://127.0.0.1:*", Limits()).close()
    assert min(lingers) >= 0
