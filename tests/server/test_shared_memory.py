"""Taps that reach a server on the same host without the socket."""

import gc
import mmap
import os
import random
import sys
from pathlib import Path
from types import SimpleNamespace

import msgpack
import numpy as np
import pytest

from dspark.client import Client
from dspark.client.links.link import Link
from dspark.client.links.staging import Staging
from dspark.protocol.memory import attach_channel, create_channel
from dspark.protocol.messages import SharedMemory
from support.fake_drafter import FakeDrafter, Sequence, WindowModel, random_taps
from support.sidecar import PATIENCE, ThreadSidecar, wait_until
from support.wire import RawClient, Relay, entry

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs memfd_create and /proc")

TAPS = random_taps(4)


def areas():
    """This process's descriptors and mappings of shared memory."""
    gc.collect(0)
    links = [os.path.realpath(path) for path in Path("/proc/self/fd").iterdir()]
    return {
        line for line in links + Path("/proc/self/maps").read_text().splitlines() if "memfd:dspark" in line
    }


@pytest.fixture
def sidecar():
    with ThreadSidecar(FakeDrafter(width=2048)) as running:
        yield running


@pytest.mark.parametrize("is_wanted", [True, False])
def test_taps_leave_the_socket_after_the_first_step_and_nothing_stays_behind(sidecar, is_wanted):
    before, events = areas(), sidecar.server.metrics.events
    with Client(sidecar.endpoint, PATIENCE, shared_memory=is_wanted) as client:
        sequence = Sequence("a", width=2048)
        assert {sequence.step(client, 4) for _ in range(10)} == {"ok"}
        assert bool(areas() - before) == is_wanted
        assert (events["received_bytes"] < 2 * 4 * 8192) == is_wanted
        sidecar.restart(FakeDrafter(width=2048))
        assert {sequence.step(client, 4) for _ in range(3)} == {"ok"}
    wait_until(lambda: not areas() - before)


@pytest.mark.parametrize(
    "change", [{"pid": 2**31}, {"descriptor": 0}, {"name": "dspark-0"}, {"size": 1 << 29}, {"steps": 2**20}]
)
def test_an_offer_that_names_anything_else_is_passed_over(sidecar, change):
    with Relay(sidecar.endpoint) as relay, Client(relay.endpoint, PATIENCE) as client:
        relay.on_reply = lambda reply: [
            reply | ({"memory": reply["memory"] | change} if "memory" in reply else {})
        ]
        sequence = Sequence("a", width=2048)
        assert {sequence.step(client, 4) for _ in range(3)} == {"ok"}
        assert [("share" in header, "offset" in header) for header in relay.seen[1:]] == [
            (True, False),
            *[(False, False)] * 2,
        ]


def test_it_needs_no_names_that_some_pythons_lack(monkeypatch):
    for name in ("F_ADD_SEALS", "F_GET_SEALS", "F_SEAL_SHRINK", "F_SEAL_GROW"):
        monkeypatch.delattr(f"fcntl.{name}", raising=False)
    offer, channel = create_channel(4096)
    attach_channel(offer).memory[:2] = b"ok"
    assert channel.memory[:2] == b"ok"


def test_it_is_for_its_owner_alone_and_cannot_be_shrunk():
    offer, channel = create_channel(4096)
    assert {os.fstat(each).st_mode & 0o777 for each in (offer.descriptor, offer.steps, offer.replies)} == {
        0o600
    }
    with pytest.raises(PermissionError):
        os.ftruncate(offer.descriptor, 0)
    assert attach_channel(offer)
    os.fchmod(offer.descriptor, 0o606)
    assert attach_channel(offer) is None
    channel.close()


def test_pipes_keep_their_order_with_the_socket_and_survive_rubbish():
    with ThreadSidecar(FakeDrafter(slots=64)) as sidecar, RawClient(sidecar.endpoint) as client:
        channel = attach_channel(SharedMemory(**client.call("step", share=True)["memory"]))
        channel.memory[: TAPS.nbytes] = TAPS.tobytes()
        for rubbish in (b"\xc1", msgpack.packb(client.header("bye"))):
            channel.send(rubbish)
            assert client.receive()["status"] == "malformed"
        for _ in range(20):
            channel.send(
                msgpack.packb(client.header("step", entries=[entry("a", TAPS, 0, open=True)[0]], offset=0))
            )
            assert client.step(entry("a", TAPS, 4))[0]["held"] == [0, 8]
            assert msgpack.unpackb(channel.receive())["results"][0]["held"] == [0, 4]
        entries = [entry(str(number), TAPS, 0, 1, open=True)[0] for number in range(40)]
        assert channel.send(msgpack.packb(client.header("step", entries=entries, offset=0)))
        assert len(client.receive()["results"]) == 40, "a reply too long for the pipe takes the socket"
        client.call("bye")
        assert channel.receive() == b""


@pytest.mark.parametrize(("status", "is_awaited"), [("busy", True), ("ok", False)])
def test_a_refusal_that_overtakes_a_piped_step_leaves_its_reply_awaited(status, is_awaited):
    link = SimpleNamespace(in_flight={5: None, 6: None}, _piped_id=5, pipe=9, _handle=lambda *_: None)
    Link._read(link, msgpack.packb({"v": 1, "id": 6, "status": status}), 0.0, True)
    assert (link.pipe is not None) == is_awaited


def test_a_step_in_shared_memory_is_checked_like_any_other():
    with ThreadSidecar(FakeDrafter()) as sidecar, RawClient(sidecar.endpoint) as client:
        first, second = (entry(name, TAPS, 0, 1, open=True)[0] for name in "ab")
        assert client.call("step", entries=[first], offset=0)["status"] == "malformed"
        offer = SharedMemory(**client.call("step", share=True)["memory"])
        attach_channel(offer).memory[64 : 64 + 2 * TAPS.nbytes] = np.stack([-TAPS, TAPS]).tobytes()
        for entries, offset in [
            ([first], offer.size - 64),
            ([first], 4),
            ([first], 2**63),
            ([], 0),
            ([first | {"rows": -1}, second], 64),
            ([first | {"rows": 2**63}], 0),
            ([first | {"dtype": "float16"}, second], 0),
            ([first | {"dtype": "int8"}], 0),
        ]:
            assert client.call("step", entries=entries, offset=offset)["status"] == "malformed"
        assert client.call("step", [TAPS.tobytes()], entries=[first], offset=0)["status"] == "malformed"
        bad, good = client.call("step", entries=[first | {"anchor": -1}, second], offset=64)["results"]
        assert (bad["status"], good["ids"]) == ("out_of_range", WindowModel().expect(0, TAPS, 1)[1])


def test_no_place_is_written_again_while_its_step_is_unanswered():
    rng, memory, unanswered, placed = random.Random(0), mmap.mmap(-1, 2048), {}, 0
    staging = Staging(memory)
    for number in range(3000):
        data = rng.randbytes(rng.choice([1, 64, 100, 700, 2048]))
        if (offset := staging.put(number, [data], len(data))) is not None:
            unanswered[number], placed = (offset, data), placed + 1
        assert offset is not None or unanswered
        assert all(memory[start : start + len(data)] == data for start, data in unanswered.values())
        staging.free_through(answered := number - rng.randrange(8))
        unanswered = {each: place for each, place in unanswered.items() if each > answered}
    assert placed > 1500
