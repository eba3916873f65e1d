"""The conversation with the sidecar that every engine shares."""

import subprocess
import sys
from dataclasses import replace

import pytest

from dspark.client import Client
from dspark.engines import Connection, TargetShape
from support.fake_drafter import VOCAB, WIDTH, FakeDrafter, Sequence
from support.sidecar import PATIENCE, ThreadSidecar, ipc_endpoint, wait_until

SHAPE = TargetShape(WIDTH // 2, VOCAB, 2)


def test_it_needs_no_torch():
    script = "import sys; sys.modules['torch'] = None; from dspark.engines import *; print(Connection)"
    assert b"Connection" in subprocess.check_output([sys.executable, "-P", "-c", script])


def test_answers_keep_their_places_around_steps_without_taps(caplog):
    first, second = Sequence("a"), Sequence("b", seed=1)
    steps = [first.next(3), replace(Sequence("c").next(), taps=None), second.next(2)]
    with ThreadSidecar(FakeDrafter()) as sidecar, Client(sidecar.endpoint, PATIENCE) as client:
        drafts = Connection(client, SHAPE.check).draft(steps)
    assert [(each.status, each.ids) for each in drafts] == [
        first.expected,
        ("catching_up", []),
        second.expected,
    ]
    assert "no drafts from the sidecar (catching_up" in caplog.text


def test_a_drafter_that_does_not_fit_is_refused_and_gets_no_rows():
    with ThreadSidecar(FakeDrafter()) as sidecar, Client(sidecar.endpoint, PATIENCE) as client:
        connection = Connection(client, replace(SHAPE, layers=3).check)
        with pytest.raises(ValueError, match="layer count of 2"):
            connection.open(PATIENCE)
        [draft] = connection.draft([Sequence("a").next()])
    assert (draft.status, connection.info, sidecar.drafter.rows_inserted) == ("wrong_drafter", None, 0)
    assert "layer count of 2" in draft.detail


def test_a_late_sidecar_ends_the_outage_and_an_insert_does_not(caplog, monkeypatch):
    monkeypatch.setattr("dspark.engines.connection.HANDSHAKE_SECONDS", 0.01)
    sequence = Sequence("a")
    with ipc_endpoint() as endpoint, Client(endpoint, 0.01) as client:
        connection = Connection(client, SHAPE.check)
        connection.open()
        assert [each.status for each in connection.draft([Sequence("b").next()] * 2)] == ["unavailable"] * 2
        client.timeout = PATIENCE
        with ThreadSidecar(FakeDrafter(), endpoint):
            wait_until(connection.poll)
            connection.draft([sequence.next(2, anchor=None)])
            assert "outage over" not in caplog.text
            [draft] = connection.draft([sequence.next()])
    assert (draft.status, draft.ids) == sequence.expected
    assert "s and 2 rounds without drafts" in caplog.text
