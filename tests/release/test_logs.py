"""A log, a cost table and a report from release 0.1.0.

`dspark generate` wrote the first two, with the bundled drafter: a shadow run, and then a sampled live run
with `--log-token-ids --verify-length 3`. The report is `dspark report acceptance.jsonl --json`.
"""

import json
from pathlib import Path

import msgspec
import pytest

from dspark.engines import AcceptanceLog, CostTable
from dspark.engines.log.schema import Line
from support.commands import run_json

FILES = Path(__file__).with_name("files")


def leaves(value, place=()):
    if not value or not isinstance(value, dict | list):
        return {place: value if isinstance(value, float) else repr(value)}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {key: leaf for name, item in items for key, leaf in leaves(item, (*place, name)).items()}


def test_its_log_gives_its_report(monkeypatch):
    monkeypatch.chdir(FILES)
    released = json.loads(Path("report.json").read_text())
    report = run_json("report", "acceptance.jsonl")
    assert leaves({key: report[key] for key in released}) == pytest.approx(leaves(released))


def test_the_schema_writes_its_lines_back_unchanged(tmp_path):
    released = (FILES / "acceptance.jsonl").read_bytes()
    (path := tmp_path / "log").write_bytes(released)
    with AcceptanceLog(path) as log:
        for line in msgspec.json.Decoder(Line).decode_lines(released):
            log.write(line.as_fields())
    assert path.read_bytes() == 2 * released


def test_its_cost_table_is_read_and_saved_unchanged(tmp_path):
    CostTable.load(FILES / "costs.json").save(tmp_path / "costs.json")
    assert (tmp_path / "costs.json").read_text() == (FILES / "costs.json").read_text()
