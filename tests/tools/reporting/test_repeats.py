"""A round counts once, however many of the given files hold it."""

import gzip
from itertools import chain

from hypothesis import given, settings
from hypothesis import strategies as st

from dspark.engines.log.schema import RoundLine
from dspark.tools.reporting.lines import Skipped, read_lines
from support.commands import run_json
from support.synthetic_logs import as_text, drawn_rounds, end_line, round_line, run_line, write_log

FIRST, SECOND = ([run_line(run=run), *drawn_rounds(3, 30, run=run)] for run in "rs")
SHARED = list(chain(*zip(FIRST, SECOND, strict=True)))  # two engines in one file
CUT = st.integers(0, len(SHARED) // 10 + 1).map((10).__mul__)


def figures(*logs):
    return run_json("report", *logs) | {"logs": None, "skipped": None}


def test_backups_and_joined_files_give_the_report_of_the_log_alone(tmp_path):
    log, older = write_log(tmp_path / "log", SHARED), write_log(tmp_path / "older", SHARED[:77])
    (packed := tmp_path / "packed").write_bytes(gzip.compress(as_text(SHARED).replace("\n", "\r\n").encode()))
    joined, one_run = (
        write_log(tmp_path / "joined", SHARED[:77] + SHARED * 2),
        write_log(tmp_path / "s", SECOND),
    )
    alone = figures(log)
    for logs in ([log, packed], [older, log], [log, older], [joined], [log, joined], [log, one_run]):
        assert figures(*logs) == alone
    assert run_json("report", log, packed)["skipped"]["repeated_rounds"]["count"] == alone["rounds"]


@settings(max_examples=60, derandomize=True, deadline=None)
@given(spans=st.lists(st.tuples(CUT, CUT).map(sorted), min_size=1, max_size=5))
def test_any_overlapping_pieces_in_any_order_give_each_round_once(tmp_path_factory, spans):
    folder = tmp_path_factory.mktemp("pieces")
    paths = [write_log(folder / str(index), SHARED[a:b]) for index, (a, b) in enumerate(spans)]
    read = [line for line in read_lines(paths, Skipped()) if isinstance(line, RoundLine)]
    given_rounds = [line for a, b in spans for line in SHARED[a:b] if line["type"] == "round"]
    assert sorted((line.run, line.request, line.position) for line in read) == sorted(
        {(line["run"], line["request"], line["position"]) for line in given_rounds}
    )


def test_equal_requests_under_one_name_are_not_repeats(tmp_path):
    request = [*(round_line("slot", position, 1, [0.5]) for position in range(3)), end_line("slot", 3)]
    log, copy = (write_log(tmp_path / name, [run_line(), *request * 40]) for name in ("log", "copy"))
    assert figures(log)["requests"] == figures(log, copy)["requests"] == 40
