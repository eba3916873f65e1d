"""The logs that `dspark report` reads, as they are found in the wild, and the page that it writes."""

import gzip
import json
import subprocess
import sys
import tracemalloc
import zlib
from html.parser import HTMLParser
from pathlib import Path

import pytest

from dspark.tools.reporting import rounds
from support.commands import run, run_json
from support.synthetic_logs import as_text, drawn_rounds, line, round_line, run_line, write_log

LINES = [run_line(), *drawn_rounds(3, 6, latency=0.002, margins=[0.1, 1, 9])]
DATA = as_text(LINES).encode()
HEAD, TAIL = as_text(LINES[:5]).encode(), as_text(LINES[5:]).encode()
BOM = b"\xef\xbb\xbf"
TORN = b'{"v": 1, "type": "round", "run": "r", "request": "\xc3'


def cut_gzip(data):
    """As a compressor that was killed leaves it."""
    compressor = zlib.compressobj(wbits=31)
    return compressor.compress(data) + compressor.flush(zlib.Z_SYNC_FLUSH)


def inserted(*lines):
    return HEAD + as_text(lines).encode() + TAIL


def figures(*logs):
    report = run_json("report", *logs)
    skipped = {kind: entry["count"] for kind, entry in report.pop("skipped").items()}
    return report | {"logs": None}, skipped


VARIANTS = {
    "torn last line": (DATA + TORN, {"torn_lines": 1}),
    "torn line, then more": (HEAD + TORN + b"\n" + TAIL, {"torn_lines": 1}),
    "torn line, then more on the same line": (HEAD + TORN + TAIL, {"torn_lines": 1}),
    "no last newline": (DATA[:-1], {}),
    "blank lines": (b"\n" + HEAD + b" \t\n\n" + TAIL, {"blank_lines": 3}),
    "CRLF": (DATA.replace(b"\n", b"\r\n"), {}),
    "BOMs, joined": (BOM + HEAD + BOM + TAIL, {}),
    "gzip, joined": (gzip.compress(BOM + HEAD) + gzip.compress(TAIL), {}),
    "gzip, cut": (cut_gzip(DATA + TORN), {"damaged_gzip_files": 1}),
    "zeros after a crash": (HEAD + bytes(200_000) + b"\n" + TAIL, {"blank_lines": 1}),
    "stray output": (HEAD + b"Traceback \xff\n[1]\n" + b"[" * 5000 + b"\n" + TAIL, {"damaged_lines": 3}),
    "a later release's line": (inserted(line("note", text="hi")), {"lines_of_unknown_type": 1}),
    "a later release's key": (DATA.replace(b'"run":', b'"new": [{}], "run":'), {}),
    "whole numbers with a point": (DATA.replace(b'"v": 1', b'"v": 1.0').replace(b": 3,", b": 3.0,"), {}),
    "a line twice": (inserted(LINES[4]), {"repeated_rounds": 1}),
    "impossible rounds": (
        inserted(
            round_line("x", 1, 2, [0.5]),
            round_line("x", -1),
            round_line("x", 1, 0, [1.5]),
            round_line("x", 1, 0, [float("nan")]),
            round_line("x", 1, 0, [0.5], margins=[1, 2]),
            round_line("x", 1, 0, [0.5] * 99),
        ),
        {"damaged_lines": 6},
    ),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_a_log_as_found_reports_the_same_and_says_what_was_skipped(tmp_path, name):
    data, skipped = VARIANTS[name]
    (tmp_path / "found").write_bytes(data)
    assert figures(tmp_path / "found") == (figures(write_log(tmp_path / "clean", LINES))[0], skipped)
    assert ("Skipped" in run("report", tmp_path / "found").stdout) == bool(skipped)


def test_a_rotated_log_reads_as_one(tmp_path, recwarn):
    parts = (
        write_log(tmp_path / "1", LINES[:5]),
        write_log(tmp_path / "2", []),
        write_log(tmp_path / "3", LINES[5:]),
    )
    whole, _ = figures(write_log(tmp_path / "whole", LINES))
    assert figures(*parts, tmp_path / "." / "1") == (whole, {"repeated_files": 1})
    assert not [each for each in recwarn if str(tmp_path) in str(each.message)]  # none is left unclosed


def test_a_piped_log_needs_no_torch():
    script = "import sys; sys.modules['torch'] = None; from dspark.tools.cli import main; main()"
    command = [sys.executable, "-P", "-c", script, "report", "-", "--json"]
    result = subprocess.run(command, input=gzip.compress(DATA), capture_output=True, check=True)
    assert json.loads(result.stdout)["rounds"] == 18


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "no rounds in"),
        (as_text(LINES[:1]).encode(), "no rounds in"),
        (as_text([line("Round")]).encode(), "no rounds in .*only lines of unknown type .*line 1"),
        (b'{"prompt": "hello"}\n', "not an acceptance log.*line 1"),
        pytest.param(DATA.decode().encode("utf-16"), "not an acceptance log.*in UTF-8", id="UTF-16"),
        (b"\x1f\x8bnot gzip at all", "cannot read .* gzip"),
        (inserted(line("round") | {"v": 2}), "line 6 has log version 2, and this release reads 1"),
    ],
)
def test_an_unusable_log_is_refused_with_its_cause(tmp_path, data, cause):
    (tmp_path / "log").write_bytes(data)
    with pytest.raises(ValueError, match=cause):
        run("report", tmp_path / "log")


def test_a_wrong_path_is_named_and_no_log_is_overwritten(tmp_path):
    first, second = (write_log(tmp_path / name, LINES) for name in "ab")
    for arguments, cause in (
        ([tmp_path / "absent"], "no log at"),
        ([tmp_path], "is a folder"),
        (["--html", first, second], "not a page from `dspark report`"),
        ([first, "--html", tmp_path], "is a folder"),
    ):
        with pytest.raises((ValueError, OSError), match=cause):
            run("report", *arguments)
    assert first.read_bytes() == DATA


def test_memory_does_not_grow_when_requests_never_end(tmp_path, monkeypatch):
    monkeypatch.setattr(rounds, "MAX_OPEN_REQUESTS", 50)
    monkeypatch.setattr(rounds, "_BATCH_ROUNDS", 50)
    peaks = []
    for count in (500, 5000):
        lines = (round_line(f"id {n}", n, 1, [0.5], status=f"status {n}") for n in range(count))
        log = rounds.Log([write_log(tmp_path / "log", lines)])
        tracemalloc.start()
        assert sum(len(batch.groups) for batch in log.batches()) == log.unfinished_requests == count
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.texts = [], [], []
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += attributes

    def handle_data(self, text):
        self.texts.append(text)


def test_a_logs_words_stay_text_on_a_page_that_fetches_nothing(tmp_path):
    names = [
        '<script>alert("x")</script>',
        "<img src=x onerror=y>&amp;",
        "[/b][red]:smile:",
        "\x1b[2J\u202e\n",
    ]
    lines = [run_line(target="<i>t</i>"), round_line(names[0], 1, status="<u>`<b>`")]
    lines += [round_line(name, 2, 1, [0.5, 0.5], margins=[1, 2]) for name in names]
    result = run("report", write_log(tmp_path / "<s>", lines), "--html", tmp_path / "new" / "page.html")
    page = Page(tmp_path / "new" / "page.html")
    for shown in (*names[:3], r"\x1b[2J\u202e\n", "<i>t</i>", "<u>`<b>`"):
        assert shown in page.texts
        assert shown in result.stdout
    assert not {"\x1b", "\u202e"} & set(result.stdout)
    assert not {"script", "img", "link", "i", "u", "b", "s"} & set(page.tags)
    assert all(value.startswith("#") for name, value in page.attributes if "href" in name or name == "src")
    assert page.tags.count("svg") == 5


@pytest.mark.parametrize("status", ["dropped", "timeout"])
def test_a_log_with_no_drafts_still_gives_a_page(tmp_path, status):
    log = write_log(tmp_path / "log", [run_line(), round_line("a", 1, status=status)])
    assert (
        "Don't switch it on yet" in run("report", log, "--html", tmp_path / "page", "--verify-ms", 1).stdout
    )
    assert status in Page(tmp_path / "page").texts


def test_the_manual_lists_every_key(tmp_path):
    manual = (Path(__file__).parents[3] / "docs/report.md").read_text()
    report = run_json("report", write_log(tmp_path / "log", LINES))
    assert [key for key in report if f"`{key}`" not in manual] == []
