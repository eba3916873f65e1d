"""Draining on the wire, and the signals that start and cut it short."""

import json
import os
import signal

import pytest

from dspark.client import Client
from support.fake_drafter import PROGRAM, WIDTH, FakeDrafter, random_taps, sequences
from support.sidecar import PATIENCE, ProcessSidecar, ThreadSidecar, fetch, wait_until
from support.wire import RawClient, entry


def mover(endpoint):
    """A client with an open request, which says that it can move it."""
    client = RawClient(endpoint, hello=False)
    client.session = client.call("hello", notices=True, may_move=True)["session"]
    client.step(entry("a", random_taps(2), 0, 1, open=True))
    return client


def test_a_draining_server_says_so_and_serves_only_the_requests_that_it_has(monkeypatch):
    monkeypatch.setattr("dspark.server.draining._IDLE_SECONDS", PATIENCE)
    with (
        ThreadSidecar(FakeDrafter()) as sidecar,
        mover(sidecar.endpoint) as client,
        RawClient(sidecar.endpoint) as unaware,
    ):
        sidecar.server.drain(1000)
        notice = client.receive()
        assert 0 < notice.pop("draining") <= 1000
        assert notice == {"v": 1, "id": None, "status": "ok", "session": client.session}
        assert unaware.stats()["draining"] is True  # and no notice came before that
        client.send_step(entry("a", random_taps(1), 2, 1), entry("b", random_taps(1), 0, 1, open=True))
        reply = client.receive()
        assert [each["status"] for each in reply["results"]] == ["ok", "full"]
        assert reply["draining"] > 0

        client.step(release=["a"])
        assert client.receive() == notice | {"draining": 0, "gone": True}
        assert sidecar.server.metrics.state == "stopping"


def test_a_client_that_has_gone_is_not_waited_for(monkeypatch):
    monkeypatch.setattr("dspark.server.draining._IDLE_SECONDS", 10 * PATIENCE)
    with ThreadSidecar(FakeDrafter(), idle_timeout=10 * PATIENCE) as sidecar:
        with mover(sidecar.endpoint) as client:
            sidecar.server.drain(10 * PATIENCE)
            client.receive()
        wait_until(lambda: sidecar.server.metrics.is_stopping)


def keeps_serving(client):
    """Steps past the notice, and then once more."""
    client.send_step()
    while client.receive()["id"] is None:
        pass
    return client.step() == []


def test_sigterm_drains_and_a_second_one_stops():
    options = "--grace", 1000, "--log-format", "json", "--metrics", 0
    with ProcessSidecar(WIDTH, *options, program=PROGRAM) as sidecar, mover(sidecar.endpoint) as client:
        url = sidecar.ready[0]["metrics"]
        assert "\ndspark_draining 0.0" in fetch(url + "/metrics")[1]
        sidecar.process.terminate()
        assert client.receive()["draining"] > 900
        assert keeps_serving(client)
        assert [fetch(url + path) for path in ("/readyz", "/healthz")] == [
            (503, "draining\n"),
            (200, "draining\n"),
        ]
        assert "\ndspark_draining 1.0" in fetch(url + "/metrics")[1]
        sidecar.process.terminate()
        while sidecar.process.poll() is None and client.call("step")["id"] is not None:
            pass  # a client that keeps stepping would be waited for
        assert sidecar.process.wait(PATIENCE) == 0
    lines = [json.loads(line) for line in sidecar.log().splitlines()]
    assert {tuple(line) for line in lines} == {("v", "time", "level", "logger", "message")}
    assert [line["level"] for line in lines[-2:]] == ["warning", "info"]


@pytest.mark.slow
def test_sigint_does_not_drain():
    with ProcessSidecar(WIDTH, "--grace", 1000, program=PROGRAM) as sidecar, mover(sidecar.endpoint):
        sidecar.process.send_signal(signal.SIGINT)
        assert sidecar.process.wait(PATIENCE) == 0
    assert "draining" not in sidecar.log()


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["release", signal.SIGTERM, signal.SIGINT])
def test_a_supervisors_replicas_drain_though_systemd_signals_them_too(ending):
    options = "--grace", 1000, "--log-format", "json"
    with (
        ProcessSidecar(WIDTH, *options, replicas=2, program=PROGRAM) as sidecar,
        mover(sidecar.ready[0]["endpoint"]) as client,
    ):
        os.kill(sidecar.ready[0]["pid"], signal.SIGTERM)
        client.receive()
        sidecar.process.terminate()
        wait_until(lambda: keeps_serving(client) and '"stopped", "replica"' in sidecar.log())
        assert keeps_serving(client)
        if ending == "release":
            client.step(release=["a"])
        else:
            sidecar.process.send_signal(ending)
            while client.call("step")["id"] is not None:
                pass
        assert sidecar.process.wait(PATIENCE) == 0
    assert sidecar.log().count('"stopped"') == 2
    assert "restarting" not in sidecar.log()


@pytest.mark.slow
def test_real_processes_hand_over_through_shared_memory():
    width = 4096
    with (
        ProcessSidecar(width, program=PROGRAM) as leaving,
        ProcessSidecar(width, program=PROGRAM) as heir,
        Client([leaving.endpoint, heir.endpoint], PATIENCE) as client,
    ):
        wait_until(lambda: client.wait_ready() and all(link.session for link in client._dispatcher.links))
        requests = sequences(6, width=width)
        assert {each.step(client, 20) for each in requests} == {"ok"}
        assert all(link.staging for link in client._dispatcher.links)
        leaving.process.terminate()
        while leaving.process.poll() is None:
            assert {each.step(client) for each in requests} == {"ok"}
        assert {each.step(client) for each in requests} == {"ok"}
    assert "with 3 requests open" in leaving.log()
    assert "still open" not in leaving.log()
