"""Whatever arrives, the server refuses it clearly and carries on."""

import os
import random
import re
import resource
import sys
from collections import Counter
from pathlib import Path

import msgpack
import pytest
import zmq

from dspark.client import Client, Limits
from support.fake_drafter import PROGRAM, WIDTH, FakeDrafter, Sequence, random_taps
from support.fuzz import mutated_message, nested
from support.sidecar import PATIENCE, ProcessSidecar, ThreadSidecar, memory_of
from support.wire import RawClient, entry

TAPS = random_taps(2)
ENTRY, FRAME = entry("a", TAPS, 0, 1, open=True)
SMALL = Limits(max_frame_bytes=1 << 17, max_message_bytes=1 << 18)


@pytest.fixture(scope="module")
def sidecar():
    with ThreadSidecar(FakeDrafter(slots=64), limits=SMALL) as running:
        yield running


@pytest.mark.parametrize(
    ("fields", "frames", "status"),
    [
        ({"v": True}, [], "unsupported_version"),
        ({"v": None}, [], "unsupported_version"),
        ({"op": "eval"}, [], "unsupported_op"),
        ({"op": 1}, [], "malformed"),
        ({"id": -1}, [], "malformed"),
        ({"id": "1"}, [], "malformed"),
        ({"session": "text"}, [], "malformed"),
        ({"session": bytes(16)}, [], "unknown_session"),
        ({"entries": {}}, [], "malformed"),
        ({"entries": [ENTRY]}, [], "malformed"),
        ({"entries": [ENTRY]}, [FRAME] * 2, "malformed"),
        ({"entries": [ENTRY, 1]}, [FRAME] * 2, "malformed"),
        ({"entries": [ENTRY, {**ENTRY, "anchor": 1.0}]}, [FRAME] * 2, "malformed"),
        ({"entries": [ENTRY, {**ENTRY, "position": True}]}, [FRAME] * 2, "malformed"),
        ({"entries": [ENTRY], "depth": 0}, [FRAME], "malformed"),
        ({"seconds_left": float("nan")}, [], "malformed"),
        ({"seconds_left": -1}, [], "malformed"),
        ({"seconds_left": 1, "sent_at": float("inf")}, [], "malformed"),
        ({"entries": [ENTRY], "margins": 0}, [FRAME], "malformed"),
        ({"entries": [{**ENTRY, "request": "é" * 129}]}, [FRAME], "too_large"),
        ({"entries": [ENTRY] * 65}, [FRAME] * 65, "too_large"),
        ({"entries": [ENTRY]}, [b""] * 1000, "too_large"),
        ({"entries": [ENTRY] * 3}, [bytes(100_000)] * 3, "too_large"),
        ({"release": ["kept"] * 65}, [], "too_large"),
        ({"extra": "x" * 70_000}, [], "too_large"),
        ({"extra": nested(8)}, [], "too_large"),
        ({"entries": [{**ENTRY, "extra": nested(6)}]}, [FRAME], "too_large"),
        ({"extra": [0] * 1025}, [], "malformed"),
    ],
)
def test_a_refused_message_changes_nothing(sidecar, fields, frames, status):
    with RawClient(sidecar.endpoint) as client:
        client.step(entry("kept", TAPS, 0, open=True))
        header = client.header("step", release=["kept"]) | fields
        client.socket.send_multipart([msgpack.packb(header), *frames])
        reply = client.receive()
        assert (reply["status"], bool(reply["detail"])) == (status, True)
        kept, never_opened = client.step(entry("kept", TAPS, 2), entry("a", TAPS, 2))
        assert (kept["held"], never_opened["status"]) == ([0, 4], "unknown_request")


@pytest.mark.parametrize(
    "header",
    [
        b"",
        b"\xc1",
        b"\x90",
        b"\x80\x00",
        b"\x81\x01\x01",
        b"\x81\xa1\xff\x01",
        b"\xdd\xff\xff\xff\xff",
        b"\x91" * 60_000,
    ],
    ids=lambda header: header[:5].hex(),
)
def test_an_unreadable_header_is_refused(sidecar, header):
    with RawClient(sidecar.endpoint, hello=False) as client:
        client.socket.send(header)
        reply = client.receive()
        assert (reply["id"], reply["status"]) == (None, "malformed")


def test_unknown_fields_and_the_limits_themselves_are_accepted(sidecar):
    with RawClient(sidecar.endpoint) as client:
        entries = [entry("é" * 128, TAPS, 0, 1, open=True, later=nested(5))] * 64
        assert {result["status"] for result in client.step(*entries, later=nested(7))} == {"ok"}


def cap_address_space(pid):
    cap = memory_of(pid, "VmSize") + (256 << 20)
    resource.prlimit(pid, resource.RLIMIT_AS, (cap, resource.RLIM_INFINITY))


def sessions_sharing(pid):
    """Each has two pipes, which are open for both reading and writing and close with the session."""
    flags = (
        int(re.search(r"flags:\s*(\d+)", Path(f"/proc/{pid}/fdinfo/{link.name}").read_text())[1], 8)
        for link in Path(f"/proc/{pid}/fd").iterdir()
        if link.is_fifo()
    )
    return sum(each & os.O_ACCMODE == os.O_RDWR for each in flags) // 2


@pytest.mark.skipif(sys.platform != "linux", reason="caps and reads memory as Linux does")
@pytest.mark.parametrize("count", [3000, pytest.param(100_000, marks=pytest.mark.slow)])
def test_a_barrage_under_a_memory_cap_leaves_another_client_undisturbed(count):
    rng, statuses, bystander = random.Random(count), Counter(), Sequence("a")
    with (
        ProcessSidecar(WIDTH, "--slots", 1024, program=PROGRAM) as sidecar,
        Client(sidecar.endpoint, PATIENCE) as client,
    ):
        assert bystander.step(client, 20) == "ok"
        cap_address_space(sidecar.process.pid)
        before = memory_of(sidecar.process.pid)
        with RawClient(sidecar.endpoint) as sender:
            for _ in range(count // 50):
                for _ in range(50):
                    sender.socket.send_multipart(
                        mutated_message(rng, sender, later_fields=rng.random() < 0.5)
                    )
                for _ in range(50):
                    reply = sender.receive()
                    statuses.update(each["status"] for each in (reply, *reply.get("results", ())))
                assert bystander.step(client) == "ok"
                sender.call("bye", id=2**64 - 1)
                sender.hello()  # a mutated id may have made every later one stale

        # Sessions that such an id left open keep their shared memory, untouched, until they expire.
        maps = Path(f"/proc/{sidecar.process.pid}/maps").read_text()
        assert maps.count("/memfd:dspark-") <= sessions_sharing(sidecar.process.pid)
        cap_address_space(sidecar.process.pid)
        for size in (Limits().max_frame_bytes + 65, 300 << 20):
            with (
                RawClient(sidecar.endpoint) as sender,
                sender.socket.get_monitor_socket(zmq.EVENT_DISCONNECTED) as events,
            ):
                sender.socket.send(bytes(size), copy=False)
                assert events.poll(1000 * PATIENCE)
                sender.socket.disable_monitor()
            assert bystander.step(client) == "ok"
        growth = memory_of(sidecar.process.pid) - before
        print(f"\n{count} messages: {dict(statuses)}; resident memory grew by {growth / 2**20:.1f} MiB")
        assert growth < 32 << 20
        assert "Traceback" not in sidecar.log()
        assert sidecar.stop() == 0
    assert {"ok", "malformed", "too_large", "stale", "bad_taps", "out_of_range", "shed"} <= statuses.keys()
    assert "failed" not in statuses
