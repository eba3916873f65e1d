"""CONTRACT.md's examples and tables, against the server."""

import json
import re
from dataclasses import asdict
from pathlib import Path

import msgpack
import pytest
import torch

from dspark.client import Client, Limits, Status, Step
from support.fake_drafter import WIDTH, FakeDrafter, WindowModel, random_taps
from support.golden import CASES, SETS, depth_of, golden_set, load_case, load_golden
from support.sidecar import PATIENCE, ThreadSidecar
from support.wire import RawClient, entry

CONTRACT = (Path(__file__).parents[2] / "CONTRACT.md").read_text()


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", CONTRACT, re.S | re.M)


def names_in_table(after):
    """The quoted names in the first column of the table that follows a piece of text."""
    table = re.search(r"^\|.*?\n\n", CONTRACT[CONTRACT.index(after) :], re.S | re.M)[0]
    return {
        name
        for row in table.splitlines()
        for name in re.findall(r"`(\w+)`", row.split("|")[1:2][0] if row else "")
    }


def shown_as(value, shown):
    """`value` with what the document leaves out left out."""
    if shown in ("...", "S"):
        return shown
    if isinstance(value, dict):
        kept = value.keys() - {"detail", "drafter_seconds"}
        return {name: shown_as(value[name], shown.get(name)) for name in kept}
    if isinstance(value, list):
        return [shown_as(*pair) for pair in zip(value, shown, strict=True)]
    return value


def listed_client():
    namespace = {}
    exec(blocks("python")[0], namespace)
    return namespace["draft_once"]


def test_the_dialogue_happens_as_written():
    lines = [json.loads(line[3:]) for block in blocks("dialogue") for line in block.splitlines()]
    assert len(lines) >= 20
    with ThreadSidecar(FakeDrafter(slots=1)) as sidecar, RawClient(sidecar.endpoint, hello=False) as client:
        for header, shown in zip(lines[::2], lines[1::2], strict=True):
            if "session" in header:
                header["session"] = client.session
            for each in header.get("entries", ()):
                if "keys" in each:
                    each["keys"] = "".join(16 * letter for letter in each["keys"]).encode()
            sizes = [
                each["rows"] * WIDTH * int(each["dtype"][-2:]) // 8 for each in header.get("entries", ())
            ]
            client.socket.send_multipart([msgpack.packb(header), *map(bytes, sizes)])
            reply = client.receive()
            client.session = reply.get("session", client.session)
            assert shown_as(reply, shown) == shown


def test_the_listed_bytes_get_the_listed_fields():
    with ThreadSidecar(FakeDrafter()) as sidecar, RawClient(sidecar.endpoint, hello=False) as client:
        client.socket.send(bytes.fromhex(blocks("hex")[0]))
        assert client.receive()["info"].keys() == names_in_table("## hello")
        assert client.stats().keys() == names_in_table("## stats")


def test_the_tables_list_every_limit_and_status():
    assert {name: int(value) for name, value in re.findall(r"\|`(max_\w+)`\|(\d+)\|", CONTRACT)} == asdict(
        Limits()
    )
    clients_own = {"timeout", "unavailable", "catching_up", "wrong_drafter", "bad_reply"}
    assert (
        names_in_table("Of one entry.") | names_in_table("Of a whole message:") == set(Status) - clients_own
    )


def test_the_listed_client_drafts():
    taps = torch.from_numpy(random_taps(20)).bfloat16()
    with ThreadSidecar(FakeDrafter()) as sidecar:
        ids = listed_client()(sidecar.endpoint, taps.view(torch.int16).numpy().tobytes(), 0, 3, 60_000)
    assert ids == WindowModel().expect(0, taps.float().numpy(), 3)[1]


@pytest.mark.parametrize(("name", "variant"), SETS)
def test_golden_drafts_cross_the_wire(tmp_path, name, variant):
    cases, depth = [load_case(golden_set(name), index) for index in CASES], depth_of(variant)
    drafter = load_golden(name, variant, tmp_path)
    drafter.capture(batch_sizes=(1, 4), insert_rows=(16,))
    steps = [Step(f"case{c.index}", c["taps"], int(c["positions"][0]), int(c["anchor"])) for c in cases]
    with (
        ThreadSidecar(drafter) as sidecar,
        Client(sidecar.endpoint, PATIENCE) as client,
        RawClient(sidecar.endpoint) as raw,
    ):
        batched = [asdict(draft) for draft in client.step(steps, depth=depth)]
        for case, step, together in zip(cases, steps, batched, strict=True):
            bits = step.taps.view(torch.int16).numpy()
            alone = entry(step.request_id, bits, step.position, step.anchor, dtype="bfloat16", open=True)
            lacks_history = step.position > 0 and len(bits) < drafter.info.window
            for result in (together, *raw.step(alone, **({"depth": depth} if depth else {}))):
                assert result["status"] == ("partial" if lacks_history else "ok")
                case.check(result["ids"], result["confidences"], result["margins"], variant)
        if depth is None:
            ids = together["ids"]
            assert (
                listed_client()(sidecar.endpoint, bits.tobytes(), step.position, step.anchor, 60_000) == ids
            )
