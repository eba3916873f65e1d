"""The log's file: appending safely, and never costing the engine anything."""

import gzip
import json
import os
import threading

import pytest

from dspark.engines import AcceptanceLog
from dspark.engines.log import file
from support.logs import read_log
from support.sidecar import wait_until


def test_writers_share_a_file_line_by_line(tmp_path, monkeypatch):
    monkeypatch.setattr(file, "_WRITE_EVERY_SECONDS", 0.0001)
    monkeypatch.setattr(file, "_MAX_WAITING_BYTES", 2000)
    path = tmp_path / "new folder" / "é.jsonl"

    def write(name):
        with AcceptanceLog(path, wait=True) as log:
            for number in range(500):
                log.write({"type": name, "run": name, "number": number, "request": "\ud800\n<b>" * 20})

    threads = [threading.Thread(target=write, args=[name]) for name in "abc"]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for name in "abc":
        assert [line["number"] for line in read_log(path, name)] == list(range(500))


@pytest.mark.parametrize(
    "old",
    [b'{"v":1,"type":"run"}\n{"v":1,"ty', b'{"v', b'\xef\xbb\xbf\r\n{"type": "run", "v": 1}\r\n', b"\n"],
)
def test_what_a_log_already_holds_is_kept_and_spoils_no_new_line(tmp_path, old):
    (path := tmp_path / "log").write_bytes(old)
    with AcceptanceLog(path) as log:
        log.write({"type": "end"})
    AcceptanceLog(path).close()  # the mended file is still a log
    assert path.read_bytes() == old.removesuffix(b"\n") + b'\n{"v":1,"type":"end"}\n'


@pytest.mark.parametrize(
    ("old", "message"),
    [
        (b'{"prompt": "hello"}\n', "not a plain acceptance log"),
        (gzip.compress(b'{"v":1}\n'), "not a plain acceptance log"),
        (b'{"v":2,"type":"run"}\n', "version 2"),
        (b'{\n  "v": 1\n}\n', "not a plain acceptance log"),
        (b'{"v":1,"type":"settings"}\n', "not a plain acceptance log"),
        (b'{"v":1,\n"name":"mine"}\n', "not a plain acceptance log"),
        (b"\n" * 70_000 + b"notes", "not a plain acceptance log"),
    ],
    ids=["prompts", "gzip", "newer", "indented", "versioned", "wrapped", "blank at first"],
)
def test_another_file_is_left_alone(tmp_path, old, message):
    (path := tmp_path / "log").write_bytes(old)
    with pytest.raises(ValueError, match=message):
        AcceptanceLog(path)
    assert path.read_bytes() == old


def test_an_unusable_path_is_named_at_once(tmp_path):
    os.mkfifo(tmp_path / "unread")
    for path in (tmp_path, tmp_path / "unread", tmp_path / "unread" / "log", tmp_path / "log.gz"):
        with pytest.raises((OSError, ValueError), match=f"cannot write the log {path}: "):
            AcceptanceLog(path)


def test_a_full_disk_loses_counted_lines_and_later_ones_are_whole(tmp_path, monkeypatch, caplog):
    line, write = b'{"v":1,"type":"end"}\n', os.write
    room = [len(line) + 5]

    def cramped(descriptor, data):
        if not room[0]:
            raise OSError(28, "No space left on device")
        written = write(descriptor, data[: room[0]])
        room[0] -= written
        return written

    monkeypatch.setattr(os, "write", cramped)
    with AcceptanceLog(tmp_path / "log") as log:
        for _ in range(4):
            log.write({"type": "end"})
        wait_until(lambda: log.lost == 3)
        room[0] = 1000
        log.write({"type": "end"})
    assert (tmp_path / "log").read_bytes() == line + line[:5] + b"\n" + line
    assert caplog.text.count("No space left on device") == 1


def test_a_hung_disk_holds_up_neither_writes_nor_closing(tmp_path, monkeypatch):
    monkeypatch.setattr(file, "_MAX_WAITING_BYTES", 300_000)
    monkeypatch.setattr(file, "_CLOSE_SECONDS", 0.05)
    os.mkfifo(path := tmp_path / "pipe")
    reader = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # it reads nothing until the end
    with AcceptanceLog(path) as log:
        for number in range(2000):
            log.write({"number": number, "padding": "x" * 1000})
        assert log.lost > 1600
    assert log.lost > 1900
    os.set_blocking(reader, True)
    with os.fdopen(reader) as pipe:
        numbers = [json.loads(line)["number"] for line in pipe]
    assert numbers == sorted(numbers)
    assert 0 < len(numbers) < 400
