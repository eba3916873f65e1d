"""`dspark bench load` and `dspark bench rpc`."""

import re

import pytest

from dspark.tools.bench.load import report, sweep
from support.commands import run, run_json
from support.fake_drafter import FakeDrafter
from support.sidecar import PATIENCE, ThreadSidecar
from support.simulation import World


def test_the_sweep_finds_what_fits_and_goes_to_six_times_that(monkeypatch, capsys):
    with World(monkeypatch) as world:
        monkeypatch.setattr(sweep, "perf_counter", lambda: world.now)
        monkeypatch.setattr(sweep, "sleep", world.sleep)
        world.host(lambda requests: 0.004 * requests, slots=100)
        workload = sweep.Workload(timeout=0.05, pass_seconds=0.01, rows=1, seconds=0.3)
        results = sweep.sweep(world.client(), 100, workload, None)
    first, *_, last = results["levels"]
    assert (results["fits"], first["offered"], last["offered"]) == (12, 3, 72)
    assert first["drafts_per_second"] == pytest.approx(3 / (0.012 + 0.01), rel=0.1)
    assert first["statuses"].keys() == {"ok"}
    assert last["share_of_peak"] > 0.7
    assert 0 < last["least_share"] <= last["most_share"] < 0.25
    assert last["latency_ms"]["p99"] <= 50
    report.show(results)
    assert re.search(r"8\d% shed", capsys.readouterr().out)


def test_it_takes_an_endpoint_and_plots(tmp_path):
    options = "--seconds", 0, "--pass-ms", 0, "--timeout", PATIENCE
    with ThreadSidecar(FakeDrafter(slots=4, max_model_len=30)) as sidecar:
        results = run_json("bench", "load", sidecar.endpoint, *options, "--plot", tmp_path / "load.svg")
        with pytest.raises(ValueError, match="free slots"):
            run("bench", "load", sidecar.endpoint, "--requests", "2,5")
    assert [row["drafts_per_step"] for row in results["levels"]] == [1, 2, 3, 4]
    assert "requests offered" in (tmp_path / "load.svg").read_text()


@pytest.mark.slow
def test_it_starts_a_sidecar_of_its_own():
    results = run_json(
        "bench", "load", "--slots", 2, "--seconds", 0, "--timeout", PATIENCE, "--device", "cpu"
    )
    assert [row["least_share"] for row in results["levels"]] == [1, 1]


def test_bench_rpc_reports_both_transports_and_a_baseline(release):
    results = run_json("bench", "rpc", "--rounds", 20, "--baseline", release.__path__[0])
    assert (results["step_bytes"], list(results["transports"])) == (184_320, ["tcp", "ipc"])
    for row in results["transports"].values():
        assert row["ratio"] == row["dspark_us"] / row["bare_us"]
        assert row["ratio_to_baseline"] == row["dspark_us"] / row["baseline_us"]


def test_bench_rpc_times_a_running_sidecar():
    with ThreadSidecar(FakeDrafter(max_model_len=100)) as sidecar:
        table = run("bench", "rpc", sidecar.endpoint, "--rounds", 20, "--batch", 2).stdout
        assert sidecar.drafter.rows_inserted == 100 * 2 * 6
    assert re.search(r"dspark\W+\d", table)
