import json

import pytest
from typer.testing import CliRunner

from dspark.tools.cli import app
from dspark.tools.commands.bench import scheduler, shadow
from support.targets import write_tiny_pair

pytestmark = pytest.mark.slow  # each starts a sidecar process


def bench(name, folder, options):
    target, drafter = write_tiny_pair(folder)
    arguments = f"bench {name} --target {target} --drafter {drafter} --seconds 0 --json {options}"
    return json.loads(CliRunner().invoke(app, arguments, catch_exceptions=False).stdout)


def test_every_policy_answers_alike_with_drafts_in_every_round(tmp_path, capsys):
    report = bench("scheduler", tmp_path, "--max-new-tokens 12")
    rows = report["policies"]
    assert list(rows) == ["plain", *(f"fixed {length}" for length in range(6)), "scheduler"]
    assert all(row["same_as_plain"] for row in rows.values())
    assert [name for name, row in rows.items() if row["rounds_without_drafts"]] == ["plain"]
    assert [rows[f"fixed {length}"]["mean_verify_length"] for length in (0, 1)] == [0, 1]
    best = max(rows[f"fixed {length}"]["tokens_per_second"] for length in range(6))
    assert report["scheduler_over_best_fixed"] == pytest.approx(rows["scheduler"]["tokens_per_second"] / best)
    scheduler._print_report(report)
    assert "the best length, fixed" in capsys.readouterr().out


def test_the_frozen_sidecar_drafts_nothing_and_every_position_is_counted(tmp_path, capsys, caplog):
    caplog.set_level("WARNING", "dspark")  # restored afterwards, since the command silences this logger
    report = bench("shadow", tmp_path, "--max-new-tokens 12 --flood 160")
    running, frozen = report["running"], report["frozen"]
    assert running["same_as_plain"]
    assert frozen["same_as_plain"]
    assert sum(running["rounds"].values()) == running["steps"] == 11
    assert "ok" not in frozen["rounds"]
    assert sum(frozen["rounds"].values()) > 11 + 100
    assert len(report["memory"]["growth_bytes"]) == 4
    shadow._print_report(report)
    assert "through 160 positions" in capsys.readouterr().out
