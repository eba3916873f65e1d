"""A real server process, short of descriptors or hung up on."""

import signal
import socket
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

from dspark.client import Client
from dspark.server.monitor import Monitor
from support.fake_drafter import PROGRAM, WIDTH, Sequence
from support.sidecar import PATIENCE, ProcessSidecar, ipc_endpoint, wait_until


def after(shell):
    return ["sh", "-c", f'{shell} && exec "$@"', "sh", *PROGRAM]


def test_it_outlives_a_crowd_that_would_take_every_descriptor_and_ends_cleanly_on_a_hangup():
    program = after("ulimit -S -n 128 && ulimit -H -n 400")
    with ipc_endpoint() as endpoint, ProcessSidecar(WIDTH, endpoint=endpoint, program=program) as sidecar:
        path = endpoint.removeprefix("ipc://")
        with Client(endpoint, PATIENCE) as early, ExitStack() as crowd:
            early.wait_ready()
            greeted = 0
            for _ in range(500):
                peer = crowd.enter_context(socket.socket(socket.AF_UNIX))
                peer.connect(path)
                peer.settimeout(PATIENCE)
                with suppress(ConnectionError):
                    greeted += bool(peer.recv(1))
            assert 128 < greeted < 400
            assert Sequence("early").step(early) == "ok"
        with Client(endpoint, PATIENCE) as late:
            late.wait_ready()
            assert Sequence("late").step(late) == "ok"
        assert sidecar.log().count("short of file descriptors") == 1

        sidecar.process.send_signal(signal.SIGHUP)
        assert sidecar.process.wait(PATIENCE) == 0
        assert not Path(path).exists()


@pytest.mark.slow
def test_under_nohup_a_hangup_is_still_ignored():
    with ProcessSidecar(WIDTH, program=after("trap '' HUP")) as sidecar:
        sidecar.process.send_signal(signal.SIGHUP)
        with Client(sidecar.endpoint, PATIENCE) as client:
            assert [Sequence(name).step(client) for name in "ab"] == ["ok", "ok"]
        assert sidecar.process.poll() is None


def test_idle_scrapers_hold_few_descriptors(monkeypatch):
    monkeypatch.setattr("dspark.protocol.scrapes._MOST_CONNECTIONS", 2)
    monitor = Monitor("127.0.0.1:*")
    address = "127.0.0.1", int(monitor.url.rpartition(":")[2])

    def is_answered():
        with socket.create_connection(address, PATIENCE) as peer, suppress(ConnectionError):
            peer.sendall(b"GET /healthz HTTP/1.0\r\n\r\n")
            return b"200" in peer.recv(100)

    try:
        with socket.create_connection(address), socket.create_connection(address):
            assert not is_answered()
        wait_until(is_answered)
    finally:
        monitor.close()
