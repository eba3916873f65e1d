"""A log follows its path, stays within its size, and leaves parts that can each be read alone."""

import os
import shutil
import threading

import pytest

from dspark.engines import AcceptanceLog
from dspark.engines.log import parts
from dspark.engines.log.parts import LogParts, pending, rotated_parts
from support.commands import run_json
from support.logs import read_log
from support.synthetic_logs import line, round_line, run_line

HEADINGS = [
    run_line("live", calibration=[2.0], calibration_biases=[0.5]),
    line("costs", verify_seconds=[1, 2]),
]


def rounds(start, count, run="r"):
    return [round_line("a", position, 1, [0.5], run=run) for position in range(start, start + count)]


def write(log, lines):
    return log.write([pending(each) for each in lines])


@pytest.fixture
def opened():
    logs = []

    def open_log(path, most_bytes=1 << 30, is_private=False):
        logs.append(LogParts(path, most_bytes, is_private))
        return logs[-1]

    umask = os.umask(0o022)
    yield open_log
    os.umask(umask)
    for log in logs:
        log.close()


MOVES = {
    "renamed": lambda path: path.rename(path.with_suffix(".1")),
    "replaced": lambda path: (path.rename(path.with_suffix(".1")), path.touch()),
    "deleted": os.unlink,
    "truncated": lambda path: os.truncate(path, 0),
    "folder deleted": lambda path: shutil.rmtree(path.parent),
}


@pytest.mark.parametrize("move", MOVES)
def test_later_rounds_are_at_the_path_with_their_headings_and_stay_private(tmp_path, opened, move):
    log = opened(path := tmp_path / "logs/log", is_private=True)
    write(log, [*HEADINGS, *rounds(0, 3)])
    MOVES[move](path)
    assert write(log, rounds(3, 2)) == write(log, rounds(5, 2)) == (2, "")
    assert read_log(path) == [*HEADINGS, *rounds(3, 4)]
    assert path.stat().st_mode & 0o777 == 0o600


def test_a_truncation_is_noticed_though_another_writer_has_refilled_the_file(tmp_path, opened):
    quiet, busy = opened(path := tmp_path / "log"), opened(path)
    write(quiet, HEADINGS)
    os.truncate(path, 0)
    write(busy, rounds(0, 50, run="other"))
    write(quiet, rounds(0, 1))
    assert read_log(path)[50:] == [*HEADINGS, *rounds(0, 1)]


@pytest.mark.parametrize("in_place", [False, True])
def test_another_file_put_at_the_path_is_left_alone(tmp_path, opened, in_place):
    log = opened(path := tmp_path / "log")
    write(log, HEADINGS[:1])
    if not in_place:
        path.unlink()
    path.write_text(notes := "my notes\n" * 100)
    written, cause = write(log, [HEADINGS[1], *rounds(0, 2)])
    assert (written, path.read_text()) == (0, notes)
    assert "not a plain acceptance log" in cause
    path.unlink()
    write(log, rounds(2, 1))
    assert read_log(path) == [*HEADINGS, *rounds(2, 1)]


def test_token_ids_close_an_existing_log_to_others_and_a_log_without_them_obeys_the_umask(tmp_path, opened):
    write(opened(path := tmp_path / "log"), HEADINGS)
    assert path.stat().st_mode & 0o777 == 0o644
    AcceptanceLog(path, token_ids=True).close()
    assert path.stat().st_mode & 0o777 == 0o600


def test_it_rotates_within_its_size_and_keeps_the_latest_rounds(tmp_path, opened, caplog):
    log = opened(path := tmp_path / "log.jsonl", 40_000)
    assert write(log, [*HEADINGS, *rounds(0, 1000)]) == (1002, "")
    files = sorted(tmp_path.glob("log*.jsonl"))
    assert len(files) == 4
    assert 27_000 < sum(each.stat().st_size for each in files) <= 40_000
    assert all(read_log(each)[:2] == HEADINGS for each in files)
    kept = [each["position"] for file in files for each in read_log(file, "round")]
    assert kept == list(range(1000 - len(kept), 1000))
    assert caplog.text.count("oldest part") == 1
    whole, latest = run_json("report", *files), run_json("report", path)
    assert (whole["rounds"], whole["requests"], whole["skipped"]) == (len(kept), 1, {})
    assert (latest["basis"], latest["skipped"]["rotated_files"]["count"]) == ("live", 3)


def test_rotation_deletes_neither_other_files_nor_a_log_from_before_the_limit(tmp_path, opened):
    write(opened(path := tmp_path / "log.jsonl"), [*HEADINGS, *rounds(0, 200)])
    earlier = path.read_bytes()
    shutil.copyfile(path, tmp_path / "log.jsonl.1")
    (tmp_path / "log.000001.old.jsonl").write_text("notes")
    write(opened(path, 8000), rounds(200, 200))
    assert (tmp_path / "log.000001.old.jsonl").read_text() == "notes"
    assert (
        (tmp_path / "log.000002.old.jsonl").read_bytes() == (tmp_path / "log.jsonl.1").read_bytes() == earlier
    )
    assert len(rotated_parts(path)) == 2 + 3


def test_writers_that_share_a_log_rotate_it_without_losing_a_line(tmp_path, opened, monkeypatch):
    monkeypatch.setattr(parts, "_PARTS", 1000)
    work = {run: [run_line(run=run), *rounds(0, 400, run)] for run in "abc"}
    logs = {run: opened(tmp_path / "log.jsonl", 1000 * 8000) for run in work}
    threads = [threading.Thread(target=write, args=(logs[run], work[run])) for run in work]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    files = sorted(tmp_path.iterdir())
    assert len(files) > 15
    for run, lines in work.items():
        by_file = [[each for each in read_log(file) if each["run"] == run] for file in files]
        assert all(own[0] == lines[0] for own in by_file if own)
        assert [each for own in by_file for each in own[1:]] == lines[1:]


def test_the_size_comes_from_an_argument_or_the_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("DSPARK_LOG_MIB", "1")
    for name, options, rotates in (("small", {}, True), ("large", {"max_mib": 8}, False)):
        with AcceptanceLog(tmp_path / name, wait=True, **options) as log:
            for _ in range(300):
                log.write(line("end", padding="x" * 1000))
        assert bool(rotated_parts(tmp_path / name)) == rotates
    monkeypatch.setenv("DSPARK_LOG_MIB", "1G")
    with pytest.raises(ValueError, match="DSPARK_LOG_MIB must be a whole number from 1"):
        AcceptanceLog(tmp_path / "log")
