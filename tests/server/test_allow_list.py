"""The allowed keys change under a running server."""

import shutil

import pytest
import zmq

from dspark.client import Client
from dspark.protocol.keys import read_key_pair, read_public_keys, write_key_pair
from dspark.server.allow_list import AllowList
from support.fake_drafter import FakeDrafter, Sequence
from support.sidecar import PATIENCE, ThreadSidecar, wait_until
from support.wire import RawClient


class Secret:
    """A folder as the kubelet keeps it: each file is a link through `..data`, which is swapped."""

    def __init__(self, root):
        self.root, self.folder, self._version = root, root / "mounted", 0
        for name in ("server", "a", "b"):
            write_key_pair(root / name)
        self.folder.mkdir()
        self.file = self.folder / "engines.key"
        self.file.symlink_to("..data/engines.key")
        self.allow("a")

    def allow(self, *names):
        self.write("".join((self.root / f"{name}.key").read_text() for name in names))

    def write(self, text):
        self._version += 1
        (data := self.folder / f"..{self._version}").mkdir()
        if text is not None:
            (data / "engines.key").write_text(text)
        (self.folder / "..new").symlink_to(data.name)
        (self.folder / "..new").replace(self.folder / "..data")
        shutil.rmtree(self.folder / f"..{self._version - 1}", ignore_errors=True)

    def keys(self, *names):
        return {key for name in names for key in read_public_keys(self.root / f"{name}.key")}


@pytest.fixture
def secret(tmp_path):
    return Secret(tmp_path)


@pytest.mark.parametrize("damage", ["", 'public-key = "short"', None], ids=["empty", "damaged", "missing"])
@pytest.mark.parametrize("kind", ["file", "folder"])
def test_an_unusable_list_keeps_the_last_good_keys_and_says_so(secret, caplog, kind, damage):
    allowed = AllowList([getattr(secret, kind)])
    secret.write(damage)
    for _ in range(4):
        allowed.read_again()
    assert (allowed.keys, allowed.is_stale) == (secret.keys("a"), True)
    assert [record.levelname for record in caplog.records if "mounted" in record.message] == ["ERROR"]
    secret.allow("b")
    for _ in range(2):
        allowed.read_again()
    assert (allowed.keys, allowed.is_stale) == (secret.keys("b"), False)


def test_a_file_caught_half_written_revokes_nobody(secret):
    secret.allow("a", "b")
    allowed = AllowList([secret.file])
    for names in ("a", "ab", "ab"):
        secret.allow(*names)
        allowed.read_again()
    assert (allowed.keys, allowed.revocations) == (secret.keys("a", "b"), 0)


def test_a_new_key_gets_in_and_a_revoked_one_is_cut_off(secret, monkeypatch):
    monkeypatch.setattr("dspark.server.allow_list._READ_EVERY_SECONDS", 0.01)
    root, [server_key] = secret.root, secret.keys("server")
    own = read_key_pair(root / "a.key_secret")
    curve = {"curve_serverkey": server_key, "curve_publickey": own.public, "curve_secretkey": own.secret}

    def client(name):
        keys = {"server_key": root / "server.key", "client_key": root / f"{name}.key_secret"}
        return Client(sidecar.endpoint, PATIENCE, **keys)

    with (
        ThreadSidecar(
            FakeDrafter(width=4096), key=root / "server.key_secret", allow=secret.folder
        ) as sidecar,
        client("a") as revoked,
        RawClient(sidecar.endpoint, hello=False, **curve) as sessionless,
    ):
        server, first, second = sidecar.server, Sequence("a", width=4096), Sequence("b", width=4096)
        assert [first.step(revoked) for _ in range(2)] == ["ok", "ok"]
        assert sessionless.stats()["slots_used"] == 1
        [session] = server._sessions.by_token.values()
        secret.allow("a", "b")
        wait_until(lambda: len(server._allowed.keys) == 2)
        with client("b") as kept:
            assert second.step(kept) == "ok"
            secret.allow("b")
            wait_until(lambda: session.peer.has_gone)
            assert (server._sessions.slots.used, session.channel) == (1, None)
            sessionless.send("hello")
            assert first.step(revoked, timeout=0.2) == "timeout"
            assert second.step(kept) == "ok"
            assert not sessionless.socket.poll(0, zmq.POLLIN)
            assert len(server._sessions.by_token) == 1

        secret.allow("a")
        wait_until(lambda: first.step(revoked, timeout=0.2) == "ok")
