"""A socket file that another user put in a public folder gets no taps."""

import os
import socket
import tempfile
import threading
from pathlib import Path

import pytest

from dspark.client import Client
from dspark.protocol.socket_files import PlantedError, check_owners
from dspark.server import Server
from support.fake_drafter import FakeDrafter, Sequence
from support.sidecar import PATIENCE, ThreadSidecar, wait_until

STRANGER = 54321
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file to another user")


@pytest.fixture
def public():
    with tempfile.TemporaryDirectory(prefix="ds") as folder:
        os.chmod(folder, 0o1777)
        yield Path(folder)


def plant(path):
    listening = socket.socket(socket.AF_UNIX)
    listening.bind(f"{path}.new")
    os.chown(f"{path}.new", STRANGER, STRANGER)
    os.rename(f"{path}.new", path)
    listening.listen()
    listening.setblocking(False)
    return listening


def assert_never_reached(client, planted):
    for name in "ab":
        assert Sequence(name).step(client) != "ok"
    with pytest.raises(TimeoutError, match=f"belongs to user {STRANGER}"):
        client.wait_ready(0.4)  # longer than libzmq waits to reconnect
    with pytest.raises(BlockingIOError):
        planted.accept()


@needs_root
def test_a_planted_socket_is_never_connected_to(public, caplog):
    endpoint = f"ipc://{public}/drafter"
    with plant(public / "drafter") as planted, Client(endpoint, 0.02) as client:
        assert_never_reached(client, planted)
        with pytest.raises(OSError, match=f"belongs to user {STRANGER}"):
            Server(FakeDrafter(), endpoint)
    assert "DSPARK_SOCKET_OWNER" in caplog.text


@needs_root
def test_nor_is_one_that_takes_a_stopped_servers_place(public):
    endpoint = f"ipc://{public}/drafter"
    with Client(endpoint, PATIENCE) as client:
        with ThreadSidecar(FakeDrafter(), endpoint):
            assert Sequence("first").step(client) == "ok"
        client.timeout = 0.02
        with plant(public / "drafter") as planted:
            assert_never_reached(client, planted)


def test_our_own_server_in_a_public_folder_is_followed_through_restarts(public):
    endpoint, threads = f"ipc://{public}/drafter", set(threading.enumerate())
    with Client(endpoint, PATIENCE) as client:
        for name in "ab":
            with ThreadSidecar(FakeDrafter(), endpoint):
                wait_until(client.wait_ready)
                assert Sequence(name).step(client) == "ok"
    assert set(threading.enumerate()) <= threads


@needs_root
@pytest.mark.parametrize(
    ("mode", "owner", "named"),
    [(0o755, STRANGER, ""), (0o777, 0, ""), (0o2770, 0, ""), (0o1777, STRANGER, ""), (0o1777, 0, STRANGER)],
)
def test_a_sidecar_under_another_user_works_in_a_volume(public, monkeypatch, mode, owner, named):
    monkeypatch.setenv("DSPARK_SOCKET_OWNER", str(named))
    public.chmod(0o700)
    volume = public / "volume"
    volume.mkdir()
    os.chown(volume, owner, owner)
    volume.chmod(mode)
    with ThreadSidecar(FakeDrafter(), f"ipc://{volume}/drafter") as sidecar:
        os.chown(volume / "drafter", STRANGER, STRANGER)
        with Client(sidecar.endpoint, PATIENCE) as client:
            assert Sequence("a").step(client) == "ok"


@needs_root
def test_planted_folders_and_links_count_wherever_they_are_on_the_way(public):
    for name in ("ours", "theirs"):
        (public / name).mkdir()
    (public / "their-link").symlink_to("ours")
    (public / "ours/our-link").symlink_to(public / "theirs")
    for name in ("theirs", "their-link"):
        os.lchown(public / name, STRANGER, STRANGER)
    for path in ("theirs/s", "their-link/s", "ours/our-link/s", "ours/../theirs/s"):
        with pytest.raises(PlantedError):
            check_owners(f"{public}/{path}")
    assert check_owners(f"{public}/ours/s") is None


def test_the_server_makes_the_sockets_folder_for_its_owner_alone(public, monkeypatch):
    monkeypatch.setenv("HOME", str(public))
    with ThreadSidecar(FakeDrafter(), "ipc://~/.dspark/drafter"), Client("ipc://~/.dspark/drafter") as client:
        assert client.wait_ready()
    assert (public / ".dspark").stat().st_mode & 0o777 == 0o700
